"""Plots of how well predictions match labels. Every statistic is weighted by the row weights."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Labels
from mpigbdt.metrics.gini import LOG_RATE_DECIMALS
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.report.drawing import BLUE, GREY, HALF_WIDTH, THIRD_WIDTH, create_plot, format_label
from mpigbdt.objectives.base import Objective
from mpigbdt.parallel.communicator import Communicator

_MAX_SCATTER_POINTS = 3000
_MAX_CLASSES = 40
_MAX_OUTPUTS = 6
_QUANTILE_BIN_COUNT = 15
_HISTOGRAM_BIN_COUNT = 50
_LIFT_POINT_COUNT = 50
_REFERENCE_LINE_STYLE = {"color": GREY, "linestyle": "--", "linewidth": 1}


def plot_fit(model: Ensemble, labels: Labels, scores: Array, exposure: Array | None) -> Iterator[Figure]:
    """Yield the figures for raw `scores` [outputs, rows]. With `exposure` [rows], some are of rates."""
    objective = model.objective
    if not objective.parts:
        yield from _plot_objective_fit(objective, labels, scores, exposure)
        return
    pairs = objective.pair_parts_with_labels(labels, Communicator())
    parts = [
        pair
        for part, part_labels in pairs
        for pair in part.pair_parts_with_labels(part_labels, Communicator())
    ]
    _, output_names = objective.get_column_names()
    for part_index, (part, part_labels) in enumerate(parts[:_MAX_OUTPUTS]):
        rows = np.flatnonzero(_get_weights(part_labels))
        if not len(rows):
            continue
        output = part_index * part.output_count
        part_scores = scores[output : output + part.output_count, rows]
        part_exposure = None if exposure is None else exposure[rows]
        for figure in _plot_objective_fit(part, part_labels.take(rows), part_scores, part_exposure):
            figure.suptitle(format_label(output_names[output], 36), fontsize=9)
            yield figure


def _get_weights(labels: Labels) -> Array:
    """Return the weights [rows] of `labels`, which are 1 if it has none."""
    return np.ones(len(labels)) if labels.weight is None else labels.weight


def _plot_objective_fit(
    objective: Objective, labels: Labels, scores: Array, exposure: Array | None
) -> Iterator[Figure]:
    """Yield the figures for the task of `objective`, which has one target and at most one quantile."""
    weights = _get_weights(labels)
    if objective.task == "ranking":
        yield _plot_scores_by_grade(labels.target, objective.apply_inverse_link(scores))
    elif labels.event is not None:
        yield _plot_kaplan_meier(labels.target, labels.event, objective.apply_inverse_link(scores), weights)
    elif objective.has_stddev:
        means, stddevs = objective.apply_inverse_link(scores).T
        yield from _plot_regression_fit(objective.point_objective, labels.target, scores, weights, exposure)
        yield _plot_deviations(stddevs, labels.target - means, weights)
    elif objective.task == "regression":
        yield from _plot_regression_fit(objective, labels.target, scores, weights, exposure)
    else:
        yield from _plot_classification_fit(objective, labels.target, scores, weights)


def _plot_regression_fit(
    objective: Objective, target: Array, scores: Array, weights: Array, exposure: Array | None
) -> Iterator[Figure]:
    """Yield the residual and calibration plots, and the lift plot if no target is negative."""
    predicted = objective.apply_inverse_link(scores)
    yield _plot_residuals(predicted, target - predicted, weights)
    yield _plot_residual_histogram(target - predicted, weights)
    predicted_name = "mean prediction"
    observed_name = "mean target"
    if exposure is not None:
        predicted = objective.apply_inverse_link(np.round(scores - np.log(exposure), LOG_RATE_DECIMALS))
        target = target / exposure
        weights = weights * exposure
        predicted_name = "predicted rate"
        observed_name = "observed rate"
    yield _plot_calibration(predicted, target, weights, predicted_name, observed_name)
    if target.min() >= 0 and target.any():
        yield _plot_lift(
            predicted, target, weights, observed_name, "rows" if exposure is None else "exposure"
        )


def _plot_classification_fit(
    objective: Objective, target: Array, scores: Array, weights: Array
) -> Iterator[Figure]:
    """Yield the calibration plot and the confusion matrix, and for two classes the ROC and lift plots."""
    schema = objective.schema
    probabilities = objective.apply_inverse_link(scores)
    predicted_classes = objective.predict_classes(scores)
    if len(schema.classes) == 2:
        name = format_label(schema.classes[schema.positive], 18)
        probability = probabilities[:, schema.positive]
        is_positive = target == schema.positive
        observed_name = f"fraction of {name}"
        yield _plot_roc(probability, is_positive, weights)
        yield _plot_calibration(
            probability, is_positive, weights, f"mean probability of {name}", observed_name
        )
        if is_positive.any():
            yield _plot_lift(probability, is_positive, weights, observed_name, "rows")
    else:
        confidence = probabilities.max(axis=1)
        is_correct = predicted_classes == target
        yield _plot_calibration(
            confidence, is_correct, weights, "mean of the highest probability", "accuracy"
        )
    yield _plot_confusion_matrix(target.astype(int), predicted_classes.astype(int), weights, schema.classes)


def _compute_binned_means(predicted: Array, observed: Array, weights: Array) -> tuple[Array, Array]:
    """Return the means of `predicted` and of `observed` [rows] in quantile bins of `predicted`."""
    bin_edges = np.quantile(predicted, np.arange(1, _QUANTILE_BIN_COUNT) / _QUANTILE_BIN_COUNT)
    bins = np.searchsorted(bin_edges, predicted)
    bin_weights = np.bincount(bins, weights)
    is_occupied = bin_weights > 0
    predicted_means = np.bincount(bins, weights * predicted)[is_occupied] / bin_weights[is_occupied]
    observed_means = np.bincount(bins, weights * observed)[is_occupied] / bin_weights[is_occupied]
    return predicted_means, observed_means


def _plot_residuals(predicted: Array, residuals: Array, weights: Array) -> Figure:
    """Plot a sample of `residuals` against `predicted`, with their binned mean."""
    figure, axes = create_plot("Residuals by prediction", "prediction", "target - prediction")
    sample_size = min(len(predicted), _MAX_SCATTER_POINTS)
    sample = np.random.default_rng(0).choice(len(predicted), sample_size, replace=False)
    axes.scatter(predicted[sample], residuals[sample], s=6, alpha=0.35, linewidths=0, rasterized=True)
    axes.axhline(0, **_REFERENCE_LINE_STYLE)
    axes.plot(*_compute_binned_means(predicted, residuals, weights), "C1.-", label="mean")
    axes.legend(loc="upper left")
    axes.locator_params("x", nbins=4)
    return figure


def _plot_deviations(stddevs: Array, residuals: Array, weights: Array) -> Figure:
    """Plot the RMS of `residuals` against that of the predicted `stddevs`, in quantile bins of the latter."""
    figure, axes = create_plot("Calibration of the deviation", "predicted stddev", "RMS residual")
    predicted, observed = np.sqrt(_compute_binned_means(np.square(stddevs), np.square(residuals), weights))
    limits = [0, max(predicted.max(), observed.max())]
    axes.plot(limits, limits, **_REFERENCE_LINE_STYLE)
    axes.plot(predicted, observed, ".-")
    axes.locator_params("x", nbins=4)
    return figure


def _plot_residual_histogram(residuals: Array, weights: Array) -> Figure:
    """Plot the histogram of the middle 99% of `residuals`."""
    figure, axes = create_plot("The middle 99% of residuals", "target - prediction", "% of rows")
    low, high = np.quantile(np.nan_to_num(residuals), [0.005, 0.995])
    margin = max(1e-9 * max(abs(low), abs(high)), 1e-12)  # Equal residuals would give bins of zero width.
    bin_edges = np.linspace(low - margin, high + margin, _HISTOGRAM_BIN_COUNT + 1)
    bin_weights, _ = np.histogram(residuals, bin_edges, weights=weights)
    axes.stairs(100 * bin_weights / weights.sum(), bin_edges, fill=True)
    axes.locator_params("x", nbins=4)
    return figure


def _plot_calibration(
    predicted: Array, observed: Array, weights: Array, x_label: str, y_label: str
) -> Figure:
    """Plot the mean of `observed` against the mean of `predicted`, in quantile bins of `predicted`."""
    figure, axes = create_plot("Calibration", x_label, y_label)
    predicted_means, observed_means = _compute_binned_means(predicted, observed, weights)
    diagonal = [predicted_means.min(), predicted_means.max()]
    axes.plot(diagonal, diagonal, **_REFERENCE_LINE_STYLE)
    axes.plot(predicted_means, observed_means, "o-", color=BLUE, markersize=4)
    axes.locator_params("x", nbins=5)
    return figure


def _accumulate_by_prediction(predicted: Array, values: Array) -> Array:
    """Return the cumulative fraction of `values` [rows], from 0, over descending distinct `predicted`."""
    _, ranks = np.unique(-predicted, return_inverse=True)
    cumulative_sums = np.cumsum(np.bincount(ranks + 1, values))
    return cumulative_sums / cumulative_sums[-1]


def _plot_lift(
    predicted: Array, observed: Array, weights: Array, observed_name: str, weight_name: str
) -> Figure:
    """Plot the mean of `observed` among the highest predictions, relative to its overall mean.

    Rows with equal predictions count as the mean over all their orders.
    """
    figure, axes = create_plot(
        "Lift", f"% of {weight_name}, from the highest prediction", f"{observed_name} / that of all rows"
    )
    cumulative_weight = _accumulate_by_prediction(predicted, weights)
    cumulative_observed = _accumulate_by_prediction(predicted, weights * observed)
    fractions = np.arange(1, _LIFT_POINT_COUNT + 1) / _LIFT_POINT_COUNT
    lift = np.interp(fractions, cumulative_weight, cumulative_observed) / fractions
    axes.plot(100 * fractions, lift, color=BLUE)
    axes.axhline(1, **_REFERENCE_LINE_STYLE)
    return figure


def _plot_roc(probability: Array, is_positive: Array, weights: Array) -> Figure:
    """Plot the ROC curve for the `probability` [rows] of the positive class."""
    figure, axes = create_plot("ROC", "false positive rate", "true positive rate")
    false_positive_rates = _accumulate_by_prediction(probability, weights * ~is_positive)
    true_positive_rates = _accumulate_by_prediction(probability, weights * is_positive)
    axes.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
    axes.plot(false_positive_rates, true_positive_rates, color=BLUE)
    return figure


def _plot_confusion_matrix(actual: Array, predicted: Array, weights: Array, classes: Sequence[str]) -> Figure:
    """Plot the confusion matrix of the class indexes [rows], for the _MAX_CLASSES most frequent classes."""
    class_weights = np.bincount(actual, weights, len(classes))
    plotted_classes = np.sort(np.argsort(-class_weights, kind="stable")[:_MAX_CLASSES])
    size = len(plotted_classes)
    matrix_indexes = np.full(len(classes), size)  # The other classes share one extra row and column.
    matrix_indexes[plotted_classes] = range(size)
    cell_indexes = matrix_indexes[actual] * (size + 1) + matrix_indexes[predicted]
    matrix = np.bincount(cell_indexes, weights, (size + 1) ** 2).reshape(size + 1, -1)[:size, :size]
    row_fractions = np.nan_to_num(matrix / class_weights[plotted_classes, None])

    title = "Confusion matrix"
    if size < len(classes):
        title += f" of the {size} most frequent classes"
    width = THIRD_WIDTH if size == 2 else min(HALF_WIDTH + 0.15 * size, 11)
    figure, axes = create_plot(title, "predicted", "actual", width, 0.85 * width)
    cell_edges = np.arange(size + 1) - 0.5
    axes.pcolormesh(cell_edges, cell_edges, row_fractions, cmap="Blues", vmin=0, vmax=1)
    names = [format_label(classes[index], 14) for index in plotted_classes]
    axes.set_xticks(range(size), names, rotation=90 if size * max(map(len, names)) > 8 * width else 0)
    axes.set_yticks(range(size), names)
    axes.invert_yaxis()
    for row, column in np.argwhere(matrix > 0):
        color = "white" if row_fractions[row, column] > 0.6 else "black"
        weight = matrix[row, column]
        text = f"{weight:.0f}" if weight >= 100 else f"{weight:.3g}"
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize=9 if size < 12 else 7)
    return figure


def _plot_kaplan_meier(times: Array, events: Array, predicted: Array, weights: Array) -> Figure:
    """Plot a Kaplan-Meier curve for the rows in each quartile of `predicted`."""
    figure, axes = create_plot(
        "Kaplan-Meier curves by prediction", "time", "fraction without the event", HALF_WIDTH
    )
    quartiles = np.searchsorted(np.quantile(predicted, [0.25, 0.5, 0.75]), predicted)
    for quartile in np.unique(quartiles):
        rows = quartiles == quartile
        unique_times, time_indexes = np.unique(times[rows], return_inverse=True)
        at_risk = np.bincount(time_indexes, weights[rows])[::-1].cumsum()[::-1]
        survival = np.cumprod(1 - np.bincount(time_indexes, (weights * events)[rows]) / at_risk)
        name = ("lowest", "second", "third", "highest")[quartile]
        axes.step([0, *unique_times], [1, *survival], where="post", label=f"{name} quarter")
    axes.legend()
    return figure


def _plot_scores_by_grade(grades: Array, scores: Array) -> Figure:
    """Plot a box of the `scores` [rows] for each relevance grade."""
    figure, axes = create_plot("Scores by grade", "grade", "score", HALF_WIDTH)
    unique_grades = np.unique(grades)
    axes.boxplot([scores[grades == grade] for grade in unique_grades], showfliers=False)
    axes.set_xticks(range(1, len(unique_grades) + 1), [f"{grade:g}" for grade in unique_grades])
    return figure
