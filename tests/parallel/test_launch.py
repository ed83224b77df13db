"""Launchers, libraries and cores. scripts/check-cluster does the same under real Slurm and Open MPI."""

import json
import os
import subprocess
import sys

import pytest

from mpigbdt.parallel import resources
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.launch import resolve_thread_count
from mpigbdt.parallel.launchers import MpiLibrary, find_launcher, identify_launcher
from tests.support.launch import ENVIRONMENT, MPIRUN, ROOT, run_mpigbdt, run_python

SLURM_STEP = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"}
SINGLE_TASK_STEP = SLURM_STEP | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}
SLURM_SHELL = {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": "1"}
PMI = {"PMI_RANK": "2", "PMI_SIZE": "4"}
HYDRA = {"PMI_RANK": "5", "PMI_SIZE": "6", "MPI_LOCALNRANKS": "3"}
MPIRUN_RSH = {"PMI_ID": "5", "PMI_PORT": "host:4000", "MV2_COMM_WORLD_SIZE": "6"}
OPEN_MPIRUN = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6", "PMIX_RANK": "5"}

OPEN_MPI = MpiLibrary("Open MPI 4.1.4", "Open MPI v4.1.4")
MPICH = MpiLibrary("MPICH 5.0.2", "MPICH configure: --with-device=ch4:ucx,ofi")
MPICH_WITH_PMIX = MpiLibrary("MPICH 4.2.0", "MPICH configure: --with-pmix=/usr")
CRAY = MpiLibrary("MPICH 3.4.0", "MPI VERSION : CRAY MPICH version 8.1.28")


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # This is a batch script.
        SINGLE_TASK_STEP,
        SINGLE_TASK_STEP | {"PMIX_RANK": "0"},
        {"PMI_RANK": "", "SLURM_STEP_NUM_TASKS": ""},
    ],
)
def test_plain_command_is_one_process(environment):
    assert find_launcher(environment) is None


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (HYDRA, ("MPICH's mpirun", 5, 6)),
        (SLURM_STEP | SLURM_SHELL | HYDRA, ("MPICH's mpirun", 5, 6)),
        (SINGLE_TASK_STEP | PMI | OPEN_MPIRUN, ("Open MPI's mpirun", 5, 6)),
        (SLURM_STEP, ("srun without PMI", 2, 4)),
        (SLURM_STEP | PMI, ("srun with PMI", 2, 4)),
        (SLURM_STEP | {"PMIX_RANK": "2"}, ("srun with PMIx", 2, 4)),
        (SLURM_STEP | PMI | SLURM_SHELL, ("srun with PMI", 2, 4)),
        (SLURM_STEP | MPIRUN_RSH, ("MVAPICH's mpirun_rsh", 5, 6)),
        ({"PMI_ID": "3", "PMI_PORT": "host:4000"}, ("PMI", 3, None)),
        ({"PMI_ID": "3", "MPI_LOCALNRANKS": "2"}, ("MPICH's mpirun", 3, None)),
        ({"FLUX_TASK_RANK": "1", "FLUX_JOB_SIZE": "2"}, ("Flux", 1, 2)),
        ({"PMIX_RANK": "3"}, ("PMIx", 3, None)),
        ({"PALS_RANKID": "3", "PMIX_RANK": "3"}, ("PALS", 3, None)),
    ],
)
def test_innermost_launcher_is_found(environment, expected):
    launcher = find_launcher(environment)
    assert (launcher.name, launcher.rank, launcher.size) == expected


@pytest.mark.parametrize(
    ("launcher", "rejected_libraries"),
    [
        (find_launcher(HYDRA), [OPEN_MPI]),
        (find_launcher(OPEN_MPIRUN), [MPICH]),
        (find_launcher(SLURM_STEP | {"PMIX_RANK": "2"}), [MPICH]),
        (find_launcher(SLURM_STEP | PMI), []),
        (identify_launcher("HYDRA build details:"), [OPEN_MPI]),
        (identify_launcher("mpirun (Open MPI) 4.1.4"), [MPICH]),
    ],
)
def test_only_known_mismatches_are_rejected_before_mpi_starts(launcher, rejected_libraries):
    libraries = (OPEN_MPI, MPICH, MPICH_WITH_PMIX, CRAY)
    assert [library for library in libraries if not launcher.can_start(library)] == rejected_libraries


@pytest.mark.parametrize(
    ("shell_command", "expected"),
    [
        ("exec setsid --ctty bash --norc -i -c 'export SLURM_TASK_PID=$$; $0 -c \"$1\"; :'", "None"),
        ("exec setsid --ctty bash -c 'export SLURM_TASK_PID=$$; $0 -c \"$1\"; :'", "srun"),
        ("exec setsid bash -c 'export SLURM_TASK_PID=$$; timeout 60 $0 -c \"$1\"; :' </dev/null", "srun"),
        (
            "exec -a 'slurmstepd: [7.batch]' bash -c "
            "'(export SLURM_TASK_PID=$BASHPID; $0 -c \"$1\"; :); :' </dev/null",
            "None",
        ),
    ],
    ids=["typed at the shell", "a script with a terminal", "a script", "a batch script"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="needs setsid and /proc")
def test_first_task_detects_an_inherited_slurm_step(shell_command, expected):
    program = "from mpigbdt.parallel.launchers import find_launcher; print(find_launcher())"
    variables = {**os.environ, **ENVIRONMENT, **SLURM_STEP, **SLURM_SHELL, "SLURM_PROCID": "0"}
    pty_master, pty_slave = os.openpty()
    command = ["bash", "-c", f'{shell_command} "$0" "$1"', sys.executable, program]
    process = subprocess.run(
        command, env=variables, stdin=pty_slave, capture_output=True, text=True, timeout=60
    )
    os.close(pty_master)
    os.close(pty_slave)
    assert expected in process.stdout.replace("size=None", "")


@pytest.mark.skipif("openmpi" in MPIRUN, reason="uses an option of MPICH's launcher")
def test_ranks_that_are_started_as_by_mpirun_rsh_are_one_job():
    launcher = f"{MPIRUN} -pmi-port -n 2 env -u MPI_LOCALNRANKS -u MPI_LOCALRANKID MV2_COMM_WORLD_SIZE=2"
    report = run_mpigbdt("doctor", prefix=launcher.split()).stdout
    assert report.count("ranks:          2") == report.count("mpirun_rsh") == 1


def test_docs_name_a_launcher_for_intel_mpi_that_survives_the_signal():
    assert "`exec mpiexec.hydra ...` for MPICH and Intel MPI" in (ROOT / "docs/cluster.md").read_text()


def test_srun_without_pmi_is_rejected_with_the_remedy():
    process = run_mpigbdt("doctor", env=SLURM_STEP | {"SLURM_PROCID": "0"})
    assert (process.returncode, process.stdout) == (1, "")
    assert "srun --mpi=pmi2" in process.stderr


def test_ranks_that_each_get_a_world_of_one_are_rejected():
    process = run_mpigbdt("doctor", env={"PMI_SIZE": "4"})
    assert (process.returncode, process.stdout) == (1, "")
    assert "does not match the MPI library" in process.stderr


def test_missing_library_is_reported_once_and_matters_only_under_a_launcher():
    no_library = {"MPI4PY_LIBMPI": "/absent/libmpi.so", "MPI4PY_MPIABI": None}
    mpirun_process = run_mpigbdt("doctor", ranks=3, env=no_library)
    assert mpirun_process.returncode != 0
    assert mpirun_process.stderr.count("no MPI library could be loaded") == 1
    single_process = run_mpigbdt("doctor", env=no_library)
    assert single_process.returncode == 0
    assert "MPI library:    none" in single_process.stdout


@pytest.mark.parametrize(
    ("fault_statement", "message"),
    [
        ("sys.modules['mpi4py.MPI'] = None", "no MPI library could be loaded"),
        ("sys.modules['numpy'] = None", "ModuleNotFoundError"),
    ],
)
def test_rank_that_fails_before_mpi_starts_ends_the_job(fault_statement, message):
    program = f"""
import sys
from mpigbdt.__main__ import start
from mpigbdt.parallel.launchers import find_launcher
if find_launcher().rank == 1:
    {fault_statement}
start()
"""
    process = run_python("-c", program, "doctor", ranks=2, timeout=60)
    assert process.returncode != 0
    assert message in process.stderr


def test_doctor_reports_the_job_once():
    process = run_mpigbdt("doctor", ranks=3, env={"SLURM_CPUS_ON_NODE": "1"})
    report = [tuple(map(str.strip, line.split(":", 1))) for line in process.stdout.splitlines()]
    entries = dict(report)
    assert report.count(("ranks", "3")) == 1
    assert (entries["ranks per host"], entries["cores per rank"]) == ("3", "0.33")
    assert (
        ("Open MPI" in entries["MPI library"]) == ("openmpi" in MPIRUN) == ("Open MPI" in entries["launcher"])
    )
    assert "microseconds" in entries["latency"] and "MB/s" in entries["bandwidth"]
    assert "more ranks than cores" in process.stdout


def test_threads_follow_the_request_the_launcher_and_the_scheduler(monkeypatch):
    monkeypatch.setattr(resources, "get_cpu_affinity", lambda: set(range(64)))
    monkeypatch.setattr(resources, "read_cgroup_cpu_quotas", lambda: [12.5])
    assert resolve_thread_count(None, Communicator()) == 12
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "6")
    assert resolve_thread_count(None, Communicator()) == 6
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")
    assert resolve_thread_count(None, Communicator()) == 1
    assert resolve_thread_count(100, Communicator()) == 100


def test_quotas_of_both_cgroup_versions_and_of_parent_groups_are_read(tmp_path, monkeypatch):
    files = {
        "membership": "5:memory:/job\n4:cpu,cpuacct:/job\n0::/pod/job\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "300000\n",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
        "pod/cpu.max": "150000 100000\n",
        "pod/job/cpu.max": "max 100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_MOUNT", tmp_path)
    assert list(resources.read_cgroup_cpu_quotas()) == [3, 1.5]


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_command_starts_no_blas_threads():
    program = (
        "from mpigbdt.__main__ import start; start(); import os; print(len(os.listdir('/proc/self/task')))"
    )
    assert run_python("-c", program, "--version").stdout.split()[-1] == "1"


def test_ncpus_counts_the_threads_of_each_rank():
    program = """
import json, os
from mpigbdt.parallel import diagnosis, launch, resources

os.sched_getaffinity = lambda _: {0, 1, 2, 3}
resources.read_cgroup_cpu_quotas = list
comm = launch.create_communicator()
report = diagnosis.diagnose_job(comm)
if comm.is_master:
    print(json.dumps([comm.count_cores(), report]))
"""
    process = run_python("-c", program, ranks=2, env={"NCPUS": "1"})
    core_count, report = json.loads(process.stdout)
    assert core_count == 2
    assert "fewer ranks" not in report
