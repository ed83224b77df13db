"""A job with `rounds: auto` ends its log with the held-out score and the size of the model."""

import re

import numpy as np
import pytest

import mpigbdt
from mpigbdt.boosting.booster import Booster
from mpigbdt.model.file import to_document
from tests.boosting.test_stopping_rules import make_config, make_frame

SETTINGS = {"preset": "fast", "learning_rate": 0.3, "max_depth": 2, "early_stopping_min_delta": 0.02}


def format_expected_size(model):
    trees = to_document(model)["trees"]
    return f"The model has {len(trees)} trees and {sum(len(tree['left']) for tree in trees):,} nodes."


@pytest.mark.parametrize("has_initial_model", [False, True])
def test_the_last_lines_give_the_score_of_the_search_and_the_size(capsys, has_initial_model):
    initial_model = mpigbdt.train(make_config(make_frame(), rounds=3)) if has_initial_model else None
    capsys.readouterr()
    model = mpigbdt.train(make_config(make_frame(), init_model=initial_model, **SETTINGS))
    log_text = capsys.readouterr().err
    [metrics_text] = re.findall(r"The best was round \d+: (.*)", log_text)
    assert log_text.splitlines()[-2:] == [
        f"Held-out score, before the refit on all rows: {metrics_text}",
        format_expected_size(model),
    ]
    assert "as requested" not in log_text
    assert "train mse" not in log_text


def test_with_validation_rows_the_score_is_that_of_the_model(capsys):
    valid_frame = make_frame(1)
    model = mpigbdt.train(make_config(make_frame(), {"valid": valid_frame}, **SETTINGS))
    score_line, size_line = capsys.readouterr().err.splitlines()[-2:]
    expected_rmse = np.sqrt(np.mean((model.predict(valid_frame) - valid_frame.y) ** 2))
    assert score_line.startswith("Held-out score: valid ")
    assert float(score_line.split()[-1]) == pytest.approx(expected_rmse, rel=1e-5)
    assert size_line == format_expected_size(model)


def test_a_job_that_resumes_in_its_refit_logs_the_same_last_lines(capsys, monkeypatch, tmp_path):
    config = make_config(make_frame(row_count=1000), **SETTINGS)
    expected_model = mpigbdt.train(config)
    expected_lines = capsys.readouterr().err.splitlines()[-2:]
    config["output"] = tmp_path / "model.json"
    add_round = Booster.add_round

    def fail_in_refit(booster):
        if booster.metric_split == "train" and booster.rounds == 3:
            raise ZeroDivisionError
        add_round(booster)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Booster, "add_round", fail_in_refit)
        mpigbdt.train(config | {"run": {"checkpoint_every": 0}})
    capsys.readouterr()
    assert to_document(mpigbdt.train(config)) == to_document(expected_model)
    log_text = capsys.readouterr().err
    assert "The best was round" not in log_text
    assert log_text.splitlines()[-3:-1] == expected_lines


def test_a_table_without_a_holdout_has_no_held_out_score(capsys):
    model = mpigbdt.train(make_config(make_frame(row_count=30)))
    score_line, size_line = capsys.readouterr().err.splitlines()[-2:]
    assert score_line.startswith("There is no held-out score")
    assert size_line == format_expected_size(model)
