"""Convert gradients and hessians to integers, whose sums do not depend on the order of addition."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from mpigbdt.compiled.arithmetic import from_bits, round_to_integer, to_bits
from mpigbdt.compiled.intrinsics import store_lanes
from mpigbdt.compiled.kernel import helper, inlined, kernel
from mpigbdt.compiled.types import Array, Floats, Ints, Ints3D, ReadOnlyFloats, UInt32s
from mpigbdt.dataset.binned import RowSelection
from mpigbdt.parallel.sums import VALUES_PER_CHUNK, iter_row_chunks
from mpigbdt.parallel.team import Team
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.tree.sampling import is_in_bag

_SUM_BITS = 61  # No sum of absolute values needs more bits, so that differences of sums fit too.
_MAX_EXPONENT = 340  # This keeps every product of scaled settings finite.
_BATCH_ROW_COUNT = 512
_MAX_PASS_COUNT = 3  # one to find the trial scales, one for the final scales, and one to apply those
_MAX_TRIAL_BITS = 51
_TRIAL_ROUNDER = 2.0**52  # Adding it to a smaller positive float leaves the nearest integer in the low bits.
# These index the statistics of a pass: the bits of two maxima of absolute values; three sums on the trial
# scales, of absolute values and of squared gradients; and three in-bag sums on the final scales.
_MAX_GRADIENT, _MAX_HESSIAN = range(2)
_GRADIENT_NORM, _HESSIAN_NORM, _SQUARE_SUM = range(2, 5)
_GRADIENT_SUM, _HESSIAN_SUM, _IN_BAG_COUNT = range(5, _STATISTIC_COUNT := 8)

# Such a function returns the gradients and hessians of this rank's training rows at a slice or at indexes.
# It may store them in its second argument, two buffers [row] that hold ones until it does so.
type Derivatives = Callable[[slice | Array, tuple[Array, ...]], tuple[Array, ...]]


class RowSample(NamedTuple):
    """Training rows of this rank that were drawn with unequal probabilities, in ascending order."""

    local_indices: UInt32s  # among the labels and scores
    team_rows: UInt32s  # the indexes in the gradient pairs
    gradients: Floats  # this and the next are multiplied by the row's weight and inverse probability
    hessians: Floats
    inverse_probabilities: Floats


class _ConversionInputs(NamedTuple):
    """The inputs for this rank's training rows that are the same for every tree."""

    team_rows: UInt32s  # [local row]: its index in the gradient pairs
    weights: ReadOnlyFloats  # empty if the rows have no weights
    row_ids: Ints  # empty if all rows are in the bag
    row_fraction: float
    count_bits: int
    trial_bits: int  # the number of bits that every row can fill without an overflow of the sum
    has_equal_hessians: bool  # whether all rows have one weighted hessian


class FixedPointConverter:
    """Converts the gradients and hessians of one tree at a time.

    After `convert_gradients`, `gradient_scale` and `hessian_scale` are the powers of two that it used, and
    `mean_squared_gradient` is that of all converted rows in fixed-point units.
    """

    gradient_scale = 1.0
    hessian_scale = 1.0
    mean_squared_gradient = 0.0

    def __init__(
        self,
        train: RowSelection,
        row_ids: Array,
        row_fraction: float,
        count_bits: int,
        has_equal_hessians: bool,
        team: Team,
    ) -> None:
        """Prepare to convert this rank's `train` rows, which are sampled by their global `row_ids`.

        If `count_bits` is positive, that many low bits of each hessian hold a 1, so that those of a sum count
        its rows.
        """
        weights = np.empty(0) if train.labels.weight is None else train.labels.weight.view()
        weights.flags.writeable = False
        trial_bits = min(_SUM_BITS - train.total_row_count.bit_length(), _MAX_TRIAL_BITS)
        self.count_mask = 2**count_bits - 1
        self._row_data = _ConversionInputs(
            train.local_rows, weights, row_ids, row_fraction, count_bits, trial_bits, has_equal_hessians
        )
        self._team = team
        self._total_row_count = train.total_row_count
        self._convert_rows = _convert_rows.bind_argument_types()
        self._finish_pass = _finish_pass.bind_argument_types()
        # Each output has the exponents of its last tree's two trial scales, and then of the two final scales.
        self._exponents: defaultdict[int, Array] = defaultdict(lambda: np.zeros(4, np.int64))
        self._statistics = np.zeros((team.pool.size, _STATISTIC_COUNT), np.int64)
        self._thread_chunks = make_thread_chunks(len(train.local_rows), team.pool)

    def convert_gradients(
        self, derivatives: Derivatives, output_index: int, rows_key: int, gradient_pairs: Array
    ) -> tuple[int, int, int]:
        """Write each local row's weighted gradient and hessian to `gradient_pairs`. This is collective.

        Return the gradient sum, hessian sum and number of all ranks' rows that are in the bag under
        `rows_key`.
        """

        def convert_chunks(thread_index: int, statistics: Array, exponents: Array) -> None:
            for chunk, buffer in self._thread_chunks[thread_index]:
                gradients, hessians = derivatives(chunk, buffer)
                self._convert_rows(
                    self._row_data,
                    chunk.start,
                    rows_key,
                    gradient_pairs,
                    statistics,
                    gradients,
                    hessians,
                    exponents,
                )

        return self._run_passes(convert_chunks, len(self._thread_chunks), output_index, self._total_row_count)

    def convert_samples(
        self, samples: list[RowSample], output_index: int, gradient_pairs: Array
    ) -> tuple[int, int, int]:
        """Do as `convert_gradients`, but only for the rows of `samples` [thread], which are the bag."""
        row_data = self._row_data
        unweighted_data = row_data._replace(weights=row_data.weights[:0], row_ids=row_data.row_ids[:0])

        def convert_sample(thread_index: int, statistics: Array, exponents: Array) -> None:
            sample = samples[thread_index]
            sample_data = unweighted_data._replace(team_rows=sample.team_rows)
            self._convert_rows(
                sample_data, 0, 0, gradient_pairs, statistics, sample.gradients, sample.hessians, exponents
            )

        expected_row_count = self._total_row_count * row_data.row_fraction
        return self._run_passes(convert_sample, len(samples), output_index, expected_row_count)

    def _run_passes(
        self,
        convert: Callable[[int, Array, Array], None],
        thread_count: int,
        output_index: int,
        row_count: float,
    ) -> tuple[int, int, int]:
        """Call `convert(thread index, statistics, exponents)` on each thread, and return the in-bag sums.

        `row_count` is the number of rows that all ranks convert. This is collective.

        The scales use all bits that the sums leave. The maximum values determine two trial scales, and the
        sums of absolute values on those, rounded up, determine the final scales. One pass computes all that
        with the exponents of the previous tree of `output_index`, and is repeated if they change.
        """
        exponents = self._exponents[output_index]
        statistics = self._statistics

        def run_pass(thread_index: int) -> None:
            statistics[thread_index].fill(0)
            convert(thread_index, statistics[thread_index], exponents)

        for _ in range(_MAX_PASS_COUNT):
            self._team.pool.run_workers(run_pass, thread_count)
            is_final, self.gradient_scale, self.hessian_scale, square_sum, in_bag_sums = self._finish_pass(
                self._team.global_comm.allgather_stacked(statistics), self._row_data.trial_bits, exponents
            )
            if is_final:
                break
        self.mean_squared_gradient = square_sum / row_count
        return in_bag_sums


def make_thread_chunks(row_count: int, pool: ThreadPool) -> list[list[tuple[slice, tuple[Array, ...]]]]:
    """Divide `row_count` rows among threads. Return each thread's arguments for a `Derivatives` function."""
    thread_count = pool.choose_worker_count(row_count)
    thread_slices = [
        slice(row_count * index // thread_count, row_count * (index + 1) // thread_count)
        for index in range(thread_count)
    ]
    buffers = np.ones((thread_count, 2, min(row_count, VALUES_PER_CHUNK // 2)))
    return [
        [(chunk, tuple(buffer[:, : chunk.stop - chunk.start])) for chunk in iter_row_chunks(row_slice, 2)]
        for row_slice, buffer in zip(thread_slices, buffers, strict=True)
    ]


@inlined
def _compute_scale_exponent(bit_count: int, magnitude: float) -> int:
    """Return the greatest exponent e, up to _MAX_EXPONENT, for which `magnitude * 2**e < 2**bit_count`."""
    return min(bit_count - math.frexp(magnitude)[1], _MAX_EXPONENT)


@kernel
def _finish_pass(statistics: Ints3D, trial_bits: int, exponents: Ints) -> Any:
    """Reduce the `statistics` [rank, thread, statistic] of a pass in place, and update its `exponents`.

    Return whether the exponents are unchanged, the pass's gradient scale and hessian scale, the sum of
    squared fixed-point gradients, and a tuple of the three in-bag sums.
    """
    total = statistics[0, 0]
    for rank in range(len(statistics)):
        for values in statistics[rank, int(rank == 0) :]:
            for index in range(total.size):
                is_maximum = index <= _MAX_HESSIAN
                total[index] = (
                    max(total[index], values[index]) if is_maximum else total[index] + values[index]
                )
    gradient_trial, hessian_trial, gradient_final, hessian_final = exponents
    new_exponents = (
        _compute_scale_exponent(trial_bits, from_bits(total[_MAX_GRADIENT])),
        _compute_scale_exponent(trial_bits, from_bits(total[_MAX_HESSIAN])),
        _compute_scale_exponent(_SUM_BITS + gradient_trial, float(total[_GRADIENT_NORM])),
        _compute_scale_exponent(_SUM_BITS + hessian_trial, float(total[_HESSIAN_NORM])),
    )
    store_lanes(exponents, 0, new_exponents)
    return (
        new_exponents == (gradient_trial, hessian_trial, gradient_final, hessian_final),
        math.ldexp(1.0, gradient_final),
        math.ldexp(1.0, hessian_final),
        math.ldexp(float(total[_SQUARE_SUM]), trial_bits + 2 * (gradient_final - gradient_trial)),
        (total[_GRADIENT_SUM], total[_HESSIAN_SUM], total[_IN_BAG_COUNT]),
    )


@kernel
def _convert_rows(
    row_data: _ConversionInputs,
    first_row: int,
    rows_key: int,
    gradient_pairs: Ints,
    statistics: Ints,
    gradients: Floats,
    hessians: Floats,
    exponents: Ints,
) -> None:
    """Convert the `gradients` and `hessians` of the local rows from `first_row` on into `gradient_pairs`.

    The scales are 2 to the `exponents`. `statistics` accumulates the _STATISTIC_COUNT values of a pass.
    """
    trial_gradient_scale = math.ldexp(1.0, exponents[0])
    trial_hessian_scale = math.ldexp(1.0, exponents[1])
    gradient_scale = math.ldexp(1.0, exponents[2])
    hessian_scale = math.ldexp(1.0, exponents[3])
    fixed_values = np.empty((2, _BATCH_ROW_COUNT), np.int64)
    staged_pairs = np.empty(2 * _BATCH_ROW_COUNT, np.int64)
    # Each stage has its own loop over a batch, because a single loop would run out of vector registers.
    for offset in range(0, gradients.size, _BATCH_ROW_COUNT):
        row_count = min(_BATCH_ROW_COUNT, gradients.size - offset)
        start = first_row + offset
        weights = row_data.weights[start:][:row_count]
        fixed_gradients = fixed_values[0, :row_count]
        fixed_hessians = fixed_values[1, :row_count]
        _convert_gradient_batch(
            gradients[offset:],
            weights,
            trial_gradient_scale,
            gradient_scale,
            row_data,
            fixed_gradients,
            statistics,
        )
        _convert_hessian_batch(
            hessians[offset:],
            weights,
            trial_hessian_scale,
            hessian_scale,
            row_data,
            fixed_hessians,
            statistics,
        )
        team_rows = row_data.team_rows[start:][:row_count]
        is_contiguous = team_rows[-1] == int64(team_rows[0]) + row_count - 1
        target = gradient_pairs[2 * int64(team_rows[0]) :] if is_contiguous else staged_pairs
        row_ids = row_data.row_ids[start:][:row_count]
        gradient_sum = 0
        hessian_sum = 0
        in_bag_count = 0
        for index in range(row_count):
            target[2 * index] = fixed_gradients[index]
            target[2 * index + 1] = fixed_hessians[index]
            # The mask is -1 for an in-bag row, and 0 for any other.
            in_bag_mask = (
                -int64(is_in_bag(rows_key, row_ids[index], row_data.row_fraction)) if row_ids.size else -1
            )
            gradient_sum += fixed_gradients[index] & in_bag_mask
            hessian_sum += fixed_hessians[index] & in_bag_mask
            in_bag_count -= in_bag_mask
        statistics[_GRADIENT_SUM] += gradient_sum
        statistics[_HESSIAN_SUM] += hessian_sum
        statistics[_IN_BAG_COUNT] += in_bag_count
        for index in range(0 if is_contiguous else row_count):
            store_lanes(
                gradient_pairs, 2 * int64(team_rows[index]), (target[2 * index], target[2 * index + 1])
            )


@inlined
def _round_trial_value(value: float) -> int:
    """Return the integer nearest to `value`, which is below 2**_MAX_TRIAL_BITS, by a single addition."""
    return to_bits(value + _TRIAL_ROUNDER) - to_bits(_TRIAL_ROUNDER)


@helper
def _convert_gradient_batch(
    gradients: Floats,
    weights: ReadOnlyFloats,
    trial_scale: float,
    scale: float,
    row_data: _ConversionInputs,
    fixed_gradients: Ints,
    statistics: Ints,
) -> None:
    """Fill `fixed_gradients` from the first `gradients` and any `weights`, and update their `statistics`."""
    square_scale = 1 / (1 << row_data.trial_bits)
    max_bits = statistics[_MAX_GRADIENT]
    norm = fixed_gradients.size  # Adding 1 for each row makes the rounded sum an upper bound.
    square_sum = 0
    for index in range(fixed_gradients.size):
        gradient = gradients[index] * weights[index] if weights.size else gradients[index]
        # Positive floats have the order of their bits, and a maximum of integers vectorizes.
        max_bits = max(max_bits, to_bits(abs(gradient)))
        trial_gradient = abs(gradient) * trial_scale
        norm += _round_trial_value(trial_gradient)
        square_sum += _round_trial_value(trial_gradient * trial_gradient * square_scale)
        fixed_gradients[index] = round_to_integer(gradient * scale)
    statistics[_MAX_GRADIENT] = max_bits
    statistics[_GRADIENT_NORM] += norm
    statistics[_SQUARE_SUM] += square_sum


@helper
def _convert_hessian_batch(
    hessians: Floats,
    weights: ReadOnlyFloats,
    trial_scale: float,
    scale: float,
    row_data: _ConversionInputs,
    fixed_hessians: Ints,
    statistics: Ints,
) -> None:
    """Fill `fixed_hessians` from the first `hessians` and any `weights`, and update their `statistics`."""
    count_bits = row_data.count_bits
    scale /= 1 << count_bits
    max_bits = statistics[_MAX_HESSIAN]
    norm = 0
    for index in range(1 if row_data.has_equal_hessians else fixed_hessians.size):
        hessian = hessians[index] * weights[index] if weights.size else hessians[index]
        max_bits = max(max_bits, to_bits(hessian))
        norm += _round_trial_value(hessian * trial_scale)
        fixed_hessians[index] = max(
            (round_to_integer(hessian * scale) << count_bits) + int(count_bits > 0), 1
        )
    if row_data.has_equal_hessians:
        norm *= fixed_hessians.size
        fixed_hessian = fixed_hessians[0]
        for index in range(fixed_hessians.size):
            fixed_hessians[index] = fixed_hessian
    statistics[_MAX_HESSIAN] = max_bits
    statistics[_HESSIAN_NORM] += norm + fixed_hessians.size
