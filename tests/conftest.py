from contextlib import closing

import pytest
from hypothesis.internal.conjecture import providers

from mpigbdt.boosting import booster
from mpigbdt.messages import LOGGER, log_to_stderr
from mpigbdt.parallel.launch import create_communicator
from mpigbdt.selection import derivation
from tests.support.data_files import DataFileFixture
from tests.support.training_job import TrainingJobFixture

# Hypothesis also draws constants from whichever modules happen to be loaded. That would make seeded
# examples depend on which tests ran before, and differ between the ranks of one test.
_no_constants = providers._local_constants
providers._get_local_constants = lambda: _no_constants


@pytest.fixture(autouse=True)
def messages_on_stderr():
    """Log messages to standard error as a command does, so that tests can read them with capsys."""
    log_to_stderr()


@pytest.fixture
def short_pilots(monkeypatch):
    """Shorten the pilot fits, for a test that does not depend on which features are derived."""
    monkeypatch.setattr(
        derivation, "_PILOT_SETTINGS", derivation._PILOT_SETTINGS | {"rounds": 3, "max_depth": 3}
    )


@pytest.fixture(params=["short_pilots", pytest.param("default_pilots", marks=pytest.mark.slow)])
def short_and_default_pilots(request):
    """Run the test with `short_pilots`, and again as a slow test with the default pilot fits."""
    if request.param == "short_pilots":
        request.getfixturevalue("short_pilots")


@pytest.fixture
def unrounded_trees(monkeypatch):
    """Keep the values, gains and covers of new trees at full precision, for comparison with an oracle."""
    monkeypatch.setattr(booster, "round_tree", lambda tree: None)


@pytest.fixture
def as_a_library(monkeypatch):
    """Remove the log handlers, so that messages go to `logging` and `warnings` as in a user's program."""
    monkeypatch.setattr(LOGGER, "handlers", [])


@pytest.fixture
def comm(short_pilots):
    """Yield a communicator of all ranks: one without a launcher, and more under tests/test_ranks.py."""
    with closing(create_communicator(None, 20)) as global_comm, global_comm.propagate_errors():
        yield global_comm


@pytest.fixture
def data_files(comm, tmp_path):
    """Return a helper that writes and reads data files on all ranks of `comm`."""
    return DataFileFixture(comm, tmp_path)


@pytest.fixture
def job(tmp_path):
    """Return a helper that runs training jobs in `tmp_path`."""
    return TrainingJobFixture(tmp_path)
