"""Infers whether a target is numeric or a class label, its classes, and the objective that suits it."""

import operator
from collections import Counter
from collections.abc import Mapping
from functools import reduce

import numpy as np

from mpigbdt.config import DataSettings
from mpigbdt.errors import InputError
from mpigbdt.io.cells.categories import CategoryIndex, sort_categories
from mpigbdt.io.cells.chunk import Cells, Chunk, NumericCells
from mpigbdt.io.cells.parser import CellParser
from mpigbdt.io.cells.tokens import MissingValues, format_number_token, parse_number
from mpigbdt.io.labels import validate_target
from mpigbdt.io.schema.kinds import ContentFlags, classify_numbers, merge_token_counts
from mpigbdt.io.totals import TotalRowDetector
from mpigbdt.messages import format_name_list
from mpigbdt.objectives.registry import CUSTOM_OBJECTIVE_NAME, OBJECTIVES, choose_objective
from mpigbdt.parallel.communicator import Communicator

MAX_CLASS_COUNT = 1_000
# A target with only one of these labels gets both classes of the first pair that has it.
_STANDARD_CLASS_PAIRS = [("0", "1"), ("-1", "1"), ("False", "True"), ("false", "true")]


def may_have_classes(objective: str | None) -> bool:
    """Return whether `objective` is a classifier, a function, or None because it is not chosen yet."""
    return objective is None or objective == CUSTOM_OBJECTIVE_NAME or OBJECTIVES[objective].is_classifier()


class TargetStats:
    """Counts this rank's labels of one target column, and validates the values that are numbers."""

    def __init__(self, name: str, parser: CellParser, objective: str | None) -> None:
        """`objective` is None if it is not chosen yet."""
        self.label_counts: Counter[str] = Counter()  # It stops growing beyond MAX_CLASS_COUNT.
        self.flags = ContentFlags.NONE
        self.total_detector = TotalRowDetector(name)
        self._name = name
        self._parser = parser
        self._objective = objective

    def parse_chunk(self, chunk: Chunk) -> Cells:
        """Update the statistics, and return the target cells in a form that is cheap to store.

        They are converted to targets later, when the classes are known.
        """
        name = self._name
        cells = chunk.cells[name]
        is_numeric = not may_have_classes(self._objective)
        if not is_numeric and len(self.label_counts) <= MAX_CLASS_COUNT:
            self._count_labels(cells)
        parse_column = self._parser.parse_numbers if is_numeric else self._parser.try_parse_numbers
        values = parse_column(chunk, name)
        if isinstance(values, str):
            self.flags |= ContentFlags.TEXT
            return cells
        self.flags |= classify_numbers(values, is_detailed=True)
        targets = validate_target(chunk, name, values, self._objective)
        self.total_detector.add_chunk(chunk, np.nan_to_num(targets, nan=1))
        if is_numeric or len(self.label_counts) > MAX_CLASS_COUNT or isinstance(cells, NumericCells):
            return NumericCells(values.copy())
        return cells

    def _count_labels(self, cells: Cells) -> None:
        """Add the tokens of `cells` to `label_counts`. Numbers beyond the class limit are not formatted."""
        if isinstance(cells, NumericCells) and not cells.is_datetime:
            distinct_values, counts = np.unique(cells.values, return_counts=True)
            labels = list(map(format_number_token, distinct_values[: MAX_CLASS_COUNT + 1]))
        else:
            text_cells = cells.to_text()
            labels = text_cells.tokens
            counts = np.bincount(text_cells.codes)
        for label, count in zip(labels, counts.tolist(), strict=False):
            self.label_counts[label] += count


def find_classes(labels: list[str], objective: str, location: str) -> tuple[str, ...]:
    """Return the sorted classes of a target with the distinct `labels`, or () unless `objective` classifies.

    `location` identifies the target column in error messages.
    """
    if not OBJECTIVES[objective].is_classifier():
        return ()
    classes, _ = sort_categories(labels)
    if len(classes) > MAX_CLASS_COUNT:
        raise InputError(
            f"{location} has more than {MAX_CLASS_COUNT:,} labels, which is the limit for classes"
        )
    if len(classes) == 1:
        classes = next((pair for pair in _STANDARD_CLASS_PAIRS if classes[0] in pair), classes)
    if len(classes) == 1:
        raise InputError(f"{location} has only the label {classes[0]!r}, but {objective} needs at least two")
    if not OBJECTIVES[objective].is_valid_class_count(len(classes)):
        raise InputError(
            f"{objective} needs two labels, but {location} has {format_name_list(classes)}; "
            "softmax accepts more, and data.missing lists those that denote a missing value"
        )
    return classes


def infer_multi_target_classes(
    target_stats: Mapping[str, TargetStats],
    missing_values: MissingValues,
    objective: str | None,
    data: DataSettings,
    comm: Communicator,
) -> tuple[str, tuple[tuple[str, ...], ...]]:
    """Return the objective of several targets, and the (negative, positive) classes of each target.

    The objective is chosen if it is None. Numeric targets have no classes. This is collective.
    """
    labels_by_target = {}
    all_flags = ContentFlags.NONE
    for name, stats in target_stats.items():
        rank_counts, rank_flags = zip(*comm.allgather((stats.label_counts, stats.flags)), strict=True)
        flags = reduce(operator.or_, rank_flags)
        if not flags & (ContentFlags.NUMBERS | ContentFlags.TEXT):
            raise InputError(f"data.target: column {name!r} has no values")
        all_flags |= flags
        missing_tokens = (
            missing_values.text_tokens if ContentFlags.TEXT in flags else missing_values.numeric_tokens
        )
        labels_by_target[name] = [
            label
            for label in merge_token_counts(rank_counts, MAX_CLASS_COUNT)
            if label not in missing_tokens and parse_number(label, None) not in missing_values.sentinel_values
        ]
    if objective is None:
        # A target with two distinct numbers is numeric too if another target has more.
        objective = choose_objective(
            distinct_count=max(map(count_classes, labels_by_target.values())),
            is_text=ContentFlags.TEXT in all_flags,
            is_integer=ContentFlags.FRACTIONS not in all_flags,
            has_exposure=data.exposure is not None,
        )
    if OBJECTIVES[objective].task == "multiclass":
        multiclass_names = [name for name, labels in labels_by_target.items() if count_classes(labels) > 2]
        name = (multiclass_names or list(labels_by_target))[0]
        raise InputError(
            f"several targets must all be numbers, or all have two labels. Some are text, and {name!r} "
            f"has the values {format_name_list(sorted(labels_by_target[name]))}: train a model for each kind"
        )
    class_pairs = []
    for name, labels in labels_by_target.items():
        location = f"column {name!r}"
        classes = find_classes(labels, objective, location)
        positive_index = find_positive_index(data.positive, classes, location)
        if classes:
            class_pairs.append(classes if positive_index else classes[::-1])
    return objective, tuple(class_pairs)


def count_classes(labels: list[str]) -> int:
    """Return the number of classes that the distinct `labels` denote. `1` and `1.0` are one class."""
    return len(sort_categories(labels)[0])


def find_positive_index(positive_label: str | None, classes: tuple[str, ...], location: str) -> int:
    """Return the index of `positive_label` (`data.positive`) among two `classes`, or 1 if it is None.

    `location` identifies the target column in error messages.
    """
    if positive_label is None:
        return 1
    if not classes:
        raise InputError(
            f"data.positive is {positive_label!r}, which must be one of two labels, but {location} is numeric"
        )
    matching_codes = CategoryIndex(classes).find_codes(positive_label.strip())
    if len(classes) > 2 or len(matching_codes) != 1:
        raise InputError(
            f"data.positive is {positive_label!r}, which is not one of two labels: "
            f"{location} has {format_name_list(classes)}"
        )
    return matching_codes[0]
