"""The annotated types of the settings, with the validators that parse and check their values."""

import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, FailFast, Field, WrapValidator

Recipe = Literal["calendar", "categories", "pairs"]
RECIPES = get_args(Recipe)

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT_WITH_UNIT = r"(\d+(?:\.\d+)?) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) *"
_SLURM_DURATION = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)"
_DELIMITER_BY_NAME = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


class NamedObject(str):
    """A Python object in a config, held in `value`. Messages, files and pickles contain only its name."""

    value: Any

    def __new__(cls, name: str, value: Any) -> Self:
        named_object = super().__new__(cls, name)
        named_object.value = value
        return named_object

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _keep_named_object(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Return a `NamedObject` unchanged, since validation would make it a plain string. Validate the rest."""
    return value if isinstance(value, NamedObject) else validate(value)


def _name_functions(value: Any) -> Any:
    """Return a function, or a list that may have some, as a list with a `NamedObject` for each function."""
    items = [value] if callable(value) else value
    if not isinstance(items, list | tuple):
        return value
    return [NamedObject(_get_function_name(item), item) if callable(item) else item for item in items]


def _get_function_name(function: Any) -> str:
    """Return the `__name__` of `function`, or else that of the function in a partial, or of its class."""
    inner_function = getattr(function, "func", None)
    return str(getattr(function, "__name__", getattr(inner_function, "__name__", type(function).__name__)))


def _wrap_scalar_in_list(value: Any) -> Any:
    """Return a string, number or path as a list of one item, and any other value unchanged."""
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def _unwrap_single_item(values: list[Any]) -> Any:
    """Return the only item of `values`, or else the list. Raise `ValueError` if it has duplicates."""
    if duplicates := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"should list {duplicates[0]!r} only once")
    return values if len(values) > 1 else values[0]


def _validate_column(value: Any) -> Any:
    """Return `value` if it is a column's name or index, and otherwise raise `ValueError`."""
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError("should be a column's name or its position")
    return value


def _parse_targets(value: Any) -> Any:
    """Return one target column, or a list of two or more distinct ones."""
    if isinstance(value, list | tuple) and value:
        return _unwrap_single_item([_validate_column(column) for column in value])
    return _validate_column(value)


def _parse_alphas(value: Any) -> Any:
    """Return one quantile between 0 and 1, or a sorted list of two or more distinct ones."""
    try:
        alphas = sorted(map(float, _wrap_scalar_in_list(value)))
    except TypeError, ValueError, OverflowError:
        alphas = []
    if not (alphas and all(0 < alpha < 1 for alpha in alphas)):
        raise ValueError("should be a number above 0 and below 1, or a list of them")
    return _unwrap_single_item(alphas)


def _parse_recipes(value: Any) -> Any:
    """Convert a list or comma-separated text to "auto", "none", or a list in the order of `RECIPES`."""
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value or ["none"]
    if names in (["auto"], ["none"]):
        return names[0]
    if not isinstance(names, list | tuple) or not all(name in RECIPES for name in names):
        raise ValueError(f"should be auto, none, or any of {', '.join(RECIPES)}")
    return [name for name in RECIPES if name in names]


def _convert_scalar_to_text(value: Any) -> Any:
    """Return a number or a path as a string, and any other value unchanged."""
    return str(value) if isinstance(value, int | float | os.PathLike) else value


def _reject_unbracketed_list(value: Any) -> Any:
    """Raise `ValueError` for text such as `-999, -1`, which would be a single token that no cell matches."""
    if isinstance(value, str) and "," in value:
        raise ValueError("should be a list in brackets, such as [-999, unknown]")
    return value


def _parse_scientific_notation(value: Any) -> Any:
    """Convert text such as `1e3` to a float, which can be validated as an integer. Keep other values."""
    is_scientific = isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", value)
    return float(value) if is_scientific else value


def _parse_direction(value: Any) -> Any:
    """Convert the text of a monotone direction, such as `+1`, to an integer. Keep other values."""
    return int(value) if value in ("-1", "0", "1", "+1") else value


def _parse_duration(value: Any) -> Any:
    """Convert text such as `1h30m`, or Slurm's [days-]hours:minutes:seconds, to seconds. Keep numbers."""
    if not isinstance(value, str) or re.fullmatch(r"[-+\d.e]+", value):
        return value
    if slurm_match := re.fullmatch(_SLURM_DURATION, value):
        amounts = list(zip(slurm_match.groups("0"), "dhms", strict=True))
    elif re.fullmatch(f"(?:{_AMOUNT_WITH_UNIT})++", value):
        amounts = re.findall(_AMOUNT_WITH_UNIT, value)
    else:
        raise ValueError("should be a duration such as 90s, 5m, 1h30m or 11:30:00")
    return sum(float(amount) * _SECONDS_BY_UNIT[unit[0]] for amount, unit in amounts)


def _parse_delimiter(value: str) -> str:
    """Return the delimiter character that `value` is or names, or raise `ValueError`."""
    value = _DELIMITER_BY_NAME.get(value.lower(), value)
    if len(value) != 1 or not value.isascii() or value.isalnum() or value in '"\r\n\0':
        raise ValueError("should be one character such as ';', or tab or space")
    return value


def _validate_encoding(value: str) -> str:
    """Return `value` if it names a text encoding, and otherwise raise `ValueError`."""
    try:
        "a".encode(value)
    except LookupError, ValueError:
        raise ValueError("should be a text encoding such as utf-8, cp1252, latin-1 or utf-16") from None
    return value


Auto = Literal["auto"]
type OneOrMore[Item] = Annotated[list[Item], FailFast(), BeforeValidator(_wrap_scalar_in_list)]
Text = Annotated[str, BeforeValidator(_convert_scalar_to_text)]
TextOrObject = Annotated[Text, WrapValidator(_keep_named_object)]

# A column is a name, or an index from 0. A negative index counts from the end.
Column = Annotated[int | str, BeforeValidator(_validate_column)]
Alphas = Annotated[float | list[float], BeforeValidator(_parse_alphas)]
Delimiter = Annotated[str, AfterValidator(_parse_delimiter)]
Direction = Annotated[Literal[-1, 0, 1], BeforeValidator(_parse_direction)]
Duration = Annotated[float, Field(ge=0), BeforeValidator(_parse_duration)]
Encoding = Annotated[str, AfterValidator(_validate_encoding)]
Metrics = Annotated[OneOrMore[TextOrObject], BeforeValidator(_name_functions)]
MissingTokens = Annotated[OneOrMore[Text], BeforeValidator(_reject_unbracketed_list)]
Recipes = Annotated[list[Recipe] | Literal["auto", "none"], BeforeValidator(_parse_recipes)]
RoundCount = Annotated[int, Field(ge=1, le=1_000_000), BeforeValidator(_parse_scientific_notation)]
SampleFraction = Annotated[float, Field(gt=0, le=1)]
Targets = Annotated[Column | list[Column], BeforeValidator(_parse_targets)]
