"""Assemble the parts of a foreign model into a validated `Model`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import ValidationError

from mpigbdt.compiled.types import Array
from mpigbdt.config import ModelSettings
from mpigbdt.dataset.derived import DerivedFeature
from mpigbdt.dataset.numbered_names import MAX_NAMED_COLUMNS, NumberedNames
from mpigbdt.dataset.schema import Feature, Library, NumberedFeatures, Schema, format_target_role
from mpigbdt.io.formats.libsvm import QUERY_NAME
from mpigbdt.model.foreign.fields import UnsupportedModelError
from mpigbdt.model.model import Model
from mpigbdt.model.tree import Tree
from mpigbdt.model.validation import CorruptModelError, validate_ensemble
from mpigbdt.objectives.registry import OBJECTIVES

MAX_OUTPUT_COUNT = 10_000
_BINARY_CLASSES = ("0", "1")
_EXTRA_ROLES_BY_TASK = {"ranking": {"group": QUERY_NAME}, "survival": {"event": "event"}}


@dataclass
class ForeignModel:
    """What a reader extracts from a foreign model file."""

    library: Library
    settings: dict[str, Any]  # The `objective`, and any parameters of its loss.
    feature_names: Sequence[str]  # They are `NumberedNames` if there are too many to name.
    non_numeric_features: dict[int, Feature]  # By feature index.
    base_score: Array  # [outputs]
    trees: list[Tree]
    derived: list[DerivedFeature] = field(default_factory=list)
    target_index: int | None = None  # The index of the target among the columns of a file without a header.

    def to_model(self) -> Model:
        """Return the model. Raise `CorruptModelError` unless it passes the validation of a model file."""
        has_shared_trees = any(tree.value.ndim > 1 for tree in self.trees)
        try:
            settings = ModelSettings(
                **self.settings, multi_output="shared" if has_shared_trees else "separate"
            )
        except ValidationError as error:
            first_error = error.errors()[0]
            raise UnsupportedModelError(f"its objective has {self.settings}: {first_error['msg']}") from None
        if not all(np.isfinite(tree.value).all() for tree in self.trees):
            raise CorruptModelError("a leaf value is not finite")
        model = Model(
            self._build_schema(settings),
            settings,
            tuple(self.base_score.tolist()),
            self.trees,
            derived=tuple(self.derived),
        )
        validate_ensemble(model)
        return model

    def _build_schema(self, settings: ModelSettings) -> Schema:
        """Return the schema, with placeholders for the names of the targets and the labels of the classes."""
        objective_type = OBJECTIVES[settings.objective]
        task = objective_type.task
        output_count = len(self.base_score)
        has_one_target = (
            output_count == 1
            or task == "multiclass"
            or objective_type.has_stddev
            or isinstance(settings.alpha, list)
        )
        target_names = ["target"] if has_one_target else [f"target_{index}" for index in range(output_count)]
        roles = {format_target_role(index): name for index, name in enumerate(target_names)}
        roles |= _EXTRA_ROLES_BY_TASK.get(task, {})
        class_count = {"multiclass": output_count, "binary": 2 * has_one_target}.get(task, 0)

        names = self.feature_names
        features: Sequence[Feature]
        columns: Sequence[str]
        if isinstance(names, NumberedNames):
            if self.non_numeric_features or self.derived:
                raise UnsupportedModelError(
                    f"it has {len(names):,} features, and more than {MAX_NAMED_COLUMNS:,} cannot be combined "
                    "with categories or zero_as_missing"
                )
            features = NumberedFeatures(names)
            columns = NumberedNames(names.numbers, leading_names=(roles["target"],))
        else:
            features = tuple(
                self.non_numeric_features.get(index) or Feature(name) for index, name in enumerate(names)
            )
            used_names = {name.casefold() for name in names}
            for role in roles:
                while roles[role] in used_names:
                    roles[role] += "_"
            columns = tuple(names)
            if self.target_index is not None:
                columns = (*names[: self.target_index], roles["target"], *names[self.target_index :])
        return Schema(
            features,
            columns,
            roles,
            classes=tuple(map(str, range(class_count))),
            target_classes=(_BINARY_CLASSES,) * output_count
            if task == "binary" and not has_one_target
            else (),
            imported_from=self.library,
            absent_is_missing=self.library == "xgboost",
        )


def is_valid_text(value: Any) -> bool:
    """Return whether `value` is a string without lone surrogates, which a model file cannot store."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
