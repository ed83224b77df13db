"""Label each in-bag row with its node, so that a node's rows can be filtered from a presorted column.

The larger of two siblings inherits its parent's label, so only the rows of the smaller one are visited. All
other rows have NO_LABEL, and so do the nodes of a huge tree that come after MAX_LABEL.
"""

from typing import Annotated

import numpy as np
from numba import uint64

from mpigbdt.compiled.kernel import helper
from mpigbdt.compiled.types import Array, ArraySpec
from mpigbdt.parallel.barrier import Worker
from mpigbdt.tree.gain import can_split
from mpigbdt.tree.nodes import order_siblings_by_size
from mpigbdt.tree.records import IN_BAG, NO_LABEL, OUT_OF_BAG, GrowingTree, TreeParams

RowLabels = Annotated[Array, ArraySpec([np.uint16])]  # [training row]


@helper
def label_rows(
    worker: Worker, tree: GrowingTree, start_node: int, stop_node: int, params: TreeParams, labels: RowLabels
) -> None:
    """Update `labels` for this worker's fraction of the rows of a range of new nodes.

    The range holds the root, or pairs of siblings.
    """
    for left in range(start_node, stop_node, 2):
        smaller, larger = order_siblings_by_size(tree.nodes, left)
        if not (can_split(tree.nodes[smaller], params) or can_split(tree.nodes[larger], params)):
            continue
        for row_kind in range(1 + (IN_BAG if left else OUT_OF_BAG)):
            label = tree.nodes[smaller].row_label if row_kind == IN_BAG else NO_LABEL
            span_start = tree.spans[smaller, row_kind, 0]
            span_size = tree.spans[smaller, row_kind, 1] - span_start
            start = span_start + span_size * worker.worker_index // worker.worker_count
            stop = span_start + span_size * (worker.worker_index + 1) // worker.worker_count
            for offset in range(uint64(start), uint64(stop)):
                labels[tree.rows[offset]] = label
