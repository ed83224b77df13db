"""Quantiles of a small table are calibrated on the pooled rows of its folds."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.model.file import to_document
from mpigbdt.selection import defaults

pytestmark = pytest.mark.multi_rank


def make_frame(seed, row_count):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((row_count, 3)), columns=["a", "b", "c"])
    return frame.assign(y=4 * frame.a + rng.normal(size=row_count))


def make_config(frame, comm):
    settings = {"objective": "quantile", "alpha": [0.05, 0.95]}
    data = {"train": frame.iloc[np.array_split(np.arange(len(frame)), comm.size)[comm.rank]], "target": "y"}
    return {"data": data, "model": settings, "output": False}


@pytest.mark.slow
def test_an_interval_from_45_rows_covers_about_90_percent(comm):
    test_frame = make_frame(100, 1000)
    coverages = []
    for seed in range(6):
        lower, upper = mpigbdt.train(make_config(make_frame(seed, 45), comm)).predict(test_frame).T
        coverages.append(test_frame.y.between(lower, upper).mean())
    assert 0.85 < np.mean(coverages) < 0.95


def test_calibration_resumes_after_any_round(data_files, monkeypatch):
    monkeypatch.setattr(defaults, "ROUNDS_WITHOUT_HOLDOUT", 2)
    config = make_config(make_frame(0, 45), data_files.comm)
    expected = mpigbdt.train(config)
    config |= {"output": data_files.directory / "model.json", "run": {"time_limit": 0}}
    models = []
    for _ in range(20):
        with suppress(mpigbdt.Stopped):
            models.append(mpigbdt.train(config))
            break
    assert [to_document(model) for model in models] == [to_document(expected)]
