"""Write a case's training and test files once, so that every side gets the same rows."""

from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from benchmarks.cases import CASES, Case
from benchmarks.job import CLASSIFICATION_OBJECTIVES
from benchmarks.table import convert_features, draw_test_mask

_ROW_GROUP_SIZE = 125_000


def prepare_case_files(
    case_name: str, data_directory: Path, work_directory: Path, seed: int = 0, max_rows: int | None = None
) -> Path:
    """Write the case's files under `work_directory` unless they exist, and return their directory."""
    case_directory = work_directory.resolve() / "data" / f"{case_name}-{seed}-{max_rows or 'all'}"
    completion_marker = case_directory / "complete"
    if not completion_marker.exists():
        case_directory.mkdir(parents=True, exist_ok=True)
        _write_split(CASES[case_name], data_directory, seed, max_rows, case_directory)
        completion_marker.touch()
    return case_directory


def _write_split(
    case: Case, data_directory: Path, seed: int, max_rows: int | None, output_directory: Path
) -> None:
    """Write at most `max_rows` training rows of `case`, and its test rows, to `output_directory`.

    Seed 0 keeps a published split. Otherwise a random fifth of the rows is the test set.
    """
    features, target, weight = case.read_table(data_directory)
    if case.objective in CLASSIFICATION_OBJECTIVES:
        _, target = np.unique(target, return_inverse=True)
    labels = {"target": target}
    if weight is not None:
        labels["weight"] = weight
    features = convert_features(features)

    rng = np.random.default_rng(seed)
    all_rows = np.arange(len(target))
    if case.train_row_count and seed == 0:
        is_test = all_rows >= case.train_row_count
    else:
        is_test = draw_test_mask(rng, len(target))
    train_rows = np.sort(rng.permutation(all_rows[~is_test])[:max_rows])

    for split, rows in {"train": train_rows, "test": all_rows[is_test]}.items():
        label_columns = {role: values[rows] for role, values in labels.items()}
        np.savez(output_directory / f"{split}-labels.npz", **label_columns)
        if sparse.issparse(features):
            matrix = features[rows]
            dump_svmlight_file(matrix, target[rows], str(output_directory / f"{split}.svm"), zero_based=False)
            sparse.save_npz(output_directory / f"{split}.npz", matrix.astype(np.float32), compressed=False)
        else:
            frame = features.iloc[rows].copy().assign(**label_columns)
            path = output_directory / f"{split}.parquet"
            frame.to_parquet(path, index=False, row_group_size=_ROW_GROUP_SIZE)
