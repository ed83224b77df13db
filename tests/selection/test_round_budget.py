"""`rounds: auto` spends fits and rounds only where they pay, with the same model on any workers."""

import re
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.boosting.booster import Booster
from mpigbdt.checkpoint.store import CheckpointStore
from mpigbdt.jobs import binning
from mpigbdt.selection import defaults, derivation, splits, trials
from tests.boosting.test_rank_invariance import serialize_model
from tests.io.test_frame_source import get_mpi_comm
from tests.selection.test_groups import get_single_rank_comm

pytestmark = pytest.mark.multi_rank

RNG = np.random.default_rng(0)
FEATURES = pd.DataFrame(RNG.uniform(size=(1200, 4)), columns=[*"abcd"])
NOISY_TARGET = FEATURES.a - FEATURES.b + RNG.normal(0, 0.3, 1200)
SMOOTH_TARGETS = {"y": np.sin(5 * FEATURES.a), "z": 1000 * FEATURES.b**2}


def make_config(targets, data_settings=None, **model_settings):
    """Return a config that trains on the columns `targets`, by name, and writes no file."""
    data = {"train": FEATURES.assign(**targets), "target": list(targets)} | (data_settings or {})
    return {"data": data, "model": model_settings, "run": {"threads": 1}, "output": False}


@pytest.fixture
def short_fits(monkeypatch):
    """Limit the rounds of the trials and of the search."""
    monkeypatch.setattr(trials, "_TRIAL_ROUNDS", 8)
    monkeypatch.setattr(defaults, "MAX_AUTO_ROUNDS", 8)


@pytest.fixture
def large_table_rules(monkeypatch):
    """Treat `FEATURES` as a table that gets sampled trials and no refit."""
    monkeypatch.setattr(defaults, "_MAX_TRIAL_SAMPLE_ROWS", 600)
    monkeypatch.setattr(splits, "_MIN_ROWS_WITHOUT_REFIT", 1000)
    monkeypatch.setattr(splits, "_MIN_OUTCOMES_WITHOUT_REFIT", 100)


def test_separable_classes_stop_within_500_rounds(comm):
    config = make_config(
        {"y": FEATURES.a > 0.5}, max_depth=2, min_child_weight=0, derive="none", method="exact"
    )
    config["model"] |= {"feature_sample": 1, "min_samples_leaf": 1}
    config["data"]["train"] = config["data"]["train"].assign(a=FEATURES.a.round())
    model = mpigbdt.train(config, comm=get_single_rank_comm(comm))
    assert 100 < model.rounds < len(model.history["holdout"]["logloss"]) * 1.15 <= 500


def test_only_a_long_curve_raises_the_rate_and_at_most_twofold():
    rates = [defaults.choose_rate_for_curve(0.03, node_count, 5000) for node_count in (10**4, 112_500, 10**7)]
    assert rates == [0.03, 0.045, 0.06]
    assert defaults.choose_rate_for_curve(0.15, 10**7, 5000) == 0.15


def test_smooth_targets_get_separate_trees_with_their_own_defaults(comm, short_fits, capsys):
    config = make_config(SMOOTH_TARGETS, derive="none", method="exact", max_depth=5, feature_sample=1)
    config["model"] |= {"learning_rate": 0.5}
    model = mpigbdt.train(config, comm=get_single_rank_comm(comm))
    assert (model.chosen["multi_output"], model.chosen["l2"]) == ("separate", 1)
    assert len(model.trees) == 2 * model.rounds
    if comm.size == 1:
        expected_line = r"Tried multi_output separate.* on 1 fold, [\d.]+% ± [\d.]+% better, kept \(1 of \d\)"
        assert re.search(expected_line, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("targets", "data_settings", "expected_split"),
    [
        ({"y": NOISY_TARGET}, {}, "valid"),
        ({"y": NOISY_TARGET}, {"time": "d"}, "holdout"),
        ({"y": NOISY_TARGET > 0.8}, {}, "holdout"),  # The positive class is rare.
    ],
)
def test_a_large_table_has_sampled_trials_and_no_refit_unless_it_needs_one(
    comm, short_fits, large_table_rules, monkeypatch, targets, data_settings, expected_split
):
    row_counts = []
    add_round = Booster.add_round

    def record_row_count(booster):
        add_round(booster)
        row_counts.append(int(booster.trees[-1].count[0]))

    monkeypatch.setattr(Booster, "add_round", record_row_count)
    config = make_config(targets, data_settings, derive="none", method="exact", max_depth=2, row_sample=1)
    model = mpigbdt.train(config, comm=get_single_rank_comm(comm))
    assert set(model.history) == {"train", expected_split}
    assert list(dict.fromkeys(row_counts)) == ([480, 1140] if expected_split == "valid" else [480, 960, 1200])


@pytest.mark.parametrize(
    ("targets", "data_settings", "expected_split"),
    [
        ({"y": NOISY_TARGET > 0, "z": NOISY_TARGET > 0.2}, {}, "valid"),
        ({"y": NOISY_TARGET > 0, "z": NOISY_TARGET > 0.8}, {}, "holdout"),
        ({"y": (NOISY_TARGET - 0.8).clip(0)}, {}, "holdout"),
        ({"y": (NOISY_TARGET > 0).astype(int)}, {"group": "query"}, "holdout"),
    ],
)
def test_a_rare_label_rare_amounts_or_few_queries_need_the_refit(
    comm, short_fits, large_table_rules, targets, data_settings, expected_split
):
    config = make_config(targets, data_settings, preset="fast")
    config["data"]["train"]["query"] = np.arange(len(FEATURES)) // 100
    assert set(mpigbdt.train(config, comm=get_mpi_comm(comm)).history) == {"train", expected_split}


def test_every_trial_runs_although_all_changes_are_kept(comm, short_fits, monkeypatch):
    monkeypatch.setattr(trials.Comparison, "is_accepted", lambda _: True)
    config = make_config(
        {"y": NOISY_TARGET > 0}, derive="none", method="exact", max_depth=2, feature_sample=1
    )
    model = mpigbdt.train(config, comm=get_single_rank_comm(comm))
    assert (model.chosen["min_child_weight"], model.chosen["min_samples_leaf"]) == (0, 1)


@pytest.mark.parametrize("is_open", [False, True])
def test_a_speculative_or_further_fold_without_events_does_not_fail_the_job(
    comm, short_fits, monkeypatch, is_open
):
    monkeypatch.setattr(trials.Comparison, "is_open", lambda *_: is_open)
    monkeypatch.setattr(binning, "choose_group_count", lambda _, worker_count, *__: worker_count)
    roles = {"time": "d", "event": "event"}
    config = make_config({"y": np.exp(NOISY_TARGET)}, roles, objective="cox", derive="none", max_depth=2)
    config["data"]["train"]["event"] = FEATURES.d > 0.5  # The third fold trains on the first 40% of `d`.
    expected_bytes = serialize_model(mpigbdt.train(config, comm=get_single_rank_comm(comm)))
    run_settings = {"threads": 16 if comm.size == 1 else 1}
    model = mpigbdt.train(config | {"run": run_settings}, comm=get_mpi_comm(comm))
    assert serialize_model(model) == expected_bytes


def test_derived_columns_and_pilot_fits_are_computed_once_for_each_set_of_rows(comm, short_fits, monkeypatch):
    pilot_counts = Counter()
    fit_model = derivation.fit_model

    def count_pilot_fit(dataset, rows, *arguments):
        pilot_counts[len(dataset.schema.features), rows.train.tobytes()] += 1
        return fit_model(dataset, rows, *arguments)

    monkeypatch.setattr(derivation, "fit_model", count_pilot_fit)
    mpigbdt.train(make_config({"y": NOISY_TARGET}, derive="pairs"), comm=get_single_rank_comm(comm))
    assert len(pilot_counts) >= 4
    assert set(pilot_counts.values()) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("case_name", ["separate", "folds", "large"])
def test_the_model_is_the_same_on_any_workers_and_after_a_kill_in_any_fit(
    comm, short_fits, monkeypatch, request, tmp_path, case_name
):
    targets = SMOOTH_TARGETS if case_name == "separate" else {"y": NOISY_TARGET}
    config = make_config(targets, learning_rate=0.5, method="exact", max_depth=3)
    if case_name == "folds":
        config["data"]["train"] = config["data"]["train"][:300]
    if case_name == "large":
        request.getfixturevalue("large_table_rules")
    config["output"] = comm.broadcast(tmp_path) / "model.json"
    checkpoint_path = config["output"].with_name("model.checkpoint.json")
    saved_paths = []
    write_state = CheckpointStore.write_state

    def copy_second_rounds(store, state):
        if state.model.rounds == 2:
            write_state(store, state)
            saved_paths.append(shutil.copy(store.path, tmp_path / f"saved{len(saved_paths)}.json"))

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "write_state", copy_second_rounds)
        model = mpigbdt.train(
            config | {"run": {"threads": 1, "checkpoint_every": 0}}, comm=get_mpi_comm(comm)
        )
    expected_bytes = serialize_model(model)
    serial_model = mpigbdt.train(config | {"output": False}, comm=get_single_rank_comm(comm))
    assert serialize_model(serial_model) == expected_bytes
    saved_paths = comm.broadcast(saved_paths)
    # These are the first two trials' fits, a middle one, and the last two, of which one is the search.
    indices = sorted({0, 1, len(saved_paths) // 2, len(saved_paths) - 2, len(saved_paths) - 1})
    for index in indices:
        if comm.is_master:
            shutil.copy(saved_paths[index], checkpoint_path)
        run_settings = {"threads": 5 if comm.size == 1 and index % 2 else 1}
        model = mpigbdt.train(config | {"run": run_settings}, comm=get_mpi_comm(comm))
        assert serialize_model(model) == expected_bytes
        # Only the master looks, because it may already have copied the next checkpoint.
        assert not comm.broadcast(comm.is_master and list(checkpoint_path.parent.glob("model.checkpoint*")))
