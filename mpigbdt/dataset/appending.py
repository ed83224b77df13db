"""Appends numeric columns to a binned dataset, without binning or sorting the existing columns again."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.bin_edges import NUMERIC, find_bin_edges
from mpigbdt.dataset.binned import BinnedColumns, BinnedDataset
from mpigbdt.dataset.blocks import make_blocks
from mpigbdt.dataset.dense import Bins, DenseColumns, build_dense_columns, has_multiple_codes
from mpigbdt.dataset.schema import Schema
from mpigbdt.parallel.team import Team


def append_columns(
    dataset: BinnedDataset, schema: Schema, values: Sequence[Sequence[Array]], settings: ResolvedSettings
) -> BinnedDataset:
    """Return a copy of `dataset` with additional numeric columns. This is collective.

    The new columns follow the existing dense columns, and the last team owns them.

    Args:
        schema: The schema of the result, whose last features are the new columns.
        values: The float32 values of the new columns, as [column][table][local row].
    """
    existing = dataset.columns
    team = dataset.layout.team
    new_count = len(values)
    new_columns_layout, layout = dataset.layout.extend_columns(new_count)
    category_counts = [NUMERIC] * new_count
    max_bins: int | None = settings.max_bins
    value_dtype = None
    if existing.bins.is_exact:
        max_bins = None
        value_dtype = np.float64 if existing.dense.float64_values.shape[1] else np.float32
    row_ids = dataset.tables[0].row_ids
    edges = find_bin_edges(
        lambda column_index: values[column_index][0],
        category_counts,
        row_ids,
        max_bins,
        layout.comm,
        team.pool,
    )
    train_row_count = existing.train_row_count
    team_row_count = existing.dense.codes.shape[1]
    new_bins, new_dense = build_dense_columns(
        values.__getitem__,
        category_counts,
        edges,
        train_row_count,
        team_row_count,
        value_dtype,
        new_columns_layout,
    )
    bins = _concatenate_bins(existing.bins, new_bins)
    dense = _concatenate_dense_columns(existing.dense, new_dense, team)

    first_new_column = len(existing.bins.has_mixed_bins)
    new_feature_indices = np.arange(new_count) + len(dataset.schema.features)
    feature_indices = np.insert(existing.feature_indices, first_new_column, new_feature_indices)
    # The sparse columns follow the dense columns, so their indices shift.
    is_sparse = existing.splittable_columns >= first_new_column
    splittable_columns = np.append(
        np.where(is_sparse, existing.splittable_columns + new_count, existing.splittable_columns),
        first_new_column + np.flatnonzero(has_multiple_codes(new_bins)),
    )
    sparse = None
    if existing.sparse:
        sparse_columns, row_bins = existing.sparse
        sparse = (sparse_columns._replace(first_column=sparse_columns.first_column + new_count), row_bins)
    blocks = make_blocks(dense, bins, splittable_columns, train_row_count, team)
    columns = BinnedColumns(feature_indices, splittable_columns, bins, dense, blocks, sparse, train_row_count)
    return replace(dataset, schema=schema, columns=columns, layout=layout)


def _concatenate_bins(leading: Bins, trailing: Bins) -> Bins:
    """Return the bins of the columns of `leading` followed by the columns of `trailing`."""
    code_count = leading.code_offsets[-1]
    trailing = trailing._replace(
        code_offsets=trailing.code_offsets + code_count,
        cumulative_value_counts=trailing.cumulative_value_counts
        + leading.cumulative_value_counts[code_count],
    )
    # These three arrays have a final element beyond the last column, which `trailing` now supplies.
    leading = leading._replace(
        code_offsets=leading.code_offsets[:-1],
        min_values=leading.min_values[:code_count],
        cumulative_value_counts=leading.cumulative_value_counts[:code_count],
    )
    array_pairs = zip(leading[1:], trailing[1:], strict=True)
    return Bins(leading.is_exact, *map(np.concatenate, array_pairs))


def _concatenate_dense_columns(leading: DenseColumns, trailing: DenseColumns, team: Team) -> DenseColumns:
    """Copy the columns of `leading` and then `trailing` into new shared memory. This is collective."""

    def concatenate_shared(leading_array: Array, trailing_array: Array) -> Array:
        """Concatenate two arrays along their first axis, in the team's shared memory."""
        shape = (len(leading_array) + len(trailing_array), *leading_array.shape[1:])
        result = team.allocate_empty(shape, np.result_type(leading_array, trailing_array))
        if team.comm.is_master:
            np.concatenate([leading_array, trailing_array], out=result)
        return result

    leading = leading._replace(sorted_row_offsets=leading.sorted_row_offsets[:-1])
    arrays = list(map(concatenate_shared, leading[2:], trailing[2:], strict=True))
    team.wait_for_ranks()
    return DenseColumns(leading.first_column, max(leading.max_code_count, trailing.max_code_count), *arrays)
