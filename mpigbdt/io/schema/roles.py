"""Resolves the columns that the config names: the targets, the other roles and the candidate features."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from mpigbdt.config import ROLES, Column, Config, DataSettings
from mpigbdt.dataset.name_index import index_names
from mpigbdt.dataset.numbered_names import MAX_NAMED_COLUMNS, NumberedNames, exclude_names
from mpigbdt.dataset.schema import find_column, format_target_role, get_target_names
from mpigbdt.errors import InputError
from mpigbdt.io.cells.tokens import MissingValues, normalize_number_token, quote_token
from mpigbdt.io.formats.base import WIDE_COLUMN_COUNT
from mpigbdt.io.formats.categorical import Levels, TypedTable, merge_categorical_types, read_ordered_levels
from mpigbdt.io.formats.libsvm import LABEL_NAME, LibsvmFile
from mpigbdt.io.schema.wildcards import WildcardMatcher, has_wildcard
from mpigbdt.io.sources.base import TableSource
from mpigbdt.messages import format_count, format_name_list
from mpigbdt.objectives.registry import OBJECTIVES

_HOLDOUT_ROLES = ("split_by", "time")  # A model stores all other roles.
_ID_NAME = re.compile(r"(?i:id|index|(.*[_ .-])id)|.*[a-z](Id|ID)|ID[a-z].*")
# Each open Parquet column holds a megabyte or two of pages, so a large table is read a few columns at a time.
_MAX_SINGLE_PASS_CELLS = 2**22
_COLUMNS_PER_THREAD = 4
_MAX_PASS_COUNT = 64
_MAX_SPARSE_DENSITY = 0.25  # A denser table takes less memory as dense columns.

type _NameResolver = Callable[[str, Column], str]  # Maps a config key and a column in its value to a name.


@dataclass(frozen=True)
class ColumnPlan:
    """What the config, the column names and the declared types determine before any row is read."""

    roles: dict[str, str]  # The column name of each role.
    feature_names: Sequence[str]  # The candidates, which their values may still exclude.
    categorical_names: set[str]  # From `data.categorical`.
    numeric_names: set[str]  # From `data.numeric`.
    constrained_names: set[str]  # From `model.monotone` and `model.interactions`.
    id_names: set[str]  # The features that are named like an id, and to which no setting gives a kind.
    exclusion_reasons: dict[str, str]  # The reason why each excluded column is not a feature.
    features_per_pass: int
    is_sparse: bool  # Whether the features are stored as `SparseRows`.
    declared_categorical_names: set[str]  # The columns that have a categorical type.
    ordinal_levels: dict[str, Levels]  # The declared level order of the monotone ones among those.

    @property
    def model_roles(self) -> dict[str, str]:
        """The roles that a model stores, which omit those that only holdouts use."""
        return {role: name for role, name in self.roles.items() if role not in _HOLDOUT_ROLES}


def plan_columns(config: Config, source: TableSource, thread_count: int = 1) -> ColumnPlan:
    """Resolve the columns that `config` names in `source`, and raise `InputError` for any conflict."""
    data = config.data
    model = config.model
    column_names = index_names(source.names)

    def resolve_name(key: str, column: Column) -> str:
        return column_names[find_column(column, column_names, f"{key}: {source.format_description()}")]

    roles = _resolve_roles(data, source, resolve_name)
    matcher = WildcardMatcher(column_names)

    def resolve_patterns(key: str, columns: list[Column]) -> tuple[list[str], list[str]]:
        """Return the names that `columns` gives exactly or by index, and those that its wildcards match."""
        exact_names = []
        matched_names = []
        for column in dict.fromkeys(columns):
            if isinstance(column, int) or column.strip() in column_names or not has_wildcard(column):
                exact_names.append(resolve_name(key, column))
            else:
                matched_names += _expand_wildcard(key, column.strip(), matcher, source)
        return exact_names, matched_names

    ignored_names, ignored_matches = resolve_patterns("data.ignore", data.ignore)
    _validate_roles(roles, ignored_names, model.explicit_objective)
    if data.features:
        _reject_wide_table(source, "data.features")
    listed_names, listed_matches = resolve_patterns("data.features", data.features or [])
    categorical_names = {resolve_name("data.categorical", column) for column in data.categorical}
    numeric_names = {resolve_name("data.numeric", column) for column in data.numeric}
    if conflicting_names := categorical_names & numeric_names:
        raise InputError(f"column {min(conflicting_names)!r} is in both data.categorical and data.numeric")
    monotone_names = {resolve_name("model.monotone", column) for column in model.monotone}
    interaction_names = {
        resolve_name("model.interactions", column) for group in model.interactions for column in group
    }

    role_names = {name for role, name in roles.items() if role != "time"}  # The time is also a feature.
    ignored_names += exclude_names(ignored_matches, role_names)
    explicit_names = {*categorical_names, *numeric_names, *listed_names}
    exclusion_reasons = _find_exclusions(source, ignored_names, role_names, explicit_names)
    if data.features:
        used_names = {*role_names, *listed_names, *listed_matches, *exclusion_reasons}
        exclusion_reasons |= dict.fromkeys(exclude_names(source.names, used_names), "not in data.features")
    feature_names = exclude_names(source.names, {*role_names, *exclusion_reasons})
    is_sparse = _should_store_sparse(source, feature_names, categorical_names, data)
    id_names = set() if is_sparse else set(filter(_ID_NAME.fullmatch, feature_names))
    id_names -= categorical_names | numeric_names | monotone_names | {*roles.values()}

    typed_tables = [file for file in source.files if isinstance(file, TypedTable)]
    is_ordered_by_name = merge_categorical_types(table.categorical_types for table in typed_tables)
    declared_names = set() if model.init_model is not None else is_ordered_by_name.keys() - numeric_names
    directed_names = {
        resolve_name("model.monotone", column) for column, direction in model.monotone.items() if direction
    }
    monotone_types = {
        name: is_ordered_by_name[name]
        for name in sorted(declared_names & directed_names)
        if name in feature_names
    }
    ordinal_levels = _read_ordinal_levels(source, monotone_types, data.missing or ())
    declared_names -= monotone_types.keys() - ordinal_levels.keys()
    return ColumnPlan(
        roles=roles,
        feature_names=feature_names,
        categorical_names=categorical_names,
        numeric_names=numeric_names,
        constrained_names=monotone_names | interaction_names,
        id_names=id_names,
        exclusion_reasons=exclusion_reasons,
        features_per_pass=_choose_features_per_pass(source, len(feature_names), thread_count),
        is_sparse=is_sparse,
        declared_categorical_names=declared_names,
        ordinal_levels=ordinal_levels,
    )


def _resolve_roles(data: DataSettings, source: TableSource, resolve_name: _NameResolver) -> dict[str, str]:
    """Return the column name of each role, targets first. LibSVM files supply default roles."""
    first_file = source.files[0]
    role_columns = {role: column for role in ROLES if (column := getattr(data, role)) is not None}
    is_libsvm = isinstance(first_file, LibsvmFile)
    if is_libsvm:
        if data.target not in (0, LABEL_NAME, source.names[0]):
            raise InputError(
                f"data.target is {data.target!r}, but the target of a LibSVM file such as {first_file.path} "
                "is its label, column 0"
            )
        role_columns = first_file.roles | role_columns
    target_names = [resolve_name("data.target", column) for column in ([0] if is_libsvm else data.targets)]
    if len(set(target_names)) < len(target_names):
        [(duplicate_name, _)] = Counter(target_names).most_common(1)
        raise InputError(f"data.target lists the column {duplicate_name!r} twice")
    roles = {format_target_role(index): name for index, name in enumerate(target_names)}
    for role in ROLES[1:]:
        if role in role_columns:
            roles[role] = resolve_name(f"data.{role}", role_columns[role])
    return roles


def _expand_wildcard(key: str, pattern: str, matcher: WildcardMatcher, source: TableSource) -> list[str]:
    """Return the columns of `source` that match `pattern`, or raise `InputError` for the setting `key`."""
    _reject_wide_table(source, f"a wildcard in {key}")
    matched_names = matcher.find_matches(pattern)
    if not matched_names:
        raise InputError(
            f"{key}: {source.format_description()} has no column that matches {quote_token(pattern)}; "
            f"it has {format_name_list(source.names)}"
        )
    return matched_names


def _reject_wide_table(source: TableSource, setting: str) -> None:
    """Raise `InputError` if `source` has too many columns to list them, as `setting` requires."""
    if isinstance(source.names, NumberedNames):
        raise InputError(
            f"{source.name} has more than {MAX_NAMED_COLUMNS:,} columns, the limit for {setting}: "
            "list the unused columns by name in data.ignore"
        )


def _validate_roles(roles: dict[str, str], ignored_names: list[str], objective: str | None) -> None:
    """Raise `InputError` if a target is ignored or has another role, or a ranking objective has no group."""
    target_names = set(get_target_names(roles))
    other_uses = [(role, roles[role]) for role in ROLES[1:] if role in roles]
    other_uses += [("ignore", name) for name in ignored_names]
    for key, name in other_uses:
        if name in target_names:
            raise InputError(f"data.{key} and data.target are the same column, {name!r}")
    if objective is not None and OBJECTIVES[objective].task == "ranking" and "group" not in roles:
        raise InputError(
            f"model.objective {objective} needs data.group, or a LibSVM file with qid: or a .query file"
        )


def _find_exclusions(
    source: TableSource, ignored_names: list[str], role_names: set[str], explicit_names: set[str]
) -> dict[str, str]:
    """Return the reason for each column that is excluded whatever its values are, by name.

    A row index or a nested column stays if it is in `role_names`, or a setting lists it as a feature
    (`explicit_names`).
    """
    first_file = source.files[0]
    requested_names = role_names | explicit_names
    reasons = dict.fromkeys(ignored_names, "in data.ignore")
    reasons |= {name: "a stored row index" for name in source.index_names if name not in requested_names}
    nested_names = [
        name for name in first_file.nested_names if name not in requested_names and name not in reasons
    ]
    nested_reason = f"{format_count(len(nested_names), 'column')} with several values in a row"
    reasons |= dict.fromkeys(nested_names, nested_reason)
    for role, name in first_file.roles.items():
        if name not in role_names:
            reasons[name] = f"replaced by data.{role}"
    return reasons


def _should_store_sparse(
    source: TableSource, feature_names: Sequence[str], categorical_names: set[str], data: DataSettings
) -> bool:
    """Return whether to store the features as `SparseRows`, which a wide table requires."""
    is_zero_missing = 0 in MissingValues(data.missing).sentinel_values
    needs_zeros = is_zero_missing or any(name in feature_names for name in categorical_names)
    if isinstance(feature_names, NumberedNames):
        if needs_zeros:
            setting = "0 in data.missing" if is_zero_missing else "data.categorical"
            raise InputError(
                f"{source.name} has more than {MAX_NAMED_COLUMNS:,} columns, too many to store their zeros, "
                f"which {setting} needs"
            )
        return True
    if needs_zeros or not source.sparse_names:
        return False
    return source.entry_count < _MAX_SPARSE_DENSITY * source.row_count * len(source.sparse_names)


def _choose_features_per_pass(source: TableSource, feature_count: int, thread_count: int) -> int:
    """Return how many features to read in one pass: a few of a large columnar table, and otherwise all."""
    is_large = source.row_count * feature_count > _MAX_SINGLE_PASS_CELLS or feature_count > WIDE_COLUMN_COUNT
    if is_large and all(file.is_columnar for file in source.files):
        return max(_COLUMNS_PER_THREAD * thread_count, feature_count // _MAX_PASS_COUNT)
    return max(feature_count, 1)


def _read_ordinal_levels(
    source: TableSource, is_ordered_by_name: Mapping[str, bool], configured_missing: Collection[str]
) -> dict[str, Levels]:
    """Return the levels of the monotone columns of a categorical type, except those that can be numeric.

    Levels that are ascending numbers have the order of their values, which also covers unseen values.
    """
    ordinal_levels = {}
    missing_tokens = MissingValues(configured_missing).text_tokens
    for name, is_ordered in is_ordered_by_name.items():
        if not is_ordered:
            raise InputError(
                f"model.monotone: column {name!r} has an unordered categorical type; "
                "make the type ordered, or list the column in data.numeric"
            )
        levels = tuple(
            level for level in read_ordered_levels(source.files, name) if level not in missing_tokens
        )
        numbers = [float(number) for number in map(normalize_number_token, levels) if number]
        if len(numbers) < len(levels) or numbers != sorted(numbers):
            ordinal_levels[name] = levels
    return ordinal_levels
