"""The public `Model`: an ensemble that predicts, explains, saves and exports."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.derived import append_derived_columns
from mpigbdt.dataset.feature_subset import FeatureSubset
from mpigbdt.dataset.table import Features, SparseRows, count_rows
from mpigbdt.errors import InputError
from mpigbdt.extras import require_library
from mpigbdt.io.memory_reader import MemoryReader
from mpigbdt.model.contributions import Explainer
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.export.offset_columns import append_offset_columns
from mpigbdt.model.export.registry import get_exporter
from mpigbdt.model.export.writer import export_model
from mpigbdt.model.file import save_model
from mpigbdt.model.matrices import BlockAccumulator, apply_to_blocks, mask_invalid_codes, to_matrix
from mpigbdt.model.migrations import has_epoch_relative_years
from mpigbdt.model.predictor import Predictor
from mpigbdt.model.traversal import store_leaf_indices
from mpigbdt.objectives.survival import compute_survival_curves
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.launch import resolve_thread_count
from mpigbdt.parallel.threads import ThreadPool

SERIAL_POOL = ThreadPool()
_MAX_SERIAL_OPERATIONS = 200_000  # For less work, even counting the cores takes longer than predicting.
_STAGED_BLOCK_TREES = 32  # `staged_predict` holds the leaf indices of so many trees, or of one round.


@dataclass(frozen=True, eq=False, repr=False)
class Model(Ensemble):
    """A trained model. Threads may share it."""

    def predict(
        self,
        table: Any,
        raw: bool = False,
        threads: int | None = None,
        *,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        codes: bool = False,
    ) -> Array:
        """Return predictions [rows], or [rows, classes, targets or quantiles]; with `raw`, the raw scores.

        With the objective `normal`, each target has two columns: its mean and its standard deviation.
        A pandas, Polars or Arrow table is read by name. An array or a SciPy sparse matrix is read by
        position. `offset` and `exposure`, each one number or [rows], replace those columns of a table.
        With `codes`, the numbers in a categorical column are indexes into its feature's `levels`.
        `threads` is by default 1 under an MPI launcher, and otherwise the number of cores.
        """
        features, total_offset = self._reader.read(table, offset, exposure, codes)
        with _create_pool(threads, count_rows(features) * len(self.trees)) as pool:
            scores = self.compute_raw_scores(features, total_offset, pool)
        return self._to_predictions(scores, raw)

    def staged_predict(
        self,
        table: Any,
        raw: bool = False,
        threads: int | None = None,
        *,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        codes: bool = False,
    ) -> Iterator[Array]:
        """Iterate over the results of `predict` after each round, in a total time linear in the rounds."""
        features, total_offset = self._reader.read(table, offset, exposure, codes)
        stages = self._iter_staged_scores(features, total_offset, threads)
        return (self._to_predictions(scores.copy(), raw) for scores in stages)

    def _iter_staged_scores(
        self, features: Features, offset: Array | None, threads: int | None
    ) -> Iterator[Array]:
        """Yield one array of raw scores [outputs, rows], after adding each round's trees to it."""
        row_count = count_rows(features)
        scores = np.empty((self.output_count, row_count))
        scores[:] = self._compute_initial_scores(offset)
        trees_per_round = self.objective.trees_per_round
        scores_by_tree = scores.reshape(trees_per_round, self.output_count // trees_per_round, row_count)
        block_size = max(_STAGED_BLOCK_TREES // trees_per_round, 1) * trees_per_round
        for start in range(0, len(self.trees), block_size):
            block = replace(self, trees=self.trees[start : start + block_size])
            with _create_pool(threads, row_count * block_size) as pool:
                leaves = block.compute_leaf_indices(features, pool)
            for tree_index, tree in enumerate(block.trees):
                scores_by_tree[tree_index % trees_per_round] += tree.value[leaves[:, tree_index]].T
                if (tree_index + 1) % trees_per_round == 0:
                    yield scores

    def _to_predictions(self, scores: Array, raw: bool) -> Array:
        """Convert the raw `scores` [outputs, rows] to the result of `predict`."""
        if not raw:
            return self.objective.apply_inverse_link(scores)
        return scores[0] if self.output_count == 1 else scores.T

    def predict_leaves(self, table: Any, threads: int | None = None, *, codes: bool = False) -> Array:
        """Return the int32 node index [rows, trees] of each row's leaf in each tree.

        The arguments are those of `predict`. No offset or exposure is needed.
        """
        features, _ = self._feature_reader.read(table, None, None, codes)
        with _create_pool(threads, count_rows(features) * len(self.trees)) as pool:
            return self.compute_leaf_indices(features, pool)

    def survival(self, table: Any, times: ArrayLike, threads: int | None = None, **options: Any) -> Array:
        """Return the probability [rows, times] that the event occurs after each of `times`.

        The other arguments are those of `predict`.
        """
        return compute_survival_curves(self.objective, self.predict(table, True, threads, **options), times)

    def contributions(
        self,
        table: Any,
        threads: int | None = None,
        *,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        codes: bool = False,
    ) -> Any:
        """Return SHAP values [rows, features + 1], or [rows, outputs, features + 1] for several outputs.

        The last value is the bias, which includes any offset. The values of a row sum to its raw score.
        The arguments are those of `predict`. A model of a wide table gives a SciPy sparse array.
        """
        features, total_offset = self._reader.read(table, offset, exposure, codes)
        with _create_pool(threads, count_rows(features) * len(self.forest.left)) as pool:
            values = self.compute_shap_values(features, total_offset, pool).transpose(2, 0, 1)
        if self.output_count == 1:
            values = values[:, 0]
        return self._to_sparse_contributions(values) if self.schema.is_wide else values

    def _to_sparse_contributions(self, values: Array) -> Any:
        """Convert SHAP values [..., used features + 1] to a SciPy sparse array [..., features + 1]."""
        require_library("scipy")
        from scipy.sparse import csr_array

        bias_index = len(self.schema.features)
        column_count = bias_index + 1
        compact_rows = csr_array(values.reshape(-1, values.shape[-1]))
        column_indexes = np.append(self.forest.used_features, bias_index).astype(compact_rows.indices.dtype)
        wide_rows = csr_array(
            (compact_rows.data, column_indexes[compact_rows.indices], compact_rows.indptr),
            (compact_rows.shape[0], column_count),
        )
        return wide_rows if values.ndim == 2 else wide_rows.tocoo().reshape(*values.shape[:2], column_count)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to `path` as JSON, which `mpigbdt.load` opens."""
        save_model(self, Path(path))

    def export(self, path: str | PathLike[str], format: str = "onnx", without_offset: bool = False) -> None:
        """Write the model to `path` in the `format` of another runtime, as `mpigbdt export` does."""
        export_model(self, format, Path(path), without_offset)

    def matrix(
        self,
        table: Any,
        format: str = "lightgbm",
        *,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        codes: bool = False,
        without_offset: bool = False,
    ) -> Array:
        """Return the float64 input matrix [rows, columns] for this model's export in `format`.

        `without_offset` is as for `export`, and the other arguments are as for `predict`. Only the format
        `c` has columns for the offset and exposure.
        """
        exporter = get_exporter(format)
        has_offset_columns = exporter.has_offset_columns and not without_offset
        if has_offset_columns:
            features, _ = self._reader.read(table, offset, exposure, codes)
        else:
            features, _ = self._feature_reader.read(table, None, None, codes)
        if self.schema.is_wide:
            features = self.select_used_columns(features)
        matrix = mask_invalid_codes(self._to_matrix(features), self._level_counts)
        if not exporter.computes_derived_features:
            matrix = append_derived_columns(matrix, self.derived)
        if has_offset_columns:
            matrix = append_offset_columns(
                matrix, self.schema, table, {"offset": offset, "exposure": exposure}
            )
        matrix = np.array(matrix, np.float64, order="C")
        exporter.adjust_input_matrix(matrix, self.reported.expanded)
        return matrix

    def compute_raw_scores(self, features: Features, offset: Array | None, pool: ThreadPool) -> Array:
        """Return the raw scores [outputs, rows] of already parsed `features`, including `offset` [rows]."""
        scores = np.empty((self.output_count, count_rows(features)))
        scores[:] = self._compute_initial_scores(offset)
        # The sparse predictor has no derived features, and reads an absent entry as 0.
        is_densified = isinstance(features, SparseRows) and (self.derived or self.schema.absent_is_missing)
        model = self.compact if is_densified else self
        accumulate = model._add_preprocessing(model._predictor.add_scores)
        convert_sparse = self.select_used_columns if is_densified else self._select_used_entries
        apply_to_blocks(accumulate, features, scores, pool, len(self.trees), convert_sparse)
        return scores

    def compute_leaf_indices(self, features: Features, pool: ThreadPool) -> Array:
        """Return the leaves' node indices [rows, trees] for already parsed `features`."""
        leaves = np.empty((count_rows(features), len(self.trees)), np.int32)
        model = self.compact if isinstance(features, SparseRows) else self
        store = model._add_preprocessing(partial(store_leaf_indices, model.forest))
        apply_to_blocks(store, features, leaves, pool, len(self.trees), self.select_used_columns)
        return leaves

    def compute_shap_values(self, features: Features, offset: Array | None, pool: ThreadPool) -> Array:
        """Return the SHAP values [outputs, features of `reported` + 1, rows] of already parsed `features`.

        The last entry on the second axis is the bias, which includes `offset` [rows].
        """
        if self.schema.is_wide:
            return self.compact.compute_shap_values(self.select_used_columns(features), offset, pool)
        values = np.zeros((self.output_count, len(self.expanded.schema.features) + 1, count_rows(features)))
        values[:, -1] = self._compute_initial_scores(offset) + self._explainer.expected_values[:, None]
        accumulate = self._add_preprocessing(self._explainer.add_contributions)
        apply_to_blocks(accumulate, features, values, pool, len(self.forest.left), self._to_matrix)
        if not self.derived:
            return values
        input_values = self.distribute_to_inputs(values[:, :-1].swapaxes(0, 1)).swapaxes(0, 1)
        return np.concatenate([input_values, values[:, -1:]], axis=1)

    def select_used_columns(self, features: Features) -> Array:
        """Return the columns of `features` that `compact` takes, as a dense matrix [rows, features]."""
        if self.derived:
            return self._to_matrix(features)
        if isinstance(features, SparseRows):
            return self._to_matrix(self._select_used_entries(features))
        if isinstance(features, list):
            return np.stack([features[index] for index in self.forest.used_features], axis=1)
        return features[:, self.forest.used_features]

    def _to_matrix(self, features: Features) -> Array:
        """Return `features` as a dense matrix [rows, features], filled with `Schema.absent_value`."""
        return (
            features.to_dense(self.schema.absent_value).T
            if isinstance(features, SparseRows)
            else to_matrix(features)
        )

    def _add_preprocessing(self, accumulate: BlockAccumulator) -> BlockAccumulator:
        """Wrap `accumulate` so that it gets the derived features, and NaN for invalid level codes."""
        if not self.derived and not self.has_ordinal_features:  # Categorical splits check codes themselves.
            return accumulate

        def accumulate_preprocessed(matrix: Array, results: Array, first_row: int) -> None:
            """Preprocess one block [rows, features], and pass it to `accumulate`."""
            matrix = mask_invalid_codes(matrix, self._level_counts)
            accumulate(append_derived_columns(matrix, self.derived), results, first_row)

        return accumulate_preprocessed

    def _select_used_entries(self, rows: SparseRows) -> SparseRows:
        """Return `rows` with only the split features. Dense input never builds the subset."""
        return self._used_feature_subset.take(rows)

    def _compute_initial_scores(self, offset: Array | None) -> Array:
        """Return `base_score` plus `offset` [rows], in a shape that broadcasts to [outputs, rows]."""
        base_score = np.array(self.base_score)[:, None]
        return base_score if offset is None else base_score + offset

    @cached_property
    def _used_feature_subset(self) -> FeatureSubset:
        """The subset of the features that the trees split on."""
        return FeatureSubset(self.forest.used_features, len(self.schema.features))

    @cached_property
    def _level_counts(self) -> dict[int, int]:
        """The number of levels of each categorical or ordinal feature, by feature index."""
        features = self.schema.non_numeric_features
        return {index: len(feature.levels) for index, feature in features.items() if feature.has_levels}

    @cached_property
    def _reader(self) -> MemoryReader:
        """The parser of in-memory tables for prediction."""
        return MemoryReader(self.schema, partial(has_epoch_relative_years, self))

    @cached_property
    def _feature_reader(self) -> MemoryReader:
        """The parser of in-memory tables that need no offset or exposure column."""
        return MemoryReader(self.schema.drop_offset_roles(), partial(has_epoch_relative_years, self))

    @cached_property
    def _predictor(self) -> Predictor:
        """The predictor for `forest`."""
        return Predictor(self.forest, self.trees)

    @cached_property
    def _explainer(self) -> Explainer:
        """The TreeSHAP explainer for `forest`."""
        return Explainer(self.forest, self.output_count)


def _create_pool(threads: int | None, operation_count: int) -> ThreadPool:
    """Validate `threads`, and return a pool of that size, or a serial one if `operation_count` is small."""
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}")
    if operation_count <= _MAX_SERIAL_OPERATIONS:
        return SERIAL_POOL
    return ThreadPool(resolve_thread_count(threads, Communicator()))
