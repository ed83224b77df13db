"""Convert features in any representation to the matrices that prediction takes, one block at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Features, SparseRows, count_rows
from mpigbdt.parallel.threads import ThreadPool

# The next two limit how much is converted at a time, so that it stays in the cache.
_DENSE_BLOCK_CELLS = 250_000
_SPARSE_BLOCK_ROWS = 2048
_ROW_MULTIPLE = 512  # A dense block is a multiple of the predictor's largest block.
_MIN_ROWS_FROM_COLUMNS = 4 * _ROW_MULTIPLE  # Slicing every column of a list is slow, so use larger blocks.

type BlockAccumulator = Callable[[Any, Array, int], None]  # It takes (block, results, first_row).


def apply_to_blocks(
    accumulate: BlockAccumulator,
    features: Features,
    results: Array,
    pool: ThreadPool,
    cost_per_row: int,
    convert_sparse: Callable[[SparseRows], Array | SparseRows],
) -> None:
    """Call `accumulate(block, results, first_row)` on the threads of `pool` for all rows of `features`.

    A dense block is a contiguous float matrix [rows, features]; a sparse one goes through `convert_sparse`.
    `cost_per_row` is an operation count, from which the pool chooses the number of threads.
    """

    def process_rows(row_slice: slice) -> None:
        """Accumulate the blocks of one thread's rows."""
        if isinstance(features, SparseRows):
            for start in range(row_slice.start, row_slice.stop, _SPARSE_BLOCK_ROWS):
                block = features.take(slice(start, min(start + _SPARSE_BLOCK_ROWS, row_slice.stop)))
                accumulate(convert_sparse(block), results, start)
        else:
            for start, matrix in _iterate_dense_blocks(features, row_slice):
                accumulate(matrix, results, start)

    pool.parallel_for(count_rows(features), process_rows, cost_per_row)


def to_matrix(features: Features) -> Array:
    """Return a matrix, a list of columns or sparse rows as a dense matrix [rows, features]."""
    if isinstance(features, np.ndarray):
        return features
    return features.to_dense().T if isinstance(features, SparseRows) else np.stack(features, axis=1)


def mask_invalid_codes(matrix: Array, level_counts: Mapping[int, int]) -> Array:
    """Return `matrix` [rows, features] with NaN for each code that is not the index of a level.

    `level_counts` has the number of levels by feature index. `matrix` is copied only if it must change.
    """
    feature_indexes = np.array(list(level_counts), np.int64)
    codes = matrix[:, feature_indexes]
    is_invalid = (codes < 0) | (codes >= list(level_counts.values())) | (codes > np.floor(codes))
    if not is_invalid.any():
        return matrix
    matrix = matrix.astype(np.float64)
    matrix[:, feature_indexes] = np.where(is_invalid, np.nan, codes)
    return matrix


def _iterate_dense_blocks(features: Array | list[Array], row_slice: slice) -> Iterator[tuple[int, Array]]:
    """Yield the first row index and the contiguous float matrix [rows, features] of each block."""
    if isinstance(features, list):
        input_dtypes = {column.dtype for column in features}
        feature_count = len(features)
        min_block_rows = _MIN_ROWS_FROM_COLUMNS
    else:
        input_dtypes = {features.dtype}
        feature_count = features.shape[1]
        min_block_rows = _ROW_MULTIPLE
    fits_float32 = all(np.can_cast(input_dtype, np.float32) for input_dtype in input_dtypes)
    dtype = np.float32 if fits_float32 else np.float64
    block_rows = max(min_block_rows, _DENSE_BLOCK_CELLS // _ROW_MULTIPLE // feature_count * _ROW_MULTIPLE)
    for start in range(row_slice.start, row_slice.stop, block_rows):
        block = slice(start, min(start + block_rows, row_slice.stop))
        if isinstance(features, list):
            cells = np.concatenate([column[block] for column in features], dtype=dtype)
            yield start, cells.reshape(feature_count, -1).T
        else:
            matrix = features[block]
            yield start, matrix.astype(dtype, copy=not matrix.flags.carray)
