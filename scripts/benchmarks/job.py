"""One run of one side on one case. A side is a peer library, or a configuration of mpigbdt."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]  # Importing the package's alias would add to the peers' measured memory.

CLASSIFICATION_OBJECTIVES = ("logistic", "softmax")
# A method or the preset `fast`, an optional layout, and then `threads` or a rank count.
# The default is one rank per core.
MPIGBDT_SIDE_PATTERN = re.compile(
    r"(?P<method>exact|hist|fast)(\+(?P<layout>rows|features))?(\+((?P<ranks>\d+)|(?P<threads>threads)))?"
)
_MIN_PROBABILITY = 1e-15


class TrainingResult(NamedTuple):
    """The number of timed rounds, their total duration, and a function that predicts the test rows."""

    round_count: int
    seconds: float
    predict_test_rows: Callable[[], Array] | None  # None if another method grew some of the trees.


@dataclass(frozen=True)
class Job:
    """A side, its settings, and the directory of the case's training and test files."""

    side: str
    core_count: int
    objective: str
    settings: dict[str, Any]  # Empty for the side's defaults.
    case_directory: Path

    @property
    def is_sparse(self) -> bool:
        """Whether the case's features are stored as a sparse matrix."""
        return (self.case_directory / "train.svm").exists()

    def read_clock(self) -> float:
        """Return seconds of CPU time on one core, which other processes affect less, or else of wall time."""
        return time.process_time() if self.core_count == 1 else time.perf_counter()

    def read_labels(self, split: str) -> tuple[Array, Array | None]:
        """Return the targets and the optional weights of `split`, which is "train" or "test"."""
        with np.load(self.case_directory / f"{split}-labels.npz") as file:
            return file["target"], file.get("weight")

    def compute_test_loss(self, predictions: Array) -> tuple[str, float]:
        """Return the name and value of the loss of `predictions`, without the code of any side."""
        target, weight = self.read_labels("test")
        predictions = predictions.astype(float)
        if self.objective == "squared_error":
            return "RMSE", float(np.average((target - predictions) ** 2, weights=weight) ** 0.5)
        if self.objective == "poisson":
            log_ratios = np.log(np.where(target > 0, target / predictions, 1))
            half_deviances = target * log_ratios - target + predictions
            return "deviance", float(2 * np.average(half_deviances, weights=weight))
        if predictions.ndim == 1:
            predictions = np.column_stack([1 - predictions, predictions])
        target_probabilities = predictions[np.arange(len(target)), target].clip(_MIN_PROBABILITY)
        return "log loss", float(-np.log(target_probabilities).mean())
