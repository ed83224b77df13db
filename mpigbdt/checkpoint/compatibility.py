"""Decides whether a checkpoint or a finished model is a prefix of the model that a job requests.

`requested_model` is that model before its first round, and `saved_model` is one that was read from disk.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mpigbdt.boosting.state import TrainingState
from mpigbdt.config import ModelSettings, SettingTrait
from mpigbdt.io.duplicates import DUPLICATES_TAG
from mpigbdt.messages import format_name_list
from mpigbdt.model.model import Model
from mpigbdt.objectives.parameters import find_unused_parameters

# How to have a column that is now inferred as another kind read as this kind again.
_REMEDY_BY_KIND = {
    "numeric": "list them in data.numeric",
    "categorical": "list them in data.categorical",
    "ordinal": "give them an ordered categorical type",
    "datetime": "list any of a categorical type in data.numeric",
}
_JOB_DIGEST_LENGTH = 16


def find_incompatibility(saved_model: Model, requested_model: Model) -> str | None:
    """Return why `saved_model` cannot be resumed as `requested_model`, or None if it can."""
    if differences := find_data_differences(saved_model, requested_model):
        return f"it is from other data: {'; '.join(differences)}"
    return find_settings_incompatibility(saved_model, requested_model)


def merge_saved_state(saved_state: TrainingState, requested_model: Model) -> TrainingState:
    """Return `saved_state` with the schema and settings of `requested_model`, but its own `auto` choices."""
    saved_model = saved_state.model
    kept_choices = {
        key: value
        for key, value in saved_model.chosen.items()
        if key in requested_model.chosen or key == "rounds"
    }
    # In a trial of separate trees, `chosen` still has the shared ones.
    kept_settings = kept_choices | {"multi_output": saved_model.settings.multi_output}
    model = replace(
        requested_model,
        settings=requested_model.settings.model_copy(update=kept_settings),
        chosen=requested_model.chosen | kept_choices,
        base_score=saved_model.base_score,
        trees=saved_model.trees,
        history=saved_model.history,
        fitted=saved_model.fitted,
        derived=saved_model.derived,
        data_hash=saved_model.data_hash,
    )
    return saved_state.with_model(model)


def get_requested_settings(model: Model) -> dict[str, Any]:
    """Return the settings of `model` as its config had them, with `auto` in place of each choice."""
    return model.settings.model_dump() | dict.fromkeys(model.chosen, "auto")


def build_data_hash(
    train_fingerprint: str, valid_fingerprint: str | None, valid_fraction: float | None
) -> str:
    """Return `Model.data_hash`. It also identifies the validation rows, because they change the model."""
    validation_id = valid_fingerprint or valid_fraction
    return f"{train_fingerprint}/{validation_id}" if validation_id else train_fingerprint


def get_values_hash(model: Model) -> str:
    """Return the data hash without the tag that says how copies of a row are held out."""
    return model.data_hash.replace(DUPLICATES_TAG, "")


def compute_job_digest(requested_model: Model) -> str:
    """Return a hexadecimal digest of the data and of the settings that must stay the same on resuming."""
    excluded_keys = {
        "objective",
        *requested_model.chosen,
        *ModelSettings.get_keys(SettingTrait.MAY_CHANGE_ON_RESUME),
    }
    if not requested_model.settings.early_stopping_min_delta:
        excluded_keys.add("early_stopping_min_delta")  # The digests of earlier releases lack it.
    settings_json = requested_model.settings.model_dump_json(exclude=excluded_keys, exclude_defaults=True)
    digest = hashlib.sha256(f"{get_values_hash(requested_model)} {settings_json}".encode())
    return digest.hexdigest()[:_JOB_DIGEST_LENGTH]


def find_settings_incompatibility(saved_model: Model, requested_model: Model) -> str | None:
    """Return which settings prevent resuming `saved_model` as `requested_model`, or None if none do."""
    old_request = get_requested_settings(saved_model)
    new_request = get_requested_settings(requested_model)
    # Files of earlier releases may set loss parameters that have no effect.
    unused_keys = find_unused_parameters(requested_model.settings, requested_model.settings.objective)
    changed_keys = [
        key for key in old_request if old_request[key] != new_request[key] and key not in unused_keys
    ]
    if "auto" not in (old_request["rounds"], new_request["rounds"]):
        if saved_model.rounds > new_request["rounds"]:
            return f"it already has {saved_model.rounds} rounds, and model.rounds is {new_request['rounds']}"
        changeable_keys = ModelSettings.get_keys(SettingTrait.MAY_CHANGE_ON_RESUME)
        changed_keys = [key for key in changed_keys if key not in changeable_keys]
    elif set(changed_keys) - {"objective"}:
        # The trials depend on which settings are `auto`, so equal values are not sufficient.
        return _format_setting_changes(changed_keys, old_request, new_request)
    old_values = saved_model.settings.model_dump()
    new_values = requested_model.settings.model_dump()
    changed_keys = [key for key in changed_keys if old_values[key] != new_values[key]]
    return _format_setting_changes(changed_keys, old_values, new_values) if changed_keys else None


def _format_setting_changes(
    keys: Sequence[str], old_values: dict[str, Any], new_values: dict[str, Any]
) -> str:
    """Format the old and new value of each of `keys` as a reason not to resume."""
    changes = ", ".join(f"model.{key} was {old_values[key]} and is {new_values[key]}" for key in keys)
    return f"it has other settings: {changes}"


def find_data_differences(saved_model: Model, requested_model: Model) -> dict[str, str]:
    """Return a description of each difference between the models' data, mapped to its remedy.

    The remedy is the change to the config that would read the data as before, or "" if there is none.
    """
    is_wide = saved_model.schema.is_wide or requested_model.schema.is_wide  # That is too many to compare.
    differences = {} if is_wide else _find_feature_differences(saved_model, requested_model)
    old_labels = _describe_labels(saved_model)
    new_labels = _describe_labels(requested_model)
    for subject in old_labels | new_labels:
        old_text = old_labels.get(subject, "none")
        new_text = new_labels.get(subject, "none")
        if old_text != new_text:
            differences[f"the {subject} was {old_text} and is {new_text}"] = ""
    old_objective = saved_model.chosen.get("objective")
    new_objective = requested_model.chosen.get("objective")
    if old_objective and new_objective and old_objective != new_objective:
        cause = " for data.exposure" if "exposure" in requested_model.schema.roles else ""
        differences[f"`objective: auto` chose {old_objective} and now chooses {new_objective}{cause}"] = ""
    has_same_names = saved_model.schema.feature_names == requested_model.schema.feature_names
    has_same_values = get_values_hash(saved_model) == get_values_hash(requested_model)
    if not differences and not (has_same_names and has_same_values):
        remedy = "if only the order of the files changed, list them in data.train with part.10 before part.2"
        differences["the values, their order, data.sample_fraction or the validation rows differ"] = remedy
    return differences


def _find_feature_differences(saved_model: Model, requested_model: Model) -> dict[str, str]:
    """Return the changed kinds, new features and new categories, in the form of `find_data_differences`."""
    old_features = {feature.name: feature for feature in saved_model.schema.features}
    new_features = {feature.name: feature for feature in requested_model.schema.features}
    new_kinds = {
        name: new_features[name].kind if name in new_features else "left out" for name in old_features
    }
    differences = {}
    for kind, remedy in _REMEDY_BY_KIND.items():
        names = [name for name, feature in old_features.items() if feature.kind == kind != new_kinds[name]]
        if names:
            kinds_text = " or ".join(sorted({new_kinds[name] for name in names}))
            if kinds_text == "left out":
                remedy = f"check data.features and data.ignore, or {remedy}"
            differences[f"the {kind} columns {format_name_list(names)} are now {kinds_text}"] = remedy
    if added_names := [name for name in new_features if name not in old_features]:
        differences[f"the columns {format_name_list(added_names)} are now features"] = (
            "list them in data.ignore"
        )
    added_levels: set[str] = set()
    for name, old_feature in old_features.items():
        if old_feature.kind == new_kinds[name]:
            added_levels |= set(new_features[name].levels) - set(old_feature.levels)
    if added_levels:
        remedy = "list any that were missing in data.missing"
        differences[f"{format_name_list(sorted(added_levels))} are new categories"] = remedy
    return differences


def format_data_differences(differences: dict[str, str]) -> str:
    """Format the result of `find_data_differences`, with each remedy in parentheses."""
    return "; ".join(
        f"{description} ({remedy})" if remedy else description for description, remedy in differences.items()
    )


def _describe_labels(model: Model) -> dict[str, str]:
    """Return the role columns and the classes of `model` as text, keyed by their names in a message."""
    schema = model.schema
    descriptions = {f"{role} column": repr(name) for role, name in schema.roles.items()}
    if schema.classes:
        descriptions["list of classes"] = format_name_list(schema.classes)
    for name, classes in zip(schema.targets, schema.target_classes, strict=False):
        descriptions[f"list of classes of {name!r}"] = format_name_list(classes)
    if len(schema.classes) == 2:
        descriptions["positive class"] = repr(schema.classes[schema.positive])
    return descriptions
