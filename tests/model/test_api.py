import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import mpigbdt
from tests.support.sample_tables import make_houses_frame


def test_every_kind_of_table_gives_the_same_predictions(sample_directory):
    model = mpigbdt.load("houses.json")
    frame = make_houses_frame()
    expected = model.predict(frame)
    feature_frame = frame[model.feature_names]
    encoded_frame = feature_frame.assign(
        district=frame.district.map(model.schema.features[3].levels.index),
        sold=(pd.to_datetime(frame.sold) - pd.Timestamp(0)).dt.total_seconds(),
    )
    assert isinstance(model, mpigbdt.Model)
    assert len(set(expected)) > 100
    for table in (
        frame.iloc[:, ::-1].astype({"district": "category", "sold": "datetime64[s]"}),
        pl.from_pandas(frame),
        pa.table(frame),
        feature_frame.to_numpy(),
        feature_frame.to_numpy().astype(str),
        feature_frame.to_numpy().tolist(),
    ):
        assert np.array_equal(model.predict(table), expected)
    for table in (
        encoded_frame.to_numpy(),
        encoded_frame.to_numpy().tolist(),
        encoded_frame.assign(sold=frame.sold),
    ):
        assert np.array_equal(model.predict(table, codes=True), expected)


def test_numbers_in_an_array_mean_what_they_did_in_the_file(sample_directory):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"code": rng.choice([1, 2, 30], 300), "x": rng.choice([-999, 1, 2, 3], 300)})
    frame.assign(y=frame.code + 9 * (frame.x % 3 == 0)).to_csv("codes.csv", index=False)
    data = {"train": "codes.csv", "target": "y", "categorical": ["code"], "missing": ["-999"]}
    model = mpigbdt.train({"data": data, "model": {"rounds": 30, "learning_rate": 0.5}})
    predicted = model.predict(np.array([[1, 1], [2, 1], [30, 1], [1, -999]]))
    assert predicted == pytest.approx([1, 2, 30, 10], abs=0.1)
    with pytest.raises(mpigbdt.InputError, match="row 1, column 'x': 'abc' is not a number"):
        model.predict([[1, 1], [1, "abc"]])


@pytest.mark.parametrize("pair", [(2**60, 2**60 + 1), (None, True), (False, True), (True, None)])
def test_long_ids_and_booleans_in_an_array_are_their_levels(sample_directory, pair):
    frame = pd.DataFrame({"x": pd.Series(pair * 100, dtype=object), "y": [3, 7] * 100})
    frame.to_csv("pair.csv", index=False)
    data = {"train": "pair.csv", "target": "y", "categorical": ["x"]}
    settings = {"objective": "squared_error", "rounds": 30, "learning_rate": 0.5}
    model = mpigbdt.train({"data": data, "model": settings})
    rows = [[value] for value in pair]
    for table in (rows, np.array(rows), pd.DataFrame(rows, columns=["x"])):
        assert model.predict(table) == pytest.approx([3, 7], abs=0.1)
    assert model.predict(np.array(rows[1:])) == pytest.approx([7], abs=0.1)
