"""Splits delimited text into records with line numbers, for dialect detection and for error messages."""

import csv
import io
from collections.abc import Iterator
from typing import NamedTuple

from mpigbdt.io.formats.quoting import replace_unquoted_tabs
from mpigbdt.io.formats.streams import MAX_LINE_BYTES

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


class Record(NamedTuple):
    """One row of delimited text. It spans several lines if a quoted field has line breaks."""

    start_line: int  # The index of its first line, from 0.
    stop_line: int  # The index of the line after its last.
    cells: list[str]  # They are unquoted and stripped.


def iter_records(text: str, delimiter: str) -> Iterator[Record]:
    """Yield the records of `text`. A blank line is a record without cells."""
    is_space_delimited = delimiter == " "
    last_line = ""
    lines = io.StringIO(replace_unquoted_tabs(text) if is_space_delimited else text, newline="")
    reader = csv.reader(((last_line := line) for line in lines), delimiter=delimiter, skipinitialspace=True)
    start_line = 0
    for fields in reader:
        cells = list(map(str.strip, fields))
        if is_space_delimited and cells[-1:] == [""] and last_line.rstrip("\r\n")[-1:].isspace():
            cells.pop()  # Spaces at the end of a row start no cell.
        yield Record(start_line, reader.line_num, [] if cells == [""] else cells)
        start_line = reader.line_num
