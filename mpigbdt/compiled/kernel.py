"""The decorators for compiled code, which is compiled on first use and then cached on disk."""

import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import numpy as np

from mpigbdt.compiled.lazy import LazyModule, reserve_fallback_time
from mpigbdt.compiled.types import Signature, list_signatures, select_signature
from mpigbdt.messages import log_message
from mpigbdt.timing import clock

numba = LazyModule("numba")
cache = LazyModule("mpigbdt.compiled.cache")
linking = LazyModule("mpigbdt.compiled.linking")
stages = LazyModule("mpigbdt.compiled.stages")
processor = LazyModule("mpigbdt.compiled.processor")

# Nothing uses fastmath, which would let the bits of a model depend on the processor.
_KERNEL_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Without an explicit `forceinline`, a helper would inherit the option from its caller.
_HELPER_OPTIONS = _KERNEL_OPTIONS | {"no_cpython_wrapper": True, "forceinline": False}
_INTERPRETED_SECONDS_PER_ELEMENT = 1e-5  # The interpreter takes about this long for one `scalar_exp`.
_registered_kernels: list[kernel] = []
_load_lock = threading.RLock()
_process_lifetime_locks = ExitStack()


@functools.cache
def _get_jit_decorator(name: str) -> Any:
    """Return the decorator `name` of `linking`, or Numba's own if it lacks the internals for that."""
    try:
        return getattr(linking, name)
    except ImportError, AttributeError:
        return numba.njit


class _Helper:
    """A function for which Numba gets a dispatcher only when it compiles a caller. Python interprets it."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.py_func = function
        self._options = options

    def __call__(self, *args: Any) -> Any:
        return self.py_func(*args)

    @functools.cached_property
    def dispatcher(self) -> Any:
        """Numba's dispatcher of the function."""
        return _get_jit_decorator("jit_helper")(**self._options)(self.py_func)

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """The type that Numba gives this object. It references the dispatcher only weakly."""
        return numba.typeof(self.dispatcher)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function that only kernels and other helpers call. It cannot allocate arrays."""
    return cast(Function, _Helper(function, _HELPER_OPTIONS | {"_nrt": False}))


def allocating_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a helper that allocates arrays, and so counts references. Its callers need not count them."""
    return cast(Function, _Helper(function, _HELPER_OPTIONS | {"_nrt": True}))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a helper to be inlined, where a call would cost more than its work or stop vectorization."""
    return cast(Function, _Helper(function, _HELPER_OPTIONS | {"forceinline": True, "_nrt": False}))


class kernel[**Parameters, Result]:
    """Decorates a function that Python calls, and compiles it for the types in its annotations only.

    Where an annotation allows several element types, only those that are called are compiled. Arguments must
    be positional. Helpers are compiled without reference counting, which would otherwise cost two atomic
    operations for each array that is passed or sliced.
    """

    options = _KERNEL_OPTIONS

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._dispatcher: Any = None
        self._loaded_signatures: set[Signature] = set()
        _registered_kernels.append(self)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            try:
                return self._dispatcher(*args)
            except TypeError:  # Nothing is loaded yet for these types.
                pass
            with clock.pause(), _load_lock:  # Two threads must not create Numba's types at once.
                self._load_signature(select_signature(self._function, args), is_blocking=True)
            return self._dispatcher(*args)
        except SystemError as error:
            raise _get_root_cause(error) from None

    def select_implementation(self, element_count: int) -> Callable[Parameters, Result]:
        """Return this kernel, or its Python function if `element_count` does not justify importing Numba."""
        if reserve_fallback_time(element_count * _INTERPRETED_SECONDS_PER_ELEMENT):
            return np.errstate(all="ignore")(self._function)
        return self

    def bind_argument_types(self) -> Callable[Parameters, Result]:
        """Return a function that calls this kernel, and skips the type check after its first call.

        All calls must pass the same types. The check takes as long as growing a small tree.
        """
        entry_point: Any = None

        def call_kernel(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            """Call the entry point that the first call's argument types selected."""
            nonlocal entry_point
            if entry_point:
                try:
                    return entry_point(*args)
                except SystemError as error:
                    raise _get_root_cause(error) from None
            result = self(*args, **kwargs)
            entry_point = self._dispatcher.get_overload(select_signature(self._function, args))
            return result

        return call_kernel

    def compile_in_stages(self, variants: Sequence[Any]) -> None:
        """Compile this kernel for `variants` or, if another process has begun that, compile stages for it.

        `variants` is as for `list_signatures`, and `compiled.stages` explains the stages.
        """
        if _get_jit_decorator("jit_helper") is numba.njit:
            return
        callees = map(self._function.__globals__.get, self._function.__code__.co_names)
        dispatchers = [
            callee.dispatcher
            for callee in callees
            if isinstance(callee, _Helper) and callee.py_func.__module__ == self._function.__module__
        ]
        signatures = list_signatures(self._function, variants)
        with clock.pause(), _load_lock:
            with stages.use_stored_stages(dispatchers):
                for signature in signatures:
                    self._load_signature(signature, is_blocking=False)
            if not self._loaded_signatures.issuperset(signatures):
                for dispatcher in reversed(dispatchers):
                    for signature in list_signatures(dispatcher.py_func, variants):
                        stages.store_stage(dispatcher, signature)

    def _load_signature(self, signature: Signature, is_blocking: bool) -> None:
        """Restore the version for `signature` from the cache, or else compile and store it.

        Without `is_blocking`, do nothing if another process is compiling a kernel of the same module.
        """
        with _load_lock:
            if signature in self._loaded_signatures:
                return
            file_name = cache.make_file_name(self._function, signature)
            # Other threads may be calling the old dispatcher, so it is replaced and never modified.
            dispatcher = _get_jit_decorator("jit_kernel")(**self.options)(self._function)
            if not cache.restore_kernel(file_name, dispatcher):
                directory = cache.find_writable_directory()
                with cache.acquire_lock(directory, self._function.__module__, is_blocking) as has_lock:
                    if not has_lock:
                        return
                    if not cache.restore_kernel(file_name, dispatcher):
                        _log_compilation_notice(directory)
                        dispatcher.compile(signature)
                        cache.save_kernel(file_name, dispatcher.overloads[signature], directory)
            for loaded_signature in self._loaded_signatures:
                dispatcher.add_overload(self._dispatcher.overloads[loaded_signature])
            dispatcher.disable_compile()
            self._dispatcher = dispatcher
            self._loaded_signatures.add(signature)


class kernel_that_raises[**Parameters, Result](kernel[Parameters, Result]):
    """Decorates a kernel that may raise an exception.

    It counts no references, because an exception would leak those of its arguments, and so cannot allocate.
    """

    options = _KERNEL_OPTIONS | {"_nrt": False}


def _get_root_cause(error: BaseException) -> BaseException:
    """Return the innermost cause of `error`.

    Numba wraps a KeyboardInterrupt in SystemError if it arrives while a result is boxed.
    """
    return _get_root_cause(error.__cause__) if error.__cause__ else error


@functools.cache
def _log_compilation_notice(directory: Path) -> None:
    """Log that kernels are being compiled, unless a running process that shares `directory` has done so."""
    if _process_lifetime_locks.enter_context(cache.acquire_lock(directory, "notice", is_blocking=False)):
        log_message(
            f"Compiling kernels that this command is the first to use on {processor.CPU_NAME}. "
            "Later runs load them."
        )


def find_missing_kernels(
    module_names: Sequence[str] = (), variants: Sequence[Any] = ()
) -> list[tuple[kernel, Signature]]:
    """Return each (kernel, signature) of the modules `module_names` that the cache lacks.

    The default is all modules with kernels. `variants` is as for `list_signatures`.
    """
    module_names = module_names or [
        ".".join(path.relative_to(cache.PACKAGE_DIRECTORY.parent).with_suffix("").parts)
        for path in sorted(cache.PACKAGE_DIRECTORY.rglob("*.py"))
        if "\n@kernel" in path.read_text(encoding="utf-8")
    ]
    for module_name in module_names:
        importlib.import_module(module_name)
    return [
        (registered_kernel, signature)
        for registered_kernel in _registered_kernels
        if registered_kernel._function.__module__ in module_names
        for signature in list_signatures(registered_kernel._function, variants)
        if not cache.read_kernel(cache.make_file_name(registered_kernel._function, signature))
    ]


def compile_kernels(missing_kernels: Sequence[tuple[kernel, Signature]]) -> None:
    """Compile the result of `find_missing_kernels`. Processes that share a cache divide the modules."""
    # The first pass takes the modules that no other process has locked, and the second waits for the rest.
    with clock.pause():
        for is_blocking in (False, True):
            for missing_kernel, signature in missing_kernels:
                missing_kernel._load_signature(signature, is_blocking)


def compile_all_kernels() -> None:
    """Compile every kernel that any job could need."""
    compile_kernels(find_missing_kernels())
