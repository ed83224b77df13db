"""Tests the commands `train` and `cv` through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.cli.main import run_command
from mpigbdt.parallel.communicator import Communicator
from tests.support import launch
from tests.support.sample_tables import make_churn_frame

EXAMPLES = {
    "regression": "squared_error",
    "robust_regression": "huber",
    "uncertainty": "normal",
    "binary": "logistic",
    "multiclass": "softmax",
    "counts": "poisson",
    "ranking": "lambdarank",
}
SHORT_RUN_OVERRIDES = ["model.rounds=5", "model.learning_rate=0.3"]


@pytest.fixture(autouse=True)
def config_directory(tmp_path, monkeypatch):
    """Copy the example configs to a temporary working directory, and return its path."""
    shutil.copytree(launch.ROOT / "configs", tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["models"])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_locally(*arguments):
    """Run a command line in this process."""
    run_command(arguments, Communicator())


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.usefixtures("short_and_default_pilots")
def test_example_config_reduces_the_loss(name):
    model = mpigbdt.train(f"{name}.yaml")
    losses = next(iter(model.history["train"].values()))
    assert model.settings.objective == EXAMPLES[name]
    assert losses[model.rounds - 1] < losses[0]


def test_the_shipped_textbook_example():
    run_locally("train", "li_hang.yaml")
    trees = mpigbdt.load("models/li_hang.json").trees
    assert [tree.threshold[0] for tree in trees] == [6.5, 3.5, 6.5, 4.5, 6.5, 2.5]


@pytest.mark.parametrize("method", ["exact", "hist"])
def test_the_file_is_the_same_on_any_number_of_ranks(config_directory, method):
    def train_model_bytes(ranks, layout):
        settings = [
            *SHORT_RUN_OVERRIDES,
            f"model.method={method}",
            f"run.parallel={layout}",
            "output=model.json",
        ]
        if layout == "rows":
            settings.append("run.team_size=2")
        result = launch.run_mpigbdt("train", "binary.yaml", *settings, ranks=ranks)
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("Wrote") == 1
        return (config_directory / "model.json").read_bytes()

    jobs = [(0, "auto"), (1, "rows"), (2, "features"), (3, "rows")]
    assert len({train_model_bytes(*job) for job in jobs}) == 1


@pytest.mark.slow
def test_another_instruction_set_gives_the_same_bytes(config_directory):
    generic_cpu_environment = {"NUMBA_CPU_NAME": "generic", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4"}
    script = """
import mpigbdt, sys
from mpigbdt.cli.main import run_command
from mpigbdt.parallel.communicator import Communicator
for name in sys.argv[2:]:
    for method in ("exact", "hist"):
        output = f"output={sys.argv[1]}/{name}-{method}"
        arguments = ["train", f"{name}.yaml", f"model.method={method}", "model.rounds=20", output]
        run_command(arguments, Communicator())
"""
    for directory, env in {"native": {}, "generic": generic_cpu_environment}.items():
        result = launch.run_python("-c", script, directory, *EXAMPLES, env=env, timeout=800)
        assert result.returncode == 0, result.stderr
    native, generic = (
        sorted((config_directory / directory).iterdir()) for directory in ("native", "generic")
    )
    assert len(native) == 2 * len(EXAMPLES)
    assert [path.read_bytes() for path in native] == [path.read_bytes() for path in generic]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.max_dpeth=3", "max_depth"),
        ("data.train=absent.csv", "absent.csv"),
        ("data.train=bad.csv", "line 402"),
    ],
)
def test_invalid_input_ends_all_ranks_with_one_message(config_directory, override, message):
    (config_directory / "bad.csv").write_text(
        (config_directory / "data/homes.csv").read_text() + "abc,2,3,north,100\n"
    )
    (config_directory / "model.json").write_text("earlier")
    result = launch.run_mpigbdt(
        "train", "regression.yaml", "output=model.json", override, ranks=3, timeout=60
    )
    assert (result.returncode, result.stderr.count("error:")) == (2, 1)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert (config_directory / "model.json").read_text() == "earlier"


@pytest.mark.slow
@pytest.mark.parametrize(
    "other_ranks_statement", ["pass", "time.sleep(300)"], ids=["others waiting", "others busy"]
)
def test_an_exception_on_one_rank_ends_all_ranks(config_directory, other_ranks_statement):
    script = f"""
import time
from mpigbdt.cli.main import main
from mpigbdt.tree.collectives import TreeCollectives
handle_request = TreeCollectives._handle_request
def raise_error(*arguments):
    raise ZeroDivisionError("a bug on " + "one rank")
def handle_request_or_fail(self):
    if self._leader_comm.rank == 1:
        self._leader_comm.allreduce = self._leader_comm.allreduce_custom = raise_error
    else:
        {other_ranks_statement}
    handle_request(self)
TreeCollectives._handle_request = handle_request_or_fail
main()
"""
    (config_directory / "model.json").write_text("earlier")
    arguments = "train", "regression.yaml", "output=model.json", "run.parallel=features", "run.team_size=2"
    result = launch.run_python("-c", script, *arguments, ranks=3, timeout=60)
    assert result.returncode != 0
    assert result.stderr.count("a bug on one rank") == 1
    assert (config_directory / "model.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.early_stopping_rounds=2", "data.valid"),
        ("model.monotone={district: 1}", "categorical"),
        ("model.interactions=[[area, rooom]]", "rooms"),
        ("model.metrics=[auc]", "squared_error"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_settings_incompatible_with_the_data_are_rejected(override, message, flags):
    with pytest.raises(mpigbdt.InputError, match=message):
        run_locally("train", "regression.yaml", *SHORT_RUN_OVERRIDES, override, *flags)


def test_a_dry_run_describes_the_job_and_trains_nothing(config_directory, capsys):
    run_locally("train", "regression.yaml", "--dry-run")
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("district", "categorical", "features", "memory per rank"))
    assert not (config_directory / "models/regression.json").exists()


def test_the_log_has_a_line_for_each_round(config_directory):
    settings = *SHORT_RUN_OVERRIDES, "run.log=log.jsonl", "run.parallel=features", "run.team_size=1"
    assert launch.run_mpigbdt("train", "binary.yaml", *settings, ranks=2).returncode == 0
    lines = [json.loads(line) for line in (config_directory / "log.jsonl").read_text().splitlines()]
    assert [line["round"] for line in lines] == [1, 2, 3, 4, 5]
    history = mpigbdt.load("models/binary.json").history
    assert [line["valid"]["auc"] for line in lines] == history["valid"]["auc"]
    assert lines[0]["bytes_sent"] > 300 * 16  # The gradients alone take this many bytes.
    assert {"compute_seconds", "wait_seconds", "phase_seconds", "critical_path_seconds"} <= lines[0].keys()


@pytest.mark.slow
def test_cross_validation_metrics_do_not_depend_on_the_rank_count(config_directory, capsys):
    arguments = [
        "cv",
        "regression.yaml",
        "--folds",
        "4",
        "--json",
        "model.rounds=12",
        "model.learning_rate=0.4",
    ]
    run_locally(*arguments, "model.metrics=[rmse, r2]")
    result = json.loads(capsys.readouterr().out)
    errors = [fold["rmse"] for fold in result["folds"]]
    assert len(set(errors)) == 4
    # The prices have noise of 20, so only training rows can have a lower error.
    assert 20 < result["mean"]["rmse"] < 45
    assert (result["mean"]["rmse"], result["std"]["rmse"]) == pytest.approx(
        (np.mean(errors), np.std(errors, ddof=1))
    )
    multi_rank_run = launch.run_mpigbdt(*arguments, "model.metrics=[rmse, r2]", "run.parallel=rows", ranks=3)
    assert json.loads(multi_rank_run.stdout) == result
    assert not (config_directory / "models").exists()


def test_cross_validation_stops_early_on_an_inner_holdout(capsys):
    run_locally("cv", "ranking.yaml", "--folds", "2", "model.rounds=500", "model.early_stopping_rounds=3")
    output = capsys.readouterr()
    assert [line.split()[0] for line in output.out.splitlines()] == ["fold", "1", "2", "mean", "std"]
    assert output.err.count("no better in the last 3") == 2


@pytest.mark.parametrize("arguments", [["train", "t.yaml", "--quiet"], ["--quiet", "train", "t.yaml"]])
def test_quiet_prints_only_warnings(arguments, capsys):
    Path("t.csv").write_text("x,y\n1,5\n1,6\n1,7\n")
    Path("t.yaml").write_text("data: {train: t.csv, target: y}\nmodel: {rounds: 2}")
    run_locally(*arguments)
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: the model has no split")


@pytest.mark.parametrize("name", ["out_of_fold.csv", "out_of_fold.parquet"])
def test_cross_validation_writes_out_of_fold_predictions_after_resuming(name):
    frame = make_churn_frame().assign(churn=lambda frame: frame.churn.where(frame.id != 7))
    frame.to_csv("t.csv", index=False)
    Path("t.yaml").write_text("data: {train: t.csv, target: churn}\nmodel: {rounds: 2}")
    expected = mpigbdt.cv("t.yaml", folds=2)
    arguments = ["cv", "t.yaml", "--folds", "2", "-o", name]
    for _ in range(3):
        with pytest.raises(mpigbdt.Stopped):
            run_command([*arguments, "run.time_limit=0"], Communicator())
    run_command(arguments, Communicator())
    predictions = pd.read_csv(name) if name == "out_of_fold.csv" else pd.read_parquet(name)
    assert list(predictions) == ["fold", "prediction", "probability_no", "probability_yes"]
    assert predictions.fold.tolist() == expected.fold.tolist()
    assert np.array_equal(predictions.iloc[:, 2:], expected.predictions, equal_nan=True)
    assert (predictions.prediction == "yes").equals(predictions.probability_yes > 0.5)
