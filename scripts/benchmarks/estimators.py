"""Compare the estimators with LightGBM's, on one thread: CPU time, memory, and prediction."""

import argparse
import gc
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from timeit import timeit
from typing import Any

import lightgbm
import numpy as np
import xgboost

import mpigbdt
from benchmarks import synthetic
from benchmarks.cases import CASES, MATCHED_SETTINGS
from benchmarks.job import CLASSIFICATION_OBJECTIVES
from benchmarks.table import convert_features, draw_test_mask
from benchmarks.worker import read_memory_kilobytes

_SIDES = ("lightgbm", "hist", "exact")
_LIGHTGBM_NAMES = {
    "rounds": "n_estimators",
    "min_samples_leaf": "min_child_samples",
    "l2": "reg_lambda",
    "max_bins": "max_bin",
}
_WARMUP_ROUNDS = 20
_WARMUP_ROW_COUNT = 5000
_PREDICTION_TRAIN_ROW_COUNT = 100_000


def build_estimator(side: str, is_classifier: bool, **overrides: Any) -> Any:
    """Return an unfitted single-threaded estimator of `side`, with MATCHED_SETTINGS and `overrides`."""
    settings = MATCHED_SETTINGS | overrides
    if side != "lightgbm":
        estimator_class = mpigbdt.Classifier if is_classifier else mpigbdt.Regressor
        return estimator_class(**settings, method=side, row_sample=1, feature_sample=1, threads=1)
    estimator_class = lightgbm.LGBMClassifier if is_classifier else lightgbm.LGBMRegressor
    parameters = {_LIGHTGBM_NAMES.get(key, key): value for key, value in settings.items()}
    return estimator_class(**parameters, num_leaves=2 ** settings["max_depth"], n_jobs=1, verbose=-1)


def time_case(case_name: str, data_directory: Path, repeat_count: int) -> str:
    """Time each side's fit on four fifths of the rows and prediction of the rest. Return a Markdown row."""
    case = CASES[case_name]
    features, target, _ = case.read_table(data_directory)
    features = convert_features(features)
    is_classifier = case.objective in CLASSIFICATION_OBJECTIVES
    is_test = draw_test_mask(np.random.default_rng(0), len(target))
    train_features = features[~is_test]
    train_target = target[~is_test]
    test_features = features[is_test]
    seconds_by_side: dict[str, list[float]] = {side: [] for side in _SIDES}
    for round_count in [_WARMUP_ROUNDS] + [MATCHED_SETTINGS["rounds"]] * repeat_count:
        for side in _SIDES:
            start_time = time.process_time()
            estimator = build_estimator(side, is_classifier, rounds=round_count)
            estimator.fit(train_features, train_target).predict(test_features)
            seconds_by_side[side].append(time.process_time() - start_time)
    peer_seconds, *mpigbdt_seconds = (median(seconds[1:]) for seconds in seconds_by_side.values())
    cells = "".join(f" {seconds:.2f} ({peer_seconds / seconds:.2f}) |" for seconds in mpigbdt_seconds)
    row_count, column_count = train_features.shape
    return f"| `{case_name}` | {row_count:,} x {column_count:,} | {peer_seconds:.2f} |{cells}"


def measure_fit_megabytes(side: str, row_count: int) -> float:
    """Return the peak growth of the resident set during a fit on 50 float32 columns, after a warm-up."""
    matrix = np.random.default_rng(0).standard_normal((row_count, 50), np.float32)
    target = matrix[:, 0] * matrix[:, 1] + matrix[:, 2:9].sum(axis=1)
    warmup_rows = slice(_WARMUP_ROW_COUNT)
    build_estimator(side, is_classifier=False, rounds=2).fit(matrix[warmup_rows], target[warmup_rows])
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
    initial_kilobytes = read_memory_kilobytes("VmRSS")
    build_estimator(side, is_classifier=False, rounds=10).fit(matrix, target)
    return (read_memory_kilobytes("VmHWM") - initial_kilobytes) / 1e3


def measure_prediction_speedup(row_count: int, repeat_count: int) -> float:
    """Return the speedup over XGBoost's `inplace_predict`, for rows of `tall` and 100 trees of depth 8."""
    matrix, target, _ = synthetic.make_tall_table(max(row_count, _PREDICTION_TRAIN_ROW_COUNT))
    train_data = (matrix[:_PREDICTION_TRAIN_ROW_COUNT], target[:_PREDICTION_TRAIN_ROW_COUNT])
    settings = {"max_depth": 8, "learning_rate": 0.1}
    estimator = build_estimator("hist", is_classifier=True, rounds=100, min_samples_leaf=1, **settings)
    model = estimator.fit(*train_data).model_
    peer_parameters = settings | {"objective": "binary:logistic", "nthread": 1}
    peer_model = xgboost.train(peer_parameters, xgboost.DMatrix(*train_data), num_boost_round=100)
    predictors = [
        partial(peer_model.inplace_predict, matrix[:row_count]),
        partial(model.predict, matrix[:row_count], threads=1),
    ]
    call_count = 1 + 1000 // row_count
    seconds = [
        [timeit(predict, timer=time.process_time, number=call_count) for predict in predictors]
        for _ in range(repeat_count)
    ]
    peer_seconds, mpigbdt_seconds = np.median(seconds, axis=0)
    return float(peer_seconds / mpigbdt_seconds)


def main() -> None:
    """Run and print the measurements that the command line requests."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="real data sets to time")
    parser.add_argument("--data", type=Path, default=Path(), help="the directory of the real data sets")
    parser.add_argument("--repeats", type=int, default=3, help="runs whose median is reported (3)")
    parser.add_argument("--memory", type=int, metavar="ROWS", help="fit a float32 array of 50 columns")
    parser.add_argument(
        "--predict", type=int, nargs="+", default=[], metavar="ROWS", help="compare prediction with XGBoost's"
    )
    arguments = parser.parse_args()
    for case_name in arguments.cases:
        print(time_case(case_name, arguments.data, arguments.repeats), flush=True)
    for row_count in arguments.predict:
        speedup = measure_prediction_speedup(row_count, arguments.repeats)
        print(f"{row_count:,} rows: speedup {speedup:.1f} over XGBoost")
    if arguments.memory:
        for side in _SIDES:
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                megabytes = executor.submit(measure_fit_megabytes, side, arguments.memory).result()
            print(f"{side}: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
