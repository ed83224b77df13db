"""Format saved results as Markdown tables, and plot them."""

from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pandas as pd

from benchmarks.cases import HISTOGRAM_PEERS
from benchmarks.peers import PEERS

_MIN_LOG_LOSS = 0.01  # A ratio of smaller losses would dominate a geometric mean.
_MEASUREMENTS = {  # The heading and the scale factor of each key of a record.
    "round_seconds": ("Milliseconds per round", 1e3),
    "seconds": ("Seconds for all rounds", 1),
    "loss": ("Held-out loss", 1),
    "peak_bytes": ("Peak MB", 1e-6),
}


def summarise_records(records: list[dict[str, Any]]) -> pd.DataFrame:
    """Return the medians of each job's latest run, in rows (cores, case) and columns (measurement, side)."""
    job_keys = ["cores", "case", "side"]
    results = pd.DataFrame(records, columns=[*job_keys, "run", "metric", *_MEASUREMENTS])
    latest_results = results[results["run"] == results.groupby(job_keys)["run"].transform("max")]
    summary = latest_results.groupby(job_keys, sort=False)[list(_MEASUREMENTS)].median().unstack("side")
    summary["metric"] = results.groupby(["cores", "case"])["metric"].first()
    return summary


def format_report(summary: pd.DataFrame) -> str:
    """Return Markdown with a table of each measurement and the overall ratios, for each core count."""
    sections = []
    for core_count in sorted(summary.index.unique("cores")):
        case_results = summary.loc[core_count]
        for measurement, (heading, scale) in _MEASUREMENTS.items():
            values = scale * case_results[measurement].dropna(axis="columns", how="all")
            if measurement == "round_seconds":
                values = values.join(_compute_speedups(case_results).add_suffix(", speedup"))
            sections += [f"## {heading}, on {core_count} core(s)", format_markdown_table(values)]
        bullets = "\n".join(f"- {line}" for line in _format_overall_ratios(case_results))
        sections += [f"## Overall, on {core_count} core(s)", bullets]
    return "\n\n".join(sections)


def _select_peer_columns(values: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of the peers' histogram methods, for the cases that one of them ran."""
    return values.reindex(columns=HISTOGRAM_PEERS).dropna(how="all")


def _compute_speedups(case_results: pd.DataFrame) -> pd.DataFrame:
    """Return the speedup per round of each mpigbdt side over the fastest histogram peer, by case."""
    times = case_results["round_seconds"]
    mpigbdt_times = times.drop(columns=list(PEERS), errors="ignore").dropna(axis="columns", how="all")
    return mpigbdt_times.rdiv(_select_peer_columns(times).min(axis="columns"), axis="index")


def _format_overall_ratios(case_results: pd.DataFrame) -> Iterator[str]:
    """Yield a line for each speedup and loss ratio of each mpigbdt side, averaged over the cases."""
    times = case_results["round_seconds"]
    losses = case_results["loss"]
    fastest_peers = _select_peer_columns(times).idxmin(axis="columns")
    peer_losses = {
        "the fastest peer's": pd.Series(
            {case: losses.at[case, peer] for case, peer in fastest_peers.items()}
        ),
        "the lowest of any peer": _select_peer_columns(losses).min(axis="columns"),
    }
    if "catboost" in losses:
        peer_losses["CatBoost's"] = losses["catboost"]
    is_log_loss = case_results["metric"] == "log loss"
    for side, speedups in _compute_speedups(case_results).items():
        yield from _format_mean(f"`{side}`, speedup per round over the fastest peer", speedups, "idxmin")
        if str(side).startswith("exact") and "xgboost-exact" in times:
            title = f"`{side}`, speedup per round over XGBoost's exact method"
            yield from _format_mean(title, times["xgboost-exact"] / times[side], "idxmin")
        if "catboost" in times:
            time_ratios = case_results["seconds"][side] / case_results["seconds"]["catboost"]
            yield from _format_mean(f"`{side}`, seconds over CatBoost's", time_ratios, "idxmax")
        for description, peer_loss in peer_losses.items():
            loss_pairs = pd.DataFrame({"mpigbdt": losses[side], "peer": peer_loss}, dtype=float)
            is_excluded = (loss_pairs.min(axis="columns") < _MIN_LOG_LOSS) & is_log_loss
            loss_ratios = (loss_pairs["mpigbdt"] / loss_pairs["peer"])[~is_excluded]
            yield from _format_mean(f"`{side}`, loss over {description}", loss_ratios, "idxmax")


def _format_mean(title: str, ratios: pd.Series, worst_case_method: str) -> Iterator[str]:
    """Yield a line with the geometric mean and the worst of `ratios`, unless all are missing.

    `worst_case_method` is "idxmin" or "idxmax".
    """
    ratios = ratios.dropna()
    if not ratios.empty:
        worst_case = ratios.agg(worst_case_method)
        mean_text = f"{geometric_mean(ratios):.3f} as the geometric mean of {len(ratios)}"
        yield f"{title}: {mean_text}, and at worst {ratios[worst_case]:.3f} on `{worst_case}`"


def format_markdown_table(values: pd.DataFrame) -> str:
    """Return the numbers of `values`, whose index holds the cases, as an aligned Markdown table."""
    rows = [["case", *map(str, values)], ["---"] * (1 + values.shape[1])]
    for case, case_values in values.iterrows():
        rows.append([str(case), *map(_format_number, case_values)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in rows)


def _format_number(value: float) -> str:
    """Return `value` with at least four significant digits, or "" if it is missing."""
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def plot_speedups(summary: pd.DataFrame, path: Path) -> None:
    """Plot each case's speedup per round over the fastest peer to the image file `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.6 + 0.25 * len(summary.index.unique("case"))), layout="constrained")
    axes = figure.subplots()
    for core_count in sorted(summary.index.unique("cores")):
        marker = "o" if core_count == 1 else "x"
        for side, speedups in _compute_speedups(summary.loc[core_count]).items():
            axes.scatter(speedups, speedups.index, marker=marker, label=f"{side}, {core_count} core(s)")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Speedup per round over the fastest peer")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)
