"""Time mpigbdt and its peers on the same number of cores, and compare their held-out losses."""

import argparse
import itertools
import json
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import yaml

from benchmarks import report
from benchmarks.cases import CASES, MATCHED_SETTINGS, SIDES_FOR_DEFAULT_SETTINGS, SUITES
from benchmarks.files import prepare_case_files
from benchmarks.job import MPIGBDT_SIDE_PATTERN, Job
from benchmarks.peers import PEERS
from benchmarks.worker import measure_in_subprocess

_LIBRARIES = ("mpigbdt", "numba", "xgboost", "xgboost-cpu", "lightgbm", "catboost")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the command line, whose help lists the suites."""
    suite_lines = [
        textwrap.fill(f"{suite}: {' '.join(cases)}", initial_indent="  ", subsequent_indent="    ")
        for suite, cases in SUITES.items()
    ]
    parser = argparse.ArgumentParser(
        "scripts/benchmark",
        description=__doc__,
        epilog="\n".join(["suites and their cases:", *suite_lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_argument = parser.add_argument
    add_argument("cases", nargs="*", help="cases or suites (real with --data, and otherwise installable)")
    add_argument("--data", type=Path, help="the directory of the real data sets")
    add_argument(
        "--sides",
        nargs="+",
        help=f"any of {', '.join(PEERS)}, exact, hist and, with --defaults, fast; "
        "the last three take +rows or +features, and +threads or a number of ranks, as in hist+rows+8",
    )
    add_argument("--cores", nargs="+", type=int, default=[1], help="core counts to run on (1)")
    add_argument("--repeats", type=int, default=1, help="runs of each job, whose median is reported (1)")
    add_argument("--seed", type=int, default=0, help="the seed that selects the held-out rows (0)")
    add_argument("--rows", type=int, help="the maximum number of training rows")
    settings_group = parser.add_mutually_exclusive_group()
    settings_group.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help=f"any of {', '.join(MATCHED_SETTINGS)}"
    )
    settings_group.add_argument("--defaults", action="store_true", help="use each side's default settings")
    add_argument(
        "--work", type=Path, default=Path("benchmark"), help="the directory for generated files (benchmark)"
    )
    add_argument("--results", type=Path, help="the file to which results are appended (WORK/results.jsonl)")
    add_argument("--report", action="store_true", help="run nothing, and report the saved results")
    add_argument("--plot", type=Path, help="also plot the speedups to this .svg or .png file")
    return parser


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line. Suites are expanded to cases, and `set` becomes a dictionary."""
    parser = build_parser()
    arguments = parser.parse_args()
    names = arguments.cases or ["real" if arguments.data else "installable"]
    arguments.cases = list(dict.fromkeys(case for name in names for case in SUITES.get(name, [name])))
    arguments.results = arguments.results or arguments.work / "results.jsonl"
    assignments = (assignment.partition("=") for assignment in arguments.set)
    arguments.set = {key: yaml.safe_load(value) for key, _, value in assignments}

    for name in arguments.cases:
        if name not in CASES:
            parser.error(f"unknown case or suite {name!r}; --help lists them")
    for side in arguments.sides or []:
        if side not in PEERS and not MPIGBDT_SIDE_PATTERN.fullmatch(side):
            parser.error(f"--sides: unknown side {side!r}; --help lists them")
        if side.startswith("fast") and not arguments.defaults:
            parser.error(f"--sides: {side!r} needs --defaults, because a preset applies only to rounds: auto")
    for key in arguments.set:
        if key not in MATCHED_SETTINGS:
            parser.error(f"--set: unknown key {key!r}; expected one of {', '.join(MATCHED_SETTINGS)}")
    cases_needing_data = [name for name in arguments.cases if CASES[name].needs_data_directory]
    if cases_needing_data and not arguments.data and not arguments.report:
        parser.error(f"--data must name the directory of the data sets {', '.join(cases_needing_data)}")
    max_cores = len(os.sched_getaffinity(0))
    for core_count in arguments.cores:
        if not 1 <= core_count <= max_cores:
            parser.error(f"--cores is {core_count}; expected from 1 to the {max_cores} available")
    return arguments


def run_case(case_name: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Run every job of a case, and yield a record of each.

    The sides are interleaved, so that a temporary slowdown of the machine affects all of them.
    """
    case = CASES[case_name]
    directory = prepare_case_files(case_name, arguments.data, arguments.work, arguments.seed, arguments.rows)
    settings = {} if arguments.defaults else MATCHED_SETTINGS | case.settings | arguments.set
    default_sides = SIDES_FOR_DEFAULT_SETTINGS if arguments.defaults else case.sides
    for _, core_count in itertools.product(range(arguments.repeats), arguments.cores):
        threaded_sides = [f"{side}+threads" for side in default_sides if side not in PEERS and core_count > 1]
        for side in arguments.sides or [*default_sides, *threaded_sides]:
            measurements = measure_in_subprocess(Job(side, core_count, case.objective, settings, directory))
            outcome = measurements.get("failure")
            if not outcome:
                outcome = f"{1000 * measurements['round_seconds']:.3f} ms per round"
            print(f"{case_name}, {side}, {core_count} core(s): {outcome}", file=sys.stderr)
            yield {"case": case_name, "side": side, "cores": core_count, **measurements}


def format_conditions(arguments: argparse.Namespace) -> str:
    """Describe the options that must be equal for two results to be compared. Saved results hold the text."""
    parts = ["each side's defaults" if arguments.defaults else "matched settings"]
    parts += [f"{key} {value}" for key, value in sorted(arguments.set.items())]
    if arguments.rows:
        parts.append(f"at most {arguments.rows:,} training rows")
    parts.append(f"seed {arguments.seed}")
    return ", ".join(parts)


def run_cases(arguments: argparse.Namespace) -> int:
    """Run the requested cases, append their records to the results file, and return the failure count."""
    run_metadata = {
        "conditions": format_conditions(arguments),
        "run": datetime.now(UTC).isoformat(),
        "processors": sorted(set(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()))),
        "versions": {
            package.name: package.version for package in distributions() if package.name in _LIBRARIES
        },
    }
    failure_count = 0
    for case_name in arguments.cases:
        for record in run_case(case_name, arguments):
            if "failure" in record:
                failure_count += 1
            with arguments.results.open("a") as file:
                print(json.dumps(record | run_metadata), file=file)
    return failure_count


def read_matching_records(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the saved records that have the requested conditions, cases and core counts."""
    if not arguments.results.exists():
        return []
    conditions = format_conditions(arguments)
    return [
        record
        for record in map(json.loads, arguments.results.read_text().splitlines())
        if record.get("conditions") == conditions
        and record["case"] in arguments.cases
        and record["cores"] in arguments.cores
    ]


def main() -> int:
    """Run the benchmark and print its report. Return exit status 1 if a job failed."""
    arguments = parse_arguments()
    failure_count = 0 if arguments.report else run_cases(arguments)
    records = read_matching_records(arguments)
    conditions = format_conditions(arguments)
    if all("failure" in record for record in records):
        sys.exit(f"{arguments.results} has no results for these cases and cores with {conditions}")
    summary = report.summarise_records(records)
    print(f"# With {conditions}\n\n{report.format_report(summary)}")
    if arguments.plot:
        report.plot_speedups(summary, arguments.plot)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
