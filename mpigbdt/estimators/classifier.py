"""The estimator for binary, multiclass and multilabel classification."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy.special import expit
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import format_target_role
from mpigbdt.estimators.base import BoostingEstimator, RoleColumns
from mpigbdt.estimators.errors import reraise_as_bad_argument
from mpigbdt.io.cells.categories import CategoryIndex, sort_categories
from mpigbdt.io.cells.chunk import TextCells
from mpigbdt.io.cells.tokens import DEFAULT_MISSING_TOKENS, format_number_token
from mpigbdt.io.estimator_arguments import convert_numbers
from mpigbdt.model.loading import load_model
from mpigbdt.objectives.registry import get_default_objective
from mpigbdt.parallel.communicator import Communicator

_MULTILABEL_SCORE_DECIMALS = 12


class Classifier(ClassifierMixin, BoostingEstimator):
    """Gradient-boosted trees for classification. It has the parameters of `Regressor`.

    An objective function receives indices into `classes_`. Its scores are the log-odds [rows] of the second
    of two classes, or else the arguments [rows, classes] of the softmax.
    """

    _tasks = ("binary", "multiclass")
    __metadata_request__predict_proba: ClassVar = {"offset": True}
    __metadata_request__predict_log_proba: ClassVar = {"offset": True}
    __metadata_request__decision_function: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"offset": True}
    _class_tokens: list[str]  # The text by which the model knows each of `classes_`.

    def _prepare_targets(
        self, model_section: dict[str, Any], tables: list[RoleColumns], target_count: int, comm: Communicator
    ) -> None:
        """Set `classes_` and the default objective, and encode the labels of `tables`. This is collective."""
        if target_count > 1:
            self._prepare_multilabel_targets(model_section, tables, target_count)
            return
        self.classes_ = self._gather_classes(tables, "init_model" in model_section, comm)
        classes = self.classes_.tolist()
        is_custom_objective = callable(model_section.get("objective"))
        if not classes:
            raise ValueError("every label of y is masked; expected at least two classes")
        if len(classes) == 1:
            raise ValueError(f"y has only one class, {classes[0]!r}; expected at least two")
        task = "binary" if len(classes) == 2 else "multiclass"
        model_section.setdefault("objective", get_default_objective(task))

        tokens = [format_number_token(label) if isinstance(label, float) else str(label) for label in classes]
        if is_custom_objective or not _is_lossless_encoding(tokens):
            tokens = list(map(str, range(len(classes))))
        self._class_tokens = tokens
        for table in tables:
            class_indices = self.classes_.searchsorted(np.ma.filled(table["target"], self.classes_[0]))
            masked_indices = pa.array(class_indices, mask=np.ma.getmaskarray(table["target"]))
            table["target"] = pa.DictionaryArray.from_arrays(masked_indices, pa.array(tokens))
        if isinstance(weights := model_section.get("class_weight"), dict):
            token_by_label = dict(zip(classes, tokens, strict=True))
            if token_by_label.keys() <= weights.keys():
                # The text of an absent label could equal the token of another class.
                weights = {label: weights[label] for label in token_by_label}
            model_section["class_weight"] = {
                token_by_label.get(label, label): weight for label, weight in weights.items()
            }

    def _gather_classes(self, tables: list[RoleColumns], has_init_model: bool, comm: Communicator) -> Array:
        """Return the sorted classes in all ranks' `tables` and in `init_model`. This is collective."""
        local_classes = []
        for table in tables:
            labels = np.ma.compressed(table["target"])
            check_classification_targets(labels)
            local_classes.append(np.unique(labels))
        if has_init_model and local_classes:  # The new rows may lack one of its classes.
            local_classes.append(_load_classes(self.init_model, local_classes[0].dtype))
        return np.unique(np.concatenate(list(chain.from_iterable(comm.allgather(local_classes)))))

    def _prepare_multilabel_targets(
        self, model_section: dict[str, Any], tables: list[RoleColumns], target_count: int
    ) -> None:
        """Convert the indicator columns of `tables` to floats, and set the default objective.

        As in scikit-learn's multilabel classifiers, `classes_` becomes the column indices.
        """
        for table in tables:
            for role in map(format_target_role, range(target_count)):
                is_masked = np.ma.getmaskarray(table[role])
                values = np.ma.compressed(table[role])
                invalid_values = values[~(np.isin(values, (0, 1)) | (values != values))]
                if invalid_values.size:
                    raise ValueError(
                        "a y of several columns must hold only 0, 1 and NaN, "
                        f"but has {invalid_values.item(0)!r}"
                    )
                table[role] = np.ma.filled(table[role], 0).astype(float)
                table[role][is_masked] = np.nan
        self.classes_ = np.arange(target_count)
        model_section.setdefault("objective", get_default_objective("binary"))

    def _reorder_class_columns(self, values: Array, fill_value: float) -> Array:
        """Return `values` [rows, model's classes] with one column for each of `classes_`, in that order.

        The model lacks a class whose rows all have weight 0. Its column gets `fill_value`.
        """
        category_index = CategoryIndex(self.model_.classes)
        column_indices = np.array(
            [next(iter(category_index.find_codes(token)), -1) for token in self._class_tokens]
        )
        return np.where(column_indices < 0, fill_value, values[:, column_indices])

    @property
    def _is_multilabel(self) -> bool:
        """Whether y had several columns in `fit`."""
        check_is_fitted(self)
        return len(self.model_.schema.targets) > 1

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Return the probabilities [rows, classes] for `X`, in the order of `classes_`."""
        return self._to_probabilities(self._predict_outputs(X, self._is_multilabel, offset=offset))

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Return the natural logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):  # A class without weight has the probability 0.
            return np.log(self.predict_proba(X, offset=offset))

    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        """Return the raw scores: [rows] in favor of the second of two classes, or else [rows, classes]."""
        return self._to_decision_scores(self._predict_outputs(X, raw=True, offset=offset))

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Return the most probable label [rows] for `X`, or multilabel indicators [rows, classes]."""
        return self._to_labels(self.decision_function(X, offset=offset))

    def staged_predict_proba(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """Iterate over the results of `predict_proba` after each round."""
        return map(self._to_probabilities, self._iter_staged_outputs(X, self._is_multilabel, offset=offset))

    def staged_decision_function(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """Iterate over the results of `decision_function` after each round."""
        return map(self._to_decision_scores, self._iter_staged_outputs(X, raw=True, offset=offset))

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """Iterate over the results of `predict` after each round."""
        return map(self._to_labels, self.staged_decision_function(X, offset=offset))

    def _to_probabilities(self, outputs: Array) -> Array:
        """Convert the model's predictions, or its multilabel raw scores, to the result of `predict_proba`."""
        if self._is_multilabel:
            return expit(self._to_decision_scores(outputs))
        if outputs.ndim == 2:
            return self._reorder_class_columns(outputs, 0.0)
        # A custom objective predicts log-odds.
        return expit(np.stack([-outputs, outputs], axis=1))

    def _to_decision_scores(self, scores: Array) -> Array:
        """Convert the model's raw `scores` to the result of `decision_function`."""
        if self.model_.classes:
            if scores.ndim == 1:
                scores = np.stack([0 * scores, scores], axis=1)
            scores = self._reorder_class_columns(scores, -np.inf)
            return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores
        if self._is_multilabel:
            # Shared leaves have few digits, so their sums often differ only by a rounding error that
            # does not affect the probabilities. Rounding makes both rank the rows alike.
            return scores.round(_MULTILABEL_SCORE_DECIMALS)
        return scores

    def _to_labels(self, scores: Array) -> Array:
        """Convert the result of `decision_function` to that of `predict`."""
        if self._is_multilabel:
            return (scores > 0).astype(int)
        return self.classes_[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(int)]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the accuracy on the rows in which no label is masked."""
        predictions = self.predict(X, offset=offset)
        with reraise_as_bad_argument(ValueError):
            targets = self._convert_targets(y)
            weights = convert_numbers(sample_weight, "sample_weight")
            check_consistent_length(predictions, targets, weights)
            is_labeled = ~np.ma.getmaskarray(targets).any(axis=1)
            weights = None if weights is None else weights[is_labeled]
            return accuracy_score(
                np.ma.getdata(targets)[is_labeled], predictions[is_labeled], sample_weight=weights
            )


def _load_classes(init_model: Any, dtype: np.dtype) -> Array:
    """Return the classes of an estimator, a model or a model file, as labels like those of `dtype`."""
    if hasattr(init_model, "classes_"):
        return init_model.classes_
    model = load_model(Path(init_model)) if isinstance(init_model, str | os.PathLike) else init_model
    tokens = np.array(getattr(model, "classes", []), str)
    if dtype.kind == "b":
        return tokens == "True"
    return tokens if dtype.kind == "U" else tokens.astype(dtype)


def _is_lossless_encoding(tokens: list[str]) -> bool:
    """Return whether the reader keeps `tokens` as distinct classes, unlike `NA`, or `1` with `1.0`."""
    return (
        "".join(tokens).isprintable()
        and TextCells(np.arange(len(tokens)), tokens).tokens == tokens
        and DEFAULT_MISSING_TOKENS.isdisjoint(tokens)
        and len(sort_categories(tokens)[0]) == len(tokens)
    )
