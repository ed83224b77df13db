"""Time whole calls beside LightGBM's, by CPU time on one thread: fits, loading and prediction."""

import argparse
import json
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import lightgbm

import mpigbdt
from benchmarks.cases import MPIGBDT_METHODS
from benchmarks.matrix_cells import TABLES, TRAINING_CELLS, Cell, CellProblem, SplitTable, read_split_table
from benchmarks.matrix_report import PEER, format_report, plot_matrix
from mpigbdt.compiled.processor import CPU_NAME

type Record = dict[str, Any]

MODEL_CELLS = ("load", "bulk", "array_row", "frame_row", "contributions")
# These are the table and the rounds of each model.
MODELS = {"small_model": ("california", 100), "large_model": ("flights", 3000)}
_WARMUP_ROUNDS = 2
_PILOT_ROUNDS = 10
_MAX_QUANTIZED_LOSS_RATIO = 1.02  # Quantized gradients may raise LightGBM's held-out loss by this factor.
_MIN_SAMPLE_SECONDS = 0.05  # A shorter call is repeated within one sample.
_BULK_TREE_VISITS = 5_000_000  # This is the product of rows and trees.
_CONTRIBUTION_TREE_VISITS = 20_000


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the mean CPU seconds of `function()` over at least _MIN_SAMPLE_SECONDS, and its last result."""
    start_time = time.process_time()
    call_count = 0
    while True:
        result = function()
        call_count += 1
        seconds = time.process_time() - start_time
        if seconds >= _MIN_SAMPLE_SECONDS:
            return seconds / call_count, result


def choose_lightgbm_layout(table: SplitTable) -> dict[str, bool]:
    """Return the option for LightGBM's faster histogram layout on `table`, which saves its own test."""
    problem = CellProblem(Cell(), table)
    layouts = [{"force_col_wise": True}, {"force_row_wise": True}]
    seconds = [
        min(time_call(partial(problem.fit_lightgbm, layout, rounds=_PILOT_ROUNDS))[0] for _ in range(2))
        for layout in layouts
    ]
    return layouts[seconds.index(min(seconds))]


def measure_training_cell(
    problem: CellProblem, layout: dict[str, bool], sides: list[str], repeat_count: int
) -> Iterator[Record]:
    """Yield the median CPU seconds and the held-out loss of each of `sides`, whose fits are interleaved.

    After the first fits, LightGBM continues with the faster of plain and quantized gradients.
    """
    fits = {side: partial(problem.fit_mpigbdt, side) for side in sides if side != PEER}
    for fit in fits.values():
        fit(rounds=_WARMUP_ROUNDS)
    quantized_peer = f"{PEER}-quantized"
    if PEER in sides:
        fits[PEER] = partial(problem.fit_lightgbm, layout)
        fits[quantized_peer] = partial(problem.fit_lightgbm, layout | {"use_quantized_grad": True})
    samples: dict[str, list[float]] = {}
    losses = {}
    for side, fit in fits.items():
        seconds, estimator = time_call(fit)
        samples[side] = [seconds]
        losses[side] = problem.compute_test_loss(estimator)
    if PEER in sides:
        is_accurate = losses[quantized_peer] <= _MAX_QUANTIZED_LOSS_RATIO * losses[PEER]
        del fits[PEER if is_accurate and samples[quantized_peer] < samples[PEER] else quantized_peer]
    for _ in range(repeat_count - 1):
        for side, fit in fits.items():
            samples[side].append(time_call(fit)[0])
    for side in fits:
        record = {"side": side.removesuffix("-quantized"), "seconds": median(samples[side])}
        yield record | {"loss": losses[side]} | ({"is_quantized": True} if side == quantized_peer else {})


def make_model_calls(
    table: SplitTable, round_count: int, directory: Path
) -> dict[str, tuple[Callable[[], Any], Callable[[], Any]]]:
    """Train a model, export it to LightGBM, and return the calls of both libraries for each model cell."""
    settings = {"rounds": round_count, "learning_rate": 0.05, "row_sample": 0.8, "feature_sample": 0.5}
    model = CellProblem(Cell(settings=settings), table).fit_mpigbdt("hist").model_
    model_path = directory / "model.json"
    peer_path = directory / "model.txt"
    model.save(model_path)
    model.export(peer_path, format="lightgbm")
    booster = lightgbm.Booster(model_file=peer_path)
    # The training rows have no unknown category. LightGBM maps the frame's categories to these indices.
    frame = table.features.iloc[: table.train_row_count]
    features = {feature.name: feature for feature in model.schema.features}
    booster.pandas_categorical = [list(features[name].levels) for name in frame.select_dtypes("category")]
    bulk_frame = frame.iloc[: _BULK_TREE_VISITS // round_count]
    explained_frame = frame.iloc[: _CONTRIBUTION_TREE_VISITS // round_count]
    frame_row = frame.iloc[:1]
    array_row = model.matrix(frame_row, format="lightgbm")
    predict = partial(model.predict, threads=1)
    peer_predict = partial(booster.predict, num_threads=1)
    return {
        "load": (
            lambda: mpigbdt.load(model_path).predict(array_row, threads=1, codes=True),
            lambda: lightgbm.Booster({"num_threads": 1}, model_file=peer_path).predict(array_row),
        ),
        "bulk": (partial(predict, bulk_frame), partial(peer_predict, bulk_frame)),
        "array_row": (partial(predict, array_row, codes=True), partial(peer_predict, array_row)),
        "frame_row": (partial(predict, frame_row), partial(peer_predict, frame_row)),
        "contributions": (
            partial(model.contributions, explained_frame, threads=1),
            partial(peer_predict, explained_frame, pred_contrib=True),
        ),
    }


def measure_model(name: str, arguments: argparse.Namespace) -> Iterator[Record]:
    """Yield the median CPU seconds of both libraries in each requested cell of the model `name`."""
    table_name, round_count = MODELS[name]
    with tempfile.TemporaryDirectory() as directory:
        calls = make_model_calls(read_split_table(table_name, arguments.data), round_count, Path(directory))
        for cell in (cell for cell in MODEL_CELLS if cell in arguments.cells):
            calls[cell][0]()  # This loads the kernels.
            samples = [[time_call(call)[0] for call in calls[cell]] for _ in range(arguments.repeats)]
            for side, seconds in zip(("mpigbdt", PEER), zip(*samples, strict=True), strict=True):
                yield {"table": name, "cell": cell, "side": side, "seconds": median(seconds)}


def measure_table(name: str, arguments: argparse.Namespace) -> Iterator[Record]:
    """Yield a record for each side in each requested training cell of the table `name`."""
    table = read_split_table(name, arguments.data)
    layout = choose_lightgbm_layout(table) if PEER in arguments.sides else {}
    for cell in (cell for cell in TRAINING_CELLS if cell in arguments.cells):
        problem = CellProblem(TRAINING_CELLS[cell], table)
        for record in measure_training_cell(problem, layout, arguments.sides, arguments.repeats):
            yield {"table": name, "cell": cell} | record


def parse_arguments() -> argparse.Namespace:
    """Return the options of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(), help="the directory of the real data sets")
    for option, choices in (
        ("--tables", [*TABLES, *MODELS]),
        ("--cells", [*TRAINING_CELLS, *MODEL_CELLS]),
        ("--sides", [*MPIGBDT_METHODS, PEER]),
    ):
        description = f"any of {', '.join(choices)} (all)"
        parser.add_argument(
            option, nargs="+", choices=choices, default=choices, metavar="NAME", help=description
        )
    parser.add_argument("--repeats", type=int, default=3, help="runs whose median is reported (3)")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("benchmark/matrix.json"),
        help="the results file, in which new measurements replace earlier ones (%(default)s)",
    )
    parser.add_argument("--report", action="store_true", help="only report the saved results")
    parser.add_argument("--plot", type=Path, help="also plot the speedups to this image file")
    return parser.parse_args()


def main() -> None:
    """Measure the requested cells, save the results after each table, and report them."""
    arguments = parse_arguments()
    warnings.simplefilter("ignore", UserWarning)  # Held-out rows have unknown categories.
    path = arguments.results
    saved_records = json.loads(path.read_text()) if arguments.report or path.exists() else []
    records = {(record["table"], record["cell"], record["side"]): record for record in saved_records}
    for name in [] if arguments.report else arguments.tables:
        measure, cells = (measure_model, MODEL_CELLS) if name in MODELS else (measure_table, TRAINING_CELLS)
        if set(cells).isdisjoint(arguments.cells):
            continue
        for record in measure(name, arguments):
            records[name, record["cell"], record["side"]] = record | {"processor": CPU_NAME}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(list(records.values()), indent=1))
    selected_records = [
        record
        for (table, cell, _), record in records.items()
        if table in arguments.tables and cell in arguments.cells
    ]
    print(format_report(selected_records))
    if arguments.plot:
        plot_matrix(selected_records, arguments.plot)


if __name__ == "__main__":
    main()
