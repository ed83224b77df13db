"""Small labelled samples for each objective."""

import numpy as np

from mpigbdt.config import ModelSettings
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import Labels, Table
from mpigbdt.objectives.registry import make_objective
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

SERIAL_COMM = Communicator()
SERIAL_POOL = ThreadPool()
CLASS_COUNT_BY_OBJECTIVE = {"logistic": 2, "exponential": 2, "softmax": 4}
SURVIVAL_OBJECTIVES = ("cox", "aft")


def make_schema(classes=0, positive=1):
    return Schema((), (), classes=tuple(f"class {k}" for k in range(classes)), positive=positive)


def make_named_objective(name, positive=1, classes=None, **settings):
    schema = make_schema(classes or CLASS_COUNT_BY_OBJECTIVE.get(name, 0), positive)
    return make_objective(name, ModelSettings(**settings), schema)


def make_sample(name, rows=300, weighted=True, offset=False, seed=0):
    """Return random labels and raw scores [outputs, rows] that are valid for the objective `name`."""
    rng = np.random.default_rng(seed)
    if name in CLASS_COUNT_BY_OBJECTIVE or name == "lambdarank":
        target = np.floor(rng.random(rows) ** 1.5 * CLASS_COUNT_BY_OBJECTIVE.get(name, 5))
    else:
        target = rng.gamma(2.0, size=rows) * (
            rng.random(rows) < (0.6 if name in ("poisson", "tweedie") else 1)
        )
    labels = Labels(
        target,
        weight=rng.gamma(1.0, size=rows) if weighted else None,
        offset=rng.normal(size=rows) if offset else None,
        group=np.cumsum(rng.random(rows) < 0.03) if name == "lambdarank" else None,
        event=1.0 * (rng.random(rows) < 0.7) if name in SURVIVAL_OBJECTIVES else None,
    )
    return labels, rng.normal(size=(make_named_objective(name).output_count, rows))


def compute_derivatives(objective, labels, scores, comm=SERIAL_COMM, pool=SERIAL_POOL):
    """Return the gradients and the hessians [outputs, rows] of `objective`."""
    gradients = np.empty_like(scores)
    hessians = np.ones_like(scores)
    objective.compute_gradients(labels, scores, gradients, hessians, comm, pool)
    return gradients, hessians


def run_line_search(objective, labels, scores, leaf_indices, leaf_count, comm=SERIAL_COMM):
    """Return the leaf values [leaves] of the line search, or None if `objective` has none."""
    if not objective.has_line_search:
        return None
    compute_derivatives(objective, labels, scores, comm)
    rows = np.argsort(leaf_indices, kind="stable").astype(np.uint32)
    leaf_sizes = np.bincount(leaf_indices, minlength=leaf_count)
    return objective.compute_leaf_values(
        labels, scores, rows, np.cumsum(leaf_sizes) - leaf_sizes, np.cumsum(leaf_sizes), comm
    )


def make_table(target, group=None, split_by=None, time=None):
    labels = Labels(np.asarray(target, float), group=group)
    return Table([], labels, 3 * np.arange(len(labels)), split_by, time)
