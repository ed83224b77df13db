"""Models of multiple outputs have the same bytes on any ranks, in both layouts, and across a resume."""

import copy

import numpy as np
import pytest

from tests.boosting.test_rank_invariance import (
    LEVEL_COUNTS,
    assert_rank_invariant,
    make_features,
    serialize_model,
)
from tests.support.array_training import fit_model

pytestmark = pytest.mark.multi_rank

X, SIGNAL = make_features(0, 500)
WEIGHT = np.linspace(0.1, 5, 500)
SIGNED_WEIGHT = WEIGHT * np.where(np.arange(500) % 5, 1, -1)
TARGETS = np.column_stack([SIGNAL, np.where(np.arange(500) < 200, np.nan, 1e4 * np.sin(SIGNAL))])
TIME = np.ceil(np.exp(SIGNAL))
EVENT = 1.0 * (np.arange(500) % 3 > 0) * (np.arange(500) > 170)
CASES = {
    "classes": (np.clip(3 * SIGNAL, 0, 9) // 1, {"objective": "softmax", "multi_output": "shared"}),
    "numeric_targets": (TARGETS, {"multi_output": "shared"}),
    "numeric_targets_separate": (TARGETS, {"objective": "huber", "multi_output": "separate"}),
    "labels": (np.sign(TARGETS - 1) / 2 + 0.5, {"objective": "logistic", "weight": SIGNED_WEIGHT}),
    "quantiles": (SIGNAL, {"objective": "quantile", "alpha": [0.1, 0.9], "multi_output": "shared"}),
    "target_quantiles": (TARGETS, {"objective": "quantile", "alpha": [0.1, 0.9], "multi_output": "separate"}),
    "normal": (SIGNAL, {"objective": "normal"}),
    "normal_targets": (TARGETS, {"objective": "normal", "multi_output": "shared"}),
    "signed_quantile": (SIGNAL, {"objective": "quantile", "weight": SIGNED_WEIGHT}),
    "signed": (SIGNAL > 1.5, {"objective": "logistic", "weight": SIGNED_WEIGHT, "metrics": ["auc"]}),
    "cox": (TIME, {"objective": "cox", "event": EVENT, "metrics": ["concordance"]}),
    "aft": (TIME, {"objective": "aft", "event": EVENT}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_model_is_rank_invariant_and_resumable(comm, case):
    y, options = CASES[case]
    options = {"levels": LEVEL_COUNTS, "weight": WEIGHT, "row_sample": 0.8, "max_depth": 3} | options
    assert_rank_invariant(comm, X, y, **options)

    options |= {"method": "hist", "rounds": "auto", "early_stopping_rounds": 2, "learning_rate": 0.9}
    has_folds = case in ("quantiles", "normal")
    options |= {"derive": "none"} if has_folds else {}  # It would be slow in five folds.
    # Without `valid_fraction`, the fit is a search in folds and then a refit.
    options |= {"min_child_weight": 1, "data": {} if has_folds else {"valid_fraction": 0.3}}
    snapshots = []
    uninterrupted = fit_model(
        X, y, after_round=lambda model: snapshots.append(copy.deepcopy(model)), **options
    )
    for snapshot, layout in [(snapshots[len(snapshots) // 2], "rows"), (snapshots[-1], "features")]:
        resumed = fit_model(X, y, comm=comm, run={"parallel": layout}, start=snapshot, **options)
        assert serialize_model(resumed) == serialize_model(uninterrupted)
