"""The `train` job, from a config to the saved model, and the steps that `cv` and `tune` share with it."""

import filecmp
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mpigbdt import files
from mpigbdt.boosting.booster import Callback
from mpigbdt.boosting.log import RoundLogCallback
from mpigbdt.boosting.polling import JobPollingCallback
from mpigbdt.boosting.state import TrainingState
from mpigbdt.boosting.user_callbacks import UserCallback
from mpigbdt.checkpoint.callback import CheckpointCallback
from mpigbdt.checkpoint.compatibility import build_data_hash
from mpigbdt.checkpoint.continuation import load_finished_model
from mpigbdt.checkpoint.store import TRAIN_JOB, JobKind
from mpigbdt.config import Config, NamedObject
from mpigbdt.dataset.placement import colocate_queries
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import Table
from mpigbdt.errors import InputError
from mpigbdt.io.loading import TrainingData, load_training_data
from mpigbdt.jobs.agreement import check_same_job
from mpigbdt.jobs.binning import bin_group_tables, bin_tables, create_scheduler, log_initial_choices
from mpigbdt.jobs.class_weights import apply_class_weights
from mpigbdt.jobs.init_model import open_init_model
from mpigbdt.jobs.precompile import compile_fit_kernels
from mpigbdt.jobs.resume import load_start_state
from mpigbdt.messages import log_message
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.model.file import save_model
from mpigbdt.model.model import Model
from mpigbdt.objectives.registry import make_objective
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.parallel.launch import resolve_thread_count
from mpigbdt.parallel.launchers import get_array_task_index
from mpigbdt.parallel.team import describe_utilization
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.selection import defaults
from mpigbdt.selection.choices import apply_choices
from mpigbdt.selection.fits import FitRunner
from mpigbdt.selection.scheduler import Scheduler
from mpigbdt.selection.trainer import Trainer
from mpigbdt.selection.trials import get_min_fold_count, list_pending_trials
from mpigbdt.timing import clock

_CONTINUE_COMMAND = "train --continue"


@dataclass(frozen=True)
class ModelJob:
    """The checkpoint callback of a job, which is None if it writes no files, and its function to save."""

    checkpointer: CheckpointCallback | None
    save_output: Callable[[Model], None]


@contextmanager
def open_model_job(
    config: Config, command: str, comm: Communicator, job_kind: JobKind = TRAIN_JOB
) -> Iterator[ModelJob]:
    """Run a job that keeps a checkpoint until it writes its model to `config.output`. This is collective.

    All ranks must pass the same `config` and `command`, which is checked.
    """
    output_path = config.output
    checkpointer = CheckpointCallback(config, comm, job_kind) if output_path else None

    def save_output(model: Model) -> None:
        if not (output_path and checkpointer and comm.is_master):
            return
        # A task of a job array keeps another task's model, even one that was written before it began.
        may_replace = not get_array_task_index() or command == _CONTINUE_COMMAND
        replaceable_stamp = checkpointer.store.output_stamp if may_replace else None
        save_model(model, output_path, partial(_commit_model_file, replaceable_stamp))

    with checkpointer.supervise_job() if checkpointer else nullcontext():
        check_same_job(config, command, comm)
        if output_path and checkpointer and comm.is_master:
            files.check_writable(output_path)
            files.check_writable(checkpointer.store.path)
        yield ModelJob(checkpointer, save_output)
    if output_path:
        log_for_job(comm, f"Wrote {output_path}.")


def _commit_model_file(
    replaceable_stamp: files.FileStamp | None, temporary_path: Path, output_path: Path
) -> None:
    """Rename `temporary_path` to `output_path`.

    A different model at `output_path` is renamed to a backup first, unless it has `replaceable_stamp`.
    """
    while not files.rename_if_absent(temporary_path, output_path):
        with suppress(FileNotFoundError):  # Another job has just renamed it.
            is_replaceable = files.get_file_stamp(output_path) in (replaceable_stamp, None)
            if is_replaceable or filecmp.cmp(temporary_path, output_path, shallow=False):
                temporary_path.replace(output_path)
                return
        if backup_path := files.rename_to_backup(output_path):
            log_message(
                f"warning: another job has written {output_path}. Its model is kept as {backup_path.name}."
            )


def start_pool(config: Config, comm: Communicator) -> ThreadPool:
    """Create this rank's thread pool. This is collective, because the ranks agree on its size."""
    return ThreadPool(resolve_thread_count(config.run.threads, comm))


def make_job_callbacks(
    config: Config, checkpointer: CheckpointCallback | None, comm: Communicator
) -> list[Callback]:
    """Return the callbacks of every fit of a job. `comm` has all ranks of the job."""
    callbacks = [RoundLogCallback(config.run.log), JobPollingCallback(comm)]
    return [*callbacks, checkpointer] if checkpointer else callbacks


def get_saved_fits(checkpointer: CheckpointCallback | None) -> dict[str, TrainingState]:
    """Return the resumed states of the groups other than the master's, by fit name."""
    return checkpointer.saved_fits if checkpointer else {}


def run_training(
    config: Config, comm: Communicator, extend: bool = False, user_callbacks: Sequence[UserCallback] = ()
) -> Model:
    """Train the model of `config`, write it to `config.output`, and return it. This is collective.

    With `extend`, add rounds to the finished model at that path. `user_callbacks` are the user's callbacks.
    """
    command = _CONTINUE_COMMAND if extend else "train"
    with open_model_job(config, command, comm) as job, start_pool(config, comm) as pool:
        checkpointer = job.checkpointer
        config = open_init_model(config, comm)
        finished_model = None
        if extend and config.output and comm.is_master:
            finished_model = load_finished_model(config.output)
        tables, requested_model = load_job(config, comm, pool)
        state = load_start_state(checkpointer, tables, requested_model, config, comm, pool, finished_model)
        log_initial_choices(state, tables[0], comm)
        start_counters = clock.read_counters()
        scheduler = _create_trial_scheduler(tables, state, config, checkpointer, comm, pool)
        has_rank_groups = scheduler.group_comm is not comm
        if has_rank_groups:
            state = _run_trials_in_groups(tables, state, config, checkpointer, scheduler, pool)
        saved_fits = get_saved_fits(checkpointer)
        dataset = bin_tables(
            tables,
            state.model,
            config,
            comm,
            pool,
            uses_all_ranks=bool(user_callbacks),
            keeps_raw_features=bool(saved_fits),
        )
        if not has_rank_groups:  # The usage that is logged starts with the first fit.
            start_counters = clock.read_counters()
        callbacks = make_job_callbacks(config, checkpointer, comm)
        thread_scheduler = scheduler if comm.size == 1 else None
        trainer = Trainer(
            dataset, config.data.valid_fraction, callbacks, user_callbacks, saved_fits, thread_scheduler
        )
        model = trainer.train(state, dataset.make_full_subset())
        if comm.size > 1:
            working_count = max(scheduler.group_count, sum(map(len, dataset.teams)))
            log_for_job(comm, describe_utilization(start_counters, working_count, comm))
        job.save_output(model)
    return model


def _create_trial_scheduler(
    tables: Sequence[Table],
    state: TrainingState,
    config: Config,
    checkpointer: CheckpointCallback | None,
    comm: Communicator,
    pool: ThreadPool,
) -> Scheduler:
    """Return the scheduler for the trials that `state` has yet to run. This is collective."""
    row_count = comm.allreduce_sum(len(tables[0]))
    trial_count = len(list_pending_trials(state, row_count)) if state.model.settings.rounds == "auto" else 0
    fit_count = trial_count * get_min_fold_count(row_count)
    row_fraction = defaults.count_trial_rows(row_count) / row_count
    return create_scheduler(tables, state.model, config, fit_count, checkpointer, comm, pool, row_fraction)


def _run_trials_in_groups(
    tables: Sequence[Table],
    state: TrainingState,
    config: Config,
    checkpointer: CheckpointCallback | None,
    scheduler: Scheduler,
    pool: ThreadPool,
) -> TrainingState:
    """Return `state` after its pending trials have run on the rank groups of `scheduler`.

    The later fits bin `tables` again, since they may use fewer ranks or several hosts. This is collective.
    """
    saved_fits = get_saved_fits(checkpointer)
    dataset = bin_group_tables(
        tables, state.model, config, scheduler, pool, keeps_raw_features=bool(saved_fits)
    ).binned
    assert dataset
    callbacks = make_job_callbacks(config, checkpointer, scheduler.comm)
    fit_runner = FitRunner(dataset, config.data.valid_fraction, callbacks, saved_fits=saved_fits)
    state = fit_runner.run_trials(state, dataset.make_full_subset(), scheduler)
    if checkpointer:
        checkpointer.finish_fit()  # It would otherwise keep the groups' dataset in memory.
    return state


def load_job(config: Config, comm: Communicator, pool: ThreadPool) -> tuple[list[Table], Model]:
    """Load the data of `config`, and return the result of `prepare_job`. This is collective."""
    return prepare_job(load_job_data(config, comm, pool), config, comm)


def load_job_data(config: Config, comm: Communicator, pool: ThreadPool) -> TrainingData:
    """Check `config` and load its tables, with all rows of a query on one rank. This is collective."""
    check_validation(config)
    if comm.is_master and config.run.log:
        files.check_writable(config.run.log)
    training_data = load_training_data(config, comm, pool)
    training_data.train = colocate_queries(training_data.train, comm)
    if training_data.valid is not None:
        training_data.valid = colocate_queries(training_data.valid, comm)
    return training_data


def prepare_job(training_data: TrainingData, config: Config, comm: Communicator) -> tuple[list[Table], Model]:
    """Return the training table and any validation table, and the requested model without trees.

    Any `model.class_weight` is applied to the tables in place. This is collective.
    """
    schema = training_data.schema
    tables = [table for table in (training_data.train, training_data.valid) if table is not None]
    if config.model.class_weight:
        apply_class_weights(tables, config.model.class_weight, schema.classes, comm)
    model = build_requested_model(config, schema, training_data.objective, tables[0], comm)
    compile_fit_kernels(tables[0], model, comm)
    if isinstance(init_model := config.model.init_model, NamedObject):
        settings = model.settings.model_copy(update={"init_model": str(init_model)})
        model = replace(model, settings=settings, initial_model=replace(init_model.value, schema=schema))
    train_fingerprint = training_data.fingerprint + model.objective.compute_fingerprint(
        tables[0].labels, comm
    )
    data_hash = build_data_hash(
        train_fingerprint, training_data.valid_fingerprint, config.data.valid_fraction
    )
    return tables, replace(model, data_hash=data_hash)


def build_requested_model(
    config: Config, schema: Schema, objective_name: str, train_table: Table, comm: Communicator
) -> Model:
    """Return the requested model, without trees. This is collective.

    Of its settings, only `rounds` and `base_score` may still be `auto`.
    """
    row_count = comm.allreduce_sum(len(train_table))
    model = build_size_based_model(config, schema, objective_name, row_count)
    label_choices = defaults.choose_by_labels(model.settings, model.objective, train_table.labels, comm)
    model = apply_choices(model, label_choices)
    return apply_choices(model, defaults.choose_for_shared_targets(model, row_count))


def build_size_based_model(config: Config, schema: Schema, objective_name: str, row_count: int) -> Model:
    """Return a model without trees that has only the choices that `row_count` and `schema` determine."""
    choices = defaults.choose_by_size(config.model, objective_name, row_count)
    sized_settings = config.model.model_copy(update=choices)
    objective = make_objective(objective_name, sized_settings, schema)
    choices |= defaults.choose_for_outputs(config.model, objective, float(sized_settings.learning_rate))
    settings = defaults.build_model_settings(config.model, choices, schema)
    model = Model(schema, settings, (), [], chosen=choices)
    make_metrics(settings.metrics, model.objective, "model.metrics: ")  # It rejects unsuitable metrics early.
    return model


def is_validation_missing(config: Config) -> bool:
    """Return whether `config` requests early stopping for fixed rounds, but has no validation rows."""
    has_validation_rows = bool(config.data.valid or config.data.valid_fraction)
    needs_validation_rows = bool(config.model.early_stopping_rounds) and config.model.rounds != "auto"
    return needs_validation_rows and not has_validation_rows


def check_validation(config: Config) -> None:
    """Raise `InputError` if `config` requests early stopping without validation rows."""
    if is_validation_missing(config):
        raise InputError(
            f"model.early_stopping_rounds is {config.model.early_stopping_rounds}, which needs validation "
            "rows: set data.valid or data.valid_fraction"
        )
