"""The node arrays of one decision tree."""

from dataclasses import dataclass

import numpy as np

from mpigbdt.compiled.types import Array

LEAF = -1
_MAX_SCALED_COVER = 2**30


@dataclass(frozen=True)
class Tree:
    """A decision tree as arrays of shape [nodes]. The root is node 0, and children follow their parent.

    At a numeric split a row goes left if value <= threshold, and a missing value goes left if
    `missing_left`. A threshold of +inf sends every present value left and the missing ones right.
    At a categorical split the levels in `categories` go left; all others, and missing values, go right.
    In a tree that all outputs share, `value` is [nodes, outputs].
    """

    feature: Array  # int32: the index of the split feature, or LEAF at a leaf.
    threshold: Array  # float64: 0 at a leaf and at a categorical split.
    missing_left: Array  # bool
    left: Array  # int32: the left child, or LEAF at a leaf. The right child is left + 1.
    value: Array  # float64: what a leaf adds to the raw score, learning rate included; 0 at a split.
    gain: Array  # float64: 0 at a leaf.
    cover: Array  # float64: the hessian sum of the node's in-bag rows.
    count: Array  # int64: the number of those rows.
    categories: dict[int, Array]  # By node: the ascending int32 indexes of the levels that go left.

    @property
    def node_weights(self) -> Array:
        """The int64 weights [nodes] for SHAP values: `count`, or scaled covers if that is unknown, as 0."""
        if self.count[0] or not self.cover.any():
            return self.count
        return np.rint(self.cover / self.cover.max() * _MAX_SCALED_COVER).astype(np.int64)
