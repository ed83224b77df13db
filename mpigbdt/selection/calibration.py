"""Combines the calibrations of the search's folds, and applies the result to the final model.

The mean of the folds' results is biased if a fold has few rows: the 5% quantile of nine residuals is their
minimum. So small folds record their held-out scores, and the objective is fitted to all of them together.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpigbdt.boosting.holdout_scores import ROW_IDS_KEY, SCORES_KEY
from mpigbdt.dataset.table import Table
from mpigbdt.errors import InputError
from mpigbdt.model.model import Model
from mpigbdt.model.summary import format_value
from mpigbdt.objectives.base import IS_FITTED_KEY, SHIFTS_KEY, SLOPES_KEY, FittedParameters, Objective
from mpigbdt.objectives.normal import LOG_STDDEV
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.selection.tree_scaling import scale_tree


def combine_calibrations(
    fold_calibrations: Sequence[FittedParameters], objective: Objective, table: Table, comm: Communicator
) -> FittedParameters:
    """Return the calibration on the folds' pooled rows of `table`. This is collective.

    If a fold was too large to record its scores, return the mean of `fold_calibrations` instead.
    """
    if not all(SCORES_KEY in fold for fold in fold_calibrations):
        return {
            name: [
                sum(values) / len(fold_calibrations)
                for values in zip(*(fold[name] for fold in fold_calibrations), strict=True)
            ]
            for name in fold_calibrations[0]
            if name not in (ROW_IDS_KEY, SCORES_KEY)
        }
    row_ids = np.concatenate([fold[ROW_IDS_KEY] for fold in fold_calibrations]).astype(np.int64)
    scores = np.concatenate([fold[SCORES_KEY] for fold in fold_calibrations]).reshape(len(row_ids), -1)
    _, local_rows, pooled_rows = np.intersect1d(table.row_ids, row_ids, return_indices=True)
    return objective.fit_after_trees(table.labels.take(local_rows), scores[pooled_rows].T.copy(), comm)


def apply_calibration(model: Model, calibration: FittedParameters, comm: Communicator) -> Model:
    """Return `model` with `calibration` merged into `fitted`, except that it applies slopes and shifts."""
    fitted = model.fitted | calibration
    if SLOPES_KEY in fitted:
        return _calibrate_deviations(model, fitted, comm)
    if shifts := fitted.pop(SHIFTS_KEY, None):
        log_for_job(comm, f"Calibration shifted the predictions by {', '.join(map(format_value, shifts))}.")
        model = replace(model, base_score=tuple(np.add(model.base_score, shifts).tolist()))
    return replace(model, fitted=fitted)


def _calibrate_deviations(model: Model, calibration: FittedParameters, comm: Communicator) -> Model:
    """Return the `normal` model whose raw scores are those of `model` times the slopes, plus the shifts."""
    # `calibration` may be a mean over folds, of which those without a value of a target have added 0.
    fitted_fractions = np.array(calibration[IS_FITTED_KEY])
    targets = model.schema.targets
    for target, fraction in zip(targets, fitted_fractions[LOG_STDDEV::2], strict=True):
        if not fraction:
            raise InputError(
                f"cannot calibrate the deviation of {target!r}, because no held-out row has a value of it: "
                "add such rows to data.valid, or set model.calibrate to false"
            )
    slopes = calibration[SLOPES_KEY] / fitted_fractions
    base_score = slopes * model.base_score + calibration[SHIFTS_KEY] / fitted_fractions
    trees = list(model.trees)
    for tree_index, tree in enumerate(trees):
        factor = slopes if tree.value.ndim > 1 else slopes[tree_index % len(slopes)]
        if np.any(factor != 1):
            trees[tree_index] = scale_tree(tree, factor)
    stddev_text = ", ".join(map(format_value, np.exp(base_score[LOG_STDDEV::2]).tolist()))
    slope_text = ", ".join(map(format_value, slopes[LOG_STDDEV::2].tolist()))
    log_for_job(
        comm, f"Calibration set the typical stddev to {stddev_text}, and scaled its trees by {slope_text}."
    )
    return replace(model, base_score=tuple(base_score.tolist()), trees=trees, fitted={})
