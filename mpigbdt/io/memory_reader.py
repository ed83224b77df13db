"""Reads the frames and arrays that Python callers pass to a model, with the same parsers as files."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.numbered_names import format_column_name
from mpigbdt.dataset.schema import OFFSET_ROLES, Feature, Schema
from mpigbdt.dataset.table import Features
from mpigbdt.errors import InputError
from mpigbdt.io.cells.categories import build_category_indexes
from mpigbdt.io.cells.chunk import Cells, Chunk, NumericCells, TextCells
from mpigbdt.io.cells.dates import detect_day_first
from mpigbdt.io.cells.masks import fill_masked_cells, stack_masked_rows, to_array
from mpigbdt.io.cells.parser import CellParser
from mpigbdt.io.cells.tokens import MissingValues
from mpigbdt.io.formats.columns import column_to_cells, split_columns, to_column
from mpigbdt.io.formats.frame import to_sparse_rows
from mpigbdt.io.labels import read_offset
from mpigbdt.io.schema.imported import match_imported_features
from mpigbdt.io.sources.column_matching import map_column_indices
from mpigbdt.io.sparse import replace_sparse_sentinels
from mpigbdt.io.table_reader import FeatureParser
from mpigbdt.messages import emit_warning, format_name_list, format_suggestion
from mpigbdt.parallel.communicator import Communicator

_MIN_ROWS_FOR_ARROW = 100  # Python converts a shorter column faster than Arrow does.
_format_row_location = "row {}".format


class MemoryReader:
    """Converts in-memory tables to the features of a schema. It is stateless, so threads may share it."""

    def __init__(self, schema: Schema, counts_years_from_1970: Callable[[str], bool]) -> None:
        """`counts_years_from_1970` returns whether a feature's yearly periods are relative to that year."""
        self._schema = schema
        self._counts_years_from_1970 = counts_years_from_1970
        self._category_indexes = build_category_indexes(schema)
        self._missing_values = MissingValues(schema.missing)
        self._offset_roles = {role: schema.roles[role] for role in OFFSET_ROLES if role in schema.roles}
        # This parser can be shared, because parsing numeric cells leaves no state in it.
        self._numeric_parser = CellParser(self._missing_values, lambda name: None)
        self._non_numeric_names = {feature.name for feature in schema.non_numeric_features.values()}
        # A boolean feature needs no encoding, because 0 and 1 are already the codes of False and True.
        self._encoded_names = {
            name for name, index in self._category_indexes.items() if index.categories != ("False", "True")
        }

    def read(
        self, table: Any, offset: ArrayLike | None, exposure: ArrayLike | None, accepts_codes: bool
    ) -> tuple[Features, Array | None]:
        """Return the features of `table`, and the offset plus the logarithm of the exposure [rows] or None.

        `table` is a frame, a dict of columns, or a dense or sparse matrix [rows, features]. `offset` and
        `exposure` replace a frame's columns. With `accepts_codes`, numbers in a categorical column are codes.
        """
        arguments = {
            role: values
            for role, values in (("offset", offset), ("exposure", exposure))
            if values is not None
        }
        if isinstance(table, np.ndarray | list | tuple) or hasattr(type(table), "tocsr"):
            matrix = _to_matrix(table, self._schema)
            offsets = self._read_matrix_offsets(arguments, matrix.shape[0])
            if isinstance(matrix, np.ndarray):
                return self._read_dense_matrix(matrix, accepts_codes), offsets
            return self._read_sparse_matrix(matrix, accepts_codes), offsets
        if self._schema.is_wide:
            raise InputError(
                f"the model has {len(self._schema.features):,} features, too many to match by name: "
                "pass a sparse matrix"
            )
        names = self._column_names
        if arguments:
            offset_names = [name for role, name in self._offset_roles.items() if role not in arguments]
            names = [*self._schema.feature_names, *offset_names]
        if hasattr(table, "iloc") and table.ndim == 2 and 0 < len(table) < _MIN_ROWS_FOR_ARROW:
            row_count = len(table)
            indices = _find_column_indices(table.columns.tolist(), names, self._schema)
            matrix = _convert_short_frame(table).take(indices, axis=1)
            if (
                matrix.dtype.kind == "f"
                and len(self._numeric_names) == len(names)
                and not (self._offset_roles or arguments)
            ):
                return matrix, None
            columns = list(self._split_short_frame(table, names, indices, matrix))
        else:
            labels, all_columns, row_count = split_columns(table)
            columns = [all_columns[index] for index in _find_column_indices(labels, names, self._schema)]
        cells = {
            name: self._convert_column(column, name, name in self._category_indexes and not accepts_codes)
            for name, column in zip(names, columns, strict=True)
        }
        cells |= self._convert_offset_arguments(arguments, row_count)
        chunk = Chunk(row_count, cells, _format_row_location)
        return self._parse_chunk(chunk, self._schema.features, self._offset_roles, accepts_codes)

    @cached_property
    def _column_names(self) -> list[str]:
        """The names of the columns that a table must have."""
        return [*self._schema.feature_names, *self._offset_roles.values()]

    @cached_property
    def _numeric_names(self) -> set[str]:
        """The names of the columns in which a number of any type stands for its float64 value."""
        has_sentinels = self._missing_values.sentinel_values
        return set() if has_sentinels else set(self._column_names) - self._non_numeric_names

    def _split_short_frame(
        self, frame: Any, names: list[str], indices: list[int], matrix: Array
    ) -> Iterator[Any]:
        """Yield the columns at `indices` of a pandas `frame`, whose values `matrix` [rows, indices] holds.

        Creating a series takes longer than predicting a row, so only a column whose type matters becomes one.
        """
        has_exact_types = matrix.dtype.kind in "fO"  # `tolist` would convert times to integers.
        for name, index, values in zip(names, indices, matrix.T.tolist(), strict=True):
            value_types = {*map(type, values)}
            if has_exact_types and value_types <= {int, float} and name in self._numeric_names:
                yield np.array(values, np.float64)
            else:
                yield values if value_types == {str} else frame.iloc[:, index]

    def _parse_chunk(
        self, chunk: Chunk, features: Iterable[Feature], offset_roles: dict[str, str], accepts_codes: bool
    ) -> tuple[list[Array], Array | None]:
        """Return a column [rows] for each of `features`, and the offsets. Warn about unknown categories."""

        def find_day_first(name: str) -> bool | None:
            return detect_day_first(chunk.cells[name].to_text().tokens)

        parser = FeatureParser(
            self._schema,
            self._missing_values,
            self._category_indexes,
            find_day_first,
            self._counts_years_from_1970,
            accepts_codes,
        )
        columns = [parser.parse_feature(chunk, feature) for feature in features]
        offsets = read_offset(chunk, offset_roles, parser.cell_parser)
        for warning in parser.finish("the table", Communicator()):
            emit_warning(warning)
        return columns, offsets

    def _read_sparse_matrix(self, matrix: Any, accepts_codes: bool) -> Features:
        """Return the features of a SciPy `matrix`, which is densified only if its zeros need conversion."""
        is_zero_missing = 0 in self._missing_values.sentinel_values
        if matrix.dtype.kind not in "biuf":
            return self._read_dense_matrix(matrix.toarray(), accepts_codes)
        absent_value = self._schema.absent_value
        if is_zero_missing or self._category_indexes:
            dense_matrix = (
                to_sparse_rows(matrix, absent_value).to_dense(absent_value).T
                if absent_value
                else matrix.toarray()
            )
            return self._read_dense_matrix(dense_matrix, accepts_codes)
        return replace_sparse_sentinels(to_sparse_rows(matrix, absent_value), self._numeric_parser)

    def _read_dense_matrix(self, matrix: Array, accepts_codes: bool) -> Features:
        """Return the features of `matrix` [rows, features], parsing only the columns that need it."""
        encoded_names = () if accepts_codes else self._encoded_names
        has_sentinels = bool(self._missing_values.sentinel_values)
        has_numeric_dtype = matrix.dtype.kind in "iuf"
        if has_numeric_dtype and not encoded_names and not has_sentinels:
            return matrix
        columns = list(matrix.T)
        features_to_parse = {}
        for index, (feature, column) in enumerate(zip(self._schema.features, columns, strict=True)):
            has_only_numbers = has_numeric_dtype or {*map(type, column.tolist())} <= {int, float}
            if feature.name in encoded_names or has_sentinels or not has_only_numbers:
                features_to_parse[index] = feature
            elif not has_numeric_dtype:
                columns[index] = column.astype(np.float64)
        if features_to_parse:
            cells = {
                feature.name: self._convert_matrix_column(columns[index], feature, accepts_codes)
                for index, feature in features_to_parse.items()
            }
            chunk = Chunk(len(matrix), cells, _format_row_location)
            parsed_columns, _ = self._parse_chunk(chunk, features_to_parse.values(), {}, accepts_codes)
            for index, column in zip(features_to_parse, parsed_columns, strict=True):
                columns[index] = column
        return columns

    def _convert_matrix_column(self, column: Array, feature: Feature, accepts_codes: bool) -> Cells:
        """Return the cells of a matrix `column` [rows], whose numbers `feature` interprets.

        Unlike a frame, a matrix cannot declare that its numbers are dates or categories.
        """
        category_index = None if accepts_codes else self._category_indexes.get(feature.name)
        cells = self._convert_column(column, feature.name, as_text=False)
        if not isinstance(cells, NumericCells) or cells.is_datetime:
            return cells
        if category_index and category_index.has_numbers:
            return self._convert_column(column, feature.name, as_text=True)
        if category_index and not np.isnan(cells.values).all():
            raise InputError(
                f"column {feature.name!r} of the array holds numbers, but its categories are "
                f"{format_name_list(feature.levels, 4)}: pass those, or pass codes=True if the numbers are "
                "indices into that list"
            )
        return NumericCells(cells.values, feature.kind == "datetime")

    def _read_matrix_offsets(self, arguments: dict[str, ArrayLike], row_count: int) -> Array | None:
        """Return the offset plus the logarithm of the exposure [rows], from `arguments` alone."""
        cells = self._convert_offset_arguments(arguments, row_count)
        for role, name in self._offset_roles.items():
            if role not in arguments:
                raise InputError(f"the model was trained with the {role} {name!r}: pass {role}=")
        if not cells:
            return None
        return read_offset(
            Chunk(row_count, cells, _format_row_location), self._offset_roles, self._numeric_parser
        )

    def _convert_offset_arguments(self, arguments: dict[str, ArrayLike], row_count: int) -> dict[str, Cells]:
        """Convert the scalar or vector of each role in `arguments` to the cells of that role's column."""
        cells: dict[str, Cells] = {}
        for role, values in arguments.items():
            if role not in self._offset_roles:
                raise InputError(f"{role}= was passed, but the model was trained without an {role}")
            if np.shape(values) not in ((), (row_count,)):
                raise InputError(f"{role} has shape {np.shape(values)}, but there are {row_count} rows")
            try:
                numbers = np.ma.filled(to_array(values).astype(np.float64), np.nan)
            except (TypeError, ValueError) as error:
                raise InputError(f"{role} should be one number, or a number for each row: {error}") from None
            cells[self._offset_roles[role]] = NumericCells(np.full(row_count, numbers))
        return cells

    def _convert_column(self, column: Any, name: str, as_text: bool) -> Cells:
        """Return the cells of an array-like `column`. With `as_text`, numbers keep every digit as text."""
        is_short = isinstance(column, list | np.ndarray) and len(column) < _MIN_ROWS_FOR_ARROW
        if is_short and {*map(type, column)} == {str} and "".join(column).isprintable():
            codes_by_token: dict[str, int] = {}
            codes = [codes_by_token.setdefault(token, len(codes_by_token)) for token in column]
            return TextCells(np.array(codes), list(codes_by_token))
        keeps_periods = name not in self._non_numeric_names
        return column_to_cells(to_column(column, keeps_periods), f"column {name!r}", as_text)


def _convert_short_frame(frame: Any) -> Array:
    """Return the values [rows, columns] of a pandas `frame`, as floats if they are all numbers."""
    with np.errstate(invalid="ignore"):
        matrix = frame.to_numpy()
    # If all columns are of integers, pandas casts the missing values of categorical and sparse ones too.
    return frame.to_numpy(np.float64) if matrix.dtype.kind in "iu" else matrix


def _to_matrix(table: Any, schema: Schema) -> Any:
    """Return `table` as a dense or sparse matrix [rows, features]. A list of rows keeps its cell types."""
    table = stack_masked_rows(table)
    if isinstance(table, np.ma.MaskedArray):
        table = fill_masked_cells(table)
    if isinstance(table, np.ndarray | list | tuple):
        table = np.asarray(table, None if isinstance(table, np.ndarray) else object)
    if table.ndim != 2 or table.shape[1] != len(schema.features):
        raise InputError(
            f"the array has shape {table.shape}, but the model needs (rows, {len(schema.features)}), "
            f"with the columns {format_name_list(schema.feature_names, 20)}"
        )
    return table


def _find_column_indices(labels: list[Any], names: list[str], schema: Schema) -> list[int]:
    """Return the index of each of `names` among a table's column `labels`.

    A name that is absent or ambiguous raises `InputError`.
    """
    table_names = [str(label).strip() for label in labels]
    indices = dict(zip(table_names, range(len(table_names)), strict=True))
    if len(indices) < len(table_names) or not all(map(indices.__contains__, names)):
        # pandas numbers the columns of a file that it reads without a header.
        indices = {
            format_column_name(label): index for index, label in enumerate(labels) if isinstance(label, int)
        }
        indices |= map_column_indices(table_names, schema.columns)
        if schema.imported_from:
            indices = match_imported_features(schema, table_names, "the table")
        if absent_names := [name for name in names if name not in indices]:
            suggestion = format_suggestion(absent_names[0], set(table_names) - set(names))
            raise InputError(
                f"the table has no column {format_name_list(absent_names)}, which the model needs{suggestion}"
            )
        name_counts = Counter(table_names)
        if duplicate_names := [name for name in names if name_counts[table_names[indices[name]]] > 1]:
            raise InputError(f"the table has two columns named {duplicate_names[0]!r}")
    return [indices[name] for name in names]
