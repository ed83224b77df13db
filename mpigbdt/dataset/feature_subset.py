"""Selects features of sparse rows, in time proportional to the entry count and not to the width."""

import numpy as np
from numpy.typing import ArrayLike

from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.lazy import LazyModule
from mpigbdt.compiled.types import Ints, uint64
from mpigbdt.dataset.table import SparseRows

intrinsics = LazyModule("mpigbdt.compiled.intrinsics")

_WORD_SHIFT = 5
_FEATURES_PER_WORD = 1 << _WORD_SHIFT


class FeatureSubset:
    """A subset of `width` features: `feature_indices` or, with `complement`, all the others.

    The selected features keep their order, and are renumbered from 0 to `size` - 1.
    """

    def __init__(self, feature_indices: ArrayLike, width: int, complement: bool = False) -> None:
        indices = np.asarray(feature_indices, np.int64)
        bitmasks = np.zeros(width // _FEATURES_PER_WORD + 1, np.int64)
        np.bitwise_or.at(bitmasks, indices >> _WORD_SHIFT, 1 << (indices & (_FEATURES_PER_WORD - 1)))
        if complement:
            bitmasks ^= 2**_FEATURES_PER_WORD - 1
        counts = np.bitwise_count(bitmasks).astype(np.int64)
        # A word's low half has one bit per feature. Its high half counts the earlier selected features.
        self._words = ((counts.cumsum() - counts) << _FEATURES_PER_WORD) | bitmasks
        self.size = width - len(indices) if complement else len(indices)

    def take(self, rows: SparseRows) -> SparseRows:
        """Return `rows` with only the entries of the selected features, which are renumbered."""
        if self.size == rows.width:
            return rows
        row_offsets = np.empty_like(rows.row_offsets)
        features = np.empty_like(rows.features)
        values = np.empty_like(rows.values)
        _copy_selected_entries(self._words, rows, SparseRows(row_offsets, features, values, self.size))
        entry_count = row_offsets[-1]
        return SparseRows(row_offsets, features[:entry_count], values[:entry_count], self.size)


@kernel
def _copy_selected_entries(words: Ints, source: SparseRows, target: SparseRows) -> None:
    """Copy and renumber the entries of the features that `words` selects. `target` has `source`'s sizes."""
    entry_count = 0
    target.row_offsets[0] = 0
    for row in range(1, source.row_offsets.size):
        for entry in range(uint64(source.row_offsets[row - 1]), uint64(source.row_offsets[row])):
            feature = np.int64(source.features[entry])
            if feature < source.width:
                word = words[uint64(feature >> _WORD_SHIFT)]
                bit_index = feature & (_FEATURES_PER_WORD - 1)
                lower_bits = word & ((1 << bit_index) - 1)
                new_index = (word >> _FEATURES_PER_WORD) + intrinsics.count_set_bits(lower_bits)
                target.features[uint64(entry_count)] = new_index
                target.values[uint64(entry_count)] = source.values[entry]
                entry_count += (word >> bit_index) & 1  # This avoids an unpredictable branch.
        target.row_offsets[row] = entry_count
