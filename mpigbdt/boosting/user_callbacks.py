"""Calls the functions that a Python caller passes as `callbacks`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mpigbdt.boosting.booster import Booster, Callback
from mpigbdt.dataset.derived import DerivedFeature
from mpigbdt.model.model import Model
from mpigbdt.model.tree import Tree

# It takes the round number, the metrics by split and name, and the model. A true result ends the fit.
type UserCallback = Callable[[int, dict[str, dict[str, float]], Model], object]

_LAZY_FIELDS = ("trees", "history", "derived")


class _ModelSnapshot(Model):
    """The model after one round. It copies the trees and the history only when they are first read.

    A copy in every round would make the time of a fit quadratic in its rounds.
    """

    _growing_model: Model
    _tree_count: int
    _curve_lengths: dict[str, dict[str, int]]

    @classmethod
    def from_growing_model(cls, model: Model) -> Self:
        """Record the lengths of the lists of `model`, to which later rounds only append."""
        snapshot = object.__new__(cls)
        vars(snapshot).update(
            {key: value for key, value in model.__getstate__().items() if key not in _LAZY_FIELDS},
            initial=None,
            _growing_model=model,
            _tree_count=len(model.trees),
            _curve_lengths={
                split: {name: len(curve) for name, curve in curves.items()}
                for split, curves in model.history.items()
            },
        )
        return snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the snapshot as a plain `Model`."""
        return Model, tuple(self.__getstate__().values())

    @cached_property
    def _copied_model(self) -> Model:
        """The model truncated to the recorded lengths, with the rounds of any initial model in front."""
        model = self._growing_model
        history = {
            split: {name: model.history[split][name][:length] for name, length in lengths.items()}
            for split, lengths in self._curve_lengths.items()
        }
        return replace(model, trees=model.trees[: self._tree_count], history=history).prepend_initial_model()

    @cached_property
    def trees(self) -> list[Tree]:
        """The trees up to the snapshot's round."""
        return self._copied_model.trees

    @cached_property
    def history(self) -> dict[str, dict[str, list[float]]]:
        """The metric curves up to the snapshot's round."""
        return self._copied_model.history

    @cached_property
    def derived(self) -> tuple[DerivedFeature, ...]:
        """The derived features that the trees use."""
        return self._copied_model.derived

    @property
    def rounds(self) -> int:
        """The number of rounds, including those of any initial model. Reading it copies nothing."""
        if "trees" in vars(self):  # This is so in the result of `dataclasses.replace`.
            return super().rounds
        initial_model = self._growing_model.initial_model
        initial_rounds = initial_model.rounds if initial_model else 0
        return initial_rounds + self._tree_count // self.objective.trees_per_round


class UserCallbackAdapter(Callback):
    """Calls the user's callbacks after each round, and ends the fit if any returns true on any rank."""

    def __init__(self, user_callbacks: Sequence[UserCallback]) -> None:
        """Store `user_callbacks`, which may be empty."""
        self._user_callbacks = user_callbacks
        self._is_stop_requested = False

    def before_round(self, booster: Booster) -> bool:
        """Return whether a callback has requested a stop."""
        return self._is_stop_requested

    def after_round(self, booster: Booster) -> None:
        """Call every callback, and agree on whether to stop. This is collective."""
        if not self._user_callbacks:
            return
        model = _ModelSnapshot.from_growing_model(booster.get_growing_model())
        stop_requests = [
            bool(callback(model.rounds, booster.get_latest_metrics(), model))
            for callback in self._user_callbacks
        ]
        local_flag = np.array([int(any(stop_requests))])
        self._is_stop_requested = bool(booster.comm.allreduce(local_flag, "max")[0])
