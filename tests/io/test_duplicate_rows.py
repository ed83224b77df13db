"""Copies of a row stay on one side of every split, however the rows are distributed over ranks."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mpigbdt
from tests.io.test_frame_source import get_local_row_slice, get_mpi_comm

pytestmark = pytest.mark.multi_rank


def make_oversampled_frame():
    """Return 300 shuffled rows, in which each of 25 positives occurs five times, and each row's origin."""
    rng = np.random.default_rng(0)
    features = rng.random((200, 40)) * (rng.random((200, 40)) < 0.2)
    frame = pd.DataFrame(features).add_prefix("x").assign(y=1 * (np.arange(200) < 25))
    origins = rng.permutation(np.repeat(np.arange(200), 1 + 4 * frame.y))
    return frame.iloc[origins].reset_index(drop=True), origins


def assign_folds(train, comm=None, target="y"):
    """Return the fold number that cross-validation assigns to each row of `train`."""
    config = {"data": {"train": train, "target": target}, "model": {"rounds": 1}, "output": False}
    return mpigbdt.cv(config, comm=comm and get_mpi_comm(comm)).fold


def count_split_groups(folds, keys):
    """Return the number of groups of equal `keys` whose rows are in more than one fold."""
    return (pd.Series(folds).groupby(keys).nunique() > 1).sum()


def test_copies_share_a_fold_on_any_ranks_and_in_any_format(data_files):
    frame, origins = make_oversampled_frame()
    folds = assign_folds(frame.iloc[get_local_row_slice(data_files.comm)], data_files.comm)
    assert count_split_groups(folds, origins) == 0
    assert np.bincount(folds)[1:].tolist() == [60] * 5
    path = data_files.directory / "rows.libsvm"
    if data_files.comm.is_master:
        rows = sparse.lil_array(frame.drop(columns="y").to_numpy())
        lines = (
            " ".join([str(label), *(f"{index}:{value}" for index, value in zip(*row, strict=True))])
            for label, *row in zip(frame.y, rows.rows, rows.data, strict=True)
        )
        path.write_text("\n".join(lines) + "\n")
    data_files.comm.allgather(0)
    assert np.array_equal(assign_folds(path, data_files.comm, 0), folds)


def test_copies_do_not_leak_into_the_validation_rows(comm):
    frame, _ = make_oversampled_frame()  # The labels are independent of the features.
    data = {"train": frame.iloc[get_local_row_slice(comm)], "target": "y", "valid_fraction": 0.4}
    model = mpigbdt.train({"data": data, "model": {"rounds": 10, "metrics": "auc"}, "output": False})
    assert model.history["valid"]["auc"][-1] < 0.75


@pytest.mark.parametrize("noise", [0, 1])
def test_rows_that_are_equal_by_chance_are_split_across_folds(comm, noise):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 15, (300, 2)), columns=["a", "b"])
    frame["y"] = frame.a + noise * rng.integers(0, 2, 300)
    folds = assign_folds(frame.iloc[get_local_row_slice(comm)], comm)
    assert count_split_groups(folds, [frame.a, frame.b, frame.y]) > 10


def test_oversized_duplicate_group_is_split_across_folds(comm):
    frame = pd.DataFrame(np.random.default_rng(0).random((300, 4)), columns=["a", "b", "c", "y"])
    frame.iloc[::2] = 0.0
    assert np.bincount(assign_folds(frame.iloc[get_local_row_slice(comm)], comm))[1:].tolist() == [60] * 5
