"""Converts a `TrainingState` to and from the model that a checkpoint stores.

A checkpoint is a model file, so that `predict` can use it. The other fields of the state are stored as
extra entries of that model's `history`, under the keys in this module.
"""

import re
from dataclasses import replace
from typing import Any

from mpigbdt.boosting.state import Curves, TrainingState
from mpigbdt.checkpoint import migrations
from mpigbdt.model.file import to_document
from mpigbdt.model.loading import from_document
from mpigbdt.model.model import Model

_TRIALS_KEY = "trials"
_TRIAL_SCORES_KEY = "best so far"
_TRIAL_FITS_KEY = "trial fits"
_CALIBRATION_KEY = "calibration"
_FOLD_PREFIX = "fold "  # The fold's number follows it, from 1.
_FOLD_CALIBRATION_PREFIX = "calibration fold "
_TUNING_FIT_PATTERN = re.compile(r"trial \d+ fold .*")  # The entry is empty: only its key matters.


def encode_state(state: TrainingState) -> Model:
    """Return the model that stores `state`, with the rounds of any initial model in front."""
    # `prepend_initial_model` pads the curves of the folds too, but must not pad the other entries.
    fold_entries = _number_entries(_FOLD_PREFIX, state.fold_curves)
    model = replace(state.model, history=fold_entries | state.model.history).prepend_initial_model()
    entries: dict[str, Curves] = {}
    if state.trial_scores or model.settings.rounds == "auto":
        is_v1_job = state.trial_planner is migrations.plan_v1_trials
        scores_key = migrations.V1_TRIAL_SCORES_KEY if is_v1_job else _TRIAL_SCORES_KEY
        entries[_TRIALS_KEY] = {scores_key: list(state.trial_scores)}
    if state.trial_fits:
        entries[_TRIAL_FITS_KEY] = state.trial_fits
    if state.tuning_fit_name:
        entries[state.tuning_fit_name] = {}
    if state.calibration:
        entries[_CALIBRATION_KEY] = state.calibration
    entries |= _number_entries(_FOLD_CALIBRATION_PREFIX, state.fold_calibrations)
    return replace(model, history=entries | model.history)


def decode_state(stored_model: Model, requested_model: Model) -> TrainingState:
    """Return the state that `stored_model` stores. This is the inverse of `encode_state`.

    If both models have the same `init_model`, its rounds are removed from the front of the result.
    """
    history = dict(stored_model.history)
    trials_entry = history.pop(_TRIALS_KEY, {})
    trial_fits = history.pop(_TRIAL_FITS_KEY, {})
    calibration = history.pop(_CALIBRATION_KEY, {})
    fold_calibrations = _pop_numbered_entries(history, _FOLD_CALIBRATION_PREFIX)
    tuning_fit_name = next(filter(_TUNING_FIT_PATTERN.fullmatch, history), None)
    if tuning_fit_name:
        del history[tuning_fit_name]

    model = replace(stored_model, history=history)
    if requested_model.initial_model and model.settings.init_model == requested_model.settings.init_model:
        model = model.strip_initial_model(requested_model.initial_model)
    history = dict(model.history)
    fold_curves = _pop_numbered_entries(history, _FOLD_PREFIX)
    is_v1_job = model.settings.rounds == "auto" and _TRIAL_SCORES_KEY not in trials_entry
    return TrainingState(
        replace(model, history=history),
        trial_scores=tuple(next(iter(trials_entry.values()), ())),
        trial_planner=migrations.plan_v1_trials if is_v1_job else None,
        trial_fits=trial_fits,
        fold_curves=fold_curves,
        fold_calibrations=fold_calibrations,
        calibration=calibration,
        tuning_fit_name=tuning_fit_name,
    )


def encode_document(state: TrainingState) -> dict[str, Any]:
    """Return the JSON document of the model that stores `state`."""
    return to_document(encode_state(state))


def decode_document(document: Any, source: str, requested_model: Model) -> TrainingState:
    """Validate the JSON `document` and decode it as `decode_state` does. `source` names it in errors."""
    return decode_state(from_document(document, source), requested_model)


def _number_entries(prefix: str, entries: tuple[Curves, ...]) -> dict[str, Curves]:
    """Return `entries` under the keys `prefix` followed by 1, 2 and so on."""
    return {f"{prefix}{number}": entry for number, entry in enumerate(entries, 1)}


def _pop_numbered_entries(history: dict[str, Curves], prefix: str) -> tuple[Curves, ...]:
    """Remove from `history` the entries that `_number_entries` named with `prefix`, and return them."""
    entries: list[Curves] = []
    while (key := f"{prefix}{len(entries) + 1}") in history:
        entries.append(history.pop(key))
    return tuple(entries)
