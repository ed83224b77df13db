"""Cross-validation with a metric that is undefined on some folds."""

import numpy as np
import pytest

import mpigbdt


def test_cv_averages_the_folds_where_a_metric_is_defined(capsys):
    table = {"x": np.arange(100.0), "y": np.arange(100) >= 97}
    settings = {"rounds": 2, "metrics": ["auc"], "min_samples_leaf": 1}
    result = mpigbdt.cv({"data": {"train": table, "target": "y"}, "model": settings})
    fold_aucs = [fold["auc"] for fold in result.folds]
    assert np.isnan(fold_aucs).sum() == 2
    assert result.mean["auc"] == pytest.approx(np.nanmean(fold_aucs))
    assert result.std["auc"] == pytest.approx(np.nanstd(fold_aucs, ddof=1))
    assert capsys.readouterr().err.count("auc is undefined on 2 of 5 folds") == 1
