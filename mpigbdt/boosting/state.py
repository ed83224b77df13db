"""The state of a job between two rounds, which is sufficient to resume it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Features, Labels
from mpigbdt.model.model import Model
from mpigbdt.objectives.base import FittedParameters
from mpigbdt.parallel.threads import ThreadPool

type Choices = dict[str, Any]  # Values chosen for settings, by key.
type Curves = dict[str, list[float]]  # One value for each round, by metric name.
type TrialPlanner = Callable[[Model, int], list[Choices]]  # Takes a model and the table's row count.


@dataclass(frozen=True, eq=False)
class TrainingState:
    """The model of the current fit, and the results of the job's earlier fits.

    The booster only advances `model`. `selection` sets the other fields, and `checkpoint.codec` stores them.

    Attributes:
        model: The settings and choices so far, with the trees and history of the current fit.
        trial_scores: The score of each finished trial's candidate. Lower is better.
        trial_planner: Lists the trials instead of `selection.trials.plan_trials`, if it is set. A job
            that an earlier release began keeps that release's trials.
        trial_fits: The results of the trials' finished fits, by fit name, until the last trial ends.
        fold_curves: The validation curves of each finished fold of the round search.
        fold_calibrations: The calibration of each of those folds, if the search calibrates.
        calibration: The folds' combined calibration, which the final model receives.
        tuning_fit_name: The name of the current fit, if it is a fit of `tune`.
    """

    model: Model
    trial_scores: tuple[float, ...] = ()
    trial_planner: TrialPlanner | None = None
    trial_fits: dict[str, list[float]] = field(default_factory=dict)
    fold_curves: tuple[Curves, ...] = ()
    fold_calibrations: tuple[FittedParameters, ...] = ()
    calibration: FittedParameters = field(default_factory=dict)
    tuning_fit_name: str | None = None

    def with_model(self, model: Model) -> TrainingState:
        """Return the state with `model` as the model of the current fit."""
        return replace(self, model=model)


def compute_start_scores(model: Model, features: Features, labels: Labels, pool: ThreadPool) -> Array:
    """Return the raw scores from which a fit continues `model`, as `BinnedDataset.init_scores` holds them.

    The result stacks the scores [outputs, rows] of `model.initial`, if it is set, and the scores after
    the trees of `model`, if it has any. Saved thresholds need not be edges of the current bins, so the
    trees are applied to the raw `features`.
    """
    stages = [model.initial_model] if model.initial_model else []
    if model.trees:
        stages.append(model.prepend_initial_model())
    return np.concatenate([stage.compute_raw_scores(features, labels.offset, pool) for stage in stages])
