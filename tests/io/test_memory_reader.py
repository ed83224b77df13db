"""Reads tables in memory as the input of a trained model."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from mpigbdt.dataset.schema import Feature, Schema
from mpigbdt.io.memory_reader import MemoryReader
from tests.support.data_files import raises_input_error, replace_nan_with_none

SCHEMA = Schema(
    (Feature("size"), Feature("kind", "categorical", ("007", "a")), Feature("day", "datetime")),
    ("y", "size", "kind", "day"),
    {"target": "y"},
)
COLUMNS = {
    "day": [date(1970, 1, 2), None, date(1970, 1, 1)],
    "kind": ["a", None, "007"],
    "size": [1, None, 3],
}
EXPECTED_FEATURES = [[1, None, 3], [1, None, 0], [86_400, None, 0]]


def read_features(table):
    """Return the features of `table` in the order of `SCHEMA`, as lists with None for missing values."""
    return [
        replace_nan_with_none(column.tolist())
        for column in MemoryReader(SCHEMA, bool).read(table, None, None, False)[0]
    ]


@pytest.mark.parametrize(
    "table",
    [
        pa.table(COLUMNS),
        pa.concat_tables([pa.table(COLUMNS).slice(0, 1), pa.table(COLUMNS).slice(1)]),
        pa.record_batch(COLUMNS),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"kind": pl.Categorical}),
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).astype({"kind": "category", "size": "Int32", "day": "datetime64[ns]"}),
        pd.DataFrame(
            {"day": ["1970-01-02", "", "1970-01-01"], "kind": ["a", None, 7], "size": ["1", "NA", 3]}
        ),
    ],
    ids=lambda table: type(table).__module__,
)
def test_columns_are_matched_by_name(table):
    assert read_features(table) == EXPECTED_FEATURES
    assert read_features(table[1:]) == [column[1:] for column in EXPECTED_FEATURES]
    assert read_features(table[:0]) == [[], [], []]


def test_masks_and_datetimes_among_dates_are_preserved():
    day = [date(1970, 1, 2), None, datetime(1970, 1, 1, 1)]
    size = np.ma.masked_array([1.0, 2, 3], [0, 1, 0])
    assert read_features(COLUMNS | {"day": day, "size": size}) == [
        *EXPECTED_FEATURES[:2],
        [86_400, None, 3600],
    ]


def test_frame_that_does_not_match_the_schema_is_rejected():
    with raises_input_error("no column 'size'", "did you mean 'sizes'?"):
        read_features(pd.DataFrame(COLUMNS).rename(columns={"size": "sizes"}))
    with raises_input_error("row 1, column 'size': 'big' is not a number"):
        read_features(pd.DataFrame(COLUMNS | {"size": [1, "big", 3]}))


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(COLUMNS).iloc[0],
        pl.LazyFrame(COLUMNS),
        {"size": 1},
        pd.DataFrame(COLUMNS).to_dict(),
        "a.csv",
    ],
    ids=type,
)
def test_non_table_is_rejected(table):
    with raises_input_error(f"cannot read this {type(table).__name__} as a table"):
        read_features(table)


def test_feature_index_is_found_by_name_or_column_index():
    assert [SCHEMA.find_feature_index(column) for column in ("kind", 1, -1)] == [1, 0, 2]
    with raises_input_error("did you mean 'size'?"):
        SCHEMA.find_feature_index("sise")
    with raises_input_error("'y' is not a feature"):
        SCHEMA.find_feature_index(0)
