"""A frame or an array gives the predictions of the equivalent file, also on several threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import mpigbdt
from mpigbdt.cli.main import run_command
from mpigbdt.objectives.registry import OBJECTIVES
from mpigbdt.parallel.communicator import Communicator
from tests.support import launch
from tests.support.data_files import raises_input_error

pytestmark = pytest.mark.filterwarnings("error:Column")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_model(frame, objective="squared_error", file="train.csv", **data):
    """Write `frame` to `file`, and train model.json on its column y."""
    (frame.to_csv if file.endswith("csv") else frame.to_parquet)(file, index=False)
    model = {"objective": objective, "rounds": 8, "learning_rate": 0.5, "row_sample": 1, "feature_sample": 1}
    return mpigbdt.train({"data": {"train": file, "target": "y", **data}, "model": model})


def predict_from_csv(frame):
    """Return the raw scores that `mpigbdt predict` gives for `frame` as a CSV file."""
    frame.to_csv("new.csv", index=False)
    run_command(["predict", "model.json", "new.csv", "--raw", "-o", "scores.parquet"], Communicator())
    return pd.read_parquet("scores.parquet").to_numpy().squeeze()


def make_typed_columns(codes):
    """Return a column of each pandas type by name, whose values are determined by `codes` from 0 to 3."""
    days = pd.Timestamp("2020-01-31") + pd.to_timedelta(codes * 400, "D")
    columns = {
        "float": codes / 7,
        "text": np.array(["low", "NA", "", "high"])[codes],
        "zip": [f"0{9000 + code}" for code in codes],
        "store_id": codes * 11,
        "bool": codes > 1,
        "date": days,
        "zoned": days.tz_localize("Asia/Tokyo"),
        "days": pd.to_timedelta(codes, "D"),
        "timedelta": pd.to_timedelta((codes - 1) * 43_200.25, "s"),
        "interval": pd.cut(codes, [-1, 0, 1, 2, 3]),
        "intervals": pd.IntervalIndex.from_arrays(codes, codes + 1),
        **{f"period {unit}": days.to_period(unit) for unit in "DWMQY"},
    }
    return {name: pd.Series(column) for name, column in columns.items()}


@pytest.mark.parametrize("name", make_typed_columns(np.arange(4)))
def test_a_column_of_any_type_predicts_as_its_file(name):
    codes = np.arange(40) % 4
    frame = pd.DataFrame({name: make_typed_columns(codes)[name], "y": codes**2})
    model = train_model(frame)
    expected = predict_from_csv(frame)
    assert len(set(expected)) == (2 if name == "bool" else 4)
    for table in (frame, pa.table(frame), dict(frame.items()), frame[[name]].to_numpy()):
        assert np.array_equal(model.predict(table), expected)
    assert model.predict(frame[1:2]) == expected[1]
    frame[name] = frame[name].where(codes > 0)
    assert np.array_equal(model.predict(frame), predict_from_csv(frame))
    assert np.array_equal(model.predict(frame)[1:4], expected[1:4])


@pytest.mark.parametrize("name", ["timedelta", "period M"])
def test_a_frame_predicts_for_a_model_of_its_parquet_file(name):
    codes = np.arange(40) % 4
    frame = pd.DataFrame({name: make_typed_columns(codes)[name], "y": codes})
    assert train_model(frame, file="train.parquet").predict(frame) == pytest.approx(codes, abs=0.1)


@pytest.mark.parametrize("file", ["train.csv", "train.parquet", "counted from 1970.csv"])
def test_yearly_periods_mean_the_same_in_any_format(file):
    codes = np.arange(40) % 4
    frame = pd.DataFrame({"year": make_typed_columns(codes)["period Y"].where(codes > 0), "y": codes})
    is_epoch_relative = "1970" in file  # Release 0.1 read Parquet this way.
    model = train_model(
        frame.assign(year=np.where(codes, 50 + codes, np.nan)) if is_epoch_relative else frame, file=file
    )
    expected = model.predict(frame)
    assert expected == pytest.approx(codes, abs=0.1)
    assert is_epoch_relative or np.array_equal(predict_from_csv(frame), expected)
    frame.to_parquet("new.parquet")
    # Arrow returns other types in a process that has not imported pandas.
    for run_arguments in (
        launch.run_mpigbdt,
        lambda *arguments: run_command(list(arguments), Communicator()),
    ):
        run_arguments("predict", "model.json", "new.parquet", "-o", "years.parquet")
        assert np.array_equal(pd.read_parquet("years.parquet").prediction, expected)
        Path("years.parquet").unlink()


def test_booleans_for_a_model_of_zeros_and_ones():
    frame = pd.DataFrame({"x": [0, 1] * 20, "y": [3, 7] * 20})
    model = train_model(frame)
    booleans = frame.astype({"x": bool})
    for table in (booleans, pl.from_pandas(booleans), booleans[["x"]].to_numpy()):
        assert model.predict(table) == pytest.approx(frame.y, abs=0.1)
    assert np.array_equal(predict_from_csv(booleans), model.predict(frame))


@pytest.fixture
def grade_model():
    return train_model(pd.DataFrame({"grade": ["low", "mid", "high"] * 20, "y": [0, 1, 2] * 20}))


def test_codes_must_be_declared(grade_model):
    codes = np.array([[0], [1], [2]])
    for method in (grade_model.predict, grade_model.contributions):
        for array in (codes, codes.astype(np.float32), codes.tolist()):
            with raises_input_error("column 'grade'", "'high', 'low', 'mid'", "codes=True"):
                method(array)
            assert np.array_equal(method(array, codes=True), method([["high"], ["low"], ["mid"]]))
    assert grade_model.predict(np.array([[np.nan]])) == grade_model.predict([[None]])


def test_case_is_ignored_and_new_categories_warn(grade_model):
    assert grade_model.predict(pd.DataFrame({"GRADE": ["Low", "HIGH"]})) == pytest.approx([0, 2], abs=0.1)
    for table in ({"grade": ["top"]}, [["top"]]):
        with pytest.warns(UserWarning, match="'grade': new categories, such as 'top'") as warning_records:
            assert grade_model.predict(table) == grade_model.predict([[None]])
        assert warning_records[0].filename == __file__


def test_a_saved_model_remembers_that_the_day_is_first():
    train_model(pd.DataFrame({"day": ["31/01/2020", "15/05/2020"] * 20, "y": [3, 7] * 20}))
    for table in ({"day": ["01/06/2020"]}, [["01/06/2020"]]):
        assert mpigbdt.load("model.json").predict(table) == pytest.approx([7], abs=0.1)
    Path("model.json").write_text(Path("model.json").read_text().replace('"day_first"', '"other"'))
    with raises_input_error("may have the day or the month first"):
        mpigbdt.load("model.json").predict(table)


def test_an_exposure_multiplies_the_prediction_of_auto():
    exposure = np.linspace(0.01, 3, 200)
    frame = pd.DataFrame({"x": np.arange(200) % 2, "years": exposure, "y": 2 * exposure})
    assert train_model(frame, "auto", exposure="years").predict(frame) == pytest.approx(frame.y, rel=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_objective_agrees_with_its_file_on_every_thread(objective):
    random = np.random.default_rng(0)
    task = OBJECTIVES[objective].task
    codes = {name: random.integers(4, size=300) for name in make_typed_columns(np.arange(4))}
    frame = pd.DataFrame(
        {name: make_typed_columns(column_codes)[name] for name, column_codes in codes.items()}
    )
    frame["zip"] = [f"{code:05}" for code in random.integers(9000, 9300, 300)]
    y = sum(codes.values()) % {"binary": 2, "multiclass": 3}.get(task, 30) + 1
    role_settings = {"ranking": {"group": "query"}, "survival": {"event": "ended"}}.get(task, {})
    frame = frame.assign(ended=np.arange(300) % 2) if task == "survival" else frame
    train_model(
        frame.assign(y=y, query=np.arange(300) // 10), objective, categorical=["zip"], **role_settings
    )
    frame = frame.assign(query=0)
    expected = predict_from_csv(frame)
    assert len(np.unique(expected)) > 20

    model = mpigbdt.load("model.json")
    barrier = threading.Barrier(4)
    switch_interval = sys.getswitchinterval()

    def predict_after_barrier(table):
        barrier.wait()
        return model.predict(table, raw=True)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(predict_after_barrier, [frame.astype({"zip": int}) for _ in range(4)]))
    finally:
        sys.setswitchinterval(switch_interval)
    for result in results:
        assert np.array_equal(result, expected)
