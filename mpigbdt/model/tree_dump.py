"""Describe one tree for `inspect`, as indented lines or as a list of nodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mpigbdt.dataset.schema import Feature
from mpigbdt.errors import InputError
from mpigbdt.io.cells.dates import format_date
from mpigbdt.messages import escape_unprintable, format_name_list
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.tree import LEAF, Tree

_MAX_INDENT_DEPTH = 40  # Without a limit, the text of a very deep tree would grow quadratically.


def _get_tree(model: Ensemble, tree_index: int) -> Tree:
    """Return tree `tree_index` of `model`, or raise `InputError` if the index is out of range."""
    if not 0 <= tree_index < len(model.trees):
        raise InputError(
            f"--tree: there is no tree {tree_index}; the model has {len(model.trees)}, numbered from 0"
        )
    return model.trees[tree_index]


def _format_node_size(tree: Tree, node: int) -> str:
    """Format the row count of `node`, or its cover if the tree has no counts, as those of XGBoost."""
    return f"rows {tree.count[node]:,}" if tree.count[0] else f"cover {tree.cover[node]:.6g}"


def format_tree_lines(model: Ensemble, tree_index: int) -> Iterator[str]:
    """Yield a heading, and then one indented line for each node of the tree, in depth-first order."""
    tree = _get_tree(model, tree_index)
    trees_per_round = model.objective.trees_per_round
    round_index, output_index = divmod(tree_index, trees_per_round)
    output_text = ""
    if trees_per_round > 1:
        output_name = escape_unprintable(model.objective.output_names[output_index])
        output_text = f", {'class' if model.classes else 'output'} {output_name}"
    yield f"Tree {tree_index} (round {round_index + 1}{output_text})"
    stack = [(0, 0, "")]
    while stack:
        node, depth, branch_label = stack.pop()
        indent = "|  " * min(depth, _MAX_INDENT_DEPTH)
        if depth > _MAX_INDENT_DEPTH:
            indent += f"[depth {depth}] "
        left = tree.left[node]
        if left == LEAF:
            values = format_leaf_values(tree, node, digit_count=6, max_values=30)
            yield f"{indent}{branch_label}leaf {values}  ({_format_node_size(tree, node)})"
        else:
            condition = format_split_condition(tree, node, model.expanded.schema.features)
            statistics = f"{_format_node_size(tree, node)}, gain {tree.gain[node]:.6g}"
            yield f"{indent}{branch_label}{condition}  ({statistics})"
            stack += [(left + 1, depth + 1, "no: "), (left, depth + 1, "yes: ")]


def describe_tree_nodes(model: Ensemble, tree_index: int) -> list[dict[str, Any]]:
    """Return a JSON-compatible entry for each node of the tree, with feature and level names for indexes."""
    tree = _get_tree(model, tree_index)
    entries = []
    for node, left in enumerate(tree.left.tolist()):
        entry: dict[str, Any] = {"node": node}
        if left == LEAF:
            entry["value"] = tree.value[node].tolist()
        else:
            feature = model.expanded.schema.features[tree.feature[node]]
            entry["feature"] = feature.name
            if node in tree.categories:
                entry["categories"] = [feature.levels[index] for index in tree.categories[node]]
            elif tree.threshold[node] == np.inf:
                entry["presence"] = True
            else:
                entry["threshold"] = tree.threshold[node]
            entry["missing"] = "left" if tree.missing_left[node] else "right"
            entry |= {"left": left, "right": left + 1, "gain": tree.gain[node]}
        entries.append(entry | {"cover": tree.cover[node], "count": tree.count[node]})
    return entries


def format_leaf_values(tree: Tree, node: int, digit_count: int, max_values: int) -> str:
    """Format the first `max_values` values of the leaf `node`, with `digit_count` significant digits."""
    values = [f"{value:+.{digit_count}g}" for value in tree.value[node].ravel()]
    if len(values) > max_values:
        values = [*values[:max_values], "..."]
    return " ".join(values)


def format_split_condition(
    tree: Tree, node: int, features: Sequence[Feature], max_levels: int = 20, digit_count: int = 15
) -> str:
    """Format the condition under which the split `node` sends a row left, such as `area <= 80`."""
    feature = features[tree.feature[node]]
    threshold = float(tree.threshold[node])
    name = escape_unprintable(feature.name)
    if node in tree.categories:
        left_levels = [feature.levels[index] for index in tree.categories[node]]
        return f"{name} in {{{format_name_list(left_levels, max_levels)}}}"
    if threshold == np.inf:
        return f"{name} is present"
    if feature.kind == "datetime" and (date_text := format_date(threshold)):
        threshold_text = date_text
    elif feature.kind == "ordinal" and 0 <= threshold < len(feature.levels):
        threshold_text = format_name_list([feature.levels[int(threshold)]])
    else:
        threshold_text = f"{threshold:.{digit_count}g}"
    condition = f"{name} <= {threshold_text}"
    return f"{condition} or missing" if tree.missing_left[node] else condition
