"""Draw rows with probabilities that follow their gradients, and weight them by the inverses.

This is minimal variance sampling (Ibragimov and Gusev, 2019). A row of weight w has the magnitude
w * sqrt(g**2 + hessian_factor * h), and its probability is that divided by a threshold, up to 1.
The threshold is estimated on a fixed subset of the rows, so that the others are visited only once.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from mpigbdt.compiled.arithmetic import from_bits
from mpigbdt.compiled.hashing import draw_uniforms, hash_item
from mpigbdt.compiled.intrinsics import pop_lowest_bit
from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Array, Floats, Ints, ReadOnlyFloats, UInt32s
from mpigbdt.dataset.binned import RowSelection
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.layouts import Layout
from mpigbdt.parallel.sums import compute_global_sum
from mpigbdt.tree.fixed_point import Derivatives, RowSample, make_thread_chunks
from mpigbdt.tree.records import RootInput

_SUBSET_ROW_COUNT = 4096  # With these, the fraction that is drawn is within a few percent of the request.
_SUBSET_KEY = -7
# A typical hessian adds this fraction of the mean squared gradient, so that hessian sums are accurate too.
_HESSIAN_TERM_FRACTION = 0.1
_MIN_RELATIVE_PROBABILITY = 0.01  # relative to the requested fraction
_MANTISSA_MASK = 2**52 - 1
_BITS_OF_ONE = 1023 << 52
_ROWS_PER_WORD = 64

# The tree loop puts a row in the bag by a hash of its id. So it is given one of two ids for each row, of
# which it always accepts the first and rejects the second, under this key and this fraction.
_PROXY_KEY = 0
_PROXY_FRACTION = 0.5
_IN_BAG_PROXY_ID = 0
_OUT_OF_BAG_PROXY_ID = 1


class _ProbabilityRule(NamedTuple):
    """The parameters of `_compute_squared_probability`."""

    hessian_factor: float
    inverse_threshold: float
    min_probability: float


class _DrawArrays(NamedTuple):
    """The arrays [local row] of this rank's training rows."""

    row_ids: Ints
    team_rows: UInt32s
    weights: ReadOnlyFloats  # empty if the rows have no weights
    proxy_ids: Ints  # a slice of the team's array, which each draw overwrites


class GradientSampler:
    """Draws the rows of one tree at a time. The result does not depend on how the rows are distributed."""

    def __init__(self, train: RowSelection, row_ids: Array, row_fraction: float, layout: Layout) -> None:
        """Prepare to draw `row_fraction` of the `train` rows by their `row_ids`. This is collective."""
        row_count = len(row_ids)
        weights = np.empty(0) if train.labels.weight is None else train.labels.weight.view()
        weights.flags.writeable = False
        self._layout = layout
        self._row_fraction = row_fraction
        self._row_offsets = layout.gather_row_offsets(row_count)
        self._proxy_ids = layout.team.allocate_empty((self._row_offsets[-1],), np.int64)
        local_proxy_ids = self._proxy_ids[self._row_offsets[layout.source_comm.rank] :][:row_count]
        self._row_data = _DrawArrays(row_ids, train.local_rows, weights, local_proxy_ids)
        subset_fraction = _SUBSET_ROW_COUNT / train.total_row_count
        self._subset_indices = np.flatnonzero(draw_uniforms(_SUBSET_KEY, row_ids) < subset_fraction)
        self._subset_buffers = tuple(np.ones((2, len(self._subset_indices))))
        self._subset_weights = (
            weights[self._subset_indices] if weights.size else self._subset_buffers[0].copy()
        )
        self._thread_chunks = make_thread_chunks(row_count, layout.team.pool)
        # Each thread has the capacity for all its rows, but only the pages that are used are ever mapped.
        capacities = [sum(chunk.stop - chunk.start for chunk, _ in chunks) for chunks in self._thread_chunks]
        self._thread_buffers = [
            RowSample(*np.empty((2, capacity), np.uint32), *np.empty((3, capacity)))
            for capacity in capacities
        ]
        self._samples: list[RowSample] = []
        self._draw_rows = _draw_rows.bind_argument_types()

    def draw_rows(self, derivatives: Derivatives, rows_key: int) -> list[RowSample]:
        """Return this rank's rows that are drawn under `rows_key`, by thread. This is collective."""
        subset = np.column_stack(
            [*derivatives(self._subset_indices, self._subset_buffers), self._subset_weights]
        )
        gradients, hessians, weights = self._layout.comm.allgatherv(subset.ravel())[0].reshape(-1, 3).T
        rule = _choose_probability_rule(gradients, hessians, weights, self._row_fraction)

        def draw_chunks(thread_index: int) -> RowSample:
            sample = self._thread_buffers[thread_index]
            drawn_count = 0
            for chunk, buffers in self._thread_chunks[thread_index]:
                chunk_gradients, chunk_hessians = derivatives(chunk, buffers)
                drawn_count = self._draw_rows(
                    self._row_data,
                    chunk.start,
                    chunk_gradients,
                    chunk_hessians,
                    rule,
                    rows_key,
                    sample,
                    drawn_count,
                )
            return RowSample(*(array[:drawn_count] for array in sample))

        self._samples = self._layout.team.pool.run_workers(draw_chunks, len(self._thread_chunks))
        return self._samples

    def apply_draw(self, root: RootInput) -> RootInput:
        """Return `root` with the rows of the latest draw in its bag. This is collective."""
        self._layout.team.wait_for_ranks()
        self._layout.allgather_between_teams(self._proxy_ids, self._row_offsets)
        return root._replace(rows_key=_PROXY_KEY, row_fraction=_PROXY_FRACTION, row_ids=self._proxy_ids)

    def get_inverse_probabilities(self, local_indices: Array) -> Array:
        """Return the inverse probabilities of the rows `local_indices`, which are in the latest draw."""
        values = np.empty(len(self._row_data.row_ids))
        for sample in self._samples:
            values[sample.local_indices] = sample.inverse_probabilities
        return values[local_indices]


@np.errstate(all="ignore")
def _choose_probability_rule(
    gradients: Array, hessians: Array, weights: Array, row_fraction: float
) -> _ProbabilityRule:
    """Return the rule that draws `row_fraction` of the given rows, whatever their order is.

    If their magnitudes are all zero or overflow, every row has the same probability.
    """
    squares = gradients * gradients
    square_sum = compute_global_sum(weights * squares, Communicator())
    hessian_sum = compute_global_sum(weights * hessians, Communicator())
    hessian_factor = _HESSIAN_TERM_FRACTION * square_sum / hessian_sum if hessian_sum > 0 else 0.0
    magnitudes = weights * np.sqrt(squares + hessian_factor * hessians)
    # If the k greatest magnitudes reach the threshold, it is the sum of the others divided by the expected
    # count minus k. Any wrong k gives a greater value.
    expected_count = row_fraction * len(magnitudes)
    tail_sums = np.sort(magnitudes[magnitudes > 0]).cumsum()[::-1][: math.ceil(expected_count)]
    threshold = float((tail_sums / (expected_count - np.arange(len(tail_sums)))).min(initial=np.inf))
    if not 0 < threshold < np.inf:
        return _ProbabilityRule(0.0, 0.0, row_fraction)
    return _ProbabilityRule(hessian_factor, 1 / threshold, _MIN_RELATIVE_PROBABILITY * row_fraction)


@inlined
def _compute_squared_probability(
    gradient: float, hessian: float, weight: float, rule: _ProbabilityRule
) -> float:
    """Return the square of a row's probability, so that only the rows that are drawn need a square root."""
    scale = weight * rule.inverse_threshold
    square = (gradient * gradient + rule.hessian_factor * hessian) * scale * scale
    min_square = rule.min_probability * rule.min_probability
    square = square if square > min_square else min_square
    return square if square < 1.0 else 1.0


@kernel
def _draw_rows(
    row_data: _DrawArrays,
    first_row: int,
    gradients: Floats,
    hessians: Floats,
    rule: _ProbabilityRule,
    rows_key: int,
    sample: RowSample,
    drawn_count: int,
) -> int:
    """Draw among the local rows from `first_row` on, which have `gradients` and `hessians`.

    Set their proxy ids, append the drawn ones to the `drawn_count` rows of `sample`, and return its new size.
    """
    row_ids = row_data.row_ids[first_row:]
    weights = row_data.weights[first_row:]
    proxy_ids = row_data.proxy_ids[first_row:]
    for start in range(0, gradients.size, _ROWS_PER_WORD):
        drawn_bits = 0
        for bit in range(min(_ROWS_PER_WORD, gradients.size - start)):
            index = uint64(start + bit)
            weight = weights[index] if weights.size else 1.0
            square = _compute_squared_probability(gradients[index], hessians[index], weight, rule)
            # Unlike a conversion from an integer, this vectorizes.
            draw = from_bits(hash_item(rows_key, row_ids[index]) & _MANTISSA_MASK | _BITS_OF_ONE) - 1.0
            is_drawn = draw * draw < square
            proxy_ids[index] = _IN_BAG_PROXY_ID if is_drawn else _OUT_OF_BAG_PROXY_ID
            drawn_bits |= int64(is_drawn) << bit
        while drawn_bits:
            drawn_bit, drawn_bits = pop_lowest_bit(drawn_bits)
            index = uint64(start + drawn_bit)
            weight = weights[index] if weights.size else 1.0
            square = _compute_squared_probability(gradients[index], hessians[index], weight, rule)
            inverse_probability = 1.0 / math.sqrt(square)
            local_index = uint64(first_row + start + drawn_bit)
            sample_index = uint64(drawn_count)
            sample.local_indices[sample_index] = local_index
            sample.team_rows[sample_index] = row_data.team_rows[local_index]
            sample.gradients[sample_index] = gradients[index] * weight * inverse_probability
            sample.hessians[sample_index] = hessians[index] * weight * inverse_probability
            sample.inverse_probabilities[sample_index] = inverse_probability
            drawn_count += 1
    return drawn_count
