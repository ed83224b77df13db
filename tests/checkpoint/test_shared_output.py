"""Jobs that share one output path, as the tasks of a job array do by default."""

import os
from contextlib import suppress

import pytest

from mpigbdt import Stopped
from mpigbdt.boosting.state import TrainingState
from mpigbdt.checkpoint import store as store_module
from mpigbdt.checkpoint.store import CheckpointStore
from mpigbdt.config import Config, DataSettings
from tests.support import launch
from tests.support.array_training import fit_model

# Each element has the overrides of one task.
SEED_TASKS = [("model.rounds=3", f"model.seed={seed}") for seed in range(3)]
ROUND_COUNT_TASKS = [("model.learning_rate=auto", f"model.rounds={rounds}") for rounds in (21, 22)]
MAX_RUNS_PER_TASK = 23


def read_output_files(job):
    """Return the bytes of every file in the output directory of `job`, sorted."""
    return sorted(path.read_bytes() for path in job.output.parent.iterdir())


def train_references(job, tasks):
    """Return the bytes of the uninterrupted model of each of `tasks`, sorted."""
    return sorted(job.train_reference(*overrides) for overrides in tasks)


@pytest.mark.parametrize(
    ("tasks", "index_variable"),
    [(SEED_TASKS, "UNRELATED"), (SEED_TASKS, "PBS_ARRAY_INDEX"), (ROUND_COUNT_TASKS, "SLURM_ARRAY_TASK_ID")],
)
def test_interleaved_tasks_all_finish_and_keep_their_models(job, tasks, index_variable, monkeypatch, capsys):
    expected_files = train_references(job, tasks)
    pending_tasks = dict(enumerate(tasks))
    for _ in range(MAX_RUNS_PER_TASK):
        for task_index, overrides in list(pending_tasks.items()):
            monkeypatch.setenv(index_variable, str(task_index))
            with suppress(Stopped):
                job.train(*overrides, "run.time_limit=0")
                del pending_tasks[task_index]
    assert pending_tasks == {}
    assert read_output_files(job) == expected_files
    assert capsys.readouterr().err.count("Its model is kept as model.old") == len(tasks) - 1


def test_array_task_keeps_the_model_of_a_task_that_finished_before_it_began(job, monkeypatch):
    expected_files = train_references(job, SEED_TASKS)
    for task_index in (0, 1, 2, 2):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task_index))
        job.train(*SEED_TASKS[task_index])
    assert read_output_files(job) == expected_files


def test_single_job_replaces_the_model_that_existed_when_it_began(job, monkeypatch):
    monkeypatch.setenv("LSB_JOBINDEX", "0")
    job.train("model.seed=1")
    job.train_and_stop()
    assert job.list_output_files() == ["model.checkpoint.json", "model.json"]
    job.train()
    assert read_output_files(job) == [job.train_reference()]


def test_concurrent_jobs_both_keep_their_models(job):
    tasks = [("model.rounds=80", f"model.seed={seed}") for seed in (1, 2)]
    for overrides in tasks:
        job.train_and_stop(*overrides, rounds=1)
    command = ("-m", "mpigbdt", "train", job.config, "run.checkpoint_every=0")
    processes = [launch.start_python(*command, *overrides) for overrides in tasks]
    results = [launch.wait_for_process(process) for process in processes]
    assert [result.returncode for result in results] == [0, 0], [result.stderr for result in results]
    assert read_output_files(job) == train_references(job, tasks)


@pytest.fixture
def config(tmp_path):
    """A config whose output is in an empty directory."""
    return Config(data=DataSettings(train=["unused"], target="y"), output=tmp_path / "model.json")


@pytest.fixture
def models():
    """Two models that differ in their seed."""
    return [fit_model([[0.0], [1.0]], [0, 1], seed=seed) for seed in (1, 2)]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_jobs_that_began_together_write_different_checkpoints(config, models, has_hard_links, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", raise_permission_error)
    stores_and_models = [(CheckpointStore(config), model) for model in models]
    assert [store.read_state(model) for store, model in stores_and_models] == [None, None]
    for store, model in stores_and_models * 2:
        store.write_state(TrainingState(model))
    assert len(list(config.output.parent.iterdir())) == 2
    assert [CheckpointStore(config).read_state(model).model.settings.seed for model in models] == [1, 2]


@pytest.mark.parametrize("function_name", ["read_document", "find_incompatibility"])
def test_checkpoint_deleted_during_reading_counts_as_missing(config, models, monkeypatch, function_name):
    CheckpointStore(config).write_state(TrainingState(models[0]))
    store = CheckpointStore(config)
    original_function = getattr(store_module, function_name)

    def delete_and_call(*arguments):
        store.path.unlink(missing_ok=True)
        return original_function(*arguments)

    monkeypatch.setattr(store_module, function_name, delete_and_call)
    assert store.read_state(models[1]) is None
    assert list(config.output.parent.iterdir()) == []
