import numpy as np
import pandas as pd
import pytest

import mpigbdt

VALUES = np.arange(120) % 7
WITH_MISSING = np.where(VALUES == 3, np.nan, VALUES / 10)
COLUMNS = {
    "int": VALUES,
    "float32": WITH_MISSING.astype(np.float32),
    "nullable": pd.array(np.where(VALUES == 3, None, VALUES), "Int64"),
    "arrow": pd.array(WITH_MISSING, "double[pyarrow]"),
    "object": pd.Series(np.where(VALUES == 3, None, VALUES), dtype=object),
    "bool": VALUES > 2,
    "text": pd.Series(VALUES).map(dict(enumerate(["a", " b", "NA", None, "é", "f\n", "g"]))),
    "numeric text": VALUES.astype(str),
    "large categories": pd.Categorical(VALUES + 2**60),
    "ordered": pd.Categorical(list("cabgfed"), list("cabgfed"), ordered=True)[VALUES],
    "date": VALUES.astype("M8[D]").astype("M8[ns]"),
    "duration": VALUES.astype("m8[h]").astype("m8[ns]"),
    "period": pd.period_range("2020", periods=7, freq="Y")[VALUES],
}


@pytest.mark.parametrize("missing", [None, ["0.1", "5"]])
@pytest.mark.parametrize("name", COLUMNS)
def test_a_short_frame_is_read_as_a_long_one(name, missing):
    frame = pd.DataFrame({"x": COLUMNS[name], "other": 0.5, "text": "a"})
    data = {"train": {"x": frame.x, "y": VALUES**2.0 + 100}, "target": "y", "missing": missing}
    model = mpigbdt.train({"data": data, "model": {"rounds": 2, "min_samples_leaf": 1}, "output": False})
    expected = model.predict(frame)[:7]
    assert len(set(expected)) > 1
    for table in (frame[["x"]], frame[["other", "x"]], frame):
        assert np.array_equal(model.predict(table[:7]), expected)
        assert [model.predict(table[row : row + 1])[0] for row in range(7)] == expected.tolist()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [pd.CategoricalDtype(range(7)), pd.SparseDtype(int, np.nan)])
def test_a_missing_value_among_integer_columns_stays_missing(dtype):
    values = np.where(VALUES == 3, np.nan, VALUES)
    data = {"train": {"x": values, "y": np.nan_to_num(values, nan=100)}, "target": "y"}
    model = mpigbdt.train({"data": data, "model": {"rounds": 2}, "output": False})
    frame = pd.DataFrame({"x": pd.Series(values[:7]).astype(dtype), "other": 1})
    assert np.array_equal(model.predict(frame), model.predict(values[:7, None]))
