"""CSV quoting, for the readers and the writer.

A quote opens a quoted field only at the start of a field, after any spaces. Inside one, `""` is a quote.
Arrow and the `csv` module split and unquote the fields. This module does what they have no call for.
"""

import re
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.kernel import kernel
from mpigbdt.io.formats.streams import TextBytes

_NO_OFFSET = -1
_QUOTE, _SPACE, _LF, _CR = b'" \n\r'
_QUOTED_FIELD = r'"(?:[^"]++|"")*+"'
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


class QuoteScan(NamedTuple):
    """The quoting of a block of lines. An offset is that of a field's opening quote, or -1 for none."""

    unterminated_offset: int  # The field that is still open at the end of the block.
    runaway_offset: int  # The first field that spans lines and has text after its closing quote.
    has_padding: bool  # Whether spaces precede any opening quote.


def quote_field(text: str) -> str:
    """Return `text` as a field of a comma-separated file, in quotes only if it needs them."""
    if not _NEEDS_QUOTES.search(text):
        return text
    return '"' + text.replace('"', '""') + '"'


def replace_unquoted_tabs(text: str) -> str:
    """Replace each tab outside quoted fields by a space. Tabs are delimiters wherever spaces are."""
    if "\t" not in text:
        return text
    return re.sub(rf"(?<!\S)({_QUOTED_FIELD})|\t", lambda match: match[1] or " ", text)


def remove_unquoted_padding(text: str, delimiter: str) -> str:
    """Remove the whitespace that Arrow would parse as fields, or as text before an opening quote."""
    escaped_delimiter = re.escape(delimiter)
    padded_quoted_field = rf"(?<![^\r\n{escaped_delimiter}]) *+({_QUOTED_FIELD})"
    if delimiter == " ":
        text = replace_unquoted_tabs(text)
        # This matches whitespace at the end of a line, and leading or repeated spaces.
        padding = r"[^\S\r\n]++(?![^\r\n])|(?<![^\r\n ]) ++"
    else:
        # This matches the whitespace of a blank line.
        padding = rf"(?<![^\r\n])(?:(?!{escaped_delimiter})[^\S\r\n])++(?![^\r\n])"
    return re.sub(f"{padded_quoted_field}|{padding}", r"\1", text)


def scan_quotes(block: bytes, delimiter: str, starts_in_quotes: bool = False) -> QuoteScan:
    """Find the malformed, open and padded quoted fields of `block`, which holds complete lines.

    With `starts_in_quotes`, the block continues a quoted field, whose offset counts as 0.
    """
    if b'"' not in block:
        return QuoteScan(0 if starts_in_quotes else _NO_OFFSET, _NO_OFFSET, False)
    if delimiter == " ":
        block = block.replace(b"\t", b" ")
    return QuoteScan(*_scan_quotes(np.frombuffer(block, np.uint8), ord(delimiter), starts_in_quotes))


@kernel
def _scan_quotes(text: TextBytes, delimiter: int, starts_in_quotes: bool) -> tuple[int, int, bool]:
    """Return the fields of a `QuoteScan` of the bytes `text`. `delimiter` is a byte value.

    It is compiled because it reads every block of a quoted file three times, on several threads.
    """
    opening_offset = 0 if starts_in_quotes else _NO_OFFSET
    runaway_offset = _NO_OFFSET
    has_padding = False
    spans_lines = False
    offset = 0
    while offset < text.size:
        byte = text[np.uint64(offset)]
        if byte == _LF or byte == _CR:  # noqa: SIM109
            spans_lines = True
        elif byte == _QUOTE and opening_offset < 0:
            previous = offset - 1
            while previous >= 0 and text[previous] == _SPACE and delimiter != _SPACE:
                previous -= 1
            if previous < 0 or text[previous] == delimiter or text[previous] == _LF or text[previous] == _CR:
                opening_offset = offset
                spans_lines = False
                has_padding = has_padding or previous < offset - 1
        elif byte == _QUOTE:
            next_byte = text[offset + 1] if offset + 1 < text.size else _LF
            if next_byte == _QUOTE:
                offset += 1
            else:
                if spans_lines and runaway_offset < 0 and next_byte != delimiter and next_byte > _SPACE:
                    runaway_offset = opening_offset
                opening_offset = _NO_OFFSET
        offset += 1
    return opening_offset, runaway_offset, has_padding
