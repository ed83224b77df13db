"""The cores and the memory that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")


def get_cpu_affinity() -> set[int]:
    """Return the numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def get_host_core_limit(rank_count: int = 1) -> float:
    """Return the core count that the scheduler or a container allows the job on this host, or infinity.

    The affinity may not reflect this limit. Slurm's variable counts the cores of the host, and PBS's the
    threads of each of the host's `rank_count` ranks.
    """
    multipliers = {"SLURM_CPUS_ON_NODE": 1, "NCPUS": rank_count}
    scheduler_limits = [
        int(value) * multiplier
        for variable, multiplier in multipliers.items()
        if (value := os.environ.get(variable, "")).isdecimal()
    ]
    return min([*scheduler_limits, *read_cgroup_cpu_quotas(), math.inf])


def count_available_cores() -> int:
    """Return the number of cores, at least 1, that both the affinity and the host's limit allow."""
    return max(1, int(min(len(get_cpu_affinity()), get_host_core_limit())))


def get_host_memory_limit() -> int:
    """Return the host's physical memory in bytes, or the limit of a control group if that is lower."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cgroup_limits = _read_cgroup_limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([physical_bytes, *(limit for [limit] in cgroup_limits)])


def read_cgroup_cpu_quotas() -> Iterator[float]:
    """Yield the CPU quota, in cores, of each control group that contains this process and sets one."""
    quotas = _read_cgroup_limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return (quota / period for quota, period in quotas)


def _read_cgroup_limits(
    controller: str, v2_file_names: list[str], v1_file_names: list[str]
) -> Iterator[list[int]]:
    """Yield the integers in the files of each control group that limits this process by `controller`.

    A group of cgroup version 2 is read from `v2_file_names`, and one of version 1 from `v1_file_names`.
    """
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        file_names = v1_file_names if controllers else v2_file_names
        innermost_group = Path(path.lstrip("/"))
        for group in (innermost_group, *innermost_group.parents):
            directory = _CGROUP_MOUNT / controllers / group
            with suppress(OSError):
                tokens = " ".join((directory / name).read_text() for name in file_names).split()
                if tokens and tokens[0].isdecimal():  # A group without a limit has "max" or -1.
                    yield list(map(int, tokens))
