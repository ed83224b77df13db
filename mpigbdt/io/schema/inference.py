"""Infers the schema of a scanned training table: the kind of each feature, and the targets' classes."""

import operator
import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import chain, islice

import numpy as np

from mpigbdt.config import DataSettings
from mpigbdt.dataset.numbered_names import NumberedNames, exclude_names
from mpigbdt.dataset.schema import Feature, FeatureKind, NumberedFeatures, Schema
from mpigbdt.errors import InputError
from mpigbdt.io.cells.categories import sort_categories
from mpigbdt.io.cells.chunk import TextCells
from mpigbdt.io.cells.tokens import BOOLEAN_VALUES, format_number_token, normalize_number_token, quote_token
from mpigbdt.io.hashes import count_distinct, hash_tokens
from mpigbdt.io.schema.kinds import (
    MAX_CATEGORY_COUNT,
    ColumnStats,
    ContentFlags,
    infer_intended_kind,
    merge_token_counts,
)
from mpigbdt.io.schema.scan import TableScan
from mpigbdt.io.schema.targets import (
    count_classes,
    find_classes,
    find_positive_index,
    infer_multi_target_classes,
)
from mpigbdt.io.table_builder import ColumnBuffer
from mpigbdt.objectives.registry import CUSTOM_OBJECTIVE_NAME, choose_objective, get_default_objective
from mpigbdt.parallel.communicator import Communicator

_MIN_UNIQUE_COUNT = 10  # Fewer distinct values than this are categories even if none repeats.
_MAX_LABELS_PER_ROW = 0.75  # A text target with this many distinct labels per row has no classes.
_MAX_REPORTED_EXCLUSIONS = 5
_INTEGER_PREFIX = re.compile(r"[-+]?\d{1,400}(?=(\.0*)?$)", re.ASCII)  # It omits a trailing `.0`.

_NO_VALUES_REASON = "no values"
_UNIQUE_TEXT_REASON = "text that is unique in every row"
_ID_REASON = "integers named like an id, and unique or too many for categories; see data.numeric"


class SchemaInference:
    """The schema of a scanned table. Constructing it is collective, and gives all ranks the same results.

    It also replaces the provisional category codes in the scan's buffers by the final ones.
    """

    def __init__(
        self, scan: TableScan, data: DataSettings, objective: str | None, comm: Communicator
    ) -> None:
        """If `objective` is None, it is chosen from the targets."""
        self._scan = scan
        self._source = scan.source
        self._plan = scan.plan
        self._data = data
        self._comm = comm
        self.exclusion_reasons = dict(scan.plan.exclusion_reasons)  # Why each excluded column is no feature.
        self.id_names: list[str] = []  # The features that are categorical because of their names.

        classes: tuple[str, ...] = ()
        target_classes: tuple[tuple[str, ...], ...] = ()
        positive_index = 1
        if len(scan.target_names) == 1:
            self.objective, classes, positive_index = self._infer_single_target(objective)
        else:
            self.objective, target_classes = infer_multi_target_classes(
                scan.target_stats, scan.missing_values, objective, data, comm
            )
            if not target_classes:
                self._reject_total_rows()
        features = self._infer_features()
        label_names = scan.target_names if classes or target_classes else []
        scan.parser.check_currencies(self._source.name, comm, label_names)
        column_names = self._source.names
        self.schema = Schema(
            features,
            column_names if isinstance(column_names, NumberedNames) else tuple(column_names),
            self._plan.model_roles,
            classes,
            positive_index,
            None if data.missing is None else tuple(data.missing),
            self._gather_date_orders(features),
            target_classes,
        )

    def _infer_single_target(self, objective: str | None) -> tuple[str, tuple[str, ...], int]:
        """Return the objective, the only target's classes (none if numeric), and the positive one's index."""
        name = self._scan.target_names[0]
        label_counts = self._scan.label_counts
        location = f"column {name!r} of {self._source.name}"
        if ContentFlags.TEXT in self._scan.flags[name] and len(label_counts) > 2:
            is_categorical = infer_intended_kind(label_counts) == "categorical"
            self._reject_invalid_tokens(name, "categorical" if is_categorical else "numeric")
            if len(label_counts) >= max(
                _MAX_LABELS_PER_ROW * self._scan.row_counts.kept_count, _MIN_UNIQUE_COUNT
            ):
                raise InputError(
                    f"{location} is text that differs in nearly every row, such as "
                    f"{quote_token(min(label_counts))}, so it has no classes; check data.target and "
                    f"data.delimiter: {self._source.format_description()}"
                )
        if objective is None:
            objective = self._choose_objective(name, location)
        has_function_classes = objective == CUSTOM_OBJECTIVE_NAME and self._has_label_target(name)
        class_objective = get_default_objective("multiclass") if has_function_classes else objective
        classes = find_classes(list(label_counts), class_objective, location)
        if not classes:
            self._reject_total_rows()
            self._reject_merged_integers(name)
        return objective, classes, find_positive_index(self._data.positive, classes, location)

    def _has_label_target(self, target_name: str) -> bool:
        """Return whether an objective function gets classes: for text, or over two numeric categories."""
        plan = self._plan
        is_categorical = target_name in plan.categorical_names | plan.declared_categorical_names
        return ContentFlags.TEXT in self._scan.flags[target_name] or (
            is_categorical and count_classes(list(self._scan.label_counts)) > 2
        )

    def _choose_objective(self, target_name: str, location: str) -> str:
        """Return the default objective for the only target, which `location` identifies in messages."""
        plan = self._plan
        flags = self._scan.flags[target_name]
        labels = list(self._scan.label_counts)
        has_exposure = "exposure" in plan.roles
        if has_exposure and ContentFlags.NEGATIVES in flags:
            raise InputError(
                f"data.exposure needs targets of 0 or more, but {location} has negative ones; "
                f"data.exposure is {plan.roles['exposure']!r}"
            )
        is_categorical = target_name in plan.categorical_names or (
            target_name in plan.declared_categorical_names and not has_exposure
        )
        return choose_objective(
            distinct_count=count_classes(labels),
            is_text=ContentFlags.TEXT in flags or is_categorical or labels == ["None"],
            is_integer=ContentFlags.FRACTIONS not in flags,
            has_exposure=has_exposure,
        )

    def _reject_total_rows(self) -> None:
        """Raise `InputError` if the source is checked for total rows, and the first target has one."""
        if self._source.checks_totals:
            self._scan.target_stats[self._scan.target_names[0]].total_detector.reject_total_rows(self._comm)

    def _gather_date_orders(self, features: Sequence[Feature]) -> dict[str, bool]:
        """Return whether the day comes first, for each date feature in which that mattered on any rank."""
        day_first_by_column = reduce(
            operator.or_, self._comm.allgather(self._scan.parser.day_first_by_column)
        )
        if self._scan.sparse_subset:
            return {}
        date_names = {feature.name for feature in features if feature.kind == "datetime"}
        return {name: day_first_by_column[name] for name in sorted(day_first_by_column) if name in date_names}

    def _infer_features(self) -> Sequence[Feature]:
        """Return the features, and record the excluded columns. Raise `InputError` if none remains."""
        features = self._infer_sparse_features() if self._scan.sparse_subset else self._infer_dense_features()
        if not features:
            exclusions = islice(self.exclusion_reasons.items(), _MAX_REPORTED_EXCLUSIONS)
            details = "".join(f"; {name!r} is left out: {reason}" for name, reason in exclusions)
            raise InputError(
                f"{self._source.format_description()} has no column to use as a feature{details}"
            )
        return features

    def _infer_sparse_features(self) -> Sequence[Feature]:
        """Return a numeric feature for each sparse column that has a value or that a setting requires."""
        plan = self._plan
        chunk_indices = self._scan.all_missing_features
        local_indices = [reduce(np.intersect1d, chunk_indices)] if chunk_indices else []
        empty_indices = reduce(np.intersect1d, chain(*self._comm.allgather(local_indices)))
        empty_names = [plan.feature_names[index] for index in empty_indices.tolist()]
        excluded_names = exclude_names(empty_names, plan.numeric_names | plan.constrained_names)
        self.exclusion_reasons |= dict.fromkeys(excluded_names, _NO_VALUES_REASON)
        names = exclude_names(plan.feature_names, self.exclusion_reasons)
        return NumberedFeatures(names) if isinstance(names, NumberedNames) else tuple(map(Feature, names))

    def _infer_dense_features(self) -> Sequence[Feature]:
        """Return a feature for each usable dense column, and release the buffers of the others."""
        features = []
        for stats in self._scan.column_stats:
            match self._infer_feature(stats):
                case Feature() as feature:
                    features.append(feature)
                case reason if stats.name in self._plan.constrained_names:
                    raise InputError(
                        f"model.monotone or model.interactions names {stats.name!r}, "
                        f"which is left out: {reason}"
                    )
                case reason:
                    self.exclusion_reasons[stats.name] = reason
                    del self._scan.builder.column_buffers[stats.name]
        return tuple(features)

    def _infer_feature(self, stats: ColumnStats) -> Feature | str:
        """Return the feature for the column of `stats`, or else the reason why it is excluded."""
        name = stats.name
        flags = self._scan.flags[name]
        if levels := self._plan.ordinal_levels.get(name):
            codes = {level: code for code, level in enumerate(levels)}
            stats.recode_in_place(self._scan.builder.column_buffers[name].finish(), codes)
            return Feature(name, "ordinal", levels)
        if ContentFlags.TEXT in flags:
            return self._infer_text_feature(stats)
        if ContentFlags.DATES in flags:
            return Feature(name, "datetime")
        if self._scan.is_integer_id(name):
            return self._infer_id_feature(stats)
        self._reject_merged_integers(name)
        is_required = name in self._plan.numeric_names or name in self._plan.constrained_names
        return Feature(name) if ContentFlags.NUMBERS in flags or is_required else _NO_VALUES_REASON

    def _infer_id_feature(self, stats: ColumnStats) -> Feature | str:
        """Encode a column of integer ids and return its categorical feature, or else why it is excluded."""
        local_ids = stats.distinct_ids[: MAX_CATEGORY_COUNT + 1]
        rank_ids, rank_row_counts = zip(*self._comm.allgather((local_ids, stats.id_row_count)), strict=True)
        ids = np.unique(np.concatenate(rank_ids))
        if len(ids) > MAX_CATEGORY_COUNT or sum(rank_row_counts) == len(ids) >= _MIN_UNIQUE_COUNT:
            return _ID_REASON
        buffers = self._scan.builder.column_buffers
        values = buffers[stats.name].finish()
        buffers[stats.name] = ColumnBuffer(len(values))
        buffers[stats.name].append(np.where(np.isnan(values), np.nan, ids.searchsorted(values)))
        self.id_names.append(stats.name)
        return Feature(stats.name, "categorical", tuple(map(format_number_token, ids)))

    def _infer_text_feature(self, stats: ColumnStats) -> Feature | str:
        """Recode a text column and return its categorical feature, or else why it is excluded."""
        name = stats.name
        plan = self._plan
        token_counts = merge_token_counts(self._comm.allgather(stats.token_counts), MAX_CATEGORY_COUNT)
        if not token_counts:
            return _NO_VALUES_REASON
        if name in plan.id_names and all(map(_INTEGER_PREFIX.match, token_counts)):
            if len(token_counts) > MAX_CATEGORY_COUNT or self._is_unique_in_every_row(stats, token_counts):
                return _ID_REASON
            self.id_names.append(name)
        elif name not in plan.declared_categorical_names:
            kind = "numeric" if name in plan.numeric_names else infer_intended_kind(token_counts)
            self._reject_invalid_tokens(name, kind)
        if name not in plan.categorical_names and self._is_unique_in_every_row(stats, token_counts):
            return _UNIQUE_TEXT_REASON
        tokens = list(token_counts)
        local_missing_tokens = stats.provisional_codes.keys() - stats.token_counts.keys()
        missing_tokens = set().union(*self._comm.allgather(local_missing_tokens))
        has_blanks = "" in missing_tokens or ContentFlags.BLANKS in self._scan.flags[name]
        if has_blanks and self._data.missing is None and not all(map(normalize_number_token, tokens)):
            tokens += sorted(missing_tokens - {""})  # Next to empty cells, `NA` and `None` are categories.
        if len(tokens) > MAX_CATEGORY_COUNT:
            raise InputError(
                f"{self._source.name}: column {name!r} has more than {MAX_CATEGORY_COUNT:,} categories, "
                "which is the limit; list it in data.ignore, or merge its rare categories"
            )
        categories, codes = sort_categories(tokens)
        if all(category.lower() in BOOLEAN_VALUES for category in categories):
            categories = tuple(category.title() for category in categories)  # A typed file gives this form.
        stats.recode_in_place(self._scan.builder.column_buffers[name].finish(), codes)
        return Feature(name, "categorical", categories)

    def _is_unique_in_every_row(self, stats: ColumnStats, token_counts: Counter[str]) -> bool:
        """Return whether a column with these global `token_counts` has many tokens, none of which repeats."""
        if len(token_counts) <= MAX_CATEGORY_COUNT:
            return token_counts.total() == len(token_counts) >= _MIN_UNIQUE_COUNT
        has_local_duplicates = (
            stats.has_duplicates_in_chunk or max(stats.token_counts.values(), default=0) > 1
        )
        if any(self._comm.allgather(has_local_duplicates)):
            return False
        hashes = stats.compute_token_hashes()
        return count_distinct(hashes, self._comm) == self._comm.allreduce_sum(len(hashes))

    def _reject_invalid_tokens(self, name: str, kind: FeatureKind) -> None:
        """Read column `name` again, and raise `InputError` for its first cell that is not of this `kind`."""
        if kind == "categorical" or name in self._plan.categorical_names:
            return
        parser = self._scan.parser
        parse_column = parser.parse_numbers if kind == "numeric" else parser.parse_dates
        with self._comm.propagate_errors():
            for chunk, _ in self._scan.read_filtered_chunks([name]):
                parse_column(chunk, name, "; if the column holds categories, list it in data.categorical")

    def _reject_merged_integers(self, name: str) -> None:
        """Raise `InputError` if distinct integers in the numeric column `name` round to the same float64."""
        if not self._scan.has_large_numbers(name) or name in self._plan.numeric_names:
            return
        exact_hashes = [hash_tokens([])]
        rounded_hashes = [hash_tokens([])]
        for chunk, _ in self._scan.read_filtered_chunks([name], as_text=True):
            cells = chunk.cells[name]
            if isinstance(cells, TextCells):
                integer_tokens = [match[0] for match in map(_INTEGER_PREFIX.match, cells.tokens) if match]
                exact_hashes.append(hash_tokens([str(int(token)) for token in integer_tokens]))
                rounded_hashes.append(hash_tokens([str(float(token) + 0.0) for token in integer_tokens]))
        exact_count = count_distinct(np.concatenate(exact_hashes), self._comm)
        rounded_count = count_distinct(np.concatenate(rounded_hashes), self._comm)
        if rounded_count < exact_count:
            raise InputError(
                f"{self._source.name}: column {name!r} has integers too large for 64-bit floats, so that "
                f"{exact_count:,} values would become {rounded_count:,}; subtract a constant, or list the "
                "column in data.categorical, or in data.numeric to round them"
            )
