"""Chooses the rows on which each stage of a job trains and is scored."""

from dataclasses import replace

import numpy as np

from mpigbdt.dataset.binned import BinnedDataset
from mpigbdt.dataset.holdouts import RowSubset, count_rarest_outcome, make_holdouts, sample_rows
from mpigbdt.errors import InputError
from mpigbdt.model.model import Model
from mpigbdt.selection import defaults

_MAX_FOLD_COUNT = round(1 / defaults.HOLDOUT_FRACTION)
# The search on a smaller table holds out each fifth of its rows in turn.
_MIN_ROWS_FOR_ONE_SEARCH_FOLD = 1_000
# The same limit for a calibrated model, whose coverage would otherwise be off by a percentage point or more.
_MIN_ROWS_FOR_ONE_CALIBRATION_FOLD = 10_000
_MIN_ROWS_FOR_ONE_TRIAL_FOLD = 20_000
_MIN_ROWS_TO_CALIBRATE = 10

# From this size, a refit doubles the time to recover under 1% of loss. A small holdout replaces it.
_MIN_ROWS_WITHOUT_REFIT = 200_000
_MIN_OUTCOMES_WITHOUT_REFIT = 2_000  # With fewer, the small holdout has under 100 to choose the rounds by.
_HOLDOUT_FRACTION_WITHOUT_REFIT = 0.05


class RowSplitter:
    """Splits the rows of one dataset, by the seed of a model. Its methods are collective."""

    def __init__(self, dataset: BinnedDataset, valid_fraction: float | None) -> None:
        """Split the training table of `dataset`. `valid_fraction` is `data.valid_fraction`."""
        self._table = dataset.tables[0]
        self._has_valid_table = len(dataset.tables) > 1
        self._comm = dataset.layout.comm
        self._valid_fraction = valid_fraction

    def split_validation_rows(self, model: Model, rows: RowSubset) -> RowSubset | None:
        """Return `rows` with the validation rows of `data.valid` or `data.valid_fraction`, or else None."""
        if not self._valid_fraction:
            return rows if self._has_valid_table else None
        subsets = self._split_holdouts(model, rows, self._valid_fraction, 1)
        if not subsets:
            raise InputError(
                f"data.valid_fraction: {self._valid_fraction} holds out no row, because the table has too "
                "few rows or groups; expected at least one validation row"
            )
        return subsets[0]

    def split_small_holdout(self, model: Model, rows: RowSubset) -> RowSubset | None:
        """Return `rows` with validation rows so few that no refit is needed, or None if one is.

        With `data.time`, the holdout would be the latest rows, which a model needs most. Large groups
        could make it unrepresentative, or much larger than its nominal fraction.
        """
        row_count = self._count_train_rows(rows)
        if row_count < _MIN_ROWS_WITHOUT_REFIT or self._table.time is not None:
            return None
        if "split_by" in model.schema.roles:
            return None
        if self._count_outcomes(model, rows) < _MIN_OUTCOMES_WITHOUT_REFIT:
            return None
        return next(iter(self._split_holdouts(model, rows, _HOLDOUT_FRACTION_WITHOUT_REFIT, 1)), None)

    def split_trial_folds(self, model: Model, rows: RowSubset) -> list[RowSubset]:
        """Return the folds that trials may use, in order. Those of a large table are samples."""
        if validated_rows := self.split_validation_rows(model, rows):
            folds = [validated_rows]
        else:
            folds = self._split_folds(model, rows, _MIN_ROWS_FOR_ONE_TRIAL_FOLD)
        row_count = self._count_train_rows(rows)
        fraction = defaults.count_trial_rows(row_count) / row_count
        return folds if fraction == 1 else [self._sample_fold(model, fold, fraction) for fold in folds]

    def split_search_folds(self, model: Model, rows: RowSubset) -> list[RowSubset]:
        """Return the folds on which a job without validation rows searches for the number of rounds."""
        if model.settings.calibrate:
            return self._split_folds(model, rows, _MIN_ROWS_FOR_ONE_CALIBRATION_FOLD)
        return self._split_folds(model, rows, _MIN_ROWS_FOR_ONE_SEARCH_FOLD)

    def split_calibration_folds(self, model: Model, rows: RowSubset) -> list[RowSubset]:
        """Return the folds that calibrate a table that is too small for the search."""
        return self._split_folds(model, rows, _MIN_ROWS_FOR_ONE_CALIBRATION_FOLD, _MIN_ROWS_TO_CALIBRATE)

    def _count_train_rows(self, rows: RowSubset) -> int:
        """Return the number of training rows of `rows` on all ranks."""
        return self._comm.allreduce_sum(rows.train.sum())

    def _count_outcomes(self, model: Model, rows: RowSubset) -> int:
        """Return the minimum of the query count and each target's `count_rarest_outcome` in `rows.train`."""
        table = self._table.select_metadata(rows.train)
        counts = [
            count_rarest_outcome(replace(table, labels=labels), objective.schema, self._comm)
            for objective, labels in model.objective.pair_parts_with_labels(table.labels, self._comm)
        ]
        if table.labels.group is not None:  # No query spans two ranks.
            counts.append(self._comm.allreduce_sum(len(np.unique(table.labels.group))))
        return min(counts)

    def _sample_fold(self, model: Model, fold: RowSubset, fraction: float) -> RowSubset:
        """Return `fraction` of the training rows of `fold`, and of its holdout unless that is a table."""
        train, valid = (
            mask
            if mask is None
            else sample_rows(self._table, mask, fraction, model.schema, model.settings.seed, self._comm)
            for mask in (fold.train, fold.valid)
        )
        assert train is not None
        return replace(fold, train=train, valid=valid)

    def _split_holdouts(
        self, model: Model, rows: RowSubset, fraction: float, max_count: int
    ) -> list[RowSubset]:
        """Return up to `max_count` splits of `rows`, each holding out a different `fraction` of them."""
        return make_holdouts(
            self._table, rows.train, fraction, max_count, model.schema, model.settings.seed, self._comm
        )

    def _split_folds(
        self,
        model: Model,
        rows: RowSubset,
        min_rows_for_one_fold: int,
        min_row_count: int = defaults.MIN_ROWS_TO_HOLD_OUT,
    ) -> list[RowSubset]:
        """Return no fold below `min_row_count` rows, five below `min_rows_for_one_fold`, and else one."""
        row_count = self._count_train_rows(rows)
        if row_count < min_row_count:
            return []
        max_count = _MAX_FOLD_COUNT if row_count < min_rows_for_one_fold else 1
        folds = self._split_holdouts(model, rows, defaults.HOLDOUT_FRACTION, max_count)
        return [replace(fold, valid_name="holdout") for fold in folds]
