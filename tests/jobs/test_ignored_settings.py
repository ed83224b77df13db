"""A setting takes effect or is an error: the parameters of a loss, and `max_leaves` with an `auto` depth."""

from dataclasses import replace

import numpy as np
import pytest

import mpigbdt
from mpigbdt.errors import InputError
from mpigbdt.jobs.config_loading import load_config
from mpigbdt.jobs.train import run_training
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.selection.search_space import SearchSpace
from mpigbdt.selection.trials import plan_trials

X = np.random.default_rng(0).random(2000)
TABLE = {"x": X, "label": X > 0.5, "count": np.floor(9 * X), "amount": X + 1, "years": np.ones(len(X))}


def make_config(target, exposure=None, output=False, **settings):
    table = {name: TABLE[name] for name in ("x", target, exposure) if name}
    data = {"train": table, "target": target, "exposure": exposure}
    return {"data": data, "model": {"rounds": 1} | settings, "output": output}


def test_alpha_with_logistic_is_rejected_before_data_is_read():
    with pytest.raises(InputError, match=r"model\.alpha is 0\.5, .* logistic ignores it.* set model\.l1"):
        load_config(make_config("label", objective="logistic", alpha=0.5))


@pytest.mark.parametrize(
    ("target", "settings", "expected_pattern"),
    [
        ("label", {"alpha": 0.5}, r"logistic ignores it.*model\.l1"),
        ("amount", {"alpha": 0.5}, r"squared_error ignores it.*huber or quantile"),
        ("amount", {"objective": "absolute_error", "alpha": 0.1}, "absolute_error ignores it"),
        ("amount", {"objective": "gamma", "tweedie_power": 1.2}, "gamma ignores it"),
        ("count", {"exposure": "years", "tweedie_power": 1.2}, "poisson ignores it"),
    ],
)
def test_ignored_loss_parameter_is_rejected(target, settings, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        mpigbdt.train(make_config(target, **settings))


@pytest.mark.parametrize(
    ("key", "value", "settings"),
    [
        ("alpha", 0.5, {"objective": "huber"}),
        ("alpha", 0.5, {"metrics": "pinball"}),
        ("alpha", 0.9, {}),
        ("tweedie_power", 1.2, {"exposure": "years"}),
    ],
)
def test_used_or_default_loss_parameter_is_accepted(key, value, settings):
    assert getattr(mpigbdt.train(make_config("amount", **settings, **{key: value})).settings, key) == value


def test_stored_model_with_an_ignored_parameter_opens_and_continues(tmp_path):
    path = tmp_path / "model.json"
    mpigbdt.train(make_config("label", output=path))
    path.write_bytes(path.read_bytes().replace(b'"alpha":0.9', b'"alpha":0.5'))
    assert mpigbdt.load(path).settings.alpha == 0.5
    assert mpigbdt.train(make_config("label", init_model=path)).rounds == 2
    config = load_config(make_config("label", output=path, rounds=3))
    assert run_training(config, Communicator(), extend=True).rounds == 3


def test_auto_depth_allows_max_leaves_in_the_model_and_in_all_trials():
    model = mpigbdt.train(make_config("amount", max_leaves=255, l2=0))
    assert model.settings.max_depth == 8
    assert len(model.trees[0].left) > 2 * 128
    untrained = replace(model, history={})
    assert [trial["max_depth"] for trial in plan_trials(untrained, len(X)) if "max_depth" in trial] == [
        8,
        10,
    ]
    search_space = SearchSpace(model, [], allows_random_thresholds=False)
    assert min(search_space.generate_choices(trial, [0])["max_depth"] for trial in range(30)) == 8
