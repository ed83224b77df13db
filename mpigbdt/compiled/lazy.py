"""Defers the import of Numba, which would take a third of the time of a small `predict`."""

import importlib
import sys
from types import ModuleType
from typing import Any

_NUMBA_START_SECONDS = 0.15  # This is half the time to import Numba and load a kernel.
_remaining_fallback_seconds = 0.0


class LazyModule(ModuleType):
    """A proxy that imports the module of its name on the first attribute access, also by a kernel."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self.__name__), name)


def enable_fallbacks() -> None:
    """Let small computations avoid Numba. This suits a process that exits after one command."""
    global _remaining_fallback_seconds
    _remaining_fallback_seconds = _NUMBA_START_SECONDS


def reserve_fallback_time(seconds: float) -> bool:
    """Return whether to replace a kernel call by code that gives the same bits in about `seconds`.

    That holds until Numba is imported, or until all such code would take about as long as the import.
    """
    global _remaining_fallback_seconds
    _remaining_fallback_seconds -= seconds
    return _remaining_fallback_seconds > 0 and "numba" not in sys.modules
