"""`predict`, `evaluate` and `mpigbdt.train` with the rows divided over the ranks."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import mpigbdt
from mpigbdt.cli.main import run_command
from mpigbdt.jobs.evaluate import evaluate_files
from mpigbdt.jobs.input_files import InputFiles
from mpigbdt.parallel.communicator import Communicator
from tests.support.sample_tables import make_churn_frame

pytestmark = pytest.mark.multi_rank


@pytest.fixture
def data_directory(comm, tmp_path):
    """Return the master's directory, with three tables.

    all.csv has interleaved queries, two.csv has two rows, and the last row of bad.csv is invalid.
    """
    if comm.is_master:
        frame = make_churn_frame().assign(query=np.arange(300) % 17, grade=np.arange(300) % 4)
        frame.to_csv(tmp_path / "all.csv", index=False)
        frame[:2].to_csv(tmp_path / "two.csv", index=False)
        frame.assign(charge=[*frame.charge[:-1], "abc"]).to_csv(tmp_path / "bad.csv", index=False)
    return Path(comm.broadcast(tmp_path))


def make_config(data_directory, name, file="all.csv", objective="auto", **data):
    """Return a config that trains two rounds on `file`, and writes the model `name`."""
    data = {"train": str(data_directory / file), "target": "churn", **data}
    return {"data": data, "model": {"rounds": 2, "objective": objective}, "output": data_directory / name}


@pytest.mark.parametrize("file", ["all.csv", "two.csv"])
def test_predictions_are_written_once_and_in_order(comm, data_directory, file, monkeypatch):
    mpigbdt.train(make_config(data_directory, "model.json"))
    monkeypatch.setattr("mpigbdt.jobs.predict._MAX_CHUNK_CELLS", 1)  # Each rank has several chunks.
    arguments = [
        "predict",
        str(data_directory / "model.json"),
        str(data_directory / file),
        "--keep",
        "id",
        "-o",
    ]
    for suffix, read_output, options in [
        ("csv", Path.read_bytes, []),
        ("parquet", pd.read_parquet, ["--contributions"]),
    ]:
        run_command([*arguments, str(data_directory / f"many.{suffix}"), *options], comm)
        if comm.is_master:
            run_command([*arguments, str(data_directory / f"one.{suffix}"), *options], Communicator())
            assert np.all(
                read_output(data_directory / f"many.{suffix}")
                == read_output(data_directory / f"one.{suffix}")
            )


def predict_with_kept_columns(comm, data_directory, paths, names):
    """Train a model, predict the files at `paths` to Parquet with `--keep` for `names`, and read it."""
    mpigbdt.train(make_config(data_directory, "model.json", ignore=["query", "grade"]))
    output_path = data_directory / "kept.parquet"
    options = [f"--keep={name}" for name in names]
    arguments = ["predict", data_directory / "model.json", *paths, *options, "--threads=2", "-o", output_path]
    run_command(list(map(str, arguments)), comm)
    comm.allgather(None)  # The other ranks wait for the master's file.
    return pyarrow.parquet.read_table(output_path)


def test_kept_columns_have_their_input_types(comm, data_directory):
    rows = range(300)
    columns = {
        "large": pa.array([2**63 + row if row % 7 else None for row in rows], pa.uint64()),
        "ratio": pa.array([row / 7 for row in rows], pa.float32()),
        "flag": pa.array([row % 2 == 0 for row in rows]),
        "instant": pa.array(rows, pa.timestamp("ns", "Europe/Berlin")),
        "amount": pa.array([Decimal(row) / 100 for row in rows], pa.decimal128(9, 2)),
        "level": pa.array([f"level {row % 5}" for row in rows]).dictionary_encode(),
        "items": pa.array([[row] * (row % 3) for row in rows]),
        "prediction": pa.array(rows, pa.int16()),
    }
    features = pa.table(make_churn_frame())
    table = pa.table(dict(zip(features.column_names, features.columns, strict=True)) | columns)
    paths = [data_directory / "first.parquet", data_directory / "second.arrow"]
    if comm.is_master:
        pyarrow.parquet.write_table(table[:170], paths[0], row_group_size=50)
        pyarrow.feather.write_feather(table[170:], paths[1], chunksize=40)
    names = ["charge", *columns]
    result = predict_with_kept_columns(comm, data_directory, paths, names)
    assert result.column_names[len(columns) :][:2] == ["prediction_", "prediction"]
    for name, column in zip(names, result.columns, strict=False):
        assert column.type == table[name].type
        assert column.to_pylist() == table[name].to_pylist()


def test_kept_columns_of_shards_get_a_common_type(comm, data_directory):
    frame = make_churn_frame()
    paths = [data_directory / "first.parquet", data_directory / "second.npz"]
    if comm.is_master:
        frame.assign(width=np.int8(1), mixed="a", code="a").to_parquet(paths[0])
        columns = frame.assign(width=70_000, mixed=5)
        arrays = {name: np.array(column.tolist()) for name, column in columns.items()}
        np.savez(paths[1], **arrays, code=np.full(300, b"b"))
    result = predict_with_kept_columns(comm, data_directory, paths, ["width", "mixed", "code"])
    assert result["width"].to_pylist() == [1] * 300 + [70_000] * 300
    assert result["mixed"].to_pylist() == ["a"] * 300 + ["5"] * 300
    assert result["code"].to_pylist() == ["a"] * 300 + ["b"] * 300


def test_a_bad_last_row_fails_every_rank_and_writes_nothing(comm, data_directory):
    mpigbdt.train(make_config(data_directory, "model.json"))
    original_paths = comm.broadcast(set(data_directory.iterdir()))
    with pytest.raises(mpigbdt.InputError, match="abc"), comm.propagate_errors():
        run_command(
            [
                "predict",
                str(data_directory / "model.json"),
                str(data_directory / "bad.csv"),
                "-o",
                str(data_directory / "out.csv"),
            ],
            comm,
        )
    assert comm.broadcast(set(data_directory.iterdir())) == original_paths


@pytest.mark.parametrize("file", ["all.csv", "two.csv"])
@pytest.mark.parametrize(
    "task", [{"weight": "months"}, {"objective": "lambdarank", "target": "grade", "group": "query"}]
)
def test_metrics_are_bit_identical_for_any_rank_count(comm, data_directory, file, task):
    model = mpigbdt.train(make_config(data_directory, "model.json", **task))
    distributed_metrics, serial_metrics = (
        evaluate_files(model, InputFiles([str(data_directory / file)], [], 1, communicator), [])
        for communicator in (comm, Communicator())
    )
    assert str(distributed_metrics) == str(serial_metrics)


@pytest.mark.mpi(min_size=2)
def test_two_halves_of_a_communicator_train_at_once(comm, data_directory):
    half_index = comm.rank % 2
    half_comm = comm.mpi_comm.Split(half_index)
    target = ["churn", "plan"][half_index]
    model = mpigbdt.train(
        make_config(data_directory, f"half{half_index}.json", target=target), comm=half_comm
    )
    single_rank_model = mpigbdt.train(
        make_config(data_directory, f"single_rank{comm.rank}.json", target=target),
        comm=comm.mpi_comm.Split(comm.rank),
    )
    assert len(model.classes) == 2 + half_index
    assert np.array_equal(
        model.predict(pd.read_csv(data_directory / "all.csv")),
        single_rank_model.predict(pd.read_csv(data_directory / "all.csv")),
    )
    assert (data_directory / f"half{half_index}.json").read_bytes() == (
        data_directory / f"single_rank{comm.rank}.json"
    ).read_bytes()


@pytest.mark.mpi(min_size=2)
def test_an_error_on_one_rank_is_raised_on_every_rank(comm, data_directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        if comm.rank == comm.size - 1:
            patch.setattr("mpigbdt.selection.trainer.Trainer.train", lambda *_, **__: 1 / 0)
        mpigbdt.train(make_config(data_directory, "model.json"), comm=comm.mpi_comm)
    assert not comm.broadcast((data_directory / "model.json").exists())
    assert mpigbdt.train(make_config(data_directory, "model.json"), comm=comm.mpi_comm).rounds == 2
