"""Find the errors in a config, and write a message with the remedy for each."""

import glob
import os
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import ValidationError

from mpigbdt.config import ROLES, Config, DataSettings, ModelSettings, NamedObject
from mpigbdt.config.parameter_aliases import KEY_BY_ALIAS, UNSUPPORTED_PARAMETERS
from mpigbdt.config.settings import KEYS, SECTIONS
from mpigbdt.config.yaml_document import format_key
from mpigbdt.messages import format_suggestion
from mpigbdt.metrics.registry import is_metric, list_metric_names
from mpigbdt.objectives.base import Objective
from mpigbdt.objectives.parameters import describe_ignored_parameters
from mpigbdt.objectives.registry import (
    OBJECTIVES,
    describe_multi_output_conflict,
    infer_objective_from_config,
)

type ConfigError = tuple[str, str]  # This is the dotted key, and the message about it.

_MIN_SIMILARITY = 0.75  # This is difflib's ratio between a misspelled name and the name to suggest.
_MAX_BASE_SCORE = 1e150  # Its square, which a loss may compute, must be finite.
_MIN_CLASS_WEIGHT = 1e-300  # Sums of smaller weights have no finite reciprocal.


def describe_unknown_key(key: str) -> str:
    """Return the message for an unknown key, with any key that has the same purpose or a similar name."""
    return f"unknown key {format_key(key)}{format_key_hint(key)}"


def format_key_hint(key: str, format_valid_key: Callable[[str], str] = str) -> str:
    """Return the end of the message for the unknown `key`, or "" if there is no hint.

    `format_valid_key` formats the dotted key that is suggested.
    """
    import difflib  # Only a failing job needs this import.

    key_by_name = KEY_BY_ALIAS | {valid_key.rpartition(".")[2]: valid_key for valid_key in [*KEYS, *SECTIONS]}
    name = format_key(key.rpartition(".")[2]).casefold()
    if name in UNSUPPORTED_PARAMETERS:
        return ": this parameter of another library is not supported; remove it"
    # A misspelled unsupported parameter must not get the hint of an unrelated key.
    matches = difflib.get_close_matches(name, [*key_by_name, *UNSUPPORTED_PARAMETERS], 1, _MIN_SIMILARITY)
    if matches and matches[0] in key_by_name:
        return f"; did you mean {format_valid_key(key_by_name[matches[0]])}?"
    return ""


def convert_validation_error(error: ValidationError, section: str = "") -> list[ConfigError]:
    """Convert Pydantic's `error` to one error per key, although a union type fails once for each member.

    `section` is the section's name, if only that section was validated.
    """
    details_by_key: dict[str, list[Any]] = {}
    for detail in error.errors(include_url=False, include_context=False):
        path = [str(name) for name in detail["loc"]]
        if section:
            path.insert(0, section)
        key = ".".join(path[:2]) if path[0] in SECTIONS else path[0]
        details_by_key.setdefault(key, []).append(detail)
    return [(key, _describe_invalid_value(key, details)) for key, details in details_by_key.items()]


def _describe_invalid_value(key: str, details: list[Any]) -> str:
    """Return one message with `key`, the expected value and the actual one, from Pydantic's `details`."""
    first_detail = details[0]
    if first_detail["type"] == "missing":
        return f"{key} is required"
    rule = first_detail["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("List ")
    rule = rule.partition(", unable")[0].partition(", got")[0].partition(" after validation")[0]
    rule = rule.replace("a valid ", "an " if "integer" in rule else "a ").replace("dictionary", "mapping")
    if details[-1]["msg"].endswith("be 'auto'"):
        rule += ", or auto"
    if details[-1]["msg"].endswith("be 'balanced'") and first_detail["type"] == "dict_type":
        rule += ", or balanced"
    return f"{key} {rule}, not {reprlib.repr(first_detail['input'])}"


def find_conflicts(config: Config, config_path: str | None) -> Iterator[ConfigError]:
    """Yield an error for each name that no registry has, and for settings that are invalid in combination.

    `config_path` is the config's file, if it has one, which no output may overwrite.
    """
    model = config.model
    yield from _find_objective_errors(config.data, model)
    yield from _find_overflowing_values(model)
    for name in model.metrics:
        if isinstance(name, NamedObject):
            if model.metrics.count(name) > 1:
                yield (
                    "model.metrics",
                    f"model.metrics has two metrics named {name}: set the function's __name__",
                )
                break
        elif not is_metric(name):
            metric_names = ", ".join(list_metric_names())
            yield "model.metrics", f"model.metrics should be among {metric_names}, not {name[:60]!r}"
    yield from _find_data_conflicts(config.data)
    if model.init_model and model.base_score != "auto":
        message = (
            f"model.base_score cannot be set to {model.base_score:g}, since model.init_model provides it"
        )
        yield "model.base_score", message
    for key in ("checkpoint", "time_limit"):
        if config.output is False and (value := getattr(config.run, key)) is not None:
            yield f"run.{key}", f"run.{key} needs a checkpoint, which `output: False` disables; it is {value}"
    yield from _find_overwritten_files(config, config_path)


def _find_data_conflicts(data: DataSettings) -> Iterator[ConfigError]:
    """Yield an error for each pair of settings in the section `data` that contradict each other."""
    if data.valid and data.valid_fraction:
        message = f"data.valid and data.valid_fraction are both set, the latter to {data.valid_fraction}"
        yield "data.valid_fraction", f"{message}; keep one"
    if data.delimiter and data.format not in (None, "csv", "tsv"):
        message = f"data.delimiter does not apply to data.format {data.format}"
        yield "data.delimiter", f"{message}: remove its value {data.delimiter!r}"
    for role in ROLES:
        if role != "target" and (column := getattr(data, role)) in data.targets:
            yield f"data.{role}", f"data.{role} and data.target are the same column, {column!r}"
    ignored_columns = set(data.ignore)
    if ignored_targets := [target for target in data.targets if target in ignored_columns]:
        yield "data.ignore", f"data.ignore lists the target, {ignored_targets[0]!r}"


def _find_overflowing_values(model: ModelSettings) -> Iterator[ConfigError]:
    """Yield an error for each value that would overflow in training. A stored model may still record it."""
    if model.base_score != "auto" and abs(model.base_score) > _MAX_BASE_SCORE:
        key = "model.base_score"
        yield key, f"{key} should be within ±{_MAX_BASE_SCORE:g}, not {model.base_score:g}"
    if isinstance(model.class_weight, dict):
        key = "model.class_weight"
        if (factor := min(model.class_weight.values(), default=1)) < _MIN_CLASS_WEIGHT:
            yield key, f"{key} should have factors of at least {_MIN_CLASS_WEIGHT:g}, not {factor:g}"


def _find_objective_errors(data: DataSettings, model: ModelSettings) -> Iterator[ConfigError]:
    """Yield an error if the objective is unknown, and one for each setting that it does not support."""
    name = infer_objective_from_config(model.explicit_objective, data.event is not None)
    if message := describe_multi_output_conflict(name, model, len(data.targets)):
        yield "model.objective", message
    if model.calibrate is True:
        if name is None or name not in OBJECTIVES or not OBJECTIVES[name].can_calibrate:
            alternatives = " or ".join(_list_objectives(lambda objective: objective.can_calibrate))
            message = f"model.calibrate needs model.objective {alternatives}, not {model.objective[:60]}"
            yield "model.calibrate", message
        elif not (data.valid or data.valid_fraction or model.rounds == "auto"):
            message = "model.calibrate needs held-out rows: set data.valid or data.valid_fraction"
            yield "model.calibrate", message
    if name is None:
        return
    if isinstance(name, NamedObject):
        yield from _find_settings_that_need_a_loss(model)
    elif name not in OBJECTIVES:
        hint = format_suggestion(name, list(OBJECTIVES)) or f"; use auto or one of {', '.join(OBJECTIVES)}"
        yield "model.objective", f"model.objective {name[:60]!r} is unknown{hint}"
        return
    if OBJECTIVES[name].has_stddev:
        yield from _find_settings_of_all_outputs(data, model)
    yield from describe_ignored_parameters(model, name)
    yield from _find_unsupported_columns(data, OBJECTIVES[name])


def _find_settings_of_all_outputs(data: DataSettings, model: ModelSettings) -> Iterator[ConfigError]:
    """Yield an error for each setting that is meant for the mean of `normal`, but applies to all outputs."""
    for key, is_set, remedy in (
        ("data.offset", data.offset is not None, "subtract that column from the target instead"),
        ("model.base_score", model.base_score != "auto", "remove it"),
        ("model.monotone", any(model.monotone.values()), "remove it, or use model.objective quantile"),
    ):
        if is_set:
            yield (
                key,
                f"{key} would also apply to the deviation of model.objective {model.objective}: {remedy}",
            )


def _find_settings_that_need_a_loss(model: ModelSettings) -> Iterator[ConfigError]:
    """Yield an error for each setting that an objective function cannot serve, as it returns no loss."""
    reason = "an objective function gives no loss"
    if not model.metrics and (model.rounds == "auto" or model.early_stopping_rounds):
        feature = "`rounds: auto`" if model.rounds == "auto" else "early stopping"
        yield "model.metrics", f"{feature} needs model.metrics, since {reason}"
    if model.target_loss is not None:
        message = (
            f"model.target_loss cannot be reached, since {reason}: remove the value {model.target_loss:g}"
        )
        yield "model.target_loss", message


def _find_unsupported_columns(data: DataSettings, objective: type[Objective]) -> Iterator[ConfigError]:
    """Yield an error if `data.event`, `data.positive` or `data.exposure` does not suit `objective`."""
    name = objective.name
    if objective.task == "survival" and data.event is None:
        yield "model.objective", f"model.objective {name} needs data.event, the column that is 1 at an event"
    if objective.task != "survival" and data.event is not None:
        alternatives = " or ".join(_list_objectives(lambda other: other.task == "survival"))
        yield "data.event", f"data.event needs model.objective {alternatives}, not {name}"
    if data.positive is not None and not objective.is_classifier():
        message = f"data.positive names a class, {data.positive[:60]!r}, but model.objective {name} has none"
        yield "data.positive", message
    if data.exposure is not None and not objective.has_log_link():
        alternatives = ", ".join(_list_objectives(lambda other: other.has_log_link()))
        message = (
            f"data.exposure needs an objective with a log link, which {name} lacks: "
            f"use one of {alternatives}, or remove data.exposure. "
            "A checkpoint of such a job can only be finished with release 0.1.0"
        )
        yield "data.exposure", message


def _list_objectives(predicate: Callable[[type[Objective]], bool]) -> list[str]:
    """Return the names of the registered objectives whose class satisfies `predicate`."""
    return [name for name, objective in OBJECTIVES.items() if predicate(objective)]


def _find_overwritten_files(config: Config, config_path: str | None) -> Iterator[ConfigError]:
    """Yield an error for each output path that is also an input, the config file, or another output."""
    key_by_path = {os.path.realpath(config_path): "the config itself"} if config_path else {}
    for key, patterns in (("data.train", config.data.train), ("data.valid", config.data.valid)):
        for pattern in dict.fromkeys(patterns):
            matches = glob.glob(pattern)
            key_by_path |= dict.fromkeys(map(os.path.realpath, [pattern, *matches]), key)
            if not (matches or os.path.exists(pattern)):
                break  # The job fails on this path before it writes anything.
    outputs = {"output": config.output, "run.checkpoint": config.run.checkpoint, "run.log": config.run.log}
    for key, path in outputs.items():
        if path and (other_key := key_by_path.setdefault(os.path.realpath(path), key)) != key:
            yield key, f"{key} would overwrite {other_key}, {path}"
