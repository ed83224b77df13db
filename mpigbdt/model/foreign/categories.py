"""Map the category codes in a foreign model's splits to the levels of a feature."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import OTHER_CODES_LEVEL, Feature
from mpigbdt.io.cells.chunk import TextCells
from mpigbdt.io.cells.tokens import format_number_token
from mpigbdt.model.foreign.fields import UnsupportedModelError


def format_levels(categories: Sequence[Any]) -> list[str]:
    """Return the token that the table readers give for each of `categories`: strings, numbers or booleans."""
    tokens = [format_number_token(value) if isinstance(value, float) else str(value) for value in categories]
    return TextCells(np.arange(len(tokens)), tokens).tokens


class CategoryCodes:
    """A categorical `feature`, and the level that each of the foreign model's codes stands for."""

    def __init__(self, feature: Feature, codes: Array, level_indices: Array) -> None:
        """`codes` are ascending, and `level_indices` has the index in `feature.levels` of each."""
        self.feature = feature
        self._codes = codes
        self._level_indices = level_indices

    @classmethod
    def from_categories(cls, name: str, categories: Sequence[Any]) -> CategoryCodes:
        """Return the feature whose code i stands for `categories[i]`. Equal tokens become one level."""
        index_by_level: dict[str, int] = {}
        indices = [
            index_by_level.setdefault(level, len(index_by_level)) for level in format_levels(categories)
        ]
        feature = Feature(name, "categorical", tuple(index_by_level))
        return cls(feature, np.arange(len(indices)), np.array(indices, np.int64))

    @classmethod
    def from_codes(cls, name: str, code_arrays: Sequence[Array], has_other_level: bool) -> CategoryCodes:
        """Return the feature whose values are the codes, with a level for each in `code_arrays`."""
        codes = np.unique(np.concatenate([np.empty(0, np.int64), *code_arrays]))
        levels = (*map(str, codes.tolist()), *[OTHER_CODES_LEVEL] * has_other_level)
        return cls(Feature(name, "categorical", levels, is_integer_coded=True), codes, np.arange(len(codes)))

    def find_levels(self, codes: Array) -> Array:
        """Return the ascending level indices of the ascending, distinct `codes`, without unknown ones."""
        code_indices = self._codes.searchsorted(codes)
        code_indices = code_indices[code_indices < len(self._codes)]
        if len(self._codes) <= len(self.feature.levels):
            return code_indices
        levels, code_counts = np.unique(self._level_indices[code_indices], return_counts=True)
        is_divided = code_counts != np.bincount(self._level_indices)[levels]
        if is_divided.any():
            raise UnsupportedModelError(
                f"the feature {self.feature.name!r} has several categories that are read as "
                f"{self.feature.levels[levels[is_divided][0]]!r}, and a split separates them"
            )
        return levels
