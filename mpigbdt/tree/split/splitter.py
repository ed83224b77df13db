"""Find each new node's best split among the dense features, and merge the splits of several searches.

A block's histogram is built, subtracted and searched in one step, while it is in the processor's cache.
"""

from typing import NamedTuple

from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Ints, Ints2D, Ints3D
from mpigbdt.tree.gain import is_better_split
from mpigbdt.tree.histogram.layout import (
    FeatureHistogram,
    HistogramLayout,
    coarsen_histogram,
    compute_prefix_sums,
    copy_words,
    subtract_histogram,
)
from mpigbdt.tree.histogram.schedule import (
    FROM_PARTS,
    FROM_REFINED,
    FROM_ROWS,
    FROM_TEAMS,
    UNIT_LENGTH,
    find_column_boundary,
    get_unit_range,
    is_unit_divided,
)
from mpigbdt.tree.records import NO_FEATURE, NONE, Splits, Splits2D, TreeParams
from mpigbdt.tree.sampling import is_column_usable
from mpigbdt.tree.split.categorical import find_categorical_split, mark_occupied_codes
from mpigbdt.tree.split.context import BatchSchedule, NodeBatch, SplitContext, SplitResults, ThreadBuffers
from mpigbdt.tree.split.numeric import search_numeric_histogram
from mpigbdt.tree.split.sources import (
    WorkUnit,
    build_from_rows,
    get_from_parts,
    get_from_refined,
    get_from_teams,
)


class _TaskColumn(NamedTuple):
    """One column of one task's histogram."""

    task_index: int
    position: int
    owner_index: int  # the team that searches the column
    words: Ints
    min_partial_bins: int  # as in `build_histogram`
    is_team_sum: bool  # whether the teams have summed it
    is_coarse: bool  # whether it is the sum of their coarse bins


@helper
def find_dense_splits(
    source: int,
    worker_index: int,
    batch: NodeBatch,
    context: SplitContext,
    schedule: BatchSchedule,
    params: TreeParams,
    buffers: ThreadBuffers,
    results: SplitResults,
    candidate_count: int,
) -> int:
    """Get this worker's histograms from `source`, and search those that are complete into `results`.

    A histogram that lacks rows of other workers or teams is left in `schedule` for a later source.
    `candidate_count` is the length of `results.candidates`, or NONE after an overflow. Return its new value.
    """
    layout = context.layout
    tasks = batch.tasks
    is_team_sum = source >= FROM_TEAMS
    is_coarse = context.sends_coarse and source == FROM_TEAMS
    is_sent_unchanged = context.divides_rows and not context.sends_coarse and not is_team_sum
    boundaries = schedule.boundaries[min(source, FROM_TEAMS)]
    build_boundaries = schedule.boundaries[FROM_ROWS]
    block_offsets = context.owned_block_offsets if is_team_sum else context.block_offsets
    first_unit = boundaries[worker_index] // UNIT_LENGTH
    for unit_index in range(first_unit, -(-boundaries[worker_index + 1] // UNIT_LENGTH)):
        part_start, part_stop = get_unit_range(boundaries, worker_index, unit_index)
        if part_start >= part_stop:
            continue
        block, task_index = divmod(unit_index, tasks.size)
        task = tasks[task_index]
        block_start = block_offsets[block]
        block_stop = block_offsets[block + 1]
        offsets = layout.offsets[task.resolution]
        unit = WorkUnit(unit_index, task_index, block_start, part_start, part_stop)
        if source == FROM_ROWS:
            histogram = build_from_rows(
                unit, batch, context, schedule.histogram_parts[worker_index], buffers.build
            )
            if part_stop - part_start != UNIT_LENGTH:
                continue
        elif source == FROM_PARTS:
            if not is_unit_divided(build_boundaries, unit_index):
                continue
            histogram = get_from_parts(
                unit, task.resolution, offsets, build_boundaries, schedule.histogram_parts
            )
        elif source == FROM_TEAMS:
            task_origins = schedule.histogram_offsets[context.owner_index]
            histogram = get_from_teams(unit, task.resolution, task_origins, schedule.team_sums)
        else:
            histogram = get_from_refined(unit, batch.nodes[task.node].resolution, schedule.fine_histograms)

        owner_index = 0
        start_position = find_column_boundary(part_start, offsets, block_start, block_stop)
        stop_position = find_column_boundary(part_stop, offsets, block_start, block_stop)
        for position in range(start_position, stop_position):
            if source == FROM_REFINED and not schedule.is_refined[task_index, position]:
                continue
            words = histogram.words[histogram.origin + layout.offsets[histogram.resolution, position] :]
            while context.owner_offsets[owner_index + 1] <= position:
                owner_index += 1
            if is_sent_unchanged:
                send_offset = schedule.histogram_offsets[owner_index, task_index] + offsets[position]
                copy_words(
                    words, 0, schedule.team_sums, send_offset, offsets[position + 1] - offsets[position]
                )
                continue
            capacity = results.candidates.size
            max_new_count = 2 * layout.bin_counts[-1, position]  # for two siblings
            if capacity and (candidate_count == NONE or candidate_count + max_new_count > capacity):
                candidate_count = NONE
                continue
            task_column = _TaskColumn(
                task_index, position, owner_index, words, histogram.min_partial_bins, is_team_sum, is_coarse
            )
            candidate_count = _search_column(
                task_column, batch, context, schedule, params, buffers, results, candidate_count
            )
    return candidate_count


@inlined
def _search_column(
    task_column: _TaskColumn,
    batch: NodeBatch,
    context: SplitContext,
    schedule: BatchSchedule,
    params: TreeParams,
    buffers: ThreadBuffers,
    results: SplitResults,
    candidate_count: int,
) -> int:
    """Search one column for a task's node and its sibling, and store their histograms in the cache.

    If the teams send coarse bins, a local histogram is staged for its owner instead of being searched.
    Return `candidate_count` plus the number of candidates that were appended to `results`.
    """
    layout = context.layout
    bins = context.bins
    position = task_column.position
    built_words = task_column.words
    column = context.blocks.columns[position]
    task = batch.tasks[task_column.task_index]
    # Teams that send coarse bins have already computed prefix sums, subtracted and cached before sending.
    is_prepared = context.sends_coarse and task_column.is_team_sum
    first_cached_position = 0 if context.sends_coarse else context.owned_block_offsets[0]
    node = batch.nodes[task.node]
    is_needed_for_subtraction = task.sibling != NONE or node.cache_offset != NONE
    if not (
        is_needed_for_subtraction
        or is_column_usable(context.sample, task.node - batch.start_node, node.random_key, column)
    ):
        return candidate_count
    if not (is_prepared or bins.is_categorical[column]):
        compute_prefix_sums(built_words, layout.bin_counts[task.resolution, position], layout.lane_count)
    # The sibling comes first, since its subtraction needs the built histogram before that is coarsened.
    for is_sibling in range(int(task.sibling != NONE), -task.is_searched, -1):
        node_index = task.sibling if is_sibling else task.node
        node = batch.nodes[node_index]
        batch_index = node_index - batch.start_node
        words = built_words
        resolution = task.resolution if task_column.is_coarse else node.resolution
        bin_count = layout.bin_counts[resolution, position]
        shift = layout.shifts[resolution, position]
        if not is_prepared:
            if node.cache_offset != NONE:
                cache_offsets = layout.offsets[node.cache_resolution]
                column_offset = cache_offsets[position] - cache_offsets[first_cached_position]
                words = context.cache.words[node.cache_offset + column_offset :]
            fine_words = words if is_sibling else built_words
            fine_resolution = task.parent_resolution if is_sibling else task.resolution
            extra_shift = shift - layout.shifts[fine_resolution, position]
            coarsen_histogram(fine_words, words, bin_count, layout.lane_count, extra_shift)
        if is_sibling:
            subtract_histogram(words, built_words, bin_count * layout.lane_count)
        if not is_column_usable(context.sample, batch_index, node.random_key, column):
            continue
        if context.sends_coarse and not is_prepared:
            is_mixed = bins.has_mixed_bins[column]
            _stage_coarse_histogram(
                words, resolution, batch_index, position, task_column.owner_index, is_mixed, layout, schedule
            )
            continue

        histogram = FeatureHistogram(
            context.feature_indices[column],
            column,
            words,
            bin_count,
            layout.lane_count,
            shift,
            params.count_shift,
            params.count_mask,
            context.directions[column],
            task_column.is_coarse,
        )
        best_split = results.splits[batch_index]
        if not bins.is_categorical[column]:
            candidates = results.candidates[candidate_count:]
            candidate_count += search_numeric_histogram(
                histogram, bins, node, batch_index, params, buffers.screen, best_split, candidates
            )
            continue
        is_partial = bin_count >= task_column.min_partial_bins
        occupied_bitmap = buffers.categories.occupied_bitmap[: (bin_count + 63) // 64 if is_partial else 0]
        if occupied_bitmap.size:
            mark_occupied_codes(
                context.blocks, position, batch.rows[task.row_start : task.row_stop], occupied_bitmap
            )
        if find_categorical_split(
            histogram,
            occupied_bitmap,
            bins.min_category_rows[column],
            node,
            params,
            buffers.categories,
            best_split,
            results.category_bitmaps[batch_index],
        ):
            best_split.column = column
    return candidate_count


@helper
def _stage_coarse_histogram(
    words: Ints,
    resolution: int,
    batch_index: int,
    position: int,
    owner_index: int,
    is_mixed: bool,
    layout: HistogramLayout,
    schedule: BatchSchedule,
) -> None:
    """Write the coarse bins of one column's prefix sums `words` to the buffer that the teams sum.

    If the column `is_mixed`, also store its fine bins, at `resolution`, since its owner may request them.
    """
    coarse_resolution = schedule.coarse_tasks[batch_index].resolution
    send_offset = (
        schedule.histogram_offsets[owner_index, batch_index] + layout.offsets[coarse_resolution, position]
    )
    coarse_bin_count = layout.bin_counts[coarse_resolution, position]
    extra_shift = layout.shifts[coarse_resolution, position] - layout.shifts[resolution, position]
    coarsen_histogram(
        words, schedule.team_sums[send_offset:], coarse_bin_count, layout.lane_count, extra_shift
    )
    if is_mixed:
        word_count = layout.bin_counts[resolution, position] * layout.lane_count
        copy_words(
            words, 0, schedule.fine_histograms[batch_index], layout.offsets[resolution, position], word_count
        )


@helper
def clear_splits(splits: Splits, reference_splits: Splits) -> None:
    """Reset `splits` to have no feature, and the scores of `reference_splits` as the minimum to reach."""
    for index in range(reference_splits.size):
        splits[index].score = reference_splits[index].score
        splits[index].feature = NO_FEATURE


@helper
def merge_best_splits(
    splits: Splits, category_bitmaps: Ints2D, other_splits: Splits2D, other_bitmaps: Ints3D
) -> None:
    """Replace each of `splits` [node] by the best of `other_splits` [search, node], if that is better.

    `category_bitmaps` [node, word] is updated from `other_bitmaps` [search, node, word] with it.
    """
    for search_index in range(len(other_splits)):
        for index in range(splits.size):
            other = other_splits[search_index, index]
            if other.feature != NO_FEATURE and is_better_split(
                other.score, other.feature, other.value_below, other.missing_left, splits[index]
            ):
                splits[index] = other
                for word_index in range(other_bitmaps.shape[2]):
                    category_bitmaps[index, word_index] = other_bitmaps[search_index, index, word_index]
