"""Tests the values of derived features, their effect on accuracy, and the absence of target leakage."""

import json
import re

import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpigbdt
from mpigbdt.dataset.derived import DerivedFeature
from mpigbdt.jobs.config_loading import load_config
from mpigbdt.jobs.train import run_training
from mpigbdt.model.file import to_document
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.selection import category_statistics, derivation
from tests.support.launch import ROOT

ALL_RECIPES = ["calendar", "categories", "pairs"]


def train_model(table, data=None, **model):
    """Train on the target `y` of `table`, with additions to the `data` section and the `model` settings."""
    return mpigbdt.train(
        {"data": {"train": table, "target": "y", **(data or {})}, "model": model, "output": False}
    )


def make_mixed_table(row_count=1200, seed=0):
    """Return a table with categorical, date and numeric columns, whose target favors every recipe."""
    rng = np.random.default_rng(seed)
    shop = rng.integers(40, size=row_count)
    kind = rng.integers(4, size=row_count)
    timestamps = pd.Timestamp("1968-01-01") + pd.to_timedelta(rng.integers(40_000, size=row_count), "h")
    u, v = rng.integers(-9, 9, (2, row_count)).astype(float)
    y = np.sin(7 * shop * kind) + (timestamps.day_of_week > 4) + np.sin(u - v) + rng.normal(0, 0.2, row_count)
    table = pd.DataFrame({"shop": [f"s{index}" for index in shop], "kind": [*map("wxyz".__getitem__, kind)]})
    table = table.assign(when=timestamps, u=u, v=v)
    return table.mask(rng.random(table.shape) < 0.03).assign(y=y)


@pytest.fixture(scope="module")
def model():
    return train_model(make_mixed_table(), rounds=30, derive=ALL_RECIPES)


@pytest.fixture(scope="module")
def new_rows():
    table = make_mixed_table(200, seed=1)
    return table.assign(shop=table.shop.where(table.index % 9 > 0))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.datetimes().map(lambda timestamp: timestamp.replace(microsecond=0, fold=0)))
def test_calendar_parts_are_those_of_datetime(timestamp):
    seconds = np.array([(timestamp - timestamp.replace(1970, 1, 1, 0, 0, 0)).total_seconds()])
    expected = {
        "weekday": timestamp.weekday(),
        "day_of_month": timestamp.day,
        "date_in_year": 100 * timestamp.month + timestamp.day,
        "time_of_day": 3600 * timestamp.hour + 60 * timestamp.minute + timestamp.second,
    }
    assert {part: DerivedFeature(part, (0,))(seconds)[0] for part in expected} == expected


def test_the_file_the_exports_and_the_documented_predictor_agree(model, new_rows, tmp_path):
    expected = model.predict(new_rows)
    assert {feature.operation for feature in model.drop_unused_derived().derived} >= {
        "weekday",
        "effect",
        "difference",
    }
    model.save(tmp_path / "model.json")
    assert (mpigbdt.load(tmp_path / "model.json").predict(new_rows) == expected).all()

    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"features": model.matrix(new_rows, "onnx")})[0][:, 0] == pytest.approx(expected)
    model.export(tmp_path / "model.txt", "lightgbm")
    assert lightgbm.Booster(model_file=tmp_path / "model.txt").predict(
        model.matrix(new_rows)
    ) == pytest.approx(expected)
    codes_document = json.loads((tmp_path / "model.txt.codes.json").read_text())
    assert len(codes_document["features"]) + len(codes_document["derived"]) == model.matrix(new_rows).shape[1]

    reference_namespace = {}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/model-format.md").read_text(), re.DOTALL)[1],
        reference_namespace,
    )
    rows = new_rows.assign(when=(new_rows.when - pd.Timestamp(0)).dt.total_seconds()).astype(object)
    document = json.loads((tmp_path / "model.json").read_text())
    reference_predictions = [
        reference_namespace["raw_scores"](document, row)[0]
        for row in rows.where(rows.notna(), None).to_dict("records")
    ]
    assert document["format_version"] == 2 and reference_predictions == expected.tolist()


@pytest.mark.parametrize("options", [{}, {"method": "hist"}, {"random_thresholds": True}])
def test_derived_features_and_equal_input_columns_give_the_same_trees(options):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(1, 400, (900, 3)) / 10, columns=[*"abc"]).assign(y=rng.normal(size=900))
    options = options | {"rounds": 30, "max_depth": 8, "feature_sample": 1}
    derived_model = train_model(table, derive="pairs", **options)
    matrix = derived_model.matrix(table)
    columns = {
        f"x{index}": column if index < 3 else column.astype(np.float32)
        for index, column in enumerate(matrix.T)
    }
    explicit_model = train_model(columns | {"y": table.y}, **options)
    assert to_document(derived_model)["trees"] == to_document(explicit_model)["trees"]


def test_the_most_useful_pairs_are_kept():
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (900, 6)), columns=[*"abcdef"])
    model = train_model(table.assign(y=np.sign(table.b - table.e) + table.c * 0.1), rounds=5, derive="pairs")
    assert len(model.derived) == 12
    assert {("difference", (1, 4)), ("ratio", (1, 4))} & {feature.identity[:2] for feature in model.derived}


def test_continued_trees_keep_their_derived_features(tmp_path, monkeypatch):
    make_mixed_table().to_parquet(tmp_path / "rows.parquet")
    config = {"data": {"train": str(tmp_path / "rows.parquet"), "target": "y"}, "output": tmp_path / "m.json"}
    expected_model = mpigbdt.train(config | {"model": {"rounds": 4, "derive": "pairs", "learning_rate": 0.5}})
    mpigbdt.train(config | {"model": {"rounds": 3, "derive": "pairs", "learning_rate": 0.5}})
    monkeypatch.setattr(derivation, "_MAX_ARITHMETIC_FEATURES", 2)
    config["model"] = {"rounds": 4, "derive": "pairs", "learning_rate": 0.5}
    model = run_training(load_config(config), Communicator(), True)
    assert to_document(model) == to_document(expected_model)


def test_contributions_refer_to_the_original_columns(model, new_rows):
    contributions = model.contributions(new_rows)
    assert contributions.shape == (200, 6)
    assert contributions.sum(axis=1) == pytest.approx(model.predict(new_rows))


@pytest.mark.parametrize("corruption", [{"inputs": [9]}, {"operation": "weekday"}, {"values": []}])
def test_a_corrupt_entry_is_rejected(model, corruption, tmp_path):
    model.save(path := tmp_path / "model.json")
    document = json.loads(path.read_text())
    next(entry for entry in document["derived"] if entry["operation"] == "count").update(corruption)
    path.write_text(json.dumps(document))
    with pytest.raises(mpigbdt.InputError, match="damaged: derived"):
        mpigbdt.load(path)


def test_rounds_can_be_added_to_a_model_with_derived_features(model, new_rows):
    continued = train_model(make_mixed_table(seed=2), rounds=3, init_model=model)
    assert (continued.first_rounds(30).predict(new_rows) == model.predict(new_rows)).all()


@pytest.mark.parametrize(
    ("data", "scope"),
    [({}, "other rows"), ({"split_by": "kind"}, "other groups"), ({"time": "when"}, "later rows")],
)
def test_a_target_affects_only_the_permitted_rows(data, scope, monkeypatch):
    def compute_effects(table):
        captured_columns = []

        def capture_and_abort(_dataset, _schema, values, _settings):
            captured_columns.append(values[1][0])
            raise ZeroDivisionError

        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(derivation, "append_columns", capture_and_abort)
            train_model(table, data, rounds=1, derive="categories")
        return captured_columns[0]

    # The smoothing is fixed, because all rows would otherwise influence it.
    monkeypatch.setattr(category_statistics, "_SMOOTHING_ROW_BOUNDS", (10, 10))
    table = make_mixed_table().dropna().reset_index(drop=True)
    changed_row = table.index[table.shop == "s1"][0]
    # An opposite change in another shop preserves the initial score, and an outlier preserves the scale.
    compensating_row = table.index[table.shop == "s2"][0]
    outlier_row = table.index[table.shop == "s3"][0]
    table.loc[outlier_row, "y"] = 100
    changed_table = table.assign(
        y=table.y + 9.0 * (table.index == changed_row) - 9.0 * (table.index == compensating_row)
    )
    affected_rows = table[
        (abs(compute_effects(changed_table) - compute_effects(table)) > 1e-4) & (table.shop == "s1")
    ]
    assert len(affected_rows) and changed_row not in affected_rows.index
    assert scope != "other groups" or (affected_rows.kind != table.kind[changed_row]).all()
    assert scope != "later rows" or (affected_rows.when > table.when[changed_row]).all()


def test_constraints_hold():
    table = make_mixed_table().assign(w=lambda rows: rows.y + np.arange(len(rows)) % 3)
    model = train_model(
        table, rounds=10, derive=ALL_RECIPES, monotone={"u": 1}, interactions=[["shop"], ["v", "w", "when"]]
    )
    inputs = {frozenset(model.feature_names[index] for index in feature.inputs) for feature in model.derived}
    assert inputs == {frozenset(["when"]), frozenset(["shop"]), frozenset("vw")}
    # A column without interactions adds the same amount to every row.
    differences = model.predict(table.assign(shop="s1")) - model.predict(table.assign(shop="s2"))
    assert np.ptp(differences) < 1e-9


def test_sales_with_a_weekly_and_a_yearly_cycle():
    def compute_deviance(observed, mean):
        return 2 * np.mean(observed * np.log(np.maximum(observed, 1) / mean) - observed + mean)

    days = pd.date_range("2016-01-01", "2023-12-31")
    mean = np.exp(
        3 + 0.4 * (days.day_of_week > 4) + 0.3 * np.sin(2 * np.pi * days.day_of_year / 365)
    ).to_numpy()
    table = pd.DataFrame({"day": days, "y": np.random.default_rng(0).poisson(mean)})
    is_test = table.index % 5 == 0
    model = train_model(table[~is_test], objective="poisson")
    assert "calendar" in model.chosen["derive"]
    assert compute_deviance(table.y[is_test], model.predict(table[is_test])) < 1.1 * compute_deviance(
        table.y[is_test], mean[is_test]
    )


@pytest.mark.slow
@pytest.mark.parametrize("by_group", [False, True])
def test_random_labels_give_chance_level_loss(by_group):
    rng = np.random.default_rng(0)
    key = rng.integers(300 if by_group else 10_000, size=6000)
    labels = rng.integers(2, size=10_000)[key] if by_group else rng.integers(2, size=len(key))
    table = {"key": key.astype(str).astype(object) + "k", "x": rng.random(len(key)), "y": labels}
    data = {"train": table | ({"group": key} if by_group else {}), "target": "y", "categorical": ["key"]}
    config = {"data": data | ({"split_by": "group"} if by_group else {}), "output": False}
    assert mpigbdt.cv(config | {"model": {"derive": "categories"}}, 3).mean["logloss"] == pytest.approx(
        0.693, abs=0.02
    )
    tuned = mpigbdt.tune(config, trials=4)
    assert tuned.trials[0]["score"] == pytest.approx(0.693, abs=0.02)
    assert by_group or abs(tuned.predict(table)[:, 1] - 0.5).mean() < 0.03


def test_random_thresholds_are_tried_only_without_a_method(capsys):
    table = make_mixed_table(300)[["u", "v", "y"]]
    assert "random_thresholds" not in train_model(table, method="exact").chosen
    assert "random_thresholds" not in capsys.readouterr().err
    assert "random_thresholds" in train_model(table).chosen
    assert "random_thresholds True" in capsys.readouterr().err


def test_random_thresholds_cover_the_range_of_a_feature():
    x = np.arange(200.0)
    options = {"rounds": 200, "max_depth": 1, "learning_rate": 1e-6, "row_sample": 1}
    best_thresholds, random_thresholds = (
        [
            tree.threshold[0]
            for tree in train_model({"x": x, "y": x}, random_thresholds=is_random, **options).trees
        ]
        for is_random in (False, True)
    )
    assert set(best_thresholds) == {99.5}
    assert np.quantile(random_thresholds, [0.1, 0.5, 0.9]) == pytest.approx([20, 100, 180], abs=20)
