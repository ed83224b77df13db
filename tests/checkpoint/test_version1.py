"""Models and checkpoints that release 0.1 wrote. Never regenerate version1/: users have such files."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import mpigbdt
from mpigbdt.cli.main import run_command
from mpigbdt.model.file import to_document
from mpigbdt.parallel.communicator import Communicator

FIXTURE_DIRECTORY = Path(__file__).parent / "version1"
CHECKPOINT_PATH = Path("model.checkpoint.json")
V1_DEFAULTS = {"l2": 1, "min_child_weight": 1, "min_samples_leaf": 1}


@pytest.fixture(autouse=True)
def copied_fixtures(tmp_path, monkeypatch):
    """Run each test in a copy of the fixture directory."""
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def train_model(train_path, data_settings=None, run_settings=None, **model_settings):
    """Train on the column `y` of `train_path`, with the checkpoint at `CHECKPOINT_PATH`."""
    data_settings = {"train": train_path, "target": "y", **(data_settings or {})}
    return mpigbdt.train({"data": data_settings, "model": model_settings, "run": run_settings})


def install_checkpoint(name):
    """Copy the stored checkpoint `name` to `CHECKPOINT_PATH`, and return its text."""
    shutil.copy(f"{name}.checkpoint.json", CHECKPOINT_PATH)
    return CHECKPOINT_PATH.read_text()


@pytest.mark.parametrize("path", sorted(FIXTURE_DIRECTORY.glob("*.json")), ids=lambda path: path.name)
def test_loading_preserves_every_stored_key(path):
    stored_document = json.loads(path.read_text())
    document = to_document(mpigbdt.load(path))
    stored_document.pop("checkpoint", None)
    assert stored_document.pop("format_version") == 1
    assert stored_document.pop("settings").items() <= document["settings"].items()
    assert stored_document == {key: document[key] for key in stored_document}


def test_finished_model_predicts_the_same_bits():
    frame = pd.read_csv("predictions.csv")
    assert mpigbdt.load("finished.json").predict(frame)[:, 1].tolist() == frame.finished.tolist()


def test_finished_model_continues_with_its_recorded_settings(capsys):
    Path("small.yaml").write_text("data: {train: small.csv, target: y}\nmodel: {method: hist, max_bins: 3}")
    old_document = to_document(mpigbdt.load("finished.json"))
    command = ["train", "small.yaml", "model.rounds=6", "output=finished.json", "--continue"]
    run_command(command, Communicator())
    new_document = to_document(mpigbdt.load("finished.json"))
    assert new_document["settings"] == old_document["settings"] | {"rounds": 6}
    assert len(new_document["trees"]) == 6
    assert new_document["trees"][:3] == old_document["trees"]
    assert "Keeping learning_rate 0.03" in capsys.readouterr().err


def test_checkpoint_with_fixed_rounds_resumes():
    checkpoint = json.loads(CHECKPOINT_PATH.read_text())
    trees = to_document(mpigbdt.train("job.yaml"))["trees"]
    assert len(trees) == 4
    assert trees[:2] == checkpoint["trees"]
    assert not CHECKPOINT_PATH.exists()


@pytest.mark.parametrize("stage", ["trial", "search", "refit"])
@pytest.mark.usefixtures("unrounded_trees")
def test_checkpoint_with_automatic_rounds_gives_the_predictions_of_its_release(stage, capsys):
    install_checkpoint(stage)
    with pytest.raises(mpigbdt.Stopped, match="after round 3"):
        train_model("large.csv", run_settings={"time_limit": 0}, learning_rate=0.6)
    model = train_model("large.csv", learning_rate=0.6)
    frame = pd.read_csv("predictions.csv")
    assert capsys.readouterr().err.count("Resuming") == 2
    assert V1_DEFAULTS.items() <= model.settings.model_dump().items()
    assert model.predict(frame)[:, 1] == pytest.approx(frame.large, rel=1e-12)


@pytest.mark.parametrize("stage", ["search", "refit"])
def test_checkpoint_of_a_small_table_resumes(stage, capsys):
    checkpoint = json.loads(install_checkpoint(f"small-{stage}"))
    document = to_document(train_model("small.csv", learning_rate=0.6))
    assert "Resuming" in capsys.readouterr().err
    if stage == "search":  # Its holdout is the first of the current folds.
        expected_model = train_model(
            "small.csv", learning_rate=0.6, max_depth=4, method="exact", derive="none", **V1_DEFAULTS
        )
        assert document["trees"] == to_document(expected_model)["trees"]
    else:
        assert checkpoint["settings"].items() <= document["settings"].items()
        assert document["trees"][:2] == checkpoint["trees"]


@pytest.mark.parametrize(
    ("name", "train_path", "expected_message", "suggested_settings"),
    [
        ("ids", "ids.csv", "'id', 'store_id' are now .*data.numeric", {"numeric": ["id", "store_id"]}),
        (
            "blanks",
            "blanks.csv",
            "'empty' are now left out .*data.numeric.*'NA' are new .*data.missing",
            {"numeric": ["empty"], "missing": ["NA"]},
        ),
        ("shards", "part.*.csv", "order .*data.train", {"train": ["part.10.csv", "part.2.csv"]}),
    ],
)
def test_changed_parsing_is_an_error_whose_suggested_settings_resume(
    name, train_path, expected_message, suggested_settings
):
    checkpoint_text = install_checkpoint(name)
    with pytest.raises(mpigbdt.InputError, match=f"cannot resume .*{expected_message}"):
        train_model(train_path, rounds=4, max_depth=1)
    assert CHECKPOINT_PATH.read_text() == checkpoint_text
    model = train_model(train_path, suggested_settings, rounds=4, max_depth=1)
    assert to_document(model)["trees"][:2] == json.loads(checkpoint_text)["trees"]


@pytest.mark.parametrize(
    ("objective", "expected_message"),
    [
        ("auto", "chose squared_error and now chooses poisson for data.exposure. Finish with .* delete"),
        ("huber", "log link, which huber lacks: use one of poisson.* finished with release 0.1.0"),
    ],
)
def test_exposure_without_a_log_link_is_an_error_that_keeps_the_checkpoint(objective, expected_message):
    checkpoint_text = install_checkpoint(f"exposure-{objective}")
    with pytest.raises(mpigbdt.InputError, match=expected_message):
        train_model("exposure.csv", {"exposure": "years"}, objective=objective, rounds=4, max_depth=1)
    assert CHECKPOINT_PATH.read_text() == checkpoint_text


def test_checkpoint_with_an_exposure_and_a_log_link_resumes():
    checkpoint = json.loads(install_checkpoint("exposure-poisson"))
    model = train_model("exposure.csv", {"exposure": "years"}, objective="poisson", rounds=4, max_depth=1)
    document = to_document(model)
    assert checkpoint["settings"].items() <= document["settings"].items()
    assert model.rounds == 4
    assert document["trees"][:1] == checkpoint["trees"]
