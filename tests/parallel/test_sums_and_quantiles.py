"""Sums, means and quantiles are accurate, and independent of the order of the rows."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpigbdt.dataset.table import Labels
from mpigbdt.objectives.base import quantize_weights
from mpigbdt.parallel.quantiles import compute_group_quantiles, compute_quantile
from mpigbdt.parallel.sums import compute_global_sum, compute_weighted_mean
from mpigbdt.parallel.threads import ThreadPool
from tests.support.objective_samples import SERIAL_COMM

hypothesis_settings = settings(max_examples=200, derandomize=True, deadline=None, database=None)
float_strategy = (
    st.floats(-1e200, 1e200) | st.floats(-10, 10) | st.sampled_from([0.0, -0.0, 1.0, 1e9, 5e-324])
)


@hypothesis_settings
@given(st.lists(float_strategy, max_size=40), st.randoms())
def test_a_sum_is_accurate_and_independent_of_order(values, random):
    exact = math.fsum(values)
    actual = compute_global_sum(np.array(values), SERIAL_COMM)
    assert abs(actual - exact) <= 4e-16 * abs(exact) + 2.0**-88 * max(map(abs, values), default=0) + 1e-315
    # Zeros in between put the terms into different blocks.
    padded_values = np.zeros(50_000)
    padded_values[random.sample(range(len(padded_values)), len(values))] = values
    assert compute_global_sum(padded_values, SERIAL_COMM) == actual


def test_huge_terms_do_not_absorb_small_ones():
    values = np.concatenate([[1e12], np.full(100_000, 1e-3), [-1e12]])
    assert compute_global_sum(values, SERIAL_COMM) == pytest.approx(100, rel=1e-13)


@pytest.mark.parametrize("non_finite_value", [np.inf, -np.inf, np.nan])
def test_a_sum_with_a_non_finite_term_is_nan(non_finite_value):
    assert math.isnan(compute_global_sum(np.array([1.0, non_finite_value, 2.0]), SERIAL_COMM))


def test_a_mean_is_the_same_on_any_number_of_threads():
    rng = np.random.default_rng(0)
    values = rng.standard_cauchy(200_001) ** 3
    weight = rng.random(200_001)
    means = {
        compute_weighted_mean(values.__getitem__, len(values), weight, SERIAL_COMM, ThreadPool(size))
        for size in (1, 2, 3)
    }
    assert len(means) == 1
    assert means.pop() == pytest.approx(math.fsum(values * weight) / math.fsum(weight), rel=1e-15)


def compute_reference_quantile(values, alpha):
    ordered = sorted(values)
    position = Fraction(str(alpha)) * len(values)
    return (ordered[math.ceil(position) - 1] + ordered[math.floor(position)]) / 2


@hypothesis_settings
@given(
    st.lists(st.tuples(float_strategy, st.integers(1, 4)), min_size=1, max_size=40),
    st.sampled_from([0.01, 0.1, 0.25, 0.5, 0.7, 0.9, 0.99]),
)
def test_weighted_quantiles_are_those_of_repeated_rows(rows, alpha):
    values, weight = map(np.array, zip(*rows, strict=True))
    repeated = np.repeat(values, weight)
    expected = compute_reference_quantile(repeated, alpha)
    assert compute_quantile(repeated, None, alpha, SERIAL_COMM) == expected
    assert (
        compute_quantile(
            values, quantize_weights(Labels(values, 1.0 * weight), SERIAL_COMM), alpha, SERIAL_COMM
        )
        == expected
    )


def test_medians_of_many_groups_with_ties_tails_and_no_rows():
    rng = np.random.default_rng(0)
    groups = [rng.normal(size=size) for size in rng.integers(1, 300, 2000)]
    groups += [rng.integers(0, 3, 1000) * 1.0, 2.0 ** np.arange(-900, 900), np.append(rng.random(999), 1e9)]
    group_offsets = np.cumsum([0, 0, *map(len, groups)])
    values = np.concatenate(groups)
    for weights in (None, np.ones(len(values), np.int64)):
        medians = compute_group_quantiles(values, weights, group_offsets, 0.5, SERIAL_COMM)
        assert medians.tolist() == [0.0, *map(np.median, groups)]


@pytest.mark.parametrize("alpha", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_selection_on_one_rank_equals_the_bucket_search_for_special_values(alpha):
    rng = np.random.default_rng(0)
    values = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 5e-324, -1e308], 3000)
    values[2000:] = np.arange(1000)
    group_offsets = np.array([0, *np.sort(rng.integers(0, 2000, 300)), 2000, 3000])
    selected, searched = (
        compute_group_quantiles(values, weights, group_offsets, alpha, SERIAL_COMM)
        for weights in (None, np.ones(len(values), np.int64))
    )
    assert selected.tobytes() == searched.tobytes()


def test_equal_weights_of_any_size_give_the_plain_median():
    for weight in (0.1, 1e-200, 3e200):
        labels = Labels(np.arange(6.0), np.full(6, weight))
        assert compute_quantile(labels.target, quantize_weights(labels, SERIAL_COMM), 0.5, SERIAL_COMM) == 2.5
