"""Chooses the library whose parameters are converted, and reports what the conversion could not keep."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpigbdt.conversion.base import Conversion
from mpigbdt.conversion.lightgbm import LightgbmConversion
from mpigbdt.conversion.xgboost import XgboostConversion
from mpigbdt.errors import InputError
from mpigbdt.messages import emit_warning

CONVERSIONS: dict[str, type[Conversion]] = {"lightgbm": LightgbmConversion, "xgboost": XgboostConversion}

_ERROR_MODES = ("raise", "warn")
_FILE_KEYS = ("train", "valid", "header", "target")  # A table in Python does not need these keys of `data`.

type Items = Sequence[tuple[Any, Any]]  # These are the names and values of parameters.


def detect_source(items: Items) -> str | None:
    """Return the library that knows more of the names and objectives in `items`, or None on a tie."""
    match_counts = {}
    for source, conversion_type in CONVERSIONS.items():
        parameter_by_name = conversion_type.index_parameters()
        objective_names = [*conversion_type.objective_by_name, *conversion_type.nearest_objective_by_name]
        match_counts[source] = sum(
            name in parameter_by_name and (name != "objective" or value in objective_names)
            for name, value in items
        )
    return max(match_counts, key=match_counts.__getitem__) if len(set(match_counts.values())) > 1 else None


def run_conversion(items: Items, source: str | None, errors: str, option_format: str) -> Conversion:
    """Convert `items`, the parameters of the library `source`, which is detected if it is None.

    With `errors` "raise", a parameter that has no equal raises `InputError`. With "warn", it is dropped.
    `option_format` formats an `option`, its `flag` and its `value` for messages, as the caller takes them.
    """
    source_options = " or ".join(
        option_format.format(option="source", flag="--from", value=name) for name in CONVERSIONS
    )
    source = source or detect_source(items)
    if source is None:
        raise InputError(f"the parameters could be LightGBM's or XGBoost's: pass {source_options}")
    if source not in CONVERSIONS:
        raise InputError(f"the library {source!r} is unknown: pass {source_options}")
    if errors not in _ERROR_MODES:
        raise InputError(f"errors should be {' or '.join(_ERROR_MODES)}, not {errors!r}")
    conversion = CONVERSIONS[source](items)
    if conversion.unsupported and errors == "raise":
        warn_option = option_format.format(option="errors", flag="--errors", value="warn")
        remedy = f"Remove what has no equal, or pass {warn_option} to convert without it."
        raise InputError("\n".join([*conversion.unsupported, remedy]))
    return conversion


def list_warnings(conversion: Conversion) -> list[str]:
    """Return a message for each parameter that `conversion` dropped or approximated."""
    return [*(f"dropped: {message}" for message in conversion.unsupported), *conversion.differences]


def convert_to_model_section(
    params: Mapping[str, Any] | Iterable[tuple[str, Any]], source: str | None, errors: str
) -> dict[str, Any]:
    """Return the `model` section that equals `params`, and warn of whatever it does not express."""
    try:
        items = [(name, value) for name, value in (params.items() if isinstance(params, Mapping) else params)]
    except TypeError, ValueError:
        raise InputError(f"params should be a dict of parameters, not a {type(params).__name__}") from None
    conversion = run_conversion(items, source, errors, '{option}="{value}"')
    for message in list_warnings(conversion):
        emit_warning(message)
    for key, value in conversion.data.items():
        if key not in _FILE_KEYS:
            names = [parameter.name for parameter in conversion.parameters if parameter.key == f"data.{key}"]
            item = conversion.format_item(names[0])
            emit_warning(f"{item} is not part of a model section: set data.{key} to {value!r}")
    return conversion.model
