"""Chooses the rows of `data.sample_fraction` by a hash, whatever the format and the number of ranks."""

from collections.abc import Iterator, Mapping

import numpy as np

from mpigbdt.compiled.hashing import draw_uniforms
from mpigbdt.compiled.types import Array
from mpigbdt.io.cells.parser import hash_ids
from mpigbdt.io.sources.base import TableSource
from mpigbdt.parallel.communicator import Communicator

_HASH_KEY = 0x5A3D1E0F7C29B468  # It makes the sample independent of holdouts, which hash the same ids.
_ROWS_PER_BLOCK = 2**16


def draw_row_sample(
    source: TableSource, roles: Mapping[str, str], fraction: float, comm: Communicator
) -> Array | None:
    """Return the ascending indices of the sampled rows among those that this rank reads, or None for all.

    A `split_by` group, or else a query, is sampled as a whole. This is collective.
    """
    if fraction == 1:
        return None
    if id_name := roles.get("split_by") or roles.get("group"):
        masks = _iter_group_masks(source, id_name, fraction)
    else:
        masks = _iter_row_masks(source, roles["target"], fraction, comm)
    index_blocks = [np.empty(0, np.int64)]
    start = 0
    for mask in masks:
        index_blocks.append(start + np.flatnonzero(mask))
        start += len(mask)
    return np.concatenate(index_blocks)


def _iter_group_masks(source: TableSource, id_name: str, fraction: float) -> Iterator[Array]:
    """Yield the sample's mask for each chunk of this rank's rows, from the ids in column `id_name`."""
    for chunk in source.read_chunks([id_name], [id_name]):
        ids = chunk.cells[id_name].to_text()
        # A row without an id stays in the sample, so that it is dropped or rejected as in the full table.
        yield (draw_uniforms(_HASH_KEY, hash_ids(ids)) < fraction) | ids.match_tokens({""})


def _iter_row_masks(
    source: TableSource, target_name: str, fraction: float, comm: Communicator
) -> Iterator[Array]:
    """Yield the sample's mask for each block of this rank's rows, from their indices. This is collective."""
    # `source.local_rows` is approximate for text, in which it counts lines.
    row_count = sum(chunk.row_count for chunk in source.read_chunks([target_name], ()))
    first_row = sum(comm.allgather(row_count)[: comm.rank])
    stop = first_row + row_count
    for start in range(first_row, stop, _ROWS_PER_BLOCK):
        yield draw_uniforms(_HASH_KEY, np.arange(start, min(start + _ROWS_PER_BLOCK, stop))) < fraction
