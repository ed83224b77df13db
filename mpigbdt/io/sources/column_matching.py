"""Matches a table's columns to those of a model: by name, or by position if names are lacking."""

from collections import defaultdict
from collections.abc import Sequence

from mpigbdt.dataset.numbered_names import format_column_name
from mpigbdt.dataset.schema import Schema
from mpigbdt.errors import InputError
from mpigbdt.io.formats.base import DataFile
from mpigbdt.messages import format_name_list


def map_column_indices(names: Sequence[str], training_names: Sequence[str]) -> dict[str, int]:
    """Return the index of each of a table's `names`, and of `training_names` that differ only in case.

    `training_names` are all columns of the training table. `PRICE` matches `price` only if the table has no
    `price`, the training table had no `PRICE`, and neither has a third unmatched variant.
    """
    indices = {name: index for index, name in enumerate(names)}
    unmatched_variants: dict[str, list[str]] = defaultdict(list)
    for name in indices.keys() ^ set(training_names):
        unmatched_variants[name.casefold()].append(name)
    for variants in unmatched_variants.values():
        variant_indices = [indices[name] for name in variants if name in indices]
        if len(variants) == 2 and len(variant_indices) == 1:
            indices |= dict.fromkeys(variants, variant_indices[0])
    return indices


def match_labels(labels: Sequence[str], expected_labels: Sequence[str]) -> list[int] | None:
    """Return the index of each of `expected_labels` in `labels`, or None unless one permutes the other."""
    indices = {label: index for index, label in enumerate(labels)}
    if not len(labels) == len(indices) == len(expected_labels) or indices.keys() != set(expected_labels):
        return None
    return [indices[label] for label in expected_labels]


def is_matched_by_position(file: DataFile, schema: Schema) -> bool:
    """Return whether `file` has no header, or the training table had none and no feature name matches."""
    if not file.has_names:
        return True
    model_has_names = any(name != format_column_name(index) for index, name in enumerate(schema.columns))
    indices = map_column_indices(list(set(file.names) - set(file.index_names)), schema.columns)
    return not model_has_names and not any(feature.name in indices for feature in schema.features)


def assign_names_by_position(file: DataFile, schema: Schema) -> str:
    """Set `file.names` to the layout of the training columns that has the file's number of columns.

    Return a log line if that layout omits any column, and otherwise an empty string.
    """
    column_count = len(file.names) - len(file.index_names)
    target_names = [*schema.targets, schema.roles.get("event")]
    label_names = [*target_names, schema.roles.get("weight"), schema.roles.get("group")]
    layouts = [
        list(schema.columns),
        [name for name in schema.columns if name not in target_names],
        [name for name in schema.columns if name not in label_names],
        [feature.name for feature in schema.features],
    ]
    for layout in layouts:
        if len(layout) == column_count:
            remaining_names = iter(layout)
            file.names = ["" if name in file.index_names else next(remaining_names) for name in file.names]
            omitted_names = sorted(set(schema.columns) - set(layout))
            if not omitted_names:
                return ""
            return (
                "Columns are matched by position, as the training table's without "
                f"{format_name_list(omitted_names)}. data.columns names others."
            )
    raise InputError(
        f"{file.path} has {column_count} columns to match by position (read as {file.format_description}); "
        f"the training table had {len(schema.columns)} with its target. Name them in data.columns"
    )
