"""Jobs in which groups of ranks, or idle ranks, wait for each other."""

import pytest

from tests.support import launch
from tests.support.training_job import AUTO_CONFIG, record_trained_rounds, run_in_process

ADD_ROUND = "mpigbdt.boosting.booster.Booster.add_round"
# Rank 1 waits at its third round until the master has finished its fold, and then signals the master.
SLOW_SECOND_GROUP_PROGRAM = """
import os, signal, sys, time
from mpi4py import MPI
from mpigbdt.__main__ import start
from mpigbdt.boosting.booster import Booster

master_pid = MPI.COMM_WORLD.bcast(os.getpid())
signal_number = signal.Signals[sys.argv.pop(1)]
add_round = Booster.add_round

def add_slow_round(booster):
    if MPI.COMM_WORLD.rank == 0 and booster.rounds == 11:
        MPI.COMM_WORLD.send(None, 1)
    if MPI.COMM_WORLD.rank == 1 and booster.rounds == 2:
        MPI.COMM_WORLD.recv(source=0)
    if MPI.COMM_WORLD.rank == 1 and booster.rounds >= 2:
        time.sleep(1)
    if MPI.COMM_WORLD.rank == 1 and booster.rounds == 4:
        os.kill(master_pid, signal_number)
        time.sleep(1)
    add_round(booster)

Booster.add_round = add_slow_round
start()
"""
# Rank 1 stops before it grows a tree, and rank 0 receives SIGTERM and then waits for it in compiled code.
STOPPED_RANK_PROGRAM = """
import os, signal
from mpigbdt.__main__ import start
from mpigbdt.parallel import watchdog
from mpigbdt.tree.grower import TreeGrower

run_loop = TreeGrower._run_loop

def run_loop_after_signal(*arguments, **options):
    os.kill(os.getpid(), signal.SIGSTOP if os.environ["PMI_RANK"] == "1" else signal.SIGTERM)
    return run_loop(*arguments, **options)

watchdog.TICK_SECONDS = 0.05
TreeGrower._run_loop = run_loop_after_signal
start()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("signal_name", "save_interval"), [("SIGUSR1", 300), ("SIGKILL", 0.1)])
def test_signal_to_an_idle_master_loses_no_fold(job, capsys, monkeypatch, signal_name, save_interval):
    trained_rounds = record_trained_rounds(monkeypatch)
    command = ("cv", job.config, "--folds", "2", "run.parallel=auto")
    override = f"run.checkpoint_every={save_interval}"
    process = launch.run_python("-c", SLOW_SECOND_GROUP_PROGRAM, signal_name, *command, override, ranks=2)
    assert process.returncode == 75 or signal_name == "SIGKILL", process.stderr
    run_in_process(*command)
    resumed_output = capsys.readouterr().out
    assert trained_rounds[0] in ((6,) if signal_name == "SIGUSR1" else (4, 5))
    assert trained_rounds == [*range(trained_rounds[0], 13)]
    run_in_process(*command)
    assert resumed_output == capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("stopped_rank", [0, 1])
def test_rank_that_is_stopped_during_the_trials_ends_the_job(job, stopped_rank):
    job.config.write_text(AUTO_CONFIG)
    process = job.launch_with_fault(
        "SIGSTOP",
        "run.time_limit=0",
        ranks=2,
        faulty_rank=stopped_rank,
        function=ADD_ROUND,
        env={"WATCHDOG_TICK_SECONDS": "0.05"},
    )
    assert process.returncode == 75
    assert "Each of 2 ranks takes whole fits" in process.stderr
    assert f"warning: rank {1 - stopped_rank} has waited 60 seconds" in process.stderr
    assert process.stderr.count("run.time_limit is past") == 1


@pytest.mark.slow
def test_signal_ends_a_wait_for_a_stopped_rank(job):
    process = launch.run_python("-c", STOPPED_RANK_PROGRAM, "train", job.config, ranks=2, timeout=120)
    assert process.returncode == 75
    assert process.stderr.count("it has received SIGTERM") == 1
