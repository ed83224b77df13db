"""Upper bounds that rule out most of a feature's splits, eight bins at a time and in single precision.

Let G be the node's gradient sum and W its hessian sum plus 2 l2. Let g be the left side's gradient sum, and a
its hessian sum plus l2, as a fraction of W. Without L1, a split scores (G² + s) / W, where

    s = (g - G a)² / (a (1 - a))

is its `separation`. The bounds on s read only the upper 32 bits of each sum, and allow for that truncation
and for their own rounding. Inside a bin they use the box of bounds.py.

A strip is a vector of eight ranges of `stride` bins. Range i of the strip that starts at bin b lies between
the prefix sums of the bins b + i * stride and b + (i + 1) * stride.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import float32, int32, int64, uint64

from mpigbdt.compiled.intrinsics import pop_lowest_bit
from mpigbdt.compiled.kernel import inlined
from mpigbdt.compiled.types import Array, ArraySpec, Ints
from mpigbdt.compiled.vectors import (
    VECTOR_WIDTH,
    find_max_element,
    keep_elements,
    load_vector,
    load_word_halves,
    store_vector,
    to_bitmask,
    to_float32,
)
from mpigbdt.tree.gain import RELATIVE_MARGIN, Sums
from mpigbdt.tree.histogram.layout import POSITIVE_LANE, FeatureHistogram, get_bin_sums
from mpigbdt.tree.records import TreeParams

_UPPER_HALF_SCALE = 2.0**-32  # converts a sum to the units of its upper 32 bits, which the screen uses
_TRUNCATION_ERROR = 4.0  # the maximum total of the lower bits of four sums
_ROUNDING_ERROR = 2.0**-20  # the relative error of a few operations in single precision
_MAX_INT32 = 2**31 - 1
_LANE_INDICES = np.arange(VECTOR_WIDTH, dtype=np.int32)

Float32s = Annotated[Array, ArraySpec([np.float32])]


class ScreenBuffers(NamedTuple):
    """One thread's memory for screening a feature."""

    strip_starts: Ints  # the first bin of each strip that is screened
    passed_bins: Ints  # the result of `list_passed_ranges`
    edge_bounds: Float32s  # [strip, range]: the bound on the separation of the split after the range
    box_bounds: Float32s  # [strip, range]: the same for the splits inside it too


def make_screen_buffers(code_count: int) -> ScreenBuffers:
    """Allocate buffers for features of up to `code_count` codes."""
    size = code_count + VECTOR_WIDTH
    return ScreenBuffers(*np.empty((2, size), np.int64), *np.empty((2, size), np.float32))


class _Side(NamedTuple):
    """The constants for the splits that send the missing values to one side. All apply to prefix sums."""

    high_offset: float  # Subtracting this from the prefix sum's g - G a gives an upper bound for the split.
    low_offset: float  # the same for a lower bound
    left_offset: float  # a is at least this plus the prefix sum's fraction of W
    right_offset: float  # 1 - a is at least this minus that fraction
    min_hessian: int  # these four limit the splits that are allowed
    max_hessian: int
    min_count: int
    max_count: int


class Screen(NamedTuple):
    """The constants of one feature in one node, in the notation of the module docstring."""

    total_weight: float  # W
    base_score: float  # at least G² / W
    total_gradient: float  # G
    hessian_scale: float  # 1 / W
    min_fraction: float  # of a and 1 - a in an allowed split
    has_missing: bool
    missing_right: _Side
    missing_left: _Side


class _StripSums(NamedTuple):
    """Vectors with the upper halves of eight prefix sums."""

    gradient: Any
    hessian: Any
    lower_hessian: Any  # the lower half of the hessian lane
    positive: Any
    row_count: Any


@inlined
def make_screen(histogram: FeatureHistogram, node: Any, params: TreeParams) -> Screen:
    """Return the screen for `histogram`, which holds the prefix sums of `node`."""
    total_weight = node.hessian_sum + 2 * params.l2
    inverse_weight = 1 / total_weight
    missing_sums = get_bin_sums(histogram, 0)
    # With L1, the sign of g - G a does not tell which side has the greater value.
    direction = 0 if params.l1 > 0 else histogram.direction
    return Screen(
        total_weight,
        node.gradient_sum * inverse_weight * node.gradient_sum * (1 + RELATIVE_MARGIN),
        float32(node.gradient_sum * _UPPER_HALF_SCALE),
        float32(inverse_weight / _UPPER_HALF_SCALE),
        float32((params.min_hessian_sum + params.l2) * inverse_weight),
        missing_sums[1] > 0,
        _make_side(missing_sums, inverse_weight, direction, node, params),
        _make_side((0, 0, 0), inverse_weight, direction, node, params),
    )


@inlined
def _make_side(
    excluded_sums: Sums, inverse_weight: float, direction: int, node: Any, params: TreeParams
) -> _Side:
    """Return the constants for the splits whose left side is a prefix sum minus `excluded_sums`."""
    total_gradient = node.gradient_sum * _UPPER_HALF_SCALE
    excluded_gradient = excluded_sums[0] * _UPPER_HALF_SCALE
    fraction_offset = (params.l2 - excluded_sums[1]) * inverse_weight
    fraction_error = inverse_weight / _UPPER_HALF_SCALE + _ROUNDING_ERROR
    offset = excluded_gradient + total_gradient * fraction_offset
    tolerance = (
        _TRUNCATION_ERROR + abs(total_gradient) * fraction_error + abs(excluded_gradient) * _ROUNDING_ERROR
    )
    has_count_limits = params.min_row_count > 0 and node.row_count <= _MAX_INT32 // 2
    max_count = excluded_sums[2] + node.row_count - params.min_row_count
    return _Side(
        float32(np.inf if direction < 0 else offset - tolerance),
        float32(-np.inf if direction > 0 else offset + tolerance),
        float32(fraction_offset - fraction_error),
        float32(1 - fraction_offset - fraction_error),
        int32(excluded_sums[1] + params.min_hessian_sum >> 32),
        int32(excluded_sums[1] + node.hessian_sum - params.min_hessian_sum >> 32),
        int32(excluded_sums[2] + params.min_row_count if has_count_limits else -_MAX_INT32 - 1),
        int32(max_count if has_count_limits else _MAX_INT32),
    )


@inlined
def compute_min_separation(screen: Screen, best_score: float) -> float:
    """Return a positive limit that the bound of every split with a score of at least `best_score` reaches."""
    separation = (best_score * (1 - RELATIVE_MARGIN) - screen.base_score) * screen.total_weight
    return float32(max(separation * (_UPPER_HALF_SCALE**2 * (1 - 4 * _ROUNDING_ERROR)), _ROUNDING_ERROR))


@inlined
def _load_strip_sums(histogram: FeatureHistogram, first_bin: int, stride: int) -> _StripSums:
    """Return the prefix sums of eight bins that are `stride` apart, from `first_bin` on."""
    offset = first_bin * histogram.lane_count
    word_stride = stride * histogram.lane_count
    _, gradient, lower_hessian, hessian = load_word_halves(histogram.words, offset, word_stride)
    positive = lower_hessian
    row_count = lower_hessian & histogram.count_mask
    if histogram.lane_count == 4:
        _, positive, row_count, _ = load_word_halves(histogram.words, offset + POSITIVE_LANE, word_stride)
    return _StripSums(gradient, hessian, lower_hessian, positive, row_count)


@inlined
def _bound_separation(screen: Screen, side: _Side, box: Any) -> tuple[Any, Any]:
    """Return the numerator and denominator of a bound on the separation of the allowed splits in `box`.

    `box` has four vectors: the minimum and maximum of g - G a for the prefix sums, and then those of a.
    """
    min_deviation, max_deviation, min_fraction, max_fraction = box
    deviation = max(max(max_deviation - side.high_offset, side.low_offset - min_deviation), float32(0))
    fraction = min(min_fraction + side.left_offset, side.right_offset - max_fraction)
    fraction = max(fraction, screen.min_fraction)
    return deviation * deviation, fraction * (float32(1) - fraction)


@inlined
def _make_edge_box(screen: Screen, sums: _StripSums) -> Any:
    """Return the box, as in `_bound_separation`, that holds only the prefix sums `sums`."""
    fraction = to_float32(sums.hessian) * screen.hessian_scale
    deviation = to_float32(sums.gradient) - fraction * screen.total_gradient
    return deviation, deviation, fraction, fraction


@inlined
def _make_range_box(screen: Screen, start_sums: _StripSums, stop_sums: _StripSums) -> Any:
    """Return the box, as in `_bound_separation`, that holds all prefix sums between two others."""
    positive_sum = stop_sums.positive - start_sums.positive
    start_fraction = to_float32(start_sums.hessian) * screen.hessian_scale
    stop_fraction = to_float32(stop_sums.hessian) * screen.hessian_scale
    start_center = start_fraction * screen.total_gradient
    stop_center = stop_fraction * screen.total_gradient
    min_deviation = to_float32(stop_sums.gradient - positive_sum) - max(start_center, stop_center)
    max_deviation = to_float32(start_sums.gradient + positive_sum) - min(start_center, stop_center)
    return min_deviation, max_deviation, start_fraction, stop_fraction


@inlined
def _bound_side(screen: Screen, side: _Side, box: Any, start_sums: _StripSums, stop_sums: _StripSums) -> Any:
    """Return the bounds for `box`, or zeros where no split from `start_sums` to `stop_sums` is allowed."""
    numerator, denominator = _bound_separation(screen, side, box)
    has_min_hessian = (stop_sums.hessian >= side.min_hessian) & (side.max_hessian >= start_sums.hessian)
    has_min_rows = (stop_sums.row_count >= side.min_count) & (side.max_count >= start_sums.row_count)
    return keep_elements(numerator / denominator, has_min_hessian & has_min_rows)


@inlined
def _bound_both_sides(screen: Screen, box: Any, start_sums: _StripSums, stop_sums: _StripSums) -> Any:
    """Return the greater result of `_bound_side` for the two sides to which missing values can go."""
    bounds = _bound_side(screen, screen.missing_right, box, start_sums, stop_sums)
    if screen.has_missing:
        return max(bounds, _bound_side(screen, screen.missing_left, box, start_sums, stop_sums))
    return bounds


@inlined
def screen_edges(
    screen: Screen, histogram: FeatureHistogram, min_separation: float, strip_starts: Ints
) -> int:
    """List the strips of single bins in which the split after some bin may reach `min_separation`.

    Write them to `strip_starts`, and return their number. This is faster than `bound_edges`, and looser.
    """
    strip_count = 0
    for start_bin in range(0, histogram.bin_count - 1, VECTOR_WIDTH):
        box = _make_edge_box(screen, _load_strip_sums(histogram, start_bin + 1, 1))
        numerator, denominator = _bound_separation(screen, screen.missing_right, box)
        passed_bins = to_bitmask(numerator >= denominator * min_separation)
        if screen.has_missing:
            numerator, denominator = _bound_separation(screen, screen.missing_left, box)
            passed_bins |= to_bitmask(numerator >= denominator * min_separation)
        strip_bin_count = min(histogram.bin_count - 1 - start_bin, VECTOR_WIDTH)
        strip_starts[uint64(strip_count)] = start_bin
        strip_count += passed_bins & (1 << strip_bin_count) - 1 != 0
    return strip_count


@inlined
def screen_boxes(
    screen: Screen,
    histogram: FeatureHistogram,
    min_separation: float,
    strip_count: int,
    stride: int,
    buffers: ScreenBuffers,
) -> int:
    """List the strips at `passed_bins[:strip_count]` inside which a split may reach `min_separation`.

    Write them to `strip_starts`, with their `box_bounds`, and return their number. All are in `buffers`.
    """
    passed_count = 0
    for index in range(uint64(strip_count)):
        start_bin = buffers.passed_bins[index]
        start_sums = _load_strip_sums(histogram, start_bin, stride)
        stop_sums = _load_strip_sums(histogram, start_bin + stride, stride)
        bounds = _bound_both_sides(
            screen, _make_range_box(screen, start_sums, stop_sums), start_sums, stop_sums
        )
        store_vector(buffers.box_bounds, int64(index) * VECTOR_WIDTH, bounds)
    for index in range(strip_count):
        bounds = load_vector(buffers.box_bounds, index * VECTOR_WIDTH)
        store_vector(buffers.box_bounds, passed_count * VECTOR_WIDTH, bounds)
        buffers.strip_starts[uint64(passed_count)] = buffers.passed_bins[uint64(index)]
        passed_count += to_bitmask(bounds >= min_separation) != 0
    return passed_count


@inlined
def bound_edges(
    screen: Screen, histogram: FeatureHistogram, strip_count: int, stride: int, buffers: ScreenBuffers
) -> float:
    """Fill `edge_bounds` for the first `strip_count` strips of `buffers`, and return the greatest.

    Both bounds of a range become zero if it is empty or past the last bin.
    """
    lane_indices = load_vector(_LANE_INDICES, 0)
    max_bounds = to_float32(lane_indices - lane_indices)
    for index in range(strip_count):
        start_bin = buffers.strip_starts[uint64(index)]
        start_sums = _load_strip_sums(histogram, start_bin, stride)
        stop_sums = _load_strip_sums(histogram, start_bin + stride, stride)
        hessian_bits = (stop_sums.hessian - start_sums.hessian) | (
            stop_sums.lower_hessian - start_sums.lower_hessian
        )
        has_rows = (hessian_bits != 0) & (histogram.bin_count - 1 - start_bin > lane_indices)
        offset = index * VECTOR_WIDTH
        store_vector(
            buffers.box_bounds, offset, keep_elements(load_vector(buffers.box_bounds, offset), has_rows)
        )
        bounds = _bound_both_sides(screen, _make_edge_box(screen, stop_sums), stop_sums, stop_sums)
        bounds = keep_elements(bounds, has_rows)
        store_vector(buffers.edge_bounds, offset, bounds)
        max_bounds = max(max_bounds, bounds)
    return find_max_element(max_bounds)


@inlined
def list_passed_ranges(
    bounds: Float32s, min_separation: float, strip_count: int, stride: int, buffers: ScreenBuffers
) -> int:
    """List the ranges whose `bounds`, an array of `buffers`, reach `min_separation`. Return their number.

    `buffers.passed_bins` receives the bin before each range.
    """
    passed_count = 0
    for index in range(strip_count):
        passed_ranges = to_bitmask(load_vector(bounds, index * VECTOR_WIDTH) >= min_separation)
        while passed_ranges:
            bit, passed_ranges = pop_lowest_bit(passed_ranges)
            buffers.passed_bins[uint64(passed_count)] = buffers.strip_starts[uint64(index)] + bit * stride
            passed_count += 1
    return passed_count
