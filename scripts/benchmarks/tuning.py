"""Compare `tune` with the defaults, and with LightGBM tuned by Optuna in the same CPU time, on one thread."""

import argparse
import time
from pathlib import Path
from typing import Any

import lightgbm
import optuna

import mpigbdt
from benchmarks.cases import CASES
from benchmarks.files import prepare_case_files
from benchmarks.job import CLASSIFICATION_OBJECTIVES, Array, Job
from benchmarks.mpigbdt_side import build_config, predict_test_rows
from benchmarks.peers import REFIT_ROUND_FACTOR, build_lightgbm_parameters, read_features

_MAX_ROUNDS = 5000
_EARLY_STOPPING_ROUNDS = 50


def tune_and_predict_lightgbm(job: Job, budget_seconds: float) -> Array:
    """Tune on five folds for `budget_seconds` of CPU time, refit on all rows, and predict the test rows."""
    deadline = time.process_time() + budget_seconds
    target, weight = job.read_labels("train")
    fixed_parameters = build_lightgbm_parameters(job) | {
        "metric": "",
        "bagging_freq": 1,
        "feature_pre_filter": False,
    }
    dataset = lightgbm.Dataset(read_features(job, "train"), target, weight=weight, free_raw_data=False)

    def evaluate_trial(trial: optuna.Trial) -> float:
        """Return the cross-validated loss of `trial` at its best round."""
        trial.suggest_float("learning_rate", 0.01, 0.1, log=True)
        trial.suggest_int("num_leaves", 2, 200, log=True)
        trial.suggest_int("min_data_in_leaf", 1, 64, log=True)
        trial.suggest_float("feature_fraction", 0.2, 1)
        trial.suggest_float("bagging_fraction", 0.5, 1)
        trial.suggest_float("lambda_l2", 1e-3, 30, log=True)
        trial.suggest_categorical("extra_trees", [False, True])
        stopping: Any = [lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)]
        is_stratified = job.objective in CLASSIFICATION_OBJECTIVES
        curves = lightgbm.cv(
            fixed_parameters | trial.params,
            dataset,
            _MAX_ROUNDS,
            stratified=is_stratified,
            callbacks=stopping,
        )
        mean_losses: Any = next(curve for name, curve in curves.items() if name.endswith("-mean"))
        trial.set_user_attr("rounds", round(REFIT_ROUND_FACTOR * len(mean_losses)))
        return float(mean_losses[-1])

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    while not study.trials or time.process_time() < deadline:
        study.optimize(evaluate_trial, n_trials=1)
    booster = lightgbm.train(
        fixed_parameters | study.best_params, dataset, study.best_trial.user_attrs["rounds"]
    )
    predictions: Any = booster.predict(read_features(job, "test"))
    return predictions


def compare_tuning(case_name: str, seed: int, arguments: argparse.Namespace) -> None:
    """Print the CPU seconds of `tune` and each side's test loss, on the split of `seed`."""
    case_directory = prepare_case_files(case_name, arguments.data, arguments.work, seed)
    job = Job("exact", 1, CASES[case_name].objective, {}, case_directory)
    config = build_config(job) | {"output": False, "run": {"threads": 1}}
    default_model = mpigbdt.train(config)
    start_time = time.process_time()
    tuned_model = mpigbdt.tune(config)
    seconds = time.process_time() - start_time
    predictions_by_side = {
        "defaults": predict_test_rows(default_model, job),
        "tune": predict_test_rows(tuned_model, job),
    }
    if not arguments.alone:
        predictions_by_side["lightgbm"] = tune_and_predict_lightgbm(job, seconds)
    fields = [case_name, f"seed {seed}", f"{seconds:.0f} s"]
    for side, predictions in predictions_by_side.items():
        _, test_loss = job.compute_test_loss(predictions)
        fields.append(f"{side} {test_loss:.5g}")
    print(*fields, sep=", ", flush=True)


def main() -> None:
    """Run the comparison for each requested case and seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE")
    parser.add_argument("--data", type=Path, help="the directory of the real data sets")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="seeds of the held-out rows (0)")
    parser.add_argument("--alone", action="store_true", help="omit LightGBM")
    parser.add_argument(
        "--work", type=Path, default=Path("benchmark"), help="the directory for generated files (benchmark)"
    )
    arguments = parser.parse_args()
    for case_name in arguments.cases:
        for seed in arguments.seeds:
            compare_tuning(case_name, seed, arguments)


if __name__ == "__main__":
    main()
