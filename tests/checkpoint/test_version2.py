"""Models and checkpoints that commit fa11a1a wrote. version2/generate.py describes how."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.datasets import load_svmlight_file

import mpigbdt

FIXTURE_DIRECTORY = Path(__file__).parent / "version2"
JOBS = yaml.safe_load((FIXTURE_DIRECTORY / "jobs.yaml").read_text())
MODEL_NAMES = [name for name, job in JOBS.items() if job.get("command") != "cv"]
CHECKPOINTS = [(name, stage) for name, job in JOBS.items() for stage in job["checkpoints"]]


def read_json(path):
    return json.loads(path.read_text())


def read_rows(name, row_count):
    """Return the first `row_count` rows of the training table of job `name`."""
    path = FIXTURE_DIRECTORY / JOBS[name]["config"]["data"]["train"]
    if path.suffix == ".svm":
        return load_svmlight_file(str(path), zero_based=False)[0][:row_count]
    return pd.read_csv(path, nrows=row_count)


def copy_checkpoint(name, stage, output_directory):
    """Copy a checkpoint to where `run_job` resumes it from, and return its JSON document."""
    source = FIXTURE_DIRECTORY / f"{name}.{stage}.checkpoint.json"
    shutil.copy(source, output_directory / "checkpoint.json")
    return read_json(source)


def run_job(name, output_directory, **run_settings):
    job = JOBS[name]
    data = job["config"]["data"]
    config = job["config"] | {
        "data": data | {"train": str(FIXTURE_DIRECTORY / data["train"])},
        "run": {
            "threads": 1,
            "checkpoint": str(output_directory / "checkpoint.json"),
            "log": str(output_directory / "log.jsonl"),
            **run_settings,
        },
        "output": str(output_directory / "model.json"),
    }
    return getattr(mpigbdt, job.get("command", "train"))(config, **job.get("arguments", {}))


def get_splits(tree):
    """Return the part of a tree's JSON document that mixing and renumbering features leave unchanged."""
    return tree["left"], tree["threshold"], tree["count"]


def assert_keeps_finished_folds(result, checkpoint, expected):
    finished_count = len(checkpoint["checkpoint"]["results"])
    assert finished_count > 0
    assert result.folds[:finished_count] == expected["folds"][:finished_count]
    assert result.rounds[:finished_count] == expected["rounds"][:finished_count]
    assert result.fold.tolist() == expected["fold"]
    is_finished = result.fold <= finished_count
    np.testing.assert_array_equal(
        result.predictions[is_finished], np.array(expected["predictions"])[is_finished]
    )
    assert np.isfinite(result.predictions).all()


def assert_keeps_finished_fits(model, checkpoint):
    first_fold_scores = {trial["trial"]: trial["first_fold"] for trial in model["trials"]}
    assert len(first_fold_scores) == JOBS["tuned_mix"]["arguments"]["trials"]
    model_splits = [get_splits(tree) for tree in model["trees"]]
    for fit in checkpoint["checkpoint"]["results"]:
        _, trial_number, _, fold_index, *_ = fit["name"].split()
        if fold_index == "0":
            assert first_fold_scores[int(trial_number)] == fit["curves"]["rmse"][fit["rounds"] - 1]
        elif "model" in fit:
            assert all(get_splits(tree) in model_splits for tree in fit["model"]["trees"])


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_predicts_the_same_bits_also_after_saving_again(name, tmp_path):
    expected = read_json(FIXTURE_DIRECTORY / f"{name}.expected.json")
    rows = read_rows(name, len(expected["raw"]))
    original = mpigbdt.load(FIXTURE_DIRECTORY / f"{name}.model.json")
    original.save(tmp_path / "model.json")
    for model in (original, mpigbdt.load(tmp_path / "model.json")):
        assert model.predict(rows, raw=True).tolist() == expected["raw"]
        assert model.predict(rows).tolist() == expected["prediction"]
        if "survival" in expected:
            assert model.survival(rows, [0.5, 2.0]).tolist() == expected["survival"]


@pytest.mark.parametrize(("name", "stage"), CHECKPOINTS)
def test_checkpoint_keeps_its_trees_and_settings_across_another_stop(name, stage, tmp_path):
    checkpoint = copy_checkpoint(name, stage, tmp_path)
    before = mpigbdt.load(tmp_path / "checkpoint.json")
    with pytest.raises(mpigbdt.Stopped):
        run_job(name, tmp_path, time_limit=0)

    after = mpigbdt.load(tmp_path / "checkpoint.json")
    rows = read_rows(name, 40)
    assert after.rounds >= before.rounds
    np.testing.assert_array_equal(
        after.first_rounds(before.rounds).predict(rows, raw=True), before.predict(rows, raw=True)
    )
    settings = read_json(tmp_path / "checkpoint.json")["settings"]
    assert {key: settings[key] for key in checkpoint["settings"]} == checkpoint["settings"]
    assert {path.name for path in tmp_path.glob("*.json")} == {"checkpoint.json"}


@pytest.mark.parametrize(("name", "stage"), CHECKPOINTS)
def test_checkpoint_resumes_and_finishes(name, stage, tmp_path, capsys):
    checkpoint = copy_checkpoint(name, stage, tmp_path)
    result = run_job(name, tmp_path)

    assert "starting afresh" not in capsys.readouterr().err
    first_logged_round = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[0])["round"]
    assert first_logged_round == checkpoint["checkpoint"]["rounds"] + 1
    assert not list(tmp_path.glob("checkpoint*"))

    command = JOBS[name].get("command", "train")
    if command == "cv":
        assert_keeps_finished_folds(
            result, checkpoint, read_json(FIXTURE_DIRECTORY / f"{name}.expected.json")
        )
        return
    model = read_json(tmp_path / "model.json")
    assert np.isfinite(result.predict(read_rows(name, 40))).all()
    if command == "tune":
        assert_keeps_finished_fits(model, checkpoint)
        return
    if stage != "trials":
        recorded = {key: value for key, value in checkpoint["settings"].items() if value != "auto"}
        assert {key: model["settings"][key] for key in recorded} == recorded
    if stage in ("fixed_rounds", "refit"):
        assert result.rounds == checkpoint["settings"]["rounds"]
        for tree, saved_tree in zip(model["trees"], checkpoint["trees"], strict=False):
            assert get_splits(tree) == get_splits(saved_tree)
            assert tree["value"] == saved_tree["value"]
