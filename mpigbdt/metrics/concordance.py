"""Harrell's concordance index. The master receives all rows, and sums them in the order of their values."""

import math

import numpy as np

from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Array, Floats, Ints
from mpigbdt.dataset.table import Labels
from mpigbdt.parallel.communicator import Communicator


def compute_global_concordance(labels: Labels, risk: Array, comm: Communicator) -> float:
    """Return the concordance index of `risk` [rows] over the rows of all ranks. Collective."""
    assert labels.event is not None
    weight = np.ones(len(labels)) if labels.weight is None else labels.weight
    send_counts = len(labels) * (np.arange(comm.size) == 0)
    rows = comm.alltoallv(np.stack([labels.target, labels.event, risk, weight], axis=1), send_counts)[0]
    return comm.broadcast(compute_concordance(*rows.T))


def compute_concordance(time: Array, event: Array, risk: Array, weight: Array) -> float:
    """Return the weighted fraction of comparable pairs in which the earlier event has the higher risk.

    All arrays are [rows]. A pair is comparable if one row's event is known to come first, and its weight is
    the product of its rows' weights. Equal risks count half. The result is NaN without comparable pairs.
    """
    order = np.lexsort((weight, risk, event, -time))
    _, risk_indices = np.unique(risk, return_inverse=True)
    time, event, weight = (values[order].astype(float) for values in (time, event, weight))
    concordant_weight, comparable_weight = _sum_pair_weights(time, event, weight, risk_indices[order] + 1)
    return concordant_weight / comparable_weight if comparable_weight else math.nan


@inlined
def _compute_prefix_sum(fenwick_tree: Floats, index: int) -> float:
    """Return the sum of the elements from 1 to `index` of a Fenwick tree."""
    total = 0.0
    while index > 0:
        total += fenwick_tree[index]
        index &= index - 1
    return total


@kernel
def _sum_pair_weights(time: Floats, event: Floats, weight: Floats, risk_ranks: Ints) -> tuple[float, float]:
    """Return the total weight of the concordant pairs, and that of all comparable pairs.

    The arrays are [rows], sorted by descending time, with censored rows before events of the same time.
    `risk_ranks` holds each risk's dense rank, from 1.
    """
    fenwick_tree = np.zeros(time.size + 1)  # It holds the weights of the later rows, by risk rank.
    next_row = 0
    later_weight = 0.0
    concordant_weight = 0.0
    comparable_weight = 0.0
    for row in range(time.size):
        if event[row]:
            while time[next_row] > time[row] or not event[next_row]:
                later_weight += weight[next_row]
                index = risk_ranks[next_row]
                while index < fenwick_tree.size:
                    fenwick_tree[index] += weight[next_row]
                    index += index & -index
                next_row += 1
            lower_weight = _compute_prefix_sum(fenwick_tree, risk_ranks[row] - 1)
            lower_or_equal_weight = _compute_prefix_sum(fenwick_tree, risk_ranks[row])
            concordant_weight += weight[row] * (lower_weight + lower_or_equal_weight) / 2
            comparable_weight += weight[row] * later_weight
    return concordant_weight, comparable_weight
