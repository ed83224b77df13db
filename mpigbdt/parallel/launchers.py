"""Identifies the launcher and the MPI library before MPI starts, since a mismatched pair aborts."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import mpi4py

from mpigbdt.errors import MpigbdtError

_HYDRA = "MPICH's mpirun"
_OPEN_MPIRUN = "Open MPI's mpirun"
_MPIRUN_RSH = "MVAPICH's mpirun_rsh"
SRUN_WITHOUT_PMI = "srun without PMI"
SRUN_REMEDY = (
    "Use `srun --mpi=pmi2` for MPICH or Intel MPI, or `srun --mpi=pmix` for Open MPI "
    "(`srun --mpi=list` shows what this site has), or use mpirun inside the job."
)


class _LauncherVariables(NamedTuple):
    """The environment variables that identify a launcher and give a process its rank and the rank count."""

    marker_variable: str
    launcher_name: str
    rank_variable: str
    size_variable: str


# Launchers nest, as mpirun does inside a Slurm step, so the innermost come first.
_MPIRUN_VARIABLES = (
    _LauncherVariables("OMPI_COMM_WORLD_SIZE", _OPEN_MPIRUN, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    _LauncherVariables("MPI_LOCALNRANKS", _HYDRA, "PMI_RANK", "PMI_SIZE"),
    _LauncherVariables("MV2_COMM_WORLD_SIZE", _MPIRUN_RSH, "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    _LauncherVariables("MVP_COMM_WORLD_SIZE", _MPIRUN_RSH, "MVP_COMM_WORLD_RANK", "MVP_COMM_WORLD_SIZE"),
)
_PROTOCOL_VARIABLES = (
    _LauncherVariables("PALS_RANKID", "PALS", "PALS_RANKID", "PMI_SIZE"),
    _LauncherVariables("PMIX_RANK", "PMIx", "PMIX_RANK", "PMI_SIZE"),
    _LauncherVariables("PMI_RANK", "PMI", "PMI_RANK", "PMI_SIZE"),
    _LauncherVariables("PMI_SIZE", "PMI", "PMI_RANK", "PMI_SIZE"),
    _LauncherVariables("PMI_ID", "PMI", "PMI_ID", "PMI_SIZE"),
    _LauncherVariables("ALPS_APP_PE", "ALPS", "ALPS_APP_PE", "PMI_SIZE"),
    _LauncherVariables("FLUX_TASK_RANK", "Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
)
# These belong to Slurm, PBS Pro, Torque, Grid Engine and LSF. Each maps to its value outside a job array.
_ARRAY_TASK_VARIABLES = {
    "SLURM_ARRAY_TASK_ID": None,
    "PBS_ARRAY_INDEX": None,
    "PBS_ARRAYID": None,
    "SGE_TASK_ID": "undefined",
    "LSB_JOBINDEX": "0",
}
# Each key is a substring of the output of `mpirun --version`.
_LAUNCHERS_BY_VERSION_MARKER = {
    "HYDRA": _HYDRA,
    "Intel(R) MPI": _HYDRA,
    "Open MPI": _OPEN_MPIRUN,
    "OpenRTE": _OPEN_MPIRUN,
}


@dataclass(frozen=True)
class MpiLibrary:
    """The MPI library that mpi4py has loaded."""

    name: str  # It consists of the vendor and the version.
    description: str  # This is the result of MPI_Get_library_version.

    @property
    def is_open_mpi(self) -> bool:
        """Whether the vendor is Open MPI."""
        return self.name.startswith("Open MPI")

    @property
    def lacks_pmix(self) -> bool:
        """Whether the library is known to lack PMIx. Only plain MPICH reports its build options."""
        return "MPICH configure:" in self.description and "pmix" not in self.description


def load_mpi_library() -> MpiLibrary:
    """Import mpi4py.MPI without starting MPI, and describe its library. Raise MpigbdtError if none loads."""
    previous_initialize = mpi4py.rc.initialize
    previous_finalize = mpi4py.rc.finalize
    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = True
    try:
        import mpi4py.MPI as MPI
    except (ImportError, RuntimeError) as error:
        raise MpigbdtError(
            f"no MPI library could be loaded ({str(error).splitlines()[-1]}). "
            "Load the site's MPI module, or run `pip install mpich` and use the mpirun that comes with it."
        ) from None
    finally:
        mpi4py.rc.initialize = previous_initialize
        mpi4py.rc.finalize = previous_finalize
    vendor, version = MPI.get_vendor()
    return MpiLibrary(f"{vendor} {'.'.join(map(str, version))}", MPI.Get_library_version())


@dataclass(frozen=True)
class Launcher:
    """The program that started the ranks, with the rank and the rank count that it gave this process."""

    name: str
    rank: int
    size: int | None  # PMIx and PALS do not always report it.

    @property
    def is_srun(self) -> bool:
        """Whether the launcher is Slurm's srun."""
        return self.name.startswith("srun")

    def can_start(self, library: MpiLibrary) -> bool:
        """Return False if MPI_Init of `library` is known to abort, or to make each rank a separate job."""
        if self.name == _OPEN_MPIRUN or self.name.endswith("PMIx"):
            return not library.lacks_pmix
        return not (self.name in (_HYDRA, _MPIRUN_RSH) and library.is_open_mpi)

    def describe_mismatch(self, library: MpiLibrary) -> str:
        """Return the error message, with a remedy, for a `library` that this launcher cannot start."""
        if self.is_srun:
            remedy = SRUN_REMEDY
        elif self.name == _OPEN_MPIRUN:
            remedy = "Set MPI4PY_MPIABI=openmpi to load Open MPI, or use the mpirun of this library."
        elif library.is_open_mpi:
            remedy = "Use Open MPI's own mpirun, or load the library that belongs to this launcher."
        else:
            remedy = "Load the site's MPI module, and run `pip uninstall mpich` if that package hides it."
        return (
            f"the launcher ({self.name}) does not match the MPI library ({library.name}), "
            f"so the ranks cannot connect to each other. {remedy}"
        )


def find_launcher(environment: Mapping[str, str] = os.environ) -> Launcher | None:
    """Return the innermost launcher that `environment` identifies, or None for a plain process."""
    if mpirun := _match_launcher(_MPIRUN_VARIABLES, environment):
        return mpirun
    protocol = _match_launcher(_PROTOCOL_VARIABLES, environment)
    if not environment.get("SLURM_STEP_NUM_TASKS"):
        return protocol
    task_count = int(environment["SLURM_STEP_NUM_TASKS"])
    rank = int(environment.get("SLURM_PROCID") or 0)
    if task_count == 1 or (rank == 0 and _is_slurm_step_inherited(environment)):
        return None
    return Launcher(f"srun with {protocol.name}" if protocol else SRUN_WITHOUT_PMI, rank, task_count)


def _is_slurm_step_inherited(environment: Mapping[str, str]) -> bool:
    """Return whether this command was typed at a shell of `srun --pty`, or is in a batch script from one.

    Both have the variables of a step that does not run them. SLURM_PTY_PORT alone is insufficient, since
    every real step that is started from such a shell inherits it too.
    """
    task_pid = environment.get("SLURM_TASK_PID", "")
    with suppress(OSError):
        parent_pid = Path(f"/proc/{task_pid}/stat").read_text().rpartition(")")[2].split()[1]
        # The parent of a batch script has a command line such as `slurmstepd: [7.batch]`.
        if b".batch]" in Path(f"/proc/{parent_pid}/cmdline").read_bytes():
            return True
    # An interactive shell gives each command its own process group, and a script does not.
    if "SLURM_PTY_PORT" not in environment or task_pid in (str(os.getpid()), str(os.getpgrp())):
        return False
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
        return True
    # A notebook has no terminal itself, but the shell that started it has one.
    return os.path.realpath(f"/proc/{task_pid}/fd/0").startswith("/dev/pts/")


def get_array_task_index(environment: Mapping[str, str] = os.environ) -> str | None:
    """Return this job's index in a scheduler's job array, or None if it is not in one."""
    for variable, value_outside_array in _ARRAY_TASK_VARIABLES.items():
        task_index = environment.get(variable)
        if task_index and task_index != value_outside_array:
            return task_index
    return None


def identify_launcher(version_output: str) -> Launcher | None:
    """Return the launcher whose `mpirun --version` prints `version_output`, or None if it is unknown."""
    for marker, launcher_name in _LAUNCHERS_BY_VERSION_MARKER.items():
        if marker in version_output:
            return Launcher(launcher_name, rank=0, size=None)
    return None


def _match_launcher(
    candidates: Sequence[_LauncherVariables], environment: Mapping[str, str]
) -> Launcher | None:
    """Return the first launcher of `candidates` whose marker variable is set in `environment`, or None."""
    for candidate in candidates:
        if environment.get(candidate.marker_variable):
            # PMI over a port sets only PMI_ID.
            rank = int(environment.get(candidate.rank_variable) or environment.get("PMI_ID") or 0)
            size = int(environment.get(candidate.size_variable) or 0) or None
            return Launcher(candidate.launcher_name, rank, size)
    return None
