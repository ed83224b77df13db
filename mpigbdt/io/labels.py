"""Reading and validation of the columns that are not features: targets, weights, offsets, ids and times."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.arithmetic import log
from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import get_target_names
from mpigbdt.errors import InputError
from mpigbdt.io.cells.categories import CategoryIndex
from mpigbdt.io.cells.chunk import Chunk, NumericCells
from mpigbdt.io.cells.parser import CellParser
from mpigbdt.io.cells.tokens import format_number_token
from mpigbdt.messages import format_name_list
from mpigbdt.objectives.registry import OBJECTIVES
from mpigbdt.parallel.communicator import Communicator

ID_ROLES = ("group", "split_by")  # Their columns are read as text and hashed.
_MAX_MAGNITUDE = 1e100  # Above it, sums of squares overflow.


class RowCounts(NamedTuple):
    """The numbers of rows that were kept and dropped, summed over all ranks."""

    kept_count: int
    missing_target_counts: Counter[str]  # Keyed by the target's token, which is "" for a null.
    zero_weight_count: int
    first_row_id: int  # The id of this rank's first row.
    blank_row_positions: list[int]  # For each blank row, the id of the next row that is not blank.
    unsampled_count: int = 0  # The rows with a target that `data.sample_fraction` omits.

    @property
    def nonblank_count(self) -> int:
        """The number of rows that have an id, whether they were kept or dropped."""
        return (
            self.kept_count
            + self.missing_target_counts.total()
            + self.zero_weight_count
            + self.unsampled_count
        )


class RowFilter:
    """Drops and counts the rows that have no target, are outside the sample, or have a weight of 0."""

    def __init__(
        self,
        roles: Mapping[str, str],
        parser: CellParser,
        missing_target_tokens: Collection[str],
        sampled_rows: Array | None,
    ) -> None:
        """`sampled_rows` is the result of `draw_row_sample`, or None to keep all rows."""
        self._sampled_rows = sampled_rows
        self._unsampled_count = 0
        self._target_names = get_target_names(roles)
        self._weight_name = roles.get("weight")
        self._parser = parser
        self._missing_target_tokens = missing_target_tokens
        self._zero_weight_count = 0
        self._blank_row_positions: list[int] = []
        self.nonblank_count = 0
        self.missing_target_counts: Counter[str] = Counter()  # Keyed by the target's token.
        self.has_numeric_target_cells = False  # If true, the original text of some targets is unknown.

    def filter_chunk(self, chunk: Chunk) -> tuple[Chunk, Array]:
        """Return the kept rows of `chunk`, and their ids [rows] counted from this rank's first row.

        Dropped rows consume an id, unless they are entirely blank.
        """
        first_row = self.nonblank_count + len(self._blank_row_positions)
        row_ids = np.arange(self.nonblank_count, self.nonblank_count + chunk.row_count)
        self.nonblank_count += chunk.row_count
        if not self._target_names:
            return chunk, row_ids
        has_no_target = self._find_rows_without_target(chunk)
        if has_no_target.any():
            is_blank = _find_blank_rows(chunk, has_no_target)
            self.nonblank_count -= int(is_blank.sum())
            dropped_cells = chunk.cells[self._target_names[-1]].take_rows(has_no_target & ~is_blank).to_text()
            token_counts = np.bincount(dropped_cells.codes).tolist()
            for token, count in zip(dropped_cells.tokens, token_counts, strict=True):
                self.missing_target_counts[token] += count
            row_ids = row_ids - is_blank.cumsum()
            self._blank_row_positions += (row_ids[is_blank] + 1).tolist()
        kept_rows = np.flatnonzero(~has_no_target)
        if self._sampled_rows is not None:
            start, stop = self._sampled_rows.searchsorted([first_row, first_row + chunk.row_count])
            sampled_rows = self._sampled_rows[start:stop] - first_row
            labeled_count = len(kept_rows)
            kept_rows = sampled_rows[~has_no_target[sampled_rows]]
            self._unsampled_count += labeled_count - len(kept_rows)
        if len(kept_rows) < chunk.row_count:
            chunk = chunk.take_rows(kept_rows)
            row_ids = row_ids[kept_rows]
        if self._weight_name:
            weights = _read_bounded_numbers(chunk, self._weight_name, self._parser, "weight")
            if not weights.all():
                self._zero_weight_count += int((weights == 0).sum())
                chunk = chunk.take_rows(np.flatnonzero(weights))
                row_ids = row_ids[weights != 0]
        return chunk, row_ids

    def _find_rows_without_target(self, chunk: Chunk) -> Array:
        """Return a mask [rows] of the rows in which every target is missing."""
        has_no_target = np.ones(chunk.row_count, bool)
        for name in self._target_names:
            cells = chunk.cells[name]
            if isinstance(cells, NumericCells):
                self.has_numeric_target_cells |= not cells.is_datetime
                sentinels = self._parser.missing_values.sentinel_values
                has_no_target &= np.isnan(cells.values) | np.isin(cells.values, sentinels)
            else:
                has_no_target &= cells.match_tokens(self._missing_target_tokens)
        return has_no_target

    def gather_counts(self, table_name: str, comm: Communicator) -> RowCounts:
        """Return the counts of all ranks, or raise `InputError` if no row was kept. This is collective."""
        rank_row_counts, rank_missing_counts, rank_blank_positions = zip(
            *comm.allgather((self.nonblank_count, self.missing_target_counts, self._blank_row_positions)),
            strict=True,
        )
        missing_target_counts = sum(rank_missing_counts, Counter[str]())
        zero_weight_count = comm.allreduce_sum(self._zero_weight_count)
        unsampled_count = comm.allreduce_sum(self._unsampled_count)
        dropped_count = missing_target_counts.total() + zero_weight_count + unsampled_count
        kept_count = sum(rank_row_counts) - dropped_count
        if not kept_count:
            message = f"{table_name} has no rows"
            if any(rank_row_counts):
                message += f" with a value in {format_name_list(self._target_names)}"
            if zero_weight_count:
                message += " and a weight other than 0"
            if unsampled_count:
                message += f" in the sample, which omits {unsampled_count:,}: increase data.sample_fraction"
            raise InputError(message)
        row_offsets = [0, *accumulate(rank_row_counts)]
        blank_row_positions = [
            row_offsets[rank] + position
            for rank, positions in enumerate(rank_blank_positions)
            for position in positions
        ]
        return RowCounts(
            kept_count,
            missing_target_counts,
            zero_weight_count,
            row_offsets[comm.rank],
            blank_row_positions,
            unsampled_count,
        )


def _find_blank_rows(chunk: Chunk, is_candidate: Array) -> Array:
    """Return a mask [rows] of the rows in the mask `is_candidate` whose cells are all empty."""
    is_blank = is_candidate.copy()
    for cells in chunk.cells.values():
        is_blank &= np.isnan(cells.values) if isinstance(cells, NumericCells) else cells.match_tokens({""})
        if not is_blank.any():
            break
    return is_blank


def read_targets(
    chunk: Chunk, class_indexes: Mapping[str, CategoryIndex], parser: CellParser, objective: str
) -> Array:
    """Return the float64 targets: [rows] for one entry in `class_indexes`, and [rows, targets] for several.

    A target with classes gives class codes. Any other gives numbers, which are validated for `objective`.
    """
    columns = [_read_target(chunk, name, parser, index, objective) for name, index in class_indexes.items()]
    return np.stack(columns, axis=1) if len(columns) > 1 else columns[0]


def _read_target(
    chunk: Chunk, name: str, parser: CellParser, class_index: CategoryIndex, objective: str
) -> Array:
    """Return the class codes [rows] of column `name`, or its numbers if `class_index` is empty."""
    if not class_index.categories:
        return validate_target(chunk, name, parser.parse_numbers(chunk, name), objective)
    codes, unknown_tokens = parser.parse_categories(chunk, name, class_index)
    if unknown_tokens:
        problem = f"is not a known label; training had {format_name_list(class_index.categories)}"
        if list(class_index.categories) == list(map(str, range(len(class_index.categories)))):
            problem += ". For an imported model, give the labels in --classes, or in mpigbdt.load"
        raise chunk.make_token_error(name, unknown_tokens[0], problem)
    return codes.astype(np.float64)


def validate_target(chunk: Chunk, name: str, values: Array, objective: str | None) -> Array:
    """Return `values` [rows] as float64, or raise `InputError` if `objective` does not allow one of them.

    NaN stays missing. If the objective is not chosen yet, only the magnitudes are validated.
    """
    is_missing = np.isnan(values)
    targets = _validate_magnitudes(chunk, name, np.where(is_missing, 1, values), "target")
    if objective and (objective_class := OBJECTIVES.get(objective)):
        article = "an" if objective[0] in "aeiou" else "a"
        requirement = f"{article} {objective} target must be {objective_class.target_requirement}"
        _require_valid_cells(chunk, name, targets, objective_class.is_valid_target(targets), requirement)
    targets[is_missing] = np.nan
    return targets


def _read_event(chunk: Chunk, name: str, parser: CellParser) -> Array:
    """Return the event indicators [rows] in column `name` as float64. Booleans are accepted."""
    requirement = "an event must be 1, or 0 where the time is censored"
    boolean_parser = CellParser(parser.missing_values, lambda _: None, accepts_booleans=True)
    events = boolean_parser.try_parse_numbers(chunk, name)
    if isinstance(events, str):
        raise chunk.make_token_error(name, events, f"is not a number: {requirement}")
    _require_valid_cells(chunk, name, events, np.isin(events, (0, 1)), requirement)
    return abs(events.astype(np.float64))


def read_offset(chunk: Chunk, roles: Mapping[str, str], parser: CellParser) -> Array | None:
    """Return the offset plus the logarithm of the exposure [rows], or None if `roles` has neither."""
    offsets = None
    if name := roles.get("offset"):
        offsets = _read_bounded_numbers(chunk, name, parser, "offset")
    if name := roles.get("exposure"):
        exposures = _read_bounded_numbers(chunk, name, parser, "exposure")
        _require_valid_cells(chunk, name, exposures, exposures > 0, "an exposure must be above 0")
        offsets = log(exposures) if offsets is None else offsets + log(exposures)
    return offsets


def read_metadata(chunk: Chunk, roles: Mapping[str, str], parser: CellParser) -> dict[str, Array]:
    """Return an array [rows] for each of event, weight, offset, group, split_by and time that `roles` has."""
    metadata = {role: parser.parse_ids(chunk, roles[role]) for role in ID_ROLES if role in roles}
    if "weight" in roles:
        metadata["weight"] = _read_bounded_numbers(chunk, roles["weight"], parser, "weight")
    if "event" in roles:
        metadata["event"] = _read_event(chunk, roles["event"], parser)
    if name := roles.get("time"):
        times = parser.try_parse_numbers(chunk, name)
        if isinstance(times, str):
            times = parser.parse_dates(chunk, name)
        metadata["time"] = _validate_magnitudes(chunk, name, times, "time")
    offsets = read_offset(chunk, roles, parser)
    if offsets is not None:
        metadata["offset"] = offsets
    return metadata


def _read_bounded_numbers(chunk: Chunk, name: str, parser: CellParser, role: str) -> Array:
    """Return column `name` as float64 [rows], or raise `InputError` for a missing or oversized value."""
    return _validate_magnitudes(chunk, name, parser.parse_numbers(chunk, name), role)


def _validate_magnitudes(chunk: Chunk, name: str, values: Array, role: str) -> Array:
    """Return a float64 copy of `values` [rows], or raise `InputError` for NaN or an oversized value."""
    values = np.add(values, 0.0, dtype=np.float64)  # The addition converts -0.0 to 0.0.
    requirement = f"the {role} must be a number within ±{_MAX_MAGNITUDE:g}"
    _require_valid_cells(chunk, name, values, abs(values) <= _MAX_MAGNITUDE, requirement)
    return values


def _require_valid_cells(chunk: Chunk, name: str, values: Array, is_valid: Array, requirement: str) -> None:
    """Raise `InputError` with `requirement` for the first row in which the mask `is_valid` is false."""
    if not is_valid.all():
        row = int(is_valid.argmin())
        value_text = format_number_token(values[row]) or "missing"
        raise chunk.make_cell_error(name, row, f"{requirement}, but it is {value_text}")
