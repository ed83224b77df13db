"""The data of a trained model, which the file format, the predictor and the exporters read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import ModelSettings
from mpigbdt.dataset.derived import DerivedFeature, extend_schema
from mpigbdt.dataset.schema import Schema
from mpigbdt.errors import InputError
from mpigbdt.model.forest import Forest, build_forest
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.objectives.base import FittedParameters, Objective
from mpigbdt.objectives.registry import make_objective


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """The trees and metadata of a model. The subclass `Model` adds prediction, saving and export.

    A shared tree adds to all outputs; otherwise tree t adds to output t % output_count. A raw score is
    summed in the order ((base_score + offset) + tree 0) + tree 1.

    Threads may share an ensemble: each cached property is complete before it is stored, and never changes.
    """

    schema: Schema
    settings: ModelSettings
    base_score: tuple[float, ...]  # One for each output.
    trees: list[Tree]
    history: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # By data set, metric, round.
    data_hash: str = ""
    chosen: dict[str, Any] = field(default_factory=dict)  # The values selected for `auto` settings.
    threshold: float | None = None  # See `Objective.threshold`. It is not saved.
    initial_model: Self | None = None  # During a job: model.init_model, whose rounds precede `trees`.
    fitted: FittedParameters = field(default_factory=dict)
    derived: tuple[DerivedFeature, ...] = ()  # Trees index these after the schema's features.
    trials: list[dict[str, Any]] = field(default_factory=list)  # The trials of `tune`, best first.

    def __repr__(self) -> str:
        feature_count = len(self.schema.features)
        return f"<Model: {self.settings.objective}, {self.rounds} rounds, {feature_count} features>"

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields to pickle, without the cached properties."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    @property
    def output_count(self) -> int:
        """The number of raw scores per row."""
        return len(self.base_score)

    @property
    def rounds(self) -> int:
        """The number of boosting rounds."""
        return len(self.trees) // self.objective.trees_per_round

    @property
    def feature_names(self) -> Sequence[str]:
        """The names of the features, in the order that the columns of a NumPy array must have."""
        return self.schema.feature_names if self.schema.is_wide else list(self.schema.feature_names)

    @property
    def classes(self) -> list[str]:
        """The class labels, in the order of the probability columns. It is empty for other tasks."""
        return list(self.schema.classes)

    @cached_property
    def objective(self) -> Objective:
        """The objective, with this model's `threshold` and `fitted` parameters."""
        objective = make_objective(self.settings.objective, self.settings, self.schema)
        objective.threshold = self.threshold
        objective.fitted = self.fitted
        for part in objective.parts or [objective]:
            part.has_final_scores = True
        return objective

    @cached_property
    def forest(self) -> Forest:
        """The trees as flat arrays."""
        return build_forest(self.trees, self.schema.get_category_counts())

    @cached_property
    def has_ordinal_features(self) -> bool:
        """Whether any feature has the kind `ordinal`."""
        return any(feature.kind == "ordinal" for feature in self.schema.non_numeric_features.values())

    @cached_property
    def expanded(self) -> Self:
        """The equivalent model for a table that has the derived features as ordinary columns."""
        if not self.derived:
            return self
        return replace(self, schema=extend_schema(self.schema, self.derived), derived=())

    @cached_property
    def compact(self) -> Self:
        """The equivalent model for a table of only the split features; with derived features, this model."""
        if self.derived:
            return self
        used_features = self.forest.used_features
        features = tuple(self.schema.features[index] for index in used_features.tolist())
        columns = (*self.schema.roles.values(), *(feature.name for feature in features))
        trees = [
            replace(tree, feature=np.where(tree.left == LEAF, LEAF, used_features.searchsorted(tree.feature)))
            for tree in self.trees
        ]
        return replace(self, schema=replace(self.schema, features=features, columns=columns), trees=trees)

    @property
    def reported(self) -> Self:
        """The model whose features summaries and outputs list: `compact` if the table is wide, else this."""
        return self.compact if self.schema.is_wide else self

    def first_rounds(self, rounds: int | None) -> Self:
        """Return the model truncated to its first `rounds` rounds. None keeps all rounds."""
        if rounds is None:
            return self
        if not 0 <= rounds <= self.rounds:
            raise InputError(
                f"rounds must be from 0 to {self.rounds}, not {rounds}: the model has {self.rounds}"
            )
        trees = self.trees[: rounds * self.objective.trees_per_round]
        return replace(self, trees=trees, fitted=self.fitted if rounds == self.rounds else {})

    def with_threshold(self, threshold: float | None) -> Self:
        """Return a copy that predicts the positive class from the probability `threshold`, if not None."""
        if threshold is not None and len(self.classes) != 2:
            raise InputError(
                f"--threshold {threshold} needs a model with 2 classes, but this one has {len(self.classes)}"
            )
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"--threshold must be a probability from 0 to 1, not {threshold}")
        return replace(self, threshold=threshold)

    def prepend_initial_model(self) -> Self:
        """Return the model with the trees of `initial_model` first, and NaN in `history` for their rounds."""
        initial_model = self.initial_model
        if initial_model is None:
            return self
        return replace(
            self,
            trees=initial_model.trees + self.trees,
            history=self._map_history(lambda curve: [np.nan] * initial_model.rounds + curve),
            initial_model=None,
            derived=initial_model.derived,
        )

    def strip_initial_model(self, initial_model: Self) -> Self:
        """Return the model without the rounds of `initial_model`. This reverses `prepend_initial_model`."""
        return replace(
            self,
            trees=self.trees[len(initial_model.trees) :],
            history=self._map_history(lambda curve: curve[initial_model.rounds :]),
            initial_model=initial_model,
            derived=(),
        )

    def _map_history(self, transform: Callable[[list[float]], list[float]]) -> dict[str, Any]:
        """Return `history` with `transform` applied to each learning curve."""
        return {
            dataset_name: {metric_name: transform(curve) for metric_name, curve in curves.items()}
            for dataset_name, curves in self.history.items()
        }

    def distribute_to_inputs(self, values: Array) -> Array:
        """Reduce `values` [features + derived, ...] to [features, ...].

        The value of each derived feature is divided equally among its inputs.
        """
        feature_count = len(self.schema.features)
        totals = values[:feature_count].astype(np.float64)
        for feature, value in zip(self.derived, values[feature_count:], strict=True):
            totals[list(feature.inputs)] += value / len(feature.inputs)
        return totals

    def with_derived_features(self, derived: Sequence[DerivedFeature]) -> Self:
        """Return the model with its trees reindexed for `derived`.

        `derived` must contain an equal of each derived feature that the trees split on.
        """
        feature_count = len(self.schema.features)
        index_by_identity = {feature.identity: index for index, feature in enumerate(derived)}
        derived_indexes = [
            feature_count + index_by_identity.get(feature.identity, 0) for feature in self.derived
        ]
        # The last entry maps LEAF, which is -1, to itself.
        new_indexes = np.array([*range(feature_count), *derived_indexes, LEAF], np.int32)
        trees = [replace(tree, feature=new_indexes[tree.feature]) for tree in self.trees]
        return replace(self, trees=trees, derived=tuple(derived))

    def drop_unused_derived(self) -> Self:
        """Return the model without the derived features that no tree splits on."""
        if not self.derived:
            return self
        derived_indexes = self.forest.used_features - len(self.schema.features)
        return self.with_derived_features([self.derived[index] for index in derived_indexes if index >= 0])

    def to_separate_trees(self) -> Self:
        """Return the equivalent model in which each shared tree is replaced by one tree per output."""
        trees = [
            replace(tree, value=output_values)
            for tree in self.trees
            for output_values in tree.value.reshape(len(tree.left), -1).T
        ]
        settings = self.settings.model_copy(update={"multi_output": "separate"})
        return replace(self, settings=settings, trees=trees)
