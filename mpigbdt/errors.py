"""The failures that users see as a message and an exit status, never as a traceback."""

import traceback


class MpigbdtError(Exception):
    """The job cannot continue, for a reason outside its inputs, such as a full disk or a broken MPI setup."""

    exit_status = 1


class InputError(MpigbdtError):
    """A config, data or model file is invalid. The message names the location and the remedy."""

    exit_status = 2


class FitError(InputError):
    """One fit is impossible with its rows and settings. All ranks of that fit raise this together."""


class Stopped(MpigbdtError):
    """Training stopped early on request, and a checkpoint holds its work."""

    exit_status = 75


def describe_error(error: BaseException) -> str:
    """Return the text that the command prints for `error`. Only an unexpected error gets a traceback."""
    match error:
        case Stopped():
            return str(error)
        case KeyboardInterrupt():
            return "Interrupted."
        case MpigbdtError() | OSError():
            return f"error: {error}"
        case MemoryError():
            return f"error: out of memory. {error}"
    return "".join(traceback.format_exception(error))
