"""The ranks that run a test program: those of mpirun, or this process without MPI."""

import traceback
from importlib import import_module

from mpigbdt.parallel.launchers import find_launcher


class Ranks:
    def __init__(self):
        mpi = import_module("mpi4py.MPI") if find_launcher() else None
        self._world_comm = mpi.COMM_WORLD if mpi else None
        self.self_comm = mpi.COMM_SELF if mpi else None
        self.size = self._world_comm.size if mpi else 1
        self.is_root = not mpi or self._world_comm.rank == 0

    def run_on_root(self, function):
        """Call `function` on rank 0, and return its result or raise its failure on every rank."""
        if self.size == 1:
            return function()
        result = None
        failure = None
        if self.is_root:
            try:
                result = function()
            except BaseException:  # The failures of pytest are not Exceptions.
                failure = traceback.format_exc()
        result, failure = self._world_comm.bcast((result, failure))
        assert failure is None, failure
        return result
