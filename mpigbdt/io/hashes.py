"""Hashes of tokens and of whole tables, which do not depend on how rows are distributed over ranks."""

import hashlib
import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from mpigbdt.compiled.arithmetic import to_bits
from mpigbdt.compiled.hashing import derive_key, hash_item
from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Array, FeatureValues, Ints
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import SparseRows, Table, ensure_owned_array
from mpigbdt.io.formats.streams import TextBytes
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

_FINGERPRINT_LENGTH = 24  # In hexadecimal digits.
_ID_SHIFT_BITS = 11  # The remaining 53 bits of an int64 id fit in a float64 exactly.


@kernel
def _hash_byte_strings(text: TextBytes, lengths: Ints) -> Ints:
    """Return a hash [strings] of each string in `text`, which concatenates strings of `lengths` bytes."""
    hashes = np.empty(lengths.size, np.int64)
    start = 0
    for string_index in range(lengths.size):
        state = 0
        for offset in range(start, start + lengths[string_index]):
            state = hash_item(state, text[offset])
        hashes[string_index] = state
        start += lengths[string_index]
    return hashes


@inlined
def _hash_cell(column_key: int, cell: float, row_id: int) -> int:
    """Return a hash of a cell's column, value and row. All NaNs hash alike."""
    value = np.float64(cell) + 0.0  # The addition converts -0.0 to 0.0.
    return hash_item(column_key ^ (to_bits(value) if value == value else -1), row_id)


@kernel
def _hash_column(column_key: int, values: FeatureValues, row_ids: Ints, includes_zeros: bool) -> int:
    """Return the wrapping sum of the cell hashes of `values` [rows]; zeros count only if `includes_zeros`."""
    hash_sum = 0
    for row in range(values.size):
        hash_sum += _hash_cell(column_key, values[row], row_ids[row]) * (includes_zeros | (values[row] != 0))
    return hash_sum


@kernel
def _hash_sparse_rows(rows: SparseRows, row_ids: Ints) -> int:
    """Return the wrapping sum of the cell hashes of all entries of `rows`, whose ids are `row_ids` [rows]."""
    hash_sum = 0
    for row in range(row_ids.size):
        for entry in range(rows.row_offsets[row], rows.row_offsets[row + 1]):
            hash_sum += _hash_cell(hash_item(0, rows.features[entry]), rows.values[entry], row_ids[row])
    return hash_sum


def hash_tokens(tokens: Sequence[str]) -> Array:
    """Return an int64 hash [tokens] of each token's UTF-8 encoding."""
    encoded_tokens = [token.encode(errors="replace") for token in tokens]
    lengths = np.fromiter(map(len, encoded_tokens), np.int64, len(encoded_tokens))
    return _hash_byte_strings(np.frombuffer(b"".join(encoded_tokens), np.uint8), lengths)


def count_distinct(hashes: Array, comm: Communicator) -> int:
    """Return the number of distinct int64 `hashes` over all ranks. This is collective.

    Each rank receives and counts one range of hash values.
    """
    hashes = np.sort(hashes)
    range_starts = np.array([-(2**63) + 2**64 * rank // comm.size for rank in range(comm.size)], np.int64)
    send_counts = np.diff(np.searchsorted(hashes, range_starts), append=len(hashes))
    received_hashes = np.sort(comm.alltoallv(hashes, send_counts)[0])
    duplicate_count = int((received_hashes[1:] == received_hashes[:-1]).sum())
    return comm.allreduce_sum(len(received_hashes) - duplicate_count)


def compute_fingerprint(table: Table, schema: Schema, comm: Communicator, pool: ThreadPool) -> str:
    """Return a hash of every value with its row and column, and of the levels and classes in `schema`.

    Features that are zero contribute nothing, so the sparse and the dense form of a table have the same
    fingerprint. This is collective.
    """
    row_ids = table.row_ids
    if isinstance(table.columns, SparseRows):
        feature_hashes = [_hash_sparse_rows(table.columns, row_ids)]
    else:
        keyed_columns = [(derive_key(0, index), column) for index, column in enumerate(table.columns)]
        feature_hashes = _hash_keyed_columns(keyed_columns, row_ids, pool, includes_zeros=False)
    local_hashes = [
        *hash_columns_by_index(get_non_feature_columns(table), 0, row_ids, pool),
        np.sum(feature_hashes, dtype=np.int64),
    ]
    features = schema.non_numeric_features
    levels = {index: feature.levels for index, feature in features.items() if feature.levels}
    digest = allreduce_digest(local_hashes, [len(schema.features), levels, schema.classes], comm)
    return digest[:_FINGERPRINT_LENGTH]


def get_non_feature_columns(table: Table) -> list[Array | None]:
    """Return the float columns [rows] of the targets and the other roles, with None for an absent role."""
    labels = table.labels
    id_columns = [
        None if ids is None else (ids >> _ID_SHIFT_BITS).astype(float)
        for ids in (labels.group, table.split_by)
    ]
    targets = np.ascontiguousarray(np.atleast_2d(labels.target.T))
    # An absent event column gets no entry, so that such tables keep the fingerprints of earlier releases.
    events = [] if labels.event is None else [labels.event]
    return [*targets, labels.weight, labels.offset, table.time, *id_columns, *events]


def hash_columns_by_index(
    columns: Sequence[Array | None], first_index: int, row_ids: Array, pool: ThreadPool
) -> list[int]:
    """Return a hash of this rank's rows of each column, zeros included. A column that is None gives 0.

    Each hash is keyed by the column's index, counted from `first_index`.
    """
    keys = hash_tokens([f"column {first_index + index}" for index in range(len(columns))]).tolist()
    return _hash_keyed_columns(list(zip(keys, columns, strict=True)), row_ids, pool, includes_zeros=True)


def _hash_keyed_columns(
    keyed_columns: Sequence[tuple[int, Array | None]], row_ids: Array, pool: ThreadPool, includes_zeros: bool
) -> list[int]:
    """Return the hash of each (key, column) pair, computed in parallel. A column that is None gives 0."""

    def hash_slice(column_slice: slice) -> list[int]:
        return [
            0 if column is None else _hash_column(key, ensure_owned_array(column), row_ids, includes_zeros)
            for key, column in keyed_columns[column_slice]
        ]

    return [*chain(*pool.parallel_for(len(keyed_columns), hash_slice, len(row_ids)))]


def allreduce_digest(local_hashes: list[Any], metadata: list[Any], comm: Communicator) -> str:
    """Return the SHA-256 hex digest of `local_hashes` summed over ranks, and of the JSON of `metadata`.

    This is collective.
    """
    global_hashes = comm.allreduce(np.array(local_hashes, np.int64)).tolist()
    return hashlib.sha256(json.dumps([global_hashes, metadata]).encode()).hexdigest()
