"""The constructor parameters of the estimators, and their conversion to config values."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import make_dataclass
from functools import wraps
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from mpigbdt.config import ModelSettings
from mpigbdt.config.yaml_document import format_key
from mpigbdt.estimators.errors import BadArgument, UnknownParameter
from mpigbdt.jobs.config_validation import format_key_hint
from mpigbdt.objectives.registry import OBJECTIVES

# scikit-learn requires every parameter in the signature, and allows no list or dict as a default.
_MODEL_DEFAULTS = {
    key: None if field.default in ([], {}) else field.default
    for key, field in ModelSettings.model_fields.items()
}
# None leaves these unset. Trials may then use random thresholds, and `init_model` determines the loss.
_MODEL_DEFAULTS |= dict.fromkeys(
    ["method", "seed", *(name for objective in OBJECTIVES.values() for name in objective.parameter_names)]
)
DATA_KEYS = ("categorical", "numeric", "valid_fraction")
_SKLEARN_NAME_BY_KEY = {"rounds": "n_estimators", "seed": "random_state", "threads": "n_jobs"}
_DEFAULTS = _MODEL_DEFAULTS | dict.fromkeys([*DATA_KEYS, "threads", "comm", *_SKLEARN_NAME_BY_KEY.values()])
_SEED_BYTES = 4

_ParameterFields: Any = make_dataclass(
    "_ParameterFields",
    [(key, Any, default) for key, default in _DEFAULTS.items()],
    kw_only=True,
    eq=False,
    repr=False,
)


class EstimatorParameters(_ParameterFields, BaseEstimator):
    """The parameters of the estimators. An unknown one gets the hint that it would get in a config."""

    # scikit-learn reads the parameters from the signature, which `wraps` keeps.
    @wraps(_ParameterFields.__init__)  # type: ignore[misc]
    def __init__(self, **params: Any) -> None:
        self._reject_unknown_names(params.keys() - _DEFAULTS.keys())
        super().__init__(**params)

    def set_params(self, **params: Any) -> Self:
        """Set `params`, and return this estimator."""
        names = {name.partition("__")[0] for name in params}
        self._reject_unknown_names(names - self.get_params(deep=False).keys())
        return super().set_params(**params)

    def _reject_unknown_names(self, unknown_names: Iterable[str]) -> None:
        """Raise `UnknownParameter` with a line for each of `unknown_names`, if there are any."""
        if lines := [
            f"{type(self).__name__} has no parameter {format_key(name)}"
            + format_key_hint(name, _format_valid_key)
            for name in sorted(unknown_names)
        ]:
            raise UnknownParameter("\n".join(lines))


def _format_valid_key(key: str) -> str:
    """Return the config's dotted `key` for a hint, after the estimators' name for it if they have one."""
    name = key.rpartition(".")[2]
    return f"{name} ({key} in a config)" if name in _DEFAULTS else f"{key}, which only a config takes"


def _is_explicit(key: str, value: Any) -> bool:
    """Return whether `value` differs from the default of the parameter `key`, by value or by type."""
    return type(value) is not type(_DEFAULTS[key]) or value != _DEFAULTS[key]


def resolve_parameter(estimator: Any, key: str) -> Any:
    """Return the value of the parameter `key`, which `estimator` may hold under scikit-learn's name."""
    value = getattr(estimator, key)
    sklearn_name = _SKLEARN_NAME_BY_KEY.get(key)
    if sklearn_name is None or (sklearn_value := getattr(estimator, sklearn_name)) is None:
        return value
    if _is_explicit(key, value):
        raise BadArgument(
            f"{key}={value!r} and {sklearn_name}={sklearn_value!r} are the same parameter; set only one"
        )
    if key == "seed" and isinstance(sklearn_value, np.random.RandomState | np.random.Generator):
        return int.from_bytes(sklearn_value.bytes(_SEED_BYTES))
    if key == "threads" and isinstance(sklearn_value, int | np.integer) and sklearn_value < 0:
        # As in joblib, -1 is every core, which is the default, and -2 is all but one.
        return None if sklearn_value == -1 else max((os.process_cpu_count() or 1) + 1 + sklearn_value, 1)
    return sklearn_value


def get_explicit_model_settings(estimator: Any) -> dict[str, Any]:
    """Return the `model` settings in which `estimator` differs from the defaults, by value or by type."""
    values = {key: resolve_parameter(estimator, key) for key in _MODEL_DEFAULTS}
    return {key: to_builtin_types(value) for key, value in values.items() if _is_explicit(key, value)}


def to_builtin_types(value: Any) -> Any:
    """Recursively convert NumPy values, which parameter searches pass, to Python scalars and lists."""
    if isinstance(value, dict):
        return {to_builtin_types(key): to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(to_builtin_types, value))
    return value.tolist() if hasattr(value, "tolist") else value


def replace_indices_with_names(value: Any, column_names: Sequence[str]) -> Any:
    """Return a setting's `value` with each valid index into `column_names` replaced by that name.

    In a dict, only the keys are replaced.
    """
    if isinstance(value, dict):
        return {replace_indices_with_names(key, column_names): item for key, item in value.items()}
    if isinstance(value, list):
        return [replace_indices_with_names(item, column_names) for item in value]
    is_index = type(value) is int and -len(column_names) <= value < len(column_names)
    return column_names[value] if is_index else value
