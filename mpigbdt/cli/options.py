"""The arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated, Any

import orjson
import typer

from mpigbdt.messages import log_to_stderr


def _apply_quiet_option(is_quiet: bool) -> None:
    """Log only warnings and errors if `--quiet` was passed, before or after the subcommand."""
    if is_quiet:
        log_to_stderr(quiet=True)


Quiet = Annotated[
    bool,
    typer.Option("--quiet", callback=_apply_quiet_option, help="Print only warnings and errors to stderr."),
]
ModelFile = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="A model file, a checkpoint, or a model of LightGBM or XGBoost.", readable=False
    ),
]
DataFiles = Annotated[
    list[str], typer.Argument(metavar="DATA...", help="Data files, globs or directories of shards.")
]
ReadOverrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="data.KEY=VALUE", help="How to read the data, such as data.header=false."),
]
Rounds = Annotated[int | None, typer.Option(min=0, metavar="N", help="Use only the first N rounds.")]
Threads = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Threads per rank. By default 1 under a launcher, else every core."
    ),
]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="For two classes: the probability from which the positive one is chosen."),
]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN", help="For an imported model: the target's name or position. May be repeated."
    ),
]
Group = Annotated[str | None, typer.Option(metavar="COLUMN", help="For an imported ranker: the query ids.")]
Event = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="For an imported survival model: the event indicators.")
]
Classes = Annotated[
    str | None, typer.Option(metavar="A,B,...", help="For an imported classifier: the labels of 0, 1, ...")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: Any) -> None:
    """Print strict JSON, in which a number that is not finite becomes null."""
    print(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY).decode())
