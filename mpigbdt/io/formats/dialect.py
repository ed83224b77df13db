"""Detects the delimiter, header and decimal mark of a delimited file from its first lines.

A width is a number of cells in a row. A value is a cell that is a number, a date or a missing-value token.
A title is a line above the table.
"""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from mpigbdt.config import ReadSettings
from mpigbdt.errors import InputError
from mpigbdt.io.cells.dates import is_date
from mpigbdt.io.cells.tokens import (
    AMBIGUOUS_DECIMAL_MARK,
    DEFAULT_MISSING_TOKENS,
    detect_decimal_mark,
    is_number,
)
from mpigbdt.io.formats.records import Record, iter_records

# Of delimiters with equal scores, the first is selected.
DELIMITER_NAMES = {"\t": "tab", ";": "semicolon", "|": "pipe", ",": "comma", " ": "space"}
_EXCEL_DELIMITER_PREFIX = "sep="
_UNUSED_DECIMAL_MARK = "\x1f"

_SAMPLE_ROW_COUNT = 200
_COMPARED_ROW_COUNT = 20  # A possible header is compared with this many rows below it,
_COMPARED_COLUMN_COUNT = 100  # and in this many columns at each end.

_SCORED_ROW_COUNT = 3  # The last rows of the sample, whose cells count in a delimiter's score.
_SINGLE_COLUMN_REGULARITY = 0.3
_BASE_VALUE_SCORE = 0.5  # The score of cells of which none is a value.
_DELIMITER_PRIORS = {" ": 0.8, ",": 0.95}  # These two also occur inside cells.
_SPLIT_QUOTE_PENALTY = 0.4

_MAX_COINCIDENTAL_NAMES = 3  # A data row may contain this many expected names that look like values.
_MAX_COUNTER_DIGITS = 4
_MIN_COUNTER_LENGTH = 5  # This many consecutive integers make a header,
_MIN_COUNTER_LENGTH_ABOVE_FRACTIONS = 3  # or this many if the rows below have fractions.


@dataclass(frozen=True)
class DialectHints:
    """What the config or the model expects of a file."""

    names: frozenset[str] = frozenset()  # The columns that the file must have, if it has a header.
    levels: frozenset[str] = frozenset()  # The tokens that are known to be data.

    def are_names_in(self, cells: list[str]) -> bool:
        """Return whether `cells` contains all of `names`, ignoring case."""
        folded_cells = set(map(str.casefold, cells))
        return all(name.casefold() in folded_cells for name in self.names)


@dataclass(frozen=True)
class Dialect:
    """The syntax and the layout of one delimited file."""

    delimiter: str
    decimal_mark: str | None  # It is None if neither data.decimal nor the sample shows it.
    names: list[str] | None  # They come from the header or from data.columns.
    has_header: bool
    width: int  # It includes empty cells after the last named column.
    title_line_count: int
    data_line_index: int  # The line of the first data row.
    sample_rows: list[list[str]]  # The first data rows.

    @property
    def parser_decimal_mark(self) -> str:
        """The mark for the fast parsers. One that no cell has leaves all fractions to `parse_number`."""
        if self.decimal_mark == AMBIGUOUS_DECIMAL_MARK:
            return _UNUSED_DECIMAL_MARK
        return self.decimal_mark or "."


class _DelimiterScore(NamedTuple):
    """How well a delimiter splits the sample. A greater tuple is better."""

    has_expected_names: bool
    plausibility: float  # It grows with the fractions of rows of equal width, and of cells that are values.


def detect_dialect(path: str, lines: list[str], settings: ReadSettings, hints: DialectHints) -> Dialect:
    """Return the dialect of the file at `path`, which starts with `lines`. `settings` override detection."""
    delimiter = settings.delimiter or ("\t" if settings.format == "tsv" else None)
    if lines and (declared_delimiter := _parse_excel_delimiter(lines[0])):
        delimiter = delimiter or declared_delimiter
        lines = ["\n", *lines[1:]]
    if delimiter:
        rows = _read_sample("".join(lines), delimiter)
    else:
        delimiter, rows = _detect_delimiter(lines, hints)
    if not rows:
        return Dialect(
            delimiter=delimiter,
            decimal_mark=None,
            names=None,
            has_header=False,
            width=0,
            title_line_count=0,
            data_line_index=len(lines),
            sample_rows=[],
        )

    width, _ = _find_modal_width(rows)
    first_index, has_header = _find_table_start(path, rows, width, settings, hints)
    first_row = rows[first_index]
    data_index = first_index + 1 if has_header else first_index
    sample_rows = [row.cells for row in rows[data_index:]]
    names = None
    if has_header:
        header = first_row.cells
        if len(header) + 1 == width and _has_row_names(rows[first_index:], lines):
            header = ["", *header]
        elif len(header) - 1 == width and header[0] == "#":  # NumPy writes the header as a comment.
            header = header[1:]
        names, width = _reconcile_trailing_cells(header, sample_rows, width)
    elif settings.columns:
        names = [name.strip() for name in settings.columns]
        has_unnamed_values = any(any(row[len(names) :]) for row in sample_rows if len(row) == width)
        if width < len(names) or has_unnamed_values:
            raise InputError(f"data.columns has {len(names)} names, but {path} has {width} columns")
    return Dialect(
        delimiter=delimiter,
        decimal_mark=settings.decimal or _infer_decimal_mark(path, sample_rows, delimiter),
        names=names,
        has_header=has_header,
        width=width,
        title_line_count=first_row.start_line if first_index else 0,
        data_line_index=first_row.stop_line if has_header else first_row.start_line,
        sample_rows=sample_rows,
    )


def _parse_excel_delimiter(line: str) -> str | None:
    """Return the delimiter that `line` declares in Excel's form, such as `sep=;`, or None."""
    line = line.rstrip("\r\n")
    return line[-1] if line[:-1] == _EXCEL_DELIMITER_PREFIX else None


def _detect_delimiter(lines: list[str], hints: DialectHints) -> tuple[str, list[Record]]:
    """Return the delimiter that splits `lines` best, and the sample of records that it gives."""
    text = "".join(lines)
    present_delimiters = [delimiter for delimiter in DELIMITER_NAMES if delimiter in text]
    # A delimiter that is absent from the text reads the file as a single column.
    absent_delimiters = [delimiter for delimiter in ",\t" if delimiter not in present_delimiters]
    candidates = present_delimiters + absent_delimiters[:1]
    samples = {delimiter: _read_sample(text, delimiter) for delimiter in candidates}
    scores = {delimiter: _score_delimiter(delimiter, rows, hints) for delimiter, rows in samples.items()}
    best_delimiter = max(scores, key=scores.__getitem__)
    if best_delimiter in "\t " and samples.get("\t") and samples.get(" ") and "\t" in text:
        # Spaces and tabs are both delimiters only if that gives the rows and the header one width.
        widths = {len(row.cells) for row in samples[" "] if "\t" in lines[row.start_line]}
        keeps_names = scores[" "].has_expected_names >= scores["\t"].has_expected_names
        tab_merges_fields = keeps_names and any(map(_has_merged_fields, samples["\t"][-1].cells))
        is_space_delimited = len(widths) <= 1 and (best_delimiter == " " or tab_merges_fields)
        best_delimiter = " " if is_space_delimited else "\t"
    return best_delimiter, samples[best_delimiter]


def _read_sample(text: str, delimiter: str) -> list[Record]:
    """Return the first records of `text` that have a non-empty cell."""
    nonempty_rows = (row for row in iter_records(text, delimiter) if any(row.cells))
    return list(itertools.islice(nonempty_rows, _SAMPLE_ROW_COUNT))


def _find_modal_width(rows: list[Record]) -> tuple[int, int]:
    """Return the most common width of `rows`, and its frequency, ignoring leading titles of one cell."""
    table_rows = itertools.dropwhile(lambda row: len(row.cells) == 1, rows)
    width_counts = Counter(len(row.cells) for row in table_rows)
    return width_counts.most_common(1)[0] if width_counts else (1, len(rows))


def _score_delimiter(delimiter: str, rows: list[Record], hints: DialectHints) -> _DelimiterScore:
    """Score `delimiter` by the `rows` into which it splits the sample."""
    width, matching_row_count = _find_modal_width(rows)
    has_expected_names = bool(hints.names) and any(
        _has_header_width(row.cells, width) and hints.are_names_in(row.cells)
        for row in rows[:_COMPARED_ROW_COUNT]
    )
    scored_rows = rows[-_SCORED_ROW_COUNT:]
    cells = [cell for row in scored_rows for cell in row.cells[:_COMPARED_COLUMN_COUNT] if cell] or [""]
    value_fraction = sum(map(_is_value, cells)) / len(cells)
    regularity = matching_row_count / len(rows) if width > 1 else _SINGLE_COLUMN_REGULARITY
    plausibility = regularity * (_BASE_VALUE_SCORE + value_fraction) * _DELIMITER_PRIORS.get(delimiter, 1)
    if any(cell.count('"') % 2 or cell.startswith('"') for cell in cells):
        plausibility *= _SPLIT_QUOTE_PENALTY
    return _DelimiterScore(has_expected_names, plausibility)


def _has_merged_fields(cell: str) -> bool:
    """Return whether `cell` looks like several fields, as `3 4` and `0.5 ash` do, and `Room 12` does not."""
    numbers = [] if _is_value(cell) else list(filter(is_number, cell.split()))
    return len(numbers) > 1 or not all(map(str.isdecimal, numbers))


def _has_header_width(cells: list[str], width: int) -> bool:
    """Return whether there are enough `cells` for the header of a table of `width`.

    A header may lack one cell, if the other rows end in a delimiter.
    """
    return len(cells) >= max(width - 1, min(width, 2))


def _has_row_names(table_rows: list[Record], lines: list[str]) -> bool:
    """Return whether each row after the header starts with a unique quoted name, as in R's `write.table`.

    The header has no cell for those names. `lines` is the text that `table_rows` were parsed from.
    """
    data_rows = [row.cells for row in table_rows[1:]]
    return (
        all(lines[row.start_line].startswith('"') for row in table_rows)
        and len({cells[0] for cells in data_rows}) == len(data_rows) > 1
        and any(cells[-1] for cells in data_rows)
    )


def _infer_decimal_mark(path: str, sample_rows: list[list[str]], delimiter: str) -> str | None:
    """Return the decimal mark that `sample_rows` show, `AMBIGUOUS_DECIMAL_MARK` or None if they show none.

    Raise an InputError if a point could be either a decimal mark or a thousands separator.
    """
    decimal_mark = detect_decimal_mark(list(itertools.chain(*sample_rows)))
    if decimal_mark or delimiter == ",":
        return decimal_mark
    for column in zip(*sample_rows, strict=False):
        cell_with_point = next((cell for cell in column if "." in cell), "")
        # Semicolons suggest that a point separates thousands, and so does 950 beside 1.250.
        if is_number(cell_with_point) and (delimiter == ";" or any(map(str.isdigit, column))):
            raise InputError(
                f"{path}: the point in {cell_with_point!r} may be a decimal mark or a thousands separator; "
                "set data.decimal to '.' or ','"
            )
    return AMBIGUOUS_DECIMAL_MARK if delimiter == ";" else None


def _find_table_start(
    path: str, rows: list[Record], width: int, settings: ReadSettings, hints: DialectHints
) -> tuple[int, bool]:
    """Return the index in `rows` of the table's first row, and whether that row is a header.

    The rows above it must not look like data. Raise an InputError if it could be a header or data.
    """
    first_index = 0
    if settings.skip_rows is None:
        first_index = _count_title_rows(rows, width)
        if settings.header is not False:
            header_index = _find_expected_header(rows, first_index, width, hints)
            if header_index is not None:
                return header_index, True
    first_cells = rows[first_index].cells
    has_header = settings.header
    if has_header is None:
        has_header = _has_expected_names(first_cells, hints)
        if not has_header and not settings.columns:
            next_rows = rows[first_index + 1 : first_index + 1 + _COMPARED_ROW_COUNT]
            rows_below = [row.cells for row in next_rows if len(row.cells) == width]
            has_header = _is_header(first_cells, rows_below, hints)
    if has_header is None:
        raise InputError(
            f"{path}: cannot determine whether the first row is a header; set data.header to true or false"
        )
    if not has_header:
        # A row that looked like a title may then be a sparse row, or a malformed one that must be reported.
        for index, row in enumerate(rows[:first_index]):
            if not _is_definite_title(row.cells, width):
                return index, False
    return first_index, has_header


def _count_title_rows(rows: list[Record], width: int) -> int:
    """Return the number of leading `rows` that look like titles, or 0 if all of them do."""
    # Trailing columns that are empty in every row must not make a header look like a padded title.
    last_used_index = max(index for row in rows for index, cell in enumerate(row.cells) if cell)
    used_width = min(width, last_used_index + 1)
    for index, row in enumerate(rows):
        if not _is_title(row.cells[:used_width], used_width):
            return index
    return 0


def _find_expected_header(
    rows: list[Record], title_row_count: int, width: int, hints: DialectHints
) -> int | None:
    """Return the index of the first row with the expected names, or None if a data row comes first."""
    for index, row in enumerate(rows[: title_row_count + _COMPARED_ROW_COUNT]):
        if _has_header_width(row.cells, width) and _has_expected_names(row.cells, hints):
            return index
        is_table_row = index >= title_row_count and len(row.cells) == width
        if is_table_row and any(map(_is_value, filter(None, row.cells))):
            break
    return None


def _has_expected_names(cells: list[str], hints: DialectHints) -> bool:
    """Return whether `cells` contains the names in `hints`, and those could not equally be data."""
    names = hints.names - hints.levels if len(hints.names) == 1 else hints.names
    are_distinctive = len(names) > _MAX_COINCIDENTAL_NAMES or not all(map(_is_value, names))
    return are_distinctive and hints.are_names_in(cells)


def _is_definite_title(cells: list[str], width: int) -> bool:
    """Return whether `cells` differs from `width` in length, and is a comment or a single text cell."""
    if len(cells) == width:
        return False
    return cells[0].startswith("#") or (len(cells) == 1 and not _is_value(cells[0]))


def _is_title(cells: list[str], width: int) -> bool:
    """Return whether a row is text with too few cells, or padded with empty cells as by a spreadsheet."""
    if _is_definite_title(cells, width):
        return True
    is_padded = not cells[-1] and 2 * sum(map(bool, cells)) <= width
    return not _is_value(cells[0]) and (is_padded or len(cells) < width - 1)


def _is_value(cell: str) -> bool:
    """Return whether `cell` is a missing-value token, a number or a date."""
    return cell in DEFAULT_MISSING_TOKENS or is_number(cell) or is_date(cell)


def _is_header(cells: list[str], rows_below: list[list[str]], hints: DialectHints) -> bool | None:
    """Return whether `cells` is a header: text above numbers, or text that `rows_below` do not repeat.

    Return None if the evidence conflicts.
    """
    text_above_values_count = 0
    value_count = 0
    repeated_count = 0
    unrepeated_count = 0
    column_indices = range(len(cells))
    for index in sorted(
        {*column_indices[:_COMPARED_COLUMN_COUNT], *column_indices[-_COMPARED_COLUMN_COUNT:]}
    ):
        cell = cells[index]
        column = [row[index] for row in rows_below if index < len(row)]
        tokens_below = [token for token in column if token not in DEFAULT_MISSING_TOKENS]
        # A date above numbers names a period, as in a table with one column per month.
        is_period_name = is_date(cell) and bool(tokens_below) and all(map(is_number, tokens_below))
        if _is_value(cell) and not is_period_name:
            if cell:
                value_count += 1
        elif cell not in tokens_below and 2 * sum(map(_is_value, tokens_below)) > len(tokens_below):
            text_above_values_count += 1
        elif cell in tokens_below or cell in hints.levels:
            repeated_count += 1
        elif 2 * len(set(tokens_below)) < len(tokens_below):
            unrepeated_count += 1
    if _is_counter_header(cells, rows_below, hints) and not repeated_count:
        return True
    if text_above_values_count:
        return True if text_above_values_count + unrepeated_count > value_count else None
    return not value_count and not repeated_count


def _is_counter_header(cells: list[str], rows_below: list[list[str]], hints: DialectHints) -> bool:
    """Return whether `cells` count up, as 0, 1, 2 or 2019, 2020, 2021 do, and `rows_below` do not.

    If `cells` contains the expected names, one integer suffices and `rows_below` are ignored.
    """
    counter_length = _measure_counter(cells)
    if hints.names and hints.are_names_in(cells):
        return counter_length > 0
    has_fractions = any("." in "".join(row) for row in rows_below)
    min_length = _MIN_COUNTER_LENGTH_ABOVE_FRACTIONS if has_fractions else _MIN_COUNTER_LENGTH
    return counter_length >= min_length and not any(_measure_counter(row) >= min_length for row in rows_below)


def _measure_counter(cells: list[str]) -> int:
    """Return the number of values in `cells` if they are all small consecutive integers, or else 0."""
    integers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) <= _MAX_COUNTER_DIGITS]
    if not integers or any(current != previous + 1 for previous, current in itertools.pairwise(integers)):
        return 0
    value_count = sum(map(_is_value, filter(None, cells)))
    return len(integers) if value_count == len(integers) else 0


def _reconcile_trailing_cells(
    header: list[str], sample_rows: list[list[str]], modal_width: int
) -> tuple[list[str], int]:
    """Return the column names and the row width, where a delimiter may end the header, every row, or both."""

    def has_cells_from(column_index: int) -> bool:
        """Return whether any sample row has a non-empty cell at or after `column_index`."""
        return any(any(row[column_index:]) for row in sample_rows)

    names = list(header)
    while len(names) > 1 and not names[-1] and not has_cells_from(len(names) - 1):
        names.pop()
    widths = {len(row) for row in sample_rows}
    if len(widths) == 1 and min(widths) >= len(names) and not has_cells_from(len(names)):
        return names, min(widths)
    if len(names) <= modal_width <= len(header):
        return names, modal_width
    return names, len(header)
