"""Tests the binning stage against oracles that use only NumPy."""

from itertools import pairwise

import numpy as np
import pytest

from mpigbdt.config import ModelSettings, ResolvedSettings
from mpigbdt.dataset.appending import append_columns
from mpigbdt.dataset.bin_edges import NUMERIC, find_bin_edges, map_to_codes
from mpigbdt.dataset.binned import build_dataset
from mpigbdt.dataset.sparse import FLAG_BITS
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.team import Team
from mpigbdt.parallel.threads import ThreadPool
from tests.support.array_training import make_array_schema, make_local_table

ROW_COUNT = 3000
LEVEL_COUNTS = {3: 5}
both_methods = pytest.mark.parametrize("method", ["exact", "hist"])


def find_edges(values, max_bins, category_count=NUMERIC):
    """Return the bin edges of one column, on one rank."""
    row_ids = np.arange(len(values))
    return find_bin_edges(
        lambda _: values, [category_count], row_ids, max_bins, Communicator(), ThreadPool()
    )[0]


def compute_expected_codes(values, edges):
    """Return 0 for NaN, and otherwise 1 + the number of `edges` that are less than the value."""
    return np.where(np.isnan(values), 0, 1 + (edges < values[:, None].astype(float)).sum(axis=1))


def make_settings(method):
    """Return resolved settings for `method`, with 1 for every `auto` value."""
    placeholders = {key: 1 for key, value in ModelSettings() if value == "auto"}
    return ResolvedSettings.from_settings(
        ModelSettings(), **placeholders | {"method": method, "max_bins": 32, "random_thresholds": False}
    )


def bin_matrix(x, method, level_counts=None):
    """Return the binned dataset of `x` [rows, features], on one rank."""
    comm = Communicator()
    y = np.zeros(len(x))
    schema = make_array_schema(x.shape[1], y, "squared_error", level_counts or {})
    team = Team(comm, [[0]], ThreadPool())
    return build_dataset([make_local_table(x, y, comm)], schema, make_settings(method), False, team)


def make_dense_matrix():
    """Return a continuous, a binary, a constant and a categorical column, the first with missing values."""
    rng = np.random.default_rng(0)
    continuous = np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.normal(size=ROW_COUNT))
    columns = [continuous, rng.integers(1, 3, ROW_COUNT), np.ones(ROW_COUNT), rng.integers(5, size=ROW_COUNT)]
    return np.column_stack(columns).astype(np.float32)


def make_sparse_matrix():
    """Return ten columns with 80% zeros and a few missing values. The first five have few distinct values."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(ROW_COUNT, 10))
    x[:, :5] = (3 * x[:, :5]).round()
    x[rng.random(x.shape) < 0.02] = np.nan
    return np.where(rng.random(x.shape) < 0.2, x, 0)


@pytest.mark.parametrize("edge_count", [0, 1, 2, 3, 254, 255, 256, 1000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_code_counts_the_edges_below_the_value(edge_count, dtype):
    rng = np.random.default_rng(edge_count)
    edges = np.sort(rng.normal(size=edge_count).round(2))
    values = np.concatenate([rng.normal(size=500), edges, [np.nan, np.inf, -np.inf, -0.0]]).astype(dtype)
    assert map_to_codes(values, edges).tolist() == compute_expected_codes(values, edges).tolist()


@pytest.mark.parametrize(("max_bins", "distinct_count"), [(16, 1), (16, 16), (None, 255)])
def test_few_distinct_values_get_edges_at_their_midpoints(max_bins, distinct_count):
    distinct_values = np.arange(distinct_count) ** 2.0
    values = np.random.default_rng(0).permutation(np.append(distinct_values.repeat(7), np.nan))
    assert (
        find_edges(values, max_bins).tolist() == ((distinct_values[:-1] + distinct_values[1:]) / 2).tolist()
    )


@pytest.mark.parametrize("max_bins", [2, 16, 250])
def test_hist_edges_are_quantiles(max_bins):
    values = np.random.default_rng(0).lognormal(size=4000)
    bins = np.split(np.sort(values), max_bins)
    expected = [(lower_bin[-1] + upper_bin[0]) / 2 for lower_bin, upper_bin in pairwise(bins)]
    assert find_edges(values, max_bins).tolist() == expected


def test_a_frequent_value_does_not_use_up_hist_bins():
    values = np.append(np.zeros(9000), np.arange(1.0, 1001))
    assert len(find_edges(values, 16)) == 15


def test_exact_bins_are_narrower_in_the_tails():
    values = np.arange(20_000.0)
    row_counts = np.bincount(np.searchsorted(find_edges(values, None), values))
    assert len(row_counts).bit_count() == 1
    assert 5 * max(row_counts[:10].max(), row_counts[-10:].max()) < row_counts[len(row_counts) // 2]


def test_every_category_gets_one_bin():
    categories = np.arange(40.0)
    assert map_to_codes(categories, find_edges(categories[:3], 8, 40)).tolist() == list(range(1, 41))


@both_methods
def test_dense_codes_and_row_counts_match_the_edges(method):
    x = make_dense_matrix()
    columns = bin_matrix(x, method, LEVEL_COUNTS).columns
    assert columns.splittable_columns.tolist() == [0, 1, 3]
    for column_index, (start, stop) in enumerate(pairwise(columns.bins.code_offsets)):
        expected = compute_expected_codes(x[:, column_index], columns.bins.upper_edges[start + 1 : stop - 1])
        assert np.array_equal(columns.dense.codes[column_index], expected)
        assert np.array_equal(
            columns.bins.row_counts[start:stop], np.bincount(expected, minlength=stop - start)
        )


def test_presorted_rows_are_the_present_rows_in_order_of_value():
    x = make_dense_matrix()
    dense = bin_matrix(x, "exact", LEVEL_COUNTS).columns.dense
    present_count = np.count_nonzero(~np.isnan(x[:, 0]))
    expected = np.argsort(x[:, 0], kind="stable")[:present_count]
    assert np.array_equal(dense.sorted_rows[0, :present_count], expected)


def test_presorted_rows_order_values_that_are_tiny_steps_apart_in_a_wide_bin():
    generator = np.random.default_rng(0)
    values = np.repeat(np.arange(1000.0), 20) + generator.integers(0, 9, 20_000) * 1e-12
    values = generator.permutation(np.append(values, [np.inf, 1e300, -1e300]))
    dense = bin_matrix(values[:, None], "exact", {}).columns.dense
    assert np.array_equal(values[dense.sorted_rows[0]], np.sort(values))


@both_methods
def test_blocks_decode_to_the_dense_codes(method):
    columns = bin_matrix(make_dense_matrix()[:, [0, 1, 1, 1]], method).columns
    blocks = columns.blocks
    code_counts = np.diff(columns.bins.code_offsets)
    assert blocks.bundle_sizes.any()
    for index, column_index in enumerate(blocks.columns):
        slot_values = blocks.codes[:, blocks.slot_indices[index]].astype(int)
        decoded = slot_values // blocks.multipliers[index] % code_counts[column_index]
        assert np.array_equal(decoded, columns.dense.codes[column_index])


@both_methods
def test_an_appended_column_is_binned_like_an_original_column(method):
    x = make_dense_matrix()[:, [1, 0]]
    expected = bin_matrix(x, method)
    appended = append_columns(
        bin_matrix(x[:, :1], method), expected.schema, [[x[:, 1].copy()]], make_settings(method)
    )
    assert np.array_equal(appended.columns.dense.codes, expected.columns.dense.codes)
    for actual_array, expected_array in zip(appended.columns.bins, expected.columns.bins, strict=True):
        assert np.array_equal(actual_array, expected_array)


@both_methods
def test_sparse_columns_store_the_nonzero_values_or_their_upper_edges(method):
    x = make_sparse_matrix()
    sparse, _ = bin_matrix(x, method).columns.sparse
    for column, (start, stop) in zip(x.T, pairwise(sparse.column_offsets), strict=True):
        rows = sparse.rows[start:stop]
        assert np.array_equal(np.sort(rows), np.flatnonzero(column))
        expected = column[rows]
        assert np.array_equal(expected, np.roll(np.sort(expected), np.isnan(expected).sum()), equal_nan=True)
        if method == "hist":
            upper_edges = np.concatenate([[np.nan], find_edges(column, 32), [np.inf]])
            codes = compute_expected_codes(np.append(expected, 0), upper_edges[1:-1])
            expected = np.where(codes == codes[-1], 0, upper_edges[codes])[:-1]
        assert np.array_equal(sparse.values[start:stop], expected, equal_nan=True)


def test_row_bins_list_the_columns_in_which_a_row_is_nonzero():
    x = make_sparse_matrix()
    sparse, row_bins = bin_matrix(x, "exact").columns.sparse
    rows = np.arange(ROW_COUNT).repeat(np.diff(row_bins.row_offsets[0]))
    column_indices = sparse.bin_descriptors[row_bins.bins] >> FLAG_BITS
    assert np.array_equal([rows, column_indices], np.nonzero(x))
