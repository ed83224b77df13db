"""Properties of a trained model: it saves, loads, predicts, explains and exports consistently."""

import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mpigbdt
from tests.whole_jobs.job_inputs import build_prediction_input
from tests.whole_jobs.random_jobs import EXTRA_ROW_COUNT

LIGHTGBM_ZERO_THRESHOLD = float(np.float32(1e-35))
RELATIVE_TOLERANCE = 1e-9


def check_model(job, model, model_path):
    """Check `model`, which `job` returned and wrote to `model_path`, on training rows and unseen rows."""
    directory = model_path.parent
    loaded_model = mpigbdt.load(model_path)
    loaded_model.save(directory / "copy.json")
    assert (directory / "copy.json").read_bytes() == model_path.read_bytes(), "load and save changed the file"

    rows = pd.concat([job.table[:EXTRA_ROW_COUNT], job.table[-EXTRA_ROW_COUNT:]], ignore_index=True)
    table = build_prediction_input(job, rows)
    raw_scores = model.predict(table, raw=True, threads=1)
    predictions = model.predict(table, threads=1)
    assert len(predictions) == len(rows) and np.isfinite(predictions).all()
    assert_array_equal(loaded_model.predict(table, raw=True, threads=job.thread_count), raw_scores)
    assert_array_equal(loaded_model.predict(table, threads=job.thread_count), predictions)

    contributions = loaded_model.contributions(table, threads=job.thread_count)
    assert_close(contributions.sum(axis=-1), raw_scores, "sum of contributions")
    check_onnx_export(job, loaded_model, rows, raw_scores, predictions, directory / "model.onnx")
    check_lightgbm_export(job, loaded_model, rows, raw_scores, predictions, directory / "model.txt")
    check_training_loss(job, loaded_model)


def assert_close(actual, expected, description):
    """Assert equality up to the rounding error of sums of numbers as large as those of `expected`."""
    tolerance = RELATIVE_TOLERANCE * np.max(abs(expected), initial=1e-6)
    assert_allclose(np.reshape(actual, expected.shape), expected, rtol=0, atol=tolerance, err_msg=description)


def check_onnx_export(job, model, rows, raw_scores, predictions, path):
    """Compare onnxruntime's outputs for `rows` with the model's own."""
    model.export(path, format="onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    inputs = {role: rows[[role]].to_numpy() for role in ("offset", "exposure") if role in rows}
    inputs["features"] = model.matrix(build_prediction_input(job, rows), format="onnx")
    onnx_predictions, onnx_raw_scores = onnxruntime.InferenceSession(path, options).run(None, inputs)
    assert_close(onnx_raw_scores, raw_scores, "ONNX raw scores")
    assert_close(onnx_predictions, predictions, "ONNX predictions")


def is_tiny(values):
    """Whether each of `values` is nonzero, but read as zero by LightGBM."""
    return (values != 0) & (abs(values) <= LIGHTGBM_ZERO_THRESHOLD)


def get_expected_lightgbm_error(job, model):
    """Return a pattern for the documented reason why the export must fail, or None."""
    if isinstance(job.data_settings["target"], list) or isinstance(job.model_settings.get("alpha"), list):
        return "LightGBM predicts only one"
    if job.model_settings["objective"] == "normal":
        return "LightGBM has no objective like normal"
    if any(is_tiny(tree.threshold[tree.left >= 0]).any() for tree in model.trees):
        return "within 1e-35 of zero"
    return None


def check_lightgbm_export(job, model, rows, raw_scores, predictions, path):
    """Compare LightGBM's outputs for `rows` with the model's own."""
    if expected_error := get_expected_lightgbm_error(job, model):
        with pytest.raises(mpigbdt.InputError, match=expected_error):
            model.export(path, format="lightgbm", without_offset=True)
        return
    has_offset = "offset" in rows or "exposure" in rows
    model.export(path, format="lightgbm", without_offset=has_offset)
    booster = lightgbm.Booster(model_file=path)
    matrix = model.matrix(build_prediction_input(job, rows), format="lightgbm")
    is_compared = ~is_tiny(matrix).any(axis=1)
    offsets = np.asarray(rows.get("offset", 0) + np.log(rows.get("exposure", 1)))
    lightgbm_raw_scores = (booster.predict(matrix, raw_score=True, num_threads=1).T + offsets).T
    assert_close(lightgbm_raw_scores[is_compared], raw_scores[is_compared], "LightGBM raw scores")
    if not has_offset:
        expected = predictions[:, 1] if predictions.ndim > raw_scores.ndim else predictions
        actual = booster.predict(matrix, num_threads=1)
        assert_close(actual[is_compared], expected[is_compared], "LightGBM predictions")


def check_training_loss(job, model):
    """Check that `predict` routes the training rows as training did, where the history can show that."""
    loss_name = {"squared_error": "mse", "absolute_error": "mae"}.get(job.model_settings["objective"])
    has_all_rows = job.data_settings["target"] == "y" and "valid_fraction" not in job.data_settings
    if not loss_name or not has_all_rows or model.derived or model.rounds <= job.init_model_rounds:
        return
    rows = job.table[: job.train_row_count].dropna(subset="y")
    errors = abs(model.predict(build_prediction_input(job, rows)) - rows["y"].to_numpy())
    loss = np.average(errors**2 if loss_name == "mse" else errors, weights=rows.get("weight"))
    assert model.history["train"][loss_name][model.rounds - 1] == pytest.approx(loss, rel=1e-6, abs=1e-20)
