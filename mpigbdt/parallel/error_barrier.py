"""The protocol that raises one rank's exception on all ranks. Importing this module starts MPI.

Each collective starts with an error barrier. A rank that has failed enters the barrier of each of its
communicators with a failure flag. The other ranks find the flag before their next collective, and all ranks
then raise the same exception.
"""

import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from threading import BrokenBarrierError
from typing import NoReturn

import numpy as np
from mpi4py import MPI

from mpigbdt.errors import MpigbdtError, describe_error
from mpigbdt.messages import write_stderr
from mpigbdt.parallel.mailbox import Mailbox
from mpigbdt.parallel.process import defer_interrupt
from mpigbdt.parallel.watchdog import Watchdog
from mpigbdt.timing import WAIT_TIME, clock

_SPIN_SECONDS = 0.02  # After this time, a waiting rank sleeps between its attempts.
_SLEEP_FRACTION = 0.005  # A sleep lasts this fraction of the time waited so far.
_MIN_IDLE_SLEEP_SECONDS = 0.002  # An idle rank that wakes more often slows any rank that shares its core.
_MAX_SLEEP_SECONDS = 0.01
_HAS_FAILED, _PATH_TIME = range(2)  # These index `ErrorBarrier.status`.


class ErrorBarrier:
    """A nonblocking barrier of one MPI communicator, which also tells whether any rank has failed."""

    def __init__(self, mpi_comm: MPI.Intracomm) -> None:
        self._mpi_comm = mpi_comm
        self.status = np.zeros(2, np.int64)  # After the barrier, it holds the maxima over all ranks.
        # This callback ends the waits of the same ranks in shared memory.
        self.break_team_barriers: Callable[[], None] | None = None

    def enter(self, has_failed: bool) -> MPI.Request:
        """Start the barrier, and return the request that completes when all ranks have entered it."""
        self.status[:] = has_failed, clock.get_path_time()
        return self._mpi_comm.Iallreduce(MPI.IN_PLACE, self.status, MPI.MAX)


class ErrorPropagator:
    """One rank's state of the protocol, which all communicators of a job share."""

    def __init__(self, mpi_comm: MPI.Intracomm, abort_timeout: float | None) -> None:
        """Start the watchdog for the job of `mpi_comm`.

        A failed rank aborts the job if the other ranks do not arrive within `abort_timeout` seconds.
        """
        self._mpi_comm = mpi_comm
        self._rank = mpi_comm.Get_rank()
        self._abort_timeout = abort_timeout
        self.watchdog = Watchdog(self._rank, mpi_comm.Get_size(), mpi_comm.Abort)
        self.mailbox = Mailbox(mpi_comm, self.watchdog)
        self.is_oversubscribed = False  # It is true if the host has more ranks than cores.
        self.is_split = False  # It is true once groups of ranks work without common collectives.
        self._barriers: list[ErrorBarrier] = []
        self._propagated_error: BaseException | None = None  # This was last raised on all ranks.
        # An exception inside a barrier is deferred, since raising it would enter the barrier twice.
        self._deferred_errors: list[BaseException] = []
        self._idle_callback: Callable[[], None] | None = None

    def close(self) -> None:
        """Stop the watchdog, and drop the objects that reference shared memory."""
        self.watchdog.close()
        self._propagated_error = None
        for barrier in self._barriers:
            barrier.break_team_barriers = None

    def create_barrier(self, mpi_comm: MPI.Intracomm) -> ErrorBarrier:
        """Return a new barrier of `mpi_comm`, which this rank will enter after any failure."""
        self._barriers.append(ErrorBarrier(mpi_comm))
        return self._barriers[-1]

    def raise_deferred_error(self) -> None:
        """Raise the interrupt or exception that this rank has deferred, if there is one."""
        if self._deferred_errors:
            raise self._deferred_errors.pop()

    @contextmanager
    def poll_while_idle(self, callback: Callable[[], None]) -> Iterator[None]:
        """Within the block, call `callback` during idle waits, and let a stop signal bound all waits."""
        self._idle_callback = callback
        try:
            with self.watchdog.watch_signals():
                yield
        finally:
            self._idle_callback = None

    @contextmanager
    def propagate_errors(self, barrier: ErrorBarrier, is_idle: bool, flushes_mailbox: bool) -> Iterator[None]:
        """Raise any exception of the block on all ranks of the job, or else wait at `barrier`.

        `flushes_mailbox` requires that all ranks of the job run the block.
        """
        with defer_interrupt(self._deferred_errors):
            try:
                yield
                self.raise_deferred_error()
            except BaseException as error:
                if error is self._propagated_error:
                    raise
                self._raise_on_all_ranks(error, completed_barrier=None)
            self.wait_at_barrier(barrier, is_idle)
            if flushes_mailbox:
                with self.watchdog:
                    self.mailbox.flush()
            self.raise_deferred_error()

    def wait_at_barrier(self, barrier: ErrorBarrier, is_idle: bool = False) -> None:
        """Wait for all ranks of `barrier`. If any rank has failed, raise the error of the lowest one."""
        request = barrier.enter(has_failed=False)
        arrival_time = clock.get_path_time()
        try:
            self._wait_for_requests([request], is_idle=is_idle)
        except BaseException as error:
            # The idle callback or a signal handler has raised. This rank has already reported success
            # to the barrier, so it must complete this collective and raise the error before the next.
            self._deferred_errors[:] = [error]
            if is_idle:
                self.mailbox.send_failure()
            self._wait_for_requests([request], error)
        if barrier.status[_HAS_FAILED]:
            self._raise_on_all_ranks(None, completed_barrier=barrier)
        clock.resume_after_wait(arrival_time, max(arrival_time, int(barrier.status[_PATH_TIME])))

    def _wait_for_requests(
        self, requests: list[MPI.Request], error: BaseException | None = None, is_idle: bool = False
    ) -> None:
        """Wait until `requests` complete. Between its attempts, an idle rank handles messages and signals.

        A rank that passes its `error` prints it and aborts the job when the abort timeout expires.
        """
        start_time = time.monotonic_ns()
        # With more ranks than cores, a spinning rank starves the one that it waits for.
        spin_seconds = 0 if self.is_oversubscribed else _SPIN_SECONDS
        min_sleep_seconds = _MIN_IDLE_SLEEP_SECONDS if is_idle else 0
        is_timed = not is_idle or self._rank in self.watchdog.reporting_ranks
        with self.watchdog if is_timed else nullcontext():
            while not MPI.Request.Testall(requests):
                elapsed = (time.monotonic_ns() - start_time) / 1e9
                if elapsed < spin_seconds:
                    os.sched_yield()
                else:
                    time.sleep(min(max(elapsed * _SLEEP_FRACTION, min_sleep_seconds), _MAX_SLEEP_SECONDS))
                if is_idle:
                    self._poll_idle()
                if error:
                    self._abort_after_timeout(error, elapsed)
        clock.words[WAIT_TIME] += time.monotonic_ns() - start_time

    def _abort_after_timeout(self, error: BaseException, elapsed: float) -> None:
        """Print `error` and abort the job if a wait of `elapsed` seconds exceeds the abort timeout."""
        # Lower ranks time out first, so that one message appears when several ranks have failed.
        if self._abort_timeout and elapsed > self._abort_timeout + self._rank.bit_length() / 2:
            write_stderr(describe_error(error))
            self._mpi_comm.Abort(getattr(error, "exit_status", 1))

    def _poll_idle(self) -> None:
        """Receive messages, announce a deferred interrupt to the other ranks, and run the idle callback."""
        self.mailbox.poll()
        if self._deferred_errors:
            self.mailbox.send_failure()  # The other ranks then complete the barrier that this rank is in.
        if self._idle_callback:
            self._idle_callback()

    def _raise_on_all_ranks(
        self, error: BaseException | None, completed_barrier: ErrorBarrier | None
    ) -> NoReturn:
        """Notify all ranks of a failure, and raise the error of the lowest rank that has one.

        `error` is this rank's exception, or None if it has learned of the failure at `completed_barrier`.
        Other ranks may be waiting for this one at any of its other barriers, or in shared memory.
        """
        if isinstance(error, BrokenBarrierError):
            error = None  # It is only the consequence of another rank's failure.
        for barrier in self._barriers:
            if barrier.break_team_barriers:
                barrier.break_team_barriers()
        if self._deferred_errors:
            error = self._deferred_errors.pop()
        if error and self.is_split:
            self.mailbox.send_failure()
        other_barriers = [barrier for barrier in self._barriers if barrier is not completed_barrier]
        self._wait_for_requests([barrier.enter(has_failed=True) for barrier in other_barriers], error)
        with self.watchdog:
            errors = self._mpi_comm.allgather(error and _to_picklable_error(error, self._rank))
            self.mailbox.flush()
        errors[self._rank] = error
        first_error = next((item for item in errors if item is not None), BrokenBarrierError())
        self._propagated_error = first_error
        raise first_error from first_error.__cause__


def _to_picklable_error(error: BaseException, rank: int) -> BaseException:
    """Return a picklable copy of `error`. An unexpected error gets `rank` and its traceback as a note."""
    try:
        error_copy = pickle.loads(pickle.dumps(error))
    except Exception:
        error_copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, MpigbdtError):
        error_copy.add_note(f"Raised on rank {rank}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return error_copy
