"""MATLAB 7.3 files."""

import h5py
import numpy as np
import pytest

from tests.support.data_files import raises_input_error

pytestmark = pytest.mark.multi_rank

ROW_COUNT = 60
X = np.arange(ROW_COUNT) / 4
Y = np.arange(ROW_COUNT) + 0.5


def write_matlab(path, variables):
    """Write `variables`, a dict from name to class and array, as `save -v7.3` does."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file["#refs#/a"] = np.zeros(2, "u8")
        for name, (class_name, array) in variables.items():
            file[name] = np.atleast_2d(array).T
            file[name].attrs["MATLAB_class"] = np.bytes_(class_name)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def test_matlab_arrays_keep_their_orientation(data_files, create_file):
    matrix = np.stack([X, -X, Y], axis=1)
    table = data_files.load(create_file(write_matlab, {"data": ("double", matrix)}), -1)
    assert table.columns == {"column_0": X.tolist(), "column_1": (-X).tolist()}
    variables = {
        "X": ("double", matrix[:, :2]),
        "flag": ("logical", (X > 5).astype("u1")),
        "seed": ("double", 7.0),
        "title": ("char", np.arange(65, 70, dtype="u2")),
        "y": ("double", Y[:, None]),
    }
    table = data_files.load(create_file(write_matlab, variables))
    assert table.columns == {"X_0": X.tolist(), "X_1": (-X).tolist(), "flag": (X > 5).tolist()}
    assert table.target == Y.tolist()


def test_matlab_object_is_rejected_unless_data_table_avoids_it(data_files, create_file):
    variables = {"T": ("table", np.ones((6, 1), "u4")), "data": ("double", np.stack([X, Y], axis=1))}
    path = create_file(write_matlab, variables)
    with raises_input_error("variable 'T' has the class table", "parquetwrite"):
        data_files.load(path)
    assert data_files.load(path, -1, table="data").target == Y.tolist()
