"""The kernel cache, in a copy of the package that has two tiny kernels."""

import os
import shutil
from typing import NamedTuple

import pytest

from tests.support.launch import ROOT, UNPRIVILEGED, run_python

KERNEL_MODULE = """from mpigbdt.compiled.kernel import kernel
from mpigbdt.step import STEP


@kernel
def add(number: int) -> int:
    return number + STEP
"""
# It reports each compilation, and kills itself during the one whose number is KILL_AT_COMPILATION.
JOB_PROGRAM = """
import os, signal
from mpigbdt.compiled import cache
from mpigbdt import first, messages, second

save_kernel = cache.save_kernel
file_names = []

def report_and_save_kernel(file_name, *arguments):
    file_names.append(file_name)
    if str(len(file_names)) == os.environ.get("KILL_AT_COMPILATION"):
        os.kill(os.getpid(), signal.SIGKILL)
    os.write(2, b"compiled\\n")
    save_kernel(file_name, *arguments)

cache.save_kernel = report_and_save_kernel
messages.log_to_stderr()
os.write(1, b"%d " % second.add(first.add(0)))
"""
# A second thread calls the float64 version of the kernel while the main thread is compiling it.
CONCURRENT_CALL_PROGRAM = """
from concurrent.futures import ThreadPoolExecutor, wait
import numpy as np
from mpigbdt.compiled import cache
from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.types import FeatureValues

@kernel
def get_first(values: FeatureValues) -> float:
    return values[0]

def call_from_second_thread(*_):
    futures.append(executor.submit(get_first, np.full(1, 3.0)))
    wait(futures, timeout=0.5)

futures = []
executor = ThreadPoolExecutor()
float32_result = get_first(np.ones(1, np.float32))
cache.save_kernel = call_from_second_thread
float64_result = get_first(np.full(1, 2.0))
print(float32_result, float64_result, futures[0].result(), len(get_first._dispatcher.signatures))
"""


class JobResult(NamedTuple):
    """What a run of JOB_PROGRAM has printed."""

    stdout: str
    notice_count: int
    compilation_count: int


class PackageCopy:
    """A minimal copy of the package under `root`, with its own home and temporary directories."""

    def __init__(self, root):
        self.root = root
        self.package_directory = root / "mpigbdt"
        self.cache_directory = self.package_directory / "__pycache__" / "kernels"
        self.home_directory = root / "home"
        self.temporary_directory = root / "tmp"
        for directory in (self.package_directory / "compiled", self.home_directory, self.temporary_directory):
            directory.mkdir(parents=True)
        compiled_modules = (
            f"compiled/{name}" for name in ("__init__", "cache", "kernel", "lazy", "processor", "types")
        )
        for name in ("errors", "messages", "timing", *compiled_modules):
            shutil.copy(ROOT / "mpigbdt" / f"{name}.py", self.package_directory / f"{name}.py")
        sources = {"__init__": "", "first": KERNEL_MODULE, "second": KERNEL_MODULE, "step": "STEP = 1"}
        for name, source in sources.items():
            (self.package_directory / f"{name}.py").write_text(source)

    def run_job(self, ranks=0, **extra_variables):
        """Run JOB_PROGRAM on this copy with the environment `extra_variables`, and return its JobResult."""
        variables = {
            "PYTHONPATH": str(self.root),
            "HOME": str(self.home_directory),
            "TMPDIR": str(self.temporary_directory),
            "NUMBA_CACHE_DIR": None,
            "XDG_CACHE_HOME": None,
            "PYTHONDONTWRITEBYTECODE": "1",
            **extra_variables,
        }
        process = run_python(
            "-c", JOB_PROGRAM, ranks=ranks, cwd=self.root, env=variables, prefix=UNPRIVILEGED
        )
        stderr = process.stderr
        return JobResult(
            process.stdout.strip(), stderr.count("Compiling kernels"), stderr.count("compiled\n")
        )


@pytest.fixture
def package(tmp_path):
    """A PackageCopy, whose directories are made writable again after the test."""
    package_copy = PackageCopy(tmp_path)
    yield package_copy
    package_directory = package_copy.package_directory
    for directory in (package_directory, package_copy.home_directory, *package_directory.rglob("kernels")):
        directory.chmod(0o755)


@pytest.mark.slow
def test_many_ranks_compile_each_kernel_once_and_log_one_notice(package):
    assert package.run_job(ranks=4) == ("2 2 2 2", 1, 2)
    assert package.run_job() == ("2", 0, 0)


@pytest.mark.slow
def test_processors_share_a_directory_without_mixing_their_code(package):
    assert package.run_job() == package.run_job(NUMBA_CPU_NAME="generic") == ("2", 1, 2)
    assert package.run_job() == ("2", 0, 0)


@pytest.mark.slow
def test_edit_to_an_imported_module_invalidates_the_cache(package):
    package.run_job()
    (package.package_directory / "step.py").write_text("STEP = 10")
    assert package.run_job() == ("20", 1, 2)


@pytest.mark.slow
def test_read_only_cache_is_used_and_its_corrupt_files_are_replaced_in_the_home_directory(package):
    package.run_job()
    [corrupt_path] = package.cache_directory.glob("mpigbdt.first.*")
    content = bytearray(corrupt_path.read_bytes())
    content[len(content) // 2] ^= 1
    corrupt_path.write_bytes(content)
    package.cache_directory.chmod(0o555)
    assert package.run_job() == ("2", 1, 1)
    assert len(list(package.home_directory.rglob("mpigbdt.first.*"))) == 1
    assert package.run_job() == ("2", 0, 0)


@pytest.mark.slow
def test_without_a_writable_home_only_a_private_temporary_directory_is_used(package):
    package.package_directory.chmod(0o555)
    package.home_directory.chmod(0o555)
    assert package.run_job() == ("2", 1, 2)
    assert package.run_job() == ("2", 0, 0)
    (package.temporary_directory / f"mpigbdt-{os.getuid()}").chmod(0o777)
    assert package.run_job(NUMBA_CACHE_DIR=str(package.temporary_directory / "configured")) == ("2", 1, 2)


@pytest.mark.slow
def test_kill_during_compilation_keeps_the_finished_kernels_and_leaves_no_lock(package):
    assert package.run_job(KILL_AT_COMPILATION="2") == ("", 1, 1)
    assert package.run_job() == ("2", 1, 1)


@pytest.mark.slow
def test_kernels_are_recompiled_if_numba_internals_have_changed(package):
    package.run_job()
    with (package.package_directory / "__init__.py").open("a") as file:
        file.write(
            "from numba.core.compiler import CompileResult as Result\ndel Result._rebuild, Result._reduce"
        )
    assert package.run_job() == package.run_job() == ("2", 1, 2)


def test_thread_waits_for_the_version_that_another_is_compiling(tmp_path):
    (tmp_path / "job.py").write_text(CONCURRENT_CALL_PROGRAM)
    process = run_python("job.py", cwd=tmp_path, env={"NUMBA_CACHE_DIR": str(tmp_path)})
    assert process.stdout == "1.0 2.0 3.0 2\n", process.stderr


def test_only_the_kernels_that_a_job_calls_are_compiled(package):
    (package.package_directory / "second.py").write_text(
        KERNEL_MODULE + "\n\n@kernel\ndef unused(number: int) -> int:\n    return 0\n"
    )
    assert package.run_job() == ("2", 1, 2)
