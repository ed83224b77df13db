"""A fast parser for the most common large file: unquoted decimal numbers of up to 15 digits and empty cells.

It returns the same values as Arrow, and rejects any other block. With only Arrow, `predict` takes 1.8 times
as long. Offsets are unsigned, so that Numba emits no handling of negative indices.
"""

from typing import Any

import numpy as np

from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.lazy import LazyModule, reserve_fallback_time
from mpigbdt.compiled.types import Array, Floats2D, Ints, uint64
from mpigbdt.io.formats.streams import TextBytes

intrinsics = LazyModule("mpigbdt.compiled.intrinsics")

_LF, _CR, _MINUS, _PLUS, _ZERO, _LOWERCASE_E, _UPPERCASE_E = b"\n\r-+0eE"

# An integer up to 2**53 and these powers are exact as floats, so one operation on them rounds correctly.
_MAX_EXACT_MANTISSA = 2**53
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])
_MAX_MANTISSA_DIGITS = 18  # More digits could overflow 64 bits.
_MAX_EXPONENT_DIGITS = 3

_ARROW_SECONDS_PER_BYTE = 2e-8

_WORD_BYTES = 8
_INTEGER_POWERS_OF_TEN = _POWERS_OF_TEN[: _WORD_BYTES + 1].astype(np.uint64)
_ONE = np.uint64(1)
_ONE_PER_BYTE = np.uint64(0x0101010101010101)


def parse_numeric_block(
    block: bytes,
    line_count: int,
    column_count: int,
    column_indices: list[int],
    delimiter: str,
    decimal_mark: str,
) -> Array | None:
    """Parse the columns at `column_indices` of a `block` with `line_count` lines of `column_count` fields.

    Return float64 values of the shape (len(column_indices), line_count), with NaN for an empty cell. Return
    None if the block has a quote, a line of another width, or a requested cell that this parser cannot read,
    and also if Arrow would take less time than the import of Numba.
    """
    if b'"' in block or reserve_fallback_time(len(block) * _ARROW_SECONDS_PER_BYTE):
        return None
    output_indices = np.full(column_count, -1)
    output_indices[column_indices] = range(len(column_indices))
    values = np.empty((len(column_indices), line_count))
    text = np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)
    is_parsed = _parse_lines(text, ord(delimiter), ord(decimal_mark), output_indices, values)
    return values if is_parsed else None


@inlined
def _parse_digits(text: TextBytes, offset: Any, number: Any) -> tuple[Any, Any]:
    """Append the digits at `offset` to the integer `number`. Return the offset after them, and the result."""
    while uint64(text[offset]) - uint64(_ZERO) < uint64(10):
        number = number * uint64(10) + (uint64(text[offset]) - uint64(_ZERO))
        offset += _ONE
    return offset, number


@inlined
def _parse_eight_digits(text: TextBytes, offset: Any, number: Any) -> tuple[Any, Any]:
    """Append up to eight digits at `offset` to `number`, with no branch on their count.

    Return the offset after them, and the result. `text` must have eight bytes from `offset` on.
    """
    word = uint64(0)  # Each byte gets the value of one digit, with the first digit in the lowest byte.
    for byte_index in range(_WORD_BYTES):
        word |= uint64(text[offset + uint64(byte_index)]) << uint64(8 * byte_index)
    word ^= _ONE_PER_BYTE * uint64(_ZERO)
    non_digit_bits = ((word + _ONE_PER_BYTE * uint64(0x80 - 10)) | word) & (_ONE_PER_BYTE * uint64(0x80))
    digit_count = uint64(intrinsics.count_set_bits(np.int64(~non_digit_bits & (non_digit_bits - _ONE))) >> 3)
    half_shift = uint64(32) - uint64(4) * digit_count
    word = word << half_shift << half_shift  # It takes two steps, because a shift by 64 is undefined.
    digit_pairs = (word * uint64(10) + (word >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
    digit_quads = (digit_pairs * uint64(100) + (digit_pairs >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
    value = (digit_quads * uint64(10_000) + (digit_quads >> uint64(32))) & uint64(0xFFFFFFFF)
    return offset + digit_count, number * _INTEGER_POWERS_OF_TEN[digit_count] + value


@inlined
def _parse_number(text: TextBytes, start: Any, decimal_mark: int) -> tuple[Any, float, bool]:
    """Parse the number at offset `start`, or NaN if there is none.

    Return the offset after it, its value, and whether it is well formed and the value is correctly rounded.
    """
    is_negative = text[start] == _MINUS
    integer_start = start + uint64(is_negative)
    integer_stop, mantissa = _parse_digits(text, integer_start, uint64(0))
    fraction_start = integer_stop + uint64(text[integer_stop] == decimal_mark)
    stop = fraction_start
    if fraction_start > integer_stop and fraction_start + uint64(_WORD_BYTES) < uint64(text.size):
        stop, mantissa = _parse_eight_digits(text, fraction_start, mantissa)
    stop, mantissa = _parse_digits(text, stop, mantissa)
    digit_count = (integer_stop - integer_start) + (stop - fraction_start)
    scale = np.int64(stop - fraction_start)  # The value is mantissa / 10**scale.
    if digit_count == 0:
        return stop, np.nan, stop == start
    if text[stop] == _LOWERCASE_E or text[stop] == _UPPERCASE_E:
        exponent_sign = text[stop + _ONE]
        exponent_start = stop + _ONE + uint64((exponent_sign == _MINUS) | (exponent_sign == _PLUS))
        stop, exponent = _parse_digits(text, exponent_start, uint64(0))
        if stop == exponent_start or stop - exponent_start > _MAX_EXPONENT_DIGITS:
            return stop, np.nan, False
        scale += np.int64(exponent) if exponent_sign == _MINUS else -np.int64(exponent)
    if (
        digit_count > _MAX_MANTISSA_DIGITS
        or mantissa > _MAX_EXACT_MANTISSA
        or abs(scale) >= _POWERS_OF_TEN.size
    ):
        return stop, np.nan, False
    sign = 1 - 2 * np.int64(is_negative)  # A branch on the sign would be unpredictable.
    signed_mantissa = float(np.int64(mantissa) * sign)
    value = (
        signed_mantissa / _POWERS_OF_TEN[scale] if scale >= 0 else signed_mantissa * _POWERS_OF_TEN[-scale]
    )
    return stop, value, True


@inlined
def _skip_field(text: TextBytes, offset: Any, delimiter: int) -> Any:
    """Return the offset of the first delimiter or line terminator from `offset` on."""
    while text[offset] != delimiter and text[offset] != _LF and text[offset] != _CR:
        offset += _ONE
    return offset


@kernel
def _parse_lines(
    text: TextBytes, delimiter: int, decimal_mark: int, output_indices: Ints, values: Floats2D
) -> bool:
    """Parse `text` into `values`, of the shape (requested columns, lines), and return whether that succeeded.

    `output_indices`, of the shape (fields per line,), holds each field's index in `values`, or -1 to skip it.
    `delimiter` and `decimal_mark` are byte values. `text` must end in a line feed, which stops every scan.
    """
    start = np.uint64(0)
    for row in range(values.shape[1]):
        for column_index in range(output_indices.size):
            if start >= text.size:
                return False
            output_index = output_indices[column_index]
            if output_index >= 0:
                stop, value, is_valid = _parse_number(text, start, decimal_mark)
                values[uint64(output_index), row] = value
            else:
                stop = _skip_field(text, start, delimiter)
                is_valid = True
            if column_index < output_indices.size - 1:
                is_valid &= text[stop] == delimiter
            else:
                stop += uint64(text[stop] == _CR)
                is_valid &= text[stop] == _LF
            if not is_valid:
                return False
            start = stop + _ONE
    return bool(start == text.size)
