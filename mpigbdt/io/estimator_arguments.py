"""Column labels and vectors among the arguments of an estimator's methods. Importing needs scikit-learn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, column_or_1d

from mpigbdt.compiled.types import Array
from mpigbdt.io.cells.masks import to_array
from mpigbdt.io.sources.column_matching import match_labels
from mpigbdt.messages import format_name_list


def get_target_labels(y: Any) -> list[Any]:
    """Return the name of a series, or the column labels of a table. A matrix has no labels."""
    if len(getattr(y, "shape", ())) < 2:
        return [getattr(y, "name", None)]
    return [*getattr(y, "column_names", getattr(y, "columns", []))]


def is_default_labeling(labels: Sequence[str]) -> bool:
    """Return whether `labels` are 0, 1, 2 and so on, which pandas assigns to unnamed columns."""
    return all(label == str(index) for index, label in enumerate(labels))


def name_columns(labels: list[str], format_name: Callable[[int], str]) -> list[str]:
    """Return a column name for each of `labels`, which is normally the label without padding.

    The labels 0 to n - 1, in any order, are an array's column indices, which `format_name` converts.
    """
    if is_default_labeling(sorted(labels, key=lambda label: (len(label), label))):
        return [format_name(int(label)) for label in labels]
    return [label.strip() for label in labels]


def find_column_order(
    labels: list[Any], fit_labels: list[str] | None, argument_name: str
) -> list[int] | None:
    """Return the index in `labels` of each of `fit_labels`, or None if the columns need no reordering.

    Different sets of labels raise `ValueError`, unless either one is pandas' default labeling.
    """
    names = [*map(str, labels)]
    if not fit_labels or names == fit_labels:
        return None
    column_order = match_labels(names, fit_labels)
    if column_order is None and not (is_default_labeling(names) or is_default_labeling(fit_labels)):
        raise ValueError(
            f"{argument_name} has the columns {format_name_list(names)}, but fit had "
            f"{format_name_list(fit_labels)}; pass the same columns, or an array to match them by position"
        )
    return column_order


def convert_column(values: Any, argument_name: str) -> Array:
    """Convert the array-like `values` to a vector [rows] that keeps any mask."""
    array = to_array(values)
    column = column_or_1d(np.ma.getdata(array), warn=True, input_name=argument_name)
    return np.ma.array(column, mask=array.mask) if isinstance(array, np.ma.MaskedArray) else column


def convert_numbers(values: Any, argument_name: str) -> Array | None:
    """Convert the array-like `values` to a vector [rows] of finite floats. None is returned unchanged."""
    if values is None:
        return None
    numbers = np.ma.filled(convert_column(values, argument_name).astype(float), np.nan)
    return check_array(numbers, ensure_2d=False, input_name=argument_name)
