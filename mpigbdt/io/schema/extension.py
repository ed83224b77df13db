"""Extends the schema of `model.init_model` with the roles and new categories of a job that adds rounds."""

from dataclasses import replace

from mpigbdt.config import DataSettings, ModelSettings
from mpigbdt.dataset.name_index import index_names
from mpigbdt.dataset.schema import OFFSET_ROLES, Schema, format_target_role, get_target_names
from mpigbdt.errors import InputError
from mpigbdt.io.cells.categories import build_category_indexes, sort_categories
from mpigbdt.io.cells.tokens import MissingValues
from mpigbdt.io.schema.kinds import MAX_CATEGORY_COUNT
from mpigbdt.io.schema.roles import ColumnPlan
from mpigbdt.io.schema.targets import find_positive_index
from mpigbdt.io.sources.base import TableSource
from mpigbdt.messages import format_name_list
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job


def match_targets(plan: ColumnPlan, schema: Schema, comm: Communicator) -> ColumnPlan:
    """Return `plan` with its targets in the order of the outputs of the initial model's `schema`."""
    target_names = get_target_names(plan.roles)
    expected_names = schema.targets
    if set(target_names) == set(expected_names):
        target_roles = {format_target_role(index): name for index, name in enumerate(expected_names)}
        return replace(plan, roles=plan.roles | target_roles)
    old_name_by_new = {new: old for new, old in zip(target_names, expected_names, strict=True) if new != old}
    if not set(old_name_by_new).isdisjoint(expected_names):
        raise InputError(
            f"data.target is {format_name_list(target_names)}, but the targets of model.init_model are "
            f"{format_name_list(expected_names)}: list the same columns, or put a renamed one at the index "
            "of its old name"
        )
    if len(target_names) > 1:
        log_for_job(
            comm,
            f"warning: model.init_model has no target {format_name_list([*old_name_by_new])}. By position in "
            f"data.target, the new rounds continue {format_name_list([*old_name_by_new.values()])}.",
        )
    return plan


def check_constraint_indices(settings: ModelSettings, schema: Schema, source: TableSource) -> None:
    """Raise `InputError` if an index in a constraint denotes different columns in `source` and `schema`."""
    interaction_columns = [column for group in settings.interactions for column in group]
    for key, columns in (("monotone", [*settings.monotone]), ("interactions", interaction_columns)):
        for index in (column for column in columns if isinstance(column, int)):
            name = source.names[index]
            if not -len(schema.columns) <= index < len(schema.columns) or schema.columns[index] != name:
                raise InputError(
                    f"model.{key}: column {index} is {name!r} in {source.name}, but not in the table of "
                    "model.init_model: give the column's name"
                )


def extend_schema(
    schema: Schema, source: TableSource, plan: ColumnPlan, data: DataSettings, comm: Communicator
) -> Schema:
    """Return the initial model's `schema` with this job's roles, missing tokens and new categories.

    This is collective. It raises `InputError` if the job's settings contradict the model.
    """
    _validate_roles(schema, plan)
    _validate_positive_class(schema, plan.roles["target"], data.positive)
    if data.missing is not None:
        schema = replace(schema, missing=tuple(dict.fromkeys([*(schema.missing or ()), *data.missing])))
    if schema.is_wide:
        return replace(schema, roles=plan.model_roles)
    training_names = {name.casefold() for name in schema.columns}
    if new_names := [name for name in plan.feature_names if name.casefold() not in training_names]:
        name_list = format_name_list(new_names)
        log_for_job(comm, f"warning: model.init_model has no feature {name_list}, and rounds cannot add one.")
    # The earlier trees list none of the new categories, so they continue to treat them as missing.
    new_categories = _find_new_categories(schema, source, comm)
    features = tuple(
        replace(feature, levels=feature.levels + new_categories.get(feature.name, ()))
        for feature in schema.features
    )
    for feature in features:
        if len(feature.levels) > MAX_CATEGORY_COUNT:
            raise InputError(
                f"{source.name}: column {feature.name!r} has more than {MAX_CATEGORY_COUNT:,} categories"
            )
    return replace(schema, roles=plan.model_roles, features=features)


def _validate_roles(schema: Schema, plan: ColumnPlan) -> None:
    """Raise `InputError` if `plan` lacks an offset role of `schema`, or excludes one of its features."""
    for role in OFFSET_ROLES:
        if role in schema.roles and role not in plan.roles:
            raise InputError(
                f"model.init_model has the {role} {schema.roles[role]!r}, so data.{role} is needed"
            )
    non_feature_names = [*plan.model_roles.values(), *plan.exclusion_reasons]
    feature_names = index_names(schema.feature_names)
    if required_names := [name for name in non_feature_names if name in feature_names]:
        raise InputError(
            f"model.init_model needs {format_name_list(required_names)} as a feature, "
            "which this job leaves out"
        )


def _validate_positive_class(schema: Schema, target_name: str, positive_label: str | None) -> None:
    """Raise `InputError` if `positive_label` is set and is not the positive class of every target."""
    if positive_label is None:
        return
    classes_by_target = dict(zip(schema.targets, schema.target_classes, strict=False))
    for name, classes in (classes_by_target or {target_name: schema.classes}).items():
        if find_positive_index(positive_label, classes, f"column {name!r}") != schema.positive:
            raise InputError(
                f"data.positive is {positive_label!r}, but the positive class of model.init_model is "
                f"{classes[schema.positive]!r}: leave data.positive out"
            )


def _find_new_categories(
    schema: Schema, source: TableSource, comm: Communicator
) -> dict[str, tuple[str, ...]]:
    """Return the sorted categories in `source` that `schema` lacks, by feature name.

    Ordinal features are skipped. This is collective.
    """
    # Ordinal features are skipped, because an appended level would count as the highest.
    ordinal_names = {
        feature.name for feature in schema.non_numeric_features.values() if feature.kind == "ordinal"
    }
    indexes = {
        name: index for name, index in build_category_indexes(schema).items() if name not in ordinal_names
    }
    missing_tokens = MissingValues(schema.missing).text_tokens
    source.require_columns(indexes, "the model needs")
    local_tokens: dict[str, set[str]] = {name: set() for name in indexes}
    for chunk in source.read_chunks(indexes, indexes) if indexes else ():
        for name, index in indexes.items():
            tokens = chunk.cells[name].to_text().tokens
            local_tokens[name].update(
                token for token in tokens if token not in missing_tokens and not index.find_codes(token)
            )
    rank_tokens = comm.allgather(local_tokens)
    new_categories = {}
    for name in indexes:
        new_tokens = set().union(*(tokens_by_name[name] for tokens_by_name in rank_tokens))
        new_categories[name], _ = sort_categories(sorted(new_tokens))
    return new_categories
