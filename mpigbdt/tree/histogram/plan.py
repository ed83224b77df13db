"""Decide, for a batch of new nodes, which histograms are built, which are subtracted and which are cached."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Array, ArraySpec, Ints, Ints3D
from mpigbdt.tree.gain import can_split
from mpigbdt.tree.histogram.layout import COARSEST_BIN_COUNT, HistogramLayout
from mpigbdt.tree.nodes import order_siblings_by_size
from mpigbdt.tree.records import IN_BAG, NONE, Nodes, TreeParams, make_record_dtype

# A node of n rows gets at least (bin factor) * √n bins per feature. With fewer bins the bounds are loose.
# More bins cost time and cache, so the features of a block that have merged bins divide _BLOCK_BIN_FACTOR.
_MIN_BIN_FACTOR = 2.1
_MAX_BIN_FACTOR = 4.8
_BLOCK_BIN_FACTOR = 29.0
# A node's rows occupy only a part of the bins of the features that led to it, and of those that correlate
# with them. So in a table of N rows its bin factor is multiplied by the fourth root of N / n, up to this.
_MAX_CONCENTRATION = 3.5
# Random thresholds are bin edges, so their bin factor depends on nothing that the layout affects.
_RANDOM_BIN_FACTOR = 3.5
# With fewer rows per bin, building a histogram is faster than loading the parent's.
_MIN_ROWS_PER_BIN_TO_SUBTRACT = 2.0

# A task builds the histogram of one node, and may subtract it from its parent's to get its sibling's.
TASK = make_record_dtype(
    node=int,
    sibling=int,  # NONE if there is no subtraction
    resolution=int,  # at which the histogram is built, which is the sibling's if there is one
    parent_resolution=int,
    is_searched=int,  # whether the node can be split; if not, its histogram is built only to be subtracted
    row_start=int,  # the range of the node's in-bag rows in GrowingTree.rows
    row_stop=int,
)
Tasks = Annotated[Array, ArraySpec([TASK])]


class HistogramCache(NamedTuple):
    """Memory for the histograms from which children may subtract. Once it is full, no more are stored."""

    words: Ints
    used_word_count: Ints  # one element, which only the worker that plans needs
    # The other arrays are indexed by resolution.
    node_word_counts: Ints  # equal on all teams that sum histograms, so that they make the same plan
    max_row_counts: Ints  # a larger node needs a finer resolution; there is no entry for the finest
    min_cached_row_counts: Ints  # from this size on, a histogram is worth caching or getting by subtraction


def compute_max_row_counts(
    layout: HistogramLayout, mixed_columns_per_block: float, row_count: int, has_random_thresholds: bool
) -> Array:
    """Return the size of the largest node that each resolution but the finest has enough bins for.

    `mixed_columns_per_block` is the mean number of columns in a block whose bins can be merged, and
    `row_count` the number of training rows of all teams.
    """
    bin_counts = COARSEST_BIN_COUNT << np.arange(len(layout.offsets) - 1)
    if has_random_thresholds:
        return ((bin_counts / _RANDOM_BIN_FACTOR) ** 2).astype(np.int64)
    bin_factor = _BLOCK_BIN_FACTOR / max(mixed_columns_per_block, 1)
    max_roots = bin_counts / min(max(bin_factor, _MIN_BIN_FACTOR), _MAX_BIN_FACTOR)
    # Teams must agree on the result, so it uses no operation whose rounding depends on the processor.
    max_squares = max_roots * max_roots
    return np.maximum(max_squares * max_squares / row_count, max_squares / _MAX_CONCENTRATION**2).astype(
        np.int64
    )


def make_histogram_cache(
    words: Array, layout: HistogramLayout, owner_offsets: Array, max_row_counts: Array
) -> HistogramCache:
    """Return an empty cache in the buffer `words`, with the row count limits of each resolution.

    Team t caches the columns at the positions from `owner_offsets[t]` to `owner_offsets[t + 1]`.
    `max_row_counts` is from `compute_max_row_counts`.
    """
    node_word_counts = np.diff(layout.offsets[:, owner_offsets]).max(axis=1)
    column_count = max(layout.bin_counts.shape[1], 1)
    min_cached_row_counts = _MIN_ROWS_PER_BIN_TO_SUBTRACT * layout.bin_counts.sum(axis=1) / column_count
    return HistogramCache(
        words=words,
        used_word_count=np.zeros(1, np.int64),
        node_word_counts=node_word_counts,
        max_row_counts=max_row_counts,
        min_cached_row_counts=min_cached_row_counts.astype(np.int64),
    )


@inlined
def _select_resolution(node: Any, cache: HistogramCache) -> int:
    """Return the coarsest resolution that has enough bins for the row count of `node`."""
    resolution = 0
    while resolution < cache.max_row_counts.size and node.row_count > cache.max_row_counts[resolution]:
        resolution += 1
    return resolution


@inlined
def _is_worth_caching(node: Any, cache: HistogramCache) -> bool:
    """Return whether `node` has so many rows that its histogram is worth caching or subtracting for."""
    return node.row_count >= cache.min_cached_row_counts[_select_resolution(node, cache)]


@helper
def _initialize_task(
    task: Any,
    nodes: Nodes,
    spans: Ints3D,
    node_index: int,
    resolution: int,
    may_cache: bool,
    cache: HistogramCache,
) -> None:
    """Set `task` to build one node's histogram at `resolution`, without a subtraction.

    Also set the node's resolution, and reserve a cache entry for it if `may_cache` and if it is worth one.
    """
    task.node = node_index
    task.sibling = NONE
    task.resolution = resolution
    task.is_searched = True
    task.row_start = spans[node_index, IN_BAG, 0]
    task.row_stop = spans[node_index, IN_BAG, 1]
    node = nodes[node_index]
    node.resolution = _select_resolution(node, cache)
    node.cache_resolution = node.resolution
    entry_stop = cache.used_word_count[0] + cache.node_word_counts[node.resolution]
    if may_cache and _is_worth_caching(node, cache) and entry_stop <= cache.words.size:
        node.cache_offset = cache.used_word_count[0]
        cache.used_word_count[0] = entry_stop


@helper
def plan_tasks(
    nodes: Nodes,
    spans: Ints3D,
    start_node: int,
    stop_node: int,
    params: TreeParams,
    cache: HistogramCache,
    tasks: Tasks,
) -> int:
    """Write the histogram tasks for a range of nodes to `tasks`, and return their number.

    The range holds the root, or pairs of siblings. The root empties `cache`.
    """
    task_count = 0
    if start_node == 0:
        cache.used_word_count[0] = 0
    for left in range(start_node, stop_node, 2):
        smaller_index, larger_index = order_siblings_by_size(nodes, left)
        parent = nodes[max(nodes[left].parent, 0)]
        larger = nodes[larger_index]
        may_cache = larger.depth + 1 < params.max_depth
        if (
            left
            and parent.cache_offset != NONE
            and can_split(larger, params)
            and _is_worth_caching(larger, cache)
        ):
            task = tasks[task_count]
            is_searched = can_split(nodes[smaller_index], params)
            resolution = _select_resolution(larger, cache)
            _initialize_task(task, nodes, spans, smaller_index, resolution, may_cache and is_searched, cache)
            task.sibling = larger_index
            task.parent_resolution = parent.resolution
            task.is_searched = is_searched
            # The subtraction is in place, so the larger child inherits the parent's cache entry.
            larger.cache_offset = parent.cache_offset
            larger.cache_resolution = parent.cache_resolution
            larger.resolution = task.resolution
            task_count += 1
            continue
        for node_index in range(left, max(smaller_index, larger_index) + 1):
            if can_split(nodes[node_index], params):
                resolution = _select_resolution(nodes[node_index], cache)
                _initialize_task(tasks[task_count], nodes, spans, node_index, resolution, may_cache, cache)
                task_count += 1
    return task_count
