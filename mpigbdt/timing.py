"""Timers for the critical path of a job, its waits and the phases of a round."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

# These index `Clock.words`, which kernels update too. Times are in nanoseconds.
PATH_OFFSET = 0  # This is the critical-path time minus the thread's CPU time.
IDLE_TIME = 1  # This is the part of the critical path during which the thread had no work.
WAIT_TIME = 2  # This is the wall time spent waiting for other workers.
COLLECTIVE_TIME = 3  # This is the wall time spent inside collectives.
BYTES_SENT = 4
WAIT_COUNT = 5  # The watchdog reads this word and the next.
IS_WAITING = 6
TIMESPEC = 7  # Two words hold the timeout argument of a system call.
PAUSED_TIME = 9  # This is the wall time spent compiling and loading kernels.
_CLOCK_WORD_COUNT = 16


class Clock(threading.local):
    """This thread's time on the critical path: as if each worker had a core, and the network were free.

    It advances with the thread's CPU time. When workers synchronize, all their clocks are set to the latest.
    """

    def __init__(self) -> None:
        self.words = np.zeros(_CLOCK_WORD_COUNT, np.int64)

    def get_path_time(self) -> int:
        """Return the current critical-path time in nanoseconds."""
        return time.thread_time_ns() + int(self.words[PATH_OFFSET])

    def resume_after_wait(self, arrival_time: int, resume_time: int) -> None:
        """Set the critical-path time to `resume_time`, and count the time since `arrival_time` as idle."""
        self.words[IDLE_TIME] += resume_time - arrival_time
        self.words[PATH_OFFSET] = resume_time - time.thread_time_ns()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the block from the critical path, and add its wall time to the word PAUSED_TIME."""
        path_time = self.get_path_time()
        start_time = time.monotonic_ns()
        yield
        self.resume_after_wait(path_time, path_time)
        self.words[PAUSED_TIME] += time.monotonic_ns() - start_time

    def get_compute_time(self) -> int:
        """Return the wall clock in nanoseconds, minus this thread's time in waits and collectives."""
        return time.monotonic_ns() - int(self.words[WAIT_TIME]) - int(self.words[COLLECTIVE_TIME])

    def read_counters(self) -> np.ndarray:
        """Return the unpaused wall, critical-path, idle, wait and collective times, and the bytes sent."""
        wall_time = time.monotonic_ns() - int(self.words[PAUSED_TIME])
        return np.array([wall_time, self.get_path_time(), *self.words[IDLE_TIME : BYTES_SENT + 1].tolist()])


clock = Clock()


class Stopwatch:
    """Accumulates compute time by phase in `seconds`, if `is_enabled` is set."""

    is_enabled = False  # It is off by default, since its laps take a twentieth of a small table's round.

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._lap_start_time = 0

    def restart(self) -> None:
        """Clear all phases and start a new lap."""
        if self.is_enabled:
            self.seconds = defaultdict(float)
            self._lap_start_time = clock.get_compute_time()

    def record_lap(self, phase: str, **nanoseconds_by_phase: int) -> None:
        """Add the time since the last lap to `phase`, except what `nanoseconds_by_phase` gives to others."""
        if not self.is_enabled:
            return
        current_time = clock.get_compute_time()
        lap_nanoseconds = current_time - self._lap_start_time
        self.seconds[phase] += (lap_nanoseconds - sum(nanoseconds_by_phase.values())) / 1e9
        self._lap_start_time = current_time
        for other_phase, nanoseconds in nanoseconds_by_phase.items():
            if nanoseconds:
                self.seconds[other_phase] += nanoseconds / 1e9
