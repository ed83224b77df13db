"""Assign the lists in a LightGBM model's `pandas_categorical` to its features.

LightGBM stores one list for each column of type `category`, in order, but not which columns those were.
They need not be its categorical features: an ordered column becomes a numeric feature, a constant one has
no type, and `categorical_feature` may name integer columns. So the lists are aligned with the value ranges.
"""

import json
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.messages import format_name_list, log_message
from mpigbdt.model.foreign.assembly import is_valid_text
from mpigbdt.model.foreign.categories import format_levels
from mpigbdt.model.foreign.fields import UnsupportedModelError
from mpigbdt.model.validation import CorruptModelError

_MAX_ALIGNMENT_CELLS = 20_000_000
_REMEDY = "To pass category codes instead, change the file's last line to pandas_categorical:null"


def parse_category_lists(text: str) -> list[list[Any]]:
    """Return the lists of categories in `text`, which is the JSON value of `pandas_categorical`."""
    try:
        category_lists = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise CorruptModelError(f"pandas_categorical is not JSON: {error}") from None
    if category_lists is None:
        return []
    if not isinstance(category_lists, list) or not all(map(_is_category_list, category_lists)):
        raise CorruptModelError(
            f"pandas_categorical must hold lists of strings or numbers, not {reprlib.repr(category_lists)}"
        )
    return category_lists


def _is_category_list(value: Any) -> bool:
    """Return whether `value` is a list of strings, numbers and booleans."""
    return isinstance(value, list) and all(
        isinstance(category, int | float) or is_valid_text(category) for category in value
    )


def assign_category_lists(
    category_lists: list[list[Any]], names: Sequence[str], max_codes: Array, is_categorical: Array
) -> dict[int, list[Any]]:
    """Return the list of categories of each feature that was a pandas `category`, by feature index.

    `max_codes` [features] has the greatest training value, or -1 if that is unknown, or infinity if the
    values cannot be codes. A feature that the ranges do not identify is left out, and takes codes.
    """
    sizes = np.array(list(map(len, category_lists)))
    categorical_indices = np.flatnonzero(is_categorical)
    if len(categorical_indices) == len(sizes) and (max_codes[categorical_indices] < sizes).all():
        return dict(zip(categorical_indices.tolist(), category_lists, strict=True))

    candidates = np.flatnonzero(max_codes < sizes.max())
    if len(sizes) * len(candidates) > _MAX_ALIGNMENT_CELLS:
        raise UnsupportedModelError(
            f"pandas_categorical has {len(sizes):,} lists, too many to align with the features. {_REMEDY}"
        )
    # A categorical feature is the best match for a list, and then a feature that used its last code.
    unused_code_counts = sizes[:, None] - 1 - max_codes[candidates]
    scores = np.where(
        unused_code_counts < 0, -np.inf, 2 * is_categorical[candidates] + (unused_code_counts == 0)
    )
    first_indices = candidates[_align_lists(scores)]
    last_indices = candidates[::-1][_align_lists(scores[::-1, ::-1])][::-1]
    categories_by_feature = {}
    for categories, first_index, last_index in zip(category_lists, first_indices, last_indices, strict=True):
        if first_index == last_index:
            categories_by_feature[int(first_index)] = categories
        elif min(max_codes[first_index], max_codes[last_index]) >= 0 or len(categories) > 1:
            _report_ambiguous_list(categories, names[first_index], names[last_index])
    return categories_by_feature


def _align_lists(scores: Array) -> list[int]:
    """Return the earliest ascending columns of `scores` [lists, features], one per list, of maximum sum."""
    totals = np.full((len(scores) + 1, scores.shape[1] + 1), -np.inf)  # By counts of lists and of features.
    totals[0] = 0
    for list_index, list_scores in enumerate(scores):
        totals[list_index + 1, 1:] = np.maximum.accumulate(totals[list_index, :-1] + list_scores)
    if totals[-1, -1] == -np.inf:
        raise CorruptModelError(
            f"pandas_categorical has {len(scores):,} lists, which do not fit the ranges in feature_infos"
        )
    columns = [scores.shape[1]]
    for list_totals in totals[:0:-1]:
        columns.append(int(list_totals[: columns[-1] + 1].argmax()) - 1)
    return columns[:0:-1]


def _report_ambiguous_list(categories: list[Any], first_name: str, last_name: str) -> None:
    """Warn that a column takes codes, or raise `UnsupportedModelError` if its categories look like codes."""
    levels = format_levels(categories)
    if all(category == code for code, category in enumerate(categories)):
        return
    problem = (
        f"pandas_categorical does not say whether the categories {format_name_list(levels)} belong to "
        f"{first_name!r} or to {last_name!r}"
    )
    if not all(
        isinstance(category, str) and not level.isdigit()
        for category, level in zip(categories, levels, strict=True)
    ):
        raise UnsupportedModelError(f"{problem}. {_REMEDY}")
    log_message(f"warning: {problem}: pass their indices in that list.")
