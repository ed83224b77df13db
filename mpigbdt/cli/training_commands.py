"""The subcommands that train models."""

from pathlib import Path
from typing import Annotated

import typer

from mpigbdt.cli.job_arguments import JobFile, JobOverrides, JobTargets, ModelOutput, load_job_config
from mpigbdt.cli.options import (
    AsJson,
    Quiet,
    print_json,
)
from mpigbdt.files import check_not_an_input, check_writable, parse_output_path


def train(
    context: typer.Context,
    path: JobFile,
    overrides: JobOverrides = None,
    targets: JobTargets = None,
    output: ModelOutput = None,
    extend: Annotated[
        bool, typer.Option("--continue", help="Add rounds to the finished model, up to model.rounds.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check the data; print the schema, layout and memory; train nothing."),
    ] = False,
    _quiet: Quiet = False,
) -> None:
    """Train a model by a config, or on a data file with --target.

    A run that was stopped or killed resumes from its checkpoint when it is started again.

    \b
    Example:
      mpigbdt train houses.csv --target price -o houses.json
      mpirun -n 8 mpigbdt train houses.yaml model.max_depth=6
    """
    from mpigbdt.jobs.dry_run import describe_job
    from mpigbdt.jobs.train import run_training

    config = load_job_config(path, overrides, targets, output, context.obj)
    if dry_run:
        print("\n".join(describe_job(config, context.obj)))
    else:
        run_training(config, context.obj, extend)


def cv(
    context: typer.Context,
    path: JobFile,
    overrides: JobOverrides = None,
    targets: JobTargets = None,
    folds: Annotated[int, typer.Option(min=2, metavar="N", help="The number of folds.")] = 5,
    as_json: AsJson = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            parser=parse_output_path,
            metavar="FILE",
            help="Write out-of-fold predictions: .csv or .parquet.",
        ),
    ] = None,
    _quiet: Quiet = False,
) -> None:
    """Cross-validate a config: each fold's metrics, their mean and standard deviation. No model is written.

    A run that was stopped or killed resumes from its checkpoint when it is started again.

    \b
    Example:
      mpigbdt cv houses.yaml --folds 3 model.max_depth=4
    """
    from mpigbdt.io.writers import is_parquet_output
    from mpigbdt.jobs.cv import cross_validate

    comm = context.obj
    config = load_job_config(path, overrides, targets, None, comm)
    if output and comm.is_master:
        is_parquet_output(output)  # This rejects an unsupported extension before training.
        check_not_an_input(output, [path, *config.data.train, *config.data.valid])
        check_writable(output)
    result = cross_validate(config, folds, comm, output is not None, output=output)
    summary = {"mean": result.mean, "std": result.std}
    if as_json:
        print_json({"folds": result.folds, **summary, "rounds": result.rounds})
        return
    print("fold ", *(f"{name:>17}" for name in summary["mean"]))
    for title, values in [*enumerate(result.folds, 1), *summary.items()]:
        print(f"{title:<5}", *(f"{value:17.6g}" for value in values.values()))


def tune(
    context: typer.Context,
    path: JobFile,
    overrides: JobOverrides = None,
    targets: JobTargets = None,
    output: ModelOutput = None,
    trials: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many settings to try. By default 32.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Search for about this long, such as 30m.")
    ] = None,
    as_json: AsJson = False,
    _quiet: Quiet = False,
) -> None:
    """Search the settings left at auto, and write a mix of the best fits as one model.

    A run that was stopped or killed resumes from its checkpoint when it is started again.

    \b
    Example:
      mpirun -n 8 mpigbdt tune houses.yaml --trials 4 output=tuned.json
    """
    from mpigbdt.jobs.tune import format_trial_table, run_tuning

    config = load_job_config(path, overrides, targets, output, context.obj)
    model = run_tuning(config, trials, time, context.obj)
    if as_json:
        print_json({"trials": model.trials, "best": model.trials[0]["settings"]})
    else:
        print("\n".join(format_trial_table(model)))
