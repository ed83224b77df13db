"""Compare multi-output and survival models with their peers, in CPU time on one thread."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
import yaml
from sklearn.metrics import mean_pinball_loss

import mpigbdt
from benchmarks.cases import CASES
from benchmarks.job import Array
from benchmarks.peers import REFIT_ROUND_FACTOR
from benchmarks.table import draw_test_mask
from mpigbdt.metrics.concordance import compute_concordance

type SideResults = Iterator[tuple[str, dict[str, float]]]  # Each side's name, with its measurements.

_TARGET_COUNTS = {"water_quality": 14, "yeast": 14, "scene": 6}  # The targets are the last columns.
_XGBOOST_LEARNING_RATE = 0.03
_XGBOOST_DEPTHS = (4, 7)
_PEER_MAX_ROUNDS = 5000
_PEER_EARLY_STOPPING_ROUNDS = 100
_VALIDATION_SEED = 1


def _time_call[Result](function: Callable[..., Result], *args: Any, **kwargs: Any) -> tuple[Result, float]:
    """Call `function`, and return its result and its CPU seconds."""
    start_time = time.process_time()
    result = function(*args, **kwargs)
    return result, time.process_time() - start_time


def _split_rows(frame: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a random four fifths of the rows of `frame`, and the remaining fifth."""
    is_test = draw_test_mask(np.random.default_rng(seed), len(frame))
    return frame[~is_test], frame[is_test]


def _normalise_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with column names and categorical types that every library accepts."""
    frame = frame.set_axis([f"x{index}" for index in range(frame.shape[1])], axis=1)
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude=["number", "bool"]), "category"))


def _read_case(case_name: str, data_directory: Path) -> pd.DataFrame:
    """Read a case as a frame whose target is the column y."""
    table = CASES[case_name].read_table(data_directory)
    return _normalise_columns(pd.DataFrame(table.features)).assign(y=table.target)


def _train_mpigbdt(
    frame: pd.DataFrame, data_settings: dict[str, Any], settings: dict[str, Any]
) -> tuple[Any, float]:
    """Train on `frame` in the working directory, and return the model and the CPU seconds."""
    frame.to_parquet("train.parquet", index=False)
    config = {"data": {"train": "train.parquet"} | data_settings, "model": settings, "run": {"threads": 1}}
    mpigbdt.train(config | {"model": settings | {"rounds": 2}}).predict(frame[:9])  # This loads the kernels.
    return _time_call(mpigbdt.train, config)


def _train_xgboost(
    frame: pd.DataFrame, build_matrix: Callable[[pd.DataFrame], Any], parameters: dict[str, Any]
) -> Any:
    """Select the depth and rounds on a fifth of `frame`, as `rounds: auto` does, then refit on all rows."""
    train, valid = map(build_matrix, _split_rows(frame, _VALIDATION_SEED))
    defaults = {"nthread": 1, "eta": _XGBOOST_LEARNING_RATE, "subsample": 0.9, "colsample_bynode": 0.5}
    parameters = defaults | parameters
    boosters = {
        depth: xgboost.train(
            parameters | {"max_depth": depth},
            train,
            _PEER_MAX_ROUNDS,
            evals=[(valid, "valid")],
            early_stopping_rounds=_PEER_EARLY_STOPPING_ROUNDS,
            verbose_eval=False,
        )
        for depth in _XGBOOST_DEPTHS
    }
    best_depth = min(boosters, key=lambda depth: boosters[depth].best_score)
    round_count = round(REFIT_ROUND_FACTOR * (boosters[best_depth].best_iteration + 1))
    return xgboost.train(parameters | {"max_depth": best_depth}, build_matrix(frame), round_count)


def measure_classes(name: str, data_directory: Path, seed: int, settings: dict[str, Any]) -> SideResults:
    """Yield the log loss, the times and the file size of a softmax model of the case `name`."""
    train, test = _split_rows(_read_case(name, data_directory).astype({"y": str}), seed)
    model, seconds = _train_mpigbdt(train, {"target": "y"}, {"objective": "softmax"} | settings)
    probabilities, prediction_seconds = _time_call(model.predict, test, threads=1)
    loss = -np.log(probabilities[np.arange(len(test)), test.y.map(model.classes.index)]).mean()
    measurements = {"loss": loss, "seconds": seconds, "prediction seconds": prediction_seconds}
    yield "mpigbdt", measurements | {"MB": Path("model.json").stat().st_size / 1e6, "rounds": model.rounds}


def measure_targets(name: str, data_directory: Path, seed: int, settings: dict[str, Any]) -> SideResults:
    """Yield each side's loss and training time on the multi-target data set `name`."""
    frame = _normalise_columns(pd.read_parquet(data_directory / f"multi/{name}.parquet"))
    feature_names = list(frame)[: -_TARGET_COUNTS[name]]
    target_names = list(frame)[-_TARGET_COUNTS[name] :]
    train, test = _split_rows(frame, seed)
    is_binary = frame[target_names].max(axis=None) == 1
    test_targets = test[target_names].to_numpy()

    def compute_loss(predictions: Array) -> float:
        """Return the log loss, or the mean squared error divided by each target's variance."""
        if is_binary:
            return float(-np.log(np.where(test_targets, predictions, 1 - predictions)).mean())
        return float((np.square(test_targets - predictions) / test_targets.var(axis=0)).mean())

    model, seconds = _train_mpigbdt(train, {"target": target_names}, settings)
    yield "mpigbdt", {"loss": compute_loss(model.predict(test)), "seconds": seconds}

    columns = []
    total_seconds = 0.0
    for target_name in target_names:
        model, seconds = _train_mpigbdt(train[[*feature_names, target_name]], {"target": target_name}, {})
        columns.append(model.predict(test).reshape(len(test), -1)[:, -1])
        total_seconds += seconds
    yield "a model per target", {"loss": compute_loss(np.column_stack(columns)), "seconds": total_seconds}

    # The peers get standardised targets.
    means = 0 if is_binary else train[target_names].mean().to_numpy()
    scales = 1 if is_binary else train[target_names].std().to_numpy()

    def build_matrix(rows: pd.DataFrame, matrix_class: Any = xgboost.DMatrix) -> Any:
        return matrix_class(rows[feature_names], (rows[target_names] - means) / scales)

    objective = "binary:logistic" if is_binary else "reg:squarederror"
    parameters = {"objective": objective, "multi_strategy": "multi_output_tree", "max_bin": 64}
    peer_model, seconds = _time_call(_train_xgboost, train, build_matrix, parameters)
    predictions = peer_model.predict(build_matrix(test))
    yield "xgboost", {"loss": compute_loss(predictions * scales + means), "seconds": seconds}

    objective = "MultiLogloss" if is_binary else "MultiRMSE"
    parameters = {"loss_function": objective, "thread_count": 1, "verbose": 0, "border_count": 64}
    peer_model, seconds = _time_call(catboost.train, build_matrix(train, catboost.Pool), parameters)
    predictions = peer_model.predict(test[feature_names], "Probability" if is_binary else "RawFormulaVal")
    yield "catboost", {"loss": compute_loss(predictions * scales + means), "seconds": seconds}


def measure_quantiles(name: str, data_directory: Path, seed: int, settings: dict[str, Any]) -> SideResults:
    """Yield each side's coverage, pinball loss and time for an 80% interval on the case `name`."""
    train, test = _split_rows(_read_case(name, data_directory), seed)
    alphas = [0.1, 0.9]

    def evaluate_bounds(bounds: Array, seconds: float) -> dict[str, float]:
        losses = [
            mean_pinball_loss(test.y, bound, alpha=alpha) for alpha, bound in zip(alphas, bounds, strict=True)
        ]
        coverage = test.y.between(*bounds).mean()
        return {"coverage": coverage, "pinball": float(np.mean(losses)), "seconds": seconds}

    def fit_and_predict_lightgbm(alpha: float) -> Array:
        parameters = {
            "objective": "quantile",
            "alpha": alpha,
            "learning_rate": 0.05,
            "num_threads": 1,
            "verbose": -1,
        }
        train_set, valid_set, full_set = (
            lightgbm.Dataset(rows.drop(columns="y"), rows.y)
            for rows in (*_split_rows(train, _VALIDATION_SEED), train)
        )
        stopping = lightgbm.early_stopping(_PEER_EARLY_STOPPING_ROUNDS, verbose=False)
        booster = lightgbm.train(parameters, train_set, _PEER_MAX_ROUNDS, [valid_set], callbacks=[stopping])
        booster = lightgbm.train(parameters, full_set, round(REFIT_ROUND_FACTOR * booster.best_iteration))
        return np.asarray(booster.predict(test.drop(columns="y")))

    settings = {"objective": "quantile", "alpha": alphas} | settings
    model, seconds = _train_mpigbdt(train, {"target": "y"}, settings)
    yield "mpigbdt", evaluate_bounds(model.predict(test).T, seconds)
    bounds, seconds = _time_call(lambda: np.stack([fit_and_predict_lightgbm(alpha) for alpha in alphas]))
    yield "lightgbm", evaluate_bounds(bounds, seconds)


def measure_survival(name: str, data_directory: Path, seed: int, settings: dict[str, Any]) -> SideResults:
    """Yield each side's concordance, and its time per round at matched settings, on the data set `name`."""
    frame = pd.read_parquet(data_directory / f"survival/{name}.parquet")
    features = _normalise_columns(frame.drop(columns=["time", "event"]))
    train, test = _split_rows(features.assign(time=frame.time.astype(float), event=frame.event), seed)
    data_settings = {"target": "time", "event": "event"}
    round_count = 200
    tree_settings = {"learning_rate": 0.05, "max_depth": 6}
    matched_settings = tree_settings | {"rounds": round_count, "row_sample": 1, "feature_sample": 1}

    def build_matrix(rows: pd.DataFrame) -> Any:
        bounds: Any = {
            "label_lower_bound": rows.time,
            "label_upper_bound": rows.time.where(rows.event == 1, np.inf),
        }
        signed_times = rows.time * (2 * rows.event - 1)  # A negative time marks a censored row.
        return xgboost.DMatrix(rows[list(features)], signed_times, enable_categorical=True, **bounds)

    def evaluate_risks(risks: Array, seconds: float) -> dict[str, float]:
        weights = np.ones(len(test))
        concordance = compute_concordance(test.time.to_numpy(), test.event.to_numpy(), risks, weights)
        return {"concordance": concordance, "ms per round": 1000 * seconds / round_count}

    for objective, risk_sign in [("cox", 1), ("aft", -1)]:
        requested_settings = {"objective": objective} | settings
        model, _ = _train_mpigbdt(train, data_settings, requested_settings)
        _, seconds = _train_mpigbdt(train, data_settings, requested_settings | matched_settings)
        yield f"mpigbdt {objective}", evaluate_risks(risk_sign * model.predict(test), seconds)

        parameters = {"objective": f"survival:{objective}", "nthread": 1}
        risks = risk_sign * _train_xgboost(train, build_matrix, parameters).predict(build_matrix(test))
        _, seconds = _time_call(xgboost.train, parameters | tree_settings, build_matrix(train), round_count)
        yield f"xgboost {objective}", evaluate_risks(risks, seconds)


_SUITES = {
    "classes": measure_classes,
    "targets": measure_targets,
    "quantiles": measure_quantiles,
    "survival": measure_survival,
}


def main() -> None:
    """Run the requested suite, and print a line for each data set and side."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=_SUITES)
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--data", type=Path, required=True, help="the directory of the real data sets")
    parser.add_argument("--seed", type=int, default=0, help="the seed that selects the held-out rows (0)")
    parser.add_argument("--set", type=yaml.safe_load, default={}, help="mpigbdt's settings, as {key: value}")
    parser.add_argument("--alone", action="store_true", help="run only the first side")
    arguments = parser.parse_args()
    data_directory = arguments.data.resolve()
    measure_suite = _SUITES[arguments.suite]
    with tempfile.TemporaryDirectory() as work_directory, chdir(work_directory):
        for name in arguments.sets:
            for side, measurements in measure_suite(name, data_directory, arguments.seed, arguments.set):
                fields = [f"{key} {value:.5g}" for key, value in measurements.items()]
                print(name, side, *fields, sep=", ", flush=True)
                if arguments.alone:
                    break


if __name__ == "__main__":
    main()
