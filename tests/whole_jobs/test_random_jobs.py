"""A sample of the random whole jobs. `python -m tests.whole_jobs.run_seeds` runs any range of seeds."""

from contextlib import closing

import pytest

import mpigbdt
from mpigbdt.parallel.threads import ThreadPool
from tests.support.launch import ROOT, run_python
from tests.whole_jobs.execution import lower_parallel_thresholds
from tests.whole_jobs.random_jobs import OBJECTIVES, THREAD_COUNTS, draw_job
from tests.whole_jobs.run_seeds import IsolatedRunner

FAST_SEEDS = range(40)
SLOW_SEEDS = range(40, 190)
JOBS_PER_LAUNCH = 5


@pytest.fixture(scope="module")
def runner():
    with closing(IsolatedRunner()) as isolated_runner:
        yield isolated_runner


@pytest.mark.parametrize(
    "seed", [*FAST_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
)
def test_random_job_on_threads(seed, runner, tmp_path):
    failure = runner.run_seed(seed, tmp_path)
    assert failure is None, failure


@pytest.mark.slow
@pytest.mark.parametrize(("rank_count", "thread_count"), [(3, 1), (3, 3), (8, 1), (8, 3)])
def test_random_jobs_on_ranks(rank_count, thread_count):
    first_seed = 100 * rank_count + 10 * thread_count
    arguments = ["--first-seed", first_seed, "--count", JOBS_PER_LAUNCH, "--threads", thread_count]
    run = run_python("-m", "tests.whole_jobs.run_seeds", "--verbose", *arguments, ranks=rank_count, cwd=ROOT)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-6000:]
    assert f"{JOBS_PER_LAUNCH} of {JOBS_PER_LAUNCH} passed" in run.stdout


def test_sample_covers_every_objective_and_thread_count():
    jobs = [draw_job(seed) for seed in [*FAST_SEEDS, *SLOW_SEEDS]]
    assert {job.model_settings["objective"] for job in jobs} == set(OBJECTIVES)
    assert {job.thread_count for job in jobs} == set(THREAD_COUNTS)


def test_lowered_thresholds_give_a_small_table_all_threads(monkeypatch):
    worker_counts = []
    run = ThreadPool.run_workers

    def run_and_record(pool, work, worker_count, *arguments, **options):
        worker_counts.append(worker_count)
        return run(pool, work, worker_count, *arguments, **options)

    monkeypatch.setattr(ThreadPool, "run_workers", run_and_record)
    data = {"train": {"x": list(range(200)), "y": [0.5, 1.5, 2.5, 4.0] * 50}, "target": "y"}
    with lower_parallel_thresholds(10):
        mpigbdt.train({"data": data, "model": {"rounds": 1}, "run": {"threads": 64}, "output": False})
    assert max(worker_counts) == 64


def test_timeout_ends_a_process_whose_kernel_spins():
    program = """
import numba
from tests.whole_jobs.execution import exit_after_timeout

@numba.njit("int64(int64)")
def spin(value):
    while value:
        value = value * 3 % 7
    return value

with exit_after_timeout(0.1):
    spin(1)
"""
    run = run_python("-c", program, timeout=120)
    assert run.returncode == 1
    assert "Timeout" in run.stderr
