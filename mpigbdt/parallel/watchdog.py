"""Detects a rank that neither fails nor responds, such as one that SIGSTOP or a hung disk has stopped."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mpigbdt.errors import Stopped
from mpigbdt.messages import log_message
from mpigbdt.parallel.process import STOP_SIGNALS, is_main_thread
from mpigbdt.timing import IS_WAITING, WAIT_COUNT, clock

TICK_SECONDS = 1.0  # Tests shorten it.
_WARNING_TICKS = 60  # A wait of this duration is logged.
# A wait may outlast a stop signal or the time limit by a grace period. That grows with the limit, since a
# long job has long rounds and saves.
_MIN_GRACE_TICKS = 90
_GRACE_FRACTION = 0.02
_STAGGER_TICKS = 3  # The grace period grows by this for each bit of the rank number.
_HEARTBEAT_TICKS = 10
_PIPE_READ_BYTES = 4096


class Watchdog:
    """A thread that times this rank's waits for the other ranks. Enter it as a context around each wait.

    An idle wait may be as long as another group's fit. So only `reporting_ranks` time those, and they
    restart the timer at each heartbeat of a working rank.
    """

    def __init__(self, rank: int, rank_count: int, abort_job: Callable[[int], object]) -> None:
        """Start the thread, which calls `abort_job(exit_status)` if a wait outlasts the grace period."""
        self._rank = rank
        self._abort_job = abort_job
        self.reporting_ranks = (0, rank_count - 1)  # There are two, since either may be the stopped one.
        self.heartbeat_interval = _HEARTBEAT_TICKS * TICK_SECONDS
        self._clock_words = clock.words
        self._wait_depth = 0
        self.set_time_limit(None)
        # Python's handlers do not run while the main thread waits in compiled code, but this pipe is written.
        self._signal_reader, self._signal_writer = os.pipe()
        os.set_blocking(self._signal_reader, False)
        os.set_blocking(self._signal_writer, False)
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=self._monitor_waits, name="mpigbdt watchdog", daemon=True)
        self._thread.start()

    def set_time_limit(self, seconds: float | None) -> None:
        """Set the deadline to `seconds` from now, or remove it if `seconds` is None."""
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._stop_cause = "run.time_limit is past"
        grace_ticks = max(_MIN_GRACE_TICKS, (seconds or 0) * _GRACE_FRACTION)
        # Lower ranks time out first, so that one message appears.
        self._grace_ticks = grace_ticks + _STAGGER_TICKS * self._rank.bit_length()

    @contextmanager
    def watch_signals(self) -> Iterator[None]:
        """Within the block, treat a stop signal as the expiry of the time limit."""
        if not is_main_thread():
            yield
            return
        previous_descriptor = signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous_descriptor)

    def close(self) -> None:
        """Join the thread and close the signal pipe."""
        self._close_event.set()
        self._thread.join()
        os.close(self._signal_reader)
        os.close(self._signal_writer)

    def __enter__(self) -> None:
        self._clock_words[WAIT_COUNT] += 1
        self._wait_depth += 1
        self._clock_words[IS_WAITING] = True

    def __exit__(self, *_: object) -> None:
        self._wait_depth -= 1
        self._clock_words[IS_WAITING] = self._wait_depth > 0

    def _read_signals(self) -> None:
        """Drain the signal pipe, and expire the deadline if it holds a stop signal."""
        with suppress(BlockingIOError):
            for signal_number in {*os.read(self._signal_reader, _PIPE_READ_BYTES)} & {*STOP_SIGNALS}:
                self._deadline = -math.inf
                self._stop_cause = f"it has received {signal.Signals(signal_number).name}"

    def _monitor_waits(self) -> None:
        """Until `close`, warn of a long wait, and abort the job if one outlasts the grace period."""
        # Counting ticks excludes the time for which a scheduler has suspended the whole job.
        wait_id = 0
        waited_ticks = 0
        overdue_ticks = 0
        while not self._close_event.wait(TICK_SECONDS):
            self._read_signals()
            if not self._clock_words[IS_WAITING] or wait_id != self._clock_words[WAIT_COUNT]:
                wait_id = self._clock_words[WAIT_COUNT]
                waited_ticks = 0
                overdue_ticks = 0
                continue
            waited_ticks += 1
            if time.monotonic() > self._deadline:
                overdue_ticks += 1
            description = f"rank {self._rank} has waited {waited_ticks} seconds for another rank"
            if waited_ticks == _WARNING_TICKS and self._rank in self.reporting_ranks:
                with suppress(Warning):  # A filter such as `-W error` must not end this thread.
                    log_message(f"warning: {description}, which may be busy, stopped or unreachable.")
            if overdue_ticks >= self._grace_ticks:
                log_message(f"error: {description}, and {self._stop_cause}. Run the same command to resume.")
                self._abort_job(Stopped.exit_status)
                return
