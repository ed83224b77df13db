"""The registry holds every property of a loss."""

import ast
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.cli.main import run_command
from mpigbdt.errors import InputError
from mpigbdt.objectives.base import Objective, compute_mean_at_offsets
from mpigbdt.objectives.registry import OBJECTIVES, choose_objective
from mpigbdt.parallel.communicator import Communicator
from tests.support.launch import ROOT


class Expectile(Objective):
    """Squared error that counts nine times as much where the score is too low."""

    name = loss_name = default_metric = "expectile"

    def compute_base_score(self, labels, comm):
        return np.array([compute_mean_at_offsets(np.subtract, labels, comm)])

    def compute_pointwise_gradients(self, target, score, gradient, hessian):
        hessian[:] = np.where(score < target, 9.0, 1.0)
        gradient[:] = hessian * (score - target)

    def compute_pointwise_losses(self, target, score):
        return np.where(score < target, 9.0, 1.0) * (score - target) ** 2


def test_a_new_loss_is_one_class_and_one_registry_line(monkeypatch, tmp_path, capsys):
    def get_command_output(line):
        run_command(line.split(), Communicator())
        return capsys.readouterr().out

    monkeypatch.setitem(OBJECTIVES, "expectile", Expectile)
    monkeypatch.chdir(tmp_path)
    x = np.repeat([0.5, 1.5], 100)
    pd.DataFrame({"x": x, "y": 5 * (x > 1) + np.tile([0, 1], 100)}).to_csv("a.csv", index=False)
    Path("a.yaml").write_text(
        "data: {train: a.csv, target: y}\n"
        "model: {objective: expectile, metrics: expectile, rounds: 40, learning_rate: 0.5, row_sample: 1}\n"
    )
    min_loss = (9 * 0.1**2 + 0.9**2) / 2

    get_command_output("train a.yaml")
    predictions = list(map(float, get_command_output("predict model.json a.csv").split()[1:]))
    assert predictions == pytest.approx(np.repeat([0.9, 5.9], 100), abs=1e-3)
    assert json.loads(get_command_output("evaluate model.json a.csv --json"))["expectile"] == pytest.approx(
        min_loss
    )
    folds = json.loads(get_command_output("cv a.yaml --folds 2 --json"))
    assert folds["mean"]["expectile"] == pytest.approx(min_loss, rel=0.1)
    get_command_output("report model.json a.csv -o a.html")
    assert "<th>expectile</th><td>0.45</td>" in Path("a.html").read_text()
    with pytest.raises(InputError, match="no objective like expectile"):
        get_command_output("export model.json --format lightgbm -o a.txt")

    monkeypatch.delitem(OBJECTIVES, "expectile")
    with pytest.raises(InputError, match="'expectile' is not an objective"):
        mpigbdt.load("model.json")


def test_no_other_package_names_an_objective():
    def iter_tokens(path):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Constant(str(token)) | ast.alias(token) | ast.Attribute(attr=token):
                    yield token

    names = {*OBJECTIVES, *(objective.__name__ for objective in OBJECTIVES.values())}
    package = ROOT / "mpigbdt"
    # These translate to or from other libraries, which have their own objectives.
    translators = [package / name for name in ("conversion", "model/export", "model/foreign")]
    matches = {
        (str(path.relative_to(package)), token)
        for path in package.rglob("*.py")
        if path.parent not in (package / "objectives", *translators)
        for token in iter_tokens(path)
        if token in names
        and not (token == "quantile" and f'"{token}"' not in path.read_text())  # It is also a function.
    }
    assert matches == {("config/parameter_aliases.py", "quantile")}  # It is scikit-learn's name for `alpha`.


@pytest.mark.parametrize(
    ("distinct_count", "is_text", "is_integer", "has_exposure", "expected"),
    [
        (2, False, True, False, "logistic"),
        (2, True, False, False, "logistic"),
        (3, True, False, False, "softmax"),
        (3, False, True, False, "squared_error"),
        (2, False, True, True, "poisson"),
        (3, False, False, True, "tweedie"),
    ],
)
def test_auto_chooses_by_the_target_column(distinct_count, is_text, is_integer, has_exposure, expected):
    properties = {
        "distinct_count": distinct_count,
        "is_text": is_text,
        "is_integer": is_integer,
        "has_exposure": has_exposure,
    }
    assert choose_objective(**properties) == expected


def test_auto_rejects_an_exposure_for_class_labels():
    with pytest.raises(InputError, match=r"Remove data\.exposure"):
        choose_objective(distinct_count=2, is_text=True, is_integer=False, has_exposure=True)
