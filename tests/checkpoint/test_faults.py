"""Killed processes, full disks and divergence."""

import json
import random
import resource

import pytest

import mpigbdt
from tests.support import launch
from tests.support.training_job import AUTO_CONFIG, record_trained_rounds, run_in_process

ALLREDUCE = "mpigbdt.parallel.mpi.MpiCommunicator.allreduce"
SERIALIZE = "orjson.dumps"
FSYNC = "os.fsync"  # A write calls it for the file, before the rename, and then for its directory.
SAVE_MODEL = "mpigbdt.jobs.train.save_model"
MAX_CALL_NUMBERS = {ALLREDUCE: 2, SERIALIZE: 26, FSYNC: 2}

SCENARIOS = [
    ["model.rounds=auto"],
    ["model.rounds=auto", "model.early_stopping_rounds=6", "model.method=hist"],
    ["model.rounds=500", "data.valid_fraction=0.25", "model.early_stopping_rounds=15"],
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(SCENARIOS)))
def test_repeatedly_killed_job_gives_the_same_model(job, seed):
    overrides = SCENARIOS[seed]
    rng = random.Random(seed)
    expected = job.train_reference(*overrides)
    history = json.loads(expected)["history"]
    total_rounds = sum(len(history[split]["mse"]) for split in ("holdout", "train") if split in history)
    functions = [ALLREDUCE, ALLREDUCE, ALLREDUCE, SERIALIZE, FSYNC]
    rounds_per_run = (total_rounds - 2) // len(functions)
    rng.shuffle(functions)
    for run_index, function in enumerate(functions):
        rank_count = 2 + run_index % 2
        process = job.launch_with_fault(
            "SIGKILL",
            *overrides,
            "run.checkpoint_every=0",
            f"run.parallel={rng.choice(['features', 'rows'])}",
            f"run.team_size={rng.randint(1, 3)}",
            ranks=rank_count,
            faulty_rank=rng.randrange(rank_count) if function == ALLREDUCE else 0,
            after_rounds=max(2, rounds_per_run - rng.randint(0, 1)),
            function=function,
            call_number=rng.randint(1, MAX_CALL_NUMBERS[function]),
        )
        assert process.returncode not in (0, 1, 2, 75), process.stderr
        assert ("Resuming" in process.stderr) == (run_index > 0), process.stderr
        assert mpigbdt.load(job.checkpoint).rounds > 0
        assert not job.output.exists()
    assert job.train(*overrides) == expected
    assert job.list_output_files() == ["model.json"]


def test_kill_while_the_model_is_written_keeps_the_previous_model(job):
    previous_model = job.train("model.seed=1")
    process = job.launch_with_fault(
        "SIGKILL", "run.checkpoint_every=0", after_rounds=12, function=FSYNC, call_number=3
    )
    assert process.returncode == -9
    assert job.output.read_bytes() == previous_model
    assert job.train() == job.train_reference()
    assert job.list_output_files() == ["model.json"]


@pytest.mark.parametrize(
    ("overrides", "function", "failing_file"),
    [
        (["run.time_limit=0"], ALLREDUCE, "model.checkpoint.json"),
        ([], SAVE_MODEL, "model.json"),
    ],
)
def test_full_disk_is_one_error_and_loses_nothing(job, overrides, function, failing_file):
    previous_model = job.train("model.seed=1")
    job.train_and_stop()
    previous_checkpoint = job.checkpoint.read_bytes()
    process = job.launch_with_fault("DISK_FULL", *overrides, ranks=2, after_rounds=1, function=function)
    assert process.returncode == 1
    assert process.stderr.count(f"error: cannot write {job.output.parent / failing_file}: ") == 1
    assert "Traceback" not in process.stderr
    assert (job.output.read_bytes(), job.checkpoint.read_bytes()) == (previous_model, previous_checkpoint)
    assert job.list_output_files() == ["model.checkpoint.json", "model.json"]
    assert job.train() == job.train_reference()


def test_unwritable_model_is_kept_as_a_checkpoint(job, monkeypatch, capsys):
    def raise_write_error(*_, **__):
        raise mpigbdt.MpigbdtError(f"cannot write {job.output}")

    with monkeypatch.context() as patch, pytest.raises(mpigbdt.MpigbdtError, match="cannot write"):
        patch.setattr(SAVE_MODEL, raise_write_error)
        job.train()
    assert job.train() == job.train_reference()
    assert "after round 12" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "options", "output_flag", "extension"),
    [
        ("tune", ("--trials", "2", "model.derive=none"), "output=", "json"),
        ("cv", ("--folds", "2"), "--output=", "csv"),
    ],
    ids=["tune", "cv"],
)
def test_unwritable_output_leaves_a_checkpoint(job, monkeypatch, command, options, output_flag, extension):
    checkpoint_path = job.directory / "saved.json"
    arguments = (command, job.config, *options, f"run.checkpoint={checkpoint_path}")
    with pytest.raises(mpigbdt.MpigbdtError, match="/dev/full"):
        run_in_process(*arguments, f"{output_flag}/dev/full")
    assert checkpoint_path.exists()

    trained_rounds = record_trained_rounds(monkeypatch)
    resumed_path = job.directory / f"resumed.{extension}"
    run_in_process(*arguments, f"{output_flag}{resumed_path}")
    assert not trained_rounds
    assert not checkpoint_path.exists()

    reference_path = job.directory / f"reference.{extension}"
    run_in_process(*arguments, f"{output_flag}{reference_path}")
    assert resumed_path.read_bytes() == reference_path.read_bytes()


@pytest.mark.usefixtures("short_pilots")
def test_tune_resumes_a_trial_that_has_more_rounds_than_the_config(job, capsys):
    job.config.write_text(AUTO_CONFIG)
    for _ in range(4):
        with pytest.raises(mpigbdt.Stopped) as error_info:
            run_in_process("tune", job.config, "--trials", "1", "model.rounds=2", "run.time_limit=0")
    assert "after round 4" in str(error_info.value)
    assert "afresh" not in capsys.readouterr().err


def test_unwritable_checkpoint_is_rejected_before_loading(job):
    checkpoint_path = job.directory / "locked/saved.json"
    checkpoint_path.parent.mkdir(mode=0o555)
    process = job.launch(f"run.checkpoint={checkpoint_path}", prefix=launch.UNPRIVILEGED)
    assert process.returncode == 2
    assert process.stderr == f"error: cannot write {checkpoint_path}: Permission denied\n"


def test_full_disk_under_periodic_checkpoints_is_one_warning(job, monkeypatch, capsys):
    def raise_disk_full(*_, **__):
        raise mpigbdt.MpigbdtError(f"cannot write {job.checkpoint}: No space left on device")

    monkeypatch.setattr("mpigbdt.checkpoint.store.write_model", raise_disk_full)
    assert job.train("run.checkpoint_every=0") == job.train_reference()
    assert capsys.readouterr().err.count(f"warning: cannot write {job.checkpoint}: No space") == 1


def test_full_disk_under_the_log_is_one_warning(job, capsys):
    assert job.train("run.log=/dev/full") == job.train_reference()
    assert capsys.readouterr().err.count("warning: cannot write /dev/full: No space") == 1


def test_log_that_fills_the_disk_ends_with_a_complete_line(job):
    expected = job.train_reference()
    max_file_bytes = 2**20
    log_path = job.directory / "log.jsonl"
    log_path.write_text("\n" * (max_file_bytes - 1000))
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, hard_limit))
    try:
        assert job.train(f"run.log={log_path}") == expected
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert [json.loads(line)["round"] for line in log_path.read_text().strip().splitlines()] in ([1], [1, 2])


def test_full_disk_under_stderr_does_not_fail_the_job(job):
    assert job.launch(prefix=("sh", "-c", 'exec "$@" 2>/dev/full', "sh")).returncode == 0
    assert job.output.read_bytes() == job.train_reference()


def test_diverged_run_keeps_a_checkpoint_and_the_previous_model(job):
    previous_model = job.train()
    with pytest.raises(mpigbdt.InputError, match="training diverged"):
        job.train("model.learning_rate=5")
    assert job.output.read_bytes() == previous_model
    assert mpigbdt.load(job.checkpoint).rounds == 12
