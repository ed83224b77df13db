"""Compute the raw scores of many trees from row sets, which have one bit for each of 512 rows.

For a block of rows, each distinct threshold and each level gets the set of the rows that it selects. A split
then divides the set of its node with two vector operations, whatever the type of its feature. The sets of the
leaves give each row's leaf index, bit by bit. The first step is costly, and pays off only with many trees.

The thresholds of a numeric feature divide its values into buckets, and one more has the missing values.
A categorical feature has a bucket for each code. A bucket's set has its own rows and, if it lies below a
threshold, those of all lower buckets.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.extending import intrinsic

from mpigbdt.compiled.intrinsics import allocate_aligned, emit_broadcast, emit_element_address
from mpigbdt.compiled.kernel import helper, kernel
from mpigbdt.compiled.types import Array, ArraySpec, Floats, Floats2D, Ints, UInt32s, UInt32s2D
from mpigbdt.compiled.vectors import VECTOR_WIDTH, Vector
from mpigbdt.dataset.table import compute_offsets
from mpigbdt.model.forest import Forest, concatenate_categories, get_level_code
from mpigbdt.model.tree import LEAF, Tree

# A set is _SET_WORDS uint16. Row r is bit r // _SET_WORDS of word r % _SET_WORDS.
_WORD_BITS = 16
_SET_WORDS = 32
_BLOCK_ROWS = _WORD_BITS * _SET_WORDS
_SET_VECTOR = ir.VectorType(ir.IntType(64), VECTOR_WIDTH)
_WORD_VECTOR = ir.VectorType(ir.IntType(_WORD_BITS), _SET_WORDS)
_EMPTY = 0  # This is the index of a bucket without rows, and of its set.
# With fewer or larger trees, routing each row separately is faster.
_MIN_TREES_PER_FEATURE = 8
_MAX_MEAN_NODES = 1024
_MAX_TREE_NODES = 4096

# These are the columns of `_SetForest.splits`.
_SLOT, _LEFT_SLOT, _RIGHT_SLOT, _BUCKET, _MISSING_BUCKET, _LEVEL_START, _LEVEL_STOP = range(7)

Words = Annotated[Array, ArraySpec([np.uint16])]


class _SetForest(NamedTuple):
    """A forest in terms of buckets. A tree's slots hold the sets of its leaves, and then of its splits."""

    bucket_offsets: Ints  # [used features + 1]
    threshold_counts: Ints  # [used features]: 0 for a categorical feature.
    thresholds: Floats  # [buckets]: the inclusive upper bound of each bucket that has one.
    split_offsets: Ints  # [trees + 1]. Tree t has its first leaf at split_offsets[t] + t.
    splits: UInt32s2D  # [splits, 7]: the rows of its two buckets and of its levels' buckets go left.
    level_buckets: UInt32s
    leaf_values: Floats  # [leaves]


class _Scratch(NamedTuple):
    """The working memory for one block of rows."""

    row_buckets: UInt32s  # [rows]
    set_indexes: UInt32s  # [buckets]: an index into `bucket_sets`. Buckets without rows share a set.
    bucket_sets: Words
    slots: Words
    bit_planes: Words  # Set b has the rows whose leaf index has bit b.
    leaf_indexes: Words  # [rows]


def is_suited_to_row_sets(forest: Forest) -> bool:
    """Return whether `RowSetScorer` supports `forest`, and is the fastest method for many rows."""
    node_counts = np.diff(forest.tree_offsets)
    has_many_trees = len(node_counts) >= _MIN_TREES_PER_FEATURE * len(forest.used_features)
    if forest.leaf_width > 1 or not has_many_trees:
        return False
    return bool(1 < node_counts.mean() <= _MAX_MEAN_NODES and node_counts.max() <= _MAX_TREE_NODES)


class RowSetScorer:
    """Adds the leaf values of `trees`, whose flat form is `forest`, to raw scores."""

    def __init__(self, forest: Forest, trees: Sequence[Tree]) -> None:
        self._forest = forest
        self._set_forest = _build_set_forest(forest, trees)
        bucket_counts = np.diff(self._set_forest.bucket_offsets)
        set_count = 1 + int((1 + np.minimum(bucket_counts, _BLOCK_ROWS)).sum())
        self._set_counts = (set_count, _MAX_TREE_NODES, _WORD_BITS, _WORD_BITS)  # As in `_Scratch`.

    def add_scores(self, rows: Array, scores: Array, first_row: int) -> None:
        """Add the values for `rows` [rows, features] to `scores` [outputs, all rows], from `first_row`."""
        columns = np.ascontiguousarray(rows.T[self._forest.used_features], np.float64)
        scratch = _Scratch(
            np.empty(_BLOCK_ROWS, np.uint32),
            np.zeros(len(self._set_forest.thresholds), np.uint32),
            *(allocate_aligned((count * _SET_WORDS,), np.uint16) for count in self._set_counts),
        )
        _add_scores(self._forest, self._set_forest, scratch, columns, scores, first_row)


def _build_set_forest(forest: Forest, trees: Sequence[Tree]) -> _SetForest:
    """Number the buckets and the slots of `forest`, which is the flat form of `trees`."""
    is_split = forest.left != LEAF
    nodes = np.flatnonzero(is_split)
    split_indexes = compute_offsets(is_split)  # By node: the number of earlier splits.
    split_offsets = split_indexes[forest.tree_offsets]
    node_counts = np.diff(forest.tree_offsets)
    local_splits = split_indexes[:-1] - np.repeat(split_offsets[:-1], node_counts)
    local_nodes = np.arange(len(is_split)) - np.repeat(forest.tree_offsets[:-1], node_counts)
    leaf_counts = np.repeat(np.diff(split_offsets) + 1, node_counts)
    slots = np.where(is_split, leaf_counts + local_splits, local_nodes - local_splits)
    splits = np.zeros((len(nodes), _LEVEL_STOP + 1), np.uint32)
    splits[:, _SLOT] = slots[nodes]
    splits[:, _LEFT_SLOT] = slots[forest.left[nodes]]
    splits[:, _RIGHT_SLOT] = slots[forest.left[nodes] + 1]

    split_features = forest.feature[nodes]
    order = split_features.argsort()
    feature_groups = np.split(order, split_features[order].searchsorted(forest.used_features[1:]))
    bucket_offsets = [_EMPTY + 1]
    threshold_counts = []
    thresholds = [np.zeros(1)]
    for feature, group in zip(forest.used_features, feature_groups, strict=True):
        group_nodes = nodes[group]
        if forest.bitset_offsets[group_nodes[0]]:
            codes = forest.codes[forest.code_offsets[feature] : forest.code_offsets[feature + 1]]
            thresholds.append(np.zeros(codes.max(initial=0) + 1))
            threshold_counts.append(0)
        else:
            distinct_thresholds, ranks = np.unique(forest.threshold[group_nodes], return_inverse=True)
            thresholds.append(np.append(distinct_thresholds, [np.inf, np.nan]))
            threshold_counts.append(len(distinct_thresholds))
            splits[group, _BUCKET] = bucket_offsets[-1] + ranks
            missing_bucket = bucket_offsets[-1] + len(thresholds[-1]) - 1
            splits[group, _MISSING_BUCKET] = np.where(
                forest.missing_left[group_nodes], missing_bucket, _EMPTY
            )
        bucket_offsets.append(bucket_offsets[-1] + len(thresholds[-1]))

    categorical_nodes, level_counts, levels = concatenate_categories(trees, forest.tree_offsets)
    level_offsets = compute_offsets(level_counts)
    splits[split_indexes[categorical_nodes], _LEVEL_START] = level_offsets[:-1]
    splits[split_indexes[categorical_nodes], _LEVEL_STOP] = level_offsets[1:]
    level_features = np.repeat(forest.feature[categorical_nodes], level_counts)
    level_buckets = np.array(bucket_offsets)[forest.used_features.searchsorted(level_features)]
    level_buckets += forest.codes[forest.code_offsets[level_features] + levels]
    return _SetForest(
        bucket_offsets=np.array(bucket_offsets),
        threshold_counts=np.array(threshold_counts),
        thresholds=np.concatenate(thresholds),
        split_offsets=split_offsets,
        splits=splits,
        level_buckets=level_buckets.astype(np.uint32),
        leaf_values=forest.value[~is_split],
    )


@kernel
def _add_scores(
    forest: Forest,
    set_forest: _SetForest,
    scratch: _Scratch,
    columns: Floats2D,
    scores: Floats2D,
    first_row: int,
) -> None:
    """Add the values for `columns` [used features, rows] to `scores` [outputs, all rows], at `first_row`."""
    _store_set(scratch.bucket_sets, _EMPTY, _fill_set(0))
    for start in range(0, columns.shape[1], _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, columns.shape[1] - start)
        set_count = _EMPTY + 1
        for column in range(len(columns)):
            _find_buckets(forest, set_forest, scratch, column, columns[column, start : start + row_count])
            set_count = _build_bucket_sets(set_forest, scratch, column, row_count, set_count)
        for tree in range(set_forest.split_offsets.size - 1):
            _add_tree(set_forest, scratch, tree, scores[tree % len(scores), first_row + start :], row_count)


@helper
def _find_buckets(
    forest: Forest, set_forest: _SetForest, scratch: _Scratch, column: int, values: Floats
) -> None:
    """Set `scratch.row_buckets` to the bucket of each of `values` [rows], of the used feature `column`."""
    row_buckets = scratch.row_buckets
    first_bucket = set_forest.bucket_offsets[column]
    threshold_count = set_forest.threshold_counts[column]
    row_count = uint64(values.size)
    if not threshold_count:
        for row in range(row_count):
            code = get_level_code(forest, forest.used_features[column], values[row])
            row_buckets[row] = first_bucket + code
        return
    for row in range(row_count):
        row_buckets[row] = first_bucket
    # The binary searches of all rows advance together and without branches, so the processor overlaps them.
    candidate_count = threshold_count + 1
    while candidate_count > 1:
        step = candidate_count // 2
        thresholds = set_forest.thresholds[step - 1 :]
        for row in range(row_count):
            row_buckets[row] += step * (values[row] > thresholds[row_buckets[row]])
        candidate_count -= step
    for row in range(row_count):
        row_buckets[row] += (threshold_count + 1) * np.isnan(values[row])


@helper
def _build_bucket_sets(
    set_forest: _SetForest, scratch: _Scratch, column: int, row_count: int, first_set: int
) -> int:
    """Build the sets for the buckets of `column` from index `first_set`, and return the next free index."""
    set_indexes = scratch.set_indexes
    sets = scratch.bucket_sets
    first_bucket = uint64(set_forest.bucket_offsets[column])
    unordered_bucket = first_bucket + uint64(set_forest.threshold_counts[column])
    stop_bucket = uint64(set_forest.bucket_offsets[column + 1])
    # `set_indexes` first holds whether each bucket has a row.
    for bucket in range(first_bucket, stop_bucket):
        set_indexes[bucket] = 0
    for row in range(uint64(row_count)):
        set_indexes[scratch.row_buckets[row]] = 1
    last_set = first_set
    for bucket in range(first_bucket, unordered_bucket):
        last_set += set_indexes[bucket]
        set_indexes[bucket] = last_set
    last_ordered_set = last_set
    for bucket in range(unordered_bucket, stop_bucket):
        last_set += set_indexes[bucket]
        set_indexes[bucket] *= last_set
    for set_index in range(first_set, last_set + 1):
        _store_set(sets, set_index, _fill_set(0))
    for row in range(row_count):
        word = set_indexes[scratch.row_buckets[uint64(row)]] * _SET_WORDS + row % _SET_WORDS
        sets[uint64(word)] |= 1 << row // _SET_WORDS
    lower_rows = _fill_set(0)
    for set_index in range(first_set, last_ordered_set + 1):
        lower_rows = lower_rows | _load_set(sets, set_index)
        _store_set(sets, set_index, lower_rows)
    return last_set + 1


@helper
def _add_tree(set_forest: _SetForest, scratch: _Scratch, tree: int, scores: Floats, row_count: int) -> None:
    """Add the leaf values of `tree` to the first `row_count` of `scores`."""
    _, set_indexes, sets, slots, bit_planes, leaf_indexes = scratch
    splits = set_forest.splits
    first_split = set_forest.split_offsets[tree]
    stop_split = set_forest.split_offsets[tree + 1]
    leaf_count = stop_split - first_split + 1
    _store_set(slots, leaf_count, _fill_set(-1))
    for split in range(uint64(first_split), uint64(stop_split)):
        selected_rows = _load_set(sets, set_indexes[splits[split, _BUCKET]])
        selected_rows = selected_rows | _load_set(sets, set_indexes[splits[split, _MISSING_BUCKET]])
        for level in range(uint64(splits[split, _LEVEL_START]), uint64(splits[split, _LEVEL_STOP])):
            selected_rows = selected_rows | _load_set(sets, set_indexes[set_forest.level_buckets[level]])
        node_rows = _load_set(slots, splits[split, _SLOT])
        left_rows = node_rows & selected_rows
        _store_set(slots, splits[split, _LEFT_SLOT], left_rows)
        _store_set(slots, splits[split, _RIGHT_SLOT], node_rows - left_rows)

    # The odd leaves give the lowest bit. The odd ones among the merged pairs give the next.
    plane_count = 0
    while leaf_count > 1:
        _store_set(slots, leaf_count, _fill_set(0))
        leaf_count = (leaf_count + 1) // 2
        plane = _fill_set(0)
        for pair in range(leaf_count):
            odd_rows = _load_set(slots, 2 * pair + 1)
            plane = plane | odd_rows
            _store_set(slots, pair, _load_set(slots, 2 * pair) | odd_rows)
        _store_set(bit_planes, plane_count, plane)
        plane_count += 1
    for bit in range((row_count + _SET_WORDS - 1) // _SET_WORDS):
        indexes = _fill_set(0)
        for plane_index in range(plane_count - 1, -1, -1):
            indexes = _append_bit(indexes, _load_set(bit_planes, plane_index), bit)
        _store_set(leaf_indexes, bit, indexes)
    leaf_values = set_forest.leaf_values[first_split + tree :]
    for row in range(uint64(row_count)):
        scores[row] += leaf_values[leaf_indexes[row]]


def _emit_set_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of a set, for `arguments` that begin with the words and the index of the set."""
    words = emit_element_address(context, builder, signature, (arguments[0], arguments[1].type(0)))
    return builder.gep(builder.bitcast(words, _SET_VECTOR.as_pointer()), [arguments[1]])


@intrinsic
def _load_set(_: Any, words: Any, set_index: Any) -> Any:
    """Return the set at `set_index` of `words`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_set_address(context, builder, signature, arguments), align=8)

    return Vector(types.int64)(words, types.int64), codegen


@intrinsic
def _store_set(_: Any, words: Any, set_index: Any, row_set: Any) -> Any:
    """Write `row_set` at `set_index` of `words`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_set_address(context, builder, signature, arguments), align=8)

    return types.void(words, types.int64, row_set), codegen


@intrinsic
def _fill_set(_: Any, bits: Any) -> Any:
    """Return the set of no rows if `bits` is 0, or of all rows if it is -1."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_broadcast(builder, arguments[0], VECTOR_WIDTH)

    return Vector(types.int64)(types.int64), codegen


@intrinsic
def _append_bit(_: Any, indexes: Any, plane: Any, bit: Any) -> Any:
    """Return `indexes << 1 | plane >> bit & 1`, for each of the _SET_WORDS words of the two vectors."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        index_words, plane_words = (builder.bitcast(vector, _WORD_VECTOR) for vector in arguments[:2])
        shifts = emit_broadcast(builder, builder.trunc(arguments[2], _WORD_VECTOR.element), _SET_WORDS)
        ones = _WORD_VECTOR([1] * _SET_WORDS)
        new_bits = builder.and_(builder.lshr(plane_words, shifts), ones)
        return builder.bitcast(builder.or_(builder.shl(index_words, ones), new_bits), _SET_VECTOR)

    return indexes(indexes, plane, types.int64), codegen
