"""Tests whether one candidate's held-out score is better than another's by more than noise.

Both are scored on the same rows, so most of their noise cancels. The standard error of the difference comes
from a jackknife that leaves out one block of rows at a time. For a mean loss, that is the error of the paired
difference of the blocks' losses, and it also serves metrics without a value per row, such as `auc`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Labels
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.model.model import Model
from mpigbdt.objectives.registry import make_objective
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

BLOCK_COUNT = 20
_MIN_STANDARD_ERRORS = 1.5  # A lead of this many standard errors is beyond noise.

# A candidate's score on all rows of a holdout, and then its score without each block. Lower is better.
type JackknifeScores = Sequence[float]


class Scorer:
    """Scores raw predictions by the first metric of a model, or by its loss where that is undefined."""

    def __init__(self, model: Model, comm: Communicator, pool: ThreadPool) -> None:
        """Use the objective and metrics of `model`. The methods are collective over `comm`."""
        self._objective = make_objective(model.settings.objective, model.settings, model.schema)
        self._comm = comm
        self._pool = pool
        self.metric = make_metrics(model.settings.metrics, self._objective)[0]

    def compute_metric(self, labels: Labels, raw_scores: Array) -> float:
        """Return the first metric of `raw_scores` [outputs, rows], or NaN if it is undefined."""
        return self.metric(labels, raw_scores, self._comm, self._pool)

    def compute_score(self, labels: Labels, raw_scores: Array) -> float:
        """Return the first metric, signed so that lower is better, or the loss if that is NaN."""
        signed_metric = self.metric.to_loss(self.compute_metric(labels, raw_scores))
        return self._compute_loss(labels, raw_scores) if math.isnan(signed_metric) else signed_metric

    def compute_jackknife_scores(
        self, labels: Labels, raw_scores: Array, block_indices: Array
    ) -> list[float]:
        """Return the `JackknifeScores` of `raw_scores`, with NaN for a score that is undefined or infinite.

        `block_indices` [rows] is the result of `assign_blocks`.
        """
        signed_metric = self.metric.to_loss(self.compute_metric(labels, raw_scores))
        uses_loss = math.isnan(signed_metric)  # The choice is made once, so that all scores are comparable.
        scores = [self._compute_loss(labels, raw_scores) if uses_loss else signed_metric]
        block_count = np.count_nonzero(self._comm.allreduce(np.bincount(block_indices, None, BLOCK_COUNT)))
        for block_index in range(block_count if block_count > 1 else 0):
            is_kept = block_indices != block_index
            kept_rows = (labels.take(is_kept), raw_scores.compress(is_kept, axis=1))
            if uses_loss:
                scores.append(self._compute_loss(*kept_rows))
            else:
                scores.append(self.metric.to_loss(self.compute_metric(*kept_rows)))
        return [score if math.isfinite(score) else math.nan for score in scores]

    def _compute_loss(self, labels: Labels, raw_scores: Array) -> float:
        """Return the objective's loss, or NaN if it has none."""
        if not self._objective.loss_name:
            return math.nan
        return self._objective.compute_loss(labels, raw_scores, self._comm, self._pool)


@dataclass(frozen=True)
class PairedDifference:
    """The mean score of a reference over some holdouts, and by how much a candidate's is lower."""

    reference_score: float
    lead: float
    standard_error: float

    def is_significant(self, min_lead: float = 0.0) -> bool:
        """Return whether the lead exceeds `min_lead` by more than noise."""
        return self.lead > min_lead + _MIN_STANDARD_ERRORS * self.standard_error

    def format_lead(self) -> str:
        """Format the lead and its standard error relative to the score, as in `1.2% ± 0.4% better`."""
        scale = abs(self.reference_score) or 1.0
        direction = "better" if self.lead > 0 else "worse"
        return f"{abs(self.lead) / scale:.2%} ± {self.standard_error / scale:.2%} {direction}"


def compare_scores(
    reference_folds: Sequence[JackknifeScores], candidate_folds: Sequence[JackknifeScores]
) -> PairedDifference:
    """Compare two candidates, each of which has the scores of the same disjoint holdouts.

    A holdout with an undefined score is skipped. Without any other, the lead is 0.
    """
    reference_scores = []
    leads = []
    variances = []
    for reference, candidate in zip(reference_folds, candidate_folds, strict=True):
        lead, *block_leads = np.subtract(reference, candidate).tolist()
        if not math.isnan(lead):
            block_leads = [block_lead for block_lead in block_leads if not math.isnan(block_lead)]
            reference_scores.append(reference[0])
            leads.append(lead)
            variances.append(_compute_variance(block_leads) * (len(block_leads) - 1))
    fold_count = max(len(leads), 1)
    # The spread of the folds also covers the randomness of the fits, and holdouts of a single group.
    variance = max(sum(variances) / fold_count**2, _compute_variance(leads) / max(fold_count - 1, 1))
    return PairedDifference(sum(reference_scores) / fold_count, sum(leads) / fold_count, math.sqrt(variance))


def _compute_variance(values: Sequence[float]) -> float:
    """Return the mean squared deviation of `values` from their mean, or 0 if there are none."""
    count = max(len(values), 1)
    mean = sum(values) / count
    return sum((value - mean) * (value - mean) for value in values) / count
