"""Convert a foreign tree, whose nodes may have any order, to a `Tree`."""

from dataclasses import dataclass

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.model.tree import LEAF, Tree

_MAX_THRESHOLD = np.finfo(np.float64).max


@dataclass
class LinkedTree:
    """The arrays [nodes] of `Tree`, with explicit right children. Entries that a node does not use are free.

    The root is node 0, and the children of splits are in range.
    """

    left: Array
    right: Array
    feature: Array
    threshold: Array
    missing_left: Array
    value: Array
    gain: Array
    cover: Array
    count: Array
    categories: dict[int, Array]

    def to_tree(self) -> Tree | None:
        """Return the nodes that the root reaches, in breadth-first order, or None if they are not a tree."""
        left_children = self.left.tolist()
        right_children = self.right.tolist()
        nodes = [0]
        for node in nodes:
            if left_children[node] != LEAF:
                nodes += (left_children[node], right_children[node])
                if len(nodes) > len(left_children):
                    return None
        order = np.array(nodes)
        if np.bincount(order).max() > 1:
            return None

        is_split = self.left[order] != LEAF
        categories = {}
        if self.categories:
            categories = {
                index: self.categories[node].astype(np.int32)
                for index, node in enumerate(nodes)
                if node in self.categories and left_children[node] != LEAF
            }
        is_numeric_split = is_split.copy()
        is_numeric_split[list(categories)] = False
        missing_left = self.missing_left[order] & is_numeric_split
        # Only a presence split, which sends missing values right, may have an infinite threshold.
        threshold = self.threshold[order].clip(
            -_MAX_THRESHOLD, np.where(missing_left, _MAX_THRESHOLD, np.inf)
        )
        value = self.value[order]
        value[is_split] = 0
        return Tree(
            feature=np.where(is_split, self.feature[order], LEAF).astype(np.int32),
            threshold=np.where(is_numeric_split, threshold, 0),
            missing_left=missing_left,
            left=np.where(is_split, 2 * is_split.cumsum() - 1, LEAF).astype(np.int32),
            value=value,
            gain=self.gain[order] * is_split,
            cover=self.cover[order],
            count=self.count[order],
            categories=categories,
        )
