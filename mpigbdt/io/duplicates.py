"""Finds the rows that are copies of each other, which holdouts and folds keep on one side.

Equal rows in a table of a few discrete features are independent observations, and new data will contain
them too. So rows count as copies only where they are unlikely to be equal by chance.
"""

import math

import numpy as np

from mpigbdt.compiled.arithmetic import log, to_bits
from mpigbdt.compiled.hashing import draw_uniforms, hash_item
from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Array, FeatureValues, Ints
from mpigbdt.dataset.table import SparseRows, Table, ensure_owned_array, take_rows
from mpigbdt.io.hashes import count_distinct
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.ordering import GroupBy

# Part of the data hash where `Table.split_by` groups copies. Checkpoints without it split single rows.
DUPLICATES_TAG = "-duplicates"

_MIN_DISTINCT_ROWS = 20
_MAX_MEAN_COPY_COUNT = 10
_MAX_CHANCE_MATCH_RATE = 0.05  # The fraction of distinct rows whose features may match another row's.
_MAX_GROUP_FRACTION = 0.2  # Of all rows. A larger group of equal rows would not fit in one fold.
_SAMPLE_ROW_COUNT = 1_000


def find_duplicate_groups(table: Table, comm: Communicator) -> Array | None:
    """Return for each row the id of the first row with the same features and labels.

    The result is None if the table has no copies, or if its groups or times already keep them together.
    This is collective.
    """
    labels = table.labels
    if any(column is not None for column in (labels.group, table.split_by, table.time)):
        return None
    feature_hashes = _hash_features(table)
    row_hashes = feature_hashes.copy()
    for index, column in enumerate([labels.event, labels.offset, *np.atleast_2d(labels.target.T)]):
        if column is not None:
            _add_column_hashes(-1 - index, ensure_owned_array(column), row_hashes)
    row_count = comm.allreduce_sum(len(table))
    distinct_count = count_distinct(row_hashes, comm)
    if not max(_MIN_DISTINCT_ROWS, row_count / _MAX_MEAN_COPY_COUNT) <= distinct_count < row_count:
        return None
    # Equal features with different labels are evidence of matches by chance.
    if count_distinct(feature_hashes, comm) < (1 - _MAX_CHANCE_MATCH_RATE) * distinct_count:
        return None
    first_ids = GroupBy(row_hashes, comm).compute_minimum(table.row_ids)
    is_sampled = draw_uniforms(0, table.row_ids) * distinct_count < _SAMPLE_ROW_COUNT
    log_probability = _estimate_log_match_probability(table, is_sampled & (first_ids == table.row_ids), comm)
    if log_probability > log(_MAX_CHANCE_MATCH_RATE / distinct_count):
        return None
    group_sizes = row_count - GroupBy(first_ids, comm).count_below() - GroupBy(-first_ids, comm).count_below()
    return np.where(group_sizes <= _MAX_GROUP_FRACTION * row_count, first_ids, table.row_ids)


def _estimate_log_match_probability(table: Table, mask: Array, comm: Communicator) -> float:
    """Return the log probability that two rows in `mask` would be equal if the features were independent.

    This is collective.
    """
    sample = take_rows(table.columns, mask)
    entries = SparseRows.from_columns(sample) if isinstance(sample, list) else sample
    assert isinstance(entries, SparseRows)
    features = comm.allgatherv(entries.features.astype(np.int64))[0]
    values, value_codes = np.unique(
        comm.allgatherv(entries.values.astype(np.float64))[0], return_inverse=True
    )
    cells, cell_counts = np.unique(features * len(values) + value_codes, return_counts=True)
    _, feature_indices = np.unique(cells // max(len(values), 1), return_inverse=True)
    sample_size = comm.allreduce_sum(np.count_nonzero(mask))
    zero_counts = sample_size - np.bincount(feature_indices, cell_counts)
    match_counts = np.bincount(feature_indices, cell_counts**2) + zero_counts**2
    return math.fsum(log(match_counts / sample_size**2))


def _hash_features(table: Table) -> Array:
    """Return a hash of each row's features. Zeros add nothing, so sparse and dense tables agree."""
    hashes = np.zeros(len(table), np.int64)
    if isinstance(table.columns, SparseRows):
        _add_entry_hashes(table.columns, hashes)
    else:
        for index, column in enumerate(table.columns):
            _add_column_hashes(index, ensure_owned_array(column), hashes)
    return hashes


@inlined
def _hash_cell(column_index: int, cell: float) -> int:
    """Return a hash of a cell's column and value, which is 0 for a zero. All NaNs hash alike."""
    value = np.float64(cell)
    return hash_item(hash_item(0, column_index), to_bits(value) if value == value else -1) * (value != 0)


@kernel
def _add_column_hashes(column_index: int, values: FeatureValues, hashes: Ints) -> None:
    """Add the cell hash of each of `values` [rows] to `hashes` [rows]."""
    for row in range(values.size):
        hashes[row] += _hash_cell(column_index, values[row])


@kernel
def _add_entry_hashes(rows: SparseRows, hashes: Ints) -> None:
    """Add the cell hashes of each row's entries to `hashes` [rows]."""
    for row in range(hashes.size):
        for entry in range(rows.row_offsets[row], rows.row_offsets[row + 1]):
            hashes[row] += _hash_cell(rows.features[entry], rows.values[entry])
