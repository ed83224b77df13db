"""Groups of threads that run separate fits give the same results as one thread, and always end."""

import json
import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.boosting.booster import Booster
from mpigbdt.jobs import binning
from mpigbdt.parallel import threads
from mpigbdt.selection.scheduler import choose_group_count
from mpigbdt.tree import memory
from tests.boosting.test_rank_invariance import serialize_model
from tests.selection.test_groups import make_config, make_long_running_config
from tests.support.training_job import record_trained_rounds, run_in_process

FIVE_THREADS = {"run": {"threads": 5}}
WAIT_TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def three_groups(monkeypatch, short_pilots):
    """Form groups of two, two and one threads that all work, and check that every thread is joined."""
    monkeypatch.setattr(binning, "choose_group_count", lambda *_: 3)
    monkeypatch.setattr(threads, "_MIN_OPERATIONS_PER_WORKER", 1_000)
    earlier_threads = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= earlier_threads


def call_before_rounds(monkeypatch, hook):
    """Call `hook(booster, group_index)` before each round."""
    add_round = Booster.add_round

    def call_hook_and_add_round(booster):
        hook(booster, threads.thread_group.index)
        add_round(booster)

    monkeypatch.setattr(Booster, "add_round", call_hook_and_add_round)


@pytest.mark.parametrize("case_name", ["derived", "trials"])
def test_trials_on_threads_give_the_same_model(monkeypatch, case_name):
    config = make_config(case_name)
    expected_bytes = serialize_model(mpigbdt.train(config))
    group_indices = set()
    call_before_rounds(monkeypatch, lambda _, group_index: group_indices.add(group_index))
    assert serialize_model(mpigbdt.train(config | FIVE_THREADS)) == expected_bytes
    assert group_indices > {0}


def test_cv_and_tune_on_threads_give_the_same_results(capsys):
    config = make_config("ranking")
    config["model"] |= {"rounds": 4, "early_stopping_rounds": None}
    result = mpigbdt.cv(config | FIVE_THREADS, 5)
    assert capsys.readouterr().err.count("Each of 3 groups of threads takes whole fits.") == 1
    assert np.array_equal(result.scores, mpigbdt.cv(config, 5).scores)
    assert serialize_model(mpigbdt.tune(config | FIVE_THREADS, 3)) == serialize_model(mpigbdt.tune(config, 3))


def make_matrix_config(matrix):
    """Return a config of two rounds on the columns of `matrix`, whose target is their sum."""
    frame = pd.DataFrame(matrix).add_prefix("x").assign(y=matrix.sum(axis=1))
    return {"data": {"train": frame, "target": "y"}, "model": {"rounds": 2}, "output": False}


def test_sparse_columns_have_one_part_for_each_thread_of_a_group(monkeypatch):
    rng = np.random.default_rng(0)
    config = make_matrix_config(rng.normal(size=(600, 12)) * (rng.random((600, 12)) < 0.2))
    expected_scores = mpigbdt.cv(config | {"run": {"threads": 1}}, 3).scores
    part_counts = []
    make_sparse_search = memory.make_sparse_search

    def record_part_count(columns, row_bins, *arguments):
        part_counts.append(len(row_bins.row_offsets))
        return make_sparse_search(columns, row_bins, *arguments)

    monkeypatch.setattr(memory, "make_sparse_search", record_part_count)
    assert np.array_equal(mpigbdt.cv(config | FIVE_THREADS, 3).scores, expected_scores)
    assert sorted(part_counts) == [1, 2, 2]


def test_memory_limit_of_the_groups_counts_the_histograms_of_a_wide_table(monkeypatch):
    workloads = []
    monkeypatch.setattr(binning, "choose_group_count", lambda workload, *_: workloads.append(workload) or 1)
    mpigbdt.cv(make_matrix_config(np.random.default_rng(0).normal(size=(100, 100))) | FIVE_THREADS, 2)
    large_workload = workloads[0]._make(2_000 * size for size in workloads[0])
    assert choose_group_count(large_workload, 16, 1, 1, True) <= 3


def test_objective_function_is_called_on_one_thread():
    calling_threads = set()

    def compute_derivatives(target, score):
        calling_threads.add(threading.current_thread())
        return score - target, np.ones_like(score)

    config = make_config("derived") | {"model": {"objective": compute_derivatives, "rounds": 2}}
    mpigbdt.cv(config | FIVE_THREADS, 3)
    assert calling_threads == {threading.current_thread()}


@pytest.mark.parametrize("failing_index", [0, 2])
@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt])
def test_error_in_one_group_ends_all_groups(monkeypatch, error_type, failing_index):
    def raise_error(booster, group_index):
        if group_index == failing_index and booster.rounds == 2:
            raise error_type

    call_before_rounds(monkeypatch, raise_error)
    with pytest.raises(error_type):
        mpigbdt.cv(make_long_running_config() | FIVE_THREADS, 3)


def test_time_limit_loses_no_round_of_any_group(job, capsys, monkeypatch):
    command = ("cv", job.config, "--folds", "3", "run.parallel=auto", "model.rounds=4")
    run_in_process(*command, "run.threads=1")
    expected_output = capsys.readouterr().out
    trained_rounds = record_trained_rounds(monkeypatch)
    for _ in range(2):
        with pytest.raises(mpigbdt.Stopped):
            run_in_process(*command, "run.threads=5", "run.time_limit=0")
    assert sorted(trained_rounds) == [1, 1, 1, 2, 2, 2]
    run_in_process(*command, "run.threads=1")
    assert trained_rounds[6:] == [3, 4] * 3
    assert capsys.readouterr().out == expected_output


def test_idle_master_saves_the_other_groups_and_receives_a_signal(job, monkeypatch):
    path = job.checkpoint.with_name("model.cv.checkpoint.json")

    def count_saved_rounds():
        saved = json.loads(path.read_text())
        other_fit = saved["checkpoint"]["fits"].get("fold 1", {"trees": []})
        return len(saved["trees"]), len(other_fit["trees"])

    def signal_after_save(booster, group_index):
        if group_index == 1 and booster.rounds == 2:
            deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
            while not path.exists() or count_saved_rounds() != (12, 2):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGUSR1)
        if group_index == 1 and booster.rounds >= 2:
            time.sleep(0.3)

    call_before_rounds(monkeypatch, signal_after_save)
    overrides = ("run.parallel=auto", "run.threads=5", "run.checkpoint_every=0")
    with pytest.raises(mpigbdt.Stopped, match="SIGUSR1"):
        run_in_process("cv", job.config, "--folds", "2", *overrides)
    assert 3 <= count_saved_rounds()[1] < 12
