"""Converts LightGBM's parameters."""

import math
import os
from collections.abc import Mapping
from typing import ClassVar

from mpigbdt.config import Column
from mpigbdt.config.peer_parameters import LIGHTGBM_PARAMETERS
from mpigbdt.conversion.base import Conversion, parse_scalar
from mpigbdt.errors import InputError

_NAME_PREFIX = "name:"
_INFERRED_COLUMNS = "auto"  # As `categorical_feature`, it selects the columns of a categorical type.
_SAMPLING_VALUES_BY_NAME = {"boosting": ("gbdt", "gbrt", "goss"), "data_sample_strategy": ("bagging", "goss")}
_DEFAULT_CUTOFFS = (1, 2, 3, 4, 5)
_NO_METRIC_NAMES = ("none", "null", "na", "custom")
_MAX_POISSON_DELTA_STEP = 20
_L2_NAMES = ("regression", "regression_l2", "l2", "mean_squared_error", "mse")
_RMSE_NAMES = ("l2_root", "root_mean_squared_error", "rmse")
_L1_NAMES = ("regression_l1", "l1", "mean_absolute_error", "mae")
_MAPE_NAMES = ("mape", "mean_absolute_percentage_error")
_XENDCG_NAMES = ("rank_xendcg", "xendcg", "xe_ndcg", "xe_ndcg_mart", "xendcg_mart")


class LightgbmConversion(Conversion):
    """The config that equals a set of LightGBM's parameters."""

    library_name = "LightGBM"
    parameters = LIGHTGBM_PARAMETERS
    prefers_main_name = True
    objective_by_name: ClassVar = {
        **dict.fromkeys(_L2_NAMES + _RMSE_NAMES, "squared_error"),
        **dict.fromkeys(_L1_NAMES, "absolute_error"),
        **{name: name for name in ("quantile", "poisson", "gamma", "tweedie", "lambdarank")},
        "binary": "logistic",
        "multiclass": "softmax",
        "softmax": "softmax",
    }
    nearest_objective_by_name: ClassVar = {
        **dict.fromkeys(["huber", "fair"], "huber"),
        **dict.fromkeys(_MAPE_NAMES, "absolute_error"),
        **dict.fromkeys(["cross_entropy", "xentropy", "cross_entropy_lambda", "xentlambda"], "logistic"),
        **dict.fromkeys(["multiclassova", "multiclass_ova", "ova", "ovr"], "softmax"),
        **dict.fromkeys(_XENDCG_NAMES, "lambdarank"),
    }
    metric_by_name: ClassVar = {
        **dict.fromkeys(_L2_NAMES, "mse"),
        **dict.fromkeys(_RMSE_NAMES, "rmse"),
        **dict.fromkeys(_L1_NAMES, "mae"),
        **dict.fromkeys(_MAPE_NAMES, "mape"),
        **dict.fromkeys(["binary_logloss", "binary", "cross_entropy", "xentropy"], "logloss"),
        **dict.fromkeys(["multi_logloss", "multiclass", "softmax"], "logloss"),
        **dict.fromkeys(["binary_error", "multi_error"], "accuracy"),
        **dict.fromkeys(["ndcg", "lambdarank", *_XENDCG_NAMES], "ndcg"),
        **dict.fromkeys(["map", "mean_average_precision"], "map"),
        **{name: name for name in ("auc", "average_precision", "r2")},
    }
    loss_metric_by_objective: ClassVar = {
        "quantile": ["quantile"],
        "poisson": ["poisson"],
        "gamma": ["gamma", "gamma_deviance"],
        "tweedie": ["tweedie"],
    }

    def _convert_parameters(self) -> None:
        """Fill in `model`, `data` and `output`."""
        has_class_weights = any(map(self.is_changed, ("is_unbalance", "scale_pos_weight", "class_weight")))
        # LightGBM's estimators choose the objective from the labels, and only its classifier weights classes.
        if "objective" in self._explicit_items or not ("objective" in self._null_names or has_class_weights):
            self._convert_objective()
        if self.model.get("objective") == "quantile":
            self._copy_values("alpha")
        self._copy_values("num_iterations learning_rate")
        self.model |= {"method": "hist", "growth": "leafwise"}
        self._copy_values("max_bin num_leaves")
        self.model["max_depth"] = max(self.get_value("max_depth"), 0)
        self.model["min_samples_leaf"] = self.get_value("min_data_in_leaf") or 1
        self._copy_values("min_sum_hessian_in_leaf lambda_l1 lambda_l2 min_gain_to_split")
        self._convert_row_sampling()
        self._copy_values("feature_fraction feature_fraction_bynode extra_trees")
        self._convert_seed()
        if self.get_value("objective") == "poisson":
            self._rescale_poisson()
        if self.get_value("input_model"):
            self._copy_values("input_model")
        elif not self.get_value("boost_from_average"):
            self.model["base_score"] = 0.0
        self._convert_class_weights()
        self._convert_constraints()
        if "interactions" in self.model:
            self.add_difference("interaction_constraints", "add any unlisted feature to data.ignore")
        self._convert_stopping()
        self._convert_data()

    def _convert_row_sampling(self) -> None:
        """Set `row_sample`. Without GOSS, LightGBM samples only if `bagging_freq` is positive."""
        for name, supported_values in _SAMPLING_VALUES_BY_NAME.items():
            value = self.get_value(name).lower()
            if value not in supported_values:
                self.add_unsupported(name)
            elif value == "goss":
                self.model["sampling_method"] = "gradient"
                self.model["row_sample"] = round(
                    self.get_value("top_rate") + self.get_value("other_rate"), 12
                )
                self.add_difference(name, "top_rate + other_rate of the rows are drawn by their gradients")
        if "sampling_method" in self.model:
            return
        frequency = self.get_value("bagging_freq")
        self.model["row_sample"] = self.get_value("bagging_fraction") if frequency > 0 else 1.0
        if self.is_changed("bagging_fraction") and frequency <= 0:
            self.add_difference(
                "bagging_fraction", "LightGBM ignores it without bagging_freq, so it is unused"
            )
        elif self.is_changed("bagging_fraction") and frequency > 1:
            self.add_difference("bagging_freq", "mpigbdt draws a new sample in every round")

    def _rescale_poisson(self) -> None:
        """Account for the factor exp(`poisson_max_delta_step`) in LightGBM's Poisson hessians."""
        step = self.get_value("poisson_max_delta_step")
        if not 0 < step <= _MAX_POISSON_DELTA_STEP:
            item = self.format_item("poisson_max_delta_step")
            raise InputError(f"{item} should be above 0 and at most {_MAX_POISSON_DELTA_STEP}")
        self._rescale_for_hessians(math.exp(step))

    def _convert_class_weights(self) -> None:
        """Set `class_weight` from the one parameter that weights classes."""
        weights_by_name = {}
        if self.is_changed("class_weight"):
            weights = self.get_value("class_weight")
            if isinstance(weights, Mapping):
                weights = {label: parse_scalar("class_weight", weights[label], float) for label in weights}
            weights_by_name["class_weight"] = weights
        binary_weights = {
            "is_unbalance": "balanced",
            "scale_pos_weight": {1: self.get_value("scale_pos_weight")},
        }
        for name in filter(self.is_changed, binary_weights):
            if self.model.get("objective", "logistic") == "logistic":
                weights_by_name[name] = binary_weights[name]
            else:
                self.add_difference(name, "it applies only to the objective binary, so it is unused")
        if len(weights_by_name) > 1:
            raise InputError(f"{' and '.join(map(self.format_item, weights_by_name))} are both set; keep one")
        if weights_by_name:
            [self.model["class_weight"]] = weights_by_name.values()

    def _convert_stopping(self) -> None:
        """Set `metrics` and `early_stopping_rounds`."""
        names = [name.lower() for name in self.get_list("metric") if name.lower() not in _NO_METRIC_NAMES]
        if not self.is_changed("metric") and self.model.get("objective") == "lambdarank":
            names = ["ndcg"]
        cutoffs = sorted(self.get_list("eval_at", int)) or _DEFAULT_CUTOFFS
        metric_names = []
        for name in dict.fromkeys(names):
            has_cutoff = self.metric_by_name.get(name) in ("ndcg", "map")
            metric_names += [f"{name}@{cutoff}" for cutoff in cutoffs] if has_cutoff else [name]
        stops_early = self.get_value("early_stopping_round") > 0
        self._convert_metrics("metric", metric_names, int(stops_early))
        if stops_early:
            self._copy_values("early_stopping_round")
            if len(metric_names) > 1 and not self.get_value("first_metric_only"):
                self.add_difference("early_stopping_round", "only the first metric decides, not all of them")

    def _convert_data(self) -> None:
        """Fill in `data` and `output`."""
        if train_path := self.get_value("data"):
            self.data["train"] = train_path
        if valid_paths := [path for path in self.get_list("valid") if path != train_path]:
            self.data["valid"] = valid_paths
        if len(valid_paths) > 1:
            self.add_difference("valid", "mpigbdt scores these files as one table")
        if train_path or self.is_changed("header"):
            self.data["header"] = self.get_value("header")
        name_by_key = {"target": "label_column", "weight": "weight_column", "group": "group_column"}
        for key, name in name_by_key.items():
            if self.is_changed(name) or (key == "target" and train_path):
                self.data[key] = _parse_column(name, self.get_value(name))
        for key, name in {"ignore": "ignore_column", "categorical": "categorical_feature"}.items():
            if columns := self._get_columns(name):
                self.data[key] = columns
        if output := self.get_value("output_model"):
            stem, suffix = os.path.splitext(output)
            # The LightGBM model at that path must not be overwritten.
            self.output = f"{stem}.mpigbdt.json" if suffix == ".json" else f"{stem}.json"

    def _get_columns(self, name: str) -> list[Column]:
        """Return the columns of the parameter `name`: a list, or text such as `0,1` or `name:a,b`."""
        value = self.get_value(name)
        tokens = self.get_list(name)
        if tokens and tokens[0].startswith(_NAME_PREFIX):
            return [token.removeprefix(_NAME_PREFIX) for token in tokens]
        if isinstance(value, list | tuple):
            return [item if isinstance(item, str) else parse_scalar(name, item, int) for item in value]
        return [] if value == _INFERRED_COLUMNS else [_parse_column(name, token) for token in tokens]


def _parse_column(name: str, token: str) -> Column:
    """Return the column name in a `token` such as `name:age`, or else its index. `name` is the parameter."""
    if token.startswith(_NAME_PREFIX):
        return token.removeprefix(_NAME_PREFIX)
    return parse_scalar(f"{name}, without the prefix {_NAME_PREFIX!r},", token, int)
