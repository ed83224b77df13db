"""Tables that Spark, Dask or pandas wrote as a directory."""

import pyarrow as pa
import pyarrow.parquet
import pytest

from mpigbdt.config import ReadSettings
from mpigbdt.files import check_not_an_input
from mpigbdt.io.formats.dialect import DialectHints
from mpigbdt.io.sources.files import FileSource
from tests.support.data_files import format_csv, raises_input_error

pytestmark = pytest.mark.multi_rank

ROWS = [("x", "y"), *((index % 5, index) for index in range(12))]


@pytest.mark.parametrize("pattern", ["", "*"])
def test_marker_files_among_shards_are_skipped(data_files, pattern):
    for name in ("_SUCCESS", "_committed_7", ".part-00000.csv.crc"):
        data_files.save('{"added": []}', name)
    data_files.save(format_csv(ROWS[:5]), "part-00000.csv")
    shard = data_files.save(format_csv([ROWS[0], *ROWS[5:]]), "part-00001.csv")
    assert data_files.load(data_files.directory / pattern).target == list(range(12))
    with raises_input_error("would be lost"):
        check_not_an_input(shard, [data_files.directory / pattern])


def test_directory_without_shard_names_is_rejected(data_files):
    data_files.save(format_csv(ROWS), "train.csv")
    data_files.save(format_csv(ROWS), "test.csv")
    with raises_input_error("holds test.csv", "glob"):
        data_files.load(data_files.directory)


def test_partition_directories_become_columns(data_files):
    columns = {"x": [1, 2, 3, 4], "y": [5, 6, 7, 8], "year": [2023, 2023, 2024, 2024]}
    table = pa.table(columns | {"town": ["a/b c", None, "a/b c", "d"]})
    if data_files.comm.is_master:
        pyarrow.parquet.write_to_dataset(
            table, data_files.directory / "table", partition_cols=["year", "town"]
        )
    loaded_table = data_files.load(data_files.directory / "table")
    assert loaded_table.features["town"].levels == ("a/b c", "d")
    assert loaded_table.columns == {"x": [2, 1, 3, 4], "year": columns["year"], "town": [None, 0, 0, 1]}
    assert (
        data_files.read_for_model(loaded_table.schema, data_files.directory / "table") == loaded_table.columns
    )


def test_partitioned_text_is_rejected(data_files):
    (data_files.directory / "year=2024").mkdir(exist_ok=True)
    data_files.save(format_csv(ROWS), "year=2024/part-0.csv")
    with raises_input_error("only with Parquet"):
        data_files.load(data_files.directory)


@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_shards_are_in_natural_order(data_files, pattern):
    for index in range(12):
        data_files.save(pa.table({"x": [index % 3], "y": [index]}), f"part.{index}.parquet")
    assert data_files.load(data_files.directory / pattern).target == list(range(12))


@pytest.mark.parametrize(
    ("log_path", "table_format"),
    [("_delta_log/0.json", "Delta Lake"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/0", "Hudi")],
)
def test_table_with_a_transaction_log_is_rejected(data_files, log_path, table_format):
    for subdirectory in (log_path.partition("/")[0], "year=1"):
        (data_files.directory / subdirectory).mkdir(exist_ok=True)
    data_files.save("{}", log_path)
    shards = [
        data_files.save(pa.table({"x": [1], "y": [2]}), f"year=1/part-{index}.parquet") for index in range(2)
    ]
    for files in (
        data_files.directory,
        data_files.directory / "**/*.parquet",
        data_files.directory / "year=1",
        shards,
    ):
        with raises_input_error(table_format, "export a snapshot"):
            data_files.load(files)


@pytest.mark.parametrize(
    "make_content",
    [lambda y: f"x,y\n1,{y}\n", lambda y: f"{y} 1:1\n", lambda y: pa.table({"x": [1], "y": [y]})],
    ids=["text", "LibSVM", "Parquet"],
)
def test_shard_replaced_while_loading_is_reported(data_files, make_content):
    shards = [data_files.save(make_content(1)) for _ in range(2)]
    replacement = data_files.save(make_content(2))
    source = FileSource(
        list(map(str, shards)), ReadSettings(), DialectHints(), None, data_files.comm, data_files.pool
    )
    data_files.comm.allgather(None)  # After this barrier, every rank has opened the old files.
    data_files.comm.allgather(data_files.comm.is_master and replacement.replace(shards[1]))
    with raises_input_error("file1 changed while it was being read"), data_files.comm.propagate_errors():
        list(source.read_chunks(source.names, []))
