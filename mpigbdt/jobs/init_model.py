"""Loads `model.init_model`, to which a job adds rounds, and checks that the job is compatible with it."""

import hashlib
import reprlib
from pathlib import Path
from typing import Any

from mpigbdt.config import Config, ModelSettings, NamedObject, SettingTrait
from mpigbdt.dataset.schema import OFFSET_ROLES
from mpigbdt.errors import InputError
from mpigbdt.messages import format_count
from mpigbdt.model.loading import load_model
from mpigbdt.model.model import Model
from mpigbdt.model.tree_entries import to_tree_json
from mpigbdt.objectives.registry import OBJECTIVES
from mpigbdt.parallel.communicator import Communicator

_DIGEST_LENGTH = 16


def open_init_model(config: Config, comm: Communicator) -> Config:
    """Return `config` with `model.init_model` loaded, and with the settings that are inherited from it.

    The master loads the model and broadcasts it. This is collective.
    """
    source = config.model.init_model
    if source is None:
        return config
    model = comm.broadcast(_load_init_model(source) if comm.is_master else None)
    assert model
    updates: dict[str, Any] = {"init_model": NamedObject(_format_model_name(model), model)}
    updates |= _inherit_settings(model, config.model)
    if len(config.data.targets) != len(model.schema.targets):
        raise InputError(
            f"model.init_model needs {format_count(len(model.schema.targets), 'column')} in data.target, "
            f"which has {len(config.data.targets)}: {reprlib.repr(config.data.target)}"
        )
    updates |= _inherit_loss_parameters(model, config.model)
    if "event" in model.schema.roles and config.data.event is None:
        raise InputError(
            f"model.init_model is a survival model with the event column {model.schema.roles['event']!r}, "
            "but data.event is not set"
        )
    for role in (*OFFSET_ROLES, "event"):
        column = getattr(config.data, role)
        # The files of LightGBM and XGBoost do not record whether training had an offset.
        is_unrecorded = role in OFFSET_ROLES and model.schema.imported_from
        if column is not None and role not in model.schema.roles and not is_unrecorded:
            raise InputError(
                f"data.{role} is set, but model.init_model was trained without one: "
                f"remove its value {column!r}"
            )
    return config.model_copy(update={"model": config.model.model_copy(update=updates)})


def _format_model_name(model: Model) -> str:
    """Return the name under which a new model and its checkpoints record `model` as their `init_model`.

    The name has a digest of the contents, because a path would not identify the model.
    """
    digest = hashlib.sha256(b"".join([repr(model.base_score).encode(), *map(to_tree_json, model.trees)]))
    return f"{model.rounds} rounds, {digest.hexdigest()[:_DIGEST_LENGTH]}"


def _inherit_settings(model: Model, settings: ModelSettings) -> dict[str, Any]:
    """Return the inherited settings, with `model`'s values for `auto`, and reject conflicting values."""
    values = {}
    for key in ModelSettings.get_keys(SettingTrait.INHERITED_FROM_INIT_MODEL):
        inherited = getattr(model.settings, key)
        requested = getattr(settings, key)
        has_effect = key != "multi_output" or model.output_count > 1
        if has_effect and requested not in ("auto", inherited):
            raise InputError(f"model.{key} is {requested}, but that of model.init_model is {inherited}")
        values[key] = inherited if requested == "auto" else requested
    if values["objective"] not in OBJECTIVES and settings.explicit_objective is None:
        raise InputError(
            f"model.init_model was trained with a function, {values['objective']}: "
            "pass it as model.objective again"
        )
    return values


def _inherit_loss_parameters(model: Model, settings: ModelSettings) -> dict[str, Any]:
    """Return the parameters of the loss of `model`, and reject `settings` that give other values."""
    parameters = {
        key: getattr(model.settings, key) for key in OBJECTIVES[model.settings.objective].parameter_names
    }
    for key, inherited in parameters.items():
        if key in settings.model_fields_set and (requested := getattr(settings, key)) != inherited:
            raise InputError(
                f"model.{key} is {requested}, but that of model.init_model is {inherited}: "
                f"remove model.{key}, or train without model.init_model"
            )
    return parameters


def _load_init_model(source: str) -> Model:
    """Return the model that `source` holds, or load it from the path `source`."""
    if not isinstance(source, NamedObject):
        return load_model(Path(source))
    if not isinstance(source.value, Model):
        raise InputError(
            f"model.init_model should be a Model or its path, not a {type(source.value).__name__}"
        )
    return source.value
