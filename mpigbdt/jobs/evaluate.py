"""The `evaluate` job: measure a model on labelled data files."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Labels, Table
from mpigbdt.jobs.input_files import InputFiles
from mpigbdt.metrics.registry import Metric, is_builtin_metric_of, make_metrics
from mpigbdt.model.model import Model
from mpigbdt.objectives.weights import validate_weights
from mpigbdt.parallel.ordering import exclusive_prefix_sum
from mpigbdt.parallel.queries import build_query_exchange


def evaluate_files(model: Model, input_files: InputFiles, metric_names: Sequence[str]) -> dict[str, float]:
    """Return the metrics of `model` on `input_files` by name, as `select_metrics` selects them.

    This is collective.
    """
    metrics = select_metrics(model, metric_names)
    labels, scores = score_rows(model, input_files.read_batches(model, with_labels=True), input_files)
    return compute_metrics(model, metrics, labels, scores, input_files)


def select_metrics(model: Model, metric_names: Sequence[str] = ()) -> list[Metric]:
    """Return the metrics in `metric_names`, or if it is empty, those of training and of the objective."""
    default_names = [name for name in model.settings.metrics if is_builtin_metric_of(name, model.objective)]
    default_names += model.objective.report_metrics
    if model.threshold is not None:
        default_names += ["balanced_accuracy", "f1"]
    return make_metrics(metric_names or default_names, model.objective)


def score_rows(model: Model, batches: Iterable[Table], input_files: InputFiles) -> tuple[Labels, Array]:
    """Return the labels and raw scores [outputs, rows] of this rank's `batches`.

    This is collective. The rows of each ranking query are moved to one rank.
    """
    comm = input_files.comm
    batch_labels: list[Labels] = []
    batch_scores = [np.empty((model.output_count, 0))]
    for batch in batches:
        batch_labels.append(batch.labels)
        batch_scores.append(model.compute_raw_scores(batch.columns, batch.labels.offset, input_files.pool))
    scores = np.concatenate(batch_scores, axis=1)
    batch_scores.clear()
    # A rank with no rows learns from the other ranks which fields the labels have.
    empty_labels, *_ = chain(*comm.allgather([labels.take(slice(0)) for labels in batch_labels[:1]]))
    label_arrays = {
        name: np.concatenate([getattr(labels, name) for labels in (empty_labels, *batch_labels)])
        for name, empty_array in vars(empty_labels).items()
        if empty_array is not None
    }
    if "group" in label_arrays:
        local_row_count = scores.shape[1]
        row_indexes = exclusive_prefix_sum(local_row_count, comm) + np.arange(local_row_count)
        redistribute = build_query_exchange(label_arrays["group"], row_indexes, comm)
        label_arrays = {name: redistribute(array) for name, array in label_arrays.items()}
        scores = np.stack([redistribute(output_scores) for output_scores in scores])
    return Labels(**label_arrays), scores


def compute_metrics(
    model: Model, metrics: list[Metric], labels: Labels, scores: Array, input_files: InputFiles
) -> dict[str, float]:
    """Validate the weights, and return each metric of the raw `scores` [outputs, rows] by name.

    This is collective.
    """
    validate_weights(model.objective, labels, "the rows", input_files.comm)
    return {metric.name: metric(labels, scores, input_files.comm, input_files.pool) for metric in metrics}
