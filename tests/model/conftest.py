import shutil

import pytest

import mpigbdt
from mpigbdt.cli.main import run_command
from mpigbdt.parallel.communicator import Communicator
from tests.support.sample_tables import write_samples


@pytest.fixture(scope="session")
def trained_directory(tmp_path_factory):
    """Return a directory with the sample tables and three models that are trained on them."""
    directory = tmp_path_factory.mktemp("trained")
    write_samples(directory)
    mpigbdt.train(directory / "houses.yaml")
    for target in ("churn", "plan"):
        data = {"train": str(directory / "churn.csv"), "target": target, "ignore": ["id"]}
        mpigbdt.train({"data": data, "model": {"rounds": 10}, "output": directory / f"{target}.json"})
    return directory


@pytest.fixture
def sample_directory(trained_directory, tmp_path, monkeypatch):
    """Change to a copy of the sample tables, houses.json, churn.json (binary) and plan.json (softmax)."""
    shutil.copytree(trained_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_cli(sample_directory, capsys):
    """Return a function that runs a command line in this process and returns its stdout."""

    def capture_stdout(command_line, *extra_arguments):
        capsys.readouterr()
        run_command([*command_line.split(), *extra_arguments], Communicator())
        return capsys.readouterr().out

    return capture_stdout
