"""`tune`, and whole fits that are assigned to groups of ranks."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.datasets import make_friedman1

import mpigbdt
from tests.support import launch
from tests.support.training_job import AUTO_CONFIG, run_in_process


def run_with_signal(signal_name, fit_number, command):
    """Run `command` on three ranks, and send the signal to rank 1 before it starts fit `fit_number`."""
    fault_arguments = (signal_name, 1, 0, "mpigbdt.selection.fitter.Fitter.run_fit", fit_number)
    return launch.run_python("-m", "tests.support.fault_injection", *fault_arguments, *command, ranks=3)


@pytest.mark.slow
def test_tune_gives_the_same_bytes_on_more_ranks_and_after_a_kill(job):
    job.config.write_text(AUTO_CONFIG)
    reference_path = job.directory / "reference.json"
    run_in_process("tune", job.config, "--trials", "18", f"output={reference_path}")
    command = ("tune", job.config, "--trials", "18", "run.checkpoint_every=0.05")
    killed_process = run_with_signal("SIGKILL", 22, command)
    assert killed_process.returncode not in (0, 1, 2, 75)
    assert job.list_output_files()[-1] == "model.tune.checkpoint.json"

    resumed_process = launch.run_mpigbdt(*command, ranks=2)
    assert "Resuming" in resumed_process.stderr
    assert "Each of 2 ranks takes whole fits" in resumed_process.stderr
    assert job.output.read_bytes() == reference_path.read_bytes()
    assert job.list_output_files() == ["model.json"]

    trial_table, _, best_settings = resumed_process.stdout.partition("\n\n")
    assert len(trial_table.splitlines()) == 19
    assert yaml.safe_load(best_settings)["model"] == mpigbdt.load(job.output).trials[0]["settings"]


@pytest.mark.slow
def test_signal_to_any_rank_stops_all_and_the_job_resumes_with_shared_fits(job):
    job.config.write_text(AUTO_CONFIG)
    command = (
        "tune",
        job.config,
        "--trials",
        "2",
        "model.rounds=9",
        "model.max_depth=3",
        "model.derive=none",
    )
    reference_path = job.directory / "reference.json"
    run_in_process(*command, f"output={reference_path}")
    stopped_process = run_with_signal("SIGUSR1", 6, command)
    assert stopped_process.returncode == 75, stopped_process.stderr
    assert stopped_process.stderr.count("Stopped by") == 1, stopped_process.stderr
    assert launch.run_mpigbdt(*command, "run.parallel=rows", "run.team_size=1", ranks=2).returncode == 0
    assert job.output.read_bytes() == reference_path.read_bytes()


@pytest.mark.slow
def test_time_budget_reports_the_trial_count_that_reproduces_the_model(job, capsys):
    job.config.write_text(AUTO_CONFIG)
    run_in_process("tune", job.config, "--time", "0s", "--json", "model.derive=none")
    captured = capsys.readouterr()
    expected = job.output.read_bytes()
    [trial_count] = re.findall(r"`--trials (\d+)`", captured.err)
    assert len(json.loads(captured.out)["trials"]) == int(trial_count)
    run_in_process("tune", job.config, "--trials", trial_count, "model.derive=none")
    assert job.output.read_bytes() == expected
    report_path = job.directory / "report.html"
    run_in_process("report", job.output, "-o", report_path)
    assert "<h2>Trials</h2>" in report_path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("command", [["train"], ["cv", "--folds", "3"]], ids=["train", "cv"])
def test_concurrent_trials_and_folds_give_the_same_result(job, command, capsys):
    job.config.write_text(AUTO_CONFIG)
    reference_path = job.directory / "reference.json"
    run_in_process(*command, job.config, f"output={reference_path}")
    process = launch.run_mpigbdt(*command, job.config, ranks=3)
    assert "Each of 3 ranks takes whole fits" in process.stderr
    assert process.stdout == capsys.readouterr().out
    assert "cv" in command or job.output.read_bytes() == reference_path.read_bytes()


@pytest.mark.slow
def test_tuned_model_is_better_than_the_defaults_and_keeps_explicit_settings():
    features, target = make_friedman1(4000, noise=0.5, random_state=0)
    table = pd.DataFrame(features).add_prefix("x").assign(y=target)
    test_table = table[1000:]
    config = {
        "data": {"train": table[:1000], "target": "y"},
        "model": {"learning_rate": 0.3},
        "output": False,
    }
    default_model = mpigbdt.train(config)
    tuned_model = mpigbdt.tune(config, trials=16)
    default_mse = np.mean((default_model.predict(test_table) - test_table.y) ** 2)
    tuned_mse = np.mean((tuned_model.predict(test_table) - test_table.y) ** 2)
    assert tuned_mse < default_mse
    assert sum(trial["weight"] for trial in tuned_model.trials) == pytest.approx(1)
    assert not any("learning_rate" in trial["settings"] for trial in tuned_model.trials)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data_settings", "model_settings"),
    [
        ({"target": "kind"}, {"multi_output": "shared"}),
        ({"target": "kind", "valid_fraction": 0.3}, {"metrics": ["accuracy"]}),
        ({"target": ["y", "c"], "time": "a"}, {}),
        ({"target": "y"}, {"objective": "quantile", "alpha": [0.1, 0.9]}),
        ({"target": "grade", "group": "kind"}, {"objective": "lambdarank"}),
        ({"target": "grade", "event": "event"}, {"rounds": 9}),
    ],
)
@pytest.mark.usefixtures("short_pilots")
def test_every_model_type_can_be_tuned(job, data_settings, model_settings):
    table = pd.read_csv(job.directory / "rows.csv")
    table = table.assign(grade=np.where(table.y > 1, 2, 1), event=[0, 1] * 200)
    config = {
        "data": {"train": table} | data_settings,
        "model": {"learning_rate": 0.3} | model_settings,
        "output": job.output,
    }
    tuned_model = mpigbdt.tune(config, trials=4)
    assert (mpigbdt.load(job.output).predict(table) == tuned_model.predict(table)).all()
    assert bool(tuned_model.fitted) == ("event" in data_settings)
