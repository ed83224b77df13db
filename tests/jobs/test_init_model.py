"""A job with `model.init_model` takes the loss and the order of the targets from that model."""

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.model.file import to_document


def make_frame(row_count=300):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((row_count, 2)), columns=["a", "b"])
    return frame.assign(u=10 * frame.a + rng.random(row_count), v=100 - 5 * frame.b)


def train_model(frame, target="u", data=None, **settings):
    data = {"train": frame, "target": target} | (data or {})
    return mpigbdt.train({"data": data, "model": {"rounds": 3} | settings, "output": False})


@pytest.mark.parametrize(
    ("objective", "key", "value", "other_value"),
    [
        ("quantile", "alpha", 0.1, 0.9),
        ("quantile", "alpha", [0.1, 0.5], 0.9),
        ("huber", "alpha", 0.6, 0.7),
        ("tweedie", "tweedie_power", 1.2, 1.5),
    ],
)
def test_loss_parameters_are_inherited(objective, key, value, other_value):
    frame = make_frame()
    initial = train_model(frame, objective=objective, **{key: value})
    inherited = train_model(frame, init_model=initial)
    repeated = train_model(frame, init_model=initial, objective=objective, **{key: value})
    assert getattr(inherited.settings, key) == value
    assert to_document(inherited) == to_document(repeated)
    with pytest.raises(mpigbdt.InputError, match=f"model.{key} is {other_value}, but that of model.init_"):
        train_model(frame, init_model=initial, **{key: other_value})


def test_reordered_targets_are_matched_by_name():
    frame = make_frame()
    initial = train_model(frame, ["u", "v"])
    expected = train_model(frame, ["u", "v"], {"valid": frame}, init_model=initial)
    reordered = train_model(frame, ["v", "u"], {"valid": frame}, init_model=initial)
    assert reordered.schema.targets == ["u", "v"]
    assert to_document(reordered) == to_document(expected)


def test_a_renamed_target_must_keep_its_index():
    frame = make_frame()
    initial = train_model(frame, ["u", "v"])
    renamed = frame.rename(columns={"u": "w"})
    expected = train_model(frame, ["u", "v"], init_model=initial).predict(frame)
    assert np.array_equal(train_model(renamed, ["w", "v"], init_model=initial).predict(frame), expected)
    with pytest.raises(mpigbdt.InputError, match=r"but the targets of model\.init_model are"):
        train_model(renamed, ["v", "w"], init_model=initial)


def test_a_constraint_by_position_is_rejected_if_the_columns_moved():
    frame = make_frame()
    initial = train_model(frame)
    assert train_model(frame, init_model=initial, monotone={0: 1}).settings.monotone == {"a": 1}
    with pytest.raises(mpigbdt.InputError, match=r"model\.monotone: column 0 is 'b'"):
        train_model(frame[["b", "a", "u", "v"]], init_model=initial, monotone={0: 1})


def test_another_positive_class_is_rejected():
    frame = make_frame().assign(u=lambda frame: np.where(frame.u > 5, "yes", "no"))
    initial = train_model(frame, data={"positive": "no"})
    assert train_model(frame, data={"positive": "no"}, init_model=initial).rounds == 6
    with pytest.raises(mpigbdt.InputError, match=r"the positive class of model\.init_model is 'no'"):
        train_model(frame, data={"positive": "yes"}, init_model=initial)
