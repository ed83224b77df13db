"""Reads a file of LightGBM's or XGBoost's parameters, and formats the config that equals it."""

import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpigbdt.config import Column, ReadSettings
from mpigbdt.config.yaml_document import YamlDocument
from mpigbdt.conversion.base import Conversion
from mpigbdt.conversion.sources import Items, detect_source, list_warnings, run_conversion
from mpigbdt.dataset.numbered_names import format_column_name
from mpigbdt.errors import InputError
from mpigbdt.io.config_template import format_setting
from mpigbdt.io.formats.base import DataFile
from mpigbdt.io.formats.detect import open_file
from mpigbdt.io.formats.dialect import DialectHints
from mpigbdt.io.formats.libsvm import LibsvmFile
from mpigbdt.io.paths import expand_patterns, find_side_files
from mpigbdt.jobs.config_loading import read_config_bytes
from mpigbdt.messages import escape_unprintable

_MAPPING_SUFFIXES = (".json", ".yaml", ".yml")


def convert_parameter_file(path: Path, source: str | None, errors: str) -> tuple[str, list[str]]:
    """Return the YAML config that equals the parameters at `path`, and the warnings, which it repeats.

    `source` and `errors` are as in `run_conversion`.
    """
    content = read_config_bytes(str(path))
    if path.suffix.lower() in _MAPPING_SUFFIXES:
        items = _parse_mapping(content, path)
    else:
        items = _parse_assignments(content, path)
        source = source or detect_source(items) or "lightgbm"
    if not items:
        raise InputError(f"{path} has no parameters")
    try:
        conversion = run_conversion(items, source, errors, "{flag} {value}")
        _locate_inputs(conversion, path.parent)
        _adapt_to_data_file(conversion)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    warnings = list(map(escape_unprintable, list_warnings(conversion)))
    return _format_config(conversion, path, warnings), warnings


def _parse_mapping(content: bytes, path: Path) -> Items:
    """Return the entries of the JSON or YAML mapping in `content`, which was read from `path`."""
    mapping = YamlDocument(content, str(path)).content or {}
    if not isinstance(mapping, dict):
        raise InputError(f"{path} should map parameters to values, but holds {reprlib.repr(mapping)}")
    return list(mapping.items())


def _parse_assignments(content: bytes, path: Path) -> Items:
    """Return the names and values of the `name = value` lines in `content`. `#` starts a comment."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    items = []
    for line_number, line in enumerate(text.splitlines(), 1):
        if assignment := line.partition("#")[0].strip():
            name, separator, value = (part.strip().strip("\"'") for part in assignment.partition("="))
            if not separator:
                raise InputError(
                    f"{path}, line {line_number}: expected `name = value`, not {reprlib.repr(assignment)}; "
                    f"the name of a JSON or YAML file must end in {', '.join(_MAPPING_SUFFIXES)}"
                )
            items.append((name, value))
    return items


def _locate_inputs(conversion: Conversion, directory: Path) -> None:
    """Make each input path absolute that exists in `directory`, but not in the working directory."""

    def resolve_path(path: str) -> str:
        is_in_directory = not os.path.exists(path) and os.path.exists(directory / path)
        return os.path.abspath(directory / path) if is_in_directory else path

    _map_values(conversion.data, ("train", "valid"), resolve_path)
    _map_values(conversion.model, ("init_model",), resolve_path)


def _adapt_to_data_file(conversion: Conversion) -> None:
    """Replace the feature indices in `conversion` by columns of the training file, and check side files."""
    data = conversion.data
    file = None
    if os.path.isfile(data.get("train", "")):
        [shard] = expand_patterns([data["train"]])
        file = open_file(shard, ReadSettings(header=data["header"]), DialectHints())
        _check_side_files(conversion, file)

    def find_column(column: Column) -> Column:
        return column if isinstance(column, str) else _find_feature_column(conversion, file, column)

    _map_values(data, ("weight", "group", "ignore", "categorical"), find_column)
    _map_values(conversion.model, ("monotone", "interactions"), find_column)
    conversion.differences = list(dict.fromkeys(conversion.differences))


def _check_side_files(conversion: Conversion, file: DataFile) -> None:
    """Account for the side files of the training `file`, which LightGBM reads with any format."""
    for role, side_path in find_side_files(file.path).items():
        if not isinstance(file, LibsvmFile):
            conversion.differences.append(
                f"{side_path} is not read, since only LibSVM files take side files: "
                f"add a column with each row's {role} to the data, and set data.{role}"
            )
        elif role == "offset" and "init_model" not in conversion.model:
            conversion.model["base_score"] = 0.0  # LightGBM adds no constant to initial scores.


def _find_feature_column(conversion: Conversion, file: DataFile | None, feature_index: int) -> Column:
    """Return the column of `file` at `feature_index`, which does not count the target's column."""
    if isinstance(file, LibsvmFile):
        return format_column_name(feature_index)
    target = conversion.data.get("target")
    if target is None:
        conversion.differences.append(
            "columns are given by their index among the features: "
            "replace them by names, unless the target and any other columns come after the features"
        )
        return feature_index
    if isinstance(target, str):
        if file is None or target not in file.names:
            raise InputError(
                f"the index {feature_index} does not count the label {reprlib.repr(target)}, so `data` "
                "must be an existing file whose header has that label"
            )
        target = file.names.index(target)
    column_index = feature_index + (feature_index >= target)
    if file is not None and file.has_names and 0 <= column_index < len(file.names):
        return file.names[column_index]
    return column_index


def _map_values(section: dict[str, Any], keys: tuple[str, ...], function: Callable[[Any], Any]) -> None:
    """Apply `function` in place to the values of `keys` in `section`: to list items, and to mapping keys."""

    def map_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {function(key): item for key, item in value.items()}
        return list(map(map_value, value)) if isinstance(value, list) else function(value)

    section.update({key: map_value(section[key]) for key in keys if key in section})


def _format_config(conversion: Conversion, path: Path, warnings: list[str]) -> str:
    """Return the YAML text of `conversion`, whose parameters are from `path`, with `warnings` as comments."""
    lines = [
        f"# Converted from {escape_unprintable(str(path))}, with {conversion.library_name}'s defaults.",
        "# Paths are relative to this file.",
        *(f"# warning: {warning}" for warning in warnings),
        "data:",
        *(f"  # {key}: required" for key in ("train", "target") if key not in conversion.data),
        *(format_setting(key, value) for key, value in conversion.data.items()),
        "model:",
        *(format_setting(key, value) for key, value in conversion.model.items()),
    ]
    if conversion.output:
        lines.append(format_setting("output", conversion.output).lstrip())
    return "\n".join(lines)
