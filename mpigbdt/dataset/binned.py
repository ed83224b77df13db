"""The binned dataset, which a job builds once and all its fits share through subsets of its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.bin_edges import MAX_SINGLE_VALUE_BINS, NUMERIC, find_bin_edges
from mpigbdt.dataset.blocks import Blocks, make_blocks
from mpigbdt.dataset.dense import Bins, DenseColumns, build_dense_columns, has_multiple_codes
from mpigbdt.dataset.holdouts import RowSubset
from mpigbdt.dataset.placement import RowRedistributor
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.sizing import DatasetSize, check_memory, choose_storage, is_dense_storage_cheap
from mpigbdt.dataset.sparse import (
    FLAG_BITS,
    ColumnEntries,
    RowBins,
    SparseColumns,
    build_row_bins,
    build_sparse_columns,
    count_entries,
    extract_column_entries,
)
from mpigbdt.dataset.table import Labels, SparseRows, Table, ensure_owned_array
from mpigbdt.errors import InputError
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.layouts import Layout
from mpigbdt.parallel.team import Team, Teams

MAX_TEAM_ROWS = 2**32 - 1  # Row indices are uint32.

# These are the relative costs by which columns are assigned to teams.
_SMALL_HISTOGRAM_BINS = 64
_SMALL_HISTOGRAM_ROW_COST = 2
_LARGE_HISTOGRAM_ROW_COST = 3
_BIN_SEARCH_COST = 200


@dataclass(frozen=True)
class RowSelection:
    """The training rows or the validation rows of one fit."""

    table_index: int  # The index in `BinnedDataset.tables` of the table that has the rows.
    mask: Array | slice  # It selects the rows from this rank's slice of that table.
    local_rows: Array  # The ascending uint32 indices of those rows in the team's binned columns.
    team_rows: Array  # The same indices for all selected rows that the team holds.
    labels: Labels  # The labels of `local_rows`.
    total_row_count: int  # The number of selected rows on all ranks.


@dataclass(frozen=True)
class BinnedColumns:
    """The features as trees read them. Columns are numbered across all ranks, the dense ones first."""

    feature_indices: Array  # Each column's index among the schema's features.
    splittable_columns: Array  # The columns that have at least one possible split, in the schema's order.
    bins: Bins
    dense: DenseColumns
    blocks: Blocks
    sparse: tuple[SparseColumns, RowBins] | None
    train_row_count: int  # The number of rows of the training table that the team holds.


@dataclass(frozen=True)
class BinnedDataset:
    """One rank's view of the dataset. In `columns`, the validation table's rows follow the training rows."""

    schema: Schema
    # This rank's slices of the training table and of any validation table, without their features.
    tables: Sequence[Table]
    columns: BinnedColumns
    layout: Layout
    # For each table, the scores [outputs, local rows] of the model from which training resumes.
    init_scores: Sequence[Array] = ()
    # For each table, the features as they were read. It is empty unless a fit needs them.
    raw_features: Sequence[list[Array] | SparseRows] = ()
    allows_random_thresholds: bool = False

    def make_full_subset(self) -> RowSubset:
        """Return the subset that trains on every row of the training table."""
        return RowSubset(np.ones(len(self.tables[0]), bool))

    def select_rows(self, subset: RowSubset) -> tuple[RowSelection, RowSelection]:
        """Return the training rows and the validation rows of `subset`. This is collective."""
        train = self._select_table_rows(0, subset.train)
        if subset.valid is not None:
            return train, self._select_table_rows(0, subset.valid)
        if len(self.tables) > 1:
            return train, self._select_table_rows(1, np.ones(len(self.tables[1]), bool))
        return train, self._select_table_rows(0, np.zeros_like(subset.train))

    def _select_table_rows(self, table_index: int, mask: Array) -> RowSelection:
        """Select the rows of one table for which `mask` [local rows] is true. This is collective."""
        layout = self.layout
        selector = slice(None) if mask.all() else mask
        table_offset = table_index * self.columns.train_row_count
        start = table_offset + layout.gather_row_offsets(len(mask))[layout.source_comm.rank]
        local_rows = np.arange(start, start + len(mask), dtype=np.uint32)[selector]
        team_rows = layout.gather_team_rows(local_rows) if layout.comm.size > 1 else local_rows
        labels = self.tables[table_index].labels.take(selector)
        total_row_count = layout.comm.allreduce_sum(len(local_rows))
        return RowSelection(table_index, selector, local_rows, team_rows, labels, total_row_count)

    def copy_init_scores(self, selection: RowSelection) -> Array:
        """Return a copy of `init_scores` for the rows of `selection`, as [outputs, local rows]."""
        return np.array(self.init_scores[selection.table_index][:, selection.mask], order="C")


@dataclass(frozen=True)
class JobDataset:
    """The dataset as every rank of a job sees it, including the ranks that a small table leaves idle."""

    comm: Communicator
    teams: Teams  # The ranks that are not idle.
    binned: BinnedDataset | None  # It is None on an idle rank.
    local_row_count: int  # The length of this rank's slice of the training table, as it was read.
    redistribute: RowRedistributor  # It maps an array over that slice to the slice in `binned`.

    def make_full_subset(self) -> RowSubset:
        """Return the subset that trains on every row, as a mask over the slice that this rank read."""
        return RowSubset(np.ones(self.local_row_count, bool))


def build_dataset(
    tables: Sequence[Table],
    schema: Schema,
    settings: ResolvedSettings,
    divides_rows: bool,
    team: Team,
    tries_random_thresholds: bool = False,
) -> BinnedDataset:
    """Bin and presort the features of `tables`, and distribute them over the teams. This is collective.

    To save memory, the features are removed from `tables` as they are binned.

    Args:
        tables: This rank's slices of the training table and of any validation table.
        divides_rows: Whether the teams divide the rows. Otherwise they divide the features.
        tries_random_thresholds: Whether a trial may enable `random_thresholds`.
    """
    comm = team.global_comm
    divides_rows = divides_rows and team.team_count > 1
    train = tables[0]
    is_exact = settings.method == "exact"
    max_bins = None if is_exact else settings.max_bins
    total_row_counts = [comm.allreduce_sum(len(table)) for table in tables]
    entry_counts = comm.allreduce(count_entries(train.columns))
    category_counts = schema.get_category_counts()
    # Only the split search of dense columns draws random thresholds.
    allows_random_thresholds = settings.random_thresholds is True or (
        tries_random_thresholds and is_dense_storage_cheap(entry_counts, total_row_counts[0])
    )
    forces_dense = divides_rows or allows_random_thresholds
    dense_features, sparse_features = choose_storage(
        entry_counts, total_row_counts[0], category_counts, settings.min_samples_leaf, forces_dense
    )
    size = DatasetSize(sum(total_row_counts), len(dense_features), int(entry_counts[sparse_features].sum()))
    check_memory(size, schema, settings, divides_rows, team)

    value_dtype = None
    if is_exact:
        value_dtype = np.float32 if all(map(_is_float32_table, tables)) else np.float64
    sparse_entries = [
        extract_column_entries(table.columns, sparse_features) for table in tables if len(sparse_features)
    ]
    column_getters = [_detach_dense_columns(table, dense_features) for table in tables]

    def get_train_column(column_index: int) -> Array:
        """Return this rank's training values of a dense column."""
        return column_getters[0][column_index]()

    def pop_column(column_index: int) -> list[Array]:
        """Return each table's local values of a dense column, and release the references to them."""
        return [table_getters.pop(column_index)() for table_getters in column_getters]

    dense_category_counts = [category_counts.get(index, NUMERIC) for index in dense_features.tolist()]
    edges = find_bin_edges(get_train_column, dense_category_counts, train.row_ids, max_bins, comm, team.pool)
    build_costs, search_costs = _estimate_column_costs(edges, dense_category_counts, total_row_counts[0])
    layout = Layout(team, divides_rows, build_costs, search_costs)
    local_row_counts = [len(table) for table in tables]
    train_row_count = int(layout.gather_row_offsets(len(train))[-1])
    team_row_count = int(layout.gather_row_offsets(sum(local_row_counts))[-1])
    if team_row_count > MAX_TEAM_ROWS:
        raise InputError(
            f"data.train and data.valid put {team_row_count:,} rows on one host, and the limit is "
            f"{MAX_TEAM_ROWS:,}: use run.parallel=rows on more hosts"
        )
    bins, dense = build_dense_columns(
        pop_column, dense_category_counts, edges, train_row_count, team_row_count, value_dtype, layout
    )

    feature_indices = np.concatenate([dense_features, sparse_features])
    is_splittable = np.zeros(len(feature_indices), np.uint8)
    is_splittable[: len(dense_features)] = has_multiple_codes(bins)
    sparse = None
    if len(sparse_features):
        sparse = _build_sparse(sparse_entries, tables, len(dense_features), settings, layout)
        sparse_columns = sparse[0]
        is_splittable[sparse_columns.first_column + (sparse_columns.bin_descriptors >> FLAG_BITS)] = True
    splittable_columns = np.flatnonzero(comm.allreduce(is_splittable, "max"))
    splittable_columns = splittable_columns[np.argsort(feature_indices[splittable_columns], kind="stable")]
    blocks = make_blocks(dense, bins, splittable_columns, train_row_count, team)
    columns = BinnedColumns(feature_indices, splittable_columns, bins, dense, blocks, sparse, train_row_count)
    metadata_tables = [table.select_metadata() for table in tables]
    return BinnedDataset(
        schema, metadata_tables, columns, layout, allows_random_thresholds=allows_random_thresholds
    )


def make_group_dataset(
    dataset: BinnedDataset, tables: Sequence[Table], settings: ResolvedSettings, team: Team
) -> BinnedDataset:
    """Return `dataset`, which one team holds, for `team`, which is a group of that team's ranks.

    `tables` are this rank's slices in the group. All groups read the same dense columns. Sparse columns
    are private to the rank that searches them, so the group builds its own. This is collective over `team`.
    """
    columns = dataset.columns
    dense_count = len(columns.dense.codes)
    layout = Layout(team, False, np.ones(dense_count), np.ones(dense_count))
    if columns.sparse:
        entries = [
            extract_column_entries(table.columns, columns.feature_indices[dense_count:]) for table in tables
        ]
        columns = replace(columns, sparse=_build_sparse(entries, tables, dense_count, settings, layout))
    return replace(
        dataset, tables=[table.select_metadata() for table in tables], columns=columns, layout=layout
    )


def _build_sparse(
    table_entries: list[ColumnEntries],
    tables: Sequence[Table],
    first_column: int,
    settings: ResolvedSettings,
    layout: Layout,
) -> tuple[SparseColumns, RowBins]:
    """Return this rank's sparse columns, and empty the list `table_entries`. This is collective."""
    row_ids = layout.gather_team_rows(tables[0].row_ids)
    entry_counts = layout.comm.allreduce(np.diff(table_entries[0].column_offsets))
    max_bins = None if settings.method == "exact" else settings.max_bins
    local_row_counts = [len(table) for table in tables]
    columns = build_sparse_columns(
        table_entries, local_row_counts, entry_counts, first_column, row_ids, max_bins, layout.comm
    )
    return columns, build_row_bins(columns, len(row_ids), layout.team.pool.size)


def _is_float32_table(table: Table) -> bool:
    """Return whether all feature values of `table` are stored as float32."""
    arrays = [table.columns.values] if isinstance(table.columns, SparseRows) else table.columns
    return all(array.dtype == np.float32 for array in arrays)


def _detach_dense_columns(table: Table, feature_indices: Array) -> dict[int, Callable[[], Array]]:
    """Remove all features from `table`, and return a getter for each of `feature_indices`.

    The keys are indices into `feature_indices`. A getter returns the feature's dense values [local rows].
    """
    columns = table.columns
    table.columns = []
    if not isinstance(columns, SparseRows):
        return {
            column_index: partial(ensure_owned_array, columns[feature_index])
            for column_index, feature_index in enumerate(feature_indices)
        }
    column_offsets, rows, values = extract_column_entries(columns, feature_indices)

    def densify_column(start: int, stop: int) -> Array:
        """Return the dense column whose nonzero entries are those from `start` to `stop`."""
        column = np.zeros(len(table), values.dtype)
        column[rows[start:stop]] = values[start:stop]
        return column

    return {
        column_index: partial(densify_column, start, stop)
        for column_index, (start, stop) in enumerate(pairwise(column_offsets))
    }


def _estimate_column_costs(
    edges: list[Array], category_counts: list[int], row_count: int
) -> tuple[Array, Array]:
    """Estimate each dense column's relative costs per tree: to build its histograms, and to search them."""
    bin_counts = np.array([len(column_edges) + 1 for column_edges in edges], np.int64)
    is_numeric = np.array(category_counts) == NUMERIC
    searched_bin_counts = np.where(is_numeric, np.minimum(bin_counts, MAX_SINGLE_VALUE_BINS), bin_counts)
    row_costs = np.where(
        bin_counts > _SMALL_HISTOGRAM_BINS, _LARGE_HISTOGRAM_ROW_COST, _SMALL_HISTOGRAM_ROW_COST
    )
    return row_count * row_costs, _BIN_SEARCH_COST * searched_bin_counts
