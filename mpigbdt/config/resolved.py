"""The views of the model settings that training uses, which need no comparison with `auto`."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from mpigbdt.config.field_types import Recipe
from mpigbdt.config.settings import ModelSettings, SettingTrait

_RANDOMIZING_KEYS = ModelSettings.get_keys(SettingTrait.RANDOMIZES_TREES)


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings:
    """The settings of one fit, with a value in place of every `auto`.

    `ModelSettings` declares the default, bounds and meaning of each field, and is what files store.
    """

    objective: str
    alpha: float | list[float]
    calibrate: bool
    multi_output: Literal["shared", "separate"]
    tweedie_power: float
    rounds: int
    preset: Literal["balanced", "fast"]
    learning_rate: float
    max_depth: int
    method: Literal["exact", "hist"]
    max_bins: int
    growth: Literal["depthwise", "leafwise"]
    max_leaves: int | None
    l2: float
    l1: float
    min_gain: float
    min_child_weight: float
    min_samples_leaf: int
    row_sample: float
    sampling_method: Literal["uniform", "gradient"]
    feature_sample: float
    feature_sample_per_tree: float
    random_thresholds: bool
    derive: list[Recipe] | Literal["none"]
    seed: int
    base_score: float | None  # None stands for the constant that minimises the loss.
    class_weight: dict[str, float] | Literal["balanced"] | None
    init_model: str | None
    monotone: dict[int | str, Literal[-1, 0, 1]]
    interactions: list[list[int | str]]
    metrics: list[str]
    early_stopping_rounds: int | None
    early_stopping_min_delta: float
    target_loss: float | None

    @classmethod
    def from_settings(cls, settings: ModelSettings, **overrides: Any) -> Self:
        """Convert `settings`, with the values in `overrides` in place of its own.

        `base_score: auto` becomes None. Any other `auto` that remains raises `ValueError`.
        """
        values = dict(settings) | overrides
        if values["base_score"] == "auto":
            values["base_score"] = None
        pending_keys = [
            key
            for key, value in values.items()
            if value == "auto" and ModelSettings.model_fields[key].default == "auto"
        ]
        if pending_keys:
            raise ValueError(f"settings has `auto` in {', '.join(pending_keys)}; expected chosen values")
        return cls(**values)

    def to_model_settings(self) -> ModelSettings:
        """Convert to the type that a model records, in which every setting counts as explicitly set."""
        base_score = "auto" if self.base_score is None else self.base_score
        values: dict[str, Any] = {**vars(self), "base_score": base_score}
        return ModelSettings.model_construct(**values)

    @property
    def has_random_trees(self) -> bool:
        """Whether a setting makes each tree depend on a random sample or on random thresholds."""
        values = [getattr(self, key) for key in _RANDOMIZING_KEYS]
        return any(value if isinstance(value, bool) else value < 1 for value in values)

    @property
    def is_l2_pending(self) -> bool:
        """Whether `l2` is still to be chosen, which it never is here."""
        return False


class ObjectiveSettings(Protocol):
    """The settings that an objective may read. `ResolvedSettings` and `ModelSettings` both provide them.

    An objective is also needed to choose the `auto` values, and to predict with a stored model. So it
    cannot require that `rounds`, the learning rate or the limits of a tree are resolved.
    """

    @property
    def objective(self) -> str:
        """The objective's name, which also holds the function of a custom objective."""

    @property
    def alpha(self) -> float | list[float]:
        """The quantile, or a list with one quantile for each output."""

    @property
    def tweedie_power(self) -> float:
        """The variance power of the Tweedie loss."""

    @property
    def calibrate(self) -> bool | str:
        """True if the model is calibrated on held-out rows."""

    @property
    def multi_output(self) -> str:
        """`shared` if one tree per round serves all outputs."""

    @property
    def is_l2_pending(self) -> bool:
        """Whether `l2` is still to be chosen from the scale of the hessians."""

    def __replace__(self, *, alpha: float) -> Self:
        """Return a copy with another `alpha`, for `copy.replace`."""
