"""A foreign model that is damaged, or that has no equal here, raises an InputError that says why."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpigbdt
from mpigbdt import InputError
from tests.support.corruption import corrupt_bytes
from tests.support.foreign_models import (
    load_booster,
    make_matrix,
    make_target,
    train_lightgbm,
    train_xgboost,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*new categories")

MATRIX = make_matrix(np.random.default_rng(0))
TARGET = make_target(np.random.default_rng(1), MATRIX, "")
FRAME = (
    pd.DataFrame(MATRIX, columns=list("abcd"))
    .astype({"d": "Int64"})
    .astype({"d": "str"})
    .astype({"d": "category"})
)
NUMBER_REPLACEMENTS = [
    *(b"-1", b"0", b"1", b"2", b"3", b"-3", b"9", b"0.5", b"2147483647", b"4294967296", b"1e308", b"9" * 30),
    *(b"NaN", b"Infinity", b"-Infinity", b"null", b"[]", b"[[1]]", b"{}", b'"x"', b"true", b'"\\ud800"', b""),
]


@pytest.fixture(scope="module")
def model_contents():
    """Return the bytes of small model files with categorical splits, by name."""
    lightgbm_booster = train_lightgbm(
        {"num_leaves": 5, "num_iterations": 2, "zero_as_missing": True}, FRAME, TARGET
    )
    lightgbm_text = lightgbm_booster.model_to_string()
    vector_parameters = {"max_depth": 2, "multi_strategy": "multi_output_tree"}
    vector_booster = train_xgboost(vector_parameters, FRAME, np.column_stack([TARGET, -TARGET]), rounds=1)
    return {
        "lightgbm": re.sub(r"\[\w+: .*\]\n", "", lightgbm_text).encode(),
        "xgboost": bytes(train_xgboost({"max_depth": 3}, FRAME, TARGET, rounds=2).save_raw("json")),
        "vector": bytes(vector_booster.save_raw("json")),
    }


def use_model_file(path, content):
    """Write `content` to `path`, and use the model unless an InputError names the file."""
    path.write_bytes(content)
    try:
        model = mpigbdt.load(path)
    except InputError as error:
        assert str(path) in str(error)
        return
    rows = np.resize(MATRIX[:20], (20, len(model.feature_names)))
    with np.errstate(all="ignore"):
        scores = model.predict(rows, raw=True, codes=True)
        model.contributions(rows, codes=True)
    model.save(path)
    np.testing.assert_array_equal(mpigbdt.load(path).predict(rows, raw=True, codes=True), scores)


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "vector"])
@settings(max_examples=150, derandomize=True, deadline=None)
@given(data=st.data())
def test_corrupted_bytes_are_rejected_or_give_a_valid_model(name, model_contents, tmp_path_factory, data):
    use_model_file(
        tmp_path_factory.getbasetemp() / "corrupted", data.draw(corrupt_bytes(model_contents[name]))
    )


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "vector"])
def test_replaced_numbers_are_rejected_or_give_a_valid_model(name, model_contents, tmp_path):
    content = model_contents[name]
    rng = np.random.default_rng(0)
    for match in re.finditer(rb"-?\d[\d.]*(?:[eE]-?\d+)?", content):
        for index in rng.integers(len(NUMBER_REPLACEMENTS), size=1):
            use_model_file(
                tmp_path / "model",
                content[: match.start()] + NUMBER_REPLACEMENTS[index] + content[match.end() :],
            )


@pytest.mark.parametrize("name", ["lightgbm", "xgboost"])
def test_truncated_files_are_rejected(name, model_contents, tmp_path):
    content = model_contents[name]
    for length in range(0, len(content.rstrip()), 7):
        # Without the last line, the file is what LightGBM's command line writes.
        if not content[:length].rstrip().endswith(b"end of parameters"):
            (tmp_path / "truncated").write_bytes(content[:length])
            with pytest.raises(InputError, match="truncated"):
                mpigbdt.load(tmp_path / "truncated")


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "message"),
    [
        ("lightgbm", rb"split_feature=\d", b"split_feature=4", "Tree=0: split_feature must be from 0 to 3"),
        ("lightgbm", rb"left_child=-?\d", b"left_child=0", "Tree=0: left_child and right_child must"),
        ("lightgbm", rb"leaf_value=\S+ ", b"leaf_value=", "Tree=0: leaf_value has 4 entries, but needs 5"),
        ("lightgbm", rb"\nthreshold=", b"\nthreshold=x", "Tree=0: threshold must hold numbers"),
        ("lightgbm", rb"(?s)Tree=1.*?\n\n\n", b"", "tree_sizes has 2 entries, but needs 1"),
        (
            "xgboost",
            rb'"left_children":\[1',
            b'"left_children":[0',
            "trees.0.left_children and right_children",
        ),
        (
            "xgboost",
            rb'"split_indices":\[\d',
            b'"split_indices":[4',
            "trees.0.split_indices must be from 0 to 3",
        ),
        ("xgboost", rb'"base_score"', b'"score"', "learner.learner_model_param.base_score is missing"),
    ],
)
def test_errors_name_the_field(name, pattern, replacement, message, model_contents, tmp_path):
    (tmp_path / "model").write_bytes(re.sub(pattern, replacement, model_contents[name], count=1))
    with pytest.raises(InputError, match=f"model is damaged or truncated: .*{message}"):
        mpigbdt.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("train", "parameters", "message"),
    [
        (train_lightgbm, {"linear_tree": True}, "linear leaves"),
        (train_lightgbm, {"reg_sqrt": True}, "reg_sqrt"),
        (train_lightgbm, {"objective": "cross_entropy_lambda"}, "cross_entropy_lambda"),
        (train_xgboost, {"objective": "binary:hinge"}, "binary:hinge"),
    ],
)
def test_unsupported_models_are_named(train, parameters, message, tmp_path):
    with pytest.raises(InputError, match=f"cannot import the model .*{message}"):
        load_booster(train(parameters, MATRIX, 1.0 * (TARGET > 1)), tmp_path)


def test_linear_booster_is_named(model_contents, tmp_path):
    (tmp_path / "model").write_bytes(model_contents["xgboost"].replace(b'"gbtree"', b'"gblinear"'))
    with pytest.raises(InputError, match="its booster is 'gblinear'"):
        mpigbdt.load(tmp_path / "model")


def test_other_file_formats_get_instructions(tmp_path):
    lightgbm_booster = train_lightgbm({}, MATRIX, TARGET)
    xgboost_booster = train_xgboost({}, MATRIX, TARGET)
    contents = {
        "a pickle": pickle.dumps(lightgbm_booster),
        "UBJSON": xgboost_booster.save_raw("ubj"),
        "LightGBM's dump_model": json.dumps(lightgbm_booster.dump_model()).encode(),
        "XGBoost's dump_model": f"[{xgboost_booster.get_dump(dump_format='json')[0]}]".encode(),
    }
    for description, content in contents.items():
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(InputError, match=f"{description}.*call save_model"):
            mpigbdt.load(tmp_path / "model")


def test_layout_of_older_xgboost_releases_is_read(tmp_path):
    booster = train_xgboost(
        {"booster": "dart", "rate_drop": 0.5, "skip_drop": 0, "base_score": 0.5}, MATRIX, TARGET
    )
    document = json.loads(booster.save_raw("json"))
    learner = document["learner"]
    model = learner["gradient_booster"]["model"]
    del model["cats"], model["iteration_indptr"], learner["learner_model_param"]["num_target"]
    learner["learner_model_param"]["base_score"] = "5E-1"
    learner["gradient_booster"] = {
        "name": "dart",
        "weight_drop": model.pop("weight_drop"),
        "gbtree": {"model": model},
    }
    for tree in model["trees"]:
        del tree["split_type"]
        tree["default_left"] = list(map(bool, tree["default_left"]))
        tree["tree_param"]["size_leaf_vector"] = "0"
    (tmp_path / "model").write_text(json.dumps(document, indent=1))
    predictions = mpigbdt.load(tmp_path / "model").predict(MATRIX)
    np.testing.assert_allclose(predictions, booster.inplace_predict(MATRIX), atol=2e-6)
