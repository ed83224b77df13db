"""Checks for optional dependencies."""

from importlib.util import find_spec

from mpigbdt.errors import MpigbdtError


def require_library(module_name: str, extra: str = "", package: str = "", reason: str = "this") -> None:
    """Raise MpigbdtError, with the command that installs it, if `module_name` cannot be imported.

    `extra` is the extra of mpigbdt that includes it, `package` its name on PyPI if that differs, and `reason`
    the file or feature that needs it.
    """
    if find_spec(module_name) is None:
        package = package or module_name
        alternative = f", or the extra mpigbdt[{extra}]" if extra else ""
        raise MpigbdtError(f"{reason} needs {package}: `pip install {package}`{alternative}")
