"""Cross-validation with the caller's index pairs, or with a scikit-learn splitter."""

import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit

import mpigbdt
from tests.io.test_frame_source import get_local_row_slice, make_frame_config
from tests.support.data_files import raises_input_error
from tests.support.sample_tables import make_churn_frame, make_houses_frame

pytestmark = pytest.mark.multi_rank

HOUSES = make_houses_frame().drop(columns="id")
HOUSES.loc[[3, 200], "price"] = np.nan
ROWS = np.arange(len(HOUSES))
# These settings make a fit independent of the row ids and of the rows outside it.
SETTINGS = {"row_sample": 1, "feature_sample": 1, "method": "exact"}


def test_each_fold_predicts_as_a_model_of_its_training_rows(comm):
    folds = list(TimeSeriesSplit(2).split(HOUSES))
    table = HOUSES[["rooms", "price"]]
    config = make_frame_config(table.iloc[get_local_row_slice(comm)], model=SETTINGS)
    result = mpigbdt.cv(config, folds=iter(folds))
    expected = np.full(len(table), np.nan)
    for train_indices, test_indices in folds:
        model = mpigbdt.train(make_frame_config(table.iloc[train_indices], model=SETTINGS))
        expected[test_indices] = model.predict(table.iloc[test_indices])
    expected[table.price.isna()] = np.nan
    np.testing.assert_allclose(result.predictions, expected)
    assert mpigbdt.cv(config, folds=TimeSeriesSplit(2)).folds == result.folds


def test_a_splitter_gets_the_classes_and_groups(comm):
    frame = make_churn_frame()
    result = mpigbdt.cv(make_frame_config(frame, "churn"), folds=StratifiedKFold(3))
    for fold_number, (_, test_indices) in enumerate(StratifiedKFold(3).split(frame, frame.churn), 1):
        assert np.array_equal(np.flatnonzero(result.fold == fold_number), test_indices)
    result = mpigbdt.cv(make_frame_config(frame, "churn", split_by="plan"), folds=GroupKFold(3))
    assert len(set(zip(result.fold, frame.plan, strict=True))) == 3
    unseeded_result = mpigbdt.cv(make_frame_config(frame, "churn"), folds=KFold(2, shuffle=True))
    assert np.bincount(unseeded_result.fold).tolist() == [0, 150, 150]


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        ([(ROWS[:101], ROWS[100:])], "overlap its training indices, as in row 100"),
        ([(ROWS[:9], ROWS[9:]), (ROWS[:20], ROWS[20:])], "folds[1] overlap the test indices"),
        ([(ROWS[:100], [300])], "out of range: they include 300"),
        ([([-1, 0], [5])], "out of range: they include -1"),
        ([([1, 1], [5])], "repeat the row 1"),
        ([(ROWS, [])], "are empty"),
        ([(ROWS[4:], [3])], "no row with a target"),
        ([(ROWS < 9, ROWS >= 9)], "vector of integers"),
        ([1, 2], "should be a pair"),
        ([], "folds is empty"),
        (1, "at least 2"),
        ("5", "at least 2"),
        (GroupKFold(2), "data.split_by"),
    ],
)
def test_invalid_folds_are_rejected_on_every_rank(comm, folds, message):
    with raises_input_error(message):
        mpigbdt.cv(make_frame_config(HOUSES), folds=folds)


def test_ranks_must_pass_the_same_folds(comm):
    if comm.size > 1:
        with raises_input_error("folds differs between ranks"):
            mpigbdt.cv(make_frame_config(HOUSES), folds=[(ROWS[50:], [comm.rank])])


def test_a_checkpoint_resumes_only_with_the_same_folds(data_files):
    config = make_frame_config(HOUSES) | {"output": data_files.directory / "model.json"}
    stopping_config = config | {"run": {"time_limit": 0}}
    for resumed_splitter in (KFold(2), KFold(2, shuffle=True, random_state=0)):
        expected = mpigbdt.cv(config, folds=resumed_splitter)
        with pytest.raises(mpigbdt.Stopped):
            mpigbdt.cv(stopping_config, folds=KFold(2))
        result = mpigbdt.cv(config, folds=resumed_splitter)
        np.testing.assert_array_equal(result.predictions, expected.predictions)
