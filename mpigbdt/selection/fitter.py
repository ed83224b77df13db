"""Runs a single fit of a job, with its derived features, early stopping and progress display."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mpigbdt.boosting.booster import Callback, fit_model
from mpigbdt.boosting.log import ProgressCallback, format_round, name_fit
from mpigbdt.boosting.state import TrainingState, compute_start_scores
from mpigbdt.boosting.stopping import EarlyStoppingCallback, evaluate_initial_model
from mpigbdt.boosting.user_callbacks import UserCallback, UserCallbackAdapter
from mpigbdt.compiled.types import Array
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.binned import BinnedDataset
from mpigbdt.dataset.holdouts import RowSubset
from mpigbdt.dataset.table import take_rows
from mpigbdt.model.model import Model
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.progress import Progress
from mpigbdt.selection.derivation import derive_features
from mpigbdt.selection.derivation_cache import DerivationCache


class Fitter:
    """Runs fits on one binned dataset. Its methods are collective over the ranks that hold the dataset.

    Attributes:
        saved_fits: The states, by fit name, that a checkpoint holds for groups other than the master's.
    """

    def __init__(
        self,
        dataset: BinnedDataset,
        callbacks: Sequence[Callback],
        user_callbacks: Sequence[UserCallback],
        saved_fits: Mapping[str, TrainingState],
    ) -> None:
        """Every fit calls `callbacks`, and only the final fit calls `user_callbacks`."""
        self.dataset = dataset
        self.saved_fits = saved_fits
        self._comm = dataset.layout.comm
        self._callbacks = callbacks
        self._user_callbacks = user_callbacks
        self._derivation_cache = DerivationCache(dataset)

    def get_start_model(self, state: TrainingState, fit_name: str, is_first: bool) -> Model:
        """Return `state.model` with what the task `fit_name` had fitted before the job was resumed.

        A fit in progress in `state` belongs to the first task of a batch, for which `is_first` is true.
        """
        if is_first and state.model.trees:
            return state.model
        if not (saved_state := self.saved_fits.get(fit_name)):
            return clear_fit(state.model)
        # The best choices may have changed since a speculative fit was saved.
        return replace(saved_state.model, settings=state.model.settings, chosen=state.model.chosen)

    def run_fit(
        self,
        state: TrainingState,
        rows: RowSubset,
        settings: ResolvedSettings,
        title: str,
        *,
        is_final: bool = False,
        progress_delay: float = 0,
        log_name: str = "",
    ) -> Model:
        """Continue `state.model` on `rows`, and return it truncated to its best round if it stops early.

        Args:
            title: The label of the progress display.
            is_final: Whether to call the user's callbacks and to log why the fit ended.
            progress_delay: The seconds before the progress display appears.
            log_name: The `fit` field of `run.log`. By default it is `title` in lower case.
        """
        start_model = state.model
        stopping = EarlyStoppingCallback(evaluate_initial_model(self.dataset, rows, settings))
        user_callbacks = UserCallbackAdapter(self._user_callbacks if is_final else ())
        fixed_rounds = None if start_model.settings.rounds == "auto" else settings.rounds
        with Progress(title, fixed_rounds, self._comm.is_job_master, progress_delay) as progress:
            callbacks = [stopping, ProgressCallback(progress, stopping), user_callbacks, *self._callbacks]
            dataset, settings, start_model = derive_features(
                self._add_start_scores(start_model),
                rows,
                settings,
                start_model,
                callbacks,
                self._derivation_cache,
            )
            with name_fit(log_name or title.lower()):
                model = fit_model(dataset, rows, settings, callbacks, state.with_model(start_model))
        if is_final:
            self._log_fit_end(model, stopping, fixed_rounds)
        return replace(model.first_rounds(stopping.rounds_to_keep), fitted=model.fitted)

    def select_validation_rows(self, rows: RowSubset) -> tuple[int, Array]:
        """Return the index of the table that has the validation rows of `rows`, and their local mask."""
        if rows.valid is None:
            return 1, np.ones(len(self.dataset.tables[1]), bool)
        return 0, rows.valid

    def predict_rows(self, model: Model, table_index: int, row_mask: Array) -> Array:
        """Return the raw scores [outputs, rows] of `model` on the local rows `row_mask` of a table.

        The dataset must hold raw values. This is not collective.
        """
        dataset = self.dataset
        return model.prepend_initial_model().compute_raw_scores(
            take_rows(dataset.raw_features[table_index], row_mask),
            dataset.tables[table_index].labels.take(row_mask).offset,
            dataset.layout.team.pool,
        )

    def _log_fit_end(self, model: Model, stopping: EarlyStoppingCallback, fixed_rounds: int | None) -> None:
        """Log why the fit of `model` ended, and the metrics of the last round that is kept.

        With `rounds: auto`, the job logs the held-out score instead of these metrics.
        """
        kept_rounds = stopping.rounds_to_keep
        reason = stopping.stop_reason or "stopped by a callback"
        if fixed_rounds is None or "rounds" in model.chosen:
            if model.rounds != fixed_rounds:
                log_for_job(self._comm, f"Training ended after {model.rounds} rounds, {reason}.")
            return
        if model.rounds == fixed_rounds:
            reason = "as requested"
        best_round_text = f" The best was round {kept_rounds}:" if kept_rounds < model.rounds else ""
        log_for_job(
            self._comm,
            f"Training ended after {model.rounds} rounds, {reason}.{best_round_text} "
            f"{format_round(model.history, kept_rounds)}",
        )

    def _add_start_scores(self, start_model: Model) -> BinnedDataset:
        """Return the dataset with the scores of `start_model`. One without raw values already has them."""
        dataset = self.dataset
        if not start_model.trees or not dataset.raw_features:
            return dataset
        scores = [
            compute_start_scores(start_model, features, table.labels, dataset.layout.team.pool)
            for table, features in zip(dataset.tables, dataset.raw_features, strict=True)
        ]
        return replace(dataset, init_scores=scores)


def clear_fit(model: Model) -> Model:
    """Return `model` with its settings and choices, but without anything that a fit has added."""
    return replace(model, base_score=(), trees=[], history={}, fitted={}, derived=())
