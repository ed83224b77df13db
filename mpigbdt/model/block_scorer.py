"""Compute raw scores, for one block of rows and one tree at a time.

Every numeric split is one comparison: a row goes right unless value <= threshold. The rows pass the top
of a tree together (see `quickscorer`), and then descend one depth at a time. Each step is branch-free and
independent of the other rows' steps, so the processor overlaps them.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from mpigbdt.compiled.intrinsics import prefetch
from mpigbdt.compiled.kernel import allocating_helper, helper, inlined, kernel
from mpigbdt.compiled.types import Array, Bools, Floats, Floats2D, Ints, Ints2D, UInt32s2D
from mpigbdt.dataset.table import Reals, SparseRows
from mpigbdt.model.forest import Forest, get_level_code, is_left_category
from mpigbdt.model.quickscorer import LANE_COUNT, TreeTops, find_tree_tops, get_exit_node, route_through_top
from mpigbdt.model.tree import LEAF

_BLOCK_BYTES = 250_000  # Twice this fits the L2 cache.
_MAX_BLOCK_ROWS = 512
_COLUMN_PADDING = 16  # Cells between columns, which would otherwise compete for the same cache sets.
_TILE_ROWS = 8  # The rows that are transposed at a time.
_CACHE_LINE_BYTES = 64
_ALIGNMENT_CELLS = _CACHE_LINE_BYTES // 4  # Enough extra float32 or float64 cells to align a buffer.


class _PackedForest(NamedTuple):
    """A forest laid out for rows of one float type. A leaf is its own right child, and sends rows right.

    A block stores its rows column by column, with level codes for a categorical feature. If a value is
    missing, a second copy follows with -inf for NaN, for the splits that send missing values left.
    The first axis of `links` and `top_column_offsets` is 1 for such a block, and otherwise 0.
    """

    block_rows: int
    features: Ints  # The split features. A block stores only these.
    is_categorical: Bools  # One entry for each of `features`.
    links: Ints2D  # [2, nodes]: the offset of the node's column << 32 | its left child.
    threshold: Reals  # [nodes]: NaN at a leaf and at a categorical split.
    tops: TreeTops
    top_column_offsets: Ints2D  # [2, trees * 32]: the column offset of each of `tops.split_nodes`.
    top_thresholds: Reals  # [trees * 32]
    has_categorical_splits: Bools  # [trees]


class _StridedMatrix(NamedTuple):
    """A C- or Fortran-ordered matrix as a flat array, with strides in elements."""

    cells: Reals
    row_count: int
    row_stride: int
    column_stride: int


class _Block(NamedTuple):
    """A block of rows in the layout that `_PackedForest` describes."""

    row_count: int
    cells: Reals
    links: Ints  # One row of `_PackedForest.links`.
    top_column_offsets: Ints  # One row of `_PackedForest.top_column_offsets`.
    scratch: UInt32s2D  # [3, rows]: each row's exit mask or node, and two lists of row indexes.


class BlockScorer:
    """Adds the leaf values of a forest to raw scores. It packs the forest once for each float type."""

    def __init__(self, forest: Forest) -> None:
        self._forest = forest
        self._packed_by_dtype: dict[Any, _PackedForest] = {}

    def add_scores(self, rows: Array | SparseRows, scores: Array, first_row: int) -> None:
        """Add the trees' leaf values for `rows` to `scores` [outputs, all rows], from column `first_row`.

        `rows` is a contiguous matrix [rows, features], or sparse rows of only `Forest.used_features`.
        """
        dtype = rows.values.dtype if isinstance(rows, SparseRows) else rows.dtype
        if dtype not in self._packed_by_dtype:
            self._packed_by_dtype[dtype] = _pack_forest(self._forest, dtype)
        packed = self._packed_by_dtype[dtype]
        if isinstance(rows, SparseRows):
            _add_sparse_scores(self._forest, packed, rows, scores, first_row)
        else:
            row_stride, column_stride = (stride // rows.itemsize for stride in rows.strides)
            matrix = _StridedMatrix(rows.ravel("K"), len(rows), row_stride, column_stride)
            _add_dense_scores(self._forest, packed, matrix, scores, first_row)


def _pack_forest(forest: Forest, dtype: Any) -> _PackedForest:
    """Lay out `forest` for blocks of rows of the float type `dtype`."""
    is_split = forest.left != LEAF
    is_categorical_split = forest.bitset_offsets > 0
    features = forest.used_features
    rows_in_cache = _BLOCK_BYTES // (len(features) * dtype.itemsize)
    block_rows = min(max(rows_in_cache // LANE_COUNT, 1) * LANE_COUNT, _MAX_BLOCK_ROWS)
    columns = features.searchsorted(forest.feature)
    columns_with_missing = columns + len(features) * forest.missing_left
    column_offsets = np.stack([columns, columns_with_missing]) * (block_rows + _COLUMN_PADDING)
    left = np.where(is_split, forest.left, np.arange(len(is_split)) - 1)
    # The largest `dtype` value that is not above a threshold partitions the rows exactly as it does.
    with np.errstate(over="ignore"):
        threshold = forest.threshold.astype(dtype)
        np.nextafter(threshold, -np.inf, out=threshold, where=threshold > forest.threshold)
    threshold[~is_split | is_categorical_split] = np.nan
    tops = find_tree_tops(forest)
    top_nodes = tops.split_nodes.ravel()
    return _PackedForest(
        block_rows=block_rows,
        features=features,
        is_categorical=np.bincount(columns[is_categorical_split], minlength=len(features)) > 0,
        links=(column_offsets * is_split << 32 | left.astype(np.uint32)),
        threshold=threshold,
        tops=tops,
        top_column_offsets=column_offsets.take(top_nodes, axis=1),
        top_thresholds=threshold[top_nodes],
        has_categorical_splits=np.logical_or.reduceat(is_categorical_split, forest.tree_offsets[:-1]),
    )


@kernel
def _add_dense_scores(
    forest: Forest, packed: _PackedForest, matrix: _StridedMatrix, scores: Floats2D, first_row: int
) -> None:
    """Add the leaf values for the rows of `matrix` to `scores` [outputs, all rows], from `first_row`."""
    cell_count = 2 * packed.features.size * (packed.block_rows + _COLUMN_PADDING)
    buffer = np.empty(cell_count + _ALIGNMENT_CELLS, matrix.cells.dtype)
    cells = buffer[_find_aligned_index(buffer) :]
    scratch = np.empty((3, packed.block_rows), np.uint32)
    for start in range(0, matrix.row_count, packed.block_rows):
        row_count = min(packed.block_rows, matrix.row_count - start)
        _copy_rows(packed, matrix, start, row_count, cells)
        has_missing = _encode_columns(forest, packed, row_count, cells)
        block = _Block(
            row_count, cells, packed.links[has_missing], packed.top_column_offsets[has_missing], scratch
        )
        _score_block(forest, packed, block, scores, first_row + start)


@kernel
def _add_sparse_scores(
    forest: Forest, packed: _PackedForest, rows: SparseRows, scores: Floats2D, first_row: int
) -> None:
    """Add the leaf values for the sparse `rows` to `scores` [outputs, all rows], from `first_row`.

    The block is all zeros between uses, so the cost of filling it is proportional to the stored entries.
    """
    has_missing = 0
    for value in rows.values:
        has_missing |= np.isnan(value)
    cell_count = (1 + has_missing) * rows.width * (packed.block_rows + _COLUMN_PADDING)
    buffer = np.zeros(cell_count + _ALIGNMENT_CELLS, rows.values.dtype)
    cells = buffer[_find_aligned_index(buffer) :]
    scratch = np.empty((3, packed.block_rows), np.uint32)
    for start in range(0, rows.row_offsets.size - 1, packed.block_rows):
        row_count = min(packed.block_rows, rows.row_offsets.size - 1 - start)
        block = _Block(
            row_count, cells, packed.links[has_missing], packed.top_column_offsets[has_missing], scratch
        )
        _scatter_entries(packed, rows, start, block, has_missing, False)
        _score_block(forest, packed, block, scores, first_row + start)
        _scatter_entries(packed, rows, start, block, has_missing, True)


@inlined
def _scatter_entries(
    packed: _PackedForest, rows: SparseRows, start: int, block: _Block, has_missing: int, write_zeros: bool
) -> None:
    """Write the entries of the sparse rows from `start` into `block`, or zero those cells again."""
    stride = packed.block_rows + _COLUMN_PADDING
    for row in range(block.row_count):
        for entry in range(uint64(rows.row_offsets[start + row]), uint64(rows.row_offsets[start + row + 1])):
            cell_index = rows.features[entry] * stride + row
            value = 0 if write_zeros else rows.values[entry]
            block.cells[uint64(cell_index)] = value
            if has_missing:
                block.cells[uint64(cell_index + rows.width * stride)] = -np.inf if np.isnan(value) else value


@inlined
def _find_aligned_index(buffer: Reals) -> int:
    """Return the index of the first element of `buffer` that starts a cache line."""
    return int((-np.int64(buffer.ctypes.data) & (_CACHE_LINE_BYTES - 1)) // buffer.itemsize)


@helper
def _copy_rows(
    packed: _PackedForest, matrix: _StridedMatrix, start: int, row_count: int, cells: Reals
) -> None:
    """Copy the split features of `row_count` rows of `matrix`, from `start`, into the columns of `cells`."""
    stride = uint64(packed.block_rows + _COLUMN_PADDING)
    row_stride = uint64(matrix.row_stride)
    tiled_row_count = row_count - row_count % _TILE_ROWS if matrix.column_stride == 1 else 0
    for tile_start in range(0, tiled_row_count, _TILE_ROWS):
        source = matrix.cells[(start + tile_start) * matrix.row_stride :]
        destination = cells[tile_start:]
        for column in range(uint64(packed.features.size)):
            feature = uint64(packed.features[column])
            # Prefetch a later tile sequentially: the hardware prefetcher cannot follow so many rows at once.
            prefetch(source, uint64(_TILE_ROWS) * (uint64(2) * row_stride + feature))
            for row in range(uint64(_TILE_ROWS)):
                destination[column * stride + row] = source[feature + row * row_stride]
    source = matrix.cells[(start + tiled_row_count) * matrix.row_stride :]
    destination = cells[tiled_row_count:]
    for column in range(uint64(packed.features.size)):
        source_offset = uint64(packed.features[column] * matrix.column_stride)
        for row in range(uint64(row_count - tiled_row_count)):
            destination[column * stride + row] = source[source_offset + row * row_stride]


@helper
def _encode_columns(forest: Forest, packed: _PackedForest, row_count: int, cells: Reals) -> int:
    """Replace the level indexes in `cells` by their codes.

    If a value is missing, also write the second copy of the columns and return 1. Otherwise return 0.
    """
    stride = packed.block_rows + _COLUMN_PADDING
    has_missing = False
    for column_index in range(packed.features.size):
        column = cells[column_index * stride :]
        if packed.is_categorical[column_index]:
            for row in range(uint64(row_count)):
                column[row] = get_level_code(forest, packed.features[column_index], column[row])
        for row in range(uint64(row_count)):
            has_missing |= np.isnan(column[row])
    if not has_missing:
        return 0
    for column_index in range(packed.features.size):
        column = cells[column_index * stride :]
        column_copy = cells[(packed.features.size + column_index) * stride :]
        for row in range(uint64(row_count)):
            column_copy[row] = -np.inf if np.isnan(column[row]) else column[row]
    return 1


@helper
def _score_block(
    forest: Forest, packed: _PackedForest, block: _Block, scores: Floats2D, first_row: int
) -> None:
    """Add the leaf values of all trees for `block` to `scores` [outputs, all rows], from `first_row`."""
    if forest.leaf_width > 1:
        return _score_shared_trees(forest, packed, block, scores, first_row)
    tops = packed.tops
    exit_masks = block.scratch[0]
    for tree in range(tops.split_counts.size):
        _compute_exit_masks(packed, block, tree)
        output_scores = scores[tree % len(scores), first_row:]
        if not tops.depths[tree]:
            for row in range(uint64(block.row_count)):
                output_scores[row] += forest.value[get_exit_node(tops, tree, exit_masks[row])]
        elif packed.has_categorical_splits[tree]:
            _descend_to_leaves(forest, packed, block, tree, output_scores, True)
        else:
            _descend_to_leaves(forest, packed, block, tree, output_scores, False)


@allocating_helper
def _score_shared_trees(
    forest: Forest, packed: _PackedForest, block: _Block, scores: Floats2D, first_row: int
) -> None:
    """Do the work of `_score_block` for trees whose leaves have a value for each output.

    The sums are accumulated as [rows, outputs], which matches the layout of a leaf's values.
    """
    nodes = block.scratch[0]
    row_count = uint64(block.row_count)
    leaf_width = uint64(forest.leaf_width)
    row_scores = np.empty((block.row_count, forest.leaf_width))
    for output_index in range(forest.leaf_width):
        for row in range(block.row_count):
            row_scores[row, output_index] = scores[output_index, first_row + row]
    for tree in range(packed.tops.split_counts.size):
        _compute_exit_masks(packed, block, tree)
        for row in range(row_count):
            nodes[row] = get_exit_node(packed.tops, tree, nodes[row])
        _route_remaining_rows(forest, packed, block, True)
        for row in range(row_count):
            value_offset = nodes[row] * leaf_width
            for output in range(leaf_width):
                row_scores[row, output] += forest.value[value_offset + output]
    for output_index in range(forest.leaf_width):
        for row in range(block.row_count):
            scores[output_index, first_row + row] = row_scores[row, output_index]


@inlined
def _compute_exit_masks(packed: _PackedForest, block: _Block, tree: int) -> None:
    """Route `block` through the top of `tree`, and store each row's exit mask in `block.scratch[0]`."""
    tops = packed.tops
    exit_masks = block.scratch[0]
    split_offset = tree * tops.split_nodes.shape[1]
    split_count = tops.split_counts[tree]
    column_offsets = block.top_column_offsets[split_offset:]
    thresholds = packed.top_thresholds[split_offset:]
    for row in range(0, block.row_count, LANE_COUNT):
        route_through_top(
            block.cells[row:],
            column_offsets,
            thresholds,
            tops.right_masks[tree],
            split_count,
            exit_masks[row:],
        )


@inlined
def _descend_to_leaves(
    forest: Forest, packed: _PackedForest, block: _Block, tree: int, scores: Floats, has_categorical: bool
) -> None:
    """Route `block` from the exits of the top of `tree` to its leaves, and add their values to `scores`."""
    nodes = block.scratch[0]
    row_count = uint64(block.row_count)
    depth = packed.tops.depths[tree]
    dense_depth = packed.tops.dense_depths[tree]
    for row in range(row_count):
        exit_node = get_exit_node(packed.tops, tree, nodes[row])
        nodes[row] = _select_child(forest, packed, block, exit_node, row, has_categorical)
    for _ in range(1, min(dense_depth, depth - 1)):
        for row in range(row_count):
            nodes[row] = _select_child(forest, packed, block, nodes[row], row, has_categorical)
    if 1 < depth == dense_depth:
        for row in range(row_count):
            scores[row] += forest.value[
                _select_child(forest, packed, block, nodes[row], row, has_categorical)
            ]
        return
    if depth > 1:
        _route_remaining_rows(forest, packed, block, has_categorical)
    for row in range(row_count):
        scores[row] += forest.value[nodes[row]]


@inlined
def _route_remaining_rows(
    forest: Forest, packed: _PackedForest, block: _Block, has_categorical: bool
) -> None:
    """Advance each node in `block.scratch[0]` to a leaf, visiting only the rows that are still at a split."""
    nodes = block.scratch[0]
    active_rows = block.scratch[1]
    next_active_rows = block.scratch[2]
    active_count = uint64(0)
    for row in range(uint64(block.row_count)):
        active_rows[active_count] = row
        active_count += uint64(_is_split(block, nodes[row]))
    while active_count:
        previous_count = active_count
        active_count = uint64(0)
        for index in range(previous_count):
            row = active_rows[index]
            next_active_rows[active_count] = row
            node = _select_child(forest, packed, block, nodes[row], row, has_categorical)
            nodes[row] = node
            active_count += uint64(_is_split(block, node))
        active_rows, next_active_rows = next_active_rows, active_rows


@inlined
def _is_split(block: _Block, node: int) -> bool:
    """Return whether `node` is not its own right child. If node 0 is a leaf, its link is 2**32 - 1."""
    return np.uint32(block.links[node] + 1) != node


@inlined
def _select_child(
    forest: Forest, packed: _PackedForest, block: _Block, node: int, row: int, has_categorical: bool
) -> Any:
    """Return the child of `node` that `row` goes to, or `node` itself if it is a leaf."""
    link = uint64(block.links[node])
    value = block.cells[(link >> uint64(32)) + uint64(row)]
    goes_right = not value <= packed.threshold[node]
    if has_categorical:
        goes_right &= not is_left_category(forest, node, int(value) if forest.bitset_offsets[node] else 0)
    return np.uint32(np.uint32(link) + np.uint32(goes_right))
