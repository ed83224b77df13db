"""Finds the rows of empty cells, such as `,,,`, that a spreadsheet writes below a table."""

from typing import NamedTuple


class EmptyTail(NamedTuple):
    """The lines at the end of a block that hold no value."""

    byte_count: int
    row_count: int  # Only lines with delimiters count, because a blank line is not a row anywhere in a file.


def find_empty_tail(block: bytes, delimiter: str) -> EmptyTail:
    """Measure the last lines of `block` in which every cell is empty, padding or `""`."""
    delimiter_bytes = delimiter.encode()
    content_stop = len(block.rstrip(delimiter_bytes + b' \t\r\n"'))
    lines = block[content_stop:].splitlines(keepends=True)
    byte_count = 0
    row_count = 0
    for line in reversed(lines[1:] if content_stop else lines):
        if any(cell.strip() not in (b"", b'""') for cell in line.split(delimiter_bytes)):
            break
        byte_count += len(line)
        if delimiter_bytes in line.rstrip(b" \r\n"):
            row_count += 1
    return EmptyTail(byte_count, row_count)
