"""Synthetic sparse tables."""

import numpy as np
from scipy import sparse


def make_sparse_table(row_count, width, entries_per_row=6, seed=0):
    """Return a CSR array whose first and last four columns are densest, and a target that depends on them."""
    rng = np.random.default_rng(seed)
    frequent_columns = rng.integers(-4, 4, (row_count, entries_per_row // 2)) % width
    columns = np.hstack(
        [frequent_columns, rng.integers(width, size=(row_count, entries_per_row // 2))]
    ).ravel()
    values = rng.choice([-2, -0.5, 1, 1, 3, 0.1], len(columns))
    matrix = sparse.csr_array(
        (values, (np.arange(row_count).repeat(entries_per_row), columns)), (row_count, width)
    )
    matrix.eliminate_zeros()
    target = matrix[:, [0, 1, width - 1]] @ [2, -1, 3] + rng.normal(size=row_count) / 4
    matrix.data[rng.random(matrix.nnz) < 0.05] = np.nan
    return matrix, target.round(3)


def format_libsvm(matrix, labels, first_index=1):
    """Return the CSR `matrix` and its `labels` as LibSVM text, with columns numbered from `first_index`."""
    lines = []
    for row, label in enumerate(labels):
        entries = slice(*matrix.indptr[row : row + 2])
        pairs = zip(matrix.indices[entries] + first_index, matrix.data[entries].tolist(), strict=True)
        lines.append(" ".join([str(label), *(f"{index}:{value}" for index, value in pairs)]))
    return "\n".join(lines) + "\n"
