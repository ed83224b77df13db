"""Typed access to the fields of a foreign model file, with errors that name the field."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.model.validation import CorruptModelError

MAX_INDEX = 2**31 - 1


class UnsupportedModelError(Exception):
    """A valid foreign model has something that an mpigbdt model cannot represent."""


class Fields:
    """A JSON object, or a block of `key=value` lines. An invalid field raises `CorruptModelError`.

    A list of numbers may be a JSON array, or a string in which spaces separate them.
    """

    def __init__(self, values: Any, prefix: str = "") -> None:
        """`prefix` precedes each key in error messages."""
        if not isinstance(values, Mapping):
            raise CorruptModelError(f"{prefix.rstrip('.')} must be an object, not {reprlib.repr(values)}")
        self._values = values
        self.prefix = prefix

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def make_error(self, key: str, problem: str) -> CorruptModelError:
        """Return the error that the field `key` has `problem`."""
        return CorruptModelError(f"{self.prefix}{key} {problem}")

    def get_value[T](self, key: str, value_type: type[T], default: T | None = None) -> T:
        """Return the field `key`, which must be a `value_type`. Without `default`, it must be present."""
        value = self._values.get(key, default)
        if value is None:
            raise self.make_error(key, "is missing")
        if not isinstance(value, value_type):
            raise self.make_error(key, f"must be of type {value_type.__name__}, not {reprlib.repr(value)}")
        return value

    def get_object(self, key: str, default: dict[str, Any] | None = None) -> Fields:
        """Return the nested object `key`."""
        return Fields(self.get_value(key, dict, default), f"{self.prefix}{key}.")

    def get_floats(self, key: str, count: int | None = None) -> Array:
        """Return the field `key` as float64 [count]. They may be NaN or infinite."""
        return self._parse_numbers(key, count, np.float64)

    def get_finite_floats(self, key: str, count: int | None = None) -> Array:
        """Return the field `key` as finite float64 [count]."""
        numbers = self.get_floats(key, count)
        self.require_entries(key, numbers, np.isfinite(numbers), "finite")
        return numbers

    def get_statistics(self, key: str, count: int) -> Array:
        """Return the optional field `key` as non-negative, finite float64 [count], or zeros if it is empty.

        This is for gains and hessian sums, which do not affect predictions.
        """
        if self._values.get(key) in (None, "", []):
            return np.zeros(count)
        return np.fmin(np.fmax(self.get_floats(key, count), 0), np.finfo(np.float32).max)

    def get_integers(
        self, key: str, count: int | None = None, minimum: int = 0, maximum: int = MAX_INDEX
    ) -> Array:
        """Return the field `key` as int64 [count], each from `minimum` to `maximum`."""
        numbers = self._parse_numbers(key, count, np.int64)
        is_valid = (numbers >= minimum) & (numbers <= maximum)
        self.require_entries(key, numbers, is_valid, f"from {minimum} to {maximum}")
        return numbers

    def get_integer(self, key: str, minimum: int, maximum: int, default: int | None = None) -> int:
        """Return the field `key`, which is one integer from `minimum` to `maximum`."""
        if default is not None and key not in self:
            return default
        return int(self.get_integers(key, 1, minimum, maximum)[0])

    def get_float(self, key: str, default: float) -> float:
        """Return the field `key`, which is one finite number, or `default` if it is absent."""
        return float(self.get_finite_floats(key, 1)[0]) if key in self else default

    def require_entries(self, key: str, numbers: Array, is_valid: Array, requirement: str) -> None:
        """Raise the error that `key` must be `requirement`, unless `is_valid` is set for all `numbers`."""
        if not is_valid.all():
            raise self.make_error(key, f"must be {requirement}, but has {numbers[~is_valid][0]}")

    def _parse_numbers(self, key: str, count: int | None, dtype: type[np.number]) -> Array:
        """Return the field `key` as a vector of `dtype`, of length `count` unless that is None."""
        value: Any = self.get_value(key, object)
        try:
            if isinstance(value, str):
                numbers = np.array(value.split(), dtype)
            else:
                numbers = np.array(value, ndmin=1)
                numbers = numbers.astype(dtype, casting="safe" if numbers.size else "unsafe")
        except OverflowError, TypeError, ValueError:
            numbers = None
        if numbers is None or numbers.ndim > 1:
            expected = "numbers" if dtype is np.float64 else "integers"
            raise self.make_error(key, f"must hold {expected}, not {reprlib.repr(value)}")
        if count is not None and len(numbers) != count:
            raise self.make_error(key, f"has {len(numbers):,} entries, but needs {count:,}")
        return numbers
