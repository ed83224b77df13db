"""The collectives over an MPI communicator. Importing this module starts MPI."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from threading import BrokenBarrierError
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from mpigbdt.compiled.intrinsics import ScratchBuffer
from mpigbdt.compiled.types import Array
from mpigbdt.parallel.communicator import Communicator, ReduceOperation, SharedMemoryCollectives
from mpigbdt.parallel.error_barrier import ErrorPropagator
from mpigbdt.parallel.resources import get_cpu_affinity, get_host_core_limit
from mpigbdt.timing import BYTES_SENT, COLLECTIVE_TIME, clock

MAX_MESSAGE_BYTES = 2**30  # Open MPI's counts are limited to 2**31.
_LONG_MESSAGE_BYTES = 2**15  # From this size on, latency is negligible.
_ARRAY_TAG = 0  # The mailbox uses tag 1.
_MPI_OPERATIONS = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX, "or": MPI.BOR}


class MpiCommunicator(Communicator):
    """A communicator of several ranks. `Communicator` documents the methods.

    Each collective starts with an error barrier, so that no rank waits indefinitely for one that has failed.
    """

    job_comm: MpiCommunicator

    def __init__(
        self,
        mpi_comm: MPI.Intracomm,
        abort_timeout: float | None = None,
        job_comm: MpiCommunicator | None = None,
    ) -> None:
        """Take ownership of `mpi_comm`. This is collective unless it is a subset of `job_comm`.

        A failed rank aborts the job if the other ranks do not arrive within `abort_timeout` seconds.
        """
        super().__init__(job_comm)
        self.mpi_comm = mpi_comm
        self.rank = mpi_comm.Get_rank()
        self.size = mpi_comm.Get_size()
        self._job_ranks: Sequence[int] = range(self.size)  # These are its ranks as the job numbers them.
        self._subsets: dict[tuple[int, ...], MpiCommunicator] = {}
        self._propagator: ErrorPropagator = (
            job_comm._propagator if job_comm else ErrorPropagator(mpi_comm, abort_timeout)
        )
        self._barrier = self._propagator.create_barrier(mpi_comm)
        self._receive_buffer = ScratchBuffer(np.uint8)
        self._shared_collectives: SharedMemoryCollectives | None = None
        if not job_comm:
            self._discover_host()

    def _discover_host(self) -> None:
        """Find the job's ranks on this host and their total core count. This is collective."""
        with self._propagator.watchdog:
            host_comm = self.mpi_comm.Split_type(MPI.COMM_TYPE_SHARED)
            ranks, affinities = zip(*host_comm.allgather((self.rank, get_cpu_affinity())), strict=True)
            host_comm.Free()
        self._host_ranks = list(ranks)
        self._host_core_count = min(len(set().union(*affinities)), get_host_core_limit(len(ranks)))
        self._propagator.is_oversubscribed = len(ranks) > self._host_core_count

    def close(self) -> None:
        self._propagator.close()
        for comm in (*self._subsets.values(), self):
            comm._shared_collectives = None  # They reference shared memory.
            comm.mpi_comm.Free()

    def set_time_limit(self, seconds: float | None) -> None:
        self._propagator.watchdog.set_time_limit(seconds)

    def gather_ranks_by_host(self) -> list[list[int]]:
        ranks_by_host: dict[int, list[int]] = {}
        for rank, host_id in enumerate(self.allgather(self.job_comm._host_ranks[0])):
            ranks_by_host.setdefault(host_id, []).append(rank)
        return list(ranks_by_host.values())

    def count_cores(self) -> float:
        job_comm = self.job_comm
        if not self._propagator.is_split:
            return job_comm._host_core_count
        local_rank_count = len({*self._job_ranks} & {*job_comm._host_ranks})
        return job_comm._host_core_count * local_rank_count / len(job_comm._host_ranks)

    def create_subset(self, ranks: Sequence[int]) -> Communicator:
        job_comm = self.job_comm
        if len(ranks) == 1:
            return Communicator(job_comm)
        job_ranks = tuple(self._job_ranks[rank] for rank in ranks)
        if job_ranks not in job_comm._subsets:
            job_group = job_comm.mpi_comm.Get_group()
            subset_group = job_group.Incl(job_ranks)
            with self._propagator.watchdog:
                mpi_comm = job_comm.mpi_comm.Create_group(subset_group)
            job_comm._subsets[job_ranks] = MpiCommunicator(mpi_comm, job_comm=job_comm)
            subset_group.Free()
            job_group.Free()
        subset_comm = job_comm._subsets[job_ranks]
        subset_comm._job_ranks = job_ranks
        subset_comm.use_shared_memory(None)  # A cached subset may still have those of an earlier team.
        return subset_comm

    def split(self, ranks: Sequence[int]) -> Communicator:
        self._propagator.is_split = True
        return self.create_subset(ranks)

    def report_progress(self, sends_heartbeat: bool) -> None:
        self._propagator.raise_deferred_error()
        mailbox = self._propagator.mailbox
        mailbox.poll()
        if mailbox.has_received_failure:
            raise BrokenBarrierError
        if sends_heartbeat:
            mailbox.send_heartbeat()

    @contextmanager
    def poll_while_idle(self, poll: Callable[[], None]) -> Iterator[None]:
        with self._propagator.poll_while_idle(poll):
            yield

    def use_shared_memory(self, collectives: SharedMemoryCollectives | None) -> None:
        self._shared_collectives = collectives
        self._barrier.break_team_barriers = collectives.break_barriers if collectives else None

    def send_message(self, message: object, ranks: Sequence[int]) -> None:
        self._propagator.mailbox.send_payload(message, ranks)

    def receive_messages(self) -> list[Any]:
        return self._propagator.mailbox.take_payloads()

    def advance_transfers(self) -> None:
        self.job_comm.mpi_comm.Iprobe(tag=_ARRAY_TAG)

    @contextmanager
    def propagate_errors(self, is_idle: bool = False) -> Iterator[None]:
        with self._propagator.propagate_errors(self._barrier, is_idle, flushes_mailbox=self is self.job_comm):
            yield

    @contextmanager
    def _run_collective(self, sent_byte_count: int = 0) -> Iterator[None]:
        """Pass the error barrier, then time the block's MPI calls and add `sent_byte_count` to the clock."""
        self._propagator.raise_deferred_error()
        self._propagator.wait_at_barrier(self._barrier)
        start_time = time.monotonic_ns()
        with self._propagator.watchdog:
            yield
        clock.words[COLLECTIVE_TIME] += time.monotonic_ns() - start_time
        clock.words[BYTES_SENT] += sent_byte_count

    def allreduce(self, array: Array, operation: ReduceOperation = "sum") -> Array:
        if not self._shared_collectives or self._shared_collectives.allreduce(array, operation) is None:
            with self._run_collective(array.nbytes):
                for message in _split_into_messages(array):
                    self.mpi_comm.Allreduce(MPI.IN_PLACE, message, _MPI_OPERATIONS[operation])
        return array

    def allgather_stacked(self, array: Array) -> Array:
        if self._shared_collectives:
            stacked = self._shared_collectives.allgather_stacked(array)
            if stacked is not None:
                return stacked
        stacked = np.zeros((self.size, *array.shape), array.dtype)
        stacked[self.rank] = array
        return self.allreduce(stacked)

    def allreduce_custom(self, arrays: Sequence[Array], combine: Callable[..., None]) -> None:
        received_arrays = [np.empty_like(array) for array in arrays]
        # Each step doubles the number of ranks whose arrays this rank has combined.
        step_count = (self.size - 1).bit_length()
        with self._run_collective(step_count * sum(array.nbytes for array in arrays)):
            for step in range(step_count):
                target_rank, source_rank = self._get_ring_peers(2**step)
                self._transfer_arrays(
                    [(target_rank, array) for array in arrays],
                    [(source_rank, array) for array in received_arrays],
                )
                combine(*received_arrays)

    def allgatherv_in_place(self, array: Array, counts: Array) -> None:
        parts = _split_by_counts(array, counts)
        local_part = parts[self.rank]
        with self._run_collective(local_part.nbytes * (self.size - 1)):
            if array.nbytes <= MAX_MESSAGE_BYTES:
                self.mpi_comm.Allgatherv(MPI.IN_PLACE, [_view_bytes(array), [part.nbytes for part in parts]])
            else:
                other_ranks = [rank for rank in range(self.size) if rank != self.rank]
                self._transfer_arrays(
                    [(rank, local_part) for rank in other_ranks],
                    [(rank, parts[rank]) for rank in other_ranks],
                )

    def allgatherv(self, array: Array) -> tuple[Array, Array]:
        lengths = np.array(self.allgather(len(array)))
        concatenated = np.empty(lengths.sum(), array.dtype)
        _split_by_counts(concatenated, lengths)[self.rank][:] = array
        self.allgatherv_in_place(concatenated, lengths)
        return concatenated, lengths

    def reduce_scatter(self, array: Array, counts: Array) -> Array:
        parts = _split_by_counts(array, counts)
        local_part = parts[self.rank]
        with self._run_collective(array.nbytes - local_part.nbytes):
            if array.nbytes <= min(_LONG_MESSAGE_BYTES * self.size, MAX_MESSAGE_BYTES):
                self.mpi_comm.Reduce_scatter(MPI.IN_PLACE, array, counts.tolist())
                return array[: len(local_part)]
            # MPI libraries use the same pairwise exchange for long messages, but with extra copies.
            received_part = self._receive_buffer.get_view(local_part.nbytes).view(array.dtype)
            for distance in range(1, self.size):
                target_rank, source_rank = self._get_ring_peers(distance)
                self._transfer_arrays([(target_rank, parts[target_rank])], [(source_rank, received_part)])
                local_part += received_part
        return local_part

    def alltoallv(self, array: Array, counts: Array) -> tuple[Array, Array]:
        receive_counts = np.empty(self.size, np.int64)
        with self._run_collective():
            self.mpi_comm.Alltoall(np.ascontiguousarray(counts, np.int64), receive_counts)
        received = np.empty((receive_counts.sum(), *array.shape[1:]), array.dtype)
        send_parts = _split_by_counts(array, counts)
        receive_parts = _split_by_counts(received, receive_counts)
        with self._run_collective(array.nbytes - send_parts[self.rank].nbytes):
            self._transfer_arrays(enumerate(send_parts), enumerate(receive_parts))
        return received, receive_counts

    def broadcast[Item](self, item: Item) -> Item:
        with self._run_collective():
            return self.mpi_comm.bcast(item)

    def allgather[Item](self, item: Item) -> list[Item]:
        with self._run_collective():
            return self.mpi_comm.allgather(item)

    def alltoall[Item](self, items: list[Item]) -> list[Item]:
        with self._run_collective():
            # pkl5 copies no array and has no size limit.
            return pkl5.Intracomm(self.mpi_comm).alltoall(items)

    def _get_ring_peers(self, distance: int) -> tuple[int, int]:
        """Return the ranks that are `distance` after and before this one, modulo the rank count."""
        return (self.rank + distance) % self.size, (self.rank - distance) % self.size

    def _transfer_arrays(
        self, sends: Iterable[tuple[int, Array]], receives: Iterable[tuple[int, Array]]
    ) -> None:
        """Post `receives` and `sends`, which are (peer rank, array) pairs, and wait until all complete."""
        requests = [
            post_request(message, rank, _ARRAY_TAG)
            for post_request, transfers in ((self.mpi_comm.Irecv, receives), (self.mpi_comm.Isend, sends))
            for rank, array in transfers
            for message in _split_into_messages(_view_bytes(array))
        ]
        MPI.Request.Waitall(requests)


def _view_bytes(array: Array) -> Array:
    """Return a flat uint8 view of the C-contiguous `array`."""
    return array.reshape(-1).view(np.uint8)


def _split_into_messages(array: Array) -> list[Array]:
    """Return consecutive flat views of `array`, each of at most MAX_MESSAGE_BYTES."""
    assert array.flags.c_contiguous
    flat_array = array.reshape(-1)
    max_length = MAX_MESSAGE_BYTES // array.itemsize
    return [flat_array[start : start + max_length] for start in range(0, flat_array.size, max_length)]


def _split_by_counts(array: Array, counts: Array) -> list[Array]:
    """Return consecutive views of `array`, with `counts[r]` items of its first axis for each rank r."""
    return [array[start:stop] for start, stop in pairwise(accumulate(counts.tolist(), initial=0))]
