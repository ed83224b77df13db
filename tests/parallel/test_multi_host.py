"""Training across three hosts, over TCP."""

import json
from contextlib import ExitStack
from subprocess import CalledProcessError

import pytest

from tests.support.launch import MPIRUN
from tests.support.virtual_cluster import create_virtual_cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A virtual cluster of three hosts."""
    if "openmpi" in MPIRUN:
        pytest.skip("the hosts are started with options of MPICH's mpirun")
    with ExitStack() as stack:
        try:
            virtual_cluster = stack.enter_context(create_virtual_cluster(3, tmp_path_factory.mktemp("hosts")))
        except (OSError, CalledProcessError) as error:
            reason = getattr(error, "stderr", error)
            pytest.skip(f"cannot create network namespaces, which requires root and iproute2: {reason}")
        yield virtual_cluster


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["features", "rows"])
def test_three_hosts_train_the_same_model(job, cluster, layout):
    overrides = ("model.rounds=10", "model.max_depth=4")
    log_path = job.directory / "rounds.jsonl"
    initial_counters = cluster.read_received_bytes()
    process = job.launch(
        *overrides, f"run.parallel={layout}", f"run.log={log_path}", ranks=5, mpirun=cluster.mpirun
    )
    assert process.returncode == 0, process.stderr
    assert f"3 teams, divided by {layout}" in process.stderr
    assert job.output.read_bytes() == job.train_reference(*overrides)
    # If the ranks had used shared memory, the links would have carried only the launcher's few kB.
    sent_bytes = sum(json.loads(line)["bytes_sent"] for line in log_path.read_text().splitlines())
    final_counters = cluster.read_received_bytes()
    received_bytes = [
        final - initial for final, initial in zip(final_counters, initial_counters, strict=True)
    ]
    assert min(received_bytes) > 30_000
    assert sum(received_bytes) > sent_bytes / 2
