"""Find the parameters of a loss that a model's objective and metrics do not read."""

from collections.abc import Iterator

from mpigbdt.config import ModelSettings, SettingTrait
from mpigbdt.errors import InputError
from mpigbdt.objectives.registry import OBJECTIVES

_METRIC_BY_PARAMETER = {"alpha": "pinball"}
_HINT_BY_PARAMETER = {"alpha": "For the L1 penalty that XGBoost calls alpha, set model.l1"}


def find_unused_parameters(settings: ModelSettings, objective: str) -> list[str]:
    """Return the loss parameters that neither `objective` nor a metric in `settings.metrics` reads."""
    all_names = set(ModelSettings.get_keys(SettingTrait.LOSS_PARAMETER))
    used_names = set(OBJECTIVES[objective].parameter_names)
    used_names |= {name for name, metric in _METRIC_BY_PARAMETER.items() if metric in settings.metrics}
    return sorted(all_names - used_names)


def describe_ignored_parameters(settings: ModelSettings, objective: str) -> Iterator[tuple[str, str]]:
    """Yield the key and an error message for each parameter that is set but has no effect on `objective`.

    A default value counts as not set, since the settings that a model records hold every parameter. A
    list is left to `describe_multi_output_conflict`.
    """
    for name in find_unused_parameters(settings, objective):
        value = getattr(settings, name)
        if value == ModelSettings.model_fields[name].default or isinstance(value, list):
            continue
        alternatives = " or ".join(
            other.name for other in OBJECTIVES.values() if name in other.parameter_names
        )
        message = (
            f"model.{name} is {value}, but the objective {objective} ignores it: "
            f"remove model.{name}, or set model.objective to {alternatives}"
        )
        if name in _HINT_BY_PARAMETER:
            message += f". {_HINT_BY_PARAMETER[name]}"
        yield f"model.{name}", message


def reject_ignored_parameters(settings: ModelSettings, objective: str) -> None:
    """Raise `InputError` if `settings` has a parameter that has no effect on `objective`."""
    if messages := [message for _, message in describe_ignored_parameters(settings, objective)]:
        raise InputError("\n".join(messages))
