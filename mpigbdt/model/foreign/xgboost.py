"""Read a model in XGBoost's JSON format."""

import json
import re
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, cycle, pairwise
from typing import Any

import numpy as np

from mpigbdt.compiled.arithmetic import log
from mpigbdt.compiled.types import Array
from mpigbdt.dataset.numbered_names import MAX_NAMED_COLUMNS, MAX_NUMBERED_COLUMNS, NumberedNames
from mpigbdt.dataset.schema import Feature
from mpigbdt.messages import log_message
from mpigbdt.model.foreign.assembly import MAX_OUTPUT_COUNT, ForeignModel, is_valid_text
from mpigbdt.model.foreign.categories import CategoryCodes
from mpigbdt.model.foreign.fields import MAX_INDEX, Fields, UnsupportedModelError
from mpigbdt.model.foreign.trees import LinkedTree
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.model.validation import CorruptModelError
from mpigbdt.objectives.base import LOG_LINK
from mpigbdt.objectives.registry import OBJECTIVES

# For each of XGBoost's objectives, the nearest one with the same link function.
_OBJECTIVES = {
    "reg:squarederror": "squared_error",
    "reg:linear": "squared_error",
    "reg:squaredlogerror": "squared_error",
    "reg:expectileerror": "squared_error",
    "reg:absoluteerror": "absolute_error",
    "reg:pseudohubererror": "huber",
    "reg:quantileerror": "quantile",
    "reg:normal": "normal",
    "count:poisson": "poisson",
    "reg:gamma": "gamma",
    "reg:tweedie": "tweedie",
    "binary:logistic": "logistic",
    "binary:logitraw": "logistic",
    "reg:logistic": "logistic",
    "multi:softprob": "softmax",
    "multi:softmax": "softmax",
    "rank:ndcg": "lambdarank",
    "rank:map": "lambdarank",
    "rank:pairwise": "lambdarank",
    "survival:cox": "cox",
    "survival:aft": "aft",
}
_MIN_BASE_PROBABILITY = 1e-6  # XGBoost keeps a base_score this far from 0 and 1.
_MAX_LISTED_LEVELS = 2**28  # For all splits together, which then take 1 GiB.
_NORMAL_OUTPUT_SCALES = (1.0, 0.5)  # They convert a mean and a log variance to a mean and a log deviation.
_LIST_PUNCTUATION = re.compile(r"[][(),]")


def read_xgboost_model(content: bytes) -> ForeignModel:
    """Parse the JSON model `content`. Raise `CorruptModelError` or `UnsupportedModelError` if that fails."""
    try:
        learner = Fields(json.loads(content)).get_object("learner")  # XGBoost also writes NaN and Infinity.
    except (RecursionError, ValueError) as error:
        raise CorruptModelError(f"it is not JSON: {error}") from None
    booster = learner.get_object("gradient_booster")
    if (booster_name := booster.get_value("name", str)) not in ("gbtree", "dart"):
        raise UnsupportedModelError(f"its booster is {reprlib.repr(booster_name)}, not gbtree or dart")
    model = (booster.get_object("gbtree") if "gbtree" in booster else booster).get_object("model")

    parameters = learner.get_object("learner_model_param")
    names = _parse_feature_names(learner, parameters.get_integer("num_feature", 1, MAX_NUMBERED_COLUMNS))
    output_count = max(
        parameters.get_integer("num_class", 0, MAX_OUTPUT_COUNT),
        parameters.get_integer("num_target", 1, MAX_OUTPUT_COUNT, default=1),
    )
    settings = _parse_objective(learner.get_object("objective"), output_count)
    base_score = _parse_base_score(parameters, learner.get_object("objective"), output_count)

    entries = model.get_value("trees", list)
    if len(entries) != model.get_object("gbtree_model_param").get_integer("num_trees", 0, MAX_INDEX):
        raise model.make_error("trees", f"has {len(entries):,} entries, which differs from num_trees")
    weight_owner = model if "weight_drop" in model else booster
    weights = np.ones(len(entries))
    if "weight_drop" in weight_owner:
        weights = weight_owner.get_finite_floats("weight_drop", len(entries))
    blocks = [Fields(entry, f"{model.prefix}trees.{index}.") for index, entry in enumerate(entries)]
    with np.errstate(over="ignore", invalid="ignore"):
        linked_trees = [
            _parse_tree(block, len(names), weight) for block, weight in zip(blocks, weights, strict=True)
        ]
    features = _convert_categories(linked_trees, learner, model, names)
    trees = list(map(_order_nodes, linked_trees, blocks, strict=True))
    trees = _order_by_output(trees, model, output_count)
    trees = _select_best_iteration(trees, learner.get_object("attributes", {}), model, output_count)
    if settings["objective"] == "normal":
        base_score *= _NORMAL_OUTPUT_SCALES
        for tree, scale in zip(trees, cycle(_NORMAL_OUTPUT_SCALES)):
            tree.value[:] *= scale if tree.value.ndim == 1 else _NORMAL_OUTPUT_SCALES
    return ForeignModel("xgboost", settings, names, features, base_score, trees)


def _parse_feature_names(learner: Fields, feature_count: int) -> Sequence[str]:
    """Return the stored feature names, or XGBoost's default names."""
    if feature_count > MAX_NAMED_COLUMNS:
        return NumberedNames(range(feature_count))
    names = _get_feature_strings(learner, "feature_names", feature_count)
    return [name.strip() for name in names] or [f"f{index}" for index in range(feature_count)]


def _get_feature_strings(learner: Fields, key: str, feature_count: int) -> list[str]:
    """Return the field `key` of `learner`, which is empty or has one string for each feature."""
    strings = learner.get_value(key, list, [])
    if len(strings) not in (0, feature_count) or not all(map(is_valid_text, strings)):
        raise learner.make_error(key, f"must hold {feature_count:,} strings, not {reprlib.repr(strings)}")
    return strings


def _parse_float_list(fields: Fields, key: str) -> Array:
    """Return the field `key`, which is a number or a list of them in a string, such as "[5E-1,1E0]"."""
    text = _LIST_PUNCTUATION.sub(" ", fields.get_value(key, str))
    return Fields({key: text}, fields.prefix).get_finite_floats(key)


def _parse_objective(objective: Fields, output_count: int) -> dict[str, Any]:
    """Return the settings of the loss."""
    name = objective.get_value("name", str)
    if name not in _OBJECTIVES:
        raise UnsupportedModelError(f"its objective {reprlib.repr(name)} has no equal here")
    if name == "reg:expectileerror" and output_count > 1:
        raise UnsupportedModelError(
            f"its objective {name} has {output_count} outputs, and only 1 is supported"
        )
    if name == "reg:normal" and output_count != len(_NORMAL_OUTPUT_SCALES):
        raise objective.make_error("name", f"is {name}, which needs 2 outputs, not {output_count}")
    settings: dict[str, Any] = {"objective": _OBJECTIVES[name]}
    if name == "reg:quantileerror":
        alphas = _parse_float_list(objective.get_object("quantile_loss_param"), "quantile_alpha").tolist()
        settings["alpha"] = alphas[0] if len(alphas) == 1 else alphas
    elif name == "reg:tweedie":
        power = objective.get_object("tweedie_regression_param").get_float("tweedie_variance_power", 1.5)
        settings |= {"objective": "poisson"} if power == 1 else {"tweedie_power": power}
    return settings


def _parse_base_score(parameters: Fields, objective: Fields, output_count: int) -> Array:
    """Return the initial raw scores [outputs]. XGBoost stores most of them after the inverse link."""
    scores = _parse_float_list(parameters, "base_score")
    if len(scores) not in (1, output_count):
        raise parameters.make_error("base_score", f"has {len(scores):,} entries for {output_count} outputs")
    scores = np.resize(scores, output_count)
    name = objective.get_value("name", str)
    if name.endswith(":logistic"):
        parameters.require_entries("base_score", scores, (scores >= 0) & (scores <= 1), "from 0 to 1")
        probabilities = scores.clip(_MIN_BASE_PROBABILITY, 1 - _MIN_BASE_PROBABILITY).astype(np.float32)
        return -log((1 / probabilities - 1).astype(np.float64))  # Near 1, the float32 rounding matters.
    if OBJECTIVES[_OBJECTIVES[name]].link is LOG_LINK:
        parameters.require_entries("base_score", scores, scores > 0, "positive")
        return log(scores)
    return scores


def _parse_tree(block: Fields, feature_count: int, weight: float) -> LinkedTree:
    """Return the tree in `block`, with its leaves times `weight`, and the category codes that go right."""
    tree_parameters = block.get_object("tree_param")
    node_count = tree_parameters.get_integer("num_nodes", 1, MAX_INDEX)
    left = block.get_integers("left_children", node_count, LEAF, node_count - 1)
    right = block.get_integers("right_children", node_count, LEAF, node_count - 1)
    is_split = left != LEAF
    block.require_entries("right_children", right, ~is_split | (right != LEAF), "a node at each split")
    # A pruned node keeps its entries, except that it gets the greatest feature index.
    features = block.get_integers("split_indices", node_count, -1)
    is_split &= features != MAX_INDEX
    is_valid_feature = ~is_split | ((features >= 0) & (features < feature_count))
    block.require_entries("split_indices", features, is_valid_feature, f"from 0 to {feature_count - 1}")

    categories = _parse_split_categories(block, is_split)
    conditions = block.get_floats("split_conditions", node_count).astype(np.float32)
    conditions[list(categories)] = 0
    block.require_entries("split_conditions", conditions, ~(is_split & np.isnan(conditions)), "a number")
    leaf_width = tree_parameters.get_integer("size_leaf_vector", 0, MAX_OUTPUT_COUNT)
    if leaf_width <= 1:
        value_key = "split_conditions"
        values = np.where(is_split, 0, conditions)
    elif "leaf_weights" in block:  # The entry of a leaf in right_children is its index in this list.
        value_key = "leaf_weights"
        leaf_count = node_count - int(is_split.sum())
        leaf_values = block.get_floats(value_key, leaf_count * leaf_width).reshape(-1, leaf_width)
        is_valid_index = is_split | ((right >= 0) & (right < leaf_count))
        block.require_entries("right_children", right, is_valid_index, f"below {leaf_count} at a leaf")
        values = np.zeros((node_count, leaf_width))
        values[~is_split] = leaf_values[right[~is_split]]
    else:
        value_key = "base_weights"
        values = block.get_floats(value_key, node_count * leaf_width).reshape(-1, leaf_width)
    block.require_entries(value_key, values, np.isfinite(values), "finite")
    return LinkedTree(
        left=left,
        right=right,
        feature=features,
        threshold=_convert_conditions(conditions),
        missing_left=block.get_integers("default_left", node_count, 0, 1).astype(bool),
        value=values.astype(np.float32).astype(np.float64) * weight,
        gain=block.get_statistics("loss_changes", node_count),
        cover=block.get_statistics("sum_hessian", node_count),
        count=np.zeros(node_count, np.int64),
        categories=categories,
    )


def _convert_conditions(conditions: Array) -> Array:
    """Return the float64 thresholds for which value <= threshold exactly if float32(value) < condition."""
    midpoints = (np.nextafter(conditions, -np.inf).astype(np.float64) + conditions) / 2
    return np.where(midpoints.astype(np.float32) < conditions, midpoints, np.nextafter(midpoints, -np.inf))


def _parse_split_categories(block: Fields, is_split: Array) -> dict[int, Array]:
    """Return the ascending codes that go right at each categorical split. `is_split` is a mask [nodes]."""
    if "split_type" not in block:
        return {}
    splits = np.flatnonzero(block.get_integers("split_type", len(is_split), 0, 1) * is_split).tolist()
    if not splits:
        return {}
    nodes = block.get_integers("categories_nodes")
    codes = block.get_integers("categories")
    starts = block.get_integers("categories_segments", len(nodes))
    stops = starts + block.get_integers("categories_sizes", len(nodes))
    is_disjoint = stops <= np.append(starts[1:], len(codes))
    block.require_entries("categories_segments", starts, is_disjoint, "disjoint ranges of categories")
    slices = dict(zip(nodes.tolist(), map(slice, starts, stops, strict=True), strict=True))
    if unlisted_splits := set(splits) - slices.keys():
        raise block.make_error("categories_nodes", f"lacks the categorical split {min(unlisted_splits)}")
    return {node: np.unique(codes[slices[node]]) for node in splits}


def _parse_stored_categories(entry: Fields) -> list[Any]:
    """Return the strings or integers that one feature's codes stand for. They may be none."""
    if "offsets" not in entry:
        categories = entry.get_value("values", list)
        if not all(isinstance(category, int | float) for category in categories):
            raise entry.make_error("values", f"must hold numbers, not {reprlib.repr(categories)}")
        return categories
    key = "utf8_bytes" if "utf8_bytes" in entry else "values"  # Before version 3.5, the bytes are signed.
    text = entry.get_integers(key, None, -128, 255).astype(np.uint8).tobytes()
    offsets = entry.get_integers("offsets", None, 0, len(text))
    entry.require_entries("offsets", offsets[1:], np.diff(offsets) >= 0, "ascending")
    try:
        return [text[start:stop].decode() for start, stop in pairwise(offsets.tolist())]
    except UnicodeDecodeError as error:
        raise entry.make_error(key, f"is not UTF-8: {error}") from None


def _convert_categories(
    trees: list[LinkedTree], learner: Fields, model: Fields, names: Sequence[str]
) -> dict[int, Feature]:
    """Replace the codes in `trees` by the levels that go left, and return the categorical features."""
    code_arrays: dict[int, list[Array]] = defaultdict(list)
    for index, feature_type in enumerate(_get_feature_strings(learner, "feature_types", len(names))):
        if feature_type == "c":
            code_arrays[index] = []
    for tree in trees:
        for node, codes in tree.categories.items():
            code_arrays[int(tree.feature[node])].append(codes)

    stored = model.get_object("cats", {})
    entries = stored.get_value("enc", list, [])
    if len(entries) not in (0, len(names)):
        raise stored.make_error("enc", f"has {len(entries):,} entries for {len(names):,} features")
    codes_by_feature = {}
    for index, arrays in code_arrays.items():
        categories = entries and _parse_stored_categories(
            Fields(entries[index], f"{stored.prefix}enc.{index}.")
        )
        if categories:
            codes_by_feature[index] = CategoryCodes.from_categories(names[index], categories)
        else:
            codes_by_feature[index] = CategoryCodes.from_codes(names[index], arrays, True)

    listed_level_count = 0
    for tree in trees:
        for node, codes in tree.categories.items():
            category_codes = codes_by_feature[tree.feature[node]]
            levels = category_codes.find_levels(codes)
            # A `Tree` lists the levels that take the other branch than a missing value, and calls that left.
            if tree.missing_left[node]:
                tree.left[node], tree.right[node] = tree.right[node], tree.left[node]
            else:
                levels = np.delete(np.arange(len(category_codes.feature.levels), dtype=np.int32), levels)
            tree.categories[node] = levels
            listed_level_count += len(levels)
            if listed_level_count > _MAX_LISTED_LEVELS:
                raise UnsupportedModelError(f"its splits list more than {_MAX_LISTED_LEVELS:,} categories")
    return {index: codes.feature for index, codes in codes_by_feature.items()}


def _order_nodes(linked_tree: LinkedTree, block: Fields) -> Tree:
    """Convert `linked_tree`, which was read from `block`, and check that it reaches all unpruned nodes."""
    tree = linked_tree.to_tree()
    pruned_count = block.get_object("tree_param").get_integer("num_deleted", 0, MAX_INDEX, default=0)
    if tree is None or len(tree.left) + pruned_count < len(linked_tree.left):
        raise block.make_error("left_children", "and right_children must name each node but the root once")
    return tree


def _order_by_output(trees: list[Tree], model: Fields, output_count: int) -> list[Tree]:
    """Return `trees` in the order in which tree t adds to output t % output_count, unless they are shared."""
    outputs = model.get_integers("tree_info", len(trees), 0, output_count - 1)
    is_shared = {tree.value.ndim > 1 for tree in trees}
    if len(is_shared) > 1:
        raise UnsupportedModelError("it mixes trees with vector leaves and trees for one output")
    if True in is_shared:
        if any(tree.value.shape[1] != output_count for tree in trees):
            raise model.make_error("trees", f"must have a size_leaf_vector of {output_count}")
        return trees
    trees_by_output: list[list[Tree]] = [[] for _ in range(output_count)]
    for tree, output in zip(trees, outputs.tolist(), strict=True):
        trees_by_output[output].append(tree)
    if len(set(map(len, trees_by_output))) > 1:
        raise model.make_error(
            "tree_info", f"must give each of the {output_count} outputs equally many trees"
        )
    return list(chain.from_iterable(zip(*trees_by_output, strict=True)))


def _select_best_iteration(
    trees: list[Tree], attributes: Fields, model: Fields, output_count: int
) -> list[Tree]:
    """Return the trees with which the class that saved the model predicts.

    After early stopping, XGBoost's estimators stop at `best_iteration`, but its `Booster` uses all trees.
    """
    if "best_iteration" not in attributes or not trees:
        return trees
    parameters = model.get_object("gbtree_model_param")
    rounds_per_iteration = parameters.get_integer("num_parallel_tree", 1, MAX_INDEX, default=1)
    best_rounds = (1 + attributes.get_integer("best_iteration", 0, MAX_INDEX)) * rounds_per_iteration
    best_trees = trees[: best_rounds * (1 if trees[0].value.ndim > 1 else output_count)]
    if "scikit_learn" in attributes:
        return best_trees
    if len(best_trees) < len(trees):
        log_message(
            f"The model has all rounds, as in Booster.predict. Its best_iteration is --rounds {best_rounds}."
        )
    return trees
