"""Every numeric split of the exact method is the one that an exhaustive search finds, in both layouts."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from mpigbdt.dataset import sizing
from mpigbdt.model.file import to_document
from mpigbdt.tree import grower, memory
from tests.support.array_training import fit_model
from tests.support.exhaustive_search import assert_optimal_splits, traverse_tree

pytestmark = pytest.mark.multi_rank

COLUMN_GENERATORS = {
    "normal": lambda generator, size: generator.normal(size=size),
    "float32": lambda generator, size: generator.normal(size=size).astype(np.float32),
    "few_values": lambda generator, size: generator.integers(0, 4, size),
    "many_values": lambda generator, size: generator.integers(0, 400, size),
    "heavy_tail": lambda generator, size: generator.standard_cauchy(size),
    "mostly_zero": lambda generator, size: generator.normal(size=size) * (generator.random(size) < 0.3),
    "rare": lambda generator, size: generator.normal(size=size) * (generator.random(size) < 0.1),
    "rare_counts": lambda generator, size: generator.integers(-2, 4, size) * (generator.random(size) < 0.1),
    "one_hot": lambda generator, size: generator.random(size) < 0.05,
    "sorted": lambda generator, size: np.arange(size),
    "constant": lambda generator, size: np.ones(size),
}


@pytest.fixture(autouse=True)
def allow_one_sparse_column(monkeypatch):
    """Store a mostly-zero column sparsely even if it is the only one."""
    monkeypatch.setattr(sizing, "MIN_SPARSE_COLUMNS", 1)


def draw_features(generator, row_count, kinds, missing_fraction):
    """Return a column for each of `kinds`, about half of them with missing values, and two duplicates."""
    x = np.column_stack([COLUMN_GENERATORS[kind](generator, row_count) for kind in kinds]).astype(float)
    x[generator.random(x.shape) < missing_fraction * generator.integers(0, 2, len(kinds))] = np.nan
    return np.column_stack([x, x[:, 0], -x[:, -1]])  # The duplicates cause ties.


def make_hypothesis_settings(comm, example_count):
    """Return settings under which all ranks draw the same examples, and fewer if there are several."""
    return hypothesis_settings(
        max_examples=example_count if comm.size == 1 else example_count // (3 * comm.size),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


PROBLEM_STRATEGIES = {
    "seed": st.integers(0, 2**32),
    "row_count": st.sampled_from([2, 7, 60, 400, 1500, 4000]),
    "kinds": st.lists(st.sampled_from(sorted(COLUMN_GENERATORS)), min_size=1, max_size=4),
    "missing_fraction": st.sampled_from([0, 0.05, 0.6]),
    "layout": st.sampled_from(["features", "rows"]),
    "regularization": st.fixed_dictionaries(
        {
            "l2": st.sampled_from([0.0, 1.0, 30.0]),
            "l1": st.sampled_from([0.0, 0.0, 2.0]),
            "min_child_weight": st.sampled_from([0.0, 1.0, 9.5]),
            "min_samples_leaf": st.sampled_from([1, 1, 12]),
        }
    ),
}


def test_splits_and_ties_on_integers(comm):
    @make_hypothesis_settings(comm, 100)
    @given(**PROBLEM_STRATEGIES)
    def check_example(seed, row_count, kinds, missing_fraction, layout, regularization):
        generator = np.random.default_rng(seed)
        x = draw_features(generator, row_count, kinds, missing_fraction)
        y = generator.integers(-2, 3, row_count) + (x[:, 0] > 0.5) * generator.integers(0, 3)
        model = fit_model(
            x, y, comm=comm, run={"parallel": layout}, rounds=1, max_depth=5, base_score=0, **regularization
        )
        assert_optimal_splits(
            model.trees[0], x, -y.astype(float), np.ones(row_count), 5, ties_are_exact=True, **regularization
        )

    check_example()


def test_splits_in_later_rounds_of_weighted_logistic_loss(comm):
    @make_hypothesis_settings(comm, 50)
    @given(**PROBLEM_STRATEGIES)
    def check_example(seed, row_count, kinds, missing_fraction, layout, regularization):
        generator = np.random.default_rng(seed)
        x = draw_features(generator, row_count, kinds, missing_fraction)
        y = (generator.random(row_count) < 0.3 + 0.4 * (x[:, 0] > 0.5)).astype(float)
        weight = generator.uniform(0.1, 3, row_count)
        model = fit_model(
            x, y, comm=comm, run={"parallel": layout}, objective="logistic", weight=weight, **regularization
        )
        scores = np.full(row_count, model.base_score[0])
        for tree in model.trees:
            probabilities = 1 / (1 + np.exp(-scores))
            gradients = (probabilities - y) * weight
            hessians = probabilities * (1 - probabilities) * weight
            assert_optimal_splits(tree, x, gradients, hessians, 4, **regularization)
            for node, _, rows in traverse_tree(tree, x):
                scores[rows] += tree.value[node]

    check_example()


@pytest.mark.parametrize("l2", [0.0, 1e3, 1e9])
@pytest.mark.parametrize(
    ("magnitude", "weight"), [(2**12, 1), (2**18, 1), (2**30, 1), (1, 2**16), (1, 2**22)]
)
def test_nodes_whose_sums_are_tiny_relative_to_the_root(comm, magnitude, weight, l2):
    """Bins are screened by the upper bits of their sums."""
    generator = np.random.default_rng(magnitude + weight)
    x = draw_features(generator, 2000, ["few_values", "normal", "many_values"], 0)
    is_large = x[:, 0] > 1
    y = np.where(is_large, magnitude * generator.integers(20, 23, len(x)), generator.integers(-2, 3, len(x)))
    weights = np.where(is_large, weight, 1.0)
    model = fit_model(x, y, comm=comm, weight=weights, rounds=1, max_depth=5, base_score=0, l2=l2)
    assert_optimal_splits(model.trees[0], x, -y * weights, weights, 5, l2=l2)


@pytest.mark.parametrize("layout", ["features", "rows"])
@pytest.mark.parametrize("options", [{}, {"row_sample": 0.5, "min_samples_leaf": 7}, {"monotone": {1: -1}}])
def test_packed_bins_give_the_trees_of_four_lanes(comm, layout, options, monkeypatch):
    generator = np.random.default_rng(5)
    x = draw_features(generator, 4000, ["normal", "heavy_tail", "many_values", "few_values"], 0.1)
    x = np.column_stack([generator.integers(300, size=len(x)), x])
    y = x[:, 0] % 3 + np.nan_to_num(x[:, 1]) + generator.standard_t(2, len(x))
    options = options | {"comm": comm, "run": {"parallel": layout}, "levels": {0: 300}, "max_depth": 7}
    packed_trees = to_document(fit_model(x, y, **options))["trees"]
    monkeypatch.setattr(grower, "_MAX_PACKED_ROW_COUNT", 0)
    assert packed_trees == to_document(fit_model(x, y, **options))["trees"]


def test_rows_with_a_missing_target_have_no_hessian(comm):
    """Only the last rank holds such rows, and all must agree that the hessians differ."""
    generator = np.random.default_rng(6)
    x = generator.normal(size=(1200, 2))
    y = x + generator.normal(size=x.shape)
    y[-100:, 0] = np.nan
    tree = fit_model(x, y, comm=comm, multi_output="separate", rounds=1, base_score=0).trees[0]
    assert tree.cover[0] == pytest.approx(1100)


@pytest.mark.parametrize("direction", [1, -1])
def test_a_monotone_root_split_is_the_best_in_its_direction(comm, direction):
    generator = np.random.default_rng(3)
    x = generator.normal(size=(3000, 1))
    y = 0.3 * x[:, 0] + np.sin(4 * x[:, 0]) + generator.normal(size=3000)
    model = fit_model(x, y, comm=comm, rounds=1, max_depth=1, base_score=0, monotone={0: direction})
    assert_optimal_splits(model.trees[0], x, -y, np.ones(3000), 1, monotone={0: direction})


@pytest.mark.parametrize("layout", ["features", "rows"])
def test_splits_are_optimal_with_minimal_buffers(comm, layout, monkeypatch):
    generator = np.random.default_rng(4)
    x = draw_features(generator, 5000, ["normal"] * 3 + ["rare"] * 8, 0.1)
    y = generator.normal(size=5000)
    monkeypatch.setattr(memory, "MAX_CACHE_WORDS", 30_000)
    monkeypatch.setattr(memory, "MAX_BATCH_WORDS", 1)
    monkeypatch.setattr(memory, "INITIAL_CAPACITY", 1)
    model = fit_model(x, y, comm=comm, run={"parallel": layout}, rounds=1, max_depth=5, base_score=0)
    assert_optimal_splits(model.trees[0], x, -y, np.ones(5000), 5)


def test_coarse_bins_between_teams_change_no_tree(comm):
    """At these row counts, each coarse bin of a node has several fine bins."""

    @make_hypothesis_settings(comm, 90 if comm.size > 1 else 2)
    @given(
        **PROBLEM_STRATEGIES | {"row_count": st.sampled_from([3000, 20_000]), "layout": st.just("rows")},
        options=st.sampled_from([{}, {"feature_sample": 0.6}, {"monotone": {1: 1}}, {"max_leaves": 20}]),
    )
    def check_example(seed, row_count, kinds, missing_fraction, layout, regularization, options):
        generator = np.random.default_rng(seed)
        x = np.column_stack(
            [
                generator.integers(9, size=row_count),
                draw_features(generator, row_count, ["many_values", *kinds], missing_fraction),
            ]
        )
        noise = generator.integers(-1, 2, row_count) * (generator.random(row_count) < generator.random())
        y = noise + (x[:, 2] > 0.5)
        options = options | regularization | {"levels": {0: 9}, "rounds": 2, "max_depth": 7, "base_score": 0}
        model = fit_model(x, y, comm=comm, run={"parallel": layout}, **options)
        assert to_document(model)["trees"] == to_document(fit_model(x, y, **options))["trees"]

    check_example()
