"""Lets several groups of ranks read one copy of a table in their team's shared memory."""

from collections.abc import Sequence

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Labels, SparseRows, Table, compute_offsets
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.shared_memory import allocate_shared_zeros

_ALIGNMENT_BYTES = 64


def share_table(table: Table, team_comm: Communicator, group_comm: Communicator) -> Table:
    """Copy the slices `table` of all ranks of `team_comm` into shared memory. This is collective.

    The ranks of each group divide all rows evenly, without dividing a query. Return this rank's rows as a
    member of `group_comm`, as views. The features are freed independently of the other arrays.
    """
    whole_table = table.map_metadata(lambda array: _concatenate_shared([array], team_comm)[0], [])
    rows = _get_row_slice(whole_table.labels, group_comm)
    group_table = whole_table.select_metadata(rows)
    columns = table.columns
    if isinstance(columns, SparseRows):
        row_lengths, features, values = _concatenate_shared(
            [np.diff(columns.row_offsets), columns.features, columns.values], team_comm
        )
        group_table.columns = SparseRows(compute_offsets(row_lengths), features, values, columns.width).take(
            rows
        )
    else:
        group_table.columns = [column[rows] for column in _concatenate_shared(columns, team_comm)]
    return group_table


def _get_row_slice(labels: Labels, comm: Communicator) -> slice:
    """Return this rank's part of the rows of `labels`, which begins and ends at a query's boundary."""
    row_count = len(labels)
    bounds = row_count * np.array([comm.rank, comm.rank + 1]) // comm.size
    if labels.group is not None:
        query_offsets = np.concatenate([[0], np.flatnonzero(np.diff(labels.group)) + 1, [row_count]])
        bounds = query_offsets[query_offsets.searchsorted(bounds)]
    return slice(*bounds.tolist())


def _concatenate_shared(local_arrays: Sequence[Array], comm: Communicator) -> list[Array]:
    """Concatenate each of `local_arrays` over the ranks of `comm`, in one mapping. This is collective."""
    lengths = np.array(comm.allgather([len(array) for array in local_arrays]), np.int64)  # [ranks, arrays]
    starts = lengths[: comm.rank].sum(axis=0)
    shapes = [
        (length, *array.shape[1:]) for length, array in zip(lengths.sum(axis=0), local_arrays, strict=True)
    ]
    byte_counts = [np.prod(shape) * array.itemsize for shape, array in zip(shapes, local_arrays, strict=True)]
    offsets = compute_offsets(np.array(byte_counts, np.int64) // _ALIGNMENT_BYTES + 1) * _ALIGNMENT_BYTES
    buffer = allocate_shared_zeros((int(offsets[-1]),), np.uint8, comm)
    shared_arrays = []
    for array, shape, offset, start in zip(local_arrays, shapes, offsets[:-1], starts, strict=True):
        shared_array: Array = np.ndarray(shape, array.dtype, buffer, offset)
        shared_array[start : start + len(array)] = array
        shared_arrays.append(shared_array)
    comm.allgather(None)  # No rank may read before all have written.
    return shared_arrays
