"""What a team requires of its host, and what it leaves there."""

import shutil
import subprocess

import numpy as np
import pytest

from tests.support import launch

GROW_TREE = "mpigbdt.tree.grower.TreeGrower._run_loop"
SMALL_SHM = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "sh")


@pytest.mark.slow
def test_killed_worker_ends_the_job_and_leaves_no_segment(job):
    if not shutil.which("unshare") or subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode:
        pytest.skip("a private /dev/shm requires root")
    listing_path = job.directory / "segments.txt"
    prefix = *SMALL_SHM, "sh", "-c", f'"$@"; status=$?; ls /dev/shm > "{listing_path}"; exit $status', "sh"
    options = {"ranks": 3, "faulty_rank": 1, "after_rounds": 3, "function": GROW_TREE, "prefix": prefix}
    killed_process = job.launch_with_fault("SIGKILL", "run.checkpoint_every=0", **options)
    assert killed_process.returncode not in (0, 1, 2, 75), killed_process.stderr
    assert listing_path.read_text() == ""

    resumed_process = job.launch(ranks=3, prefix=SMALL_SHM)
    assert "Resuming" in resumed_process.stderr
    assert "one copy of the data in shared memory" in resumed_process.stderr
    assert job.output.read_bytes() == job.train_reference()


def test_ranks_in_separate_user_namespaces_train_the_same_model(job):
    unshare = ("unshare", "-U", "--map-current-user")
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("user namespaces are not available")
    # The messages are large enough that MPICH would use cross-memory attach.
    rows = np.random.default_rng(0).normal(size=(40_000, 3))
    np.savetxt(job.directory / "rows.csv", rows, "%.4f", ",", header="a,b,y", comments="")
    process = job.launch(prefix=[launch.MPIRUN, "-n", "2", *unshare])
    assert process.returncode == 0, process.stderr
    assert job.output.read_bytes() == job.train_reference()
