"""Arrays that several ranks of a host share.

They are anonymous files, which the other ranks open through /proc. Unlike MPI's shared windows, these are
not limited by the size of /dev/shm, have no name that a killed job could leave behind, and are freed
with the last array that refers to them.
"""

import ctypes
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
from numpy.typing import DTypeLike

from mpigbdt.compiled.types import Array
from mpigbdt.parallel.communicator import Communicator

_MFD_CLOEXEC = 1
_PROBE_FILE_BYTES = 2**40  # The file is sparse, and this size detects any limit of `ulimit -f`.


@contextmanager
def _create_anonymous_file(name: str, byte_count: int) -> Iterator[str]:
    """Create a file of `byte_count` zeros in memory, and yield its path, which is valid within the block."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, byte_count)
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


def allocate_shared_zeros(shape: tuple[int, ...], dtype: DTypeLike, comm: Communicator) -> Array:
    """Return one array of zeros that all ranks of `comm` share. This is collective.

    Only the pages that are accessed take memory.
    """
    element_count = math.prod(shape)
    byte_count = element_count * np.dtype(dtype).itemsize + 1  # An empty file cannot be mapped.
    with ExitStack() as stack:
        path = stack.enter_context(_create_anonymous_file("mpigbdt", byte_count)) if comm.is_master else ""
        with open(comm.broadcast(path), "r+b") as file:
            memory = mmap.mmap(file.fileno(), byte_count, trackfd=False)
        comm.allgather(None)  # The master must keep the path valid until all ranks have mapped the file.
    return np.frombuffer(memory, dtype, element_count).reshape(shape)


def probe_shared_memory(comm: Communicator, owner_rank: int) -> list[bool]:
    """Return for each rank whether it can map memory of the `owner_rank` that it passes.

    This is collective.
    """
    local_name = f"mpigbdt-{os.urandom(8).hex()}"
    local_path = ""
    with ExitStack() as stack:
        with suppress(OSError, AttributeError):  # This fails outside Linux, and under `ulimit -f`.
            local_path = stack.enter_context(_create_anonymous_file(local_name, _PROBE_FILE_BYTES))
        owner_name, owner_path = comm.allgather((local_name, local_path))[owner_rank]
        is_accessible = False
        with suppress(OSError):  # This fails if the ranks are in separate containers.
            is_accessible = owner_name in os.readlink(owner_path) and os.access(owner_path, os.W_OK)
        return comm.allgather(is_accessible)
