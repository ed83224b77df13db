"""Parse YAML into plain values, in time and memory proportional to the length of the text."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

import yaml

from mpigbdt.errors import InputError
from mpigbdt.messages import escape_unprintable

_MAX_EXPANDED_SIZE = 2**21  # This counts characters and values, with every alias expanded.
_MAX_DEPTH = 32
_MAX_LIST_LENGTH = 100_000
_MAX_KEY_LENGTH = 60  # A message shows this many characters of a key.
_KEY_REPR = reprlib.Repr(maxlevel=2)  # Formats a list or mapping that is used as a key.
_NULL_TOKENS = ("", "~", "null", "Null", "NULL")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")

type _KeyPath = tuple[int | str, ...]


class _Null(str):
    """A token that is null as the value of a key, and text in a list, as in `missing: [NA, null]`."""


def format_key(*path: object) -> str:
    """Join the names in `path` with dots, each shortened to fit in a message."""
    return ".".join(escape_unprintable(str(name)[:_MAX_KEY_LENGTH]) for name in path)


class YamlDocument:
    """YAML text as plain values, with the line of each key. Only integers and null are recognised.

    All else stays text until its key's type is known. So `no` can name a column, `1e-1` is a rate, and
    `11:30:00` is not a number in base 60, as YAML 1.1 would have it.
    """

    def __init__(self, text: bytes | str, name: str) -> None:
        self.name = name
        self.lines: dict[_KeyPath, int] = {}  # These are the line numbers of the sections and keys.
        self.content: Any = None
        self._expanded_size = 0
        self._anchors: dict[str, tuple[Any, int]] = {}  # Each has its value and its expanded size.
        try:
            self._events: Iterator[Any] = yaml.parse(text, yaml.CBaseLoader)
            starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
            if next(starts, None):
                self.content = _resolve_null(self._read_value(next(self._events), (), 0))
            if second_document := next(starts, None):
                raise self._make_error(second_document, "a config holds one YAML document; remove `---`")
        except yaml.MarkedYAMLError as error:
            raise InputError(self._describe_syntax_error(error, text)) from None
        except yaml.YAMLError, UnicodeError:
            raise InputError(f"{name} is not YAML text: save it as UTF-8") from None

    def _describe_syntax_error(self, error: yaml.MarkedYAMLError, text: bytes | str) -> str:
        """Return the message for a YAML syntax error, with the line number and any known remedy."""
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if re.match(r" *\t", "".join(text.splitlines()[line - 1 : line])):
            return f"{self.name}, line {line}: YAML does not allow tabs here; use spaces"
        if "\xa0" in text:
            line = text.partition("\xa0")[0].count("\n") + 1
            return f"{self.name}, line {line}: YAML does not treat a no-break space as a space; retype it"
        problem = ", ".join(filter(None, [error.context, error.problem]))
        return f"{self.name}, line {line}: not valid YAML ({problem})"

    def _make_error(self, event: Any, problem: str) -> InputError:
        """Return an `InputError` that reports `problem` at the line of the parser event."""
        return InputError(f"{self.name}, line {event.start_mark.line + 1}: {problem}")

    def _read_value(self, event: Any, path: _KeyPath, depth: int) -> Any:
        """Read the value that starts with `event`. An alias shares the object of its anchor."""
        size_before = self._expanded_size
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = _parse_scalar(event)
            size = len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"the alias *{format_key(event.anchor)} has no anchor; put text with `*` in quotes"
                raise self._make_error(event, problem)
            value, size = self._anchors[event.anchor]
        elif depth == _MAX_DEPTH:
            raise InputError(
                f"{self.name} is nested too deeply for a config, "
                f"over {_MAX_DEPTH} levels at line {event.start_mark.line + 1}"
            )
        else:
            read = self._read_list if isinstance(event, yaml.SequenceStartEvent) else self._read_mapping
            value = read(path, depth + 1)
            size = 1
        self._expanded_size += size
        if self._expanded_size > _MAX_EXPANDED_SIZE:
            raise InputError(f"{self.name} is over 2 MiB with its aliases expanded, the limit for a config")
        if event.anchor:
            self._anchors[event.anchor] = value, self._expanded_size - size_before
        return value

    def _read_list(self, path: _KeyPath, depth: int) -> list[Any]:
        """Read the items of the sequence at the key `path`, up to its end event."""
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            if len(items) == _MAX_LIST_LENGTH:
                problem = f"{format_key(*path)} lists over {_MAX_LIST_LENGTH:,} items, the limit for a config"
                raise self._make_error(event, problem)
            item = self._read_value(event, path, depth)
            items.append(str(item) if isinstance(item, _Null) else item)
        return items

    def _read_mapping(self, path: _KeyPath, depth: int) -> dict[int | str, Any]:
        """Read the entries of the mapping at the key `path`, and record the line numbers of its keys."""
        mapping: dict[int | str, Any] = {}
        lines: dict[int | str, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._read_value(event, path, depth)
            if not isinstance(key, int | str):
                problem = f"a key must be a name, not a {type(key).__name__}: {_KEY_REPR.repr(key)}"
                raise self._make_error(event, problem)
            key = str(key) if isinstance(key, _Null) else key
            if key in mapping:
                raise self._make_error(event, f"{format_key(*path, key)} is already set on line {lines[key]}")
            lines[key] = event.start_mark.line + 1
            if depth <= 2:
                self.lines[*path, key] = lines[key]
            mapping[key] = _resolve_null(self._read_value(next(self._events), (*path, key), depth))
        return mapping


def _parse_scalar(event: yaml.ScalarEvent) -> int | str:
    """Return an unquoted scalar as an integer or `_Null` if it is one, and any other scalar as text."""
    if event.style:
        return event.value
    if event.value in _NULL_TOKENS:
        return _Null(event.value)
    return int(event.value) if _INTEGER.fullmatch(event.value) else event.value


def _resolve_null(value: Any) -> Any:
    """Return None for a `_Null` token, and any other value unchanged."""
    return None if isinstance(value, _Null) else value
