"""Runs the mpigbdt command, and injects a fault at an exact point.

python -m tests.support.fault_injection FAULT RANK AFTER_ROUNDS FUNCTION CALL_NUMBER ARGUMENTS...

On RANK, once this run has trained AFTER_ROUNDS rounds, FAULT occurs just before call CALL_NUMBER of FUNCTION,
which is a dotted name. FAULT is the name of a signal, or DISK_FULL to limit every file to one kilobyte.
The environment variable WATCHDOG_TICK_SECONDS shortens the watchdog's timeouts.
"""

import os
import pkgutil
import resource
import signal
import sys

from mpigbdt.__main__ import start
from mpigbdt.parallel.launchers import find_launcher, load_mpi_library
from mpigbdt.parallel.process import prepare_process

MAX_FILE_BYTES = 1024


def install_call_hook(function_path, hook):
    """Call `hook()` before each call of the function with the dotted name `function_path`."""
    owner_path, function_name = function_path.rsplit(".", 1)
    owner = pkgutil.resolve_name(owner_path)
    original_function = getattr(owner, function_name)

    def call_with_hook(*arguments, **options):
        hook()
        return original_function(*arguments, **options)

    setattr(owner, function_name, call_with_hook)


def install_fault(fault, after_rounds, function_path, call_number):
    """Trigger `fault` before call `call_number` of `function_path`, counted after `after_rounds` rounds."""
    round_count = 0
    call_count = 0

    def count_round():
        nonlocal round_count
        round_count += 1

    def count_call():
        nonlocal call_count
        if round_count >= after_rounds:
            call_count += 1
        if call_count == call_number and fault == "DISK_FULL":
            resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
        elif call_count == call_number:
            os.kill(os.getpid(), signal.Signals[fault])

    install_call_hook(function_path, count_call)
    install_call_hook("mpigbdt.checkpoint.callback.CheckpointCallback.after_round", count_round)


if __name__ == "__main__":
    prepare_process()
    load_mpi_library()  # Otherwise, importing the function to hook could start MPI.
    if "WATCHDOG_TICK_SECONDS" in os.environ:
        from mpigbdt.parallel import watchdog  # It loads NumPy, so it must follow `prepare_process`.

        watchdog.TICK_SECONDS = float(os.environ["WATCHDOG_TICK_SECONDS"])
    fault, faulty_rank, after_rounds, function_path, call_number = sys.argv[1:6]
    del sys.argv[1:6]
    launcher = find_launcher()
    if int(faulty_rank) == (launcher.rank if launcher else 0):
        install_fault(fault, int(after_rounds), function_path, int(call_number))
    start()
