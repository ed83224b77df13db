"""Calls a metric function of a Python caller, on the master and with the rows of all ranks."""

import inspect
import math
import reprlib
from dataclasses import replace
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import NamedObject
from mpigbdt.dataset.table import Labels
from mpigbdt.errors import InputError
from mpigbdt.objectives.base import Objective
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

_OPTIONAL_ARGUMENTS = ("group", "event")  # A function gets these labels if it has a parameter of that name.


def call_metric_function(
    function: NamedObject,
    objective: Objective,
    labels: Labels,
    scores: Array,
    comm: Communicator,
    pool: ThreadPool,
) -> float:
    """Return `function(target, prediction, weight)` for the raw `scores` [outputs, rows]. Collective."""
    send_counts = len(labels) * (np.arange(comm.size) == 0)

    def gather_rows(array: Array) -> Array:
        """Return a copy of the rows of all ranks on the master, which the function may modify."""
        return comm.alltoallv(np.array(array, order="C"), send_counts)[0]

    all_labels = labels.map_arrays(gather_rows)
    all_scores = np.ascontiguousarray(gather_rows(scores.T).T)
    value = math.nan
    if len(all_labels):
        if objective.schema.classes:
            all_labels = replace(all_labels, target=all_labels.target.astype(np.intp))
        value = _evaluate_function(function, all_labels, objective.apply_inverse_link(all_scores))
    return comm.broadcast(value)


def _evaluate_function(function: NamedObject, labels: Labels, prediction: Array) -> float:
    """Call `function`, and return its result, or raise `InputError` unless that is one finite number."""
    weight = np.ones(len(labels)) if labels.weight is None else labels.weight
    keywords: dict[str, Any] = {
        name: values
        for name in _OPTIONAL_ARGUMENTS
        if (values := getattr(labels, name)) is not None
        and name in inspect.signature(function.value).parameters
    }
    result = function.value(labels.target, prediction, weight, **keywords)
    value = np.asarray(None if isinstance(result, tuple | list) else result)
    if value.shape:
        description = f"an array of shape {value.shape}"
    elif value.dtype.kind not in "biuf":
        description = reprlib.repr(result)
    elif not np.isfinite(value):
        description = str(value).replace("nan", "NaN")
    else:
        return float(value)
    raise InputError(
        f"model.metrics: the metric function {function} returned {description} for predictions of shape "
        f"{prediction.shape}; it should return one finite number"
    )
