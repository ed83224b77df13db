"""A small training job on disk, for tests of checkpoints, signals and faults."""

import numpy as np
import pytest

from mpigbdt import Stopped
from mpigbdt.boosting.booster import Booster
from mpigbdt.cli.main import run_command
from mpigbdt.parallel.communicator import Communicator
from tests.support import launch

# Without `run.parallel`, so small a table would leave all ranks but one idle.
CONFIG = """
data: {train: rows.csv, target: y}
model: {rounds: 12, max_depth: 3, learning_rate: 0.3, row_sample: 0.7, feature_sample: 0.7}
run: {parallel: features}
output: out/model.json
"""
# This config leaves the rounds and the layout at `auto`, so the job runs trials.
AUTO_CONFIG = "{data: {train: rows.csv, target: y}, model: {learning_rate: 0.3}, output: out/model.json}"
ROW_COUNT = 400


def run_in_process(*arguments):
    """Run the mpigbdt command with `arguments` on one rank in this process."""
    run_command([*map(str, arguments)], Communicator())


def record_trained_rounds(monkeypatch):
    """Return a list that receives the number of each round that this process trains from now on."""
    round_numbers = []
    add_round = Booster.add_round

    def add_and_record_round(booster):
        add_round(booster)
        round_numbers.append(booster.rounds)

    monkeypatch.setattr(Booster, "add_round", add_and_record_round)
    return round_numbers


class TrainingJobFixture:
    """A job in its own directory, with sampling, a categorical column and missing values.

    `config`, `output` and `checkpoint` are the paths of its files.
    """

    def __init__(self, directory):
        self.directory = directory
        self.config = directory / "job.yaml"
        self.output = directory / "out/model.json"
        self.checkpoint = directory / "out/model.checkpoint.json"
        self.config.write_text(CONFIG)
        self.write_rows("rows.csv", seed=0)

    def write_rows(self, file_name, seed):
        """Write a random CSV table to `file_name` in the job's directory, and return its path."""
        rng = np.random.default_rng(seed)
        numeric_columns = rng.normal(size=(4, ROW_COUNT)).round(3)
        categories = rng.integers(5, size=ROW_COUNT)
        lines = [
            f"{a},{b if b < 1 else ''},{c},kind{category},{a * c + abs(b) + category % 2 + noise:.3f}\n"
            for a, b, c, noise, category in zip(*numeric_columns, categories, strict=True)
        ]
        path = self.directory / file_name
        path.write_text("a,b,c,kind,y\n" + "".join(lines))
        return path

    def list_output_files(self):
        """Return the sorted names of the files in the output directory."""
        return sorted(path.name for path in self.output.parent.iterdir())

    def train(self, *arguments):
        """Train in this process with the command-line `arguments`, and return the model's bytes."""
        run_in_process("train", self.config, *arguments)
        return self.output.read_bytes()

    def train_reference(self, *overrides):
        """Train without interruption to a separate output, and return the model's bytes."""
        reference_path = self.directory / "reference.json"
        run_in_process("train", self.config, *overrides, f"output={reference_path}")
        return reference_path.read_bytes()

    def train_and_stop(self, *arguments, rounds=3):
        """Train `rounds` more rounds, one per run, and leave the checkpoint."""
        for _ in range(rounds):
            with pytest.raises(Stopped):
                self.train(*arguments, "run.time_limit=0")

    def launch(self, *arguments, **options):
        """Train in a subprocess with the `options` of `start_python`, and return the CompletedProcess."""
        return launch.run_mpigbdt("train", self.config, *arguments, **options)

    def launch_with_fault(
        self, fault, *arguments, function, faulty_rank=0, after_rounds=0, call_number=1, **options
    ):
        """Train in a subprocess that injects `fault` as fault_injection.py describes, and return it."""
        fault_arguments = (fault, faulty_rank, after_rounds, function, call_number)
        command = ("-m", "tests.support.fault_injection", *fault_arguments, "train", self.config, *arguments)
        return launch.run_python(*command, timeout=60, **options)
