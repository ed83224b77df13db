"""Sample the rows on which a tree is grown, and the features on which a tree and each node may split."""

from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from mpigbdt.compiled.hashing import derive_key, draw_uniform, draw_uniforms, hash_item
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Array, Bools, Bools2D, Ints, Ints3D, UInt32s
from mpigbdt.parallel.barrier import Worker, wait_for_team
from mpigbdt.tree.constraints import InteractionGroups
from mpigbdt.tree.partition import count_bitmap_bits, partition_rows
from mpigbdt.tree.records import IN_BAG, NONE, OUT_OF_BAG, VALID, Nodes, RootInput, Splits

# With more features than the first number, and a sample of at least the second, a node has no mask. It draws
# each feature independently, and only when that feature has a good split.
_MAX_MASKED_FEATURES = 4096
_MIN_UNMASKED_SAMPLE_SIZE = 100
_DRAW_RANGE = 2**53  # the number of values that `draw_uniform` can return
_TREE_KEY_INDEX = -1  # derives the random key for a tree's features
_FEATURE_DRAW_OFFSET = 2  # Under a node's random key, the indexes 0 and 1 are taken by its children.


class FeatureSample(NamedTuple):
    """The features of one tree, from which its nodes draw. Their sample indexes follow the schema's order."""

    node_fraction: float  # that each node draws
    sample_indices: Ints  # [column]
    columns: Ints  # [sample index]
    interactions: InteractionGroups
    usable_masks: Bools2D  # [batch index, sample index]; it has no rows if the nodes need no masks


def sample_columns(columns: Array, fraction: float, random_key: int) -> Array:
    """Return a random `fraction` of `columns`, at least one, in their original order."""
    if not len(columns):
        return columns
    draws = draw_uniforms(derive_key(random_key, _TREE_KEY_INDEX), np.arange(len(columns)))
    sample_size = max(1, int(fraction * len(columns) + 0.5))
    return columns[draws <= np.partition(draws, sample_size - 1)[sample_size - 1]]


def make_feature_sample(
    columns: Array,
    column_count: int,
    interactions: InteractionGroups,
    node_fraction: float,
    mask_buffer: Array,
) -> FeatureSample:
    """Return the sample of a tree that may use `columns`, in the schema's order, out of `column_count`.

    The masks are stored in `mask_buffer` [batch index, splittable column].
    """
    sample_indices = np.zeros(column_count, np.int64)
    sample_indices[columns] = np.arange(len(columns))
    has_groups = len(interactions.group_offsets) > 1
    is_small = (
        len(columns) <= _MAX_MASKED_FEATURES or node_fraction * len(columns) < _MIN_UNMASKED_SAMPLE_SIZE
    )
    mask_count = len(mask_buffer) if has_groups or (node_fraction < 1 and is_small) else 0
    usable_masks = mask_buffer.reshape(-1)[: mask_count * len(columns)].reshape(mask_count, len(columns))
    return FeatureSample(node_fraction, sample_indices, columns, interactions, usable_masks)


@inlined
def is_in_bag(rows_key: int, row_id: int, row_fraction: float) -> bool:
    """Return whether the row with the global `row_id` is in the sample of `row_fraction` under `rows_key`."""
    # This is `draw_uniform(rows_key, row_id) < row_fraction` on integers, whose comparison vectorizes.
    return hash_item(rows_key, row_id) & (_DRAW_RANGE - 1) < int(np.ceil(row_fraction * _DRAW_RANGE))


@helper
def sample_rows(
    worker: Worker, root: RootInput, rows: UInt32s, spans: Ints3D, bitmap: Ints, worker_counts: Ints
) -> None:
    """Write the root's in-bag, out-of-bag and validation rows to `rows`, and their ranges to `spans[0]`.

    All workers of the team call this. `bitmap` and `worker_counts` [worker] are shared scratch memory.
    """
    train_rows = root.train_rows
    valid_rows = root.valid_rows
    worker_index = worker.worker_index
    worker_count = worker.worker_count
    start = train_rows.size * worker_index // worker_count
    stop = train_rows.size * (worker_index + 1) // worker_count
    in_bag_count = train_rows.size
    if root.row_ids.size:
        # No word of the bitmap may belong to two workers.
        start &= -64
        stop = stop & -64 if stop < train_rows.size else stop
        row_ids = root.row_ids[start:stop]
        words = bitmap[start // 64 : (stop + 63) // 64]
        for word_index in range(words.size):
            word_row_ids = row_ids[64 * word_index :][:64]
            word = 0
            for bit in range(word_row_ids.size):
                word |= int64(is_in_bag(root.rows_key, word_row_ids[bit], root.row_fraction)) << bit
            words[word_index] = word
        worker_counts[worker_index] = count_bitmap_bits(words)
        wait_for_team(worker)
        preceding_count = 0
        in_bag_count = 0
        for other_index in range(worker_count):
            preceding_count += worker_counts[other_index] * (other_index < worker_index)
            in_bag_count += worker_counts[other_index]
        local_count = worker_counts[worker_index]
        out_of_bag_rows = rows[in_bag_count + start - preceding_count :][: stop - start - local_count]
        partition_rows(train_rows[start:stop], words, rows[preceding_count:][:local_count], out_of_bag_rows)
    else:
        for train_index in range(uint64(start), uint64(stop)):
            rows[train_index] = train_rows[train_index]
    valid_start = valid_rows.size * worker_index // worker_count
    for valid_index in range(valid_start, valid_rows.size * (worker_index + 1) // worker_count):
        rows[uint64(train_rows.size + valid_index)] = valid_rows[uint64(valid_index)]
    if not worker_index:
        spans[0, IN_BAG, 0] = 0
        spans[0, IN_BAG, 1] = in_bag_count
        spans[0, OUT_OF_BAG, 0] = in_bag_count
        spans[0, OUT_OF_BAG, 1] = train_rows.size
        spans[0, VALID, 0] = train_rows.size
        spans[0, VALID, 1] = train_rows.size + valid_rows.size


@inlined
def is_column_usable(sample: FeatureSample, batch_index: int, random_key: int, column: int) -> bool:
    """Return whether the node with `batch_index` and `random_key` may split on `column`."""
    if len(sample.usable_masks):
        return sample.usable_masks[batch_index, sample.sample_indices[column]]
    return (
        sample.node_fraction == 1
        or draw_uniform(random_key, sample.sample_indices[column] + _FEATURE_DRAW_OFFSET)
        < sample.node_fraction
    )


@helper
def fill_usable_masks(
    nodes: Nodes, splits: Splits, start_node: int, stop_node: int, sample: FeatureSample
) -> None:
    """Fill `sample.usable_masks` for a batch of nodes, if the sample has masks.

    Each node draws `sample.node_fraction` of the features that the interaction groups allow it.
    """
    for node_index in range(start_node, stop_node if len(sample.usable_masks) else start_node):
        mask = sample.usable_masks[node_index - start_node]
        remaining_count = _mark_interacting_features(nodes, splits, node_index, sample, mask)
        needed_count = max(1, int(sample.node_fraction * remaining_count + 0.5))
        if needed_count >= remaining_count:
            continue
        # Selecting a feature with probability needed_count / remaining_count gives a uniform subset.
        for sample_index in range(mask.size):
            is_allowed = mask[sample_index]
            draw = draw_uniform(nodes[node_index].random_key, sample_index + _FEATURE_DRAW_OFFSET)
            mask[sample_index] = is_allowed & (draw * remaining_count < needed_count)
            needed_count -= mask[sample_index]
            remaining_count -= is_allowed


@helper
def _mark_interacting_features(
    nodes: Nodes, splits: Splits, node_index: int, sample: FeatureSample, mask: Bools
) -> int:
    """Set `mask` [sample index] for the features that may interact with those of a node's ancestors.

    Return the number of those features.
    """
    parent = nodes[node_index].parent
    is_unconstrained = parent == NONE or sample.interactions.group_offsets.size == 1
    for sample_index in range(mask.size):
        mask[sample_index] = is_unconstrained
    if is_unconstrained:
        return mask.size
    interactions = sample.interactions
    parent_column = splits[parent].column
    mask[sample.sample_indices[parent_column]] = True  # A feature in no group interacts only with itself.
    for entry in range(
        interactions.column_offsets[parent_column], interactions.column_offsets[parent_column + 1]
    ):
        group = interactions.groups[entry]
        ancestor = nodes[parent].parent
        while ancestor != NONE and _is_in_group(interactions, splits[ancestor].column, group):
            ancestor = nodes[ancestor].parent
        if ancestor == NONE:
            for member in range(interactions.group_offsets[group], interactions.group_offsets[group + 1]):
                column = interactions.columns[member]
                sample_index = sample.sample_indices[column]
                # The comparison is false for a column that is not in the tree's sample.
                mask[sample_index] |= sample.columns[sample_index] == column
    feature_count = 0
    for sample_index in range(mask.size):
        feature_count += mask[sample_index]
    return feature_count


@inlined
def _is_in_group(interactions: InteractionGroups, column: int, group: int) -> bool:
    """Return whether `column` is a member of `group`, by a binary search of the column's groups."""
    low = interactions.column_offsets[column]
    high = interactions.column_offsets[column + 1]
    while low < high:
        middle = (low + high) // 2
        if interactions.groups[middle] == group:
            return True
        if interactions.groups[middle] < group:
            low = middle + 1
        else:
            high = middle
    return False
