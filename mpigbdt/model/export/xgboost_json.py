"""Serialize an ensemble in XGBoost's JSON model format.

The file is strict JSON with a scalar `base_score` and the plainest objective for each link function,
which is what ROOT's `RBDT::LoadXGBoost` accepts. It has no feature names, because XGBoost would then
reject a plain matrix.
"""

from typing import Any

import numpy as np
import orjson

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import OFFSET_ROLES, Feature
from mpigbdt.dataset.table import compute_offsets
from mpigbdt.errors import InputError
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.export.leaf_sums import fold_base_score, sum_leaves
from mpigbdt.model.export.output_transform import get_output_transform
from mpigbdt.model.export.xgboost_inputs import FLOAT32_MAX, to_split_conditions
from mpigbdt.model.tree import LEAF, Tree

_XGBOOST_VERSION = (3, 5, 1)  # The release whose format this follows.
_ROOT_PARENT = 2**31 - 1
_FLOAT32_OVERFLOW = 1e39  # JSON has no infinity, but this number is read as one.
# By output function: the objective, and the `base_score` that it turns into a margin of 0.
_OBJECTIVES: dict[str, tuple[dict[str, Any], str]] = {
    "identity": ({"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}}, "0"),
    "exp": ({"name": "count:poisson", "poisson_regression_param": {"max_delta_step": "0.7"}}, "1"),
    "sigmoid": ({"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}}, "0.5"),
}


def to_xgboost_json(model: Ensemble) -> bytes:
    """Return the XGBoost model file for `model`, which has neither shared trees nor derived features.

    Raise `InputError` if XGBoost cannot reproduce the model's predictions.
    """
    for role in OFFSET_ROLES:
        if role in model.schema.roles:
            raise InputError(
                f"XGBoost's format has no input for the {role} column {model.schema.roles[role]!r}. "
                "Export to C or ONNX, or pass --without-offset and give XGBoost offset + log(exposure) "
                "as base_margin."
            )
    objective, base_score, scale = _select_objective(model)
    features = model.schema.features
    trees = fold_base_score(model)
    is_multiclass = objective["name"] == "multi:softprob"
    booster = {
        "cats": _format_levels(model),
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": np.arange(0, len(trees) + 1, model.output_count),
        "tree_info": np.arange(len(trees)) % model.output_count,
        "trees": [_format_tree(tree, index, scale, model) for index, tree in enumerate(trees)],
    }
    learner = {
        "attributes": {},
        "feature_names": [],
        "feature_types": ["c" if feature.kind == "categorical" else "float" for feature in features],
        "gradient_booster": {"model": booster, "name": "gbtree"},
        "learner_model_param": {
            "base_score": base_score,
            "boost_from_average": "0",
            "num_class": str(model.output_count if is_multiclass else 0),
            "num_feature": str(len(features)),
            "num_target": str(1 if is_multiclass else model.output_count),
        },
        "objective": objective,
    }
    return orjson.dumps({"learner": learner, "version": _XGBOOST_VERSION}, option=orjson.OPT_SERIALIZE_NUMPY)


def _select_objective(model: Ensemble) -> tuple[dict[str, Any], str, float]:
    """Return the XGBoost objective with the link function of `model`, its `base_score` and a leaf factor."""
    transform = get_output_transform(model.objective)
    if transform.is_softmax:
        parameters = {"num_class": str(model.output_count)}
        return {"name": "multi:softprob", "softmax_multiclass_param": parameters}, "0", 1.0
    if transform.sorted_groups == (range(model.output_count),):
        parameters = {"quantile_alpha": str(np.ravel(model.settings.alpha).tolist())}
        return {"name": "reg:quantileerror", "quantile_loss_param": parameters}, "0", 1.0
    # Of two classes, XGBoost predicts only the positive one, whose log-odds rise with the raw score.
    functions = {
        (column.function, abs(column.scale)) for column in transform.columns if column.function in _OBJECTIVES
    }
    if len(functions) > 1 or transform.sorted_groups:
        raise InputError(
            f"XGBoost has no objective with the outputs of model.objective {model.objective.name}. "
            "Export to C or ONNX."
        )
    [(function, scale)] = functions
    return *_OBJECTIVES[function], scale


def _format_levels(model: Ensemble) -> dict[str, Any]:
    """Format the levels of the features, by which XGBoost recodes the categories of a frame."""
    if not any(feature.levels for feature in model.schema.features):
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    encodings = []
    sorted_indexes: list[int] = []
    feature_segments = [0]
    for feature in model.schema.features:
        levels = [level.encode() for level in feature.levels]
        offsets = compute_offsets(np.array([*map(len, levels)], np.int64)).tolist() if levels else []
        text = np.frombuffer(b"".join(levels), np.uint8)
        # XGBoost 3.1 reads the key `values`, and 3.5 `utf8_bytes`.
        encodings.append({"offsets": offsets, "utf8_bytes": text, "values": text.view(np.int8)})
        sorted_indexes += sorted(range(len(levels)), key=levels.__getitem__)
        feature_segments.append(len(sorted_indexes))
    return {"enc": encodings, "feature_segments": feature_segments, "sorted_idx": sorted_indexes}


def _format_tree(tree: Tree, tree_index: int, scale: float, model: Ensemble) -> dict[str, Any]:
    """Format `tree` of `model`, with its leaves multiplied by `scale`.

    XGBoost sends a split's categories right, and no condition sends every float32 left. So the children of
    categorical and presence splits are swapped. That moves the nodes, since a right child must be left + 1.
    """
    is_split = tree.left != LEAF
    values = tree.value * scale
    if np.abs(values).max() > FLOAT32_MAX:
        raise InputError(
            f"tree {tree_index} has a leaf value of magnitude {np.abs(values).max():g}, but XGBoost stores "
            f"float32, up to {FLOAT32_MAX:g}. Export to C or ONNX, or rescale the target."
        )
    is_categorical = np.zeros(len(is_split), bool)
    is_categorical[list(tree.categories)] = True
    is_presence = is_split & (tree.threshold == np.inf)
    is_swapped = is_categorical | is_presence
    order = np.arange(len(is_split))  # It maps new node indexes to old ones.
    order[tree.left[is_swapped]] += 1
    order[tree.left[is_swapped] + 1] -= 1

    conditions = np.where(is_split, to_split_conditions(tree.threshold), values.astype(np.float32))
    conditions[is_presence] = -np.inf
    # XGBoost weights SHAP values by `sum_hessian`, and `Model.contributions` by `node_weights`.
    leaf_weights = np.maximum(tree.node_weights, 1)
    weights = sum_leaves(tree, leaf_weights)
    left = tree.left[order]
    splits = np.flatnonzero(left != LEAF)
    parents = np.full(len(order), _ROOT_PARENT)
    parents[left[splits]] = splits
    parents[left[splits] + 1] = splits
    categorical_nodes = np.flatnonzero(is_categorical[order])
    category_sets = [
        _get_nonempty_categories(tree.categories[node], model.schema.features[tree.feature[node]])
        for node in order[categorical_nodes].tolist()
    ]
    category_counts = np.array([*map(len, category_sets)], np.int64)
    return {
        "base_weights": (sum_leaves(tree, values * leaf_weights) / weights)[order].astype(np.float32),
        "categories": np.concatenate([np.empty(0, np.int32), *category_sets]),
        "categories_nodes": categorical_nodes,
        "categories_segments": compute_offsets(category_counts)[:-1],
        "categories_sizes": category_counts,
        "default_left": (is_categorical | (tree.missing_left != is_presence))[order].astype(np.uint8),
        "id": tree_index,
        "left_children": left,
        "loss_changes": tree.gain[order].clip(0, FLOAT32_MAX).astype(np.float32),
        "parents": parents,
        "right_children": np.where(left == LEAF, LEAF, left + 1),
        "split_conditions": _replace_infinities(conditions[order]),
        "split_indices": np.maximum(tree.feature[order], 0),
        "split_type": is_categorical[order].astype(np.uint8),
        "sum_hessian": weights[order].astype(np.float32),
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(model.schema.features)),
            "num_nodes": str(len(order)),
            "size_leaf_vector": "1",
        },
    }


def _get_nonempty_categories(codes: Array, feature: Feature) -> Array:
    """Return `codes`, or a code that no level of `feature` has in place of an empty set, which is invalid."""
    return codes if len(codes) else np.array([len(feature.levels)], np.int32)


def _replace_infinities(values: Array) -> Array:
    """Return the float32 `values`, as float64 with `_FLOAT32_OVERFLOW` for infinity if they have any."""
    if np.isfinite(values).all():
        return values
    return values.astype(np.float64).clip(-_FLOAT32_OVERFLOW, _FLOAT32_OVERFLOW)
