"""Get the histogram of a work unit. There is one function for each source in histogram/schedule.py."""

from typing import NamedTuple

from numba import uint64

from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Ints, Ints2D, Ints3D
from mpigbdt.dataset.blocks import MAX_BUNDLE_CODES
from mpigbdt.tree.histogram.build import BuildBuffers, build_histogram
from mpigbdt.tree.histogram.layout import CACHE_LINE_WORDS
from mpigbdt.tree.histogram.plan import Tasks
from mpigbdt.tree.histogram.schedule import UNIT_LENGTH, find_first_worker
from mpigbdt.tree.records import NONE, UNLIMITED
from mpigbdt.tree.split.context import NodeBatch, SplitContext

# From this many bins per row on, visiting a node's rows costs less than clearing and scanning all bins.
_PARTIAL_BINS_PER_ROW = 8


class WorkUnit(NamedTuple):
    """One worker's part of a unit, which is one task in one block of columns."""

    unit_index: int
    task_index: int
    start_position: int  # the block's first column
    part_start: int  # from 0 to UNIT_LENGTH
    part_stop: int


class UnitHistogram(NamedTuple):
    """The histogram of a unit. A column starts at `words[origin + layout.offsets[resolution, position]]`."""

    words: Ints
    origin: int
    resolution: int
    min_partial_bins: int  # as in `build_histogram`


@inlined
def build_from_rows(
    unit: WorkUnit, batch: NodeBatch, context: SplitContext, worker_parts: Ints2D, buffers: BuildBuffers
) -> UnitHistogram:
    """Build and return the histogram of this worker's part of the rows of `unit`.

    A part of a divided unit is written to `worker_parts` [whether the part starts its unit, word].
    """
    task = batch.tasks[unit.task_index]
    row_count = task.row_stop - task.row_start
    is_undivided = unit.part_stop - unit.part_start == UNIT_LENGTH
    min_partial_bins = UNLIMITED
    if (
        is_undivided
        and not context.divides_rows
        and task.sibling == NONE
        and batch.nodes[task.node].cache_offset == NONE
    ):
        # Nothing is summed with this histogram or subtracted from it, so empty bins need no value.
        min_partial_bins = max(_PARTIAL_BINS_PER_ROW * row_count, MAX_BUNDLE_CODES + 1)
    row_start = task.row_start + row_count * unit.part_start // UNIT_LENGTH
    row_stop = task.row_start + row_count * unit.part_stop // UNIT_LENGTH
    words = buffers.histogram if is_undivided else worker_parts[int(unit.part_start == 0)]
    layout = context.layout
    build_histogram(
        words,
        buffers,
        layout,
        task.resolution,
        context.blocks,
        unit.start_position,
        batch.rows[row_start:row_stop],
        batch.gradient_pairs,
        context.bins.is_categorical,
        min_partial_bins,
    )
    origin = -layout.offsets[task.resolution, unit.start_position]
    return UnitHistogram(words, origin, task.resolution, min_partial_bins)


@inlined
def get_from_parts(
    unit: WorkUnit, resolution: int, offsets: Ints, build_boundaries: Ints, histogram_parts: Ints3D
) -> UnitHistogram:
    """Return the histogram of a divided `unit`, which `sum_histogram_parts` has left in its first part.

    `offsets` [position] is the layout at `resolution`, and `build_boundaries` the division of FROM_ROWS.
    """
    words = histogram_parts[find_first_worker(build_boundaries, unit.unit_index), 1]
    return UnitHistogram(words, -offsets[unit.start_position], resolution, UNLIMITED)


@inlined
def get_from_teams(unit: WorkUnit, resolution: int, task_origins: Ints, team_sums: Ints) -> UnitHistogram:
    """Return the histogram of `unit`, summed over all teams. `task_origins` [task] is for this team."""
    return UnitHistogram(team_sums, task_origins[unit.task_index], resolution, UNLIMITED)


@inlined
def get_from_refined(unit: WorkUnit, resolution: int, fine_histograms: Ints2D) -> UnitHistogram:
    """Return the refined histogram of `unit`, whose node has `resolution`. Only refined columns are valid."""
    return UnitHistogram(fine_histograms[unit.task_index], 0, resolution, UNLIMITED)


@helper
def sum_histogram_parts(
    worker_index: int,
    tasks: Tasks,
    layout_offsets: Ints2D,
    block_offsets: Ints,
    build_boundaries: Ints,
    histogram_parts: Ints3D,
) -> None:
    """Add the other parts of each divided unit to its first part, in this worker's slice of the words.

    `build_boundaries` is the division of FROM_ROWS. The caller synchronizes the workers before and after.
    """
    worker_count = len(histogram_parts)
    for builder_index in range(worker_count):
        unit, part_start = divmod(build_boundaries[builder_index], UNIT_LENGTH)
        if part_start and build_boundaries[builder_index] < build_boundaries[builder_index + 1]:
            block, task_index = divmod(unit, tasks.size)
            offsets = layout_offsets[tasks[task_index].resolution]
            word_count = offsets[block_offsets[block + 1]] - offsets[block_offsets[block]]
            line_count = word_count // CACHE_LINE_WORDS
            total = histogram_parts[find_first_worker(build_boundaries, unit), 1]
            part = histogram_parts[builder_index, 0]
            start = line_count * worker_index // worker_count * CACHE_LINE_WORDS
            stop = line_count * (worker_index + 1) // worker_count * CACHE_LINE_WORDS
            for index in range(uint64(start), uint64(stop)):
                total[index] += part[index]
