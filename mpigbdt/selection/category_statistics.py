"""Target statistics of categorical columns: each key's row count and its smoothed effect on each output.

A key is one category, or a pair of categories of two columns. Training rows get out-of-fold values.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.binned import BinnedDataset
from mpigbdt.dataset.derived import DerivedFeature, compute_category_keys
from mpigbdt.dataset.holdouts import TrainTestMasks, make_first_feasible_folds
from mpigbdt.objectives.registry import make_objective
from mpigbdt.parallel.sums import compute_global_sum

_INNER_FOLD_COUNTS = (10, 5, 2)  # The first count that the table allows is used.
_TIME_FOLD_COUNT = 20  # A table with `data.time` tries this count first.
_EFFECT_DECIMALS = 6
_SMOOTHING_ROW_BOUNDS = (0.05, 10.0)
_MANTISSA_BITS = 52  # Integer sums below 2 to this power are exact in float64.


class CategoryEncoder:
    """Computes target statistics from the training rows of one fit. Its methods are collective."""

    def __init__(self, dataset: BinnedDataset, train_mask: Array, settings: ResolvedSettings) -> None:
        """Compute the derivatives at the base score and the inner folds of the rows in `train_mask`."""
        self._comm = dataset.layout.comm
        self._terms = _compute_row_terms(dataset, train_mask, settings)
        self.output_count = len(self._terms) // 2
        self._folds = [
            (np.flatnonzero(~fold_train_mask), np.flatnonzero(fold_test_mask))
            for fold_train_mask, fold_test_mask in _split_inner_folds(dataset, train_mask, settings.seed)
        ]
        gradients = self._terms[1 : self.output_count + 1]
        self._gradient_square_sums = np.array(
            [compute_global_sum(values * values, self._comm) for values in gradients]
        )

    def encode_columns(
        self, feature_indices: tuple[int, ...], columns: Sequence[Array]
    ) -> Iterator[tuple[DerivedFeature, Array]]:
        """Yield the count feature and each output's effect feature, each with its out-of-fold values [rows].

        `columns` has the local training rows of the one or two categorical features `feature_indices`.
        """
        local_keys, local_key_indices = np.unique(compute_category_keys(*columns), return_inverse=True)
        keys = np.unique(self._comm.allgatherv(local_keys)[0])
        key_indices = keys.searchsorted(local_keys)[local_key_indices]
        key_sums = self._sum_terms_by_key(key_indices, len(keys), slice(None))
        smoothing = _estimate_smoothing(key_sums, self._gradient_square_sums)
        statistics = _compute_statistics(key_sums, smoothing)
        out_of_fold = np.zeros((len(statistics), len(key_indices)))
        for excluded_rows, test_rows in self._folds:
            fold_sums = key_sums - self._sum_terms_by_key(key_indices, len(keys), excluded_rows)
            out_of_fold[:, test_rows] = _compute_statistics(fold_sums, smoothing)[:, key_indices[test_rows]]
        yield DerivedFeature("count", feature_indices, 0, keys, statistics[0]), out_of_fold[0]
        for output_index, effects in enumerate(statistics[1:]):
            feature = DerivedFeature("effect", feature_indices, output_index, keys, effects)
            yield feature, out_of_fold[1 + output_index]

    def _sum_terms_by_key(self, key_indices: Array, key_count: int, rows: Array | slice) -> Array:
        """Return the sums [terms, keys] over `rows` of all ranks. `key_indices` has each row's key."""
        local_sums = [np.bincount(key_indices[rows], values[rows], key_count) for values in self._terms]
        return self._comm.allreduce(np.array(local_sums, np.float64))


def _split_inner_folds(dataset: BinnedDataset, train_mask: Array, seed: int) -> list[TrainTestMasks]:
    """Return the folds of the rows in `train_mask` for the out-of-fold values. This is collective.

    They keep groups whole, and train only on earlier times. A row that no fold tests has statistics of 0.
    """
    table = dataset.tables[0].select_metadata(train_mask)
    fold_counts = _INNER_FOLD_COUNTS if table.time is None else (_TIME_FOLD_COUNT, *_INNER_FOLD_COUNTS)
    return make_first_feasible_folds(
        table, fold_counts, dataset.schema, (seed + 1) % 2**63, dataset.layout.comm
    )


def _compute_row_terms(dataset: BinnedDataset, train_mask: Array, settings: ResolvedSettings) -> Array:
    """Return the terms [1 + 2 * outputs, rows] that are summed by key. This is collective.

    They are ones, then each output's weighted negative gradients at the base score, then its hessians.
    Each is scaled separately and rounded to integers, whose sums are exact in any order.
    """
    comm = dataset.layout.comm
    labels = dataset.tables[0].labels.take(train_mask)
    objective = make_objective(settings.objective, settings, dataset.schema)
    scores = np.repeat(objective.compute_base_score(labels, comm)[:, None], len(labels), axis=1)
    scores += 0.0 if labels.offset is None else labels.offset
    gradients, hessians = np.ones((2, *scores.shape))
    objective.compute_gradients(labels, scores, gradients, hessians, comm, dataset.layout.team.pool)
    weights = 1.0 if labels.weight is None else labels.weight
    row_count = comm.allreduce_sum(len(labels))
    terms = np.stack([-gradients * weights, hessians * abs(weights)])
    max_magnitudes = comm.allreduce(abs(terms).max(axis=2, initial=0), "max")
    exponents = _MANTISSA_BITS - row_count.bit_length() - np.frexp(max_magnitudes)[1]
    terms = np.rint(np.ldexp(terms, exponents[..., None]))
    return np.vstack([np.ones(len(labels)), *terms])


def _split_key_sums(key_sums: Array) -> tuple[Array, Array, Array]:
    """Split `key_sums` into the row counts [keys], and the gradient and hessian sums [outputs, keys]."""
    gradient_sums, hessian_sums = key_sums[1:].reshape(2, -1, key_sums.shape[1])
    return key_sums[0], gradient_sums, hessian_sums


def _estimate_smoothing(key_sums: Array, gradient_square_sums: Array) -> Array:
    """Return the weight [outputs, 1], in average rows, of the prior that shrinks an effect towards 0.

    It is the gradients' variance within keys divided by their variance between keys. `key_sums` is
    [terms, keys], and `gradient_square_sums` [outputs] sums the squared gradients of all rows.
    """
    row_counts, gradient_sums, hessian_sums = _split_key_sums(key_sums)
    row_count = row_counts.sum()
    key_count = len(row_counts)
    key_gains = gradient_sums * gradient_sums / np.maximum(hessian_sums, 1)
    total_gains = np.array([math.fsum(output_gains) for output_gains in key_gains])
    explained_squares = total_gains * hessian_sums.sum(axis=1) / row_count
    within_variance = (gradient_square_sums - explained_squares) / max(row_count - key_count, 1)
    between_variance = (explained_squares - key_count * within_variance) / row_count
    variance_ratio = np.full(len(within_variance), np.inf)
    np.divide(within_variance, between_variance, out=variance_ratio, where=between_variance > 0)
    return variance_ratio.clip(*_SMOOTHING_ROW_BOUNDS)[:, None]


def _compute_statistics(key_sums: Array, smoothing: Array) -> Array:
    """Return [1 + outputs, keys]: each key's row count, and then its smoothed Newton step for each output."""
    row_counts, gradient_sums, hessian_sums = _split_key_sums(key_sums)
    mean_hessians = (hessian_sums.sum(axis=1, keepdims=True) + 1) / max(row_counts.sum(), 1)
    effects = np.round(gradient_sums / (hessian_sums + smoothing * mean_hessians), _EFFECT_DECIMALS)
    return np.vstack([row_counts, effects + 0.0])  # Adding 0.0 turns -0.0 into 0.0.
