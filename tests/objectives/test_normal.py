"""The objective `normal`: its calibration, its robustness, and its outputs in commands and exports."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.metrics import r2_score

import mpigbdt
from mpigbdt.dataset.table import Labels
from mpigbdt.errors import InputError
from mpigbdt.metrics.registry import make_metrics
from tests.support.objective_samples import SERIAL_COMM, SERIAL_POOL
from tests.support.training_job import run_in_process

Z_90 = norm.ppf(0.95)
QUICK_SETTINGS = {"preset": "fast", "learning_rate": 0.25, "max_depth": 3, "feature_sample": 1}

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_rows(row_count, seed=0):
    """Return features, a target whose noise depends on the second one, and the true deviation."""
    rng = np.random.default_rng(seed)
    x = rng.random((row_count, 3))
    stddev = np.exp(2 * x[:, 1] - 1)
    return x, 6 * x[:, 0] + stddev * rng.normal(size=row_count), stddev


def fit_regressor(x, y, sample_weight=None, eval_set=None, **settings):
    settings = {"objective": "normal", "threads": 1} | QUICK_SETTINGS | settings
    return mpigbdt.Regressor(**settings).fit(x, y, sample_weight, eval_set)


def compute_coverage(regressor, x, y):
    mean, stddev = regressor.predict(x, return_std=True)
    return np.mean(abs(y - mean) <= Z_90 * stddev, axis=0)


def test_the_interval_covers_each_fifth_of_the_true_deviation():
    x, y, _ = make_rows(4000)
    test_x, test_y, true_stddev = make_rows(20_000, seed=1)
    regressor = fit_regressor(x, y)
    for rows in np.array_split(np.argsort(true_stddev), 5):
        assert compute_coverage(regressor, test_x[rows], test_y[rows]) == pytest.approx(0.9, abs=0.035)
    mean, stddev = regressor.predict(test_x, return_std=True)
    assert norm.logpdf(test_y, mean, stddev).mean() > norm.logpdf(test_y, mean, np.std(test_y - mean)).mean()
    baseline = fit_regressor(x, y, objective="squared_error")
    assert regressor.score(test_x, test_y) == r2_score(test_y, mean) > baseline.score(test_x, test_y) - 0.02
    with pytest.raises(ValueError, match="return_std=True needs objective='normal', not 'squared_error'"):
        baseline.predict(test_x, return_std=True)


@pytest.mark.parametrize("rounds", ["auto", 30])
@pytest.mark.parametrize(("scale", "offset"), [(2.0**-100, 0), (2.0**200, 0), (1, 1e9)])
def test_predictions_follow_the_scale_and_offset_of_the_target(scale, offset, rounds):
    x, y, _ = make_rows(300)
    expected_mean, expected_stddev = fit_regressor(x, y, rounds=rounds).predict(x, return_std=True)
    mean, stddev = fit_regressor(x, y * scale + offset, rounds=rounds).predict(x, return_std=True)
    assert (mean - offset) / scale == pytest.approx(expected_mean, abs=0.02)
    assert stddev / scale == pytest.approx(expected_stddev, rel=0.02)


def test_a_noiseless_target_has_the_deviation_of_the_approximation_error():
    x, _, _ = make_rows(5000)
    y = np.sin(5 * x[:, 0]) + x[:, 1]
    assert compute_coverage(fit_regressor(x[:600], y[:600]), x[600:], y[600:]) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("rounds", ["auto", 300])
def test_an_exactly_fitted_target_keeps_a_positive_deviation(rounds):
    x = np.arange(120)[:, None] % 3
    mean, stddev = fit_regressor(x, 2.5 * x[:, 0], rounds=rounds).predict(x, return_std=True)
    assert (abs(mean - 2.5 * x[:, 0]) < 3 * stddev).all() and ((stddev > 1e-7) & (stddev < 1e-3)).all()


@pytest.mark.parametrize(
    "y", [[3.0], [1.0, 2.5], [0.0, 4.0, 1.0, 9.0, 2.0], [0.0] * 20, [0.0] * 11 + [1e6], [0.0] * 59 + [1e6]]
)
def test_tiny_tables_have_a_deviation_near_that_of_the_target(y):
    x, _, _ = make_rows(len(y))
    _, stddev = fit_regressor(x, y).predict(x, return_std=True)
    assert (stddev > 0).all() and np.median(stddev) == pytest.approx(np.std(y), rel=0.6, abs=1e-12)


def test_weights_select_the_deviation_and_rows_without_weight_have_no_effect():
    x, _, _ = make_rows(1500)
    y = np.random.default_rng(1).normal(size=1500) * np.tile([1, 5, 1e12], 500)
    _, stddev = fit_regressor(x, y, np.tile([15, 1, 0], 500)).predict(x, return_std=True)
    assert np.median(stddev) == pytest.approx(np.sqrt((15 + 25) / 16), rel=0.15)


@pytest.mark.parametrize("multi_output", ["separate", "shared"])
def test_each_target_is_calibrated_on_its_own_scale(multi_output):
    x, y, _ = make_rows(6000)
    targets = np.column_stack([y, 1e-9 * (x[:, 2] + np.random.default_rng(1).normal(size=6000))])
    train_targets = targets[:1000].copy()
    train_targets[::4, 1] = np.nan
    regressor = fit_regressor(x[:1000], train_targets, multi_output=multi_output)
    assert compute_coverage(regressor, x[1000:], targets[1000:]) == pytest.approx([0.9, 0.9], abs=0.04)
    assert regressor.score(x, targets) == pytest.approx(r2_score(targets, regressor.predict(x)))


def test_a_target_without_held_out_values_cannot_be_calibrated():
    x, y, _ = make_rows(100)
    eval_set = (x, np.column_stack([y, np.full(100, np.nan)]))
    with pytest.raises(InputError, match="no held-out row has a value"):
        fit_regressor(x, np.column_stack([y, y]), eval_set=eval_set, rounds=2, calibrate=True)


def test_metrics_equal_those_of_scipy_and_the_history_is_calibrated():
    x, y, _ = make_rows(1000)
    weight = np.linspace(0.5, 2, 500)
    metric_names = ["nll", "coverage", "rmse"]
    eval_set = (x[500:], y[500:], weight)
    model = fit_regressor(x[:500], y[:500], weight, eval_set, metrics=metric_names).model_
    mean, stddev = model.predict(x[500:]).T
    residuals = y[500:] - mean
    terms = [-norm.logpdf(residuals, scale=stddev), abs(residuals) <= Z_90 * stddev, residuals**2]
    expected = np.average(terms, axis=1, weights=weight) ** [1, 1, 0.5]
    arguments = (Labels(y[500:], weight), model.predict(x[500:], raw=True).T.copy(), SERIAL_COMM, SERIAL_POOL)
    assert [metric(*arguments) for metric in make_metrics(metric_names, model.objective)] == pytest.approx(
        expected
    )
    assert [model.history["valid"][name][model.rounds - 1] for name in metric_names] == pytest.approx(
        expected, 1e-4
    )


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        ({"offset": "x"}, {}, "data.offset would also apply"),
        ({}, {"base_score": 2}, "model.base_score would also apply"),
        ({}, {"monotone": {"x": 1}}, "model.monotone would also apply"),
        ({"weight": "w"}, {}, "negative weights"),
        ({"weight": "w", "target": ["y", "z"]}, {}, "negative weights"),
    ],
)
def test_unsupported_settings_are_rejected(data, model, message):
    table = {"x": [1, 2, 3], "w": [2, -1, 2], "y": [0.5, 1, 4], "z": [3, 1, 0.5]}
    data = {"train": table, "target": "y"} | data
    with pytest.raises(InputError, match=message):
        mpigbdt.train({"data": data, "model": {"objective": "normal"} | model, "output": False})


def write_config(model_settings):
    """Write config.yaml and its table of the targets `a` and `b` in the working directory."""
    x, y, _ = make_rows(3400)
    frame = pd.DataFrame({"u": x[:, 0], "v": x[:, 1], "a": y, "b": 1000 * y[::-1]})
    frame[:400].to_csv("train.csv", index=False)
    frame[400:].to_csv("test.csv", index=False)
    data = {"train": "train.csv", "target": ["a", "b"]}
    pd.Series({"data": data, "model": QUICK_SETTINGS | model_settings}).to_json("config.yaml")
    return frame[400:].reset_index(drop=True)


OUTPUT_CASES = {
    "normal": ({"objective": "normal"}, ["prediction_a", "stddev_a", "prediction_b", "stddev_b"]),
    "quantiles": (
        {"objective": "quantile", "alpha": [0.05, 0.95]},
        ["quantile_0.05_a", "quantile_0.95_a", "quantile_0.05_b", "quantile_0.95_b"],
    ),
}


def compute_interval_coverages(case, predictions, frame):
    """Return each target's coverage by the 90% intervals of `predictions` [rows, 4]."""
    first, second = np.asarray(predictions).reshape(-1, 2, 2).transpose(2, 0, 1)
    lower, upper = (first - Z_90 * second, first + Z_90 * second) if case == "normal" else (first, second)
    assert (lower <= upper).all()
    targets = frame[["a", "b"]].to_numpy()
    return np.mean((lower <= targets) & (targets <= upper), axis=0)


@pytest.mark.parametrize("case", OUTPUT_CASES)
def test_the_commands_with_several_targets(case, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    model_settings, expected_columns = OUTPUT_CASES[case]
    frame = write_config(model_settings)
    run_in_process("train", "config.yaml")
    run_in_process("predict", "model.json", "test.csv", "-o", "predictions.csv")
    predictions = pd.read_csv("predictions.csv")
    assert list(predictions) == expected_columns
    coverages = compute_interval_coverages(case, predictions, frame)
    assert coverages == pytest.approx([0.9, 0.9], abs=0.05)
    assert '"format_version": 3' in (tmp_path / "model.json").read_text()

    capfd.readouterr()
    run_in_process("evaluate", "model.json", "test.csv")
    assert f"{coverages.mean():.3f}"[:-1] in capfd.readouterr().out.partition("coverage")[2].splitlines()[0]
    model = mpigbdt.load("model.json")
    assert model.contributions(frame[:9]).sum(axis=2) == pytest.approx(model.predict(frame[:9], raw=True))

    run_in_process("cv", "config.yaml", "--folds", 2, "-o", "folds.csv")
    assert set(expected_columns) <= set(pd.read_csv("folds.csv"))
    run_in_process(
        "train", "config.yaml", "model.init_model=model.json", "data.valid=test.csv", "output=more.json"
    )
    continued_predictions = mpigbdt.load("more.json").predict(frame)
    assert compute_interval_coverages(case, continued_predictions, frame) == pytest.approx(
        [0.9, 0.9], abs=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", OUTPUT_CASES)
def test_tune_and_report_with_several_targets(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_settings, expected_columns = OUTPUT_CASES[case]
    frame = write_config(model_settings)
    run_in_process("tune", "config.yaml", "--trials", 3)
    predictions = mpigbdt.load("model.json").predict(frame)
    assert compute_interval_coverages(case, predictions, frame) == pytest.approx([0.9, 0.9], abs=0.05)
    run_in_process("report", "model.json", "train.csv", "-o", "report.html")
    assert expected_columns[2] in (tmp_path / "report.html").read_text()
