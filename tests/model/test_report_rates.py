"""With `data.exposure`, the report's lift, calibration and dependence are of rates."""

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.cli.main import run_command
from mpigbdt.jobs import report
from mpigbdt.parallel.communicator import Communicator

ROW_COUNT = 400  # Partial dependence samples them all.


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "x": random.integers(2, size=ROW_COUNT),
            "years": random.uniform(0.05, 4, ROW_COUNT),
            "log_prior": random.normal(size=ROW_COUNT) / 2,
            "weight": random.uniform(0.5, 2, ROW_COUNT),
        }
    )
    claims = random.poisson(table.years * (1 + 2 * table.x), (2, ROW_COUNT))
    return table.assign(claims=claims[0], repairs=claims[1])


@pytest.fixture
def train_and_report(tmp_path, monkeypatch):
    """Return a function that gives a model, and the points of the last line of each plot by title."""

    def run_report(table, data_settings, model_settings, report_table=None):
        points = {}

        def record_points(figure):
            axes = figure.axes[0]
            if axes.lines:
                line = axes.lines[0 if axes.get_title("left") + axes.get_title() == "Lift" else -1]
                points.setdefault(axes.get_title("left") + axes.get_title(), line.get_xydata())
            return ""

        monkeypatch.setattr(report, "to_svg", record_points)
        monkeypatch.chdir(tmp_path)
        data = {"train": table, "target": "claims", "exposure": "years"} | data_settings
        model = mpigbdt.train({"data": data, "model": {"rounds": 5} | model_settings})
        (table if report_table is None else report_table).to_csv("table.csv", index=False)
        run_command(["report", "model.json", "table.csv", "-o", "report.html"], Communicator())
        return model, points

    return run_report


@pytest.mark.parametrize("target", ["claims", ["claims", "repairs"]])
def test_model_without_skill_has_a_lift_of_one(table, train_and_report, target):
    data_settings = {"target": target, "weight": "weight", "ignore": ["log_prior"]}
    _, points = train_and_report(
        table, data_settings, {"min_gain": 1e9, "row_sample": 1, "multi_output": "separate"}
    )
    np.testing.assert_allclose(points["Lift"][:, 1], 1)
    rate = (table.weight @ table.claims) / (table.weight @ table.years)
    np.testing.assert_allclose(points["Calibration"], [[rate, rate]], rtol=1e-4)


def test_calibration_has_the_observed_rate_of_each_group(table, train_and_report):
    table.loc[::7, "claims"] = np.nan
    _, points = train_and_report(table[["x", "years", "claims"]], {}, {})
    totals = table.dropna().groupby("x").sum()
    np.testing.assert_allclose(points["Calibration"][:, 1], totals.claims / totals.years)


@pytest.mark.parametrize("is_labelled", [True, False])
def test_dependence_includes_the_offset_and_is_weighted_by_exposure(table, train_and_report, is_labelled):
    table = table[["x", "years", "log_prior", "claims"]]
    report_table = table if is_labelled else table.drop(columns="claims")
    model, points = train_and_report(table, {"offset": "log_prior"}, {}, report_table)
    expected = [[x, model.predict(table.assign(x=x)).sum() / table.years.sum()] for x in (0, 1)]
    np.testing.assert_allclose(points["x"], expected)


def test_feature_plots_have_the_rates_and_exposure_of_every_bin(table, tmp_path, monkeypatch):
    plots = {}

    def record_plot(figure):
        if figure.legends and len(figure.axes) > 1:
            plots[figure.axes[0].get_title("left")] = figure.axes
        return ""

    monkeypatch.setattr(report, "to_svg", record_plot)
    monkeypatch.setattr(report, "_TOP_FEATURE_COUNT", 0)
    monkeypatch.chdir(tmp_path)
    table = table.assign(kind=np.where(table.x, "a", "b"), size=np.exp(4 * table.log_prior))
    table.loc[:9, "size"] = np.nan
    table = table.rename(columns={"x": "<b>x"})
    table.to_csv("table.csv", index=False)
    data = {"train": "table.csv", "target": "claims", "exposure": "years", "weight": "weight"}
    settings = {"rounds": 3, "monotone": {"<b>x": 1}, "interactions": [["<b>x", "kind"]]}
    model = mpigbdt.train({"data": data, "model": settings})
    command = ["report", "model.json", "table.csv", "-o", "report.html", "--feature"]
    run_command([*command, "size"], Communicator())

    assert list(plots) == ["size", "<b>x", "kind"]
    terms = table[["years", "claims"]].assign(predicted=model.predict(table)).mul(table.weight, axis=0)
    for name in ("<b>x", "kind"):
        totals = terms.groupby(table[name]).sum()
        axes, bar_axes = plots[name]
        np.testing.assert_allclose(axes.lines[0].get_ydata(), totals.claims / totals.years)
        np.testing.assert_allclose(axes.lines[1].get_ydata(), totals.predicted / totals.years)
        np.testing.assert_allclose(bar_axes.containers[0].datavalues, totals.years)
    bar_totals = [axes.containers[0].datavalues.sum() for axes in plots["size"][2:]]
    np.testing.assert_allclose(bar_totals, [terms.years[10:].sum(), terms.years[:10].sum()])
    page = (tmp_path / "report.html").read_text()
    for text in ("Exposure</th><td>years", "&lt;b&gt;x non-decreasing", "within {&lt;b&gt;x, kind}"):
        assert text in page
    with pytest.raises(mpigbdt.InputError, match=r"--feature.*did you mean 'size'"):
        run_command([*command, "sizes"], Communicator())
