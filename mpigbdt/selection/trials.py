"""Plans the trials of `rounds: auto`: short fits that each test one change to the best settings so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mpigbdt.boosting.state import Choices, TrainingState
from mpigbdt.config import ResolvedSettings
from mpigbdt.model.model import Model
from mpigbdt.selection import defaults
from mpigbdt.selection.choices import apply_choices
from mpigbdt.selection.derivation import list_applicable_recipes
from mpigbdt.selection.paired_test import JackknifeScores, PairedDifference, compare_scores

type Alternatives = dict[str, Sequence[Any]]  # The values to try, by setting.

_ALTERNATIVES_BY_MIN_ROWS: dict[int, Alternatives] = {
    0: {"max_depth": (2, 1)},
    1_000: {"max_depth": (4, 10), "feature_sample": (0.25, 1.0)},
}
# Separate trees, and features derived from dates and categories, gain enough to be tried on larger tables.
_LARGE_TRIAL_ROW_COUNTS = range(defaults.MIN_ROWS_TO_HOLD_OUT, 1_000_000)
_MAX_RANDOM_THRESHOLD_FEATURES = 1_000  # Random thresholds need every feature stored densely.
_TRIAL_LEARNING_RATE = 0.15
_SHARED_TRIAL_LEARNING_RATE = 0.3  # Strongly regularized shared trees take short steps.
_TRIAL_ROUNDS = 300
_MAX_SEPARATE_OUTPUTS = 32  # The time of separate trees is proportional to the number of outputs.
_MIN_FEATURES_FOR_SMALL_SAMPLE = 32  # With this many features, shared trees need only a quarter of them.

_MIN_FOLD_COUNT_BY_MIN_ROWS = {0: 3, 1_000: 1}
# A trial gets another fold while its lead is under this many standard errors, and a useful gain plausible.
_DECISIVE_STANDARD_ERRORS = 3.0
_MIN_USEFUL_GAIN = 0.005  # It is a fraction of the score.
_PLAUSIBLE_STANDARD_ERRORS = 0.5
# Derived features gain more at the final rate than in a trial, and let later changes gain too.
_PLAUSIBLE_STANDARD_ERRORS_FOR_DERIVE = 2.0
# A far larger model must lead by this fraction of the score, and one of twice the size by a third of that.
_MAX_SIZE_PENALTY = 0.015
_NEGLIGIBLE_NODES = 1_000  # The penalty fades for fits of fewer nodes.


def _can_try_separate_trees(model: Model) -> bool:
    """Return whether the targets or quantiles of `model` share their trees only by default."""
    settings = model.settings
    is_fixed = "multi_output" not in model.chosen or settings.init_model or any(settings.monotone.values())
    return (
        not is_fixed
        and model.objective.prefers_shared_trees()
        and 1 < len(model.objective.parts) <= _MAX_SEPARATE_OUTPUTS
    )


def can_try_random_thresholds(model: Model) -> bool:
    """Return whether a trial of `model` may use random thresholds, if the table is dense enough."""
    feature_count = len(model.schema.features)
    has_ordered_feature = len(model.schema.get_category_counts()) < feature_count
    is_narrow = feature_count <= _MAX_RANDOM_THRESHOLD_FEATURES
    return "random_thresholds" in model.chosen and has_ordered_feature and is_narrow


def get_base_alternatives(model: Model, row_count: int) -> Alternatives:
    """Return the values of `max_depth` and `feature_sample` to try on a table of `row_count` rows."""
    alternatives = dict(defaults.get_by_row_count(_ALTERNATIVES_BY_MIN_ROWS, row_count))
    alternatives["max_depth"] = [
        defaults.raise_depth_for_leaves(depth, model.settings.max_leaves)
        for depth in alternatives["max_depth"]
    ]
    return alternatives


def _get_alternatives(model: Model, row_count: int) -> Alternatives:
    """Return the values to try for each numeric setting, adapted to the objective of `model`."""
    alternatives = get_base_alternatives(model, row_count)
    if model.objective.trees_per_round >= model.objective.output_count:
        if not model.objective.has_unit_hessians:
            alternatives["min_child_weight"] = (0.0,)
        return alternatives
    if not defaults.has_regularized_shared_trees(model, row_count):
        return {"max_depth": alternatives["max_depth"]}  # Other settings gain little on shared trees.
    has_few_features = len(model.schema.features) < _MIN_FEATURES_FOR_SMALL_SAMPLE
    return {
        "feature_sample": (0.7,) if has_few_features else (),
        "l2": (float(model.settings.l2) / defaults.SHARED_TARGETS_L2_FACTOR,),
    }


def expand_alternatives(model: Model, alternatives: Mapping[str, Sequence[Any]]) -> list[Choices]:
    """Return one change for each value in `alternatives` whose setting was `auto` in `model`.

    A chosen value of 0 is kept, such as the depth of a tree that `max_leaves` limits instead.
    """
    return [{key: value} for key, values in alternatives.items() if model.chosen.get(key) for value in values]


def plan_trials(model: Model, row_count: int, allows_random_thresholds: bool = True) -> list[Choices]:
    """Return the changes to try in order on a table of `row_count` rows, each on top of the best so far.

    The first is the change to separate trees, on which the others depend, or else the baseline, which
    changes nothing. `preset: fast` has no trials.
    """
    if model.settings.preset == "fast":
        return []
    can_derive = "derive" in model.chosen and row_count in _LARGE_TRIAL_ROW_COUNTS
    recipes = list_applicable_recipes(model) if can_derive else []
    changes: list[Choices] = [{"derive": [recipe]} for recipe in recipes if recipe != "pairs"]
    if row_count in defaults.TRIAL_ROW_COUNTS:
        if row_count >= defaults.MIN_ROWS_TO_SAMPLE:
            if "pairs" in recipes:
                changes.append({"derive": ["pairs"]})
            if allows_random_thresholds and can_try_random_thresholds(model):
                changes.append({"random_thresholds": True})
        alternatives = _get_alternatives(model, row_count)
        changes += expand_alternatives(model, alternatives)
        if (min_leaf_rows := defaults.get_min_tried_leaf_rows(model)) < int(model.settings.min_samples_leaf):
            # `expand_alternatives` omits a 0 that has won its trial, which would shift the next index.
            if "min_child_weight" in alternatives and model.chosen.get("min_child_weight") == 0:
                changes.append({"min_child_weight": 0.0})
            changes.append({"min_samples_leaf": min_leaf_rows})
    if row_count in _LARGE_TRIAL_ROW_COUNTS and _can_try_separate_trees(model):
        return [defaults.choose_for_separate_trees(model, row_count), *changes]
    return [{}, *changes] if changes else []


def list_job_trials(
    state: TrainingState, row_count: int, allows_random_thresholds: bool = True
) -> list[Choices]:
    """Return the changes of all trials of a job: from `state.trial_planner`, or else from `plan_trials`."""
    model = state.model
    if state.trial_planner:
        return state.trial_planner(model, row_count)
    # The settings of a resumed trial may differ from the best choices so far.
    return plan_trials(apply_choices(model, model.chosen), row_count, allows_random_thresholds)


def list_pending_trials(
    state: TrainingState, row_count: int, allows_random_thresholds: bool = True
) -> list[Choices]:
    """Return the changes of the trials that have no score in `state` yet."""
    changes = list_job_trials(state, row_count, allows_random_thresholds)
    model = state.model
    # A lone trial begins with separate trees, so shared ones are the search of an earlier release.
    if len(changes) == 1 and model.trees and not state.trial_fits and model.settings.multi_output == "shared":
        return []
    return changes[len(state.trial_scores) :]


def merge_recipes(model: Model, change: Choices) -> Choices:
    """Return `change`. If it sets `derive`, its recipe is appended to those that `model` already has."""
    accepted_recipes = model.settings.derive
    if "derive" in change and isinstance(accepted_recipes, list):
        return {"derive": accepted_recipes + change["derive"]}
    return change


def make_trial_settings(model: Model, row_count: int) -> ResolvedSettings:
    """Return the settings of `model` for a trial, with few rounds and a high learning rate."""
    is_regularized = defaults.has_regularized_shared_trees(model, row_count)
    min_learning_rate = _SHARED_TRIAL_LEARNING_RATE if is_regularized else _TRIAL_LEARNING_RATE
    learning_rate = max(float(model.settings.learning_rate), min_learning_rate)
    return defaults.resolve_settings(
        model,
        learning_rate=learning_rate,
        rounds=_TRIAL_ROUNDS,
        early_stopping_rounds=defaults.choose_early_stopping_rounds(learning_rate),
        early_stopping_min_delta=0.0,  # It would add an error of that size to the scores that are compared.
        calibrate=False,
    )


def get_min_fold_count(row_count: int) -> int:
    """Return the number of folds on which every trial on a table of `row_count` rows is fitted."""
    return defaults.get_by_row_count(_MIN_FOLD_COUNT_BY_MIN_ROWS, row_count)


class FitSummary(NamedTuple):
    """The result of one fit of a trial, at its best round."""

    metric_value: float  # It is the first metric on the holdout.
    metric_scale: float  # The thresholds for a gain are fractions of it.
    node_count: float
    jackknife_scores: JackknifeScores

    @classmethod
    def from_numbers(cls, numbers: list[float]) -> FitSummary:
        """Convert the result of `to_numbers`."""
        metric_value, metric_scale, node_count, *jackknife_scores = numbers
        return cls(metric_value, metric_scale, node_count, jackknife_scores)

    def to_numbers(self) -> list[float]:
        """Convert to a flat list, as `TrainingState.trial_fits` holds it."""
        return [self.metric_value, self.metric_scale, float(self.node_count), *self.jackknife_scores]


@dataclass(frozen=True)
class Comparison:
    """A candidate's lead over the best settings so far, and the lead that would pay for its size."""

    difference: PairedDifference
    min_lead: float  # It is negative if the candidate's model is smaller.
    metric_scale: float

    def is_accepted(self) -> bool:
        """Return whether the candidate is to replace the best settings."""
        return self.difference.is_significant(self.min_lead)

    def is_open(self, change: Choices) -> bool:
        """Return whether the trial of `change` is worth another fold."""
        difference = self.difference
        margin = difference.lead - self.min_lead
        if margin >= _DECISIVE_STANDARD_ERRORS * difference.standard_error:
            return False
        factor = _PLAUSIBLE_STANDARD_ERRORS_FOR_DERIVE if "derive" in change else _PLAUSIBLE_STANDARD_ERRORS
        return margin + factor * difference.standard_error > _MIN_USEFUL_GAIN * self.metric_scale


def compare_fits(best_fits: Sequence[FitSummary], candidate_fits: Sequence[FitSummary]) -> Comparison:
    """Compare the fits of a candidate with those of the best settings so far, on the same folds."""
    difference = compare_scores(
        [fit.jackknife_scores for fit in best_fits], [fit.jackknife_scores for fit in candidate_fits]
    )
    best_size = sum(fit.node_count for fit in best_fits)
    candidate_size = sum(fit.node_count for fit in candidate_fits)
    growth = (candidate_size - best_size) / (candidate_size + best_size + _NEGLIGIBLE_NODES * len(best_fits))
    metric_scale = sum(fit.metric_scale for fit in best_fits) / len(best_fits)
    return Comparison(difference, _MAX_SIZE_PENALTY * growth * metric_scale, metric_scale)
