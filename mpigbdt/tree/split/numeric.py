"""Search one numeric feature's histogram: evaluate splits at bin edges, and list the bins to search inside.

Histograms hold prefix sums here, which include bin 0, the missing values. Strips are those of screen.py.
"""

from typing import Any

import numpy as np
from numba import uint64

from mpigbdt.compiled.hashing import draw_uniform
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Ints
from mpigbdt.compiled.vectors import VECTOR_WIDTH
from mpigbdt.dataset.dense import Bins
from mpigbdt.tree.gain import Sums, evaluate_threshold
from mpigbdt.tree.histogram.layout import FeatureHistogram, get_bin_sums
from mpigbdt.tree.records import TreeParams
from mpigbdt.tree.split.bounds import compute_score_bound
from mpigbdt.tree.split.candidates import Candidates
from mpigbdt.tree.split.screen import (
    ScreenBuffers,
    bound_edges,
    compute_min_separation,
    list_passed_ranges,
    make_screen,
    screen_boxes,
    screen_edges,
)

# Random thresholds use the indexes from this one down. Under a node's random key, higher indexes are taken
# by its children and its feature sample.
_THRESHOLD_DRAW_OFFSET = -16


@inlined
def search_numeric_histogram(
    histogram: FeatureHistogram,
    bins: Bins,
    node: Any,
    batch_index: int,
    params: TreeParams,
    buffers: ScreenBuffers,
    best_split: Any,
    candidates: Candidates,
) -> int:
    """Search the bin edges of a numeric feature for a split of `node` that is better than `best_split`.

    Write the bins that may contain a still better one to `candidates`, and return their number.
    """
    is_mixed = bins.has_mixed_bins[histogram.column] and not params.has_random_thresholds
    passed_count = 0
    if params.has_random_thresholds:
        best_bin = _search_random_edges(histogram, node, params, best_split)
    else:
        best_bin, passed_count = _search_bin_edges(histogram, is_mixed, node, params, buffers, best_split)
    if best_bin:
        _set_threshold(best_split, histogram, best_bin, bins)
    if not (is_mixed and passed_count + best_bin):
        return 0
    cumulative_counts = bins.cumulative_value_counts[bins.code_offsets[histogram.column] :]
    return _list_candidates(
        histogram,
        cumulative_counts,
        batch_index,
        node,
        params,
        buffers.passed_bins,
        passed_count,
        best_split,
        candidates,
    )


@inlined
def _get_present_prefix_sums(histogram: FeatureHistogram, bin_index: int) -> Sums:
    """Return the sums over the non-missing values up to and including one bin."""
    prefix_sums = get_bin_sums(histogram, bin_index)
    missing_sums = get_bin_sums(histogram, 0)
    return (
        prefix_sums[0] - missing_sums[0],
        prefix_sums[1] - missing_sums[1],
        prefix_sums[2] - missing_sums[2],
    )


@helper
def _search_bin_edges(
    histogram: FeatureHistogram,
    is_mixed: bool,
    node: Any,
    params: TreeParams,
    buffers: ScreenBuffers,
    best_split: Any,
) -> tuple[int, int]:
    """Evaluate the splits at bin edges that pass the screen, into `best_split`.

    Return the bin after which `best_split` now is, or 0 if it is unchanged, and the number of bins inside
    which a split may still match it. If `is_mixed`, `buffers.passed_bins` has the bin before each of those.
    """
    screen = make_screen(histogram, node, params)
    min_separation = compute_min_separation(screen, best_split.score)
    # Boxes also bound ranges of several bins, and most of those fail.
    stride = VECTOR_WIDTH if is_mixed and histogram.bin_count > VECTOR_WIDTH**2 else 1
    passed_count = 0
    for start_bin in range(0, (histogram.bin_count - 1) * is_mixed, VECTOR_WIDTH * stride):
        buffers.passed_bins[uint64(passed_count)] = start_bin
        passed_count += 1
    best_bin = 0
    while True:
        if is_mixed:
            strip_count = screen_boxes(screen, histogram, min_separation, passed_count, stride, buffers)
        else:
            strip_count = screen_edges(screen, histogram, min_separation, buffers.strip_starts)
        if not strip_count:
            return best_bin, 0
        max_bound = bound_edges(screen, histogram, strip_count, stride, buffers)
        # The edge with the greatest bound comes first, since its score rules out nearly all others.
        for is_second_pass in range(1 + (stride == 1)):
            if max_bound < min_separation:
                break
            limit = min_separation if is_second_pass else max_bound
            for index in range(list_passed_ranges(buffers.edge_bounds, limit, strip_count, stride, buffers)):
                bin_index = buffers.passed_bins[uint64(index)] + stride
                if bin_index != best_bin and _evaluate_bin_edge(
                    histogram, bin_index, node, params, best_split
                ):
                    best_bin = bin_index
            min_separation = compute_min_separation(screen, best_split.score)
        if not is_mixed:
            return best_bin, 0
        passed_count = list_passed_ranges(buffers.box_bounds, min_separation, strip_count, stride, buffers)
        if stride == 1:
            return best_bin, passed_count
        stride = 1


@inlined
def _evaluate_bin_edge(
    histogram: FeatureHistogram, bin_index: int, node: Any, params: TreeParams, best_split: Any
) -> bool:
    """Evaluate the split after one bin, and return whether it replaced `best_split`.

    `bin_index` is stored as a placeholder for the threshold.
    """
    present_sums = _get_present_prefix_sums(histogram, bin_index)
    missing_sums = get_bin_sums(histogram, 0)
    return evaluate_threshold(
        present_sums,
        missing_sums,
        histogram.feature,
        float(bin_index),
        histogram.direction,
        node,
        params,
        best_split,
    )


@helper
def _search_random_edges(histogram: FeatureHistogram, node: Any, params: TreeParams, best_split: Any) -> int:
    """Evaluate the splits after a random non-empty bin and after the last, into `best_split`.

    The second separates the present values from the missing ones. Return the bin after which `best_split` now
    is, or 0 if it is unchanged.
    """
    missing_hessian = get_bin_sums(histogram, 0)[1]
    total_hessian = get_bin_sums(histogram, histogram.bin_count - 1)[1]
    if total_hessian == missing_hessian:
        return 0
    first_bin = _search_hessian_prefix(histogram, missing_hessian + 1)
    last_bin = _search_hessian_prefix(histogram, total_hessian)
    random_fraction = draw_uniform(node.random_key, _THRESHOLD_DRAW_OFFSET - histogram.feature)
    random_bin = first_bin + int(random_fraction * (last_bin - first_bin))
    nonempty_bin = _search_hessian_prefix(histogram, get_bin_sums(histogram, random_bin)[1])
    best_bin = 0
    for bin_index in (nonempty_bin, last_bin):
        if _evaluate_bin_edge(histogram, bin_index, node, params, best_split):
            best_bin = bin_index
    return best_bin


@inlined
def _search_hessian_prefix(histogram: FeatureHistogram, min_hessian: int) -> int:
    """Return the first bin after bin 0 whose prefix sum of hessians is at least `min_hessian`."""
    low = 1
    high = histogram.bin_count - 1
    while low < high:
        middle = (low + high) // 2
        if get_bin_sums(histogram, middle)[1] >= min_hessian:
            high = middle
        else:
            low = middle + 1
    return low


@inlined
def _get_first_code(histogram: FeatureHistogram, bin_index: int) -> int:
    """Return the lowest code that is counted in a bin other than that of the missing values."""
    return ((bin_index - 1) << histogram.shift) + 1


@inlined
def _set_threshold(split: Any, histogram: FeatureHistogram, best_bin: int, bins: Bins) -> None:
    """Set the column of the `split` after `best_bin`, and the codes and values on both sides of it."""
    split.column = histogram.column
    left_hessian = get_bin_sums(histogram, best_bin)[1]
    next_bin = best_bin + 1  # This advances to the next non-empty bin.
    while next_bin < histogram.bin_count and get_bin_sums(histogram, next_bin)[1] == left_hessian:
        next_bin += 1
    if next_bin == histogram.bin_count:
        split.code_below = 0
        split.code_above = 0
        split.value_below = np.inf
        split.value_above = np.inf
        return
    split.code_below = _get_first_code(histogram, best_bin)
    split.code_above = _get_first_code(histogram, next_bin)
    code_offset = bins.code_offsets[histogram.column]
    if not bins.is_exact:
        middle_edge = bins.upper_edges[code_offset + (split.code_below + split.code_above - 1) // 2]
        split.value_below = middle_edge
        split.value_above = middle_edge
        return
    # If a bin has several values, the search of its rows replaces these by the node's nearest values.
    start = code_offset + split.code_below
    stop = start + (1 << histogram.shift)
    has_single_value = bins.cumulative_value_counts[stop] - bins.cumulative_value_counts[start] == 1
    split.value_below = bins.min_values[start] if has_single_value else bins.upper_edges[stop - 1]
    split.value_above = bins.min_values[code_offset + split.code_above]


@helper
def _list_candidates(
    histogram: FeatureHistogram,
    cumulative_counts: Ints,
    batch_index: int,
    node: Any,
    params: TreeParams,
    passed_bins: Ints,
    passed_count: int,
    best_split: Any,
    candidates: Candidates,
) -> int:
    """Write the bins that may still contain the best split to `candidates`, and return their number.

    `passed_bins` has the bin before each of the `passed_count` that passed the screen, `batch_index` is the
    index of `node` in its batch, and `cumulative_counts` is the feature's slice of that in Bins. The bins
    adjacent to `best_split` are included, since its threshold depends on their rows. A bin of one value
    contains no split, but if it is coarse, only its fine bins locate that value.
    """
    missing_sums = get_bin_sums(histogram, 0)
    candidate_count = 0
    bin_below = 0
    bin_above = 0
    if best_split.feature == histogram.feature and best_split.code_below:
        bin_below = ((best_split.code_below - 1) >> histogram.shift) + 1
        bin_above = ((best_split.code_above - 1) >> histogram.shift) + 1
        passed_count = _insert_sorted(passed_bins, passed_count, bin_below - 1)
        passed_count = _insert_sorted(passed_bins, passed_count, bin_above - 1)
    for index in range(uint64(passed_count)):
        bin_index = passed_bins[index] + 1
        start_code = _get_first_code(histogram, bin_index)
        stop_code = _get_first_code(histogram, bin_index + 1)
        value_count = cumulative_counts[uint64(stop_code)] - cumulative_counts[uint64(start_code)]
        if value_count == 1 and not histogram.is_coarse:
            continue
        score_bound = compute_score_bound(histogram, bin_index, node, params)
        if (bin_index == bin_below) | (bin_index == bin_above):
            score_bound = max(score_bound, best_split.score)
        if score_bound >= best_split.score:
            candidate = candidates[uint64(candidate_count)]
            prefix_sums = _get_present_prefix_sums(histogram, bin_index - 1)
            candidate.batch_index = batch_index
            candidate.column = histogram.column
            candidate.score_bound = score_bound
            candidate.start_code = start_code
            candidate.stop_code = stop_code
            candidate.row_count = _get_present_prefix_sums(histogram, bin_index)[2] - prefix_sums[2]
            candidate.prefix_gradient, candidate.prefix_hessian, candidate.prefix_count = prefix_sums
            candidate.missing_gradient, candidate.missing_hessian, candidate.missing_count = missing_sums
            candidate_count += 1
    return candidate_count


@inlined
def _insert_sorted(items: Ints, item_count: int, new_item: int) -> int:
    """Insert `new_item` among the first `item_count` ascending `items`, if absent. Return their new count."""
    position = 0
    for index in range(uint64(item_count)):
        position += items[index] < new_item
    if position < item_count and items[position] == new_item:
        return item_count
    for index in range(item_count, position, -1):
        items[uint64(index)] = items[uint64(index - 1)]
    items[position] = new_item
    return item_count + 1
