"""`data.sample_fraction`. `data_files.load` also compares each table with that of a single process."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from mpigbdt.io.loading import load_training_data
from mpigbdt.jobs.config_loading import load_config
from tests.support.data_files import format_csv, raises_input_error

pytestmark = pytest.mark.multi_rank

ROW_COUNT = 3_000
ROWS = np.arange(ROW_COUNT)
COLUMNS = {"x": ROWS + 0.5, "y": ROWS % 7 + 0.25, "user": ROWS * 7 % 200, "w": ROWS % 3}
CSV_ROWS = list(zip(*COLUMNS.values(), strict=True))
CSV = format_csv([COLUMNS, *CSV_ROWS])


def test_sample_is_the_same_in_every_format(data_files):
    table = data_files.load(CSV, sample_fraction=0.2)
    assert 520 < len(table.row_ids) < 680
    assert table.columns["x"] == [row + 0.5 for row in table.row_ids]
    assert f"left out {ROW_COUNT - len(table.row_ids):,} rows by data.sample_fraction" in table.summary_lines
    shards = [format_csv([COLUMNS, *CSV_ROWS[:1000]], end="\n\n"), pa.table(COLUMNS)[1000:]]
    for files in (pa.table(COLUMNS), shards):
        assert data_files.load(files, sample_fraction=0.2).identity == table.identity
    local_rows = np.array_split(ROWS, data_files.comm.size)[data_files.comm.rank]
    for frame in (COLUMNS, {name: values[local_rows] for name, values in COLUMNS.items()}):
        config = load_config({"data": {"train": frame, "target": "y", "sample_fraction": 0.2}})
        assert load_training_data(config, data_files.comm, data_files.pool).fingerprint == table.identity[1]
    assert set(data_files.load(CSV, sample_fraction=0.05).row_ids) < set(table.row_ids)


@pytest.mark.parametrize("role", ["split_by", "group"])
def test_groups_are_sampled_whole(data_files, role):
    table = data_files.load(CSV, sample_fraction=0.3, **{role: "user"})
    users = set(COLUMNS["user"][table.row_ids])
    assert 40 < len(users) < 80
    assert table.row_ids == [row for row in ROWS if COLUMNS["user"][row] in users]
    assert data_files.load(pa.table(COLUMNS), sample_fraction=0.3, **{role: "user"}).row_ids == table.row_ids


def test_other_exclusions_do_not_change_the_sample(data_files):
    sampled_rows = data_files.load(CSV, sample_fraction=0.2).row_ids
    rows = [(x, y if row % 5 else "", user, w) for row, (x, y, user, w) in enumerate(CSV_ROWS)]
    table = data_files.load(format_csv([COLUMNS, *rows]), sample_fraction=0.2, weight="w", valid=CSV)
    assert table.row_ids == [row for row in sampled_rows if row % 5 and row % 3]
    assert table.weight == [row % 3 for row in table.row_ids]
    assert len(table.valid.row_ids) == np.count_nonzero(COLUMNS["w"])


def test_side_files_follow_the_sample(data_files):
    path = data_files.save("".join(f"{row % 3} {row % 9 + 1}:{row + 1}\n" for row in range(600)), "a.svm")
    data_files.save("".join(f"{row + 1}\n" for row in range(600)), "a.svm.weight")
    data_files.save("6\n" * 100, "a.svm.query")
    table = data_files.load(path, 0, "lambdarank", sample_fraction=0.25)
    assert table.is_sparse
    assert table.weight == [row + 1 for row in table.row_ids]
    assert set(np.bincount(np.array(table.row_ids) // 6)) == {0, 6}


def test_empty_sample_is_rejected(data_files):
    with raises_input_error("has no rows", "in the sample", "increase data.sample_fraction"):
        data_files.load(CSV, sample_fraction=1e-9)


def test_memory_does_not_grow_with_the_file(data_files):
    def measure_peak_bytes(row_count):
        values = np.arange(row_count) + 0.5
        path = data_files.save(pa.table({"x": values, "y": np.where(values % 4 < 1, np.nan, values % 10)}))
        config = load_config({"data": {"train": path, "target": "y", "sample_fraction": 0.001}})
        tracemalloc.start()
        try:
            load_training_data(config, data_files.comm, data_files.pool)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    data_files.load(pa.table(COLUMNS), sample_fraction=0.5)  # This loads the kernels.
    assert measure_peak_bytes(2_000_000) < 4_000_000
