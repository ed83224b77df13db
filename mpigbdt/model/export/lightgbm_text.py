"""Serialize an ensemble in version 4 of LightGBM's text format."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.derived import ZERO_THRESHOLD
from mpigbdt.dataset.schema import OFFSET_ROLES
from mpigbdt.errors import InputError
from mpigbdt.io.cells.tokens import normalize_number_token
from mpigbdt.messages import format_name_list, log_message
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.export.leaf_sums import fold_base_score, sum_leaves
from mpigbdt.model.export.lightgbm_inputs import map_pandas_categories
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.objectives.registry import CUSTOM_OBJECTIVE_NAME, get_default_objective

# The bits of LightGBM's decision_type.
_CATEGORICAL = 1
_MISSING_LEFT = 2
_NAN_IS_MISSING = 8
_MAX_ROW_COUNT = 2**31 - 1  # LightGBM stores row counts as int32.
_MAX_GAIN = 3e38  # LightGBM stores gains as float32.
_BITSET_WORD_BITS = 32
# For each objective, a LightGBM objective with the same link function.
_OBJECTIVES = {
    "squared_error": "regression",
    "absolute_error": "regression_l1",
    "huber": "huber",
    "quantile": "quantile",
    "poisson": "poisson",
    "gamma": "gamma",
    "tweedie": "tweedie",
    "logistic": "binary sigmoid:1",
    "exponential": "binary sigmoid:2",
    "softmax": "multiclass num_class:{output_count}",
    "lambdarank": "lambdarank",
    "cox": "poisson",
    "aft": "poisson",
    "custom": "regression",
}


def to_lightgbm_text(model: Ensemble) -> str:
    """Return the LightGBM model file for `model`, which has neither shared trees nor derived features.

    Raise `InputError` if LightGBM cannot reproduce the model's predictions.
    """
    _validate_exportable(model)
    _warn_of_number_levels(model)
    features = model.schema.features
    pandas_categories = {
        index: map_pandas_categories(feature.levels)
        for index, feature in enumerate(features)
        if feature.has_levels
    }
    level_indexes = {index: np.array([*mapping.values()]) for index, mapping in pandas_categories.items()}
    tree_blocks = [
        f"Tree={tree_index}\n{_format_tree(tree, level_indexes)}\n\n"
        for tree_index, tree in enumerate(fold_base_score(model))
    ]
    objective_name = model.objective.name
    if objective_name == CUSTOM_OBJECTIVE_NAME and model.classes:
        objective_name = get_default_objective(model.objective.task)
    header = {
        "version": "v4",
        "num_class": model.output_count,
        "num_tree_per_iteration": model.output_count,
        "label_index": 0,
        "max_feature_idx": len(features) - 1,
        "objective": _OBJECTIVES[objective_name].format(output_count=model.output_count),
        "feature_names": _sanitize_names(model.feature_names),
        "feature_infos": _format_feature_infos(model, level_indexes),
        "tree_sizes": [len(block) for block in tree_blocks],
    }
    categories_json = json.dumps([list(mapping) for mapping in pandas_categories.values()])
    return (
        f"tree\n{_format_fields(header)}\n{''.join(tree_blocks)}end of trees\n\n"
        f"pandas_categorical:{categories_json}\n"
    )


def _format_feature_infos(model: Ensemble, level_indexes: dict[int, Array]) -> list[str]:
    """Format the codes of each categorical feature and a value range for each other one, as lleaves needs.

    A model does not record the range of its training values, so this is the range of the thresholds.
    """
    forest = model.forest
    has_threshold = (forest.left != LEAF) & np.isfinite(forest.threshold)
    minima, maxima = np.full((2, len(model.schema.features)), np.nan)
    np.fmin.at(minima, forest.feature[has_threshold], forest.threshold[has_threshold])
    np.fmax.at(maxima, forest.feature[has_threshold], forest.threshold[has_threshold])
    return [
        ":".join(map(str, range(-1, len(level_indexes[index]))))
        if index in level_indexes
        else f"[{low}:{high}]"
        for index, (low, high) in enumerate(zip(np.nan_to_num(minima), np.nan_to_num(maxima), strict=True))
    ]


def _validate_exportable(model: Ensemble) -> None:
    """Raise `InputError` if the objective, an offset or a threshold of `model` has no LightGBM equivalent."""
    if model.objective.parts:
        raise InputError(
            f"the model has {model.output_count} targets or quantiles, but LightGBM predicts only one. "
            "Export to C or ONNX."
        )
    if model.objective.name not in _OBJECTIVES:
        raise InputError(f"LightGBM has no objective like {model.objective.name}. Export to C or ONNX.")
    for role in OFFSET_ROLES:
        if role in model.schema.roles:
            raise InputError(
                f"LightGBM's format has no input for the {role} column {model.schema.roles[role]!r}. "
                "Export to C or ONNX, or pass --without-offset and add it to LightGBM's raw score yourself."
            )
    forest = model.forest
    near_zero_nodes = np.flatnonzero((forest.threshold != 0) & (np.abs(forest.threshold) <= ZERO_THRESHOLD))
    if near_zero_nodes.size and not model.schema.imported_from:  # An import has them for its splits at 0.
        node = near_zero_nodes[0]
        raise InputError(
            f"the model splits {model.feature_names[forest.feature[node]]!r} at {forest.threshold[node]}, "
            "but LightGBM reads every value within 1e-35 of zero as zero. "
            "Export to C or ONNX, or rescale the column."
        )


def _warn_of_number_levels(model: Ensemble) -> None:
    """Log a warning for features whose levels are numbers, which have too many notations to list."""
    names = [
        feature.name
        for feature in model.schema.features
        if feature.levels and all(map(normalize_number_token, feature.levels))
    ]
    if names:
        log_message(
            f"warning: the categories of {format_name_list(names)} are numbers. LightGBM reads a pandas "
            "category that is a string in an unusual notation, such as '10e2', as missing. "
            "Pass numbers, or use Model.matrix."
        )


def _format_tree(tree: Tree, level_indexes: dict[int, Array]) -> str:
    """Format the block of `tree`.

    LightGBM numbers splits and leaves separately, and refers to leaf k as ~k.
    `level_indexes` has, for each feature with levels, the index of the level of each LightGBM code.
    Several codes may share a level, so an ordinal split is written as a categorical one.
    """
    is_split = tree.left != LEAF
    splits = np.flatnonzero(is_split)
    leaves = np.flatnonzero(~is_split)
    node_ids = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))
    thresholds = tree.threshold.astype(object)
    decision_types = _NAN_IS_MISSING + _MISSING_LEFT * tree.missing_left
    bitsets: list[Array] = []
    left = tree.left.copy()
    right = tree.left + 1
    for node in np.flatnonzero(np.isin(tree.feature, list(level_indexes))).tolist():
        levels = level_indexes[tree.feature[node]]
        is_ordinal = node not in tree.categories
        goes_left = levels <= tree.threshold[node] if is_ordinal else np.isin(levels, tree.categories[node])
        if is_ordinal and tree.missing_left[node]:  # LightGBM's categorical splits send missing values right.
            goes_left = ~goes_left
            left[node], right[node] = right[node], left[node]
        thresholds[node] = len(bitsets)
        decision_types[node] = _CATEGORICAL + _NAN_IS_MISSING
        bitsets.append(_build_bitset(np.flatnonzero(goes_left)))
    row_counts = np.maximum(tree.node_weights // (1 + tree.node_weights[0] // _MAX_ROW_COUNT), 1)
    fields = {
        "num_leaves": len(leaves),
        "num_cat": len(bitsets),
        "split_feature": tree.feature[splits],
        "split_gain": np.clip(tree.gain[splits], 0, _MAX_GAIN),
        "threshold": thresholds[splits],
        "decision_type": decision_types[splits],
        "left_child": node_ids[left[splits]],
        "right_child": node_ids[right[splits]],
        "leaf_value": tree.value[leaves],
        "leaf_weight": tree.cover[leaves],
        "leaf_count": row_counts[leaves],
        "internal_value": (sum_leaves(tree, tree.value * row_counts) / row_counts)[splits],
        "internal_weight": tree.cover[splits],
        "internal_count": row_counts[splits],
    }
    if bitsets:
        fields["cat_boundaries"] = np.cumsum([0, *map(len, bitsets)])
        fields["cat_threshold"] = np.concatenate(bitsets)
    return _format_fields(fields | {"is_linear": 0, "shrinkage": 1})


def _build_bitset(codes: Array) -> Array:
    """Return little-endian uint32 words in which the bits at `codes` are set."""
    word_count = codes.max(initial=0) // _BITSET_WORD_BITS + 1
    bits = np.zeros(word_count * _BITSET_WORD_BITS, bool)
    bits[codes] = True
    return np.packbits(bits, bitorder="little").view("<u4")


def _sanitize_names(names: Sequence[str]) -> list[str]:
    """Return unique `names` without the characters that delimit this format or LightGBM's JSON dump."""
    sanitized_names: dict[str, None] = {}
    for name in names:
        name = re.sub(r'[\s\x00-\x1f",:=\[\]{}\\]', "_", name)
        while not name or name in sanitized_names:
            name += "_"
        sanitized_names[name] = None
    return list(sanitized_names)


def _format_fields(fields: dict[str, Any]) -> str:
    """Format `fields` as `key=value` lines. The elements of a list or array are separated by spaces."""
    lines = []
    for key, value in fields.items():
        if isinstance(value, np.ndarray):
            value = value.tolist()
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        lines.append(f"{key}={text}\n")
    return "".join(lines)
