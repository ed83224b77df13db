"""A wide Parquet table is read in batches of columns, which must not change the result."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from mpigbdt.io.formats import base, parquet
from tests.support.data_files import DataFileFixture, format_csv

pytestmark = pytest.mark.multi_rank


@pytest.mark.parametrize(
    "missing_count", [0, 1, 40, 101], ids=["none", "target", "first columns", "entire row"]
)
def test_wide_parquet_equals_the_same_table_as_csv(comm, tmp_path, missing_count):
    values = np.random.default_rng(0).integers(0, 50, (30, 101)).astype(object)
    values[7, :missing_count] = None
    names = ["y", *(f"x{index}" for index in range(100))]
    data_files = DataFileFixture(comm, tmp_path)
    parquet_table = data_files.load(
        pa.table({name: list(column) for name, column in zip(names, values.T, strict=True)})
    )
    csv_table = data_files.load(
        format_csv([names, *(["" if cell is None else cell for cell in row] for row in values)])
    )
    assert len(parquet_table.columns) == 100
    assert (parquet_table.columns, parquet_table.target, parquet_table.row_ids) == (
        csv_table.columns,
        csv_table.target,
        csv_table.row_ids,
    )


@pytest.mark.parametrize("distinct_count", [2, 10**9], ids=["one-hot", "dense"])
def test_only_dense_row_groups_are_loaded_entirely(tmp_path, distinct_count):
    cells = np.random.default_rng(0).integers(0, distinct_count, (100, 8000)).astype(float)
    table = pa.table({f"x{index}": column for index, column in enumerate(cells)})
    pyarrow.parquet.write_table(table, tmp_path / "wide.parquet")
    initial_byte_count = pa.total_allocated_bytes()
    file = pyarrow.parquet.ParquetFile(tmp_path / "wide.parquet")
    batches = iter(parquet._read_batches(file, 0, table.column_names, 500))
    first_batch = next(batches)
    assert (pa.total_allocated_bytes() - initial_byte_count >= cells.nbytes) == (distinct_count > 2)
    assert pa.Table.from_batches([first_batch, *batches]).equals(table)


def test_model_reads_wide_parquet_as_it_reads_csv(data_files, monkeypatch):
    monkeypatch.setattr(base, "_CHUNK_CELL_COUNT", 1)
    monkeypatch.setattr(base, "_MIN_CHUNK_ROWS", 1)
    cells = ([1.5, None, 3, 4, 5] * 6, ["a", "b", None] * 10)
    table = pa.table({"y": range(30), **{f"x{index}": cells[index % 2] for index in range(129)}})
    rows = (["" if cell is None else cell for cell in row.values()] for row in table.to_pylist())
    csv_table = data_files.load(format_csv([table.column_names, *rows]))
    assert data_files.read_for_model(csv_table.schema, table) == csv_table.columns
