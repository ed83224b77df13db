"""Compiler pipelines that optimize a kernel once, together with all that it calls.

Numba optimizes every function with all that it calls, and generates machine code for it, so the innermost
loops are compiled again for each caller above them. Here that happens once, for the kernel, in a third of the
time. Importing this module fails if a release of Numba lacks the internals that it uses.
"""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import Compiler, Flags, compile_result
from numba.core.compiler_lock import global_compiler_lock

# Evaluating these raises AttributeError at import, and not during a compilation, if one is missing.
_REQUIRED_INTERNALS = (
    JITCodeLibrary._finalize_final_module,
    JITCPUCodegen._function_pass_manager,
    Flags.no_compile,
    BaseContext.insert_user_function,
)


class _KernelLibrary(JITCodeLibrary):
    """The code of a kernel, which is optimized together with its helpers."""

    def _optimize_functions(self, module: Any) -> None:
        """Run the function passes on the definitions in `module`. Numba also sets up for declarations."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)

    def _optimize_final_module(self) -> None:
        """Give the linked helpers internal linkage, and then optimize the whole module."""
        # Tuples of arrays are passed field by field. Only an internal function can drop its unused fields.
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = "internal"
        super()._optimize_final_module()


class _HelperLibrary(_KernelLibrary):
    """The code of a helper, which stays LLVM IR until a kernel links it."""

    def _optimize_final_module(self) -> None:
        """Skip the module passes, which the calling kernel runs."""

    def _finalize_final_module(self) -> None:
        """Mark the library as finalized without generating machine code."""
        self._finalized = True


class _KernelPipeline(Compiler):
    """Compiles a kernel to machine code that can be cached."""

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        """Compile the Python function `func` into a `_KernelLibrary`, and return Numba's compile result."""
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


class _HelperPipeline(Compiler):
    """Compiles a helper to LLVM IR only."""

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        """Compile the Python function `func` into a `_HelperLibrary`, and register it for its callers."""
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), func.__qualname__)
        self.state.flags.no_compile = True
        result = super().compile_extra(func)
        if not self.state.flags.forceinline:  # A few huge functions compile far slower than many small ones.
            result.library.get_function(result.fndesc.llvm_func_name).add_function_attribute("noinline")
        # Numba requires a unique built-in function as the entry point. This one is never called.
        entry_point = [func].clear
        result.target_context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


def to_bitcode(helper_result: Any) -> bytes:
    """Return the code of a compiled helper and its callees, for `restore_helper` in another process."""
    with global_compiler_lock:
        module = helper_result.library._get_module_for_linking().clone()
    # Numba's names are unique only within a process, so no other module may resolve to a callee here.
    for function in module.functions:
        is_callee = function.name != helper_result.fndesc.llvm_func_name and function.name.startswith("_Z")
        if is_callee and not function.is_declaration:
            function.linkage = "internal"
    return module.as_bitcode()


def restore_helper(dispatcher: Any, bitcode: bytes, descriptor: Any, signature: Any) -> Any:
    """Return a compile result for the helper `dispatcher`, from the parts of one in another process."""
    library = _HelperLibrary(dispatcher.targetctx.codegen(), descriptor.qualname)
    library._final_module = llvm.parse_bitcode(bitcode)
    library._finalize_final_module()
    return compile_result(
        typing_context=dispatcher.typingctx,
        target_context=dispatcher.targetctx,
        entry_point=[dispatcher.py_func].clear,
        signature=signature,
        objectmode=False,
        library=library,
        fndesc=descriptor,
    )


def jit_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return the equivalent of the decorator `numba.njit(**options)` for a kernel."""
    return numba.njit(**options, pipeline_class=_KernelPipeline)


def jit_helper(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return the equivalent of `numba.njit(**options)` for a helper, which only compiled code can call."""

    def create_dispatcher(function: Callable[..., Any]) -> Any:
        """Return a dispatcher of `function` that does not compile a version for each constant argument."""
        dispatcher = numba.njit(**options, pipeline_class=_HelperPipeline)(function)
        get_call_template = dispatcher.get_call_template
        dispatcher.get_call_template = lambda argument_types, keyword_types: get_call_template(
            [*map(numba.types.unliteral, argument_types)], keyword_types
        )
        return dispatcher

    return create_dispatcher
