"""Parquet files as other libraries write them."""

import datetime
import io

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from mpigbdt.parallel.communicator import Communicator
from tests.support.data_files import DataFileFixture, raises_input_error

pytestmark = pytest.mark.multi_rank

COLUMNS = {"x": [5, 6, 5, 7], "y": [1, 2, 3, 5]}
INDEX_VALUES = [3, 4, 8, 9]


def serialize_parquet(table, **options):
    """Return the bytes of `table` as Parquet, written with the `options` of `write_table`."""
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, **options)
    return file.getvalue()


@pytest.mark.parametrize("name", [None, "__null_dask_index__", "row", ["day", None]], ids=str)
def test_pandas_or_dask_index_is_not_a_feature(data_files, name):
    names = name if isinstance(name, list) else [name]
    frame = pd.DataFrame(COLUMNS, pd.MultiIndex.from_arrays([INDEX_VALUES] * len(names), names=names))
    assert data_files.load(pa.Table.from_pandas(frame)).columns == {"x": COLUMNS["x"]}


@pytest.mark.parametrize("name", ["__index_level_0__", "__natural_order__", "Unnamed: 0", "row_nr", ""])
def test_index_without_metadata_is_not_a_feature(data_files, name):
    assert data_files.load(pa.table({name: INDEX_VALUES} | COLUMNS)).columns == {"x": COLUMNS["x"]}


def test_named_index_is_used_if_the_config_names_it(data_files):
    table = pa.Table.from_pandas(pd.DataFrame(COLUMNS, pd.Index(INDEX_VALUES, name="k")))
    assert (
        data_files.load(table, target="k").target == data_files.load(table, weight="k").weight == INDEX_VALUES
    )
    table_with_time = data_files.load(table, time="k")
    assert (table_with_time.time, list(table_with_time.columns)) == (INDEX_VALUES, ["x"])
    assert data_files.load(table, numeric="k").columns["k"] == INDEX_VALUES


def test_int96_dates_outside_the_nanosecond_range_are_read(data_files):
    dates = [datetime.datetime(year, 12, 31, tzinfo=datetime.UTC) for year in (9999, 1600, 2024, 2025)]
    content = serialize_parquet(pa.table(COLUMNS | {"x": dates}), use_deprecated_int96_timestamps=True)
    assert data_files.load(content).columns["x"] == [date.timestamp() for date in dates]


def test_page_with_a_wrong_checksum_is_rejected(data_files):
    table = pa.table({"x": ["first", "other"] * 2, "y": COLUMNS["y"]})
    content = serialize_parquet(table, write_page_checksum=True, compression=None, write_statistics=False)
    assert data_files.load(content).target == COLUMNS["y"]
    with raises_input_error("damaged", "checksum"):
        data_files.load(content.replace(b"first", b"worst"))


@pytest.mark.parametrize(
    "error",
    [pa.ArrowMemoryError("malloc of size 64 failed"), OSError("Couldn't deserialize: std::bad_alloc")],
)
def test_allocation_failure_raises_memory_error(tmp_path, monkeypatch, error):
    def raise_error(*args, **options):
        raise error

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", raise_error)
    with pytest.raises(MemoryError, match="use more memory"):
        DataFileFixture(Communicator(), tmp_path).load(pa.table(COLUMNS))


@pytest.mark.parametrize("row_group_size", [200, 199])
def test_ranks_that_share_a_row_group_divide_its_columns(data_files, monkeypatch, row_group_size):
    row_indices = range(200)
    frame = pd.DataFrame(
        {
            "number": [None if row % 7 == 0 else row / 4 for row in row_indices],
            "text": [f"t{row % 5}" for row in row_indices],
            "category": pd.Categorical([f"c{row // 50}" for row in row_indices]),
            "flag": [row % 3 == 0 for row in row_indices],
            "year": pd.period_range("1800", periods=200, freq="Y"),
            "y": [row % 11 for row in row_indices],
        }
    )
    decoding_calls = []
    iter_batches = pyarrow.parquet.ParquetFile.iter_batches

    def record_call(*arguments, **options):
        decoding_calls.append(arguments)
        return iter_batches(*arguments, **options)

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", record_call)
    monkeypatch.setattr("mpigbdt.io.formats.parquet._MAX_BATCH_ROWS", 16)
    table = data_files.load(serialize_parquet(pa.Table.from_pandas(frame), row_group_size=row_group_size))
    assert table.target == frame["y"].tolist()
    assert table.columns["year"] == list(range(1800, 2000))
    assert table.columns["category"] == [row // 50 for row in row_indices]
    if data_files.comm.size >= 3 and not data_files.comm.is_master:  # The master also loads it alone.
        assert not decoding_calls
