"""Finds each feature's bin edges, and maps values to codes. The edges do not depend on the rank count."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import uint64

from mpigbdt.compiled.hashing import draw_uniforms
from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Array, FeatureValues, Floats
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.ordering import find_run_starts
from mpigbdt.parallel.threads import ThreadPool

MAX_FLOAT = float(np.finfo(np.float64).max)
NUMERIC = -1  # This is the category count of a numeric column.
MAX_SINGLE_VALUE_BINS = 255  # Up to this many distinct values, the exact method gives each value one bin.
_MAX_FINE_BINS = 4096
_MAX_TOTAL_FINE_BINS = 2**21  # Every rank stores the bins of all features, so a very wide table gets fewer.
_BINS_PER_SQRT_ROWS = 4
_BINS_PER_FOURTH_ROOT_ROWS = 56  # This limits tall tables, whose histograms would not fit in the cache.
_SAMPLE_ROW_COUNT = 200_000
_MIN_SAMPLE_ROWS_PER_BIN = 16
_SAMPLE_KEY = 0xB145
_BATCH_VALUE_COUNT = 2**17  # The sampled values per worker and batch. A batch has at least one column.
_PROBE_VALUES_PER_BIN = 4
_MAX_CAPPING_ITERATIONS = 32
_INTERLEAVED_SEARCH_COUNT = 64


class BinningRule(NamedTuple):
    """The rule for a numeric column: one bin per value if there are few, or else edges from a sample."""

    max_distinct_count: int  # Up to this many distinct values, each value gets one bin.
    compute_edges: Callable[[Array], Array]  # It takes a sorted sample without missing values.


def find_bin_edges(
    get_column: Callable[[int], Array],
    category_counts: Sequence[int],
    row_ids: Array,
    max_bins: int | None,
    comm: Communicator,
    pool: ThreadPool,
) -> list[Array]:
    """Return each column's ascending bin edges. This is collective.

    A value belongs to the first bin whose edge is not less than the value. The last bin has no edge.

    Args:
        get_column: It returns the training values [local rows] of the column with the given index.
        category_counts: Each column's number of categories, or `NUMERIC`.
        row_ids: The global ids [local rows] of the training rows, which determine the sample.
        max_bins: The hist method's limit, or None for the exact method, whose bins affect only its speed.
    """
    total_row_count = comm.allreduce_sum(len(row_ids))
    if max_bins:
        rule = BinningRule(
            max_bins, lambda sample: compute_quantile_edges(*count_distinct_values(sample), max_bins)
        )
    else:
        rule = BinningRule(
            MAX_SINGLE_VALUE_BINS,
            partial(_compute_fine_edges, row_count=total_row_count, column_count=len(category_counts)),
        )
    sample_mask = draw_sample_mask(row_ids, total_row_count, rule.max_distinct_count)
    sample_rows = slice(None) if sample_mask is None else np.flatnonzero(sample_mask)

    numeric_columns = [index for index, count in enumerate(category_counts) if count == NUMERIC]
    columns_per_worker = 1 + _BATCH_VALUE_COUNT // min(total_row_count, _SAMPLE_ROW_COUNT)
    batch_size = comm.size * pool.size * columns_per_worker
    local_edges: dict[int, Array] = {}
    for start in range(0, len(numeric_columns), batch_size):
        batch = numeric_columns[start : start + batch_size]
        summaries = pool.map(
            lambda index: _summarize_column(get_column(index), sample_rows, rule.max_distinct_count), batch
        )
        # The columns of a batch are assigned to the ranks in round-robin order.
        summaries_by_rank = comm.alltoall([summaries[rank :: comm.size] for rank in range(comm.size)])
        batch_edges = pool.map(
            partial(_compute_column_edges, rule=rule), zip(*summaries_by_rank, strict=True)
        )
        local_edges.update(zip(batch[comm.rank :: comm.size], batch_edges, strict=True))
    numeric_edges = {
        index: edges for rank_edges in comm.allgather(local_edges) for index, edges in rank_edges.items()
    }
    # A category is an integer, so edges at the half-integers give each category one bin.
    return [
        numeric_edges.get(index, np.arange(count - 1) + 0.5) for index, count in enumerate(category_counts)
    ]


def draw_sample_mask(row_ids: Array, total_row_count: int, bin_count: int) -> Array | None:
    """Return the mask over `row_ids` of the rows that determine the edges, or None if all rows do."""
    sample_fraction = max(_SAMPLE_ROW_COUNT, _MIN_SAMPLE_ROWS_PER_BIN * bin_count) / total_row_count
    if sample_fraction >= 1:
        return None
    return draw_uniforms(_SAMPLE_KEY, row_ids) < sample_fraction


def _summarize_column(
    column: Array, sample_rows: Array | slice, max_distinct_count: int
) -> tuple[Array, Array]:
    """Return the sample of this rank's `column`, and up to `max_distinct_count` + 1 distinct values."""
    sample = column[sample_rows]
    # A short prefix usually proves that there are too many distinct values, without a sort of the column.
    probe = sample[: _PROBE_VALUES_PER_BIN * max_distinct_count]
    distinct_values = _deduplicate_sorted(_merge_values([probe]))
    if len(distinct_values) <= max_distinct_count:
        distinct_values = _deduplicate_sorted(_merge_values([_deduplicate_sorted(_sort_non_missing(column))]))
    return sample, distinct_values[: max_distinct_count + 1]


def _compute_column_edges(summaries: Sequence[tuple[Array, Array]], rule: BinningRule) -> Array:
    """Return one column's bin edges, from every rank's result of `_summarize_column`."""
    samples, distinct_values_by_rank = zip(*summaries, strict=True)
    distinct_values = _deduplicate_sorted(_merge_values(distinct_values_by_rank))
    if len(distinct_values) <= rule.max_distinct_count:
        return _compute_midpoints(distinct_values[:-1], distinct_values[1:])
    sample = _merge_values(samples)
    return rule.compute_edges(sample if len(sample) else distinct_values[: rule.max_distinct_count + 1])


def _sort_non_missing(values: Array) -> Array:
    """Return the elements of `values` that are not NaN, in ascending order."""
    sorted_values = np.sort(values)
    return sorted_values[: np.searchsorted(sorted_values, sorted_values.dtype.type(np.nan))]


def _merge_values(arrays: Sequence[Array]) -> Array:
    """Return the sorted float64 values of all `arrays`, without NaN and with `-MAX_FLOAT` for -inf."""
    return np.maximum(_sort_non_missing(np.concatenate(arrays)), -MAX_FLOAT, dtype=np.float64)


def _deduplicate_sorted(sorted_values: Array) -> Array:
    """Return the distinct elements of a sorted array."""
    return sorted_values[find_run_starts(sorted_values)]


@inlined
def compute_midpoint(lower: float, upper: float) -> float:
    """Return a threshold with `lower <= threshold < upper`, halfway between them if that is representable.

    If the arguments are equal, the result is that value. It is finite unless `lower` is +inf.
    """
    lower = max(lower, -MAX_FLOAT)
    midpoint = lower / 2 + min(upper, MAX_FLOAT) / 2
    return (midpoint if lower <= midpoint < upper else lower) + 0.0  # The addition turns -0.0 into 0.0.


@kernel
def _compute_midpoints(lower_values: Floats, upper_values: Floats) -> Array:
    """Apply `compute_midpoint` elementwise to two arrays of equal length."""
    midpoints = np.empty(lower_values.size)
    for index in range(lower_values.size):
        midpoints[index] = compute_midpoint(lower_values[index], upper_values[index])
    return midpoints


@kernel
def count_distinct_values(sorted_values: Floats) -> tuple[Array, Array]:
    """Return the distinct values of a sorted array without NaN, and the number of occurrences of each."""
    distinct_values = np.empty(sorted_values.size)
    counts = np.empty(sorted_values.size, np.int64)
    distinct_count = 0
    run_length = 0
    for index in range(sorted_values.size):
        starts_run = index == 0 or sorted_values[index] != sorted_values[uint64(index - 1)]
        # The arithmetic on `starts_run` avoids an unpredictable branch.
        distinct_count += starts_run
        run_length = run_length * (1 - starts_run) + 1
        distinct_values[uint64(distinct_count - 1)] = sorted_values[index]
        counts[uint64(distinct_count - 1)] = run_length
    return distinct_values[:distinct_count], counts[:distinct_count]


def compute_quantile_edges(values: Array, counts: Array, bin_count: int) -> Array:
    """Return the edges of at most `bin_count` bins with about equal row counts.

    `values` are distinct and ascending, and `counts` are their row counts. The counts are capped at
    the size of one bin, so that a frequent value does not use up several bins.
    """
    for _ in range(_MAX_CAPPING_ITERATIONS):
        rows_per_bin = max(1, counts.sum() // bin_count)
        if counts.max() <= rows_per_bin:
            break
        counts = np.minimum(counts, rows_per_bin)
    cumulative_counts = np.cumsum(counts)
    quantile_counts = (np.arange(1, bin_count) * cumulative_counts[-1] + bin_count - 1) // bin_count
    last_indices = _deduplicate_sorted(np.searchsorted(cumulative_counts, quantile_counts))
    last_indices = last_indices[last_indices < len(values) - 1]
    return _compute_midpoints(values[last_indices], values[last_indices + 1])


def _compute_fine_edges(sample: Array, row_count: int, column_count: int) -> Array:
    """Return the exact method's bin edges for a sorted `sample` of one column of a table of this size.

    The bin count is a power of two. Bins are narrower in the tails, where a split's score changes fastest.
    A frequent value has empty bins on both sides, in proportion to its row count. So it still has a
    separate bin when a small node merges adjacent bins.
    """
    limit_by_rows = min(_BINS_PER_SQRT_ROWS * row_count**0.5, _BINS_PER_FOURTH_ROOT_ROWS * row_count**0.25)
    target_bin_count = min(limit_by_rows, _MAX_FINE_BINS, _MAX_TOTAL_FINE_BINS / column_count)
    min_bin_count = 2 * (MAX_SINGLE_VALUE_BINS + 1)
    bin_count = 2 ** math.ceil(math.log2(max(target_bin_count, min_bin_count)))
    quantiles = (1 - np.cos(np.pi * np.arange(1, bin_count) / bin_count)) / 2
    edges = sample[(quantiles * (len(sample) - 1)).astype(np.int64)]
    # In each run of equal edges, the first half moves to the next smaller float.
    run_midpoints = (np.searchsorted(edges, edges) + np.searchsorted(edges, edges, "right")) // 2
    preceding_floats = np.nextafter(np.maximum(edges, -MAX_FLOAT / 2), -np.inf)
    return np.where(np.arange(bin_count - 1) < run_midpoints, np.minimum(preceding_floats, edges), edges)


@kernel
def map_to_codes(values: FeatureValues, edges: Floats) -> Array:
    """Return the uint16 code of each of `values`: 0 for NaN, or else 1 + the index of its bin in `edges`."""
    depth = 0
    while 1 << depth <= edges.size:
        depth += 1
    # The search tree is stored in heap order, because the compiler turns a binary search of a sorted
    # array into unpredictable branches.
    search_tree = np.empty(1 << depth)
    for level in range(depth):
        for level_offset in range(1 << level):
            edge_index = ((2 * level_offset + 1) << (depth - level - 1)) - 1
            search_tree[(1 << level) + level_offset] = (
                edges[edge_index] if edge_index < edges.size else np.inf
            )
    codes = np.empty(values.size, np.uint16)
    # Interleaved searches hide each other's memory latency.
    nodes = np.empty(_INTERLEAVED_SEARCH_COUNT, np.uint64)
    for start in range(0, values.size, nodes.size):
        chunk = values[start : start + nodes.size]
        for index in range(chunk.size):
            nodes[index] = 1
        for _ in range(depth):
            for index in range(chunk.size):
                nodes[index] += nodes[index] + uint64(search_tree[nodes[index]] < chunk[index])
        for index in range(chunk.size):
            is_present = chunk[index] == chunk[index]
            codes[uint64(start + index)] = (nodes[index] - uint64(search_tree.size - 1)) * uint64(is_present)
    return codes
