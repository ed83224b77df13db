"""Applies `model.class_weight`, which multiplies each row's weight by a factor for its class."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Labels, Table
from mpigbdt.errors import InputError
from mpigbdt.io.cells.categories import CategoryIndex
from mpigbdt.messages import format_name_list
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.sums import sum_weights_by_class

_MAX_QUOTED_LABEL_LENGTH = 60


def apply_class_weights(
    tables: Sequence[Table],
    class_weight: str | Mapping[str, float],
    classes: Sequence[str],
    comm: Communicator,
) -> None:
    """Multiply the row weights of `tables` by their class factors, in place. This is collective.

    A validation table gets the factors of the training table, so that their losses are comparable.

    Args:
        class_weight: Either "balanced", or the factor for each class label.
        classes: The schema's class labels. If there are none, the targets must be 0 or 1.
    """
    if not classes:  # A custom objective function has no classes.
        is_binary = all(np.isin(table.labels.target, (0, 1)).all() for table in tables)
        if not all(comm.allgather(is_binary)):
            raise InputError(
                "model.class_weight needs classes, but the objective has none: remove its value "
                f"{class_weight!r}, and set data.weight"
            )
        classes = ("0", "1")
    if isinstance(class_weight, str):
        factors = _compute_balanced_factors(tables[0].labels, len(classes), comm)
    else:
        factors = _match_factors_to_classes(class_weight, classes)
    for table in tables:
        weights = factors[table.labels.target.astype(np.intp)]
        if table.labels.weight is not None:
            weights *= table.labels.weight
        table.labels = replace(table.labels, weight=weights)


def _compute_balanced_factors(labels: Labels, class_count: int, comm: Communicator) -> Array:
    """Return the factors [classes] that give each present class an equal weight sum. This is collective."""
    weight_sums = sum_weights_by_class(labels.target, labels.weight, class_count, comm)
    is_present = weight_sums > 0
    mean_weight_sum = weight_sums.sum() / is_present.sum()
    return np.divide(mean_weight_sum, weight_sums, np.ones(class_count), where=is_present)


def _match_factors_to_classes(factor_by_label: Mapping[str, float], classes: Sequence[str]) -> Array:
    """Return each class's factor. As in scikit-learn, unknown labels are allowed if every class is listed."""
    factors = np.ones(len(classes))
    category_index = CategoryIndex(classes)
    indices_by_label = {label: category_index.find_codes(label.strip()) for label in factor_by_label}
    lists_every_class = len(set().union(*indices_by_label.values())) == len(classes)
    for label, class_indices in indices_by_label.items():
        if len(class_indices) > 1 or not (class_indices or lists_every_class):
            raise InputError(
                f"model.class_weight: {label[:_MAX_QUOTED_LABEL_LENGTH]!r} is not among the classes "
                f"{format_name_list(classes)}; remove it, or list every one of those classes"
            )
        factors[class_indices] = factor_by_label[label]
    return factors
