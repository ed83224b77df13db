"""LibSVM files that are mostly zeros are kept as sparse rows, and are the same table as their dense form."""

import numpy as np
import pytest

from mpigbdt.dataset.table import Labels, SparseRows, Table
from mpigbdt.io.loading import load_training_data
from mpigbdt.jobs.config_loading import load_config
from mpigbdt.parallel.queries import build_query_exchange
from tests.support.data_files import format_csv, raises_input_error, replace_nan_with_none
from tests.support.sparse_tables import format_libsvm, make_sparse_table

pytestmark = pytest.mark.multi_rank

MATRIX, TARGET = make_sparse_table(90, 50)
LIBSVM_TEXT = format_libsvm(MATRIX, TARGET)
CSV_TEXT = format_csv(np.column_stack([TARGET, MATRIX.toarray()]).tolist())


@pytest.mark.parametrize(
    ("settings", "is_sparse"),
    [
        ({}, True),
        ({"ignore": [1, "column_33", -1]}, True),
        ({"missing": ["-2", "0.1"]}, True),
        ({"split_by": 3, "missing": ["nan"], "ignore": [2]}, True),
        ({"missing": ["0"]}, False),
        ({"categorical": [2]}, False),
    ],
)
def test_libsvm_and_csv_load_the_same_table(data_files, settings, is_sparse):
    files = (
        LIBSVM_TEXT.replace(" 3:nan", " 3:7"),
        format_csv(parse_line_without_nan(line) for line in CSV_TEXT.splitlines()),
    )
    sparse, dense = (data_files.load(text, target=0, valid=text, **settings) for text in files)
    assert (sparse.is_sparse, dense.is_sparse) == (is_sparse, False)
    assert (sparse.identity, sparse.columns) == (dense.identity, dense.columns)
    assert sparse.valid.columns == dense.valid.columns == dense.columns


def parse_line_without_nan(line):
    """Split a CSV line into cells, with 7 instead of NaN in column 3."""
    return [7.0 if (index, cell) == (3, "nan") else cell for index, cell in enumerate(line.split(","))]


def test_the_fingerprint_depends_on_values_rows_and_columns(data_files):
    texts = ["1 9:1\n2 1:3\n", "1 9:2\n2 1:3\n", "1 1:3\n2 9:1\n", "1 9:1\n2 2:3\n", "1 9:1\n2 1:3 4:nan\n"]
    assert len({data_files.load(text, target=0).identity[1] for text in texts}) == len(texts)
    assert (
        data_files.load("1 9:1 3:0\n2 4:-0.0 1:3\n", target=0).identity
        == data_files.load(texts[0], target=0).identity
    )


def test_libsvm_and_csv_have_the_same_v1_fingerprint(data_files):
    matrix, target = make_sparse_table(40, 600)
    files = format_libsvm(matrix, target), format_csv(np.column_stack([target, matrix.toarray()]).tolist())
    sparse, dense = (data_files.load(text, target=0) for text in files)
    assert sparse.is_sparse and sparse.former_fingerprint() == dense.former_fingerprint()


def test_dropped_rows_and_columns(data_files):
    lines = ["1 2:nan 30:5", "2 2:nan 3:nan", "4:1", "4 2:nan", "5 1:1 2:8"]
    data_files.save("1\n2\n1\n1\n0\n", "some.svm.weight")
    table = data_files.load(data_files.save("\n".join(lines), "some.svm"), target=0)
    assert table.is_sparse and (table.row_ids, table.weight) == ([0, 1, 3], [1, 2, 1])
    assert "left out 'column_2': no values" in table.summary_lines and len(table.columns) == 29
    assert (table.columns["column_3"], table.columns["column_30"]) == ([0, None, 0], [5, 0, 0])


def test_validation_files_of_other_widths_and_forms(data_files):
    valid = ["1 2:5\n", "1 2:6 50:7 51:8 900000:1\n", CSV_TEXT]
    for files, expected in [
        (valid[0], [5]),
        (valid[:2], [5, 6]),
        (valid[2], replace_nan_with_none(MATRIX[:, 1].toarray())),
    ]:
        table = data_files.load(LIBSVM_TEXT, target=0, valid=files)
        assert len(table.valid.columns) == 50 and table.valid.columns["column_2"] == expected


def test_a_validation_file_has_its_weights_although_training_had_none(data_files):
    data_files.save("3\n0\n0.5\n", "valid.svm.weight")
    valid = data_files.save("1 1:1\n2 1:2\n3 1:3\n", "valid.svm")
    for train in (LIBSVM_TEXT, "1 1:1\n2 1:2\n7 1:3\n"):
        table = data_files.load(train, target=0, valid=valid, objective="huber")
        assert (table.weight, table.valid.weight, table.valid.target) == (None, [3, 0.5], [1, 3])


def test_queries_in_an_indexed_column_shift_no_feature(data_files):
    text = "1 1:5 2:1 3:6\n0 1:7 2:1 3:8\n"
    table = data_files.load(text, target=0, group=2, valid=text, objective="lambdarank")
    assert (
        data_files.read_for_model(table.schema, text)
        == table.valid.columns
        == {"column_1": [5, 7], "column_3": [6, 8]}
    )


def test_a_table_of_the_maximum_width(data_files):
    path = data_files.save(f"1 1:2 7:1 {2**24}:3\n2 5:nan 7:4 8:0.1\n")
    data = {"train": str(path), "valid": str(path), "target": 0, "ignore": ["column_2"], "weight": 7}
    loaded = load_training_data(load_config({"data": data}), data_files.comm, data_files.pool)
    schema = loaded.schema
    assert (len(schema.columns), len(schema.features), schema.get_category_counts()) == (
        2**24 + 1,
        2**24 - 2,
        {},
    )
    assert [schema.find_feature_index(column) for column in (1, "column_5", 8, -1)] == [0, 3, 5, 2**24 - 3]
    assert [feature.name for feature in schema.features[:6]] == [
        f"column_{index}" for index in (1, 3, 4, 5, 6, 8)
    ]
    for rows in (loaded.train.columns, loaded.valid.columns):
        assert (rows.width, rows.values.dtype) == (2**24 - 2, np.float64)
        assert np.concatenate(data_files.comm.allgather(rows.features)).tolist() == [0, 2**24 - 3, 3, 5]
    with raises_input_error("'column_2' is not a feature"):
        schema.find_feature_index(2)
    with raises_input_error("has no column 'colour'"):
        schema.find_feature_index("colour")


@pytest.mark.parametrize(
    ("files", "settings", "phrase"),
    [
        (f"1 {2**24 + 1}:1\n", {}, "line 1: index 16777217 is too large"),
        (f"1 0:1 {2**24}:1\n", {}, "the limit is 16,777,216 columns"),
        ("1 200000:1\n", {"categorical": [3]}, "their zeros, which data.categorical needs"),
        ("1 200000:1\n", {"missing": ["0"]}, "their zeros, which 0 in data.missing needs"),
        (["1 200000:1\n", "a,b\n1,2\n"], {}, "is not a LibSVM file"),
        ("1 200000:1\n", {"valid": "a,b\n1,2\n"}, "is not a LibSVM file"),
    ],
)
def test_unsupported_wide_tables_are_rejected(data_files, files, settings, phrase):
    with raises_input_error(phrase):
        data_files.load(files, target=0, **settings)


def test_rows_move_with_their_queries(comm):
    local_rows = np.array_split(np.arange(90), comm.size)[comm.rank]
    dense = MATRIX.toarray()
    group = local_rows * 7 % 11
    table = Table(
        SparseRows.from_columns(list(dense[local_rows].T)),
        Labels(TARGET[local_rows], group=group),
        local_rows,
    )
    redistributed = table.redistribute_rows(build_query_exchange(group, local_rows, comm), comm)
    assert not np.array_equal(redistributed.row_ids, local_rows)
    assert np.array_equal(redistributed.columns.to_dense().T, dense[redistributed.row_ids], equal_nan=True)
