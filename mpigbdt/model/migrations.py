"""The versions of the model file format, and the rules for files of earlier releases.

Version 1 is that of release 0.1. Version 2 added shared trees, several targets or quantiles, survival,
derived features and wide tables. Version 3 added ordinal features, the input rules of imported models,
standard deviations, and quantiles of several targets.
"""

from collections.abc import Mapping
from typing import Any

from mpigbdt.dataset.derived import NONZERO_OPERATION
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.objectives.registry import CUSTOM_OBJECTIVE_NAME

DEFAULT_FORMAT_VERSION = 2
WIDE_TABLE_FORMAT_VERSION = 2
EXTENDED_FORMAT_VERSION = 3
MAX_FORMAT_VERSION = 3

# The values that release 0.1 used for the settings whose default is now `auto`.
V1_DEFAULTS = {
    "l2": 1,
    "min_child_weight": 1,
    "min_samples_leaf": 1,
    "multi_output": "separate",
    "calibrate": False,
    "random_thresholds": False,
    "derive": "none",
    "early_stopping_min_delta": 0,  # Release 0.2 also lacks this key.
}

_MIN_CALENDAR_YEAR = 1000  # A smaller threshold on a yearly period is an offset from 1970.


def select_format_version(ensemble: Ensemble) -> int:
    """Return the `format_version` to write for `ensemble`.

    A predictor for version 2 would compare the value of an ordinal feature with the threshold, and not
    its level index. That fails silently if the levels are numbers, so such a model gets version 3.
    So does one with an input rule of LightGBM or XGBoost, or with outputs that such a predictor would
    convert wrongly: standard deviations, quantiles that are sorted for each of several targets, or the
    probabilities of an objective function.
    """
    has_foreign_rule = (
        ensemble.schema.absent_is_missing
        or any(feature.is_integer_coded for feature in ensemble.schema.non_numeric_features.values())
        or any(feature.operation == NONZERO_OPERATION for feature in ensemble.derived)
    )
    has_target_quantiles = len(ensemble.schema.targets) > 1 and isinstance(ensemble.settings.alpha, list)
    has_function_classes = ensemble.settings.objective == CUSTOM_OBJECTIVE_NAME and bool(ensemble.classes)
    has_new_outputs = has_target_quantiles or has_function_classes or ensemble.objective.has_stddev
    if ensemble.has_ordinal_features or has_foreign_rule or has_new_outputs:
        return EXTENDED_FORMAT_VERSION
    return DEFAULT_FORMAT_VERSION


def migrate_settings(stored_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` of a model file, with `V1_DEFAULTS` for the keys that it lacks."""
    return {**V1_DEFAULTS, **stored_settings}


def has_epoch_relative_years(ensemble: Ensemble, feature_name: str) -> bool:
    """Return whether the splits on the yearly period `feature_name` count years from 1970.

    Release 0.1 read the period 2024 from Parquet as 54. Only the thresholds record that.
    """
    feature_index = ensemble.schema.find_feature_index(feature_name)
    if ensemble.schema.features[feature_index].kind != "numeric":
        return False
    forest = ensemble.forest
    thresholds = forest.threshold[forest.feature == feature_index]
    return bool((thresholds < _MIN_CALENDAR_YEAR).any())
