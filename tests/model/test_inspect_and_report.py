import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, f1_score

import mpigbdt
from mpigbdt.dataset.schema import Feature
from mpigbdt.model.file import save_model
from mpigbdt.model.tree_dump import format_tree_lines
from tests.support.random_models import make_random_model
from tests.support.sample_tables import make_churn_frame


class ParsedPage(HTMLParser):
    """The tag names, text nodes and link targets of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.links = []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_importance_sums_the_splits_of_each_feature(run_cli):
    summary = json.loads(run_cli("inspect houses.json --json"))
    trees = mpigbdt.load("houses.json").trees
    assert (summary["rounds"], summary["leaves"]) == (20, sum((tree.left < 0).sum() for tree in trees))
    gains = [entry["gain"] for entry in summary["importance"]]
    assert gains == sorted(gains, reverse=True)
    assert next(entry for entry in summary["importance"] if entry["feature"] == "area") == pytest.approx(
        {
            "feature": "area",
            "gain": sum(tree.gain[tree.feature == 0].sum() for tree in trees),
            "cover": sum(tree.cover[tree.feature == 0].sum() for tree in trees),
            "splits": sum((tree.feature == 0).sum() for tree in trees),
        }
    )
    assert "'no', 'yes' (positive: 'yes')" in run_cli("inspect churn.json")


def test_a_tree_is_shown_with_names(run_cli):
    stored_path = Path(__file__).with_name("version-1.json")
    text = "".join(run_cli(f"inspect --tree {tree_index}", str(stored_path)) for tree_index in range(6))
    for expected in (
        "Tree 4 (round 2, class dear)",
        "age is present",
        "district in {",
        "sold <= 202",
        "no: leaf",
    ):
        assert expected in text
    nodes = json.loads(run_cli("inspect houses.json --tree 0 --json"))["nodes"]
    assert [node.get("value", 0) for node in nodes] == mpigbdt.load("houses.json").trees[0].value.tolist()


def test_a_deep_tree_with_control_codes_gives_short_printable_lines():
    model = make_random_model(rounds=1, leaves=5000, is_chain=True, features=(Feature("a\x1b[2J\n"),))
    lines = list(format_tree_lines(model, 0))
    assert len(lines) == 1 + len(model.trees[0].left) > 2000
    assert all(len(line) < 250 and line.isprintable() for line in lines)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("houses.json", ["Learning curves", "Feature importance", "The first tree"]),
        ("houses.json new.csv", ["Partial dependence"]),
        ("houses.json houses.csv", ["Residuals by prediction", "Lift", "Partial dependence"]),
        ("churn.json churn.csv", ["ROC", "Calibration", "Lift", "Confusion matrix"]),
    ],
)
def test_the_report_has_the_plots_of_the_task_and_is_self_contained(run_cli, files, expected):
    run_cli(f"report {files} -o report.html")
    page = ParsedPage("report.html")
    assert set(expected) <= set(page.texts)
    assert all(link.startswith(("#", "data:")) for link in page.links)


@pytest.mark.slow
def test_a_threshold_decides_the_label_in_every_command(run_cli):
    probabilities = mpigbdt.load("churn.json").predict(make_churn_frame())[:, 1]
    is_positive = make_churn_frame().churn == "yes"
    threshold = np.sort(probabilities)[60]
    is_predicted_positive = probabilities >= threshold
    run_cli(f"predict churn.json churn.csv --threshold {threshold} -o labels.csv")
    assert np.array_equal(pd.read_csv("labels.csv").prediction == "yes", is_predicted_positive)
    values = json.loads(run_cli(f"evaluate churn.json churn.csv --threshold {threshold} --json"))
    assert values["f1"] == pytest.approx(f1_score(is_positive, is_predicted_positive))
    assert values["accuracy"] == pytest.approx((is_positive == is_predicted_positive).mean())
    run_cli(f"report churn.json churn.csv --threshold {threshold} -o report.html")
    assert set(map(str, confusion_matrix(is_positive, is_predicted_positive).ravel())) - {"0"} <= set(
        ParsedPage("report.html").texts
    )
    for arguments in ("houses.json houses.csv --threshold 0.5", "churn.json churn.csv --threshold nan"):
        with pytest.raises(mpigbdt.InputError, match="--threshold"):
            run_cli(f"predict {arguments}")


@pytest.mark.slow
def test_names_in_the_report_are_escaped(run_cli):
    names = ["<script>", "$x_$", "_价格&amp;"]
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((200, 3)), columns=names)
    frame["</title><b>"] = np.array([f"{name}!" for name in names])[frame.to_numpy().argmax(axis=1)]
    frame["$x_$"] = np.where(frame["$x_$"] > 0.5, "<i>", "$\\bad$")
    frame.to_csv("<u>.csv", index=False)
    mpigbdt.train({"data": {"train": "<u>.csv", "target": -1}, "model": {"rounds": 3}, "output": "<s>.json"})
    run_cli("report <s>.json <u>.csv -o report.html")
    page = ParsedPage("report.html")
    assert {*names, "$x_$!", "<i>", "$\\bad$", "</title><b>", "<s>.json"} <= set(page.texts)
    assert not page.tags & {"script", "b", "i", "u", "s"}


@pytest.mark.slow
def test_reports_on_ranking_and_on_degenerate_models(run_cli):
    make_churn_frame().assign(query=np.arange(300) // 10, grade=np.arange(300) % 3, flat=1e20).to_csv(
        "degenerate.csv", index=False
    )
    for data, objective, expected in [
        ({"target": "grade", "group": "query"}, "lambdarank", "Scores by grade"),
        ({"target": "flat"}, "squared_error", "Residuals by prediction"),
    ]:
        mpigbdt.train(
            {"data": {"train": "degenerate.csv", **data}, "model": {"rounds": 2, "objective": objective}}
        )
        run_cli("report model.json degenerate.csv -o report.html")
        assert expected in ParsedPage("report.html").texts
    save_model(make_random_model(rounds=0), Path("empty.json"))
    run_cli("report empty.json -o report.html")
    assert "squared_error" in ParsedPage("report.html").texts
