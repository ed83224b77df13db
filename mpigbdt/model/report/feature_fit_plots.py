"""Plots of the observed against the predicted rate or mean along one feature, with the exposure as bars."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import Feature
from mpigbdt.dataset.table import Labels
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.report.drawing import BLUE, HALF_WIDTH, create_figure, format_label
from mpigbdt.model.report.feature_axis import FeatureAxis
from mpigbdt.parallel.communicator import Communicator

_MAX_BINS = 30
_MAX_TARGETS = 6
_HEIGHT = 3.3
_MISSING_PANEL_FRACTION = 0.08
_MAX_HORIZONTAL_LABEL_LENGTH = 48  # This counts the characters of all tick labels.
_BAR_COLOR = "#dde3e9"
_QUANTILE_LOSSES = ("pinball", "mae")  # Their predictions are not means.


class Outcome(NamedTuple):
    """One target's terms [3, rows], which are the weighted exposure, target and prediction."""

    terms: Array
    quantity_name: str
    weight_name: str


def list_outcomes(
    model: Ensemble, labels: Labels, scores: Array, exposure: Array | None
) -> Iterator[Outcome]:
    """Yield the `Outcome` of each target whose mean or probability the raw `scores` [outputs, rows] give."""
    pairs = model.objective.pair_parts_with_labels(labels, Communicator())
    for output_index, (part, part_labels) in enumerate(pairs[:_MAX_TARGETS]):
        has_mean = part.task == "regression" and part.loss_name and part.loss_name not in _QUANTILE_LOSSES
        if part.output_count > 1 or not (has_mean or part.task == "binary"):
            return
        observed = part_labels.target
        predicted = part.apply_inverse_link(scores[output_index : output_index + 1])
        quantity_name = "mean" if exposure is None else "rate"
        if classes := part.schema.classes:
            observed = 1.0 * (observed == part.schema.positive)
            predicted = predicted[:, part.schema.positive]
            quantity_name = f"fraction of {format_label(classes[part.schema.positive], 18)}"
        if len(pairs) > 1:
            quantity_name += f", {format_label(part.schema.roles['target'], 18)}"
        terms = np.stack([np.ones(len(labels)) if exposure is None else exposure, observed, predicted])
        weight_name = "rows" if labels.weight is None else "weight"
        yield Outcome(
            terms if part_labels.weight is None else terms * part_labels.weight,
            quantity_name,
            weight_name if exposure is None else "exposure",
        )


def plot_feature_fit(feature: Feature, values: Array, outcome: Outcome) -> Figure:
    """Plot `outcome` in bins that cover all of the `values` [rows] of `feature`, and the missing ones."""
    figure = create_figure(HALF_WIDTH, _HEIGHT)
    is_missing = ~np.isfinite(values)
    has_missing_panel = is_missing.any() and not is_missing.all()
    width_ratios = [1, _MISSING_PANEL_FRACTION] if has_missing_panel else [1]
    panels = figure.subplots(1, len(width_ratios), sharey=True, squeeze=False, width_ratios=width_ratios)[0]
    bar_panels = [axes.twinx() for axes in panels]
    if not is_missing.all():
        draw_bins = _draw_levels if feature.has_levels else _draw_intervals
        draw_bins(panels[0], bar_panels[0], feature, values[~is_missing], outcome.terms[:, ~is_missing])
    if is_missing.any():
        sums = outcome.terms[:, is_missing].sum(axis=1, keepdims=True)
        _draw_named_bins(panels[-1], bar_panels[-1], ["missing"], sums)
    if has_missing_panel:
        bar_panels[0].sharey(bar_panels[1])
        bar_panels[0].autoscale(axis="y")
        bar_panels[0].tick_params(right=False, labelright=False)
    panels[0].set(title=format_label(feature.name, 48), ylabel=outcome.quantity_name)
    bar_panels[-1].set_ylabel(outcome.weight_name)
    handles = [*panels[0].lines, bar_panels[0].containers[0]]
    figure.legend(
        handles, ["observed", "predicted", outcome.weight_name], loc="outside lower center", ncols=3
    )
    return figure


def _sum_by_bin(bin_indices: Array, terms: Array, bin_count: int) -> Array:
    """Return the sums [3, bins] of `terms` [3, rows]."""
    return np.array([np.bincount(bin_indices, row_terms, bin_count) for row_terms in terms])


def _draw_levels(axes: Any, bar_axes: Any, feature: Feature, codes: Array, terms: Array) -> None:
    """Draw the levels with the most exposure in their own order, and one bin for all others."""
    sums = _sum_by_bin(codes.astype(np.intp), terms, len(feature.levels))
    ranked_levels = np.argsort(-sums[0], kind="stable")
    ranked_levels = ranked_levels[sums[0, ranked_levels] != 0]
    shown_levels = np.sort(ranked_levels[:_MAX_BINS])
    names = [format_label(feature.levels[level], 14) for level in shown_levels]
    shown_sums = sums[:, shown_levels]
    if (other_levels := ranked_levels[_MAX_BINS:]).size:
        names.append(f"({len(other_levels):,} more)")
        shown_sums = np.column_stack([shown_sums, sums[:, other_levels].sum(axis=1)])
    _draw_named_bins(axes, bar_axes, names, shown_sums)


def _draw_named_bins(axes: Any, bar_axes: Any, names: list[str], sums: Array) -> None:
    """Draw a separate bin for each of `names`, whose `sums` are [3, bins]."""
    positions = np.arange(len(names))
    _draw_sums(axes, bar_axes, positions, (positions - 0.4, positions + 0.4), sums, line_style="")
    is_crowded = len(names) * max(map(len, names), default=0) > _MAX_HORIZONTAL_LABEL_LENGTH
    axes.set_xticks(positions, names, rotation=90 if is_crowded else 0)


def _draw_intervals(axes: Any, bar_axes: Any, feature: Feature, values: Array, terms: Array) -> None:
    """Draw bins of equal width on the feature's axis, from the minimum to the maximum of `values`."""
    values = values.astype(np.float64)
    axis = FeatureAxis(feature, values)
    low = values.min()
    high = values.max()
    if low == high:
        edges = low + max(0.5, abs(low) * 1e-6) * np.array([-1, 1])
    elif axis.is_linear and (values == values.round()).all():  # Each bin has equally many integers.
        step = np.ceil((high - low + 1) / _MAX_BINS)
        edges = low - 0.5 + step * np.arange((high - low) // step + 2)
    else:
        edges = axis.divide_range(low, high, _MAX_BINS)
    bin_indices = edges[1:-1].searchsorted(values, "right")
    row_counts = np.bincount(bin_indices)
    occupied_bins = np.flatnonzero(row_counts)
    means = np.bincount(bin_indices, values)[occupied_bins] / row_counts[occupied_bins]
    edges = axis.to_coordinates(edges)
    axis.configure_axes(axes)
    bounds = (edges[occupied_bins], edges[occupied_bins + 1])
    sums = _sum_by_bin(bin_indices, terms, len(row_counts))[:, occupied_bins]
    _draw_sums(axes, bar_axes, axis.to_coordinates(means), bounds, sums, line_style="-")


def _draw_sums(
    axes: Any, bar_axes: Any, positions: Array, bounds: tuple[Array, Array], sums: Array, line_style: str
) -> None:
    """Draw the two rates of `sums` [3, bins] at `positions`, in front of the bars between `bounds`."""
    starts, stops = bounds
    bar_axes.bar(starts, sums[0], stops - starts, align="edge", color=_BAR_COLOR, edgecolor="white")
    observed, predicted = sums[1:] / np.where(sums[0] > 0, sums[0], np.nan)
    axes.plot(positions, observed, "o", color="C1", markersize=4.5)
    axes.plot(positions, predicted, color=BLUE, marker="." if line_style else "_", linestyle=line_style)
    if not line_style:
        axes.lines[-1].set(markersize=10, markeredgewidth=2)
    axes.set_zorder(bar_axes.get_zorder() + 1)
    axes.patch.set_visible(False)
