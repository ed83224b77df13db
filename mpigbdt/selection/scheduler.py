"""Assigns whole fits to groups of workers: trials, folds, and the fits of `tune`.

Separate fits scale better than one shared fit. A group is a set of ranks or, in a job of one process, of
threads. The groups of a team share one dataset. The result of a fit does not depend on the groups.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.sharing import share_table
from mpigbdt.dataset.table import Table
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.team import Teams
from mpigbdt.parallel.threads import ThreadPool

_MAX_EXTRA_VALUES_PER_HOST = 50_000_000  # The groups may store this many more values than one group would.
# Workers that share a fit spend the time of this many operations per round on synchronization.
_SYNC_COST = 150_000
_SYNC_COST_PER_WORKER = 10_000
_SCALING_EXPONENT = 0.75  # n workers divide the rest of a round's cost by n to this power.
# Threads that run separate fits hold the GIL, or hand it over, for this many operations' time per round.
_GIL_COST = 40_000


class Workload(NamedTuple):
    """Independent fits of about equal cost. Sizes are numbers of binned values."""

    fit_count: int
    round_cost: int  # The operation count of one round.
    table_size: int  # The size of the dataset, of which a team's groups share one copy.
    fit_size: int  # The size of what each running fit stores in addition.


def choose_group_count(
    workload: Workload, worker_count: int, team_count: int, host_count: int, shares_gil: bool
) -> int:
    """Return the number of groups of `worker_count` workers with the lowest estimated time for `workload`.

    `shares_gil` says whether the workers are threads. A tie goes to the fewest groups of threads, which
    contend for the GIL, and to the most groups of ranks, which then synchronize least.
    """
    fit_count, round_cost, table_size, fit_size = workload

    def estimate_cost(group_count: int) -> float:
        group_size = worker_count // group_count
        fit_cost = (
            round_cost / group_size**_SCALING_EXPONENT + _SYNC_COST + _SYNC_COST_PER_WORKER * group_size
        )
        if group_count == 1 or group_size == 1 or shares_gil:  # A fit can then run on a single worker.
            fit_cost = min(fit_cost, round_cost)
        gil_cost = fit_count * _GIL_COST if shares_gil and group_count > 1 else 0
        return max(math.ceil(fit_count / group_count) * fit_cost, gil_cost)

    def is_within_memory(group_count: int) -> bool:
        extra_size = (min(group_count, team_count) - 1) * table_size + (group_count - 1) * fit_size
        return extra_size <= _MAX_EXTRA_VALUES_PER_HOST * host_count

    if fit_count <= 1:
        return 1
    group_counts = sorted(filter(is_within_memory, range(1, worker_count + 1)), reverse=not shares_gil)
    return min(group_counts, key=estimate_cost)


class GroupCheckpointer(Protocol):
    """The part of the checkpoint callback that the scheduler uses to save the fits of all groups."""

    def run_groups(self, leaders: Sequence[int]) -> AbstractContextManager[None]:
        """Return a context in which the groups, whose first ranks are `leaders`, train independently."""

    def run_group(self) -> AbstractContextManager[None]:
        """Return a context, inside `run_groups`, in which the calling thread runs its group's tasks."""

    def begin_fit(self, fit_name: str) -> None:
        """Record that the calling thread's group starts the task `fit_name`."""

    def poll_job(self) -> None:
        """Save the fits if that is due. The master calls this while it waits for other threads."""

    def discard_fits(self, fit_names: Iterable[str]) -> None:
        """Drop the saved states of the finished tasks `fit_names`."""


class Scheduler:
    """Divides the workers of a job into groups, and runs tasks on them.

    Attributes:
        comm: The communicator of all ranks.
        replica_comm: The communicator of the ranks that hold one copy of the dataset with this rank: a
            team with one or more groups, or a group of several teams.
        group_comm: The communicator of this rank's group.
    """

    def __init__(
        self,
        comm: Communicator,
        group_count: int = 1,
        checkpointer: GroupCheckpointer | None = None,
        teams: Teams | None = None,
        pool: ThreadPool | None = None,
    ) -> None:
        """Form up to `group_count` groups from `teams`, or from `pool` if `comm` has one rank.

        This is collective.
        """
        self.comm = comm
        self.replica_comm = comm
        self.group_comm = comm
        self.group_count = group_count
        self._checkpointer = checkpointer
        self._pool = pool or ThreadPool()
        self._replica_ranks = [list(range(comm.size))]
        self._group_ranks = self._replica_ranks
        if group_count > 1 and comm.size > 1:
            assert teams
            self._split_ranks(teams)

    def _split_ranks(self, teams: Teams) -> None:
        """Divide `teams` into replicas, and the ranks of each replica into groups. This is collective."""
        comm = self.comm
        replica_count = min(self.group_count, len(teams))
        self._replica_ranks = [list(chain(*part)) for part in _split_evenly(teams, replica_count)]
        group_counts = np.ones(replica_count, int)
        rank_counts = np.array([len(ranks) for ranks in self._replica_ranks])
        for _ in range(self.group_count - replica_count):
            group_counts[np.argmax(rank_counts / (group_counts + 1))] += 1
        self._group_ranks = list(chain(*map(_split_evenly, self._replica_ranks, group_counts, strict=True)))
        self.replica_comm = comm.split(next(ranks for ranks in self._replica_ranks if comm.rank in ranks))
        comm.allgather(None)  # A split must directly follow a collective.
        self.group_comm = comm.split(next(ranks for ranks in self._group_ranks if comm.rank in ranks))

    @property
    def shares_replica(self) -> bool:
        """Whether other groups of ranks use the same copy of the dataset as this rank's group."""
        return self.group_comm.size < self.replica_comm.size

    def replicate_table(self, table: Table) -> Table:
        """Return this rank's rows of its replica of `table`, which is unchanged. This is collective."""
        shallow_copy = replace(table, columns=copy(table.columns))
        if len(self._replica_ranks) == 1:
            return shallow_copy
        return shallow_copy.redistribute_rows(self._replicate_rows, self.comm)

    def get_group_table(self, replica_table: Table) -> Table:
        """Return this rank's rows, within its group, of a result of `replicate_table`. This is collective."""
        if self.shares_replica:
            return share_table(replica_table, self.replica_comm, self.group_comm)
        return replica_table

    def _replicate_rows(self, local_rows: Array) -> Array:
        """Send `local_rows` to one rank of each replica, and return the rows received. This is collective."""
        comm = self.comm
        destinations = {ranks[comm.rank * len(ranks) // comm.size] for ranks in self._replica_ranks}
        outgoing = [local_rows if rank in destinations else local_rows[:0] for rank in range(comm.size)]
        return np.concatenate(comm.alltoall(outgoing))

    def run_tasks[Task, Result](
        self, run_task: Callable[[Task], Result], tasks: Mapping[str, Task], costs: Sequence[float] = ()
    ) -> list[Result]:
        """Call `run_task` for each task on one group, and return all results in order. This is collective.

        The keys of `tasks` name their fits in checkpoints. Tasks start in descending order of `costs`, or
        in their own order without it. Several threads may call `run_task` at once.
        """
        # Threads are divided anew for each call, so fewer tasks get more threads each.
        group_count = min(self.group_count, len(tasks)) if self.comm.size == 1 else self.group_count
        if group_count <= 1:
            results = {name: run_task(task) for name, task in tasks.items()}
        else:
            names_by_group = _assign_tasks(list(tasks), costs or [1] * len(tasks), group_count)
            group_results = self._run_groups(lambda name: run_task(tasks[name]), names_by_group)
            results = {name: result for part in group_results for name, result in part.items()}
        if self._checkpointer:
            self._checkpointer.discard_fits(tasks)
        return [results[name] for name in tasks]

    def _run_groups[Result](
        self, run_task: Callable[[str], Result], names_by_group: list[list[str]]
    ) -> list[dict[str, Result]]:
        """Run each group's tasks, and return the results by name when all groups have finished."""
        comm = self.comm
        checkpointer = self._checkpointer

        def run_group(group_index: int) -> dict[str, Result]:
            results = {}
            with checkpointer.run_group() if checkpointer else nullcontext():
                for name in names_by_group[group_index]:
                    if checkpointer:
                        checkpointer.begin_fit(name)
                    results[name] = run_task(name)
            return results

        group_count = len(names_by_group)
        leaders = [ranks[0] for ranks in self._group_ranks] if comm.size > 1 else [comm.rank] * group_count
        with checkpointer.run_groups(leaders) if checkpointer else comm.propagate_errors(is_idle=True):
            if comm.size == 1:
                poll = checkpointer.poll_job if checkpointer else lambda: None
                return self._pool.run_groups(run_group, group_count, poll)
            local_results = run_group([comm.rank in ranks for ranks in self._group_ranks].index(True))
        return comm.allgather(local_results if self.group_comm.is_master else {})


def _split_evenly[Item](items: list[Item], part_count: int) -> list[list[Item]]:
    """Return `part_count` consecutive parts of `items`, of which the first ones may be one item longer."""
    return [items[part[0] : part[-1] + 1] for part in np.array_split(range(len(items)), part_count)]


def _assign_tasks(names: list[str], costs: Sequence[float], group_count: int) -> list[list[str]]:
    """Return the task names of each group. In descending order of cost, each goes to the least loaded."""
    group_loads = np.zeros(group_count)
    names_by_group: list[list[str]] = [[] for _ in range(group_count)]
    for name, cost in sorted(zip(names, costs, strict=True), key=lambda item: -item[1]):
        group_index = group_loads.argmin()
        group_loads[group_index] += cost
        names_by_group[group_index].append(name)
    return names_by_group
