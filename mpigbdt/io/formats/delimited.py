"""Delimited text files, which Arrow parses one block of lines at a time."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from mpigbdt.dataset.numbered_names import format_column_name
from mpigbdt.errors import InputError
from mpigbdt.io.cells.chunk import Cells, Chunk, NumericCells
from mpigbdt.io.cells.tokens import DEFAULT_MISSING_TOKENS
from mpigbdt.io.formats import arrow
from mpigbdt.io.formats.base import ColumnRequest, TextFile, is_index_name
from mpigbdt.io.formats.dialect import DELIMITER_NAMES, Dialect
from mpigbdt.io.formats.empty_rows import EmptyTail, find_empty_tail
from mpigbdt.io.formats.numeric_parser import parse_numeric_block
from mpigbdt.io.formats.quoting import remove_unquoted_padding, scan_quotes
from mpigbdt.io.formats.records import Record, iter_records
from mpigbdt.io.formats.streams import MAX_LINE_BYTES, TextStream
from mpigbdt.messages import format_count

TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())
_NUMBER_TYPE = pa.float64()
# `None` is excluded because it may be a class label.
_NULL_TOKENS = {padding + token for token in DEFAULT_MISSING_TOKENS - {"None"} for padding in ("", " ")}
_TYPE_SAMPLE_MIN_ROWS = 2
_TYPE_SAMPLE_CELL_COUNT = 5_000


def read_arrow_table(
    block: bytes | memoryview,
    width: int,
    column_types: dict[int, Any],
    delimiter: str,
    decimal_mark: str = ".",
    pad_short_rows: bool = False,
) -> Any:
    """Parse `block`, whose rows have `width` fields and no header, and return an Arrow table.

    `column_types` maps the index of each column to read to its Arrow type, or to None to infer one. With
    `pad_short_rows`, a row may have fewer fields. Raise `pyarrow.ArrowInvalid` if Arrow rejects the block.
    """
    read_options = pyarrow.csv.ReadOptions(
        use_threads=False, block_size=len(block) + 1, column_names=list(map(str, range(width)))
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        ignore_empty_lines=width > 1,
        pad_short_rows=pad_short_rows,
    )
    convert_options = pyarrow.csv.ConvertOptions(
        column_types={str(index): data_type for index, data_type in column_types.items() if data_type},
        include_columns=list(map(str, column_types)),
        null_values=list(_NULL_TOKENS),
        decimal_point=decimal_mark,
    )
    # Arrow's reading thread may outlive the call, and aborts the process if it frees Python's memory at exit.
    arrow_buffer = pa.allocate_buffer(len(block))
    memoryview(arrow_buffer).cast("B")[:] = block
    return pyarrow.csv.read_csv(pa.BufferReader(arrow_buffer), read_options, parse_options, convert_options)


class _BlockScan(NamedTuple):
    """The summary of one block of lines, which is scanned without knowing whether it starts inside quotes."""

    line_count: int
    is_blank: bool
    opens_quotes: bool  # Whether it ends inside quotes, if it starts outside them.
    stays_in_quotes: bool  # Whether it ends inside quotes, if it starts inside them.
    empty_tail: EmptyTail


class DelimitedFile(TextFile):
    """A CSV file, or any other text file with one delimiter between fields."""

    def __init__(
        self, stream: TextStream, data_offset: int, dialect: Dialect, has_custom_missing_tokens: bool
    ) -> None:
        """Prepare to scan `stream` from byte `data_offset`.

        `has_custom_missing_tokens` is whether data.missing is set.
        """
        super().__init__(stream, data_offset)
        self._delimiter = dialect.delimiter
        self._width = dialect.width
        self._decimal_mark = dialect.decimal_mark
        self._parser_decimal_mark = dialect.parser_decimal_mark
        self._has_header = dialect.has_header
        self._column_types = _infer_column_types(dialect, has_custom_missing_tokens)
        self.has_names = dialect.names is not None
        declared_names = dialect.names or [""] * dialect.width
        self.names = [name or format_column_name(index) for index, name in enumerate(declared_names)]
        # pandas and R write a row index as leading columns without names.
        first_named_index = next((index for index, name in enumerate(declared_names) if name), 0)
        self.index_names = [
            name for index, name in enumerate(self.names) if index < first_named_index or is_index_name(name)
        ]
        self.format_description = stream.describe_format(*_describe_dialect(dialect))

    def _scan_block(self, offset: int, block: bytes) -> _BlockScan:
        """Count the lines of `block`, and find its quoting state and its trailing empty rows."""
        scan_from_outside = scan_quotes(block, self._delimiter)
        scan_from_inside = scan_quotes(block, self._delimiter, starts_in_quotes=True)
        return _BlockScan(
            line_count=self.stream.count_lines(block),
            is_blank=block.isspace(),
            opens_quotes=scan_from_outside.unterminated_offset >= 0,
            stays_in_quotes=scan_from_inside.unterminated_offset >= 0,
            empty_tail=find_empty_tail(block, self._delimiter) if self._width > 1 else EmptyTail(0, 0),
        )

    def index_rows(self, scans: list[Any]) -> None:
        """Locate the rows. A block that starts inside quotes, or is blank, is merged with its predecessor.

        Merging stops at `MAX_LINE_BYTES`, so that an unterminated quote cannot merge the rest of the file.
        """
        byte_offsets = [self._data_offset]
        row_offsets = [0]
        is_in_quotes = False
        for stop, scan in self._drop_empty_tail(scans):
            is_merged = (
                len(byte_offsets) > 1
                and (is_in_quotes or scan.is_blank)
                and byte_offsets[-1] - byte_offsets[-2] <= MAX_LINE_BYTES
            )
            if is_merged:
                byte_offsets[-1] = stop
                row_offsets[-1] += scan.line_count
            else:
                byte_offsets.append(stop)
                row_offsets.append(row_offsets[-1] + scan.line_count)
            is_in_quotes = scan.stays_in_quotes if is_in_quotes else scan.opens_quotes
        self._set_block_bounds(byte_offsets[1:], row_offsets[1:])

    def _drop_empty_tail(self, scans: list[tuple[int, _BlockScan]]) -> list[tuple[int, _BlockScan]]:
        """Return `scans` without the empty rows at the end of the file, and count those rows."""
        scans = list(scans)
        while scans:
            stop, scan = scans.pop()
            self.trailing_empty_row_count += scan.empty_tail.row_count
            start = scans[-1][0] if scans else self._data_offset
            content_stop = stop - scan.empty_tail.byte_count
            if content_stop > start:
                line_count = max(scan.line_count - scan.empty_tail.row_count, 1)
                return [*scans, (content_stop, scan._replace(line_count=line_count))]
        return scans

    def _parse_block(self, offset: int, block: bytes, request: ColumnRequest) -> Chunk:
        """Parse the requested columns of `block`, and reject any value after the last named column."""
        text_indices = {index for name, index in request.column_indices.items() if name in request.text_names}
        unnamed_indices = range(len(self.names), self._width)
        column_indices = sorted({*request.column_indices.values(), *unnamed_indices})
        row_count, columns = self._parse_columns(offset, block, column_indices, text_indices)
        if not row_count:
            return Chunk(0, {}, str)
        cells_by_index = dict(zip(column_indices, columns, strict=True))
        format_location = partial(self._format_row_location, offset, len(block))
        for index in unnamed_indices:
            unnamed_cells = cells_by_index[index].to_text()
            if token := max(unnamed_cells.tokens):
                location = format_location(unnamed_cells.find_first_row(token))
                raise InputError(
                    f"{location}: field {index + 1} is {token!r}, "
                    f"but the header names only {format_count(len(self.names), 'column')}"
                )
        cells = {name: cells_by_index[index] for name, index in request.column_indices.items()}
        return Chunk(row_count, cells, format_location)

    def _parse_columns(
        self, offset: int, block: bytes, column_indices: list[int], text_indices: set[int]
    ) -> tuple[int, list[Cells]]:
        """Return the row count of `block` and its columns at `column_indices`, from the fastest able parser.

        `block` starts at byte `offset`. The columns in `text_indices` are parsed as text.
        """
        quotes = scan_quotes(block, self._delimiter)
        for quote_offset in (quotes.runaway_offset, quotes.unterminated_offset):
            if quote_offset >= 0:
                location = self.stream.format_location(offset + quote_offset)
                raise InputError(f"{location}: unterminated quoted field")
        if self._width == 1 and offset + len(block) == self._byte_offsets[-1]:
            block = block.rstrip()  # In a single column, only blank lines before the last row are rows.
        if quotes.has_padding or (self._delimiter == " " and b'"' in block):
            normalized_block = self._remove_padding(offset, block)
        elif self._delimiter == " ":
            normalized_block = _collapse_spaces(block)
        else:
            normalized_block = block

        if normalized_block and not text_indices and self._are_numeric(column_indices):
            line_count = self.stream.count_lines(normalized_block)
            values = parse_numeric_block(
                normalized_block,
                line_count,
                self._width,
                column_indices,
                self._delimiter,
                self._parser_decimal_mark,
            )
            if values is not None:
                return line_count, list(map(NumericCells, values))
        table = self._try_read_table(normalized_block, column_indices, text_indices)
        if table is None:
            table = self._read_irregular_table(offset, block, column_indices, text_indices)
        if table is None:
            return 0, []
        return table.num_rows, list(map(self._convert_column, table.columns))

    def _are_numeric(self, column_indices: list[int]) -> bool:
        """Return whether all columns at `column_indices` have held only numbers so far."""
        return all(self._column_types.get(index, _NUMBER_TYPE) is _NUMBER_TYPE for index in column_indices)

    def _remove_padding(self, offset: int, block: bytes) -> bytes:
        """Return `block`, which starts at byte `offset`, without the whitespace that Arrow would misparse."""
        return remove_unquoted_padding(self.stream.decode_block(block, offset), self._delimiter).encode()

    def _read_irregular_table(
        self, offset: int, block: bytes, column_indices: list[int], text_indices: set[int]
    ) -> Any:
        """Return the Arrow table of a `block` that Arrow rejected, or None if it has no rows.

        It tolerates padding and empty rows of any width, and raises an InputError for a malformed row.
        """
        max_width = self._validate_row_widths(offset, block)
        if not max_width:
            return None
        block = self._remove_padding(offset, block)
        table = self._try_read_table(block, column_indices, text_indices, max_width)
        if not table:
            table = self._try_read_table(block, column_indices, set(column_indices), max_width)
        if table is None:
            raise InputError(
                f"{self.stream.format_location(offset)}: cannot parse the block of rows that starts here "
                f"(read as {self.format_description})"
            )
        return table

    def _try_read_table(
        self, block: bytes, column_indices: list[int], text_indices: set[int], max_width: int = 0
    ) -> Any:
        """Return the Arrow table of the columns at `column_indices`, or None if Arrow rejects `block`.

        The columns in `text_indices` are parsed as text. With `max_width`, the rows may differ in width.
        """
        read_table = partial(
            read_arrow_table,
            block,
            max(max_width, self._width),
            delimiter=self._delimiter,
            decimal_mark=self._parser_decimal_mark,
            pad_short_rows=max_width > 0,
        )
        with suppress(pa.ArrowInvalid):
            return read_table(self._select_column_types(column_indices, text_indices))
        with suppress(pa.ArrowInvalid):
            # A column has cells of another type than in the first rows, so let Arrow infer the types.
            for field in read_table(dict.fromkeys(column_indices)).schema:
                if field.type not in (pa.int64(), _NUMBER_TYPE, pa.null()):
                    self._column_types[int(field.name)] = TEXT_TYPE
            return read_table(self._select_column_types(column_indices, text_indices))
        return None

    def _select_column_types(self, column_indices: list[int], text_indices: set[int]) -> dict[int, Any]:
        """Return the Arrow type for each of `column_indices`, which is text for those in `text_indices`."""
        return {
            index: TEXT_TYPE if index in text_indices else self._column_types.get(index, _NUMBER_TYPE)
            for index in column_indices
        }

    def _convert_column(self, column: pa.ChunkedArray) -> Cells:
        """Convert a column that Arrow has parsed to cells. Text cells get the file's decimal mark."""
        array = arrow.combine_chunks(column)
        if array.type == TEXT_TYPE:
            return arrow.to_text_cells(array, self._decimal_mark)
        return arrow.to_cells(array, self.path)

    def _iter_rows(self, offset: int, block: bytes) -> Iterator[Record]:
        """Yield the rows of `block`, which starts at `offset`. Blank lines count only in a single column."""
        records = iter_records(self.stream.decode_block(block, offset), self._delimiter)
        return (record for record in records if record.cells or self._width == 1)

    def _format_row_location(self, offset: int, byte_count: int, row_index: int) -> str:
        """Return "PATH, line N" for row `row_index` of the block of `byte_count` bytes at `offset`."""
        rows = self._iter_rows(offset, self._reread_block(offset, byte_count))
        row = next(itertools.islice(rows, row_index, None))
        return self.stream.format_location(offset, row.start_line)

    def _validate_row_widths(self, offset: int, block: bytes) -> int:
        """Raise an InputError for a non-empty row of `block` with too many or too few fields.

        Return the maximum number of fields in a row, or 0 if there are no rows.
        """
        max_width = 0
        for row in self._iter_rows(offset, block):
            width = len(row.cells)
            if width not in (self._width, len(self.names)) and any(row.cells):
                reference = "the header has" if self._has_header else "other rows have"
                raise InputError(
                    f"{self.stream.format_location(offset, row.start_line)}: {format_count(width, 'field')}, "
                    f"where {reference} {len(self.names)} (read as {self.format_description})"
                )
            max_width = max(max_width, width, 1)
        return max_width


def _collapse_spaces(block: bytes) -> bytes:
    """Return a whitespace-delimited `block` that has no quotes, with exactly one space between its fields."""
    block = block.replace(b"\t", b" ")
    while b"  " in block:
        block = block.replace(b"  ", b" ")
    for terminator in (b"\n", b"\r"):
        block = block.replace(b" " + terminator, terminator).replace(terminator + b" ", terminator)
    return block.strip(b" ")


def _infer_column_types(dialect: Dialect, has_custom_missing_tokens: bool) -> dict[int, Any]:
    """Return the Arrow type to parse each column as, by column index, from the sample rows of `dialect`.

    A column that is parsed as text may still prove to hold numbers or dates.
    """
    number_pattern = rf"[-+]?(?!0\d|\d{{16}})\d*[{dialect.parser_decimal_mark}]?\d+(?:[eE][-+]?\d+)?"
    timestamp_pattern = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?"
    types_by_pattern = {
        re.compile(number_pattern): _NUMBER_TYPE,
        re.compile(timestamp_pattern): pa.timestamp("us"),
        re.compile(timestamp_pattern + r"(?:Z|[-+]\d\d:\d\d)"): pa.timestamp("us", "UTC"),
    }
    row_count = _TYPE_SAMPLE_MIN_ROWS + _TYPE_SAMPLE_CELL_COUNT // max(dialect.width, 1)
    rows = [row for row in dialect.sample_rows[:row_count] if len(row) == dialect.width]
    column_types = {}
    for index, column in enumerate(zip(*rows, strict=True)):
        tokens = set(column) - _NULL_TOKENS
        column_types[index] = TEXT_TYPE
        if has_custom_missing_tokens and not tokens:  # `NA` may be a level.
            continue
        for pattern, data_type in types_by_pattern.items():
            if all(map(pattern.fullmatch, tokens)):
                column_types[index] = data_type
                break
    return column_types


def _describe_dialect(dialect: Dialect) -> list[str]:
    """Return the terms that describe `dialect` in messages, such as "comma-separated" and "header"."""
    terms = [f"{DELIMITER_NAMES.get(dialect.delimiter, repr(dialect.delimiter))}-separated"]
    if dialect.decimal_mark == ",":
        terms.append("decimal comma")
    terms.append("header" if dialect.has_header else "no header")
    if dialect.title_line_count:
        terms.append(f"{format_count(dialect.title_line_count, 'title line')} skipped")
    return terms
