"""Runs the fits of the trials of `tune` on its folds, and keeps their results for the checkpoint."""

import math
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from mpigbdt.boosting.state import Choices, TrainingState
from mpigbdt.boosting.stopping import BestRound, has_automatic_min_delta
from mpigbdt.compiled.hashing import draw_uniforms
from mpigbdt.compiled.types import Array
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.holdouts import RowSubset, make_first_feasible_folds
from mpigbdt.dataset.table import Labels, Table
from mpigbdt.errors import InputError
from mpigbdt.messages import format_count
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.model.file import to_document
from mpigbdt.model.model import Model
from mpigbdt.objectives.base import FittedParameters
from mpigbdt.progress import Progress
from mpigbdt.selection import defaults
from mpigbdt.selection.fits import FitRunner
from mpigbdt.selection.fitter import clear_fit
from mpigbdt.selection.round_search import average_fold_curves
from mpigbdt.selection.scheduler import Scheduler

FINAL_FIT = -1  # This fold index stands for the fit on all rows.
_MAX_FOLD_COUNT = 5
# The other folds run this multiple of the first fold's best round, to show whether more rounds are better.
_LATER_FOLD_ROUND_FACTOR = 1.4
_MAX_SCORES_PER_FOLD = 200_000  # Only this many out-of-fold scores are kept for mixing.
_FITS_PER_GROUP_AND_BATCH = 4  # After each batch, all ranks and the checkpoint receive the results.
_MAX_FIRST_FOLD_COST = 80  # The estimate is bounded because the number of rounds is.
_UNLIMITED_DEPTH_ESTIMATE = 8
_FIT_PROGRESS_DELAY_SECONDS = 30

type FitResult = dict[str, Any]  # The result of one fit, in the form that a checkpoint stores.


@dataclass(eq=False)
class Trial:
    """One candidate's settings, and its results so far."""

    index: int
    choices: Choices
    fold_results: list[FitResult] = field(default_factory=list)
    best_round: int = 0  # It is the best over the folds in `fold_results`.
    metric_value: float = math.nan  # It is the first metric out of fold, once all folds are finished.

    @property
    def prediction_cost(self) -> float:
        """The approximate number of nodes that a row visits in all trees of the trial."""
        return self.best_round * self.fold_results[0]["depth"]

    def decode_scores(self) -> Array:
        """Return the out-of-fold raw scores [outputs, rows] of the finished folds."""
        output_count = self.fold_results[0]["outputs"]
        return np.hstack(
            [
                np.frombuffer(b64decode(result["scores"]), np.float64).reshape(output_count, -1)
                for result in self.fold_results
            ]
        )


class FitTask(NamedTuple):
    """The fit of one trial on one fold, or on all rows if `fold_index` is `FINAL_FIT`."""

    trial: Trial
    fold_index: int

    @property
    def name(self) -> str:
        """The key of this fit in a checkpoint."""
        return f"trial {self.trial.index} fold {self.fold_index} rounds {self.trial.best_round}"


class TuningFits:
    """Runs the fits of `tune`. Its methods are collective.

    Attributes:
        scored_table: The labels and groups of all folds' scored rows, in the order of `Trial.decode_scores`.
            Every rank has all of them.
    """

    def __init__(
        self,
        fit_runner: FitRunner,
        scheduler: Scheduler,
        start_state: TrainingState,
        finished_results: list[FitResult],
        on_fit_finished: Callable[[], None],
    ) -> None:
        """Split the folds for a search around the settings of `start_state`, whose trials are finished.

        `finished_results` may come from a checkpoint. The result of each new fit is appended to it in
        place, and `on_fit_finished` is then called.
        """
        self._fitter = fit_runner.fitter
        self._splitter = fit_runner.splitter
        self._scheduler = scheduler
        self._start_state = start_state
        self._finished_results = finished_results
        self._on_fit_finished = on_fit_finished
        self._dataset = fit_runner.dataset
        self._comm = fit_runner.dataset.layout.comm
        self._default_model = start_state.model
        self._has_auto_rounds = start_state.model.settings.rounds == "auto"
        self._folds = self._split_folds()
        self.fold_count = len(self._folds)
        # Validation rows from the config stay out of the final fits, as they do in `train`.
        self._has_validation_rows = self._folds[0].valid_name == "valid"
        self._final_rows = self._folds[0] if self._has_validation_rows else self._dataset.make_full_subset()
        self._metric = make_metrics(start_state.model.settings.metrics, start_state.model.objective)[0]
        self._scored_rows = [self._select_scored_rows(fold) for fold in self._folds]
        scored_tables = [
            self._dataset.tables[table_index].select_metadata(mask) for table_index, mask in self._scored_rows
        ]
        self.scored_table = _concatenate_metadata(
            [rank_table for table in scored_tables for rank_table in self._comm.allgather(table)]
        )

    def _split_folds(self) -> list[RowSubset]:
        """Return the config's validation split, or else up to five folds."""
        model = self._default_model
        if validated_rows := self._splitter.split_validation_rows(model, self._dataset.make_full_subset()):
            return [validated_rows]
        fold_counts = range(_MAX_FOLD_COUNT, 1, -1)
        seed = (model.settings.seed + 1) % 2**63
        fold_masks = make_first_feasible_folds(
            self._dataset.tables[0], fold_counts, model.schema, seed, self._comm
        )
        if not fold_masks:
            row_count = self._comm.allreduce_sum(len(self._dataset.tables[0]))
            raise InputError(
                f"cannot tune: the {format_count(row_count, 'row')} of data.train cannot be split into 2 "
                "folds; expected more rows, groups of data.split_by or values of data.time. Use `train`."
            )
        # With `data.time`, the last fold has the most training rows, so it comes first.
        return [RowSubset(train_mask, test_mask, "holdout") for train_mask, test_mask in reversed(fold_masks)]

    def _select_scored_rows(self, fold: RowSubset) -> tuple[int, Array]:
        """Return the table index and the mask of the test rows of `fold` whose scores are kept.

        A large fold is sampled, in whole queries.
        """
        table_index, test_mask = self._fitter.select_validation_rows(fold)
        table = self._dataset.tables[table_index]
        score_count = self._comm.allreduce_sum(test_mask.sum()) * self._default_model.objective.output_count
        sampling_divisor = math.ceil(score_count / _MAX_SCORES_PER_FOLD)
        sampling_ids = table.row_ids if table.labels.group is None else table.labels.group
        return table_index, test_mask & (draw_uniforms(0, sampling_ids) * sampling_divisor < 1)

    def find_best_round(self, trial: Trial) -> BestRound:
        """Return the best round of the mean curves of the finished folds of `trial`."""
        # The conversion to float turns the stored None back into NaN.
        fold_curves = [
            {name: np.array(curve, float).tolist() for name, curve in result["curves"].items()}
            for result in trial.fold_results
        ]
        model = self._default_model
        min_delta = float(model.settings.early_stopping_min_delta) if self._has_auto_rounds else 0.0
        best_round = BestRound(
            self._metric, model.objective.loss_name, {}, min_delta, has_automatic_min_delta(model)
        )
        best_round.update(average_fold_curves(fold_curves))
        return best_round

    def run_fits(self, tasks: list[FitTask], progress: Progress) -> list[FitResult]:
        """Run those of `tasks` that have no saved result, update their trials, and return all results."""

        def run_task(task: FitTask) -> FitResult:
            result = self._run_fit(task) | {"name": task.name}
            self._finished_results.append(result)
            self._on_fit_finished()
            return result

        results_by_name = {result["name"]: result for result in self._finished_results}
        pending_tasks = [task for task in tasks if task.name not in results_by_name]
        batch_size = _FITS_PER_GROUP_AND_BATCH * self._scheduler.group_count
        for batch in batched(pending_tasks, batch_size, strict=False):
            costs = [_estimate_fit_cost(task.trial, self._make_trial_settings(task.trial)) for task in batch]
            for result in self._scheduler.run_tasks(run_task, {task.name: task for task in batch}, costs):
                results_by_name[result["name"]] = result
            self._finished_results[:] = results_by_name.values()
            progress.update(len(results_by_name), "fits done")
        results = [results_by_name[task.name] for task in tasks]
        for (trial, fold_index), result in zip(tasks, results, strict=True):
            if fold_index == FINAL_FIT:
                continue
            trial.fold_results.append(result)
            if self._has_auto_rounds:
                trial.best_round = self.find_best_round(trial).round
            else:
                trial.best_round = result["rounds"]
        return results

    def _make_trial_settings(self, trial: Trial) -> ResolvedSettings:
        """Return the default settings with the choices of `trial`, and with a seed of its own."""
        # Different samples for each trial improve the mix.
        seed = (self._default_model.settings.seed + trial.index) % 2**63
        return defaults.resolve_settings(self._default_model, **trial.choices, seed=seed)

    def _make_fit_settings(self, task: FitTask) -> ResolvedSettings:
        """Return the settings of the trial of `task`, with the number of rounds for its fold."""
        trial, fold_index = task
        settings = self._make_trial_settings(trial)
        if not self._has_auto_rounds:
            return settings
        if fold_index == FINAL_FIT:
            return replace(settings, rounds=self.get_final_rounds(trial))
        search_settings = defaults.make_search_settings(settings)
        if fold_index == 0:
            return search_settings
        round_count = round(_LATER_FOLD_ROUND_FACTOR * trial.best_round)
        round_count += search_settings.early_stopping_rounds or 0
        return replace(settings, rounds=min(round_count, defaults.MAX_AUTO_ROUNDS))

    def _get_fit_start(self, fit_name: str) -> TrainingState:
        """Return the saved state of the fit `fit_name`, or else a state without trees for it."""
        state = self._start_state
        if state.tuning_fit_name == fit_name:
            return state
        if saved_state := self._fitter.saved_fits.get(fit_name):
            return saved_state
        return TrainingState(clear_fit(state.model), state.trial_scores, tuning_fit_name=fit_name)

    def _run_fit(self, task: FitTask) -> FitResult:
        """Run `task`, and return its model for a final fit, or else its curves and test scores."""
        trial, fold_index = task
        is_final = fold_index == FINAL_FIT
        rows = self._final_rows if is_final else self._folds[fold_index]
        rows_text = "all rows" if is_final else f"fold {fold_index + 1}"
        model = self._fitter.run_fit(
            self._get_fit_start(task.name),
            rows,
            self._make_fit_settings(task),
            f"Trial {trial.index}, {rows_text}",
            progress_delay=_FIT_PROGRESS_DELAY_SECONDS,
        )
        if is_final:
            return {"model": to_document(replace(model.drop_unused_derived(), history={}))}
        curves = model.history[rows.valid_name]
        model = model.first_rounds(min(trial.best_round, model.rounds) or None)
        scores = self._fitter.predict_rows(model, *self._scored_rows[fold_index])
        return {
            "curves": {name: list(map(to_json_number, curve)) for name, curve in curves.items()},
            "scores": b64encode(np.hstack(self._comm.allgather(scores)).tobytes()).decode(),
            "outputs": len(scores),
            "rounds": model.rounds,
            "depth": float(np.mean([math.log2(len(tree.left) + 1) for tree in model.trees])),
        }

    def get_final_rounds(self, trial: Trial) -> int:
        """Return the rounds of the final fit of `trial`, which are more if it has more rows than a fold."""
        if self._has_auto_rounds and not self._has_validation_rows:
            return defaults.choose_refit_rounds(trial.best_round)
        return trial.best_round

    def has_begun_final_fits(self, default_trial: Trial) -> bool:
        """Return whether the job resumes after the start of a final fit other than `default_trial`'s."""
        names = {self._start_state.tuning_fit_name or "", *(fit["name"] for fit in self._finished_results)}
        names.discard(FitTask(default_trial, FINAL_FIT).name)
        return any(f" fold {FINAL_FIT} " in name for name in names)

    def fit_on_train_rows(self, model: Model) -> FittedParameters:
        """Return `fitted` for the mixed `model`, from the rows on which the final fits have trained."""
        train_mask = self._final_rows.train
        labels = self._dataset.tables[0].labels.take(train_mask)
        scores = self._fitter.predict_rows(model, 0, train_mask)
        return model.objective.fit_after_trees(labels, scores, self._comm)


def to_json_number(value: float) -> float | None:
    """Return `value`, or None if it is NaN or infinite, which JSON cannot represent."""
    return value if math.isfinite(value) else None


def _concatenate_metadata(tables: list[Table]) -> Table:
    """Return a table without features that has the labels, ids, groups and times of all `tables`."""

    def concatenate_fields(chunks: list[Any], *names: str) -> dict[str, Array]:
        present_names = [name for name in names if getattr(chunks[0], name) is not None]
        return {name: np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in present_names}

    labels = Labels(**concatenate_fields([table.labels for table in tables], *vars(tables[0].labels)))
    metadata: dict[str, Any] = concatenate_fields(tables, "row_ids", "split_by", "time")
    return Table([], labels, **metadata)


def _estimate_fit_cost(trial: Trial, settings: ResolvedSettings) -> float:
    """Return the relative cost of the next fit of `trial`.

    It depends only on results and `settings`, so that all ranks assign the fits to the same groups.
    """
    width_factor = 1 + len(settings.derive) / 2 if isinstance(settings.derive, list) else 1
    if trial.fold_results:
        return width_factor * trial.prediction_cost
    # Weak trees need many rounds, and random thresholds need about twice as many.
    depth = settings.max_depth or _UNLIMITED_DEPTH_ESTIMATE
    tree_strength = settings.learning_rate * depth * settings.feature_sample**0.5
    round_factor = 2 if settings.random_thresholds else 1
    return width_factor * min(round_factor / tree_strength, _MAX_FIRST_FOLD_COST)
