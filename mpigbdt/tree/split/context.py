"""The arguments and buffers of the search among the dense columns."""

from typing import NamedTuple

from mpigbdt.compiled.types import Bools2D, Bytes, Ints, Ints2D, Ints3D, UInt32s
from mpigbdt.dataset.blocks import Blocks
from mpigbdt.dataset.dense import Bins
from mpigbdt.tree.histogram.build import BuildBuffers
from mpigbdt.tree.histogram.layout import HistogramLayout
from mpigbdt.tree.histogram.plan import HistogramCache, Tasks
from mpigbdt.tree.records import Nodes, Splits
from mpigbdt.tree.row_bitmap import SideTable
from mpigbdt.tree.sampling import FeatureSample
from mpigbdt.tree.split.candidates import Candidates
from mpigbdt.tree.split.categorical import CategoryBuffers
from mpigbdt.tree.split.screen import ScreenBuffers


class SplitContext(NamedTuple):
    """The columns that a tree may use, and their distribution over the teams."""

    feature_indices: Ints  # [column]: its index in the schema
    directions: Ints  # [column]: its monotone constraint
    sample: FeatureSample
    bins: Bins
    blocks: Blocks
    layout: HistogramLayout
    cache: HistogramCache
    divides_rows: bool
    sends_coarse: bool  # whether the teams sum coarse bins first, as described in coarse.py
    owner_index: int  # this team's index in `owner_offsets`
    owner_offsets: Ints  # team t searches the column positions from owner_offsets[t] to the next
    block_offsets: Ints  # the column positions at which the blocks start and stop
    owned_block_offsets: Ints  # `block_offsets`, clipped to the columns that this team searches


class BatchSchedule(NamedTuple):
    """The assignment of a batch's work to the workers, and the histograms that pass between them."""

    boundaries: Ints2D  # [source up to FROM_TEAMS, worker], as in histogram/schedule.py
    histogram_parts: Ints3D  # [worker, whether the part starts its unit, word]
    histogram_offsets: Ints2D  # [owner, task] in `team_sums`, from `compute_histogram_offsets`
    team_sums: Ints  # the buffer of histograms that the teams sum
    coarse_tasks: Tasks  # [batch index], if teams send coarse bins
    fine_histograms: Ints2D  # [batch index, word]: this team's local sums, and later the refined histograms
    is_refined: Bools2D  # [batch index, column position]


class NodeBatch(NamedTuple):
    """The consecutive nodes that are searched together. A node's batch index counts from `start_node`."""

    start_node: int
    tasks: Tasks
    nodes: Nodes  # this and the next two are those of the whole GrowingTree
    rows: UInt32s
    gradient_pairs: Ints


class SplitResults(NamedTuple):
    """The results of one worker for the nodes of a batch."""

    splits: Splits  # [batch index]
    category_bitmaps: Ints2D  # [batch index, word]: the codes that go left, if the split is categorical
    candidates: Candidates


class ThreadBuffers(NamedTuple):
    """One thread's scratch memory."""

    build: BuildBuffers
    categories: CategoryBuffers
    screen: ScreenBuffers
    side_table: SideTable  # [code], for one split
    row_marks: Bytes  # a byte for each row, if there are sparse columns; all zero between uses
