"""The commands as real processes: exit statuses, pipes, terminals, launchers, and no MPI at all."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mpigbdt.progress import Progress
from tests.support.launch import ENVIRONMENT, run_mpigbdt, run_python, start_python, wait_for_process
from tests.support.sample_tables import make_houses_frame


def test_results_and_errors_appear_once_under_a_launcher(run_cli):
    result = run_mpigbdt("predict", "churn.json", "churn.csv", ranks=3)
    assert (result.returncode, result.stdout) == (0, run_cli("predict churn.json churn.csv"))
    assert run_mpigbdt("--help", ranks=2).stdout.count("Usage:") == 1
    result = run_mpigbdt("inspect", "--trees", ranks=2)
    assert (result.returncode, result.stdout, result.stderr.count("No such option")) == (2, "", 1)
    assert "Traceback" not in result.stderr


def test_a_closed_pipe_ends_the_command_quietly(sample_directory):
    make_houses_frame(30_000).to_csv("many.csv", index=False)
    process = start_python("-m", "mpigbdt", "predict", "houses.json", "many.csv")
    assert process.stdout.readline() == "prediction\n"
    process.stdout.close()
    result = wait_for_process(process)
    assert result.returncode == 1
    assert all(line.startswith("Predicting") for line in result.stderr.splitlines())


def test_unbuffered_output_that_is_truncated_is_a_failure(sample_directory):
    ulimit_prefix = ("sh", "-c", 'ulimit -f 1 && exec "$@" > out.csv', "sh")
    line = ("-Bu", "-m", "mpigbdt", "predict", "houses.json", "houses.csv", "--threads", "1")
    result = wait_for_process(start_python(*line, prefix=ulimit_prefix))
    assert (result.returncode, "File too large" in result.stderr) == (1, True)


def test_a_killed_command_leaves_no_partial_output(sample_directory):
    script = """if True:
        import signal
        from mpigbdt.cli.main import main
        from mpigbdt.io.writers import CsvWriter
        CsvWriter.write = lambda *_: signal.raise_signal(signal.SIGTERM)
        main()
    """
    original_paths = set(sample_directory.iterdir())
    result = run_python("-c", script, "predict", "houses.json", "new.csv", "-o", "out.csv")
    assert (result.returncode, set(sample_directory.iterdir())) == (-signal.SIGTERM, original_paths)


def test_a_model_is_used_with_no_mpi_library(sample_directory):
    script = """if True:
        import sys
        import mpigbdt
        assert not {"numpy", "mpi4py"} & set(sys.modules)
        from mpigbdt.cli.main import main
        for line in sys.argv[1:]:
            sys.argv[1:] = line.split()
            main()
        assert "mpi4py.MPI" not in sys.modules
        try:
            import mpi4py.MPI
        except (ImportError, RuntimeError):
            print("and there is no library")
    """
    lines = [
        "predict houses.json new.csv",
        "inspect houses.json",
        "export houses.json --format onnx -o h.onnx",
    ]
    result = run_python("-c", script, *lines, env={"MPI4PY_LIBMPI": str(sample_directory / "absent.so")})
    assert result.returncode == 0, result.stderr
    assert all(text in result.stdout for text in ("prediction", "district", "and there is no library"))
    assert Path("h.onnx").exists()


def test_progress_is_plain_lines_in_a_log(monkeypatch, capsys):
    clock = iter([0, 1, 10, 10.5, 20])
    monkeypatch.setattr("mpigbdt.progress.monotonic", lambda: next(clock))
    with Progress("Training", 100) as progress:
        for completed_count in (1, 10, 11, 20):
            progress.update(completed_count, "rmse 1")
    lines = ["Training 10/100  rmse 1  0:01:30 left", "Training 20/100  rmse 1  0:01:20 left"]
    assert capsys.readouterr().err.splitlines() == lines


def test_remaining_time_leaves_out_a_slow_first_step(monkeypatch, capsys):
    clock = iter([0, 50, 60])
    monkeypatch.setattr("mpigbdt.progress.monotonic", lambda: next(clock))
    with Progress("Training", 100) as progress:
        progress.update(1)
        progress.update(11)
    assert capsys.readouterr().err.splitlines() == ["Training 1/100", "Training 11/100  0:01:29 left"]


@pytest.mark.parametrize("launcher", [{}, {"PMI_SIZE": "1", "PMI_RANK": "0"}])
def test_progress_is_a_bar_only_on_a_terminal_without_a_launcher(sample_directory, launcher):
    script = (
        "import mpigbdt.progress as p; p._BAR_DELAY_SECONDS = 0; from mpigbdt.cli.main import main; main()"
    )
    reader_descriptor, terminal_descriptor = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", script, "predict", "houses.json", "new.csv", "-o", "out.csv"],
        stderr=terminal_descriptor,
        env={**os.environ, **ENVIRONMENT, **launcher, "TERM": "xterm"},
        timeout=120,
        check=True,
    )
    os.write(terminal_descriptor, b"end")
    terminal_output = b""
    while not terminal_output.endswith(b"end"):
        terminal_output += os.read(reader_descriptor, 4096)
    os.close(reader_descriptor)
    os.close(terminal_descriptor)
    assert ("━" in terminal_output.decode()) == (not launcher)
