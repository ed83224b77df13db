"""Tests the values that replace `auto`, and the choices of the trials."""

import re
from dataclasses import replace

import numpy as np
import pytest

from mpigbdt.checkpoint.compatibility import find_incompatibility
from mpigbdt.config import ModelSettings
from mpigbdt.model.file import to_document
from mpigbdt.model.loading import from_document
from mpigbdt.selection import defaults
from mpigbdt.selection.round_search import average_curves
from mpigbdt.selection.trials import plan_trials
from tests.support.array_training import fit_model

AUTO_SETTINGS = {"rounds": "auto", "max_depth": "auto", "feature_sample": "auto", "learning_rate": 0.5}


def make_noisy_steps():
    """Return features and a noisy target that is a sum of step functions, which shallow trees fit best."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 4))
    return x, (x > 0).sum(axis=1) + rng.normal(size=1200)


def make_high_order_interaction():
    """Return nine binary features and a target that depends on their combination, which needs deep trees."""
    x = np.random.default_rng(0).integers(0, 2, size=(4000, 9)).astype(float)
    return x, np.random.default_rng(1).normal(size=512)[(x @ 2 ** np.arange(9)).astype(int)]


@pytest.mark.parametrize(("make_data", "depth"), [(make_noisy_steps, 4), (make_high_order_interaction, 10)])
def test_trials_find_the_depth_that_the_data_needs(make_data, depth, capsys):
    model = fit_model(*make_data(), **AUTO_SETTINGS)
    assert model.settings.max_depth == model.chosen["max_depth"] == depth
    assert re.search(f"Chose .*max_depth {depth},", capsys.readouterr().err)
    assert set(model.history) == {"train", "holdout"}


@pytest.mark.parametrize(("is_separable", "expected_weight"), [(True, 0), (False, 1)])
def test_a_trial_lowers_min_child_weight_only_if_it_limits_the_fit(is_separable, expected_weight):
    x, y = make_noisy_steps()
    y = x[:, 0] > 1.5 if is_separable else y > 2
    model = fit_model(x, y, objective="logistic", rounds="auto", early_stopping_rounds=5, target_loss=1e-4)
    assert model.chosen["min_child_weight"] == expected_weight


def test_one_long_curve_does_not_choose_the_rounds():
    assert average_curves([[3, 6], [3, 0, 3], [3, 3, 0, -50]]) == [3, 3, 3]


def test_the_recorded_choices_train_the_same_trees():
    model = fit_model(*make_noisy_steps(), **AUTO_SETTINGS)
    retrained = fit_model(*make_noisy_steps(), **AUTO_SETTINGS | model.chosen)
    assert to_document(retrained)["trees"] == to_document(model)["trees"]


def test_explicit_settings_get_no_trial(capsys):
    fit_model(*make_noisy_steps(), **AUTO_SETTINGS | {"max_depth": 3, "derive": "none", "method": "exact"})
    tried_text = " ".join(re.findall(r"Tried (.*):", capsys.readouterr().err))
    assert set(re.findall(r"[a-z_]{2,}", tried_text)) == {"feature_sample", "min_samples_leaf"}


def test_larger_tables_get_a_higher_learning_rate_and_no_trials():
    small, large = (
        defaults.choose_by_size(ModelSettings(), "logistic", row_count) for row_count in (5000, 5_000_000)
    )
    assert large["learning_rate"] > small["learning_rate"]
    model = fit_model(*make_noisy_steps(), max_depth="auto")
    assert plan_trials(model, 5000)
    assert not plan_trials(model, 5_000_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_count", "options"),
    [(1200, {}), (1200, {"data": {"valid_fraction": 0.25}}), (1200, {"objective": "logistic"}), (60, {})],
)
def test_a_checkpoint_from_any_trial_or_later_gives_the_same_model(row_count, options):
    x, y = (array[:row_count] for array in make_noisy_steps())
    checkpoints = []
    y = y > 2

    def save_second_rounds(model):
        if model.rounds == 2:
            checkpoints.append(from_document(to_document(model), "checkpoint"))

    uninterrupted = fit_model(x, y, after_round=save_second_rounds, **AUTO_SETTINGS | options)
    requested_model = replace(checkpoints[0], base_score=(), trees=[], history={})
    assert len(checkpoints) > 8
    for checkpoint in checkpoints[:: -(len(checkpoints) // 8)]:
        assert find_incompatibility(checkpoint, requested_model) is None
        retrained = fit_model(x, y, start=checkpoint, **AUTO_SETTINGS | options)
        assert to_document(retrained) == to_document(uninterrupted)
