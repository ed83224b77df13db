"""Run one random job on many workers, with a stop and a resume, and compare it with one thread."""

import faulthandler
import signal
import sys
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import pytest

import mpigbdt
from mpigbdt.boosting.booster import Booster
from mpigbdt.parallel import team, threads
from tests.whole_jobs.job_inputs import build_data_settings, write_data_files


@contextmanager
def exit_after_timeout(seconds):
    """Print every thread's stack and exit the process if the block exceeds `seconds`.

    The timer is a thread without Python code, so it also fires while a kernel spins.
    """
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def lower_parallel_thresholds(min_operations_per_worker):
    """Patch the minimum operation count per worker, so that small tables use many. None is a no-op."""
    with ExitStack() as stack:
        if min_operations_per_worker:
            stack.enter_context(
                patch.object(threads, "_MIN_OPERATIONS_PER_WORKER", min_operations_per_worker)
            )
            stack.enter_context(patch.object(team, "_MIN_PARALLEL_OPERATIONS", min_operations_per_worker))
        yield


@dataclass
class RoundCounter:
    count: int = 0


@contextmanager
def count_rounds(signal_round=None):
    """Count this process's boosting rounds in all fits, and raise SIGUSR1 in round `signal_round`, from 1."""
    counter = RoundCounter()
    add_round = Booster.add_round

    def add_counted_round(booster):
        counter.count += 1
        if counter.count == signal_round:
            signal.raise_signal(signal.SIGUSR1)
        return add_round(booster)

    with patch.object(Booster, "add_round", add_counted_round):
        yield counter


def build_config(job, directory, data_format, output_directory_name, **run_settings):
    """Return the config that trains `job` from `data_format` to `output_directory_name`/model.json."""
    model_settings = dict(job.model_settings)
    if job.init_model_rounds and not job.expected_error:
        model_settings["init_model"] = str(directory / "initial" / "model.json")
    return {
        "data": build_data_settings(job, directory, data_format),
        "model": model_settings,
        "run": run_settings,
        "output": str(directory / output_directory_name / "model.json"),
    }


def train_reference(job, directory, comm):
    """Write the job's inputs, train it on one thread of `comm`, and return the number of boosting rounds."""
    write_data_files(job, directory)
    if job.expected_error:
        return 0
    data_format = "memory" if job.data_format == "parquet" else job.data_format
    if job.init_model_rounds:
        config = build_config(job, directory, data_format, "initial", threads=1)
        del config["model"]["init_model"]
        config["model"] |= {"rounds": job.init_model_rounds, "early_stopping_rounds": None}
        mpigbdt.train(config, comm)
    with count_rounds() as counter:
        mpigbdt.train(build_config(job, directory, data_format, "reference", threads=1), comm)
    return counter.count


def train_with_stop(config, signal_round, must_stop):
    """Train `config`, with a stop signal in `signal_round` and then a resume, and return the model."""
    try:
        with count_rounds(signal_round):
            model = mpigbdt.train(config)
    except mpigbdt.Stopped:
        return mpigbdt.train(config)
    assert not must_stop, f"SIGUSR1 in round {signal_round} did not stop the job"
    return model


@contextmanager
def ignore_user_warnings():
    """Random tables cause many of the product's warnings. A RuntimeWarning is a fault, and so is raised."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        warnings.simplefilter("error", RuntimeWarning)
        yield


def check_job(job, directory, ranks):
    """Check every property of `job` in the empty `directory`. All of `ranks`, a Ranks, make this call."""
    with ignore_user_warnings():
        round_count = ranks.run_on_root(lambda: train_reference(job, directory, ranks.self_comm))
        run_settings = job.layout_settings if ranks.size > 1 else {}
        config = build_config(
            job, directory, job.data_format, "parallel", threads=job.thread_count, **run_settings
        )
        with lower_parallel_thresholds(job.min_operations_per_worker):
            if job.expected_error:
                with pytest.raises(mpigbdt.InputError, match=job.expected_error):
                    mpigbdt.train(config)
                return
            signal_round = 1 + int(job.stop_fraction * round_count)
            # Groups of ranks divide the rounds, so the root may not reach `signal_round`.
            must_stop = ranks.size == 1 and signal_round < round_count
            model = train_with_stop(config, signal_round if ranks.is_root else None, must_stop)
            ranks.run_on_root(lambda: check_outputs(job, model, directory))


def check_outputs(job, model, directory):
    """Compare the files of the parallel run with those of the reference run, and check its `model`."""
    # Importing LightGBM and onnxruntime takes seconds, and only rank 0 needs them.
    from tests.whole_jobs.model_checks import check_model

    model_path = directory / "parallel" / "model.json"
    # A checkpoint that the job did not accept would remain, under another name.
    assert list(model_path.parent.iterdir()) == [model_path]
    is_identical = model_path.read_bytes() == (directory / "reference" / "model.json").read_bytes()
    assert is_identical, "the model differs from that of one uninterrupted thread"
    check_model(job, model, model_path)
