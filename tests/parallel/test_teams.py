"""The ranks of a host as one team over shared memory."""

import gc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from mpigbdt.objectives.regression import SquaredError
from mpigbdt.parallel import shared_memory, team
from mpigbdt.parallel.launch import create_communicator
from mpigbdt.tree.grower import TreeGrower
from tests.boosting.test_rank_invariance import make_features, serialize_model
from tests.support.array_training import fit_model

pytestmark = pytest.mark.multi_rank

X, Y = make_features(0, 300)
ONE_TEAM = {"parallel": "features", "team_size": None}


def count_shared_segments():
    """Return the number of mpigbdt's shared arrays that this process maps after a garbage collection."""
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:mpigbdt")


@pytest.fixture
def frozen_gc():
    """Exclude the objects of earlier tests from garbage collection, which they would slow by seconds."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("frozen_gc")
@pytest.mark.parametrize("team_size", [None, 2])
@pytest.mark.parametrize(
    ("owner_class", "method_name"),
    [
        (SquaredError, "compute_pointwise_gradients"),
        (TreeGrower, "_run_loop"),
        (TreeGrower, "add_leaf_values"),
    ],
)
def test_error_in_any_stage_reaches_every_rank_and_frees_the_memory(
    monkeypatch, owner_class, method_name, team_size
):
    def raise_error(*_, **__):
        raise ZeroDivisionError("on the last rank")

    run_settings = {"parallel": "rows", "team_size": team_size, "threads": 2}
    initial_segment_count = count_shared_segments()
    with closing(create_communicator(abort_timeout=20)) as comm:
        with (
            monkeypatch.context() as patch,
            pytest.raises(ZeroDivisionError, match="last"),
            comm.propagate_errors(),
        ):
            if comm.rank == comm.size - 1:
                patch.setattr(owner_class, method_name, raise_error)
            fit_model(X, Y, comm=comm, run=run_settings)
        serialized_model = serialize_model(fit_model(X, Y, comm=comm, run=run_settings))
        assert serialized_model == serialize_model(fit_model(X, Y))
    assert count_shared_segments() == initial_segment_count


def test_team_has_one_copy_of_an_array(comm):
    shared_array = shared_memory.allocate_shared_zeros((comm.size,), np.int64, comm)
    shared_array[comm.rank] = comm.rank + 1
    comm.allgather(None)
    assert shared_array.tolist() == list(range(1, comm.size + 1))


def test_ranks_without_shared_memory_warn_and_train_the_same_model(comm, monkeypatch, capsys):
    monkeypatch.setattr(shared_memory.os, "readlink", lambda path: "another process's file")
    assert serialize_model(fit_model(X, Y, comm=comm, run=ONE_TEAM)) == serialize_model(fit_model(X, Y))
    assert ("which is slower" in capsys.readouterr().err) == (comm.size > 1 and comm.is_master)


def test_small_table_leaves_ranks_idle_and_all_get_the_model(comm, capsys):
    assert serialize_model(fit_model(X, Y, comm=comm)) == serialize_model(fit_model(X, Y))
    assert (f"1 of {comm.size} ranks" in capsys.readouterr().err) == (comm.size > 1 and comm.is_master)


def test_additional_hosts_need_more_work_than_the_first():
    teams = [[0, 1, 2], [3, 4, 5]]
    assert team.select_active_teams(teams, 0) == [[0]]
    assert team.select_active_teams(teams, 10**6) == teams[:1]
    assert team.select_active_teams(teams, 10**9) == teams
