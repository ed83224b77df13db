"""A barrier in shared memory, at which threads and ranks alike can synchronize inside a kernel."""

import platform
import sys
import time
from threading import BrokenBarrierError
from typing import NamedTuple

import numba

from mpigbdt.compiled.intrinsics import atomic_fetch_add, atomic_load, atomic_max, clock_gettime_ns
from mpigbdt.compiled.kernel import helper, inlined, kernel_that_raises
from mpigbdt.compiled.types import Ints
from mpigbdt.timing import (
    COLLECTIVE_TIME,
    IDLE_TIME,
    IS_WAITING,
    PATH_OFFSET,
    TIMESPEC,
    WAIT_COUNT,
    WAIT_TIME,
)

# These index the int64 words of a barrier. A generation is one use of the barrier by all workers.
_ARRIVAL_COUNT = 0  # It is the total over all generations.
_SLEEPER_COUNT = 1
IS_BROKEN = 2
IS_OVERSUBSCRIBED = 3  # With more workers than cores, workers sleep without spinning first.
_LATEST_ARRIVAL = 4  # Even generations keep their latest critical-path time here, odd ones in the next word.
BARRIER_WORD_COUNT = 16

NOT_WAITING = -1  # This is the generation of a worker that has not arrived, or has passed the barrier.
# A waiting worker first spins, then yields its core, and then sleeps between its attempts.
_SPIN_COUNT = 1_000
_YIELD_COUNT = 5_000
_SLEEPS_PER_TRY = 5  # After these, `try_wait_for_team` returns.
_UNLIMITED_ATTEMPTS = 2**62
_MAX_SLEEP_NANOSECONDS = 2_000_000  # After this time, a worker checks whether the barrier is broken.
_FALLBACK_SLEEP_MICROSECONDS = 50  # This applies on platforms without a futex.
_FUTEX_SYSCALLS = {("linux", "x86_64"): 202, ("linux", "aarch64"): 98}
_FUTEX_SYSCALL = _FUTEX_SYSCALLS.get((sys.platform, platform.machine()), 0)
_FUTEX_WAIT, _FUTEX_WAKE = range(2)
_WALL_CLOCK = time.CLOCK_MONOTONIC
_CPU_CLOCK = time.CLOCK_THREAD_CPUTIME_ID

# An external call also makes LLVM reload shared words in every iteration of a loop.
sched_yield = numba.types.ExternalFunction("sched_yield", numba.int32())
_usleep = numba.types.ExternalFunction("usleep", numba.int32(numba.int32))
_syscall = numba.types.ExternalFunction("syscall", numba.int64(*[numba.int64] * 5))


class Worker(NamedTuple):
    """One of the threads that synchronize at a barrier."""

    worker_index: int
    worker_count: int
    barrier: Ints  # It has BARRIER_WORD_COUNT shared words, which are initially zero.
    clock_words: Ints  # This is `Clock.words` of the worker's thread.


@helper
def _sleep_until_woken(worker: Worker, arrival_count: int) -> int:
    """Sleep until the last worker arrives or a short timeout expires. The result has no meaning.

    Return immediately if the barrier's arrival count already differs from `arrival_count`.
    """
    if not _FUTEX_SYSCALL:
        return _usleep(_FALLBACK_SLEEP_MICROSECONDS)
    barrier = worker.barrier
    timeout = worker.clock_words[TIMESPEC:]
    timeout[1] = _MAX_SLEEP_NANOSECONDS
    atomic_fetch_add(barrier, _SLEEPER_COUNT, 1)
    _syscall(_FUTEX_SYSCALL, barrier.ctypes.data, _FUTEX_WAIT, arrival_count, timeout.ctypes.data)
    return atomic_fetch_add(barrier, _SLEEPER_COUNT, -1)


@helper
def _wait_at_barrier(worker: Worker, generation: int, max_attempts: int) -> int:
    """Arrive at the barrier if `generation` is NOT_WAITING, and wait for at most `max_attempts` attempts.

    Return NOT_WAITING if all workers have arrived, or else the generation with which to continue the wait.
    """
    barrier = worker.barrier
    clock_words = worker.clock_words
    arrival_time = clock_gettime_ns(_CPU_CLOCK) + clock_words[PATH_OFFSET]
    wall_start_time = clock_gettime_ns(_WALL_CLOCK)
    if generation < 0:
        generation = atomic_load(barrier, _ARRIVAL_COUNT) // worker.worker_count
        atomic_max(barrier, _LATEST_ARRIVAL + generation % 2, arrival_time)
        is_last = (atomic_fetch_add(barrier, _ARRIVAL_COUNT, 1) + 1) % worker.worker_count == 0
        if is_last and _FUTEX_SYSCALL and atomic_load(barrier, _SLEEPER_COUNT):
            _syscall(_FUTEX_SYSCALL, barrier.ctypes.data, _FUTEX_WAKE, worker.worker_count, 0)
        clock_words[WAIT_COUNT] += 1
        clock_words[IS_WAITING] = True
    attempt = _SPIN_COUNT + _YIELD_COUNT if barrier[IS_OVERSUBSCRIBED] else 0
    while attempt < max_attempts:
        arrival_count = atomic_load(barrier, _ARRIVAL_COUNT)
        if arrival_count >= (generation + 1) * worker.worker_count:
            break
        attempt += 1
        if attempt > _SPIN_COUNT and atomic_load(barrier, IS_BROKEN):
            raise BrokenBarrierError
        if attempt > _SPIN_COUNT + _YIELD_COUNT:
            _sleep_until_woken(worker, arrival_count)
        elif attempt > _SPIN_COUNT:
            sched_yield()
    is_waiting = attempt == max_attempts
    clock_words[IS_WAITING] = is_waiting
    resume_time = arrival_time if is_waiting else max(arrival_time, barrier[_LATEST_ARRIVAL + generation % 2])
    clock_words[IDLE_TIME] += resume_time - arrival_time
    clock_words[WAIT_TIME] += clock_gettime_ns(_WALL_CLOCK) - wall_start_time
    clock_words[PATH_OFFSET] = resume_time - clock_gettime_ns(_CPU_CLOCK)
    return generation if is_waiting else NOT_WAITING


@inlined
def wait_for_team(worker: Worker) -> None:
    """Wait until all workers have arrived. Raise BrokenBarrierError if one has failed."""
    if worker.worker_count > 1:
        _wait_at_barrier(worker, numba.int64(NOT_WAITING), numba.int64(_UNLIMITED_ATTEMPTS))


@kernel_that_raises
def try_wait_for_team(worker: Worker, generation: int) -> int:
    """Wait a few milliseconds for all workers, and return NOT_WAITING if they have arrived.

    Pass NOT_WAITING as `generation` in the first call, and the previous result in each further call.
    Raise BrokenBarrierError if a worker has failed.
    """
    return _wait_at_barrier(worker, generation, _SPIN_COUNT + _YIELD_COUNT + _SLEEPS_PER_TRY)


@inlined
def get_compute_time(worker: Worker) -> int:
    """Return the wall clock in nanoseconds, minus the time of `worker` in waits and collectives."""
    clock_words = worker.clock_words
    return clock_gettime_ns(_WALL_CLOCK) - clock_words[WAIT_TIME] - clock_words[COLLECTIVE_TIME]
