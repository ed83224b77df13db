"""Converts XGBoost's parameters."""

import math
from collections.abc import Mapping
from typing import ClassVar

from mpigbdt.config.peer_parameters import XGBOOST_PARAMETERS
from mpigbdt.conversion.base import Conversion, parse_scalar
from mpigbdt.errors import InputError

_METHOD_BY_NAME = {"exact": "exact", **dict.fromkeys(["auto", "hist", "approx", "gpu_hist"], "hist")}
_SAMPLING_METHOD_BY_NAME = {"uniform": "uniform", "gradient_based": "gradient"}
_GROWTH_BY_POLICY = {"depthwise": "depthwise", "lossguide": "leafwise"}
_MULTI_OUTPUT_BY_STRATEGY = {"one_output_per_tree": "separate", "multi_output_tree": "shared"}
_DIFFERENCE_BY_OBJECTIVE = {
    "binary:logitraw": "predictions are probabilities, unless raw scores are requested",
    "survival:cox": "times must be positive, and data.event must be 0 where they are censored",
    **dict.fromkeys(
        ["multi:softprob", "multi:softmax", "count:poisson", "reg:gamma"],
        "XGBoost's hessians match those here only on average",
    ),
    "rank:ndcg": "mpigbdt selects and weights pairs as LightGBM does",
    **dict.fromkeys(
        ["reg:absoluteerror", "reg:quantileerror"], "mpigbdt fits leaves by a line search, without smoothing"
    ),
}
_FIXED_BASE_SCORE = 0.5  # XGBoost starts from this if `boost_from_average` is false.
_UNLIMITED_CUTOFF = 1_000_000


class XgboostConversion(Conversion):
    """The config that equals a set of XGBoost's parameters."""

    library_name = "XGBoost"
    parameters = XGBOOST_PARAMETERS
    objective_by_name: ClassVar = {
        **dict.fromkeys(["reg:squarederror", "reg:linear"], "squared_error"),
        "reg:absoluteerror": "absolute_error",
        "reg:quantileerror": "quantile",
        "count:poisson": "poisson",
        "reg:gamma": "gamma",
        "reg:tweedie": "tweedie",
        **dict.fromkeys(["binary:logistic", "binary:logitraw", "reg:logistic"], "logistic"),
        **dict.fromkeys(["multi:softprob", "multi:softmax"], "softmax"),
        "rank:ndcg": "lambdarank",
        "survival:cox": "cox",
    }
    nearest_objective_by_name: ClassVar = {
        "reg:pseudohubererror": "huber",
        **dict.fromkeys(["reg:squaredlogerror", "reg:squaredlog1perror"], "tweedie"),
        "reg:expectileerror": "squared_error",
        "reg:normal": "normal",
        "binary:hinge": "logistic",
        **dict.fromkeys(["rank:pairwise", "rank:map"], "lambdarank"),
        "survival:aft": "aft",
    }
    metric_by_name: ClassVar = {
        **dict.fromkeys(["logloss", "mlogloss"], "logloss"),
        **dict.fromkeys(["error", "merror"], "accuracy"),
        "aucpr": "average_precision",
        **{name: name for name in ("rmse", "mae", "mape", "auc", "ndcg", "map")},
    }
    loss_metric_by_objective: ClassVar = {
        "quantile": ["quantile"],
        "poisson": ["poisson-nloglik"],
        "gamma": ["gamma-nloglik", "gamma-deviance"],
        "tweedie": ["tweedie-nloglik"],
        "cox": ["cox-nloglik"],
    }

    def _convert_parameters(self) -> None:
        """Fill in `model` and `data`."""
        self._convert_objective()
        objective = self.model.get("objective")
        if description := _DIFFERENCE_BY_OBJECTIVE.get(self.get_value("objective")):
            self.add_difference("objective", description)
        if objective == "quantile":
            alphas = self.get_list("quantile_alpha", float)
            if not alphas:
                raise InputError(f"{self.format_item('objective')} needs quantile_alpha")
            self.model["alpha"] = alphas if len(alphas) > 1 else alphas[0]
        self._copy_values("n_estimators learning_rate")
        self.model["method"] = self._translate_choice("tree_method", _METHOD_BY_NAME)
        self.model["growth"] = self._translate_choice("grow_policy", _GROWTH_BY_POLICY)
        if self.model["method"] == "hist":
            self._copy_values("max_bin")
        self._copy_values("max_leaves max_depth")
        self.model["min_samples_leaf"] = 1
        self._copy_values("min_child_weight reg_alpha reg_lambda gamma subsample colsample_bytree")
        self.model["feature_sample"] = self.get_value("colsample_bynode") * self.get_value(
            "colsample_bylevel"
        )
        if self.is_changed("colsample_bylevel"):
            self.add_difference(
                "colsample_bylevel", "mpigbdt draws the features for each node, not each level"
            )
        self.model["sampling_method"] = self._translate_choice("sampling_method", _SAMPLING_METHOD_BY_NAME)
        self._convert_seed()
        self.model["multi_output"] = self._translate_choice("multi_strategy", _MULTI_OUTPUT_BY_STRATEGY)
        if objective == "softmax":
            self._rescale_softmax()
        self._convert_base_score()
        if self.is_changed("scale_pos_weight"):
            if objective == "logistic":
                self.model["class_weight"] = {1: self.get_value("scale_pos_weight")}
            else:
                self.add_unsupported("scale_pos_weight", " unless the objective is binary:logistic")
        self._convert_constraints()
        self._convert_stopping()
        self._convert_data()

    def _translate_choice(self, name: str, translations: Mapping[str, str]) -> str:
        """Return the translation of the value of `name`, or raise `InputError` if it has none."""
        if self.get_value(name) not in translations:
            raise InputError(f"{self.format_item(name)} should be one of {', '.join(translations)}")
        return translations[self.get_value(name)]

    def _rescale_softmax(self) -> None:
        """Account for XGBoost's hessian |p - y|, whose mean is 2 p (1 - p). Ours has K / (K - 1) for 2."""
        class_count = self.get_value("num_class")
        if class_count >= 2:
            self._rescale_for_hessians(2 * (class_count - 1) / class_count)
        else:
            self.add_difference("objective", "without num_class, steps are up to twice as long as in XGBoost")

    def _convert_base_score(self) -> None:
        """Set `base_score`, which XGBoost gives as a prediction, to the raw score of that prediction."""
        values = self.get_list("base_score", float)
        if not values and not self.get_value("boost_from_average"):
            values = [_FIXED_BASE_SCORE]
        if len(set(values)) > 1:
            self.add_unsupported("base_score", ", where it is one number")
        elif values:
            value = values[0]
            objective = self.model.get("objective")
            try:
                if objective == "logistic" and self.get_value("objective") != "binary:logitraw":
                    value = math.log(value / (1 - value))
                elif objective in ("poisson", "gamma", "tweedie", "cox", "aft"):
                    value = math.log(value)
            except ValueError, ZeroDivisionError:
                item = self.format_item("base_score")
                raise InputError(
                    f"{item} is not a possible prediction of the objective {objective}"
                ) from None
            self.model["base_score"] = value

    def _convert_stopping(self) -> None:
        """Set `metrics` and `early_stopping_rounds`. XGBoost's last metric decides, and our first."""
        value = self.get_value("eval_metric")
        names = ["a function"] if callable(value) else self.get_list("eval_metric")
        names = [f"{name}@{_UNLIMITED_CUTOFF}" if name in ("ndcg", "map") else name for name in names]
        stops_early = self.get_value("early_stopping_rounds") > 0
        self._convert_metrics("eval_metric", [*names[-1:], *names[:-1]], int(stops_early))
        if stops_early:
            self._copy_values("early_stopping_rounds")

    def _convert_data(self) -> None:
        """Set `missing` and `categorical` in `data`."""
        missing_value = parse_scalar("missing", self.get_value("missing").replace(".nan", "nan"), float)
        if missing_value in (0, 1):
            self.add_unsupported("missing", ", where data.missing also applies to the target")
        elif not math.isnan(missing_value):
            self.data["missing"] = [self.get_value("missing")]
        feature_types = self.get_list("feature_types")
        if indices := [index for index, feature_type in enumerate(feature_types) if feature_type == "c"]:
            self.data["categorical"] = indices
