"""The records that the stages of tree growth pass to each other.

Sums of gradients and of hessians (G and H in formulas) are fixed-point integers. Every row has a hessian of
at least one unit, so a hessian sum is zero only where there are no rows.
"""

from typing import Annotated, NamedTuple

import numpy as np

from mpigbdt.compiled.types import Array, ArraySpec, Ints, Ints3D, UInt32s

NONE = -1  # an absent index or offset
NO_FEATURE = 2**62  # greater than any feature index, so that it loses every tie
UNLIMITED = 2**62
NO_LABEL = 0  # this and the next limit the labels of row_labels.py
MAX_LABEL = 2**16 - 1

# Rows of all three kinds follow the splits, but only in-bag rows are used to find them.
IN_BAG, OUT_OF_BAG, VALID = ROW_KINDS = range(3)


def make_record_dtype(**fields: type) -> np.dtype:
    """Return an aligned structured dtype with the names and types of `fields`, in their order."""
    return np.dtype(list(fields.items()), align=True)


NODE = make_record_dtype(
    parent=int,
    left=int,  # the left child, which the right child follows; NONE until the node is split
    depth=int,
    random_key=int,  # a hash of the path from the root, which the order of growth does not change
    label=int,  # `random_key` or, for the larger of two siblings, the parent's label
    row_label=int,  # as described in row_labels.py
    gradient_sum=int,
    hessian_sum=int,
    row_count=int,
    min_value=float,  # the bounds that monotone constraints put on the leaf values below this node
    max_value=float,
    score=float,  # the node's score as a leaf
    cache_offset=int,  # the offset of its histogram in the cache, or NONE
    cache_resolution=int,  # the resolution for which that cache entry is laid out
    resolution=int,  # the resolution of its histogram
    queue_order=int,  # under `max_leaves`, increases with the time at which the node became a leaf
)

# A node's best split so far. While `feature` is NO_FEATURE, `score` is the minimum that a split must reach.
SPLIT = make_record_dtype(
    score=float,
    feature=int,  # the index in the schema
    column=int,  # the index among the dataset's columns
    # The threshold is the midpoint of these two values. +inf separates present values from missing ones.
    value_below=float,
    value_above=float,
    missing_left=int,
    left_gradient_sum=int,
    left_hessian_sum=int,
    code_below=int,  # the first codes of the bins that hold `value_below` and `value_above`
    code_above=int,
    category_start=int,  # the range in GrowingTree.categories of the categories that go left
    category_stop=int,
)

Nodes = Annotated[Array, ArraySpec([NODE])]
Splits = Annotated[Array, ArraySpec([SPLIT])]
Splits2D = Annotated[Array, ArraySpec([SPLIT], 2)]
Categories = Annotated[Array, ArraySpec([np.int32])]


class GrowingTree(NamedTuple):
    """A tree during growth. All teams have the same nodes and splits, but each has its local rows."""

    nodes: Nodes
    splits: Splits  # [node]
    categories: Categories  # the categories that go left, concatenated over the categorical splits
    spans: Ints3D  # [node, row kind, start or stop] in `rows`
    rows: UInt32s  # row indexes, in two halves that alternate from depth to depth
    gradient_pairs: Ints  # the gradient and hessian of each dataset row, interleaved


class RootInput(NamedTuple):
    """The sums, random keys and rows from which a tree starts."""

    gradient_sum: int  # this and the next two cover the in-bag rows of all teams
    hessian_sum: int
    in_bag_count: int
    features_key: int  # the random key for sampling features
    rows_key: int  # the random key for sampling rows
    row_fraction: float
    train_rows: UInt32s  # the rows that the team holds
    valid_rows: UInt32s
    row_ids: Ints  # the global ids of `train_rows`; empty if all rows are in the bag


class TreeParams(NamedTuple):
    """The limits and regularization of one tree, in the fixed-point units of its gradients."""

    l2: float
    l1: float
    min_gain: float
    min_hessian_sum: int  # of a leaf
    min_row_count: int  # of a leaf; 0 where rows need not be counted
    # A bin's row count is its last lane, shifted right and masked by these. Only packed bins have a shift.
    count_shift: int
    count_mask: int
    mean_hessian: float  # of an in-bag row
    noise_gain: float  # the expected gain of one uninformative split
    max_depth: int
    max_leaves: int
    is_leafwise: bool
    has_random_thresholds: bool
