"""The predictions after each round, and offsets that are passed as arguments."""

import numpy as np
import pytest
from scipy import sparse

import mpigbdt
from tests.io.test_frame_source import make_frame_config
from tests.support.data_files import raises_input_error
from tests.support.sample_tables import make_houses_frame

HOUSES = make_houses_frame().drop(columns="id")


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("price", {"rounds": 35, "derive": "calendar"}),
        ("district", {"rounds": 10}),
        ("district", {"multi_output": "shared"}),
        ("price", {"objective": "quantile", "alpha": [0.2, 0.8]}),
    ],
)
def test_each_stage_equals_the_truncated_model(short_pilots, target, settings):
    model = mpigbdt.train(make_frame_config(HOUSES, target, settings))
    stages = list(model.staged_predict(HOUSES))
    assert len(stages) == model.rounds
    for rounds in (1, model.rounds - 1, model.rounds):
        assert np.array_equal(stages[rounds - 1], model.first_rounds(rounds).predict(HOUSES))


def test_stages_of_a_sparse_matrix():
    table = HOUSES[["area", "rooms", "price"]]
    model = mpigbdt.train(make_frame_config(table))
    *_, last_stage = model.staged_predict(sparse.csr_array(table.to_numpy()[:, :2]), raw=True)
    assert np.array_equal(last_stage, model.predict(table))


@pytest.mark.parametrize("row_count", [3, 300])
def test_arguments_replace_the_offset_columns_of_a_table(row_count):
    table = HOUSES.assign(years=HOUSES.area / 100, prior=HOUSES.rooms / 10)
    model = mpigbdt.train(make_frame_config(table, "rooms", exposure="years", offset="prior"))
    table = table[:row_count]
    features = table.drop(columns=["years", "prior"])
    expected = model.predict(table)
    assert np.array_equal(model.predict(features, exposure=table.years, offset=table.prior), expected)
    np.testing.assert_allclose(model.predict(table, exposure=1), expected / table.years)
    np.testing.assert_allclose(model.predict(table, offset=0), expected / np.exp(table.prior))
    for arguments, message in [
        ({"exposure": 1}, "no column 'prior'"),
        ({"exposure": 0, "offset": 0}, "must be above 0"),
        ({"exposure": [1, 2], "offset": 0}, "has shape (2,)"),
        ({"exposure": "years", "offset": 0}, "should be one number"),
    ]:
        with raises_input_error(message):
            model.predict(features, **arguments)
