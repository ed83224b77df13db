"""Run one job in separate processes, pinned to its cores."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.job import MPIGBDT_SIDE_PATTERN, Job
from benchmarks.peers import PEERS

_MAX_STDERR_CHARACTERS = 2000


def build_launcher_command(rank_count: int) -> list[str]:
    """Return the command prefix that starts `rank_count` ranks. One rank needs none."""
    mpirun = os.environ.get("MPIRUN") or shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
    return [*mpirun.split(), "-n", str(rank_count)] if rank_count > 1 else []


def read_memory_kilobytes(field_name: str) -> int:
    """Return a field of /proc/self/status, such as VmRSS."""
    [kilobytes] = re.findall(rf"{field_name}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes)


def measure_in_subprocess(job: Job) -> dict[str, Any]:
    """Run `job` and return its measurements, or a description of its error under the key "failure"."""
    side_match = MPIGBDT_SIDE_PATTERN.fullmatch(job.side)
    rank_count = 1
    if side_match and not side_match["threads"]:
        rank_count = int(side_match["ranks"] or job.core_count)
    cpu_list = ",".join(map(str, sorted(os.sched_getaffinity(0))[: job.core_count]))
    command = [sys.executable, "-P", "-m", "benchmarks.worker", json.dumps(asdict(job), default=str)]
    process = subprocess.run(
        ["taskset", "--cpu-list", cpu_list, *build_launcher_command(rank_count), *command],
        env={**os.environ, "OMP_NUM_THREADS": str(job.core_count)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        return {"failure": f"exit status {process.returncode}\n{process.stderr[-_MAX_STDERR_CHARACTERS:]}"}
    return json.loads(process.stdout.splitlines()[-1])


def _measure_in_process(job: Job) -> dict[str, Any]:
    """Train `job` in this process, and return its times, peak memory and test loss."""
    if job.side in PEERS:
        # XGBoost and LightGBM import scikit-learn if it is installed, which would add to their peak memory.
        sys.modules["sklearn"] = None  # type: ignore[assignment]
        result = PEERS[job.side](job)
    else:
        from benchmarks.mpigbdt_side import train_mpigbdt

        result = train_mpigbdt(job)
    # The peak in `resource` would start from that of the parent process.
    peak_bytes = 1024 * read_memory_kilobytes("VmHWM")
    measurements = {"round_seconds": result.seconds / result.round_count, "peak_bytes": peak_bytes}
    if result.predict_test_rows is None:
        return measurements
    metric, loss = job.compute_test_loss(result.predict_test_rows())
    return measurements | {"seconds": result.seconds, "metric": metric, "loss": loss}


def main(job_json: str) -> None:
    """Measure the job that `job_json` describes, and print the measurements as one line of JSON."""
    job = Job(**json.loads(job_json))
    job = replace(job, case_directory=Path(job.case_directory))
    print(json.dumps(_measure_in_process(job)))


if __name__ == "__main__":
    main(sys.argv[1])
