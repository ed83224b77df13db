"""Chooses the layout and the column storage of a job, and estimates its memory."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.schema import Schema
from mpigbdt.parallel.memory import check_memory_limit
from mpigbdt.parallel.team import Team

# From this many rows per feature and histogram of a tree, summing the histograms over the teams costs
# less than every team visiting every row.
_MIN_ROWS_PER_HISTOGRAM = {"hist": 80, "exact": 320}
_MAX_HISTOGRAM_COUNT = 1024  # However deep its trees are, a very tall table needs the memory of all hosts.
_MAX_COUNTED_DEPTH = 32
_MAX_UINT8_BINS = 255

MAX_SPARSE_DENSITY = 0.3  # The maximum fraction of nonzero values in a sparse column.
MIN_SPARSE_COLUMNS = 8  # Fewer sparse columns do not justify a separate split search.
# A sparse table whose cell count exceeds both of these limits is never stored densely.
_MAX_CELLS_PER_ENTRY = 10
_SMALL_TABLE_CELLS = 2**27

_BYTES_PER_SPARSE_ENTRY = 20
_BYTES_PER_EXACT_CELL = 12
_BYTES_PER_UINT16_CELL = 4
_BYTES_PER_UINT8_CELL = 2
_SHARED_BYTES_PER_ROW = 28  # A team stores three row indices, a gradient and a hessian.
_LABEL_BYTES_PER_ROW = 20  # A rank stores the label, the row id and a row index.
_BYTES_PER_FLOAT = 8


class DatasetSize(NamedTuple):
    """The dimensions of the data that a job stores, over all ranks and tables."""

    row_count: int
    dense_column_count: int
    sparse_entry_count: int = 0


def choose_storage(
    entry_counts: Array,
    row_count: int,
    categorical_features: Collection[int],
    min_samples_leaf: int,
    forces_dense: bool,
) -> tuple[Array, Array]:
    """Return the indices of the features to store densely, and of those to store sparsely.

    `entry_counts` [features] counts the nonzero values. A numeric feature with fewer than
    `min_samples_leaf` of them cannot be split, and is in neither result. With `forces_dense`, no feature
    is sparse.
    """
    is_numeric = np.ones(len(entry_counts), bool)
    is_numeric[list(categorical_features)] = False
    is_stored = ~is_numeric | (entry_counts >= min_samples_leaf)
    is_sparse = is_stored & is_numeric & (entry_counts <= MAX_SPARSE_DENSITY * row_count)
    if forces_dense or np.count_nonzero(is_sparse) < MIN_SPARSE_COLUMNS:
        is_sparse[:] = False
    return np.flatnonzero(is_stored & ~is_sparse), np.flatnonzero(is_sparse)


def is_dense_storage_cheap(entry_counts: Array, row_count: int) -> bool:
    """Return whether a table with `entry_counts` [features] nonzero values has few zeros to store."""
    return row_count * len(entry_counts) <= _MAX_CELLS_PER_ENTRY * int(entry_counts.sum())


def choose_layout(
    requested_layout: str | None,
    settings: ResolvedSettings,
    row_count: int,
    schema: Schema,
    team_count: int,
    entry_count: int | None = None,
) -> str:
    """Return whether the teams should divide the table by "rows" or by "features".

    Args:
        requested_layout: The layout that `run.parallel` sets, or None to choose by cost.
        row_count: The number of training rows on all ranks.
        entry_count: The number of nonzero values of a table that was read as sparse, or else None.
    """
    feature_count = len(schema.features)
    if entry_count is not None:
        max_cell_count = max(_MAX_CELLS_PER_ENTRY * entry_count, _SMALL_TABLE_CELLS)
        if row_count * feature_count > max_cell_count:
            return "features"  # A division by rows would store the zeros and send every bin.
    if requested_layout is not None:
        return requested_layout
    if team_count == 1:
        return "features"
    depth = min(settings.max_depth or _MAX_COUNTED_DEPTH, _MAX_COUNTED_DEPTH)
    sibling_pair_count = 2**depth // 2  # One histogram is built for each pair of siblings.
    histogram_count = min(sibling_pair_count, settings.max_leaves or sibling_pair_count, _MAX_HISTOGRAM_COUNT)
    # A feature with many categories counts as several features.
    effective_feature_count = feature_count + sum(
        max(category_count // _MAX_UINT8_BINS - 1, 0)
        for category_count in schema.get_category_counts().values()
    )
    min_row_count = _MIN_ROWS_PER_HISTOGRAM[settings.method] * histogram_count * effective_feature_count
    return "rows" if row_count >= min_row_count or feature_count < team_count else "features"


def estimate_bytes_per_rank(
    size: DatasetSize,
    schema: Schema,
    settings: ResolvedSettings,
    divides_rows: bool,
    team_count: int,
    rank_count: int,
) -> int:
    """Estimate the mean bytes per rank that training on float32 values needs."""
    return sum(estimate_job_bytes(size, schema, settings, divides_rows, team_count)) // rank_count


def estimate_job_bytes(
    size: DatasetSize, schema: Schema, settings: ResolvedSettings, divides_rows: bool, team_count: int
) -> tuple[int, int]:
    """Estimate the bytes that all teams hold in shared memory, and those that all ranks hold privately."""
    max_category_count = max(schema.get_category_counts().values(), default=0)
    if settings.method == "exact":
        bytes_per_cell = _BYTES_PER_EXACT_CELL
    elif max(settings.max_bins, max_category_count) > _MAX_UINT8_BINS:
        bytes_per_cell = _BYTES_PER_UINT16_CELL
    else:
        bytes_per_cell = _BYTES_PER_UINT8_CELL
    copies_per_row = 1 if divides_rows else team_count
    shared_row_bytes = size.dense_column_count * bytes_per_cell + _SHARED_BYTES_PER_ROW * copies_per_row
    shared_bytes = size.row_count * shared_row_bytes + size.sparse_entry_count * _BYTES_PER_SPARSE_ENTRY

    is_multiclass = len(schema.classes) > 2
    output_count = len(schema.classes) if is_multiclass else len(schema.targets) * np.size(settings.alpha)
    floats_per_output = 1  # Every output has a score.
    if output_count > 1:
        floats_per_output += 2  # Multiple outputs also store their gradients and hessians.
    if len(schema.targets) > 1:
        floats_per_output += 4  # Multiple targets also store per-target copies of the labels.
    private_row_bytes = _LABEL_BYTES_PER_ROW + _BYTES_PER_FLOAT * output_count * floats_per_output
    return shared_bytes, size.row_count * private_row_bytes


def check_memory(
    size: DatasetSize, schema: Schema, settings: ResolvedSettings, divides_rows: bool, team: Team
) -> None:
    """Check the estimated memory of training against the memory of every host. This is collective."""
    comm = team.global_comm
    byte_count = estimate_bytes_per_rank(size, schema, settings, divides_rows, team.team_count, comm.size)
    description = (
        f"{settings.method} training on {size.row_count:,} rows and {len(schema.features):,} features"
    )
    check_memory_limit(byte_count, description, comm)
