"""The model that a callback receives is that of its round, and costs constant time and memory."""

import pickle
import tracemalloc

import numpy as np
import pytest

import mpigbdt
from mpigbdt.model.model import Model

TABLE = {"x": np.arange(40.0), "y": np.arange(40.0) ** 2}


def collect_models(**settings):
    """Train, and return the final model and the models that a callback received."""
    models = []
    config = {"data": {"train": TABLE, "target": "y"}, "model": settings, "output": False}
    return mpigbdt.train(config, callbacks=[lambda _, __, model: models.append(model)]), models


def test_retained_model_does_not_change_in_later_rounds():
    initial, _ = collect_models(rounds=2)
    final, models = collect_models(rounds=3, init_model=initial)
    assert [model.rounds for model in models] == [3, 4, 5]
    for model in models:
        expected = final.first_rounds(model.rounds).predict(TABLE)
        restored = pickle.loads(pickle.dumps(model))
        assert type(restored) is Model
        assert restored.predict(TABLE).tolist() == model.predict(TABLE).tolist() == expected.tolist()
        assert len(model.history["train"]["mse"]) == len(model.trees) == model.rounds
        assert model.first_rounds(1).rounds == 1


@pytest.mark.slow
def test_retained_models_take_memory_in_proportion_to_the_rounds():
    round_count = 2000
    collect_models(rounds=1)  # This loads the kernels.
    tracemalloc.start()
    try:
        _, models = collect_models(rounds=round_count, learning_rate=0.001, max_depth=1)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(models) == round_count
    assert retained_bytes < 8000 * round_count  # A copied list of trees per round would exceed this.
