"""Read a model in LightGBM's text format."""

import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.derived import NONZERO_OPERATION, ZERO_THRESHOLD, DerivedFeature
from mpigbdt.dataset.numbered_names import MAX_NAMED_COLUMNS, MAX_NUMBERED_COLUMNS, NumberedNames
from mpigbdt.dataset.schema import Feature
from mpigbdt.model.foreign.assembly import MAX_OUTPUT_COUNT, ForeignModel
from mpigbdt.model.foreign.categories import CategoryCodes, format_levels
from mpigbdt.model.foreign.fields import MAX_INDEX, Fields, UnsupportedModelError
from mpigbdt.model.foreign.pandas_categories import assign_category_lists, parse_category_lists
from mpigbdt.model.foreign.trees import LinkedTree
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.model.validation import CorruptModelError

# For each of LightGBM's objectives, the nearest one with the same link function.
_OBJECTIVES = {
    "regression": "squared_error",
    "regression_l1": "absolute_error",
    "mape": "absolute_error",
    "huber": "huber",
    "fair": "huber",
    "quantile": "quantile",
    "poisson": "poisson",
    "gamma": "gamma",
    "tweedie": "tweedie",
    "binary": "logistic",
    "cross_entropy": "logistic",
    "multiclassova": "logistic",
    "multiclass": "softmax",
    "lambdarank": "lambdarank",
    "rank_xendcg": "lambdarank",
    "custom": "custom",
}
# The two low bits of decision_type are flags, and the next two are the missing type.
_CATEGORICAL_FLAG = 1
_DEFAULT_LEFT_FLAG = 2
_MISSING_TYPE_SHIFT = 2
_NOTHING_IS_MISSING = 0
_ZERO_IS_MISSING = 1
_MAX_DECISION_TYPE = 11
_MAX_BITSET_WORD = 2**32 - 1
_PANDAS_PREFIX = "pandas_categorical:"
_PARAMETER_LINE = re.compile(r"^\[(\w+): (.*)\]$", re.MULTILINE)
_INTEGER_RANGE = re.compile(r"\[\d{1,9}:(\d{1,9})\]", re.ASCII)


def read_lightgbm_model(content: bytes) -> ForeignModel:
    """Parse the text model `content`. Raise `CorruptModelError` or `UnsupportedModelError` if that fails."""
    header, tree_blocks, parameters, category_lists = _split_sections(content)
    feature_count = 1 + header.get_integer("max_feature_idx", 0, MAX_NUMBERED_COLUMNS - 1)
    names: Sequence[str] = _get_feature_tokens(header, "feature_names", feature_count)
    if feature_count > MAX_NAMED_COLUMNS:
        names = NumberedNames(range(feature_count))
    output_count = header.get_integer("num_tree_per_iteration", 1, MAX_OUTPUT_COUNT)
    settings, leaf_scale = _parse_objective(header, parameters, output_count)
    if "average_output" in header:
        leaf_scale /= max(len(tree_blocks) // output_count, 1)

    linked_trees = [_parse_tree(block, feature_count, leaf_scale) for block in tree_blocks]
    features = _convert_categories(linked_trees, header, names, parameters, category_lists)
    derived = _redirect_zero_splits(linked_trees, tree_blocks, feature_count)
    trees = list(map(_order_nodes, linked_trees, tree_blocks, strict=True))
    target_index = header.get_integer("label_index", -1, MAX_INDEX, default=-1)
    return ForeignModel(
        "lightgbm",
        settings,
        names,
        features,
        np.zeros(output_count),
        trees,
        derived,
        target_index if target_index >= 0 else None,
    )


def _split_sections(content: bytes) -> tuple[Fields, list[Fields], Fields, list[list[Any]]]:
    """Return the header, the block of each tree, the training parameters, and the lists of categories."""
    try:
        text = "\n".join(line.rstrip(" \t\r") for line in content.decode().split("\n"))
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise CorruptModelError(f"line {line_number} is not UTF-8") from None
    body, separator, trailer = text.partition("\nend of trees")
    if not separator:
        raise CorruptModelError("the line 'end of trees' is missing")
    header_text, *tree_texts = body.split("\nTree=")
    header = _parse_block(header_text, "")
    if "tree_sizes" in header:
        header.get_integers("tree_sizes", len(tree_texts))
    tree_blocks = [_parse_block(text, f"Tree={index}: ") for index, text in enumerate(tree_texts)]

    last_line = trailer.rstrip().rpartition("\n")[2]
    category_lists = []
    if last_line.startswith(_PANDAS_PREFIX):
        category_lists = parse_category_lists(last_line.removeprefix(_PANDAS_PREFIX))
    elif last_line != "end of parameters" and header.get_value("version", str) != "v2":
        raise CorruptModelError(
            f"the last line must be 'end of parameters' or {_PANDAS_PREFIX}, not {reprlib.repr(last_line)}"
        )
    return header, tree_blocks, Fields(dict(_PARAMETER_LINE.findall(trailer)), "parameters: "), category_lists


def _parse_block(text: str, prefix: str) -> Fields:
    """Return the `key=value` lines of `text`. A line without a value is a flag."""
    return Fields(dict(line.partition("=")[::2] for line in text.split("\n")), prefix)


def _get_feature_tokens(header: Fields, key: str, feature_count: int) -> list[str]:
    """Return the field `key` of `header`, which has one token for each feature."""
    tokens = [token for token in header.get_value(key, str).split(" ") if token]
    if len(tokens) != feature_count:
        raise header.make_error(
            key, f"has {len(tokens):,} entries, but max_feature_idx is {feature_count - 1}"
        )
    return tokens


def _parse_objective(header: Fields, parameters: Fields, output_count: int) -> tuple[dict[str, Any], float]:
    """Return the settings of the loss, and the factor by which it multiplies raw scores."""
    name, *option_tokens = header.get_value("objective", str, "custom").split(" ")
    options = Fields(dict(token.partition(":")[::2] for token in option_tokens), "objective: ")
    if "sqrt" in options:
        raise UnsupportedModelError("it was trained with reg_sqrt, and no objective here squares its score")
    if name not in _OBJECTIVES:
        raise UnsupportedModelError(f"its objective {reprlib.repr(name)} has no equal here")
    if output_count > 1 and name not in ("multiclass", "multiclassova", "custom"):
        raise header.make_error("num_tree_per_iteration", f"must be 1 for {name}, not {output_count}")
    if output_count != header.get_integer("num_class", 1, MAX_OUTPUT_COUNT):
        raise header.make_error("num_class", f"must equal num_tree_per_iteration, which is {output_count}")

    settings: dict[str, Any] = {"objective": _OBJECTIVES[name]}
    if name == "custom" and output_count > 1:
        settings["objective"] = "squared_error"
    elif name == "quantile":
        settings["alpha"] = parameters.get_float("alpha", 0.9)
    elif name == "tweedie":
        power = parameters.get_float("tweedie_variance_power", 1.5)
        settings |= {"objective": "poisson"} if power == 1 else {"tweedie_power": power}
    return settings, options.get_float("sigmoid", 1.0)


def _parse_tree(block: Fields, feature_count: int, leaf_scale: float) -> LinkedTree:
    """Return the tree in `block`, with its splits before its leaves, and LightGBM's category codes."""
    if block.get_integer("is_linear", 0, 1, default=0):
        raise UnsupportedModelError("it has linear leaves (linear_tree), and leaves here are constant")
    leaf_count = block.get_integer("num_leaves", 1, MAX_INDEX)
    split_count = leaf_count - 1
    leaf_values = block.get_finite_floats("leaf_value", leaf_count)

    def parse_children(key: str) -> Array:
        children = block.get_integers(key, split_count, -leaf_count, split_count - 1)
        return np.where(children < 0, split_count + ~children, children)  # Leaf k is written as ~k.

    def append_leaves(split_entries: Array, leaf_entry: int = 0) -> Array:
        return np.concatenate([split_entries, np.full(leaf_count, leaf_entry, split_entries.dtype)])

    decision_types = block.get_integers("decision_type", split_count, 0, _MAX_DECISION_TYPE)
    thresholds = block.get_floats("threshold", split_count)
    block.require_entries("threshold", thresholds, ~np.isnan(thresholds), "a number")
    categories = _parse_bitsets(block, np.flatnonzero(decision_types & _CATEGORICAL_FLAG), thresholds)
    # LightGBM reads all values up to ZERO_THRESHOLD in magnitude as 0, so no threshold separates them.
    zero_bounds = np.where(thresholds < 0, math.nextafter(-ZERO_THRESHOLD, -math.inf), ZERO_THRESHOLD)
    thresholds = np.where(np.abs(thresholds) <= ZERO_THRESHOLD, zero_bounds, thresholds)
    is_nan_zero = decision_types >> _MISSING_TYPE_SHIFT == _NOTHING_IS_MISSING
    missing_left = np.where(is_nan_zero, thresholds > 0, decision_types & _DEFAULT_LEFT_FLAG > 0)
    covers = [
        block.get_statistics("internal_weight", split_count),
        block.get_statistics("leaf_weight", leaf_count),
    ]
    counts = [
        block.get_statistics("internal_count", split_count),
        block.get_statistics("leaf_count", leaf_count),
    ]
    with np.errstate(over="ignore"):
        values = np.concatenate([np.zeros(split_count), leaf_values * leaf_scale])
    return LinkedTree(
        left=append_leaves(parse_children("left_child"), LEAF),
        right=append_leaves(parse_children("right_child"), LEAF),
        feature=append_leaves(block.get_integers("split_feature", split_count, 0, feature_count - 1), LEAF),
        threshold=append_leaves(thresholds),
        missing_left=append_leaves(missing_left),
        value=values,
        gain=append_leaves(block.get_statistics("split_gain", split_count)),
        cover=np.concatenate(covers),
        count=np.concatenate(counts).clip(max=MAX_INDEX).astype(np.int64),
        categories=categories,
    )


def _parse_bitsets(block: Fields, splits: Array, thresholds: Array) -> dict[int, Array]:
    """Return the ascending codes that go left at each of the categorical `splits`.

    The entry of such a split in `thresholds` is the index of its bitset.
    """
    if not len(splits):
        return {}
    bitset_count = block.get_integer("num_cat", 1, MAX_INDEX)
    words = block.get_integers("cat_threshold", None, 0, _MAX_BITSET_WORD).astype("<u4")
    offsets = block.get_integers("cat_boundaries", bitset_count + 1, 0, len(words))
    block.require_entries("cat_boundaries", offsets[1:], np.diff(offsets) >= 0, "ascending")
    indices = thresholds[splits]
    is_valid = np.isin(indices, np.arange(bitset_count)) & (len(np.unique(indices)) == len(indices))
    block.require_entries(
        "threshold", indices, is_valid, "distinct indices below num_cat at categorical splits"
    )
    return {
        split: np.unpackbits(
            words[offsets[index] : offsets[index + 1]].view("u1"), bitorder="little"
        ).nonzero()[0]
        for split, index in zip(splits.tolist(), indices.astype(int).tolist(), strict=True)
    }


def _convert_categories(
    trees: list[LinkedTree],
    header: Fields,
    names: Sequence[str],
    parameters: Fields,
    category_lists: list[list[Any]],
) -> dict[int, Feature]:
    """Replace the category codes in `trees` by level indices, and return the features that have levels."""
    code_arrays: dict[int, list[Array]] = defaultdict(list)
    max_codes = np.full(len(names), np.inf)
    for index, info in enumerate(_get_feature_tokens(header, "feature_infos", len(names))):
        if info == "none":
            max_codes[index] = -1
        elif info.startswith("["):
            if match := _INTEGER_RANGE.fullmatch(info):
                max_codes[index] = int(match[1])
        else:
            codes = Fields({"feature_infos": info.replace(":", " ")}).get_integers("feature_infos", None, -1)
            code_arrays[index].append(codes[codes >= 0])
            max_codes[index] = codes.max(initial=-1)
    for tree in trees:
        for node, codes in tree.categories.items():
            code_arrays[int(tree.feature[node])].append(codes)

    categories_by_feature = {}
    if category_lists:
        is_categorical = np.zeros(len(names), bool)
        is_categorical[list(code_arrays)] = True
        # This also lists the constant columns, which have no type in feature_infos.
        declared_tokens = set(parameters.get_value("categorical_feature", str, "").split(","))
        is_categorical |= [str(index) in declared_tokens for index in range(len(names))]
        categories_by_feature = assign_category_lists(category_lists, names, max_codes, is_categorical)
    features = {}
    codes_by_feature = {}
    for index in code_arrays.keys() | categories_by_feature.keys():
        if index not in categories_by_feature:
            codes_by_feature[index] = CategoryCodes.from_codes(names[index], code_arrays[index], False)
        elif index in code_arrays or max_codes[index] < 0:
            codes_by_feature[index] = CategoryCodes.from_categories(
                names[index], categories_by_feature[index]
            )
        else:
            features[index] = Feature(
                names[index], "ordinal", tuple(format_levels(categories_by_feature[index]))
            )
    for tree in trees:
        for node, codes in tree.categories.items():
            tree.categories[node] = codes_by_feature[tree.feature[node]].find_levels(codes)
    return features | {index: codes.feature for index, codes in codes_by_feature.items()}


def _redirect_zero_splits(
    trees: list[LinkedTree], blocks: list[Fields], feature_count: int
) -> list[DerivedFeature]:
    """Return the derived features that `zero_as_missing` needs, and change `trees` to split on them.

    A feature needs one if a split sends 0 against its threshold. All splits that treat 0 as they treat a
    missing value then use it, so that SHAP values still see one feature.
    """
    needs_derived = np.zeros(feature_count + 1, bool)  # The last entry serves the leaves.
    split_masks = []
    for tree, block in zip(trees, blocks, strict=True):
        decision_types = block.get_integers("decision_type")
        is_zero_missing = np.zeros(len(tree.left), bool)
        is_zero_missing[: len(decision_types)] = decision_types >> _MISSING_TYPE_SHIFT == _ZERO_IS_MISSING
        follows_threshold = (tree.threshold > 0) == tree.missing_left
        is_numeric = np.ones(len(tree.left), bool)
        is_numeric[list(tree.categories)] = False
        needs_derived[tree.feature[is_numeric & is_zero_missing & ~follows_threshold]] = True
        split_masks.append(is_numeric & (is_zero_missing | follows_threshold))
    derived_indices = feature_count - 1 + needs_derived.cumsum()
    for tree, split_mask in zip(trees, split_masks, strict=True):
        is_redirected = split_mask & needs_derived[tree.feature]
        tree.feature[is_redirected] = derived_indices[tree.feature[is_redirected]]
    return [DerivedFeature(NONZERO_OPERATION, (index,)) for index in np.flatnonzero(needs_derived).tolist()]


def _order_nodes(linked_tree: LinkedTree, block: Fields) -> Tree:
    """Convert `linked_tree`, which was read from `block`, and check that it reaches all of its nodes."""
    tree = linked_tree.to_tree()
    if tree is None or len(tree.left) < len(linked_tree.left):
        raise block.make_error("left_child", "and right_child must name each node but the root exactly once")
    return tree
