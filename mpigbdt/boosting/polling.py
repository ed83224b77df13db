"""The callback that keeps a fit in contact with the ranks of the job that do not work on it."""

from mpigbdt.boosting.booster import Booster, Callback
from mpigbdt.parallel.communicator import Communicator


class JobPollingCallback(Callback):
    """Sends a heartbeat to idle ranks after each round, and raises the error of a group that has failed."""

    def __init__(self, job_comm: Communicator) -> None:
        """Store `job_comm`, the communicator of all ranks of the job."""
        self._job_comm = job_comm

    def after_round(self, booster: Booster) -> None:
        """Poll the other ranks without blocking. The first rank of the fit sends the heartbeat."""
        self._job_comm.report_progress(sends_heartbeat=booster.comm.is_master)

    after_pilot_round = after_round
