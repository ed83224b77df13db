"""Chooses holdouts and folds. They depend on the seed and the row ids, and never on the rank count.

Rows are held out in units. A unit is a single row, or all rows that share a query or a `split_by` value.
Duplicate rows also share a unit, because the reader gives them one `split_by` value.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from mpigbdt.compiled.hashing import derive_key, draw_uniforms
from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import Table
from mpigbdt.errors import InputError
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.ordering import GroupBy

type TrainTestMasks = tuple[Array, Array]  # Boolean arrays over this rank's rows.

_RANDOM_STREAM = -4  # It separates these draws from the samples, whose keys derive from the round.
_SAMPLE_STREAM = -7
_MAX_INT64 = np.iinfo(np.int64).max
_SORT_KEY_BITS = 62
_MAX_TIME_HOLDOUTS = 3


@dataclass(frozen=True)
class RowSubset:
    """The rows of a fit, as masks over this rank's slice of the training table."""

    train: Array
    valid: Array | None = None  # None selects the dataset's validation table, if it has one.
    valid_name: str = "valid"  # The key of the validation metrics in the model's history.


def make_holdouts(
    table: Table,
    row_mask: Array,
    fraction: float,
    max_count: int,
    schema: Schema,
    seed: int,
    comm: Communicator,
) -> list[RowSubset]:
    """Return up to `max_count` disjoint holdouts, each of about `fraction` of the rows in `row_mask`.

    The list is empty if the table is too small to divide. This is collective.
    """
    subsets = []
    candidates = table.select_metadata(row_mask)
    for candidate_train, candidate_valid in _iter_holdout_masks(
        candidates, fraction, max_count, schema, seed, comm
    ):
        if _count_true(candidate_valid, comm):
            train, valid = np.zeros((2, len(table)), bool)
            train[row_mask] = candidate_train
            valid[row_mask] = candidate_valid
            subsets.append(RowSubset(train, valid))
    return subsets


def sample_rows(
    table: Table, row_mask: Array, fraction: float, schema: Schema, seed: int, comm: Communicator
) -> Array:
    """Return the mask of about `fraction` of the rows in `row_mask`. This is collective.

    The sample is stratified by class and has whole queries, but draws from all groups and times.
    """
    ungrouped_table = replace(table, split_by=None, time=None)
    sample_seed = derive_key(seed, _SAMPLE_STREAM)
    splits = make_holdouts(ungrouped_table, row_mask, 1 - fraction, 1, schema, sample_seed, comm)
    return splits[0].train if splits and _count_true(splits[0].train, comm) else row_mask


def assign_blocks(table: Table, block_count: int, comm: Communicator) -> Array:
    """Return each local row's index among at most `block_count` blocks of whole units. This is collective.

    Only the last blocks can be empty. With `data.time` and no groups, a block is an interval of time,
    because the errors of neighboring rows are correlated.
    """
    unit_ids = _compute_unit_ids(table, comm)
    if unit_ids is not None:
        unit_keys = draw_uniforms(0, unit_ids)
    else:
        unit_keys = draw_uniforms(0, table.row_ids) if table.time is None else table.time
    unit_indices = GroupBy(unit_keys, comm).count_below(distinct=True)
    return unit_indices * block_count // max(_find_global_max(unit_indices, comm) + 1, block_count)


def count_rarest_outcome(table: Table, schema: Schema, comm: Communicator) -> int:
    """Return the row count of the rarest class or, without classes, of nonzero targets. This is collective.

    Rows of weight 0 do not count.
    """
    labels = table.labels
    class_indices, class_count = _get_class_indices(table, schema)
    is_counted = np.ones(len(table), bool) if class_count else labels.target != 0
    if labels.weight is not None:
        is_counted &= labels.weight != 0
    return int(comm.allreduce(np.bincount(class_indices[is_counted], minlength=max(class_count, 1))).min())


def _iter_holdout_masks(
    table: Table, fraction: float, max_count: int, schema: Schema, seed: int, comm: Communicator
) -> Iterator[TrainTestMasks]:
    """Yield up to `max_count` disjoint holdouts of `table`, which may be empty. This is collective."""
    unit_ids = _compute_unit_ids(table, comm)
    if table.time is not None:
        # The first holdout has the latest rows. Every holdout needs earlier rows to train on.
        for holdout_count in range(min(max_count, _MAX_TIME_HOLDOUTS), 0, -1):
            cutoff_fractions = [1 - fraction * multiple for multiple in range(holdout_count, 0, -1)]
            if masks := list(_iter_time_series_masks(table.time, unit_ids, cutoff_fractions, seed, comm)):
                yield from reversed(masks)
                break
        return
    unit_indices, unit_count = _shuffle_units(table, unit_ids, schema, seed, comm)
    fraction = max(fraction, 1 / max(unit_count, 1))
    class_indices, class_count = _get_class_indices(table, schema)
    for shift in range(min(max_count, unit_count)):
        # A unit is held out if it increments the rounded number of units to hold out so far.
        shifted_indices = unit_indices + shift
        valid = np.floor((shifted_indices + 1) * fraction + 0.5) > np.floor(shifted_indices * fraction + 0.5)
        # A class without any training row gets its first unit back.
        restored_units = np.full(max(class_count, 1), _MAX_INT64)
        np.minimum.at(restored_units, class_indices, np.where(valid, unit_indices, -1))
        valid &= ~np.isin(unit_indices, comm.allreduce(restored_units, "min"))
        yield ~valid, valid


def make_folds(
    table: Table, fold_count: int, schema: Schema, seed: int, comm: Communicator
) -> Iterator[TrainTestMasks]:
    """Return the training and test masks of each of `fold_count` (2 or more) folds. This is collective.

    Raise `InputError` if the table has too few rows, units or distinct times.
    """
    unit_ids = _compute_unit_ids(table, comm)
    if table.time is not None:
        total_row_count = comm.allreduce_sum(len(table))
        cutoff_fractions = [(fold + 1) / (fold_count + 1) for fold in range(min(fold_count, total_row_count))]
        masks = list(_iter_time_series_masks(table.time, unit_ids, cutoff_fractions, seed, comm))
        if len(masks) < fold_count:
            time_count = _find_global_max(GroupBy(table.time, comm).count_below(distinct=True), comm) + 1
            group_requirement = "" if unit_ids is None else ", and groups for both training and testing"
            raise InputError(
                f"data.time: {fold_count} folds need at least {fold_count + 1} distinct times"
                f"{group_requirement}, and the column has {time_count} distinct times; use fewer folds"
            )
        return iter(masks)
    unit_indices, unit_count = _shuffle_units(table, unit_ids, schema, seed, comm)
    if unit_count < fold_count:
        unit_name = (
            "rows" if unit_ids is None else "groups (by data.group and data.split_by, or of equal rows)"
        )
        raise InputError(
            f"{fold_count} folds need at least {fold_count} {unit_name}, and data.train has {unit_count}"
        )
    fold_indices = unit_indices % fold_count
    return ((fold_indices != fold, fold_indices == fold) for fold in range(fold_count))


def make_first_feasible_folds(
    table: Table, fold_counts: Iterable[int], schema: Schema, seed: int, comm: Communicator
) -> list[TrainTestMasks]:
    """Return the folds for the first of `fold_counts` that `table` allows, or []. This is collective."""
    for fold_count in fold_counts:
        with suppress(InputError):
            return list(make_folds(table, fold_count, schema, seed, comm))
    return []


def _compute_unit_ids(table: Table, comm: Communicator) -> Array | None:
    """Return for each local row the minimum row id in its unit, or None if rows are not grouped.

    This is collective.
    """
    groupings = [GroupBy(keys, comm) for keys in (table.labels.group, table.split_by) if keys is not None]
    if not groupings:
        return None
    if len(groupings) == 1:
        return groupings[0].compute_minimum(table.row_ids)
    # A query that spans two `split_by` groups connects them. Label propagation finds the connected
    # components, and random labels make it converge quickly along chains.
    by_query, by_split_key = groupings
    component_labels = by_query.compute_minimum(draw_uniforms(0, table.row_ids))
    while True:
        by_component = GroupBy(component_labels, comm)
        neighbor_labels = by_query.compute_minimum(by_split_key.compute_minimum(component_labels))
        updated_labels = by_component.compute_minimum(neighbor_labels)
        if not _count_true(updated_labels != component_labels, comm):
            return by_component.compute_minimum(table.row_ids)
        component_labels = updated_labels


def _shuffle_units(
    table: Table, unit_ids: Array | None, schema: Schema, seed: int, comm: Communicator
) -> tuple[Array, int]:
    """Return the index of each local row's unit in a random order of all units, and the unit count.

    The order is grouped by class, so every nth unit forms a stratified sample. A unit belongs to the
    rarest class among its rows. This is collective.
    """
    random_values = _draw_holdout_uniforms(table.row_ids if unit_ids is None else unit_ids, seed)
    class_indices, class_count = _get_class_indices(table, schema)
    random_bit_count = _SORT_KEY_BITS - class_count.bit_length()
    sort_keys = np.ldexp(random_values, random_bit_count).astype(np.int64)
    if class_count:
        class_sizes = comm.allreduce(np.bincount(class_indices, minlength=class_count))
        strata = np.argsort(np.argsort(class_sizes, kind="stable"))[class_indices]
        if unit_ids is not None:
            strata = GroupBy(unit_ids, comm).compute_minimum(strata)
        sort_keys |= strata << random_bit_count
    unit_indices = GroupBy(sort_keys, comm).count_below(distinct=True)
    return unit_indices, _find_global_max(unit_indices, comm) + 1


def _get_class_indices(table: Table, schema: Schema) -> tuple[Array, int]:
    """Return each local row's class index and the class count, which are all 0 without classes.

    For survival data, the censored rows and the events are the two classes.
    """
    if table.labels.event is not None:
        return table.labels.event.astype(np.intp), 2
    if schema.classes:
        return table.labels.target.astype(np.intp), len(schema.classes)
    return np.zeros(len(table), np.intp), 0


def _iter_time_series_masks(
    time: Array, unit_ids: Array | None, cutoff_fractions: list[float], seed: int, comm: Communicator
) -> Iterator[TrainTestMasks]:
    """Yield folds that train on the rows before a cutoff time, and test on those up to the next cutoff.

    The cutoffs follow about `cutoff_fractions` of the rows, in ascending order. A fold is skipped if
    it has no training rows or no test rows. This is collective.
    """
    by_time = GroupBy(time, comm)
    earlier_row_counts = by_time.count_below()
    time_indices = by_time.count_below(distinct=True)
    total_row_count = comm.allreduce_sum(len(time))
    last_time_index = _find_global_max(time_indices, comm)
    if last_time_index < max(len(cutoff_fractions), 1):
        return
    cutoffs = [0]
    for fold_number, fraction in enumerate(cutoff_fractions, 1):
        is_before_cutoff = earlier_row_counts < round(fraction * total_row_count)
        ideal_cutoff = _find_global_max(time_indices[is_before_cutoff], comm) + 1
        # Every fold, including each later one, needs at least one distinct time.
        max_cutoff = last_time_index - (len(cutoff_fractions) - fold_number)
        cutoffs.append(min(max(ideal_cutoff, cutoffs[-1] + 1), max_cutoff))
    for start, stop in zip(cutoffs[1:], [*cutoffs[2:], last_time_index + 1], strict=True):
        train = time_indices < start
        test = (time_indices >= start) & (time_indices < stop)
        if unit_ids is not None:
            test_fraction = 1 - cutoff_fractions[-1]
            train, test = _assign_overlapping_units(
                train, test, unit_ids, test_fraction, derive_key(seed, start), comm
            )
        if _count_true(train, comm) and _count_true(test, comm):
            yield train, test


def _assign_overlapping_units(
    train: Array, test: Array, unit_ids: Array, test_fraction: float, seed: int, comm: Communicator
) -> TrainTestMasks:
    """Return the masks `train` and `test` without rows that would put one unit in both.

    About `test_fraction` of the overlapping units keep their test rows, and the others keep their
    training rows. This is collective.
    """
    by_unit = GroupBy(unit_ids, comm)
    is_overlapping = ~by_unit.compute_minimum(~train) & ~by_unit.compute_minimum(~test)
    random_values = _draw_holdout_uniforms(unit_ids[is_overlapping], seed)
    unit_indices = GroupBy(random_values, comm).count_below(distinct=True)
    unit_count = _find_global_max(unit_indices, comm) + 1
    # A mask that has no other rows gets at least one of the overlapping units.
    min_test_units = 0 if _count_true(test & ~is_overlapping, comm) else 1
    max_test_units = unit_count if _count_true(train & ~is_overlapping, comm) else unit_count - 1
    test_unit_count = min(max(round(test_fraction * unit_count), min_test_units), max_test_units)
    is_test_unit = np.zeros_like(is_overlapping)
    is_test_unit[is_overlapping] = unit_indices < test_unit_count
    return train & ~is_test_unit, test & (is_test_unit | ~is_overlapping)


def _draw_holdout_uniforms(ids: Array, seed: int) -> Array:
    """Return a uniform number in [0, 1) for each of `ids`, which depends only on the id and `seed`."""
    return draw_uniforms(derive_key(seed, _RANDOM_STREAM), ids)


def _count_true(mask: Array, comm: Communicator) -> int:
    """Return the number of true elements in the masks of all ranks. This is collective."""
    return comm.allreduce_sum(np.count_nonzero(mask))


def _find_global_max(indices: Array, comm: Communicator) -> int:
    """Return the maximum of the `indices` of all ranks, or -1 if there are none. This is collective."""
    return int(comm.allreduce(np.array([indices.max(initial=-1)]), "max")[0])
