"""Formats the summary of a loaded table for the user."""

from collections.abc import Iterator, Mapping, Sequence

from mpigbdt.dataset.numbered_names import exclude_names
from mpigbdt.dataset.schema import Schema
from mpigbdt.io.labels import RowCounts
from mpigbdt.io.sources.base import TableSource
from mpigbdt.messages import format_count, format_name_list

_KIND_LABELS = {"numeric": "numeric", "categorical": "categorical", "ordinal": "ordinal", "datetime": "date"}
_MAX_NAME_WIDTH = 40


def format_row_summary(title: str, source: TableSource, row_counts: RowCounts) -> Iterator[str]:
    """Yield lines that give the format of `source` and its numbers of kept and dropped rows."""
    yield f"{title}: {source.format_description()}, {format_count(row_counts.kept_count, 'row')}"
    if missing_counts := row_counts.missing_target_counts:
        line = f"  left out {format_count(missing_counts.total(), 'row')} with a missing target"
        if tokens := sorted(filter(None, missing_counts)):
            line += f", such as {format_name_list(tokens)}"
        yield line
    if row_counts.unsampled_count:
        yield f"  left out {format_count(row_counts.unsampled_count, 'row')} by data.sample_fraction"
    if row_counts.zero_weight_count:
        yield f"  left out {format_count(row_counts.zero_weight_count, 'row')} of weight 0"


def format_schema_summary(
    schema: Schema, id_names: Sequence[str], exclusion_reasons: Mapping[str, str]
) -> Iterator[str]:
    """Yield lines that list the features by kind, the excluded columns, the targets and the other roles.

    `id_names` are the features that are categorical because they are named like an id.
    """
    non_numeric_features = schema.non_numeric_features.values()
    for kind, kind_label in _KIND_LABELS.items():
        if kind == "numeric":
            names = exclude_names(schema.feature_names, {feature.name for feature in non_numeric_features})
        else:
            names = [feature.name for feature in non_numeric_features if feature.kind == kind]
        if names:
            yield f"  {format_count(len(names), f'{kind_label} column')}: {format_name_list(names, 5)}"
    if id_names:
        name_list = format_name_list(id_names)
        yield f"  {name_list}: integers named like an id are categories, unless in data.numeric"
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in exclusion_reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    for reason, excluded_names in names_by_reason.items():
        yield f"  left out {format_name_list(excluded_names)}: {reason}"
    yield _format_target_line(schema)
    if other_roles := [
        f"{role} {name!r}" for role, name in schema.roles.items() if name not in schema.targets
    ]:
        yield f"  {', '.join(other_roles)}"


def _format_target_line(schema: Schema) -> str:
    """Return the summary line that names the targets and their classes."""
    noun = "targets" if len(schema.targets) > 1 else "target"
    line = f"  {noun} {format_name_list(schema.targets)}"
    if schema.target_classes:
        positive_classes = [classes[1] for classes in schema.target_classes]
        line += f"; their positive classes are {format_name_list(positive_classes)}"
    if schema.classes:
        line += f", {len(schema.classes)} classes: {format_name_list(schema.classes)}"
    if len(schema.classes) == 2:
        line += f"; the positive one is {schema.classes[schema.positive]!r}"
    return line


def format_feature_list(schema: Schema) -> Iterator[str]:
    """Yield a line for each feature, with its kind and levels. A wide schema gives only their number."""
    features = schema.features
    if schema.is_wide:
        yield f"Features: {len(features):,}, all numeric"
        return
    name_width = min(max(len(feature.name) for feature in features), _MAX_NAME_WIDTH)
    yield "Features:"
    for feature in features:
        line = f"  {feature.name:{name_width}}  {_KIND_LABELS[feature.kind]}"
        if feature.levels:
            line += f", {format_count(len(feature.levels), 'level')}: {format_name_list(feature.levels, 4)}"
        yield line
