"""The ranks of a job and the collectives between them. The base class is a job of one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import BrokenBarrierError
from typing import Any, Literal, NamedTuple, SupportsIndex

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.parallel.resources import count_available_cores
from mpigbdt.parallel.threads import thread_group

type ReduceOperation = Literal["sum", "min", "max", "or"]


class SharedMemoryCollectives(NamedTuple):
    """Collectives through shared memory. They return None, on all ranks, for an array that is too large."""

    allreduce: Callable[[Array, ReduceOperation], Array | None]
    allgather_stacked: Callable[[Array], Array | None]
    break_barriers: Callable[[], None]  # After a failure, it ends every wait in shared memory.


class Communicator:
    """A set of ranks and their collectives, implemented here for a single rank.

    Every rank must call the same collectives in the same order. All arrays are C-contiguous.
    """

    rank = 0
    size = 1

    def __init__(self, job_comm: Communicator | None = None) -> None:
        """Record `job_comm`, the communicator of all ranks of the job, if this one is a subset of it."""
        self.job_comm = job_comm or self

    @property
    def is_master(self) -> bool:
        """Whether this process is rank 0 of this communicator."""
        return self.rank == 0

    @property
    def is_job_master(self) -> bool:
        """Whether this process is rank 0 of the whole job, and this thread is in its first group."""
        return self.job_comm.is_master and thread_group.index == 0

    def close(self) -> None:
        """Free the MPI communicator and its subsets, since MPI limits their number in a process."""

    def set_time_limit(self, seconds: float | None) -> None:
        """Abort the job if this rank still waits for another one when `seconds` and a grace period pass."""

    @contextmanager
    def propagate_errors(self, is_idle: bool = False) -> Iterator[None]:
        """Run a block so that an exception on any rank is raised on all ranks. This is collective.

        A rank that passes `is_idle` has no work in the block, and may wait at its end for any duration.
        """
        yield

    def gather_ranks_by_host(self) -> list[list[int]]:
        """Return the ranks of each host, with hosts in order of their lowest rank. This is collective."""
        return [[0]]

    def count_cores(self) -> float:
        """Return the job's core count on this host or, after `split`, this group's fraction of it."""
        return count_available_cores()

    def create_subset(self, ranks: Sequence[int]) -> Communicator:
        """Return a communicator of `ranks`, which shares the errors and the lifetime of this one.

        It is collective over `ranks` only, and they must call it directly after another collective.
        """
        return self

    def split(self, ranks: Sequence[int]) -> Communicator:
        """Divide all ranks into groups that work independently, and return this rank's group of `ranks`.

        It is collective over all ranks, and they must call it directly after another collective.
        """
        return self

    def report_progress(self, sends_heartbeat: bool) -> None:
        """Raise a deferred interrupt, or BrokenBarrierError if another group of workers has failed.

        With `sends_heartbeat`, also notify idle ranks that this rank advances. This is not collective.
        """
        if thread_group.errors:
            raise BrokenBarrierError

    @contextmanager
    def poll_while_idle(self, poll: Callable[[], None]) -> Iterator[None]:
        """Within the block, call `poll` during idle waits, and let a stop signal bound all waits."""
        yield

    def use_shared_memory(self, collectives: SharedMemoryCollectives) -> None:
        """Try `collectives` before MPI in later calls of `allreduce` and `allgather_stacked`."""

    def send_message(self, message: object, ranks: Sequence[int]) -> None:
        """Send a Python object to those `ranks` of the job that are not this one, without waiting.

        It has arrived at the latest when the next `propagate_errors` block of all ranks ends.
        """

    def receive_messages(self) -> list[Any]:
        """Return the objects of `send_message` that have arrived since the last call."""
        return []

    def advance_transfers(self) -> None:
        """Let MPI finish a send that another rank may be waiting for."""

    def allreduce(self, array: Array, operation: ReduceOperation = "sum") -> Array:
        """Combine the ranks' arrays element by element, in place, and return `array`.

        A sum of floats depends on the number of ranks. `parallel.sums` has sums that do not.
        """
        return array

    def allreduce_sum(self, count: SupportsIndex) -> int:
        """Return the sum of the integer `count` over all ranks."""
        return int(self.allreduce(np.array([count], np.int64))[0])

    def allreduce_custom(self, arrays: Sequence[Array], combine: Callable[..., None]) -> None:
        """Reduce `arrays` over all ranks, where `combine(*received_arrays)` updates them in place.

        `combine` must be idempotent, since one rank's values may arrive more than once.
        """

    def allgatherv_in_place(self, array: Array, counts: Array) -> None:
        """Complete `array`, in which each rank r has written its own consecutive `counts[r]` items."""

    def allgather_stacked(self, array: Array) -> Array:
        """Return the arrays of all ranks, which have one shape, as an array of shape [ranks, *shape]."""
        return array[None].copy()

    def allgatherv(self, array: Array) -> tuple[Array, Array]:
        """Return the concatenation of all ranks' one-dimensional arrays, and their lengths [ranks]."""
        return array, np.array([len(array)])

    def reduce_scatter(self, array: Array, counts: Array) -> Array:
        """Sum the ranks' arrays, and return to each rank r its consecutive `counts[r]` elements.

        The contents of `array` are overwritten.
        """
        return array

    def alltoallv(self, array: Array, counts: Array) -> tuple[Array, Array]:
        """Send consecutive slices of `counts[r]` items of the first axis of `array` to each rank r.

        Return the received items in rank order, and the number of items from each rank.
        """
        return array, counts

    def broadcast[Item](self, item: Item) -> Item:
        """Return the master's Python object `item` on every rank."""
        return item

    def allgather[Item](self, item: Item) -> list[Item]:
        """Return the Python object `item` of every rank, in rank order."""
        return [item]

    def alltoall[Item](self, items: list[Item]) -> list[Item]:
        """Send the Python object `items[r]` to each rank r, and return the object from each rank."""
        return items
