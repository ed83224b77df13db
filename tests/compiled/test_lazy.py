import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from mpigbdt.compiled import arithmetic, kernel
from mpigbdt.dataset.schema import Feature
from mpigbdt.model.model import SERIAL_POOL
from mpigbdt.model.traversal import add_scores_with_numpy
from tests.support.random_models import compute_reference_scores, make_random_model, make_random_rows

PREDICT_PROGRAM = """import sys
from mpigbdt.__main__ import start
start()
assert "numba" not in sys.modules
"""


@pytest.mark.parametrize("function", [arithmetic.exp, arithmetic.log])
def test_the_interpreter_gives_the_bits_of_the_kernel(function, monkeypatch):
    generator = np.random.default_rng(0)
    special_values = [0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 1e308, -1e308, 709.5, -708.5]
    values = np.append(generator.normal(size=3000) * 10 ** generator.uniform(-5, 3, 3000), special_values)
    expected = function(values)
    monkeypatch.setattr(kernel, "reserve_fallback_time", lambda seconds: True)
    assert np.array_equal(function(values), expected, equal_nan=True)


@pytest.mark.parametrize("options", [{"rounds": 0}, {"leaves": 1}, {"leaves": 90}, {"objective": "softmax"}])
def test_numpy_scores_equal_the_reference_predictor(options):
    model = make_random_model(**options)
    rows = make_random_rows(200)
    scores = np.repeat(np.array(model.base_score)[:, None], 201, axis=1)
    add_scores_with_numpy(model.forest, rows, scores, 1)
    assert np.array_equal(scores[:, 1:].T, compute_reference_scores(model, rows))


@pytest.mark.parametrize("objective", ["poisson", "logistic", "softmax"])
def test_predict_on_a_small_file_does_not_import_numba(objective, tmp_path):
    x = np.random.default_rng(1).normal(size=(200, 2)).round(3)
    model = make_random_model(objective=objective, features=(Feature("x0"), Feature("x1")))
    model.save(tmp_path / "model.json.zst")
    np.savetxt(tmp_path / "rows.csv", x, "%.3f", ",", header="x0,x1", comments="")
    arguments = ["predict", tmp_path / "model.json.zst", tmp_path / "rows.csv"]
    output = subprocess.check_output([sys.executable, "-c", PREDICT_PROGRAM, *arguments], timeout=60)
    expected = model.predict(x).reshape(200, -1)
    predictions = np.loadtxt(output.splitlines(), str, delimiter=",", skiprows=1, ndmin=2)
    assert np.array_equal(predictions[:, -expected.shape[1] :].astype(float), expected)


def test_numpy_scores_shared_trees():
    model = make_random_model(objective="softmax")
    trees = [replace(tree, value=tree.value[:, None] * [1, -2, 3]) for tree in model.trees]
    model = replace(model, trees=trees, base_score=(0.0, 0.0, 0.0))
    rows = make_random_rows(100)
    scores = np.zeros((3, 100))
    add_scores_with_numpy(model.forest, rows, scores, 0)
    assert np.array_equal(scores, model.compute_raw_scores(rows, None, SERIAL_POOL))
