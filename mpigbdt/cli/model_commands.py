"""The subcommands that apply, describe or export a trained model."""

from pathlib import Path
from typing import Annotated

import typer

from mpigbdt.cli.options import (
    AsJson,
    Classes,
    DataFiles,
    Event,
    Group,
    ModelFile,
    Quiet,
    ReadOverrides,
    Rounds,
    Targets,
    Threads,
    Threshold,
    print_json,
)
from mpigbdt.files import check_not_an_input, parse_output_path
from mpigbdt.model.export.registry import EXPORTERS, get_exporter
from mpigbdt.parallel.communicator import Communicator


def predict(
    context: typer.Context,
    model_path: ModelFile,
    data: DataFiles,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            parser=parse_output_path,
            metavar="FILE",
            help="A .csv or .parquet file, instead of stdout.",
        ),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Write the untransformed scores.")] = False,
    contributions: Annotated[
        bool, typer.Option("--contributions", help="Write a SHAP value for each feature, and the bias.")
    ] = False,
    leaves: Annotated[
        bool, typer.Option("--leaves", help="Write the node index of the row's leaf in each tree.")
    ] = False,
    at: Annotated[
        list[float] | None,
        typer.Option(metavar="TIME", help="Add the probability of surviving this time. May be repeated."),
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this input column. May be repeated.")
    ] = None,
    rounds: Rounds = None,
    overrides: ReadOverrides = None,
    threads: Threads = None,
    threshold: Threshold = None,
    target: Targets = None,
    classes: Classes = None,
    verbatim: Annotated[
        bool, typer.Option("--verbatim", help="Put no apostrophe before CSV text that looks like a formula.")
    ] = False,
    _quiet: Quiet = False,
) -> None:
    """Write a row of predictions for each row of data, in order.

    \b
    Example:
      mpigbdt predict houses.json new.csv --keep id -o prices.csv
    """
    from mpigbdt.jobs.imported_models import LabelOptions, load_model_for_files
    from mpigbdt.jobs.input_files import InputFiles
    from mpigbdt.jobs.predict import PredictionColumns, write_predictions

    output = None if output == Path("-") else output
    check_not_an_input(output, [model_path, *data])
    files = InputFiles(data, overrides or [], threads, context.obj)
    model = load_model_for_files(model_path, files, LabelOptions(target, classes), keep or [])
    model = model.first_rounds(rounds).with_threshold(threshold)
    columns = PredictionColumns(model, raw, contributions, keep or [], at or [], leaves)
    with files.pool:
        write_predictions(columns, files, output, verbatim)


def evaluate(
    context: typer.Context,
    model_path: ModelFile,
    data: DataFiles,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Such as rmse, auc or ndcg@10. May be repeated.")
    ] = None,
    as_json: AsJson = False,
    rounds: Rounds = None,
    overrides: ReadOverrides = None,
    threads: Threads = None,
    threshold: Threshold = None,
    target: Targets = None,
    classes: Classes = None,
    group: Group = None,
    event: Event = None,
    _quiet: Quiet = False,
) -> None:
    """Measure a model on labelled data.

    \b
    Example:
      mpigbdt evaluate houses.json houses.csv --metric rmse --metric r2
    """
    from mpigbdt.jobs.evaluate import evaluate_files
    from mpigbdt.jobs.imported_models import LabelOptions, load_model_for_files
    from mpigbdt.jobs.input_files import InputFiles
    from mpigbdt.model.summary import format_value

    files = InputFiles(data, overrides or [], threads, context.obj)
    options = LabelOptions(target, classes, group, event, usage="required")
    model = load_model_for_files(model_path, files, options).first_rounds(rounds).with_threshold(threshold)
    with files.pool:
        metric_values = evaluate_files(model, files, metric or [])
    if as_json:
        print_json(metric_values)
    else:
        name_width = max(map(len, metric_values), default=0) + 1
        for name, value in metric_values.items():
            print(name.ljust(name_width), format_value(value))


def inspect(
    model_path: ModelFile,
    tree: Annotated[int | None, typer.Option(metavar="N", help="Show this tree; the first is 0.")] = None,
    as_json: AsJson = False,
    _quiet: Quiet = False,
) -> None:
    """Show a model's summary and feature importance, or one of its trees.

    \b
    Example:
      mpigbdt inspect houses.json
      mpigbdt inspect houses.json --tree 0
    """
    from mpigbdt.model.loading import load_model
    from mpigbdt.model.summary import format_summary_lines, summarize_model
    from mpigbdt.model.tree_dump import describe_tree_nodes, format_tree_lines

    model = load_model(model_path)
    if as_json:
        print_json(
            summarize_model(model)
            if tree is None
            else {"tree": tree, "nodes": describe_tree_nodes(model, tree)}
        )
    else:
        for line in format_summary_lines(model) if tree is None else format_tree_lines(model, tree):
            print(line)


def report(
    context: typer.Context,
    model_path: ModelFile,
    output: Annotated[
        Path,
        typer.Option(
            "-o", "--output", parser=parse_output_path, metavar="FILE.html", help="The page to write."
        ),
    ],
    data: Annotated[
        list[str] | None, typer.Argument(metavar="[DATA...]", help="Labelled files, for plots of the fit.")
    ] = None,
    feature: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also plot this feature. May be repeated.")
    ] = None,
    overrides: ReadOverrides = None,
    threads: Threads = None,
    threshold: Threshold = None,
    target: Targets = None,
    classes: Classes = None,
    group: Group = None,
    event: Event = None,
    _quiet: Quiet = False,
) -> None:
    """Write one self-contained HTML page of plots.

    \b
    Example:
      mpigbdt report houses.json houses.csv -o houses.html
    """
    from mpigbdt.extras import require_library
    from mpigbdt.jobs.imported_models import LabelOptions, load_model_for_files
    from mpigbdt.jobs.input_files import InputFiles

    if context.obj.is_master:
        require_library("matplotlib", "plots")
        from mpigbdt.jobs.report import write_report

        check_not_an_input(output, [model_path, *(data or [])])
        files = InputFiles(data or [], overrides or [], threads, Communicator())
        model = load_model_for_files(
            model_path, files, LabelOptions(target, classes, group, event, "optional")
        )
        with files.pool:
            write_report(model.with_threshold(threshold), model_path.name, files, output, feature or ())


def export(
    context: typer.Context,
    model_path: ModelFile,
    format_name: Annotated[
        str,
        typer.Option(
            "--format",
            metavar=f"[{'|'.join(EXPORTERS)}]",
            help="; ".join(exporter.description for exporter in EXPORTERS.values()) + ".",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "-o",
            "--output",
            parser=parse_output_path,
            metavar="FILE",
            help="The category codes go to FILE.codes.json.",
        ),
    ],
    rounds: Rounds = None,
    without_offset: Annotated[
        bool, typer.Option("--without-offset", help="Predict as if the offset were 0 and the exposure 1.")
    ] = False,
    _quiet: Quiet = False,
) -> None:
    """Write a model for another runtime.

    \b
    Example:
      mpigbdt export houses.json --format onnx -o houses.onnx
    """
    from mpigbdt.model.export.writer import export_model
    from mpigbdt.model.loading import load_model

    get_exporter(format_name)  # Reject an unknown format before the model is read.
    if context.obj.is_master:
        check_not_an_input(output, [model_path])
        export_model(load_model(model_path).first_rounds(rounds), format_name, output, without_offset)
