"""The settings that `tune` tries: first a fixed portfolio, and then mutations of the best trials so far."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpigbdt.boosting.state import Choices
from mpigbdt.compiled.hashing import derive_key, draw_uniforms
from mpigbdt.model.model import Model
from mpigbdt.selection.defaults import get_min_tried_leaf_rows, raise_depth_for_leaves

type _GridPoint = tuple[Any, ...]  # One value for each key of `_GRID`, in its order.

_MUTATION_STREAM = -6  # It separates these random draws from others with the same seed.
_ALL_RECIPES = "all"  # This value of `derive` stands for every recipe that applies to the table.
_GRID: dict[str, tuple[Any, ...]] = {
    "max_depth": (1, 2, 3, 4, 5, 6, 7, 8, 10, 12),
    "feature_sample": (0.1, 0.15, 0.3, 0.5, 0.7, 1.0),
    "row_sample": (0.5, 0.7, 0.9, 1.0),
    "l2": (0.3, 1, 3, 10, 30, 100),
    "min_samples_leaf": (1, 2, 5, 10, 20, 40, 100),
    "random_thresholds": (False, True),
    "derive": (None, _ALL_RECIPES),  # None keeps the default.
    "learning_rate": (0.5, 1),
}
_RELATIVE_KEYS = ("l2", "learning_rate")  # Their grid values are multiples of the default.
# The points are far apart, because a mix gains most from models that differ.
_PORTFOLIO = (
    (8, 0.5, 0.9, 10, 5, True, None, 1),
    (4, 0.3, 0.7, 3, 10, False, None, 1),
    (6, 0.3, 0.7, 10, 5, False, _ALL_RECIPES, 1),
    (10, 0.3, 0.7, 10, 2, False, None, 1),
    (5, 0.7, 0.7, 3, 1, True, _ALL_RECIPES, 1),
    (2, 0.5, 0.7, 3, 5, False, None, 1),
    (12, 0.5, 0.9, 1, 2, True, None, 1),
    (6, 0.15, 0.7, 30, 20, False, None, 1),
    (3, 1.0, 0.7, 10, 1, True, None, 1),
    (8, 0.3, 0.9, 3, 2, True, _ALL_RECIPES, 1),
    (8, 0.7, 0.5, 1, 40, False, None, 1),
    (4, 0.15, 0.9, 30, 1, False, _ALL_RECIPES, 1),
    (6, 0.3, 0.5, 100, 10, True, None, 1),
    (5, 0.15, 0.7, 1, 2, False, None, 0.5),
    (5, 0.3, 0.9, 0.3, 1, True, None, 1),
)
_MAX_PARENT_COUNT = 4
_MUTATION_RATE = 0.45
_MUTATION_STEPS = (-2, -1, -1, 1, 1, 2)  # A mutation moves by one of these numbers of grid values.


class SearchSpace:
    """Generates the settings of each trial of `tune`. It changes only settings that were `auto`."""

    def __init__(self, default_model: Model, recipes: Sequence[str], allows_random_thresholds: bool) -> None:
        """Trial 0 has the settings of `default_model`. `recipes` are those that apply to the table."""
        self._default_settings = default_model.settings
        self._min_leaf_rows = get_min_tried_leaf_rows(default_model)
        self._recipes = list(recipes) or "none"
        self._chosen_keys = [key for key in _GRID if key in default_model.chosen]
        self._fixed_keys = set()
        if not default_model.settings.max_depth:
            self._fixed_keys.add("max_depth")
        if not allows_random_thresholds:
            self._fixed_keys.add("random_thresholds")
        default_values = dict(default_model.settings) | dict.fromkeys(_RELATIVE_KEYS, 1)
        nearest_point = tuple(
            None if key == "derive" else min(values, key=lambda value: abs(value - default_values[key]))
            for key, values in _GRID.items()
        )
        self._points: dict[int, _GridPoint] = dict(enumerate([nearest_point, *_PORTFOLIO]))

    def generate_choices(self, trial_index: int, ranked_trial_indices: Sequence[int]) -> Choices:
        """Return the settings of a trial. `ranked_trial_indices` lists earlier trials, the best first."""
        if trial_index not in self._points:
            parent_indices = ranked_trial_indices[:_MAX_PARENT_COUNT]
            parent_point = self._points[parent_indices[trial_index % len(parent_indices)]]
            self._points[trial_index] = self._mutate_point(parent_point, trial_index)
        default_settings = self._default_settings
        values = dict(zip(_GRID, self._points[trial_index], strict=True))
        values["derive"] = self._recipes if values["derive"] else default_settings.derive
        values["max_depth"] = raise_depth_for_leaves(values["max_depth"], default_settings.max_leaves)
        values["min_samples_leaf"] = max(values["min_samples_leaf"], self._min_leaf_rows)
        for key in _RELATIVE_KEYS:
            values[key] = float(f"{values[key] * getattr(default_settings, key):.6g}")
        return {
            key: values[key]
            if trial_index and key not in self._fixed_keys
            else getattr(default_settings, key)
            for key in self._chosen_keys
        }

    def _mutate_point(self, point: _GridPoint, trial_index: int) -> _GridPoint:
        """Return `point` with random settings moved by one or two grid values, seeded by `trial_index`."""
        random_key = derive_key(derive_key(self._default_settings.seed, _MUTATION_STREAM), trial_index)
        mutation_draws, step_draws = draw_uniforms(random_key, np.arange(2 * len(point))).reshape(2, -1)
        mutated_point = []
        for value, grid_values, mutation_draw, step_draw in zip(
            point, _GRID.values(), mutation_draws, step_draws, strict=True
        ):
            grid_index = grid_values.index(value)
            if mutation_draw < _MUTATION_RATE:
                grid_index += _MUTATION_STEPS[int(len(_MUTATION_STEPS) * step_draw)]
            mutated_point.append(grid_values[min(max(grid_index, 0), len(grid_values) - 1)])
        return tuple(mutated_point)
