"""Select the fastest method to compute raw scores for a forest and a row count. All give the same bits."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from mpigbdt.compiled.lazy import reserve_fallback_time
from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import SparseRows
from mpigbdt.model.forest import Forest
from mpigbdt.model.traversal import add_scores_with_numpy, add_traversal_scores
from mpigbdt.model.tree import Tree

if TYPE_CHECKING:  # These modules import Numba.
    from mpigbdt.model.block_scorer import BlockScorer
    from mpigbdt.model.row_sets import RowSetScorer

_MAX_TRAVERSAL_ROWS = 4
_MIN_ROW_SET_ROWS = 256
_NUMPY_SECONDS_PER_LEAF = 3e-7  # This is the time to route one row through one tree.
_NUMPY_SECONDS_PER_VALUE = 2e-8  # Each further output of a shared tree takes this, and 16 bytes of memory.


class Predictor:
    """Adds the leaf values of `trees`, whose flat form is `forest`, to raw scores."""

    def __init__(self, forest: Forest, trees: Sequence[Tree]) -> None:
        self._forest = forest
        self._trees = trees[: len(forest.tree_offsets) - 1]  # The list of a growing model gets longer.
        seconds_per_tree = _NUMPY_SECONDS_PER_LEAF + (forest.leaf_width - 1) * _NUMPY_SECONDS_PER_VALUE
        self._numpy_seconds_per_row = len(self._trees) * seconds_per_tree

    def add_scores(self, rows: Array | SparseRows, scores: Array, first_row: int) -> None:
        """Add the trees' leaf values for `rows` to `scores` [outputs, all rows], from column `first_row`.

        `rows` is a contiguous matrix [rows, features], or sparse rows of only `Forest.used_features`.
        """
        if isinstance(rows, SparseRows):
            self._block_scorer.add_scores(rows, scores, first_row)
        elif reserve_fallback_time(len(rows) * self._numpy_seconds_per_row):
            add_scores_with_numpy(self._forest, rows, scores, first_row)
        elif len(rows) <= _MAX_TRAVERSAL_ROWS:
            add_traversal_scores(self._forest, rows, scores, first_row)
        elif len(rows) >= _MIN_ROW_SET_ROWS and self._row_set_scorer:
            self._row_set_scorer.add_scores(rows, scores, first_row)
        else:
            self._block_scorer.add_scores(rows, scores, first_row)

    @cached_property
    def _block_scorer(self) -> BlockScorer:
        """The scorer for any forest and any rows."""
        from mpigbdt.model.block_scorer import BlockScorer

        return BlockScorer(self._forest)

    @cached_property
    def _row_set_scorer(self) -> RowSetScorer | None:
        """The scorer for many dense rows, or None if it does not suit the forest."""
        from mpigbdt.model.row_sets import RowSetScorer, is_suited_to_row_sets

        return RowSetScorer(self._forest, self._trees) if is_suited_to_row_sets(self._forest) else None
