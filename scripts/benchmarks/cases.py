"""The cases and suites of the benchmark: their data, their settings and the sides that run them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import real, synthetic
from benchmarks.table import Table

MPIGBDT_METHODS = ("hist", "exact")
HISTOGRAM_PEERS = ("lightgbm", "lightgbm-quantized", "xgboost", "catboost")
STANDARD_SIDES = (*MPIGBDT_METHODS, *HISTOGRAM_PEERS)
SIDES_FOR_DEFAULT_SETTINGS = ("exact", "lightgbm", "xgboost", "catboost")

# The keys are mpigbdt's. peers.py translates them for each library.
MATCHED_SETTINGS: dict[str, Any] = {
    "rounds": 200,
    "learning_rate": 0.05,
    "max_depth": 7,
    "min_samples_leaf": 20,
    "min_child_weight": 1.0,
    "l2": 1.0,
    "max_bins": 255,
}
_DEEP_TREE_SETTINGS = {"rounds": 100, "learning_rate": 0.1, "max_depth": 8, "min_samples_leaf": 1}
_SYNTHETIC_TEST_ROW_COUNT = 20_000


@dataclass(frozen=True)
class Case:
    """A data set, with its objective, its settings and the sides that run it by default."""

    objective: str
    read_table: Callable[[Path], Table]  # The argument is the directory of --data.
    needs_data_directory: bool = True
    train_row_count: int | None = None  # The training rows come first. None holds out a random fifth.
    settings: dict[str, Any] = field(default_factory=dict)  # These override MATCHED_SETTINGS.
    sides: tuple[str, ...] = STANDARD_SIDES


def _make_parquet_cases(objective: str, **target_by_name: str) -> dict[str, Case]:
    """Return a case for each named Parquet file of the data directory, with its target column."""
    return {
        name: Case(objective, partial(real.read_parquet_table, name, target))
        for name, target in target_by_name.items()
    }


def _make_r_case(objective: str, package: str, name: str, target: str, *ignored_columns: str) -> Case:
    """Return a case for the data set `name` of the R package `package`."""
    return Case(
        objective,
        lambda _: real.read_r_dataset(package, name, target, ignored_columns),
        needs_data_directory=False,
    )


def _make_synthetic_case(
    make_table: Callable[[int], Table], train_row_count: int, sides: tuple[str, ...], **settings: Any
) -> Case:
    """Return a binary classification case whose rows `make_table(row_count)` generates."""
    return Case(
        "logistic",
        lambda _: make_table(train_row_count + _SYNTHETIC_TEST_ROW_COUNT),
        needs_data_directory=False,
        train_row_count=train_row_count,
        settings=settings,
        sides=sides,
    )


def _make_csv_case(
    objective: str, file_name: str, target: str, *ignored_columns: str, **options: Any
) -> Case:
    """Return a case for a CSV file of the data directory. `options` go to `pandas.read_csv`."""

    def read_table(data_directory: Path) -> Table:
        frame = pd.read_csv(data_directory / file_name, **options)
        return real.convert_frame(frame.drop(columns=list(ignored_columns)), target)

    return Case(objective, read_table)


_ALL_SIDES = (*STANDARD_SIDES, "xgboost-exact")
_SPARSE_SIDES = (*MPIGBDT_METHODS, "lightgbm", "xgboost", "xgboost-exact")
_FLIGHTS = Case("squared_error", lambda _: real.read_flights(), needs_data_directory=False)
_HIVA = Case("logistic", partial(real.read_parquet_table, "hiva", "y"), sides=_ALL_SIDES)

SUITES: dict[str, dict[str, Case]] = {
    "real": {
        "california": _make_csv_case("squared_error", "california_housing.csv", "median_house_value"),
        "wine": _make_csv_case("squared_error", "winequality-white.csv", "quality", sep=";"),
        "flights": _FLIGHTS,
        **_make_parquet_cases(
            "squared_error", insteval="y", gss_wages="realrinc", concrete="compressive_strength"
        ),
        **_make_parquet_cases("squared_error", elevators="Goal", cpu_act="usr", house8L="price"),
        "freMTPL2": Case("poisson", real.read_french_claims),
        "be_mtpl": Case("poisson", real.read_belgian_claims),
        **_make_parquet_cases("poisson", doctor_visits="mdu"),
        "adult": Case("logistic", real.read_adult, train_row_count=32_561),
        "bank": _make_csv_case("logistic", "bank-additional-full.csv", "y", "duration", sep=";"),
        "credit_card": _make_csv_case("logistic", "UCI_Credit_Card.csv", "default.payment.next.month", "ID"),
        "churn": _make_csv_case("logistic", "Telco-Customer-Churn.csv", "Churn", "customerID", na_values=" "),
        "higgs": Case("logistic", real.read_higgs, train_row_count=7000),
        "madelon": Case("logistic", real.read_madelon, train_row_count=2000),
        "agaricus": Case("logistic", real.read_agaricus, train_row_count=6513),
        **_make_parquet_cases(
            "logistic", amazon_access="ACTION", pricing_game17="has_claim", coil2000="CARAVAN"
        ),
        **_make_parquet_cases("logistic", credit="Status", vote2016="votetrump", sick="Class"),
        "hiva": _HIVA,
        "letter": _make_csv_case("softmax", "letter-recognition.data", "Letter"),
        "covertype": _make_csv_case("softmax", "covertype.csv", "Cover_Type", "Id"),
        **_make_parquet_cases("softmax", dna="Class", optdigits="class", segment="class", shuttle="Class"),
        **_make_parquet_cases("softmax", fars="INJURY_SEVERITY"),
    },
    "installable": {
        "flights": _FLIGHTS,
        "diamonds": _make_r_case("squared_error", "ggplot2", "diamonds", "price"),
        "ames": _make_r_case("squared_error", "modeldata", "ames", "Sale_Price"),
        "physician_visits": _make_r_case("poisson", "AER", "NMES1988", "visits"),
        "lending_club": _make_r_case("logistic", "modeldata", "lending_club", "Class"),
        "mlc_churn": _make_r_case("logistic", "modeldata", "mlc_churn", "churn"),
        "cells": _make_r_case("logistic", "modeldata", "cells", "class", "case"),
        "hpc_jobs": _make_r_case("softmax", "modeldata", "hpc_data", "class"),
        "digits": Case("softmax", lambda _: real.read_digits(), needs_data_directory=False),
    },
    "sparse": {
        "news20": Case("logistic", real.read_news20, train_row_count=11_293, sides=_SPARSE_SIDES),
        "hiva": _HIVA,
        "hashed-100k": _make_synthetic_case(synthetic.make_hashed_table, 100_000, MPIGBDT_METHODS, rounds=20),
        "hashed-1m": _make_synthetic_case(synthetic.make_hashed_table, 1_000_000, MPIGBDT_METHODS, rounds=20),
    },
    "dense": {
        "tall": _make_synthetic_case(synthetic.make_tall_table, 1_000_000, _ALL_SIDES, **_DEEP_TREE_SETTINGS),
        "wide": _make_synthetic_case(
            partial(synthetic.make_wide_table, column_count=1000),
            50_000,
            _ALL_SIDES,
            **_DEEP_TREE_SETTINGS | {"rounds": 30},
        ),
        "correlated": _make_synthetic_case(
            synthetic.make_correlated_table,
            400_000,
            (*MPIGBDT_METHODS, "xgboost-exact"),
            **_DEEP_TREE_SETTINGS,
        ),
    },
    "large": {
        "tall-5m": _make_synthetic_case(
            synthetic.make_tall_table, 5_000_000, MPIGBDT_METHODS, **_DEEP_TREE_SETTINGS | {"rounds": 20}
        )
    },
}
CASES = {name: case for suite in SUITES.values() for name, case in suite.items()}
