"""Find each new node's best split among the sparse features, from the histograms of histogram/sparse.py.

A split is evaluated from one side of the zeros. The bins of each side are listed from the far end inwards, so
a running sum is all that most features need.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from mpigbdt.compiled.intrinsics import allocate_aligned
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Ints, Ints2D, Ints3D, UInt32s
from mpigbdt.dataset.sparse import FLAG_BITS, MISSING_FLAG, MIXED_FLAG, POSITIVE_FLAG, RowBins, SparseColumns
from mpigbdt.tree.gain import (
    RELATIVE_MARGIN,
    Sums,
    can_reach_score,
    can_split,
    evaluate_threshold,
    get_node_sums,
    is_split_allowed,
)
from mpigbdt.tree.histogram.layout import (
    COUNT_LANE,
    FOUR_LANES,
    GRADIENT_LANE,
    HESSIAN_LANE,
    POSITIVE_LANE,
    load_four_lanes,
)
from mpigbdt.tree.histogram.sparse import (
    BIN_INDEX_SHIFT,
    ROW_COUNT_MASK,
    accumulate_sparse_rows,
    move_occupied_bins,
    subtract_from_parent,
)
from mpigbdt.tree.nodes import order_siblings_by_size
from mpigbdt.tree.records import IN_BAG, NONE, GrowingTree, Splits, TreeParams
from mpigbdt.tree.sampling import FeatureSample, is_column_usable
from mpigbdt.tree.split.bounds import can_box_reach_score

_ALL_BITS = -1


class SparseSearch(NamedTuple):
    """This rank's sparse columns and the memory to search them. Each thread has one part of the bins."""

    columns: SparseColumns
    row_bins: RowBins
    bin_sums: Ints  # four lanes for every bin; all zero between uses
    histograms: Ints2D  # [part, word]: the histograms of the nodes
    # [part, node, start or stop] in `histograms`. The start is NONE if the histogram is not stored.
    # The element [part, -1, 0] is the number of words in use.
    histogram_ranges: Ints3D
    row_labels: Ints  # [row]: the label of its node; empty if no bin has several values


def make_sparse_search(
    columns: SparseColumns, row_bins: RowBins, node_capacity: int, cache_word_count: int
) -> SparseSearch:
    """Allocate a search for `node_capacity` nodes, with about `cache_word_count` words of histograms."""
    part_count, row_count = row_bins.row_offsets.shape
    bin_sums = allocate_aligned((4 * len(columns.bin_descriptors),), np.int64)
    bin_sums[:] = 0
    max_histogram_words = 4 * (int(np.diff(row_bins.part_offsets).max()) + 1)
    part_word_count = cache_word_count // part_count + 2 * max_histogram_words
    has_mixed_bins = (columns.bin_descriptors & MIXED_FLAG).any()
    return SparseSearch(
        columns=columns,
        row_bins=row_bins,
        bin_sums=bin_sums,
        histograms=allocate_aligned((part_count, part_word_count), np.int64),
        histogram_ranges=np.empty((part_count, node_capacity + 1, 2), np.int64),
        row_labels=np.zeros(row_count if has_mixed_bins else 0, np.int64),
    )


@helper
def find_sparse_splits(
    tree: GrowingTree,
    search: SparseSearch,
    part: int,
    start_node: int,
    stop_node: int,
    feature_indices: Ints,
    directions: Ints,
    sample: FeatureSample,
    params: TreeParams,
    best_splits: Splits,
) -> None:
    """Search one `part` of the bins for a range of nodes, and improve their `best_splits` [batch index].

    The range holds the root, or pairs of siblings. `feature_indices` and the monotone `directions` are
    indexed by column.
    """
    nodes = tree.nodes
    columns = search.columns
    descriptors = columns.bin_descriptors
    histograms = search.histograms[part]
    ranges = search.histogram_ranges[part]
    bin_sums = search.bin_sums
    start_bin = search.row_bins.part_offsets[part]
    stop_bin = search.row_bins.part_offsets[part + 1]
    used_word_count = ranges[-1, 0] if start_node else 0
    for left in range(start_node, stop_node, 2):
        smaller_index, larger_index = order_siblings_by_size(nodes, left)
        if not (can_split(nodes[smaller_index], params) or can_split(nodes[larger_index], params)):
            continue
        parent_start = ranges[nodes[left].parent, 0] if left else NONE
        parent_stop = ranges[nodes[left].parent, 1] if left else NONE
        for is_larger in range(2 if left else 1):
            node_index = larger_index if is_larger else smaller_index
            node = nodes[node_index]
            if is_larger and parent_start != NONE:  # The subtraction has left it in the parent's range.
                histogram = histograms[parent_start:parent_stop]
                ranges[node_index, 0] = parent_start
                ranges[node_index, 1] = parent_stop
            else:
                rows = tree.rows[tree.spans[node_index, IN_BAG, 0] : tree.spans[node_index, IN_BAG, 1]]
                row_bins = search.row_bins
                accumulate_sparse_rows(
                    row_bins.row_offsets[part], row_bins.bins, rows, tree.gradient_pairs, bin_sums
                )
                for row in rows[: search.row_labels.size]:
                    search.row_labels[row] = node.label
                if parent_start == NONE:
                    word_count = move_occupied_bins(
                        bin_sums, start_bin, stop_bin, histograms[used_word_count:]
                    )
                else:
                    word_count, sibling_word_count = subtract_from_parent(
                        histograms[parent_start:parent_stop], bin_sums, histograms[used_word_count:]
                    )
                    parent_stop = parent_start + sibling_word_count
                histogram = histograms[used_word_count : used_word_count + word_count]
                # A histogram is stored only if that leaves capacity for one more.
                is_stored = (
                    node.depth + 1 < params.max_depth
                    and used_word_count + word_count + 4 * (stop_bin - start_bin + 1) < histograms.size
                )
                ranges[node_index, 0] = used_word_count if is_stored else NONE
                ranges[node_index, 1] = used_word_count + word_count
                used_word_count += word_count * is_stored

            offset = 0
            best_split = best_splits[node_index - start_node]
            while can_split(node, params) and offset < histogram.size:
                offset = _find_next_candidate_bin(
                    histogram, offset, descriptors, node, best_split.score, params
                )
                if offset < histogram.size:
                    feature_start, offset = _get_feature_range(histogram, offset, descriptors)
                    feature_bins = histogram[feature_start:offset]
                    local_column = int64(
                        descriptors[feature_bins[COUNT_LANE] >> BIN_INDEX_SHIFT] >> FLAG_BITS
                    )
                    column = columns.first_column + local_column
                    is_usable = is_column_usable(sample, node_index - start_node, node.random_key, column)
                    if is_usable and _search_column(
                        feature_bins,
                        columns,
                        local_column,
                        search.row_labels,
                        tree.gradient_pairs,
                        feature_indices[column],
                        directions[column],
                        node,
                        params,
                        best_split,
                    ):
                        best_split.column = column
    ranges[-1, 0] = used_word_count


@inlined
def _add_bin(sums: Any, lanes: Any, sums_mask: int) -> Any:
    """Return the `lanes` of a listed bin plus `sums` if `sums_mask` is _ALL_BITS, or plus nothing if it is 0.

    The bin's index is removed from the count lane.
    """
    return (
        (sums[GRADIENT_LANE] & sums_mask) + lanes[GRADIENT_LANE],
        (sums[HESSIAN_LANE] & sums_mask) + lanes[HESSIAN_LANE],
        (sums[POSITIVE_LANE] & sums_mask) + lanes[POSITIVE_LANE],
        (sums[COUNT_LANE] & sums_mask) + (lanes[COUNT_LANE] & ROW_COUNT_MASK),
    )


@helper
def _find_next_candidate_bin(
    histogram: Ints, start_offset: int, descriptors: UInt32s, node: Any, best_score: float, params: TreeParams
) -> int:
    """Return the offset of the first bin from `start_offset` on where a split may reach `best_score`.

    A bin of missing values always qualifies. If no bin does, return `histogram.size`.
    """
    node_sums = get_node_sums(node)
    min_score = best_score * (1 - RELATIVE_MARGIN)
    previous_side = -1
    stop_sums = FOUR_LANES
    for offset in range(start_offset, histogram.size, 4):
        lanes = load_four_lanes(histogram, offset)
        descriptor = int64(descriptors[uint64(lanes[COUNT_LANE] >> BIN_INDEX_SHIFT)])
        # The running sum restarts at each column, and at each side of its zeros.
        side = descriptor | MIXED_FLAG
        sums_mask = -int64(side == previous_side)
        previous_side = side
        start_sums = _add_bin(stop_sums, FOUR_LANES, sums_mask)
        stop_sums = _add_bin(stop_sums, lanes, sums_mask)
        is_missing = descriptor & MISSING_FLAG != 0
        if not (
            _can_loose_bound_reach_score(start_sums, stop_sums, min_score, node_sums, params) | is_missing
        ):
            continue
        can_reach = can_reach_score(
            min_score, stop_sums[GRADIENT_LANE], stop_sums[HESSIAN_LANE], node_sums, params
        )
        if (can_reach & is_split_allowed(_to_sums(stop_sums), node_sums, params)) | is_missing:
            return offset
        has_inner_splits = (descriptor & MIXED_FLAG != 0) & (lanes[COUNT_LANE] & ROW_COUNT_MASK > 1)
        if has_inner_splits and can_box_reach_score(
            start_sums, stop_sums, (0, 0, 0), min_score, node_sums, params
        ):
            return offset
    return histogram.size


@inlined
def _can_loose_bound_reach_score(
    start_sums: Any, stop_sums: Any, min_score: float, node_sums: Sums, params: TreeParams
) -> bool:
    """Return False only if no split between two running sums of four lanes reaches `min_score`.

    The bound is looser than that of `can_box_reach_score`, since each side takes the corner that is best for
    it, but it has no branch.
    """
    positive_sum = stop_sums[POSITIVE_LANE] - start_sums[POSITIVE_LANE]
    min_gradient = stop_sums[GRADIENT_LANE] - positive_sum
    max_gradient = start_sums[GRADIENT_LANE] + positive_sum
    left_norm = max(-min_gradient, max_gradient) * 1.0
    right_norm = max(node_sums[0] - min_gradient, max_gradient - node_sums[0]) * 1.0
    left_weight = max(start_sums[HESSIAN_LANE], params.min_hessian_sum) + params.l2
    right_weight = max(node_sums[1] - stop_sums[HESSIAN_LANE], params.min_hessian_sum) + params.l2
    numerator = left_norm * left_norm * right_weight + right_norm * right_norm * left_weight
    can_reach = numerator >= min_score * left_weight * right_weight
    return can_reach & (stop_sums[COUNT_LANE] >= params.min_row_count)


@inlined
def _get_feature_range(histogram: Ints, offset: int, descriptors: UInt32s) -> tuple[int, int]:
    """Return the start and stop in `histogram` of all bins of the feature that has a bin at `offset`."""
    column = descriptors[histogram[offset + COUNT_LANE] >> BIN_INDEX_SHIFT] >> FLAG_BITS
    start = offset
    stop = offset + 4
    while start and descriptors[histogram[start - 4 + COUNT_LANE] >> BIN_INDEX_SHIFT] >> FLAG_BITS == column:
        start -= 4
    while (
        stop < histogram.size
        and descriptors[histogram[stop + COUNT_LANE] >> BIN_INDEX_SHIFT] >> FLAG_BITS == column
    ):
        stop += 4
    return start, stop


@helper
def _search_column(
    feature_bins: Ints,
    columns: SparseColumns,
    local_column: int,
    row_labels: Ints,
    gradient_pairs: Ints,
    feature: int,
    direction: int,
    node: Any,
    params: TreeParams,
    best_split: Any,
) -> bool:
    """Evaluate the splits of one feature in ascending order, and return whether one replaced `best_split`.

    `feature_bins` lists the node's bins of the feature: missing, negative ascending, positive descending.
    `direction` is its monotone constraint.
    """
    node_sums = get_node_sums(node)
    missing_lanes = FOUR_LANES
    stored_lanes = FOUR_LANES
    positive_word_count = 0
    for offset in range(0, feature_bins.size, 4):
        descriptor = columns.bin_descriptors[feature_bins[offset + COUNT_LANE] >> BIN_INDEX_SHIFT]
        stored_lanes = _add_bin(stored_lanes, load_four_lanes(feature_bins, offset), _ALL_BITS)
        missing_lanes = stored_lanes if descriptor & MISSING_FLAG else missing_lanes
        positive_word_count += 4 * (descriptor & POSITIVE_FLAG != 0)
    zero_lanes = (
        node.gradient_sum - stored_lanes[GRADIENT_LANE],
        node.hessian_sum - stored_lanes[HESSIAN_LANE],
        0,
        node.row_count - stored_lanes[COUNT_LANE],
    )
    missing_sums = _to_sums(missing_lanes)
    zero_step = feature_bins.size - positive_word_count
    start_sums = FOUR_LANES
    is_improved = False
    needs_value_above = False  # whether the best split follows the last bin that was visited
    for step in range(4 * (missing_lanes[HESSIAN_LANE] > 0), feature_bins.size + 4, 4):
        offset = step if step < zero_step else feature_bins.size + zero_step - step
        lanes = zero_lanes if step == zero_step else load_four_lanes(feature_bins, offset)
        if not lanes[HESSIAN_LANE]:
            continue
        stop_sums = _add_bin(start_sums, lanes, _ALL_BITS)
        first_value = 0.0
        last_value = 0.0
        if step != zero_step:
            bin_index = lanes[COUNT_LANE] >> BIN_INDEX_SHIFT
            start_entry = int64(columns.bin_ranges[bin_index, 0])
            stop_entry = int64(columns.bin_ranges[bin_index, 1])
            first_value = columns.values[start_entry]
            last_value = first_value
            is_mixed = columns.bin_descriptors[bin_index] & MIXED_FLAG != 0
        else:
            start_entry = 0
            stop_entry = 0
            is_mixed = False
        if is_mixed:
            min_score = best_split.score * (1 - RELATIVE_MARGIN)
            negated_missing = -missing_sums[0], -missing_sums[1], -missing_sums[2]  # which sends them left
            can_reach = can_box_reach_score(start_sums, stop_sums, (0, 0, 0), min_score, node_sums, params)
            if not (
                needs_value_above
                or can_reach
                or can_box_reach_score(start_sums, stop_sums, negated_missing, min_score, node_sums, params)
            ):
                start_sums = stop_sums
                continue

        # A mixed bin has several values, so the splits between the node's entries in it are evaluated too.
        present_sums = _to_sums(start_sums)
        is_first_entry = True
        for entry in range(start_entry, stop_entry if is_mixed else start_entry):
            row = int64(columns.rows[entry])
            value = columns.values[entry]
            if row_labels[row] != node.label:
                continue
            if is_first_entry:
                best_split.value_above = value if needs_value_above else best_split.value_above
                needs_value_above = False
                is_first_entry = False
            elif last_value < value and evaluate_threshold(
                present_sums, missing_sums, feature, last_value, direction, node, params, best_split
            ):
                best_split.value_above = value
                is_improved = True
            present_sums = (
                present_sums[0] + gradient_pairs[2 * row],
                present_sums[1] + gradient_pairs[2 * row + 1],
                present_sums[2] + 1,
            )
            last_value = value
        if needs_value_above:
            best_split.value_above = first_value
        needs_value_above = evaluate_threshold(
            _to_sums(stop_sums), missing_sums, feature, last_value, direction, node, params, best_split
        )
        start_sums = stop_sums
        is_improved = is_improved or needs_value_above

    if needs_value_above:  # The split separates the present values from the missing ones.
        best_split.value_below = np.inf
        best_split.value_above = np.inf
    elif is_improved and columns.zero_edges.size:
        middle_edge = _find_middle_edge(columns, local_column, best_split.value_below, best_split.value_above)
        best_split.value_below = middle_edge
        best_split.value_above = middle_edge
    if is_improved:
        best_split.code_below = 0
        best_split.code_above = 0
    return is_improved


@inlined
def _to_sums(lanes: Any) -> Sums:
    """Return the gradient sum, hessian sum and row count among four `lanes`."""
    return lanes[GRADIENT_LANE], lanes[HESSIAN_LANE], lanes[COUNT_LANE]


@helper
def _find_middle_edge(
    columns: SparseColumns, local_column: int, value_below: float, value_above: float
) -> float:
    """Return the hist method's threshold: the middle one of the column's bin edges between two values.

    `value_below` and `value_above` are bin edges or zero.
    """
    values = columns.values[columns.column_offsets[local_column] : columns.train_stops[local_column]]
    edge_count = 0
    value = value_below
    while value < value_above:
        edge_count += 1
        value = _find_next_value(values, value)
    edge = value_below
    for _ in range((edge_count - 1) // 2):
        edge = _find_next_value(values, edge)
    return edge or columns.zero_edges[local_column]


@inlined
def _find_next_value(values: Any, value: float) -> float:
    """Return the smallest of zero and `values` that exceeds `value`, or inf. `values` ascend after NaN."""
    low = 0
    high = values.size
    while low < high:
        middle = (low + high) // 2
        if values[middle] > value:
            high = middle
        else:
            low = middle + 1
    next_value = values[low] if low < values.size else np.inf
    return 0.0 if value < 0.0 < next_value else next_value
