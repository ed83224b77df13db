"""The exact method's last step: evaluate every split inside the bins that the bounds did not rule out."""

from typing import Any

import numpy as np
from numba import int64, uint64

from mpigbdt.compiled.intrinsics import prefetch
from mpigbdt.compiled.kernel import allocating_helper, helper, inlined
from mpigbdt.compiled.sorting import argsort_stable
from mpigbdt.compiled.types import Ints, UInt32s
from mpigbdt.dataset.dense import ColumnValues, get_column_values, get_value
from mpigbdt.tree.gain import RELATIVE_MARGIN, can_reach_score, evaluate_threshold, get_node_sums
from mpigbdt.tree.histogram.layout import load_two_lanes
from mpigbdt.tree.records import Nodes, Splits, TreeParams
from mpigbdt.tree.split.candidates import Candidates
from mpigbdt.tree.split.entries import (
    MAX_BATCH_ENTRIES,
    PREFETCH_DISTANCE,
    Entries,
    RowFinder,
    find_candidate_rows,
)


@allocating_helper
def search_candidates(
    candidates: Candidates,
    finder: RowFinder,
    feature_indices: Ints,
    directions: Ints,
    params: TreeParams,
    edge_splits: Splits,
    best_splits: Splits,
) -> None:
    """Evaluate every split inside `candidates`, on a team that holds all rows.

    Rows are found in batches of bounded size. The other arguments are those of `search_entries`.
    """
    start = 0
    row_count = 0
    for stop in range(1, candidates.size + 1):
        row_count += candidates[stop - 1].row_count
        if row_count >= MAX_BATCH_ENTRIES or stop == candidates.size:
            batch = candidates[start:stop]
            rows = find_candidate_rows(batch, finder)[0]
            _search_found_rows(
                batch, rows, finder, feature_indices, directions, params, edge_splits, best_splits
            )
            start = stop
            row_count = 0


@helper
def _search_found_rows(
    candidates: Candidates,
    rows: UInt32s,
    finder: RowFinder,
    feature_indices: Ints,
    directions: Ints,
    params: TreeParams,
    edge_splits: Splits,
    best_splits: Splits,
) -> None:
    """Evaluate every split inside `candidates`, whose `rows` are from `find_candidate_rows`."""
    for row in rows[:PREFETCH_DISTANCE]:
        prefetch(finder.gradient_pairs, 2 * int64(row))
    offset = 0
    for candidate in candidates:
        batch_index = uint64(candidate.batch_index)
        _search_bin(
            candidate,
            rows[offset:],
            get_column_values(finder.dense, candidate.column),
            finder.gradient_pairs,
            finder.nodes[batch_index],
            feature_indices[uint64(candidate.column)],
            directions[uint64(candidate.column)],
            params,
            edge_splits[batch_index],
            best_splits[batch_index],
        )
        offset += candidate.row_count


@allocating_helper
def search_entries(
    candidates: Candidates,
    entries: Entries,
    nodes: Nodes,
    feature_indices: Ints,
    directions: Ints,
    params: TreeParams,
    edge_splits: Splits,
    best_splits: Splits,
) -> None:
    """Evaluate every split inside `candidates`, and store those that improve on `best_splits` there.

    `entries` has the rows of all teams, bin after bin. `nodes`, `edge_splits` and `best_splits` are [batch
    index]; `feature_indices` and the monotone `directions` are [column]. A split in `edge_splits` that is
    adjacent to a candidate bin gets the node's nearest value in that bin.
    """
    max_row_count = 0
    for candidate in candidates:
        max_row_count = max(max_row_count, candidate.row_count)
    values = ColumnValues(np.empty(0, np.float32), np.empty(max_row_count))
    gradient_pairs = np.empty(2 * max_row_count, np.int64)
    order = np.empty((2, max_row_count + PREFETCH_DISTANCE), np.uint32)
    offset = 0
    for candidate in candidates:
        for row in range(candidate.row_count):
            entry = entries[offset + row]
            values.float64_values[row] = entry.value
            gradient_pairs[2 * row] = entry.gradient
            gradient_pairs[2 * row + 1] = entry.hessian
        offset += candidate.row_count
        argsort_stable(values.float64_values, order[0], order[1], candidate.row_count)
        _search_bin(
            candidate,
            order[0],
            values,
            gradient_pairs,
            nodes[candidate.batch_index],
            feature_indices[candidate.column],
            directions[candidate.column],
            params,
            edge_splits[candidate.batch_index],
            best_splits[candidate.batch_index],
        )


@inlined
def _search_bin(
    candidate: Any,
    rows: UInt32s,
    values: ColumnValues,
    gradient_pairs: Ints,
    node: Any,
    feature: int,
    direction: int,
    params: TreeParams,
    edge_split: Any,
    best_split: Any,
) -> None:
    """Evaluate each split between distinct values of one bin into `best_split`, and complete `edge_split`.

    `rows` starts with the bin's indexes in `values` and `gradient_pairs`, in the order of their values.
    """
    if candidate.score_bound < best_split.score:
        return
    if edge_split.feature == feature and edge_split.code_below == candidate.start_code:
        edge_split.value_below = get_value(values, rows[candidate.row_count - 1])
    if edge_split.feature == feature and edge_split.code_above == candidate.start_code:
        edge_split.value_above = get_value(values, rows[0])
    gradient_sum = candidate.prefix_gradient
    hessian_sum = candidate.prefix_hessian
    missing_sums = candidate.missing_gradient, candidate.missing_hessian, candidate.missing_count
    node_sums = get_node_sums(node)
    min_score = best_split.score * (1 - RELATIVE_MARGIN)
    for index in range(candidate.row_count - 1):
        # Nearly every load misses the cache. Prefetching an invalid row is useless, but harmless.
        prefetch(gradient_pairs, 2 * int64(rows[uint64(index + PREFETCH_DISTANCE)]))
        gradient, hessian = load_two_lanes(gradient_pairs, 2 * int64(rows[uint64(index)]))
        gradient_sum += gradient
        hessian_sum += hessian
        can_reach = can_reach_score(min_score, gradient_sum, hessian_sum, node_sums, params)
        if missing_sums[1]:
            can_reach |= can_reach_score(
                min_score, gradient_sum + missing_sums[0], hessian_sum + missing_sums[1], node_sums, params
            )
        if not can_reach:
            continue
        value = get_value(values, rows[uint64(index)])
        next_value = get_value(values, rows[uint64(index + 1)])
        present_sums = gradient_sum, hessian_sum, candidate.prefix_count + index + 1
        if value < next_value and evaluate_threshold(
            present_sums, missing_sums, feature, value, direction, node, params, best_split
        ):
            best_split.column = candidate.column
            best_split.value_above = next_value
            min_score = best_split.score * (1 - RELATIVE_MARGIN)
