"""Convert ensembles to and from the JSON model file, which docs/model-format.md describes."""

import math
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import simdjson
from pydantic import ValidationError

from mpigbdt.config import ModelSettings
from mpigbdt.dataset.derived import DerivedFeature
from mpigbdt.dataset.numbered_names import NumberedNames
from mpigbdt.dataset.schema import Feature, NumberedFeatures, Schema
from mpigbdt.errors import InputError
from mpigbdt.files import RenameFunction, write_atomically
from mpigbdt.model.compression import read_model_bytes, wrap_codec
from mpigbdt.model.document import DerivedEntry, Document, NumberedEntry
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.migrations import (
    MAX_FORMAT_VERSION,
    WIDE_TABLE_FORMAT_VERSION,
    migrate_settings,
    select_format_version,
)
from mpigbdt.model.tree import Tree
from mpigbdt.model.tree_entries import parse_trees, serialize_tree
from mpigbdt.model.validation import CorruptModelError, validate_ensemble

_OPTIONAL_KEYS = (
    "derived",
    "target_classes",
    "day_first",
    "trials",
    "fitted",
    "imported_from",
    "absent_is_missing",
)  # Omitted when empty.
_MAX_SIMDJSON_KEYS = 1000  # simdjson finds each key by a linear search, so reading all takes quadratic time.


def save_model(model: Ensemble, path: Path, rename: RenameFunction = Path.replace) -> None:
    """Write `model` to `path` atomically. `rename` moves the finished temporary file to `path`."""
    write_model(model, map(serialize_tree, model.trees), path, rename)


def write_model(
    model: Ensemble, serialized_trees: Iterable[bytes], path: Path, rename: RenameFunction, **extra_keys: Any
) -> None:
    """Write `model` as `save_model` does, with `extra_keys` first and its trees already serialized.

    The file has one line for each key and for each tree, so that `head` and `diff` work on it.
    """
    # The trees are streamed, because as Python lists they would take too much memory.
    header = extra_keys | to_document(replace(model, trees=[]))
    del header["trees"]
    with (
        write_atomically(path, rename) as temporary_path,
        temporary_path.open("wb") as raw_file,
        wrap_codec(raw_file, path, "wb") as file,
    ):
        file.write(b"{\n")
        for key, value in header.items():
            serialized_value = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
            file.write(b"%b: %b,\n" % (orjson.dumps(key), serialized_value))
        file.write(b'"trees": [')
        for tree_index, serialized_tree in enumerate(serialized_trees):
            file.write((b",\n" if tree_index else b"\n") + serialized_tree)
        file.write(b"\n]\n}\n")


def to_document(model: Ensemble) -> dict[str, Any]:
    """Return the content of the model file for `model`, as JSON-compatible Python objects."""
    schema = model.schema
    features, columns = _to_column_entries(schema)
    document = {
        "format_version": select_format_version(model),
        "objective": model.settings.objective,
        "features": features,
        "derived": to_derived_entries(model),
        "classes": list(schema.classes),
        "positive": schema.positive,
        "target_classes": [list(labels) for labels in schema.target_classes],
        "columns": columns,
        "roles": dict(schema.roles),
        "missing": None if schema.missing is None else list(schema.missing),
        "day_first": dict(schema.day_first),
        "imported_from": schema.imported_from,
        "absent_is_missing": schema.absent_is_missing,
        "settings": model.settings.model_dump(mode="json"),
        "chosen": dict(model.chosen),
        "history": {
            dataset_name: {
                metric_name: [float(value) if math.isfinite(value) else None for value in curve]
                for metric_name, curve in curves.items()
            }
            for dataset_name, curves in model.history.items()
        },
        "trials": model.trials,
        "data_hash": model.data_hash,
        "fitted": model.fitted,
        "base_score": [float(score) for score in model.base_score],
        "trees": [orjson.loads(serialize_tree(tree)) for tree in model.trees],
    }
    return {key: value for key, value in document.items() if value or key not in _OPTIONAL_KEYS}


def to_derived_entries(model: Ensemble) -> list[dict[str, Any]]:
    """Return the value of the file's key `derived`, with one entry for each derived feature."""
    if not model.derived:
        return []
    names = model.expanded.feature_names[len(model.schema.features) :]
    entries = []
    for name, feature in zip(names, model.derived, strict=True):
        entry: dict[str, Any] = {"name": name, "operation": feature.operation, "inputs": list(feature.inputs)}
        if feature.output:
            entry["output"] = feature.output
        if len(feature.keys):
            entry["keys"] = feature.keys.tolist()
            entry["values"] = feature.values.tolist()
        entries.append(entry)
    return entries


def _to_column_entries(schema: Schema) -> tuple[Any, list[str]]:
    """Return the values of the file's keys `features` and `columns`."""
    names = schema.feature_names
    columns = schema.columns
    if isinstance(names, NumberedNames) and isinstance(columns, NumberedNames):
        numbered_entry = {
            "first": names.numbers.start,
            "count": len(names.numbers),
            "left_out": list(names.excluded_numbers),
        }
        return numbered_entry, [*columns.leading_names, *columns.trailing_names]
    feature_entries = [
        {"name": feature.name, "kind": feature.kind, "levels": list(feature.levels)}
        | ({"integer_coded": True} if feature.is_integer_coded else {})
        for feature in schema.features
    ]
    return feature_entries, list(columns)


def read_document(path: Path) -> dict[str, Any]:
    """Return the parsed JSON of the file at `path`. Raise `InputError` if it is unreadable or not JSON."""
    return parse_json(read_model_bytes(path), path)


def parse_json(text: bytes, path: Path) -> dict[str, Any]:
    """Return the JSON object in `text`, which was read from `path`, or raise `InputError`.

    A list under the key `trees` stays a `simdjson.Array`, which `parse_document` converts directly to arrays.
    """
    try:
        root: Any = simdjson.Parser().parse(text)
        if len(root) <= _MAX_SIMDJSON_KEYS:
            return {key: root[key] if key == "trees" else _to_python(root[key]) for key in root}
    except KeyError, RuntimeError, ValueError:
        pass
    try:
        return orjson.loads(text)  # Unlike simdjson, it reports the line and column of an error.
    except ValueError as error:
        raise InputError(f"the model {path} is damaged or truncated: {error}") from None


def _to_python(value: Any) -> Any:
    """Convert a simdjson array or object to a list or dict. Return any other `value` unchanged."""
    if isinstance(value, simdjson.Array):
        return value.as_list()
    return value.as_dict() if isinstance(value, simdjson.Object) else value


def parse_document[T: Ensemble](document: Any, source: str, ensemble_type: type[T]) -> T:
    """Build an `ensemble_type` from the parsed JSON `document`, which error messages call `source`.

    The result is fully validated, so kernels may index its arrays without bounds checks.
    """
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{source} is not an mpigbdt model: it has no integer format_version")
    if version > MAX_FORMAT_VERSION:
        raise InputError(
            f"{source} has format_version {version}, and this release reads up to {MAX_FORMAT_VERSION}: "
            "upgrade mpigbdt"
        )
    try:
        model = _build_ensemble(*_validate_document(document), ensemble_type)
        validate_ensemble(model)
    except ValidationError as error:
        first_error = error.errors(include_url=False)[0]
        section = ["settings"] if error.title == ModelSettings.__name__ else []
        location = ".".join(map(str, [*section, *first_error["loc"]]))
        problem = first_error["msg"]
        if isinstance(first_error["input"], str | int | float):
            problem += f" (it is {reprlib.repr(first_error['input'])})"
        raise InputError(f"the model {source} is damaged: {location}: {problem}") from None
    except CorruptModelError as error:
        raise InputError(f"the model {source} is damaged: {error}") from None
    return model


def _validate_document(document: dict[str, Any]) -> tuple[Document, list[Tree]]:
    """Check `document` against the schema. Return it without its trees, and the trees."""
    tree_entries: Any = document.get("trees")
    if not isinstance(tree_entries, simdjson.Array):
        Document.model_validate(document)
        tree_entries = simdjson.Parser().parse(orjson.dumps(tree_entries))
    header = Document.model_validate(document | {"trees": []})
    try:
        return header, parse_trees(tree_entries)
    except CorruptModelError:
        # This is far slower, but its error has the location of an entry that violates the schema.
        Document.model_validate(document | {"trees": tree_entries.as_list()})
        raise


def _build_ensemble[T: Ensemble](document: Document, trees: list[Tree], ensemble_type: type[T]) -> T:
    """Build an `ensemble_type` from `document` and `trees`. Its consistency is not yet validated."""
    settings = ModelSettings.model_validate(migrate_settings(document.settings))
    if settings.objective != document.objective:
        raise CorruptModelError(
            f"objective {document.objective!r:.60} differs from settings.objective {settings.objective!r:.60}"
        )
    features, columns = _parse_columns(document)
    schema = Schema(
        features,
        columns,
        roles=document.roles,
        classes=tuple(document.classes),
        positive=document.positive,
        missing=None if document.missing is None else tuple(document.missing),
        day_first=document.day_first,
        target_classes=tuple(map(tuple, document.target_classes)),
        imported_from=document.imported_from,
        absent_is_missing=document.absent_is_missing,
    )
    history = {
        dataset_name: {
            metric_name: [math.nan if value is None else value for value in curve]
            for metric_name, curve in curves.items()
        }
        for dataset_name, curves in document.history.items()
    }
    return ensemble_type(
        schema=schema,
        settings=settings,
        base_score=tuple(document.base_score),
        trees=trees,
        history=history,
        data_hash=document.data_hash,
        chosen=document.chosen,
        fitted=document.fitted,
        derived=tuple(map(_parse_derived_feature, document.derived)),
        trials=[trial.model_dump() for trial in document.trials],
    )


def _parse_columns(document: Document) -> tuple[Sequence[Feature], Sequence[str]]:
    """Return the `features` and `columns` of the `Schema` that `document` describes."""
    entry = document.features
    columns = tuple(document.columns)
    if not isinstance(entry, NumberedEntry):
        return tuple(
            Feature(feature.name, feature.kind, tuple(feature.levels), feature.integer_coded)
            for feature in entry
        ), columns
    if document.format_version < WIDE_TABLE_FORMAT_VERSION:
        raise CorruptModelError(
            f"features: numbered features need format_version {WIDE_TABLE_FORMAT_VERSION} or later, "
            f"not {document.format_version}"
        )
    if not columns:
        raise CorruptModelError("columns is empty, but numbered features need a column before them")
    numbers = range(entry.first, entry.first + entry.count)
    valid_exclusions = sorted({number for number in entry.left_out if number in numbers})
    if entry.left_out != valid_exclusions or len(entry.left_out) == len(numbers):
        raise CorruptModelError(
            f"features.left_out must be ascending numbers from {numbers[0]} to {numbers[-1]} "
            f"that leave at least one feature, not {entry.left_out!s:.60}"
        )
    features = NumberedFeatures(NumberedNames(numbers, tuple(entry.left_out)))
    return features, NumberedNames(numbers, leading_names=columns[:1], trailing_names=columns[1:])


def _parse_derived_feature(entry: DerivedEntry) -> DerivedFeature:
    """Convert one entry of the file's key `derived`."""
    keys = np.array(entry.keys, np.int64)
    return DerivedFeature(entry.operation, tuple(entry.inputs), entry.output, keys, np.array(entry.values))
