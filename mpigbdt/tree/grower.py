"""The tree grower, for both methods, both layouts and both orders of growth."""

import math
from collections.abc import Callable
from threading import BrokenBarrierError
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.binned import BinnedDataset, RowSelection
from mpigbdt.dataset.blocks import Blocks, allocate_block_buffer, make_blocks
from mpigbdt.dataset.sparse import FLAG_BITS, RowBins, filter_row_bins
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.objectives.base import Objective
from mpigbdt.parallel.barrier import Worker
from mpigbdt.timing import Stopwatch
from mpigbdt.tree import leaves, loop
from mpigbdt.tree.assemble import assemble_tree, enforce_monotone_constraints, flatten_nodes
from mpigbdt.tree.collectives import TreeCollectives
from mpigbdt.tree.constraints import make_interaction_groups, make_monotone_directions
from mpigbdt.tree.fixed_point import Derivatives, FixedPointConverter
from mpigbdt.tree.gradient_sampling import GradientSampler
from mpigbdt.tree.loop_state import EXACT_TIME, OVERFLOW_FLAGS, PARTITION_TIME
from mpigbdt.tree.memory import TreeMemory
from mpigbdt.tree.records import UNLIMITED, VALID, RootInput, TreeParams
from mpigbdt.tree.sampling import make_feature_sample, sample_columns

_MAX_COUNT_BITS = 22  # If more bits of a hessian sum counted rows, the hessians would be too coarse.
_MAX_PACKED_ROW_COUNT = 2**24  # With more, the upper half of a gradient would be too coarse for bounds.
_MAX_ESTIMATED_DEPTH = 32
_SPECULATION_FACTOR = 4  # estimates the leaves of best-first growth, with dropped ones, from `max_leaves`
_EXTRA_OPERATIONS_PER_ROW = 4  # in addition to one for each dense column


class TreeInput(NamedTuple):
    """The inputs that differ from tree to tree."""

    derivatives: Derivatives
    rows_key: int  # the random key for sampling rows
    features_key: int  # the random key for sampling features
    # This maps the results of `TreeGrower.get_leaf_rows` to leaf values, which replace the Newton steps.
    line_search: Callable[[Array, Array, Array], Array] | None


class TreeGrower:
    """Grows the trees of one fit, one at a time, and adds their leaf values to the scores.

    `gradient_sampler` is None unless the rows are drawn by their gradients.
    """

    def __init__(
        self,
        dataset: BinnedDataset,
        train: RowSelection,
        valid: RowSelection,
        settings: ResolvedSettings,
        objective: Objective,
        stopwatch: Stopwatch,
    ) -> None:
        """Allocate the memory to grow trees on the `train` rows of `dataset`. This is collective.

        The `valid` rows follow the splits, but do not affect them. `stopwatch` records the stages' times.
        """
        columns = dataset.columns
        layout = dataset.layout
        team = layout.team
        self._columns = columns
        self._layout = layout
        self._team = team
        self._train = train
        self._valid = valid
        self._settings = settings
        self._objective = objective
        self._stopwatch = stopwatch
        self._tree_count = 0
        self._local_train_rows = leaves.make_local_rows(train.local_rows)
        self._local_valid_rows = leaves.make_local_rows(valid.local_rows)
        self._pair_offsets = 2 * layout.gather_row_offsets(len(dataset.tables[0]))
        self._directions = make_monotone_directions(dataset, settings.monotone)
        self._interactions = make_interaction_groups(dataset, settings.interactions)
        self._row_fraction = float(settings.row_sample)
        row_ids = dataset.tables[0].row_ids
        row_ids = np.ascontiguousarray(row_ids[train.mask] if self._row_fraction < 1 else row_ids[:0])
        samples_by_gradient = settings.sampling_method == "gradient" and self._row_fraction < 1
        self.gradient_sampler = (
            GradientSampler(train, row_ids, self._row_fraction, layout) if samples_by_gradient else None
        )
        self._team_row_ids = layout.gather_team_rows(row_ids[:0] if samples_by_gradient else row_ids)

        # Four lanes cost time. So where possible, equal hessians or the low bits of a hessian count the rows.
        self._min_leaf_rows = min(settings.min_samples_leaf, train.total_row_count + 1)
        is_weighted = train.labels.weight is not None or samples_by_gradient
        self._has_equal_hessians = objective.has_unit_hessians and not is_weighted
        self._needs_row_counts = self._min_leaf_rows > 1 and not self._has_equal_hessians
        count_bits = train.total_row_count.bit_length()
        if not self._needs_row_counts or columns.bins.is_exact or count_bits > _MAX_COUNT_BITS:
            count_bits = 0
        needs_count_lane = self._needs_row_counts and not count_bits
        has_mixed_bins = columns.bins.has_mixed_bins.any()
        # A missing target adds no hessian, so its row has less than the others.
        missing_target_count = layout.comm.allreduce_sum(int(np.isnan(train.labels.target).sum()))
        is_every_hessian_one = self._has_equal_hessians and not missing_target_count
        self._packs_bins = (
            has_mixed_bins and is_every_hessian_one and train.total_row_count <= _MAX_PACKED_ROW_COUNT
        )
        lane_count = 4 if (has_mixed_bins and not self._packs_bins) or needs_count_lane else 2
        self._has_count_field = self._packs_bins or lane_count == 4
        self._converter = FixedPointConverter(
            train, row_ids, self._row_fraction, count_bits, is_every_hessian_one, team
        )

        thread_count = self._choose_thread_count()
        row_count = len(train.team_rows) + len(valid.team_rows)
        self._memory = TreeMemory(
            columns, layout, thread_count, row_count, self._estimate_max_node_count(), lane_count
        )
        self._collectives = TreeCollectives(team, columns.dense, self._memory, thread_count)
        if settings.feature_sample_per_tree < 1:
            self._block_buffer = allocate_block_buffer(columns.dense, columns.train_row_count, team)
        self._set_tree_columns(columns.splittable_columns, columns.blocks)
        self._grow_tree = loop.grow_tree.bind_argument_types()
        self._flatten_nodes = flatten_nodes.bind_argument_types()
        self._restrict_spans = leaves.restrict_spans_to_local_rows.bind_argument_types()
        self._list_in_bag_rows = leaves.list_in_bag_rows.bind_argument_types()
        self._add_leaf_values = leaves.add_leaf_values.bind_argument_types()

    def _choose_thread_count(self) -> int:
        """Return the number of threads on which each rank runs the loop. Several ranks use all of theirs."""
        if self._layout.comm.size > 1:
            return self._team.pool.size
        columns = self._columns
        sparse_entry_count = len(columns.sparse[1].bins) if columns.sparse else 0
        operations_per_row = len(columns.blocks.columns) + _EXTRA_OPERATIONS_PER_ROW
        return self._team.pool.choose_worker_count(
            columns.train_row_count * operations_per_row + sparse_entry_count
        )

    def _estimate_max_node_count(self) -> int:
        """Return the number of nodes that the limits on leaf size, depth and leaves are likely to allow."""
        max_depth = min(self._settings.max_depth or _MAX_ESTIMATED_DEPTH, _MAX_ESTIMATED_DEPTH)
        leaf_count = min(self._train.total_row_count // self._min_leaf_rows + 1, 2**max_depth)
        if self._settings.max_leaves:
            leaf_count = min(leaf_count, _SPECULATION_FACTOR * self._settings.max_leaves)
        return 2 * leaf_count

    def _set_tree_columns(self, tree_columns: Array, blocks: Blocks) -> None:
        """Let the next trees split on `tree_columns`, of which `blocks` holds the team's dense ones."""
        memory = self._memory
        node_fraction = float(self._settings.feature_sample)
        sample = make_feature_sample(
            tree_columns, len(self._directions), self._interactions, node_fraction, memory.mask_buffer
        )
        self._context = memory.make_split_context(
            blocks, self._directions, sample, self._settings.random_thresholds
        )
        self._sparse_search = memory.sparse_search

    def _sample_tree_columns(self, features_key: int) -> None:
        """Sample the next tree's columns, and copy their bins together so that the others cost no time."""
        columns = self._columns
        tree_columns = sample_columns(
            columns.splittable_columns, self._settings.feature_sample_per_tree, features_key
        )
        blocks = make_blocks(
            columns.dense, columns.bins, tree_columns, columns.train_row_count, self._team, self._block_buffer
        )
        self._set_tree_columns(tree_columns, blocks)
        if search := self._sparse_search:
            is_sampled = np.zeros(len(columns.feature_indices), bool)
            is_sampled[tree_columns] = True
            bin_columns = search.columns.bin_descriptors >> FLAG_BITS
            is_bin_sampled = is_sampled[search.columns.first_column :][bin_columns]
            row_offsets, bins, part_offsets = search.row_bins
            sampled_bins = RowBins(
                np.empty_like(row_offsets), np.empty(len(bins) + 1, np.uint32), part_offsets
            )
            filter_row_bins(search.row_bins, is_bin_sampled, sampled_bins)
            self._sparse_search = search._replace(row_bins=sampled_bins)

    def grow_tree(self, tree_input: TreeInput) -> Tree:
        """Grow and return one tree, whose leaf values include the learning rate. This is collective."""
        memory = self._memory
        converter = self._converter
        root = self._make_root(tree_input)
        params = self._make_params(root)
        self._tree_count += 1
        while True:
            if self._settings.feature_sample_per_tree < 1:
                self._sample_tree_columns(tree_input.features_key)
            self._stopwatch.record_lap("gradients")
            node_count = self._run_loop(root, params)
            state = memory.shared.state.tolist()
            self._stopwatch.record_lap(
                "histograms", refine=state[EXACT_TIME], partition=state[PARTITION_TIME]
            )
            if not state[OVERFLOW_FLAGS]:
                break
            memory.enlarge_buffers(state[OVERFLOW_FLAGS])
            self._set_tree_columns(self._columns.splittable_columns, self._columns.blocks)

        node_arrays, category_ranges, categories, self._spans = self._flatten_nodes(
            memory.tree, node_count, params, converter.gradient_scale, converter.hessian_scale
        )
        tree = assemble_tree(node_arrays, category_ranges, categories)
        if self._layout.source_comm.size > 1:
            self._restrict_spans(
                self._spans, memory.tree.rows, self._local_train_rows, self._local_valid_rows
            )
        if self.gradient_sampler:
            self._count_training_rows(tree)
        self._set_leaf_values(tree, tree_input)
        return tree

    def get_leaf_rows(self, tree: Tree) -> tuple[Array, Array, Array]:
        """Return this rank's in-bag rows in the leaves of `tree`, which must be the last tree grown.

        The results are the rows' indexes in the training labels, leaf after leaf, and the start and the stop
        of each leaf among those.
        """
        leaf_spans = self._spans.compress(tree.left == LEAF, axis=0)
        local_indices = np.empty(len(self._train.local_rows), np.uint32)
        offsets = np.zeros(len(leaf_spans) + 1, np.int64)
        stops = offsets[1:]
        rows = self._memory.tree.rows
        self._list_in_bag_rows(leaf_spans, rows, self._local_train_rows, local_indices, stops)
        return local_indices[: offsets[-1]], offsets[:-1], stops

    def add_leaf_values(self, values: Array, train_scores: Array, valid_scores: Array) -> None:
        """Add `values` [node, output] to both scores [output, local row], by the leaves of the last tree."""
        rows = self._memory.tree.rows
        output_values = np.ascontiguousarray(values.T)
        pool = self._team.pool
        thread_count = pool.choose_worker_count(train_scores.size + valid_scores.size)

        def update_scores(thread_index: int) -> None:
            for output in range(len(output_values)):
                self._add_leaf_values(
                    self._spans,
                    output_values[output],
                    rows,
                    self._local_train_rows,
                    self._local_valid_rows,
                    train_scores[output],
                    valid_scores[output],
                    thread_index,
                    thread_count,
                )

        pool.run_workers(update_scores, thread_count)
        self._stopwatch.record_lap("leaves")

    def _make_root(self, tree_input: TreeInput) -> RootInput:
        """Store the next tree's fixed-point gradients in the team's memory, and return its root's inputs."""
        gradient_pairs = self._memory.tree.gradient_pairs
        output_index = self._tree_count % self._objective.trees_per_round
        if sampler := self.gradient_sampler:
            samples = sampler.draw_rows(tree_input.derivatives, tree_input.rows_key)
            in_bag_sums = self._converter.convert_samples(samples, output_index, gradient_pairs)
        else:
            in_bag_sums = self._converter.convert_gradients(
                tree_input.derivatives, output_index, tree_input.rows_key, gradient_pairs
            )
        gradient_sum, hessian_sum, in_bag_count = in_bag_sums
        self._layout.allgather_between_teams(gradient_pairs, self._pair_offsets)
        root = RootInput(
            gradient_sum=gradient_sum,
            hessian_sum=hessian_sum,
            in_bag_count=in_bag_count,
            features_key=tree_input.features_key,
            rows_key=tree_input.rows_key,
            row_fraction=self._row_fraction,
            train_rows=self._train.team_rows,
            valid_rows=self._valid.team_rows,
            row_ids=self._team_row_ids,
        )
        return sampler.apply_draw(root) if sampler else root

    def _make_params(self, root: RootInput) -> TreeParams:
        """Return the settings in the fixed-point units of the gradients that were converted last."""
        settings = self._settings
        converter = self._converter
        gradient_scale = converter.gradient_scale
        hessian_scale = converter.hessian_scale
        mean_hessian = max(root.hessian_sum, 1) / (self._train.total_row_count * self._row_fraction)
        min_weight = max(
            float(settings.min_child_weight), self._min_leaf_rows if self._has_equal_hessians else 0
        )
        return TreeParams(
            l2=float(settings.l2) * hessian_scale,
            l1=settings.l1 * gradient_scale,
            min_gain=settings.min_gain * gradient_scale * gradient_scale / hessian_scale,
            min_hessian_sum=max(1, math.ceil(min(min_weight * hessian_scale, UNLIMITED))),
            min_row_count=self._min_leaf_rows if self._needs_row_counts else 0,
            count_shift=int(hessian_scale).bit_length() - 1 if self._packs_bins else 0,
            count_mask=-1 if self._has_count_field else converter.count_mask,
            mean_hessian=mean_hessian,
            noise_gain=converter.mean_squared_gradient / mean_hessian,
            max_depth=settings.max_depth or UNLIMITED,
            max_leaves=settings.max_leaves or UNLIMITED,
            is_leafwise=settings.growth == "leafwise",
            has_random_thresholds=settings.random_thresholds,
        )

    def _run_loop(self, root: RootInput, params: TreeParams) -> int:
        """Run the compiled loop on all workers, and return the number of nodes that it created."""
        memory = self._memory
        rank_context = self._collectives.start_tree(self._context, params)

        def run_worker(worker: Worker, thread_index: int) -> int:
            return self._grow_tree(
                worker,
                rank_context,
                root,
                memory.tree,
                self._context,
                self._columns.dense,
                self._sparse_search,
                memory.shared,
                memory.thread_buffers[thread_index],
                params,
            )

        node_count = self._team.run_workers(run_worker, rank_context.thread_count)
        if node_count is None:
            raise self._collectives.get_error() or BrokenBarrierError
        return node_count

    def _count_training_rows(self, tree: Tree) -> None:
        """Set `tree.count` to each node's training rows, whether drawn or not. This is collective.

        SHAP values weight the nodes by these counts, and the drawn rows are not typical.
        """
        train_spans = self._spans[:, :VALID]
        local_counts = (train_spans[..., 1] - train_spans[..., 0]).sum(axis=1)
        counts = self._layout.comm.allreduce(local_counts).tolist()
        for node, left in reversed(list(enumerate(tree.left.tolist()))):
            if left != LEAF:
                counts[node] = counts[left] + counts[left + 1]
        tree.count[:] = counts

    def _set_leaf_values(self, tree: Tree, tree_input: TreeInput) -> None:
        """Replace the Newton steps in `tree.value` by the amounts that the leaves add to the score."""
        values = tree.value
        if tree_input.line_search is None:
            values = self._objective.clip_leaf_values(values)
        else:
            values[tree.left == LEAF] = tree_input.line_search(*self.get_leaf_rows(tree))
            if self._settings.monotone:
                is_constrained = self._directions != 0
                features = self._columns.feature_indices[is_constrained].tolist()
                directions = self._directions[is_constrained].tolist()
                enforce_monotone_constraints(tree, dict(zip(features, directions, strict=True)))
        # Adding 0.0 removes negative zeros.
        np.add(values * self._settings.learning_rate, 0.0, out=tree.value)
