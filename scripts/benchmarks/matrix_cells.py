"""The tables and the training cells of the benchmark matrix, and the estimators that fit them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from sklearn import metrics

import mpigbdt
from benchmarks import synthetic
from benchmarks.cases import CASES, MATCHED_SETTINGS
from benchmarks.job import Array
from benchmarks.table import Table, convert_features, draw_test_mask

BASE_SETTINGS = MATCHED_SETTINGS | {"rounds": 100, "learning_rate": 0.1, "row_sample": 1, "feature_sample": 1}
_ALPHA = 0.9
_TWEEDIE_POWER = 1.5
_CLASS_COUNT = 5
_ROWS_PER_QUERY = 20
_NDCG_CUTOFF = 10
_MIN_POSITIVE_TARGET = 0.01  # This is relative to the mean target.
_MONOTONE_COLUMN_COUNT = 2
_LIGHTGBM_NAMES = {
    "rounds": "n_estimators",
    "min_samples_leaf": "min_child_samples",
    "l2": "reg_lambda",
    "max_bins": "max_bin",
    "max_leaves": "num_leaves",
    "row_sample": "subsample",
    "feature_sample": "feature_fraction_bynode",
    "tweedie_power": "tweedie_variance_power",
}


class MatrixTable(NamedTuple):
    """The source of a table, and the maximum numbers of its training rows and held-out rows."""

    read_table: Callable[[Path], Table]  # The argument is the directory of --data.
    max_train_row_count: int | None = None
    max_test_row_count: int = 5000


class SplitTable(NamedTuple):
    """A table with a numeric target. The first `train_row_count` rows are trained on."""

    features: pd.DataFrame
    target: Array
    train_row_count: int


def _read_higgs_mass(data_directory: Path) -> Table:
    """Return the Higgs sample with a numeric target: its last feature, an invariant mass."""
    features, labels, _ = CASES["higgs"].read_table(data_directory)
    return Table(np.column_stack([labels, features[:, :-1]]), features[:, -1])


TABLES = {
    "house8L": MatrixTable(CASES["house8L"].read_table),
    "cpu_act": MatrixTable(CASES["cpu_act"].read_table),
    "california": MatrixTable(CASES["california"].read_table),
    "higgs": MatrixTable(_read_higgs_mass),
    "flights": MatrixTable(CASES["flights"].read_table, 20_000),
    "correlated": MatrixTable(lambda _: synthetic.make_correlated_regression_table(25_000)),
    "house500": MatrixTable(CASES["house8L"].read_table, 500),
}


def read_split_table(name: str, data_directory: Path) -> SplitTable:
    """Read the table `name` of TABLES, shuffle it, and hold out a fifth of its rows."""
    source = TABLES[name]
    features, target, _ = source.read_table(data_directory)
    rng = np.random.default_rng(0)
    is_test = draw_test_mask(rng, len(target))
    train_rows = rng.permutation(np.flatnonzero(~is_test))[: source.max_train_row_count]
    test_rows = rng.permutation(np.flatnonzero(is_test))[: source.max_test_row_count]
    rows = np.concatenate([train_rows, test_rows])
    frame = convert_features(pd.DataFrame(features).iloc[rows].reset_index(drop=True))
    return SplitTable(frame, target[rows].astype(float), len(train_rows))


def _to_positive(target: Array) -> Array:
    """Return `target`, shifted and scaled to positive values with a mean near 1."""
    shifted = target - target.min()
    return shifted / shifted.mean() + _MIN_POSITIVE_TARGET


def _to_classes(class_count: int, target: Array) -> Array:
    """Return the index of each row's range among `class_count` quantile ranges of `target`."""
    return np.searchsorted(np.quantile(target, np.arange(1, class_count) / class_count), target)


def _compute_huber_delta(target: Array) -> float:
    """Return the transition point of the Huber loss: a quantile of the distances from the median."""
    return float(np.quantile(abs(target - np.median(target)), _ALPHA))


def _compute_huber_loss(target: Array, predictions: Array) -> float:
    """Return the mean Huber loss of `predictions`."""
    errors = abs(target - predictions)
    clipped_errors = np.minimum(errors, _compute_huber_delta(target))
    return float(np.mean(clipped_errors * (errors - clipped_errors / 2)))


def _compute_ranking_loss(grades: Array, predictions: Array) -> float:
    """Return 1 - NDCG over the complete queries, which are runs of _ROWS_PER_QUERY rows."""
    row_count = len(grades) - len(grades) % _ROWS_PER_QUERY
    gains = 2.0 ** grades[:row_count].reshape(-1, _ROWS_PER_QUERY) - 1
    return 1 - metrics.ndcg_score(gains, predictions[:row_count].reshape(gains.shape), k=_NDCG_CUTOFF)


class Loss(NamedTuple):
    """How both libraries train on one loss, and how their held-out predictions are scored."""

    lightgbm_objective: str
    compute_loss: Callable[[Array, Array], float]
    convert_target: Callable[[Array], Array] = np.asarray
    estimator_name: str = "Regressor"
    settings: tuple[tuple[str, Any], ...] = ()


LOSSES = {
    "squared_error": Loss("l2", metrics.root_mean_squared_error),
    "absolute_error": Loss("l1", metrics.mean_absolute_error),
    "huber": Loss("huber", _compute_huber_loss),
    "quantile": Loss(
        "quantile", partial(metrics.mean_pinball_loss, alpha=_ALPHA), settings=(("alpha", _ALPHA),)
    ),
    "poisson": Loss("poisson", metrics.mean_poisson_deviance, _to_positive),
    "gamma": Loss("gamma", metrics.mean_gamma_deviance, _to_positive),
    "tweedie": Loss(
        "tweedie",
        partial(metrics.mean_tweedie_deviance, power=_TWEEDIE_POWER),
        _to_positive,
        settings=(("tweedie_power", _TWEEDIE_POWER),),
    ),
    "logistic": Loss("binary", metrics.log_loss, partial(_to_classes, 2), "Classifier"),
    # LightGBM has no exponential loss, so it trains on the log loss, and both are scored by 1 - AUC.
    "exponential": Loss(
        "binary",
        lambda target, probabilities: 1 - metrics.roc_auc_score(target, probabilities[:, 1]),
        partial(_to_classes, 2),
        "Classifier",
    ),
    "softmax": Loss(
        "multiclass",
        metrics.log_loss,
        partial(_to_classes, _CLASS_COUNT),
        "Classifier",
        (("rounds", BASE_SETTINGS["rounds"] // _CLASS_COUNT),),
    ),
    "lambdarank": Loss(
        "lambdarank", _compute_ranking_loss, partial(_to_classes, _CLASS_COUNT), "Ranker", (("rounds", 50),)
    ),
}


@dataclass(frozen=True)
class Cell:
    """An objective and the settings that override BASE_SETTINGS."""

    objective: str = "squared_error"
    settings: dict[str, Any] = field(default_factory=dict)
    has_constraints: bool = False
    has_validation_rows: bool = False


TRAINING_CELLS = {
    **{name: Cell(name) for name in LOSSES},
    "depth_3": Cell(settings={"max_depth": 3}),
    "depth_12": Cell(settings={"max_depth": 12, "rounds": 50}),
    "leaves_31": Cell(settings={"max_depth": 0, "max_leaves": 31}),
    "leaves_255": Cell(settings={"max_depth": 0, "max_leaves": 255, "rounds": 30}),
    "sampling": Cell(settings={"row_sample": 0.7, "feature_sample": 0.7}),
    "constraints": Cell(has_constraints=True),
    "validation": Cell("logistic", has_validation_rows=True),
}


class CellProblem:
    """One cell on one table: the arguments of `fit` for each library, and the held-out loss."""

    def __init__(self, cell: Cell, table: SplitTable) -> None:
        self._cell = cell
        self._loss = LOSSES[cell.objective]
        self._settings = BASE_SETTINGS | dict(self._loss.settings) | cell.settings
        target = self._loss.convert_target(table.target)
        row_count = table.train_row_count
        self._train_data = (table.features.iloc[:row_count], target[:row_count])
        self._test_data = (table.features.iloc[row_count:], target[row_count:])
        self._query_ids = np.arange(row_count) // _ROWS_PER_QUERY
        self._directions: dict[str, int] = {}
        self._column_groups: list[list[int]] = []
        if cell.has_constraints:
            # The columns most correlated with the target are monotone, and two overlapping groups interact.
            correlations = table.features.select_dtypes("number").dropna(axis="columns")
            correlations = correlations.loc[:, correlations.nunique() > 1].corrwith(pd.Series(target))
            for name in correlations.abs().nlargest(_MONOTONE_COLUMN_COUNT).index:
                self._directions[name] = int(np.sign(correlations[name]))
            indices = list(range(table.features.shape[1]))
            self._column_groups = [indices[: 2 * len(indices) // 3], indices[len(indices) // 3 :]]

    def fit_mpigbdt(self, method: str, **overrides: Any) -> Any:
        """Return an mpigbdt estimator that was fitted with `method` on one thread."""
        names = self._train_data[0].columns
        settings = self._settings | {
            "objective": self._cell.objective,
            "monotone": self._directions,
            "interactions": [list(names[group]) for group in self._column_groups],
        }
        arguments: dict[str, Any] = {}
        if "max_leaves" in settings:
            settings["growth"] = "leafwise"
        if self._cell.objective == "softmax":
            settings["multi_output"] = "separate"
        if self._cell.objective == "lambdarank":
            arguments["group"] = self._query_ids
        if self._cell.has_validation_rows:
            settings["metrics"] = ["logloss", "auc"]
            arguments["eval_set"] = self._test_data
        estimator_class = getattr(mpigbdt, self._loss.estimator_name)
        estimator = estimator_class(**settings | overrides, method=method, threads=1)
        return estimator.fit(*self._train_data, **arguments)

    def fit_lightgbm(self, options: dict[str, Any], **overrides: Any) -> Any:
        """Return a LightGBM estimator that was fitted on one thread, with the extra parameters `options`."""
        features, target = self._train_data
        settings = self._settings | overrides
        # LightGBM spends time on every allowed leaf, so the limit is no higher than the rows can fill.
        max_leaves = settings.get("max_leaves", 2 ** settings["max_depth"])
        settings["max_leaves"] = min(max_leaves, len(target) // settings["min_samples_leaf"])
        parameters = {_LIGHTGBM_NAMES.get(key, key): value for key, value in settings.items()}
        parameters |= {"objective": self._loss.lightgbm_objective, "subsample_freq": 1}
        arguments: dict[str, Any] = {}
        if self._cell.objective == "huber":
            parameters["alpha"] = _compute_huber_delta(target)
        if self._cell.objective == "lambdarank":
            arguments["group"] = np.bincount(self._query_ids)
        if self._cell.has_constraints:
            parameters["monotone_constraints"] = [self._directions.get(name, 0) for name in features]
            parameters["interaction_constraints"] = self._column_groups
        if self._cell.has_validation_rows:
            parameters["metric"] = ["binary_logloss", "auc"]
            arguments["eval_X"], arguments["eval_y"] = self._test_data
        estimator_class = getattr(lightgbm, f"LGBM{self._loss.estimator_name}")
        estimator = estimator_class(**parameters, **options, n_jobs=1, verbose=-1)
        return estimator.fit(features, target, **arguments)

    def compute_test_loss(self, estimator: Any) -> float:
        """Return the loss of a fitted `estimator` of either library on the held-out rows."""
        features, target = self._test_data
        predict = estimator.predict_proba if self._loss.estimator_name == "Classifier" else estimator.predict
        return float(self._loss.compute_loss(target, predict(features)))
