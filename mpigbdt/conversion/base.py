"""The steps of a conversion that are the same for LightGBM and XGBoost."""

import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import TypeAdapter, ValidationError

from mpigbdt.config import Column, ModelSettings
from mpigbdt.config.peer_parameters import PeerParameter
from mpigbdt.config.yaml_document import YamlDocument, format_key
from mpigbdt.errors import InputError
from mpigbdt.messages import format_suggestion

MAX_REPORTED_ERRORS = 10

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "text"}
_ADAPTER_BY_TYPE: dict[type, TypeAdapter[Any]] = {key: TypeAdapter(key) for key in _TYPE_DESCRIPTIONS}
_BOOLEAN_BY_SIGN = {"+": True, "-": False}
_REGRESSION_OBJECTIVES = (
    "squared_error",
    "absolute_error",
    "quantile",
    "huber",
    "poisson",
    "gamma",
    "tweedie",
)
_OBJECTIVES_BY_METRIC = {
    **dict.fromkeys(["rmse", "mse", "mae", "mape", "r2"], _REGRESSION_OBJECTIVES),
    **dict.fromkeys(["logloss", "accuracy", "auc", "average_precision"], ("logistic", "softmax")),
    **dict.fromkeys(["ndcg", "map"], ("lambdarank",)),
}
_LOSS_METRIC_BY_OBJECTIVE = {"quantile": "pinball", "cox": "nll"}
# These make a fit independent of the defaults that mpigbdt would choose from the data.
_FIXED_SETTINGS = {"random_thresholds": False, "derive": "none", "multi_output": "separate"}


class Conversion(ABC):
    """One library's parameters, and the config sections that equal them.

    Attributes:
        model: The section `model`. An integer column counts the features from 0.
        data: The section `data`, with integer columns as in `model`, except for the target.
        output: The model's path, or "" for the default.
        differences: A message for each parameter whose effect here is similar, but not the same.
        unsupported: A message for each parameter that changes the model and has no equal here.
    """

    library_name: ClassVar[str]
    parameters: ClassVar[Sequence[PeerParameter]]
    objective_by_name: ClassVar[Mapping[str, str]]
    nearest_objective_by_name: ClassVar[Mapping[str, str]]  # For the objectives that have no equal.
    metric_by_name: ClassVar[Mapping[str, str]]
    loss_metric_by_objective: ClassVar[Mapping[str, Sequence[str]]]  # The names of its training loss.
    prefers_main_name: ClassVar[bool] = False  # Whether the main name overrides an alias with another value.

    def __init__(self, items: Iterable[tuple[Any, Any]]) -> None:
        """Convert the (name, value) pairs in `items`. Raise `InputError` for an invalid name or value."""
        self.model: dict[str, Any] = {}
        self.data: dict[str, Any] = {}
        self.output = ""
        self.differences: list[str] = []
        self.unsupported: list[str] = []
        self._parameter_by_name = self.index_parameters()
        self._explicit_items: dict[str, tuple[str, Any]] = {}  # By main name: the name used, and the value.
        self._null_names: set[str] = set()
        self._read_items(list(items))
        for parameter in self.parameters:
            if parameter.handling == "unsupported" and self.is_changed(parameter.name):
                self.add_unsupported(parameter.name)
        self._convert_parameters()
        self.model |= {key: value for key, value in _FIXED_SETTINGS.items() if key not in self.model}
        self._validate_model_section()

    @abstractmethod
    def _convert_parameters(self) -> None:
        """Fill in `model`, `data` and `output`."""

    @classmethod
    def index_parameters(cls) -> dict[str, PeerParameter]:
        """Return the library's parameters by each of their names."""
        return {name: parameter for parameter in cls.parameters for name in parameter.names}

    def _read_items(self, items: list[tuple[Any, Any]]) -> None:
        """Parse and store the values in `items`. None and empty values stand for the default."""
        if unknown_names := [name for name, _ in items if name not in self._parameter_by_name]:
            raise InputError(
                "\n".join(
                    f"{self.library_name} has no parameter {format_key(name)}"
                    + (format_suggestion(str(name), list(self._parameter_by_name)) or "; remove it")
                    for name in unknown_names[:MAX_REPORTED_ERRORS]
                )
            )
        for name, raw_value in sorted(
            items, key=lambda item: item[0] != self._parameter_by_name[item[0]].name
        ):
            parameter = self._parameter_by_name[name]
            value = raw_value.tolist() if hasattr(raw_value, "tolist") else raw_value
            if value is None or value in ("", [], ()):
                self._null_names.add(parameter.name)
                continue
            value = self._parse_value(parameter, name, value)
            first_name, first_value = self._explicit_items.setdefault(parameter.name, (name, value))
            if first_value != value and parameter.handling != "omitted":
                conflict = f"{self.format_item(parameter.name)} and {name}={reprlib.repr(value)}"
                if not (self.prefers_main_name and first_name in (parameter.name, name)):
                    raise InputError(f"{conflict} set the same parameter; keep one")
                self.differences.append(
                    f"{conflict} are both set; as in {self.library_name}, the first counts"
                )

    def _parse_value(self, parameter: PeerParameter, name: str, value: Any) -> Any:
        """Return `value`, which was passed as `name`, with the type of the default of `parameter`."""
        if parameter.default is None or (parameter.name == "objective" and callable(value)):
            return value
        value = parse_scalar(name, value, type(parameter.default))
        is_keyword = isinstance(parameter.default, str) and parameter.default[:1].isalpha()
        return value.lower() if is_keyword else value

    def get_value(self, name: str) -> Any:
        """Return the value of the parameter with the main name `name`, or else the library's default."""
        return self._explicit_items.get(name, (name, self._parameter_by_name[name].default))[1]

    def get_list(self, name: str, item_type: type = str) -> list[Any]:
        """Return the value of `name` as a list of `item_type`. Text is split at commas."""
        value = self.get_value(name)
        if isinstance(value, str):
            value = [item.strip() for item in value.strip("()[] ").split(",") if item.strip()]
        elif not isinstance(value, list | tuple | set | range):
            value = [] if value is None else [value]
        return [parse_scalar(f"each item of {name}", item, item_type) for item in value]

    def is_changed(self, name: str) -> bool:
        """Return whether the parameter `name` differs from the library's default."""
        return self.get_value(name) != self._parameter_by_name[name].default

    def format_item(self, name: str) -> str:
        """Return `name=value` for a message, with the alias by which the parameter was passed."""
        passed_name = self._explicit_items.get(name, (name,))[0]
        return f"{passed_name}={reprlib.repr(self.get_value(name))}"

    def add_unsupported(self, name: str, hint: str = "") -> None:
        """Record that the value of `name` has no equal here. `hint` continues the message."""
        self.unsupported.append(f"{self.format_item(name)} has no equal in mpigbdt{hint}")

    def add_difference(self, name: str, description: str) -> None:
        """Record the `description` of how the effect of `name` differs here."""
        self.differences.append(f"{self.format_item(name)}: {description}")

    def _copy_values(self, names: str) -> None:
        """Set the `model` key of each of the space-separated `names` to that parameter's value."""
        for name in names.split():
            self.model[self._parameter_by_name[name].key.removeprefix("model.")] = self.get_value(name)

    def _convert_objective(self) -> None:
        """Set `objective` and `tweedie_power`. An objective that has no equal becomes the nearest one."""
        name = self.get_value("objective")
        if callable(name):
            self.add_unsupported("objective", ": pass the function as model.objective")
            return
        if name in self.objective_by_name:
            self.model["objective"] = self.objective_by_name[name]
        elif name in self.nearest_objective_by_name:
            self.model["objective"] = self.nearest_objective_by_name[name]
            self.add_unsupported("objective", f"; the nearest is {self.model['objective']}")
        else:
            known_names = [*self.objective_by_name, *self.nearest_objective_by_name]
            raise InputError(
                f"{self.format_item('objective')} is not a built-in objective of {self.library_name}"
                + format_suggestion(name, known_names)
            )
        if self.model["objective"] == "tweedie":
            if self.get_value("tweedie_variance_power") == 1:
                self.model["objective"] = "poisson"
            else:
                self._copy_values("tweedie_variance_power")
        if self.model["objective"] == "quantile":
            self.model["calibrate"] = False

    def _convert_seed(self) -> None:
        """Set `seed`, which cannot be negative here."""
        if self.is_changed("seed"):
            self.model["seed"] = abs(self.get_value("seed"))

    def _convert_constraints(self) -> None:
        """Set `monotone` and `interactions`."""
        directions = self.get_value("monotone_constraints")
        if not isinstance(directions, Mapping):
            directions = dict(enumerate(self.get_list("monotone_constraints", int)))
        if monotone := {column: direction for column, direction in directions.items() if direction}:
            self.model["monotone"] = monotone
        groups = self.get_value("interaction_constraints")
        if isinstance(groups, str):
            is_nested = re.match(r"\s*\[\s*[][]", groups)
            groups = YamlDocument(groups if is_nested else f"[{groups}]", "interaction_constraints").content
        if groups:
            try:
                self.model["interactions"] = TypeAdapter(list[list[Column]]).validate_python(groups)
            except ValidationError:
                item = self.format_item("interaction_constraints")
                raise InputError(f"{item} should hold lists of features, such as [[0, 1], [2, 3]]") from None

    def _convert_metrics(self, name: str, metric_names: Sequence[str], deciding_count: int) -> None:
        """Set `metrics` from `metric_names`, which the parameter `name` lists.

        The first `deciding_count` of them decide early stopping in the library, and so change the model.
        """
        metrics = []
        for index, metric_name in enumerate(metric_names):
            if metric := self._find_metric(metric_name):
                metrics.append(metric)
            elif index < deciding_count:
                self.add_unsupported(name, f": {format_key(metric_name)} decides early stopping")
            else:
                self.add_difference(name, f"{format_key(metric_name)} has no equal here, and is not reported")
        if metrics:
            self.model["metrics"] = list(dict.fromkeys(metrics))

    def _find_metric(self, metric_name: str) -> str:
        """Return our metric that orders models as `metric_name` does, or "" if the objective has none."""
        objective = self.model.get("objective", "")
        base_name, separator, argument = metric_name.partition("@")
        if base_name in self.loss_metric_by_objective.get(objective, ()):
            return _LOSS_METRIC_BY_OBJECTIVE.get(objective, "deviance")
        metric = self.metric_by_name.get(base_name)
        if metric is None or (objective and objective not in _OBJECTIVES_BY_METRIC[metric]):
            return ""
        if metric in ("ndcg", "map"):
            return f"{metric}@{argument}" if argument.isdecimal() else ""
        return "" if separator else metric

    def _rescale_for_hessians(self, factor: float) -> None:
        """Adjust the settings to give the trees of a library whose hessians are `factor` times ours.

        Its leaf value -G / (factor H + l2) is -G / (H + l2 / factor) / factor, and likewise for the gain.
        """
        for key in ("learning_rate", "l2", "min_child_weight"):
            self.model[key] = float(f"{self.model[key] / factor:.6g}")
        self.model["min_gain"] = float(f"{self.model['min_gain'] * factor:.6g}")

    def _validate_model_section(self) -> None:
        """Raise `InputError` for a value that `model` does not allow, and name the parameter that set it."""
        try:
            ModelSettings.model_validate(self.model)
        except ValidationError as error:
            detail = error.errors()[0]
            key = f"model.{detail['loc'][0]}"
            names = [name for name in self._explicit_items if self._parameter_by_name[name].key == key]
            items = " and ".join(map(self.format_item, names)) or reprlib.repr(detail["input"])
            rule = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise InputError(f"{items} is invalid: {key} {rule}") from None


def parse_scalar(name: str, value: Any, value_type: type) -> Any:
    """Return `value`, which may be text, as `value_type`. Raise `InputError` with `name` if it is not one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value_type is str and (isinstance(value, int | float) or hasattr(value, "__fspath__")):
        return str(value)
    if value_type is bool and isinstance(value, str):
        value = _BOOLEAN_BY_SIGN.get(value, value)
    try:
        return _ADAPTER_BY_TYPE[value_type].validate_python(value)
    except ValidationError:
        description = _TYPE_DESCRIPTIONS[value_type]
        raise InputError(f"{name} should be {description}, not {reprlib.repr(value)}") from None
