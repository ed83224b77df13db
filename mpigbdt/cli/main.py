"""The `mpigbdt` command: it initializes MPI, runs a subcommand, and maps errors to exit statuses."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, TextIO

import typer

from mpigbdt.cli.model_commands import evaluate, export, inspect, predict, report
from mpigbdt.cli.options import Quiet
from mpigbdt.cli.setup_commands import convert, doctor, init
from mpigbdt.cli.training_commands import cv, train, tune
from mpigbdt.compiled.lazy import enable_fallbacks
from mpigbdt.errors import InputError, describe_error
from mpigbdt.messages import log_to_stderr, write_stderr
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.launch import create_communicator_or_exit
from mpigbdt.parallel.launchers import find_launcher
from mpigbdt.progress import Progress
from mpigbdt.version import __version__

COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: command
    for command in (init, convert, train, cv, tune, predict, evaluate, inspect, report, export, doctor)
}

_CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
_ABORT_TIMEOUT_SECONDS = 3.0  # A failed rank waits this long for the others before it aborts the job.


def main() -> None:
    """Run the command in `sys.argv` on this rank. On an error, print it once and exit with its status."""
    log_to_stderr()
    enable_fallbacks()
    Progress.draws_bars = sys.stderr.isatty() and not find_launcher()
    comm = Communicator()
    try:
        comm = create_communicator_or_exit(_ABORT_TIMEOUT_SECONDS)
        if not comm.is_master:
            _redirect_to_null(sys.stdout)
        with comm.propagate_errors():
            run_command(sys.argv[1:], comm)
    except (Exception, KeyboardInterrupt) as error:
        with suppress(OSError):
            sys.stdout.flush()
        # Python would otherwise report a closed pipe when it flushes stdout at exit.
        _redirect_to_null(sys.stdout)
        if comm.is_master and not isinstance(error, BrokenPipeError):
            write_stderr(describe_error(error))
        sys.exit(getattr(error, "exit_status", 1))
    finally:
        try:
            sys.stderr.flush()
        except OSError:  # With a full disk, for example, Python would otherwise exit with status 120.
            _redirect_to_null(sys.stderr)
        gc.freeze()  # Python would otherwise spend 0.1 s collecting Numba's objects at exit.


def run_command(arguments: Sequence[str], comm: Communicator) -> None:
    """Parse and run the command line `arguments`, which omit the program name. This is collective."""
    log_to_stderr()
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        callback=_declare_global_options,
        context_settings=_CONTEXT_SETTINGS,
    )
    # Registering only the requested subcommand saves start-up time.
    requested_command = arguments[0] if arguments and arguments[0] in COMMANDS else None
    for name in [requested_command] if requested_command else COMMANDS:
        app.command(name)(COMMANDS[name])
    group = typer.main.get_group(app)
    try:
        with group.make_context("mpigbdt", list(arguments or ["--help"]), obj=comm) as context:
            group.invoke(context)
    except typer.Exit:
        pass
    except typer.TyperException as error:
        command = f"mpigbdt {requested_command}" if requested_command else "mpigbdt"
        raise InputError(f"{error.format_message()}\nSee '{command} --help'.") from None
    sys.stdout.flush()


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if `--version` was passed."""
    if is_requested:
        print(f"mpigbdt {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    _quiet: Quiet = False,
) -> None:
    """Gradient-boosted decision trees for MPI clusters.

    Every command runs as one process or under a launcher, and gives the same result.

    \b
    Example:
      mpigbdt train houses.csv --target price
      mpigbdt init houses.csv --target price > houses.yaml
      mpirun -n 8 mpigbdt train houses.yaml output=houses.json
      mpigbdt predict houses.json new.csv -o prices.csv
    """


def _redirect_to_null(stream: TextIO) -> None:
    """Redirect the file descriptor of `stream` to the null device."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
