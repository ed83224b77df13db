"""Format the results of the benchmark matrix as Markdown tables, and plot them."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.report import format_markdown_table

PEER = "lightgbm"
_MAX_EQUAL_LOSS_RATIO = 1.03  # The plot marks the cells whose loss ratio is higher.
_MAX_COLOR_EXPONENT = 2  # The colors span speedups from 1/4 to 4.
_MIN_DARK_EXPONENT = 1.3  # Darker cells have white text.


def compute_ratios(records: list[dict[str, Any]], key: str) -> dict[str, pd.DataFrame]:
    """Return for each mpigbdt side its values [cell, table] of `key` over LightGBM's."""
    results = pd.DataFrame(records, columns=["table", "cell", "side", key])
    values = results.pivot_table(key, "cell", ["side", "table"], sort=False)
    sides = values.columns.unique("side")
    if PEER not in sides:
        return {}
    ratios = {
        side: values[side] / values[PEER].reindex(columns=values[side].columns) for side in sides.drop(PEER)
    }
    return {side: side_ratios.dropna(how="all") for side, side_ratios in ratios.items()}


def _describe_ratios(ratios: pd.DataFrame, worst_case_method: str) -> str:
    """Return the geometric mean and the worst of `ratios`. `worst_case_method` is "idxmin" or "idxmax"."""
    values = ratios.stack().dropna()
    cell, table = values.agg(worst_case_method)
    return f"geometric mean {geometric_mean(values):.3f}, worst {values[cell, table]:.3f} ({cell}, {table})"


def format_report(records: list[dict[str, Any]]) -> str:
    """Return Markdown with each side's speedups and loss ratios, and the milliseconds of the model cells."""
    sections = []
    loss_ratios = compute_ratios(records, "loss")
    for side, time_ratios in compute_ratios(records, "seconds").items():
        speedups = 1 / time_ratios
        sections.append(f"## `{side}`, speedup over LightGBM: {_describe_ratios(speedups, 'idxmin')}")
        sections.append(format_markdown_table(speedups.round(2)))
        if side in loss_ratios:
            ratios = loss_ratios[side]
            sections.append(f"## `{side}`, loss over LightGBM's: {_describe_ratios(ratios, 'idxmax')}")
            sections.append(format_markdown_table(ratios.round(3)))
    if model_records := [record for record in records if "loss" not in record]:
        seconds = pd.DataFrame(model_records).pivot_table("seconds", "cell", ["table", "side"], sort=False)
        seconds.columns = seconds.columns.map(", ".join)
        sections += ["## Milliseconds per call", format_markdown_table(1e3 * seconds)]
    return "\n\n".join(sections)


def _draw_heatmap(axes: Any, speedups: pd.DataFrame, loss_ratios: pd.DataFrame | None) -> None:
    """Draw `speedups` [cell, table] on `axes` with their values, and mark those with a higher loss."""
    exponents = np.log2(speedups.to_numpy(float))
    axes.pcolormesh(exponents, cmap="RdBu", vmin=-_MAX_COLOR_EXPONENT, vmax=_MAX_COLOR_EXPONENT, ec="white")
    for (row, column), exponent in np.ndenumerate(exponents):
        if np.isnan(exponent):
            continue
        cell = speedups.index[row]
        table = speedups.columns[column]
        has_higher_loss = loss_ratios is not None and loss_ratios.loc[cell, table] > _MAX_EQUAL_LOSS_RATIO
        text = f"{speedups.loc[cell, table]:.1f}{'*' if has_higher_loss else ''}"
        color = "white" if abs(exponent) > _MIN_DARK_EXPONENT else "black"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=color, fontsize=9)
    axes.set_xticks(np.arange(speedups.shape[1]) + 0.5, speedups.columns, rotation=35, ha="right")
    axes.set_yticks(np.arange(len(speedups)) + 0.5, speedups.index)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def plot_matrix(records: list[dict[str, Any]], path: Path) -> None:
    """Plot a heatmap of each side's speedups over LightGBM to the image file `path`."""
    from matplotlib.figure import Figure

    time_ratios = compute_ratios(records, "seconds")
    loss_ratios = compute_ratios(records, "loss")
    widths = [ratios.shape[1] for ratios in time_ratios.values()]
    row_count = max(map(len, time_ratios.values()))
    size = (0.5 * sum(widths) + 1.3 * len(widths), 2 + 0.27 * row_count)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(ncols=len(widths), width_ratios=widths, squeeze=False)[0]
    for axes, (side, ratios) in zip(panels, time_ratios.items(), strict=True):
        _draw_heatmap(axes, 1 / ratios, loss_ratios.get(side))
        if side in loss_ratios:
            speedup = 1 / geometric_mean(ratios.stack().dropna())
            loss_ratio = geometric_mean(loss_ratios[side].stack().dropna())
            axes.set_title(
                f"fit with {side}\nspeedup {speedup:.2f}, loss ratio {loss_ratio:.3f}", fontsize=11
            )
        else:
            axes.set_title("calls of\none model", fontsize=11)
    figure.suptitle("Speedup of whole calls over LightGBM, by CPU time on one core")
    note = f"Titles give geometric means. * Held-out loss is over {_MAX_EQUAL_LOSS_RATIO} times LightGBM's."
    figure.supxlabel(note, fontsize=9)
    figure.savefig(path)
