"""Enumerate the tokens that training normalizes to a level, such as `+1`, `1.0` and ` 1` for `1`.

A model stores only the normalized levels, so that it does not depend on the format of its training file.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal

from mpigbdt.io.cells.tokens import BOOLEAN_VALUES, normalize_number_token

_MAX_DECIMAL_PLACES = 6
# The format specifications of a `Decimal` and of a `float`, which pads an exponent to two digits.
_DECIMAL_FORMATS = (
    *("+f", ".1f", "e", "E", ".2f", "+.1f", "+e", ".1e", ".1E"),
    *(f".{places}f" for places in range(3, _MAX_DECIMAL_PLACES + 1)),
    "+.2f",
)
_FLOAT_FORMATS = tuple(f".{places}{letter}" for places in range(_MAX_DECIMAL_PLACES + 1) for letter in "eE")


def iterate_token_variants(levels: Sequence[str]) -> Iterator[list[str]]:
    """Yield lists of candidate tokens for `levels`, one list for each notation, the most common first.

    A candidate may be rounded, so the caller must look up the level that it denotes.
    """
    numbers = [Decimal(token).normalize() for token in map(normalize_number_token, levels) if token]
    booleans = [level for level in levels if level.lower() in BOOLEAN_VALUES]
    yield [*map(str.lower, booleans), *map(str.upper, booleans), *map(str.title, booleans)]
    yield [unicodedata.normalize("NFD", level) for level in levels]
    yield [f" {level}" for level in levels]
    for specification in _DECIMAL_FORMATS:
        tokens = [format(number, specification) for number in numbers]
        yield [token.replace("e+", "e").replace("E+", "E") for token in tokens]
        yield tokens
    yield [f"{level} " for level in levels]
    width = max(map(len, levels), default=0)
    yield [level.ljust(width) for level in levels]
    yield [level.rjust(width) for level in levels]
    yield [format(number, "f").replace(".", ",") for number in numbers]
    yield [format(number, "f").removeprefix("0") for number in numbers if 0 < number < 1]
    for specification in _FLOAT_FORMATS:
        yield [format(float(number), specification) for number in numbers]
