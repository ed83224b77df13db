"""External consumers of a model: LightGBM, onnxruntime, and the schema and predictor in the docs."""

import json
import re

import lightgbm
import onnx
import onnxruntime

from tests.support.launch import ROOT

MODEL_SCHEMA = json.loads((ROOT / "docs/model.schema.json").read_text())


def load_documented_predictor():
    """Return the function `raw_scores(document, row)` that docs/model-format.md prints."""
    page = (ROOT / "docs/model-format.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    return namespace["raw_scores"]


def export_to_lightgbm(model, output_directory, **options):
    """Export `model` to model.txt in `output_directory`, and return it as a LightGBM booster."""
    model.export(output_directory / "model.txt", format="lightgbm", **options)
    return lightgbm.Booster(model_file=output_directory / "model.txt")


def run_onnx_export(model, output_directory, **inputs):
    """Export `model` to model.onnx in `output_directory`, and return its predictions and raw scores."""
    path = output_directory / "model.onnx"
    model.export(path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, inputs)
