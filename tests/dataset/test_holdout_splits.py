"""Holdouts and folds respect classes, groups and time."""

import numpy as np
import pytest

from mpigbdt.dataset.holdouts import make_folds, make_holdouts
from mpigbdt.errors import InputError
from tests.support.objective_samples import SERIAL_COMM, make_schema, make_table


def split_holdout(table, fraction=0.2, classes=0, seed=0):
    all_rows = np.ones(len(table), bool)
    subsets = make_holdouts(table, all_rows, fraction, 1, make_schema(classes), seed, SERIAL_COMM)
    return (subsets[0].train, subsets[0].valid) if subsets else (all_rows, ~all_rows)


def split_folds(table, count=4, classes=0):
    return list(make_folds(table, count, make_schema(classes), 0, SERIAL_COMM))


def make_shuffled_keys(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


def test_a_holdout_has_its_fraction_and_depends_on_the_seed():
    table = make_table(np.zeros(1000))
    train, test = split_holdout(table)
    _, other_test = split_holdout(table, seed=1)
    assert test.sum() == 200 and (train == ~test).all()
    assert 70 < test[:500].sum() < 130 and 15 < (test & other_test).sum() < 70


def test_classes_are_stratified_exactly():
    target = make_shuffled_keys([900, 80, 20])
    assert np.bincount(target[split_holdout(make_table(target), 0.25, 3)[1]]).tolist() == [225, 20, 5]
    splits = split_folds(make_table(target), 4, 3)
    assert [np.bincount(target[test]).tolist() for _, test in splits] == [[225, 20, 5]] * 4
    assert (sum(test for _, test in splits) == 1).all() and all(
        (train == ~test).all() for train, test in splits
    )


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.99])
def test_every_class_keeps_a_row_to_fit(fraction, grouped):
    target = make_shuffled_keys([50, 2, *[1] * 10])
    table = make_table(target, split_by=np.arange(62) // 3 if grouped else None)
    for seed in range(5):
        assert len(np.unique(target[split_holdout(table, fraction, 12, seed)[0]])) == 12


@pytest.mark.parametrize("fraction", [0.01, 0.99])
def test_tiny_tables(fraction):
    for time in (None, np.arange(2.0)):
        assert split_holdout(make_table([0, 0], time=time), fraction)[1].sum() == 1
    one_group = make_table([0, 0], split_by=np.array([7, 7]))
    one_time = make_table([0, 0], time=np.ones(2))
    for table in (make_table([0]), one_group, one_time):
        assert split_holdout(table, fraction)[0].all() and not split_holdout(table, fraction)[1].any()
        with pytest.raises(InputError, match="2 folds need at least"):
            split_folds(table, 2)


@pytest.mark.parametrize("role", ["group", "split_by"])
def test_groups_are_never_divided_whatever_their_keys(role):
    keys = make_shuffled_keys(np.arange(1, 41))
    table = make_table(keys % 2, **{role: keys})
    for train, test in [split_holdout(table, 0.25, 2), *split_folds(table, 4, 2)]:
        assert not set(keys[train]) & set(keys[test])
        assert np.bincount(np.unique(keys[test]) % 2).tolist() == [5, 5]
    assert (split_holdout(table)[1] == split_holdout(make_table(keys % 2, **{role: -9 * keys}))[1]).all()


def test_queries_join_the_split_by_groups_that_they_span():
    rows = np.arange(4000)
    chain = rows // 500
    table = make_table(np.zeros(4000), group=rows // 2, split_by=(rows + 1) // 2 + 10_000 * chain)
    for train, test in split_folds(table):
        assert len(set(chain[test])) == 2 and not set(chain[train]) & set(chain[test])


@pytest.mark.parametrize("sizes", [[10] * 20, [1, 1, 1, 1, 200], [200, 1, 1, 1, 1]])
def test_time_tests_only_on_later_rows(sizes):
    time = 1.0 * make_shuffled_keys(sizes)
    table = make_table(np.zeros(len(time)), time=time)
    splits = split_folds(table)
    for train, test in [split_holdout(table), *splits]:
        assert (train == (time < time[test].min())).all() and train.any()
    assert (splits[0][0] + sum(test for _, test in splits) == 1).all()
    if len(sizes) == 20:
        assert [test.sum() for _, test in [split_holdout(table), *splits]] == [40] * 5


@pytest.mark.parametrize(("lifetime", "min_test_rows"), [(0, 200), (20, 50), (5000, 20)])
def test_time_with_groups_leaks_neither(lifetime, min_test_rows):
    keys = make_shuffled_keys([10] * 100)
    time = keys + lifetime * np.random.default_rng(0).random(1000)
    table = make_table(np.zeros(1000), split_by=keys, time=time)
    assert split_holdout(table)[0].sum() > 600
    for train, test in [split_holdout(table), *split_folds(table)]:
        assert time[train].max() < time[test].min()
        assert not set(keys[train]) & set(keys[test]) and test.sum() >= min_test_rows


def test_groups_that_span_all_time_need_to_be_two():
    time = np.arange(20.0) // 2
    train, test = split_holdout(make_table(np.zeros(20), split_by=np.arange(20) % 2, time=time))
    assert (train.sum(), test.sum()) == (8, 2)
    train, test = split_holdout(make_table(np.zeros(20), split_by=np.zeros(20, np.int64), time=time))
    assert train.all() and not test.any()
