import copy
import dataclasses
import json
import math
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpigbdt
from mpigbdt.dataset.schema import Feature
from mpigbdt.errors import InputError, MpigbdtError
from mpigbdt.model.document import Document
from mpigbdt.model.export.lightgbm_text import to_lightgbm_text
from mpigbdt.model.file import save_model, to_document
from mpigbdt.model.loading import from_document
from mpigbdt.model.summary import format_summary_lines
from mpigbdt.model.tree_dump import format_tree_lines
from tests.support.model_consumers import (
    MODEL_SCHEMA,
    load_documented_predictor,
)
from tests.support.random_models import make_random_model, make_random_rows

VERSION_1_PATH = Path(__file__).with_name("version-1.json")
DOCUMENT = to_document(make_random_model(objective="softmax", rounds=1, leaves=9))


def reject_constant(token):
    """Fail on a NaN or Infinity token, as the `parse_constant` hook of `json.loads`."""
    raise AssertionError(f"{token} is not strict JSON")


@pytest.fixture
def saved_model(tmp_path):
    """Return a softmax model and the path of its file."""
    model = make_random_model(objective="softmax", leaves=40)
    model.history["valid"] = {"auc": [math.nan, 0.5]}
    save_model(model, tmp_path / "model.json")
    return model, tmp_path / "model.json"


def test_a_model_round_trips_exactly(saved_model, tmp_path):
    model, path = saved_model
    loaded = mpigbdt.load(path)
    rows = make_random_rows(200)
    assert np.array_equal(loaded.predict(rows, codes=True), model.predict(rows, codes=True))
    assert (loaded.schema, loaded.settings) == (model.schema, model.settings)
    save_model(loaded, tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == path.read_bytes()


def test_the_file_is_strict_json_and_fits_the_published_schema(saved_model):
    document = json.loads(saved_model[1].read_bytes(), parse_constant=reject_constant)
    jsonschema.validate(document, MODEL_SCHEMA)
    assert document["history"]["valid"]["auc"] == [None, 0.5]
    assert any(tree["presence"] for tree in document["trees"])
    required = [key for key, field in Document.model_fields.items() if field.is_required()]
    assert list(document) == MODEL_SCHEMA["required"] == required
    for name, definition in Document.model_json_schema()["$defs"].items():
        assert MODEL_SCHEMA["$defs"][name]["required"] == definition["required"]


def test_the_published_schema_has_every_objective():
    expected = Document.model_json_schema()["properties"]["objective"]["enum"]
    assert MODEL_SCHEMA["properties"]["objective"]["enum"] == expected


def test_the_documented_predictor_is_bit_identical(saved_model):
    model, path = saved_model
    predict_row = load_documented_predictor()
    document = json.loads(path.read_bytes())
    rows = make_random_rows(100)
    for row, expected in zip(rows.tolist(), model.predict(rows, raw=True, codes=True).tolist(), strict=True):
        row_by_name = {
            feature.name: feature.levels[int(value)] if feature.levels else value
            for feature, value in zip(model.schema.features, row, strict=True)
            if not math.isnan(value)
        }
        assert predict_row(document, row_by_name) == expected
    assert document["format_version"] == 2


def test_a_model_with_an_ordinal_feature_has_format_version_3():
    feature = Feature("size", "ordinal", ("30", "20", "10"))
    model = make_random_model(rounds=4, features=(Feature("size"),), boundary_values=np.array([0.5, 1.5]))
    model = dataclasses.replace(model, schema=dataclasses.replace(model.schema, features=(feature,)))
    document = to_document(model)
    assert document["format_version"] == 3
    jsonschema.validate(document, MODEL_SCHEMA)
    predict_row = load_documented_predictor()
    expected = from_document(document, "model").predict({"size": list(feature.levels)}, raw=True)
    assert [predict_row(document, {"size": level})[0] for level in feature.levels] == expected.tolist()


def test_a_stored_model_of_version_1_still_opens():
    """Never regenerate this file: it represents the models that users already have."""
    model = mpigbdt.load(VERSION_1_PATH)
    rows = [[50, None, "harbour", "2022-02-01"], [180, 30, "hills", "2024-06-01"], [None, 5, "new", None]]
    assert model.classes == ["cheap", "dear", "middling"]
    assert model.predict(rows, raw=True, codes=True).tolist() == [
        [0.2634139620031168, -0.3945572621796707, 0.36306966182084194],
        [-0.8499921917018611, 1.3732511852313014, -0.7552549399200637],
        [-0.8499921917018611, -0.89184481085584, 0.7310487048016209],
    ]
    jsonschema.validate(json.loads(VERSION_1_PATH.read_bytes()), MODEL_SCHEMA)


def test_a_tree_that_is_not_finite_is_never_saved(saved_model):
    model, path = saved_model
    original_bytes = path.read_bytes()
    nan_tree = dataclasses.replace(model.trees[0], value=model.trees[0].value + np.nan)
    with pytest.raises(MpigbdtError, match="not finite"):
        save_model(dataclasses.replace(model, trees=[nan_tree] * 3), path)
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[: len(text) // 2], r"truncated: .* line \d+"),
        (lambda text: b"", "is not a model"),
        (lambda text: b"a,b\n1,2\n", "is not a model"),
        (lambda text: b'{"booster": {}}', "not an mpigbdt model"),
        (lambda text: b'{"a":' * 100_000, "damaged"),
        (lambda text: text.replace(b'version": 2', b'version": 4'), "format_version 4.*upgrade"),
        (lambda text: text.replace(b'"value":[0', b'"value":[NaN'), "damaged"),
        (lambda text: text.replace(b'"value":[0', b'"value":[1e999'), "damaged"),
        (
            lambda text: text.replace(b'"left":[1,', b'"left":[999,', 1),
            "tree 0, node 0: a child is out of range",
        ),
        (lambda text: text.replace(b'"left":[1,', b'"left":[0,', 1), "tree 0, node 0: .*cycle"),
        (lambda text: text.replace(b'"left":[1,', b'"left":[2,', 1), "no parent, or several"),
        (lambda text: text.replace(b'"left":[1,', b'"left":["1",', 1), r"trees\.0\.left\.0"),
        (lambda text: text.replace(b'"left":[1,', b'"left":[1.0,', 1), r"trees\.0\.left\.0"),
        (lambda text: text.replace(b'"left":[1,', b'"left":[4294967297,', 1), r"trees\.0\.left\.0"),
        (lambda text: text.replace(b'"left":[1,', b'"left":[[1,1],', 1), r"trees\.0\.left\.0"),
        (lambda text: text.replace(b'"left":[1,', b'"left":[', 1), "tree 0: left has 68 entries"),
        (lambda text: text.replace(b'"cover":[', b'"cover":[-', 1), r"trees\.0\.cover\.0"),
        (lambda text: text.replace(b'"gain":', b'"gains":', 1), r"trees\.0\.gain"),
        (lambda text: text.replace(b'"categories":{"', b'"categories":{"0', 1), r"trees\.0\.categories"),
        (lambda text: text.replace(b',"t149"', b""), "categories are out of range"),
        (lambda text: text.replace(b'"alpha":0.9', b'"alpha":9'), r"settings\.alpha"),
        (lambda text: text.replace(b',"eel"', b""), "base_score"),
    ],
)
def test_a_damaged_file_is_rejected_with_its_path(saved_model, corrupt, message):
    _, path = saved_model
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=message) as exception_info:
        mpigbdt.load(path)
    assert str(path) in str(exception_info.value)


def test_any_number_of_unknown_keys_is_ignored(saved_model, tmp_path):
    document = to_document(saved_model[0])
    path = tmp_path / "many_keys.json"
    path.write_text(json.dumps({f"key_{index}": index for index in range(50_000)} | document))
    assert to_document(mpigbdt.load(path)) == document


def test_a_byte_order_mark_is_accepted(saved_model):
    model, path = saved_model
    path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig")
    assert mpigbdt.load(path).schema == model.schema


def test_a_missing_file_or_a_directory_is_rejected(tmp_path):
    for path in (tmp_path / "absent.json", tmp_path):
        with pytest.raises(InputError, match="cannot read the model"):
            mpigbdt.load(path)


REPLACEMENT_VALUES = st.integers(-2, 20) | st.sampled_from(
    [
        None,
        True,
        "",
        "auto",
        "categorical",
        "datetime",
        "logistic",
        0.5,
        -1e308,
        2**31,
        2**63 - 1,
        [],
        [0],
        {},
    ]
)


@pytest.mark.slow
@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_corruption_gives_a_clear_error_or_a_usable_model(data):
    document = copy.deepcopy(DOCUMENT)
    for _ in range(data.draw(st.integers(1, 2))):
        container = document
        key = data.draw(st.sampled_from([*document, *["trees"] * 20 * ("trees" in document)]))
        while isinstance(child := container[key], list | dict) and child and data.draw(st.integers(0, 9)) < 9:
            container = child
            key = data.draw(st.sampled_from(list(child) if isinstance(child, dict) else range(len(child))))
        if data.draw(st.integers(0, 5)) < 5:
            container[key] = copy.copy(data.draw(REPLACEMENT_VALUES))
        else:
            del container[key]
    try:
        model = from_document(document, "x.json")
    except InputError as error:
        assert "x.json" in str(error)
        return
    rows = make_random_rows(70, features=model.schema.features)
    with np.errstate(all="ignore"):
        raw = model.predict(rows, raw=True, codes=True)
        total = model.contributions(rows, codes=True).sum(axis=-1)
        scale = np.abs([*model.forest.value, *model.base_score]).max()
        assert scale > 1e300 or total == pytest.approx(raw, abs=1e-9 * scale)
        assert list(format_summary_lines(model))
        assert all(list(format_tree_lines(model, tree_index)) for tree_index in range(len(model.trees)))
        if not np.any(np.abs(model.forest.threshold[model.forest.threshold != 0]) < 1e-30):
            assert to_lightgbm_text(model)
