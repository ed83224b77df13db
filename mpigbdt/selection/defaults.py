"""Chooses the initial values of the `auto` settings from the table's size, outputs and labels."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mpigbdt.boosting.state import Choices
from mpigbdt.compiled.types import Array
from mpigbdt.config import ModelSettings, ResolvedSettings
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import Labels
from mpigbdt.errors import InputError
from mpigbdt.model.model import Model
from mpigbdt.objectives.base import Objective
from mpigbdt.objectives.parameters import reject_ignored_parameters
from mpigbdt.objectives.registry import OBJECTIVES
from mpigbdt.objectives.weights import estimate_min_rows_for_positive_weight, validate_weights_by_output
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.quantiles import compute_group_quantiles
from mpigbdt.selection.choices import DISABLED_UNTIL_TRIAL

MAX_AUTO_ROUNDS = 5_000
ROUNDS_WITHOUT_HOLDOUT = 100
HOLDOUT_FRACTION = 0.2
MIN_ROWS_TO_HOLD_OUT = 50
MIN_ROWS_TO_SAMPLE = 200
# On larger tables, trials cost more time than they are worth.
TRIAL_ROW_COUNTS = range(MIN_ROWS_TO_HOLD_OUT, 100_000)
_MAX_TRIAL_SAMPLE_ROWS = 100_000

# A tree that several targets share also fits the targets that it was not grown for. So it starts strongly
# regularized, and trials undo that where it is harmful.
SHARED_TARGETS_L2_FACTOR = 20
_SHARED_TARGETS_CHOICES = {"max_depth": 6, "feature_sample": 0.25}
_SHARING_DEPENDENT_KEYS = ("learning_rate", "max_depth", "feature_sample")

# Larger tables reach the same loss at a higher learning rate, and so in fewer rounds.
_LEARNING_RATE_BY_MIN_ROWS = {0: 0.03, 50_000: 0.05, 200_000: 0.15, 2_000_000: 0.2}
_MIN_RATE_TIMES_ROUNDS = 10.0  # With less, a model with a fixed number of rounds underfits.
_MAX_LEARNING_RATE = 0.5
_DEPTH_BY_MIN_ROWS = {0: 4, 1_000: 7}
# Larger tables tolerate a smaller sample by gradient, but 0.1 still costs accuracy at 5,000,000 rows.
_GRADIENT_ROW_SAMPLE_BY_MIN_ROWS = {0: 0.7, 200_000: 0.5, 2_000_000: 0.3}

# With `preset: fast` and `rounds: auto`, these replace the other defaults.
_FAST_CHOICES_BY_MIN_ROWS: dict[int, Choices] = {
    0: {"learning_rate": 0.07},
    1_000: {"learning_rate": 0.07, "feature_sample": 0.3},
    50_000: {"learning_rate": 0.1},
    200_000: {"learning_rate": 0.2},
    2_000_000: {"learning_rate": 0.3},
}

# Leaves of fewer rows make up a third of a long fit's nodes, and rarely lower its loss. A trial checks that.
BASELINE_LEAF_ROWS = 5
_BASELINE_LEAF_ROW_COUNTS = range(1_000, TRIAL_ROW_COUNTS.stop)
_MIN_COMMON_CLASS_ROWS = 50
# A class whose hessian unit is a smaller fraction of another's is not meant to be learned.
_MIN_HESSIAN_UNIT_FRACTION = 2**-20
_MIN_NEWTON_DENOMINATOR = 1e-3  # It bounds a leaf's hessian sum plus `l2`, in hessian units.
_MAX_LEAF_SIZE_DIVISOR = 10  # An automatic `min_samples_leaf` is at most the row count divided by this.

# The rate rises in proportion to the nodes that the trials' curve predicts beyond this number.
_MAX_NODES_AT_BASE_RATE = 75_000
_MAX_RATE_FACTOR = 2.0  # Twice the rate halves the nodes for about 1% of RMSE.

# A long curve gains little in any one window, so a larger value would cut several percent off its tail.
_MIN_DELTA_BY_PRESET = {"balanced": 0.0002, "fast": 0.001}
_STOPPING_ROUNDS_TIMES_RATE = 3
_MIN_STOPPING_ROUNDS = 20
_MAX_STOPPING_ROUNDS = 500
_REFIT_ROUND_FACTOR = 1.15


def choose_by_size(requested_settings: ModelSettings, objective_name: str, row_count: int) -> Choices:
    """Return values for the `auto` settings that depend only on `row_count`, `rounds` and `preset`."""
    reject_ignored_parameters(requested_settings, objective_name)
    objective_type = OBJECTIVES[objective_name]
    rounds = requested_settings.rounds
    learning_rate = get_by_row_count(_LEARNING_RATE_BY_MIN_ROWS, row_count)
    if rounds != "auto":
        rate_for_rounds = float(f"{_MIN_RATE_TIMES_ROUNDS / rounds:.2g}")
        learning_rate = max(learning_rate, min(rate_for_rounds, _MAX_LEARNING_RATE))
    if requested_settings.growth == "leafwise" and requested_settings.max_leaves:
        max_depth = 0
    else:
        max_depth = raise_depth_for_leaves(
            get_by_row_count(_DEPTH_BY_MIN_ROWS, row_count), requested_settings.max_leaves
        )
    is_sampled = row_count >= MIN_ROWS_TO_SAMPLE
    default_values: Choices = {
        "objective": objective_name,
        "learning_rate": learning_rate,
        "max_depth": max_depth,
        "row_sample": 0.9 if is_sampled else 1.0,
        "feature_sample": 0.5 if is_sampled else 1.0,
    }
    if is_sampled and requested_settings.sampling_method == "gradient":
        default_values["row_sample"] = get_by_row_count(_GRADIENT_ROW_SAMPLE_BY_MIN_ROWS, row_count)
    if rounds == "auto":
        default_values["early_stopping_min_delta"] = _MIN_DELTA_BY_PRESET[requested_settings.preset]
        if requested_settings.preset == "fast":
            default_values |= get_by_row_count(_FAST_CHOICES_BY_MIN_ROWS, row_count)
    default_values["learning_rate"] = max(
        default_values["learning_rate"], objective_type.min_auto_learning_rate
    )
    if objective_type.can_calibrate:
        default_values["calibrate"] = rounds == "auto" or bool(requested_settings.early_stopping_rounds)
    choices = _filter_auto_keys(requested_settings, default_values)
    if rounds == "auto":
        choices |= choose_for_trials(requested_settings)
    return choices


def raise_depth_for_leaves(depth: int, max_leaves: int | None) -> int:
    """Return `depth`, or the minimum depth that allows `max_leaves` leaves if that is greater."""
    return max(depth, ((max_leaves or 1) - 1).bit_length())


def choose_for_trials(requested_settings: ModelSettings) -> Choices:
    """Return the initial values of the `auto` settings that only a trial can enable.

    An explicit `method` excludes `random_thresholds` from the result, and so from the trials.
    """
    choices = _filter_auto_keys(requested_settings, DISABLED_UNTIL_TRIAL)
    if "method" in requested_settings.model_fields_set:
        choices.pop("random_thresholds", None)
    return choices


def choose_for_outputs(
    requested_settings: ModelSettings, objective: Objective, learning_rate: float
) -> Choices:
    """Return `multi_output` for several outputs, and `learning_rate` adapted to it, where they are `auto`."""
    if objective.output_count == 1:
        return {}
    requested_mode = requested_settings.multi_output
    is_constrained = any(requested_settings.monotone.values())
    if is_constrained and requested_mode == "shared":
        raise InputError(
            "model.monotone needs a tree for each output, but model.multi_output is shared: "
            "set model.multi_output to separate"
        )
    default_mode = "shared" if objective.prefers_shared_trees() and not is_constrained else "separate"
    default_values: Choices = {"multi_output": default_mode}
    if (default_mode if requested_mode == "auto" else requested_mode) == "shared":
        default_values["learning_rate"] = max(learning_rate, objective.min_shared_learning_rate)
    return _filter_auto_keys(requested_settings, default_values)


def choose_by_labels(
    settings: ModelSettings, objective: Objective, labels: Labels, comm: Communicator
) -> Choices:
    """Return values for the `auto` settings that regularize leaves, on the scale of the weights and targets.

    `labels` has the local training rows. This is collective.
    """
    validate_weights_by_output(objective, labels, comm)
    if labels.event is not None and not any(comm.allgather(labels.event.any())):
        raise InputError(
            f"no row has an event: the data.event column {objective.schema.roles['event']!r} is never 1; "
            "expected at least one event"
        )
    results_by_target = [
        _compute_hessian_unit(target_objective, target_labels, comm)
        for target_objective, target_labels in objective.pair_parts_with_labels(labels, comm)
    ]
    hessian_unit, rarest_class_count = map(min, zip(*results_by_target, strict=True))
    min_leaf_rows = max(
        objective.get_min_auto_leaf_rows(), round(estimate_min_rows_for_positive_weight(labels, comm))
    )
    row_count = comm.allreduce_sum(len(labels))
    has_common_classes = rarest_class_count >= _MIN_COMMON_CLASS_ROWS
    is_trial_baseline = settings.rounds == "auto" and row_count in TRIAL_ROW_COUNTS
    can_raise_leaf_rows = is_trial_baseline and settings.preset != "fast" and min_leaf_rows <= 1
    if can_raise_leaf_rows and row_count in _BASELINE_LEAF_ROW_COUNTS and has_common_classes:
        min_leaf_rows = BASELINE_LEAF_ROWS
    if objective.has_unit_hessians:
        local_min_weight = _get_absolute_weights(labels).min(initial=np.inf)
        min_child_weight = float(comm.allreduce(np.array([local_min_weight]), "min")[0])
    elif is_trial_baseline and has_common_classes:
        min_child_weight = hessian_unit  # It guards against noise, unless a trial shows that it underfits.
    elif settings.l2 == "auto":
        # Rows of a rare class have tiny hessians, and a limit would deny them a separate leaf.
        min_child_weight = 0.0
    else:
        min_child_weight = max(0.0, _MIN_NEWTON_DENOMINATOR * hessian_unit - settings.l2)
    default_values: Choices = {
        "l2": hessian_unit,
        "min_child_weight": min_child_weight,
        "min_samples_leaf": max(1, min(min_leaf_rows, row_count // _MAX_LEAF_SIZE_DIVISOR)),
    }
    return _filter_auto_keys(settings, default_values)


def has_regularized_shared_trees(model: Model, row_count: int) -> bool:
    """Return whether `model` starts strongly regularized because several targets share its trees."""
    has_shared_targets = len(model.schema.targets) > 1 and model.settings.multi_output == "shared"
    has_auto_rounds = model.settings.rounds == "auto"
    return has_shared_targets and has_auto_rounds and MIN_ROWS_TO_SAMPLE <= row_count < TRIAL_ROW_COUNTS.stop


def choose_for_shared_targets(model: Model, row_count: int) -> Choices:
    """Return stronger regularization for the chosen settings, if several targets share the trees.

    A chosen value of 0, such as an unlimited depth, is not changed.
    """
    if not has_regularized_shared_trees(model, row_count):
        return {}
    choices: Choices = _SHARED_TARGETS_CHOICES | {"l2": float(model.settings.l2) * SHARED_TARGETS_L2_FACTOR}
    choices["max_depth"] = raise_depth_for_leaves(choices["max_depth"], model.settings.max_leaves)
    return {key: value for key, value in choices.items() if model.chosen.get(key)}


def choose_for_separate_trees(model: Model, row_count: int) -> Choices:
    """Return the choices that give each output of `model` its own trees, with their default settings."""
    requested_settings = model.settings.model_copy(update=dict.fromkeys(_SHARING_DEPENDENT_KEYS, "auto"))
    choices = choose_by_size(requested_settings, model.settings.objective, row_count)
    choices = {key: choices[key] for key in _SHARING_DEPENDENT_KEYS}
    if has_regularized_shared_trees(model, row_count):
        choices["l2"] = float(model.settings.l2) / SHARED_TARGETS_L2_FACTOR
    changes = {key: value for key, value in choices.items() if model.chosen.get(key, value) != value}
    return {"multi_output": "separate"} | changes


def count_trial_rows(row_count: int) -> int:
    """Return how many of `row_count` rows a trial trains and is scored on. The rest is left out."""
    return min(row_count, _MAX_TRIAL_SAMPLE_ROWS)


def choose_rate_for_curve(learning_rate: float, node_count: float, row_count: int) -> float:
    """Return `learning_rate`, raised if its curve would be so long that the model has `node_count` nodes.

    The factor applies to the rate for `row_count` rows. An objective's own minimum rate is already so high
    that a multiple would cost several percent of loss.
    """
    factor = min(node_count / _MAX_NODES_AT_BASE_RATE, _MAX_RATE_FACTOR)
    raised_rate = factor * get_by_row_count(_LEARNING_RATE_BY_MIN_ROWS, row_count)
    return max(learning_rate, float(f"{raised_rate:.2g}"))


def get_min_tried_leaf_rows(model: Model) -> int:
    """Return the lowest `min_samples_leaf` that a trial of `model` may use."""
    is_trial_baseline = model.chosen.get("min_samples_leaf") == BASELINE_LEAF_ROWS
    return 1 if is_trial_baseline else int(model.settings.min_samples_leaf)


def _get_absolute_weights(labels: Labels) -> Array:
    """Return the absolute weights [rows], which are 1 if `labels` has none."""
    return np.ones(len(labels)) if labels.weight is None else abs(labels.weight)


def _compute_hessian_unit(objective: Objective, labels: Labels, comm: Communicator) -> tuple[float, int]:
    """Return the weighted hessian of a typical observation, and the observation count of the rarest class.

    The unit is the lower quartile, in the class where that is smallest. It is 1 for unweighted numbers and
    classes, and for counts that are mostly small. A count or an amount of zero is not an observation.
    This is collective.
    """
    hessians = _get_absolute_weights(labels) * objective.measure_hessian_scale(labels, comm)
    is_observation = hessians > 0
    class_indices = (labels.target if objective.schema.classes else np.zeros(len(labels)))[is_observation]
    class_count = max(len(objective.schema.classes), 1)
    order = np.argsort(class_indices, kind="stable")
    class_offsets = np.searchsorted(class_indices[order], np.arange(class_count + 1))
    quartiles = compute_group_quantiles(hessians[is_observation][order], None, class_offsets, 0.25, comm)
    class_units = quartiles[quartiles > 0].tolist() or [1.0]
    hessian_unit = max(min(class_units), max(class_units) * _MIN_HESSIAN_UNIT_FRACTION)
    return hessian_unit, int(comm.allreduce(np.diff(class_offsets)).min())


def _filter_auto_keys(settings: ModelSettings, default_values: Choices) -> Choices:
    """Return the items of `default_values` whose setting is `auto` in `settings`."""
    return {key: value for key, value in default_values.items() if getattr(settings, key) == "auto"}


def get_by_row_count[T](values_by_min_rows: Mapping[int, T], row_count: int) -> T:
    """Return the value under the largest key that does not exceed `row_count`."""
    return values_by_min_rows[max(min_rows for min_rows in values_by_min_rows if min_rows <= row_count)]


def build_model_settings(
    requested_settings: ModelSettings, choices: Choices, schema: Schema
) -> ModelSettings:
    """Return the settings that a model records: with `choices` applied, and with columns given by name."""

    def get_feature_name(column: int | str) -> str:
        return schema.features[schema.find_feature_index(column)].name

    monotone = {get_feature_name(column): sign for column, sign in requested_settings.monotone.items()}
    for feature in schema.non_numeric_features.values():
        if feature.kind == "categorical" and monotone.get(feature.name):
            raise InputError(
                f"model.monotone: {feature.name!r} is categorical, so its values have no order; "
                f"expected the direction 0 for it, not {monotone[feature.name]}"
            )
    interactions = [list(map(get_feature_name, group)) for group in requested_settings.interactions]
    # `choices` lacks these keys if there is one output, no trial, no minimum delta, or nothing to calibrate.
    fallbacks = DISABLED_UNTIL_TRIAL | {"multi_output": "separate", "early_stopping_min_delta": 0.0}
    update = _filter_auto_keys(requested_settings, fallbacks)
    update["calibrate"] = requested_settings.calibrate is True
    update |= choices | {"monotone": monotone, "interactions": interactions}
    return requested_settings.model_copy(update=update)


def choose_early_stopping_rounds(learning_rate: float) -> int:
    """Return the number of rounds without improvement after which a fit at `learning_rate` stops."""
    round_count = _STOPPING_ROUNDS_TIMES_RATE / learning_rate
    return math.ceil(min(max(round_count, _MIN_STOPPING_ROUNDS), _MAX_STOPPING_ROUNDS))


def resolve_settings(model: Model, **overrides: Any) -> ResolvedSettings:
    """Return the settings of `model` for a fit, with `overrides`. `rounds: auto` becomes its maximum."""
    if model.settings.rounds == "auto":
        overrides.setdefault("rounds", MAX_AUTO_ROUNDS)
    return ResolvedSettings.from_settings(model.settings, **overrides)


def make_search_settings(settings: ResolvedSettings) -> ResolvedSettings:
    """Return the settings of the fit that searches for the value of `rounds: auto`."""
    stopping_rounds = settings.early_stopping_rounds or choose_early_stopping_rounds(settings.learning_rate)
    return replace(settings, rounds=MAX_AUTO_ROUNDS, early_stopping_rounds=stopping_rounds)


def choose_refit_rounds(best_round: int) -> int:
    """Return the rounds of the refit on all rows, which supports more than `best_round` of the search."""
    return min(round(best_round * _REFIT_ROUND_FACTOR), MAX_AUTO_ROUNDS)
