"""Log lines that every rank computes but that must appear once for the whole job."""

from weakref import WeakKeyDictionary

from mpigbdt.messages import log_message
from mpigbdt.parallel.communicator import Communicator

# The lines that `log_once_for_job` has logged, keyed by the communicator of all ranks of a job.
_logged_lines: WeakKeyDictionary[Communicator, set[str]] = WeakKeyDictionary()


def log_for_job(comm: Communicator, line: str) -> None:
    """Log `line` if this process is rank 0 of the job of `comm`. This is not collective."""
    if comm.is_job_master:
        log_message(line)


def log_once_for_job(comm: Communicator, line: str) -> None:
    """Log `line` on rank 0 of the job, unless this function has already logged it for the same job."""
    logged_lines = _logged_lines.setdefault(comm.job_comm, set())
    if line not in logged_lines and comm.job_comm.is_master:
        logged_lines.add(line)
        log_message(line)
