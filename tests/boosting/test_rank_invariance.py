"""The same data and settings give the same bytes, however the work is divided or interrupted."""

import copy
import json

import numpy as np
import pytest

from mpigbdt.dataset import bin_edges, blocks, sizing
from mpigbdt.model.file import to_document
from mpigbdt.parallel import threads
from mpigbdt.tree import gradient_sampling
from tests.support.array_training import fit_model

pytestmark = pytest.mark.multi_rank

ROW_COUNT = 900
LEVEL_COUNTS = {4: 5, 5: 300}


def make_features(seed, row_count=ROW_COUNT):
    """Return six features of different kinds, of which `LEVEL_COUNTS` lists the categorical, and a signal."""
    rng = np.random.default_rng(seed)
    x = np.column_stack(
        [
            rng.normal(size=row_count),
            rng.standard_cauchy(row_count).astype(np.float32),
            rng.integers(0, 9, row_count),
            np.sort(rng.random(row_count)),
            rng.integers(0, 5, row_count),
            rng.zipf(1.3, row_count) % 300,
        ]
    )
    signal = np.sin(2 * x[:, 0]) + x[:, 3] + x[:, 4] % 2 + x[:, 5] % 3 / 2 + rng.normal(size=row_count) / 3
    x[rng.random(x.shape) < [0.2, 0, 0, 0, 0.1, 0]] = np.nan
    return x, signal


def make_target(objective, signal):
    """Convert `signal` to a target that `objective` accepts."""
    if objective in ("logistic", "exponential"):
        return signal > 1.5
    if objective in ("softmax", "lambdarank", "poisson", "tweedie"):
        return np.clip(signal, 0, 3).astype(int)
    return np.exp(signal / 2)


def serialize_model(model):
    """Return the model's document as JSON text."""
    return json.dumps(to_document(model))


def assert_rank_invariant(comm, x, y, **options):
    """Assert that `comm` trains the model of one thread: as one team, and as several in both layouts."""
    expected = comm.broadcast(comm.is_master and serialize_model(fit_model(x, y, **options)))
    thread_count = 2 if comm.size < 8 else 1
    runs = [
        {"threads": thread_count},
        {"parallel": "features"},
        {"parallel": "rows", "threads": thread_count},
    ]
    for run in runs[: 3 if comm.size > 1 else 1]:
        assert serialize_model(fit_model(x, y, comm=comm, run=run, **options)) == expected, run


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Make small tables take the code paths of large ones: all threads work, and bins come from a sample."""
    monkeypatch.setattr(threads, "_MIN_OPERATIONS_PER_WORKER", 20)
    monkeypatch.setattr(bin_edges, "_SAMPLE_ROW_COUNT", 600)


OBJECTIVES = [
    *("squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie"),
    *("logistic", "exponential", "softmax", "lambdarank", "normal"),
]
GRADIENT_SAMPLING = {"sampling_method": "gradient", "row_sample": 0.3}
CONTROLS = {
    "leafwise": {"growth": "leafwise", "max_leaves": 31, "max_depth": 0, "rounds": 6},
    "limited_leaves": {"max_leaves": 6},
    "sampling": {"row_sample": 0.5, "feature_sample": 0.5, "seed": 5},
    "gradient_sampling": GRADIENT_SAMPLING | {"data": {"valid_fraction": 0.3}, "min_samples_leaf": 3},
    "features_per_tree": {"feature_sample_per_tree": 0.5, "feature_sample": 0.7, "rounds": 4},
    "penalties": {"l1": 0.5, "l2": 0, "min_gain": 0.3, "min_child_weight": 4, "min_samples_leaf": 9},
    "monotone": {"monotone": {0: 1, 3: -1}, "objective": "absolute_error"},
    "interactions": {"interactions": [[0, 3], [3, 4]]},
    "weights": {"weight": np.linspace(0.1, 5, ROW_COUNT), "offset": np.linspace(-1, 1, ROW_COUNT)},
    "few_bins": {"max_bins": 16},
    "validation": {
        "valid": make_features(1, 200),
        "early_stopping_rounds": 2,
        "rounds": 8,
        "metrics": ["mae", "r2"],
    },
    "calibrated_deviation": {
        "objective": "normal",
        "weight": np.linspace(0, 5, ROW_COUNT),
        "data": {"valid_fraction": 0.3},
        "calibrate": True,
    },
    "holdout": {"data": {"valid_fraction": 0.3}, "target_loss": 0.1, "rounds": 8},
}
CASES = {name: {"objective": name} for name in OBJECTIVES} | CONTROLS


@pytest.mark.parametrize("method", ["exact", "hist"])
@pytest.mark.parametrize("case", CASES)
def test_every_objective_and_control(comm, case, method):
    options = {"rounds": 2, "max_depth": 3, "method": method, "levels": LEVEL_COUNTS, **CASES[case]}
    x, signal = make_features(0)
    if case == "lambdarank":
        options["group"] = np.arange(ROW_COUNT) % 70  # Every query has rows on all ranks.
    assert_rank_invariant(comm, x, make_target(options.get("objective"), signal), **options)


@pytest.mark.parametrize("objective", ["huber", "quantile", "logistic", "softmax", "lambdarank"])
def test_gradient_sampling_with_a_threshold_from_a_subset(comm, objective, monkeypatch):
    monkeypatch.setattr(gradient_sampling, "_SUBSET_ROW_COUNT", 50)
    x, signal = make_features(0)
    options = GRADIENT_SAMPLING | {"objective": objective, "levels": LEVEL_COUNTS, "rounds": 2}
    if objective == "lambdarank":
        options["group"] = np.arange(ROW_COUNT) % 70
    else:
        options["weight"] = np.linspace(0.1, 5, ROW_COUNT)
    assert_rank_invariant(comm, x, make_target(objective, signal), **options)


@pytest.mark.parametrize("method", ["exact", "hist"])
def test_more_ranks_than_rows_or_features(comm, method):
    assert_rank_invariant(comm, [[1.0, 5], [2, 3], [3, 4]], [0, 1, 5], method=method, l2=0)
    assert_rank_invariant(comm, [[1.0], [2]], [0, 5], method=method, objective="huber", **GRADIENT_SAMPLING)


@pytest.mark.parametrize("method", ["exact", "hist"])
def test_nodes_that_are_divided_among_all_workers(comm, method):
    x, signal = make_features(2, 20_001)
    sparse_columns = (signal > 2.5)[:, None] * np.random.default_rng(2).random((len(x), 8))
    options = {"method": method, "levels": LEVEL_COUNTS, "row_sample": 0.7, "data": {"valid_fraction": 0.3}}
    assert_rank_invariant(comm, np.hstack([x, sparse_columns]), signal, **options)


def test_bins_do_not_depend_on_the_first_rows_of_a_rank(comm):
    x = np.concatenate([[-np.inf, -bin_edges.MAX_FLOAT], np.arange(8.0).repeat(40), np.arange(300.0)])
    assert_rank_invariant(comm, x[:, None], np.sin(np.arange(len(x)) / 50), method="hist", max_bins=4)


@pytest.mark.parametrize("method", ["exact", "hist"])
def test_bundled_features_give_the_same_model(comm, method, monkeypatch):
    rng = np.random.default_rng(5)
    x = rng.integers(0, rng.choice([1, 2, 3, 7, 600], 40), (800, 40)).astype(float)
    x[rng.random(x.shape) < 0.05] = np.nan
    y = np.nansum(x % 2, axis=1)
    options = {"method": method, "levels": {3: 600}}
    unbundled_model = serialize_model(fit_model(x, y, **options))
    monkeypatch.setattr(blocks, "_ROWS_PER_BUNDLE_CODE", 1)
    for layout in ("features", "rows"):
        assert (
            serialize_model(fit_model(x, y, comm=comm, run={"parallel": layout}, **options))
            == unbundled_model
        )


def make_sparse_features(seed, row_count):
    """Return 16 sparse columns and one dense column, and a signal that depends on them."""
    rng = np.random.default_rng(seed)
    values = [
        rng.normal(size=row_count),
        rng.integers(-3, 4, row_count),
        np.ones(row_count),
        -rng.exponential(size=row_count),
    ]
    x = np.column_stack(values * 4) * (rng.random((row_count, 16)) < np.linspace(0.02, 0.25, 16))
    signal = np.sin(x[:, :12]).sum(axis=1) + rng.normal(size=row_count) / 3
    x[rng.random(x.shape) < 0.02 * (np.arange(16) % 3 == 0)] = np.nan
    return np.column_stack([x, rng.normal(size=row_count)]), signal


SPARSE_CONTROLS = {name: options for name, options in CONTROLS.items() if name != "validation"} | {
    "deep": {"max_depth": 9},
    "logistic": {"objective": "logistic", "min_samples_leaf": 5},
    "validation": {"valid": make_sparse_features(1, 200), "rounds": 4},
}


@pytest.mark.parametrize("method", ["exact", "hist"])
@pytest.mark.parametrize("case", SPARSE_CONTROLS)
def test_sparse_and_dense_storage_give_the_same_model(comm, case, method, monkeypatch):
    options = {"rounds": 2, "method": method, **SPARSE_CONTROLS[case]}
    x, signal = make_sparse_features(0, ROW_COUNT)
    y = make_target(options.get("objective"), signal)
    sparse_model = serialize_model(
        fit_model(x, y, comm=comm, run={"parallel": "features", "threads": 2}, **options)
    )
    monkeypatch.setattr(sizing, "MAX_SPARSE_DENSITY", 0)
    assert serialize_model(fit_model(x, y, comm=comm, run={"parallel": "rows"}, **options)) == sparse_model


def test_a_tree_uses_only_its_sample_of_features(comm):
    x, signal = make_sparse_features(0, ROW_COUNT)
    trees = fit_model(x, signal, comm=comm, rounds=12, max_depth=7, feature_sample_per_tree=0.25).trees
    features_by_tree = [set(tree.feature.tolist()) - {-1} for tree in trees]
    assert max(map(len, features_by_tree)) == 4 < len(set().union(*features_by_tree))


def test_rows_sorted_by_label_and_category(comm):
    x, signal = make_features(2, 300)
    row_order = np.lexsort((x[:, 4], signal > 1.5))
    assert_rank_invariant(
        comm, x[row_order], (signal > 1.5)[row_order], objective="logistic", levels=LEVEL_COUNTS
    )


@pytest.mark.parametrize("level_count", [33, 65, 257, 5000])
def test_many_categories(comm, level_count):
    rng = np.random.default_rng(level_count)
    x = np.column_stack([rng.normal(size=4 * level_count), rng.permutation(4 * level_count) % level_count])
    options = {"levels": {1: level_count}, "method": "hist", "rounds": 1, "max_depth": 2}
    y = x[:, 1] % 2 + rng.normal(size=len(x)) / 9
    assert fit_model(x, y, **options).trees[0].feature[0] == 1
    assert_rank_invariant(comm, x, y, **options)


@pytest.mark.parametrize("layout", ["features", "rows"])
def test_the_first_of_identical_columns_is_chosen(comm, layout):
    x = np.random.default_rng(0).normal(size=(400, 1)).repeat(9, axis=1)
    model = fit_model(x, np.sin(x[:, 0]), comm=comm, run={"parallel": layout})
    assert {feature for tree in model.trees for feature in tree.feature.tolist()} == {-1, 0}


@pytest.mark.parametrize("layout", ["features", "rows"])
def test_all_ranks_stop_in_one_round_despite_opposite_validation_labels(comm, layout):
    x = np.tile([[0.0], [1.0]], (20, 1))
    valid = x, np.where(np.arange(40) < 20, x[:, 0], 1 - x[:, 0])
    run = {"parallel": layout}
    model = fit_model(x, x[:, 0], comm=comm, run=run, valid=valid, rounds=30, early_stopping_rounds=3)
    assert comm.allgather((model.rounds, len(model.history["valid"]["rmse"]))) == [(1, 4)] * comm.size


@pytest.mark.parametrize("method", ["exact", "hist"])
@pytest.mark.parametrize(
    ("rounds", "sampling_method"), [(6, "uniform"), ("auto", "uniform"), (6, "gradient")]
)
def test_training_resumes_from_any_round_on_other_ranks(comm, method, rounds, sampling_method):
    x, signal = make_features(3, 400)
    options = {"method": method, "rounds": rounds, "early_stopping_rounds": 2, "levels": LEVEL_COUNTS}
    options |= {
        "row_sample": 0.5,
        "sampling_method": sampling_method,
        "feature_sample": 0.7,
        "max_depth": 3,
        "learning_rate": 0.7,
        "derive": "none",
    }
    checkpoints = []
    uninterrupted = fit_model(
        x, signal, after_round=lambda model: checkpoints.append(copy.deepcopy(model)), **options
    )
    for checkpoint, layout in [(checkpoints[2], "rows"), (checkpoints[-2], "features")]:
        resumed = fit_model(x, signal, comm=comm, run={"parallel": layout}, start=checkpoint, **options)
        assert serialize_model(resumed) == serialize_model(uninterrupted)


@pytest.mark.parametrize("method", ["exact", "hist"])
def test_derived_features_and_random_thresholds(comm, method):
    x, signal = make_features(3)
    options = {
        "levels": LEVEL_COUNTS,
        "method": method,
        "derive": ["categories", "pairs"],
        "random_thresholds": True,
    }
    assert_rank_invariant(comm, x, signal, valid=make_features(4, 100), weight=1 + x[:, 2], **options)

    models = []
    uninterrupted = fit_model(
        x, signal, after_round=lambda model: models.append(copy.deepcopy(model)), **options
    )
    assert serialize_model(fit_model(x, signal, comm=comm, start=models[0], **options)) == serialize_model(
        uninterrupted
    )


def test_derived_features_with_sparse_columns(comm):
    rng = np.random.default_rng(0)
    x = np.column_stack(
        [rng.normal(size=(400, 2)), rng.normal(size=(400, 12)) * (rng.random((400, 12)) < 0.2)]
    )
    assert_rank_invariant(comm, x, x[:, 0] - x[:, 1] + 3 * x[:, 5], derive=["pairs"])
