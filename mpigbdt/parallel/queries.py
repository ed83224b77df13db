"""Redistributes rows so that all rows of each ranking query are on one rank."""

from collections.abc import Callable

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.ordering import GroupBy


def build_query_exchange(query_ids: Array, row_ids: Array, comm: Communicator) -> Callable[[Array], Array]:
    """Return a function that redistributes any per-row array so that each query is contiguous on one rank.

    `query_ids` and `row_ids` have shape [local rows]. Queries are ordered by their first rows and distributed
    evenly over the ranks. Within a query, rows keep their input order. Both functions are collective.
    """
    first_row_ids = GroupBy(query_ids, comm).compute_minimum(row_ids)
    query_offsets = GroupBy(first_row_ids, comm).count_below()
    total_row_count = comm.allreduce_sum(len(query_ids))
    target_ranks = query_offsets * comm.size // max(total_row_count, 1)
    send_order = np.argsort(target_ranks, kind="stable")
    send_counts = np.bincount(target_ranks, minlength=comm.size)

    def send_rows(array: Array) -> Array:
        """Send each row of `array` to the rank of its query, and return the received rows."""
        return comm.alltoallv(array[send_order], send_counts)[0]

    receive_order = np.lexsort((send_rows(row_ids), send_rows(query_offsets)))
    return lambda array: send_rows(array)[receive_order]
