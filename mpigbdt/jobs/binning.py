"""Chooses which ranks work on a job's tables and in which layout, logs that, and builds the dataset."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from mpigbdt.boosting.state import TrainingState, compute_start_scores
from mpigbdt.config import Config, NamedObject
from mpigbdt.dataset.binned import JobDataset, build_dataset, make_group_dataset
from mpigbdt.dataset.placement import distribute_rows_evenly
from mpigbdt.dataset.sizing import choose_layout
from mpigbdt.dataset.table import SparseRows, Table
from mpigbdt.messages import format_count
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.parallel.team import Team, Teams, find_teams, select_active_teams
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.selection import trials
from mpigbdt.selection.choices import format_choices
from mpigbdt.selection.defaults import get_min_tried_leaf_rows, resolve_settings
from mpigbdt.selection.derivation import RECIPE_REQUIREMENTS, list_applicable_recipes
from mpigbdt.selection.scheduler import GroupCheckpointer, Scheduler, Workload, choose_group_count

# The cost model counts one operation per stored value in each round, and the following in addition.
_OPERATIONS_PER_ROW = 4
_MAX_SEARCH_OPERATIONS_PER_COLUMN = 30_000  # It covers the bins of a numeric column in all nodes of a tree.
_SEARCH_OPERATIONS_PER_VALUE = 2
_ESTIMATED_COLUMNS_PER_RECIPE = 12
# Each worker scans all rows for its own sparse columns, so those scale half as well as dense ones.
_SPARSE_SCALING_DIVISOR = 2
# A running fit's row indices, gradients and scores take the memory of this many binned values.
_FIT_VALUES_PER_ROW = 4
_FIT_VALUES_PER_SCORE = 2
_DERIVED_VALUES_PER_ROW = 32  # Its derived columns may add about this many.
# Its cached histograms of one column take this many, times the square root of the row count.
_HISTOGRAM_VALUES_PER_SQRT_ROW = 45


def _count_stored_values(table: Table, comm: Communicator) -> int:
    """Return the number of feature values of `table` on all ranks. This is collective."""
    features = table.columns
    local_count = len(features.values) if isinstance(features, SparseRows) else len(features) * len(table)
    return comm.allreduce_sum(local_count)


def _estimate_round_cost(table: Table, comm: Communicator) -> int:
    """Estimate the operation count of one boosting round on `table`, over all ranks. This is collective."""
    return _count_stored_values(table, comm) + _OPERATIONS_PER_ROW * comm.allreduce_sum(len(table))


def _get_enabled_recipes(model: Model) -> Sequence[str]:
    """Return the recipes in `model.derive`, which is empty for `none`."""
    return model.settings.derive if isinstance(model.settings.derive, list) else []


def create_scheduler(
    tables: Sequence[Table],
    model: Model,
    config: Config,
    fit_count: int,
    checkpointer: GroupCheckpointer | None,
    comm: Communicator,
    pool: ThreadPool,
    row_fraction: float = 1.0,
) -> Scheduler:
    """Return the scheduler that finishes `fit_count` fits of `model` soonest. This is collective.

    Each fit uses `row_fraction` of the rows. All workers form one group if `run.parallel` is explicit. So
    do threads that would call a user's function, which may not be thread-safe.
    """
    has_threads = comm.size == 1
    worker_count = pool.size if has_threads else comm.size
    function_names = (model.settings.objective, *model.settings.metrics)
    calls_user_function = any(isinstance(name, NamedObject) for name in function_names)
    if (
        config.run.explicit_parallel
        or min(fit_count, worker_count) <= 1
        or (has_threads and calls_user_function)
    ):
        return Scheduler(comm, 1, checkpointer)
    workload = _estimate_workload(tables, model, fit_count, comm)
    workload = workload._replace(round_cost=round(workload.round_cost * row_fraction))
    teams = find_teams(comm, config.run.team_size)
    host_count = len(comm.gather_ranks_by_host())
    group_count = choose_group_count(workload, worker_count, len(teams), host_count, has_threads)
    if group_count > 1:
        worker_noun = "threads" if has_threads else "ranks"
        group_noun = worker_noun if group_count == worker_count else f"groups of {worker_noun}"
        threads_text = "" if has_threads else f", with {format_count(pool.size, 'thread')}"
        log_for_job(comm, f"Each of {group_count} {group_noun} takes whole fits{threads_text}.")
    return Scheduler(comm, group_count, checkpointer, teams, pool)


def _estimate_workload(tables: Sequence[Table], model: Model, fit_count: int, comm: Communicator) -> Workload:
    """Estimate the time and the memory of `fit_count` fits of `model` on `tables`. This is collective."""
    train_table = tables[0]
    row_count = comm.allreduce_sum(len(train_table))
    is_sparse = isinstance(train_table.columns, SparseRows)
    numeric_count = 0 if is_sparse else len(train_table.columns) - len(model.schema.get_category_counts())
    derived_count = _ESTIMATED_COLUMNS_PER_RECIPE * len(_get_enabled_recipes(model))
    column_search_cost = min(_SEARCH_OPERATIONS_PER_VALUE * row_count, _MAX_SEARCH_OPERATIONS_PER_COLUMN)
    table_size = sum(_estimate_round_cost(table, comm) for table in tables)
    round_cost = table_size + row_count * derived_count + (numeric_count + derived_count) * column_search_cost
    fit_size = row_count * (_FIT_VALUES_PER_ROW + _FIT_VALUES_PER_SCORE * model.objective.output_count)
    fit_size += round(table_size * min(_HISTOGRAM_VALUES_PER_SQRT_ROW / math.sqrt(row_count), 1))
    # A fit with derived features copies the binned columns, and a fit on a sparse table its row bins.
    if derived_count or ("derive" in model.chosen and list_applicable_recipes(model)):
        fit_size += table_size + row_count * _DERIVED_VALUES_PER_ROW
    elif is_sparse:
        fit_size += table_size
    return Workload(fit_count, round_cost, table_size, fit_size)


def log_initial_choices(state: TrainingState, train_table: Table, comm: Communicator) -> None:
    """Log the values chosen for `auto`, and warn about recipes that do not apply. This is collective."""
    model = state.model
    row_count = comm.allreduce_sum(len(train_table))
    if choices_text := format_choices(model.chosen):
        has_trials = model.settings.rounds == "auto" and trials.list_job_trials(state, row_count)
        log_for_job(comm, f"Chose {choices_text}{', to begin with' if has_trials else ''}.")
    for recipe in _get_enabled_recipes(model):
        if recipe not in list_applicable_recipes(model):
            log_for_job(
                comm,
                f"warning: model.derive: {recipe} derives no feature from this table. "
                f"It needs {RECIPE_REQUIREMENTS[recipe]}.",
            )


def bin_group_tables(
    tables: Sequence[Table],
    start_model: Model,
    config: Config,
    scheduler: Scheduler,
    pool: ThreadPool,
    *,
    uses_all_ranks: bool = False,
    is_tuning: bool = False,
    keeps_raw_features: bool = False,
) -> JobDataset:
    """Bin `tables` once for each replica of `scheduler`, and return the dataset of this rank's group.

    The options are those of `bin_tables`. This is collective.
    """
    replica_tables = [scheduler.replicate_table(table) for table in tables]
    if scheduler.group_comm is scheduler.comm:
        return bin_tables(
            replica_tables,
            start_model,
            config,
            scheduler.comm,
            pool,
            uses_all_ranks=uses_all_ranks or is_tuning,
            is_tuning=is_tuning,
            keeps_raw_features=keeps_raw_features,
        )
    comm = scheduler.replica_comm
    teams = find_teams(comm, config.run.team_size)
    layout = _choose_table_layout(replica_tables[0], start_model, None, teams, comm)
    return _build_job_dataset(
        replica_tables, start_model, teams, layout, scheduler, pool, is_tuning, keeps_raw_features
    )


def _choose_table_layout(
    train_table: Table, model: Model, requested_layout: str | None, teams: Teams, comm: Communicator
) -> str:
    """Return "rows" or "features": how `teams` divide `train_table`. This is collective.

    A `requested_layout` of None leaves the choice to the cost model.
    """
    is_sparse = isinstance(train_table.columns, SparseRows)
    entry_count = _count_stored_values(train_table, comm) if is_sparse else None
    row_count = comm.allreduce_sum(len(train_table))
    settings = resolve_settings(model)
    return choose_layout(requested_layout, settings, row_count, model.schema, len(teams), entry_count)


def bin_tables(
    tables: Sequence[Table],
    start_model: Model,
    config: Config,
    comm: Communicator,
    pool: ThreadPool,
    *,
    uses_all_ranks: bool = False,
    is_tuning: bool = False,
    keeps_raw_features: bool = False,
) -> JobDataset:
    """Choose and log the layout, and build the dataset for training `start_model`. This is collective.

    Args:
        tables: The training table and any validation table.
        uses_all_ranks: Whether no rank may be idle. A user's callbacks need that, to call collectives.
        is_tuning: Whether the dataset must support all settings that `tune` may try.
        keeps_raw_features: Whether to keep the raw feature values, to resume fits other than `start_model`.
    """
    teams = find_teams(comm, config.run.team_size)
    requested_layout = config.run.explicit_parallel
    if requested_layout is None and not uses_all_ranks:
        cost_divisor = pool.size
        if isinstance(tables[0].columns, SparseRows):
            cost_divisor *= _SPARSE_SCALING_DIVISOR
        teams = select_active_teams(teams, _estimate_round_cost(tables[0], comm) // cost_divisor)
    layout = _choose_table_layout(tables[0], start_model, requested_layout, teams, comm)
    if requested_layout not in (None, layout) and len(teams) > 1:
        log_for_job(
            comm,
            f"run.parallel is {requested_layout}, but this sparse table is divided by {layout}, "
            "because the layout by rows would store all its zeros.",
        )
    log_for_job(comm, _describe_ranks(teams, f"{layout} (run.parallel: {config.run.parallel})", comm, pool))
    return _build_job_dataset(
        tables, start_model, teams, layout, Scheduler(comm), pool, is_tuning, keeps_raw_features
    )


def _build_job_dataset(
    tables: Sequence[Table],
    start_model: Model,
    teams: Teams,
    layout: str,
    scheduler: Scheduler,
    pool: ThreadPool,
    is_tuning: bool,
    keeps_raw_features: bool,
) -> JobDataset:
    """Move the rows of `tables` to the ranks of `teams`, and bin them there. This is collective.

    `teams` are ranks of `scheduler.replica_comm`. The result is the view of this rank's group.
    """
    comm = scheduler.replica_comm
    working_ranks = [rank for team in teams for rank in team]
    local_row_count = len(tables[0])
    row_count = comm.allreduce_sum(local_row_count)
    # A resumed fit may have chosen its rounds, while later folds still have their trials to run.
    has_trials = is_tuning or start_model.settings.rounds == "auto" or "rounds" in start_model.chosen
    changes = trials.plan_trials(start_model, row_count) if has_trials else []
    tried_keys = {key for change in changes for key in change}
    keeps_raw_features |= is_tuning or bool(changes) or bool(_get_enabled_recipes(start_model))
    tries_random_thresholds = "random_thresholds" in tried_keys or (
        is_tuning and trials.can_try_random_thresholds(start_model)
    )
    tables, row_moves = zip(
        *(distribute_rows_evenly(table, working_ranks, comm) for table in tables), strict=True
    )
    dataset = None
    with comm.propagate_errors(is_idle=comm.rank not in working_ranks):
        if comm.rank in working_ranks:
            team = Team(comm, teams, pool)
            # With raw values, each resumed fit computes the scores of its own trees.
            scored_model = replace(start_model, trees=[]) if keeps_raw_features else start_model
            group_tables = [scheduler.get_group_table(table) for table in tables]
            start_scores = [
                compute_start_scores(scored_model, table.columns, table.labels, pool)
                for table in group_tables
                if scored_model.initial_model or scored_model.trees
            ]
            raw_features = [copy(table.columns) for table in group_tables if keeps_raw_features]
            # Features too rare for a leaf are not stored, so this must not depend on a trial's result.
            settings = resolve_settings(start_model, min_samples_leaf=get_min_tried_leaf_rows(start_model))
            dataset = build_dataset(
                tables, start_model.schema, settings, layout == "rows", team, tries_random_thresholds
            )
            dataset = replace(dataset, init_scores=start_scores, raw_features=raw_features)
    if dataset and scheduler.shares_replica:
        group_comm = scheduler.group_comm
        group_teams = [list(range(group_comm.size))]
        dataset = make_group_dataset(dataset, group_tables, settings, Team(group_comm, group_teams, pool))
        return JobDataset(group_comm, group_teams, dataset, len(group_tables[0]), lambda array: array)
    return JobDataset(comm, teams, dataset, local_row_count, row_moves[0])


def _describe_ranks(teams: Teams, layout_text: str, comm: Communicator, pool: ThreadPool) -> str:
    """Return the log line that gives the numbers of working ranks, threads and teams."""
    working_count = sum(map(len, teams))
    threads_text = format_count(pool.size, "thread")
    ranks_text = format_count(comm.size, "rank")
    if working_count < comm.size:
        ranks_text = f"{working_count} of {ranks_text}"
    if working_count == 1:
        return f"Running on {ranks_text} with {threads_text}."
    if len(teams) > 1:
        division_text = f"{len(teams)} teams, divided by {layout_text}"
    else:
        division_text = "one copy of the data in shared memory"
    return f"Running on {ranks_text} with {threads_text} each: {division_text}."
