"""Reads and stores the training rows, and collects the statistics from which their schema is inferred."""

import operator
from collections.abc import Collection, Iterator
from functools import reduce

from mpigbdt.compiled.types import Array
from mpigbdt.config import DataSettings
from mpigbdt.dataset.schema import Schema, get_target_names
from mpigbdt.dataset.table import SparseRows, Table
from mpigbdt.io.cells.categories import build_class_indexes
from mpigbdt.io.cells.chunk import Chunk
from mpigbdt.io.cells.parser import CellParser
from mpigbdt.io.cells.tokens import MissingValues
from mpigbdt.io.labels import ID_ROLES, RowFilter, read_metadata, read_targets
from mpigbdt.io.schema.kinds import ColumnStats, ContentFlags, merge_token_counts, needs_text_pass
from mpigbdt.io.schema.roles import ColumnPlan
from mpigbdt.io.schema.targets import MAX_CLASS_COUNT, TargetStats, may_have_classes
from mpigbdt.io.sources.base import TableSource
from mpigbdt.io.sparse import find_all_missing_features, find_feature_subset, replace_sparse_sentinels
from mpigbdt.io.table_builder import TableBuilder
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.progress import Progress


class TableScan:
    """This rank's parsed training rows and their statistics. Constructing it reads them, and is collective.

    The rows are stored while the statistics are collected, so one pass is usually enough. If a column
    turns out to mix kinds, the table is read again with that column as text.

    `flags` (by column name), `label_counts` (of the first target) and `row_counts` cover all ranks.
    `column_stats`, `target_stats`, `all_missing_features`, `parser` and `builder` cover this rank.
    """

    def __init__(
        self,
        source: TableSource,
        plan: ColumnPlan,
        data: DataSettings,
        objective: str | None,
        comm: Communicator,
        pool: ThreadPool,
        stores_rows: bool,
        entry_capacity: int | None,
    ) -> None:
        """`objective` is None if the target decides it. `entry_capacity` is None for dense storage.

        If `stores_rows` is false, the rows are validated but not stored.
        """
        self.source = source
        self.plan = plan
        self.missing_values = MissingValues(data.missing)
        self.target_names = get_target_names(plan.roles)
        self.sparse_subset = (
            find_feature_subset(source.sparse_names, plan.feature_names) if plan.is_sparse else None
        )
        self._objective = objective
        self._comm = comm
        self._pool = pool
        self._stores_rows = stores_rows
        self._entry_capacity = entry_capacity
        self._has_default_missing = data.missing is None
        self._dense_feature_names = [] if self.sparse_subset else list(plan.feature_names)
        self._text_names = plan.categorical_names | (plan.declared_categorical_names - set(self.target_names))
        if not may_have_classes(objective):
            self._missing_target_tokens = self.missing_values.numeric_tokens
        elif self._has_default_missing and len(self.target_names) == 1:
            self._missing_target_tokens = self.missing_values.text_tokens - {"None"}  # It may be a class.
        else:
            self._missing_target_tokens = self.missing_values.text_tokens

        self._read_all_columns()
        while self._revise_assumptions():
            self._read_all_columns()
        self.row_counts = self._row_filter.gather_counts(source.name, comm)

    def build_table(self, schema: Schema, objective: str) -> Table:
        """Return this rank's stored rows, with the features and classes of `schema`. This is collective."""
        class_indexes = build_class_indexes(schema)
        while self._target_chunks:  # Each chunk is released as soon as it is converted.
            targets = read_targets(self._target_chunks.pop(0), class_indexes, self.parser, objective)
            self.builder.append_metadata({"target": targets})
        table = self.builder.build_table(self.row_counts.first_row_id, self._comm)
        if isinstance(table.columns, SparseRows) and table.columns.width > len(schema.features):
            subset = find_feature_subset(self.plan.feature_names, schema.feature_names)
            assert subset
            table.columns = subset.take(table.columns)
        return table

    def is_integer_id(self, name: str) -> bool:
        """Return whether column `name` is named like an id, and all of its numbers are integers."""
        if name not in self.plan.id_names:
            return False
        return ContentFlags.NUMBERS in self.flags[name] and ContentFlags.FRACTIONS not in self.flags[name]

    def has_large_numbers(self, name: str) -> bool:
        """Return whether column `name` has numbers so large that float64 may merge distinct integers."""
        return ContentFlags.LARGE_NUMBERS in self.flags[name]

    def read_filtered_chunks(self, names: list[str], as_text: bool = False) -> Iterator[tuple[Chunk, Array]]:
        """Yield this rank's kept rows of the columns `names` and those with a role, with their row ids.

        With `as_text`, the columns `names` are read as text. Each call starts a new pass and row filter.
        """
        roles = self.plan.roles
        text_names = self._text_names | {roles[role] for role in ID_ROLES if role in roles}
        if as_text:
            text_names.update(names)
        self._row_filter = RowFilter(
            roles, self.parser, self._missing_target_tokens, self.source.sampled_rows
        )
        chunks = self.source.read_chunks([*dict.fromkeys([*roles.values(), *names])], text_names)
        with Progress("Loading", len(self.source.local_rows), self._comm.is_master) as progress:
            for chunk, row_ids in map(self._row_filter.filter_chunk, chunks):
                progress.update(self._row_filter.nonblank_count)
                if chunk.row_count:
                    yield chunk, row_ids

    def _read_all_columns(self) -> None:
        """Discard any earlier results and read all columns, `plan.features_per_pass` features at a time."""
        feature_names = self._dense_feature_names
        features_per_pass = self.plan.features_per_pass
        self._read_first_pass(features_per_pass)
        first_pass_filter = self._row_filter
        may_have_blank_rows = first_pass_filter.nonblank_count < len(self.source.local_rows)
        if features_per_pass < len(feature_names) and may_have_blank_rows:
            self._read_first_pass(len(feature_names))  # Only all cells of a row show whether it is blank.
            return
        for start in range(features_per_pass, len(feature_names), features_per_pass):
            feature_slice = slice(start, start + features_per_pass)
            for chunk, _ in self.read_filtered_chunks(feature_names[feature_slice]):
                self._parse_features(chunk, self.column_stats[feature_slice])
        self._row_filter = first_pass_filter

    def _read_first_pass(self, feature_count: int) -> None:
        """Reset all results, and read the columns with a role and the first `feature_count` features."""
        plan = self.plan
        self.parser = CellParser(self.missing_values, self.source.find_day_first)
        self.column_stats = [
            ColumnStats(name, self.parser, name in self._text_names, name in plan.id_names)
            for name in self._dense_feature_names
        ]
        self.target_stats = {
            name: TargetStats(name, self.parser, self._objective) for name in self.target_names
        }
        row_capacity = self.source.row_capacity if self._stores_rows else 0
        self.builder = TableBuilder(
            plan.feature_names, plan.roles, row_capacity, self._entry_capacity, self.source.borrowed_columns
        )
        self.all_missing_features: list[Array] = []  # For each chunk, the sparse features without a value.
        self._target_chunks: list[Chunk] = []
        for chunk, row_ids in self.read_filtered_chunks(self._dense_feature_names[:feature_count]):
            target_cells = {name: stats.parse_chunk(chunk) for name, stats in self.target_stats.items()}
            metadata = read_metadata(chunk, plan.roles, self.parser)
            self._parse_features(chunk, self.column_stats[:feature_count])
            if self.sparse_subset and chunk.sparse_rows:
                sparse_rows = replace_sparse_sentinels(
                    self.sparse_subset.take(chunk.sparse_rows), self.parser
                )
                self.all_missing_features.append(find_all_missing_features(sparse_rows))
                if self._stores_rows and self.builder.sparse_buffer:
                    self.builder.sparse_buffer.append(sparse_rows)
            if self._stores_rows:
                self._target_chunks.append(Chunk(chunk.row_count, target_cells, chunk.format_location))
                self.builder.append_metadata(metadata | {"row_ids": row_ids})

    def _parse_features(self, chunk: Chunk, column_stats: list[ColumnStats]) -> None:
        """Parse and store the columns of `chunk` that `column_stats` track, in parallel."""

        def parse_slice(column_slice: slice) -> None:
            for stats in column_stats[column_slice]:
                values = stats.parse_chunk(chunk)
                if self._stores_rows:
                    self.builder.column_buffers[stats.name].append(values)

        self._pool.parallel_for(len(column_stats), parse_slice, chunk.row_count)

    def _revise_assumptions(self) -> bool:
        """Merge the ranks' statistics, and correct which columns are text and which targets are missing.

        Return whether anything changed, so that the table must be read again. This is collective.
        """
        target_name = self.target_names[0]
        target_stats = self.target_stats[target_name]
        local_flags = {stats.name: stats.flags for stats in self.column_stats}
        local_flags[target_name] = target_stats.flags
        local_results = (
            local_flags,
            target_stats.label_counts,
            self._row_filter.missing_target_counts,
            self._row_filter.has_numeric_target_cells,
        )
        rank_flags, rank_label_counts, rank_dropped_counts, rank_has_numeric_cells = zip(
            *self._comm.allgather(local_results), strict=True
        )
        self.flags: dict[str, ContentFlags] = {
            name: reduce(operator.or_, [flags[name] for flags in rank_flags]) for name in local_flags
        }
        self.label_counts = merge_token_counts(rank_label_counts, MAX_CLASS_COUNT)

        text_names = self._find_text_names(any(rank_has_numeric_cells))
        if text_names - self._text_names:
            self._text_names |= text_names
            return True
        if len(self.target_names) > 1:
            return False
        previous_tokens = self._missing_target_tokens
        self._missing_target_tokens = self._choose_missing_target_tokens(
            set().union(*rank_label_counts), set().union(*rank_dropped_counts)
        )
        return self._missing_target_tokens != previous_tokens

    def _find_text_names(self, has_numeric_target_cells: bool) -> set[str]:
        """Return the columns that must be read as text, since they mix kinds or floats would lose digits."""
        text_names = {name for name in self._dense_feature_names if needs_text_pass(self.flags[name])}
        text_names |= {
            name for name in self.plan.id_names if self.is_integer_id(name) and self.has_large_numbers(name)
        }
        target_name = self.target_names[0]
        may_have_large_labels = (
            self.has_large_numbers(target_name) and 0 < len(self.label_counts) <= MAX_CLASS_COUNT
        )
        if has_numeric_target_cells and (
            ContentFlags.TEXT in self.flags[target_name] or may_have_large_labels
        ):
            text_names.add(target_name)
        return text_names

    def _choose_missing_target_tokens(
        self, kept_tokens: set[str], dropped_tokens: Collection[str]
    ) -> frozenset[str]:
        """Return the tokens that denote a missing target, given those of the kept and the dropped rows."""
        numeric_tokens = self.missing_values.numeric_tokens
        if ContentFlags.TEXT in self.flags[self.target_names[0]]:
            if self._has_default_missing and "" in dropped_tokens and len(dropped_tokens) > 1:
                return frozenset([""])  # In a column with empty cells, `NA` is a class.
        elif not kept_tokens.isdisjoint(numeric_tokens) and self.label_counts.keys() - numeric_tokens:
            return numeric_tokens  # Among numbers, `None` is not a class.
        return self._missing_target_tokens
