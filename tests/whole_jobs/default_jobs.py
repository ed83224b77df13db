"""Run `train`, `cv` and `tune` without model settings, and write their results to a directory.

[mpirun -n RANKS] python -m tests.whole_jobs.default_jobs OUTPUT_DIRECTORY THREADS COMMAND...
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import mpigbdt
from mpigbdt.selection import defaults, derivation
from tests.whole_jobs.execution import exit_after_timeout, lower_parallel_thresholds
from tests.whole_jobs.ranks import Ranks

ROW_COUNT = 2100  # From 1,000 training rows, a fit is validated on one holdout instead of five.
FOLD_COUNT = 2
TRIAL_COUNT = 2
TIMEOUT = 400  # Seconds.
# A round on the table takes 8 operations per row, and over 16 with derived features. So the fits of one
# job differ in their number of workers, and the largest have all threads.
OPERATIONS_FOR_ALL_THREADS = 16 * ROW_COUNT


def make_table():
    """Return a table for the trials of derived features, whose noise keeps the fits short."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "c"])
    table["store"] = [f"store {number}" for number in rng.integers(0, 40, ROW_COUNT)]
    table["y"] = 0.4 * (table["a"] > table["b"]) + rng.normal(size=ROW_COUNT)
    return table


@contextmanager
def shorten_fits():
    """Run every fit of a default job with fewer rounds, which are slow on oversubscribed cores."""
    with (
        patch.object(defaults, "choose_early_stopping_rounds", lambda learning_rate: 2),
        patch.dict(defaults._LEARNING_RATE_BY_MIN_ROWS, {0: 0.3}),
        patch.dict(derivation._PILOT_SETTINGS, rounds=2),
    ):
        yield


def run_command(command, output_path, thread_count, ranks):
    """Run `command`, and write its model or its cross-validation result to `output_path`."""
    config = {
        "data": {"train": make_table(), "target": "y"},
        "run": {"threads": thread_count},
        "output": str(output_path),
    }
    match command:
        case "train":
            mpigbdt.train(config)
        case "tune":
            mpigbdt.tune(config, trials=TRIAL_COUNT)
        case "cv":
            result = mpigbdt.cv(config, folds=FOLD_COUNT)
            if ranks.is_root:
                output_path.write_text(json.dumps([result.folds, result.rounds, result.predictions.tolist()]))


def main(output_directory, thread_count, *commands):
    ranks = Ranks()
    min_operations_per_worker = OPERATIONS_FOR_ALL_THREADS // (int(thread_count) * ranks.size)
    with exit_after_timeout(TIMEOUT), lower_parallel_thresholds(min_operations_per_worker), shorten_fits():
        for command in commands:
            run_command(command, Path(output_directory, f"{command}.json"), int(thread_count), ranks)


if __name__ == "__main__":
    main(*sys.argv[1:])
