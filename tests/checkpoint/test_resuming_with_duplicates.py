"""A checkpoint of a table with duplicate rows resumes with the holdouts that its trees were grown with."""

from contextlib import suppress

import pytest

import mpigbdt
from mpigbdt.io import loading
from mpigbdt.model.file import to_document
from tests.io.test_duplicate_rows import make_oversampled_frame


def train_document(config):
    return to_document(mpigbdt.train(config))


def cross_validate(config):
    return mpigbdt.cv(config, folds=3).folds


@pytest.mark.parametrize("run_job", [train_document, cross_validate])
@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_a_checkpoint_keeps_its_holdouts(tmp_path, monkeypatch, run_job, is_earlier_release):
    data = {"train": make_oversampled_frame()[0], "target": "y", "valid_fraction": 0.3}
    config = {"data": data, "model": {"rounds": 3}, "output": False}
    stopping_config = config | {"output": tmp_path / "model.json", "run": {"time_limit": 0}}
    with monkeypatch.context() as patch:
        if is_earlier_release:  # It held out single rows, not groups of duplicates.
            patch.setattr(loading, "find_duplicate_groups", lambda *_: None)
        expected = run_job(config)
        with pytest.raises(mpigbdt.Stopped):
            run_job(stopping_config)
    results = []
    for _ in range(20):
        with suppress(mpigbdt.Stopped):
            results.append(run_job(stopping_config))
            break
    assert results == [expected]
    assert (run_job(config) == expected) != is_earlier_release
