"""Sums of floats that do not depend on order, and so not on how rows are divided among ranks and threads.

Every float is decomposed into integer digits of 48 bits, at positions that are the same for all floats.
Digits add exactly. A sum keeps the three highest positions that any of its terms reaches, which extends at
least 96 bits below the largest term. An unfinished sum is an accumulator of seven integers:

    top position | its digit: upper, lower half | next digit: upper, lower | third digit: upper, lower
"""

from collections.abc import Callable, Iterator

import numpy as np

from mpigbdt.compiled.arithmetic import from_bits, to_bits
from mpigbdt.compiled.kernel import allocating_helper, helper, inlined, kernel
from mpigbdt.compiled.types import Array, Floats, Ints, Ints2D, Ints3D, ReadOnlyFloats
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

VALUES_PER_CHUNK = 65_536  # The temporary arrays of a chunk stay in the processor's cache.
_MIN_ROWS_PER_CHUNK = 256
_ACCUMULATOR_SIZE = 7
_TOP_POSITION = 0  # This indexes an accumulator.
_DIGIT_BITS = 48
_HALF_DIGIT_BITS = 24  # Each digit is kept in two halves, so that 2**39 terms cannot overflow it.
_HALF_DIGIT_MASK = 2**_HALF_DIGIT_BITS - 1
_HALF_DIGIT_BASE = 2.0**_HALF_DIGIT_BITS
_INVERSE_DIGIT_BASE = 2.0**-_DIGIT_BITS
_MANTISSA_BITS = 52
_UNIT_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS  # This is the rounding constant of a digit whose unit is 1.
_ROUNDER_EXPONENT_OFFSET = 19  # This is the biased exponent of the rounding constant of position 0.
_POSITION_EXPONENT_OFFSET = 34  # Position p holds terms with biased exponents up to 48 * p + 13.
_MIN_TOP_POSITION = 2  # The two lower digits need positions of at least 0.
_NON_FINITE_POSITION = 43  # Infinity, NaN and numbers above 2**1007 reach this position.
_BLOCK_SIZE = 4096
_NO_WEIGHTS = np.empty(0)


def iter_row_chunks(rows: slice, values_per_row: int = 1) -> Iterator[slice]:
    """Yield consecutive slices of `rows` whose `values_per_row` values fit the processor's cache."""
    chunk_size = max(VALUES_PER_CHUNK // values_per_row, _MIN_ROWS_PER_CHUNK)
    starts = range(rows.start, rows.stop, chunk_size)
    return (slice(start, min(start + chunk_size, rows.stop)) for start in starts)


def compute_global_sum(values: Array, comm: Communicator) -> float:
    """Return the sum of `values` over all ranks, or NaN if a term is not finite. This is collective."""
    return float(compute_group_sums(values, np.array([0, len(values)]), comm)[0])


def compute_group_sums(values: Array, group_offsets: Array, comm: Communicator) -> Array:
    """Return for each k the sum over all ranks of `values[group_offsets[k] : group_offsets[k + 1]]`.

    This is collective.
    """
    values = np.ascontiguousarray(values, np.float64)
    local_accumulators = np.zeros((len(group_offsets) - 1, _ACCUMULATOR_SIZE), np.int64)
    _accumulate_groups(values, group_offsets, local_accumulators)
    if comm.size == 1:
        return _to_floats(local_accumulators)
    # The digits of different ranks can be added once they are aligned to a common top position.
    top_positions = comm.allreduce(local_accumulators[:, _TOP_POSITION].copy(), "max")
    accumulators = np.zeros_like(local_accumulators)
    accumulators[:, _TOP_POSITION] = top_positions
    _merge_accumulators(local_accumulators, accumulators)
    comm.allreduce(accumulators)
    accumulators[:, _TOP_POSITION] = top_positions
    return _to_floats(accumulators)


def sum_weights_by_class(
    class_indices: Array, weights: Array | None, class_count: int, comm: Communicator
) -> Array:
    """Return the total weight [class_count] of each class over all ranks. This is collective.

    `class_indices` and `weights` have shape [local rows]. If `weights` is None, every row has weight 1.
    """
    class_indices = class_indices.astype(np.intp)
    row_counts = np.bincount(class_indices, minlength=class_count)
    if weights is None:
        return comm.allreduce(row_counts).astype(np.float64)
    return compute_group_sums(weights[np.argsort(class_indices)], np.append(0, row_counts.cumsum()), comm)


def compute_weighted_mean(
    compute_terms: Callable[[slice], Array],
    row_count: int,
    weights: Array | None,
    comm: Communicator,
    pool: ThreadPool | None = None,
    values_per_row: int = 1,
) -> float:
    """Return the weighted mean over all ranks of one term per row. This is collective.

    `compute_terms(rows)` returns the terms of one slice of this rank's `row_count` rows, and reads
    `values_per_row` values for each. `weights` has shape [row_count], or is None for equal weights.
    The result is NaN if the total weight is not positive.
    """
    if comm.size == 1 and 0 < row_count * values_per_row <= VALUES_PER_CHUNK:
        # On a small table, the calls below would take longer than the sum.
        return _compute_local_mean(
            compute_terms(slice(0, row_count)), _NO_WEIGHTS if weights is None else weights
        )

    def accumulate_rows(thread_rows: slice) -> Array:
        """Return the accumulators of the weighted terms and of the weights of `thread_rows`."""
        accumulators = np.zeros((2, _ACCUMULATOR_SIZE), np.int64)
        for rows in iter_row_chunks(thread_rows, values_per_row):
            chunk_weights = _NO_WEIGHTS if weights is None else weights[rows]
            _accumulate_weighted(compute_terms(rows), chunk_weights, accumulators)
        return accumulators

    if pool:
        thread_accumulators = pool.parallel_for(row_count, accumulate_rows, values_per_row)
    else:
        thread_accumulators = [accumulate_rows(slice(0, row_count))]
    for accumulators in thread_accumulators[1:]:
        _merge_accumulators(accumulators, thread_accumulators[0])
    return _reduce_to_mean(comm.allgather_stacked(thread_accumulators[0]))


@inlined
def _get_rounding_constant(position: int) -> float:
    """Return the float that, added to a number, leaves the number's digit at `position` in the low bits."""
    exponent = _DIGIT_BITS * position + _ROUNDER_EXPONENT_OFFSET
    return from_bits((exponent << _MANTISSA_BITS) | (1 << (_MANTISSA_BITS - 1)))


@helper
def _shift_to_position(accumulator: Ints, top_position: int) -> None:
    """Increase the top position of `accumulator` to `top_position`, and drop the digits that fall off."""
    shift = 2 * (top_position - accumulator[_TOP_POSITION])
    for index in range(_ACCUMULATOR_SIZE - 1, 0, -1):
        accumulator[index] = accumulator[index - shift] if index > shift else 0
    accumulator[_TOP_POSITION] = top_position


@helper
def _accumulate_block(values: ReadOnlyFloats, accumulator: Ints) -> None:
    """Add at most _BLOCK_SIZE `values` to `accumulator`."""
    max_magnitude_bits = 0
    for i in range(values.size):
        max_magnitude_bits = max(max_magnitude_bits, to_bits(values[i]) & (2**63 - 1))
    block_position = ((max_magnitude_bits >> _MANTISSA_BITS) + _POSITION_EXPONENT_OFFSET) // _DIGIT_BITS
    _shift_to_position(accumulator, max(block_position, accumulator[_TOP_POSITION], _MIN_TOP_POSITION))
    high_rounder = _get_rounding_constant(accumulator[_TOP_POSITION])
    middle_rounder = _get_rounding_constant(accumulator[_TOP_POSITION] - 1)
    low_rounder = _get_rounding_constant(accumulator[_TOP_POSITION] - 2)
    high_sum = 0
    middle_sum = 0
    low_sum = 0
    for i in range(values.size):
        rounded = values[i] + high_rounder
        high_sum += to_bits(rounded) - to_bits(high_rounder)
        remainder = values[i] - (rounded - high_rounder)
        rounded = remainder + middle_rounder
        middle_sum += to_bits(rounded) - to_bits(middle_rounder)
        low_sum += to_bits((remainder - (rounded - middle_rounder)) + low_rounder) - to_bits(low_rounder)
    for digit_index, digit_sum in enumerate((high_sum, middle_sum, low_sum)):
        accumulator[2 * digit_index + 1] += digit_sum >> _HALF_DIGIT_BITS
        accumulator[2 * digit_index + 2] += digit_sum & _HALF_DIGIT_MASK


@kernel
def _accumulate_groups(values: ReadOnlyFloats, group_offsets: Ints, accumulators: Ints2D) -> None:
    """Add `values[group_offsets[k] : group_offsets[k + 1]]` to `accumulators[k]`, for each group k."""
    for group in range(len(accumulators)):
        for start in range(group_offsets[group], group_offsets[group + 1], _BLOCK_SIZE):
            stop = min(start + _BLOCK_SIZE, group_offsets[group + 1])
            _accumulate_block(values[start:stop], accumulators[group])


@kernel
def _accumulate_weighted(terms: ReadOnlyFloats, weights: ReadOnlyFloats, accumulators: Ints2D) -> None:
    """Call `_add_weighted_terms` from Python."""
    _add_weighted_terms(terms, weights, accumulators)


@kernel
def _compute_local_mean(terms: ReadOnlyFloats, weights: ReadOnlyFloats) -> float:
    """Return the mean of `terms` with `weights`, which may be empty, as `compute_weighted_mean` would."""
    accumulators = np.zeros((2, _ACCUMULATOR_SIZE), np.int64)
    _add_weighted_terms(terms, weights, accumulators)
    return _to_mean(accumulators)


@allocating_helper
def _add_weighted_terms(terms: ReadOnlyFloats, weights: ReadOnlyFloats, accumulators: Ints2D) -> None:
    """Add `terms * weights` to `accumulators[0]`, and `weights` to `accumulators[1]`.

    If `weights` is empty, every term has weight 1.
    """
    products = np.empty(_BLOCK_SIZE if weights.size else 1)
    if not weights.size:
        products[0] = terms.size
        _accumulate_block(products, accumulators[1])
    for start in range(0, terms.size, _BLOCK_SIZE):
        block_terms = terms[start : start + _BLOCK_SIZE]
        block_weights = weights[start : start + _BLOCK_SIZE]
        if block_weights.size:
            for i in range(block_terms.size):
                products[i] = block_terms[i] * block_weights[i]
            _accumulate_block(products[: block_terms.size], accumulators[0])
            _accumulate_block(block_weights, accumulators[1])
        else:
            _accumulate_block(block_terms, accumulators[0])


@helper
def _merge_accumulator(source: Ints, target: Ints) -> None:
    """Shift both accumulators to the higher of their top positions, and add `source` to `target`."""
    top_position = max(source[_TOP_POSITION], target[_TOP_POSITION])
    _shift_to_position(source, top_position)
    _shift_to_position(target, top_position)
    for index in range(1, _ACCUMULATOR_SIZE):
        target[index] += source[index]


@kernel
def _merge_accumulators(sources: Ints2D, targets: Ints2D) -> None:
    """Add each accumulator of `sources` [sums, 7] to the one of `targets`. `sources` may be shifted."""
    for index in range(len(sources)):
        _merge_accumulator(sources[index], targets[index])


@helper
def _to_float(accumulator: Ints) -> float:
    """Return the sum that `accumulator` holds, or NaN if a term was not finite."""
    scaled_sum = 0.0
    for digit_index in range(2, -1, -1):
        upper_half = accumulator[2 * digit_index + 1]
        lower_half = accumulator[2 * digit_index + 2]
        # Until this carry, the division of a digit between its halves depends on the blocks.
        carried_upper_half = upper_half + (lower_half >> _HALF_DIGIT_BITS)
        digit = carried_upper_half * _HALF_DIGIT_BASE + (lower_half & _HALF_DIGIT_MASK)
        scaled_sum = scaled_sum * _INVERSE_DIGIT_BASE + digit
    top_position = accumulator[_TOP_POSITION]
    unit = _get_rounding_constant(max(top_position, _MIN_TOP_POSITION)) / _UNIT_ROUNDER
    return scaled_sum * unit if top_position < _NON_FINITE_POSITION else np.nan


@kernel
def _to_floats(accumulators: Ints2D) -> Floats:
    """Return the sum that each of `accumulators` [sums, 7] holds."""
    sums = np.empty(len(accumulators))
    for index in range(len(accumulators)):
        sums[index] = _to_float(accumulators[index])
    return sums


@kernel
def _reduce_to_mean(accumulators: Ints3D) -> float:
    """Merge `accumulators` [ranks, 2, 7] of weighted terms and of weights in place, and return the mean."""
    for rank in range(1, len(accumulators)):
        for index in range(2):
            _merge_accumulator(accumulators[rank, index], accumulators[0, index])
    return _to_mean(accumulators[0])


@helper
def _to_mean(accumulators: Ints2D) -> float:
    """Return the ratio of the sums of weighted terms and of weights, or NaN unless the latter is positive."""
    total_weight = _to_float(accumulators[1])
    return _to_float(accumulators[0]) / total_weight if total_weight > 0 else np.nan
