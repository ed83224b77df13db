"""Train and predict with mpigbdt for a benchmark job."""

import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

from benchmarks.job import MPIGBDT_SIDE_PATTERN, Array, Job, TrainingResult
from mpigbdt.boosting.booster import Booster, Callback
from mpigbdt.boosting.state import TrainingState
from mpigbdt.jobs.binning import bin_tables
from mpigbdt.jobs.config_loading import load_config
from mpigbdt.jobs.input_files import InputFiles
from mpigbdt.jobs.predict import PredictionColumns, write_predictions
from mpigbdt.jobs.train import load_job
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.launch import create_communicator, resolve_thread_count
from mpigbdt.parallel.process import prepare_process
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.selection.trainer import Trainer

_PEER_EQUIVALENT_SETTINGS = {"row_sample": 1.0, "feature_sample": 1.0, "multi_output": "separate"}


class _RoundTimer(Callback):
    """Counts the rounds of all fits, and the time from the start of the first to the end of the last."""

    def __init__(self, job: Job) -> None:
        self._read_clock = job.read_clock
        self._start_time = 0.0
        self.round_count = 0
        self.seconds = 0.0

    def before_round(self, booster: Booster) -> None:
        if self.round_count == 0:
            self._start_time = self._read_clock()

    def after_round(self, booster: Booster) -> None:
        self.round_count += 1
        self.seconds = self._read_clock() - self._start_time


def build_config(job: Job) -> dict[str, Any]:
    """Return the mpigbdt config that trains `job`."""
    side_match = MPIGBDT_SIDE_PATTERN.fullmatch(job.side)
    assert side_match
    if job.is_sparse:
        data_settings = {"train": str(job.case_directory / "train.svm"), "target": 0, "first_index": 1}
    else:
        data_settings = {"train": str(job.case_directory / "train.parquet"), "target": "target"}
    _, weight = job.read_labels("train")
    if weight is not None:
        data_settings["weight"] = "weight"
    model_settings = _PEER_EQUIVALENT_SETTINGS | job.settings if job.settings else {}
    model_settings["objective"] = job.objective
    if side_match["method"] == "fast":
        model_settings["preset"] = "fast"
    # The default method is exact, and it allows random thresholds only while it is unset.
    elif job.settings or side_match["method"] != "exact":
        model_settings["method"] = side_match["method"]
    return {
        "data": data_settings,
        "model": model_settings,
        "run": {"parallel": side_match["layout"] or "auto"},
    }


def train_mpigbdt(job: Job) -> TrainingResult:
    """Train `job` and time its rounds. This is collective, and all ranks but the master then exit."""
    prepare_process()  # The command does this too.
    config = load_config(build_config(job))
    with closing(create_communicator(None)) as comm, comm.propagate_errors():
        pool = ThreadPool(resolve_thread_count(None, comm))
        timer = _RoundTimer(job)
        tables, initial_model = load_job(config, comm, pool)
        dataset = bin_tables(tables, initial_model, config, comm, pool)
        # The first rounds of a process also load the kernels.
        warmup_model = replace(
            initial_model, settings=initial_model.settings.model_copy(update={"rounds": 2})
        )
        Trainer(dataset, None).train(TrainingState(warmup_model), dataset.make_full_subset())
        model = Trainer(dataset, None, [timer]).train(
            TrainingState(initial_model), dataset.make_full_subset()
        )
        is_master = comm.is_master
    if not is_master:
        sys.exit()
    return TrainingResult(timer.round_count, timer.seconds, partial(predict_test_rows, model, job))


def predict_test_rows(model: Model, job: Job) -> Array:
    """Return the predictions of `model` for the test rows of `job`."""
    if not job.is_sparse:
        return model.predict(pyarrow.parquet.read_table(job.case_directory / "test.parquet"))
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory, "output.parquet")
        input_files = InputFiles([str(job.case_directory / "test.svm")], [], None, Communicator())
        write_predictions(PredictionColumns(model, False, False, []), input_files, output_path, False)
        table = pyarrow.parquet.read_table(output_path)
    return np.column_stack([table[f"probability_{name}"] for name in model.classes])
