"""How XGBoost reads its input: as finite float32 values, which go left if they are below a condition."""

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.messages import emit_warning, format_name_list
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.tree import LEAF

FLOAT32_MAX = float(np.finfo(np.float32).max)


def to_split_conditions(thresholds: Array) -> Array:
    """Return the least float32 above each of `thresholds`, so that x < it exactly if x <= the threshold."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(np.float32)
        return np.where(rounded > thresholds, rounded, np.nextafter(rounded, np.float32(np.inf)))


def round_to_float32(matrix: Array, model: Ensemble) -> None:
    """Round `matrix` [rows, features] in place to finite float32 values that `model` routes the same.

    The nearest value may be across a threshold, and then the neighbor on the other side is used.
    Warn if that is across a threshold too.
    """
    forest = model.forest
    has_threshold = (forest.left != LEAF) & (forest.bitset_offsets == 0) & np.isfinite(forest.threshold)
    split_features = forest.feature[has_threshold]
    boundaries = np.cumsum(np.bincount(split_features, minlength=matrix.shape[1]))[:-1]
    thresholds_by_feature = np.split(forest.threshold[has_threshold][split_features.argsort()], boundaries)
    misrouted_names = []
    for name, column, thresholds in zip(model.feature_names, matrix.T, thresholds_by_feature, strict=True):
        thresholds.sort()
        clipped = column.clip(-FLOAT32_MAX, FLOAT32_MAX)
        rounded = clipped.astype(np.float32)
        intervals = thresholds.searchsorted(column)
        is_crossing = thresholds.searchsorted(rounded) != intervals
        directions = np.where(
            clipped > rounded, FLOAT32_MAX, np.where(clipped < rounded, -FLOAT32_MAX, rounded)
        )
        neighbors = np.nextafter(rounded[is_crossing], directions[is_crossing].astype(np.float32))
        if (thresholds.searchsorted(neighbors) != intervals[is_crossing]).any():
            misrouted_names.append(name)
        rounded[is_crossing] = neighbors
        column[:] = rounded
    if misrouted_names:
        emit_warning(
            "XGBoost reads float32, which cannot resolve the thresholds of "
            f"{format_name_list(misrouted_names)}, so some rows take other branches. "
            "Export to C or ONNX, or center and rescale the column."
        )
