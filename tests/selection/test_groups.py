"""Groups of ranks that run separate fits give the same results as one process."""

import signal
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

import mpigbdt
from mpigbdt.boosting.booster import Booster
from mpigbdt.jobs import binning
from mpigbdt.selection.scheduler import Workload, choose_group_count
from tests.boosting.test_rank_invariance import serialize_model
from tests.io.test_frame_source import get_mpi_comm

pytestmark = pytest.mark.multi_rank

ROW_COUNT = 1200
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(ROW_COUNT, 3)), columns=[*"abc"]).assign(
    query=np.arange(ROW_COUNT) // 7
)
TARGET = FRAME.a * FRAME.b + RNG.normal(size=ROW_COUNT)
FAST_SETTINGS = {"learning_rate": 0.6, "early_stopping_rounds": 3, "derive": "none", "feature_sample": 1}
# Each case has a target, data settings and model settings.
CASES = {
    "derived": (TARGET, {}, {"derive": ["pairs"], "max_depth": 3}),
    "trials": (TARGET > 0, {}, {}),
    "survival": (np.exp(TARGET), {"event": "event"}, {"objective": "aft", "max_depth": 3}),
    "ranking": ((TARGET > 1).astype(int), {"group": "query"}, {"objective": "lambdarank", "max_depth": 3}),
    "target_loss": (TARGET, {}, {"target_loss": 1.6, "max_depth": 3}),
}


@pytest.fixture(autouse=True)
def two_groups(monkeypatch):
    """Use two groups where possible. On three ranks, they have two ranks and one."""

    def choose_two_groups(workload, worker_count, *_):
        return min(worker_count, workload.fit_count, 2)

    monkeypatch.setattr(binning, "choose_group_count", choose_two_groups)


def make_config(case_name):
    """Return the config of `CASES[case_name]`, which writes no files."""
    target, data_settings, model_settings = CASES[case_name]
    frame = FRAME.assign(y=target, event=FRAME.c > -1)
    return {
        "data": {"train": frame, "target": "y"} | data_settings,
        "model": FAST_SETTINGS | model_settings,
        "run": {"threads": 1},
        "output": False,
    }


def make_long_running_config():
    """Return a config whose fits do not finish within a test's time."""
    model_settings = FAST_SETTINGS | {"rounds": 10**6, "early_stopping_rounds": None, "max_depth": 1}
    return make_config("target_loss") | {"model": model_settings}


def get_single_rank_comm(comm):
    """Return the `comm` argument with which each rank trains separately."""
    return import_module("mpi4py.MPI").COMM_SELF if comm.size > 1 else None


@pytest.mark.parametrize("case_name", CASES)
def test_trials_in_groups_give_the_same_model(comm, case_name):
    config = make_config(case_name)
    expected_bytes = serialize_model(mpigbdt.train(config, comm=get_single_rank_comm(comm)))
    assert serialize_model(mpigbdt.train(config, comm=get_mpi_comm(comm))) == expected_bytes


@pytest.mark.parametrize(("group_count", "team_size"), [(2, None), (3, 2), (2, 1)])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_groups_share_the_columns_of_their_team(
    comm, monkeypatch, tmp_path, is_sparse, group_count, team_size
):
    rng = np.random.default_rng(1)
    matrix = rng.normal(size=(300, 12)) * (rng.random((300, 12)) < [1, 1, *[0.2] * 10])
    data = {"train": pd.DataFrame(matrix).add_prefix("x").assign(y=matrix.sum(axis=1)), "target": "y"}
    if is_sparse:
        data = {"train": str(tmp_path / "rows.svm"), "target": 0}
        dump_svmlight_file(matrix, matrix.sum(axis=1), data["train"], zero_based=False)
        data = comm.broadcast(data)
    config = {"data": data, "model": {"rounds": 3}, "run": {"team_size": team_size}, "output": False}
    expected_result = mpigbdt.cv(config, 3, get_single_rank_comm(comm))
    builds = []
    build_dataset = binning.build_dataset

    def record_build(*arguments):
        dataset = build_dataset(*arguments)
        builds.append(dataset.layout.comm.is_master)
        return dataset

    monkeypatch.setattr(binning, "build_dataset", record_build)
    monkeypatch.setattr(binning, "choose_group_count", lambda *_: min(group_count, comm.size))
    assert np.array_equal(mpigbdt.cv(config, 3, get_mpi_comm(comm)).scores, expected_result.scores)
    team_count = -(-comm.size // (team_size or comm.size))
    assert comm.allreduce_sum(sum(builds)) == min(team_count, group_count)


def test_cv_and_tune_in_groups_give_the_same_results(comm):
    config = make_config("ranking")
    config["model"] |= {"rounds": 4, "early_stopping_rounds": None}
    result = mpigbdt.cv(config, 3, get_mpi_comm(comm))
    expected_result = mpigbdt.cv(config, 3, get_single_rank_comm(comm))
    assert result.folds == expected_result.folds
    assert np.array_equal(result.scores, expected_result.scores)
    model = mpigbdt.tune(config, 2, comm=get_mpi_comm(comm))
    expected_model = mpigbdt.tune(config, 2, comm=get_single_rank_comm(comm))
    assert serialize_model(model) == serialize_model(expected_model)


def test_rank_without_a_trial_joins_the_later_pilot_fits(comm, monkeypatch, tmp_path):
    monkeypatch.setattr(binning, "choose_group_count", lambda _, worker_count, *__: worker_count)
    # There are two trials: the baseline, and `pairs`, which wins. So a third rank has none.
    config = {
        "data": {"train": FRAME[[*"abc"]].assign(y=np.sign(FRAME.a - FRAME.b)), "target": "y"},
        "model": FAST_SETTINGS | {"derive": "auto", "max_depth": 1, "method": "exact", "min_child_weight": 1},
        "output": comm.broadcast(tmp_path) / "model.json",
    }
    # With a callback, no rank is idle after the trials.
    model = mpigbdt.train(config, comm=get_mpi_comm(comm), callbacks=[lambda *_: None])
    assert model.chosen["derive"] == ["pairs"]


@pytest.mark.parametrize("failing_rank", [0, 1, -1])
def test_error_in_one_group_is_raised_in_all_groups(comm, monkeypatch, failing_rank):
    def raise_error(_):
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        if comm.rank == failing_rank % comm.size:
            patch.setattr(Booster, "add_round", raise_error)
        mpigbdt.cv(make_long_running_config(), 2, get_mpi_comm(comm))
    assert mpigbdt.train(make_config("target_loss"), comm=get_mpi_comm(comm)).rounds


@pytest.mark.parametrize("interrupted_rank", [0, -1])
def test_ctrl_c_on_one_rank_raises_on_all_and_leaves_the_communicator_usable(comm, interrupted_rank):
    add_round = Booster.add_round

    def interrupt_third_round(booster):
        if booster.rounds == 2 and comm.rank == interrupted_rank % comm.size:
            signal.raise_signal(signal.SIGINT)
        add_round(booster)

    # The handler of the `comm` fixture would otherwise defer the interrupt.
    fixture_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Booster, "add_round", interrupt_third_round)
        mpigbdt.cv(make_long_running_config(), 2, get_mpi_comm(comm))
    signal.signal(signal.SIGINT, fixture_handler)
    assert mpigbdt.train(make_config("target_loss"), comm=get_mpi_comm(comm)).rounds


def test_group_count_follows_the_costs_and_the_memory():
    def count_groups(fit_count, size, fit_size, host_count=1, shares_gil=False):
        workload = Workload(fit_count, size, size, fit_size)
        return choose_group_count(workload, 8 * host_count, host_count, host_count, shares_gil)

    assert [count_groups(2, size, size) for size in (10**4, 10**7, 10**8)] == [8, 2, 1]
    assert count_groups(8, 10**9, 10**6) == 8  # The groups of a host need no copy of the table.
    assert count_groups(8, 10**9, 10**6, host_count=2) == 1
    assert count_groups(1, 10**4, 10**4) == 1
    assert [count_groups(8, size, size, shares_gil=True) for size in (10**4, 10**6)] == [1, 8]
