"""The disk cache of compiled kernels.

Numba's `cache=True` misses edits to a callee in another file, cannot read from a directory that it cannot
write to, and spends 0.2 s preparing its compiler before the first load. So the same payloads are stored
here, one file per kernel, with a name that hashes everything that the machine code depends on.
The payloads are internal to Numba: if a release changes them, each job compiles its kernels again.
"""

import fcntl
import functools
import hashlib
import os
import pickle
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba

from mpigbdt.compiled.processor import CPU_FEATURES, CPU_NAME
from mpigbdt.compiled.types import Signature
from mpigbdt.errors import MpigbdtError

PACKAGE_DIRECTORY = Path(__file__).parent.parent
_CHECKSUM_BYTES = 4


def iter_cache_directories() -> Iterator[Path]:
    """Yield the directories that are searched for kernels, in order. New ones go to the first writable."""
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR) / "mpigbdt"
    yield PACKAGE_DIRECTORY / "__pycache__" / "kernels"
    user_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if user_directory.is_absolute():  # A container's user may have no home directory.
        yield user_directory / "mpigbdt"
    with suppress(OSError):
        # These files are code, so a directory that another user could have written to is never read.
        private_directory = Path(tempfile.gettempdir()) / f"mpigbdt-{os.getuid()}"
        private_directory.mkdir(mode=0o700, exist_ok=True)
        status = private_directory.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            yield private_directory


def find_writable_directory() -> Path:
    """Return the first cache directory with free space and file locks, which network file systems may lack.

    Raise MpigbdtError if there is none.
    """
    for directory in iter_cache_directories():
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory) as probe:
                fcntl.flock(probe, fcntl.LOCK_EX)
                probe.write(b"probe")
            return directory
    configured_directory = numba.config.CACHE_DIR or "unset"
    raise MpigbdtError(
        f"no directory can hold the compiled kernels: NUMBA_CACHE_DIR is {configured_directory}; "
        "set it to a writable directory that supports file locks"
    )


@contextmanager
def acquire_lock(directory: Path, name: str, is_blocking: bool) -> Iterator[bool]:
    """Try to take the file lock `name` of this toolchain in `directory`, and yield whether that succeeded.

    With `is_blocking`, wait for the lock. The end of the block or of the process releases it.
    """
    path = directory / f"lock-{os.getuid()}-{_hash_toolchain().hex()[:8]}-{name}"
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX if is_blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            os.listdir(directory)  # This makes NFS forget that the last holder's files were absent.
            yield True


def read_kernel(file_name: str) -> bytes | None:
    """Return the payload of the first cached `file_name` with a valid checksum, or None if there is none."""
    for directory in iter_cache_directories():
        with suppress(OSError):
            content = (directory / file_name).read_bytes()
            payload = content[:-_CHECKSUM_BYTES]
            if payload and content[-_CHECKSUM_BYTES:] == _compute_checksum(payload):
                return payload
    return None


def restore_kernel(file_name: str, dispatcher: Any) -> bool:
    """Add the cached kernel `file_name` to the Numba `dispatcher`, and return whether that succeeded."""
    with suppress(Exception):
        from numba.core.compiler import CompileResult
        from numba.core.runtime import rtsys

        if payload := read_kernel(file_name):
            rtsys.initialize(dispatcher.targetctx)
            dispatcher.add_overload(CompileResult._rebuild(dispatcher.targetctx, *pickle.loads(payload)))
            return True
    return False


def save_kernel(file_name: str, compile_result: Any, directory: Path) -> None:
    """Store Numba's `compile_result` as `file_name` in `directory`, as `write_payload` does."""
    from numba.core import serialize

    write_payload(file_name, lambda: serialize.dumps(_strip_link_data(*compile_result._reduce())), directory)


def write_payload(file_name: str, make_payload: Callable[[], bytes], directory: Path) -> None:
    """Store the result of `make_payload` atomically as `file_name` in `directory`.

    A failure, such as a full disk, is ignored, since it only costs the next job a compilation.
    """
    partial_path = directory / f"partial-{os.urandom(8).hex()}"
    try:
        payload = make_payload()
        partial_path.write_bytes(payload + _compute_checksum(payload))
        partial_path.replace(directory / file_name)
    except Exception:
        partial_path.unlink(missing_ok=True)


def _strip_link_data(library: Any, *other_fields: Any) -> tuple[Any, ...]:
    """Return the fields of a reduced compile result without the data that only linking needs.

    That data is slow to load. Of the bitcode, Numba needs only the name of the entry point, and each
    environment would import its module.
    """
    library_name, library_kind, (machine_code, bitcode) = library
    functions = llvm.parse_bitcode(bitcode).functions
    entry_points = [function.name for function in functions if "cpython" in function.name]
    stub_module = llvm.parse_assembly("".join(f'@"{name}" = global i8 0\n' for name in entry_points))
    kernel_environment_name = other_fields[1].env_name
    environments = [
        environment
        for environment in other_fields[-1]
        if environment.consts or environment.env_name == kernel_environment_name
    ]
    stripped_library = (library_name, library_kind, (machine_code, stub_module.as_bitcode()))
    return stripped_library, *other_fields[:-1], environments


def _compute_checksum(payload: bytes) -> bytes:
    """Return the CRC-32 of `payload`."""
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES)


def make_file_name(function: Callable[..., Any], signature: Signature) -> str:
    """Return the name of the cache file of `function` for the argument types `signature`.

    It contains a hash of the toolchain, the types, and the source and constants that `function` reaches.
    """
    digest = hashlib.sha256(_hash_toolchain() + _format_types(signature).encode())
    reachable_functions = [function]
    for caller in reachable_functions:  # The list grows during the iteration.
        digest.update(_hash_module_source(caller.__module__))
        for value in (caller.__globals__.get(name) for name in caller.__code__.co_names):
            if callee := getattr(value, "py_func", None):
                if callee not in reachable_functions:
                    reachable_functions.append(callee)
            elif not isinstance(value, ModuleType):
                digest.update(repr(getattr(value, "_fields", "") if callable(value) else value).encode())
    return f"{function.__module__}.{function.__name__}-{digest.hexdigest()[:20]}"


def _format_types(numba_types: Any) -> str:
    """Format `numba_types` with the modules and fields of named tuples, which Numba's names omit."""
    return ", ".join(
        f"{numba_type.instance_class}{numba_type.fields}({_format_types(numba_type)})"
        if hasattr(numba_type, "instance_class")
        else str(numba_type)
        for numba_type in numba_types
    )


@functools.cache
def _hash_toolchain() -> bytes:
    """Return a hash of the Python and Numba versions, the processor and the sources of this package.

    The sources count because no kernel names all the intrinsics and overloads that it uses.
    """
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    settings = (sys.version_info[:2], numba.__version__, numba.config.BOUNDSCHECK, CPU_NAME, CPU_FEATURES)
    return hashlib.sha256(b"".join([repr(settings).encode(), *sources])).digest()


@functools.cache
def _hash_module_source(module_name: str) -> bytes:
    """Return the SHA-256 of the source file of the imported module `module_name`."""
    return hashlib.sha256(Path(str(sys.modules[module_name].__file__)).read_bytes()).digest()
