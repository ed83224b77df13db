"""The boosting loop. Files, the terminal and stopping rules reach it only as callbacks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mpigbdt.boosting import shared_trees
from mpigbdt.boosting.holdout_scores import MAX_POOLED_FOLD_ROWS, record_holdout_scores
from mpigbdt.boosting.state import TrainingState
from mpigbdt.compiled.hashing import derive_key
from mpigbdt.compiled.types import Array
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.binned import BinnedDataset, RowSelection
from mpigbdt.dataset.holdouts import RowSubset
from mpigbdt.dataset.table import Labels
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.model.model import Model
from mpigbdt.model.rounding import round_tree
from mpigbdt.model.tree import Tree
from mpigbdt.objectives.registry import make_objective
from mpigbdt.objectives.weights import apply_weight_signs, has_negative_weights, validate_weights
from mpigbdt.timing import Stopwatch
from mpigbdt.tree.fixed_point import Derivatives
from mpigbdt.tree.grower import TreeGrower, TreeInput

# Each random stream has a key of its own, which is derived from the seed and one of these identifiers.
_ROW_STREAM = -1
_FEATURE_STREAM = -2
_PROJECTION_STREAM = -5

_ALL_OUTPUTS = slice(None)


class Callback:
    """Hooks that the boosting loop calls on every rank of a fit."""

    def before_round(self, booster: Booster) -> bool | None:
        """Return true to end the fit before the next round. It is also called once after the last round."""

    def after_round(self, booster: Booster) -> None:
        """Handle the round that `booster` has just added."""

    def after_pilot_round(self, booster: Booster) -> None:
        """Handle a round of a pilot fit, which only ranks features and is not part of any model."""


def fit_model(
    dataset: BinnedDataset,
    rows: RowSubset,
    settings: ResolvedSettings,
    callbacks: Sequence[Callback] = (),
    start_state: TrainingState | None = None,
) -> Model:
    """Boost on `rows` of `dataset` until there are `settings.rounds` rounds or a callback ends the fit.

    Return `start_state.model` with the new trees and history. If that model has trees or an initial
    model, `dataset.init_scores` must hold the result of `compute_start_scores`. This is collective.
    """
    start_state = start_state or TrainingState(Model(dataset.schema, settings.to_model_settings(), (), []))
    booster = Booster(dataset, rows, settings, start_state)
    while True:
        is_stopped = any(callback.before_round(booster) for callback in callbacks)
        if is_stopped or booster.rounds >= settings.rounds:
            break
        booster.add_round()
        for callback in callbacks:
            callback.after_round(booster)
    if not booster.keeps_best_round:
        booster.fit_objective_parameters()
    return booster.get_model()


def _make_derivative_reader(gradients: Array, hessians: Array) -> Derivatives:
    """Return a function that reads some rows of the precomputed `gradients` and `hessians` [rows]."""
    return lambda rows, _buffers: (gradients[rows], hessians[rows])


class Booster:
    """One fit in progress: its trees, its history, and the raw scores [outputs, rows] of the local rows.

    Attributes:
        requested_settings: The settings that the model records, without the overrides of this fit.
        metric_split: The name in `history` of the rows on which the metrics are computed: "valid",
            "holdout", or "train" if the fit has no validation rows.
        keeps_best_round: Whether early stopping truncates the model to its best validation round.
        initial_loss: The training loss before the first tree, or NaN if the objective has no loss.
    """

    def __init__(
        self, dataset: BinnedDataset, rows: RowSubset, settings: ResolvedSettings, start_state: TrainingState
    ) -> None:
        """Prepare to add rounds to `start_state.model`, on `rows` of `dataset`. This is collective."""
        start_model = start_state.model
        self.comm = dataset.layout.comm
        self.settings = settings
        self.requested_settings = start_model.settings
        self.objective = make_objective(settings.objective, settings, dataset.schema)
        self.metrics = make_metrics(settings.metrics, self.objective)
        self.trees = list(start_model.trees)
        self.history = {
            split: {name: list(curve) for name, curve in curves.items()}
            for split, curves in start_model.history.items()
        }
        self.stopwatch = Stopwatch()
        self._trees_per_round = self.objective.trees_per_round
        self._dataset = dataset
        self._pool = dataset.layout.team.pool
        self._start_state = start_state
        self._initial_model = start_model.initial_model
        self._fitted = start_model.fitted
        self._stream_keys = {
            stream: derive_key(settings.seed, stream)
            for stream in (_ROW_STREAM, _FEATURE_STREAM, _PROJECTION_STREAM)
        }

        train, valid = dataset.select_rows(rows)
        self._train_labels = train.labels
        self._valid_rows = valid
        self.metric_split = rows.valid_name if valid.total_row_count else "train"
        self.keeps_best_round = self.metric_split != "train" and bool(settings.early_stopping_rounds)
        validate_weights(self.objective, train.labels, "the training rows", self.comm)
        validate_weights(self.objective, valid.labels, "the validation rows", self.comm)
        self._has_negative_weights = has_negative_weights(train.labels, self.comm)
        grower_rows = train
        if self._has_negative_weights:
            assert train.labels.weight is not None
            grower_rows = replace(train, labels=replace(train.labels, weight=abs(train.labels.weight)))
        self._grower = TreeGrower(dataset, grower_rows, valid, settings, self.objective, self.stopwatch)

        self._base_score = start_model.base_score or self._choose_base_score()
        self._train_scores = self._get_start_scores(train, includes_trees=bool(self.trees))
        self._valid_scores = self._get_start_scores(valid, includes_trees=bool(self.trees))
        # This is computed now because a second array of scores would later add to the peak memory.
        self.initial_loss = self._compute_initial_loss(train)

        # Streamed derivatives are computed for one row slice at a time, and need no buffer.
        self._streams_derivatives = self.objective.is_pointwise and not self._has_negative_weights
        buffer_shape = (1, 0) if self._streams_derivatives else self._train_scores.shape
        self._derivatives = np.ones((2, *buffer_shape))  # The gradients, and then the hessians.

    def _choose_base_score(self) -> tuple[float, ...]:
        """Return each output's raw score before the first tree. This is collective."""
        if self._initial_model:
            return self._initial_model.base_score
        if self.settings.base_score is not None:
            return (self.settings.base_score,) * self.objective.output_count
        base_score = self.objective.compute_base_score(self._train_labels, self.comm)
        return tuple((base_score + 0.0).tolist())  # Adding 0.0 turns -0.0 into 0.0.

    def _get_start_scores(self, rows: RowSelection, includes_trees: bool) -> Array:
        """Return the raw scores [outputs, rows] of `rows`, after or before the resumed trees."""
        output_count = self.objective.output_count
        if includes_trees:
            return self._dataset.copy_init_scores(rows)[-output_count:]
        if self._initial_model:
            return self._dataset.copy_init_scores(rows)[:output_count]
        scores = np.repeat(np.array(self._base_score)[:, None], len(rows.labels), axis=1)
        return scores if rows.labels.offset is None else scores + rows.labels.offset

    def _compute_initial_loss(self, train: RowSelection) -> float:
        """Return the loss on `train` before the first tree, or NaN without a loss. This is collective."""
        scores = self._get_start_scores(train, includes_trees=False) if self.trees else self._train_scores
        if not self.objective.loss_name:
            return math.nan
        return self.objective.compute_loss(train.labels, scores, self.comm, self._pool)

    @property
    def rounds(self) -> int:
        """The number of rounds so far, without those of the initial model."""
        return len(self.trees) // self._trees_per_round

    def get_model(self) -> Model:
        """Return the model so far. Later rounds still append to its history, but not to its trees."""
        return replace(self.get_growing_model(), trees=list(self.trees))

    def get_growing_model(self) -> Model:
        """Return the model in constant time: later rounds append to its list of trees and to its history."""
        return replace(
            self._start_state.model,
            base_score=self._base_score,
            trees=self.trees,
            history=self.history,
            fitted=self._fitted,
        )

    def get_state(self) -> TrainingState:
        """Return the state from which the job would resume after the latest round."""
        return self._start_state.with_model(self.get_model())

    def get_latest_metrics(self) -> dict[str, dict[str, float]]:
        """Return the losses and metrics of the latest round, by split and metric name."""
        splits = dict.fromkeys(["train", self.metric_split])
        return {split: {name: curve[-1] for name, curve in self.history[split].items()} for split in splits}

    def fit_objective_parameters(self) -> None:
        """Fit `Model.fitted`, such as a calibration or a baseline hazard, to the current scores.

        Later rounds do not update it. This is collective.
        """
        if not self.settings.calibrate or self.metric_split == "train":
            self._fitted = self.objective.fit_after_trees(self._train_labels, self._train_scores, self.comm)
            return
        valid = self._valid_rows
        self._fitted = self.objective.fit_after_trees(valid.labels, self._valid_scores, self.comm)
        if self.metric_split == "holdout" and valid.total_row_count <= MAX_POOLED_FOLD_ROWS:
            row_ids = self._dataset.tables[0].row_ids[valid.mask]
            self._fitted |= record_holdout_scores(row_ids, self._valid_scores, self.comm)

    def add_round(self) -> None:
        """Grow the trees of one round, and append its metrics to the history. This is collective."""
        self.stopwatch.restart()
        if self._streams_derivatives:
            tree = self._grow_tree(self._compute_row_derivatives, self._get_line_search(0))
            self._add_tree(tree, _ALL_OUTPUTS)
        else:
            self._add_trees_from_buffer()
        self._record_metrics("train", self._train_labels, self._train_scores)
        if self.metric_split != "train":
            self._record_metrics(self.metric_split, self._valid_rows.labels, self._valid_scores)
        self.stopwatch.record_lap("metrics")

    def _compute_row_derivatives(self, rows: slice | Array, buffers: tuple[Array, ...]) -> tuple[Array, ...]:
        """Write the gradients and hessians of `rows` into the two `buffers` [rows], and return them."""
        target = self._train_labels.target[rows]
        self.objective.compute_pointwise_gradients(target, self._train_scores[0, rows], *buffers)
        return buffers

    def _add_trees_from_buffer(self) -> None:
        """Compute the derivatives of all rows, and add one shared tree or one tree for each output."""
        objective = self.objective
        labels = self._train_labels
        gradients, hessians = self._derivatives
        objective.compute_gradients(labels, self._train_scores, gradients, hessians, self.comm, self._pool)
        if self._has_negative_weights:
            apply_weight_signs(objective, labels, self._train_scores, self._derivatives, self.comm)
        if objective.trees_per_round < objective.output_count:
            self._add_tree(self._grow_shared_tree(), _ALL_OUTPUTS)
            return
        for output_index in range(objective.output_count):
            derivatives = _make_derivative_reader(gradients[output_index], hessians[output_index])
            tree = self._grow_tree(derivatives, self._get_line_search(output_index))
            self._add_tree(tree, slice(output_index, output_index + 1))

    def _derive_key(self, stream: int, draw_index: int) -> int:
        """Return the random key for a draw of `stream`. Draws of the initial model are not repeated."""
        if initial_model := self._initial_model:
            draw_index += len(initial_model.trees) if stream == _FEATURE_STREAM else initial_model.rounds
        return derive_key(self._stream_keys[stream], draw_index)

    def _grow_tree(self, derivatives: Derivatives, line_search: Callable[..., Array] | None) -> Tree:
        """Grow the next tree from `derivatives`. Any `line_search` sets its leaf values."""
        row_key = self._derive_key(_ROW_STREAM, self.rounds)
        feature_key = self._derive_key(_FEATURE_STREAM, len(self.trees))
        return self._grower.grow_tree(TreeInput(derivatives, row_key, feature_key, line_search))

    def _get_line_search(self, output_index: int) -> Callable[..., Array] | None:
        """Return the function that computes the leaf values of an output, or None for Newton steps."""
        if not self.objective.has_line_search:
            return None

        def search_leaf_values(*leaf_rows: Array) -> Array:
            labels, scores, sample_rows = self._select_leaf_inputs(self._train_scores, *leaf_rows)
            return self.objective.compute_output_leaf_values(
                output_index, labels, scores, *sample_rows, comm=self.comm
            )

        return search_leaf_values

    def _select_leaf_inputs(
        self, values: Array, rows: Array, starts: Array, stops: Array
    ) -> tuple[Labels, Array, tuple[Array, Array, Array]]:
        """Return the labels, the `values` [..., rows] and the leaves' rows from which leaf values follow.

        `rows`, `starts` and `stops` are the results of `TreeGrower.get_leaf_rows`. If the rows were drawn by
        their gradients, the result has only those, with weights that include their inverse probabilities.
        """
        if not (sampler := self._grower.gradient_sampler):
            return self._train_labels, values, (rows, starts, stops)
        labels = self._train_labels.take(rows)
        weights = sampler.get_inverse_probabilities(rows) * (1.0 if labels.weight is None else labels.weight)
        sample_rows = np.arange(len(rows), dtype=rows.dtype)
        return replace(labels, weight=weights), values.take(rows, axis=-1), (sample_rows, starts, stops)

    def _grow_shared_tree(self) -> Tree:
        """Grow one tree on a random projection of the gradients, with a leaf value for each output."""
        objective = self.objective
        scales = objective.compute_gradient_scales(self._train_labels, self.comm)
        projection_key = self._derive_key(_PROJECTION_STREAM, self.rounds)
        gradients, hessians = shared_trees.project_derivatives(
            self._derivatives, scales, projection_key, self._pool
        )
        if objective.has_unit_hessians:
            hessians = hessians / objective.output_count
        tree = self._grow_tree(_make_derivative_reader(gradients, hessians), None)
        leaf_rows = self._grower.get_leaf_rows(tree)
        if objective.has_line_search:
            labels, scores, leaf_rows = self._select_leaf_inputs(self._train_scores, *leaf_rows)
            steps = objective.compute_leaf_values(labels, scores, *leaf_rows, self.comm)
        else:
            labels, derivatives, leaf_rows = self._select_leaf_inputs(self._derivatives, *leaf_rows)
            in_bag_count = int(tree.count[0])
            steps = shared_trees.compute_newton_steps(
                objective,
                self.settings,
                derivatives,
                labels.weight,
                leaf_rows,
                in_bag_count,
                self.comm,
                self._pool,
            )
        return shared_trees.replace_leaf_values(tree, steps * self.settings.learning_rate)

    def _add_tree(self, tree: Tree, output_slice: slice) -> None:
        """Round and append the newly grown `tree`, and add its values to the scores of `output_slice`."""
        round_tree(tree)
        node_values = tree.value.reshape(len(tree.left), -1)
        self._grower.add_leaf_values(
            node_values, self._train_scores[output_slice], self._valid_scores[output_slice]
        )
        self.trees.append(tree)

    def _record_metrics(self, split: str, labels: Labels, scores: Array) -> None:
        """Append the loss to the history of `split`, and also the metrics if it is `metric_split`."""
        objective = self.objective
        values = {}
        derived_value = None
        if objective.loss_name:
            values[objective.loss_name] = objective.compute_loss(labels, scores, self.comm, self._pool)
            derived_value = objective.derive_default_metric(values[objective.loss_name])
        for metric in self.metrics if split == self.metric_split else []:
            if metric.is_builtin and metric.name == objective.default_metric and derived_value is not None:
                values[metric.name] = derived_value
            elif metric.name not in values:
                values[metric.name] = metric(labels, scores, self.comm, self._pool)
        curves = self.history.setdefault(split, {})
        for name, value in values.items():
            curves.setdefault(name, []).append(value)
