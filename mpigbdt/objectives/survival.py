"""The losses for the time until an event. Where `Labels.event` is 0, the time is right-censored."""

import math
from bisect import bisect_left
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mpigbdt.compiled.arithmetic import exp, log, scalar_exp, scalar_log, scalar_log1p
from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.types import Array, Floats, Ints, ReadOnlyFloats
from mpigbdt.dataset.table import Labels, compute_offsets
from mpigbdt.errors import InputError
from mpigbdt.objectives.base import (
    LOG_LINK,
    FittedParameters,
    Objective,
    cache_per_labels,
    compute_capped_exp,
    find_root,
    get_offsets,
)
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.sums import (
    compute_global_sum,
    compute_group_sums,
    compute_weighted_mean,
    iter_row_chunks,
)
from mpigbdt.parallel.threads import ThreadPool

# The scale of `aft` is exp(index * _LOG_SCALE_STEP) for an index on this grid, so from 0.001 to 20.
_LOG_SCALE_STEP = 0.01
_SCALE_INDICES = range(-700, 301)
_MAX_BASE_SCORE_ITERATIONS = 30
_MAX_LEAF_VALUE_PER_SCALE = 4

# The kinds of terms that `_compute_aft_terms` computes.
_LOSS, _GRADIENT, _HESSIAN, _SCALE_GRADIENT = range(4)


class SurvivalObjective(Objective):
    """The base class of the survival losses, which are negative log-likelihoods."""

    loss_name = "nll"
    default_metric = "nll"
    task = "survival"
    link = LOG_LINK
    allows_negative_weights = False
    risk_per_score: float  # This is 1 if a high score means an early event, and -1 if it means a late one.

    @classmethod
    def has_log_link(cls) -> bool:
        """Return False, since the prediction is not an amount that `data.exposure` could multiply."""
        return False

    def compute_survival_probabilities(self, scores: Array, times: Array) -> Array:
        """Return the probability [rows, times] that the event is after each time, for scores [rows, 1]."""
        raise NotImplementedError


def compute_survival_curves(objective: Objective, score: Array, times: ArrayLike) -> Array:
    """Validate a user's model and `times`, and return the survival probabilities [rows, times].

    `score` holds the raw scores [rows].
    """
    if not isinstance(objective, SurvivalObjective):
        raise InputError(
            "survival curves need a model trained with data.event, "
            f"but this model's objective is {objective.name}"
        )
    if not objective.fitted:
        raise InputError(
            f"survival curves need a finished model with all its rounds, but this {objective.name} model "
            "is a checkpoint or has only the first rounds"
        )
    time_array = np.ravel(times)
    if time_array.dtype.kind not in "iuf" or not (time_array >= 0).all():
        raise InputError(
            f"the times of a survival curve must be numbers of 0 or more, not {time_array[:6].tolist()}"
        )
    return objective.compute_survival_probabilities(score[:, None], time_array.astype(np.float64))


class Cox(SurvivalObjective):
    """Cox's proportional hazards, with Efron's rule for ties. The score is the log of the hazard ratio."""

    name = "cox"
    target_requirement = "a time of 0 or more"
    risk_per_score = 1.0

    @classmethod
    def is_valid_target(cls, target: Array) -> Array:
        """Return a mask [rows] of the non-negative times."""
        return target >= 0

    def is_valid_fitted(self, fitted: FittedParameters) -> bool:
        """Return whether `fitted` has sorted times, with a non-negative, non-decreasing cumulative hazard."""
        times = fitted.get("times", [])
        hazards = fitted.get("cumulative_hazard", [])
        is_sorted = times == sorted(times) and [0, *hazards] == sorted([0, *hazards])
        return len(times) == len(hazards) > 0 and is_sorted

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return zero [1], since the baseline hazard absorbs any constant."""
        return np.zeros(1)

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Write the gradients [1, rows]. Each hessian is its upper bound, the row's expected event count."""
        risk_sets = _build_risk_sets(labels, comm)
        hazard_ratios = compute_capped_exp(scores[0])
        cumulative_hazards = _compute_cumulative_hazards(risk_sets, hazard_ratios, comm)
        np.multiply(hazard_ratios, cumulative_hazards[risk_sets.group_indices], out=hessians[0])
        np.subtract(hessians[0], _get_events(labels), out=gradients[0])

    def clip_leaf_values(self, steps: Array) -> Array:
        """Shorten each positive step [leaves] to the leaf's exact minimum, log(observed / expected)."""
        return np.where(steps > 0, log(1 + abs(steps)), steps)

    def compute_loss(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return the negative log partial likelihood per unit of event weight, or NaN without events."""
        risk_sets = _build_risk_sets(labels, comm)
        if not len(risk_sets.event_times):
            return math.nan
        ratio_sums = _sum_hazard_ratios(risk_sets, compute_capped_exp(scores[0]), comm)
        log_risk_sum = _accumulate_efron_terms(
            ratio_sums / risk_sets.mean_weight, risk_sets.event_counts, risk_sets.event_weights, True
        )[-1]
        events = _get_events(labels)
        weighted_events = events if labels.weight is None else events * labels.weight
        event_score_sum = compute_global_sum(scores[0] * weighted_events, comm)
        return float((log_risk_sum - event_score_sum) / risk_sets.event_weights.cumsum()[-1])

    def fit_after_trees(self, labels: Labels, scores: Array, comm: Communicator) -> FittedParameters:
        """Return the distinct event times, and the cumulative baseline hazard at each."""
        risk_sets = _build_risk_sets(labels, comm)
        hazards = _compute_cumulative_hazards(risk_sets, compute_capped_exp(scores[0]), comm)
        return {"times": risk_sets.event_times.tolist(), "cumulative_hazard": hazards[2::2].tolist()}

    def compute_survival_probabilities(self, scores: Array, times: Array) -> Array:
        """Return exp(-cumulative baseline hazard * hazard ratio) [rows, times], for scores [rows, 1]."""
        time_indices = np.searchsorted(self.fitted["times"], times, "right")
        baseline_hazards = np.append(0.0, self.fitted["cumulative_hazard"])[time_indices]
        return exp(baseline_hazards * compute_capped_exp(scores), -1.0)


class _RiskSets(NamedTuple):
    """The rows, grouped by their position among the event times.

    Group 2k + 1 holds the events at `event_times[k]`, and group 2k + 2 the rows that are censored from then
    until the next event time. Group 0 holds the rows that are censored before the first event.
    """

    event_times: Array  # These are the distinct times of the events on all ranks, in ascending order.
    event_counts: Array  # This is the number of events at each time, on all ranks.
    event_weights: Array  # This is the total weight of those events.
    group_indices: Array  # This is the group of each local row.
    sorted_rows: Array  # These are the local row indices, sorted by group.
    group_offsets: Array  # These delimit the groups in `sorted_rows`.
    sorted_weights: Array | None  # These are the weights of `sorted_rows`.
    mean_weight: float


@cache_per_labels
def _build_risk_sets(labels: Labels, comm: Communicator) -> _RiskSets:
    """Group this rank's rows by the event times of all ranks. Collective."""
    is_event = _get_events(labels) > 0
    weights = np.ones(len(labels)) if labels.weight is None else labels.weight
    event_times = np.unique(comm.allgatherv(np.unique(labels.target[is_event]))[0])
    group_indices = 2 * event_times.searchsorted(labels.target, "right") - is_event
    sorted_rows = np.argsort(group_indices, kind="stable")
    group_sizes = np.bincount(group_indices, minlength=2 * len(event_times) + 1)
    group_offsets = compute_offsets(group_sizes)
    sorted_weights = weights[sorted_rows]
    return _RiskSets(
        event_times=event_times,
        event_counts=comm.allreduce(group_sizes[1::2].copy()),
        event_weights=compute_group_sums(sorted_weights, group_offsets, comm)[1::2].copy(),
        group_indices=group_indices,
        sorted_rows=sorted_rows,
        group_offsets=group_offsets,
        sorted_weights=None if labels.weight is None else sorted_weights,
        mean_weight=compute_weighted_mean(lambda chunk: weights[chunk], len(labels), None, comm),
    )


def _sum_hazard_ratios(risk_sets: _RiskSets, hazard_ratios: Array, comm: Communicator) -> Array:
    """Return each group's weighted sum [groups] of `hazard_ratios` [rows] over all ranks. Collective."""
    terms = hazard_ratios[risk_sets.sorted_rows]
    if risk_sets.sorted_weights is not None:
        terms *= risk_sets.sorted_weights
    return compute_group_sums(terms, risk_sets.group_offsets, comm)


def _compute_cumulative_hazards(risk_sets: _RiskSets, hazard_ratios: Array, comm: Communicator) -> Array:
    """Return the cumulative baseline hazards [groups], for `hazard_ratios` [rows]. Collective."""
    ratio_sums = _sum_hazard_ratios(risk_sets, hazard_ratios, comm)
    return _accumulate_efron_terms(ratio_sums, risk_sets.event_counts, risk_sets.event_weights, False)


@kernel
def _accumulate_efron_terms(
    ratio_sums: Floats, event_counts: Ints, event_weights: Floats, use_log: bool
) -> Floats:
    """Return the cumulative baseline hazard of each group of `_RiskSets` [groups].

    With `use_log`, accumulate the logarithms of the risk sets' sums in place of their reciprocals. Tied
    events leave the risk set in equal fractions, one after another, each with their mean weight.
    """
    results = np.zeros(ratio_sums.size)
    later_sum = 0.0
    for time_index in range(event_counts.size - 1, -1, -1):
        tied_sum = ratio_sums[2 * time_index + 1]
        later_sum += ratio_sums[2 * time_index + 2]
        event_count = event_counts[time_index]
        for remaining_count in range(1, event_count + 1):
            remaining_fraction = remaining_count / event_count
            risk_sum = later_sum + remaining_fraction * tied_sum
            mean_event_weight = event_weights[time_index] / event_count
            term = mean_event_weight * (scalar_log(risk_sum) if use_log else 1 / risk_sum)
            results[2 * time_index + 1] += remaining_fraction * term
            results[2 * time_index + 2] += term
        later_sum += tied_sum
    for time_index in range(event_counts.size):
        results[2 * time_index + 1] += results[2 * time_index]
        results[2 * time_index + 2] += results[2 * time_index]
    return results


class AcceleratedFailureTime(SurvivalObjective):
    """The log-logistic model: log(time) is logistic around the score, with one scale for all rows.

    Each round first fits the scale to the training rows. The derivatives are those of scale² times the loss.
    """

    name = "aft"
    target_requirement = "a time above 0"
    risk_per_score = -1.0
    can_calibrate = True
    _scale_index = 0  # The grid index of the last fitted scale is only the start of the next search.
    _scale = 0.0  # This is the scale of the current round.

    @classmethod
    def is_valid_target(cls, target: Array) -> Array:
        """Return a mask [rows] of the positive times."""
        return target > 0

    def is_valid_fitted(self, fitted: FittedParameters) -> bool:
        """Return whether `fitted` has exactly one scale, which is positive."""
        return len(fitted.get("scale", [])) == 1 and fitted["scale"][0] > 0

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return the best constant [1], by alternately fitting the scale and the constant."""
        offsets = get_offsets(labels)
        residuals = _compute_log_times(labels) - offsets
        constant = compute_weighted_mean(lambda chunk: residuals[chunk], len(labels), labels.weight, comm)
        scale = 0.0

        def compute_mean_derivatives(constant: float) -> tuple[float, float]:
            score = offsets + constant
            mean_gradient = _compute_mean_aft_term(_GRADIENT, labels, score, scale, comm)
            mean_hessian = _compute_mean_aft_term(_HESSIAN, labels, score, scale, comm)
            return mean_gradient, mean_hessian

        for _ in range(_MAX_BASE_SCORE_ITERATIONS):
            previous_scale = scale
            scale = self._fit_scale(labels, offsets + constant, comm)
            if scale == previous_scale:
                break
            constant = find_root(compute_mean_derivatives, constant, max_step=1.0)
        return np.array([constant])

    def _fit_scale(
        self, labels: Labels, score: Array, comm: Communicator, pool: ThreadPool | None = None
    ) -> float:
        """Return the scale on the grid that minimises the loss of `score` [rows]. Collective.

        The loss is convex in 1 / scale, so the result does not depend on where the search starts.
        """

        def is_past_minimum(scale_index: int) -> bool:
            scale = float(exp(scale_index * _LOG_SCALE_STEP))
            return _compute_mean_aft_term(_SCALE_GRADIENT, labels, score, scale, comm, pool) >= 0

        nearby_indices = range(self._scale_index - 2, self._scale_index + 1)
        for indices in (nearby_indices, _SCALE_INDICES):
            scale_index = indices.start + bisect_left(indices, True, key=is_past_minimum)
            if indices.start < scale_index < indices.stop:
                break
        self._scale_index = min(max(scale_index, _SCALE_INDICES.start), _SCALE_INDICES.stop)
        return float(exp(self._scale_index * _LOG_SCALE_STEP))

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Fit this round's scale, and write the derivatives [1, rows] of scale² times the loss."""
        self._scale = self._fit_scale(labels, scores[0], comm, pool)
        self.max_leaf_value = _MAX_LEAF_VALUE_PER_SCALE * self._scale  # The hessians vanish in the tails.
        log_times = _compute_log_times(labels)
        events = _get_events(labels)

        def process_rows(row_slice: slice) -> None:
            for chunk in iter_row_chunks(row_slice):
                arguments = (log_times[chunk], events[chunk], scores[0, chunk], self._scale)
                gradients[0, chunk] = _compute_aft_terms(_GRADIENT, *arguments)
                hessians[0, chunk] = _compute_aft_terms(_HESSIAN, *arguments)

        pool.parallel_for(len(labels), process_rows)

    def compute_loss(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return the weighted mean negative log-likelihood of the logarithms of the times."""
        scale = self.fitted["scale"][0] if self.fitted else self._scale
        if not scale:
            scale = self._fit_scale(labels, scores[0], comm)
        return _compute_mean_aft_term(_LOSS, labels, scores[0], scale, comm, pool)

    def fit_after_trees(self, labels: Labels, scores: Array, comm: Communicator) -> FittedParameters:
        """Return the scale that fits these rows best, without changing this objective's state."""
        return {"scale": [copy(self)._fit_scale(labels, scores[0], comm)]}

    def compute_survival_probabilities(self, scores: Array, times: Array) -> Array:
        """Return the log-logistic survival function [rows, times], for scores [rows, 1]."""
        return 1 / (1 + exp(log(times) - scores, 1 / self.fitted["scale"][0]))


def _compute_mean_aft_term(
    kind: int, labels: Labels, score: Array, scale: float, comm: Communicator, pool: ThreadPool | None = None
) -> float:
    """Return the weighted mean of `_compute_aft_terms` over the rows of all ranks. Collective."""
    log_times = _compute_log_times(labels)
    events = _get_events(labels)

    def compute_terms(chunk: slice) -> Array:
        return _compute_aft_terms(kind, log_times[chunk], events[chunk], score[chunk], scale)

    return compute_weighted_mean(compute_terms, len(labels), labels.weight, comm, pool)


@kernel
def _compute_aft_terms(
    kind: int, log_times: ReadOnlyFloats, events: ReadOnlyFloats, score: ReadOnlyFloats, scale: float
) -> Floats:
    """Return, by `kind`, each row's loss, gradient, hessian, or derivative by log(scale) [rows]."""
    terms = np.empty(score.size)
    log_scale = scalar_log(scale)
    for row in range(score.size):
        terms[row] = scalar_exp(-abs(log_times[row] - score[row]) / scale)
    for row in range(score.size):
        z = (log_times[row] - score[row]) / scale
        tail_odds = terms[row]  # This is exp(-|z|).
        event = events[row]
        if kind == _LOSS:
            softplus = scalar_log1p(tail_odds) + (z if z > 0 else 0.0)
            terms[row] = (1 + event) * softplus + event * (log_scale - z)
        elif kind == _HESSIAN:
            terms[row] = (1 + event) * tail_odds / ((1 + tail_odds) * (1 + tail_odds))
        else:
            z_gradient = (1 + event) * (1.0 if z > 0 else tail_odds) / (1 + tail_odds) - event
            terms[row] = -scale * z_gradient if kind == _GRADIENT else event - z * z_gradient
    return terms


@cache_per_labels
def _compute_log_times(labels: Labels) -> Array:
    """Return the logarithm of each row's target time [rows]."""
    return log(labels.target)


def _get_events(labels: Labels) -> Array:
    """Return each row's event indicator [rows], which survival labels always have."""
    assert labels.event is not None
    return labels.event
