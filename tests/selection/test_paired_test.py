"""The paired test, against the textbook standard error of the rows' or groups' loss differences."""

import math
from dataclasses import replace

import numpy as np
import pytest

from mpigbdt.dataset.holdouts import assign_blocks, sample_rows
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.selection.paired_test import BLOCK_COUNT, Scorer, compare_scores
from mpigbdt.selection.trials import FitSummary, compare_fits
from tests.support.array_training import fit_model, make_array_schema, make_local_table

pytestmark = pytest.mark.multi_rank


def compare_predictions(target, reference, candidate, comm, group_ids=None):
    """Compare two arrays of predictions of `target` by mean squared error, on the ranks of `comm`."""
    table = make_local_table(np.zeros((len(target), 1)), target, comm)
    if group_ids is not None:
        table = replace(table, split_by=group_ids[table.row_ids])
    scorer = Scorer(fit_model([[0.0], [1.0]], [0, 1], metrics=["mse"]), comm, ThreadPool())
    block_indices = assign_blocks(table, BLOCK_COUNT, comm)
    reference_scores, candidate_scores = (
        scorer.compute_jackknife_scores(table.labels, predictions[None, table.row_ids], block_indices)
        for predictions in (reference, candidate)
    )
    return compare_scores([reference_scores], [candidate_scores])


@pytest.mark.parametrize(("group_count", "group_size"), [(BLOCK_COUNT, 1), (BLOCK_COUNT, 30), (4, 50)])
def test_the_standard_error_is_that_of_the_groups_paired_losses(comm, group_count, group_size):
    target, reference, candidate = np.random.default_rng(0).normal(size=(3, group_count * group_size))
    group_ids = np.arange(len(target)) % group_count if group_size > 1 else None
    difference = compare_predictions(target, reference, candidate, comm, group_ids)
    row_leads = (reference - target) ** 2 - (candidate - target) ** 2
    group_leads = row_leads.reshape(group_size, group_count).mean(axis=0)
    assert difference.lead == pytest.approx(group_leads.mean())
    assert difference.standard_error == pytest.approx(group_leads.std(ddof=1) / math.sqrt(group_count))
    assert difference == compare_predictions(target, reference, candidate, Communicator(), group_ids)


def test_a_large_lead_from_one_row_is_noise_and_a_small_steady_one_is_not(comm):
    target = np.random.default_rng(0).normal(size=400)
    reference = np.zeros(400)
    assert compare_predictions(target, reference, 0.001 * target, comm).is_significant()
    target[7] = 10
    difference = compare_predictions(target, reference, np.where(target == 10, 10.0, 0.0), comm)
    assert difference.lead > 0.15 * difference.reference_score
    assert not difference.is_significant()


def test_folds_of_one_group_are_compared_by_their_spread_and_undefined_ones_are_skipped():
    difference = compare_scores([[3.0], [5.0], [math.nan], [4.0]], [[2.0], [2.0], [1.0], [2.0]])
    assert (difference.reference_score, difference.lead) == (4, 2)
    assert difference.standard_error == pytest.approx(1 / math.sqrt(3))
    assert not compare_scores([[math.nan]], [[1.0]]).is_significant()


@pytest.mark.parametrize(("node_count", "is_accepted"), [(5_000, True), (500_000, False)])
def test_a_larger_model_needs_a_larger_lead(node_count, is_accepted):
    comparison = compare_fits(
        [FitSummary(1.0, 1.0, 5_000, [1.0])], [FitSummary(0.995, 1.0, node_count, [0.995])]
    )
    assert comparison.is_accepted() == is_accepted


def test_a_sample_is_stratified_and_the_same_on_any_ranks(comm):
    target = np.arange(1000) % 50 == 0
    schema = make_array_schema(1, target, "logistic", {})

    def sample_row_ids(sample_comm):
        table = make_local_table(np.zeros((1000, 1)), target, sample_comm)
        row_mask = sample_rows(table, table.row_ids < 800, 0.25, schema, 0, sample_comm)
        return sample_comm.allgatherv(table.row_ids[row_mask])[0]

    row_ids = sample_row_ids(comm)
    assert (len(row_ids), target[row_ids].sum()) == (200, 4)
    assert row_ids.max() < 800
    assert row_ids.tolist() == sample_row_ids(Communicator()).tolist()
