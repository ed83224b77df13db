"""Divide a batch's histograms among a team's workers by their estimated cost.

A unit is one task in one block of columns. The units are concatenated block after block, each with the length
UNIT_LENGTH, and each worker takes a range of equal cost. So a `boundary` between two workers is
`unit * UNIT_LENGTH + offset`. Most units are assigned to a single worker. A divided unit is built in parts,
from slices of its rows. All workers sum those parts, and a further step divides its columns for the search.
"""

from typing import Any

from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Ints, Ints2D
from mpigbdt.tree.histogram.layout import HistogramLayout
from mpigbdt.tree.histogram.plan import Tasks
from mpigbdt.tree.records import NONE

UNIT_LENGTH = 2**16

# A batch has a step for each source of histograms: the rows, the parts that several workers built, the sum
# over the teams, and that sum after split/coarse.py has refined it.
FROM_ROWS, FROM_PARTS, FROM_TEAMS, FROM_REFINED = range(4)

# Adding a row to a bin of two lanes costs 1. The other costs are fitted to the times of single units.
_FETCH_ROW_COST = 2
_UNIT_OVERHEAD = 3000
_SEARCH_COLUMN_COST = 300
_SEARCH_WORD_COST = 1.5
_CLEARED_WORDS_PER_COST = 3
_FOUR_LANE_FACTOR = 1.65
_CACHE_MISS_PENALTY = 0.6  # the fraction by which a row costs more if a node's rows are far apart
_HALF_MISS_STRIDE = 12  # the mean distance between a node's rows at which half of that penalty applies
# The total cost depends on the boundaries, so each pass over the units uses the total of the previous one.
_PASS_COUNT = 4


@inlined
def _estimate_unit_costs(
    source: int,
    task: Any,
    word_count: int,
    column_count: int,
    is_needed: bool,
    includes_search: bool,
    lane_count: int,
    table_row_count: int,
) -> tuple[int, int, int]:
    """Return the cost of an undivided unit, its cost if it is divided, and the overhead of dividing it.

    The unit has `column_count` columns and `word_count` histogram words. It costs nothing unless `is_needed`.
    """
    histogram_count = (task.is_searched + (task.sibling != NONE)) * includes_search
    search_cost = (
        int(_SEARCH_WORD_COST * word_count + _SEARCH_COLUMN_COST * column_count) * histogram_count + 1
    )
    if source == FROM_ROWS:
        row_count = task.row_stop - task.row_start
        miss_rate = table_row_count / (table_row_count + _HALF_MISS_STRIDE * row_count + 1)
        lane_factor = _FOUR_LANE_FACTOR if lane_count == 4 else 1
        row_cost = (column_count + _FETCH_ROW_COST) * (1 + _CACHE_MISS_PENALTY * miss_rate) * lane_factor
        build_cost = int(row_count * row_cost) + word_count // _CLEARED_WORDS_PER_COST + _UNIT_OVERHEAD
        return build_cost + search_cost, build_cost, word_count + _UNIT_OVERHEAD
    return search_cost * is_needed, search_cost * is_needed, 0


@helper
def assign_units(
    source: int,
    tasks: Tasks,
    layout: HistogramLayout,
    table_row_count: int,
    block_offsets: Ints,
    includes_search: bool,
    source_boundaries: Ints2D,
) -> None:
    """Give each worker a range of units of equal cost, in the step whose histograms come from `source`.

    Worker w gets the range from `source_boundaries[source, w]` to the next element. Block b has the column
    positions from `block_offsets[b]` to the next. `includes_search` is false if the step only builds.
    """
    boundaries = source_boundaries[source]
    total_cost = 0
    worker_count = boundaries.size - 1
    worker_index = 1
    pass_count = (_PASS_COUNT if source == FROM_ROWS else 2) * (worker_count > 1)
    for pass_index in range(pass_count):
        preceding_cost = 0
        worker_index = 1 if pass_index else worker_count  # The first pass only computes the total.
        for block in range(block_offsets.size - 1):
            start_position = block_offsets[block]
            stop_position = block_offsets[block + 1]
            for task_index in range(tasks.size):
                unit = block * tasks.size + task_index
                offsets = layout.offsets[tasks[task_index].resolution]
                is_needed = source != FROM_PARTS or is_unit_divided(source_boundaries[FROM_ROWS], unit)
                cost, divided_cost, division_overhead = _estimate_unit_costs(
                    source,
                    tasks[task_index],
                    offsets[stop_position] - offsets[start_position],
                    stop_position - start_position,
                    is_needed,
                    includes_search,
                    layout.lane_count,
                    table_row_count,
                )
                while (
                    worker_index < worker_count
                    and total_cost * worker_index // worker_count < preceding_cost + cost
                ):
                    target_cost = total_cost * worker_index // worker_count - preceding_cost
                    unit_offset = UNIT_LENGTH * (2 * target_cost > cost)  # the nearer end of the unit
                    if min(target_cost, divided_cost - target_cost) > division_overhead:
                        unit_offset = target_cost * UNIT_LENGTH // divided_cost
                        cost = divided_cost
                    boundary = unit * UNIT_LENGTH + unit_offset
                    boundaries[worker_index] = max(boundary, boundaries[worker_index - 1])
                    worker_index += 1
                preceding_cost += cost
        total_cost = preceding_cost
    for index in range(worker_index, worker_count + 1):
        boundaries[index] = (block_offsets.size - 1) * tasks.size * UNIT_LENGTH


@inlined
def find_first_worker(boundaries: Ints, unit: int) -> int:
    """Return the index of the worker whose range holds the start of `unit`."""
    worker_index = 0
    while boundaries[worker_index + 1] <= unit * UNIT_LENGTH:
        worker_index += 1
    return worker_index


@inlined
def is_unit_divided(boundaries: Ints, unit: int) -> bool:
    """Return whether `unit` is divided among several workers."""
    return boundaries[find_first_worker(boundaries, unit) + 1] < (unit + 1) * UNIT_LENGTH


@inlined
def get_unit_range(boundaries: Ints, worker_index: int, unit: int) -> tuple[int, int]:
    """Return the start and stop of a worker's part of `unit`, from 0 to UNIT_LENGTH.

    The worker has no part of the unit unless start < stop.
    """
    start = max(boundaries[worker_index] - unit * UNIT_LENGTH, 0)
    stop = min(boundaries[worker_index + 1] - unit * UNIT_LENGTH, UNIT_LENGTH)
    return start, stop


@inlined
def find_column_boundary(unit_offset: int, offsets: Ints, start_position: int, stop_position: int) -> int:
    """Return the column position that is nearest to `unit_offset / UNIT_LENGTH` of a block's words.

    The block has the columns from `start_position` to `stop_position`, at the word `offsets` [position].
    """
    word_count = offsets[stop_position] - offsets[start_position]
    target_offset = offsets[start_position] + word_count * unit_offset // UNIT_LENGTH
    position = start_position
    while position < stop_position and offsets[position] + offsets[position + 1] < 2 * target_offset:
        position += 1
    return position


@helper
def compute_histogram_offsets(
    tasks: Tasks, layout_offsets: Ints2D, owner_offsets: Ints, histogram_offsets: Ints2D
) -> None:
    """Lay out the buffer of histograms that the teams sum: by the owner of the columns, and then by task.

    Team t owns the positions from `owner_offsets[t]` to the next. Afterwards, a column of team t starts at
    `histogram_offsets[t, task] + layout_offsets[resolution, position]`, and the team's part of the buffer
    stops at `histogram_offsets[t, -1]`.
    """
    offset = 0
    for owner in range(owner_offsets.size - 1):
        for task_index in range(tasks.size):
            task = tasks[task_index]
            origin = offset - layout_offsets[task.resolution, owner_offsets[owner]]
            histogram_offsets[owner, task_index] = origin
            if task.is_searched or task.sibling != NONE:
                offset = origin + layout_offsets[task.resolution, owner_offsets[owner + 1]]
        histogram_offsets[owner, -1] = offset
