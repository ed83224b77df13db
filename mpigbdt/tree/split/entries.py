"""Find the rows of candidate bins, in the order of their values. Teams exchange such rows as entries."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import int64, uint64

from mpigbdt.compiled.intrinsics import compress_store, count_set_bits, prefetch
from mpigbdt.compiled.kernel import allocating_helper, helper, inlined
from mpigbdt.compiled.sorting import argsort_stable
from mpigbdt.compiled.types import Array, ArraySpec, Bytes, Floats, Ints, Ints3D, UInt32s, UInt32s2D
from mpigbdt.compiled.vectors import VECTOR_WIDTH, gather_vector, to_bitmask
from mpigbdt.dataset.dense import DenseColumns, get_column_values, get_value
from mpigbdt.tree.histogram.layout import load_two_lanes
from mpigbdt.tree.records import IN_BAG, NO_LABEL, Nodes, make_record_dtype
from mpigbdt.tree.row_labels import RowLabels
from mpigbdt.tree.split.candidates import Candidates

ENTRY = make_record_dtype(value=float, gradient=int, hessian=int)
Entries = Annotated[Array, ArraySpec([ENTRY])]

MAX_BATCH_ENTRIES = 2**19  # Candidates are processed in batches of about this many rows.

# Visiting one row of a presorted column costs 1.
_FILTER_ROW_COST = 6  # to test the code of one of a node's rows
_SORT_ROW_COST = 60
_EVALUATE_SPLIT_COST = 8
PREFETCH_DISTANCE = 48  # in rows
_SORTED_PREFETCH_DISTANCE = 128  # in rows of a presorted column


class RowFinder(NamedTuple):
    """The arrays in which one thread finds the rows of candidate bins."""

    dense: DenseColumns
    code_offsets: Ints  # as in Bins
    rows: UInt32s  # as in GrowingTree
    nodes: Nodes  # this and the next are those of the batch
    spans: Ints3D
    gradient_pairs: Ints
    row_labels: RowLabels


class _SortBuffers(NamedTuple):
    """The scratch memory for filtering and sorting a node's rows."""

    is_candidate_code: Bytes  # all zero between uses
    values: Floats
    order: UInt32s2D  # [result or scratch, row]


@helper
def get_candidate_range(
    candidates: Candidates, finder: RowFinder, worker_index: int, worker_count: int
) -> tuple[int, int]:
    """Return the start and stop of one worker's range of `candidates`. All ranges cost about the same."""
    total_cost = 0
    preceding_cost = 0
    start = 0
    stop = 0
    # Pass 0 computes the total cost. Pass 1 assigns each candidate by the midpoint of its cost.
    for pass_index in range(2 * (worker_count > 1)):
        for index in range(candidates.size):
            candidate = candidates[index]
            sorted_start, sorted_stop = _get_sorted_row_range(
                candidate, finder.code_offsets, finder.dense.sorted_row_offsets
            )
            batch_index = candidate.batch_index
            node_row_count = finder.spans[batch_index, IN_BAG, 1] - finder.spans[batch_index, IN_BAG, 0]
            find_cost = min(sorted_stop - sorted_start, node_row_count)
            cost = _EVALUATE_SPLIT_COST * (candidate.row_count + 2) + find_cost
            scaled_midpoint = (2 * preceding_cost + cost) * worker_count * pass_index
            start += pass_index and scaled_midpoint < 2 * total_cost * worker_index
            stop += pass_index and scaled_midpoint < 2 * total_cost * (worker_index + 1)
            total_cost += cost * (1 - pass_index)
            preceding_cost += cost * pass_index
    return start, stop if worker_count > 1 else candidates.size


@inlined
def _get_sorted_row_range(candidate: Any, code_offsets: Ints, sorted_row_offsets: UInt32s) -> tuple[int, int]:
    """Return the range of the presorted column that holds the rows of all nodes in the bin `candidate`."""
    column_start = code_offsets[candidate.column]
    column_stop = code_offsets[candidate.column + 1]
    stop_index = column_start + candidate.stop_code
    start = int64(sorted_row_offsets[uint64(column_start + candidate.start_code)])
    # The element of the missing code holds the end of the column's last code.
    stop = int64(sorted_row_offsets[uint64(stop_index if stop_index < column_stop else column_start)])
    return start, stop


@allocating_helper
def find_candidate_rows(candidates: Candidates, finder: RowFinder) -> tuple[Array, Array]:
    """Return this team's rows in `candidates`, bin after bin, and the offsets [candidate + 1] of the bins.

    The rows of a bin are in the order of their values, and PREFETCH_DISTANCE arbitrary ones follow the last.
    The candidates of one node and column use the cheaper of two filters. A large node's rows are filtered
    from the presorted column. A small node's are too sparse there, and are filtered from its span and sorted.
    """
    max_row_count = _measure_candidates(candidates, finder)[1]
    rows = np.empty(max_row_count + PREFETCH_DISTANCE, np.uint32)
    row_offsets = np.empty(candidates.size + 1, np.int64)
    buffers = _SortBuffers(
        np.zeros(finder.dense.max_code_count, np.uint8),
        np.empty(max_row_count),
        np.empty((2, max_row_count), np.uint32),
    )
    _filter_candidate_rows(candidates, finder, buffers, rows, row_offsets)
    return rows, row_offsets


@inlined
def _measure_candidates(candidates: Candidates, finder: RowFinder) -> tuple[int, int]:
    """Return the length of `candidates` in the presorted columns, and a bound on this team's rows in them."""
    sorted_row_count = 0
    max_row_count = 0
    for candidate in candidates:
        start, stop = _get_sorted_row_range(candidate, finder.code_offsets, finder.dense.sorted_row_offsets)
        sorted_row_count += stop - start
        max_row_count += min(candidate.row_count, stop - start)
    return sorted_row_count, max_row_count


@helper
def _filter_candidate_rows(
    candidates: Candidates, finder: RowFinder, buffers: _SortBuffers, rows: UInt32s, row_offsets: Ints
) -> None:
    """Fill `rows` and `row_offsets` as `find_candidate_rows` describes."""
    row_offsets[0] = 0
    group_start = 0
    while group_start < candidates.size:
        batch_index = candidates[group_start].batch_index
        column = candidates[group_start].column
        group_stop = group_start + 1
        while (
            group_stop < candidates.size
            and candidates[group_stop].batch_index == batch_index
            and candidates[group_stop].column == column
        ):
            group_stop += 1
        group = candidates[group_start:group_stop]
        sorted_row_count, max_row_count = _measure_candidates(group, finder)
        node_rows = finder.rows[finder.spans[batch_index, IN_BAG, 0] : finder.spans[batch_index, IN_BAG, 1]]
        node_filter_cost = _FILTER_ROW_COST * node_rows.size + _SORT_ROW_COST * max_row_count
        label = finder.nodes[batch_index].row_label
        if sorted_row_count < node_filter_cost and label != NO_LABEL:
            _filter_sorted_rows(group, finder, label, rows, row_offsets[group_start:])
        else:
            _filter_node_rows(group, finder.dense, node_rows, buffers, rows, row_offsets[group_start:])
        group_start = group_stop


@inlined
def _filter_sorted_rows(
    candidates: Candidates, finder: RowFinder, label: int, rows: UInt32s, row_offsets: Ints
) -> None:
    """Append the rows with `label` in each of one column's `candidates` to `rows`, from the presorted column.

    They start at `row_offsets[0]`, and the later elements receive the stop of each candidate.
    """
    dense = finder.dense
    sorted_rows = dense.sorted_rows[candidates[0].column - dense.first_column]
    row_count = row_offsets[0]
    for index in range(candidates.size):
        start, stop = _get_sorted_row_range(candidates[index], finder.code_offsets, dense.sorted_row_offsets)
        vector_stop = stop - (stop - start) % VECTOR_WIDTH
        for offset in range(start, vector_stop, VECTOR_WIDTH):
            prefetch(sorted_rows, offset + _SORTED_PREFETCH_DISTANCE)
            member_bits = to_bitmask(gather_vector(finder.row_labels, sorted_rows, offset) == label)
            compress_store(rows, row_count, sorted_rows, offset, member_bits)
            row_count += count_set_bits(member_bits)
        for offset in range(vector_stop, stop):
            row = sorted_rows[uint64(offset)]
            rows[uint64(row_count)] = row  # The next match overwrites any other row.
            row_count += finder.row_labels[row] == label
        row_offsets[index + 1] = row_count


@helper
def _filter_node_rows(
    candidates: Candidates,
    dense: DenseColumns,
    node_rows: UInt32s,
    buffers: _SortBuffers,
    rows: UInt32s,
    row_offsets: Ints,
) -> None:
    """Do what `_filter_sorted_rows` does, by testing the codes of `node_rows`. The `candidates` ascend."""
    codes = dense.codes[candidates[0].column - dense.first_column]
    values = get_column_values(dense, candidates[0].column)
    is_candidate_code = buffers.is_candidate_code
    for candidate in candidates:
        for code in range(uint64(candidate.start_code), uint64(candidate.stop_code)):
            is_candidate_code[code] = 1
    matches = rows[row_offsets[0] :]
    match_count = 0
    for index in range(node_rows.size):
        prefetch(codes, int64(node_rows[uint64(min(index + PREFETCH_DISTANCE, node_rows.size - 1))]))
        matches[uint64(match_count)] = node_rows[index]
        match_count += is_candidate_code[codes[node_rows[index]]]
    for code in range(uint64(candidates[0].start_code), uint64(candidates[-1].stop_code)):
        is_candidate_code[code] = 0

    order = buffers.order[0]
    scratch_rows = buffers.order[1]
    for index in range(match_count):
        buffers.values[index] = get_value(values, matches[index])
    argsort_stable(buffers.values, order, scratch_rows, match_count)
    for index in range(match_count):
        scratch_rows[index] = matches[order[index]]
    stop = 0
    for index in range(candidates.size):
        while stop < match_count and codes[scratch_rows[uint64(stop)]] < candidates[index].stop_code:
            matches[uint64(stop)] = scratch_rows[uint64(stop)]
            stop += 1
        row_offsets[index + 1] = row_offsets[0] + stop


@allocating_helper
def collect_entries(candidates: Candidates, finder: RowFinder) -> tuple[Array, Array]:
    """Return the entries of this team's rows in `candidates`, bin after bin, and each bin's row count."""
    rows, row_offsets = find_candidate_rows(candidates, finder)
    entries = np.empty(row_offsets[-1], ENTRY)
    row_counts = np.empty(candidates.size, np.int64)
    for index in range(candidates.size):
        start = row_offsets[index]
        stop = row_offsets[index + 1]
        row_counts[index] = stop - start
        _gather_entries(finder, candidates[index].column, rows[start:], entries[start:stop])
    return entries, row_counts


@helper
def _gather_entries(finder: RowFinder, column: int, rows: UInt32s, entries: Entries) -> None:
    """Fill `entries` with the values in `column` and the gradient pairs of as many of `rows`."""
    values = get_column_values(finder.dense, column)
    for index in range(entries.size):
        # Nearly every load misses the cache. Prefetching an invalid row is useless, but harmless.
        prefetched_row = int64(rows[uint64(index + PREFETCH_DISTANCE)])
        if values.float32_values.size:
            prefetch(values.float32_values, prefetched_row)
        else:
            prefetch(values.float64_values, prefetched_row)
        prefetch(finder.gradient_pairs, 2 * prefetched_row)
        row = int64(rows[uint64(index)])
        entry = entries[uint64(index)]
        entry.value = get_value(values, row)
        entry.gradient, entry.hessian = load_two_lanes(finder.gradient_pairs, 2 * row)
