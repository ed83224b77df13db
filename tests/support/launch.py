"""Starts Python subprocesses, with or without mpirun, and waits for them with a timeout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = next(parent for parent in Path(__file__).parents if (parent / "pyproject.toml").exists())
MPIRUN = os.environ.get("MPIRUN") or shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
# Tests run concurrently. A waiting rank that sleeps gets its core back much sooner than one that yields.
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}
# This command prefix makes root obey file permissions too.
UNPRIVILEGED = ("setpriv", "--bounding-set=-dac_override,-dac_read_search") if os.geteuid() == 0 else ()


def start_python(*arguments, ranks=0, cwd=None, env=None, mpirun=MPIRUN, prefix=()):
    """Start Python with `arguments` on `ranks` ranks, or without a launcher for 0, and return the Popen.

    `env` updates the environment, and a variable that is None in it is unset. `prefix` precedes the command.
    """
    launcher = [*mpirun.split(), "-n", str(ranks)] if ranks else []
    variables = {**os.environ, **ENVIRONMENT, **(env or {})}
    return subprocess.Popen(
        [*prefix, *launcher, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={name: value for name, value in variables.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_process(process, timeout=300):
    """Return the CompletedProcess of `process`. After `timeout` seconds, kill it and raise TimeoutExpired."""
    with process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_python(*arguments, timeout=300, **options):
    """Run Python with `arguments` and the `options` of `start_python`, and return the CompletedProcess."""
    return wait_for_process(start_python(*arguments, **options), timeout)


def run_mpigbdt(*arguments, **options):
    """Run the mpigbdt command with `arguments` in a subprocess, and return the CompletedProcess."""
    return run_python("-m", "mpigbdt", *arguments, **options)
