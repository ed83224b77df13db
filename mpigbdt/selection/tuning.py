"""The search of `tune`, and the mix of its best fits.

Trials run in generations. Each is first fitted on one fold, whose test rows decide its rounds. The best of
a generation are then fitted on the other folds, whose test rows do not influence their own fits.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mpigbdt.boosting.state import TrainingState
from mpigbdt.compiled.types import Array
from mpigbdt.dataset.holdouts import assign_blocks
from mpigbdt.messages import format_count
from mpigbdt.model.loading import from_document
from mpigbdt.model.model import Model
from mpigbdt.model.summary import format_value
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.progress import Progress
from mpigbdt.selection.calibration import apply_calibration
from mpigbdt.selection.choices import format_choices
from mpigbdt.selection.derivation import list_applicable_recipes
from mpigbdt.selection.fits import FitRunner
from mpigbdt.selection.mixing import choose_mix_weights, mix_models
from mpigbdt.selection.paired_test import BLOCK_COUNT, Scorer, compare_scores
from mpigbdt.selection.scheduler import Scheduler
from mpigbdt.selection.search_space import SearchSpace
from mpigbdt.selection.tuning_fits import FINAL_FIT, FitResult, FitTask, Trial, TuningFits, to_json_number

GENERATION_SIZE = 16
DEFAULT_TRIAL_COUNT = 32
_FINALISTS_PER_GENERATION = 6
_MAX_RELATIVE_PREDICTION_COST = 4.0  # It compares the mixed model with the default one.
_FINAL_FIT_TIME_FRACTION = 1 / 3  # The final fits take about this fraction of a generation's time.
_SERIAL_COMM = Communicator()  # It is one instance, because objectives cache results by communicator.


class Tuner:
    """Chooses the trials of `tune`, and mixes the best. Its methods are collective."""

    def __init__(
        self,
        fit_runner: FitRunner,
        scheduler: Scheduler,
        start_state: TrainingState,
        finished_results: list[FitResult],
        on_fit_finished: Callable[[], None],
    ) -> None:
        """Search around the settings of `start_state`. The arguments are those of `TuningFits`."""
        self._fits = TuningFits(fit_runner, scheduler, start_state, finished_results, on_fit_finished)
        self._scheduler = scheduler
        self._dataset = fit_runner.dataset
        self._comm = fit_runner.dataset.layout.comm
        self._default_model = start_state.model
        self._scorer = Scorer(start_state.model, _SERIAL_COMM, fit_runner.dataset.layout.team.pool)
        self._metric = self._scorer.metric
        self._scored_labels = self._fits.scored_table.labels

    def tune_model(self, trial_count: int | None, deadline: float | None) -> Model:
        """Run `trial_count` trials, and return the mix of the best ones.

        With a `deadline`, in seconds of `time.monotonic`, only the first generation may end after it.
        """
        with Progress("Tuning", None, self._comm.is_job_master) as self._progress:
            return self._build_mixed_model(self._run_generations(trial_count, deadline))

    def _run_generations(self, trial_count: int | None, deadline: float | None) -> list[Trial]:
        """Run generations until `trial_count` or `deadline` is reached, and return all trials."""
        model = self._default_model
        space = SearchSpace(model, list_applicable_recipes(model), self._dataset.allows_random_thresholds)
        trials: list[Trial] = []
        while len(trials) < (trial_count or math.inf):
            start_time = time.monotonic()
            ranked_indices = [trial.index for trial in self._rank_finalists(trials)]
            stop_index = len(trials) + GENERATION_SIZE
            generation = [
                Trial(index, space.generate_choices(index, ranked_indices))
                for index in range(len(trials), min(stop_index, trial_count or stop_index))
            ]
            self._run_generation(generation, trial_count)
            trials += generation
            now = time.monotonic()
            next_end_time = now + (1 + _FINAL_FIT_TIME_FRACTION) * (now - start_time)
            if self._scheduler.comm.broadcast(deadline is not None and next_end_time > deadline):
                log_for_job(
                    self._comm, f"Reached the `--time` limit. `--trials {len(trials)}` gives the same model."
                )
                break
        return trials

    def _run_generation(self, trials: list[Trial], trial_count: int | None) -> None:
        """Fit `trials` on the first fold, and the best of them on the others. Trial 0 always advances."""
        self._run_tasks([FitTask(trial, 0) for trial in trials])
        ranked_trials = sorted(
            trials, key=lambda trial: (trial.index > 0, self._fits.find_best_round(trial).score)
        )
        finalists = ranked_trials[:_FINALISTS_PER_GENERATION]
        later_folds = range(1, self._fits.fold_count)
        self._run_tasks([FitTask(trial, fold_index) for trial in finalists for fold_index in later_folds])
        for trial in finalists:
            trial.metric_value = self._compute_metric(trial.decode_scores())
        best_trial = self._rank_finalists(trials)[0]
        total_text = f" of {trial_count}" if trial_count else ""
        log_for_job(
            self._comm,
            f"Tried {trials[-1].index + 1}{total_text}. The best of the last {len(trials)} is trial "
            f"{best_trial.index}: {self._metric.name} {format_value(best_trial.metric_value)} "
            f"with {format_choices(best_trial.choices)}.",
        )

    def _run_tasks(self, tasks: list[FitTask]) -> list[FitResult]:
        """Run `tasks` with a progress display, update their trials, and return their results."""
        return self._fits.run_fits(tasks, self._progress)

    def _compute_metric(self, scores: Array) -> float:
        """Return the first metric of the out-of-fold `scores` [outputs, rows], without communication."""
        return self._scorer.compute_metric(self._scored_labels, scores)

    def _compute_loss(self, scores: Array) -> float:
        """Return the score of the out-of-fold `scores`, of which a lower one is better."""
        return self._scorer.compute_score(self._scored_labels, scores)

    def _rank_finalists(self, trials: list[Trial]) -> list[Trial]:
        """Return those of `trials` that were fitted on all folds, the best first."""
        finalists = (trial for trial in trials if len(trial.fold_results) == self._fits.fold_count)
        return sorted(finalists, key=lambda trial: self._compute_loss(trial.decode_scores()))

    def _choose_weights(self, finalists: list[Trial], default_trial: Trial) -> dict[Trial, float]:
        """Return the weights of the best mix of `finalists`, if it leads `default_trial` beyond noise."""
        weights_by_index = choose_mix_weights(
            [trial.decode_scores() for trial in finalists],
            [trial.prediction_cost for trial in finalists],
            _MAX_RELATIVE_PREDICTION_COST * default_trial.prediction_cost,
            self._compute_loss,
        )
        weights = {finalists[index]: weight for index, weight in weights_by_index.items()}
        if list(weights) == [default_trial]:
            return weights
        block_indices = assign_blocks(self._fits.scored_table, BLOCK_COUNT, _SERIAL_COMM)
        default_scores, mixed_scores = (
            self._scorer.compute_jackknife_scores(self._scored_labels, scores, block_indices)
            for scores in (default_trial.decode_scores(), _mix_scores(weights))
        )
        difference = compare_scores([default_scores], [mixed_scores])
        # The final fits of a checkpoint of an earlier release are kept, although it had no such test.
        if difference.is_significant() or self._fits.has_begun_final_fits(default_trial):
            return weights
        log_for_job(
            self._comm, f"The best mix is {difference.format_lead()}, which is noise: keeping the defaults."
        )
        return {default_trial: 1.0}

    def _build_mixed_model(self, trials: list[Trial]) -> Model:
        """Choose weights for the finalists among `trials`, refit those with a weight, and mix them."""
        default_settings = self._default_model.settings
        default_trial = trials[0]
        finalists = self._rank_finalists(trials)
        weights = self._choose_weights(finalists, default_trial)
        members = list(weights)
        if members == [default_trial]:  # The first finalist's settings are recorded and printed.
            finalists.sort(key=lambda trial: trial is not default_trial)
        member_models = [
            replace(from_document(result["model"], "the checkpoint"), settings=default_settings)
            for result in self._run_tasks([FitTask(trial, FINAL_FIT) for trial in members])
        ]
        model = mix_models(member_models, list(weights.values()))
        mixed_scores = _mix_scores(weights)
        relative_cost = sum(trial.prediction_cost for trial in members) / default_trial.prediction_cost
        log_for_job(
            self._comm,
            f"Mixed {format_count(len(members), 'trial')}: {self._metric.name} "
            f"{format_value(self._compute_metric(mixed_scores))} out of fold, "
            f"against {format_value(default_trial.metric_value)} with the defaults. The model has "
            f"{format_count(len(model.trees), 'tree')}, and predicts in about "
            f"{relative_cost:.1f} times the default model's time.",
        )
        eliminated_trials = sorted(
            (trial for trial in trials if trial not in finalists),
            key=lambda trial: self._fits.find_best_round(trial).score,
        )
        choices = finalists[0].choices | {"rounds": model.rounds}
        model = replace(
            model,
            settings=default_settings.model_copy(update=choices),
            chosen=self._default_model.chosen | choices,
            trials=[
                self._build_trial_entry(trial, weights.get(trial, 0.0))
                for trial in finalists + eliminated_trials
            ],
        )
        if model.settings.calibrate or not model.fitted:
            fitted = model.objective.fit_after_trees(self._scored_labels, mixed_scores, _SERIAL_COMM)
        else:
            fitted = self._fits.fit_on_train_rows(model)
        return apply_calibration(replace(model, fitted=fitted), {}, self._comm)

    def _build_trial_entry(self, trial: Trial, weight: float) -> dict[str, Any]:
        """Return the element of `Model.trials` for `trial`, which has `weight` in the mix."""
        first_result = trial.fold_results[0]
        return {
            "trial": trial.index,
            "metric": self._metric.name,
            "score": to_json_number(trial.metric_value),
            "first_fold": first_result["curves"][self._metric.name][first_result["rounds"] - 1],
            "weight": weight,
            "settings": trial.choices | {"rounds": self._fits.get_final_rounds(trial)},
        }


def _mix_scores(weights: dict[Trial, float]) -> Array:
    """Return the weighted sum of the trials' out-of-fold raw scores [outputs, rows]."""
    return np.asarray(sum(weight * trial.decode_scores() for trial, weight in weights.items()))
