"""Runs the fits that produce one model: a single fit or, for `rounds: auto`, trials, a search and a refit.

Each stage records its result in the `TrainingState`, so a job can resume from the state after any round.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mpigbdt.boosting.booster import Callback
from mpigbdt.boosting.log import format_round
from mpigbdt.boosting.state import TrainingState
from mpigbdt.boosting.user_callbacks import UserCallback
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.binned import BinnedDataset
from mpigbdt.dataset.holdouts import RowSubset
from mpigbdt.messages import format_count
from mpigbdt.model.model import Model
from mpigbdt.objectives.base import compute_target_range
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.selection import defaults, trials
from mpigbdt.selection.calibration import apply_calibration
from mpigbdt.selection.choices import apply_choices
from mpigbdt.selection.fitter import Fitter, clear_fit
from mpigbdt.selection.round_search import find_best_round, fit_folds
from mpigbdt.selection.scheduler import Scheduler
from mpigbdt.selection.splits import RowSplitter
from mpigbdt.selection.trial_runner import TrialRunner


class FitRunner:
    """Runs the stages of a job on one dataset. Its methods are collective over the ranks that hold it."""

    def __init__(
        self,
        dataset: BinnedDataset,
        valid_fraction: float | None,
        callbacks: Sequence[Callback],
        user_callbacks: Sequence[UserCallback] = (),
        saved_fits: Mapping[str, TrainingState] = {},
        scheduler: Scheduler | None = None,
    ) -> None:
        """Create a `Fitter` and a `RowSplitter`. `scheduler` runs the independent fits of `train_model`."""
        self.dataset = dataset
        self.fitter = Fitter(dataset, callbacks, user_callbacks, saved_fits)
        self.splitter = RowSplitter(dataset, valid_fraction)
        self._comm = dataset.layout.comm
        self._scheduler = scheduler or Scheduler(self._comm)

    def train_model(self, state: TrainingState, rows: RowSubset) -> Model:
        """Run the remaining fits of `state` on `rows`, and return the finished model."""
        validated_rows = self.splitter.split_validation_rows(state.model, rows)
        has_auto_rounds = state.model.settings.rounds == "auto" or "rounds" in state.model.chosen
        if state.model.settings.rounds != "auto":
            model = self._run_final_fit(state, validated_rows or rows, defaults.resolve_settings(state.model))
        else:
            state = self.run_trials(state, rows, self._scheduler)
            has_begun_search = "holdout" in state.model.history
            if not validated_rows and not has_begun_search:
                validated_rows = self._split_small_holdout(state.model, rows)
            if validated_rows:
                search_settings = defaults.make_search_settings(defaults.resolve_settings(state.model))
                model = self._run_final_fit(state, validated_rows, search_settings)
                model = self._record_rounds(model, model.rounds)
            else:
                state = self._search_rounds(state, rows)
                model = self._refit(state, rows)
        # With fixed rounds, `--continue` needs the derived features to keep their indices.
        if "rounds" in model.chosen:
            model = model.drop_unused_derived()
        score_text = self._format_held_out_score(model, rows, validated_rows) if has_auto_rounds else ""
        model = model.prepend_initial_model()
        if all(len(tree.left) == 1 for tree in model.trees):
            log_for_job(
                self._comm,
                f"warning: the model has no split, so it predicts a constant: {self._explain_no_split()}.",
            )
        model = apply_calibration(model, state.calibration, self._comm)
        if has_auto_rounds:
            log_for_job(self._comm, score_text)
            log_for_job(self._comm, _format_model_size(model))
        return model

    def run_trials(self, state: TrainingState, rows: RowSubset, scheduler: Scheduler) -> TrainingState:
        """Run the pending trials of `state` as tasks of `scheduler`, and return the state after them."""
        row_count = self._comm.allreduce_sum(len(rows.train))
        if not trials.list_pending_trials(state, row_count, self.dataset.allows_random_thresholds):
            return state
        folds = self.splitter.split_trial_folds(state.model, rows)
        return TrialRunner(self.fitter, scheduler, folds, state).run_trials() if folds else state

    def _split_small_holdout(self, model: Model, rows: RowSubset) -> RowSubset | None:
        """Return `rows` with the validation rows that replace the refit of a large table, or else None."""
        validated_rows = self.splitter.split_small_holdout(model, rows)
        if validated_rows and validated_rows.valid is not None:
            rows_text = format_count(self._comm.allreduce_sum(validated_rows.valid.sum()), "row")
            log_for_job(self._comm, f"Holding out {rows_text} to choose the rounds, without a refit.")
        return validated_rows

    def _search_rounds(self, state: TrainingState, rows: RowSubset) -> TrainingState:
        """Choose the number of rounds on held-out rows, and return the state from which the refit starts."""
        model = state.model
        folds = self.splitter.split_search_folds(model, rows)
        if not folds:
            state = self._calibrate_small_table(state, rows)
            return state.with_model(self._record_rounds(state.model, defaults.ROUNDS_WITHOUT_HOLDOUT))
        search_settings = defaults.make_search_settings(defaults.resolve_settings(model))
        result = fit_folds(self.fitter, self._scheduler, state, folds, search_settings, "Searching")
        history = {folds[0].valid_name: result.mean_curves}
        log_for_job(
            self._comm, f"The best was round {result.best_round}: {format_round(history, result.best_round)}"
        )
        model = replace(clear_fit(model), history=history)
        model = self._record_rounds(model, defaults.choose_refit_rounds(result.best_round))
        return TrainingState(model, calibration=result.calibration)

    def _calibrate_small_table(self, state: TrainingState, rows: RowSubset) -> TrainingState:
        """Return `state` with a calibration by folds, if requested, where the rounds cannot be searched."""
        model = state.model
        folds = self.splitter.split_calibration_folds(model, rows) if model.settings.calibrate else []
        if not folds:
            return state
        settings = defaults.resolve_settings(
            model, rounds=defaults.ROUNDS_WITHOUT_HOLDOUT, early_stopping_rounds=None
        )
        result = fit_folds(self.fitter, self._scheduler, state, folds, settings, "Calibrating")
        return TrainingState(clear_fit(model), calibration=result.calibration)

    def _record_rounds(self, model: Model, round_count: int) -> Model:
        """Log `round_count` and record it as the choice for `rounds`. For 0, the setting stays `auto`."""
        log_for_job(self._comm, f"Chose rounds {round_count}.")
        return apply_choices(model, {"rounds": round_count}) if round_count else model

    def _refit(self, state: TrainingState, rows: RowSubset) -> Model:
        """Fit the number of rounds that the search has chosen, on all of `rows`."""
        settings = defaults.resolve_settings(state.model)
        if state.model.settings.rounds == "auto":  # No round improves on `model.init_model`.
            return self.fitter.run_fit(state, rows, replace(settings, rounds=0), "Finishing")
        return self._run_final_fit(state, rows, settings)

    def _run_final_fit(self, state: TrainingState, rows: RowSubset, settings: ResolvedSettings) -> Model:
        """Run the fit whose trees become the finished model."""
        return self.fitter.run_fit(state, rows, settings, "Training", is_final=True)

    def _format_held_out_score(self, model: Model, rows: RowSubset, validated_rows: RowSubset | None) -> str:
        """Format the metrics of the best round of the search for `rounds: auto`, for the log.

        They come from the history of `model`, because a job that resumes in its refit has no other record.
        """
        split_name = "valid" if validated_rows else "holdout"
        curves = model.history.get(split_name)
        if not curves:
            return "There is no held-out score, because no round was scored on held-out rows."
        folds = []
        if model.settings.init_model:
            folds = [validated_rows] if validated_rows else self.splitter.split_search_folds(model, rows)
        best_round = find_best_round(self.dataset, model, curves, folds, defaults.resolve_settings(model))
        refit_text = "" if validated_rows else ", before the refit on all rows"
        return f"Held-out score{refit_text}: {format_round({split_name: curves}, best_round)}"

    def _explain_no_split(self) -> str:
        """Return the reason, for a warning, that no tree of the model has a split."""
        min_target, max_target = compute_target_range(self.dataset.tables[0].labels, self._comm)
        if min_target == max_target:
            return "the target has one value"
        if not len(self.dataset.columns.splittable_columns):
            return "every feature has one value, or too few others to fill a leaf"
        return (
            "no split that the constraints, model.min_samples_leaf and model.min_child_weight allow "
            "gains more than model.min_gain after model.l1 and model.l2"
        )


def _format_model_size(model: Model) -> str:
    """Format the numbers of trees and nodes of `model` for the log."""
    node_count = sum(len(tree.left) for tree in model.trees)
    return f"The model has {format_count(len(model.trees), 'tree')} and {format_count(node_count, 'node')}."
