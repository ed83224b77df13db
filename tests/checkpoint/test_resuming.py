"""Resuming `train` and `cv` from checkpoints, and `train --continue`."""

import json
from contextlib import suppress

import pandas as pd
import pytest

import mpigbdt
from mpigbdt import InputError, Stopped
from mpigbdt.checkpoint.codec import encode_document
from mpigbdt.checkpoint.store import CheckpointStore
from mpigbdt.cli.main import run_command
from mpigbdt.model.file import to_document
from mpigbdt.parallel.communicator import Communicator
from tests.support import launch

STOPPED_EXIT_STATUS = 75
MAX_STOP_COUNT = 500


@pytest.mark.slow
def test_resuming_on_other_rank_counts_gives_the_uninterrupted_model(job):
    overrides = ("model.rounds=6", "model.row_sample=0.5")
    job.train_and_stop(*overrides, rounds=2)
    stopped_process = job.launch(*overrides, "run.time_limit=0s", ranks=2)
    assert stopped_process.returncode == STOPPED_EXIT_STATUS
    assert stopped_process.stderr.count("Stopped by run.time_limit after round 3") == 1
    assert job.list_output_files() == ["model.checkpoint.json"]
    resumed_process = job.launch(*overrides, "run.parallel=rows", ranks=3)
    assert resumed_process.stderr.count("Resuming") == 1
    assert job.output.read_bytes() == job.train_reference(*overrides)
    assert job.list_output_files() == ["model.json"]


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "model.rounds=auto",
            "model.early_stopping_rounds=2",
            "model.learning_rate=0.8",
            "model.method=exact",
            "model.derive=none",
        ],
        ["model.rounds=4", "data.target=kind", "data.valid_fraction=0.2"],
        ["model.rounds=4", "model.objective=huber", "model.monotone={0: 1}", "model.growth=leafwise"],
    ],
)
def test_stopping_after_every_round_gives_the_uninterrupted_model(job, overrides):
    expected_bytes = job.train_reference(*overrides)
    stop_count = 0
    while stop_count < MAX_STOP_COUNT:
        with suppress(Stopped):
            assert job.train(*overrides, "run.time_limit=0") == expected_bytes
            break
        stop_count += 1
    assert 4 <= stop_count < MAX_STOP_COUNT


@pytest.mark.slow
def test_each_periodic_save_stores_the_current_fit(job, monkeypatch):
    comparison_results = []
    write_state = CheckpointStore.write_state

    def write_and_compare(store, state):
        write_state(store, state)
        comparison_results.append(to_document(mpigbdt.load(store.path)) == encode_document(state))

    monkeypatch.setattr(CheckpointStore, "write_state", write_and_compare)
    job.train("model.rounds=auto", "model.method=exact", "model.derive=none", "run.checkpoint_every=0")
    assert len(comparison_results) > 100
    assert all(comparison_results)


def test_predict_accepts_a_checkpoint(job, capsys):
    job.train_and_stop(rounds=3)
    job.train_reference("model.rounds=3")
    outputs = []
    for model_path in (job.checkpoint, job.directory / "reference.json"):
        run_command(["predict", str(model_path), str(job.directory / "rows.csv")], Communicator())
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != ""


def make_train_file_override(job):
    """Write a second table, and return the override that trains on it."""
    return f"data.train={job.write_rows('other.csv', seed=1)}"


def make_valid_file_override(job):
    """Write a second table, and return the override that validates on it."""
    return f"data.valid={job.write_rows('other.csv', seed=1)}"


INCOMPATIBLE_OVERRIDES = [
    (make_train_file_override, "other data"),
    (make_valid_file_override, "other data"),
    (lambda job: "data.valid_fraction=0.2", "other data"),
    (lambda job: "data.ignore=a", "other data"),
    (lambda job: "model.l2=3", "model.l2 was 1.0 and is 3.0"),
    (lambda job: "model.rounds=auto", "model.rounds was 12 and is auto"),
    (lambda job: "model.rounds=2", "and model.rounds is 2"),
]


@pytest.mark.parametrize(("make_override", "expected_reason"), INCOMPATIBLE_OVERRIDES)
def test_incompatible_checkpoint_is_renamed_to_a_backup(job, make_override, expected_reason, capsys):
    job.train_and_stop()
    checkpoint_bytes = job.checkpoint.read_bytes()
    assert job.train(make_override(job)) == job.train_reference(make_override(job))
    assert expected_reason in capsys.readouterr().err
    assert job.list_output_files() == ["model.checkpoint.old1.json", "model.json"]
    assert (job.directory / "out/model.checkpoint.old1.json").read_bytes() == checkpoint_bytes


def test_corrupt_checkpoints_are_renamed_to_distinct_backups(job):
    job.train_and_stop()
    valid_bytes = job.checkpoint.read_bytes()
    for corrupt_bytes in (valid_bytes[: len(valid_bytes) // 2], b"", b"[]"):
        job.checkpoint.write_bytes(corrupt_bytes)
        assert job.train() == job.train_reference()
    backup_names = [f"model.checkpoint.old{number}.json" for number in (1, 2, 3)]
    assert job.list_output_files() == [*backup_names, "model.json"]


def test_continue_gives_the_bytes_of_one_longer_run_also_after_a_stop(job):
    override = make_valid_file_override(job)
    job.train(override, "model.rounds=5")
    job.train_and_stop(override, "--continue", rounds=2)
    assert mpigbdt.load(job.output).rounds == 5
    assert job.launch(override, "--continue", ranks=2).stderr.count("after round 7") == 1
    assert job.output.read_bytes() == job.train_reference(override) == job.train(override, "--continue")


@pytest.mark.parametrize(("make_override", "expected_reason"), INCOMPATIBLE_OVERRIDES)
def test_continue_rejects_an_incompatible_model(job, make_override, expected_reason):
    finished_bytes = job.train()
    with pytest.raises(InputError, match=f"cannot continue .*{expected_reason}"):
        job.train("--continue", make_override(job))
    assert job.output.read_bytes() == finished_bytes


@pytest.mark.parametrize(
    "overrides", [["model.rounds=auto"], ["model.early_stopping_rounds=3", "data.valid_fraction=0.2"]]
)
def test_continue_rejects_a_model_whose_rounds_were_chosen_by_validation(job, overrides):
    job.train(*overrides)
    with pytest.raises(InputError, match="decided its length"):
        job.train("--continue", *overrides, "model.rounds=500")


def test_continue_rejects_a_missing_model(job):
    with pytest.raises(InputError, match="no such model"):
        job.train("--continue")


@pytest.mark.parametrize("flags", [[], ["--continue"]])
def test_increasing_rounds_keeps_and_logs_the_automatic_learning_rate(job, flags, capsys):
    run_first_job = job.train if flags else job.train_and_stop
    run_first_job("model.learning_rate=auto", "model.rounds=25")
    document = json.loads(job.train("model.learning_rate=auto", "model.rounds=50", *flags))
    assert document["settings"]["learning_rate"] == document["chosen"]["learning_rate"] == 0.4
    assert capsys.readouterr().err.count("Keeping learning_rate 0.4") == 1
    expected_document = json.loads(job.train_reference("model.learning_rate=0.4", "model.rounds=50"))
    assert document["trees"] == expected_document["trees"]


def test_continue_scores_a_hist_model_whose_thresholds_are_not_bin_edges(job):
    overrides = ("model.method=hist", "model.max_bins=4")
    document = json.loads(job.train(*overrides, "model.rounds=4"))
    for tree in document["trees"]:
        tree["threshold"] = [threshold + 0.4321 for threshold in tree["threshold"]]
    document["trees"][0]["threshold"][0] = 1e30
    job.output.write_text(json.dumps(document))
    job.train(*overrides, "--continue")
    model = mpigbdt.load(job.output)
    frame = pd.read_csv(job.directory / "rows.csv")
    for round_count in (5, 12):
        expected_mse = ((model.first_rounds(round_count).predict(frame) - frame.y) ** 2).mean()
        assert model.history["train"]["mse"][round_count - 1] == pytest.approx(expected_mse, rel=1e-9)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.rounds=3"],
        [
            "model.rounds=auto",
            "model.early_stopping_rounds=1",
            "model.learning_rate=1",
            "model.derive=none",
            "model.method=exact",
            "data.valid_fraction=0.2",
        ],
    ],
)
def test_cv_stopped_after_every_round_gives_the_uninterrupted_metrics(job, overrides, capsys):
    command = ["cv", str(job.config), "--folds", "3", "--json", *overrides]
    run_command(command, Communicator())
    expected_output = capsys.readouterr().out
    stop_count = 0
    while stop_count < MAX_STOP_COUNT:
        with suppress(Stopped):
            run_command([*command, "run.time_limit=0"], Communicator())
            break
        assert job.list_output_files() == ["model.cv.checkpoint.json"]
        stop_count += 1
    assert 6 <= stop_count < MAX_STOP_COUNT
    assert capsys.readouterr().out == expected_output
    assert job.list_output_files() == []


def test_later_folds_run_all_trials_after_a_stop_in_a_refit(job, monkeypatch, capsys):
    command = ["cv", str(job.config), "--folds", "2", "model.rounds=auto", "model.learning_rate=1"]
    run_command(command, Communicator())
    expected_output = capsys.readouterr().out
    write_state = CheckpointStore.write_state

    def write_and_interrupt_refit(store, state):
        if "rounds" in state.model.chosen:
            write_state(store, state)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointStore, "write_state", write_and_interrupt_refit)
        run_command([*command, "run.checkpoint_every=0"], Communicator())
    run_command(command, Communicator())
    captured = capsys.readouterr()
    assert captured.out == expected_output
    assert "random_thresholds" in captured.err.partition("Resuming")[2]


@pytest.mark.slow
def test_cv_stops_on_a_signal_and_resumes_on_another_rank_count(job, capsys):
    command = ["cv", str(job.config), "--folds", "3", "--json"]
    # Rank 1 receives the signal before its first call of `add_round` after 16 rounds.
    fault = ("SIGUSR1", 1, 16, "mpigbdt.boosting.booster.Booster.add_round", 1)
    stopped_process = launch.run_python("-m", "tests.support.fault_injection", *fault, *command, ranks=2)
    assert stopped_process.returncode == STOPPED_EXIT_STATUS
    job.train()  # It must not modify the checkpoint of `cv`.
    resumed_process = launch.run_mpigbdt(*command, ranks=3)
    assert "after round 5" in resumed_process.stderr
    assert "Fold 1" not in resumed_process.stderr
    run_command(command, Communicator())
    assert resumed_process.stdout == capsys.readouterr().out


@pytest.mark.parametrize("changed_arguments", [["--folds", "4"], ["model.rounds=13"]])
def test_cv_does_not_resume_with_other_folds_or_rounds(job, changed_arguments, capsys):
    with pytest.raises(Stopped):
        run_command(["cv", str(job.config), "run.time_limit=0"], Communicator())
    run_command(["cv", str(job.config), *changed_arguments], Communicator())
    assert "starting afresh" in capsys.readouterr().err
