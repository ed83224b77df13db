"""Records the raw scores of a small holdout, so that the folds of a search can be calibrated together."""

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.objectives.base import FittedParameters
from mpigbdt.parallel.communicator import Communicator

MAX_POOLED_FOLD_ROWS = 200

# Checkpoints store these keys.
ROW_IDS_KEY = "holdout row ids"
SCORES_KEY = "holdout scores"


def record_holdout_scores(row_ids: Array, scores: Array, comm: Communicator) -> FittedParameters:
    """Return all ranks' `row_ids` and `scores` [outputs, rows] as lists of floats. This is collective."""
    return {
        ROW_IDS_KEY: comm.allgatherv(row_ids.astype(np.float64))[0].tolist(),
        SCORES_KEY: comm.allgatherv(scores.T.ravel())[0].tolist(),
    }
