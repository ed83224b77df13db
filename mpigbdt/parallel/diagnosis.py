"""The report of `mpigbdt doctor`: a job's hosts, software and network, and their problems."""

import platform
import shutil
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mpigbdt.compiled import cache
from mpigbdt.compiled.kernel import find_missing_kernels
from mpigbdt.compiled.processor import CPU_NAME
from mpigbdt.errors import MpigbdtError
from mpigbdt.parallel import resources
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.launchers import MpiLibrary, find_launcher, identify_launcher, load_mpi_library
from mpigbdt.version import __version__

_INT64_BYTES = 8
_BANDWIDTH_MESSAGE_BYTES = 2**20  # This is about the size of the histograms of a few nodes.
_HIGH_LATENCY_SECONDS = 1e-3
_MEASUREMENT_SECONDS = 0.2
_MPIRUN_TIMEOUT_SECONDS = 30
_MAX_LISTED_HOSTS = 8


@dataclass(frozen=True)
class RankInfo:
    """What one rank reports about its host and its software."""

    host_name: str
    software_versions: str
    cpu_affinity: set[int]
    host_core_limit: float
    kernel_cache_status: str

    @property
    def core_count(self) -> float:
        """The number of cores that this rank could use if it were alone on its host."""
        return min(len(self.cpu_affinity), self.host_core_limit)


def diagnose_job(comm: Communicator) -> str:
    """Return the text of the report, with one `name: value` line for each entry. This is collective."""
    rank_infos = comm.allgather(_collect_rank_info(comm))
    infos_by_host = defaultdict(list)
    for info in rank_infos:
        infos_by_host[info.host_name].append(info)
    launcher = find_launcher()
    problems = list(_find_host_problems(infos_by_host))
    try:
        library = load_mpi_library()
        library_name = library.name
        if not launcher:
            problems += _find_mpirun_problems(library)
    except MpigbdtError as error:
        library_name = "none"
        problems.append(f"Only one process can run: {error}")
    host_names = ", ".join(list(infos_by_host)[:_MAX_LISTED_HOSTS])
    if len(infos_by_host) > _MAX_LISTED_HOSTS:
        host_names += ", ..."
    core_counts = [count for infos in infos_by_host.values() for count in _count_cores_per_rank(infos)]
    entries = [
        *(("software", versions) for versions in sorted({info.software_versions for info in rank_infos})),
        ("MPI library", library_name),
        ("launcher", launcher.name if launcher else "none"),
        ("ranks", str(comm.size)),
        ("hosts", f"{len(infos_by_host)} ({host_names})"),
        ("ranks per host", _format_range(map(len, infos_by_host.values()))),
        ("cores per rank", _format_range(core_counts)),
        *(("compile cache", status) for status in sorted({info.kernel_cache_status for info in rank_infos})),
    ]
    if comm.size > 1:
        latency = _measure_allreduce_seconds(comm, _INT64_BYTES)
        bandwidth = _BANDWIDTH_MESSAGE_BYTES / _measure_allreduce_seconds(comm, _BANDWIDTH_MESSAGE_BYTES)
        entries.append(("latency", f"{latency * 1e6:,.0f} microseconds to sum one number over all ranks"))
        entries.append(("bandwidth", f"{bandwidth / 1e6:,.0f} MB/s in a sum of 1 MiB over all ranks"))
        if latency > _HIGH_LATENCY_SECONDS:
            problems.append("Latency is high. Ranks may be sharing cores, or MPI may be on a slow network.")
    entries += [("problem", problem) for problem in problems] or [("problems", "none found")]
    return "\n".join(f"{name + ':':16}{value}" for name, value in entries)


def _collect_rank_info(comm: Communicator) -> RankInfo:
    """Return the description of this rank. This is collective."""
    host_rank_count = next(len(ranks) for ranks in comm.gather_ranks_by_host() if comm.rank in ranks)
    return RankInfo(
        host_name=socket.gethostname(),
        software_versions=f"mpigbdt {__version__}, Python {platform.python_version()}",
        cpu_affinity=resources.get_cpu_affinity(),
        host_core_limit=resources.get_host_core_limit(host_rank_count),
        kernel_cache_status=_describe_kernel_cache(),
    )


def _describe_kernel_cache() -> str:
    """Return how many kernels remain to be compiled for this processor, and where they will be stored."""
    missing_count = len(find_missing_kernels())
    status = f"{missing_count} kernels to compile (`mpigbdt doctor --compile`)" if missing_count else "ready"
    try:
        destination = f"new kernels go to {cache.find_writable_directory()}"
    except MpigbdtError as error:
        destination = str(error)
    return f"{status} for {CPU_NAME}; {destination}"


def _count_host_cores(host_infos: list[RankInfo]) -> float:
    """Return the total number of cores that the ranks of one host may use."""
    affinity = set().union(*(info.cpu_affinity for info in host_infos))
    return min(len(affinity), max(info.host_core_limit for info in host_infos))


def _count_cores_per_rank(host_infos: list[RankInfo]) -> list[float]:
    """Return the core count of each rank of one host, if the ranks divide the host's cores evenly."""
    mean_core_count = _count_host_cores(host_infos) / len(host_infos)
    return [min(info.core_count, mean_core_count) for info in host_infos]


def _find_host_problems(infos_by_host: dict[str, list[RankInfo]]) -> Iterator[str]:
    """Yield a message if hosts are oversubscribed, and one if the ranks' software versions differ."""
    oversubscribed_hosts = [
        name for name, infos in infos_by_host.items() if len(infos) > max(1, _count_host_cores(infos))
    ]
    if oversubscribed_hosts:
        host_infos = infos_by_host[oversubscribed_hosts[0]]
        yield (
            f"{len(oversubscribed_hosts)} of {len(infos_by_host)} hosts have more ranks than cores, which is "
            f"slow: {oversubscribed_hosts[0]} has {len(host_infos)} ranks on "
            f"{_count_host_cores(host_infos):g}. Start fewer ranks, or check how the launcher binds them."
        )
    if len({info.software_versions for infos in infos_by_host.values() for info in infos}) > 1:
        yield "The ranks run different software. Use one installation on every host."


def _find_mpirun_problems(library: MpiLibrary) -> Iterator[str]:
    """Yield a message if the `mpirun` on PATH cannot start `library`."""
    path = shutil.which("mpirun")
    if not path:
        return
    process = subprocess.run(
        [path, "--version"], capture_output=True, text=True, timeout=_MPIRUN_TIMEOUT_SECONDS
    )
    launcher = identify_launcher(process.stdout)
    if launcher and not launcher.can_start(library):
        yield f"Under {path}, {launcher.describe_mismatch(library)}"


def _measure_allreduce_seconds(comm: Communicator, byte_count: int) -> float:
    """Return the median duration of an allreduce of `byte_count` bytes. This is collective."""
    array = np.zeros(byte_count // _INT64_BYTES, np.int64)
    comm.allreduce(array)  # The first call establishes the connections.
    timestamps = [time.perf_counter()]
    while not array[0]:  # The first element tells all ranks that the time of any rank has expired.
        array[0] = timestamps[-1] - timestamps[0] > _MEASUREMENT_SECONDS
        comm.allreduce(array)
        timestamps.append(time.perf_counter())
    return float(np.median(np.diff(timestamps)))


def _format_range(numbers: Iterable[float]) -> str:
    """Return "MIN to MAX" of `numbers`, rounded to two decimals, or one number if those are equal."""
    rounded = sorted(round(number, 2) for number in numbers)
    return f"{rounded[0]:g}" if rounded[0] == rounded[-1] else f"{rounded[0]:g} to {rounded[-1]:g}"
