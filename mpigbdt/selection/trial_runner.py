"""Runs the trials of `rounds: auto`, and keeps each change that passes the paired test.

A trial compares the best settings so far with a candidate, on one more fold while the result is open. Its
outcome is a function of the fits' results, so it does not depend on which other fits ran speculatively.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from mpigbdt.boosting.state import Choices, TrainingState
from mpigbdt.boosting.stopping import compute_metric_scale
from mpigbdt.dataset.holdouts import RowSubset, assign_blocks
from mpigbdt.errors import FitError
from mpigbdt.messages import format_count
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.model.model import Model
from mpigbdt.model.summary import format_value
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.selection import defaults, trials
from mpigbdt.selection.choices import apply_choices, format_choices
from mpigbdt.selection.fitter import Fitter, clear_fit
from mpigbdt.selection.paired_test import BLOCK_COUNT, Scorer
from mpigbdt.selection.scheduler import Scheduler
from mpigbdt.selection.trials import FitSummary

_MAX_SEPARABLE_LOG_LOSS = 0.01


class _FoldFit(NamedTuple):
    """The fit of the settings of `candidate` on one fold."""

    candidate: Model
    fold_index: int

    @property
    def name(self) -> str:
        """The key of this fit in `TrainingState.trial_fits` and in a checkpoint."""
        return f"fold {self.fold_index + 1} with {format_choices(self.candidate.chosen)}"


class TrialRunner:
    """Runs the pending trials of one job. Its methods are collective."""

    def __init__(
        self, fitter: Fitter, scheduler: Scheduler, folds: list[RowSubset], state: TrainingState
    ) -> None:
        """Continue from `state`, on as many of `folds` as each trial needs."""
        dataset = fitter.dataset
        self._fitter = fitter
        self._scheduler = scheduler
        self._folds = folds
        self._state = state
        self._errors: dict[str, FitError] = {}  # These are of the fits that have failed, by fit name.
        self._comm = dataset.layout.comm
        self._row_count = self._comm.allreduce_sum(len(dataset.tables[0]))
        self._min_fold_count = min(trials.get_min_fold_count(self._row_count), len(folds))

    def run_trials(self) -> TrainingState:
        """Return the state after all trials, with the best choices and a learning rate for their curve."""
        initial_choices = self._state.model.chosen
        while pending_changes := self._list_pending_changes():
            self._run_trial(pending_changes[0])
        state = self._state
        model = state.model
        if model.settings.rounds == "auto" and "learning_rate" in model.chosen:
            model = apply_choices(model, {"learning_rate": self._choose_learning_rate(model)})
        changed_keys = [key for key, value in model.chosen.items() if value != initial_choices[key]]
        log_for_job(self._comm, f"Chose {self._format_tried_choices(model, *changed_keys)}.")
        return TrainingState(model, state.trial_scores, state.trial_planner)

    def _choose_learning_rate(self, model: Model) -> float:
        """Return the rate for the search of `model`, from the size that its fits in the trials predict."""
        learning_rate = float(model.settings.learning_rate)
        rate_ratio = trials.make_trial_settings(model, self._row_count).learning_rate / learning_rate
        summaries = self._get_summaries(model, self._min_fold_count)
        node_count = fmean(summary.node_count for summary in summaries)
        is_log_loss = make_metrics(model.settings.metrics, model.objective)[0].name == "logloss"
        if is_log_loss and min(summary.metric_value for summary in summaries) < _MAX_SEPARABLE_LOG_LOSS:
            node_count = math.inf  # The curve of separable classes has no end, however small their trees.
        return defaults.choose_rate_for_curve(learning_rate, node_count * rate_ratio, self._row_count)

    def _list_changes(self) -> list[Choices]:
        """Return the changes of all trials. The later ones depend on the choices so far."""
        allows_random_thresholds = self._fitter.dataset.allows_random_thresholds
        return trials.list_job_trials(self._state, self._row_count, allows_random_thresholds)

    def _list_pending_changes(self) -> list[Choices]:
        """Return the changes of the current trial and of the later ones."""
        return self._list_changes()[len(self._state.trial_scores) :]

    def _apply_change(self, change: Choices) -> Model:
        """Return a model without trees that has the best choices so far, and `change` on top of them."""
        model = clear_fit(self._state.model)
        return apply_choices(model, model.chosen | trials.merge_recipes(model, change))

    def _run_trial(self, change: Choices) -> None:
        """Decide whether to keep `change`, log that, and record it. An empty change is the baseline."""
        best_model = self._apply_change({})
        candidate = self._apply_change(change)
        is_first = not self._state.trial_scores
        # The order matches the fit in progress in a checkpoint of an earlier release.
        begins_with_baseline = is_first and len(self._list_changes()) > 1
        candidates = [best_model, candidate] if begins_with_baseline else [candidate, best_model]
        for fold_count in range(self._min_fold_count, len(self._folds) + 1):
            if error := self._run_fits(candidates, fold_count):
                if fold_count == self._min_fold_count:
                    raise error
                break  # A further fold is optional, and may lack the events or weights that a fit needs.
            best_summaries = self._get_summaries(best_model, fold_count)
            summaries = self._get_summaries(candidate, fold_count)
            comparison = trials.compare_fits(best_summaries, summaries)
            if not change or not comparison.is_open(change):
                break
        is_accepted = bool(change) and comparison.is_accepted()
        if is_first and change:
            self._log_trial(best_model, best_summaries, "the baseline")
        outcome = f"{comparison.difference.format_lead()}, {'kept' if is_accepted else 'not kept'}"
        self._log_trial(candidate, summaries, outcome if change else "the baseline")
        score = fmean(summary.jackknife_scores[0] for summary in summaries)
        self._state = replace(
            self._state,
            model=candidate if is_accepted else best_model,
            trial_scores=(*self._state.trial_scores, score),
        )

    def _get_summaries(self, candidate: Model, fold_count: int) -> list[FitSummary]:
        """Return the results of `candidate` on the first `fold_count` folds, which must be finished."""
        names = (_FoldFit(candidate, fold_index).name for fold_index in range(fold_count))
        return [FitSummary.from_numbers(self._state.trial_fits[name]) for name in names]

    def _run_fits(self, candidates: list[Model], fold_count: int) -> FitError | None:
        """Finish the fits of `candidates` on the first `fold_count` folds, in batches of one per group.

        If one of them fails, return its error. That of a speculative fit counts only once it is required.
        """
        required_fits = [_FoldFit(model, index) for model in candidates for index in range(fold_count)]
        if legacy_fold_index := len(self._state.fold_curves):  # An earlier release has begun that fold.
            required_fits.insert(0, _FoldFit(candidates[0], min(legacy_fold_index, len(self._folds) - 1)))
        while any(fit.name not in self._state.trial_fits for fit in required_fits):
            if errors := [self._errors[fit.name] for fit in required_fits if fit.name in self._errors]:
                return errors[0]
            state = self._state
            all_fits = {fit.name: fit for fit in [*required_fits, *self._iter_speculative_fits()]}
            finished_names = {*state.trial_fits, *self._errors}
            pending_fits = (item for item in all_fits.items() if item[0] not in finished_names)
            tasks = dict(islice(pending_fits, self._scheduler.group_count))
            results = self._scheduler.run_tasks(partial(self._try_fit, state, next(iter(tasks))), tasks)
            trial_fits = dict(state.trial_fits)
            for name, result in zip(tasks, results, strict=True):
                if isinstance(result, FitError):
                    self._errors[name] = result
                else:
                    trial_fits[name] = result
            self._state = replace(state, model=self._apply_change({}), trial_fits=trial_fits, fold_curves=())
        return None

    def _iter_speculative_fits(self) -> Iterator[_FoldFit]:
        """Yield the fits that may be needed next, for groups that would otherwise be idle."""
        candidates = [self._apply_change(change) for change in [{}, *self._list_pending_changes()]]
        for candidate in candidates:
            yield from (_FoldFit(candidate, index) for index in range(self._min_fold_count))
        for candidate in candidates:
            yield from (_FoldFit(candidate, index) for index in range(self._min_fold_count, len(self._folds)))

    def _try_fit(self, state: TrainingState, first_fit_name: str, fit: _FoldFit) -> list[float] | FitError:
        """Return the result of `_run_fit`, or the `FitError` that it raises."""
        try:
            return self._run_fit(state, first_fit_name, fit)
        except FitError as error:
            return error.with_traceback(None)  # The traceback references the memory of the fit.

    def _run_fit(self, state: TrainingState, first_fit_name: str, fit: _FoldFit) -> list[float]:
        """Run `fit` on this rank's group, and return the numbers of its `FitSummary`."""
        fitter = self._fitter
        dataset = fitter.dataset
        fold = self._folds[fit.fold_index]
        settings = trials.make_trial_settings(fit.candidate, self._row_count)
        start_model = fitter.get_start_model(state, fit.name, fit.name == first_fit_name)
        # `chosen` keeps the best choices so far, but the settings must describe the trees' outputs.
        model_settings = start_model.settings.model_copy(update={"multi_output": settings.multi_output})
        start_state = state.with_model(replace(start_model, settings=model_settings))
        fold_text = f", fold {fit.fold_index + 1}" if len(self._folds) > 1 else ""
        title = f"Trying {self._format_position()}{fold_text}"
        log_name = f"trying {self._format_tried_choices(fit.candidate)}{fold_text}"
        model = fitter.run_fit(start_state, fold, settings, title, log_name=log_name)

        table_index, row_mask = fitter.select_validation_rows(fold)
        table = dataset.tables[table_index].select_metadata(row_mask)
        raw_scores = fitter.predict_rows(model, table_index, row_mask)
        block_indices = assign_blocks(table, BLOCK_COUNT, self._comm)
        scorer = Scorer(model, self._comm, dataset.layout.team.pool)
        metric_value = scorer.compute_metric(table.labels, raw_scores)
        metric_scale = compute_metric_scale(
            model.history[fold.valid_name][scorer.metric.name][0], metric_value
        )
        return FitSummary(
            metric_value=metric_value,
            metric_scale=metric_scale if math.isfinite(metric_scale) else 0.0,
            node_count=sum(len(tree.left) for tree in model.trees),
            jackknife_scores=scorer.compute_jackknife_scores(table.labels, raw_scores, block_indices),
        ).to_numbers()

    def _format_position(self) -> str:
        """Format the number of the current trial and the number of trials, as in `3 of 8`."""
        return f"{len(self._state.trial_scores) + 1} of {len(self._list_changes())}"

    def _format_tried_choices(self, model: Model, *extra_keys: str) -> str:
        """Format the choices of `model` for the settings that any trial changes, and for `extra_keys`."""
        keys = [*(key for change in self._list_changes() for key in change), *extra_keys]
        return format_choices({key: model.chosen[key] for key in keys}) or "no derived features"

    def _log_trial(self, model: Model, summaries: list[FitSummary], outcome: str) -> None:
        """Log the mean score of `model` in `summaries`, and the `outcome` of the current trial."""
        metric = make_metrics(model.settings.metrics, model.objective)[0]
        metric_value = fmean(summary.metric_value for summary in summaries)
        log_for_job(
            self._comm,
            f"Tried {self._format_tried_choices(model)}: {self._folds[0].valid_name} {metric.name} "
            f"{format_value(metric_value)} on {format_count(len(summaries), 'fold')}, {outcome} "
            f"({self._format_position()}).",
        )
