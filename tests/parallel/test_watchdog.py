"""The watchdog thread, in one process with a mock of MPI's abort."""

from contextlib import closing
from queue import SimpleQueue

import pytest

from mpigbdt.errors import Stopped
from mpigbdt.messages import LOGGER
from mpigbdt.parallel import watchdog


@pytest.mark.filterwarnings("error")
def test_watchdog_aborts_after_the_time_limit_when_warnings_are_errors(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.001)
    monkeypatch.setattr(LOGGER, "handlers", [])  # The Python API reports through `warnings`.
    exit_statuses = SimpleQueue()
    with closing(watchdog.Watchdog(0, 2, exit_statuses.put)) as wait_timer:
        wait_timer.set_time_limit(0)
        with wait_timer:
            assert exit_statuses.get(timeout=10) == Stopped.exit_status
