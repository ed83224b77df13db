"""Allocate the memory in which the trees of one fit are grown. It is reused for every tree."""

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.binned import BinnedColumns
from mpigbdt.dataset.blocks import Blocks
from mpigbdt.dataset.sparse import RowBins, SparseColumns, build_row_bins
from mpigbdt.parallel.layouts import Layout
from mpigbdt.tree.best_first import make_leaf_queue
from mpigbdt.tree.histogram.build import make_build_buffers
from mpigbdt.tree.histogram.layout import (
    CACHE_LINE_WORDS,
    PADDING_WORDS,
    HistogramLayout,
    make_histogram_layout,
)
from mpigbdt.tree.histogram.plan import TASK, compute_max_row_counts, make_histogram_cache
from mpigbdt.tree.histogram.schedule import FROM_TEAMS
from mpigbdt.tree.loop_state import (
    CANDIDATE_OVERFLOW,
    CATEGORY_OVERFLOW,
    NODE_OVERFLOW,
    STATE_WORD_COUNT,
    SharedBuffers,
)
from mpigbdt.tree.partition import make_partition_buffers
from mpigbdt.tree.records import NODE, ROW_KINDS, SPLIT, GrowingTree
from mpigbdt.tree.sampling import FeatureSample
from mpigbdt.tree.split.candidates import CANDIDATE
from mpigbdt.tree.split.categorical import make_category_buffers
from mpigbdt.tree.split.context import BatchSchedule, SplitContext, ThreadBuffers
from mpigbdt.tree.split.screen import make_screen_buffers
from mpigbdt.tree.split.sparse import make_sparse_search

# These limits are in int64 words. Only the pages that are used are ever mapped.
MAX_CACHE_WORDS = 2**26  # for the histograms from which children subtract
MAX_BATCH_WORDS = 2**25  # for the histograms of one batch of nodes

INITIAL_CAPACITY = 2**11  # in nodes
_ITEMS_PER_NODE = 16  # the initial capacity for categories and for candidate bins, relative to that
_GROWTH_FACTOR = 4  # of a capacity after an overflow


class TreeMemory:
    """The buffers of the compiled loop. Creating and enlarging them is collective over the team."""

    def __init__(
        self,
        columns: BinnedColumns,
        layout: Layout,
        thread_count: int,
        row_count: int,
        max_node_count: int,
        lane_count: int,
    ) -> None:
        """Allocate the buffers for `thread_count` threads on each rank, and bins of `lane_count` lanes.

        `row_count` counts the team's training and validation rows. `max_node_count` is an estimate.
        """
        bins = columns.bins
        team = layout.team
        histogram_layout = make_histogram_layout(bins, columns.blocks.columns, lane_count)
        has_mixed_bins = bool(bins.has_mixed_bins.any())
        self._columns = columns
        self._layout = layout
        self._lane_count = lane_count
        self._sparse = _repartition_row_bins(*columns.sparse, thread_count) if columns.sparse else None
        self._total_row_count = int(bins.row_counts.sum()) // max(len(bins.has_mixed_bins), 1) or 1
        self._worker_count = thread_count * team.comm.size
        self._node_word_count = int(histogram_layout.offsets[-1, -1])
        self._cache_words = self._allocate_shared_histograms(
            min(MAX_CACHE_WORDS, self._node_word_count * max_node_count)
        )
        self._may_send_coarse = layout.divides_rows and has_mixed_bins
        max_category_codes = int(np.diff(bins.code_offsets)[bins.is_categorical].max(initial=0))
        self._bitmap_word_count = -(-max_category_codes // 64)
        # A node's words are counted over the columns of all teams, so that their batch sizes agree.
        bin_word_count = lane_count * int(bins.code_offsets[-1])
        padding_word_count = 2 * CACHE_LINE_WORDS * len(bins.has_mixed_bins)
        mask_word_count = len(columns.splittable_columns) // 8 + 1
        words_per_node = bin_word_count + padding_word_count + mask_word_count
        self._max_batch_size = 2 * max(1, MAX_BATCH_WORDS // 2 // words_per_node)  # Siblings share a batch.
        self._rows = team.allocate_empty((2 * row_count,), np.uint32)
        self._gradient_pairs = team.allocate_empty((2 * columns.train_row_count,), np.int64)
        self._row_labels = team.allocate_zeros((columns.train_row_count * has_mixed_bins,), np.uint16)
        self.thread_buffers = [_make_thread_buffers(columns, histogram_layout) for _ in range(thread_count)]
        item_capacity = _ITEMS_PER_NODE * INITIAL_CAPACITY
        max_code_count = columns.dense.max_code_count
        self._capacities = {
            NODE_OVERFLOW: min(max_node_count, INITIAL_CAPACITY) + 1,
            CATEGORY_OVERFLOW: item_capacity + max_code_count,
            CANDIDATE_OVERFLOW: item_capacity + 8 * max_code_count if has_mixed_bins else 0,
        }
        self._allocate_buffers()

    def enlarge_buffers(self, overflow_flags: int) -> None:
        """Increase the capacities that are marked in `overflow_flags`, and discard the current tree."""
        for flag in self._capacities:
            if flag & overflow_flags:
                self._capacities[flag] *= _GROWTH_FACTOR
        self._allocate_buffers()

    def _allocate_shared_histograms(self, word_count: int) -> Array:
        """Return `word_count` uninitialized words of the team's shared memory, followed by padding."""
        return self._layout.team.allocate_empty((word_count + PADDING_WORDS,), np.int64)[:word_count]

    def _allocate_buffers(self) -> None:
        """Allocate all buffers whose sizes depend on the current capacities."""
        team = self._layout.team
        worker_count = self._worker_count
        node_capacity = self._capacities[NODE_OVERFLOW]
        candidate_capacity = self._capacities[CANDIDATE_OVERFLOW]
        batch_size = min(self._max_batch_size, node_capacity // 2 * 2)
        self.tree = GrowingTree(
            nodes=team.allocate_zeros((node_capacity,), NODE),
            splits=team.allocate_zeros((node_capacity,), SPLIT),
            categories=team.allocate_empty((self._capacities[CATEGORY_OVERFLOW],), np.int32),
            spans=team.allocate_zeros((node_capacity, len(ROW_KINDS), 2), np.int64),
            rows=self._rows,
            gradient_pairs=self._gradient_pairs,
        )
        self.shared = SharedBuffers(
            state=team.allocate_zeros((STATE_WORD_COUNT,), np.int64),
            tasks=team.allocate_zeros((batch_size,), TASK),
            schedule=self._allocate_schedule(batch_size),
            splits=team.allocate_zeros((worker_count, batch_size + 1), SPLIT),
            category_bitmaps=team.allocate_zeros(
                (worker_count, batch_size, self._bitmap_word_count), np.int64
            ),
            candidates=team.allocate_empty((worker_count, candidate_capacity), CANDIDATE),
            candidate_counts=team.allocate_zeros((worker_count,), np.int64),
            selected_candidates=team.allocate_empty((worker_count * candidate_capacity,), CANDIDATE),
            row_labels=self._row_labels,
            parents=team.allocate_zeros((node_capacity + 1,), np.int64),
            partition=make_partition_buffers(
                len(self._rows) // 2, node_capacity // 2 + 1, worker_count, team
            ),
            queue=make_leaf_queue(node_capacity, self._layout.comm.size * len(self.thread_buffers)),
        )
        self.mask_buffer = team.allocate_empty((batch_size, len(self._columns.splittable_columns)), bool)
        sparse = self._sparse
        sparse_word_count = MAX_CACHE_WORDS // team.comm.size
        self.sparse_search = make_sparse_search(*sparse, node_capacity, sparse_word_count) if sparse else None

    def _allocate_schedule(self, batch_size: int) -> BatchSchedule:
        """Return a schedule in shared memory for batches of up to `batch_size` nodes."""
        team = self._layout.team
        worker_count = self._worker_count
        block_word_count = len(self.thread_buffers[0].build.histogram)
        part_word_count = (block_word_count | (CACHE_LINE_WORDS - 1)) + 1 if worker_count > 1 else 0
        summed_word_count = batch_size * self._node_word_count if self._layout.divides_rows else 0
        coarse_node_count = batch_size if self._may_send_coarse else 0
        return BatchSchedule(
            boundaries=team.allocate_zeros((FROM_TEAMS + 1, worker_count + 1), np.int64),
            histogram_parts=team.allocate_empty((worker_count, 2, part_word_count), np.int64),
            histogram_offsets=team.allocate_zeros((team.team_count, batch_size + 1), np.int64),
            team_sums=self._allocate_shared_histograms(summed_word_count),
            coarse_tasks=team.allocate_zeros((coarse_node_count,), TASK),
            fine_histograms=team.allocate_empty(
                (coarse_node_count, self._node_word_count + PADDING_WORDS), np.int64
            ),
            is_refined=team.allocate_zeros((coarse_node_count, len(self._columns.blocks.columns)), bool),
        )

    def make_split_context(
        self, blocks: Blocks, directions: Array, sample: FeatureSample, has_random_thresholds: bool
    ) -> SplitContext:
        """Return the context for searching the columns of `blocks`, with monotone `directions` [column]."""
        bins = self._columns.bins
        divides_rows = self._layout.divides_rows
        column_count = len(blocks.columns)
        histogram_layout = make_histogram_layout(bins, blocks.columns, self._lane_count)
        if divides_rows:
            owner_index = self._layout.team.index
            owner_offsets = np.searchsorted(blocks.columns, self._layout.column_offsets)
        else:
            owner_index = 0
            owner_offsets = np.array([0, column_count])
        block_offsets = np.append(np.arange(0, column_count, blocks.width), column_count)
        owned_block_offsets = np.unique(
            block_offsets.clip(owner_offsets[owner_index], owner_offsets[owner_index + 1])
        )
        mixed_columns_per_block = (
            bins.has_mixed_bins[blocks.columns].sum() / max(column_count, 1) * blocks.width
        )
        max_row_counts = compute_max_row_counts(
            histogram_layout, mixed_columns_per_block, self._total_row_count, has_random_thresholds
        )
        sends_coarse = self._may_send_coarse and not has_random_thresholds
        cached_offsets = owner_offsets[[0, -1]] if sends_coarse else owner_offsets
        return SplitContext(
            feature_indices=self._columns.feature_indices,
            directions=directions,
            sample=sample,
            bins=bins,
            blocks=blocks,
            layout=histogram_layout,
            cache=make_histogram_cache(self._cache_words, histogram_layout, cached_offsets, max_row_counts),
            divides_rows=divides_rows,
            sends_coarse=sends_coarse,
            owner_index=owner_index,
            owner_offsets=owner_offsets,
            block_offsets=block_offsets,
            owned_block_offsets=owned_block_offsets,
        )


def _repartition_row_bins(
    sparse_columns: SparseColumns, row_bins: RowBins, thread_count: int
) -> tuple[SparseColumns, RowBins]:
    """Return `sparse_columns`, and `row_bins` in one part for each of `thread_count` threads.

    The dataset has a part for each thread of the pool, and each part costs a pass over a node's rows.
    """
    part_count, offset_count = row_bins.row_offsets.shape
    if part_count != thread_count:
        row_bins = build_row_bins(sparse_columns, offset_count - 1, thread_count)
    return sparse_columns, row_bins


def _make_thread_buffers(columns: BinnedColumns, histogram_layout: HistogramLayout) -> ThreadBuffers:
    """Allocate one thread's scratch memory for searching and partitioning on `columns`."""
    max_code_count = columns.dense.max_code_count
    return ThreadBuffers(
        build=make_build_buffers(histogram_layout),
        categories=make_category_buffers(max_code_count),
        screen=make_screen_buffers(max_code_count),
        side_table=np.zeros(max_code_count + 64, np.uint8),
        row_marks=np.zeros(columns.dense.codes.shape[1] if columns.sparse else 0, np.uint8),
    )
