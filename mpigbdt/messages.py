"""Progress lines and warnings, which are kept apart from results, and formatting that messages share."""

import logging
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

LOGGER = logging.getLogger("mpigbdt")

_LEVELS_BY_PREFIX = {"warning": logging.WARNING, "error": logging.ERROR}
_MAX_COMPARED_LENGTH = 200  # A suggestion is based on this many characters.
_MAX_NAME_LENGTH = 60  # A listed name is truncated to this many characters.


class _StderrHandler(logging.Handler):
    """Writes each record's message as one line to the current `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        write_stderr(record.getMessage())


_STDERR_HANDLER = _StderrHandler()


def log_to_stderr(quiet: bool = False) -> None:
    """Print messages to stderr, as the command line does. With `quiet`, print only warnings and errors."""
    LOGGER.addHandler(_STDERR_HANDLER)
    LOGGER.setLevel(logging.WARNING if quiet else logging.INFO)


def log_message(line: str) -> None:
    """Log `line` at level INFO, or at the level of its prefix `warning: ` or `error: `.

    Unless `log_to_stderr` has been called, a warning is issued as a UserWarning instead.
    """
    if line.startswith("warning: ") and _STDERR_HANDLER not in LOGGER.handlers:
        emit_warning(line.removeprefix("warning: "))
    else:
        LOGGER.log(_LEVELS_BY_PREFIX.get(line.partition(": ")[0], logging.INFO), line)


def emit_warning(message: str) -> None:
    """Issue `message` as a UserWarning that is attributed to the first caller outside this package."""
    warnings.warn(message, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


def write_stderr(line: str) -> None:
    """Write `line` to stderr in one flushed call, so that a launcher's pipe neither delays nor splits it."""
    with suppress(OSError):  # A full disk under the job's output must not end the job.
        sys.stderr.write(line + "\n")
        sys.stderr.flush()


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return "; did you mean X?" for the one of `known_names` nearest to `name`, or "" if none is close.

    If `known_names` is a mapping, X is the value of the nearest key.
    """
    import difflib  # Only failing jobs need it.

    names_by_folded = {known_name.casefold(): known_name for known_name in known_names}
    matches = difflib.get_close_matches(name[:_MAX_COMPARED_LENGTH].casefold(), names_by_folded, n=1)
    if not matches:
        return ""
    nearest_name = names_by_folded[matches[0]]
    suggestion = known_names[nearest_name] if isinstance(known_names, Mapping) else repr(nearest_name)
    return f"; did you mean {suggestion}?"


def format_name_list(names: Sequence[str], max_count: int = 8) -> str:
    """Return the first `max_count` of `names`, quoted and comma-separated, and the number of the others."""
    text = ", ".join(repr(name[:_MAX_NAME_LENGTH]) for name in names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"


def escape_unprintable(text: str) -> str:
    """Return `text` with line breaks and terminal control codes replaced by their escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, such as "1 row" or "2,000 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
