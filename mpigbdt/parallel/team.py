"""Teams: the ranks of a host, and their threads, work on one copy of the data.

A team's first rank is its leader, and only leaders communicate with other teams while a tree grows.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, batched
from threading import BrokenBarrierError

import numpy as np
from numpy.typing import DTypeLike

from mpigbdt.compiled.intrinsics import allocate_aligned
from mpigbdt.compiled.types import Array
from mpigbdt.parallel.barrier import (
    BARRIER_WORD_COUNT,
    IS_BROKEN,
    IS_OVERSUBSCRIBED,
    NOT_WAITING,
    Worker,
    try_wait_for_team,
)
from mpigbdt.parallel.communicator import Communicator, ReduceOperation, SharedMemoryCollectives
from mpigbdt.parallel.job_log import log_once_for_job
from mpigbdt.parallel.shared_memory import allocate_shared_zeros, probe_shared_memory
from mpigbdt.parallel.threads import ThreadPool, count_useful_workers, thread_group
from mpigbdt.timing import clock

_SLOT_BYTES = 2**17  # Up to this size, an allreduce goes through shared memory.
# A worker on an additional host needs this many times the work to compensate for the messages.
_NETWORK_COST_FACTOR = 8
# In a round with fewer operations, synchronization costs ranks more than they save.
_MIN_PARALLEL_OPERATIONS = 150_000
_REDUCE_UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "or": np.bitwise_or}
# These thresholds select the advice of `describe_utilization`.
_HIGH_COMMUNICATION_FRACTION = 0.25
_HIGH_WALL_TO_PATH_RATIO = 1.5
_HIGH_UTILIZATION = 0.7

type Teams = list[list[int]]  # It lists the ranks of each team.


def find_teams(comm: Communicator, max_team_size: int | None) -> Teams:
    """Divide the ranks of each host into teams of at most `max_team_size` ranks. This is collective.

    If any rank cannot map its leader's memory, log a warning and make every rank a team of its own.
    """
    teams = [
        list(team_ranks)
        for host_ranks in comm.gather_ranks_by_host()
        for team_ranks in batched(host_ranks, max_team_size or len(host_ranks), strict=False)
    ]
    if len(teams) == comm.size:
        return teams
    leader_rank = next(team_ranks[0] for team_ranks in teams if comm.rank in team_ranks)
    if all(probe_shared_memory(comm, leader_rank)):
        return teams
    log_once_for_job(
        comm,
        "warning: the ranks cannot open each other's shared memory, as in separate containers or under "
        "`ulimit -f`. So they exchange messages, which is slower. run.threads on fewer ranks avoids that.",
    )
    return [[rank] for rank in range(comm.size)]


def select_active_teams(teams: Teams, operation_count: int) -> Teams:
    """Truncate `teams` to the first ranks that pay off for a round of `operation_count` per thread."""
    if operation_count < _MIN_PARALLEL_OPERATIONS:
        return [teams[0][:1]]
    single_team_rank_count = min(count_useful_workers(operation_count), len(teams[0]))
    multi_team_rank_count = count_useful_workers(operation_count // _NETWORK_COST_FACTOR)
    rank_count = max(single_team_rank_count, multi_team_rank_count)
    rank_offsets = accumulate(map(len, teams), initial=0)
    return [
        team_ranks[: rank_count - rank_offset]
        for team_ranks, rank_offset in zip(teams, rank_offsets, strict=False)
        if rank_offset < rank_count
    ]


class Team:
    """This rank's team, with its shared memory and barriers. All methods are collective over the team.

    `comm` has the ranks of this team, `global_comm` those of all teams, and `leader_comm` the leaders.
    `rank_offsets` [teams + 1] holds the first rank of each team in `global_comm`.
    """

    def __init__(self, comm: Communicator, teams: Teams, pool: ThreadPool) -> None:
        """Create the team. This is collective over the ranks of `teams`, which are numbered as in `comm`."""
        self.index = next(index for index, team_ranks in enumerate(teams) if comm.rank in team_ranks)
        self.team_count = len(teams)
        self.rank_offsets = np.cumsum([0, *map(len, teams)])
        self.pool = pool
        self.global_comm = comm.create_subset([rank for team_ranks in teams for rank in team_ranks])
        self.comm = comm.create_subset(teams[self.index])
        leader_ranks = [team_ranks[0] for team_ranks in teams]
        self.leader_comm = comm.create_subset(leader_ranks) if self.comm.is_master else Communicator()
        # A barrier counts arrivals modulo its worker count, which therefore never changes. Barrier 0 is
        # for the ranks, and barrier k for parallel sections of k threads on each rank. Each group of
        # threads has its own, and only a job of one process has several groups.
        max_group_count = pool.size if comm.job_comm.size == 1 else 1
        self._barriers = self.allocate_zeros((max_group_count, 1 + pool.size, BARRIER_WORD_COUNT), np.int64)
        worker_count = self.comm.size * pool.size
        self._barriers[..., IS_OVERSUBSCRIBED] = worker_count > 1 and worker_count > comm.count_cores()
        self._break_barriers = partial(self._barriers[..., IS_BROKEN].fill, True)
        self._rank_worker = Worker(self.comm.rank, self.comm.size, self._barriers[0, 0], clock.words)
        self._try_wait_for_team = try_wait_for_team.bind_argument_types()
        self._slot_buffers = self.allocate_empty((2, self.comm.size + 1, _SLOT_BYTES), np.uint8)
        self._slot_buffer_index = 0
        if self.team_count < self.global_comm.size:
            self.global_comm.use_shared_memory(
                SharedMemoryCollectives(self._allreduce, self._allgather_stacked, self._break_barriers)
            )

    def allocate_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an uninitialized array that all ranks of the team share."""
        if self.comm.size > 1:
            return allocate_shared_zeros(shape, dtype, self.comm)
        return allocate_aligned(shape, dtype)

    def allocate_zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an array of zeros that all ranks of the team share."""
        array = self.allocate_empty(shape, dtype)
        if self.comm.size == 1:
            array.fill(0)
        return array

    def wait_for_ranks(self) -> None:
        """Wait until all ranks of the team have called this. Raise BrokenBarrierError if one has failed."""
        if self.comm.size == 1:
            return
        generation = NOT_WAITING
        while (generation := self._try_wait_for_team(self._rank_worker, generation)) != NOT_WAITING:
            self.comm.advance_transfers()

    def parallel_for(
        self, item_count: int, task: Callable[[slice], object], operations_per_item: int = 1
    ) -> None:
        """Call `task` on one slice of `range(item_count)` per worker of the team, and wait for all ranks.

        `operations_per_item` estimates the cost, which decides the number of threads.
        """
        rank_start = item_count * self.comm.rank // self.comm.size
        rank_stop = item_count * (self.comm.rank + 1) // self.comm.size
        self.pool.parallel_for(
            rank_stop - rank_start,
            lambda items: task(slice(rank_start + items.start, rank_start + items.stop)),
            operations_per_item,
        )
        self.wait_for_ranks()

    def run_workers[Result](self, task: Callable[[Worker, int], Result], thread_count: int) -> Result | None:
        """Call `task(worker, thread_index)` on `thread_count` threads of each rank.

        Return the first thread's result, or None if another worker has failed and broken the barrier.
        """
        first_worker_index = self.comm.rank * thread_count
        worker_count = self.comm.size * thread_count
        barrier = self._barriers[thread_group.index, thread_count]

        def run_thread(thread_index: int) -> Result | None:
            """Call `task`, and break the team's barriers if it raises."""
            try:
                worker = Worker(first_worker_index + thread_index, worker_count, barrier, clock.words)
                return task(worker, thread_index)
            except BaseException as error:
                self._break_barriers()
                if isinstance(error, BrokenBarrierError):
                    return None
                raise

        return self.pool.run_workers(run_thread, thread_count, self._break_barriers)[0]

    def _publish_array(self, array: Array) -> Array | None:
        """Return shared slots [ranks + 1, *shape] with each rank's `array`; the last slot is scratch.

        Return None if `array` is empty or larger than a slot.
        """
        if array.nbytes > _SLOT_BYTES or not array.size:
            return None
        # Double buffering saves a barrier after the slots are read.
        self._slot_buffer_index = 1 - self._slot_buffer_index
        slot_buffer = self._slot_buffers[self._slot_buffer_index]
        slots = np.ndarray((self.comm.size + 1, *array.shape), array.dtype, slot_buffer)
        slots[self.comm.rank] = array
        self.wait_for_ranks()
        return slots

    def _allgather_stacked(self, array: Array) -> Array | None:
        """Stack all ranks' arrays through shared memory. Return None for several teams or a large array."""
        slots = self._publish_array(array) if self.team_count == 1 else None
        return None if slots is None else slots[:-1].copy()

    def _allreduce(self, array: Array, operation: ReduceOperation) -> Array | None:
        """Reduce `array` in place within each team, then between leaders. Return None if it is too large."""
        slots = self._publish_array(array)
        if slots is None:
            return None
        _REDUCE_UFUNCS[operation].reduce(slots[:-1], out=array)
        if self.team_count > 1:
            if self.comm.is_master:
                slots[-1] = self.leader_comm.allreduce(array, operation)
            self.wait_for_ranks()
            array[...] = slots[-1]
        return array


def describe_utilization(start_counters: Array, active_rank_count: int, comm: Communicator) -> str:
    """Return a log line with the ranks' utilization and advice on their number. This is collective.

    It covers the time since `start_counters = clock.read_counters()`.
    """
    counters = comm.allgather_stacked(clock.read_counters() - start_counters)
    wall_times, path_times, idle_times, _, collective_times, _ = counters.T
    utilization = 1 - idle_times.mean() / path_times.max()
    if active_rank_count < comm.size:
        advice = f"The table is too small for more than {active_rank_count}, so request that many"
    elif collective_times.max() > wall_times[0] * _HIGH_COMMUNICATION_FRACTION:
        advice = "Communication took much of the time: try the other run.parallel, or fewer and larger hosts"
    elif wall_times.min() > _HIGH_WALL_TO_PATH_RATIO * path_times[0]:
        speedup = wall_times.min() / path_times[0]
        advice = f"With a free core for each it would be up to {speedup:.1f} times as fast"
    elif utilization > _HIGH_UTILIZATION:
        advice = "More ranks would help"
    else:
        advice = "Fewer ranks would be nearly as fast"
    return f"The {comm.size} ranks had work for {utilization:.0%} of the training. {advice}."
