"""Annotations that give kernels their Numba signatures.

An alias with several element types compiles one version for each. Where it occurs twice in a
signature, the occurrences vary together. `X | None` also makes two versions.
"""

import functools
import itertools
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mpigbdt.compiled.lazy import LazyModule

numba = LazyModule("numba")

Array = NDArray[Any]
uint64: Any = np.uint64  # In a kernel this equals `numba.uint64`, and it needs no import of Numba.
type Signature = tuple[Any, ...]  # It holds the Numba type of each argument.


@dataclass(eq=False)
class ArraySpec:
    """The element types and the dimensions of an array argument, which is C-contiguous by default."""

    dtypes: list[DTypeLike]
    ndim: int = 1
    readonly: bool = False  # A read-only parameter accepts writable arrays too.
    layout: str = "C"


Floats = Annotated[Array, ArraySpec([np.float64])]
ReadOnlyFloats = Annotated[Array, ArraySpec([np.float64], readonly=True)]
Floats2D = Annotated[Array, ArraySpec([np.float64], 2)]
ReadOnlyFloats2D = Annotated[Array, ArraySpec([np.float64], 2, readonly=True)]
Ints = Annotated[Array, ArraySpec([np.int64])]
Ints2D = Annotated[Array, ArraySpec([np.int64], 2)]
Ints3D = Annotated[Array, ArraySpec([np.int64], 3)]
Bytes = Annotated[Array, ArraySpec([np.uint8])]
Bytes2D = Annotated[Array, ArraySpec([np.uint8], 2)]
Bools = Annotated[Array, ArraySpec([np.bool_])]
Bools2D = Annotated[Array, ArraySpec([np.bool_], 2)]
UInt32s = Annotated[Array, ArraySpec([np.uint32])]
UInt32s2D = Annotated[Array, ArraySpec([np.uint32], 2)]
FeatureValues = Annotated[Array, ArraySpec([np.float32, np.float64], readonly=True)]

_SCALAR_TYPES = {int: "int64", float: "float64", bool: "boolean"}


class _TypeVariable(NamedTuple):
    """A choice within a signature: the dtype of an array alias, or whether an optional value is present."""

    key: Any  # This is the ArraySpec or the union annotation.
    options: list[Any]
    actual: Any  # This is the choice of the argument's value, if there is one.


def list_signatures(function: Callable[..., Any], variants: Sequence[Any] = ()) -> list[Signature]:
    """Return every tuple of Numba argument types that the annotations of `function` allow.

    Where there is a choice, only the element types in `variants` are taken, if it has any of them.
    With None in `variants`, optional values are absent.
    """
    preferred_options = [False if variant is None else variant for variant in variants]
    options_by_key = {
        key: [option for option in options if option in preferred_options] or options
        for key, options, _ in _iter_type_variables(function, None)
    }
    return [
        _get_signature(function, tuple(zip(options_by_key, combination, strict=True)))
        for combination in itertools.product(*options_by_key.values())
    ]


def select_signature(function: Callable[..., Any], arguments: Sequence[Any]) -> Signature:
    """Return the signature, among those that the annotations of `function` allow, that fits `arguments`."""
    choices = {
        variable.key: variable.actual if variable.actual in variable.options else variable.options[0]
        for variable in _iter_type_variables(function, arguments)
    }
    return _get_signature(function, tuple(choices.items()))


@functools.cache
def _get_signature(function: Callable[..., Any], choices: tuple[tuple[Any, Any], ...]) -> Signature:
    """Return the cached signature of `function` under `choices`. Building one takes milliseconds."""
    return _build_signature(function, dict(choices))


def _build_signature(annotated: Any, choices: dict[Any, Any]) -> Signature:
    """Return the Numba types of a function's parameters or a named tuple's fields, under `choices`."""
    return tuple(_to_numba_type(annotation, choices) for annotation in _get_annotations(annotated))


@functools.cache
def _get_annotations(annotated: Any) -> list[Any]:
    """Return the annotations of a function's parameters or a named tuple's fields, in order."""
    annotations = typing.get_type_hints(annotated, include_extras=True)
    return [annotation for name, annotation in annotations.items() if name != "return"]


def _iter_type_variables(annotated: Any, values: Sequence[Any] | None) -> Iterator[_TypeVariable]:
    """Yield, recursively, the type variables of a function's parameters or a named tuple's fields.

    `values` holds the arguments or the fields' values, or is None if there are none.
    """
    for annotation, value in zip(_get_annotations(annotated), values or itertools.repeat(None), strict=False):
        if hasattr(annotation, "__metadata__"):
            spec = annotation.__metadata__[-1]
            yield _TypeVariable(spec, spec.dtypes, getattr(value, "dtype", None))
        elif isinstance(annotation, typing.Union):  # type: ignore[arg-type]
            yield _TypeVariable(annotation, [False, True], value is not None)
            yield from _iter_type_variables(annotation.__args__[0], value)
        elif annotation not in _SCALAR_TYPES:
            yield from _iter_type_variables(annotation, value)


def _to_numba_type(annotation: Any, choices: dict[Any, Any]) -> Any:
    """Convert `annotation` to a Numba type, where `choices` has the choice for each type variable's key."""
    if hasattr(annotation, "__metadata__"):
        spec = annotation.__metadata__[-1]
        element_type = numba.from_dtype(np.dtype(choices[spec]))
        return numba.types.Array(element_type, spec.ndim, spec.layout, readonly=spec.readonly)
    if isinstance(annotation, typing.Union):  # type: ignore[arg-type]
        return _to_numba_type(annotation.__args__[0], choices) if choices[annotation] else numba.types.none
    if annotation in _SCALAR_TYPES:
        return getattr(numba, _SCALAR_TYPES[annotation])
    return numba.types.BaseTuple.from_types(_build_signature(annotation, choices), annotation)
