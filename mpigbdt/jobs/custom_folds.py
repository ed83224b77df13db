"""The folds that a Python caller passes to `cv`: pairs of row indices, or a scikit-learn splitter."""

import hashlib
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.config import DataSettings
from mpigbdt.dataset.holdouts import TrainTestMasks
from mpigbdt.dataset.table import Table
from mpigbdt.errors import InputError
from mpigbdt.io.labels import RowCounts
from mpigbdt.parallel.communicator import Communicator

_MIN_FOLD_COUNT = 2
_DIGEST_LENGTH = 8


def count_input_rows(row_counts: RowCounts) -> int:
    """Return the number of rows of the input, including the blank and the dropped ones."""
    return row_counts.nonblank_count + len(row_counts.blank_row_positions)


def to_input_indices(row_ids: Array, row_counts: RowCounts) -> Array:
    """Convert `row_ids` to indices among all input rows, of which the blank ones have no id."""
    return row_ids + np.searchsorted(row_counts.blank_row_positions, row_ids, "right")


def parse_fold_count(folds: Any) -> int | None:
    """Return `folds` if it is a valid count, or None for index pairs or a splitter. Reject anything else."""
    if isinstance(folds, int | np.integer):
        if folds >= _MIN_FOLD_COUNT:
            return int(folds)
    elif not isinstance(folds, str | bytes) and (hasattr(folds, "split") or isinstance(folds, Iterable)):
        return None
    raise InputError(
        f"folds should be an integer of at least {_MIN_FOLD_COUNT}, a list of (train_indices, test_indices), "
        f"or a scikit-learn splitter, not {reprlib.repr(folds)}"
    )


class CustomFolds:
    """Validated folds over the input rows, which are equal on all ranks.

    Attributes:
        digest: A hash of the folds, without which a checkpoint could be resumed with other folds.
    """

    def __init__(
        self, folds: Any, table: Table, data: DataSettings, row_counts: RowCounts, comm: Communicator
    ) -> None:
        """Read the index pairs of `folds`, for the training `table` of all ranks. This is collective."""
        self._row_counts = row_counts
        self._row_count = count_input_rows(row_counts)
        input_indices = comm.allgatherv(to_input_indices(table.row_ids, row_counts))[0]
        if hasattr(folds, "split"):
            # Only the master splits, since a splitter without a seed would differ between ranks.
            target, groups = self._gather_split_arguments(table, data, input_indices, comm)
            pairs = _call_splitter(folds, target, groups) if comm.is_master else []
            self._packed_masks = comm.broadcast(self._pack_pairs(pairs, input_indices))
        else:
            self._packed_masks = self._pack_pairs(folds, input_indices)
        if not self._packed_masks:
            raise InputError("folds is empty; expected at least one pair (train_indices, test_indices)")
        self.digest = hashlib.sha256(np.array(self._packed_masks).data).hexdigest()[:_DIGEST_LENGTH]
        if len(set(comm.allgather(self.digest))) > 1:
            raise InputError(
                "folds differs between ranks: give all the same indices, which count the rows of all ranks"
            )

    def __len__(self) -> int:
        return len(self._packed_masks)

    def iter_masks(self, table: Table) -> Iterator[TrainTestMasks]:
        """Yield each fold's training and test masks over the rows of `table`."""
        input_indices = to_input_indices(table.row_ids, self._row_counts)
        for packed_masks in self._packed_masks:
            train_mask, test_mask = np.unpackbits(packed_masks, axis=1).view(bool)
            yield train_mask[input_indices], test_mask[input_indices]

    def _gather_split_arguments(
        self, table: Table, data: DataSettings, input_indices: Array, comm: Communicator
    ) -> tuple[Array, Array | None]:
        """Return the target and any `data.split_by` or `data.group` of every input row. This is collective.

        A dropped row gets the values of the first kept row.
        """

        def gather_column(local_values: Array) -> Array:
            values = np.concatenate(comm.allgather(local_values))
            column = np.repeat(values[[input_indices.argmin()]], self._row_count, axis=0)
            column[input_indices] = values
            return column

        groups = table.labels.group if data.split_by is None else table.split_by
        return gather_column(table.labels.target), None if groups is None else gather_column(groups)

    def _pack_pairs(self, pairs: Iterable[Any], kept_indices: Array) -> list[Array]:
        """Validate `pairs`, and return the bitmaps [2, bytes] of each fold's training and test rows.

        `kept_indices` are the input rows that the reader has not dropped.
        """
        packed_masks = []
        is_tested = np.zeros(self._row_count, bool)
        for fold_index, pair in enumerate(pairs):
            location = f"folds[{fold_index}]"
            if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
                raise InputError(
                    f"{location} should be a pair (train_indices, test_indices), not {reprlib.repr(pair)}"
                )
            train_mask = self._to_mask(pair[0], kept_indices, f"the training indices of {location}")
            test_mask = self._to_mask(pair[1], kept_indices, f"the test indices of {location}")
            for other_mask, other_name in (
                (train_mask, "its training indices"),
                (is_tested, "the test indices of an earlier fold"),
            ):
                if (is_shared := test_mask & other_mask).any():
                    raise InputError(
                        f"the test indices of {location} overlap {other_name}, as in row "
                        f"{is_shared.argmax()}: a row may be tested once, by a fold that does not train on it"
                    )
            is_tested |= test_mask
            packed_masks.append(np.packbits([train_mask, test_mask], axis=1))
        return packed_masks

    def _to_mask(self, values: Any, kept_indices: Array, description: str) -> Array:
        """Validate the row indices `values`, and return their mask [input rows]."""
        indices = np.asarray(values)
        if not indices.size:
            raise InputError(f"{description} are empty; expected at least one row")
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise InputError(
                f"{description} should be a vector of integers, "
                f"but have the shape {indices.shape} and the type {indices.dtype}"
            )
        if (is_invalid := (indices < 0) | (indices >= self._row_count)).any():
            raise InputError(
                f"{description} are out of range: they include {indices[is_invalid.argmax()]}, "
                f"but data.train has the rows 0 to {self._row_count - 1}"
            )
        counts = np.bincount(indices.astype(np.intp), minlength=self._row_count)
        if counts.max() > 1:
            raise InputError(f"{description} repeat the row {counts.argmax()}; list each row once")
        if not counts[kept_indices].any():
            raise InputError(f"{description} have no row with a target and a weight other than 0")
        return counts > 0


def _call_splitter(splitter: Any, target: Array, groups: Array | None) -> Iterator[Any]:
    """Yield the index pairs of a scikit-learn `splitter`. Its `ValueError` becomes an `InputError`."""
    try:
        yield from splitter.split(np.zeros((len(target), 1)), target, groups)
    except ValueError as error:
        hint = " Its groups are those of data.split_by." if groups is None and "groups" in str(error) else ""
        raise InputError(f"folds: {type(splitter).__name__} cannot split the rows: {error}{hint}") from None
