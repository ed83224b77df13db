"""The survival losses and concordance, against their textbook definitions and R's `survival` package."""

import itertools

import numpy as np
import pytest
from scipy import optimize, stats

from mpigbdt.dataset.table import Labels
from mpigbdt.metrics.concordance import compute_concordance
from tests.support.objective_samples import (
    SERIAL_COMM,
    SERIAL_POOL,
    compute_derivatives,
    make_named_objective,
)

ROW_INDICES = np.arange(12)
LABELS = Labels(1.0 + ROW_INDICES * 7 % 5, weight=0.5 + ROW_INDICES % 4, event=1.0 * (ROW_INDICES % 3 > 0))
SCORES = (ROW_INDICES * 5 % 7 / 4 - 0.75)[None]


def compute_log_partial_likelihood(score, labels=LABELS):
    """Return Efron's log partial likelihood, with weights as in Therneau and Grambsch."""
    time = labels.target
    weight = labels.weight
    result = 0.0
    for event_time in np.unique(time[labels.event > 0]):
        is_tied = (time == event_time) & (labels.event > 0)
        risk = weight * np.exp(score)
        risk_sums = (
            risk[time >= event_time].sum() - np.arange(is_tied.sum()) / is_tied.sum() * risk[is_tied].sum()
        )
        result += (weight * score)[is_tied].sum() - weight[is_tied].mean() * np.log(risk_sums).sum()
    return result


def test_cox_gradients_and_loss_match_the_partial_likelihood():
    cox = make_named_objective("cox")
    gradients = optimize.approx_fprime(SCORES[0], compute_log_partial_likelihood)
    assert LABELS.weight * compute_derivatives(cox, LABELS, SCORES)[0][0] == pytest.approx(
        -gradients, abs=1e-5
    )
    loss_decrease = cox.compute_loss(LABELS, 0 * SCORES, SERIAL_COMM, SERIAL_POOL) - cox.compute_loss(
        LABELS, SCORES, SERIAL_COMM, SERIAL_POOL
    )
    likelihood_increase = compute_log_partial_likelihood(SCORES[0]) - compute_log_partial_likelihood(
        0 * SCORES[0]
    )
    assert loss_decrease == pytest.approx(likelihood_increase / (LABELS.weight @ LABELS.event))


def test_cox_matches_r():
    """From coxph(Surv(time, event) ~ score, weights = weight, ties = "efron", init = 1, iter.max = 0)."""
    martingale_residuals = [
        *(-0.077832453, 0.316136196, -1.025831793, -0.114051705, -0.230382352, 0.843194797),
        *(-0.394614943, 0.043064820, 0.689975323, -0.581191470, 0.925930467, 0.121901494),
    ]
    basehaz = [0.164771304, 0.188039472, 0.506695616, 0.581191470, 2.748151954]
    cox = make_named_objective("cox")
    assert -compute_derivatives(cox, LABELS, SCORES)[0][0] == pytest.approx(martingale_residuals)
    fitted = cox.fit_after_trees(LABELS, SCORES, SERIAL_COMM)
    assert fitted == {"times": [1, 2, 3, 4, 5], "cumulative_hazard": pytest.approx(basehaz)}


def test_aft_is_the_logistic_likelihood_at_its_best_scale():
    def compute_reference_loss(score, scale):
        arguments = np.log(LABELS.target), score, scale
        terms = np.where(LABELS.event, stats.logistic.logpdf(*arguments), stats.logistic.logsf(*arguments))
        return -np.average(terms, weights=LABELS.weight)

    aft = make_named_objective("aft")
    [scale] = aft.fit_after_trees(LABELS, SCORES, SERIAL_COMM)["scale"]
    optimum = optimize.minimize_scalar(
        lambda candidate_scale: compute_reference_loss(SCORES[0], candidate_scale), bounds=(0.1, 9)
    )
    assert scale == pytest.approx(optimum.x, rel=0.011)
    assert aft.compute_loss(LABELS, SCORES, SERIAL_COMM, SERIAL_POOL) == pytest.approx(
        compute_reference_loss(SCORES[0], scale)
    )
    gradients = (
        optimize.approx_fprime(SCORES[0], compute_reference_loss, 1e-8, scale)
        * LABELS.weight.sum()
        * scale**2
    )
    assert LABELS.weight * compute_derivatives(aft, LABELS, SCORES)[0][0] == pytest.approx(
        gradients, abs=1e-5
    )
    base_score = optimize.minimize(
        lambda parameters: compute_reference_loss(*parameters), [1, 0.5], method="Nelder-Mead"
    ).x[0]
    assert aft.compute_base_score(LABELS, SERIAL_COMM) == pytest.approx([base_score], abs=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_concordance_counts_every_comparable_pair(seed):
    time, event, risk, weight = np.random.default_rng(seed).integers([0, 0, 0, 1], [6, 2, 5, 4], (40, 4)).T
    pairs = [
        (np.sign(risk[i] - risk[j]) / 2 + 0.5, weight[i] * weight[j])
        for i, j in itertools.permutations(range(40), 2)
        if event[i] and (time[i], 0) < (time[j], 1 - event[j])
    ]
    concordances, weights = zip(*pairs, strict=True)
    assert compute_concordance(time, event, risk, weight) == pytest.approx(
        np.average(concordances, weights=weights)
    )
    assert np.isnan(compute_concordance(time, 0 * event, risk, weight))
