"""A compiled tokenizer that splits LibSVM text into labels, query ids, indices and values."""

import re
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Bytes, Ints
from mpigbdt.errors import InputError
from mpigbdt.io.formats.streams import TextBytes, TextStream

MAX_DISPLAYED_TOKEN_LENGTH = 40
_TAB, _LF, _CR, _SPACE, _QUOTE, _HASH, _ZERO, _NINE, _COLON, _Q, _I, _D = b'\t\n\r "#09:qid'
_SATURATED_INDEX = 10**17  # Greater indices are clamped to this, so that they cannot overflow.


class LibsvmTokens(NamedTuple):
    """The tokens of one block. Labels and values remain text, as small tables for Arrow to convert."""

    row_starts: Ints  # Shape (rows,): the byte offset of each row in the block.
    entry_rows: Ints  # Shape (entries,): the row index of each `index:value` pair.
    entry_indices: Ints  # Shape (entries,): the index of each pair.
    label_text: Bytes  # It has one line per row: the label, a tab and the query id.
    value_text: Bytes  # It has one line per pair: the value.


def tokenize_block(stream: TextStream, offset: int, block: bytes) -> LibsvmTokens:
    """Tokenize `block`, the lines at byte `offset` of `stream`. A malformed token raises an InputError."""
    capacity = len(block) + 2  # Untouched pages of these buffers use no memory.
    buffers = LibsvmTokens(
        row_starts=np.empty(capacity // 2, np.int64),
        entry_rows=np.empty(capacity // 2, np.int64),
        entry_indices=np.empty(capacity // 2, np.int64),
        label_text=np.empty(2 * capacity, np.uint8),
        value_text=np.empty(capacity, np.uint8),
    )
    text = np.frombuffer(block, np.uint8)
    error_offset, row_count, entry_count, label_byte_count, value_byte_count = _tokenize_lines(text, buffers)
    if error_offset >= 0:
        excerpt = block[error_offset : error_offset + MAX_DISPLAYED_TOKEN_LENGTH]
        token = re.split(rb"[ \t\r\n]", excerpt)[0].decode(errors="replace")
        location = stream.format_location(offset + error_offset)
        raise InputError(f"{location}: {token!r} is not a LibSVM index:value pair")
    return LibsvmTokens(
        row_starts=buffers.row_starts[:row_count],
        entry_rows=buffers.entry_rows[:entry_count],
        entry_indices=buffers.entry_indices[:entry_count],
        label_text=buffers.label_text[:label_byte_count],
        value_text=buffers.value_text[:value_byte_count],
    )


@inlined
def _append_token(
    text: TextBytes, start: int, stop: int, output: Bytes, output_size: int, terminator: int
) -> int:
    """Append `text[start:stop]` and the byte `terminator` to `output[:output_size]`. Return the new size."""
    for offset in range(start, stop):
        output[np.uint64(output_size + offset - start)] = text[np.uint64(offset)]
    output[output_size + stop - start] = terminator
    return output_size + stop - start + 1


@kernel
def _tokenize_lines(text: TextBytes, buffers: LibsvmTokens) -> tuple[int, int, int, int, int]:
    """Write the tokens of the bytes `text` to `buffers`, which must be large enough.

    Return the offset of the first malformed token or -1, then the counts of rows, of entries, of bytes in
    `label_text` and of bytes in `value_text`.
    """
    row_count = 0
    entry_count = 0
    label_byte_count = 0
    value_byte_count = 0
    offset = 0
    while offset < text.size:
        line_start = offset
        label_start = 0
        label_stop = 0
        query_start = 0
        query_stop = 0
        has_tokens = False
        while offset < text.size and text[offset] != _LF and text[offset] != _CR:
            if text[offset] == _HASH:
                while offset < text.size and text[offset] != _LF and text[offset] != _CR:
                    offset += 1
                break
            token_start = offset
            colon_offset = -1
            index = 0
            is_index = True
            while (
                offset < text.size and text[np.uint64(offset)] > _SPACE and text[np.uint64(offset)] != _HASH
            ):
                byte = text[np.uint64(offset)]
                if byte == _QUOTE:
                    return token_start, 0, 0, 0, 0
                if colon_offset < 0 and byte == _COLON:
                    colon_offset = offset
                elif colon_offset < 0:
                    is_index = is_index and _ZERO <= byte <= _NINE
                    index = min(index * 10 + (byte - _ZERO), _SATURATED_INDEX)
                offset += 1
            if offset == token_start:
                if text[offset] != _SPACE and text[offset] != _TAB:
                    return token_start, 0, 0, 0, 0
                offset += 1
                continue
            if colon_offset < 0 and not has_tokens:
                label_start = token_start
                label_stop = offset
            elif colon_offset <= token_start or colon_offset == offset - 1:
                return token_start, 0, 0, 0, 0
            elif is_index:
                buffers.entry_rows[entry_count] = row_count
                buffers.entry_indices[entry_count] = index
                value_byte_count = _append_token(
                    text, colon_offset + 1, offset, buffers.value_text, value_byte_count, _LF
                )
                entry_count += 1
            elif (
                colon_offset == token_start + 3
                and text[token_start] == _Q
                and text[token_start + 1] == _I
                and text[token_start + 2] == _D
            ):
                query_start = colon_offset + 1
                query_stop = offset
            else:
                return token_start, 0, 0, 0, 0
            has_tokens = True
        if has_tokens:
            buffers.row_starts[row_count] = line_start
            label_text = buffers.label_text
            label_byte_count = _append_token(
                text, label_start, label_stop, label_text, label_byte_count, _TAB
            )
            label_byte_count = _append_token(text, query_start, query_stop, label_text, label_byte_count, _LF)
            row_count += 1
        offset += 1
    return -1, row_count, entry_count, label_byte_count, value_byte_count
