"""Synthetic tables. Their targets have two classes unless a function says otherwise."""

import numpy as np
from scipy import sparse

from benchmarks.job import Array
from benchmarks.table import Table

_FEATURE_SEED = 0
_LABEL_SEED = 1
_SIGNAL_SEED = 99
_LOG_ODDS_STANDARD_DEVIATION = 1.6


def make_tall_table(row_count: int) -> Table:
    """Return a table like the Higgs data: 28 columns, three of them skewed and four with three values."""
    features = np.random.default_rng(_FEATURE_SEED).standard_normal((row_count, 28), np.float32)
    for column_index in range(0, 28, 4):
        values = np.exp(features[:, column_index] / 2)
        if 8 <= column_index <= 20:
            values = np.searchsorted([0.9, 1.5], values, "right")
        features[:, column_index] = values
    return Table(features, _draw_labels(_compute_signal(features, term_count=40)))


def make_wide_table(row_count: int, column_count: int) -> Table:
    """Return a table of independent standard normal columns."""
    features = np.random.default_rng(_FEATURE_SEED).standard_normal((row_count, column_count), np.float32)
    return Table(features, _draw_labels(_compute_signal(features, term_count=100)))


def make_correlated_table(row_count: int) -> Table:
    """Return 40 noisy mixtures of eight factors. Half are log-normal, and half have two heavy tails."""
    rng = np.random.default_rng(_FEATURE_SEED)
    factors = rng.normal(size=(row_count, 8))
    loadings = rng.normal(size=(8, 40))
    mixtures = factors @ loadings + rng.normal(size=(row_count, 40))
    mixtures = (mixtures / mixtures.std(axis=0)).astype(np.float32)
    features = np.hstack([np.exp(2 * mixtures[:, :20]), np.sinh(2 * mixtures[:, 20:])])
    return Table(features, _draw_labels(_compute_signal(mixtures, term_count=40)))


def make_correlated_regression_table(row_count: int) -> Table:
    """Return nine skewed continuous columns, noisy mixtures of two factors, with a numeric target."""
    rng = np.random.default_rng(_FEATURE_SEED)
    loadings = np.vstack([np.ones(9), rng.normal(scale=0.5, size=9)])
    mixtures = rng.normal(size=(row_count, 2)) @ loadings + rng.normal(scale=0.4, size=(row_count, 9))
    signal = _compute_signal(mixtures, term_count=40)
    return Table(np.exp(mixtures / 2), signal / signal.std() + rng.normal(size=row_count))


def make_hashed_table(row_count: int) -> Table:
    """Return 2²⁰ sparse columns in 40 blocks. A row has one entry per block, more often at a low index."""
    rng = np.random.default_rng(_FEATURE_SEED)
    column_count = 2**20
    block_count = 40
    block_offsets = np.linspace(0, column_count, block_count + 1).astype(np.int32)
    indices_in_block = (np.diff(block_offsets) * rng.random((row_count, block_count)) ** 4).astype(np.int32)
    column_indices = (block_offsets[:-1] + indices_in_block).ravel()
    values = rng.integers(1, 65, column_indices.size) / 16
    row_offsets = np.arange(0, column_indices.size + 1, block_count, np.int32)
    features = sparse.csr_matrix((values, column_indices, row_offsets), (row_count, column_count))
    coefficients = np.random.default_rng(_SIGNAL_SEED).normal(size=column_count)
    return Table(features, _draw_labels(features @ coefficients))


def _compute_signal(features: Array, term_count: int) -> Array:
    """Return for each row a sum of nonlinear terms of decreasing amplitude, each of three random columns."""
    rng = np.random.default_rng(_SIGNAL_SEED)
    signal = np.zeros(len(features), np.float32)
    for term_index in range(term_count):
        first, second, third = (features[:, index] for index in rng.integers(features.shape[1], size=3))
        amplitude, slope, shift, frequency = rng.normal(size=4).tolist()
        sigmoid = np.float32(0.9 * amplitude / (1 + 0.15 * term_index)) * np.tanh(slope * first + shift)
        signal += sigmoid * np.cos(frequency * second + 0.3 * third)
    return signal


def _draw_labels(signal: Array) -> Array:
    """Draw a Bernoulli label for each row, with log odds proportional to the standardised `signal`."""
    log_odds = _LOG_ODDS_STANDARD_DEVIATION * (signal - signal.mean()) / signal.std()
    return np.random.default_rng(_LABEL_SEED).logistic(size=len(signal)) < log_odds
