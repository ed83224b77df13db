"""Starts MPI if a launcher started this process, and rejects ranks that cannot connect to each other."""

import os
import sys
import time
from typing import Any

from mpigbdt.errors import MpigbdtError
from mpigbdt.messages import log_message
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.launchers import (
    SRUN_REMEDY,
    SRUN_WITHOUT_PMI,
    Launcher,
    find_launcher,
    load_mpi_library,
)
from mpigbdt.parallel.process import abort_unstarted_job, unlink_mpich_segments
from mpigbdt.parallel.resources import count_available_cores

# Higher ranks give rank 0 this time to print, since a launcher may kill every rank as soon as one exits.
_EXIT_DELAY_SECONDS = 2.0


def create_communicator(mpi_comm: Any = None, abort_timeout: float | None = None) -> Communicator:
    """Wrap a duplicate of the mpi4py communicator `mpi_comm`. This is collective.

    The default is all ranks of the launcher, or one process without MPI if there is no launcher. A failed
    rank aborts the job if the other ranks do not reach a collective within `abort_timeout` seconds.
    """
    if mpi_comm is None:
        launcher = find_launcher()
        if launcher is None or launcher.size == 1:
            return Communicator()
        mpi_comm = _start_mpi(launcher)
    from mpigbdt.parallel.mpi import MpiCommunicator

    return MpiCommunicator(mpi_comm.Dup(), abort_timeout) if mpi_comm.Get_size() > 1 else Communicator()


def create_communicator_or_exit(abort_timeout: float) -> Communicator:
    """Return the communicator of the launcher's ranks, or print the error once for the job and exit.

    `abort_timeout` is in seconds, as for `create_communicator`.
    """
    try:
        comm = create_communicator(abort_timeout=abort_timeout)
    except MpigbdtError as error:
        launcher = find_launcher()
        if launcher and launcher.rank:
            # Rank 0's failure ends the job meanwhile. Only srun lets the other ranks continue.
            time.sleep(_EXIT_DELAY_SECONDS + launcher.rank.bit_length())
            if launcher.is_srun:
                sys.exit(error.exit_status)
        log_message(f"error: {error}")
        abort_unstarted_job()
        sys.exit(error.exit_status)
    if comm.size > 1:
        unlink_mpich_segments()
    return comm


def resolve_thread_count(requested_count: int | None, comm: Communicator) -> int:
    """Return the threads per rank: `requested_count`, or 1 under a launcher, or else all available cores.

    This is collective. All ranks get the minimum, since work is divided by ranks times threads.
    """
    thread_count = requested_count or (1 if comm.size > 1 or find_launcher() else count_available_cores())
    return min(comm.allgather(thread_count))


def _start_mpi(launcher: Launcher) -> Any:
    """Initialize MPI and return COMM_WORLD. Raise MpigbdtError if it lacks ranks that `launcher` started."""
    if launcher.name == SRUN_WITHOUT_PMI:
        raise MpigbdtError(
            f"{launcher.name} started {launcher.size} tasks that cannot connect to each other, "
            f"so each would run the whole job. {SRUN_REMEDY}"
        )
    # Separate user namespaces forbid cross-memory attach, and MPICH then aborts. Teams share memory anyway.
    os.environ.setdefault("MPIR_CVAR_CH4_CMA_ENABLE", "0")
    library = load_mpi_library()
    from mpi4py import MPI

    if not MPI.Is_initialized():
        if not launcher.can_start(library):
            raise MpigbdtError(launcher.describe_mismatch(library))
        # Only at this thread level does a waiting MPICH rank yield its core, which oversubscription needs.
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    world_size = MPI.COMM_WORLD.Get_size()
    if world_size <= launcher.rank or launcher.size not in (world_size, None):
        raise MpigbdtError(launcher.describe_mismatch(library))
    return MPI.COMM_WORLD
