"""The schema: the description of the training table that a model stores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, takewhile
from typing import Any, Literal

from mpigbdt.config import Column
from mpigbdt.dataset.name_index import index_names
from mpigbdt.dataset.numbered_names import NumberedNames
from mpigbdt.errors import InputError
from mpigbdt.messages import format_name_list, format_suggestion

FeatureKind = Literal["numeric", "categorical", "ordinal", "datetime"]
Library = Literal["lightgbm", "xgboost"]
OTHER_CODES_LEVEL = "other"  # In an integer-coded feature, this level takes all numbers that have no other.
OFFSET_ROLES = ("offset", "exposure")  # Prediction also needs the columns with these roles.
_MAX_QUOTED_NAME_LENGTH = 200


@dataclass(frozen=True)
class Feature:
    """One input of a model. A categorical or ordinal value is stored as its index in `levels`.

    Trees split an ordinal feature at a threshold on that index, as they split a numeric one.
    A datetime is stored as a number.
    """

    name: str
    kind: FeatureKind = "numeric"
    levels: tuple[str, ...] = ()
    is_integer_coded: bool = (
        False  # Whether the values must be numbers, which are truncated to match a level.
    )

    @property
    def has_levels(self) -> bool:
        """Whether the feature is categorical or ordinal."""
        return self.kind in ("categorical", "ordinal")


@dataclass(frozen=True)
class NumberedFeatures(Sequence[Feature]):
    """The lazy sequence of the features of a wide table, which are all numeric."""

    names: NumberedNames

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, key: Any) -> Any:
        """Return the feature at an index, or the list of features in a slice."""
        if isinstance(key, slice):
            return list(map(Feature, self.names[key]))
        return Feature(self.names[key])


@dataclass(frozen=True)
class Schema:
    """The features, columns and classes of a training table.

    `features` and `columns` are tuples unless the table is wide. Then they are lazy sequences, which
    are too long to iterate over.
    """

    features: Sequence[Feature]
    columns: Sequence[str]  # All column names in order, which also apply to a file without a header.
    # The column name for each role, such as target, weight, offset, exposure or group.
    roles: dict[str, str] = field(default_factory=dict)
    classes: tuple[str, ...] = ()  # The sorted class labels. It is empty unless the target is a label.
    positive: int = 1  # The index of the positive class, if there are two classes.
    missing: tuple[str, ...] | None = None  # The value of `data.missing`, if training set it.
    # For each date feature in which the order mattered, whether the day precedes the month.
    day_first: dict[str, bool] = field(default_factory=dict)
    # For each of multiple binary targets, its negative and its positive label.
    target_classes: tuple[tuple[str, ...], ...] = ()
    # The library that trained the model. Its files have no column names for `roles`, which are placeholders.
    imported_from: Library | None = None
    absent_is_missing: bool = False  # Whether an entry that a sparse table omits is missing, and not 0.

    @property
    def absent_value(self) -> float:
        """The value of an entry that a sparse table omits."""
        return math.nan if self.absent_is_missing else 0.0

    @property
    def targets(self) -> list[str]:
        """The names of the target columns, in order."""
        return get_target_names(self.roles)

    @property
    def is_wide(self) -> bool:
        """Whether the table has too many columns to name them individually."""
        return isinstance(self.features, NumberedFeatures)

    @cached_property
    def feature_names(self) -> Sequence[str]:
        """The names of the features, in order."""
        if isinstance(self.features, NumberedFeatures):
            return self.features.names
        return [feature.name for feature in self.features]

    @cached_property
    def non_numeric_features(self) -> dict[int, Feature]:
        """The categorical, ordinal and datetime features, by feature index."""
        if self.is_wide:
            return {}
        return {index: feature for index, feature in enumerate(self.features) if feature.kind != "numeric"}

    def drop_offset_roles(self) -> Schema:
        """Return a copy without the roles `offset` and `exposure`."""
        roles = {role: name for role, name in self.roles.items() if role not in OFFSET_ROLES}
        return replace(self, roles=roles)

    def get_category_counts(self) -> dict[int, int]:
        """Return the number of categories of each categorical feature, by feature index."""
        return {
            index: len(feature.levels)
            for index, feature in self.non_numeric_features.items()
            if feature.kind == "categorical"
        }

    @cached_property
    def _indexed_names(self) -> tuple[Sequence[str], Sequence[str]]:
        """The column names and the feature names, with lookups in constant time."""
        return index_names(self.columns), index_names(self.feature_names)

    def find_feature_index(self, column: Column) -> int:
        """Return the feature index of `column`, which is a name or a column index in the training table."""
        column_names, feature_names = self._indexed_names
        name = column_names[find_column(column, column_names, "the training table")]
        if name not in feature_names:
            raise InputError(f"column {name!r} is not a feature")
        return feature_names.index(name)


def format_target_role(target_index: int) -> str:
    """Return the role of the target with this index: `target`, `target_2`, `target_3` and so on."""
    return f"target_{target_index + 1}" if target_index else "target"


def get_target_names(roles: Mapping[str, str]) -> list[str]:
    """Return the target column names in order, from `roles`, which maps each role to a column name."""
    return [roles[role] for role in takewhile(roles.__contains__, map(format_target_role, count()))]


def find_column(column: Column, names: Sequence[str], table_name: str) -> int:
    """Return the index in `names` of `column`, which is a name or a possibly negative index.

    If there is no such column, raise an `InputError` whose message starts with `table_name`.
    """
    if isinstance(column, str):
        if column.strip() in names:
            return names.index(column.strip())
        suggestion = "" if isinstance(names, NumberedNames) else format_suggestion(column, names)
        hint = suggestion or f"; it has {format_name_list(names)}"
        raise InputError(f"{table_name} has no column {column[:_MAX_QUOTED_NAME_LENGTH]!r}{hint}")
    if -len(names) <= column < len(names):
        return column % len(names)
    hint = f'; write "{column}" in quotes for the column of that name' if str(column) in names else ""
    raise InputError(
        f"{table_name} has no column at position {column}: it has {len(names)}, counted from 0{hint}"
    )
