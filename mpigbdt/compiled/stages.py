"""Divides the compilation of one large kernel among processes that share a cache.

A stage is a helper that the kernel calls directly, in the kernel's module. One process compiles the kernel,
and reaches the stages in their order. The others compile them from the last, and store them as LLVM bitcode.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from typing import Any

from numba.core import caching, serialize

from mpigbdt.compiled import cache, linking
from mpigbdt.compiled.types import Signature


class _StageCache(caching.NullCache):
    """The cache of a stage's dispatcher, in the process that compiles the kernel."""

    def __init__(self, dispatcher: Any, locks: ExitStack) -> None:
        """The stage's locks are added to `locks`, so that no other process starts on it later."""
        self._dispatcher = dispatcher
        self._locks = locks
        self._locked_names: set[str] = set()

    def load_overload(self, signature: Signature, target_context: Any) -> Any:
        """Wait for any process that is compiling the stage, and return its compile result, or else None."""
        file_name = cache.make_file_name(self._dispatcher.py_func, signature)
        if file_name not in self._locked_names:
            self._locked_names.add(file_name)
            self._locks.enter_context(cache.acquire_lock(cache.find_writable_directory(), file_name, True))
        with suppress(Exception):  # The stage is then compiled here.
            if payload := cache.read_kernel(file_name):
                return linking.restore_helper(self._dispatcher, *pickle.loads(payload))
        return None


@contextmanager
def use_stored_stages(dispatchers: Sequence[Any]) -> Iterator[None]:
    """Within the block, let the stages' `dispatchers` load what other processes compile."""
    with ExitStack() as locks:
        for dispatcher in dispatchers:
            locks.callback(setattr, dispatcher, "_cache", dispatcher._cache)
            dispatcher._cache = _StageCache(dispatcher, locks)
        yield


def store_stage(dispatcher: Any, signature: Signature) -> None:
    """Compile and store a stage for `signature`, unless another process has begun that.

    A failure is ignored, since the process that compiles the kernel then compiles the stage itself.
    """
    directory = cache.find_writable_directory()
    file_name = cache.make_file_name(dispatcher.py_func, signature)
    with cache.acquire_lock(directory, file_name, is_blocking=False) as has_lock, suppress(Exception):
        if has_lock and not cache.read_kernel(file_name):
            dispatcher.compile(signature)
            result = dispatcher.overloads[signature]
            descriptor = copy(result.fndesc)
            descriptor.typemap = None  # Callers need neither of these, which refer to other dispatchers.
            descriptor.calltypes = None
            payload = serialize.dumps((linking.to_bitcode(result), descriptor, result.signature))
            cache.write_payload(file_name, lambda: payload, directory)
