"""Default `train`, `cv` and `tune` give the results of one thread on any number of threads and ranks."""

import pytest

from tests.support.launch import ROOT, run_python
from tests.whole_jobs.default_jobs import TIMEOUT
from tests.whole_jobs.random_jobs import THREAD_COUNTS

COMMANDS = ["train", "cv", "tune"]


def run_default_jobs(output_directory, commands, thread_count, rank_count=0):
    """Return the output of each of `commands`, by name. A `rank_count` of 0 means no launcher."""
    arguments = ["tests.whole_jobs.default_jobs", output_directory, thread_count, *commands]
    run = run_python("-m", *arguments, ranks=rank_count, cwd=ROOT, timeout=TIMEOUT + 60)
    assert run.returncode == 0, run.stderr[-6000:]
    return {command: (output_directory / f"{command}.json").read_bytes() for command in commands}


@pytest.fixture(scope="module")
def expected_outputs(tmp_path_factory):
    return run_default_jobs(tmp_path_factory.mktemp("one_thread"), COMMANDS, thread_count=1)


def test_default_train_on_four_threads(expected_outputs, tmp_path):
    assert run_default_jobs(tmp_path, ["train"], thread_count=4)["train"] == expected_outputs["train"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank_count", "thread_count"),
    [*((0, thread_count) for thread_count in THREAD_COUNTS), (3, 1), (3, 3), (8, 1), (8, 3)],
)
def test_default_jobs_match_one_thread(rank_count, thread_count, expected_outputs, tmp_path):
    outputs = run_default_jobs(tmp_path, COMMANDS, thread_count, rank_count)
    assert [command for command in COMMANDS if outputs[command] != expected_outputs[command]] == []
