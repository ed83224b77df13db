"""Sets up the process and its signals. This module imports neither NumPy nor MPI, so it can run first."""

import gc
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)  # Each requests that a job stop.
_MPICH_SEGMENT_PATTERN = re.compile(r"/dev/shm/mpich_shm_\w+$", re.MULTILINE)
# The imports create fewer objects than this. Traversing them takes up to a tenth of a small job's time.
_GC_THRESHOLD = 300_000
_OUTPUT_FORWARDING_SECONDS = 0.1  # The launcher needs this time to forward what a rank has printed.
_STDERR_DESCRIPTOR = 2
_INTERRUPT_NOTICE = b"\nSaving a checkpoint when a round ends. Press Ctrl-C again to quit at once.\n"


def prepare_process() -> None:
    """Configure BLAS, garbage collection and SIGUSR1. Call this first in a program that owns its process."""
    # Nothing here uses BLAS, whose pool would start a spinning thread per core in every rank.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_GC_THRESHOLD)
    # A scheduler's warning signal must never kill the job. An early one stays pending until training starts.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


def is_main_thread() -> bool:
    """Return whether this is the one thread on which Python can install signal handlers."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def defer_interrupt(deferred_errors: list[BaseException]) -> Iterator[None]:
    """Append the block's first KeyboardInterrupt to `deferred_errors`, and raise it at the end if unclaimed.

    If the program has installed its own SIGINT handler, that handler stays and nothing is deferred.
    """

    def record_interrupt(signal_number: int, frame: object) -> None:
        """Record the interrupt, and restore the default handler so that a second one raises at once."""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        deferred_errors.append(KeyboardInterrupt())

    if not is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if deferred_errors:
        raise deferred_errors.pop()


@contextmanager
def catch_stop_signals(prints_notice: bool) -> Iterator[list[int]]:
    """Yield a list that collects the stop signals of the block. A second SIGINT raises KeyboardInterrupt.

    With `prints_notice`, the first SIGINT prints that a checkpoint will be saved.
    """
    signal_numbers: list[int] = []

    def record_signal(signal_number: int, frame: object) -> None:
        """Append `signal_number` to the list, unless it is the second SIGINT."""
        if signal_number == signal.SIGINT and signal_number in signal_numbers:
            raise KeyboardInterrupt
        if signal_number == signal.SIGINT and prints_notice:
            with suppress(OSError):  # The signal may have interrupted a write to sys.stderr.
                os.write(_STDERR_DESCRIPTOR, _INTERRUPT_NOTICE)
        signal_numbers.append(signal_number)

    if not is_main_thread():
        yield signal_numbers
        return
    previous_handlers = {number: signal.signal(number, record_signal) for number in STOP_SIGNALS}
    previous_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield signal_numbers
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def unlink_mpich_segments() -> None:
    """Unlink MPICH's files in /dev/shm. Call this after all ranks have mapped them.

    MPICH itself unlinks them only at finalization, which a killed job never reaches.
    """
    with suppress(OSError):
        memory_maps = Path("/proc/self/maps").read_text(errors="replace")
        for path in set(_MPICH_SEGMENT_PATTERN.findall(memory_maps)):
            Path(path).unlink(missing_ok=True)


def abort_unstarted_job() -> None:
    """Make MPICH's mpirun abort the job, since it ignores a rank that exits before MPI starts."""
    if "MPI_LOCALNRANKS" in os.environ and "PMI_FD" in os.environ:
        time.sleep(_OUTPUT_FORWARDING_SECONDS)
        with suppress(OSError):
            os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=1\n")  # This is the PMI-1 wire protocol.
