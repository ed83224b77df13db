"""Measure how soon sampling by gradient and LightGBM's GOSS reach the test loss of unsampled rounds."""

import argparse
import json
import time
from itertools import accumulate
from pathlib import Path

import lightgbm
import numpy as np

import mpigbdt
from benchmarks import synthetic
from benchmarks.job import Array
from benchmarks.table import Table

_TEST_ROW_COUNT = 200_000
_LOSS_TOLERANCE = 0.002
_SHARED_SETTINGS = {"learning_rate": 0.1, "max_depth": 8}
_DEFAULT_SIDES = ("hist:1:300", "hist:0.3:300", "lightgbm:0.3:300")
_GOSS_TOP_FRACTION = 2 / 3  # of the sample, as in LightGBM's defaults

# These lists [round] are the CPU seconds since the end of the first round, and the test loss.
type Curve = tuple[list[float], list[float]]


def compute_log_loss(target: Array, scores: Array) -> float:
    """Return the mean log loss of the log odds `scores` for the boolean `target`."""
    return float(np.logaddexp(0, np.where(target, -scores, scores)).mean())


def measure_mpigbdt(train: Table, test: Table, method: str, fraction: float, round_count: int) -> Curve:
    """Train with `method` on one thread, and return the curve."""
    end_times: list[float] = []
    estimator = mpigbdt.Classifier(
        **_SHARED_SETTINGS,
        rounds=round_count,
        method=method,
        sampling_method="gradient",
        row_sample=fraction,
        feature_sample=1,
        l2=1,
        min_child_weight=1,
        threads=1,
    )
    estimator.fit(train.features, train.target, callbacks=[lambda *_: end_times.append(time.process_time())])
    stages = estimator.model_.staged_predict(test.features, raw=True, threads=1)
    losses = [compute_log_loss(test.target, scores) for scores in stages]
    return [end_time - end_times[0] for end_time in end_times], losses


def measure_lightgbm(train: Table, test: Table, fraction: float, round_count: int) -> Curve:
    """Train with LightGBM's GOSS on one thread, and return the curve."""
    parameters = _SHARED_SETTINGS | {
        "objective": "binary",
        "data_sample_strategy": "goss",
        "top_rate": fraction * _GOSS_TOP_FRACTION,
        "other_rate": fraction * (1 - _GOSS_TOP_FRACTION),
        "num_leaves": 2 ** _SHARED_SETTINGS["max_depth"],
        "lambda_l2": 1,
        "min_hessian": 1,
        "min_data_in_leaf": 1,
        "metric": "None",
        "num_threads": 1,
        "verbose": -1,
    }
    booster = lightgbm.Booster(parameters, lightgbm.Dataset(train.features, train.target, params=parameters))
    end_times = []
    for _ in range(round_count):
        booster.update()
        end_times.append(time.process_time())
    tree_scores = (
        booster.predict(test.features, index, num_iteration=1, raw_score=True, num_threads=1)
        for index in range(round_count)
    )
    losses = [compute_log_loss(test.target, scores) for scores in accumulate(tree_scores)]
    return [end_time - end_times[0] for end_time in end_times], losses


def format_row(side: str, curve: Curve, baseline: Curve) -> str:
    """Return a Markdown row that says when `curve` is within the tolerance of the last loss of `baseline`."""
    seconds, losses = curve
    reaching_indices = np.flatnonzero(np.array(losses) <= baseline[1][-1] * (1 + _LOSS_TOLERANCE))
    totals = f"| `{side}` | {seconds[-1]:.1f} | {losses[-1]:.5f} |"
    if not len(reaching_indices):
        return f"{totals} never | | |"
    index = reaching_indices[0]
    return f"{totals} {index + 1} | {seconds[index]:.1f} | {seconds[index] / baseline[0][-1]:.2f} |"


def main() -> None:
    """Measure the sides that have no saved curve, and print the comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sides",
        nargs="*",
        default=_DEFAULT_SIDES,
        help="METHOD:ROW_FRACTION:ROUNDS, with hist, exact or lightgbm; the first is the baseline",
    )
    parser.add_argument("--rows", type=int, default=5_000_000, help="training rows of `tall` (5000000)")
    parser.add_argument("--output", type=Path, required=True, help="the directory of the saved curves")
    arguments = parser.parse_args()
    features, target, _ = synthetic.make_tall_table(arguments.rows + _TEST_ROW_COUNT)
    train = Table(features[: arguments.rows], target[: arguments.rows])
    test = Table(features[arguments.rows :], target[arguments.rows :])
    arguments.output.mkdir(parents=True, exist_ok=True)
    print("| Side | Seconds | Last loss | Rounds to the target | Seconds to it | Relative time |")
    print("|---|---|---|---|---|---|")
    curves = []
    for side in arguments.sides:
        name, fraction, round_count = side.split(":")
        path = arguments.output / f"{name}-{fraction}-{round_count}-{arguments.rows}.json"
        if not path.exists():
            if name == "lightgbm":
                curve = measure_lightgbm(train, test, float(fraction), int(round_count))
            else:
                curve = measure_mpigbdt(train, test, name, float(fraction), int(round_count))
            path.write_text(json.dumps(curve))
        curves.append(json.loads(path.read_text()))
        print(format_row(side, curves[-1], curves[0]), flush=True)


if __name__ == "__main__":
    main()
