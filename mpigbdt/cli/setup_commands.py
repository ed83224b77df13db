"""The subcommands that prepare a job: they print a config or check the MPI set-up."""

from pathlib import Path
from typing import Annotated

import typer

from mpigbdt.cli.options import (
    Quiet,
)
from mpigbdt.messages import log_message


def init(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(metavar="DATA...", help="The training data.")],
    target: Annotated[
        str, typer.Option(metavar="COLUMN", help="The column to predict: a name, or a position from 0.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="data.KEY=VALUE", help="A setting to start with.")
    ] = None,
    _quiet: Quiet = False,
) -> None:
    """Check a table and print a commented config that trains on it.

    Save the config in the working directory, since its paths are relative to it.

    \b
    Example:
      mpigbdt init houses.csv --target price > houses.yaml
    """
    from mpigbdt.io.config_template import generate_config_template
    from mpigbdt.jobs.config_loading import load_config
    from mpigbdt.parallel.launch import resolve_thread_count
    from mpigbdt.parallel.threads import ThreadPool

    config = load_config({"data": {"train": files, "target": target}}, overrides or ())
    print(generate_config_template(config, context.obj, ThreadPool(resolve_thread_count(None, context.obj))))


def convert(
    context: typer.Context,
    path: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="LightGBM's train.conf, or parameters as .json or .yaml.", readable=False
        ),
    ],
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="[lightgbm|xgboost]", help="By default detected from the parameters."),
    ] = None,
    errors: Annotated[
        str, typer.Option(metavar="[raise|warn]", help="With warn, drop parameters that have no equal here.")
    ] = "raise",
    _quiet: Quiet = False,
) -> None:
    """Print the config that equals a file of LightGBM's or XGBoost's parameters.

    Save the config in the working directory, since its paths are relative to it.

    \b
    Example:
      mpigbdt convert train.conf > job.yaml
    """
    from mpigbdt.jobs.convert import convert_parameter_file

    if context.obj.is_master:
        config_text, warnings = convert_parameter_file(path, source, errors)
        for warning in warnings:
            log_message(f"warning: {warning}")
        print(config_text)


def doctor(
    context: typer.Context,
    compile_first: Annotated[
        bool, typer.Option("--compile", help="First compile the kernels, so that no job waits for them.")
    ] = False,
    _quiet: Quiet = False,
) -> None:
    """Report the MPI library, launcher, hosts, cores and network, and any problems with them.

    Start it the way you start training.

    \b
    Example:
      mpirun -n 8 mpigbdt doctor
    """
    from mpigbdt.compiled.kernel import compile_all_kernels
    from mpigbdt.parallel.diagnosis import diagnose_job

    if compile_first:
        compile_all_kernels()
    print(diagnose_job(context.obj))
