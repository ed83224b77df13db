"""Train the peer libraries with translated settings. Each process imports only the library it measures."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.job import Job, TrainingResult

REFIT_ROUND_FACTOR = 1.15  # The rounds of a refit on all rows, relative to those of early stopping.
_DEFAULT_ROUNDS = 100  # The default of LightGBM and XGBoost.
_MAX_VALUES_FOR_EXACT = 5_000_000
_EXACT_TREE_COUNT = 4  # The number of trees that are timed on a table with more values.


def read_features(job: Job, split: str, as_codes: bool = False) -> Any:
    """Read the features of `split`, "train" or "test". With `as_codes`, categories become integers."""
    if job.is_sparse:
        from scipy import sparse

        return sparse.load_npz(job.case_directory / f"{split}.npz")
    import pandas as pd

    frame = pd.read_parquet(job.case_directory / f"{split}.parquet").filter(regex=r"^x")
    categories = frame.select_dtypes("category") if as_codes else {}
    return frame.assign(**{name: frame[name].cat.codes for name in categories})


def _translate_settings(job: Job, **peer_names: str) -> dict[str, Any]:
    """Return the settings of `job` that `peer_names` lists, under the names that it maps them to."""
    return {peer_names[key]: value for key, value in job.settings.items() if key in peer_names}


def _time_call(job: Job, function: Callable[..., Any], *arguments: Any) -> float:
    """Return the seconds that `function(*arguments)` takes, on the clock of `job`."""
    start_time = job.read_clock()
    function(*arguments)
    return job.read_clock() - start_time


def build_lightgbm_parameters(job: Job) -> dict[str, Any]:
    """Return the LightGBM parameters that match the settings of `job`."""
    target, _ = job.read_labels("train")
    objectives = {"squared_error": "regression", "logistic": "binary", "softmax": "multiclass"}
    parameters = {
        "objective": objectives.get(job.objective, job.objective),
        "num_class": target.max() + 1 if job.objective == "softmax" else 1,
        "num_threads": job.core_count,
        "use_quantized_grad": job.side == "lightgbm-quantized",
        "metric": "None",
        "verbose": -1,
        **_translate_settings(job, learning_rate="learning_rate", max_depth="max_depth", max_bins="max_bin"),
        **_translate_settings(
            job, l2="lambda_l2", min_child_weight="min_hessian", min_samples_leaf="min_data_in_leaf"
        ),
    }
    if job.settings:
        parameters["num_leaves"] = 2 ** job.settings["max_depth"]
    return parameters


def train_lightgbm(job: Job) -> TrainingResult:
    """Train `job` with LightGBM, and time its rounds."""
    import lightgbm

    parameters = build_lightgbm_parameters(job)
    target, weight = job.read_labels("train")
    dataset = lightgbm.Dataset(read_features(job, "train"), target, weight=weight, params=parameters)
    booster = lightgbm.Booster(parameters, dataset)
    round_count = job.settings.get("rounds", _DEFAULT_ROUNDS)
    seconds = sum(_time_call(job, booster.update) for _ in range(round_count))
    return TrainingResult(
        round_count, seconds, lambda: booster.predict(read_features(job, "test"), num_threads=job.core_count)
    )


def _build_xgboost_parameters(job: Job) -> dict[str, Any]:
    """Return the XGBoost parameters that match the settings of `job`."""
    target, weight = job.read_labels("train")
    mean = np.average(target, weights=weight)
    class_count = target.max() + 1
    # Each objective is paired with the hessian of an unweighted row in the first round.
    objective, hessian = {
        "squared_error": ("reg:squarederror", 1),
        "poisson": ("count:poisson", mean),
        "logistic": ("binary:logistic", mean * (1 - mean)),
        "softmax": ("multi:softprob", (1 - 1 / class_count) / class_count),
    }[job.objective]
    parameters = {
        "objective": objective,
        "num_class": class_count if job.objective == "softmax" else 0,
        "nthread": job.core_count,
        "verbosity": 0,
        **_translate_settings(
            job, learning_rate="learning_rate", max_depth="max_depth", max_bins="max_bin", l2="lambda"
        ),
    }
    if job.settings:
        # XGBoost has no minimum row count for a leaf, so the equivalent hessian sum replaces it.
        min_hessian_sum = (
            job.settings["min_samples_leaf"] * hessian * (1 if weight is None else weight.mean())
        )
        parameters["min_child_weight"] = max(job.settings["min_child_weight"], min_hessian_sum)
    return parameters


def train_xgboost(job: Job) -> TrainingResult:
    """Train `job` with the histogram method of XGBoost, and time its rounds."""
    import xgboost

    parameters = _build_xgboost_parameters(job)
    target, weight = job.read_labels("train")
    matrix = xgboost.QuantileDMatrix(
        read_features(job, "train"),
        target,
        weight=weight,
        max_bin=parameters.get("max_bin"),
        nthread=job.core_count,
    )
    booster = xgboost.Booster(parameters, [matrix])
    round_count = job.settings.get("rounds", _DEFAULT_ROUNDS)
    seconds = sum(_time_call(job, booster.update, matrix, round_index) for round_index in range(round_count))
    return TrainingResult(round_count, seconds, lambda: booster.inplace_predict(read_features(job, "test")))


def train_xgboost_exact(job: Job) -> TrainingResult:
    """Train `job` with the exact method of XGBoost, which needs categories as codes, and time its rounds.

    On a large table, only _EXACT_TREE_COUNT evenly spaced trees are exact and timed. The rest use histograms.
    """
    import xgboost

    target, weight = job.read_labels("train")
    round_count = job.settings.get("rounds", _DEFAULT_ROUNDS)
    matrix = xgboost.DMatrix(read_features(job, "train", as_codes=True), target, weight=weight)
    # A first stump sorts the columns, which is not timed.
    xgboost.train({"tree_method": "exact", "max_depth": 1, "nthread": job.core_count}, matrix, 1)
    exact_count = round_count
    if matrix.num_nonmissing() > _MAX_VALUES_FOR_EXACT:
        exact_count = min(round_count, _EXACT_TREE_COUNT)
    exact_rounds = [round_count * (2 * index + 1) // (2 * exact_count) for index in range(exact_count)]
    booster = xgboost.Booster(_build_xgboost_parameters(job), [matrix])
    round_seconds = []
    for round_index in range(exact_rounds[-1] + 1):
        updater = "grow_colmaker,prune" if round_index in exact_rounds else "grow_quantile_histmaker"
        booster.set_param("updater", updater)
        round_seconds.append(_time_call(job, booster.update, matrix, round_index))
    seconds = sum(round_seconds[round_index] for round_index in exact_rounds)
    if exact_count < round_count:
        return TrainingResult(exact_count, seconds, None)
    return TrainingResult(
        exact_count, seconds, lambda: booster.inplace_predict(read_features(job, "test", as_codes=True))
    )


def train_catboost(job: Job) -> TrainingResult:
    """Train `job` with CatBoost's symmetric trees, which are its fastest and have no minimum leaf size."""
    import catboost

    loss, prediction_type = {
        "squared_error": ("RMSE", "RawFormulaVal"),
        "poisson": ("Poisson", "Exponent"),
        "logistic": ("Logloss", "Probability"),
        "softmax": ("MultiClass", "Probability"),
    }[job.objective]
    parameters = {
        "loss_function": loss,
        "thread_count": job.core_count,
        "allow_writing_files": False,
        "verbose": False,
        **_translate_settings(
            job, rounds="iterations", learning_rate="eta", max_depth="depth", l2="l2_leaf_reg"
        ),
    }
    target, weight = job.read_labels("train")
    categories = [] if job.is_sparse else list(read_features(job, "test").select_dtypes("category"))
    pool = catboost.Pool(read_features(job, "train", as_codes=True), target, categories, weight=weight)
    base_score = None
    if job.settings:
        # The other libraries start from the best constant, which CatBoost does only for some losses.
        if job.objective in ("logistic", "poisson"):
            mean = np.average(target, weights=weight)
            base_score = np.log(mean / (1 - mean) if job.objective == "logistic" else mean)
            pool.set_baseline(np.full(len(target), base_score))
        parameters |= {"border_count": job.settings["max_bins"] - 1, "bootstrap_type": "No"}
        parameters |= {"leaf_estimation_iterations": 1, "random_strength": 0}
        parameters |= {"boosting_type": "Plain", "max_ctr_complexity": 1}
    round_end_times = []

    class RoundTimer:
        def after_iteration(self, _: Any) -> bool:
            round_end_times.append(job.read_clock())
            return True  # Training continues.

    model = catboost.CatBoost(parameters).fit(pool, callbacks=[RoundTimer()])
    if base_score is not None:
        model.set_scale_and_bias(1, base_score)
    # The first round includes binning, so the mean of the other rounds replaces its time.
    seconds = (round_end_times[-1] - round_end_times[0]) * len(round_end_times) / (len(round_end_times) - 1)
    return TrainingResult(
        len(round_end_times),
        seconds,
        lambda: model.predict(read_features(job, "test", as_codes=True), prediction_type),
    )


PEERS: dict[str, Callable[[Job], TrainingResult]] = {
    "lightgbm": train_lightgbm,
    "lightgbm-quantized": train_lightgbm,
    "xgboost": train_xgboost,
    "xgboost-exact": train_xgboost_exact,
    "catboost": train_catboost,
}
