"""Early stopping. It depends only on the model so far, so a resumed run ends in the same round."""

import math
from collections.abc import Mapping

from mpigbdt.boosting.booster import Booster, Callback
from mpigbdt.boosting.state import Curves
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.binned import BinnedDataset
from mpigbdt.dataset.holdouts import RowSubset
from mpigbdt.errors import FitError, InputError
from mpigbdt.metrics.registry import Metric, make_metrics
from mpigbdt.model.model import Model
from mpigbdt.objectives.registry import make_objective

_MIN_RELATIVE_LOSS_DECREASE = 1e-12
# The log loss of separable classes keeps falling by large factors. Below the first fraction of its value in
# round 1, an automatic `min_delta` gives way to a margin of the second fraction of that value.
_SEPARABLE_LOG_LOSS_FRACTION = 0.01
_SEPARABLE_MARGIN_FRACTION = 0.001
# Noise or one outlier can make up nearly all of a metric. So an automatic `min_delta` is relative to at most
# this multiple of the improvement since the first round.
_MAX_MAGNITUDE_PER_IMPROVEMENT = 4.0
# A long curve has a flat, noisy tail, so an automatic `early_stopping_rounds` grows with the best round.
_BEST_ROUNDS_PER_STOPPING_ROUND = 20
_MAX_NEGLIGIBLE_LEAF_VALUE = 1e-9  # It is relative to the base score, if that exceeds 1.


def evaluate_initial_model(dataset: BinnedDataset, rows: RowSubset, settings: ResolvedSettings) -> Curves:
    """Return the loss and first metric of `settings.init_model` on the validation rows, as one round.

    The result is empty without an initial model or without validation rows. This is collective.
    """
    if not settings.init_model:
        return {}
    _, valid = dataset.select_rows(rows)
    if not valid.total_row_count:
        return {}
    objective = make_objective(settings.objective, settings, dataset.schema)
    metric = make_metrics(settings.metrics, objective)[0]
    evaluators = {objective.loss_name: objective.compute_loss} if objective.loss_name else {}
    evaluators.setdefault(metric.name, metric)
    scores = dataset.copy_init_scores(valid)[: objective.output_count]
    return {
        name: [evaluate(valid.labels, scores, dataset.layout.comm, dataset.layout.team.pool)]
        for name, evaluate in evaluators.items()
    }


def compute_metric_scale(first_value: float, best_value: float) -> float:
    """Return the magnitude to which an improvement on `best_value` is relative, given that of round 1."""
    return min(abs(best_value), _MAX_MAGNITUDE_PER_IMPROVEMENT * abs(first_value - best_value))


def has_automatic_min_delta(model: Model) -> bool:
    """Return whether `early_stopping_min_delta` of `model` was chosen, and not requested."""
    return "early_stopping_min_delta" in model.chosen


class BestRound:
    """Tracks the round with the best validation metric. The loss decides ties and undefined metrics.

    Attributes:
        round: The number of the best round, from 1. It is 0 while no round improves on the initial model.
        score: The metric of that round, signed so that lower is better, and its loss.
    """

    def __init__(
        self,
        metric: Metric,
        loss_name: str,
        initial_curves: Mapping[str, list[float]] = {},
        min_delta: float = 0.0,
        is_delta_automatic: bool = False,
    ) -> None:
        """Compare rounds by `metric`. Any `initial_curves`, from `evaluate_initial_model`, are round 0.

        A round replaces the best only if it improves on it by more than `min_delta` times its magnitude.
        With `is_delta_automatic`, that magnitude is adapted to separable classes and to weak signals.
        """
        self._is_delta_automatic = is_delta_automatic
        self._min_delta = min_delta
        self._metric = metric
        self._loss_name = loss_name
        self._seen_round_count = 0
        self._has_candidate = bool(initial_curves)
        self.round = 0
        self.score = self._get_score(initial_curves, 0) if initial_curves else (math.inf, math.inf)
        self._first_score = self.score

    def update(self, curves: Mapping[str, list[float]]) -> None:
        """Compare the rounds of the validation `curves` that are new since the last call."""
        round_count = len(curves.get(self._metric.name, []))
        for round_index in range(self._seen_round_count, round_count):
            score = self._get_score(curves, round_index)
            if not round_index:
                self._first_score = score
            if self._is_improvement(score) or not self._has_candidate:
                self.round = round_index + 1
                self.score = score
                self._has_candidate = True
        self._seen_round_count = round_count

    def _is_improvement(self, score: tuple[float, float]) -> bool:
        """Return whether the metric in `score`, or its loss in a tie, improves by more than `min_delta`."""
        index = 1 if score[0] == self.score[0] else 0
        best_value = self.score[index]
        margin = self._compute_margin(index)
        return score[index] < best_value - (margin if math.isfinite(margin) else 0.0)

    def _compute_margin(self, index: int) -> float:
        """Return the improvement of the element `index` of `score` that counts."""
        best_value = self.score[index]
        first_value = self._first_score[index]
        if not self._is_delta_automatic or not self._min_delta:
            return self._min_delta * abs(best_value)
        is_log_loss = (self._metric.name, self._loss_name)[index] == "logloss"
        if is_log_loss and best_value < _SEPARABLE_LOG_LOSS_FRACTION * first_value:
            return _SEPARABLE_MARGIN_FRACTION * first_value
        return self._min_delta * compute_metric_scale(first_value, best_value)

    def _get_score(self, curves: Mapping[str, list[float]], round_index: int) -> tuple[float, float]:
        """Return the signed metric and the loss of a round. The loss replaces a metric that is NaN."""
        # A user's objective function has no loss.
        loss = curves[self._loss_name][round_index] if self._loss_name else 0.0
        signed_metric = self._metric.to_loss(curves[self._metric.name][round_index])
        return (loss if math.isnan(signed_metric) else signed_metric), loss


class EarlyStoppingCallback(Callback):
    """Ends a fit for any of the reasons in docs/training.md, and raises `FitError` if it has diverged.

    Attributes:
        stop_reason: Why the fit ended, as a phrase for the log. It is empty until then.
        rounds_to_keep: The number of rounds to which the model is to be truncated.
    """

    def __init__(self, initial_curves: Mapping[str, list[float]] = {}) -> None:
        """With `initial_curves`, from `evaluate_initial_model`, `rounds_to_keep` may be 0."""
        self.stop_reason = ""
        self.rounds_to_keep = 0
        self._initial_curves = initial_curves
        self._best_round: BestRound | None = None

    def before_round(self, booster: Booster) -> bool:
        """Update `rounds_to_keep` and `stop_reason`, and return whether to stop. This is collective."""
        if not booster.rounds:
            if self._initial_curves and booster.keeps_best_round:
                booster.fit_objective_parameters()  # Round 0 is the best so far.
            return False
        train_losses = booster.history["train"].get(booster.objective.loss_name, [])
        if train_losses and not math.isfinite(train_losses[-1]):
            raise FitError(
                f"the training loss overflowed to {train_losses[-1]} in round {booster.rounds}: "
                f"lower model.learning_rate, which is {booster.settings.learning_rate:g}"
            )
        self.rounds_to_keep = self._update_best_round(booster)
        self.stop_reason = self._find_stop_reason(booster, train_losses)
        if self.stop_reason and train_losses and self.rounds_to_keep:
            _check_divergence(booster, train_losses[self.rounds_to_keep - 1])
        return bool(self.stop_reason)

    def _update_best_round(self, booster: Booster) -> int:
        """Return the best round so far, or the latest round if validation does not decide the length."""
        if not booster.keeps_best_round:
            return booster.rounds
        metric = booster.metrics[0]
        curves = booster.history[booster.metric_split]
        if booster.metric_split == "valid" and math.isnan(curves[metric.name][0]):
            raise InputError(
                f"early stopping uses the first of model.metrics, but {metric.name} is undefined on the "
                "validation rows: put another metric first"
            )
        if self._best_round is None:
            min_delta = booster.settings.early_stopping_min_delta
            is_automatic = has_automatic_min_delta(booster.get_growing_model())
            self._best_round = BestRound(
                metric, booster.objective.loss_name, self._initial_curves, min_delta, is_automatic
            )
        self._best_round.update(curves)
        if self._best_round.round == booster.rounds:
            booster.fit_objective_parameters()  # The next round overwrites the scores that this needs.
        return self._best_round.round

    def get_stopping_rounds(self, booster: Booster) -> float:
        """Return the number of rounds without improvement that ends the fit, or infinity."""
        stopping_rounds = booster.settings.early_stopping_rounds
        if not stopping_rounds:
            return math.inf
        if booster.requested_settings.early_stopping_rounds:
            return stopping_rounds
        return max(stopping_rounds, self.rounds_to_keep // _BEST_ROUNDS_PER_STOPPING_ROUND)

    def _find_stop_reason(self, booster: Booster, train_losses: list[float]) -> str:
        """Return the reason to end the fit after the latest round, or "" if there is none."""
        settings = booster.settings
        stopping_rounds = self.get_stopping_rounds(booster)
        if booster.rounds - self.rounds_to_keep >= stopping_rounds:
            min_delta = settings.early_stopping_min_delta
            margin_text = f" by over {100 * min_delta:g}%" if min_delta else ""
            return f"no better{margin_text} in the last {stopping_rounds}"
        if settings.target_loss is not None and train_losses[-1] <= settings.target_loss:
            return "reached model.target_loss"
        if booster.rounds >= settings.rounds:
            return "reached the maximum number of rounds"
        if len(train_losses) < 2 or train_losses[-1] < train_losses[-2] * (1 - _MIN_RELATIVE_LOSS_DECREASE):
            return ""
        if any(len(tree.left) > 1 for tree in booster.trees[-booster.objective.trees_per_round :]):
            return ""
        # After a random tree without a split, the next tree may still have one.
        return "" if _has_random_trees(booster) else "no valid split remains"


def _has_random_trees(booster: Booster) -> bool:
    """Return whether a tree depends on a sample, on random thresholds or on a random projection."""
    is_projected = booster.objective.trees_per_round < booster.objective.output_count
    return booster.settings.has_random_trees or is_projected


def _check_divergence(booster: Booster, train_loss: float) -> None:
    """Raise `FitError` if `train_loss` exceeds the initial loss by more than the latter's magnitude."""
    if booster.objective.has_line_search and booster.settings.learning_rate <= 1:
        return  # No step passes the minimum, so only out-of-bag rows can raise a loss that is tiny.
    initial_loss = booster.initial_loss
    if train_loss <= initial_loss + abs(initial_loss):
        return
    # If the base score fits the target exactly, both losses are rounding errors.
    model = booster.get_model()
    max_leaf_value = max(abs(tree.value).max() for tree in model.trees)
    if max_leaf_value > _MAX_NEGLIGIBLE_LEAF_VALUE * max(1.0, *map(abs, model.base_score)):
        raise FitError(
            f"training diverged: its loss rose from {initial_loss:.6g} to {train_loss:.6g}; "
            f"lower model.learning_rate, which is {booster.settings.learning_rate:g}"
        )
