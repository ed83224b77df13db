"""Time `mpigbdt train` on increasing numbers of ranks or threads, by wall time and by the critical path."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.cases import CASES, MATCHED_SETTINGS, MPIGBDT_METHODS
from benchmarks.files import prepare_case_files
from benchmarks.job import Job
from benchmarks.mpigbdt_side import build_config
from benchmarks.report import format_markdown_table
from benchmarks.worker import build_launcher_command

_HEADINGS = {
    "critical_path_seconds": "Speedup per round, by the critical path",
    "seconds": "Speedup per round, by wall time",
    "command_seconds": "Speedup of the command, by wall time",
}


def measure_command(job: Job, rank_count: int, run_settings: dict[str, Any]) -> dict[str, float]:
    """Return the command's duration, and the means over all rounds but the first, which loads the kernels."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "job.yaml")
        log_path = Path(directory, "log.jsonl")
        config_path.write_text(json.dumps(build_config(job) | {"run": run_settings | {"log": str(log_path)}}))
        command = [sys.executable, "-m", "mpigbdt", "train", "--quiet", config_path]
        start_time = time.perf_counter()
        subprocess.run([*build_launcher_command(rank_count), *command], check=True)
        command_seconds = time.perf_counter() - start_time
        round_records = pd.read_json(log_path, lines=True)[1:]
    means = round_records[["seconds", "critical_path_seconds", "bytes_sent"]].mean()
    return means.to_dict() | {"command_seconds": command_seconds}


def summarise_results(results: pd.DataFrame) -> pd.DataFrame:
    """Return medians by job, in columns (measurement, workers), without oversubscribed wall times."""
    medians = results.groupby(["job", "workers"], sort=False).median()
    is_oversubscribed = medians.index.get_level_values("workers") > medians.pop("cores")
    medians.loc[is_oversubscribed, ["seconds", "command_seconds"]] = None
    return medians.unstack("workers")


def compute_speedups(times: pd.DataFrame) -> pd.DataFrame:
    """Return the speedups over the smallest worker count, from `times` with a column per worker count."""
    return times.rdiv(times[times.columns.min()], axis="index").dropna(axis="columns", how="all")


def plot_speedups(summary: pd.DataFrame, path: Path) -> None:
    """Plot each job's speedup per round against the number of workers to the image file `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    worker_counts = sorted(summary["seconds"])
    for axes, measurement in zip(panels, ("seconds", "critical_path_seconds"), strict=True):
        speedups = compute_speedups(summary[measurement]).T.sort_index()
        speedups.plot(ax=axes, marker="o", legend=False, title=_HEADINGS[measurement])
        axes.plot(worker_counts, worker_counts, "k:", label="linear")
        axes.set(xscale="log", yscale="log", xlabel="Ranks", ylabel="Speedup over one rank")
        axes.set_xticks(worker_counts, worker_counts)
        axes.set_yticks(worker_counts, worker_counts)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path)


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help="with none, report saved results")
    add_argument("--data", type=Path, help="the directory of the real data sets")
    add_argument("--methods", nargs="+", choices=MPIGBDT_METHODS, default=MPIGBDT_METHODS)
    add_argument("--workers", nargs="+", type=int, default=[1, 2, 4, 8], help="numbers of ranks (1 2 4 8)")
    add_argument("--threads", action="store_true", help="the workers are threads of one rank")
    add_argument("--team-size", type=int, help="the number of ranks that simulate one host")
    add_argument("--rounds", type=int, help="overrides the case's number of rounds")
    add_argument("--repeats", type=int, default=1, help="runs of each job, whose median is reported (1)")
    add_argument(
        "--work", type=Path, default=Path("benchmark"), help="the directory for generated files (benchmark)"
    )
    add_argument("--results", type=Path, help="the file to which results are appended (WORK/scaling.jsonl)")
    add_argument("--plot", type=Path, help="also plot the speedups to this .svg or .png file")
    return parser.parse_args()


def run_job(case_name: str, method: str, worker_count: int, arguments: argparse.Namespace) -> dict[str, Any]:
    """Train a case with `method` on `worker_count` ranks or threads, and return its record."""
    case = CASES[case_name]
    case_directory = prepare_case_files(case_name, arguments.data, arguments.work)
    settings = MATCHED_SETTINGS | case.settings
    if arguments.rounds:
        settings["rounds"] = arguments.rounds
    label = f"{case_name}, {method}"
    if arguments.threads:
        label += ", threads"
    if arguments.team_size:
        label += f", teams of {arguments.team_size}"
    rank_count = 1 if arguments.threads else worker_count
    run_settings = {"threads": worker_count if arguments.threads else 1, "team_size": arguments.team_size}
    job = Job(method, worker_count, case.objective, settings, case_directory)
    measurements = measure_command(job, rank_count, run_settings)
    return {"job": label, "workers": worker_count, "cores": len(os.sched_getaffinity(0)), **measurements}


def main() -> None:
    """Run the requested jobs, and print a report of all saved results."""
    arguments = parse_arguments()
    results_path = arguments.results or arguments.work / "scaling.jsonl"
    for case_name, _, method, worker_count in itertools.product(
        arguments.cases, range(arguments.repeats), arguments.methods, arguments.workers
    ):
        record = run_job(case_name, method, worker_count, arguments)
        with results_path.open("a") as file:
            print(json.dumps(record), file=file)
    summary = summarise_results(pd.read_json(results_path, lines=True))
    for measurement, heading in _HEADINGS.items():
        times = summary[measurement].sort_index(axis="columns")
        baseline_milliseconds = 1000 * times.iloc[:, 0].rename("baseline ms")
        table = compute_speedups(times).iloc[:, 1:].join(baseline_milliseconds)
        print(f"## {heading}\n\n{format_markdown_table(table)}\n")
    print(f"## MB sent per round, summed over ranks\n\n{format_markdown_table(summary['bytes_sent'] / 1e6)}")
    if arguments.plot:
        plot_speedups(summary, arguments.plot)


if __name__ == "__main__":
    main()
