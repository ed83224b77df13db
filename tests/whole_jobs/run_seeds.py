"""Run the random whole jobs of a range of seeds, print each seed that fails, and exit with 1 if any did.

    python -m tests.whole_jobs.run_seeds --first-seed 0 --count 2000
    mpirun -n 3 python -m tests.whole_jobs.run_seeds --count 100 --threads 3

Without a launcher, the jobs run in one child process, which is replaced after a crash or a timeout.
Under a launcher, those end the run; `--verbose` shows the seed.
"""

import argparse
import faulthandler
import os
import shutil
import sys
import tempfile
import threading
import traceback
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context, parent_process
from pathlib import Path

import pytest

from tests.whole_jobs.execution import check_job, exit_after_timeout
from tests.whole_jobs.random_jobs import draw_job
from tests.whole_jobs.ranks import Ranks

DEFAULT_TIMEOUT = 300  # Seconds for one job, which may have to compile kernels.


def run_seed(seed, directory, thread_count=None, timeout=DEFAULT_TIMEOUT):
    """Check the job of `seed` in the empty `directory`. Return a description of its failure, or None."""
    faulthandler.enable()
    job = draw_job(seed)
    job = replace(job, thread_count=thread_count or job.thread_count)
    with exit_after_timeout(timeout):
        try:
            check_job(job, directory, Ranks())
        except Exception, pytest.fail.Exception:
            return f"{job}\n{traceback.format_exc()}"
    return None


def exit_with_parent():
    """Start a thread that ends this child process once its parent has ended, even by a signal."""

    def wait_and_exit():
        parent_process().join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


class IsolatedRunner:
    """Calls `run_seed` in a child process, so that a crash or a timeout fails only one job."""

    def __init__(self):
        self._executor = None

    def run_seed(self, *arguments):
        self._executor = self._executor or ProcessPoolExecutor(1, get_context("spawn"), exit_with_parent)
        try:
            return self._executor.submit(run_seed, *arguments).result()
        except BrokenProcessPool:
            self.close()
            return "The job crashed or timed out. Its stack is on standard error."

    def close(self):
        if self._executor:
            self._executor.shutdown()
        self._executor = None


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--threads", type=int, help="threads per rank, instead of each job's own number")
    parser.add_argument("--timeout", type=float, default=DEFAULT_TIMEOUT, help="seconds for each job")
    parser.add_argument("--verbose", action="store_true", help="print each seed before its job")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    ranks = Ranks()
    runner = IsolatedRunner()
    run = runner.run_seed if ranks.size == 1 else run_seed
    failed_seeds = []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        if arguments.verbose and ranks.is_root:
            print(f"seed {seed}", flush=True)
        directory = Path(ranks.run_on_root(lambda: tempfile.mkdtemp(prefix="whole-job-")))
        if failure := run(seed, directory, arguments.threads, arguments.timeout):
            failed_seeds.append(seed)
            if ranks.is_root:
                print(f"FAILED seed {seed}, with its files in {directory}\n{failure}", flush=True)
        elif ranks.is_root:
            shutil.rmtree(directory)
    runner.close()
    if ranks.is_root:
        print(f"{arguments.count - len(failed_seeds)} of {arguments.count} passed. Failed: {failed_seeds}")
    return bool(failed_seeds)


if __name__ == "__main__":
    sys.exit(main())
