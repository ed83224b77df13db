"""Derived features: functions of one or two features, which trees split like any numeric feature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import Feature, Schema

KEY_BASE = 2**16  # It exceeds the category count of any feature.
ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM reads an input of at most this magnitude as 0.
# A product with this factor underflows to 0 exactly if the other factor is within ZERO_THRESHOLD.
_UNDERFLOW_FACTOR = float.fromhex("0x1.342616cf62b8cp-959")
_SECONDS_PER_DAY = 86_400
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0.
_DAYS_BEFORE_EPOCH = 719_468  # They are counted from 0000-03-01.
_DAYS_PER_ERA = 146_097  # An era is the Gregorian calendar's cycle of 400 years.


def _compute_remainder(dividend: Any, divisor: int) -> Any:
    """Return `dividend` modulo `divisor`, without the `%` operator, which ONNX expressions lack."""
    return dividend - dividend // divisor * divisor


def _compute_month_and_day(seconds: Any) -> tuple[Any, Any]:
    """Return the month and the day of the month, both counted from 1, of `seconds` since 1970.

    This is Howard Hinnant's `civil_from_days`, in which years begin in March so that leap days come last.
    """
    day_of_era = _compute_remainder(seconds // _SECONDS_PER_DAY + _DAYS_BEFORE_EPOCH, _DAYS_PER_ERA)
    year_of_era = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    day_of_year = day_of_era - (year_of_era * 365 + year_of_era // 4 - year_of_era // 100)
    months_since_march = (day_of_year * 5 + 2) // 153
    month = _compute_remainder(months_since_march + 2, 12) + 1
    day = day_of_year - (months_since_march * 153 + 2) // 5 + 1
    return month, day


def _compute_date_in_year(seconds: Any) -> Any:
    """Return 100 * month + day for `seconds` since 1970, such as 1231 for December 31."""
    month, day = _compute_month_and_day(seconds)
    return month * 100 + day


# The formulas use only operators, so that they can both compute arrays and build an ONNX graph.
CALENDAR_FORMULAS: dict[str, Callable[..., Any]] = {
    "weekday": lambda seconds: _compute_remainder(seconds // _SECONDS_PER_DAY + _EPOCH_WEEKDAY, 7),
    "day_of_month": lambda seconds: _compute_month_and_day(seconds)[1],
    "date_in_year": _compute_date_in_year,
    "time_of_day": lambda seconds: _compute_remainder(seconds, _SECONDS_PER_DAY),
}
ARITHMETIC_FORMULAS: dict[str, Callable[..., Any]] = {
    "sum": lambda left, right: left + right,
    "difference": lambda left, right: left - right,
    "ratio": lambda left, right: left / right,
}
# Only imported models have this, for LightGBM's zero_as_missing. It adds NaN to 0, and 0 to other values.
NONZERO_OPERATION = "nonzero"
FORMULAS = {
    **CALENDAR_FORMULAS,
    **ARITHMETIC_FORMULAS,
    NONZERO_OPERATION: lambda value: value + 0.0 / (value * _UNDERFLOW_FACTOR),
}
STATISTICS = ("count", "effect")


@dataclass(frozen=True, eq=False)
class DerivedFeature:
    """A formula of its inputs, or a statistic that is looked up by their categories and defaults to 0."""

    operation: str  # It is in `FORMULAS` or `STATISTICS`.
    inputs: tuple[int, ...]  # Indices among the schema's features.
    output: int = 0  # For an effect, the index of the model output that it was computed for.
    # For a statistic, the ascending results of `compute_category_keys`, and the value for each key.
    keys: Array = field(default_factory=lambda: np.empty(0, np.int64))
    values: Array = field(default_factory=lambda: np.empty(0))

    def __call__(self, *columns: Array) -> Array:
        """Compute the feature's values [rows] from the values [rows] of each of its inputs."""
        with np.errstate(all="ignore"):
            if self.operation in FORMULAS:
                # The addition converts to float64, and turns -0.0 into 0.0.
                operands = [np.add(column, 0.0, dtype=np.float64) for column in columns]
                return FORMULAS[self.operation](*operands)
            row_keys = compute_category_keys(*columns)
        if len(columns) == 1:
            return self._lookup_table.take(row_keys, mode="clip")
        key_indices = np.minimum(self.keys.searchsorted(row_keys), len(self.keys) - 1)
        return np.where(self.keys[key_indices] == row_keys, self.values[key_indices], 0.0)

    @cached_property
    def _lookup_table(self) -> Array:
        """The values of a statistic of one input, indexed by key, with a final 0 for all greater keys."""
        table = np.zeros(min(self.keys[-1], KEY_BASE) + 2)
        table[self.keys.clip(max=KEY_BASE)] = self.values
        return table

    @property
    def identity(self) -> tuple[Any, ...]:
        """The operation, inputs and output, which identify a feature among those from the same rows."""
        return self.operation, self.inputs, self.output

    def format_name(self, feature_names: Sequence[str]) -> str:
        """Return the display name, such as `ratio(price, area)`, given the schema's `feature_names`."""
        output_suffix = f"_{self.output}" if self.output else ""
        input_names = ", ".join(feature_names[index] for index in self.inputs)
        return f"{self.operation}{output_suffix}({input_names})"


def compute_category_keys(*columns: Array) -> Array:
    """Combine the category indices [rows] of `columns` into one int64 key per row.

    Each column gives one digit in base `KEY_BASE`: the category index plus 1, or 0 for a missing value.
    """
    keys = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        keys = keys * KEY_BASE + np.fmax(column + 1, 0).astype(np.int64)
    return keys


def append_derived_columns(matrix: Array, derived: Sequence[DerivedFeature]) -> Array:
    """Return a float64 copy of `matrix` [rows, features] with one more column for each of `derived`."""
    row_count, feature_count = matrix.shape
    columns = np.empty((feature_count + len(derived), row_count))
    columns[:feature_count] = matrix.T
    for derived_column, feature in zip(columns[feature_count:], derived, strict=True):
        derived_column[:] = feature(*(columns[index] for index in feature.inputs))
    return columns.T


def extend_schema(schema: Schema, derived: Sequence[DerivedFeature]) -> Schema:
    """Return `schema` with a uniquely named numeric feature appended for each of `derived`."""
    column_names = dict.fromkeys(schema.columns)
    new_features = []
    for feature in derived:
        name = feature.format_name(schema.feature_names)
        while name in column_names:
            name += "_"
        column_names[name] = None
        new_features.append(Feature(name))
    return replace(schema, features=(*schema.features, *new_features), columns=tuple(column_names))
