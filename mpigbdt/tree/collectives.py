"""The collectives between teams during the growth of a tree. The compiled loop calls back for each one."""

import ctypes
import weakref
from functools import partial
from itertools import pairwise

import numpy as np

from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.types import Array, Ints, Ints2D, Ints3D
from mpigbdt.dataset.dense import DenseColumns
from mpigbdt.parallel.layouts import partition_by_cost
from mpigbdt.parallel.team import Team
from mpigbdt.tree import loop_state
from mpigbdt.tree.loop_state import OVERFLOW_FLAGS, REQUEST_COMPLETED, REQUEST_WORD_COUNT, RankContext
from mpigbdt.tree.memory import TreeMemory
from mpigbdt.tree.records import IN_BAG, Nodes, Splits, Splits2D, TreeParams
from mpigbdt.tree.split.candidates import CANDIDATE, Candidates
from mpigbdt.tree.split.coarse import refine_histograms, reset_coarse_splits
from mpigbdt.tree.split.context import SplitContext
from mpigbdt.tree.split.entries import MAX_BATCH_ENTRIES, Entries, RowFinder, collect_entries
from mpigbdt.tree.split.exact import search_entries
from mpigbdt.tree.split.splitter import merge_best_splits

_OPERATIONS_PER_ENTRY = 16
_OVERFLOW_BITS = np.array(
    [loop_state.NODE_OVERFLOW, loop_state.CATEGORY_OVERFLOW, loop_state.CANDIDATE_OVERFLOW]
)


class TreeCollectives:
    """Handles the loop's requests. Only leaders make them, except that all ranks search candidate bins.

    Each handler takes the request's `batch`, a slice of the nodes, and its item count.
    """

    def __init__(self, team: Team, dense: DenseColumns, memory: TreeMemory, thread_count: int) -> None:
        """Create the callback for a loop that runs on `thread_count` threads of each rank."""
        self._team = team
        self._leader_comm = team.leader_comm
        self._dense = dense
        self._memory = memory
        self._pool = team.pool.nested_pool  # The threads of `team.pool` are waiting in the loop.
        self._error: BaseException | None = None
        self._callback = ctypes.CFUNCTYPE(None)(partial(TreeCollectives._handle_request, weakref.proxy(self)))
        address = ctypes.cast(self._callback, ctypes.c_void_p).value if team.team_count > 1 else None
        self._rank_context = RankContext(thread_count, address or 0, np.ones(REQUEST_WORD_COUNT, np.int64))

    def start_tree(self, context: SplitContext, params: TreeParams) -> RankContext:
        """Store the `context` and `params` of the next tree, and return the loop's `rank` argument."""
        self._context = context
        self._params = params
        return self._rank_context

    def get_error(self) -> BaseException | None:
        """Return the exception that a handler raised, which cannot pass through compiled code, or None.

        A request that is incomplete without an exception was interrupted outside the handler's `try`.
        """
        return self._error or (None if self._rank_context.request[REQUEST_COMPLETED] else KeyboardInterrupt())

    def _handle_request(self) -> None:
        """Run the handler of the pending request, and mark it as completed or store its exception."""
        try:
            kind, start_node, stop_node, item_count, _ = self._rank_context.request.tolist()
            _REQUEST_HANDLERS[kind](self, slice(start_node, stop_node), item_count)
            self._rank_context.request[REQUEST_COMPLETED] = True
        except BaseException as error:
            self._error = error

    def _sum_histograms(self, _batch: slice, _item_count: int) -> None:
        """Sum the teams' histograms, so that each team has the totals of the columns that it owns."""
        schedule = self._memory.shared.schedule
        team_stops = schedule.histogram_offsets[:, -1]
        totals = self._leader_comm.reduce_scatter(
            schedule.team_sums[: team_stops[-1]], np.diff(team_stops, prepend=0)
        )
        stop = team_stops[self._team.index]
        schedule.team_sums[stop - len(totals) : stop] = totals

    def _get_best_scores(self, batch: slice) -> Array:
        """Return a writable view of the scores [batch index] that candidate bins must reach."""
        return self._memory.shared.splits["score"][-1, : batch.stop - batch.start]

    def _reduce_best_scores(self, batch: slice, _item_count: int) -> None:
        """Replace the best score of each node by its maximum over the teams, and unite the overflow flags."""
        state = self._memory.shared.state
        scores = self._get_best_scores(batch)
        # The maximum of each separate flag is their bitwise or, and needs no second collective.
        maxima = self._leader_comm.allreduce(np.append(scores, state[OVERFLOW_FLAGS] & _OVERFLOW_BITS), "max")
        scores[:] = maxima[: len(scores)]
        state[OVERFLOW_FLAGS] = maxima[len(scores) :].sum()

    def _refine_histograms(self, batch: slice, candidate_count: int) -> None:
        """Sum the fine bins inside the selected coarse candidates, and reset the splits for their search."""
        shared = self._memory.shared
        tree = self._memory.tree
        candidates = shared.selected_candidates[:candidate_count]
        refine_histograms(candidates, tree.nodes[batch], self._context, shared.schedule, self._leader_comm)
        reset_coarse_splits(tree.splits[batch], self._get_best_scores(batch), self._context)

    def _reduce_best_splits(self, batch: slice, _item_count: int) -> None:
        """Replace each node's split, and its bitmap of categories, by the best of all teams."""
        splits = self._memory.tree.splits[batch]
        bitmaps = self._memory.shared.category_bitmaps[0, : len(splits)]
        self._leader_comm.allreduce_custom(
            (splits[None], bitmaps[None]), partial(_merge_best_splits_kernel, splits, bitmaps)
        )

    def _reduce_left_bitmap(self, _batch: slice, word_count: int) -> None:
        """Combine the bitmaps of the rows that go left, of which each team has filled its columns' part."""
        self._leader_comm.allreduce(self._memory.shared.partition.left_bitmap[:word_count], "or")

    def _sum_left_counts(self, _batch: slice, parent_count: int) -> None:
        """Sum the in-bag row counts of the left children over the teams."""
        self._leader_comm.allreduce(self._memory.shared.partition.left_counts[IN_BAG, :parent_count])

    def _search_candidates(self, batch: slice, candidate_count: int) -> None:
        """Gather the rows of this team's candidate bins from all teams, and search them.

        All ranks call this. Each iteration transfers a bounded number of entries.
        """
        comm = self._team.comm
        candidates = self._memory.shared.selected_candidates[:candidate_count]
        entry_offsets = np.append(0, np.cumsum(candidates["row_count"]))
        local_iteration_count = -(-entry_offsets[-1:] // MAX_BATCH_ENTRIES)
        iteration_count = self._team.global_comm.allreduce(local_iteration_count, "max")[0]
        boundaries = entry_offsets[:-1].searchsorted(np.arange(iteration_count + 1) * MAX_BATCH_ENTRIES)
        for start, stop in pairwise(boundaries):
            entries = self._gather_entries(candidates[start:stop], batch)
            rank_boundaries = start + partition_by_cost(candidates["row_count"][start:stop], comm.size)
            entry_counts = np.diff(entry_offsets[rank_boundaries])
            send_counts = entry_counts if comm.is_master else np.zeros_like(entry_counts)
            entries = comm.alltoallv(entries, send_counts)[0]
            thread_candidates = self._divide_candidates(candidates[start:stop])
            search = partial(self._search_thread_candidates, thread_candidates, entries, batch)
            self._pool.run_workers(search, len(thread_candidates))

    def _divide_candidates(self, candidates: Array) -> list[Array]:
        """Return this rank's range of the team's `candidates`, as a slice for each thread that is useful."""
        comm = self._team.comm
        rank_boundaries = partition_by_cost(candidates["row_count"], comm.size)
        local_candidates = candidates[rank_boundaries[comm.rank] : rank_boundaries[comm.rank + 1]]
        row_counts = local_candidates["row_count"]
        thread_count = self._pool.choose_worker_count(_OPERATIONS_PER_ENTRY * int(row_counts.sum()))
        return [
            local_candidates[start:stop]
            for start, stop in pairwise(partition_by_cost(row_counts, thread_count))
        ]

    def _search_thread_candidates(
        self, thread_candidates: list[Array], entries: Array, batch: slice, thread_index: int
    ) -> None:
        """Search `thread_candidates[thread_index]` into a worker's splits. `entries` covers all threads."""
        tree = self._memory.tree
        entry_offset = sum(candidates["row_count"].sum() for candidates in thread_candidates[:thread_index])
        worker_index = self._team.comm.rank * self._pool.size + thread_index
        _search_entries_kernel(
            thread_candidates[thread_index],
            entries[entry_offset:],
            tree.nodes[batch],
            self._context.feature_indices,
            self._context.directions,
            self._params,
            tree.splits[batch],
            self._memory.shared.splits[worker_index],
        )

    def _gather_entries(self, candidates: Array, batch: slice) -> Array:
        """Return all teams' entries of this team's `candidates` on the leader, and none on other ranks.

        All ranks call this, and each collects a part of its team's rows for the candidates of all teams.
        """
        comm = self._team.comm
        leader_comm = self._leader_comm
        requested_candidates, request_counts = comm.broadcast(leader_comm.allgatherv(candidates))
        local_entries, local_row_counts = self._collect_entries(requested_candidates.view(CANDIDATE), batch)
        entries = self._gather_on_leader(local_entries)
        row_counts = self._gather_on_leader(local_row_counts)
        if not comm.is_master:
            return entries
        entry_offsets = np.append(0, np.cumsum(row_counts))
        request_offsets = np.append(0, np.cumsum(request_counts))
        entries = leader_comm.alltoallv(entries, np.diff(entry_offsets[request_offsets]))[0]
        row_counts = leader_comm.alltoallv(row_counts, request_counts)[0]
        return _group_entries_by_candidate(entries, row_counts.reshape(leader_comm.size, len(candidates)))

    def _collect_entries(self, candidates: Array, batch: slice) -> tuple[Array, Array]:
        """Return the team's entries in this rank's range of `candidates`, and the row count of each bin."""
        tree = self._memory.tree
        thread_candidates = self._divide_candidates(candidates)
        finder = RowFinder(
            self._dense,
            self._context.bins.code_offsets,
            tree.rows,
            tree.nodes[batch],
            tree.spans[batch],
            tree.gradient_pairs,
            self._memory.shared.row_labels,
        )

        def collect_thread_entries(thread_index: int) -> tuple[Array, Array]:
            return _collect_entries_kernel(thread_candidates[thread_index], finder)

        results = self._pool.run_workers(collect_thread_entries, len(thread_candidates))
        if len(results) == 1:
            return results[0]
        entries, row_counts = zip(*results, strict=True)
        return np.concatenate(entries), np.concatenate(row_counts)

    def _gather_on_leader(self, local_array: Array) -> Array:
        """Return the concatenation of the team's arrays on its leader, and an empty array on other ranks."""
        send_counts = np.zeros(self._team.comm.size, np.int64)
        send_counts[0] = len(local_array)
        return self._team.comm.alltoallv(local_array, send_counts)[0]


_REQUEST_HANDLERS = {
    loop_state.SUM_HISTOGRAMS: TreeCollectives._sum_histograms,
    loop_state.REDUCE_BEST_SCORES: TreeCollectives._reduce_best_scores,
    loop_state.REFINE_HISTOGRAMS: TreeCollectives._refine_histograms,
    loop_state.SEARCH_CANDIDATES: TreeCollectives._search_candidates,
    loop_state.REDUCE_BEST_SPLITS: TreeCollectives._reduce_best_splits,
    loop_state.REDUCE_LEFT_BITMAP: TreeCollectives._reduce_left_bitmap,
    loop_state.SUM_LEFT_COUNTS: TreeCollectives._sum_left_counts,
}


@kernel
def _group_entries_by_candidate(entries: Entries, row_counts: Ints2D) -> Array:
    """Return `entries`, which are ordered by team and have `row_counts` [team, candidate], by candidate."""
    grouped_entries = np.empty_like(entries)
    team_offsets = np.empty(len(row_counts), np.int64)
    offset = 0
    for team in range(len(row_counts)):
        team_offsets[team] = offset
        for row_count in row_counts[team]:
            offset += row_count
    offset = 0
    for candidate in range(row_counts.shape[1]):
        for team in range(len(row_counts)):
            for _ in range(row_counts[team, candidate]):
                grouped_entries[offset] = entries[team_offsets[team]]
                offset += 1
                team_offsets[team] += 1
    return grouped_entries


@kernel
def _merge_best_splits_kernel(
    splits: Splits, category_bitmaps: Ints2D, other_splits: Splits2D, other_bitmaps: Ints3D
) -> None:
    """Call `merge_best_splits` from Python: replace each of `splits` by a better one of `other_splits`."""
    merge_best_splits(splits, category_bitmaps, other_splits, other_bitmaps)


@kernel
def _collect_entries_kernel(candidates: Candidates, finder: RowFinder) -> tuple[Array, Array]:
    """Call `collect_entries` from Python: return the entries of `candidates` and each bin's row count."""
    return collect_entries(candidates, finder)


@kernel
def _search_entries_kernel(
    candidates: Candidates,
    entries: Entries,
    nodes: Nodes,
    feature_indices: Ints,
    directions: Ints,
    params: TreeParams,
    edge_splits: Splits,
    best_splits: Splits,
) -> None:
    """Call `search_entries` from Python: evaluate every split inside `candidates` into `best_splits`."""
    search_entries(candidates, entries, nodes, feature_indices, directions, params, edge_splits, best_splits)
