"""Models with several outputs: training, the file, the commands, the exports and the estimators."""

import io
import json
from pathlib import Path

import jsonschema
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import mpigbdt
from mpigbdt.errors import InputError
from tests.support.model_consumers import (
    MODEL_SCHEMA,
    export_to_lightgbm,
    load_documented_predictor,
    run_onnx_export,
)

FEATURES = ["a", "b", "c"]
# For each kind of output: the data section, the model section, and the columns that `predict` writes.
OUTPUT_KINDS = {
    "classes": ({"target": "grade"}, {}, ["prediction", *(f"probability_g{index}" for index in range(4))]),
    "amounts": ({"target": ["small", "large"]}, {}, ["prediction_small", "prediction_large"]),
    "counts": (
        {"target": ["time", "event"]},
        {"objective": "poisson"},
        ["prediction_time", "prediction_event"],
    ),
    "labels": (
        {"target": ["answer", "event"]},
        {},
        ["prediction_answer", "prediction_event", "probability_answer", "probability_event"],
    ),
    "quantiles": (
        {"target": "large"},
        {"objective": "quantile", "alpha": [0.5, 0.1, 0.55]},
        ["quantile_0.1", "quantile_0.5", "quantile_0.55"],
    ),
    "cox": ({"target": "time", "event": "event"}, {}, ["prediction"]),
    "aft": ({"target": "time", "event": "event"}, {"objective": "aft"}, ["prediction"]),
}
parametrize_output_kind = pytest.mark.parametrize("kind", OUTPUT_KINDS)


def make_frame(row_count=400, seed=0):
    """Return the features a, b and c, with target columns for every entry of OUTPUT_KINDS."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=FEATURES)
    frame["grade"] = [f"g{index}" for index in 2 * (frame.a > 0) + (frame.b > 0)]
    frame["small"] = 1e-3 * (frame.a + rng.normal(size=row_count) / 5)
    frame["large"] = 1e6 * (frame.b + rng.normal(size=row_count) / 5)
    frame["answer"] = np.where(frame.b > 0, "yes", "no")
    frame["time"] = np.ceil(10 * np.exp(frame.a) * rng.exponential(size=row_count))
    frame["event"] = (rng.random(row_count) < 0.7).astype(int)
    frame.loc[::9, "c"] = np.nan
    frame.loc[::3, ["small", "answer"]] = np.nan
    return frame


def train_model(data, frame=None, **settings):
    """Write the columns of `frame` that `data` needs to table.csv, and train model.json on them."""
    frame = make_frame() if frame is None else frame
    required_columns = {*FEATURES, *np.ravel(data["target"]), data.get("event"), data.get("weight")}
    frame[[name for name in frame if name in required_columns]].to_csv("table.csv", index=False)
    return mpigbdt.train({"data": {"train": "table.csv", **data}, "model": {"rounds": 12} | settings})


def train_kind(kind, **settings):
    """Train the configuration `kind` of OUTPUT_KINDS, by default with shared trees."""
    return train_model(OUTPUT_KINDS[kind][0], **{"multi_output": "shared"} | OUTPUT_KINDS[kind][1] | settings)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@parametrize_output_kind
@pytest.mark.parametrize("multi_output", ["shared", "separate"])
def test_the_file_the_contributions_and_the_exports_agree_with_predict(kind, multi_output, tmp_path):
    trained_model = train_kind(kind, multi_output=multi_output)
    rows = make_frame(50, 1)[FEATURES]
    model = mpigbdt.load("model.json")
    document = json.loads(Path("model.json").read_text())
    raw = model.predict(rows, raw=True)
    predicted = model.predict(rows)
    assert len(model.trees) == 12 * (1 if multi_output == "shared" else model.output_count)
    assert np.array_equal(raw, trained_model.predict(rows, raw=True))
    assert np.array_equal(raw, model.to_separate_trees().predict(rows, raw=True))
    assert model.contributions(rows).sum(axis=-1) == pytest.approx(raw)

    jsonschema.validate(document, MODEL_SCHEMA)
    predict_row = load_documented_predictor()
    assert predict_row(document, rows.iloc[1].to_dict()) == np.ravel(raw[1]).tolist()

    assert run_onnx_export(model, tmp_path, features=rows.to_numpy())[0].squeeze() == pytest.approx(predicted)
    if not model.objective.parts:
        assert export_to_lightgbm(model, tmp_path).predict(rows.to_numpy()) == pytest.approx(predicted)
    else:
        with pytest.raises(InputError, match="Export to C or ONNX"):
            export_to_lightgbm(model, tmp_path)


@pytest.mark.slow
@parametrize_output_kind
def test_the_commands_handle_every_output_kind(kind, run_cli):
    model = train_kind(kind)
    output_frame = pd.read_csv(io.StringIO(run_cli("predict model.json table.csv")))
    assert list(output_frame) == OUTPUT_KINDS[kind][2]
    numbers = (
        output_frame.filter(like="probability") if "probability" in output_frame.columns[-1] else output_frame
    )
    assert numbers.to_numpy().squeeze() == pytest.approx(model.predict(make_frame()))
    loss = model.objective.loss_name
    metric_values = json.loads(run_cli(f"evaluate model.json table.csv --json --metric {loss}"))
    assert metric_values[loss] == pytest.approx(
        model.history["train"][loss][-1], rel=0.1 * (kind == "aft") + 1e-9
    )
    assert "leaf" in run_cli("inspect model.json --tree 0")
    assert json.loads(run_cli("inspect model.json --tree 0 --json"))
    run_cli("report model.json table.csv -o report.html")
    assert "Partial dependence" in Path("report.html").read_text()


def test_a_shared_tree_is_version_2_and_its_leaves_are_checked():
    train_kind("classes")
    document = json.loads(Path("model.json").read_text())
    assert document["format_version"] == 2
    for message in ("equally many values", "do not fit the outputs"):
        document["trees"][0]["value"][-1].append(0.0)
        Path("model.json").write_text(json.dumps(document))
        with pytest.raises(InputError, match=message):
            mpigbdt.load("model.json")
        document["trees"][0]["value"] = [values and [0.0] * 5 for values in document["trees"][0]["value"]]
        document["trees"][0]["value"][-1].pop()


def test_a_shared_leaf_takes_the_newton_step_of_each_class():
    frame = make_frame().assign(w=np.arange(400) % 3 + 1.0)
    settings = {"rounds": 1, "learning_rate": 1, "row_sample": 1, "l2": 2, "base_score": 0, "max_depth": 2}
    model = train_model({"target": "grade", "weight": "w"}, frame, multi_output="shared", **settings)
    steps, leaves = np.unique(model.predict(frame, raw=True), axis=0, return_inverse=True)
    assert len(steps) > 1
    for leaf, rows in frame.groupby(leaves):
        observed = [rows.w[rows.grade == label].sum() for label in model.classes]
        expected = rows.w.sum() / 4
        assert steps[leaf] == pytest.approx((observed - expected) / (expected + 2), abs=6e-3)


def test_monotone_constraints_need_a_tree_for_each_class():
    assert train_model({"target": "grade"}, monotone={"a": 1}).settings.multi_output == "separate"
    with pytest.raises(InputError, match="multi_output to separate"):
        train_kind("classes", monotone={"a": 1})


@pytest.mark.parametrize("multi_output", ["shared", "separate"])
def test_targets_on_any_scale_are_learnt_and_a_missing_one_leaves_out_its_cell(multi_output):
    model = train_model({"target": ["small", "large"]}, rounds=60, multi_output=multi_output)
    test_frame = make_frame(500, 1)
    assert model.base_score == pytest.approx([make_frame().small.mean(), make_frame().large.mean()])
    errors = model.predict(test_frame) / [1e-3, 1e6] - test_frame[["a", "b"]].to_numpy()
    assert (errors.std(axis=0) < 0.25).all()


def test_each_target_has_separate_labels(run_cli):
    frame = make_frame().assign(other=lambda rows: np.where(rows.a > 0, "yes", "zero"))
    model = train_model({"target": ["answer", "other"], "positive": "yes"}, frame)
    assert model.schema.target_classes == (("no", "yes"), ("zero", "yes"))
    output_frame = pd.read_csv(io.StringIO(run_cli("predict model.json table.csv")))
    assert (output_frame.prediction_other == frame.other).mean() > 0.95
    assert ((output_frame.probability_other > 0.5) == (output_frame.prediction_other == "yes")).all()
    has_answer = frame.answer.notna()
    losses = (
        log_loss(frame.answer[has_answer], output_frame.probability_answer[has_answer]),
        log_loss(frame.a > 0, output_frame.probability_other),
    )
    assert json.loads(run_cli("evaluate model.json table.csv --json"))["logloss"] == pytest.approx(
        np.mean(losses)
    )


def test_quantiles_never_cross_and_reach_their_coverage_once_calibrated():
    settings = {"objective": "quantile", "alpha": [0.1, 0.12, 0.9], "rounds": 60, "learning_rate": 0.3}
    test_frame = make_frame(4000, 1)
    coverage = {}
    for calibrate in (False, True):
        model = train_model(
            {"target": "large", "valid_fraction": 0.5}, make_frame(2000), calibrate=calibrate, **settings
        )
        predicted = model.predict(test_frame)
        assert (np.diff(predicted) >= 0).all() and (np.diff(model.predict(test_frame, raw=True)) < 0).any()
        coverage[calibrate] = test_frame.large.between(predicted[:, 0], predicted[:, 2]).mean()
    assert coverage[False] < 0.76 < coverage[True] < 0.84


@pytest.mark.parametrize(
    ("data", "settings", "replaced_columns", "message"),
    [
        (OUTPUT_KINDS["cox"][0], {}, {"time": -1}, "must be a time of 0 or more, but it is -1"),
        (OUTPUT_KINDS["cox"][0], {"objective": "aft"}, {"time": 0}, "must be a time above 0"),
        (OUTPUT_KINDS["cox"][0], {}, {"event": 2}, "column 'event': an event must be 1, or 0"),
        (OUTPUT_KINDS["cox"][0], {}, {"event": "dead"}, "an event must be 1, or 0"),
        (OUTPUT_KINDS["cox"][0], {}, {"event": False}, "no row has an event"),
        (OUTPUT_KINDS["cox"][0], {"objective": "poisson"}, {}, "data.event needs model.objective cox or aft"),
        (OUTPUT_KINDS["cox"][0] | {"weight": "small"}, {}, {"small": -1}, "cox cannot take"),
        ({"target": "time"}, {"objective": "cox"}, {}, "needs data.event"),
        ({"target": "time"}, {"objective": "quantile", "alpha": [0.5, 1]}, {}, "above 0 and below 1"),
        ({"target": "time"}, {"objective": "quantile", "alpha": [0.5, 0.5]}, {}, "only once"),
        ({"target": "time"}, {"alpha": [0.1, 0.5]}, {}, "needs model.objective quantile"),
        ({"target": "time"}, {"objective": "quantile", "calibrate": True}, {}, "needs held-out rows"),
        ({"target": ["time", "answer"]}, {}, {}, "must all be numbers, or all have two labels"),
        ({"target": ["time", "small"]}, {}, {"small": np.nan}, "'small' has no values"),
        ({"target": ["time", "small"]}, {"objective": "softmax"}, {}, "takes one column"),
        ({"target": "time", "weight": "small"}, {}, {"small": [1, -1] * 200}, "add up to 0"),
        ({"target": "event", "weight": "small"}, {}, {"small": lambda x: 5 * x.event - 1}, "'event' is '0'"),
    ],
)
def test_invalid_targets_and_settings_are_rejected(data, settings, replaced_columns, message):
    with pytest.raises(InputError, match=message):
        train_model(data, make_frame().assign(**replaced_columns), **settings)


@pytest.mark.parametrize("kind", ["cox", "aft"])
def test_survival_curves(kind, run_cli):
    """The event time is 10 * exp(a) times an exponential draw, and is censored at random."""
    frame = make_frame(3000)
    times = np.array([0, 2.5, 10, 30])
    rng = np.random.default_rng(2)
    event_times = 10 * np.exp(frame.a) * rng.exponential(size=3000)
    censoring_times = rng.exponential(40, 3000)
    frame = frame.assign(time=np.minimum(event_times, censoring_times), event=event_times <= censoring_times)
    settings = {
        "rounds": "auto",
        "learning_rate": 0.2,
        "max_depth": 2,
        "feature_sample": 1,
        "min_child_weight": 5,
    }
    model = train_model(OUTPUT_KINDS[kind][0], frame, **OUTPUT_KINDS[kind][1], **settings)
    output_frame = pd.read_csv(
        io.StringIO(run_cli("predict model.json table.csv --at 0 --at 2.5 --at 10 --at 30"))
    )
    assert list(output_frame) == ["prediction", "survival_0", "survival_2.5", "survival_10", "survival_30"]
    curves = model.survival(frame, times)
    assert output_frame.to_numpy()[:, 1:] == pytest.approx(curves)
    assert abs(curves - np.exp(-times / 10 / np.exp(frame[["a"]].to_numpy()))).mean() < 0.035
    if kind == "aft":
        assert model.survival(frame[:1], output_frame.prediction[0]) == pytest.approx(0.5)
    with pytest.raises(InputError, match="numbers of 0 or more"):
        model.survival(frame, [-1])
    with pytest.raises(InputError, match="all its rounds"):
        model.first_rounds(1).survival(frame, times)


def test_the_estimators_handle_every_output_kind():
    frame = make_frame()
    options = {"rounds": 12, "multi_output": "shared"}
    x = frame[FEATURES]
    indicators = frame[["a", "b"]].to_numpy() > 0
    multi_target = mpigbdt.Regressor(**options).fit(x, frame[["small", "large"]])
    assert multi_target.model_.schema.targets == ["small", "large"]
    assert np.array_equal(multi_target.predict(x), train_kind("amounts").predict(x))
    hazard = mpigbdt.Regressor(**options).fit(x, frame.time, event=frame.event)
    assert np.array_equal(hazard.predict(x), train_kind("cox").predict(x))
    quantiles = mpigbdt.Regressor(**options, **OUTPUT_KINDS["quantiles"][1]).fit(x, frame.large)
    assert np.array_equal(quantiles.predict(x), train_kind("quantiles").predict(x))
    assert mpigbdt.Classifier(**options).fit(x, indicators).score(x, indicators) > 0.95


@parametrize_output_kind
def test_cross_validation_and_init_model(kind):
    initial_model = train_kind(kind)
    settings = {"rounds": 3, "multi_output": "shared"} | OUTPUT_KINDS[kind][1]
    config = {"data": {"train": "table.csv", **OUTPUT_KINDS[kind][0]}, "model": settings, "output": False}
    result = mpigbdt.cv(config, folds=2)
    result.write(Path("folds.csv"))
    assert list(pd.read_csv("folds.csv")) == ["fold", *OUTPUT_KINDS[kind][2]]
    assert np.isfinite(result.predictions).all() and np.isfinite(list(result.mean.values())).all()
    extended_model = mpigbdt.train(config | {"model": settings | {"init_model": "model.json"}})
    assert np.array_equal(
        extended_model.first_rounds(12).predict(make_frame()), initial_model.predict(make_frame())
    )
    assert extended_model.rounds == 15 and extended_model.fitted.keys() == initial_model.fitted.keys()
