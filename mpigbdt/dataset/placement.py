"""Redistributes the rows of a table among the ranks, of which a small table leaves some idle."""

from collections.abc import Callable

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Table
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.queries import build_query_exchange

_MAX_IMBALANCE = 1.05  # Rows are moved if the largest slice exceeds the mean slice by this factor.

# A collective function that maps an array over this rank's previous rows to an array over its new rows.
type RowRedistributor = Callable[[Array], Array]


def colocate_queries(table: Table, comm: Communicator) -> Table:
    """Return `table` with its rows moved so that each query is contiguous on one rank. This is collective."""
    if table.labels.group is None:
        return table
    return table.redistribute_rows(build_query_exchange(table.labels.group, table.row_ids, comm), comm)


def distribute_rows_evenly(
    table: Table, ranks: list[int], comm: Communicator
) -> tuple[Table, RowRedistributor]:
    """Give each of `ranks`, in that order, an equal slice of the rows, without dividing a query.

    Return this rank's new table, and the function that moves other per-row arrays in the same way.
    If rows move, `table` loses its features. This is collective.
    """
    row_counts = comm.allgather(len(table))
    total_row_count = sum(row_counts)
    if (
        ranks == list(range(comm.size))
        and max(row_counts) <= _MAX_IMBALANCE * total_row_count / comm.size + 1
    ):
        return table, lambda array: array
    row_indices = np.arange(len(table))
    if (group := table.labels.group) is not None:
        # Every row takes the index of the first row of its query, and so gets the same destination.
        starts_query = group[1:] != group[:-1]
        row_indices[1:] = np.maximum.accumulate(np.where(starts_query, row_indices[1:], 0))
    row_indices += sum(row_counts[: comm.rank])
    destination_ranks = np.array(ranks)[row_indices * len(ranks) // max(total_row_count, 1)]
    send_order = slice(None) if ranks == sorted(ranks) else np.argsort(destination_ranks, kind="stable")
    send_counts = np.bincount(destination_ranks, minlength=comm.size)

    def redistribute_array(array: Array) -> Array:
        """Send each row of `array` to its destination, and return the received rows."""
        return comm.alltoallv(np.ascontiguousarray(array[send_order]), send_counts)[0]

    return table.redistribute_rows(redistribute_array, comm), redistribute_array
