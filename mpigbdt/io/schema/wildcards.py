"""Matches shell-style wildcards against column names, without testing every pair of them."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

# The last alternative spans all character classes, so the remaining segments are certainly literal.
_WILDCARD = re.compile(r"[*?]|\[.*\]", re.DOTALL)
_BOUNDARY = "\0"  # It marks both ends of a name, so that a prefix or suffix has its own trigrams.
_TRIGRAM_LENGTH = 3


def has_wildcard(pattern: str) -> bool:
    """Return whether `pattern` has `*`, `?` or a character class in brackets."""
    return _WILDCARD.search(pattern) is not None


class WildcardMatcher:
    """Finds the names that match a pattern among those that contain its rarest trigram."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    @cached_property
    def _names_by_trigram(self) -> dict[str, list[str]]:
        """The names that contain each trigram, in table order."""
        names_by_trigram = defaultdict(list)
        for name in self._names:
            for trigram in set(_iter_trigrams(_BOUNDARY + name + _BOUNDARY)):
                names_by_trigram[trigram].append(name)
        return names_by_trigram

    def find_matches(self, pattern: str) -> list[str]:
        """Return the names that match all of `pattern`, in table order. Case is significant."""
        candidate_lists = [
            self._names_by_trigram.get(trigram, [])
            for literal in _WILDCARD.split(_BOUNDARY + pattern + _BOUNDARY)
            for trigram in _iter_trigrams(literal)
        ]
        candidates = min([self._names, *candidate_lists], key=len)
        return list(filter(re.compile(fnmatch.translate(pattern)).match, candidates))


def _iter_trigrams(text: str) -> Iterator[str]:
    """Yield every substring of three characters in `text`."""
    return (text[start : start + _TRIGRAM_LENGTH] for start in range(len(text) - _TRIGRAM_LENGTH + 1))
