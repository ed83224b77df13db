"""The exact method in the rows layout: teams sum coarse bins first, and fine bins only inside candidates.

Each team subtracts and stores its local fine histograms. A column's owner searches the sum of the coarse
histograms, and requests the fine bins inside each candidate bin. It then searches a refined histogram, in
which every other coarse bin has all its rows in its last fine bin. No split in those can be the best, so the
result is exact.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpigbdt.compiled.kernel import helper, kernel
from mpigbdt.compiled.types import Array, Ints, Ints2D
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.tree.gain import can_split
from mpigbdt.tree.histogram.layout import HistogramLayout, copy_words
from mpigbdt.tree.histogram.plan import Tasks
from mpigbdt.tree.records import NO_FEATURE, NONE, Nodes, TreeParams
from mpigbdt.tree.split.context import BatchSchedule, SplitContext

_COARSENING_LEVELS = 3  # the difference between the fine and the coarse resolution
_INNER_BIN_COUNT = 2**_COARSENING_LEVELS - 1  # the number of fine prefix sums inside a coarse bin


@helper
def plan_coarse_tasks(nodes: Nodes, start_node: int, params: TreeParams, tasks: Tasks) -> None:
    """Fill `tasks` with a task at the coarse resolution for each node from `start_node` on."""
    for batch_index in range(tasks.size):
        task = tasks[batch_index]
        node = nodes[start_node + batch_index]
        task.node = start_node + batch_index
        task.sibling = NONE
        task.is_searched = can_split(node, params)
        task.resolution = max(node.resolution - _COARSENING_LEVELS, 0) * task.is_searched
        task.row_start = 0
        task.row_stop = 0


def refine_histograms(
    candidates: Array, nodes: Array, context: SplitContext, schedule: BatchSchedule, leader_comm: Communicator
) -> None:
    """Write the refined histograms of this team's coarse `candidates` to `schedule.fine_histograms`.

    `nodes` are those of the batch. This is collective over `leader_comm`.
    """
    layout = context.layout
    batch_indices = np.ascontiguousarray(candidates["batch_index"])
    resolutions = nodes["resolution"][batch_indices]
    positions = context.blocks.columns.searchsorted(candidates["column"])
    first_bins = ((candidates["start_code"] - 1) >> layout.shifts[resolutions, positions]) + 1
    node_offsets = batch_indices * schedule.fine_histograms.shape[1]
    word_offsets = node_offsets + layout.offsets[resolutions, positions] + layout.lane_count * first_bins
    inner_word_count = layout.lane_count * _INNER_BIN_COUNT
    requested_offsets, request_counts = leader_comm.allgatherv(word_offsets)
    windows = sliding_window_view(schedule.fine_histograms.reshape(-1), inner_word_count)
    local_sums = windows[requested_offsets]
    inner_sums = leader_comm.reduce_scatter(local_sums.reshape(-1), request_counts * inner_word_count)
    inner_sums = inner_sums.reshape(-1, inner_word_count)
    schedule.is_refined[: len(nodes)] = False
    _expand_coarse_bins(
        batch_indices, positions, resolutions, first_bins, inner_sums, layout, schedule, leader_comm.rank
    )


def reset_coarse_splits(splits: Array, best_scores: Array, context: SplitContext) -> None:
    """Prepare this team's `splits` at coarse bin edges for the search of the refined histograms.

    Afterwards, only a split that reaches `best_scores`, the maximum over all teams, can replace one of them.
    That includes the same edge among the fine bins.
    """
    splits["feature"][splits["score"] < best_scores] = NO_FEATURE
    splits["score"] = best_scores
    is_mixed = context.bins.has_mixed_bins[splits["column"]]
    splits["value_below"][is_mixed & (splits["code_below"] > 0)] = np.inf


@kernel
def _expand_coarse_bins(
    batch_indices: Ints,
    positions: Ints,
    resolutions: Ints,
    first_bins: Ints,
    inner_sums: Ints2D,
    layout: HistogramLayout,
    schedule: BatchSchedule,
    owner_index: int,
) -> None:
    """Expand the summed coarse bins of each candidate's column to fine bins, and insert its `inner_sums`.

    The first five arrays are indexed by candidate, and give its node, its column, the node's fine resolution,
    its first fine bin, and the fine prefix sums inside it.
    """
    lane_count = layout.lane_count
    for index in range(batch_indices.size):
        batch_index = batch_indices[index]
        position = positions[index]
        resolution = resolutions[index]
        coarse_resolution = schedule.coarse_tasks[batch_index].resolution
        fine_words = schedule.fine_histograms[batch_index]
        shift = layout.shifts[coarse_resolution, position] - layout.shifts[resolution, position]
        offset = layout.offsets[resolution, position]
        if not schedule.is_refined[batch_index, position]:
            schedule.is_refined[batch_index, position] = True
            origin = schedule.histogram_offsets[owner_index, batch_index]
            coarse_words = schedule.team_sums[origin + layout.offsets[coarse_resolution, position] :]
            for bin_index in range(layout.bin_counts[resolution, position]):
                source_offset = lane_count * (bin_index >> shift)
                copy_words(
                    coarse_words, source_offset, fine_words, offset + lane_count * bin_index, lane_count
                )
        inner_offset = offset + lane_count * first_bins[index]
        copy_words(inner_sums[index], 0, fine_words, inner_offset, lane_count * ((1 << shift) - 1))
