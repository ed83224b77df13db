"""Plots of a model: learning curves, trials, feature importance, partial dependence and the first tree."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import Feature
from mpigbdt.model.model import Model
from mpigbdt.model.report.drawing import (
    BLUE,
    FULL_WIDTH,
    GREY,
    HALF_WIDTH,
    create_figure,
    create_plot,
    format_label,
)
from mpigbdt.model.report.feature_axis import FeatureAxis
from mpigbdt.model.tree import LEAF
from mpigbdt.model.tree_dump import format_leaf_values, format_split_condition
from mpigbdt.parallel.threads import ThreadPool

_MAX_BARS = 20
_MAX_LEVELS = 12
_MAX_CURVES = 5
_MIN_ROUNDS_WITHOUT_MARKERS = 30
_GRID_QUANTILES = np.linspace(0, 1, 25)  # Where partial dependence evaluates a numeric feature.
_GRID_INTERVALS = 10  # It also does so at equal distances, which cover a sparse tail.
_MAX_DRAWN_DEPTH = 4
_LEAF_COLOR = "#e3f1e0"
_SPLIT_COLOR = "#e4eef7"


def plot_learning_curves(model: Model) -> Iterator[Figure]:
    """Yield a figure for each metric in `model.history`, with one curve per data set."""
    datasets = sorted(model.history.items(), key=lambda item: item[0] != "train")
    metric_names = dict.fromkeys(name for curves in model.history.values() for name in curves if curves[name])
    for metric_name in metric_names:
        figure, axes = create_plot(format_label(metric_name), "round", width=HALF_WIDTH)
        for color_index, (dataset_name, curves) in enumerate(datasets):
            if curve := curves.get(metric_name):
                marker = "." if len(curve) < _MIN_ROUNDS_WITHOUT_MARKERS else ""
                rounds = range(1, len(curve) + 1)
                axes.plot(rounds, curve, f"C{color_index}{marker}-", label=format_label(dataset_name))
        if any(len(curves.get(metric_name, ())) > model.rounds for curves in model.history.values()):
            axes.axvline(model.rounds, color=GREY, linestyle=":", label="rounds kept")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.legend()
        yield figure


def plot_trial_scores(trials: list[dict[str, Any]]) -> Figure:
    """Plot the first-fold and all-fold score of each trial of `tune`, and mark those in the mix."""
    figure, axes = create_plot(format_label(str(trials[0]["metric"])), "trial", width=FULL_WIDTH)
    completed_trials = [trial for trial in trials if trial["score"] is not None]
    mixed_trials = [trial for trial in trials if trial["weight"]]
    series: list[tuple[str, str, Any, Any]] = [
        ("first fold", "first_fold", trials, {"color": GREY, "marker": "."}),
        ("all folds", "score", completed_trials, {"color": BLUE}),
        ("in the mix", "score", mixed_trials, {"color": "C1", "marker": "*", "s": 120}),
    ]
    for label, score_key, plotted_trials, style in series:
        numbers = [trial["trial"] for trial in plotted_trials]
        axes.scatter(numbers, [trial[score_key] for trial in plotted_trials], label=label, **style)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.legend()
    return figure


def plot_importance(entries: list[dict[str, Any]]) -> Figure:
    """Plot the percentage of gain, cover and splits for the first entries of `compute_importance`."""
    top_entries = entries[:_MAX_BARS]
    bar_positions = range(len(top_entries))
    figure = create_figure(FULL_WIDTH, 0.9 + 0.24 * len(top_entries))
    panels = figure.subplots(1, 3, sharey=True)
    for axes, measure in zip(panels, ("gain", "cover", "splits"), strict=True):
        total = sum(entry[measure] for entry in entries) or 1
        bars = axes.barh(bar_positions, [100 * entry[measure] / total for entry in top_entries], color=BLUE)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set(title=f"Share of {measure}, %", xticks=[], xmargin=0.12)
        axes.spines["bottom"].set_visible(False)
    panels[0].set_yticks(bar_positions, [format_label(entry["feature"]) for entry in top_entries])
    panels[0].set_ylim(len(top_entries) - 0.4, -0.6)
    return figure


def plot_partial_dependence(
    model: Model,
    feature: Feature,
    values: Array,
    rows: Array,
    offset: Array,
    exposure: Array,
    pool: ThreadPool,
) -> Figure:
    """Plot the mean prediction for `rows` [rows, features] as `feature` is set to each value of a grid.

    The grid spans the feature's `values`. `model` lacks the feature if it has no splits.
    `offset` includes the log of `exposure`, which is 1 if the model has none. The mean is per unit of it.
    """
    axis = FeatureAxis(feature, values)
    grid = _build_grid(feature, values, axis)
    is_varied = np.array([name == feature.name for name in model.feature_names], bool)
    modified_rows = rows.copy()
    means = np.empty((len(model.classes) or model.output_count, len(grid)))
    for grid_index, value in enumerate(grid):
        modified_rows[:, is_varied] = value
        predictions = model.objective.apply_inverse_link(
            model.compute_raw_scores(modified_rows, offset, pool)
        )
        means[:, grid_index] = predictions.sum(axis=0) / exposure.sum()
    outputs, quantity_name = _select_plotted_outputs(model, means)

    figure, axes = create_plot(format_label(feature.name, 36))
    if feature.has_levels:
        order = np.argsort(grid if feature.kind == "ordinal" else means[outputs[0]])
        lines = axes.plot(means[outputs].T[order], range(len(grid)), "o", markersize=5)
        level_names = [format_label(feature.levels[int(level)], 18) for level in grid[order]]
        axes.set_yticks(range(len(grid)), level_names)
        axes.set(xlabel=quantity_name, ymargin=0.1)
        axes.grid(axis="y", alpha=0.3)
        axes.locator_params("x", nbins=4)
    else:
        axis.configure_axes(axes)
        lines = axes.plot(axis.to_coordinates(grid), means[outputs].T, ".-")
        axes.set_ylabel(quantity_name)
    if len(outputs) > 1:
        names = [format_label(model.objective.output_names[output], 12) for output in outputs]
        column_count = 5 if max(map(len, names)) < 5 else 3
        figure.legend(
            lines, names, loc="outside lower center", ncols=column_count, handlelength=1, columnspacing=1
        )
    return figure


def _build_grid(feature: Feature, values: Array, axis: FeatureAxis) -> Array:
    """Return the most frequent levels among the finite `values` [rows], or values from their whole range."""
    finite_values = values[np.isfinite(values)]
    if feature.has_levels:
        levels, counts = np.unique(finite_values, return_counts=True)
        return levels[np.argsort(-counts, kind="stable")[:_MAX_LEVELS]]
    if not finite_values.size:
        return finite_values
    sorted_values = np.sort(finite_values).astype(np.float64)
    spaced_values = axis.divide_range(sorted_values[0], sorted_values[-1], _GRID_INTERVALS)
    return np.union1d(
        np.quantile(sorted_values, _GRID_QUANTILES, method="nearest"),
        sorted_values.take(sorted_values.searchsorted(spaced_values), mode="clip"),
    )


def _select_plotted_outputs(model: Model, means: Array) -> tuple[list[int], str]:
    """Return the rows of `means` [outputs or classes, grid] to plot, and the label of their axis.

    These are the outputs that vary most, or the positive class of a binary model.
    """
    prediction_name = "predicted rate" if "exposure" in model.schema.roles else "prediction"
    if model.output_count > 1:
        ranges = means.max(axis=1, initial=-np.inf) - means.min(axis=1, initial=np.inf)
        is_classifier = model.classes or model.schema.target_classes
        return np.argsort(-ranges)[:_MAX_CURVES].tolist(), "probability" if is_classifier else prediction_name
    if model.classes:
        positive = model.schema.positive
        return [positive], f"probability of {format_label(model.classes[positive], 18)}"
    return [0], prediction_name


def plot_first_tree(model: Model) -> Figure:
    """Draw the first tree down to _MAX_DRAWN_DEPTH, with its root on the left."""
    tree = model.trees[0]
    terminal_count = 0.0  # The nodes drawn without children so far. Each takes one unit of height.
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))

    def draw_subtree(node: int, depth: int) -> float:
        """Draw `node` and its descendants, and return its y coordinate."""
        nonlocal terminal_count
        left = tree.left[node]
        if left == LEAF or depth == _MAX_DRAWN_DEPTH:
            node_y = terminal_count
            terminal_count += 1
        else:
            left_y = draw_subtree(left, depth + 1)
            right_y = draw_subtree(left + 1, depth + 1)
            node_y = (left_y + right_y) / 2
            edge_x = [depth + 1, depth, depth, depth + 1]
            axes.plot(edge_x, [left_y, left_y, right_y, right_y], color=GREY, linewidth=1)
        footer = f"{tree.count[node]:,} rows" if tree.count[0] else f"cover {tree.cover[node]:.4g}"
        if left == LEAF:
            heading = format_leaf_values(tree, node, digit_count=4, max_values=3)
        else:
            features = model.expanded.schema.features
            condition = format_split_condition(tree, node, features, max_levels=3, digit_count=6)
            heading = "\n".join(textwrap.wrap(condition, 32, max_lines=2, placeholder="…"))
            if depth == _MAX_DRAWN_DEPTH:
                footer += ", split further"
        color = _LEAF_COLOR if left == LEAF else _SPLIT_COLOR
        box = {"boxstyle": "round,pad=0.3", "facecolor": color, "edgecolor": GREY, "linewidth": 0.6}
        axes.text(depth, node_y, f"{heading}\n{footer}", ha="center", va="center", fontsize=8, bbox=box)
        return node_y

    draw_subtree(0, 0)
    axes.set(xlim=(-0.55, _MAX_DRAWN_DEPTH + 0.55), ylim=(terminal_count - 0.4, -0.6))
    axes.set_axis_off()
    figure.set_size_inches(FULL_WIDTH, 0.55 * (terminal_count + 0.2))
    return figure
