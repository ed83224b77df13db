"""The registry of metrics. Each is weighted, and computed collectively over the rows of all ranks."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import NamedObject
from mpigbdt.dataset.table import Labels
from mpigbdt.errors import InputError
from mpigbdt.messages import format_suggestion
from mpigbdt.metrics.concordance import compute_global_concordance
from mpigbdt.metrics.curves import compute_curve_area
from mpigbdt.metrics.gini import compute_normalized_gini
from mpigbdt.metrics.user_function import call_metric_function
from mpigbdt.objectives.base import (
    MetricFunction,
    Objective,
    average_defined_values,
    compute_mean_at_offsets,
    quantize_weights,
)
from mpigbdt.objectives.multi_output import MultiOutputObjective
from mpigbdt.objectives.ranking import compute_ranking_metric
from mpigbdt.objectives.registry import OBJECTIVES, get_default_objective, make_objective
from mpigbdt.objectives.regression import (
    compute_absolute_errors,
    compute_pinball_losses,
    compute_squared_errors,
)
from mpigbdt.objectives.survival import SurvivalObjective
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.sums import sum_weights_by_class
from mpigbdt.parallel.threads import ThreadPool

_FRACTION_METRICS = ("accuracy", "balanced_accuracy", "f1", "auc", "average_precision", "concordance")
_HIGHER_IS_BETTER = ("r2", "gini", *_FRACTION_METRICS, "ndcg@K", "map@K")
_LOWER_IS_BETTER = ("rmse", "mse", "mae", "mape", "pinball", "logloss", "relative_loss")
_CUTOFF_SUFFIX = re.compile(r"@([1-9][0-9]{0,8})$")
_MEAN_ROUNDING_TOLERANCE = 1e-15
_MIN_MAPE_DIVISOR = np.finfo(np.float64).eps  # As in scikit-learn, it replaces a target of 0.


@dataclass(frozen=True)
class Metric:
    """A named metric for one objective."""

    name: str
    higher_is_better: bool
    function: MetricFunction
    is_builtin: bool = True  # A user's function may have the name of a built-in metric, but not its rules.

    def __call__(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return the metric of the raw scores [outputs, rows], or NaN if it is undefined. Collective.

        The scores include the offset.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            value = self.function(labels, scores, comm, pool)
        # Negative weights could move a fraction outside [0, 1].
        is_fraction = self.is_builtin and self.name in (*_FRACTION_METRICS, "coverage")
        return float(np.clip(value, 0, 1)) if is_fraction else value

    def to_loss(self, value: float) -> float:
        """Convert `value` so that lower is better. Return NaN if only the objective's loss can decide."""
        if self.is_builtin and self.name == "coverage":
            return math.nan
        if self.is_builtin and self.name == "balance":
            return abs(value - 1)
        return -value if self.higher_is_better else value


def list_metric_names() -> list[str]:
    """Return the names of the metrics of all objectives, with `@K` in place of a cutoff."""
    loss_names = [objective.loss_name for objective in OBJECTIVES.values() if objective.task != "ranking"]
    return list(dict.fromkeys([*_LOWER_IS_BETTER, *loss_names, *_HIGHER_IS_BETTER, "balance", "coverage"]))


def is_metric(name: str) -> bool:
    """Return whether `name` is a metric of any objective, with a number as its cutoff if it needs one."""
    return not name.endswith("@K") and _CUTOFF_SUFFIX.sub("@K", name) in list_metric_names()


def make_metrics(names: Sequence[str], objective: Objective, source: str = "") -> list[Metric]:
    """Return the distinct metrics in `names`, or the objective's default metric if `names` is empty.

    A name that `objective` does not support raises `InputError`, whose message starts with `source`.
    """
    distinct_names = dict.fromkeys(names or [objective.default_metric])
    return [_make_metric(name, objective, source) for name in distinct_names]


def is_builtin_metric_of(name: str, objective: Objective) -> bool:
    """Return whether `objective` has the built-in metric `name`. A model also records functions' names."""
    return is_metric(name) and _CUTOFF_SUFFIX.sub("@K", name) in _make_builtin_functions(name, objective)


def _make_builtin_functions(name: str, objective: Objective) -> dict[str, MetricFunction]:
    """Return the metric functions of `objective` by name, with any cutoff of the metric `name`."""
    if objective.task == "ranking":
        cutoff_match = _CUTOFF_SUFFIX.search(name)
        return _make_ranking_functions(int(cutoff_match[1]) if cutoff_match else 0)
    return _make_functions(objective)


def _make_metric(name: str, objective: Objective, source: str) -> Metric:
    """Return the metric `name` for `objective`, or raise `InputError` with `source` as a prefix."""
    if isinstance(name, NamedObject):
        if name == objective.loss_name:
            raise InputError(
                f"{source}the function {name} has the name under which the history records the loss of "
                f"{objective.name}: rename the function"
            )
        higher_is_better = bool(getattr(name.value, "greater_is_better", False))
        function = partial(call_metric_function, name, objective)
        return Metric(str(name), higher_is_better, function, is_builtin=False)
    functions = _make_builtin_functions(name, objective)
    generic_name = _CUTOFF_SUFFIX.sub("@K", name)
    if generic_name not in functions or name.endswith("@K"):
        valid_names = [key.replace("@K", "@10") for key in functions]
        raise InputError(
            f"{source}{name!r} is not a metric for the objective {objective.name}, "
            f"which has {', '.join(functions)}{format_suggestion(name, valid_names)}"
        )
    return Metric(name, generic_name in _HIGHER_IS_BETTER, functions[generic_name])


def _make_functions(objective: Objective) -> dict[str, MetricFunction]:
    """Return the metric functions of any objective other than a ranking one, by name."""
    functions: dict[str, MetricFunction]
    if isinstance(objective, MultiOutputObjective):
        functions_by_part = [_make_functions(part) for part in objective.parts]
        functions = {
            name: partial(objective.average_over_parts, [by_name[name] for by_name in functions_by_part])
            for name in functions_by_part[0]
        }
    elif isinstance(objective, SurvivalObjective):
        functions = {"concordance": partial(_compute_score_concordance, objective)}
    elif objective.is_classifier():
        functions = _make_classification_functions(objective)
    else:
        functions = _make_regression_functions(objective.point_objective)
        if not objective.loss_name:
            functions = _make_custom_binary_functions(objective) | functions
    return functions | objective.get_metric_functions()


def _make_ranking_functions(cutoff: int) -> dict[str, MetricFunction]:
    """Return the ranking metrics of each query's first `cutoff` positions, by name."""
    return {
        "ndcg@K": partial(compute_ranking_metric, cutoff=cutoff),
        "map@K": partial(compute_ranking_metric, cutoff=cutoff, use_map=True),
    }


def _compute_score_concordance(
    objective: SurvivalObjective, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool
) -> float:
    """Return the concordance index of the risks that the raw scores [1, rows] stand for. Collective."""
    return compute_global_concordance(labels, objective.risk_per_score * scores[0], comm)


def _make_custom_binary_functions(objective: Objective) -> dict[str, MetricFunction]:
    """Return the classification metrics of an objective function, taking its scores as log-odds of 1."""
    schema = replace(objective.schema, classes=("0", "1"))
    binary_objective = make_objective(get_default_objective("binary"), objective.settings, schema)
    functions = _make_classification_functions(binary_objective)
    return {name: _require_binary_targets(name, function) for name, function in functions.items()}


def _require_binary_targets(name: str, function: MetricFunction) -> MetricFunction:
    """Wrap the metric `name` so that it raises `InputError` for a target other than 0 and 1."""

    def validate_and_compute(labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        is_invalid = (labels.target != 0) & (labels.target != 1)
        if is_invalid.any():
            raise InputError(
                f"with an objective function, the metric {name} needs targets of 0 and 1, "
                f"but data.target has the value {labels.target[is_invalid.argmax()]:g}"
            )
        return function(labels, scores, comm, pool)

    return validate_and_compute


def _make_ratio_function(numerator: MetricFunction, denominator: MetricFunction) -> MetricFunction:
    """Return a metric that divides `numerator` by `denominator`, and is NaN where the latter is 0."""

    def compute_ratio(labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        divisor = denominator(labels, scores, comm, pool)
        return numerator(labels, scores, comm, pool) / divisor if divisor else math.nan

    return compute_ratio


def _make_regression_functions(objective: Objective) -> dict[str, MetricFunction]:
    """Return the metrics that compare a numeric target with the prediction of `objective`, by name."""

    def make_mean_function(compute_terms: Callable[[Array, Array], Array]) -> MetricFunction:
        """Return the metric that is the weighted mean of `compute_terms(target, prediction)`."""
        return partial(
            objective.compute_weighted_mean,
            lambda target, score: compute_terms(target, objective.apply_inverse_link(score[None])),
        )

    compute_mse = make_mean_function(compute_squared_errors)

    def compute_rmse(labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        return math.sqrt(max(compute_mse(labels, scores, comm, pool), 0))

    def compute_r2(labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        mean = compute_mean_at_offsets(lambda target, _: target, labels, comm)
        variance = compute_mean_at_offsets(lambda target, _: np.square(target - mean), labels, comm)
        mse = compute_mse(labels, scores, comm, pool)
        # The mean of a constant target can have a rounding error, which must not count as variance.
        has_variance = math.sqrt(max(variance, 0)) > _MEAN_ROUNDING_TOLERANCE * abs(mean)
        return 1 - mse / variance if has_variance else math.nan

    return {
        "rmse": compute_rmse,
        "mse": compute_mse,
        "mae": make_mean_function(compute_absolute_errors),
        "mape": make_mean_function(
            lambda target, prediction: abs(prediction - target) / np.maximum(abs(target), _MIN_MAPE_DIVISOR)
        ),
        "r2": compute_r2,
        "gini": partial(compute_normalized_gini, objective),
        "balance": _make_ratio_function(
            make_mean_function(lambda _, prediction: prediction), make_mean_function(lambda target, _: target)
        ),
        "pinball": make_mean_function(partial(compute_pinball_losses, alpha=objective.alpha)),
        "coverage": make_mean_function(lambda target, prediction: 1.0 * (target <= prediction)),
    }


def _make_classification_functions(objective: Objective) -> dict[str, MetricFunction]:
    """Return the metrics of the classifier `objective`, by name. Only two classes have `balance`."""
    positive_index = objective.schema.positive

    def compute_positive_probabilities(_: Array, score: Array) -> Array:
        return objective.apply_inverse_link(np.atleast_2d(score))[:, positive_index].copy()

    def is_correct(target: Array, score: Array) -> Array:
        return 1.0 * (objective.predict_classes(np.atleast_2d(score)) == target)

    def compute_gini(labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        return 2 * _compute_mean_curve_area(objective, labels, scores, comm, pool, use_precision=False) - 1

    functions: dict[str, MetricFunction] = {}
    if len(objective.schema.classes) == 2:
        functions["balance"] = _make_ratio_function(
            partial(objective.compute_weighted_mean, compute_positive_probabilities),
            partial(objective.compute_weighted_mean, lambda target, _: 1.0 * (target == positive_index)),
        )
    return functions | {
        "logloss": partial(objective.compute_weighted_mean, objective.compute_log_losses),
        "accuracy": partial(objective.compute_weighted_mean, is_correct),
        "balanced_accuracy": partial(_compute_balanced_accuracy, objective),
        "f1": partial(_compute_f1, objective),
        "auc": partial(_compute_mean_curve_area, objective, use_precision=False),
        "gini": compute_gini,
        "average_precision": partial(_compute_mean_curve_area, objective, use_precision=True),
    }


def _compute_mean_curve_area(
    objective: Objective,
    labels: Labels,
    scores: Array,
    comm: Communicator,
    pool: ThreadPool,
    use_precision: bool,
) -> float:
    """Return the one-vs-rest AUC, or with `use_precision` the average precision, averaged over classes."""
    weights = quantize_weights(labels, comm)
    areas = [
        compute_curve_area(labels.target == class_index, class_scores, weights, comm, use_precision)
        for class_index, class_scores in objective.compute_one_vs_rest_scores(scores).items()
    ]
    return average_defined_values(areas)


def _compute_balanced_accuracy(
    objective: Objective, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool
) -> float:
    """Return the mean recall of the classes that are present. Collective."""
    actual, _, correct = _sum_confusion_weights(objective, labels, scores, comm)
    return _compute_mean_ratio(correct, actual)


def _compute_f1(
    objective: Objective, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool
) -> float:
    """Return the F1 score of the positive one of two classes, or else the macro average. Collective."""
    actual, predicted, correct = _sum_confusion_weights(objective, labels, scores, comm)
    class_indices = [objective.schema.positive] if len(actual) == 2 else slice(None)
    return _compute_mean_ratio(2 * correct[class_indices], (actual + predicted)[class_indices])


def _sum_confusion_weights(
    objective: Objective, labels: Labels, scores: Array, comm: Communicator
) -> list[Array]:
    """Return three arrays [classes]: the weight of the actual, predicted and correctly predicted rows."""
    class_count = len(objective.schema.classes)
    predicted_classes = objective.predict_classes(scores)
    # The misclassified rows go into an extra class, which is dropped.
    correct_classes = np.where(predicted_classes == labels.target, predicted_classes, class_count)
    return [
        sum_weights_by_class(class_indices, labels.weight, class_count + 1, comm)[:class_count]
        for class_indices in (labels.target, predicted_classes, correct_classes)
    ]


def _compute_mean_ratio(numerators: Array, denominators: Array) -> float:
    """Return the mean of the ratios whose denominator is positive, or NaN if there are none."""
    is_defined = denominators > 0
    return average_defined_values((numerators[is_defined] / denominators[is_defined]).tolist())
