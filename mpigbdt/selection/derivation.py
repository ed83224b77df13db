"""Chooses and computes the derived features of one fit, from only that fit's training rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mpigbdt.boosting.booster import Booster, Callback, fit_model
from mpigbdt.boosting.state import Choices
from mpigbdt.compiled.types import Array
from mpigbdt.config import ResolvedSettings
from mpigbdt.dataset.appending import append_columns
from mpigbdt.dataset.binned import BinnedDataset
from mpigbdt.dataset.derived import (
    ARITHMETIC_FORMULAS,
    CALENDAR_FORMULAS,
    STATISTICS,
    DerivedFeature,
    extend_schema,
)
from mpigbdt.dataset.holdouts import RowSubset
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import extract_column
from mpigbdt.model.model import Model
from mpigbdt.model.summary import sum_by_feature
from mpigbdt.objectives.registry import make_objective
from mpigbdt.selection.category_statistics import CategoryEncoder
from mpigbdt.selection.defaults import BASELINE_LEAF_ROWS
from mpigbdt.selection.derivation_cache import DerivationCache

_MAX_TABLE_FEATURES = 2_000  # Prediction with derived features stores the zeros of a sparse table.
_MIN_ENCODED_CATEGORIES = 32
_MAX_ENCODED_OUTPUTS = 8  # Each output gets its own effect feature.
# Only this many columns of a kind are inputs. Categorical and numeric ones are ranked by a pilot fit.
_MAX_SINGLE_COLUMNS = 16
_MAX_PAIRED_CATEGORICAL_COLUMNS = 9
_MAX_PAIRED_NUMERIC_COLUMNS = 6
_MAX_EXAMINED_NUMERIC_COLUMNS = 18
_MAX_ARITHMETIC_FEATURES = 12  # This many sums, differences and ratios are kept.
_PILOT_SETTINGS: Choices = {
    "rounds": 30,
    "learning_rate": 0.3,
    "max_depth": 5,
    "feature_sample": 0.5,
    "sampling_method": "uniform",
    "random_thresholds": False,
    "derive": "none",
    "calibrate": False,
    "metrics": [],
    "early_stopping_rounds": None,
    "early_stopping_min_delta": 0.0,
}
_MAX_PILOT_SAMPLE_ROWS = 50_000  # The limit applies to each tree.

_COMMON_REQUIREMENTS = (
    f"not under model.monotone, at most {_MAX_TABLE_FEATURES:,} features, and no model.init_model"
)
RECIPE_REQUIREMENTS = {
    "calendar": f"a date column {_COMMON_REQUIREMENTS}",
    "categories": (
        f"at most {_MAX_ENCODED_OUTPUTS} outputs, "
        f"a column of {_MIN_ENCODED_CATEGORIES} categories {_COMMON_REQUIREMENTS}"
    ),
    "pairs": f"two numeric columns {_COMMON_REQUIREMENTS}",
}


class _FeatureCandidate(NamedTuple):
    """A derived feature. A target statistic also has its out-of-fold values for the local training rows."""

    feature: DerivedFeature
    out_of_fold_values: Array | None = None


def list_applicable_recipes(model: Model) -> list[str]:
    """Return the values of `model.derive` that can derive a feature from the table of `model`."""
    if len(model.schema.features) > _MAX_TABLE_FEATURES or model.settings.init_model:
        return []
    inputs = _group_inputs_by_kind(model.schema, model.settings.monotone)
    category_counts = model.schema.get_category_counts()
    has_high_cardinality = any(
        category_counts[index] >= _MIN_ENCODED_CATEGORIES for index in inputs["categorical"]
    )
    is_applicable = {
        "calendar": bool(inputs["datetime"]),
        "categories": has_high_cardinality and model.objective.output_count <= _MAX_ENCODED_OUTPUTS,
        "pairs": len(inputs["numeric"]) > 1,
    }
    return [recipe for recipe in is_applicable if is_applicable[recipe]]


def _group_inputs_by_kind(schema: Schema, monotone: Mapping[int | str, int]) -> dict[str, list[int]]:
    """Return the indices of the features without a monotone constraint, by feature kind."""
    indices = [index for index, name in enumerate(schema.feature_names) if not monotone.get(name)]
    return {
        kind: [index for index in indices if schema.features[index].kind == kind]
        for kind in ("numeric", "categorical", "datetime")
    }


def derive_features(
    dataset: BinnedDataset,
    rows: RowSubset,
    settings: ResolvedSettings,
    start_model: Model,
    callbacks: Sequence[Callback],
    derivation_cache: DerivationCache,
) -> tuple[BinnedDataset, ResolvedSettings, Model]:
    """Return `dataset`, `settings` and `start_model`, extended by the features of `settings.derive`.

    A `start_model` with trees keeps its features. Pilot fits call `after_pilot_round` of `callbacks`.
    This is collective.
    """
    if not isinstance(settings.derive, list):
        return dataset, settings, start_model
    builder = _FeatureBuilder(dataset, rows, settings, _PilotCallback(callbacks), derivation_cache)
    if start_model.trees:
        features = list(start_model.derived)
    else:
        generators = {
            "calendar": builder.generate_calendar_features,
            "categories": builder.generate_category_features,
            "pairs": builder.generate_arithmetic_features,
        }
        recipes = [recipe for recipe in list_applicable_recipes(start_model) if recipe in settings.derive]
        features = [feature for recipe in recipes for feature in generators[recipe]()]
    if not features:
        return dataset, settings, start_model
    derived, extended_dataset = builder.get_extended_dataset(features)
    start_model = replace(start_model, derived=derived)
    if start_model.trees:
        derived_values = builder.compute_values(builder.add_statistics(features))
        scores = _compute_resumed_scores(dataset, start_model, derived_values)
        extended_dataset = replace(extended_dataset, init_scores=scores)
    return extended_dataset, builder.extend_settings(derived), start_model


def _compute_resumed_scores(
    dataset: BinnedDataset, model: Model, derived_values: list[list[Array]]
) -> list[Array]:
    """Return each table's raw scores [outputs, rows] of `model`, given `derived_values` [feature][table].

    The saved trees were grown on out-of-fold values, and not on those that prediction would look up.
    """
    scores = []
    for table, features, *derived_columns in zip(
        dataset.tables, dataset.raw_features, *derived_values, strict=True
    ):
        columns = [extract_column(features, index) for index in range(len(dataset.schema.features))]
        scores.append(
            model.expanded.compute_raw_scores(
                columns + derived_columns, table.labels.offset, dataset.layout.team.pool
            )
        )
    return scores


class _PilotCallback(Callback):
    """Passes each round of a pilot fit to the `after_pilot_round` hook of the job's callbacks."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        """Store the job's `callbacks`."""
        self._callbacks = callbacks

    def after_round(self, booster: Booster) -> None:
        """Call `after_pilot_round` of each of the job's callbacks."""
        for callback in self._callbacks:
            callback.after_pilot_round(booster)


class _FeatureBuilder:
    """Generates the features of each recipe for one fit. Its methods are collective."""

    def __init__(
        self,
        dataset: BinnedDataset,
        rows: RowSubset,
        settings: ResolvedSettings,
        pilot_callback: Callback,
        derivation_cache: DerivationCache,
    ) -> None:
        """Use the training `rows` of `dataset`, which must hold raw values."""
        self._dataset = dataset
        self._rows = rows
        self._settings = settings
        self._pilot_callback = pilot_callback
        self._comm = dataset.layout.comm
        self._cache = derivation_cache
        # The seed decides the pilot fits' samples and the inner folds of the target statistics.
        self._rows_key = (settings.seed, *self._comm.allgather(sha256(np.packbits(rows.train)).digest()))
        self._inputs = _group_inputs_by_kind(dataset.schema, settings.monotone)
        self._get_train_column = cache(
            lambda index: extract_column(dataset.raw_features[0], index)[rows.train]
        )

    def generate_calendar_features(self) -> Iterator[DerivedFeature]:
        """Yield the calendar fields of the first date columns, without the time of day if it is always 0."""
        for feature_index in self._inputs["datetime"][:_MAX_SINGLE_COLUMNS]:
            for operation in CALENDAR_FORMULAS:
                feature = DerivedFeature(operation, (feature_index,))
                if operation != "time_of_day" or self._is_any_true(
                    feature(self._get_train_column(feature_index)) > 0
                ):
                    yield feature

    def generate_arithmetic_features(self) -> Iterator[DerivedFeature]:
        """Yield the sums, differences and ratios of numeric columns that gain most in a pilot fit."""
        ranked_indices = self._rank_features("numeric")[:_MAX_EXAMINED_NUMERIC_COLUMNS]
        input_indices = [index for index in ranked_indices if self._has_intermediate_value(index)]
        pairs = self._list_allowed_pairs(input_indices[:_MAX_PAIRED_NUMERIC_COLUMNS])
        features = [DerivedFeature(operation, pair) for pair in pairs for operation in ARITHMETIC_FORMULAS]
        if len(features) > _MAX_ARITHMETIC_FEATURES:  # The others would only slow every round.
            gains = self._get_pilot_gains(features)[-len(features) :]
            best_indices = np.argsort(-gains, kind="stable")[:_MAX_ARITHMETIC_FEATURES]
            features = [features[index] for index in sorted(best_indices)]
        yield from features

    def generate_category_features(self) -> Iterator[DerivedFeature]:
        """Yield the target statistics of the most useful high-cardinality columns, and of their pairs.

        They have no values until `add_statistics` computes them.
        """
        category_counts = self._dataset.schema.get_category_counts()
        ranked_indices = self._rank_features("categorical")
        encoded_indices = [
            index for index in ranked_indices if category_counts[index] >= _MIN_ENCODED_CATEGORIES
        ]
        output_count = make_objective(
            self._settings.objective, self._settings, self._dataset.schema
        ).output_count
        input_tuples: list[tuple[int, ...]] = [
            (index,) for index in sorted(encoded_indices[:_MAX_SINGLE_COLUMNS])
        ]
        if output_count == 1:
            pairs = self._list_allowed_pairs(ranked_indices[:_MAX_PAIRED_CATEGORICAL_COLUMNS])
            input_tuples += [pair for pair in pairs if set(pair) & set(encoded_indices)]
        for feature_indices in input_tuples:
            yield DerivedFeature("count", feature_indices)
            yield from (DerivedFeature("effect", feature_indices, index) for index in range(output_count))

    def add_statistics(self, features: Sequence[DerivedFeature]) -> list[_FeatureCandidate]:
        """Return `features`, with the target statistics among them computed from the training rows."""
        candidates = {feature.identity: _FeatureCandidate(feature) for feature in features}
        input_tuples = dict.fromkeys(
            feature.inputs for feature in features if feature.operation in STATISTICS
        )
        if input_tuples:
            encoder = CategoryEncoder(self._dataset, self._rows.train, self._settings)
            for feature_indices in input_tuples:
                columns = [self._get_train_column(index) for index in feature_indices]
                for feature, out_of_fold_values in encoder.encode_columns(feature_indices, columns):
                    candidates[feature.identity] = _FeatureCandidate(feature, out_of_fold_values)
        return [candidates[feature.identity] for feature in features]

    def compute_values(self, candidates: Sequence[_FeatureCandidate]) -> list[list[Array]]:
        """Return the float32 values of `candidates` for the local rows, indexed as [feature][table]."""
        derived_values = []
        for feature, out_of_fold_values in candidates:
            values_by_table = [
                feature(*(extract_column(table_values, index) for index in feature.inputs))
                for table_values in self._dataset.raw_features
            ]
            if out_of_fold_values is not None:
                values_by_table[0][self._rows.train] = out_of_fold_values
            with np.errstate(over="ignore"):
                # Adding 0 turns -0.0 into 0.0.
                derived_values.append([values.astype(np.float32) + 0 for values in values_by_table])
        return derived_values

    def get_extended_dataset(
        self, features: Sequence[DerivedFeature]
    ) -> tuple[tuple[DerivedFeature, ...], BinnedDataset]:
        """Return the result of `_extend_dataset`, which fits on the same rows share."""
        key = (self._rows_key, *(feature.identity for feature in features))
        return self._cache.datasets.get_or_compute(key, partial(self._extend_dataset, features))

    def _extend_dataset(
        self, features: Sequence[DerivedFeature]
    ) -> tuple[tuple[DerivedFeature, ...], BinnedDataset]:
        """Return `features` with their statistics, and the dataset with their columns appended."""
        candidates = self.add_statistics(features)
        derived = tuple(candidate.feature for candidate in candidates)
        schema = extend_schema(self._dataset.schema, derived)
        dataset = append_columns(self._dataset, schema, self.compute_values(candidates), self._settings)
        return derived, replace(dataset, init_scores=())

    def extend_settings(self, derived: tuple[DerivedFeature, ...]) -> ResolvedSettings:
        """Return the settings in which each of `derived` joins the interaction groups of all its inputs."""
        schema = extend_schema(self._dataset.schema, derived)
        names = schema.feature_names
        input_names = {
            name: {names[index] for index in feature.inputs}
            for name, feature in zip(names[-len(derived) :], derived, strict=True)
        }
        interactions = [
            [*group, *(name for name, inputs in input_names.items() if inputs <= set(group))]
            for group in self._settings.interactions
        ]
        return replace(self._settings, interactions=interactions)

    def _is_any_true(self, local_mask: Array) -> bool:
        """Return whether `local_mask` has a true element on any rank."""
        return any(self._comm.allgather(bool(local_mask.any())))

    def _has_intermediate_value(self, feature_index: int) -> bool:
        """Return whether a feature has a training value strictly between its minimum and maximum."""
        column = self._get_train_column(feature_index)
        local_extremes = [np.fmax.reduce(sign * column, initial=-np.inf) for sign in (-1, 1)]
        negated_min, max_value = self._comm.allreduce(np.array(local_extremes, np.float64), "max")
        return self._is_any_true((column > -negated_min) & (column < max_value))

    def _list_allowed_pairs(self, feature_indices: Sequence[int]) -> list[tuple[int, ...]]:
        """Return the pairs of `feature_indices` that `model.interactions` allows in one branch."""
        names = self._dataset.schema.feature_names
        groups = self._settings.interactions
        return [
            pair
            for pair in combinations(sorted(feature_indices), 2)
            if not groups or any({names[index] for index in pair} <= set(group) for group in groups)
        ]

    def _rank_features(self, kind: str) -> list[int]:
        """Return the indices of the input features of `kind`, in descending order of their pilot gain."""
        gains = self._get_pilot_gains([])
        return sorted(self._inputs[kind], key=lambda index: -gains[index])

    def _get_pilot_gains(self, features: Sequence[DerivedFeature]) -> Array:
        """Return each feature's total gain in a pilot fit with the derived `features`, which come last."""
        row_count = self._comm.allreduce_sum(self._rows.train.sum())
        fraction = min(_MAX_PILOT_SAMPLE_ROWS / (row_count * self._settings.row_sample), 1.0)
        settings = self.extend_settings(tuple(features)) if features else self._settings
        # The settings that trials change are fixed, so that their fits share the pilot fits.
        settings = replace(
            settings,
            **_PILOT_SETTINGS,
            row_sample=settings.row_sample * fraction,
            min_child_weight=0.0 if settings.l2 else settings.min_child_weight * fraction,
            min_samples_leaf=max(math.ceil(settings.min_samples_leaf * fraction), BASELINE_LEAF_ROWS),
        )

        def run_pilot_fit() -> Array:
            dataset = self._extend_dataset(features)[1] if features else self._dataset
            rows = replace(self._rows, valid=np.zeros_like(self._rows.train))
            return sum_by_feature(fit_model(dataset, rows, settings, [self._pilot_callback]), "gain")

        key = (self._rows_key, repr(settings), *(feature.identity for feature in features))
        return self._cache.pilot_gains.get_or_compute(key, run_pilot_fit)
