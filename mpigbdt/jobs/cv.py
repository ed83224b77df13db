"""The `cv` job. The data is read once, and each fold is trained as `train` would train on its rows."""

import math
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np

from mpigbdt.boosting.log import name_fit
from mpigbdt.boosting.state import TrainingState
from mpigbdt.boosting.user_callbacks import UserCallback
from mpigbdt.checkpoint.callback import CheckpointCallback
from mpigbdt.compiled.types import Array
from mpigbdt.config import Config
from mpigbdt.dataset.holdouts import RowSubset, TrainTestMasks, make_folds
from mpigbdt.dataset.table import Table, take_rows
from mpigbdt.errors import InputError
from mpigbdt.files import check_writable, write_atomically
from mpigbdt.io.labels import RowCounts
from mpigbdt.io.writers import OutputText, make_writer
from mpigbdt.jobs.agreement import check_same_job
from mpigbdt.jobs.binning import bin_group_tables, create_scheduler, log_initial_choices
from mpigbdt.jobs.custom_folds import CustomFolds, count_input_rows, parse_fold_count, to_input_indices
from mpigbdt.jobs.init_model import open_init_model
from mpigbdt.jobs.predict import PredictionColumns
from mpigbdt.jobs.resume import load_start_state
from mpigbdt.jobs.train import (
    get_saved_fits,
    is_validation_missing,
    load_job_data,
    make_job_callbacks,
    prepare_job,
    start_pool,
)
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.selection.defaults import HOLDOUT_FRACTION
from mpigbdt.selection.trainer import Trainer

type FoldResult = dict[str, Any]  # The result of one fold, in the form that a checkpoint stores.

_ROWS_PER_CHUNK = 2**16
_CUSTOM_FOLDS_JOB = -1  # This `JobKind` replaces the fold count, which a splitter tells only after loading.


@dataclass(frozen=True)
class CvResult:
    """The metrics and the out-of-fold predictions of a cross-validation.

    Attributes:
        folds: The metrics on each fold's test rows.
        rounds: The number of rounds of each fold's model.
        fold: For each input row, the number of the fold that tested it, from 1, or 0 if none did.
        scores: The raw scores [outputs, input rows], which are NaN where no fold tested the row.
    """

    folds: list[dict[str, float]]
    rounds: list[int]
    fold: Array = field(repr=False)
    scores: Array = field(repr=False)
    _model: Model = field(repr=False)  # It has no trees, and provides the classes and the link function.

    @property
    def mean(self) -> dict[str, float]:
        """The mean of each metric over the folds where it is defined, or NaN if there is none."""
        return {
            name: float(np.mean(values or [math.nan])) for name, values in self.get_defined_values().items()
        }

    @property
    def std(self) -> dict[str, float]:
        """The sample standard deviation over the same folds, or NaN if there are fewer than two."""
        return {
            name: float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
            for name, values in self.get_defined_values().items()
        }

    def get_defined_values(self) -> dict[str, list[float]]:
        """Return the values of each metric on the folds where it is not NaN."""
        return {
            name: [fold[name] for fold in self.folds if not math.isnan(fold[name])] for name in self.folds[0]
        }

    @property
    def classes(self) -> list[str]:
        """The class labels, in the order of the probability columns."""
        return self._model.classes

    @property
    def predictions(self) -> Array:
        """Each input row's out-of-fold prediction, in the form that `Model.predict` returns."""
        predictions = self._model.objective.apply_inverse_link(np.nan_to_num(self.scores))
        predictions[self.fold == 0] = np.nan
        return predictions

    def write(self, path: Path) -> None:
        """Write the column `fold` and the columns of `predict` to `path`, with a row for each input row."""
        columns = PredictionColumns(replace(self._model, base_score=(0.0,) * len(self.scores)))
        text_names, number_names = columns.get_names()
        writer = make_writer(path, ["fold", *text_names], number_names, False, integers=["fold"])
        fold_labels = [str(number) for number in range(len(self.folds) + 1)]

        def encode_chunk(row_start: int) -> Any:
            row_slice = slice(row_start, row_start + _ROWS_PER_CHUNK)
            fold_numbers = self.fold[row_slice]
            is_tested = fold_numbers > 0
            text_columns, numbers = columns.from_scores(np.nan_to_num(self.scores[:, row_slice]))
            # Code 0 is the empty text of a row that no fold tested.
            text_columns = [
                OutputText(["", *column.values], is_tested * (1 + np.asarray(column.codes)))
                for column in text_columns
            ]
            fold_column = OutputText(fold_labels, fold_numbers)
            return writer.encode_chunk([fold_column, *text_columns], np.where(is_tested, numbers, np.nan))

        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            writer.write(file, map(encode_chunk, range(0, len(self.fold), _ROWS_PER_CHUNK)))


def cross_validate(
    config: Config,
    folds: Any,
    comm: Communicator,
    predicts: bool = True,
    user_callbacks: Sequence[UserCallback] = (),
    output: Path | None = None,
) -> CvResult:
    """Train and test the model of `config` on each fold. This is collective.

    Args:
        folds: The number of folds, pairs of training and test indices, or a scikit-learn splitter.
        predicts: Whether the result has the out-of-fold scores. Otherwise it has no rows.
        user_callbacks: The user's callbacks, which the final fit of each fold calls.
        output: The file to which the predictions are written, if any.
    """
    if is_validation_missing(config):
        # Early stopping on a fold's test rows would bias its metrics.
        data_settings = config.data.model_copy(update={"valid_fraction": HOLDOUT_FRACTION})
        config = config.model_copy(update={"data": data_settings})
    fold_count = parse_fold_count(folds)
    checkpointer = (
        CheckpointCallback(config, comm, fold_count or _CUSTOM_FOLDS_JOB) if config.output else None
    )
    with checkpointer.supervise_job() if checkpointer else nullcontext(), start_pool(config, comm) as pool:
        check_same_job(config, f"cv --folds {fold_count or 'custom'}{' -o' if predicts else ''}", comm)
        if checkpointer and comm.is_master and (config.run.checkpoint or config.run.time_limit is not None):
            check_writable(checkpointer.store.path)
        config = open_init_model(config, comm)
        result = _run_folds(config, folds, predicts, user_callbacks, checkpointer, comm, pool)
        if output and comm.is_master:
            result.write(output)
    fold_count = len(result.folds)
    for name, values in result.get_defined_values().items():
        if len(values) < fold_count:
            log_for_job(
                comm,
                f"warning: {name} is undefined on {fold_count - len(values)} of {fold_count} folds, as on "
                "one without positives or events. Its mean and std omit those folds: use fewer folds.",
            )
    return result


def _run_folds(
    config: Config,
    folds: Any,
    keeps_scores: bool,
    user_callbacks: Sequence[UserCallback],
    checkpointer: CheckpointCallback | None,
    comm: Communicator,
    pool: ThreadPool,
) -> CvResult:
    """Load the data, run the folds that no checkpoint has finished, and combine all. This is collective."""
    training_data = load_job_data(config, comm, pool)
    # The test rows are scored as `evaluate` would: from their raw values, and without class weights.
    raw_table = replace(training_data.train, columns=copy(training_data.train.columns))
    tables, requested_model = prepare_job(training_data, config, comm)
    custom_folds = None
    if (fold_count := parse_fold_count(folds)) is None:
        custom_folds = CustomFolds(folds, raw_table, config.data, training_data.row_counts, comm)
        fold_count = len(custom_folds)
        data_hash = f"{requested_model.data_hash}/folds {custom_folds.digest}"
        requested_model = replace(requested_model, data_hash=data_hash)
    parallel_fit_count = 1 if user_callbacks else fold_count
    scheduler = create_scheduler(
        tables, requested_model, config, parallel_fit_count, checkpointer, comm, pool
    )
    group_comm = scheduler.group_comm
    start_state = load_start_state(checkpointer, tables, requested_model, config, comm, pool)
    # A checkpoint decides whether copies of a row share a fold.
    new_state = TrainingState(replace(requested_model, data_hash=start_state.model.data_hash))
    raw_table = scheduler.replicate_table(replace(raw_table, split_by=tables[0].split_by))
    raw_table = scheduler.get_group_table(raw_table)
    if custom_folds:
        fold_masks = custom_folds.iter_masks(raw_table)
    else:
        fold_masks = make_folds(raw_table, fold_count, requested_model.schema, config.model.seed, group_comm)
    fold_results = checkpointer.store.finished_results if checkpointer else []
    if checkpointer and keeps_scores and not all("scores" in result for result in fold_results):
        raise InputError(
            f"{checkpointer.store.path} is from a run that kept no predictions, which -o needs: "
            "finish it with `mpigbdt cv` without -o, or delete the file to start afresh"
        )
    log_initial_choices(start_state, tables[0], comm)
    first_pending_index = len(fold_results)
    saved_fits = get_saved_fits(checkpointer)
    if checkpointer and checkpointer.store.is_fit_finished:
        start_state = new_state
    dataset = bin_group_tables(
        tables,
        start_state.model,
        config,
        scheduler,
        pool,
        uses_all_ranks=bool(user_callbacks),
        keeps_raw_features=bool(saved_fits),
    )
    callbacks = make_job_callbacks(config, checkpointer, comm)
    trainer = Trainer(dataset, config.data.valid_fraction, callbacks, user_callbacks)

    def run_fold(fold: tuple[int, TrainTestMasks]) -> FoldResult:
        fold_index, (train_mask, test_mask) = fold
        log_for_job(group_comm, f"Fold {fold_index + 1} of {fold_count}.")
        if fold_index == first_pending_index and start_state.model.trees:
            state = start_state
        else:
            state = saved_fits.get(_format_fit_name(fold_index), new_state)
        with name_fit(f"cv fold {fold_index + 1}"):
            model = trainer.train(state, RowSubset(train_mask))
        return _evaluate_fold(model, raw_table, test_mask, keeps_scores, group_comm, pool)

    pending_folds = islice(enumerate(fold_masks), first_pending_index, None)
    for batch in batched(pending_folds, scheduler.group_count, strict=False):
        # This extends the store's own list, which the next checkpoint then includes.
        fold_results += scheduler.run_tasks(run_fold, {_format_fit_name(fold[0]): fold for fold in batch})
        if checkpointer:
            checkpointer.finish_fit()
    fold_numbers, scores = _assemble_scores(
        fold_results if keeps_scores else [], training_data.row_counts, requested_model.objective.output_count
    )
    metrics = [{name: float(value) for name, value in result["metrics"].items()} for result in fold_results]
    round_counts = [result["rounds"] for result in fold_results]
    return CvResult(metrics, round_counts, fold_numbers, scores, new_state.model)


def _format_fit_name(fold_index: int) -> str:
    """Return the key under which a checkpoint stores the fit of a fold."""
    return f"fold {fold_index}"


def _evaluate_fold(
    model: Model, table: Table, test_mask: Array, keeps_scores: bool, comm: Communicator, pool: ThreadPool
) -> FoldResult:
    """Return the metrics of `model` on `test_mask`, and optionally its scores. This is collective."""
    labels = table.labels.take(test_mask)
    scores = model.compute_raw_scores(take_rows(table.columns, test_mask), labels.offset, pool)
    metrics = make_metrics(model.settings.metrics, model.objective)
    # The values are stored as text, because JSON has no NaN or infinity.
    metric_values = {metric.name: str(metric(labels, scores, comm, pool)) for metric in metrics}
    result: FoldResult = {"metrics": metric_values, "rounds": model.rounds}
    if keeps_scores:
        result["rows"] = _allgather_base64(table.row_ids[test_mask], comm)
        result["scores"] = _allgather_base64(scores.T, comm)
    return result


def _allgather_base64(local_values: Array, comm: Communicator) -> str:
    """Return the flattened `local_values` of all ranks, concatenated, as Base64 text. This is collective."""
    return b64encode(comm.allgatherv(local_values.ravel())[0].tobytes()).decode()


def _assemble_scores(
    fold_results: list[FoldResult], row_counts: RowCounts, output_count: int
) -> tuple[Array, Array]:
    """Return `CvResult.fold` and `CvResult.scores` in input order. They are empty if `fold_results` is."""
    input_row_count = count_input_rows(row_counts) if fold_results else 0
    fold_numbers = np.zeros(input_row_count, np.int64)
    scores = np.full((output_count, input_row_count), np.nan)
    for fold_number, result in enumerate(fold_results, 1):
        row_ids = np.frombuffer(b64decode(result["rows"]), np.int64)
        input_rows = to_input_indices(row_ids, row_counts)
        fold_numbers[input_rows] = fold_number
        scores[:, input_rows] = np.frombuffer(b64decode(result["scores"])).reshape(-1, output_count).T
    return fold_numbers, scores
