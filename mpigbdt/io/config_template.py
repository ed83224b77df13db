"""Generates a commented config for a table, as a starting point for the user."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from mpigbdt.config import Config
from mpigbdt.errors import InputError
from mpigbdt.io.formats.dialect import DialectHints
from mpigbdt.io.loading import load_training_data
from mpigbdt.io.sources.files import FileSource
from mpigbdt.messages import escape_unprintable
from mpigbdt.objectives.registry import OBJECTIVES
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

_COMMENT_COLUMN = 30
_UNLIMITED_LINE_WIDTH = 2**30


def generate_config_template(config: Config, comm: Communicator, pool: ThreadPool) -> str:
    """Return a commented YAML config for the data section of `config`. This is collective.

    Every row of the table is validated first, so the result trains without edits.
    """
    other_keys = [f"model.{key}" for key in config.model.model_fields_set]
    other_keys += [f"run.{key}" for key in config.run.model_fields_set]
    if other_keys:
        raise InputError(f"--set takes only keys of the data section here, but got {min(other_keys)}")
    config = resolve_target_arguments(config, comm)
    data = config.data
    training_data = load_training_data(config, comm, pool, keep=False)
    schema = training_data.schema
    objective = training_data.objective
    explicit_settings = data.model_dump(exclude_defaults=True, exclude={"train", "target"})
    alternative_objectives = [
        name
        for name, objective_class in OBJECTIVES.items()
        if objective_class.task == OBJECTIVES[objective].task and name != objective
    ]
    objective_comment = f"or {', '.join(alternative_objectives)}" if alternative_objectives else ""
    suggested_settings = {
        "valid_fraction": (0.2, "hold out rows, and report metrics on them"),
        "ignore": ([], "what is not known at prediction time"),
        "categorical": ([], "numbers that are codes; text is categorical anyway"),
    }
    if len(schema.classes) == 2:
        suggested_settings["positive"] = (
            schema.classes[schema.positive],
            "the class that counts as positive",
        )
    stem = Path(data.train[0]).name.partition(".")[0]
    output_name = f"{stem}.json" if re.fullmatch(r"[-\w]+", stem) else "model.json"
    lines = [
        *(f"# {escape_unprintable(line)}" for line in training_data.summary_lines),
        "# Paths are relative to this file.",
        "data:",
        format_setting("train", data.train if len(data.train) > 1 else data.train[0]),
        format_setting("target", schema.roles["target"]),
        *(format_setting(key, value) for key, value in explicit_settings.items()),
        *(
            format_setting(f"# {key}", value, comment)
            for key, (value, comment) in suggested_settings.items()
            if key not in explicit_settings
        ),
        "model:",
        format_setting("objective", objective, objective_comment),
        format_setting("# rounds", "auto", "found on held-out rows; or a number"),
        format_setting("# method", "exact", "or hist, which is faster"),
        format_setting("output", output_name).lstrip(),
    ]
    return "\n".join(lines)


def resolve_target_arguments(config: Config, comm: Communicator) -> Config:
    """Return `config`, whose targets are the text of `--target` options, with indices as integers.

    An integer is an index only if no column has that name. This is collective.
    """
    data = config.data
    index_arguments = [target for target in data.targets if re.fullmatch(r"-?[0-9]{1,9}", str(target))]
    if not index_arguments:
        return config
    column_names = FileSource(data.train[:1], data, DialectHints(), None, comm, ThreadPool()).names
    indices = {argument: int(argument) for argument in index_arguments if str(argument) not in column_names}
    targets = [indices.get(target, target) for target in data.targets]
    data = data.model_copy(update={"target": targets if len(targets) > 1 else targets[0]})
    return config.model_copy(update={"data": data})


def format_setting(key: str, value: Any, comment: str = "") -> str:
    """Return one indented YAML line that sets `key` to `value`, followed by any `comment`."""
    list_text = yaml.safe_dump(
        [value], default_flow_style=True, allow_unicode=True, width=_UNLIMITED_LINE_WIDTH
    )
    value_text = list_text.strip()[1:-1]
    if len(value_text.splitlines()) > 1:
        value_text = json.dumps(value)
    line = f"  {key}: {value_text}"
    return f"{line:{_COMMENT_COLUMN}} # {comment}" if comment else line
