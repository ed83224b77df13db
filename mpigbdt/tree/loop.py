"""The loop over a tree's depths, as one compiled call that all workers of a team run in lockstep.

Worker 0 runs the short serial steps. For a collective between teams, the loop calls back into Python.
A batch is the range of nodes from `start_node` to `stop_node`.
"""

from numba import int64

from mpigbdt.compiled.kernel import helper, inlined, kernel_that_raises
from mpigbdt.dataset.dense import DenseColumns
from mpigbdt.parallel.barrier import Worker, get_compute_time, wait_for_team
from mpigbdt.tree.best_first import select_best_first_nodes
from mpigbdt.tree.histogram.plan import Tasks, plan_tasks
from mpigbdt.tree.histogram.schedule import (
    FROM_PARTS,
    FROM_REFINED,
    FROM_ROWS,
    FROM_TEAMS,
    UNIT_LENGTH,
    assign_units,
    compute_histogram_offsets,
)
from mpigbdt.tree.loop_state import (
    CANDIDATE_OVERFLOW,
    CATEGORY_OVERFLOW,
    CHUNK_COUNT,
    EXACT_TIME,
    HAS_DIVIDED_UNITS,
    LONG_SPAN_COUNT,
    NODE_OVERFLOW,
    OVERFLOW_FLAGS,
    PARENT_COUNT,
    PARTITION_TIME,
    REDUCE_BEST_SCORES,
    REDUCE_BEST_SPLITS,
    REDUCE_LEFT_BITMAP,
    REFINE_HISTOGRAMS,
    SEARCH_CANDIDATES,
    SELECTED_CANDIDATE_COUNT,
    SUM_HISTOGRAMS,
    SUM_LEFT_COUNTS,
    TASK_COUNT,
    RankContext,
    SharedBuffers,
    request_collective,
)
from mpigbdt.tree.nodes import initialize_children, initialize_root, select_splittable_nodes
from mpigbdt.tree.partition import assign_child_spans, divide_into_chunks, move_rows, undo_dropped_splits
from mpigbdt.tree.records import (
    IN_BAG,
    NO_FEATURE,
    NONE,
    UNLIMITED,
    GrowingTree,
    RootInput,
    Splits,
    TreeParams,
)
from mpigbdt.tree.row_bitmap import count_left_rows, mark_left_dense, mark_left_sparse
from mpigbdt.tree.row_labels import label_rows
from mpigbdt.tree.sampling import fill_usable_masks, sample_rows
from mpigbdt.tree.split.candidates import prune_candidates, select_candidates
from mpigbdt.tree.split.categorical import decode_category_bitmap
from mpigbdt.tree.split.coarse import plan_coarse_tasks
from mpigbdt.tree.split.context import BatchSchedule, NodeBatch, SplitContext, SplitResults, ThreadBuffers
from mpigbdt.tree.split.entries import RowFinder, get_candidate_range
from mpigbdt.tree.split.exact import search_candidates
from mpigbdt.tree.split.sources import sum_histogram_parts
from mpigbdt.tree.split.sparse import SparseSearch, find_sparse_splits
from mpigbdt.tree.split.splitter import clear_splits, find_dense_splits, merge_best_splits


@kernel_that_raises
def grow_tree(
    worker: Worker,
    rank: RankContext,
    root: RootInput,
    tree: GrowingTree,
    context: SplitContext,
    dense: DenseColumns,
    sparse: SparseSearch | None,
    shared: SharedBuffers,
    buffers: ThreadBuffers,
    params: TreeParams,
) -> int:
    """Grow `tree` from `root`, and return its number of nodes. All workers of all teams call this.

    The tree is incomplete if `shared.state[OVERFLOW_FLAGS]` is nonzero afterwards. Raise BrokenBarrierError
    if another worker or a collective fails.
    """
    state = shared.state
    max_batch_size = shared.tasks.size
    first_new_node = 0
    node_count = 1
    category_count = 0
    is_first_worker = worker.worker_index == 0
    thread_index = worker.worker_index % rank.thread_count
    sample_rows(worker, root, tree.rows, tree.spans, shared.partition.left_bitmap, shared.candidate_counts)
    if is_first_worker:
        state[OVERFLOW_FLAGS] = 0
        state[EXACT_TIME] = 0
        state[PARTITION_TIME] = 0
        initialize_root(tree.nodes, tree.splits, root, params)
    while True:
        for start_node in range(first_new_node, node_count, max_batch_size):
            stop_node = min(start_node + max_batch_size, node_count)
            if is_first_worker:
                _plan_batch(tree, context, shared, start_node, stop_node, params)
            wait_for_team(worker)
            tasks = shared.tasks[: state[TASK_COUNT]]
            if tasks.size:
                if shared.row_labels.size:
                    label_rows(worker, tree, start_node, stop_node, params, shared.row_labels)
                worker_splits = shared.splits[worker.worker_index]
                clear_splits(worker_splits, tree.splits[start_node:stop_node])
                if sparse is not None:
                    for part in range(thread_index, len(sparse.histograms), rank.thread_count):
                        find_sparse_splits(
                            tree,
                            sparse,
                            part,
                            start_node,
                            stop_node,
                            context.feature_indices,
                            context.directions,
                            context.sample,
                            params,
                            worker_splits,
                        )
                _search_dense_columns(
                    worker, rank, tree, context, shared, buffers, start_node, stop_node, tasks, params
                )
            wait_for_team(worker)
            if tasks.size and shared.selected_candidates.size:
                _search_inside_bins(worker, rank, tree, context, dense, shared, start_node, stop_node, params)
            if tasks.size and is_first_worker:
                bitmaps = shared.category_bitmaps
                merge_best_splits(tree.splits[start_node:stop_node], bitmaps[0], shared.splits, bitmaps)
                request_collective(rank, REDUCE_BEST_SPLITS, start_node, stop_node, 0)
                category_count = _store_categories(
                    tree, context, shared, start_node, stop_node, category_count
                )

        start_time = get_compute_time(worker)
        parent_count = _split_nodes(
            worker, rank, tree, context, dense, sparse, shared, buffers, first_new_node, node_count, params
        )
        if not parent_count:
            return node_count
        first_new_node = node_count
        node_count += 2 * parent_count
        if is_first_worker:
            state[PARTITION_TIME] += get_compute_time(worker) - start_time


@inlined
def _plan_batch(
    tree: GrowingTree,
    context: SplitContext,
    shared: SharedBuffers,
    start_node: int,
    stop_node: int,
    params: TreeParams,
) -> None:
    """Write the tasks, feature masks and schedule of a batch to `shared`. Only worker 0 calls this."""
    state = shared.state
    schedule = shared.schedule
    state[TASK_COUNT] = plan_tasks(
        tree.nodes, tree.spans, start_node, stop_node, params, context.cache, shared.tasks
    )
    state[HAS_DIVIDED_UNITS] = False
    tasks = shared.tasks[: state[TASK_COUNT]]
    if tasks.size:
        fill_usable_masks(tree.nodes, tree.splits, start_node, stop_node, context.sample)
        _schedule_step(FROM_ROWS, tasks, context, schedule)
        for boundary in schedule.boundaries[FROM_ROWS]:
            state[HAS_DIVIDED_UNITS] |= boundary % UNIT_LENGTH
        if state[HAS_DIVIDED_UNITS]:
            _schedule_step(FROM_PARTS, tasks, context, schedule)
        if context.sends_coarse:
            tasks = schedule.coarse_tasks[: stop_node - start_node]
            plan_coarse_tasks(tree.nodes, start_node, params, tasks)
        if context.divides_rows:
            _schedule_step(FROM_TEAMS, tasks, context, schedule)
            compute_histogram_offsets(
                tasks, context.layout.offsets, context.owner_offsets, schedule.histogram_offsets
            )


@inlined
def _schedule_step(source: int, tasks: Tasks, context: SplitContext, schedule: BatchSchedule) -> None:
    """Divide the work of `tasks` among the workers, for the step whose histograms come from `source`."""
    is_team_sum = source == FROM_TEAMS
    block_offsets = context.owned_block_offsets if is_team_sum else context.block_offsets
    includes_search = is_team_sum or not context.divides_rows
    row_count = context.blocks.row_count
    assign_units(
        int64(source), tasks, context.layout, row_count, block_offsets, includes_search, schedule.boundaries
    )


@inlined
def _search_dense_columns(
    worker: Worker,
    rank: RankContext,
    tree: GrowingTree,
    context: SplitContext,
    shared: SharedBuffers,
    buffers: ThreadBuffers,
    start_node: int,
    stop_node: int,
    tasks: Tasks,
    params: TreeParams,
) -> None:
    """Run a batch's steps, one for each source of histograms. All workers call this.

    Each leaves its best splits at bin edges, and its candidate bins, in its rows of the arrays in `shared`.
    """
    index = worker.worker_index
    schedule = shared.schedule
    results = SplitResults(shared.splits[index], shared.category_bitmaps[index], shared.candidates[index])
    candidate_count = 0
    # FROM_TEAMS runs only in the rows layout, and FROM_REFINED only if its teams send coarse bins.
    for source in range(FROM_TEAMS + context.divides_rows + context.sends_coarse):
        if source == FROM_PARTS and not shared.state[HAS_DIVIDED_UNITS]:
            continue
        if source != FROM_ROWS:
            wait_for_team(worker)
        if source == FROM_PARTS:
            boundaries = schedule.boundaries[FROM_ROWS]
            sum_histogram_parts(
                index,
                tasks,
                context.layout.offsets,
                context.block_offsets,
                boundaries,
                schedule.histogram_parts,
            )
            wait_for_team(worker)
        if source >= FROM_TEAMS:
            if index == 0 and source == FROM_TEAMS:
                request_collective(rank, SUM_HISTOGRAMS, 0, 0, 0)
            elif index == 0:
                _select_batch_candidates(
                    rank, tree.splits[start_node:stop_node], shared, start_node, stop_node
                )
                selected_count = shared.state[SELECTED_CANDIDATE_COUNT]
                request_collective(rank, REFINE_HISTOGRAMS, start_node, stop_node, selected_count)
            wait_for_team(worker)
        if source == FROM_TEAMS and context.sends_coarse:
            tasks = schedule.coarse_tasks[: stop_node - start_node]
        if source == FROM_REFINED:
            candidate_count = 0
            for batch_index in range(stop_node - start_node):
                results.splits[batch_index] = tree.splits[start_node + batch_index]
        batch = NodeBatch(start_node, tasks, tree.nodes, tree.rows, tree.gradient_pairs)
        candidate_count = find_dense_splits(
            source, index, batch, context, schedule, params, buffers, results, candidate_count
        )
        candidate_count = prune_candidates(results.candidates, candidate_count, results.splits)
        shared.candidate_counts[index] = candidate_count


@helper
def _select_batch_candidates(
    rank: RankContext, edge_splits: Splits, shared: SharedBuffers, start_node: int, stop_node: int
) -> None:
    """Merge the workers' splits into `edge_splits`, and select the candidates that may still be better.

    The best scores of all teams are left in `shared.splits[-1]`. Only worker 0 calls this.
    """
    state = shared.state
    score_limits = shared.splits[-1, : stop_node - start_node]
    merge_best_splits(edge_splits, shared.category_bitmaps[0], shared.splits, shared.category_bitmaps)
    clear_splits(score_limits, edge_splits)
    for candidate_count in shared.candidate_counts:
        state[OVERFLOW_FLAGS] |= CANDIDATE_OVERFLOW * (candidate_count == NONE)
    # Without the other teams' scores, a team whose columns are only noise would scan all its rows.
    request_collective(rank, REDUCE_BEST_SCORES, start_node, stop_node, 0)
    candidate_counts = shared.candidate_counts[: 0 if state[OVERFLOW_FLAGS] else shared.candidate_counts.size]
    state[SELECTED_CANDIDATE_COUNT] = select_candidates(
        shared.candidates, candidate_counts, score_limits, shared.parents, shared.selected_candidates
    )


@inlined
def _search_inside_bins(
    worker: Worker,
    rank: RankContext,
    tree: GrowingTree,
    context: SplitContext,
    dense: DenseColumns,
    shared: SharedBuffers,
    start_node: int,
    stop_node: int,
    params: TreeParams,
) -> None:
    """Search this worker's range of a batch's candidate bins into `shared.splits`. All workers call this."""
    state = shared.state
    edge_splits = tree.splits[start_node:stop_node]
    start_time = get_compute_time(worker)
    if worker.worker_index == 0:
        _select_batch_candidates(rank, edge_splits, shared, start_node, stop_node)
    wait_for_team(worker)
    candidates = shared.selected_candidates[: state[SELECTED_CANDIDATE_COUNT]]
    worker_splits = shared.splits[worker.worker_index]
    clear_splits(worker_splits, shared.splits[-1, : stop_node - start_node])
    if context.divides_rows:
        wait_for_team(worker)
        if worker.worker_index % rank.thread_count == 0:
            request_collective(rank, SEARCH_CANDIDATES, start_node, stop_node, candidates.size)
    else:
        nodes = tree.nodes[start_node:stop_node]
        spans = tree.spans[start_node:stop_node]
        finder = RowFinder(
            dense, context.bins.code_offsets, tree.rows, nodes, spans, tree.gradient_pairs, shared.row_labels
        )
        start, stop = get_candidate_range(candidates, finder, worker.worker_index, worker.worker_count)
        search_candidates(
            candidates[start:stop],
            finder,
            context.feature_indices,
            context.directions,
            params,
            edge_splits,
            worker_splits,
        )
    wait_for_team(worker)
    if worker.worker_index == 0:
        state[EXACT_TIME] += get_compute_time(worker) - start_time


@inlined
def _store_categories(
    tree: GrowingTree,
    context: SplitContext,
    shared: SharedBuffers,
    start_node: int,
    stop_node: int,
    category_count: int,
) -> int:
    """Append the left categories of a batch's categorical splits to `tree.categories`.

    `category_count` is the number of categories before. Return the number afterwards.
    """
    bins = context.bins
    for node_index in range(start_node, stop_node):
        split = tree.splits[node_index]
        split.category_start = category_count
        split.category_stop = category_count
        if (
            split.feature != NO_FEATURE
            and split.column < bins.is_categorical.size
            and bins.is_categorical[split.column]
        ):
            code_count = bins.code_offsets[split.column + 1] - bins.code_offsets[split.column]
            if category_count + code_count > tree.categories.size:
                shared.state[OVERFLOW_FLAGS] |= CATEGORY_OVERFLOW
                break
            code_bitmap = shared.category_bitmaps[0, node_index - start_node, : (code_count + 63) // 64]
            category_count += decode_category_bitmap(code_bitmap, tree.categories[category_count:])
            split.category_stop = category_count
    return category_count


@inlined
def _split_nodes(
    worker: Worker,
    rank: RankContext,
    tree: GrowingTree,
    context: SplitContext,
    dense: DenseColumns,
    sparse: SparseSearch | None,
    shared: SharedBuffers,
    buffers: ThreadBuffers,
    first_new_node: int,
    node_count: int,
    params: TreeParams,
) -> int:
    """Select the nodes to split next, create their children, and partition their rows.

    Return the number of split nodes, which is 0 if the tree is finished. All workers call this.
    """
    state = shared.state
    partition = shared.partition
    index = worker.worker_index
    worker_count = worker.worker_count
    bitmap = partition.left_bitmap
    is_bitmap_reduced = rank.callback_address and not context.divides_rows
    word_count = 0
    if index == 0:
        _select_parents(tree, shared, first_new_node, node_count, params)
        dense_column_count = context.bins.has_mixed_bins.size
        state[LONG_SPAN_COUNT], state[CHUNK_COUNT], word_count = divide_into_chunks(
            tree, shared.parents[: state[PARENT_COUNT]], partition, dense_column_count, worker_count
        )
        for word_index in range(word_count if is_bitmap_reduced else 0):
            bitmap[word_index] = 0
    wait_for_team(worker)
    parents = shared.parents[: state[PARENT_COUNT]]
    chunks = partition.chunks[: state[CHUNK_COUNT]]
    long_span_count = state[LONG_SPAN_COUNT]
    if not parents.size:
        return 0
    # The chunks of long spans are already divided among the workers.
    long_chunks = chunks[index * long_span_count : (index + 1) * long_span_count]
    short_chunks = chunks[worker_count * long_span_count :]
    side_table = buffers.side_table
    mark_left_dense(long_chunks, tree, dense, context.bins, side_table, bitmap, 0, 1)
    mark_left_dense(short_chunks, tree, dense, context.bins, side_table, bitmap, index, worker_count)
    if sparse is not None:
        thread_index = index % rank.thread_count
        mark_left_sparse(
            short_chunks,
            tree,
            sparse.columns,
            buffers.row_marks,
            side_table,
            bitmap,
            thread_index,
            rank.thread_count,
        )
    wait_for_team(worker)
    if index == 0:
        if is_bitmap_reduced:
            request_collective(rank, REDUCE_LEFT_BITMAP, 0, 0, word_count)
            for chunk in chunks:
                count_left_rows(chunk, bitmap)
        assign_child_spans(chunks, partition.left_counts, tree, parents, node_count)
        if context.divides_rows:
            request_collective(rank, SUM_LEFT_COUNTS, 0, 0, parents.size)
        left_counts = partition.left_counts[IN_BAG]
        initialize_children(
            tree.nodes, tree.splits, parents, node_count, left_counts, context.directions, params
        )
    wait_for_team(worker)
    move_rows(long_chunks, tree, bitmap, 0, 1)
    move_rows(short_chunks, tree, bitmap, index, worker_count)
    return parents.size


@inlined
def _select_parents(
    tree: GrowingTree, shared: SharedBuffers, first_new_node: int, node_count: int, params: TreeParams
) -> None:
    """Write the nodes to split next to `shared.parents`, or none if a buffer has overflowed."""
    state = shared.state
    nodes = tree.nodes[:node_count]
    if params.max_leaves == UNLIMITED:
        parent_count = select_splittable_nodes(tree.splits, first_new_node, node_count, shared.parents)
    else:
        parent_count = select_best_first_nodes(nodes, tree.splits, params, shared.queue, shared.parents)
        if not parent_count:
            undo_dropped_splits(nodes, tree.spans, tree.rows)
    state[OVERFLOW_FLAGS] |= NODE_OVERFLOW * (node_count + 2 * parent_count > tree.nodes.size)
    state[PARENT_COUNT] = 0 if state[OVERFLOW_FLAGS] else parent_count
