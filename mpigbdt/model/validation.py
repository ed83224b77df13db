"""Validate the consistency of a loaded model, because the prediction kernels have no bounds checks."""

import reprlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.derived import ARITHMETIC_FORMULAS, CALENDAR_FORMULAS, NONZERO_OPERATION, STATISTICS
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.forest import concatenate_categories, concatenate_node_arrays
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.objectives.registry import CUSTOM_OBJECTIVE_NAME, OBJECTIVES, describe_multi_output_conflict

_NOT_CATEGORICAL = -1  # The level count of a feature that is not categorical.
# Each valid derived feature, as its operation followed by the kinds of its inputs.
_DERIVED_SIGNATURES: set[tuple[str, ...]] = {
    *((operation, "datetime") for operation in CALENDAR_FORMULAS),
    *((operation, "numeric", "numeric") for operation in ARITHMETIC_FORMULAS),
    (NONZERO_OPERATION, "numeric"),
    (NONZERO_OPERATION, "ordinal"),
    *((operation, "categorical") for operation in STATISTICS),
    *((operation, "categorical", "categorical") for operation in STATISTICS),
}


class CorruptModelError(Exception):
    """The fields of a model file contradict each other."""


def validate_ensemble(model: Ensemble) -> None:
    """Raise `CorruptModelError`, naming the key or the tree and node, if `model` is inconsistent."""
    _validate_objective(model)
    _validate_outputs(model)
    _validate_schema(model)
    _validate_derived_features(model)
    _validate_trees(model.expanded)


def _validate_objective(model: Ensemble) -> None:
    """Check that the objective exists, and that it accepts the targets, classes and fitted parameters."""
    schema = model.schema
    name = model.settings.objective
    if name not in (*OBJECTIVES, CUSTOM_OBJECTIVE_NAME):
        raise CorruptModelError(f"objective: {name[:60]!r} is not an objective of this release")
    if conflict := describe_multi_output_conflict(name, model.settings, len(schema.targets)):
        raise CorruptModelError(conflict)
    if schema.target_classes and not len(schema.target_classes) == len(schema.targets) > 1:
        raise CorruptModelError(
            f"target_classes has {len(schema.target_classes)} entries for {len(schema.targets)} targets: "
            "it needs one for each of several targets"
        )
    for objective in (model.objective, *model.objective.parts):
        classes = objective.schema.classes
        if not objective.is_valid_class_count(len(classes)):
            raise CorruptModelError(f"classes: the objective {name} cannot have {len(classes)} classes")
        _validate_unique(classes, "classes")
    if model.fitted and not model.objective.is_valid_fitted(model.fitted):
        raise CorruptModelError(
            f"fitted: its keys or values are invalid for the objective {name}: {model.fitted!r:.100}"
        )


def _validate_outputs(model: Ensemble) -> None:
    """Check that `base_score`, the tree count and the leaf widths match the objective's output count."""
    objective = model.objective
    if model.output_count != objective.output_count:
        raise CorruptModelError(
            f"base_score has {model.output_count} entries, "
            f"but the objective {objective.name} has {objective.output_count} outputs"
        )
    if len(model.trees) % objective.trees_per_round:
        raise CorruptModelError(
            f"trees has {len(model.trees)} entries, "
            f"which is not a multiple of the {objective.trees_per_round} trees per round"
        )
    has_shared_trees = objective.trees_per_round < model.output_count
    expected_leaf_shape = (model.output_count,) if has_shared_trees else ()
    for tree_index, tree in enumerate(model.trees):
        if tree.value.shape[1:] != expected_leaf_shape:
            raise CorruptModelError(
                f"tree {tree_index}: leaf values of shape {tree.value.shape[1:]} do not fit the outputs "
                f"and settings.multi_output, which need the shape {expected_leaf_shape}"
            )


def _validate_schema(model: Ensemble) -> None:
    """Check that there is a target, that names and levels are unique, and which features have levels."""
    schema = model.schema
    if "target" not in schema.roles:
        raise CorruptModelError("roles: the key target is missing")
    _validate_unique(schema.targets, "roles")
    if schema.is_wide:
        return
    _validate_unique(schema.feature_names, "features")
    for feature in schema.features:
        _validate_unique(feature.levels, f"the levels of {feature.name!r}")
        if feature.levels and not feature.has_levels:
            raise CorruptModelError(
                f"the {feature.kind} feature {feature.name!r} must not have levels, "
                f"but has {len(feature.levels):,}"
            )


def _validate_unique(entries: Sequence[str], location: str) -> None:
    """Check that `entries` has no duplicate. `location` names the list in the error message."""
    if len(set(entries)) < len(entries):
        [(duplicate, _)] = Counter(entries).most_common(1)
        raise CorruptModelError(f"{location}: {duplicate[:60]!r} occurs more than once")


def _validate_derived_features(model: Ensemble) -> None:
    """Check each derived feature's inputs against its operation, and the lookup table of a statistic."""
    features = () if model.schema.is_wide else model.schema.features
    for derived_index, derived in enumerate(model.derived):
        if (
            max(derived.inputs) >= len(features)
            or (derived.operation, *(features[index].kind for index in derived.inputs))
            not in _DERIVED_SIGNATURES
        ):
            raise CorruptModelError(
                f"derived {derived_index}: the inputs {list(derived.inputs)} are invalid "
                f"for the operation {derived.operation[:60]!r}"
            )
        has_lookup_table = 0 < len(derived.keys) == len(derived.values) and (np.diff(derived.keys) > 0).all()
        if derived.operation in STATISTICS and not has_lookup_table:
            raise CorruptModelError(
                f"derived {derived_index}: it has {len(derived.keys)} keys and {len(derived.values)} values, "
                "but needs ascending keys with one value each"
            )


def _format_node_fields(tree: Tree, node: int) -> str:
    """Return the names and values of the fields of `node` that `_validate_trees` checks."""
    fields = (
        f"feature {tree.feature[node]}, left {tree.left[node]}, missing_left {int(tree.missing_left[node])}"
    )
    if node in tree.categories:
        fields += f", categories {reprlib.repr(tree.categories[node].tolist())}"
    return fields


def _validate_trees(model: Ensemble) -> None:
    """Check the links, feature indexes and category lists of all nodes of a model without derived features.

    All nodes are checked at once, so that thousands of small trees cost no more than one large one.
    """
    trees = model.trees
    node_counts = np.array([len(tree.feature) for tree in trees], np.int64)
    tree_offsets = np.cumsum(node_counts) - node_counts

    def reject_nodes(is_invalid: Array, reason: str, nodes: Array | None = None) -> None:
        """Raise `CorruptModelError` with `reason` if `is_invalid` is set for one of `nodes`, or of all."""
        if is_invalid.any():
            index = is_invalid.argmax() if nodes is None else nodes[is_invalid].min()
            tree_index = np.searchsorted(tree_offsets, index, "right") - 1
            node = int(index - tree_offsets[tree_index])
            fields = _format_node_fields(trees[tree_index], node)
            raise CorruptModelError(f"tree {tree_index}, node {node}: {reason} ({fields})")

    feature = concatenate_node_arrays(trees, "feature", np.int32)
    left = concatenate_node_arrays(trees, "left", np.int32)
    is_split = feature != LEAF
    reject_nodes(feature >= len(model.schema.features), "its feature is out of range")
    reject_nodes(is_split != (left != LEAF), "feature and left must both be -1, or neither")
    splits = np.flatnonzero(is_split)
    split_counts = np.diff(splits.searchsorted(tree_offsets), append=len(splits))
    left_children = np.repeat(tree_offsets, split_counts) + left[splits]
    last_nodes = np.repeat(tree_offsets + node_counts - 1, split_counts)
    reject_nodes(left_children >= last_nodes, "a child is out of range", splits)
    reject_nodes(left_children <= splits, "a child comes before its parent, as in a cycle", splits)
    # A root counts as having one parent.
    parent_counts = np.bincount(
        np.concatenate([tree_offsets, left_children, left_children + 1]), minlength=len(left)
    )
    reject_nodes(parent_counts != 1, "it has no parent, or several")

    category_counts = model.schema.get_category_counts()
    # The last entry serves the leaves, and the features after the last categorical one.
    level_counts = np.full(max(category_counts, default=-1) + 2, _NOT_CATEGORICAL)
    level_counts[list(category_counts)] = list(category_counts.values())
    is_categorical = (level_counts != _NOT_CATEGORICAL)[np.minimum(feature, len(level_counts) - 1)]
    categorical_nodes, left_level_counts, levels = concatenate_categories(trees, tree_offsets)
    has_categories = np.zeros(len(left), bool)
    has_categories[categorical_nodes] = True
    reject_nodes(
        has_categories != is_categorical, "categories must list exactly the splits on categorical features"
    )
    level_nodes = np.repeat(categorical_nodes, left_level_counts)
    is_level_invalid = levels >= level_counts[feature[level_nodes]]
    is_level_invalid[1:] |= (levels[1:] <= levels[:-1]) & (level_nodes[1:] == level_nodes[:-1])
    reject_nodes(is_level_invalid, "its categories are out of range or out of order", level_nodes)
    is_presence_split = concatenate_node_arrays(trees, "threshold", np.float64) == np.inf
    reject_nodes(is_presence_split & (has_categories | ~is_split), "presence may list only numeric splits")
    reject_nodes(
        (is_presence_split | has_categories) & concatenate_node_arrays(trees, "missing_left", np.bool_),
        "missing_left must be 0 at a categorical or presence split",
    )
