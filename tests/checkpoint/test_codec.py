"""The conversion between a `TrainingState` and the model that a checkpoint stores."""

from dataclasses import fields, replace
from pathlib import Path

import pytest

import mpigbdt
from mpigbdt.boosting.state import TrainingState
from mpigbdt.checkpoint.codec import decode_document, decode_state, encode_document, encode_state
from tests.support.array_training import fit_model

CHECKPOINT_PATHS = sorted(Path(__file__).parent.glob("version2/*.checkpoint.json"))


@pytest.mark.parametrize("path", CHECKPOINT_PATHS, ids=lambda path: path.name)
def test_decoding_removes_the_job_entries_from_the_history_and_encoding_restores_them(path):
    stored_model = mpigbdt.load(path)
    state = decode_state(stored_model, stored_model)
    assert set(state.model.history) <= {"train", "valid", "holdout"}
    assert state.trial_planner is None
    assert encode_state(state).history == stored_model.history


def test_every_field_survives_a_round_trip_with_an_initial_model():
    trained_model = fit_model([[0.0], [1.0]], [0, 1])
    model = replace(trained_model, initial_model=trained_model)
    state = TrainingState(
        model,
        trial_scores=(2.0, 1.0),
        trial_fits={"fold 1 with max_depth 4": [0.5, 31.0, 0.5, 0.25]},
        fold_curves=({"mse": [3.0, 2.0]}, {"mse": [4.0]}),
        fold_calibrations=({"shifts": [0.5]}, {"shifts": [0.25]}),
        calibration={"shifts": [0.375]},
        tuning_fit_name="trial 3 fold -1 rounds 16",
    )
    decoded_state = decode_document(encode_document(state), "the checkpoint", model)
    assert decoded_state.model.rounds == model.rounds
    assert decoded_state.model.history == model.history
    for field in fields(TrainingState):
        if field.name != "model":
            assert getattr(decoded_state, field.name) == getattr(state, field.name)
