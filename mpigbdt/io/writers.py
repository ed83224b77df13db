"""Writes a table of results as CSV or Parquet, one chunk of rows at a time."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from mpigbdt.compiled.types import Array
from mpigbdt.errors import InputError
from mpigbdt.files import is_stream
from mpigbdt.io.formats.quoting import quote_field

# This matches text that a spreadsheet would evaluate, except numbers and text like "-", "+ve" or "@name".
_FORMULA = re.compile(r"\s*(?![-+]?[0-9.]+([eE][-+]?[0-9]+)?\s*\Z)(=.|[-+@].+[-+*/^&=(|!])", re.DOTALL)
_MAY_NEED_ESCAPING = re.compile(r'[-+=@",\r\n]')
_CSV_SUFFIXES = (".csv", ".txt", "")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_ROW_GROUP_BYTES = 16_000_000


class OutputText(NamedTuple):
    """A column of text. Row i holds `values[i]`, or `values[codes[i]]` if there are codes."""

    values: Sequence[str]
    codes: Array | None = None


type LeadingColumn = OutputText | pa.Array  # Only Parquet takes an Arrow array.


class CsvWriter:
    """A writer of CSV whose text columns precede its numeric columns.

    Any rank or thread may call `encode_chunk`, and one of them calls `write` with all chunks. Arrow's CSV
    writer would quote all text, and with Python's, `predict` takes 85% longer.
    """

    def __init__(self, text_names: list[str], number_names: list[str], verbatim: bool) -> None:
        """Encode the header. Unless `verbatim`, text that looks like a formula gets a leading apostrophe."""
        self._verbatim = verbatim
        self.has_escaped_formula = False
        self._header = ",".join(map(self._escape_field, text_names + number_names)).encode() + b"\n"

    def encode_chunk(self, text_columns: list[OutputText], numbers: Array) -> bytes:
        """Return the lines for `text_columns` and `numbers`, which has the shape (columns, rows)."""
        lines = _format_number_lines(numbers)
        if text_columns:
            rows = zip(*map(self._encode_text_column, text_columns), lines.split(b"\n"), strict=True)
            lines = b"\n".join(map(b",".join, rows))
        return lines + b"\n"

    def write(self, file: BinaryIO, chunks: Iterable[bytes]) -> None:
        """Write the header and then `chunks`, the results of `encode_chunk`, to `file`."""
        for chunk in chain([self._header], chunks):
            unwritten = memoryview(chunk)
            while unwritten:  # With PYTHONUNBUFFERED, standard output may accept only a part.
                unwritten = unwritten[file.write(unwritten) :]

    def _encode_text_column(self, column: OutputText) -> list[bytes]:
        """Return the escaped UTF-8 field of each row of `column`."""
        may_need_escaping = _MAY_NEED_ESCAPING.search("".join(column.values))
        values = map(self._escape_field, column.values) if may_need_escaping else column.values
        fields = list(map(str.encode, values))
        return fields if column.codes is None else np.array(fields, object).take(column.codes).tolist()

    def _escape_field(self, text: str) -> str:
        """Return `text` as a CSV field, with an apostrophe before a formula and with any quotes it needs."""
        if not self._verbatim and _FORMULA.match(text):
            text = "'" + text
            self.has_escaped_formula = True
        return quote_field(text)


class ParquetWriter:
    """A writer of Parquet, with the interface of `CsvWriter`."""

    has_escaped_formula = False

    def __init__(
        self, text_names: list[str], number_names: list[str], stored_types: Mapping[str, pa.DataType]
    ) -> None:
        """Build the schema. Arrow casts the columns in `stored_types` to those types."""
        column_types = dict.fromkeys(text_names, pa.string())
        column_types |= dict.fromkeys(number_names, pa.float64())
        self._schema = pa.schema(column_types | dict(stored_types))
        self._text_names = text_names

    def encode_chunk(self, text_columns: list[LeadingColumn], numbers: Array) -> pa.RecordBatch:
        """Return the batch for `text_columns` and `numbers`, which has the shape (columns, rows)."""
        arrays = [
            _to_arrow_strings(column) if isinstance(column, OutputText) else column for column in text_columns
        ]
        arrays += map(_to_arrow_numbers, numbers)
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)

    def write(self, file: BinaryIO, chunks: Iterable[pa.RecordBatch]) -> None:
        """Write `chunks`, the results of `encode_chunk`, to `file` in row groups of about 16 MB."""
        import pyarrow.parquet  # It is slow to import, and CSV does not need it.

        with pyarrow.parquet.ParquetWriter(file, self._schema, use_dictionary=self._text_names) as writer:
            row_group = []
            for chunk in chunks:
                row_group.append(chunk)
                if sum(batch.nbytes for batch in row_group) > _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(row_group))
                    row_group.clear()
            writer.write_table(pa.Table.from_batches(row_group, self._schema))


type Writer = CsvWriter | ParquetWriter


def make_writer(
    path: Path | None,
    text_names: list[str],
    number_names: list[str],
    verbatim: bool,
    integers: Sequence[str] = (),
    stored_types: Mapping[str, pa.DataType] | None = None,
) -> Writer:
    """Return the writer for the suffix of `path`, or a CSV writer for None, which is standard output.

    With `verbatim`, CSV text that looks like a formula is not escaped. `integers` names the columns
    that Parquet stores as int64, and `stored_types` gives the type of those that are Arrow arrays.
    """
    if is_parquet_output(path):
        column_types = dict.fromkeys(integers, pa.int64()) | dict(stored_types or {})
        return ParquetWriter(text_names, number_names, column_types)
    return CsvWriter(text_names, number_names, verbatim)


def is_parquet_output(path: Path | None) -> bool:
    """Return whether `path` gets Parquet and not CSV. Raise `InputError` if its suffix is of neither."""
    suffix = path.suffix.lower() if path else ""
    if suffix in _PARQUET_SUFFIXES:
        return True
    if path and suffix not in _CSV_SUFFIXES and not is_stream(path):
        raise InputError(
            f"cannot write {path}: predictions are written as .csv or .parquet, not {suffix}; "
            "change the file's suffix"
        )
    return False


def _format_number_lines(numbers: Array) -> bytes:
    """Format `numbers`, of shape (columns, rows), as comma-separated lines with no final line feed.

    Each number has the fewest digits that parse to the same float.
    """
    if not np.isfinite(numbers).all():  # JSON has no infinity or NaN.
        return "\n".join(",".join(map(repr, row)) for row in numbers.T.tolist()).encode()
    column_count = len(numbers)
    json_array = orjson.dumps(numbers.T.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
    text = np.frombuffer(json_array, np.uint8)[1:-1].copy()
    comma_offsets = np.flatnonzero(text == ord(","))
    text[comma_offsets[column_count - 1 :: column_count]] = ord("\n")
    return text.tobytes()


def _to_arrow_numbers(numbers: Array) -> pa.Array:
    """Wrap the vector `numbers` as an Arrow array. `pyarrow.array` would take 0.4 s to import pandas."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(numbers))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)


def _to_arrow_strings(column: OutputText) -> pa.Array:
    """Convert `column` to an Arrow string array with one element per row."""
    encoded_values = list(map(str.encode, column.values))
    offsets = np.cumsum([0, *map(len, encoded_values)], dtype=np.int32)
    values = pa.StringArray.from_buffers(
        len(encoded_values), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded_values))
    )
    return values if column.codes is None else values.take(_to_arrow_numbers(column.codes.astype(np.int32)))
