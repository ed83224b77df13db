"""The in-memory form of a benchmark's data set."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.job import Array

_MAX_SPARSE_DENSITY = 1 / 3  # A table with a smaller fraction of nonzero cells is stored sparse.
_ROWS_PER_TEST_ROW = 5


class Table(NamedTuple):
    """The features, the target and the optional weight of each row."""

    features: Any  # A data frame, whose text columns are categories, an array or a sparse matrix.
    target: Array
    weight: Array | None = None


def convert_features(features: Any) -> Any:
    """Return a CSR matrix if most cells are zero, or else a frame with names that every library accepts."""
    if sparse.issparse(features):
        return sparse.csr_matrix(features)
    frame = pd.DataFrame(features)
    frame.columns = [f"x{index}" for index in range(frame.shape[1])]
    text_columns = frame.select_dtypes(exclude=["number", "bool"]).columns
    is_complete_numeric = text_columns.empty and frame.notna().all(axis=None)
    if is_complete_numeric and (frame != 0).mean(axis=None) < _MAX_SPARSE_DENSITY:
        return sparse.csr_matrix(frame.to_numpy(float))
    dtypes = dict.fromkeys(text_columns, "category") | dict.fromkeys(frame.select_dtypes("bool"), "int8")
    return frame.astype(dtypes)


def draw_test_mask(rng: np.random.Generator, row_count: int) -> Array:
    """Return a boolean array of shape (row_count,) that selects a random fifth of the rows."""
    return rng.permutation(row_count) % _ROWS_PER_TEST_ROW == 0
