"""Detection of a spreadsheet's total rows, which would otherwise be read as rows with an outlying target.

They are detected from the numbers, since a caption may be in any language, or in an ignored column.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.io.cells.chunk import Chunk
from mpigbdt.parallel.communicator import Communicator

_MIN_TERM_COUNT = 10  # With fewer terms, a value may equal their sum by chance.
_RELATIVE_TOLERANCE = 1e-3  # A spreadsheet saves only the digits that it displays.
_MAX_FOOTER_ROWS = 4  # Rows such as the mean and the count may follow a total.
_SUBTOTAL_SEARCH_ROWS = 250_000  # Only this many leading rows are searched for subtotals.
_REMEDY = "remove every row of totals, or set data.totals to keep if this is a real row"


class _TargetSummary(NamedTuple):
    """A summary of consecutive targets. Terms are the nonzero targets; the peak has the largest magnitude."""

    target_sum: float = 0.0
    term_count: int = 0
    peak: float = 0.0
    second_magnitude: float = 0.0  # The largest magnitude apart from the peak's.
    sum_before_peak: float = 0.0
    term_count_before_peak: int = 0

    def concatenate(self, following: _TargetSummary) -> _TargetSummary:
        """Return the summary of these targets followed by those of `following`."""
        combined = self._replace(
            target_sum=self.target_sum + following.target_sum,
            term_count=self.term_count + following.term_count,
        )
        if abs(following.peak) <= abs(self.peak):
            return combined._replace(second_magnitude=max(self.second_magnitude, abs(following.peak)))
        return combined._replace(
            peak=following.peak,
            second_magnitude=max(following.second_magnitude, abs(self.peak)),
            sum_before_peak=self.target_sum + following.sum_before_peak,
            term_count_before_peak=self.term_count + following.term_count_before_peak,
        )

    def describe_summed_rows(self) -> str | None:
        """Return a phrase for the rows whose sum is the peak, or None if the peak is not a grand total."""
        if not abs(self.peak) > 2 * self.second_magnitude:
            return None
        candidate_sums = {}
        term_count_after_peak = self.term_count - self.term_count_before_peak - 1
        if self.term_count_before_peak >= _MIN_TERM_COUNT and term_count_after_peak <= _MAX_FOOTER_ROWS:
            candidate_sums["the rows above it"] = self.sum_before_peak
            if not term_count_after_peak:
                candidate_sums["the subtotals above it"] = self.sum_before_peak / 2
        elif not self.term_count_before_peak and term_count_after_peak >= _MIN_TERM_COUNT:
            candidate_sums["the rows below it"] = self.target_sum - self.peak
        for description, candidate_sum in candidate_sums.items():
            if math.isclose(self.peak, candidate_sum, rel_tol=_RELATIVE_TOLERANCE):
                return description
        return None


class TotalRowDetector:
    """Accumulates this rank's targets chunk by chunk, and then rejects rows that are sums of other rows."""

    def __init__(self, target_name: str) -> None:
        self._target_name = target_name
        self._summary = _TargetSummary()
        self._peak_location: tuple[Chunk, int] | None = None  # The chunk and the row index in it.
        self._leading_chunks: list[tuple[Chunk, Array]] = []  # This rank's first chunks, with their targets.
        self._row_count = 0

    def add_chunk(self, chunk: Chunk, targets: Array) -> None:
        """Record the finite `targets` [rows] of `chunk`, which is this rank's next one and not empty."""
        chunk = Chunk(chunk.row_count, {}, chunk.format_location)  # Only the locations are retained.
        magnitudes = np.abs(targets)
        peak_row = int(magnitudes.argmax())
        if magnitudes[peak_row] > abs(self._summary.peak):
            self._peak_location = chunk, peak_row
        magnitudes[peak_row] = 0
        chunk_summary = _TargetSummary(
            target_sum=float(targets.sum()),
            term_count=int(np.count_nonzero(targets)),
            peak=targets[peak_row],
            second_magnitude=magnitudes.max(),
            sum_before_peak=float(targets[:peak_row].sum()),
            term_count_before_peak=int(np.count_nonzero(targets[:peak_row])),
        )
        self._summary = self._summary.concatenate(chunk_summary)
        if self._row_count < _SUBTOTAL_SEARCH_ROWS:
            self._leading_chunks.append((chunk, targets))
        self._row_count += chunk.row_count

    def reject_total_rows(self, comm: Communicator) -> None:
        """Raise `InputError` if the table has a grand total or subtotals.

        This is collective. Each rank calls it after it has added all of its chunks.
        """
        summaries, row_counts = zip(*comm.allgather((self._summary, self._row_count)), strict=True)
        global_summary = reduce(_TargetSummary.concatenate, summaries)
        row_offset = sum(row_counts[: comm.rank])
        local_targets = np.concatenate([np.empty(0), *(targets for _, targets in self._leading_chunks)])
        leading_targets, _ = comm.allgatherv(local_targets[: max(_SUBTOTAL_SEARCH_ROWS - row_offset, 0)])
        subtotal_row = _find_first_subtotal(leading_targets)
        with comm.propagate_errors():
            if subtotal_row is not None:
                self._raise_subtotal_error(subtotal_row - row_offset)
                return
            summed_rows = global_summary.describe_summed_rows()
            if summed_rows and self._peak_location and self._summary.peak == global_summary.peak:
                chunk, row = self._peak_location
                problem = f"this is the sum of {summed_rows} ({global_summary.peak:.15g}); {_REMEDY}"
                raise chunk.make_cell_error(self._target_name, row, problem)

    def _raise_subtotal_error(self, row: int) -> None:
        """Raise `InputError` for the subtotal if this rank holds `row`, which counts from its first row."""
        for chunk, targets in self._leading_chunks:
            if 0 <= row < chunk.row_count:
                problem = f"this is the first of several subtotals ({targets[row]:.15g}); {_REMEDY}"
                raise chunk.make_cell_error(self._target_name, row, problem)
            row -= chunk.row_count


def _find_first_subtotal(targets: Array) -> int | None:
    """Return the row of the first subtotal if consecutive groups of `targets` each end with their sum.

    Two large groups rule out chance, and so do many small ones. Otherwise the result is None.
    """
    subtotal_rows: list[int] = []
    # Equal sums count once, since 1, 2, 3, 1, 2, 3 and so on is no more evidence than 1, 2, 3.
    evidence_by_sum: dict[float, int] = {}
    for _ in range(2 * _MIN_TERM_COUNT):
        start = subtotal_rows[-1] + 1 if subtotal_rows else 0
        terms = targets[start:-1]
        candidates = targets[start + 1 :]
        magnitudes = np.abs(candidates)
        is_sum = np.abs(candidates - terms.cumsum()) <= _RELATIVE_TOLERANCE * magnitudes
        exceeds_terms = magnitudes > (1 + 2 * _RELATIVE_TOLERANCE) * np.maximum.accumulate(np.abs(terms))
        matching_indices = np.flatnonzero(is_sum & exceeds_terms)
        if not len(matching_indices):
            return None
        group_size = int(matching_indices[-1]) + 1  # An earlier match is chance, as in 1, 2, 3.
        term_count = int(np.count_nonzero(terms[:group_size]))
        evidence_by_sum[targets[start + group_size]] = min(term_count, _MIN_TERM_COUNT) - 1
        subtotal_rows.append(start + group_size)
        if sum(evidence_by_sum.values()) >= 2 * (_MIN_TERM_COUNT - 1):
            return subtotal_rows[0]
    return None
