"""Matches a table's columns to a model of LightGBM or XGBoost, which may have no names for its features."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from mpigbdt.dataset.numbered_names import format_column_name
from mpigbdt.dataset.schema import Schema
from mpigbdt.errors import InputError
from mpigbdt.io.formats.base import DataFile
from mpigbdt.messages import format_name_list, format_suggestion

_UNNAMED_COLUMN = re.compile(r"(column_)?\d+", re.ASCII)  # pandas numbers the columns that have no name.


def has_default_names(schema: Schema) -> bool:
    """Return whether the features are `Column_0`, `Column_1`, ... or `f0`, `f1`, ..., as for an array."""
    return all(name in (f"Column_{index}", f"f{index}") for index, name in enumerate(schema.feature_names))


def is_unnamed_table(names: Sequence[str]) -> bool:
    """Return whether all column `names` are only numbers."""
    return all(map(_UNNAMED_COLUMN.fullmatch, names))


def match_imported_features(schema: Schema, names: Sequence[str], table_name: str) -> dict[str, int]:
    """Return the index in a table's column `names` of each feature of `schema`, by feature name.

    They are matched by name, or else by position if the model or the table has no names.
    """
    feature_names = schema.feature_names
    indices = _match_by_name(feature_names, names)
    is_unnamed = is_unnamed_table(names)
    if len(indices) == len(feature_names) and not (is_unnamed and has_default_names(schema)):
        return indices
    if not is_unnamed and not has_default_names(schema):
        absent_names = [name for name in feature_names if name not in indices]
        suggestion = format_suggestion(absent_names[0], set(names) - set(feature_names))
        raise InputError(
            f"{table_name} has no column {format_name_list(absent_names)}, which the model needs{suggestion}"
        )
    if len(names) != len(feature_names):
        raise InputError(
            f"{table_name} has {len(names):,} columns to match by position, as "
            f"{'it' if is_unnamed else 'the imported model'} has no names for them, but the model has "
            f"{len(feature_names):,} features. Remove the other columns, or name them in --target or --keep, "
            "or for training in data.ignore"
        )
    return {name: index for index, name in enumerate(feature_names)}


def _match_by_name(feature_names: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Return the index in `names` of each feature that it has exactly, or that only one name resembles."""
    indices_by_key = defaultdict(list)
    feature_name_set = set(feature_names)
    indices = {}
    for index, name in enumerate(names):
        if name in feature_name_set:
            indices[name] = index
        else:
            indices_by_key[_make_name_key(name)].append(index)
    for name in feature_names:
        if name not in indices and len(similar_indices := indices_by_key.pop(_make_name_key(name), [])) == 1:
            indices[name] = similar_indices[0]
    return indices


def _make_name_key(name: str) -> str:
    """Return `name` without case and padding, and with underscores for spaces, as LightGBM stores it."""
    return name.casefold().replace(" ", "_").strip("_")


def adopt_columns(schema: Schema, file: DataFile, candidates: Sequence[str], roles: dict[str, str]) -> Schema:
    """Return the imported `schema` as if it had been trained on `file`, whose columns have `roles`.

    The features are among the columns `candidates`. They keep their names only if `file` has no header.
    """
    indices = match_imported_features(schema, candidates, file.path)
    column_names = [candidates[indices[name]] for name in schema.feature_names]
    columns = [name for name in file.names if name not in file.index_names or name in roles.values()]
    if file.has_names or has_default_names(schema):
        schema = _rename_features(schema, column_names)
    else:
        feature_name_by_column = dict(zip(column_names, schema.feature_names, strict=True))
        columns = [feature_name_by_column.get(name, name) for name in columns]
    return replace(schema, columns=tuple(columns), roles=roles)


def number_default_features(schema: Schema) -> Schema:
    """Return `schema` with the names of LibSVM's indices 0, 1, ... in place of default names."""
    if schema.is_wide or not has_default_names(schema):
        return schema
    names = list(map(format_column_name, range(len(schema.features))))
    return replace(_rename_features(schema, names), columns=(schema.roles["target"], *names))


def _rename_features(schema: Schema, names: Sequence[str]) -> Schema:
    """Return `schema` with `names` as those of its features."""
    pairs = zip(schema.features, names, strict=True)
    return replace(schema, features=tuple(replace(feature, name=name) for feature, name in pairs))
