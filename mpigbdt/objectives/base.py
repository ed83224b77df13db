"""The base class of all objectives, and the numerical functions that their implementations use."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from mpigbdt.compiled.arithmetic import exp, log
from mpigbdt.compiled.types import Array
from mpigbdt.config import ObjectiveSettings
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import Labels
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.sums import compute_global_sum, compute_weighted_mean, iter_row_chunks
from mpigbdt.parallel.threads import ThreadPool

MAX_EXPONENT = 300.0  # This keeps sums of exponentials, times targets and weights, finite.
SHIFTS_KEY = "shifts"  # This key of `FittedParameters` holds the amounts to add to the base scores.
SLOPES_KEY = "slopes"  # This one holds the factors that apply to the raw scores before the shifts.
IS_FITTED_KEY = "is fitted"  # This one holds 1 for each output, or 0 if it lacked rows and both others are 0.
_MAX_LOG_RATIO = 20.0  # These are log-odds of about half a billion to one.
_QUANTIZED_WEIGHT_BITS = 61
_MAX_ROOT_ITERATIONS = 200
_ROOT_STEP_TOLERANCE = 1e-13  # This is relative to the longest first step.
_ROOT_RELATIVE_TOLERANCE = 1e-15
_REPORT_METRICS_BY_TASK = {
    "regression": ("rmse", "mae", "r2"),
    "binary": ("logloss", "auc", "accuracy"),
    "multiclass": ("logloss", "accuracy"),
    "ranking": ("ndcg@10", "map@10"),
    "survival": ("concordance",),
}

# A collective function that computes a metric from the labels and the raw scores [outputs, rows].
type MetricFunction = Callable[[Labels, Array, Communicator, ThreadPool], float]
# The parameters that a model stores in addition to its trees, such as a baseline hazard.
type FittedParameters = dict[str, list[float]]


class Link(NamedTuple):
    """A link function. `inverse` maps raw scores [outputs, rows] to predictions [rows] or [rows, columns]."""

    inverse: Callable[[Array], Array]


IDENTITY_LINK = Link(lambda scores: scores[0])
LOG_LINK = Link(lambda scores: exp(scores[0]))


class Objective:
    """A loss function, with all of its properties that the rest of the package needs.

    A loss that is a mean over rows defines `name`, `loss_name`, `default_metric`, `compute_base_score`,
    `compute_pointwise_gradients` and `compute_pointwise_losses`.

    Every method that takes a communicator is collective. It receives this rank's rows, which may be none,
    and its result is bit-identical for any distribution of the rows. `scores` are raw scores [outputs, rows]
    that include the offset. `score` is a chunk of them: [rows], or [classes, rows] in a multiclass task.

    Attributes:
        name: The value of `model.objective`.
        loss_name: The metric name under which the loss is logged, or empty if there is no loss.
        default_metric: The metric for early stopping, unless `model.metrics` is set.
        target_requirement: The rule of `is_valid_target`, as text that follows "a target must be".
        parameter_names: The model settings that are parameters of the loss.
        max_leaf_value: The limit on the absolute Newton step, before the learning rate is applied.
        min_auto_learning_rate: The lower bound for `learning_rate: auto`.
        min_shared_learning_rate: That bound where one tree serves all outputs.
        has_unit_hessians: Whether every hessian is always 1.
        has_line_search: Whether `compute_leaf_values` replaces the Newton steps.
        has_stddev: Whether each target has two outputs: a mean, and then a log standard deviation.
        can_calibrate: Whether `fit_after_trees` is meant for held-out rows.
        parts: One objective per target, or per quantile of one target, if there are several.
        has_final_scores: Whether the scores are those of a finished model, after any calibration.
        threshold: The minimum probability at which the positive one of two classes is predicted.
    """

    name: str
    loss_name: str
    default_metric: str
    task: ClassVar[Literal["regression", "binary", "multiclass", "ranking", "survival"]] = "regression"
    target_requirement: ClassVar[str] = "a number"
    parameter_names: ClassVar[tuple[str, ...]] = ()
    max_leaf_value: float = np.inf
    min_auto_learning_rate: ClassVar[float] = 0.0
    min_shared_learning_rate: ClassVar[float] = 0.0
    has_unit_hessians = False
    has_line_search = False
    has_stddev = False
    allows_negative_weights = True
    allows_multiple_alphas: ClassVar[bool] = False
    can_calibrate = False
    parts: Sequence[Objective] = ()
    has_final_scores = False
    threshold: float | None = None
    link = IDENTITY_LINK

    def __init__(self, settings: ObjectiveSettings, schema: Schema) -> None:
        self.settings = settings
        self.schema = schema
        self.output_count = len(schema.classes) if self.task == "multiclass" else 1
        self.fitted: FittedParameters = {}

    @classmethod
    def is_classifier(cls) -> bool:
        """Return whether a target is an index into `Schema.classes`, rather than a numeric value."""
        return cls.task in ("binary", "multiclass")

    @classmethod
    def is_valid_class_count(cls, class_count: int) -> bool:
        """Return whether a model with this objective can have `class_count` classes."""
        if cls.task == "multiclass":
            return class_count >= 2
        return class_count == (2 if cls.task == "binary" else 0)

    @classmethod
    def is_valid_target(cls, target: Array) -> Array:
        """Return a mask [rows] of the finite targets [rows] at which the loss is defined."""
        return np.ones(len(target), bool)

    @classmethod
    def has_log_link(cls) -> bool:
        """Return whether the score is the logarithm of the prediction, as `data.exposure` requires."""
        return cls.link is LOG_LINK

    @property
    def trees_per_round(self) -> int:
        """The number of trees that one boosting round adds."""
        return 1 if self.settings.multi_output == "shared" else self.output_count

    @property
    def is_pointwise(self) -> bool:
        """Whether `compute_gradients` only applies `compute_pointwise_gradients` to one score per row."""
        return type(self).compute_gradients is Objective.compute_gradients and self.task != "multiclass"

    @property
    def alpha(self) -> float:
        """The value of `model.alpha`. If that is a list, only the `parts` have this property."""
        alpha = self.settings.alpha
        assert not isinstance(alpha, list)
        return alpha

    @property
    def output_names(self) -> Sequence[str]:
        """The names that distinguish the outputs of a model that has more than one."""
        return self.schema.classes

    @property
    def point_objective(self) -> Objective:
        """The objective that converts the first raw score to the value that is compared with the target."""
        return self

    @property
    def report_metrics(self) -> tuple[str, ...]:
        """The names of the metrics that the commands `evaluate` and `report` show."""
        return self.default_metric, *_REPORT_METRICS_BY_TASK[self.task]

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return the constants [outputs] that minimise the loss when they are added to the offsets."""
        raise NotImplementedError

    def compute_pointwise_gradients(
        self, target: Array, score: Array, gradient: Array, hessian: Array
    ) -> None:
        """Write the loss's derivatives into `gradient` and `hessian`, which have the shape of `score`.

        `hessian` holds 1 unless this method overwrites it.
        """
        raise NotImplementedError

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return the unweighted loss of each row [rows]."""
        raise NotImplementedError

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Write the derivatives into `gradients` and `hessians` [outputs, rows], without the row weights."""

        def process_rows(row_slice: slice) -> None:
            for chunk in iter_row_chunks(row_slice, self.output_count):
                arrays = (self.slice_rows(array, chunk) for array in (scores, gradients, hessians))
                self.compute_pointwise_gradients(labels.target[chunk], *arrays)

        pool.parallel_for(len(labels), process_rows, self.output_count)

    def compute_loss(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return the weighted mean loss over the rows of all ranks."""
        return self.compute_weighted_mean(self.compute_pointwise_losses, labels, scores, comm, pool)

    def derive_default_metric(self, loss: float) -> float | None:
        """Return the value of `default_metric` if it follows from `loss` on the same rows, or else None."""
        return None

    def compute_weighted_mean(
        self,
        compute_terms: Callable[[Array, Array], Array],
        labels: Labels,
        scores: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> float:
        """Return the weighted mean of `compute_terms(target, score)` over the rows of all ranks."""

        def compute_chunk_terms(chunk: slice) -> Array:
            return compute_terms(labels.target[chunk], self.slice_rows(scores, chunk))

        return compute_weighted_mean(
            compute_chunk_terms, len(labels), labels.weight, comm, pool, self.output_count
        )

    def slice_rows(self, array: Array, row_slice: slice) -> Array:
        """Return a view of the rows `row_slice` of `array` [outputs, rows], in the shape of `score`."""
        return array[:, row_slice] if self.task == "multiclass" else array[0, row_slice]

    def compute_leaf_values(
        self, labels: Labels, scores: Array, rows: Array, starts: Array, stops: Array, comm: Communicator
    ) -> Array:
        """Return the leaf values [leaves] of a line search, before the learning rate is applied.

        Leaf k holds the row indices `rows[starts[k]:stops[k]]`. The call follows `compute_gradients` of the
        same round.
        """
        raise NotImplementedError

    def compute_output_leaf_values(
        self, output_index: int, labels: Labels, scores: Array, *leaf_rows: Array, comm: Communicator
    ) -> Array:
        """Return the leaf values [leaves] of a line search in a tree that serves only `output_index`.

        `leaf_rows` holds the arguments `rows`, `starts` and `stops` of `compute_leaf_values`.
        """
        rows, starts, stops = leaf_rows
        output_scores = scores[output_index : output_index + 1]
        return self.compute_leaf_values(labels, output_scores, rows, starts, stops, comm)

    def clip_leaf_values(self, steps: Array) -> Array:
        """Return the Newton steps [leaves], shortened where they would overshoot. Their order is kept."""
        limit = self.max_leaf_value
        return steps if limit == np.inf else np.minimum(np.maximum(steps, -limit), limit)

    def fit_after_trees(self, labels: Labels, scores: Array, comm: Communicator) -> FittedParameters:
        """Fit and return the parameters that the finished model needs in addition to its trees."""
        return {}

    def is_valid_fitted(self, fitted: FittedParameters) -> bool:
        """Return whether `fitted`, as read from a model file, is a possible result of `fit_after_trees`."""
        return True

    def pair_parts_with_labels(self, labels: Labels, comm: Communicator) -> list[tuple[Objective, Labels]]:
        """Return each of the `parts` with its labels. Without parts, return this objective with `labels`."""
        return [(self, labels)]

    def get_metric_functions(self) -> dict[str, MetricFunction]:
        """Return the metrics that this objective implements itself, by name."""
        return {self.loss_name: self.compute_loss} if self.loss_name else {}

    def is_out_of_range(self, labels: Labels, scores: Array, comm: Communicator) -> Array:
        """Return a mask [rows] of the predictions that are more extreme than the targets can support.

        For a classifier, those give the true class a probability below 1 / rows. Otherwise they are outside
        the range of the targets.
        """
        row_count = comm.allreduce_sum(len(labels))
        if self.is_classifier():
            log_losses = self.compute_log_losses(labels.target, self.slice_rows(scores, slice(None)))
            return log_losses > log(row_count)
        lower_bound, upper_bound = compute_target_range(labels, comm)
        predictions = self.apply_inverse_link(scores)
        if self.has_log_link() and lower_bound == 0:
            lower_bound = compute_mean_at_offsets(lambda target, _: target, labels, comm) / row_count
        return (predictions < lower_bound) | (predictions > upper_bound)

    def prefers_shared_trees(self) -> bool:
        """Return whether `multi_output: auto` means `shared`, given more than one output."""
        return True

    def compute_gradient_scales(self, labels: Labels, comm: Communicator) -> Array:
        """Return the factors [outputs] that give the gradients of all outputs the same magnitude."""
        return np.ones(self.output_count)

    def compute_hessian_scale(self, target: Array) -> Array | float:
        """Return the factor [rows] by which each target scales its hessian, or 1 if targets do not."""
        return 1.0

    def measure_hessian_scale(self, labels: Labels, comm: Communicator) -> Array | float:
        """Return `compute_hessian_scale` of the targets. A loss that needs all ranks' rows overrides this."""
        return self.compute_hessian_scale(labels.target)

    def get_min_auto_leaf_rows(self) -> int:
        """Return the row count that a leaf needs for its line search to be robust to one outlier."""
        return 1

    def compute_fingerprint(self, labels: Labels, comm: Communicator) -> str:
        """Return a hash that distinguishes losses of equal name and settings, or "" if those suffice.

        A job does not resume a checkpoint that has another fingerprint.
        """
        return ""

    def apply_inverse_link(self, scores: Array) -> Array:
        """Convert raw scores to predictions [rows], or to probabilities [rows, classes]."""
        return self.link.inverse(scores)

    def get_column_names(self) -> tuple[list[str], list[str]]:
        """Return the column names for `predict_label_columns`, and those for `apply_inverse_link`."""
        if not self.schema.classes:
            return [], ["prediction"]
        return ["prediction"], [f"probability_{label}" for label in self.schema.classes]

    def predict_label_columns(self, scores: Array) -> list[tuple[Sequence[str], Array]]:
        """Return, for each classification target, its class labels and the predicted class indices [rows]."""
        return [(self.schema.classes, self.predict_classes(scores))] if self.schema.classes else []

    def predict_most_likely_classes(self, scores: Array) -> Array:
        """Return the index of each row's most likely class [rows]. A tie goes to the lower index."""
        return self.apply_inverse_link(scores).argmax(axis=1)

    def predict_classes(self, scores: Array) -> Array:
        """Return each row's class index [rows]: by `threshold` if that is set, or else the most likely."""
        if self.threshold is None:
            return self.predict_most_likely_classes(scores)
        positive_index = self.schema.positive
        is_positive = self.apply_inverse_link(scores)[:, positive_index] >= self.threshold
        return np.where(is_positive, positive_index, 1 - positive_index)

    def compute_log_losses(self, target: Array, score: Array) -> Array:
        """Return the negative logarithm of the predicted probability of each row's true class [rows]."""
        probabilities = self.apply_inverse_link(np.atleast_2d(score))
        return -log(probabilities[np.arange(len(target)), target.astype(np.intp)])

    def compute_one_vs_rest_scores(self, scores: Array) -> dict[int, Array]:
        """Map each class index that AUC averages over to values [rows] that rank like its probabilities."""
        probabilities = self.apply_inverse_link(scores).T
        class_indices = [self.schema.positive] if len(probabilities) == 2 else range(len(probabilities))
        return {class_index: probabilities[class_index] for class_index in class_indices}


def get_offsets(labels: Labels) -> Array:
    """Return each row's offset [rows], which is a read-only array of zeros if `labels` has none."""
    return np.broadcast_to(0.0, len(labels)) if labels.offset is None else labels.offset


def compute_mean_at_offsets(
    compute_terms: Callable[[Array, Array], Array], labels: Labels, comm: Communicator
) -> float:
    """Return the weighted mean of `compute_terms(target, offset)` over all ranks' rows. Collective."""
    offsets = get_offsets(labels)
    return compute_weighted_mean(
        lambda chunk: compute_terms(labels.target[chunk], offsets[chunk]), len(labels), labels.weight, comm
    )


def average_defined_values(values: Sequence[float]) -> float:
    """Return the mean of the `values` that are not NaN, or NaN if there are none."""
    defined_values = [value for value in values if not math.isnan(value)]
    return math.fsum(defined_values) / len(defined_values) if defined_values else math.nan


def compute_capped_exp(values: Array, scale: float = 1.0) -> Array:
    """Return exp(min(scale * values, MAX_EXPONENT)), elementwise."""
    return exp(values, scale, MAX_EXPONENT)


def compute_log_ratio(numerator: float, denominator: float) -> float:
    """Return log(numerator / denominator), or ±20 if either is not positive, as for a class without rows."""
    if numerator > 0 and denominator > 0:
        return float(log(numerator) - log(denominator))
    return _MAX_LOG_RATIO if numerator > 0 else -_MAX_LOG_RATIO


def find_root(
    compute_value_and_slope: Callable[[float], tuple[float, float]], initial_point: float, max_step: float
) -> float:
    """Return the root of an increasing function, by Newton's method with bisection as a safeguard.

    `max_step` limits the length of the first step, and doubles after each step.
    """
    lower_bound = -np.inf
    upper_bound = np.inf
    point = initial_point
    tolerance = _ROOT_STEP_TOLERANCE * max_step
    for _ in range(_MAX_ROOT_ITERATIONS):
        value, slope = compute_value_and_slope(point)
        if value == 0:
            break
        if value < 0:
            lower_bound = point
        else:
            upper_bound = point
        step = -value / max(slope, abs(value) / max_step)
        if min(abs(step), upper_bound - lower_bound) <= max(tolerance, _ROOT_RELATIVE_TOLERANCE * abs(point)):
            break
        point = point + step if lower_bound < point + step < upper_bound else (lower_bound + upper_bound) / 2
        max_step *= 2
    return point


def cache_per_labels[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate `function(labels, ...)` to cache its results until `labels` is garbage collected."""
    cache: dict[tuple[Any, ...], Result] = {}

    @functools.wraps(function)
    def call_cached(labels: Labels, *arguments: Any) -> Result:
        key = (id(labels), *arguments)
        if key not in cache:
            cache[key] = function(labels, *arguments)
            weakref.finalize(labels, cache.pop, key, None)  # Two threads may both have missed `key`.
        return cache[key]

    return call_cached


@cache_per_labels
def quantize_weights(labels: Labels, comm: Communicator) -> Array | None:
    """Return the weights [rows] as int64, or None if there are none. Collective.

    They are scaled by a power of two, so that the sum of their absolute values over all ranks fills 61 bits.
    """
    if labels.weight is None:
        return None
    absolute_weights = abs(labels.weight)
    _, exponent = math.frexp(compute_global_sum(absolute_weights, comm))
    shift = _QUANTIZED_WEIGHT_BITS - exponent
    return np.copysign(np.ceil(np.ldexp(absolute_weights, shift)), labels.weight).astype(np.int64)


@cache_per_labels
def compute_target_range(labels: Labels, comm: Communicator) -> tuple[float, float]:
    """Return the minimum and maximum target among all ranks' rows of nonzero weight. Collective."""
    target = labels.target if labels.weight is None else labels.target[labels.weight != 0]
    local_minima = [np.fmin.reduce(sign * target, axis=None, initial=np.inf) for sign in (1, -1)]
    minimum, negated_maximum = comm.allreduce(np.array(local_minima), "min").tolist()
    return minimum, -negated_maximum
