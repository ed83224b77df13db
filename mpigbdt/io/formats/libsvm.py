"""LibSVM files. A line has a label, an optional `qid:N`, and `index:value` pairs. An absent index means 0."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.feature_subset import FeatureSubset
from mpigbdt.dataset.numbered_names import (
    MAX_NAMED_COLUMNS,
    MAX_NUMBERED_COLUMNS,
    NumberedNames,
    format_column_name,
)
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import SparseRows
from mpigbdt.errors import InputError
from mpigbdt.io.cells.chunk import Cells, Chunk, NumericCells
from mpigbdt.io.formats import arrow
from mpigbdt.io.formats.base import ColumnRequest, TextFile
from mpigbdt.io.formats.delimited import TEXT_TYPE, read_arrow_table
from mpigbdt.io.formats.libsvm_tokenizer import MAX_DISPLAYED_TOKEN_LENGTH, LibsvmTokens, tokenize_block
from mpigbdt.io.formats.read_errors import convert_read_error
from mpigbdt.io.formats.streams import TextStream
from mpigbdt.io.paths import find_side_files

LABEL_NAME = "label"
QUERY_NAME = "qid"
_DEFAULT_ROLE_NAMES = {"group": QUERY_NAME, "weight": "weight", "offset": "init_score"}
_COLUMN_LIMIT_MESSAGE = f"the limit is {MAX_NUMBERED_COLUMNS:,} columns, so hash or renumber the features"
_MAX_ASCII = 127

_VALUE_PATTERN = r"[-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf)"
_PAIR_PATTERN = rf"(?:\d+:{_VALUE_PATTERN}|qid:\w+)"
_LABEL_PATTERN = r"(?!\d+[-.]\d+[-.])[-+.\w]+"  # It excludes a date, as in `2024-01-05 10:30`.
_LINE_START = re.compile(rf"(?:{_LABEL_PATTERN}|{_PAIR_PATTERN})\s+{_PAIR_PATTERN}(?:\s|$)", re.IGNORECASE)
_SIDE_FILE_ROW_COUNT = re.compile("[0-9]{1,12}")
_SIDE_FILE_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def is_libsvm(lines: list[str]) -> bool:
    """Return whether most `lines` start like LibSVM, and the first is not a header, as above `5 10:30`."""
    uncommented_lines = (line.partition("#")[0].strip() for line in lines)
    rows = [line for line in uncommented_lines if len(line.split(maxsplit=1)) > 1]
    matching_count = sum(bool(_LINE_START.match(row)) for row in rows)
    return 2 * matching_count > len(rows) and ":" in rows[0]


class _SparseBlockScan(NamedTuple):
    """The summary of one block of lines."""

    row_count: int
    entry_count: int
    min_index: int
    max_index: int
    has_queries: bool  # Whether any row has `qid:`.


class LibsvmFile(TextFile):
    """A LibSVM file. Its columns are the label, one for each feature index, and one for each role.

    After the scan, `assign_libsvm_column_names` must name the columns before any row is read.
    """

    def __init__(self, stream: TextStream, data_offset: int) -> None:
        """Prepare to scan `stream` from byte `data_offset`."""
        super().__init__(stream, data_offset)
        self.names = []
        self.format_description = stream.describe_format("LibSVM")
        self.min_index = MAX_NUMBERED_COLUMNS
        self.max_index = -1
        self.query_stops: Array | None = None  # Shape (queries,): the row after each query of FILE.query.
        self._side_columns: dict[str, Array] = {}  # Shape (rows,), by role: from FILE.weight and FILE.init.
        self.absent_value = 0.0  # The value of an index that a row omits.
        self._first_index = 0
        self._first_query_id = 0

    def set_column_names(
        self,
        label_name: str,
        feature_names: Sequence[str],
        role_names: dict[str, str],
        first_index: int,
        first_query_id: int,
    ) -> None:
        """Name the columns. `role_names` maps each role to the name of its column, after the features.

        `first_index` is the LibSVM index of the first feature. The queries of FILE.query are numbered from
        `first_query_id`.
        """
        self.roles = {role: role_names[role] for role in self.roles}
        self.sparse_names = feature_names
        self._first_index = first_index
        self._first_query_id = first_query_id
        if isinstance(feature_names, NumberedNames):
            self.names = replace(
                feature_names, leading_names=(label_name,), trailing_names=tuple(self.roles.values())
            )
        else:
            self.names = [label_name, *feature_names, *self.roles.values()]

    def _scan_block(self, offset: int, block: bytes) -> _SparseBlockScan:
        """Count the rows and entries of `block`, and check that its indices are within the limit."""
        tokens = tokenize_block(self.stream, offset, block)
        row_count = len(tokens.row_starts)
        max_index = int(tokens.entry_indices.max(initial=-1))
        if max_index > MAX_NUMBERED_COLUMNS:
            row_index = tokens.entry_rows[tokens.entry_indices.argmax()]
            location = self.stream.format_location(offset + int(tokens.row_starts[row_index]))
            raise InputError(f"{location}: index {max_index} is too large; {_COLUMN_LIMIT_MESSAGE}")
        return _SparseBlockScan(
            row_count=row_count,
            entry_count=len(tokens.entry_indices),
            min_index=int(tokens.entry_indices.min(initial=MAX_NUMBERED_COLUMNS)),
            max_index=max_index,
            has_queries=tokens.label_text.tobytes().count(b"\t\n") < row_count,
        )

    def index_rows(self, scans: list[Any]) -> None:
        """Locate the rows, find the range of the indices, and read the side files."""
        if not scans:
            return
        byte_stops = [stop for stop, _ in scans]
        block_scans: list[_SparseBlockScan] = [scan for _, scan in scans]
        self._set_block_bounds(byte_stops, np.cumsum([scan.row_count for scan in block_scans]).tolist())
        self.entry_count = sum(scan.entry_count for scan in block_scans)
        self.min_index = min(scan.min_index for scan in block_scans)
        self.max_index = max(scan.max_index for scan in block_scans)
        has_queries = any(scan.has_queries for scan in block_scans)
        side_paths = find_side_files(self.path)
        for role, name in _DEFAULT_ROLE_NAMES.items():
            if role == "group" and has_queries:  # `qid:` takes precedence over FILE.query.
                self.roles[role] = name
            elif role in side_paths:
                self.roles[role] = name
                self._load_side_file(side_paths[role], role)

    def _load_side_file(self, path: str, role: str) -> None:
        """Read the query sizes, weights or offsets at `path`, by `role`, and check their row count."""
        has_query_sizes = role == "group"
        values = _read_side_file(path, has_query_sizes)
        row_count = values.sum() if has_query_sizes else len(values)
        if row_count != self.row_count:
            raise InputError(
                f"{path} accounts for {row_count:,.0f} rows, but {self.path} has {self.row_count:,}"
            )
        if has_query_sizes:
            self.query_stops = np.cumsum(values[values > 0])
        else:
            self._side_columns[role] = values

    def _parse_block(self, offset: int, block: bytes, request: ColumnRequest) -> Chunk:
        """Parse all features of `block` as sparse rows, and the requested columns as dense cells."""
        tokens = tokenize_block(self.stream, offset, block)
        row_count = len(tokens.row_starts)
        if not row_count:
            return Chunk(0, {}, str)
        format_location = partial(self._format_row_location, offset, len(block))
        if tokens.label_text.max() > _MAX_ASCII:
            self.stream.decode_block(block, offset)  # This rejects a label that is not UTF-8.
        columns = self._parse_non_feature_columns(offset, tokens)
        sparse_rows = self._build_sparse_rows(tokens, format_location)
        if dense_indices := sorted({*request.column_indices.values()} - columns.keys()):
            subset = FeatureSubset(np.array(dense_indices) - 1, len(self.sparse_names))
            dense_columns = subset.take(sparse_rows).to_dense(self.absent_value)
            columns |= zip(dense_indices, map(NumericCells, dense_columns), strict=True)
        cells = {name: columns[index] for name, index in request.column_indices.items()}
        cells[""] = NumericCells(np.zeros(row_count))  # An absent index is 0, so no row counts as blank.
        return Chunk(row_count, cells, format_location, sparse_rows)

    def _format_row_location(self, offset: int, byte_count: int, row_index: int) -> str:
        """Return "PATH, line N" for row `row_index` of the block of `byte_count` bytes at `offset`."""
        tokens = tokenize_block(self.stream, offset, self._reread_block(offset, byte_count))
        return self.stream.format_location(offset + tokens.row_starts[row_index])

    def _parse_non_feature_columns(self, offset: int, tokens: LibsvmTokens) -> dict[int, Cells]:
        """Return the label column and the role columns of the block at byte `offset`, by column index."""
        table = read_arrow_table(tokens.label_text.data, 2, {0: TEXT_TYPE, 1: TEXT_TYPE}, "\t")
        labels, query_ids = (
            arrow.to_text_cells(arrow.combine_chunks(column), ".") for column in table.columns
        )
        first_row = self._row_offsets[np.searchsorted(self._byte_offsets, offset)]
        rows = first_row + np.arange(len(tokens.row_starts))
        cells_by_role: dict[str, Cells] = {
            role: NumericCells(values[rows]) for role, values in self._side_columns.items()
        }
        if self.query_stops is None:
            cells_by_role["group"] = query_ids
        else:
            query_indices = np.searchsorted(self.query_stops, rows, "right")
            cells_by_role["group"] = NumericCells(query_indices + float(self._first_query_id))
        columns: dict[int, Cells] = {0: labels}
        for column_index, role in enumerate(self.roles, 1 + len(self.sparse_names)):
            columns[column_index] = cells_by_role[role]
        return columns

    def _build_sparse_rows(self, tokens: LibsvmTokens, format_location: Callable[[int], str]) -> SparseRows:
        """Return the entries of `tokens`, sorted, without zeros and without indices that have no column.

        `format_location` gives the location of a row of the block, for errors.
        """
        rows = tokens.entry_rows
        indices = tokens.entry_indices
        values = _parse_entry_values(tokens, format_location)
        is_same_row = rows[1:] == rows[:-1]
        if ((indices[1:] <= indices[:-1]) & is_same_row).any():
            order = np.argsort(rows << 32 | indices)
            indices = indices[order]
            values = values[order]
            is_duplicate = (indices[1:] == indices[:-1]) & is_same_row
            if is_duplicate.any():
                entry = is_duplicate.argmax()
                raise InputError(f"{format_location(rows[entry])}: index {indices[entry]} occurs twice")
        features = (indices - self._first_index).astype(np.uint32)
        feature_count = len(self.sparse_names)
        is_stored = (values != self.absent_value) & (features < feature_count)
        if not is_stored.all():
            rows = rows[is_stored]
            features = features[is_stored]
            values = values[is_stored]
        with np.errstate(over="ignore"):
            float32_values = values.astype(np.float32)
        is_lossless = ((float32_values == values) | np.isnan(float32_values)).all()
        values = float32_values if is_lossless else np.require(values, requirements="W")
        row_offsets = rows.searchsorted(np.arange(len(tokens.row_starts) + 1))
        return SparseRows(row_offsets, features, values, feature_count)


def _parse_float_lines(text: bytes | memoryview) -> Array:
    """Parse one float64 from each line of `text`, or raise `pyarrow.ArrowInvalid`."""
    table = read_arrow_table(text, 1, {0: pa.float64()}, "\t")
    return arrow.to_float_array(arrow.combine_chunks(table[0]))


def _parse_entry_values(tokens: LibsvmTokens, format_location: Callable[[int], str]) -> Array:
    """Return the float64 value of each entry of `tokens`, or raise an InputError for the first non-number."""
    if not len(tokens.value_text):
        return np.empty(0)
    try:
        return _parse_float_lines(tokens.value_text.data)
    except pa.ArrowInvalid:
        value_tokens = tokens.value_text.tobytes().split()
    # Arrow's error has no field for the row that it rejected, so find that by bisection.
    start = 0
    stop = len(tokens.entry_rows)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            _parse_float_lines(b"\n".join(value_tokens[start:middle]))
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    token = value_tokens[start][:MAX_DISPLAYED_TOKEN_LENGTH].decode(errors="replace")
    location = format_location(tokens.entry_rows[start])
    raise InputError(f"{location}, index {tokens.entry_indices[start]}: {token!r} is not a number")


def _read_side_file(path: str, has_row_counts: bool) -> Array:
    """Return the number on each non-blank line of `path`. With `has_row_counts`, they must be integers."""
    pattern = _SIDE_FILE_ROW_COUNT if has_row_counts else _SIDE_FILE_NUMBER

    def parse_token(line_number: int, token: str) -> float:
        if not pattern.fullmatch(token):
            expected = "a number of rows" if has_row_counts else "a number"
            raise InputError(
                f"{path}, line {line_number}: {token[:MAX_DISPLAYED_TOKEN_LENGTH]!r} is not {expected}"
            )
        return float(token)

    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = enumerate(map(str.strip, file), 1)
            return np.fromiter((parse_token(number, token) for number, token in lines if token), np.float64)
    except OSError as error:
        raise convert_read_error(path, error) from None


def assign_libsvm_column_names(
    files: list[LibsvmFile], schema: Schema | None, first_index: int | None
) -> None:
    """Name the columns of the scanned `files` of one table. `first_index` is data.first_index.

    The indices are matched in order with the features of a model's `schema`. Without a schema, index i is
    named `column_i`.
    """
    path = files[0].path
    min_index = min(file.min_index for file in files)
    max_index = max(file.max_index for file in files)
    if schema:
        has_queries = any("group" in file.roles for file in files)
        label_name, role_names, feature_names = _get_model_column_names(schema, max_index, has_queries)
        if schema.imported_from and first_index is None:
            first_index = 0  # LightGBM and XGBoost read index i as feature i.
        for file in files:
            file.absent_value = schema.absent_value
    else:
        start = min(min_index, 1) if first_index is None else first_index
        label_name = format_column_name(0) if start else LABEL_NAME
        role_names = _DEFAULT_ROLE_NAMES
        feature_names = NumberedNames(range(start, max_index + 1))
        if len(feature_names) > MAX_NUMBERED_COLUMNS:
            raise InputError(f"{path}: its indices range from 0 to {max_index}; {_COLUMN_LIMIT_MESSAGE}")
        if 1 + len(feature_names) + len(files[0].roles) <= MAX_NAMED_COLUMNS:
            feature_names = list(map(format_column_name, feature_names.numbers))
    if first_index is None:
        candidates = _list_first_index_candidates(feature_names, min_index, max_index)
    else:
        candidates = [first_index]
    if max_index >= 0 and (len(candidates) != 1 or candidates[0] > min_index):
        raise InputError(
            f"{path}: its indices range from {min_index} to {max_index}, which does not determine the index "
            f"of the first of {len(feature_names)} features; set data.first_index to 0 or 1"
        )
    first_index = candidates[0] if candidates else 1
    query_count = 0
    for file in files:
        file.set_column_names(label_name, feature_names, role_names, first_index, query_count)
        if file.query_stops is not None:
            query_count += len(file.query_stops)


def _list_first_index_candidates(feature_names: Sequence[str], min_index: int, max_index: int) -> list[int]:
    """Return those of 0 and 1 that can be the index of the first feature, by its name and the index range."""
    by_range = [start for start in (0, 1) if start <= min_index and max_index < start + len(feature_names)]
    by_name = [start for start in (0, 1) if feature_names[:1] == [format_column_name(start)]]
    if not by_name:
        return by_range
    return by_name if by_name[0] in by_range or not by_range else []


def _get_model_column_names(
    schema: Schema, max_index: int, has_queries: bool
) -> tuple[str, dict[str, str], Sequence[str]]:
    """Return the names that a model's `schema` gives to the label, to each role's column and to the features.

    `max_index` is the greatest index in the files, and `has_queries` is whether they define queries.
    """
    columns = schema.columns
    label_name = schema.roles.get("target", LABEL_NAME)
    group_name = schema.roles.get("group")
    role_names = {role: name for role, name in _DEFAULT_ROLE_NAMES.items() if schema.roles.get(role) == name}
    # These name the columns of the roles that training did not use.
    fallback_names = {role: f".{name}" for role, name in _DEFAULT_ROLE_NAMES.items()}
    if isinstance(columns, NumberedNames):
        return label_name, fallback_names | role_names, NumberedNames(columns.numbers)
    if group_name and group_name != QUERY_NAME:
        # `qid:` stands for the training table's query column, unless that column had a LibSVM index too.
        has_index = (
            columns[:1] == (label_name,) and group_name.startswith("column_") and group_name in columns
        )
        may_be_qid = has_queries or (group_name == format_column_name(1) and max_index < len(columns) - 1)
        if not has_index or (may_be_qid and QUERY_NAME not in columns):
            role_names["group"] = group_name
    feature_names = [name for name in columns if name != label_name and name not in role_names.values()]
    return label_name, fallback_names | role_names, feature_names
