"""`ResolvedSettings` mirrors `ModelSettings`, and the traits of the settings agree with their users."""

import copy
import dataclasses

import pytest

from mpigbdt.config import ModelSettings, ResolvedSettings, SettingTrait
from mpigbdt.objectives.registry import OBJECTIVES

CHOSEN_VALUES = {
    "objective": "squared_error",
    "calibrate": False,
    "multi_output": "separate",
    "rounds": 10,
    "learning_rate": 0.1,
    "max_depth": 3,
    "l2": 1.0,
    "min_child_weight": 1.0,
    "min_samples_leaf": 1,
    "row_sample": 1.0,
    "feature_sample": 1.0,
    "random_thresholds": False,
    "derive": "none",
    "early_stopping_min_delta": 0.0,
}


def make_resolved_settings(**overrides):
    return ResolvedSettings.from_settings(ModelSettings(**CHOSEN_VALUES), **overrides)


def test_resolved_settings_have_the_fields_of_model_settings():
    assert [field.name for field in dataclasses.fields(ResolvedSettings)] == list(ModelSettings.model_fields)


@pytest.mark.parametrize(("base_score", "expected"), [("auto", None), (0.0, 0.0)])
def test_conversion_round_trips(base_score, expected):
    settings = ModelSettings(**CHOSEN_VALUES, base_score=base_score, init_model="auto")
    resolved = ResolvedSettings.from_settings(settings)
    assert resolved.base_score == expected
    assert resolved.to_model_settings().model_dump_json() == settings.model_dump_json()


@pytest.mark.parametrize("key", CHOSEN_VALUES)
def test_a_remaining_auto_is_rejected(key):
    with pytest.raises(ValueError, match=f"`auto` in {key};"):
        make_resolved_settings(**{key: "auto"})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, False),
        ({"row_sample": 0.5}, True),
        ({"feature_sample": 0.5}, True),
        ({"feature_sample_per_tree": 0.5}, True),
        ({"random_thresholds": True}, True),
    ],
)
def test_sampling_and_random_thresholds_make_trees_random(overrides, expected):
    assert make_resolved_settings(**overrides).has_random_trees is expected


def test_the_loss_parameters_are_those_that_objectives_read():
    expected = {name for objective in OBJECTIVES.values() for name in objective.parameter_names}
    assert set(ModelSettings.get_keys(SettingTrait.LOSS_PARAMETER)) == expected


def test_both_types_can_be_copied_with_another_alpha():
    for settings in (ModelSettings(), make_resolved_settings()):
        assert copy.replace(settings, alpha=0.25).alpha == 0.25
