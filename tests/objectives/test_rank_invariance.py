"""Objectives, metrics and holdouts are bit-identical for any distribution of the rows."""

import numpy as np
import pytest

from mpigbdt.dataset.holdouts import make_folds, make_holdouts
from mpigbdt.dataset.table import Labels, Table
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.objectives.registry import OBJECTIVES
from mpigbdt.parallel.queries import build_query_exchange
from tests.support.objective_samples import (
    SERIAL_COMM,
    SERIAL_POOL,
    compute_derivatives,
    make_named_objective,
    make_sample,
    make_schema,
    run_line_search,
)

pytestmark = pytest.mark.multi_rank

METRICS_BY_OBJECTIVE = {
    "cox": ["concordance"],
    "huber": ["r2", "gini", "mape"],
    "poisson": ["gini"],
    "logistic": ["auc", "average_precision"],
    "lambdarank": ["map@3"],
}


def get_uneven_local_rows(rows, comm):
    """Return this rank's row indices. On three ranks or more, rank 1 has none."""
    sizes = np.arange(1, comm.size + 1) * ((np.arange(comm.size) != 1) | (comm.size == 2))
    row_offsets = rows * np.cumsum([0, *sizes]) // sizes.sum()
    return np.arange(row_offsets[comm.rank], row_offsets[comm.rank + 1])


def make_local_values(comm, first, last):
    """Return `first` on the first rank, `last` on the last rank, and no values on the others."""
    return np.array(first * comm.is_master + last * (comm.rank == comm.size - 1), float)


def compute_results(name, labels, scores, rows, comm):
    objective = make_named_objective(name)
    local_data = labels.take(rows)
    scores = scores.take(rows, axis=1)
    leaf_values = run_line_search(objective, local_data, scores, rows % 5, 6, comm)
    numbers = [
        *objective.compute_base_score(local_data, comm),
        *([] if leaf_values is None else leaf_values),
        objective.compute_loss(local_data, scores, comm, SERIAL_POOL),
        *(
            metric(local_data, scores, comm, SERIAL_POOL)
            for metric in make_metrics(METRICS_BY_OBJECTIVE.get(name, []), objective)
        ),
    ]
    return numbers, np.array(compute_derivatives(objective, local_data, scores, comm))


@pytest.mark.parametrize(
    ("name", "weighted"), [*((name, True) for name in OBJECTIVES), ("huber", False), ("logistic", False)]
)
def test_objectives_and_metrics(comm, name, weighted):
    labels, scores = make_sample(name, rows=1000, weighted=weighted, offset=weighted)
    scores = scores.round(2)
    rows = get_uneven_local_rows(1000, comm)
    if labels.group is not None:
        rows = build_query_exchange(labels.group[rows], rows, comm)(rows)
    expected, all_derivatives = compute_results(name, labels, scores, np.arange(1000), SERIAL_COMM)
    actual, local_derivatives = compute_results(name, labels, scores, rows, comm)
    assert actual == expected
    np.testing.assert_array_equal(local_derivatives, all_derivatives[:, :, rows])


def test_the_base_score_is_not_a_mean_over_ranks(comm):
    assert (
        make_named_objective("squared_error").compute_base_score(
            Labels(make_local_values(comm, [0], [10, 10, 10])), comm
        )
        == 7.5
    )
    assert (
        make_named_objective("absolute_error").compute_base_score(
            Labels(make_local_values(comm, [0, 0, 0], [0, 9, 9])), comm
        )
        == 0
    )


def test_auc_is_not_a_mean_over_ranks(comm):
    (auc,) = make_metrics(["auc"], make_named_objective("logistic"))
    scores = make_local_values(comm, [0.1, 0.2], [0.8, 0.9])[None]
    assert auc(Labels(make_local_values(comm, [0, 1], [0, 1])), scores, comm, SERIAL_POOL) == 0.75
    assert auc(Labels(make_local_values(comm, [0, 0], [1, 1])), scores, comm, SERIAL_POOL) == 1
    assert (
        auc(
            Labels(make_local_values(comm, [0, 1, 0, 1], [])),
            make_local_values(comm, [1, 2, 8, 9], [])[None],
            comm,
            SERIAL_POOL,
        )
        == 0.75
    )


@pytest.mark.parametrize(
    ("first", "last", "order"), [([1, 1], [1, 2], [0, 1, 2, 3]), ([1, 2], [1, 2], [0, 2, 1, 3])]
)
def test_each_query_moves_to_one_rank(comm, first, last, order):
    group = make_local_values(comm, first, last).astype(np.int64)
    rows = make_local_values(comm, [0, 1], [2, 3]).astype(np.int64)
    exchange_rows = build_query_exchange(group, rows, comm)
    assert np.concatenate(comm.allgather(exchange_rows(rows))).tolist() == order
    assert sum(comm.allgather(len(set(exchange_rows(group))))) == 2


def test_queries_are_distributed_evenly(comm):
    rows = get_uneven_local_rows(4800, comm)
    assert len(build_query_exchange(rows % 480, rows, comm)(rows)) == 4800 // comm.size


@pytest.mark.parametrize("roles", ["", "split_by", "group split_by", "time", "time split_by"])
def test_holdouts_and_folds(comm, roles):
    rng = np.random.default_rng(0)
    target = np.sort(rng.integers(0, 3, 600)) * 1.0
    columns = {role: rng.integers(0, 700, 600) for role in roles.split()}

    def compute_split_masks(rows, comm):
        local_data = {role: column[rows] for role, column in columns.items()}
        labels = Labels(target[rows], group=local_data.get("group"))
        table = Table(
            [],
            labels,
            rows,
            local_data.get("split_by"),
            1.0 * local_data["time"] if "time" in local_data else None,
        )
        schema = make_schema(3)
        subsets = make_holdouts(table, np.ones(len(table), bool), 0.2, 5, schema, 1, comm)
        return np.array(
            [*((subset.train, subset.valid) for subset in subsets), *make_folds(table, 3, schema, 1, comm)]
        )

    rows = get_uneven_local_rows(600, comm)
    np.testing.assert_array_equal(
        compute_split_masks(rows, comm), compute_split_masks(np.arange(600), SERIAL_COMM)[:, :, rows]
    )
