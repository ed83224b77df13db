"""The base class of the estimators, which validates their input, trains, and predicts."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from copy import copy
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, issparse
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from mpigbdt.boosting.user_callbacks import UserCallback
from mpigbdt.compiled.types import Array
from mpigbdt.dataset.numbered_names import NumberedNames, format_column_name
from mpigbdt.dataset.schema import OFFSET_ROLES, format_target_role, get_target_names
from mpigbdt.errors import InputError
from mpigbdt.estimators.errors import reraise_as_bad_argument
from mpigbdt.estimators.parameters import (
    DATA_KEYS,
    EstimatorParameters,
    get_explicit_model_settings,
    replace_indices_with_names,
    resolve_parameter,
    to_builtin_types,
)
from mpigbdt.io.cells.masks import stack_masked_rows, to_array
from mpigbdt.io.estimator_arguments import (
    convert_column,
    find_column_order,
    get_target_labels,
    is_default_labeling,
    name_columns,
)
from mpigbdt.io.formats.columns import split_columns
from mpigbdt.io.formats.frame import SparseTable, check_column_names
from mpigbdt.io.sources.column_matching import map_column_indices, match_labels
from mpigbdt.jobs.agreement import add_missing_validation_table
from mpigbdt.jobs.config_loading import load_config
from mpigbdt.jobs.train import run_training
from mpigbdt.model.model import Model
from mpigbdt.model.summary import sum_by_feature
from mpigbdt.objectives.registry import OBJECTIVES, get_default_objective
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.launch import create_communicator

type RoleColumns = dict[str, Any]  # The values of each role, such as `target` or `weight`.
type LabeledData = tuple[Any, RoleColumns]  # X, which is None if there are no rows, and its role columns.

_COLUMN_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "_feature_labels")


class BoostingEstimator(EstimatorParameters):
    """The behavior that `Regressor`, `Classifier` and `Ranker` have in common."""

    _tasks: tuple[str, ...]  # The tasks of the objectives that it accepts. The first is the default.
    __metadata_request__fit: ClassVar = {"offset": True}
    __metadata_request__predict: ClassVar = {"offset": True}
    model_: Model
    _feature_labels: list[str] | None = None  # The column labels of X in `fit`, if X was a table.
    _target_labels: list[str] | None = None  # The column labels of y in `fit`, if it had several columns.
    _output_order: list[int] | None = None  # The index of each column of y among the model's targets.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        tags.target_tags.multi_output = "ranking" not in self._tasks
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted clone that shares `comm`, which cannot be copied, and `init_model`."""
        shared_parameters = {
            key: value for key in ("comm", "init_model") if (value := getattr(self, key, None)) is not None
        }
        template = copy(self)
        template.__dict__.update(dict.fromkeys(shared_parameters))
        cloned = super(BoostingEstimator, template).__sklearn_clone__()
        cloned.__dict__.update(shared_parameters)
        return cloned

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without `comm`, which is invalid in another process."""
        return super().__getstate__() | {"comm": None}

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        callbacks: Sequence[UserCallback] = (),
        *,
        offset: Any = None,
    ) -> Self:
        """Train on `X` [rows, features] and `y`, and return this estimator. This is collective over `comm`.

        `offset` is added to the raw score. `eval_set` determines early stopping, and is (X, y), then its
        offset if there is one, and optionally its sample_weight.
        """
        return self._fit_model((X, build_role_columns(y, sample_weight, offset=offset)), eval_set, callbacks)

    def _fit_model(self, train_data: LabeledData, eval_set: Any, callbacks: Sequence[UserCallback]) -> Self:
        """Run the training job, store its result in `model_`, and return this estimator."""
        self.__dict__.pop("model_", None)
        comm = Communicator() if self.comm is None else create_communicator(self.comm)
        with closing(comm), reraise_as_bad_argument(InputError), comm.propagate_errors():
            with reraise_as_bad_argument(ValueError):
                sections = self._build_config(train_data, _parse_eval_set(eval_set, train_data[1]), comm)
            config = add_missing_validation_table(load_config(sections), comm)
            self.model_ = run_training(config, comm, False, callbacks)
        # `init_model` may have the same targets in another order.
        self._output_order = match_labels(self.model_.schema.targets, sections["data"]["target"])
        return self

    def _build_config(
        self, train_data: LabeledData, valid_data: LabeledData, comm: Communicator
    ) -> dict[str, Any]:
        """Validate the data, and return the job's config as a dict with its tables. This is collective."""
        local_target_labels = get_target_labels(train_data[1]["target"])
        target_labels = next(filter(any, comm.allgather(local_target_labels)), local_target_labels)
        self._target_labels = list(map(str, target_labels)) if len(target_labels) > 1 else None
        data_by_key = {
            "train": self._validate_labeled_data(*train_data, True, comm),
            "valid": self._validate_labeled_data(*valid_data, False, comm),
        }
        train_columns = data_by_key["train"][1]
        # A job has one weight column for all of its tables.
        if any(comm.allgather("weight" in data_by_key["valid"][1])) and train_columns:
            train_columns.setdefault("weight", np.ones(len(train_columns["target"])))
        roles = self._synchronize_columns(data_by_key["train"], comm)
        column_names = self._get_column_names()
        name_by_role = self._name_role_columns(roles, target_labels, column_names)
        target_names = get_target_names(name_by_role)

        model_section = get_explicit_model_settings(self)
        init_model = model_section.get("init_model")
        if isinstance(init_model, BoostingEstimator):
            check_is_fitted(init_model)
            model_section["init_model"] = init_model.model_
        if init_model is not None or "event" in name_by_role or "exposure" in name_by_role:
            model_section.setdefault("objective", "auto")
        nonempty_role_columns = [role_columns for X, role_columns in data_by_key.values() if X is not None]
        self._prepare_targets(model_section, nonempty_role_columns, len(target_names), comm)
        objective = OBJECTIVES.get(str(model_section["objective"]))
        if objective and objective.task not in self._tasks:
            raise ValueError(
                f"{type(self).__name__} cannot have the objective {objective.name}, whose task is "
                f"{objective.task}; expected an objective whose task is {' or '.join(self._tasks)}"
            )
        for key in ("monotone", "interactions"):
            if key in model_section:
                model_section[key] = replace_indices_with_names(model_section[key], column_names)

        data_section: dict[str, Any] = {
            role: name for role, name in name_by_role.items() if name not in target_names
        }
        data_section["target"] = target_names
        for key in DATA_KEYS:
            data_section[key] = replace_indices_with_names(to_builtin_types(getattr(self, key)), column_names)
        for key, (X, role_columns) in data_by_key.items():
            named_columns = {name_by_role.get(role, role): column for role, column in role_columns.items()}
            data_section[key] = self._build_table(X, named_columns)
        run_section = {"threads": self._resolve_thread_count()}
        return {"data": data_section, "model": model_section, "run": run_section, "output": False}

    def _synchronize_columns(self, train_data: LabeledData, comm: Communicator) -> list[str]:
        """Return the roles of the first rank that has rows. This is collective.

        A rank without rows also takes that rank's attributes that describe the columns of X.
        """
        X, role_columns = train_data
        local_attributes = {key: vars(self)[key] for key in _COLUMN_ATTRIBUTES if key in vars(self)}
        descriptions = comm.allgather(None if X is None else (local_attributes, list(role_columns)))
        description = next(filter(None, descriptions), None)
        if description is None:
            raise ValueError(f"{type(self).__name__} requires X and y to be passed, but no rank has rows")
        attributes, roles = description
        if X is None:
            self.__dict__.pop("feature_names_in_", None)
            self.__dict__.update(attributes)
        return roles

    def _name_role_columns(
        self, roles: list[str], target_labels: Sequence[Any], column_names: Sequence[str]
    ) -> dict[str, str]:
        """Return a unique column name for each of `roles`, which differs from the `column_names` of X.

        A target is named by its label in y if it has one, and any other column by its role.
        """
        name_by_role = {role: role for role in roles}
        if self._target_labels:
            target_labels = name_columns(self._target_labels, format_target_role)
        for target_index, label in enumerate(target_labels):
            if label and isinstance(label, str):
                name_by_role[format_target_role(target_index)] = label
        for role in name_by_role:
            while (
                name_by_role[role] in column_names
                or list(name_by_role.values()).count(name_by_role[role]) > 1
            ):
                name_by_role[role] += "_"
        return name_by_role

    def _validate_labeled_data(
        self, X: Any, role_columns: RoleColumns, is_train: bool, comm: Communicator
    ) -> LabeledData:
        """Validate and convert one table's `X` and `role_columns`. A permitted empty one gives (None, {})."""
        may_be_empty = comm.size > 1 or not is_train
        if may_be_empty and (X is None or not (X.shape[0] if hasattr(X, "shape") else len(X))):
            return None, {}
        if role_columns["target"] is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        X = self._validate_features(X, reset=is_train)
        targets = self._convert_targets(role_columns["target"])
        if targets.shape[1] > 1:
            role_columns = role_columns | {
                format_target_role(index): target for index, target in enumerate(targets.T)
            }
        role_columns = role_columns | {
            role: np.full(len(targets), values)
            for role, values in role_columns.items()
            if role in OFFSET_ROLES and isinstance(values, int | float | np.number)
        }
        role_columns = {
            role: convert_column(values, role) for role, values in role_columns.items() if values is not None
        }
        if "weight" in role_columns and comm.size == 1 and not np.ma.filled(role_columns["weight"], 1).any():
            raise ValueError("sample_weight is zero in every row; expected at least one positive weight")
        return X, role_columns

    def _convert_targets(self, y: Any) -> Array:
        """Convert `y` to a matrix [rows, targets] with any mask, and with the column order of `fit`."""
        targets = to_array(y)
        if targets.ndim == 2 and targets.shape[1] > 1:
            column_order = find_column_order(get_target_labels(y), self._target_labels, "y")
            return targets if column_order is None else targets[:, column_order]
        if targets.ndim not in (1, 2):
            raise ValueError(f"y should be a 1d array or a matrix, but has the shape {targets.shape}")
        unmasked_values = np.ma.compressed(targets)
        if (unmasked_values != unmasked_values).any():
            raise ValueError("Input y contains NaN: remove or mask the rows without a target")
        return targets[:, None] if targets.ndim == 1 else targets

    def _validate_features(self, X: Any, reset: bool) -> Any:
        """Return `X` as a list of columns in the order of `fit`, a possibly masked matrix, or a CSR matrix.

        With `reset`, record the labels and count of its columns. Otherwise check them against `fit`.
        """
        if reset:
            self._feature_labels = None
        if not issparse(X) and (isinstance(X, dict) or hasattr(X, "columns")):
            labels, columns, row_count = split_columns(X)
            validate_data(
                self, _make_placeholder_table(labels, row_count), reset=reset, skip_check_array=True
            )
            if reset:
                self._feature_labels = list(map(str, labels))
            column_order = find_column_order(labels, self._feature_labels, "X")
            return columns if column_order is None else [columns[index] for index in column_order]
        X = stack_masked_rows(X)
        if isinstance(X, list | tuple):
            cells = np.array(X, object)
            if cells.ndim == 2 and any(isinstance(cell, str) for cell in cells.flat):
                X = cells  # Without the object dtype, NumPy would convert the numbers to text.
        mask = np.ma.getmask(X)
        X = check_array(X, "csr", dtype=None, ensure_all_finite=False, input_name="X", estimator=self)
        if X.dtype == object:
            for cell_type in set(map(type, X.flat)):
                if issubclass(cell_type, dict | list | set):
                    raise TypeError(
                        "each cell of the X argument must be a string, a date or a number, "
                        f"not a {cell_type.__name__}"
                    )
        validate_data(self, X, reset=reset, skip_check_array=True)
        return np.ma.array(X, mask=mask) if mask.any() else X

    def _get_column_names(self) -> Sequence[str]:
        """Return the names that the columns of X in `fit` have in the training table."""
        if hasattr(self, "feature_names_in_"):
            return [name.strip() for name in self.feature_names_in_]
        if self._feature_labels and not is_default_labeling(self._feature_labels):
            return name_columns(self._feature_labels, format_column_name)
        return NumberedNames(range(self.n_features_in_))

    def _build_table(self, X: Any, extra_columns: dict[str, Any]) -> Any:
        """Combine the validated `X` and `extra_columns` into an in-memory table, or None if `X` is None."""
        if X is None:
            return None
        if issparse(X):
            return SparseTable(X, extra_columns)
        names = self._get_column_names()
        if len(set(names)) < len(names):
            raise ValueError(f"X has two columns named {max(names, key=names.count)!r}; rename one")
        return dict(zip(names, X if isinstance(X, list) else X.T, strict=True)) | extra_columns

    def _prepare_targets(
        self, model_section: dict[str, Any], tables: list[RoleColumns], target_count: int, comm: Communicator
    ) -> None:
        """Set the default objective in `model_section`, and encode the targets of `tables` in place."""
        model_section.setdefault("objective", get_default_objective(self._tasks[0]))

    def _resolve_thread_count(self) -> int | None:
        """Return `threads`, or else OMP_NUM_THREADS, through which joblib divides cores among its workers."""
        thread_limit = os.environ.get("OMP_NUM_THREADS", "")
        thread_count = resolve_parameter(self, "threads")
        if thread_count is None and thread_limit.isdigit():
            return int(thread_limit) or None
        return to_builtin_types(thread_count)

    def apply(self, X: Any) -> Array:
        """Return the node index [rows, trees] of the leaf of each row of `X` in each tree."""
        check_is_fitted(self)
        with reraise_as_bad_argument(ValueError, InputError):
            return self.model_.predict_leaves(self._to_model_input(X), self._resolve_thread_count())

    def _predict_outputs(self, X: Any, raw: bool = False, **offsets: Any) -> Array:
        """Return the model's predictions or `raw` scores for `X`, with the target order of y in `fit`.

        `offsets` has the arguments `offset` and `exposure`.
        """
        check_is_fitted(self)
        return self._reorder_targets(self._call_model(self.model_.predict, X, raw, offsets))

    def _iter_staged_outputs(self, X: Any, raw: bool = False, **offsets: Any) -> Iterator[Array]:
        """Iterate over the results of `_predict_outputs` after each round."""
        check_is_fitted(self)
        return map(self._reorder_targets, self._call_model(self.model_.staged_predict, X, raw, offsets))

    def _call_model(self, method: Callable[..., Any], X: Any, raw: bool, offsets: dict[str, Any]) -> Any:
        """Validate `X` and `offsets`, and pass them to `method`, which is like `Model.predict`."""
        with reraise_as_bad_argument(ValueError, InputError):
            for role, values in offsets.items():
                if values is None and role in self.model_.schema.roles:
                    raise ValueError(
                        f"fit had an {role}, so predict and score need {role}=, an array or one number. For "
                        "searches to pass it, call sklearn.set_config(enable_metadata_routing=True)"
                    )
            return method(self._to_model_input(X), raw, self._resolve_thread_count(), **offsets)

    def _reorder_targets(self, predictions: Array) -> Array:
        """Return the model's `predictions` with the target order of y in `fit`."""
        if not self._output_order or len(self._output_order) == 1:
            return predictions
        columns_by_target = np.arange(predictions.shape[1]).reshape(len(self._output_order), -1)
        return predictions[:, columns_by_target[self._output_order].ravel()]

    def _to_model_input(self, X: Any) -> Any:
        """Validate `X` against `fit`, and return it as a table or matrix that `model_` takes."""
        is_named_frame = hasattr(self, "feature_names_in_") and hasattr(X, "iloc") and X.ndim == 2
        if is_named_frame and len(X) and X.columns.tolist() == self._feature_labels:
            return X  # Validation would accept it, and take longer than predicting a row.
        X = self._validate_features(X, reset=False)
        if isinstance(X, list):
            return self._build_table(X, {})
        if len(self.model_.schema.features) < X.shape[1] or self.model_.settings.init_model:
            # Training dropped columns, or took their order from `init_model`.
            return (csr_array(X) if issparse(X) else X)[:, self._find_feature_columns()]
        return X

    def _find_feature_columns(self) -> Array:
        """Return the index of each of the model's features among the columns of X."""
        column_names = self._get_column_names()
        feature_names = self.model_.schema.feature_names
        if isinstance(feature_names, NumberedNames):
            return np.delete(np.arange(len(column_names)), list(feature_names.excluded_numbers))
        index_by_name = map_column_indices(column_names, self.model_.schema.columns)
        return np.array([index_by_name[name] for name in feature_names])

    @property
    def feature_importances_(self) -> Array:
        """Each column's fraction of the total gain of all splits."""
        check_is_fitted(self)
        gains = np.zeros(self.n_features_in_)
        gains[self._find_feature_columns()] = sum_by_feature(self.model_, "gain")
        return gains / (gains.sum() or 1)


def build_role_columns(y: Any, sample_weight: Any, **optional_columns: Any) -> RoleColumns:
    """Return the arguments of `fit` by role, in the order of `eval_set`. Unset optional ones are omitted."""
    present_columns = {role: values for role, values in optional_columns.items() if values is not None}
    return {"target": y, **present_columns, "weight": sample_weight}


def _make_placeholder_table(labels: list[Any], row_count: int) -> Any:
    """Return a one-row table with the column `labels` of X, from which scikit-learn reads names and width."""
    if not (labels and row_count):
        raise ValueError(f"X has {row_count} rows and {len(labels)} columns, and needs at least one of each")
    check_column_names(map(str, labels), "X")
    if all(isinstance(label, str) for label in labels):
        return pa.Table.from_arrays([pa.nulls(1)] * len(labels), labels)
    return np.empty((1, len(labels)))


def _parse_eval_set(eval_set: Any, roles: Collection[str]) -> LabeledData:
    """Split `eval_set` into X and the column of each of `roles`, of which the last (weight) is optional."""
    if isinstance(eval_set, list) and len(eval_set) == 1:
        [eval_set] = eval_set
    if eval_set is None:
        return None, {}
    expected_form = f"eval_set should be one tuple (X, {', '.join(roles)}), with or without its weight"
    if not isinstance(eval_set, tuple | list):
        raise ValueError(f"{expected_form}, but has the type {type(eval_set).__name__}")
    if not 0 <= len(eval_set) - len(roles) <= 1:
        raise ValueError(f"{expected_form}, but has the length {len(eval_set)}")
    if isinstance(eval_set[0], tuple):
        raise ValueError(f"{expected_form}, but is a sequence of {len(eval_set)} tuples")
    return eval_set[0], dict(zip(roles, eval_set[1:], strict=False))
