"""`run.log` has the rounds of every group of workers, and `fit` tells the fits apart."""

import json
import re
from collections import defaultdict

import pytest

import mpigbdt
from mpigbdt.jobs import binning
from tests.support.sample_tables import make_houses_frame

pytestmark = pytest.mark.multi_rank


@pytest.fixture
def config(comm, tmp_path, monkeypatch):
    """Return a config with a log, whose job forms three groups of threads, or one group for each rank."""
    monkeypatch.setattr(binning, "choose_group_count", lambda *_: 3 if comm.size == 1 else comm.size)
    return {
        "data": {"train": make_houses_frame(), "target": "price"},
        "model": {"rounds": 3},
        "run": {"log": comm.broadcast(tmp_path) / "log.jsonl", "threads": 3 if comm.size == 1 else 1},
        "output": False,
    }


def read_fit_names(config, comm):
    """Return the names of the logged fits, and assert that each has consecutive rounds from 1."""
    comm.allgather(None)
    rounds_by_fit = defaultdict(list)
    for record in map(json.loads, config["run"]["log"].read_text().splitlines()):
        rounds_by_fit[record["fit"]].append(record["round"])
    for name, rounds in rounds_by_fit.items():
        assert rounds == list(range(1, len(rounds) + 1)), name
    return set(rounds_by_fit)


def test_cv_logs_every_fold(config, comm):
    mpigbdt.cv(config, 4)
    assert read_fit_names(config, comm) == {f"cv fold {number}, training" for number in range(1, 5)}


def test_tune_logs_every_trial(config, comm):
    config["model"] |= {"max_depth": 2, "derive": "none", "random_thresholds": False}
    mpigbdt.tune(config, trials=3)
    names = {name for name in read_fit_names(config, comm) if not name.startswith("trying")}
    assert all(re.fullmatch(r"trial \d, (fold \d|all rows)", name) for name in names)
    assert sum(name.endswith("fold 1") for name in names) >= 3


@pytest.mark.slow
def test_train_logs_every_stage(config, comm):
    mpigbdt.train(config | {"model": {"learning_rate": 0.5, "derive": "none", "random_thresholds": False}})
    names = read_fit_names(config, comm)
    assert {re.split("[ ,]", name)[0] for name in names} == {"trying", "searching", "training"}
    assert any(re.fullmatch(r"trying .*max_depth \d.*, fold 2", name) for name in names)
