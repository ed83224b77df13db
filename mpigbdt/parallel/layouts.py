"""The two ways to divide a table among teams: by features and by rows."""

from collections.abc import Iterator
from copy import copy
from itertools import pairwise

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.parallel.team import Team


def partition_by_cost(costs: Array, part_count: int) -> Array:
    """Return offsets [part_count + 1] that divide `costs` [items] into ranges of about equal total."""
    cost_midpoints = np.cumsum(costs) - costs / 2
    return np.searchsorted(cost_midpoints, np.arange(part_count + 1) / part_count * costs.sum())


class Layout:
    """The assignment of a table's rows and columns to teams.

    By features, a team stores all rows of its columns. By rows, it stores its ranks' rows of all columns.
    Either way each column has one team as its owner, which searches it for splits, and each rank keeps
    the labels and scores of its slice of the rows.

    Team t owns the columns from `column_offsets[t]` to `column_offsets[t + 1]`. This team stores
    `local_columns`, for the rows of the ranks of `source_comm`.
    """

    def __init__(self, team: Team, divides_rows: bool, build_costs: Array, search_costs: Array) -> None:
        """Balance the columns by their costs [columns] of building a histogram and of searching it."""
        self.team = team
        self.comm = team.global_comm
        self.divides_rows = divides_rows and team.team_count > 1
        self.source_comm = team.comm if self.divides_rows else team.global_comm
        total_costs = build_costs + search_costs
        owner_costs = search_costs if self.divides_rows else total_costs
        self.column_offsets = partition_by_cost(owner_costs, self.comm.size)[team.rank_offsets]
        if self.divides_rows:
            self.local_columns = range(len(total_costs))
        else:
            self.local_columns = range(*self.column_offsets[team.index : team.index + 2])
        # Rank r of `source_comm` bins the columns from offset r to offset r + 1.
        self._binning_offsets = partition_by_cost(total_costs, self.source_comm.size)

    def extend_columns(self, column_count: int) -> tuple[Layout, Layout]:
        """Return the layout of `column_count` new columns alone, and that of the existing plus the new ones.

        The last team owns the new columns.
        """
        team = self.team
        stores_new_columns = self.divides_rows or team.index == team.team_count - 1
        local_count = column_count if stores_new_columns else 0
        first_binning_rank = 0 if self.divides_rows else team.rank_offsets[-2]
        binning_offsets = partition_by_cost(np.ones(column_count), self.source_comm.size - first_binning_rank)

        new_layout = copy(self)
        new_layout.column_offsets = np.append(np.zeros(team.team_count, int), column_count)
        new_layout.local_columns = range(local_count)
        new_layout._binning_offsets = np.append(np.zeros(first_binning_rank, int), binning_offsets)

        combined_layout = copy(self)
        combined_layout.column_offsets = self.column_offsets + new_layout.column_offsets
        combined_layout.local_columns = range(self.local_columns.start, self.local_columns.stop + local_count)
        return new_layout, combined_layout

    def iter_column_batches(self, columns_per_rank: int) -> Iterator[list[int]]:
        """Yield all column indices in ascending batches, with at most `columns_per_rank` per binning rank."""
        rank_columns = [range(start, stop) for start, stop in pairwise(self._binning_offsets)]
        for start in range(0, max(map(len, rank_columns)), columns_per_rank):
            stop = start + columns_per_rank
            yield [column_index for columns in rank_columns for column_index in columns[start:stop]]

    def distribute_columns(
        self, column_indices: list[int], local_slices: list[list[Array]]
    ) -> list[tuple[int, Array]]:
        """Send each column of a batch to the rank that bins it. This is collective over `source_comm`.

        `local_slices[k][t]` holds this rank's rows of column `column_indices[k]` in table t. Return the index
        and the values of each column that this rank bins, ordered by table and then by source rank.
        """
        batch_offsets = np.searchsorted(column_indices, self._binning_offsets)
        rank = self.source_comm.rank
        received_by_rank = self.source_comm.alltoall(
            [local_slices[start:stop] for start, stop in pairwise(batch_offsets)]
        )
        local_indices = column_indices[batch_offsets[rank] : batch_offsets[rank + 1]]
        received_by_column = zip(*received_by_rank, strict=True)
        columns = []
        for column_index, slices_by_rank in zip(local_indices, received_by_column, strict=True):
            slices_by_table = zip(*slices_by_rank, strict=True)
            values = np.concatenate([part for table_slices in slices_by_table for part in table_slices])
            columns.append((column_index, values))
        return columns

    def gather_row_offsets(self, local_row_count: int) -> Array:
        """Return the offsets [source ranks + 1] of each rank's rows in the team's. This is collective."""
        return np.cumsum([0, *self.source_comm.allgather(local_row_count)])

    def gather_team_rows(self, local_array: Array) -> Array:
        """Concatenate `local_array` [local rows] of all source ranks in shared memory. This is collective."""
        row_offsets = self.gather_row_offsets(len(local_array))
        rank = self.source_comm.rank
        team_array = self.team.allocate_empty((row_offsets[-1],), local_array.dtype)
        team_array[row_offsets[rank] : row_offsets[rank + 1]] = local_array
        self.team.wait_for_ranks()
        self.allgather_between_teams(team_array, row_offsets)
        return team_array

    def allgather_between_teams(self, team_array: Array, row_offsets: Array) -> None:
        """Complete the shared `team_array` [team rows] with the other teams' rows. This is collective.

        Each rank of this team must have written its rows, which start at `row_offsets` [source ranks + 1].
        """
        team = self.team
        if team.team_count > 1 and not self.divides_rows:
            team.leader_comm.allgatherv_in_place(team_array, np.diff(row_offsets[team.rank_offsets]))
            team.wait_for_ranks()
