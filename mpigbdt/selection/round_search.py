"""Searches for the value of `rounds: auto` on held-out folds, which also calibrate the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median_high

from mpigbdt.boosting.state import Curves, TrainingState
from mpigbdt.boosting.stopping import BestRound, evaluate_initial_model, has_automatic_min_delta
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.binned import BinnedDataset
from mpigbdt.dataset.holdouts import RowSubset
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.model.model import Model
from mpigbdt.objectives.base import FittedParameters
from mpigbdt.selection.calibration import combine_calibrations
from mpigbdt.selection.fitter import Fitter, clear_fit
from mpigbdt.selection.scheduler import Scheduler


@dataclass(frozen=True)
class SearchResult:
    """The combined result of fitting the same settings on each of several folds."""

    mean_curves: Curves
    best_round: int
    calibration: FittedParameters  # It is empty unless the settings calibrate.


def fit_folds(
    fitter: Fitter,
    scheduler: Scheduler,
    state: TrainingState,
    folds: list[RowSubset],
    settings: ResolvedSettings,
    title: str,
) -> SearchResult:
    """Fit `settings` on each of `folds` that `state` has not finished, and combine all. Collective."""

    def format_fit_name(fold_index: int) -> str:
        return f"{title}, fold {fold_index + 1} of {len(folds)}" if len(folds) > 1 else title

    def fit_fold(batch_state: TrainingState, fold_index: int) -> tuple[Curves, FittedParameters]:
        fit_name = format_fit_name(fold_index)
        start_model = fitter.get_start_model(
            batch_state, fit_name, fold_index == len(batch_state.fold_curves)
        )
        model = fitter.run_fit(batch_state.with_model(start_model), folds[fold_index], settings, fit_name)
        return model.history[folds[fold_index].valid_name], model.fitted

    while batch := range(len(state.fold_curves), len(folds))[: scheduler.group_count]:
        tasks = {format_fit_name(fold_index): fold_index for fold_index in batch}
        curves, calibrations = zip(*scheduler.run_tasks(partial(fit_fold, state), tasks), strict=True)
        state = replace(state, model=clear_fit(state.model), fold_curves=state.fold_curves + curves)
        if settings.calibrate:
            state = replace(state, fold_calibrations=state.fold_calibrations + calibrations)
    dataset = fitter.dataset
    mean_curves = average_fold_curves(state.fold_curves[: len(folds)])
    calibration: FittedParameters = {}
    if settings.calibrate:
        calibration = combine_calibrations(
            state.fold_calibrations[: len(folds)],
            state.model.objective,
            dataset.tables[0],
            dataset.layout.comm,
        )
    best_round = find_best_round(dataset, state.model, mean_curves, folds, settings)
    return SearchResult(mean_curves, best_round, calibration)


def find_best_round(
    dataset: BinnedDataset,
    model: Model,
    mean_curves: Curves,
    folds: Sequence[RowSubset],
    settings: ResolvedSettings,
) -> int:
    """Return the best round of `mean_curves`. This is collective.

    `folds` serve only to score `model.init_model` as round 0, and may be empty.
    """
    objective = model.objective
    initial_curves: Curves = {}
    if folds:
        initial_curves = average_fold_curves(
            [evaluate_initial_model(dataset, fold, settings) for fold in folds]
        )
    metric = make_metrics(settings.metrics, objective)[0]
    best_round = BestRound(
        metric,
        objective.loss_name,
        initial_curves,
        settings.early_stopping_min_delta,
        has_automatic_min_delta(model),
    )
    best_round.update(mean_curves)
    return best_round.round


def average_fold_curves(fold_curves: Sequence[Curves]) -> Curves:
    """Return each metric's mean curve over the folds, as `average_curves` computes it."""
    return {name: average_curves([curves[name] for curves in fold_curves]) for name in fold_curves[0]}


def average_curves(curves: list[list[float]]) -> list[float]:
    """Return the mean of `curves` for each round up to their median length.

    A shorter curve repeats its last value. Beyond the median, one long fold would decide the best round.
    """
    round_count = median_high(map(len, curves))
    return [
        sum(curve[min(round_index, len(curve) - 1)] for curve in curves) / len(curves)
        for round_index in range(round_count)
    ]
