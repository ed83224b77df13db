"""The exception that the estimators raise for invalid input."""

from collections.abc import Iterator
from contextlib import contextmanager

from mpigbdt.errors import InputError


class BadArgument(InputError, ValueError):
    """An invalid argument, which is an `InputError` for mpigbdt and a `ValueError` for scikit-learn."""


class UnknownParameter(BadArgument, TypeError):
    """A parameter that an estimator lacks, which for its constructor is also a `TypeError`."""


@contextmanager
def reraise_as_bad_argument(*error_types: type[Exception]) -> Iterator[None]:
    """Convert an exception of one of `error_types` in the block to a `BadArgument` with its message."""
    try:
        yield
    except error_types as error:
        raise BadArgument(*error.args).with_traceback(error.__traceback__) from None
