"""All trees of a model in flat arrays, which is the layout that the kernels traverse."""

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mpigbdt.compiled.kernel import inlined
from mpigbdt.compiled.types import Array, Bools, Bytes, Floats, Ints, uint64
from mpigbdt.dataset.table import compute_offsets
from mpigbdt.model.tree import LEAF, Tree


class Forest(NamedTuple):
    """The concatenated node arrays [nodes] of all trees. Fields that `Tree` also has keep their meaning.

    A categorical split has a bitset, with a set bit for each level code that goes left. A feature's
    levels are coded from 1, and all levels that no split sends left share code 0 with the missing values.
    This keeps the bitsets small where a feature has many rare levels.
    """

    tree_offsets: Ints  # [trees + 1]: the root of each tree.
    feature: Ints
    threshold: Floats
    missing_left: Bools
    left: Ints  # An index into the concatenated arrays.
    value: Floats  # [nodes * leaf_width]
    leaf_width: int  # The values per node: 1, or the output count for shared trees.
    row_counts: Ints
    bitset_offsets: Ints  # The first bit of a categorical split. At other nodes it is 0, a bit never set.
    bitsets: Bytes
    code_offsets: Ints  # The start of each feature's levels in `codes`, up to the last categorical feature.
    codes: Ints  # The code of each level.
    used_features: Ints  # The ascending indexes of all split features, or [0] if there is no split.


def concatenate_node_arrays(trees: Sequence[Tree], field_name: str, dtype: DTypeLike) -> Array:
    """Return the `Tree` field `field_name` of all `trees` as one flat array of `dtype`."""
    return np.concatenate([np.empty(0, dtype), *map(attrgetter(field_name), trees)], axis=None, dtype=dtype)


def concatenate_categories(trees: Sequence[Tree], tree_offsets: Array) -> tuple[Array, Array, Array]:
    """Return the categorical splits of `trees`, whose roots have the indexes `tree_offsets`.

    The results are the nodes [splits], the number of levels that each sends left, and all those levels.
    """
    mappings = [tree.categories for tree in trees]
    nodes = np.fromiter(chain.from_iterable(mappings), np.int64)
    nodes += np.repeat(tree_offsets[: len(trees)], np.fromiter(map(len, mappings), np.int64))
    level_arrays = list(chain.from_iterable(map(dict.values, mappings)))
    levels = np.concatenate([np.empty(0, np.int32), *level_arrays]).astype(np.int64)
    return nodes, np.fromiter(map(len, level_arrays), np.int64), levels


def build_forest(trees: Sequence[Tree], category_counts: Mapping[int, int]) -> Forest:
    """Concatenate `trees`. `category_counts` has the level count of each categorical feature by index."""
    node_counts = np.array([len(tree.feature) for tree in trees], np.int64)
    tree_offsets = compute_offsets(node_counts)
    feature = concatenate_node_arrays(trees, "feature", np.int64)
    left = concatenate_node_arrays(trees, "left", np.int64)
    is_split = left != LEAF
    left += np.repeat(tree_offsets[:-1], node_counts) * is_split
    bitset_offsets, bitsets, code_offsets, codes = _build_bitsets(
        *concatenate_categories(trees, tree_offsets), feature, category_counts
    )
    used_features, _ = np.unique(feature.compress(is_split), return_counts=True)  # This sorts: it is faster.
    return Forest(
        tree_offsets=tree_offsets,
        feature=feature,
        threshold=concatenate_node_arrays(trees, "threshold", np.float64),
        missing_left=concatenate_node_arrays(trees, "missing_left", np.bool_),
        left=left,
        value=concatenate_node_arrays(trees, "value", np.float64),
        leaf_width=trees[0].value[0].size if trees else 1,
        row_counts=concatenate_node_arrays(trees, "node_weights", np.int64),
        bitset_offsets=bitset_offsets,
        bitsets=bitsets,
        code_offsets=code_offsets,
        codes=codes,
        used_features=used_features if used_features.size else np.zeros(1, np.int64),
    )


def _build_bitsets(
    nodes: Array,
    left_level_counts: Array,
    left_levels: Array,
    node_features: Array,
    category_counts: Mapping[int, int],
) -> tuple[Array, Array, Array, Array]:
    """Encode the results of `concatenate_categories` as the four categorical fields of a `Forest`."""
    level_counts = np.zeros(max(category_counts, default=-1) + 1, np.int64)
    level_counts[list(category_counts)] = list(category_counts.values())
    code_offsets = compute_offsets(level_counts)

    split_features = node_features[nodes]
    # The levels of all features are numbered consecutively here, as in `codes`.
    left_levels += np.repeat(code_offsets[split_features], left_level_counts)
    is_level_used = np.zeros(code_offsets[-1], np.int64)
    is_level_used[left_levels] = 1
    used_level_offsets = compute_offsets(is_level_used)
    feature_offsets = used_level_offsets[code_offsets]
    codes = is_level_used * (used_level_offsets[1:] - np.repeat(feature_offsets[:-1], level_counts))

    bitset_sizes = 1 + np.diff(feature_offsets)[split_features]
    split_bit_offsets = 1 + compute_offsets(bitset_sizes)
    bitset_offsets = np.zeros(len(node_features), np.int64)
    bitset_offsets[nodes] = split_bit_offsets[:-1]
    bit_indexes = np.repeat(split_bit_offsets[:-1], left_level_counts) + codes[left_levels]
    bitsets = np.zeros(split_bit_offsets[-1] // 8 + 1, np.uint8)
    np.add.at(bitsets, bit_indexes >> 3, (1 << (bit_indexes & 7)).astype(np.uint8))
    return bitset_offsets, bitsets, code_offsets, codes


@inlined
def get_level_code(forest: Forest, feature: int, level_index: float) -> int:
    """Return the code of a level of `feature`, or 0 (missing) if `level_index` is not a valid index."""
    code_offset = forest.code_offsets[feature]
    if 0 <= level_index < forest.code_offsets[feature + 1] - code_offset and level_index == int(level_index):
        return forest.codes[code_offset + int(level_index)]
    return 0


@inlined
def is_left_category(forest: Forest, node: int, code: int) -> bool:
    """Return whether the categorical split `node` sends `code` left. At any other node, `code` must be 0."""
    bit_index = uint64(forest.bitset_offsets[node] + code)
    return (forest.bitsets[bit_index >> uint64(3)] >> (bit_index & uint64(7))) & uint64(1) != 0
