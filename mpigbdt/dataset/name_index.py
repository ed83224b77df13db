"""Column names that are looked up in constant time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from mpigbdt.dataset.numbered_names import NumberedNames


class _IndexedNames(tuple[str, ...]):
    """A tuple of names whose `in` and `index` use a hash table."""

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        """The index of the first occurrence of each name."""
        return {self[index]: index for index in reversed(range(len(self)))}

    def __contains__(self, name: object) -> bool:
        return name in self._index_by_name

    def index(self, name: str, *_: Any) -> int:
        """Return the index of the first occurrence of `name`, or raise `ValueError`."""
        return self._index_by_name[name] if name in self else super().index(name)


def index_names(names: Sequence[str]) -> Sequence[str]:
    """Return `names` as a sequence in which `in` and `index` take constant time."""
    return names if isinstance(names, NumberedNames) else _IndexedNames(names)
