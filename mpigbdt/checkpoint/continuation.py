"""Loads and checks the finished model that `train --continue` extends."""

from pathlib import Path

from mpigbdt.boosting.state import TrainingState
from mpigbdt.checkpoint.codec import decode_state
from mpigbdt.checkpoint.compatibility import (
    find_data_differences,
    find_settings_incompatibility,
    format_data_differences,
)
from mpigbdt.checkpoint.migrations import apply_v1_defaults
from mpigbdt.errors import InputError
from mpigbdt.model.loading import load_model
from mpigbdt.model.model import Model


def load_finished_model(path: Path) -> Model:
    """Load the model at `path`. Raise `InputError` if it is missing or cannot take more rounds."""
    if not path.exists():
        raise InputError(f"cannot continue {path}: there is no such model. Omit --continue to train it.")
    model = load_model(path)
    if "rounds" in model.chosen or model.settings.early_stopping_rounds:
        cause = (
            "model.rounds was auto"
            if "rounds" in model.chosen
            else f"model.early_stopping_rounds was {model.settings.early_stopping_rounds}"
        )
        raise InputError(
            f"cannot continue {path}: early stopping or `rounds: auto` decided its length of {model.rounds} "
            f"rounds ({cause}). Train it again with a number in model.rounds, and without "
            "model.early_stopping_rounds."
        )
    if model.settings.calibrate:
        raise InputError(
            f"cannot continue {path}: model.calibrate was true, and the calibration is valid only for its "
            f"{model.rounds} rounds. Train it again without --continue."
        )
    return model


def build_continued_state(finished_model: Model, requested_model: Model, path: Path) -> TrainingState:
    """Return the state that continues `finished_model`, which was loaded from `path`.

    Raise `InputError` if its data or settings differ from those of `requested_model`.
    """
    state = decode_state(finished_model, requested_model)
    model = apply_v1_defaults(state.model, requested_model)
    if differences := find_data_differences(model, requested_model):
        raise InputError(
            f"cannot continue {path}: it is from other data: {format_data_differences(differences)}"
        )
    if reason := find_settings_incompatibility(model, requested_model):
        raise InputError(f"cannot continue {path}: {reason}")
    return state.with_model(model)
