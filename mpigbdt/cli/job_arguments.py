"""The arguments that describe a training job: a config, or data files with `--target`."""

import glob
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpigbdt.errors import InputError
from mpigbdt.files import parse_output_path
from mpigbdt.parallel.communicator import Communicator

if TYPE_CHECKING:  # Pydantic is slow to import.
    from mpigbdt.config import Config

_CONFIG_SUFFIXES = (".yaml", ".yml")
_CONFIG_PREFIX_BYTES = 2**16
_DATA_SECTION = re.compile(rb"""^\W{0,8}data(\.train)?["']?:(\s|\{)""", re.MULTILINE)

JobFile = Annotated[
    str, typer.Argument(metavar="CONFIG|DATA", help="The YAML config, or with --target the training data.")
]
JobOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[section.key=value]...",
        help="Settings that replace the config's. With --target, also further data files.",
    ),
]
JobTargets = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        metavar="COLUMN",
        help="The column of DATA to predict: a name, or a position from 0. May be repeated.",
    ),
]
ModelOutput = Annotated[
    Path | None,
    typer.Option(
        "-o",
        "--output",
        parser=parse_output_path,
        metavar="MODEL",
        help="The model file. By default the config's output, or model.json.",
    ),
]


def load_job_config(
    path: str, arguments: list[str] | None, targets: list[str] | None, output: Path | None, comm: Communicator
) -> Config:
    """Return the config in the file `path`, or with `targets` one that trains on it. This is collective.

    `arguments` are the positional arguments after `path`, and `output` is the model file of `-o`.
    """
    from mpigbdt.io.config_template import resolve_target_arguments
    from mpigbdt.jobs.config_loading import load_config

    arguments = list(arguments or ())
    if output:
        if any(argument.startswith("output=") for argument in arguments):
            raise InputError(f"-o {output} and output= both name the model file: remove one of them")
        arguments.append(f"output={_quote_yaml(str(output))}")
    if not targets:
        try:
            return load_config(path, arguments)
        except InputError as error:
            if _is_config_file(path) or not (os.path.exists(path) or glob.glob(path)):
                raise
            raise InputError(f"{error}\nIf {path} is the training data, add --target COLUMN") from None
    if _is_config_file(path):
        raise InputError(
            f"{path} is a config, but --target needs a data file: replace the option by "
            f"data.target={targets[0]}"
        )
    # The name of a partition directory, such as year=2024, also has an equals sign.
    overrides = [text for text in arguments if "=" in text and not os.path.exists(text)]
    data_paths = [path, *(text for text in arguments if text not in overrides)]
    content: dict[str, Any] = {"data": {"train": data_paths, "target": targets}}
    return resolve_target_arguments(load_config(content, overrides), comm)


def _quote_yaml(text: str) -> str:
    """Return `text` as a single-quoted YAML scalar."""
    return "'" + text.replace("'", "''") + "'"


def _is_config_file(path: str) -> bool:
    """Return whether `path` has a YAML suffix, or is a regular file with a `data` section."""
    if path.lower().endswith(_CONFIG_SUFFIXES):
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return _DATA_SECTION.search(file.read(_CONFIG_PREFIX_BYTES)) is not None
