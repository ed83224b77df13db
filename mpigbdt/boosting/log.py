"""Callbacks that report each round: the records of `run.log`, and the progress on stderr."""

import errno
import fcntl
import json
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from mpigbdt.boosting.booster import Booster, Callback
from mpigbdt.boosting.state import Curves
from mpigbdt.boosting.stopping import EarlyStoppingCallback
from mpigbdt.messages import log_message
from mpigbdt.progress import Progress
from mpigbdt.timing import clock

_NANOSECONDS_PER_SECOND = 1e9
_fit_name_parts: ContextVar[tuple[str, ...]] = ContextVar("fit_name_parts", default=())


@contextmanager
def name_fit(name: str) -> Iterator[None]:
    """Append `name` to the `fit` field of the rounds that the calling thread logs in this block."""
    with _fit_name_parts.set((*_fit_name_parts.get(), name)):
        yield


class RoundLogCallback(Callback, threading.local):
    """Appends one line of JSON for each round to a file. Each group of workers logs its own rounds."""

    def __init__(self, log_path: Path | None) -> None:
        """Log to `log_path`. If it is None, the callback does nothing."""
        self._log_path = log_path
        self._round_start_counters = clock.read_counters()
        self._has_warned = False

    def before_round(self, booster: Booster) -> None:
        """Start timing the round."""
        if self._log_path:
            self._round_start_counters = clock.read_counters()
            booster.stopwatch.is_enabled = True

    def after_round(self, booster: Booster) -> None:
        """Gather all ranks' timings, and append the record on the fit's first rank. This is collective."""
        if self._log_path is None:
            return
        *nanoseconds, bytes_sent = booster.comm.allgather_stacked(
            clock.read_counters() - self._round_start_counters
        ).T
        if not booster.comm.is_master:
            return
        wall_seconds, critical_path_seconds, _, wait_seconds, send_seconds = np.divide(
            nanoseconds, _NANOSECONDS_PER_SECOND
        )
        compute_seconds = wall_seconds - wait_seconds - send_seconds
        metrics = {
            split: {name: value if math.isfinite(value) else None for name, value in values.items()}
            for split, values in booster.get_latest_metrics().items()
        }
        record = {
            "fit": ", ".join(_fit_name_parts.get()),
            "round": booster.rounds,
            **metrics,
            "seconds": wall_seconds[0],
            "critical_path_seconds": critical_path_seconds.max(),
            "compute_seconds": compute_seconds.mean(),
            "slowest_compute_seconds": compute_seconds.max(),
            "wait_seconds": wait_seconds.mean(),
            "send_seconds": send_seconds.mean(),
            "bytes_sent": int(bytes_sent.sum()),
            "phase_seconds": booster.stopwatch.seconds,
        }
        try:
            _append_line(self._log_path, json.dumps(record).encode() + b"\n")
        except OSError as error:
            if not self._has_warned:
                log_message(
                    f"warning: cannot write {self._log_path}: {error.strerror}. "
                    "Training continues, and run.log omits the rounds that cannot be written."
                )
            self._has_warned = True


def _append_line(path: Path, line: bytes) -> None:
    """Append `line` to the file at `path`. After a partial write, undo it and raise `OSError`."""
    with path.open("ab", buffering=0) as log_file:
        # Appending is not atomic on NFS, so groups on different hosts need the lock. Closing releases it.
        with suppress(OSError):  # The file system may have no locks.
            fcntl.flock(log_file, fcntl.LOCK_EX)
        written_size = log_file.write(line)
        if written_size < len(line):
            log_file.truncate(log_file.tell() - written_size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class ProgressCallback(Callback):
    """Shows the round number and its metrics on a progress display."""

    def __init__(self, progress: Progress, stopping: EarlyStoppingCallback) -> None:
        """Report to `progress`, which the caller opens and closes. `stopping` tracks the best round."""
        self._progress = progress
        self._stopping = stopping

    def after_round(self, booster: Booster) -> None:
        """Update the display. The metrics are formatted only if it is redrawn."""
        self._progress.update(booster.rounds, lambda: self._format_status(booster))

    def _format_status(self, booster: Booster) -> str:
        """Format the latest metrics and, with early stopping, when the fit ends unless they improve."""
        status = format_metrics(booster.get_latest_metrics())
        if not booster.keeps_best_round:
            return status
        stopping_rounds = self._stopping.get_stopping_rounds(booster)
        last_round = min(self._stopping.rounds_to_keep + stopping_rounds, booster.settings.rounds)
        return f"{status}; ends at {last_round:,} unless it improves"


def format_round(history: dict[str, Curves], round_number: int) -> str:
    """Format the metrics of a round for the log. `round_number` counts from 1, and 0 is the initial model."""
    if not round_number:
        return "no new round improves on model.init_model"
    return format_metrics(
        {
            split: {name: curve[round_number - 1] for name, curve in curves.items()}
            for split, curves in history.items()
        }
    )


def format_metrics(metrics_by_split: dict[str, dict[str, float]]) -> str:
    """Format metric values as one line, such as `train mse 1.5, valid mse 1.7 mae 1.1`."""
    return ", ".join(
        " ".join([split, *(f"{name} {value:.6g}" for name, value in metrics.items())])
        for split, metrics in metrics_by_split.items()
        if metrics
    )
