"""The state that the workers of the compiled loop share, and their requests for collectives between teams."""

from threading import BrokenBarrierError
from typing import NamedTuple

from mpigbdt.compiled.intrinsics import call_function_pointer
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Ints, Ints3D
from mpigbdt.tree.best_first import LeafQueue
from mpigbdt.tree.histogram.plan import Tasks
from mpigbdt.tree.partition import PartitionBuffers
from mpigbdt.tree.records import Splits2D
from mpigbdt.tree.row_labels import RowLabels
from mpigbdt.tree.split.candidates import Candidates, Candidates2D
from mpigbdt.tree.split.context import BatchSchedule

# These are the kinds of collective that the loop requests. collectives.py has a handler for each.
(
    SUM_HISTOGRAMS,
    REDUCE_BEST_SCORES,
    REFINE_HISTOGRAMS,
    SEARCH_CANDIDATES,
    REDUCE_BEST_SPLITS,
    REDUCE_LEFT_BITMAP,
    SUM_LEFT_COUNTS,
) = range(7)

# These are the words of RankContext.request.
_REQUEST_KIND, _REQUEST_START, _REQUEST_STOP, _REQUEST_COUNT, REQUEST_COMPLETED = range(
    REQUEST_WORD_COUNT := 5
)

# Each flag marks a buffer that was too small. The tree is then grown again with a larger one.
NODE_OVERFLOW = 1
CATEGORY_OVERFLOW = 2
CANDIDATE_OVERFLOW = 4

# These are the words of SharedBuffers.state, which worker 0 writes. Times are in nanoseconds.
(
    OVERFLOW_FLAGS,
    EXACT_TIME,
    PARTITION_TIME,
    TASK_COUNT,
    HAS_DIVIDED_UNITS,
    SELECTED_CANDIDATE_COUNT,
    PARENT_COUNT,
    LONG_SPAN_COUNT,
    CHUNK_COUNT,
) = range(STATE_WORD_COUNT := 9)


class SharedBuffers(NamedTuple):
    """The memory that a team's workers share. Nodes are searched in batches of at most `tasks.size`."""

    state: Ints
    tasks: Tasks
    schedule: BatchSchedule
    splits: Splits2D  # [worker, batch index]
    category_bitmaps: Ints3D  # [worker, batch index, word]: the codes that go left
    candidates: Candidates2D  # [worker, candidate]
    candidate_counts: Ints  # [worker]
    selected_candidates: Candidates  # of all workers; empty if no bin has several values
    row_labels: RowLabels  # likewise empty
    parents: Ints  # the nodes that are being split; scratch memory before they are selected
    partition: PartitionBuffers
    queue: LeafQueue


class RankContext(NamedTuple):
    """The state that the threads of one rank have in common."""

    thread_count: int
    callback_address: int  # of the function that handles a request, or 0 if there is only one team
    request: Ints


@helper
def _invoke_callback(rank: RankContext, kind: int, start_node: int, stop_node: int, item_count: int) -> None:
    """Pass a request to the Python handler, and raise BrokenBarrierError if it does not complete."""
    request = rank.request
    request[_REQUEST_KIND] = kind
    request[_REQUEST_START] = start_node
    request[_REQUEST_STOP] = stop_node
    request[_REQUEST_COUNT] = item_count
    request[REQUEST_COMPLETED] = False
    call_function_pointer(rank.callback_address)
    if not request[REQUEST_COMPLETED]:
        raise BrokenBarrierError


@inlined
def request_collective(
    rank: RankContext, kind: int, start_node: int, stop_node: int, item_count: int
) -> None:
    """Run the collective `kind` for a batch of nodes, and wait for it. With only one team, do nothing.

    `item_count` is the number of candidates, words or parents, for the kinds that need one.
    """
    if rank.callback_address:
        _invoke_callback(rank, kind, start_node, stop_node, item_count)
