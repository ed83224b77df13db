"""The objectives that consist of separate losses: multiple targets, and multiple quantiles."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import ObjectiveSettings
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import Labels
from mpigbdt.objectives.base import (
    FittedParameters,
    Link,
    MetricFunction,
    Objective,
    average_defined_values,
    cache_per_labels,
    compute_target_range,
    get_offsets,
)
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.sums import compute_group_sums, compute_weighted_mean
from mpigbdt.parallel.threads import ThreadPool


class MultiOutputObjective(Objective):
    """An objective whose outputs are those of `parts`, in order. All parts are of one class."""

    def __init__(self, parts: Sequence[Objective], settings: ObjectiveSettings, schema: Schema) -> None:
        super().__init__(settings, schema)
        self.parts = parts
        first_part = parts[0]
        self.outputs_per_part = first_part.output_count
        self.output_count = len(parts) * self.outputs_per_part
        self.name = first_part.name
        self.loss_name = first_part.loss_name
        self.default_metric = first_part.default_metric
        self.has_unit_hessians = first_part.has_unit_hessians
        self.has_line_search = first_part.has_line_search
        self.can_calibrate = first_part.can_calibrate
        self.has_stddev = first_part.has_stddev
        self.allows_negative_weights = first_part.allows_negative_weights

    def split_outputs(self, array: Array) -> Array:
        """Return a view of `array` [outputs, rows] as [parts, outputs of a part, rows]."""
        return array.reshape(len(self.parts), self.outputs_per_part, array.shape[1])

    def split_labels(self, labels: Labels, comm: Communicator) -> Sequence[Labels]:
        """Return the labels of each part. By default all parts have the same labels."""
        return [labels] * len(self.parts)

    def pair_parts_with_labels(self, labels: Labels, comm: Communicator) -> list[tuple[Objective, Labels]]:
        """Return each part with its labels."""
        return list(zip(self.parts, self.split_labels(labels, comm), strict=True))

    def iter_parts(
        self, labels: Labels, scores: Array, comm: Communicator
    ) -> Iterator[tuple[Objective, Labels, Array]]:
        """Iterate over the parts, each with its labels and its scores [outputs of a part, rows]."""
        return zip(self.parts, self.split_labels(labels, comm), self.split_outputs(scores), strict=True)

    def average_over_parts(
        self,
        functions: Sequence[MetricFunction],
        labels: Labels,
        scores: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> float:
        """Apply `functions[k]` to the scores of part k, and return the mean of the defined results."""
        arguments = zip(functions, self.split_labels(labels, comm), self.split_outputs(scores), strict=True)
        return average_defined_values(
            [
                function(part_labels, part_scores, comm, pool)
                for function, part_labels, part_scores in arguments
            ]
        )

    def compute_loss(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return the mean of the parts' losses."""
        return self.average_over_parts([part.compute_loss for part in self.parts], labels, scores, comm, pool)

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return each part's base score [outputs], or 0 where it is undefined."""
        pairs = self.pair_parts_with_labels(labels, comm)
        return np.nan_to_num(
            [part.compute_base_score(part_labels, comm) for part, part_labels in pairs]
        ).ravel()

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Let each part write its outputs' rows of `gradients` and `hessians` [outputs, rows]."""
        for index, (part, part_labels, part_scores) in enumerate(self.iter_parts(labels, scores, comm)):
            part_gradients = self.split_outputs(gradients)[index]
            part_hessians = self.split_outputs(hessians)[index]
            part.compute_gradients(part_labels, part_scores, part_gradients, part_hessians, comm, pool)

    def compute_leaf_values(
        self, labels: Labels, scores: Array, rows: Array, starts: Array, stops: Array, comm: Communicator
    ) -> Array:
        """Return the leaf values [leaves, outputs] of every part's line search in a shared tree."""
        leaf_values = [
            part.compute_leaf_values(part_labels, part_scores, rows, starts, stops, comm)
            for part, part_labels, part_scores in self.iter_parts(labels, scores, comm)
        ]
        return np.column_stack(leaf_values)

    def compute_output_leaf_values(
        self, output_index: int, labels: Labels, scores: Array, *leaf_rows: Array, comm: Communicator
    ) -> Array:
        """Return the leaf values [leaves] of the line search of the output `output_index`."""
        part_index, index_in_part = divmod(output_index, self.outputs_per_part)
        part = self.parts[part_index]
        part_labels = self.split_labels(labels, comm)[part_index]
        part_scores = self.split_outputs(scores)[part_index]
        return part.compute_output_leaf_values(index_in_part, part_labels, part_scores, *leaf_rows, comm=comm)

    def clip_leaf_values(self, steps: Array) -> Array:
        """Clip the Newton steps by the rule that all parts have in common."""
        return self.parts[0].clip_leaf_values(steps)

    def prefers_shared_trees(self) -> bool:
        """Return the preference of the parts."""
        return self.parts[0].prefers_shared_trees()

    def get_min_auto_leaf_rows(self) -> int:
        """Return the largest minimum leaf size among the parts."""
        return max(part.get_min_auto_leaf_rows() for part in self.parts)

    def is_out_of_range(self, labels: Labels, scores: Array, comm: Communicator) -> Array:
        """Return the parts' masks [outputs, rows] of the predictions that the targets cannot support."""
        masks = [
            part.is_out_of_range(part_labels, part_scores, comm)
            for part, part_labels, part_scores in self.iter_parts(labels, scores, comm)
        ]
        return np.vstack(masks)

    def fit_after_trees(self, labels: Labels, scores: Array, comm: Communicator) -> FittedParameters:
        """Fit each part's parameters, and return them concatenated under each key."""
        fitted_by_part = [
            part.fit_after_trees(part_labels, part_scores, comm)
            for part, part_labels, part_scores in self.iter_parts(labels, scores, comm)
        ]
        return {
            key: [value for fitted in fitted_by_part for value in fitted[key]] for key in fitted_by_part[0]
        }


class MultiTargetObjective(MultiOutputObjective):
    """One loss for each target column.

    `Labels.target` is [rows, targets], with NaN for a missing value. The positive class has the index 1.
    """

    min_shared_learning_rate = 0.06

    def __init__(
        self, make_part: Callable[[Schema], Objective], settings: ObjectiveSettings, schema: Schema
    ) -> None:
        classes_by_target = schema.target_classes or [()] * len(schema.targets)
        parts = [
            make_part(replace(schema, roles={"target": name}, classes=classes, target_classes=()))
            for name, classes in zip(schema.targets, classes_by_target, strict=True)
        ]
        super().__init__(parts, settings, schema)
        self.link = Link(self._compute_predictions)
        if not schema.target_classes:
            self.loss_name = "relative_loss"
            self.default_metric = "relative_loss"

    def _compute_predictions(self, scores: Array) -> Array:
        """Return the predictions, or the positive classes' probabilities, as [rows, outputs]."""
        if self.outputs_per_part > 1:
            return np.hstack([self.parts[0].apply_inverse_link(part) for part in self.split_outputs(scores)])
        predictions = self.parts[0].apply_inverse_link(scores.reshape(1, -1))
        if self.schema.target_classes:
            predictions = predictions[:, 1]
        return predictions.reshape(scores.shape).T

    @property
    def output_names(self) -> Sequence[str]:
        """The names of the target columns, after the name of the part's output if it has several."""
        if self.outputs_per_part == 1:
            return self.schema.targets
        return self._append_target_names(self.parts[0].output_names)

    def _append_target_names(self, prefixes: Sequence[str]) -> list[str]:
        """Return `<prefix>_<target>` for each of `prefixes`, for one target after another."""
        return [f"{prefix}_{target}" for target in self.schema.targets for prefix in prefixes]

    @property
    def report_metrics(self) -> tuple[str, ...]:
        """The default metric, and then the report metrics of a single target."""
        return self.default_metric, *self.parts[0].report_metrics

    def get_column_names(self) -> tuple[list[str], list[str]]:
        """Return the names of the label columns and of the numeric columns, with the targets as suffixes."""
        if not self.schema.target_classes:
            return [], self._append_target_names(self.parts[0].get_column_names()[1])
        return self._append_target_names(["prediction"]), self._append_target_names(["probability"])

    def predict_label_columns(self, scores: Array) -> list[tuple[Sequence[str], Array]]:
        """Return, for each classification target, its class labels and the predicted class indices [rows]."""
        pairs = zip(self.parts, self.split_outputs(scores), strict=True)
        return [column for part, part_scores in pairs for column in part.predict_label_columns(part_scores)]

    def split_labels(self, labels: Labels, comm: Communicator) -> Sequence[Labels]:
        """Return the labels of each target, in which a row with a missing value has the weight 0."""
        return _split_labels_by_target(labels, comm)

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Write the derivatives [outputs, rows], which are 0 where a target is missing."""
        if self.parts[0].is_pointwise:
            # One call serves all targets, since call overhead dominates on a small table.
            flat_labels, _ = _flatten_targets(labels, self, comm)
            self.parts[0].compute_gradients(
                flat_labels,
                scores.reshape(1, -1),
                gradients.reshape(1, -1),
                hessians.reshape(1, -1),
                comm,
                pool,
            )
        else:
            super().compute_gradients(labels, scores, gradients, hessians, comm, pool)
        for index, part_labels in enumerate(self.split_labels(labels, comm)):
            if part_labels.weight is not labels.weight:
                is_present = part_labels.weight != 0
                self.split_outputs(gradients)[index] *= is_present
                self.split_outputs(hessians)[index] *= is_present

    def compute_loss(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return the mean of the targets' losses, each multiplied by its `compute_loss_scales`."""
        if self.parts[0].is_pointwise:
            flat_labels, factor = _flatten_targets(labels, self, comm)
            if not factor:
                return 0.0
            return factor * self.parts[0].compute_loss(flat_labels, scores.reshape(1, -1), comm, pool)
        losses = [
            part.compute_loss(part_labels, part_scores, comm, pool)
            for part, part_labels, part_scores in self.iter_parts(labels, scores, comm)
        ]
        return average_defined_values((self.compute_loss_scales(labels, comm) * losses).tolist())

    def compute_loss_scales(self, labels: Labels, comm: Communicator) -> Array:
        """Return the factors [targets] that make each numeric target's loss relative to its base score's."""
        if self.schema.target_classes:
            return np.ones(self.output_count)
        losses, _ = _evaluate_base_scores(labels, self, comm)
        return _invert_positive_values(losses)

    def compute_gradient_scales(self, labels: Labels, comm: Communicator) -> Array:
        """Return the factors [outputs] that give each numeric output's initial gradients an RMS of 1."""
        if self.schema.target_classes:
            return np.ones(self.output_count)
        _, gradient_rms = _evaluate_base_scores(labels, self, comm)
        return _invert_positive_values(gradient_rms)


class MultiQuantileObjective(MultiOutputObjective):
    """One pinball loss for each value of `model.alpha`.

    The predictions are each row's raw scores in ascending order. Sorting never increases the pinball loss.
    """

    def __init__(self, part_class: type[Objective], settings: ObjectiveSettings, schema: Schema) -> None:
        self._alphas = np.ravel(settings.alpha).tolist()
        parts = [part_class(copy.replace(settings, alpha=alpha), schema) for alpha in self._alphas]
        super().__init__(parts, settings, schema)
        self.link = Link(lambda scores: _sort_quantiles(scores).T)

    @property
    def output_names(self) -> Sequence[str]:
        """The alphas, as text."""
        return [str(alpha) for alpha in self._alphas]

    @property
    def report_metrics(self) -> tuple[str, ...]:
        """The pinball loss, and the coverage of the interval."""
        return self.default_metric, "coverage"

    def get_column_names(self) -> tuple[list[str], list[str]]:
        """Return no label columns, and the name of one numeric column for each alpha."""
        return [], [f"quantile_{alpha}" for alpha in self._alphas]

    def average_over_parts(
        self,
        functions: Sequence[MetricFunction],
        labels: Labels,
        scores: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> float:
        """Return the mean of `functions[k]` of output k, after sorting each row's scores."""
        return super().average_over_parts(functions, labels, _sort_quantiles(scores), comm, pool)

    def get_metric_functions(self) -> dict[str, MetricFunction]:
        """Return the loss and the interval's `coverage`, by name."""
        return super().get_metric_functions() | {"coverage": _compute_interval_coverage}


def _compute_interval_coverage(labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
    """Return the weighted fraction of targets between their row's lowest and highest score. Collective."""
    is_covered = (scores.min(axis=0) <= labels.target) & (labels.target <= scores.max(axis=0))
    return compute_weighted_mean(lambda chunk: 1.0 * is_covered[chunk], len(labels), labels.weight, comm)


def _sort_quantiles(scores: Array) -> Array:
    """Return a copy of `scores` [outputs, rows] in which each row's outputs are in ascending order."""
    has_crossing = (scores[1:] < scores[:-1]).any(axis=0)
    sorted_scores = scores.copy()
    sorted_scores[:, has_crossing] = np.sort(scores[:, has_crossing], axis=0)
    return sorted_scores


def _invert_positive_values(values: Array) -> Array:
    """Return 1 / value for the positive `values`, and 0 for the others."""
    return 1 / np.where(values > 0, values, np.inf)


@cache_per_labels
def _split_labels_by_target(labels: Labels, comm: Communicator) -> list[Labels]:
    """Return one `Labels` for each target column. Collective.

    A missing value gets the weight 0, and the target 1, which is valid for every loss.
    """
    missing_masks = np.isnan(labels.target.T)
    missing_counts = comm.allreduce(missing_masks.sum(axis=1))
    labels_by_target = []
    for target, is_missing, missing_count in zip(labels.target.T, missing_masks, missing_counts, strict=True):
        weight = labels.weight
        if missing_count:
            weight = np.where(is_missing, 0.0, 1.0 if weight is None else weight)
        labels_by_target.append(replace(labels, target=np.where(is_missing, 1.0, target), weight=weight))
    return labels_by_target


@cache_per_labels
def _flatten_targets(
    labels: Labels, objective: MultiTargetObjective, comm: Communicator
) -> tuple[Labels, float]:
    """Return the labels of all targets, concatenated as one target, and a factor. Collective.

    The weighted mean loss on those labels, times the factor, is the loss of `objective`.
    """
    labels_by_target = objective.split_labels(labels, comm)
    weights = np.array(
        [np.ones(len(part)) if part.weight is None else part.weight for part in labels_by_target]
    )
    target_offsets = np.arange(len(labels_by_target) + 1) * len(labels)
    weight_sums = compute_group_sums(weights.ravel(), target_offsets, comm)
    loss_scales = objective.compute_loss_scales(labels, comm)
    weights *= (loss_scales / np.where(weight_sums > 0, weight_sums, np.inf))[:, None]
    flat_labels = Labels(np.concatenate([part.target for part in labels_by_target]), weights.ravel())
    return flat_labels, average_defined_values(loss_scales[weight_sums > 0].tolist())


@cache_per_labels
def _evaluate_base_scores(
    labels: Labels, objective: MultiOutputObjective, comm: Communicator
) -> tuple[Array, Array]:
    """Return the losses [targets] and the RMS gradients [outputs] at the base scores. Collective."""
    scores = objective.compute_base_score(labels, comm)[:, None] + get_offsets(labels)
    pool = ThreadPool()
    gradients, hessians = np.ones((2, objective.outputs_per_part, len(labels)))
    losses = np.zeros(len(objective.parts))
    mean_squares = np.zeros((len(objective.parts), objective.outputs_per_part))
    for index, (part, part_labels, part_scores) in enumerate(objective.iter_parts(labels, scores, comm)):
        min_target, max_target = compute_target_range(part_labels, comm)
        if not min_target < max_target:
            continue  # A constant target leaves only rounding errors, which must not be scaled up.
        # The part is copied, since the Huber loss stores a delta when it computes gradients.
        copy.copy(part).compute_gradients(part_labels, part_scores, gradients, hessians, comm, pool)
        absolute_weights = None if part_labels.weight is None else abs(part_labels.weight)
        mean_squares[index] = [
            compute_weighted_mean(squares.__getitem__, len(part_labels), absolute_weights, comm)
            for squares in np.square(gradients)
        ]
        losses[index] = part.compute_loss(part_labels, part_scores, comm, pool)
    return losses, np.sqrt(mean_squares.ravel())
