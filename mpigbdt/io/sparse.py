"""Operations on the features of sparse rows, whose cost does not grow with the number of columns."""

from collections.abc import Sequence

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.feature_subset import FeatureSubset
from mpigbdt.dataset.numbered_names import NumberedNames, format_column_name
from mpigbdt.dataset.table import SparseRows
from mpigbdt.io.cells.parser import CellParser


def find_feature_subset(column_names: Sequence[str], feature_names: Sequence[str]) -> FeatureSubset | None:
    """Return the subset of `column_names` that are features, or None unless all occur in the same order."""
    if isinstance(column_names, NumberedNames) and isinstance(feature_names, NumberedNames):
        excluded_names = map(format_column_name, feature_names.excluded_numbers)
        excluded_indices = [column_names.index(name) for name in excluded_names if name in column_names]
        return FeatureSubset(excluded_indices, len(column_names), complement=True)
    feature_name_set = set(feature_names)
    indices = [index for index, name in enumerate(column_names) if name in feature_name_set]
    is_in_order = [column_names[index] for index in indices] == feature_names
    return FeatureSubset(indices, len(column_names)) if is_in_order else None


def replace_sparse_sentinels(rows: SparseRows, parser: CellParser) -> SparseRows:
    """Return `rows` with NaN in place of the numbers in `data.missing`, which must not include 0."""
    return rows._replace(values=parser.replace_sentinels(rows.values))


def find_all_missing_features(rows: SparseRows) -> Array:
    """Return the sorted indices of the features that are NaN in every one of `rows`."""
    features, missing_counts = np.unique(rows.features[np.isnan(rows.values)], return_counts=True)
    return features[missing_counts == rows.row_count]
