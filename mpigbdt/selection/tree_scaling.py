"""Multiplies the leaf values of a finished tree, for mixing and calibration."""

from dataclasses import replace

from mpigbdt.boosting.shared_trees import replace_leaf_values
from mpigbdt.compiled.types import Array
from mpigbdt.model.rounding import round_tree
from mpigbdt.model.tree import LEAF, Tree


def scale_tree(tree: Tree, factor: float | Array) -> Tree:
    """Return `tree` with its values times `factor`, rounded again. A shared tree takes one per output too."""
    if tree.value.ndim > 1:
        return replace_leaf_values(tree, tree.value[tree.left == LEAF] * factor)
    values = tree.value * factor + 0.0  # Adding 0.0 turns -0.0 into 0.0.
    scaled_tree = replace(tree, value=values, gain=tree.gain.copy(), cover=tree.cover.copy())
    round_tree(scaled_tree)
    return scaled_tree
