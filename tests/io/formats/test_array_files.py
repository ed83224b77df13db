"""Arrow, NumPy, HDF5 and ROOT files, written by those formats' libraries."""

import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from mpigbdt.errors import InputError, MpigbdtError
from tests.io.test_frame_source import make_mixed_type_frame, train_to_document
from tests.support.array_files import (
    to_record_array,
    write_arrow,
    write_hdf5,
    write_npy,
    write_npz,
    write_root,
)
from tests.support.data_files import raises_input_error
from tests.support.sample_tables import make_houses_frame

pytestmark = pytest.mark.multi_rank

FRAME = make_houses_frame(100).assign(
    flag=lambda frame: frame.rooms > 2, small=np.arange(100, dtype="f4") / 7
)
COLUMNS = {name: column.to_numpy(str if column.dtype == "str" else None) for name, column in FRAME.items()}
MATRIX = np.random.default_rng(0).random((100, 4), np.float32)


def encode_strings(columns):
    """Return `columns` with Unicode arrays as byte strings, which HDF5 can store."""
    return {
        name: column.astype("S") if column.dtype.kind == "U" else column for name, column in columns.items()
    }


WRITERS = {
    "feather": lambda path: FRAME.to_feather(path),
    "arrow": lambda path: write_arrow(path, FRAME),
    "arrow stream": lambda path: write_arrow(path, FRAME, pa.ipc.new_stream, "zstd"),
    "npy": lambda path: write_npy(path, to_record_array(COLUMNS)),
    "npz": lambda path: write_npz(path, COLUMNS | {"seed": 7}),
    "plain npz": lambda path: write_npz(path, COLUMNS | {"area": COLUMNS["area"].astype(">f8")}, np.savez),
    "hdf5 group": lambda path: write_hdf5(
        path, encode_strings(COLUMNS) | {"district": COLUMNS["district"].astype("T")}
    ),
    "hdf5 records": lambda path: write_hdf5(
        path, {"run/rows": to_record_array(encode_strings(COLUMNS)), "run/seed": 7}
    ),
    "ttree": lambda path: write_root(path, {"run/events": COLUMNS}),
    "rntuple": lambda path: write_root(path, {"events": COLUMNS}, "mkrntuple"),
}


@pytest.mark.parametrize("file_format", WRITERS)
def test_format_trains_the_same_model_as_the_frame(data_files, create_file, file_format):
    path = create_file(WRITERS[file_format])
    assert train_to_document(path) == train_to_document(FRAME)
    schema = data_files.load(path, "price").schema
    assert data_files.read_for_model(schema, path) == data_files.read_for_model(schema, pa.table(FRAME))


def test_feather_supports_the_column_types_of_parquet(data_files, create_file):
    frame = (
        make_mixed_type_frame()
        .assign(year=lambda frame: frame.month.dt.asfreq("Y"))
        .iloc[::-2]
        .set_index("area")
    )
    assert train_to_document(create_file(write_arrow, frame)) == train_to_document(
        data_files.save(pa.table(frame))
    )


@pytest.mark.parametrize("order", "CF")
def test_matrix_is_read_as_a_table_without_a_header(data_files, create_file, order):
    matrix = MATRIX.copy(order)
    names = ["a", "b", "c", "y"]
    expected_unnamed = train_to_document(
        {f"column_{index}": column for index, column in enumerate(MATRIX.T)}, -1
    )
    expected_named = train_to_document(dict(zip(names, MATRIX.T, strict=True)), "y")
    for path in (
        create_file(write_npy, matrix),
        create_file(write_npz, {"all": matrix}),
        create_file(write_hdf5, {"all": matrix}),
    ):
        assert train_to_document(path, -1) == expected_unnamed
        assert train_to_document(path, "y", columns=names) == expected_named
    schema = data_files.load(path, columns=names).schema
    assert (
        data_files.read_for_model(schema, create_file(write_npy, matrix[:, :3]))["c"] == MATRIX[:, 2].tolist()
    )
    for writer in (write_npz, write_hdf5):
        table = data_files.load(create_file(writer, {"X": matrix[:, :3], "y": matrix[:, 3:]}))
        assert table.columns == {f"X_{index}": MATRIX[:, index].tolist() for index in range(3)}


@pytest.mark.parametrize("writer", [write_hdf5, write_root])
def test_data_table_selects_one_of_several_tables(data_files, create_file, writer):
    trees = {"train": {"x": [1, 2], "y": [3, 4]}, "test": {"x": [5, 6], "y": [7, 9]}}
    datasets = {f"{tree}/{name}": column for tree in trees for name, column in trees[tree].items()}
    path = create_file(writer, trees if writer is write_root else datasets)
    assert data_files.load(path, table="test").columns == {"x": [5, 6]}
    with raises_input_error("holds several tables; set data.table to one of", "train"):
        data_files.load(path)
    with raises_input_error("has no table 'valid'", "train"):
        data_files.load(path, table="valid")


def test_nested_column_is_excluded(data_files, create_file):
    scalar_columns = {"x": np.arange(3), "y": np.arange(3.0)}
    cube = np.zeros((3, 2, 2))
    jagged = {"events": scalar_columns | {"jets": [[1.5], [], [2.5, 3.5]]}}
    nested = np.rec.fromarrays(
        [*scalar_columns.values(), cube], [("x", int), ("y", float), ("jets", float, (2, 2))]
    )
    files = [
        (write_root, jagged),
        (write_root, jagged, "mkrntuple"),
        (write_arrow, jagged["events"]),
        (write_npy, nested),
    ]
    for arguments in [*files, (write_npz, scalar_columns | {"jets": cube})]:
        path = create_file(*arguments)
        assert "left out 'jets': 1 column with several values in a row" in data_files.load(path).summary_lines
        assert data_files.load(path, ignore="jets").columns["x"] == [0, 1, 2]


def test_non_tabular_content_is_rejected_with_the_cause(data_files, create_file):
    unequal_columns = {"x": np.arange(3), "y": np.arange(4)}
    for arguments, message in [
        ((write_npz, unequal_columns), "'y' has 4 rows and 'x' has 3"),
        ((write_hdf5, unequal_columns), "'y' has 4 rows and 'x' has 3"),
        ((write_npz, {"x": np.array(["a", None]), "y": [1, 2]}), "column 'x' holds pickled Python objects"),
        ((write_npy, np.zeros((2, 2, 2))), "shape (2, 2, 2), which is not a table"),
        ((write_npy, np.float64(1)), "shape (), which is not a table"),
        (
            (write_npz, {}, lambda file: sparse.save_npz(file, sparse.eye_array(3).tocsr())),
            "a SciPy sparse matrix",
        ),
        ((write_hdf5, {"seed": 7}), "holds no table"),
        ((write_root, {}), "holds no table"),
        ((write_arrow, pd.DataFrame({"x": [1], "y": [2]}).iloc[:0]), "has no rows"),
    ]:
        with raises_input_error(message):
            data_files.load(create_file(*arguments))


@pytest.mark.parametrize("file_format", WRITERS)
def test_truncated_file_is_rejected(data_files, create_file, file_format):
    content = create_file(WRITERS[file_format]).read_bytes()
    with pytest.raises(InputError, match="damaged or truncated"):
        data_files.load(content[: len(content) // 3], "price")


@pytest.mark.parametrize(("file_format", "library"), [("hdf5 group", "h5py"), ("ttree", "uproot")])
def test_missing_library_error_gives_the_install_command(
    data_files, create_file, monkeypatch, file_format, library
):
    path = create_file(WRITERS[file_format])
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MpigbdtError, match=f"pip install {library}"):
        data_files.load(path, "price")
