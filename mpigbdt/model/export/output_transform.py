"""Describe how an objective maps raw scores to predictions, as data that the exporters translate.

The C and ONNX exports implement every `OutputTransform`. To export a new objective, return its
transform from `get_output_transform`.
"""

from typing import Literal, NamedTuple

from mpigbdt.errors import InputError
from mpigbdt.objectives.base import IDENTITY_LINK, LOG_LINK, Objective
from mpigbdt.objectives.classification import Logistic, Softmax
from mpigbdt.objectives.multi_output import MultiQuantileObjective, MultiTargetObjective
from mpigbdt.objectives.normal import LOG_STDDEV, MEAN, Normal

type OutputFunction = Literal["identity", "exp", "sigmoid", "sigmoid_complement"]


class OutputColumn(NamedTuple):
    """One column of `Model.predict`: `function` of `scale` times the raw score `score_index`."""

    score_index: int
    function: OutputFunction = "identity"
    scale: float = 1.0


class OutputTransform(NamedTuple):
    """The columns of `Model.predict`, and the operations across them that follow."""

    columns: list[OutputColumn]
    sorted_groups: tuple[range, ...] = ()  # Each has the indexes of columns that are sorted in each row.
    is_softmax: bool = False


def get_output_transform(objective: Objective) -> OutputTransform:
    """Return the transform that equals `objective.apply_inverse_link`, or raise `InputError` if none does."""
    unchanged_scores = [OutputColumn(index) for index in range(objective.output_count)]
    match objective:
        case MultiQuantileObjective():
            return OutputTransform(unchanged_scores, sorted_groups=(range(objective.output_count),))
        case MultiTargetObjective():
            return _repeat_for_targets(objective)
        case Normal():
            return OutputTransform([OutputColumn(MEAN), OutputColumn(LOG_STDDEV, "exp")])
        case Softmax():
            return OutputTransform(unchanged_scores, is_softmax=True)
        case Logistic():
            scale = objective.log_odds_per_score * (1 if objective.schema.positive else -1)
            return OutputTransform(
                [OutputColumn(0, "sigmoid_complement", scale), OutputColumn(0, "sigmoid", scale)]
            )
    if objective.link is LOG_LINK:
        return OutputTransform([OutputColumn(0, "exp")])
    if objective.link is IDENTITY_LINK:
        return OutputTransform(unchanged_scores)
    raise InputError(
        f"cannot export model.objective {objective.name}: "
        "its link function must be identity, log, logit or softmax"
    )


def _repeat_for_targets(objective: MultiTargetObjective) -> OutputTransform:
    """Return the transform that applies that of one target to the raw scores of each."""
    part_transform = get_output_transform(objective.parts[0])
    part_columns = part_transform.columns[
        -objective.outputs_per_part :
    ]  # Of two classes, it is the positive.
    starts = range(0, objective.output_count, objective.outputs_per_part)
    return OutputTransform(
        [
            column._replace(score_index=start + column.score_index)
            for start in starts
            for column in part_columns
        ],
        tuple(
            range(start + group.start, start + group.stop)
            for start in starts
            for group in part_transform.sorted_groups
        ),
    )
