"""Load a config from a file or a dictionary, apply overrides, resolve its paths, and validate it."""

import glob
import itertools
import os
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mpigbdt.config import Config, NamedObject, ReadSettings
from mpigbdt.config.settings import KEYS, SECTIONS
from mpigbdt.config.yaml_document import YamlDocument
from mpigbdt.errors import InputError
from mpigbdt.files import parse_output_path
from mpigbdt.jobs.config_validation import (
    ConfigError,
    convert_validation_error,
    describe_unknown_key,
    find_conflicts,
)
from mpigbdt.objectives.registry import CUSTOM_OBJECTIVE_NAME

_MAX_CONFIG_BYTES = 2**20
_MAX_PATH_LENGTH = 4096  # This is PATH_MAX on Linux.
_MAX_REPORTED_ERRORS = 10
_GLOB_KEYS = ("data.train", "data.valid")
_WILDCARD_KEYS = (*_GLOB_KEYS, "data.features", "data.ignore")
_OUTPUT_PATH_KEYS = ("run.checkpoint", "run.log", "output")
_PATH_KEYS = (*_GLOB_KEYS, "model.init_model", *_OUTPUT_PATH_KEYS)
_OBJECT_NAME_BY_KEY = {
    "data.train": "the table",
    "data.valid": "the validation table",
    "model.init_model": "the model",
}
# These keys have values such as `,`, `|`, `-` and `#N/A`, which YAML would parse as syntax.
_VERBATIM_KEYS = ("data.delimiter", "data.decimal", "data.missing")


def load_config(source: Path | str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Return the validated config from the YAML file or mapping `source`, or raise `InputError`.

    `overrides` holds `section.key=value` arguments. Paths in a file are relative to that file, and all other
    paths to the working directory.
    """
    if isinstance(source, Mapping):
        config_path = None
        builder = _ConfigBuilder("config")
        builder.update(source, base_directory="", allows_objects=True)
    else:
        config_path = os.fspath(source)
        document = _read_document(config_path)
        builder = _ConfigBuilder(config_path, document.lines)
        builder.update(document.content, os.path.dirname(config_path))
    builder.apply_overrides(overrides)
    builder.values.setdefault("output", os.path.join(os.path.dirname(config_path or ""), "model.json"))
    try:
        config = Config.model_validate(builder.to_nested_dict())
    except ValidationError as error:
        raise builder.make_input_error(convert_validation_error(error)) from None
    builder.raise_errors(find_conflicts(config, config_path))
    return config


def parse_read_settings(overrides: Sequence[str]) -> ReadSettings:
    """Parse `data.key=value` arguments into the settings for reading a file for an existing model."""
    builder = _ConfigBuilder("--set")
    builder.apply_overrides(overrides)
    allowed_keys = [f"data.{key}" for key in ReadSettings.model_fields]
    message = f"only these can be set here: {', '.join(allowed_keys)}"
    builder.raise_errors((key, message) for key in builder.values if key not in allowed_keys)
    try:
        return ReadSettings.model_validate(builder.to_nested_dict()["data"])
    except ValidationError as error:
        raise builder.make_input_error(convert_validation_error(error, "data")) from None


def read_config_bytes(path: str) -> bytes:
    """Return the content of the config file at `path`. Raise `InputError` if it is over 1 MiB."""
    try:
        with open(path, "rb") as stream:
            text = stream.read(_MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    if len(text) > _MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a config. Is it a data file?")
    return text


def _read_document(path: str) -> YamlDocument:
    """Parse the config file at `path`. Raise `InputError` unless it is a YAML mapping."""
    document = YamlDocument(read_config_bytes(path), path)
    if not isinstance(document.content, dict):
        problem = "is empty" if document.content is None else "is not a config of `key: value` lines"
        raise InputError(f"{path} {problem}. `mpigbdt init DATA --target COLUMN` prints one to start from")
    return document


class _ConfigBuilder:
    """Collects values by dotted key, with the location of each. A key without a value keeps its default."""

    def __init__(
        self, source_name: str, line_numbers: Mapping[tuple[int | str, ...], int] | None = None
    ) -> None:
        self.values: dict[str, Any] = {}
        self._source_name = source_name
        self._line_numbers = line_numbers or {}
        self._override_locations: dict[str, str] = {}

    def update(self, content: Mapping[Any, Any], base_directory: str, allows_objects: bool = False) -> None:
        """Set the values in `content`, which has sections or dotted keys. None restores a key's default.

        Paths are relative to `base_directory`. With `allows_objects`, values may be tables, models or
        functions.
        """
        items: list[tuple[str, Any]] = []
        for name, value in content.items():
            if name not in SECTIONS:
                items.append((str(name), value))
            elif isinstance(value, Mapping):
                items += [(f"{name}.{key}", key_value) for key, key_value in value.items()]
            elif value is not None:
                message = f"{name} should hold indented `key: value` lines, not {reprlib.repr(value)}"
                raise self.make_input_error([(name, message)])
        keys = [key for key, _ in items]
        self.raise_errors((key, describe_unknown_key(key)) for key in keys if key not in KEYS)
        self.raise_errors((key, f"{key} is set twice") for key, count in Counter(keys).items() if count > 1)
        for key, value in items:
            self.values.pop(key, None)
            if allows_objects and (wrapped_value := _wrap_python_object(key, value)) is not None:
                self.values[key] = wrapped_value
            elif value is not None and key in _PATH_KEYS:
                self.values[key] = self._resolve_path(key, value, base_directory)
            elif value is not None:
                self.values[key] = value

    def apply_overrides(self, overrides: Sequence[str]) -> None:
        """Set the values of `section.key=value` arguments. `model.monotone.COLUMN=value` adds one entry."""
        for override in overrides:
            key, separator, text = override.partition("=")
            if not separator:
                raise InputError(f"{override!r} should be section.key=value, such as model.rounds=100")
            location = f"argument {override!r}"
            self._override_locations[key] = location
            is_glob = key in _WILDCARD_KEYS and text.startswith("*")
            is_token = key in _VERBATIM_KEYS and (len(text) == 1 or text.startswith("#"))
            value = text if is_glob or is_token else YamlDocument(text, location).content
            if entry_match := re.fullmatch(r"(model\.monotone)\.(.+)", key):
                key, column = entry_match.groups()
                self._override_locations[key] = location
                previous_value = self.values.get(key)
                previous_entries = previous_value if isinstance(previous_value, dict) else {}
                value = previous_entries | {column: value}
            self.update({key: value}, base_directory="")

    def _resolve_path(self, key: str, value: Any, base_directory: str) -> Any:
        """Validate the path, glob or list of them in `value`, and return it joined to `base_directory`."""
        if isinstance(value, list | tuple) and key in _GLOB_KEYS:
            return [self._resolve_path(key, item, base_directory) for item in value]
        if message := _describe_invalid_path(key, value):
            raise self.make_input_error([(key, message)])
        base_directory, text = _collapse_parent_references(base_directory, os.path.expanduser(str(value)))
        path = os.path.join(base_directory, text)
        is_glob = key in _GLOB_KEYS and glob.escape(text) != text and not os.path.exists(path)
        return os.path.join(glob.escape(base_directory), text) if is_glob else path

    def to_nested_dict(self) -> dict[str, Any]:
        """Return the values with one dictionary for each section, as `Config` takes them."""
        content: dict[str, Any] = {"data": {}}
        for dotted_key, value in self.values.items():
            section_name, _, key = dotted_key.rpartition(".")
            section = content.setdefault(section_name, {}) if section_name else content
            section[key] = value
        return content

    def raise_errors(self, errors: Iterable[ConfigError]) -> None:
        """Raise an `InputError` that reports the first of `errors`, if there are any."""
        if first_errors := list(itertools.islice(errors, _MAX_REPORTED_ERRORS)):
            raise self.make_input_error(first_errors)

    def make_input_error(self, errors: list[ConfigError]) -> InputError:
        """Return an `InputError` with a line for each of the first `_MAX_REPORTED_ERRORS` errors.

        Each line starts with the location of its key.
        """
        lines = [f"{self._get_location(key)}: {message}" for key, message in errors[:_MAX_REPORTED_ERRORS]]
        return InputError("\n".join(lines))

    def _get_location(self, key: str) -> str:
        """Return the argument that set `key`, or else the source's name with any line number."""
        if key in self._override_locations:
            return self._override_locations[key]
        line = self._line_numbers.get(tuple(key.split(".", 1))) or self._line_numbers.get((key,))
        return f"{self._source_name}, line {line}" if line else self._source_name


def _describe_invalid_path(key: str, value: Any) -> str:
    """Return an error message if `value` is not a valid path for the setting `key`, or else ""."""
    text = str(value)
    if len(text) > _MAX_PATH_LENGTH and isinstance(value, str):
        return f"{key} should be a path of at most {_MAX_PATH_LENGTH:,} characters, not {len(text):,}"
    if not isinstance(value, str | int | os.PathLike) or not text or not _is_encodable_path(text):
        return f"{key} should be a path, not {text[:60]!r}"
    if "://" in text:
        return f"{key} should be a file on disk, not a URL ({text.partition('://')[0][:60]}://...)"
    if key in _OUTPUT_PATH_KEYS:
        try:
            parse_output_path(text)
        except InputError as error:
            return f"{key}: {error}"
    return ""


def _is_encodable_path(text: str) -> bool:
    """Return whether `text` can be encoded for the file system, and has no NUL character."""
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False


def _collapse_parent_references(directory: str, path: str) -> tuple[str, str]:
    """Cancel each leading `../` of `path` against the last name in `directory`, unless that is a symlink."""
    while path.startswith("../"):
        parent, name = os.path.split(directory)
        if name in ("", ".", "..") or os.path.islink(directory):
            break
        directory = parent
        path = path.removeprefix("../").lstrip("/") or "."
    return directory, path


def _wrap_python_object(key: str, value: Any) -> Any:
    """Return a value that only Python can pass, such as a table, in the form that `Config` takes.

    Return None for a value that a YAML file could also hold.
    """
    if key == "output" and value is False:
        return value
    if key == "model.objective" and callable(value):
        return NamedObject(CUSTOM_OBJECTIVE_NAME, value)
    if isinstance(value, str | int | float | os.PathLike) or type(value) in (list, tuple):
        return None
    # `data.train` may be None, on a rank that has no table.
    if key == "data.train" or (key in _OBJECT_NAME_BY_KEY and value is not None):
        return NamedObject(_OBJECT_NAME_BY_KEY[key], value)
    return None
