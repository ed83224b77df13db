"""Tree operations for the formats of LightGBM and XGBoost, which store node means and no initial score."""

from dataclasses import replace

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.tree import LEAF, Tree


def fold_base_score(model: Ensemble) -> list[Tree]:
    """Return the separate trees of `model`, with `base_score` added to the leaves of the first round.

    A model without rounds gets one round of single leaves.
    """
    leaf = np.array([LEAF])
    zero = np.zeros(1)
    zero_tree = Tree(leaf, zero, zero.astype(bool), leaf, zero, zero, zero, zero.astype(np.int64), {})
    trees = list(model.trees) or [zero_tree] * model.output_count
    for index, score in enumerate(model.base_score):
        trees[index] = replace(trees[index], value=trees[index].value + score * (trees[index].left == LEAF))
    return trees


def sum_leaves(tree: Tree, values: Array) -> Array:
    """Return, for each node of `tree`, the sum of `values` [nodes] over the leaves under it."""
    totals = values.tolist()
    left = tree.left.tolist()
    for node in np.flatnonzero(tree.left != LEAF)[::-1].tolist():
        totals[node] = totals[left[node]] + totals[left[node] + 1]
    return np.array(totals)
