"""Load a `Model` from a model file of mpigbdt, LightGBM or XGBoost, or from its parsed JSON."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpigbdt.errors import InputError
from mpigbdt.messages import format_name_list
from mpigbdt.model.compression import read_model_bytes
from mpigbdt.model.file import parse_document, parse_json
from mpigbdt.model.foreign.categories import format_levels
from mpigbdt.model.foreign.fields import UnsupportedModelError
from mpigbdt.model.foreign.lightgbm import read_lightgbm_model
from mpigbdt.model.foreign.signatures import is_lightgbm_model, is_xgboost_model
from mpigbdt.model.foreign.xgboost import read_xgboost_model
from mpigbdt.model.model import Model
from mpigbdt.model.validation import CorruptModelError


def load_model(path: Path, classes: Sequence[Any] | None = None) -> Model:
    """Load the model file or checkpoint at `path`. Raise `InputError` if it is unreadable or invalid.

    `classes` are the labels of an imported classifier, in the order of its class indices.
    """
    content = read_model_bytes(path)
    try:
        if is_lightgbm_model(content):
            model = read_lightgbm_model(content).to_model()
        elif is_xgboost_model(content):
            model = read_xgboost_model(content).to_model()
        else:
            model = from_document(parse_json(content, path), str(path))
    except CorruptModelError as error:
        raise InputError(f"the model {path} is damaged or truncated: {error}") from None
    except UnsupportedModelError as error:
        raise InputError(f"cannot import the model {path}: {error}") from None
    return model if classes is None else _rename_classes(model, format_levels(classes), path)


def from_document(document: Any, source: str) -> Model:
    """Validate the parsed JSON `document` and return its model. `source` names it in error messages."""
    return parse_document(document, source, Model)


def _rename_classes(model: Model, labels: list[str], path: Path) -> Model:
    """Return the imported `model`, which was loaded from `path`, with `labels` as its classes."""
    if not (model.schema.imported_from and model.classes):
        raise InputError(f"classes can be set only for an imported classifier with one target, unlike {path}")
    if not len(labels) == len(set(labels)) == len(model.classes):
        raise InputError(
            f"classes must be {len(model.classes)} distinct labels for {path}, not {format_name_list(labels)}"
        )
    return replace(model, schema=replace(model.schema, classes=tuple(labels)))
