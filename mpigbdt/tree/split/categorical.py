"""Search one categorical feature's histogram: sort the categories by gradient, and split the sorted list."""

from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from mpigbdt.compiled.intrinsics import pop_lowest_bit
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.sorting import argsort_stable
from mpigbdt.compiled.types import Array, Floats, Ints, Ints2D, UInt32s
from mpigbdt.dataset.blocks import Blocks
from mpigbdt.tree.gain import (
    RELATIVE_MARGIN,
    can_reach_score,
    compute_split_score,
    get_node_sums,
    is_better_split,
    is_split_allowed,
)
from mpigbdt.tree.histogram.layout import HESSIAN_LANE, FeatureHistogram, get_bin_sums
from mpigbdt.tree.records import TreeParams

# The best subset of many categories has a gain on pure noise too, in proportion to their number. So the score
# is penalized by the expected gain of noise for each category beyond this number.
_UNPENALIZED_CATEGORY_COUNT = 8
# Splitting k normal means at zero explains 2 / pi of their variance, or 2 k / pi times `noise_gain`.
_NOISE_GAINS_PER_CATEGORY = 2 / np.pi
# Categories are sorted by their mean gradient, shrunk towards the node's with the weight of this many rows.
_SMOOTHING_ROW_COUNT = 10.0
# This many categories or more are grouped into this many buckets of sort keys, in place of a sort.
_BUCKET_COUNT = 128
_MIN_KEY_RANGE = 1e-300  # It avoids a division by zero if all keys are equal.
_MAX_HESSIAN_SUM = 2.0**62
# These are the rows of CategoryBuffers.arrays.
_GRADIENT_SUMS, _HESSIAN_SUMS, _ROW_COUNTS, _CODES, _SORT_ORDER, _BUCKETS = range(6)
_BUCKET_GRADIENTS, _BUCKET_HESSIANS, _BUCKET_ROW_COUNTS = range(6, _ARRAY_COUNT := 9)


class CategoryBuffers(NamedTuple):
    """One thread's scratch memory, sized for the feature with the most categories."""

    arrays: Ints2D  # [array, category]
    sort_keys: Floats
    occupied_bitmap: Ints  # a bit for each code


def make_category_buffers(code_count: int) -> CategoryBuffers:
    """Allocate the buffers for features of up to `code_count` codes."""
    return CategoryBuffers(
        arrays=np.zeros((_ARRAY_COUNT, code_count + 64), np.int64),
        sort_keys=np.zeros(code_count + 64),
        occupied_bitmap=np.zeros(code_count // 64 + 1, np.int64),
    )


@helper
def decode_category_bitmap(code_bitmap: Ints, categories: Array) -> int:
    """Write the categories whose codes are set in `code_bitmap` to `categories`, and return their number."""
    category_count = 0
    for word_index in range(code_bitmap.size):
        bits = code_bitmap[word_index]
        while bits:
            bit, bits = pop_lowest_bit(bits)
            categories[category_count] = 64 * word_index + bit - 1
            category_count += 1
    return category_count


@inlined
def _list_frequent_codes(words: Ints, bin_count: int, lane_count: int, min_hessian: int, codes: Ints) -> int:
    """Write to `codes` the categories' codes whose bins reach `min_hessian`, and return their number."""
    code_count = 0
    for first_code in range(1, bin_count, 64):
        bits = 0
        for index in range(min(64, bin_count - first_code)):
            bits |= (
                int64(words[uint64((first_code + index) * lane_count + HESSIAN_LANE)] >= min_hessian) << index
            )
        while bits:
            bit, bits = pop_lowest_bit(bits)
            codes[uint64(code_count)] = first_code + bit
            code_count += 1
    return code_count


@helper
def mark_occupied_codes(blocks: Blocks, position: int, rows: UInt32s, occupied_bitmap: Ints) -> None:
    """Fill `occupied_bitmap` with the non-missing codes that `rows` have in the column at `position`."""
    for word_index in range(occupied_bitmap.size):
        occupied_bitmap[word_index] = 0
    first_row = position // blocks.width * blocks.row_count
    for row in rows:
        code = int64(blocks.codes[first_row + row, blocks.slot_indices[position]])
        occupied_bitmap[code >> 6] |= int64(code > 0) << (code & 63)


@inlined
def _list_frequent_occupied_codes(
    histogram: FeatureHistogram, occupied_bitmap: Ints, min_hessian: int, codes: Ints
) -> int:
    """Write to `codes` those in `occupied_bitmap` whose bins reach `min_hessian`, and return their number."""
    code_count = 0
    for word_index in range(occupied_bitmap.size):
        bits = occupied_bitmap[word_index]
        while bits:
            bit, bits = pop_lowest_bit(bits)
            codes[code_count] = 64 * word_index + bit
            code_count += (
                histogram.words[codes[code_count] * histogram.lane_count + HESSIAN_LANE] >= min_hessian
            )
    return code_count


@helper
def _fill_buckets(sort_keys: Floats, arrays: Ints2D) -> int:
    """Assign the categories in `arrays` to buckets of ascending `sort_keys`, and return the bucket count.

    This also sums each bucket. Under _BUCKET_COUNT categories, each has its own, in stable order. Otherwise
    the buckets divide the range of the keys equally.
    """
    buckets = arrays[_BUCKETS]
    if sort_keys.size < _BUCKET_COUNT:
        order = arrays[_SORT_ORDER]
        argsort_stable(sort_keys, order, buckets, sort_keys.size)
        for bucket in range(sort_keys.size):
            buckets[uint64(order[bucket])] = bucket
    else:
        min_key = sort_keys[0]
        max_key = sort_keys[0]
        for key in sort_keys:
            min_key = min(min_key, key)
            max_key = max(max_key, key)
        scale = (_BUCKET_COUNT - 1) / max(max_key - min_key, _MIN_KEY_RANGE)
        for index in range(sort_keys.size):
            buckets[index] = np.int32((sort_keys[index] - min_key) * scale + 0.5)
    bucket_count = min(sort_keys.size, _BUCKET_COUNT)
    for bucket in range(bucket_count):
        arrays[_BUCKET_GRADIENTS, bucket] = 0
        arrays[_BUCKET_HESSIANS, bucket] = 0
        arrays[_BUCKET_ROW_COUNTS, bucket] = 0
    for index in range(sort_keys.size):
        category_bucket = uint64(buckets[index])
        arrays[_BUCKET_GRADIENTS, category_bucket] += arrays[_GRADIENT_SUMS, index]
        arrays[_BUCKET_HESSIANS, category_bucket] += arrays[_HESSIAN_SUMS, index]
        arrays[_BUCKET_ROW_COUNTS, category_bucket] += arrays[_ROW_COUNTS, index]
    return bucket_count


@helper
def find_categorical_split(
    histogram: FeatureHistogram,
    occupied_bitmap: Ints,
    min_category_rows: float,
    node: Any,
    params: TreeParams,
    buffers: CategoryBuffers,
    best_split: Any,
    left_bitmap: Ints,
) -> bool:
    """Find the best subset of categories, and return whether its split replaced `best_split`.

    If it did, `left_bitmap` has a bit for each code that goes left. A category whose hessian sum is below
    that of `min_category_rows` average rows goes right, with the missing values. `occupied_bitmap` marks the
    valid bins of a partial histogram, and is empty for a complete one.
    """
    arrays = buffers.arrays
    sort_keys = buffers.sort_keys
    node_sums = get_node_sums(node)
    gradient_sums = arrays[_GRADIENT_SUMS]
    hessian_sums = arrays[_HESSIAN_SUMS]
    row_counts = arrays[_ROW_COUNTS]
    codes = arrays[_CODES]
    buckets = arrays[_BUCKETS]
    min_hessian = max(1, int(np.ceil(min(min_category_rows * params.mean_hessian, _MAX_HESSIAN_SUM))))
    # The hessian lane of a packed bin has other lower bits, so the limit is rounded up to whole rows.
    row_hessian = 1 << histogram.count_shift
    min_hessian = (min_hessian + row_hessian - 1) & -row_hessian
    if occupied_bitmap.size:
        category_count = _list_frequent_occupied_codes(histogram, occupied_bitmap, min_hessian, codes)
    elif histogram.lane_count == 2:
        category_count = _list_frequent_codes(histogram.words, histogram.bin_count, 2, min_hessian, codes)
    else:
        category_count = _list_frequent_codes(histogram.words, histogram.bin_count, 4, min_hessian, codes)

    # The rare categories and the missing values form one more category, with code 0.
    remainder = node_sums
    for index in range(uint64(category_count)):
        gradient_sums[index], hessian_sums[index], row_counts[index] = get_bin_sums(histogram, codes[index])
        remainder = (
            remainder[0] - gradient_sums[index],
            remainder[1] - hessian_sums[index],
            remainder[2] - row_counts[index],
        )
    if remainder[1]:
        gradient_sums[category_count], hessian_sums[category_count], row_counts[category_count] = remainder
        codes[category_count] = 0
        category_count += 1

    # No subset scores more than a separate leaf for every category does.
    penalized_count = max(category_count - _UNPENALIZED_CATEGORY_COUNT, 0)
    penalty = penalized_count * _NOISE_GAINS_PER_CATEGORY * params.noise_gain
    score_bound = 0.0
    for index in range(uint64(category_count)):
        sort_keys[index] = float(gradient_sums[index]) * gradient_sums[index] / hessian_sums[index]
    for index in range(uint64(category_count)):
        score_bound += sort_keys[index]
    if score_bound * (1 + category_count * RELATIVE_MARGIN) - penalty < best_split.score:
        return False

    node_mean = node.gradient_sum / node.hessian_sum
    for index in range(uint64(category_count)):
        centered_gradient = gradient_sums[index] - node_mean * hessian_sums[index]
        smoothed_hessian = hessian_sums[index] + _SMOOTHING_ROW_COUNT * params.mean_hessian
        sort_keys[index] = centered_gradient / smoothed_hessian
    bucket_count = _fill_buckets(sort_keys[:category_count], arrays)

    left_gradient = 0
    left_hessian = 0
    left_count = 0
    best_prefix_length = 0
    for bucket in range(bucket_count - 1):
        left_gradient += arrays[_BUCKET_GRADIENTS, bucket]
        left_hessian += arrays[_BUCKET_HESSIANS, bucket]
        left_count += arrays[_BUCKET_ROW_COUNTS, bucket]
        min_score = (best_split.score + penalty) * (1 - RELATIVE_MARGIN)
        can_reach = can_reach_score(min_score, left_gradient, left_hessian, node_sums, params)
        if can_reach and is_split_allowed((left_gradient, left_hessian, left_count), node_sums, params):
            score = compute_split_score(left_gradient, left_hessian, node, params) - penalty
            if is_better_split(score, histogram.feature, 0.0, 0, best_split):
                best_split.score = score
                best_split.feature = histogram.feature
                best_split.value_below = 0.0
                best_split.missing_left = 0
                best_split.left_gradient_sum = left_gradient
                best_split.left_hessian_sum = left_hessian
                best_prefix_length = bucket + 1
    if not best_prefix_length:
        return False

    # The right side is the one with code 0 or, if the node has no such rows, the one with more weight.
    if remainder[1]:
        is_swapped = buckets[category_count - 1] < best_prefix_length
    else:
        is_swapped = best_split.left_hessian_sum > node.hessian_sum - best_split.left_hessian_sum
    if is_swapped:
        best_split.left_gradient_sum = node.gradient_sum - best_split.left_gradient_sum
        best_split.left_hessian_sum = node.hessian_sum - best_split.left_hessian_sum
    best_split.value_above = 0.0
    best_split.code_below = 0
    best_split.code_above = 0
    for word_index in range((histogram.bin_count + 63) // 64):
        left_bitmap[word_index] = 0
    for index in range(uint64(category_count)):
        is_left = (buckets[index] < best_prefix_length) != is_swapped
        left_bitmap[uint64(codes[index] >> 6)] |= int64(is_left) << (codes[index] & 63)
    return True
