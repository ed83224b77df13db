"""The handlers of the collectives between teams."""

from types import SimpleNamespace

import numpy as np
import pytest

from mpigbdt.tree.collectives import TreeCollectives
from mpigbdt.tree.loop_state import (
    CANDIDATE_OVERFLOW,
    CATEGORY_OVERFLOW,
    OVERFLOW_FLAGS,
    STATE_WORD_COUNT,
)
from mpigbdt.tree.records import SPLIT

pytestmark = pytest.mark.multi_rank


def test_every_team_gets_the_best_scores_and_the_overflow_flags_of_all(comm):
    shared = SimpleNamespace(state=np.zeros(STATE_WORD_COUNT, np.int64), splits=np.zeros((1, 2), SPLIT))
    shared.splits["score"] = comm.rank, -comm.rank
    shared.state[OVERFLOW_FLAGS] |= CATEGORY_OVERFLOW * (comm.rank == 0)
    shared.state[OVERFLOW_FLAGS] |= CANDIDATE_OVERFLOW * (comm.rank == comm.size - 1)
    team = SimpleNamespace(leader_comm=comm, team_count=comm.size, pool=SimpleNamespace(nested_pool=None))
    TreeCollectives(team, None, SimpleNamespace(shared=shared), 1)._reduce_best_scores(slice(0, 2), 0)
    assert shared.splits["score"].tolist() == [[comm.size - 1, 0]]
    assert shared.state[OVERFLOW_FLAGS] == CATEGORY_OVERFLOW | CANDIDATE_OVERFLOW
