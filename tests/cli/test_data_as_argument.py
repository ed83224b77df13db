"""Tests `train`, `cv` and `tune` with `--target`, and jobs on a sample or a subset of the features."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from tests.support.data_files import raises_input_error
from tests.support.training_job import run_in_process

SETTINGS = ["model.rounds=3", "run.threads=1"]


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    """Write a table to data.csv in a temporary working directory, and return it."""
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).integers(0, 1000, (400, 4)) / 8
    table = pd.DataFrame(values, columns=["a_1", "a_2", "z", "y"])
    table.to_csv("data.csv", index=False)
    return table


def test_data_argument_equals_a_config(frame):
    Path("job.yaml").write_text("data: {train: data.csv, target: y}")
    run_in_process("train", "job.yaml", "-o", "it's: #1.json", *SETTINGS)
    run_in_process("train", "data.csv", "--target", "y", *SETTINGS)
    frame[:150].to_csv("day=1.csv", index=False)
    frame[150:].to_csv("day=2.csv", index=False)
    run_in_process("train", "day=1.csv", "day=2.csv", *SETTINGS, "--target", "3", "-o", "shards.json")
    assert len({Path(name).read_bytes() for name in ("it's: #1.json", "model.json", "shards.json")}) == 1


def test_several_targets():
    run_in_process("train", "data.csv", "--target", "y", "--target", "2", *SETTINGS)
    assert mpigbdt.load("model.json").schema.targets == ["y", "z"]


def test_tune_with_a_wildcard():
    arguments = ["--trials", "1", "-o", "tuned.json", "data.features=*_2", *SETTINGS]
    run_in_process("tune", "data.csv", "--target", "y", *arguments)
    assert mpigbdt.load("tuned.json").schema.feature_names == ["a_2"]


def test_cv_of_a_sample_writes_every_input_row(frame):
    settings = ["data.sample_fraction=0.5", "model.rounds=20", "model.learning_rate=0.5", "run.threads=1"]
    frame.assign(y=frame["z"]).to_csv("data.csv", index=False)
    run_in_process("cv", "data.csv", "--target", "y", "--folds", "2", "-o", "folds.csv", *settings)
    result = pd.read_csv("folds.csv")
    is_sampled = result["fold"] > 0
    assert len(result) == len(frame)
    assert 160 < is_sampled.sum() < 240
    assert result["prediction"].notna().equals(is_sampled)
    assert result["prediction"].corr(frame["z"]) > 0.95


def test_misplaced_arguments_are_explained(frame):
    frame.to_parquet("data.parquet")
    for path in ("data.csv", "data.parquet"):
        with pytest.raises(mpigbdt.InputError, match=f"If {path} is the training data, add --target"):
            run_in_process("train", path)
    Path("job").write_text("# A job.\ndata:\n  train: data.csv\n")
    with raises_input_error("job is a config", "data.target=y"):
        run_in_process("cv", "job", "--target", "y")
    with raises_input_error("-o a.json and output="):
        run_in_process("train", "data.csv", "--target", "y", "-o", "a.json", "output=b.json")


def test_default_output_does_not_overwrite_the_data():
    content = Path("data.csv").rename("model.json").read_bytes()
    with raises_input_error("output would overwrite data.train"):
        run_in_process("train", "model.json", "--target", "y")
    assert Path("model.json").read_bytes() == content


@pytest.mark.parametrize("setting", ["data.sample_fraction=0.5", "data.features=[0, 1]"])
def test_checkpoint_depends_on_the_selection(job, setting):
    expected_bytes = job.train_reference(setting)
    job.train_and_stop(setting, rounds=1)
    assert job.train(setting) == expected_bytes
    job.train_and_stop(setting, rounds=1)
    with pytest.raises(mpigbdt.InputError, match="other data"):
        job.train("--continue")
