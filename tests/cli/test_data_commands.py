"""Tests the data readers through the commands."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from mpigbdt.cli.main import run_command
from mpigbdt.io.loading import load_training_data
from mpigbdt.jobs.config_loading import load_config
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool
from tests.support import launch
from tests.support.data_files import format_csv


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("header", "target", "expected_name"),
    [
        ("a,b,no", "no", "no"),
        ("a,b,3", "3", "3"),
        ("a,b,c", "-1", "c"),
        ('a,"b\n- #",x: [y]', "x: [y]", "x: [y]"),
    ],
)
def test_config_from_init_trains(capsys, header, target, expected_name):
    Path("my data.csv").write_text(
        f"{header}\n"
        + format_csv((index, "pq"[index % 2], "z" if index > 9 else "é") for index in range(20)),
        "cp1252",
    )
    run_command(["init", "my data.csv", "--target", target, "--set", "data.encoding=cp1252"], Communicator())
    Path("job.yaml").write_text(capsys.readouterr().out, "utf-8")
    config = load_config("job.yaml")
    assert (config.data.target, config.model.objective) == (expected_name, "logistic")
    run_command(["train", "job.yaml", "model.rounds=2"], Communicator())
    run_command(["predict", "model.json", "my data.csv", "--set", "data.encoding=cp1252"], Communicator())
    assert capsys.readouterr().out.startswith("prediction,probability_z,probability_é\n")


def test_dry_run_description_matches_the_loaded_data():
    Path("a.csv").write_text(
        format_csv([("x", "c", "y"), *((index, "ab"[index % 2], index or "") for index in range(9))])
    )
    config = load_config({"data": {"train": "a.csv", "valid": "a.csv", "target": "y"}})
    description = load_training_data(config, Communicator(), ThreadPool(), False)
    dataset = load_training_data(config, Communicator(), ThreadPool(), True)
    assert description.schema == dataset.schema
    assert description.row_counts.kept_count == 8
    assert description.valid_row_count == 8


def test_six_file_formats_give_the_same_model():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 4)) * (rng.random((200, 4)) < 0.7)
    rows = np.column_stack([features.sum(axis=1) > 0, features]).tolist()
    table = [[f"column_{index}" for index in range(5)], *rows]
    Path("plain.csv").write_text(format_csv(table))
    Path("german.csv").write_text(format_csv(table, ";").replace(".", ","))
    Path("tabs.tsv.gz").write_bytes(gzip.compress(format_csv(table, "\t").encode()))
    pyarrow.parquet.write_table(pa.table(list(zip(*rows, strict=True)), names=table[0]), "typed.parquet")
    libsvm_rows = (
        [int(row[0]), *(f"{index}:{row[index]}" for index in range(1, 5) if row[index])] for row in rows
    )
    Path("sparse.txt").write_text(format_csv(libsvm_rows, " "))
    for shard in range(5):
        Path(f"part-{shard}.csv").write_text(format_csv([table[0], *rows[40 * shard : 40 * shard + 40]]))
    Path("job.yaml").write_text("data: {train: part-*.csv, target: 0}\nmodel: {rounds: 5}\n")
    job = launch.run_mpigbdt("train", "job.yaml", "output=shards.json", ranks=3)
    assert job.returncode == 0, job.stderr
    for name in ["plain.csv", "german.csv", "tabs.tsv.gz", "typed.parquet", "sparse.txt"]:
        run_command(["train", "job.yaml", f"data.train={name}"], Communicator())
        assert Path("model.json").read_bytes() == Path("shards.json").read_bytes(), name


def test_malformed_last_row_fails_the_job_with_one_message():
    Path("a.csv").write_text(format_csv([("x", "y"), *((index, index) for index in range(999)), ("abc", 1)]))
    Path("job.yaml").write_text("data: {train: a.csv, target: y}")
    Path("model.json").write_text("earlier")
    job = launch.run_mpigbdt("train", "job.yaml", ranks=3)
    assert (job.returncode, job.stderr.count("a.csv, line 1001, column 'x'")) == (2, 1)
    assert "Traceback" not in job.stderr
    assert Path("model.json").read_text() == "earlier"
