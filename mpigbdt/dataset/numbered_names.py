"""The column names of a table that has too many columns for one Python object each."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

MAX_NAMED_COLUMNS = 100_000  # A table with more columns is wide, and has `NumberedNames`.
MAX_NUMBERED_COLUMNS = 2**24
_NUMBERED_NAME_PATTERN = re.compile("column_(0|[1-9][0-9]{0,8})")


def format_column_name(column_index: int) -> str:
    """Return the default name of an unnamed column, such as `column_3`."""
    return f"column_{column_index}"


@dataclass(frozen=True)
class NumberedNames(Sequence[str]):
    """A lazy sequence of `leading_names`, `column_N` for each number not excluded, and `trailing_names`."""

    numbers: range
    excluded_numbers: tuple[int, ...] = ()  # They are ascending.
    leading_names: tuple[str, ...] = ()
    trailing_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        numbered_count = len(self.numbers) - len(self.excluded_numbers)
        return len(self.leading_names) + numbered_count + len(self.trailing_names)

    def __getitem__(self, key: Any) -> Any:
        """Return the name at an index, or the list of names in a slice."""
        index = range(len(self))[key]
        if isinstance(index, range):
            return list(map(self.__getitem__, index))
        if index < len(self.leading_names):
            return self.leading_names[index]
        if index >= len(self) - len(self.trailing_names):
            return self.trailing_names[index - len(self)]
        number = self.numbers[index - len(self.leading_names)]
        excluded = self.excluded_numbers
        skipped_count = bisect_right(range(len(excluded)), number, key=lambda count: excluded[count] - count)
        return format_column_name(number + skipped_count)

    def __contains__(self, name: Any) -> bool:
        return (
            name in self.leading_names or name in self.trailing_names or self._find_number(name) is not None
        )

    def index(self, name: str, *_: Any) -> int:
        """Return the index of `name` without scanning the numbered names, or raise `ValueError`."""
        if name in self.leading_names:
            return self.leading_names.index(name)
        number = self._find_number(name)
        if number is None:
            return len(self) - len(self.trailing_names) + self.trailing_names.index(name)
        skipped_count = bisect_left(self.excluded_numbers, number)
        return len(self.leading_names) + number - self.numbers.start - skipped_count

    def _find_number(self, name: str) -> int | None:
        """Return N if `name` is one of the numbered names `column_N` of this sequence, or else None."""
        match = _NUMBERED_NAME_PATTERN.fullmatch(name)
        if not match:
            return None
        number = int(match[1])
        return number if number in self.numbers and number not in self.excluded_numbers else None


def exclude_names(names: Sequence[str], excluded_names: Collection[str]) -> Sequence[str]:
    """Return `names` without `excluded_names`. The result of `NumberedNames` stays lazy."""
    if not isinstance(names, NumberedNames):
        return [name for name in names if name not in excluded_names]
    numbers = [number for number in map(names._find_number, excluded_names) if number is not None]
    return replace(
        names,
        excluded_numbers=tuple(sorted({*names.excluded_numbers, *numbers})),
        leading_names=tuple(exclude_names(names.leading_names, excluded_names)),
        trailing_names=tuple(exclude_names(names.trailing_names, excluded_names)),
    )
