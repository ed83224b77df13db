"""Converts rows to tables by an existing schema, for validation, prediction and evaluation."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import ReadSettings
from mpigbdt.dataset.schema import OFFSET_ROLES, Feature, Schema
from mpigbdt.dataset.table import Labels, SparseRows, Table
from mpigbdt.errors import InputError
from mpigbdt.io.cells.categories import CategoryIndex, build_category_indexes, build_class_indexes
from mpigbdt.io.cells.chunk import Chunk, NumericCells
from mpigbdt.io.cells.dates import EPOCH_YEAR
from mpigbdt.io.cells.parser import CellParser
from mpigbdt.io.cells.tokens import MissingValues, quote_token
from mpigbdt.io.labels import ID_ROLES, RowFilter, read_metadata, read_targets
from mpigbdt.io.sources.base import TableSource
from mpigbdt.io.sparse import find_feature_subset, replace_sparse_sentinels
from mpigbdt.io.totals import TotalRowDetector
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job

# A target whose classes are all among these can be read as numbers, which is faster than text.
_SMALL_INTEGER_LABELS = frozenset(["-1", *"0123456789"])


class FeatureParser:
    """Parses the feature columns of one table by an existing schema."""

    def __init__(
        self,
        schema: Schema,
        missing_values: MissingValues,
        category_indexes: Mapping[str, CategoryIndex],
        find_day_first: Callable[[str], bool | None],
        counts_years_from_1970: Callable[[str], bool],
        accepts_codes: bool = False,
    ) -> None:
        """With `accepts_codes`, numbers in a categorical column are category codes.

        `find_day_first` returns the date order of a named column, which takes precedence over the order
        in `schema`. `counts_years_from_1970` returns whether a numeric feature's yearly periods are
        relative to that year.
        """

        def resolve_day_first(name: str) -> bool | None:
            day_first = find_day_first(name)
            return schema.day_first.get(name) if day_first is None else day_first

        self.cell_parser = CellParser(missing_values, resolve_day_first, accepts_booleans=True)
        self._category_indexes = category_indexes
        self._counts_years_from_1970 = counts_years_from_1970
        self._accepts_codes = accepts_codes
        self._first_unknown_tokens: dict[str, str] = {}  # Keyed by feature name.

    def parse_feature(self, chunk: Chunk, feature: Feature) -> Array:
        """Return the values or category codes [rows] of `feature`. An unknown category gives NaN."""
        name = feature.name
        cells = chunk.cells[name]
        if isinstance(cells, NumericCells) and cells.is_yearly_period and self._counts_years_from_1970(name):
            return cells.values - EPOCH_YEAR
        if feature.kind == "numeric":
            return self.cell_parser.parse_numbers(chunk, name)
        if not feature.has_levels:
            return self.cell_parser.parse_dates(chunk, name)
        if self._accepts_codes and isinstance(cells, NumericCells) and not cells.is_datetime:
            return cells.values
        codes, unknown_tokens = self.cell_parser.parse_categories(chunk, name, self._category_indexes[name])
        if unknown_tokens:
            self._first_unknown_tokens.setdefault(name, unknown_tokens[0])
        return codes

    def finish(self, table_name: str, comm: Communicator) -> list[str]:
        """Reject mixed currencies, and return the warnings about unknown categories. This is collective."""
        self.cell_parser.check_currencies(table_name, comm)
        examples: dict[str, str] = {}
        for rank_examples in reversed(comm.allgather(self._first_unknown_tokens)):
            examples |= rank_examples  # The lowest rank's example takes precedence.
        return [
            f"Column {name!r}: new categories, such as {quote_token(examples[name])}, count as missing."
            for name in self._category_indexes
            if name in examples
        ]


class TableReader:
    """An iterable of one `Table` for each chunk of this rank's rows. Iteration is not collective.

    A table's columns may be read-only, and its `row_ids` count from this rank's first row.
    """

    def __init__(
        self,
        source: TableSource,
        schema: Schema,
        settings: ReadSettings,
        comm: Communicator,
        *,
        objective: str | None = None,
        keep: Sequence[str] = (),
        allows_sparse: bool = True,
        from_1970: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """With an `objective`, targets are read and validated for it, and rows without one are dropped.

        `keep` names the columns to pass through as text. With `allows_sparse`, a sparse source gives
        `SparseRows` unless the schema needs its zeros. `from_1970` returns whether a numeric feature's
        yearly periods are relative to that year.
        """
        self._source = source
        self._schema = schema
        self._comm = comm
        self._objective = objective
        self._passthrough_names = keep
        self._category_indexes = build_category_indexes(schema)
        self._class_indexes = build_class_indexes(schema)

        missing_values = _merge_missing_values(schema, settings)
        needs_zeros = schema.non_numeric_features or 0 in missing_values.sentinel_values
        self._sparse_subset = None
        if allows_sparse and source.sparse_names and not needs_zeros:
            self._sparse_subset = find_feature_subset(source.sparse_names, schema.feature_names)
        if schema.is_wide and not self._sparse_subset:
            raise InputError(
                f"the model has {len(schema.features):,} features, too many columns for 0 in data.missing, "
                "which stores their zeros"
            )
        self._dense_feature_names = () if self._sparse_subset else schema.feature_names
        source.require_columns(self._dense_feature_names, "the model needs")
        source.require_columns(keep, "was to be kept")
        self.roles = self._resolve_roles()

        self._feature_parser = FeatureParser(
            schema, missing_values, self._category_indexes, source.find_day_first, from_1970
        )
        self._cell_parser = self._feature_parser.cell_parser
        class_labels = set(schema.classes).union(*schema.target_classes)
        missing_target_tokens = (
            missing_values.text_tokens - class_labels if class_labels else missing_values.numeric_tokens
        )
        self.row_filter = RowFilter(self.roles, self._cell_parser, missing_target_tokens, source.sampled_rows)
        may_have_totals = source.checks_totals and objective and not class_labels
        self._total_detector = TotalRowDetector(self.roles["target"]) if may_have_totals else None

    def _resolve_roles(self) -> dict[str, str]:
        """Return the column to read for each role, and raise `InputError` if the source lacks one.

        The weight column is optional, and a side file may supply it.
        """
        source = self._source
        is_labeled = bool(self._objective)
        roles = {
            role: name for role, name in self._schema.roles.items() if is_labeled or role in OFFSET_ROLES
        }
        if "weight" in roles and not source.has_column(roles["weight"]):
            weight_name = roles.pop("weight")
            if "weight" not in source.roles:
                log_for_job(
                    self._comm, f"{source.name} has no column {weight_name!r}, so its rows count equally."
                )
        if is_labeled and "weight" in source.roles:
            roles.setdefault("weight", source.roles["weight"])
        for role in ("weight", "offset") if is_labeled else ("offset",):
            if role in source.roles and source.roles[role] != roles.get(role):
                line = f"Left unread: the side file of {source.name} with {role}s, as training used none."
                log_for_job(self._comm, line)
        for role, name in roles.items():
            source.require_columns([name], f"holds the {role}")
        return roles

    def __iter__(self) -> Iterator[Table]:
        names = dict.fromkeys([*self.roles.values(), *self._dense_feature_names, *self._passthrough_names])
        chunks = self._source.read_chunks(names, self._get_text_names())
        for chunk, row_ids in map(self.row_filter.filter_chunk, chunks):
            if chunk.row_count or not self._objective:  # An empty frame gives an empty table.
                yield self._convert_chunk(chunk, row_ids)

    def finish(self) -> list[str]:
        """Reject total rows and mixed currencies, and return the warnings about unknown categories.

        This is collective. Each rank calls it after the iteration.
        """
        if self._total_detector:
            self._total_detector.reject_total_rows(self._comm)
        return self._feature_parser.finish(self._source.name, self._comm)

    def _get_text_names(self) -> set[str]:
        """Return the names of the columns that must be read as text."""
        text_names = {*self._passthrough_names, *self._category_indexes}
        text_names.update(self.roles[role] for role in ID_ROLES if role in self.roles)
        if self._objective:
            for name, class_index in self._class_indexes.items():
                if not _SMALL_INTEGER_LABELS.issuperset(class_index.categories):
                    text_names.add(name)
        return text_names

    def _convert_chunk(self, chunk: Chunk, row_ids: Array) -> Table:
        """Parse all cells of `chunk`, and return them as a table with these `row_ids`."""
        passthrough_columns = {}
        for name in self._passthrough_names:
            text_cells = chunk.cells[name].to_text()
            passthrough_columns[name] = np.array(text_cells.raw_tokens, object)[text_cells.codes]
        targets = self._read_targets(chunk)
        metadata = read_metadata(chunk, self.roles, self._cell_parser)
        split_by = metadata.pop("split_by", None)
        time = metadata.pop("time", None)
        features = self._read_features(chunk)
        labels = Labels(targets, **metadata)
        return Table(features, labels, row_ids, split_by, time, passthrough_columns=passthrough_columns)

    def _read_features(self, chunk: Chunk) -> list[Array] | SparseRows:
        """Return the schema's features of `chunk`, as sparse rows or as one array [rows] for each."""
        if self._sparse_subset and chunk.sparse_rows:
            return replace_sparse_sentinels(self._sparse_subset.take(chunk.sparse_rows), self._cell_parser)
        return [self._feature_parser.parse_feature(chunk, feature) for feature in self._schema.features]

    def _read_targets(self, chunk: Chunk) -> Array:
        """Return the targets of `chunk`, [rows] or [rows, targets]. Without an objective they are NaN."""
        if not self._objective:
            return np.full(chunk.row_count, np.nan)
        targets = read_targets(chunk, self._class_indexes, self._cell_parser, self._objective)
        if self._total_detector:
            self._total_detector.add_chunk(
                chunk, np.nan_to_num(targets[:, 0]) if targets.ndim > 1 else targets
            )
        return targets


def _merge_missing_values(schema: Schema, settings: ReadSettings) -> MissingValues:
    """Return the union of `data.missing` in training and in `settings`, or the default if neither is set."""
    if schema.missing is None and settings.missing is None:
        return MissingValues(None)
    return MissingValues([*(schema.missing or ()), *(settings.missing or ())])
