"""Translate `model.monotone` and `model.interactions` into arrays over the dataset's columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.types import Array, Ints
from mpigbdt.config import Column
from mpigbdt.dataset.binned import BinnedDataset
from mpigbdt.tree.records import NONE


class InteractionGroups(NamedTuple):
    """The sparse membership matrix [group, column], compressed by group and by column."""

    group_offsets: Ints  # group g has columns[group_offsets[g] : group_offsets[g + 1]]
    columns: Ints
    column_offsets: Ints  # column c is in groups[column_offsets[c] : column_offsets[c + 1]]
    groups: Ints  # ascending for each column


def make_monotone_directions(dataset: BinnedDataset, monotone: Mapping[Column, int]) -> Array:
    """Return the direction that `monotone` gives each column of `dataset`: -1, 0 or 1."""
    columns = _find_column_indexes(dataset, list(monotone))
    is_stored = columns != NONE
    directions = np.zeros(len(dataset.columns.feature_indices), np.int64)
    directions[columns[is_stored]] = np.array(list(monotone.values()), np.int64)[is_stored]
    return directions


def make_interaction_groups(dataset: BinnedDataset, interactions: list[list[Column]]) -> InteractionGroups:
    """Return the membership of the columns in the groups of `interactions`."""
    columns = _find_column_indexes(dataset, [name for group in interactions for name in group])
    groups = np.repeat(np.arange(len(interactions)), np.array([*map(len, interactions)], np.int64))
    is_stored = columns != NONE
    columns = columns[is_stored]
    groups = groups[is_stored]
    order = np.argsort(columns, kind="stable")
    column_count = len(dataset.columns.feature_indices) if interactions else 0
    return InteractionGroups(
        group_offsets=np.searchsorted(groups, np.arange(len(interactions) + 1)),
        columns=columns,
        column_offsets=np.searchsorted(columns[order], np.arange(column_count + 1)),
        groups=groups[order],
    )


def _find_column_indexes(dataset: BinnedDataset, names: Sequence[Column]) -> Array:
    """Return the column index of each named feature, or NONE where the dataset does not store it."""
    if not names:
        return np.empty(0, np.int64)
    features = dataset.columns.feature_indices
    column_by_feature = np.full(len(dataset.schema.features), NONE, np.int64)
    column_by_feature[features] = np.arange(len(features))
    return column_by_feature[[*map(dataset.schema.find_feature_index, names)]]
