"""The registry of objectives, and the rules for `objective: auto`."""

from functools import partial

from mpigbdt.config import ModelSettings, ObjectiveSettings
from mpigbdt.dataset.schema import Schema
from mpigbdt.errors import InputError
from mpigbdt.objectives import classification, counts, normal, ranking, regression, survival
from mpigbdt.objectives.base import Objective
from mpigbdt.objectives.custom import CustomObjective, make_custom_objective
from mpigbdt.objectives.multi_output import MultiQuantileObjective, MultiTargetObjective

CUSTOM_OBJECTIVE_NAME = CustomObjective.name  # This name stands for any objective function.


class _ObjectiveRegistry(dict[str, type[Objective]]):
    """The objectives that a config file can name. Indexing also finds `CustomObjective`, which is no item."""

    def __missing__(self, name: str) -> type[Objective]:
        if name != CUSTOM_OBJECTIVE_NAME:
            raise KeyError(name)
        return CustomObjective


OBJECTIVES = _ObjectiveRegistry(
    {
        objective_class.name: objective_class
        for objective_class in (
            regression.SquaredError,
            regression.AbsoluteError,
            regression.Huber,
            regression.Quantile,
            normal.Normal,
            counts.Poisson,
            counts.Gamma,
            counts.Tweedie,
            classification.Logistic,
            classification.Exponential,
            classification.Softmax,
            ranking.LambdaRank,
            survival.Cox,
            survival.AcceleratedFailureTime,
        )
    }
)


def make_objective(name: str, settings: ObjectiveSettings, schema: Schema) -> Objective:
    """Create the objective `name`. With multiple targets or alphas, it has one part for each."""
    if name == CUSTOM_OBJECTIVE_NAME:
        return make_custom_objective(settings, schema)
    if len(schema.targets) > 1:
        return MultiTargetObjective(partial(make_objective, name, settings), settings, schema)
    objective_class = OBJECTIVES[name]
    if isinstance(settings.alpha, list):
        return MultiQuantileObjective(objective_class, settings, schema)
    return objective_class(settings, schema)


def infer_objective_from_config(name: str | None, has_event: bool) -> str | None:
    """Return the objective's name if the config decides it, or None if the target column must.

    `name` is None for `objective: auto`, and `has_event` says whether `data.event` is set.
    """
    return survival.Cox.name if name is None and has_event else name


def describe_multi_output_conflict(name: str | None, settings: ModelSettings, target_count: int) -> str:
    """Return an error message if the objective cannot have this many targets or alphas, or else "".

    `name` is None if the objective is not chosen yet.
    """
    objective_class = OBJECTIVES.get(name) if name else None
    has_multiple_alphas = isinstance(settings.alpha, list)
    if has_multiple_alphas and not (objective_class and objective_class.allows_multiple_alphas):
        return (
            f"a list in model.alpha needs model.objective {regression.Quantile.name}, "
            f"not {settings.objective[:60]}"
        )
    if target_count <= 1:
        return ""
    if settings.class_weight:
        return f"model.class_weight takes one column in data.target, not {target_count}"
    is_single_target_task = objective_class and objective_class.task not in ("regression", "binary")
    if is_single_target_task:
        return f"model.objective {name} takes one column in data.target, not {target_count}"
    return ""


def get_default_objective(task: str) -> str:
    """Return the name of the first registered objective whose `task` is `task`."""
    return next(name for name, objective_class in OBJECTIVES.items() if objective_class.task == task)


def choose_objective(*, distinct_count: int, is_text: bool, is_integer: bool, has_exposure: bool) -> str:
    """Return the name of the objective that `auto` stands for, given properties of the target column.

    `distinct_count` is the number of its distinct values, counted at least up to 3. `is_text` says that they
    are class labels rather than numbers, and `is_integer` that they are all integers.
    """
    if has_exposure and is_text:
        raise InputError(
            "data.exposure needs a target of counts or amounts, but data.target holds class labels. "
            "Remove data.exposure, and the column becomes a feature"
        )
    if has_exposure:
        return counts.Poisson.name if is_integer else counts.Tweedie.name
    if distinct_count == 2:
        return classification.Logistic.name
    return classification.Softmax.name if is_text else regression.SquaredError.name
