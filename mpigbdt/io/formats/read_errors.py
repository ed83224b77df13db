"""Converts the errors of the operating system and of the formats' libraries to errors for the user."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from mpigbdt.errors import InputError, MpigbdtError

_MAX_DETAIL_LENGTH = 200

# Arrow and HDF5 raise a plain OSError, with no errno, for a failed allocation in Thrift, a codec or a filter,
# and for an encrypted file. Only the message distinguishes those cases from a damaged file.
_ALLOCATION_FAILURE_PHRASES = (
    "bad_alloc",
    "allocate memory",
    "of memory",
    "enough memory",
    "alloc of size",
    "allocation failed",
)
_ENCRYPTION_PHRASE = "encrypt"


def convert_read_error(path: str, error: Exception) -> Exception:
    """Return the `MemoryError` or `InputError` to raise for `error`, which occurred while reading `path`."""
    detail = str(error).strip()[:_MAX_DETAIL_LENGTH]
    error_number = getattr(error, "errno", None)
    if error_number:
        is_out_of_memory = error_number == errno.ENOMEM
    else:
        is_out_of_memory = any(phrase in detail.lower() for phrase in _ALLOCATION_FAILURE_PHRASES)
    if isinstance(error, MemoryError) or is_out_of_memory:
        return MemoryError(f"Reading {path} failed ({detail}); use more memory or hosts, or smaller shards.")
    if error_number:
        return InputError(f"cannot read {path}: {os.strerror(error_number)}")
    if isinstance(error, NotImplementedError) or _ENCRYPTION_PHRASE in detail.lower():
        return InputError(f"cannot read {path}: {detail}; save it as plain Parquet")
    return InputError(f"cannot read {path}: it is damaged or truncated ({detail}); write or copy it again")


@contextmanager
def wrap_read_errors(path: str) -> Iterator[None]:
    """Pass any library error in the block through `convert_read_error` for the file at `path`.

    The formats' libraries raise errors of every type for a damaged file.
    """
    try:
        yield
    except MpigbdtError:
        raise
    except Exception as error:
        raise convert_read_error(path, error) from None
