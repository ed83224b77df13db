"""How LightGBM reads its input: numbers near zero, and pandas columns of type `category`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.derived import ZERO_THRESHOLD
from mpigbdt.io.cells.categories import CategoryIndex
from mpigbdt.io.cells.chunk import TextCells
from mpigbdt.io.cells.tokens import BOOLEAN_VALUES, format_number_token
from mpigbdt.model.export.level_tokens import iterate_token_variants
from mpigbdt.model.forest import Forest
from mpigbdt.model.tree import LEAF

_MAX_TOKEN_VARIANTS = 2048  # For one feature. Each takes a bit in every split of that feature.

type PandasCategory = str | bool | int | float


def preserve_positive_values(matrix: Array, forest: Forest) -> None:
    """In `matrix`, raise each positive value that LightGBM reads as 0 to the smallest one that it does not.

    This concerns the features that `forest` splits at 0, where such a value must go right.
    """
    is_split_at_zero = (forest.left != LEAF) & (forest.bitset_offsets == 0) & (forest.threshold == 0)
    is_affected_column = np.isin(np.arange(matrix.shape[1]), forest.feature[is_split_at_zero])
    is_tiny = (matrix > 0) & (matrix <= ZERO_THRESHOLD)
    matrix[is_tiny & is_affected_column] = np.nextafter(ZERO_THRESHOLD, np.inf)


def map_pandas_categories(levels: Sequence[str]) -> dict[PandasCategory, int]:
    """Map each category that a pandas column may have to the index of its level in `levels`.

    LightGBM matches categories by equality and codes them by their order in this mapping. The levels
    come first, as strings, so their codes are their indexes. They are followed by the numbers and
    booleans that `Model.predict` matches to a level, such as 7 for `007`, and then by up to
    `_MAX_TOKEN_VARIANTS` other tokens that it matches, such as `+7`.
    """
    index = CategoryIndex(levels)
    categories: dict[PandasCategory, int] = {level: code for code, level in enumerate(levels)}
    for code, level in enumerate(levels):
        for value, token in _parse_typed_values(level):
            if index.find_codes(token) == [code]:
                categories.setdefault(value, code)
    max_category_count = len(categories) + _MAX_TOKEN_VARIANTS
    for raw_tokens in iterate_token_variants(levels):
        variants: dict[PandasCategory, int] = {
            raw_token: codes[0]
            for raw_token, token in zip(raw_tokens, TextCells(np.arange(0), raw_tokens).tokens, strict=True)
            if raw_token not in categories and len(codes := index.find_codes(token)) == 1
        }
        if len(categories) + len(variants) <= max_category_count:
            categories |= variants
    return categories


def _parse_typed_values(level: str) -> Iterator[tuple[PandasCategory, str]]:
    """Yield each boolean or number that `level` may stand for, with the token that its cell is read as."""
    if level.lower() in BOOLEAN_VALUES:
        boolean = bool(BOOLEAN_VALUES[level.lower()])
        yield boolean, str(boolean)
    with suppress(ValueError):
        yield int(level), str(int(level))
    with suppress(ValueError):
        with np.errstate(over="ignore"):
            numbers = (np.float64(level), np.float32(level))
        yield from (
            (float(number), format_number_token(number)) for number in numbers if not np.isnan(number)
        )
