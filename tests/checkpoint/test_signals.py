"""Signals and time limits that stop a job."""

import signal
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from packaging.requirements import Requirement

import mpigbdt
from mpigbdt.parallel.process import STOP_SIGNALS
from tests.support import launch

ADD_ROUND = "mpigbdt.boosting.booster.Booster.add_round"


@pytest.mark.parametrize(
    ("signal_name", "rank_count", "faulty_rank"), [("SIGUSR1", 3, 2), ("SIGTERM", 2, 0), ("SIGINT", 0, 0)]
)
def test_signal_to_one_rank_stops_all_after_the_round(job, signal_name, rank_count, faulty_rank):
    process = job.launch_with_fault(
        signal_name, ranks=rank_count, faulty_rank=faulty_rank, after_rounds=4, function=ADD_ROUND
    )
    assert process.returncode == 75
    assert process.stderr.count(f"Stopped by {signal_name} after round 5") == 1
    assert mpigbdt.load(job.checkpoint).rounds == 5
    assert job.train() == job.train_reference()


def test_signal_to_an_idle_rank_stops_the_job(job):
    overrides = ("run.parallel=auto", "model.rounds=1000000")
    process = job.launch_with_fault(
        "SIGUSR1", *overrides, ranks=3, faulty_rank=2, function="mpigbdt.selection.trainer.Trainer.train"
    )
    assert process.returncode == 75, process.stderr
    assert "Running on 1 of 3 ranks" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_name", "function"),
    [
        ("SIGUSR1", "mpigbdt.parallel.launch.load_mpi_library"),  # MPI has not yet installed its handler.
        ("SIGUSR1", "mpigbdt.jobs.train.load_training_data"),
        ("SIGTERM", "mpigbdt.jobs.train.load_training_data"),
        ("SIGUSR1", "mpigbdt.compiled.cache.read_kernel"),  # Compilation would begin here.
    ],
)
def test_early_signal_takes_effect_after_the_first_round(job, signal_name, function):
    process = job.launch_with_fault(signal_name, ranks=2, faulty_rank=1, function=function)
    assert process.returncode == 75, process.stderr
    assert mpigbdt.load(job.checkpoint).rounds == 1


def test_signal_after_the_last_round_has_no_effect(job):
    process = job.launch_with_fault("SIGUSR1", function="mpigbdt.jobs.train.save_model")
    assert (process.returncode, job.list_output_files()) == (0, ["model.json"])


def test_launcher_forwards_sigusr1(job):
    overrides = ("model.rounds=1000000", "run.checkpoint_every=0.01")
    process = launch.start_python("-m", "mpigbdt", "train", job.config, *overrides, ranks=2)
    deadline = time.monotonic() + 60
    while not job.checkpoint.exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    process.send_signal(signal.SIGUSR1)
    assert launch.wait_for_process(process, timeout=60).returncode == 75
    rounds_override = f"model.rounds={mpigbdt.load(job.checkpoint).rounds + 2}"
    assert job.train(rounds_override) == job.train_reference(rounds_override)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faulty_rank", "function"),
    [(0, ADD_ROUND), (1, "mpigbdt.parallel.mpi._split_into_messages")],
    ids=["between_collectives", "inside_a_collective"],
)
def test_stopped_rank_is_reported_and_ends_the_job_after_the_time_limit(job, faulty_rank, function):
    job.train_and_stop()
    process = job.launch_with_fault(
        "SIGSTOP",
        "run.time_limit=0",
        ranks=2,
        faulty_rank=faulty_rank,
        function=function,
        env={"WATCHDOG_TICK_SECONDS": "0.03"},
    )
    assert process.returncode == 75
    assert f"warning: rank {1 - faulty_rank} has waited 60 seconds" in process.stderr
    assert process.stderr.count("run.time_limit is past") == 1
    assert job.train() == job.train_reference()


def test_dependencies_exclude_the_typer_release_that_turns_status_75_into_1():
    project = tomllib.loads((launch.ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"])
    [typer_requirement] = [requirement for requirement in requirements if requirement.name == "typer"]
    assert "0.27.1" not in typer_requirement.specifier


def test_second_sigint_interrupts_immediately(job, monkeypatch):
    def send_sigint_twice(booster):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ADD_ROUND, send_sigint_twice)
    with pytest.raises(KeyboardInterrupt):
        job.train()


def test_calling_program_keeps_its_handlers_and_may_train_in_a_thread(job):
    initial_handlers = [signal.getsignal(number) for number in STOP_SIGNALS]
    expected = job.train_reference()
    assert initial_handlers == [signal.getsignal(number) for number in STOP_SIGNALS]
    with ThreadPoolExecutor() as executor:
        assert executor.submit(job.train).result() == expected
