"""Rejects a table that cannot fit in memory, and returns freed memory to the operating system."""

import ctypes
import os
import resource

from mpigbdt.errors import InputError
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.resources import get_host_memory_limit

_BYTE_UNITS = ("kB", "MB", "GB", "TB")
_DENSE_CELL_BYTES = 4  # A cell is a float32.
_DENSE_ROW_BYTES = 16  # A row has a target and a row number.
_SPARSE_ENTRY_BYTES = 8  # An entry is a float32 and a column index.
_SPARSE_ROW_BYTES = 24  # A sparse row also has the offset of its entries.
# The interpreter alone uses more than this, and reading the limit takes as long as loading a small table.
_MIN_CHECKED_BYTES = 2**23


def format_byte_size(byte_count: float) -> str:
    """Format `byte_count` with one decimal in a unit from kB to TB, such as "1.5 GB"."""
    digit_count = len(str(int(byte_count)))
    exponent = min(max((digit_count - 1) // 3, 1), len(_BYTE_UNITS))
    return f"{byte_count / 1000**exponent:,.1f} {_BYTE_UNITS[exponent - 1]}"


def estimate_min_table_bytes(row_count: int, feature_count: int, sparse_entry_count: int | None) -> int:
    """Return a lower bound on the bytes of a loaded table, which is dense if `sparse_entry_count` is None."""
    if sparse_entry_count is None:
        return row_count * (_DENSE_CELL_BYTES * feature_count + _DENSE_ROW_BYTES)
    return row_count * _SPARSE_ROW_BYTES + sparse_entry_count * _SPARSE_ENTRY_BYTES


def check_memory_limit(local_bytes: int, description: str, comm: Communicator) -> None:
    """Raise InputError if `local_bytes`, summed over this host's ranks, exceeds its memory.

    Also raise it if `local_bytes` exceeds this process's address-space limit. `description` names the data
    in the message. This is collective.
    """
    local_host = os.uname().nodename
    requests = comm.allgather((local_host, local_bytes))
    required_bytes = sum(byte_count for host, byte_count in requests if host == local_host)
    if required_bytes < _MIN_CHECKED_BYTES:
        return
    available_bytes = get_host_memory_limit()
    address_space_limit = resource.getrlimit(resource.RLIMIT_AS)[0]  # It is negative if there is no limit.
    if required_bytes <= available_bytes and 0 < address_space_limit < local_bytes:
        required_bytes = local_bytes
        available_bytes = address_space_limit
    if required_bytes > available_bytes:
        raise InputError(
            f"{description} needs at least {format_byte_size(required_bytes)} of memory on a host that has "
            f"{format_byte_size(available_bytes)}; use more hosts, or fewer rows or columns"
        )


def release_freed_memory() -> None:
    """Return glibc's free heap pages to the operating system, since shared memory cannot reuse them."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
