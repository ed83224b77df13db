"""The columns of a file are matched to the schema of an existing model."""

import pyarrow as pa
import pytest

from mpigbdt.dataset.schema import Feature, Schema
from mpigbdt.io.formats import base
from mpigbdt.io.loading import load_training_data
from mpigbdt.jobs.config_loading import load_config
from tests.support.data_files import format_csv, raises_input_error

pytestmark = pytest.mark.multi_rank

FEATURES = (Feature("size"), Feature("kind", "categorical", ("a", "b", "c")))
SCHEMA = Schema(FEATURES, ("id", "size", "y", "kind"), {"target": "y"}, ("no", "yes"))


def make_categorical_schema(*levels):
    """Return a schema whose only feature, x, has the categories `levels`."""
    return Schema((Feature("x", "categorical", levels),), ("x", "y"), {"target": "y"})


@pytest.mark.parametrize(
    "content",
    [
        "id,size,y,kind\n7,1.5,no,c\n8,2,yes,a\n",
        "kind;other;size\nc;?;1,5\na;text;2\n",
        "7,1.5,no,c\n8,2,yes,a\n",
        "A title\n7\t1.5\tc\n8\t2\ta\n",
        "1.5,c\n2,a\n",
        ["1.5,c\n", "size,kind\n", "kind,size\na,2\n"],
        pa.table({"kind": ["c", "a"], "extra": [[1], []], "size": [1.5, 2]}),
    ],
    ids=["same", "reordered", "no header", "no target", "only features", "shards", "parquet"],
)
def test_columns_are_found_by_name_or_position(data_files, content):
    assert data_files.read_for_model(SCHEMA, content) == {"size": [1.5, 2], "kind": [2, 0]}


def test_a_needed_column_is_absent(data_files):
    with raises_input_error("no column 'size', which the model needs; did you mean 'sizes'?"):
        data_files.read_for_model(SCHEMA, "sizes,kind\n1,a\n")
    with raises_input_error("no column 'y', which holds the target"):
        data_files.read_for_model(SCHEMA, "size,kind\n1,a\n", labelled=True)
    with raises_input_error("has 5 columns to match by position"):
        data_files.read_for_model(SCHEMA, "1,2,3,4,5.5\n")


def test_text_in_a_numeric_column(data_files):
    with raises_input_error("line 3, column 'size': 'big' is not a number"):
        data_files.read_for_model(SCHEMA, "size,kind\n1,a\nbig,b\n")


def test_a_new_category_is_missing(data_files):
    assert data_files.read_for_model(SCHEMA, "size,kind\n1,c\n1,z\n")["kind"] == [2, None]


def test_a_single_column_may_hold_spaces_and_commas(data_files):
    assert data_files.read_for_model(make_categorical_schema("a b", "c d"), "x\nc d\na b\nc d\n")["x"] == [
        1,
        0,
        1,
    ]
    assert data_files.read_for_model(Schema((Feature("x"),), ("x", "y")), "x\n1,5\n2,5\n")["x"] == [1.5, 2.5]


def test_a_header_whose_names_are_also_class_labels(data_files):
    schema = Schema((Feature("a"), Feature("b")), ("a", "b", "y"), {"target": "y"}, ("a", "b", "y"))
    assert data_files.read_for_model(schema, "a,b,y\n1,2,a\n") == {"a": [1], "b": [2]}


def test_empty_rows_are_preserved(data_files):
    assert data_files.read_for_model(SCHEMA, "size,kind\n,\n1,a\n")["size"] == [None, 1]
    assert data_files.read_for_model(make_categorical_schema("a", "b"), "x\nb\n\na\n\n\n")["x"] == [
        1,
        None,
        0,
    ]
    assert data_files.read_for_model(make_categorical_schema("a", "b"), "b\nb\n")["x"] == [1, 1]


@pytest.mark.parametrize(
    "content", ["x\n7\n1.0\n", "x\n007\n1\n", pa.table({"x": [7, 1]}), pa.table({"x": [7.0, 1.0]})], ids=type
)
def test_a_category_that_is_a_number_is_found_by_its_value(data_files, content):
    assert data_files.read_for_model(make_categorical_schema("007", "1", "A"), content)["x"] == [0, 1]


def test_a_number_that_matches_two_categories(data_files):
    with raises_input_error("row 1, column 'x': '7' may mean '007' or '07'"):
        data_files.read_for_model(make_categorical_schema("007", "07"), pa.table({"x": [7]}))


def test_class_labels_are_encoded_or_rejected(data_files):
    assert data_files.read_for_model(SCHEMA, "size,kind,y\n1,a,yes\n2,a,\n3,a,no\n", labelled=True)[
        "target"
    ] == [
        1,
        0,
    ]
    with raises_input_error("line 2", "'yes.' is not a known label; training had 'no', 'yes'"):
        data_files.read_for_model(SCHEMA, "size,kind,y\n1,a,yes.\n", labelled=True)


def test_prediction_needs_the_exposure(data_files):
    schema = Schema((Feature("x"),), ("x", "e", "y"), {"target": "y", "exposure": "e"})
    assert data_files.read_for_model(schema, "e,x\n1,5\n") == {"x": [5], "offset": [0]}
    with raises_input_error("no column 'e'"):
        data_files.read_for_model(schema, "x\n5\n")


def test_kept_columns_are_the_original_tokens(data_files):
    columns = data_files.read_for_model(SCHEMA, "id,size,kind\n007,1.50,a\nNA,,b\n", keep=["id", "size"])
    assert (columns["kept id"], columns["kept size"], columns["size"]) == (
        ["007", "NA"],
        ["1.50", ""],
        [1.5, None],
    )


@pytest.mark.parametrize("file_format", ["text", "parquet"])
def test_many_batches_keep_their_order(data_files, monkeypatch, file_format):
    monkeypatch.setattr(base, "_CHUNK_CELL_COUNT", 1)
    sizes = list(range(30_000))
    table = pa.table({"size": sizes, "kind": ["a"] * len(sizes)})
    content = (
        table
        if file_format == "parquet"
        else format_csv([("size", "kind"), *((size, "a") for size in sizes)])
    )
    assert data_files.read_for_model(SCHEMA, content)["size"] == sizes


def test_a_new_category_is_reported_from_any_rank(data_files, capsys):
    rows = [("x", "y"), *(("ab"[index % 2], index) for index in range(99))]
    files = {
        "train": data_files.save(format_csv(rows)),
        "valid": data_files.save(format_csv([*rows, ("z", 1)])),
    }
    load_training_data(load_config({"data": {**files, "target": "y"}}), data_files.comm, data_files.pool)
    assert ("new categories, such as 'z'" in capsys.readouterr().err) == data_files.comm.is_master


def test_a_row_index_is_not_matched_by_position(data_files):
    schema = Schema((Feature("column_1"),), ("column_0", "column_1"), {"target": "column_0"})
    assert data_files.read_for_model(schema, ",a,b\n0,5,7\n1,6,8\n", labelled=True) == {
        "column_1": [7, 8],
        "target": [5, 6],
    }


def make_numeric_schema(*columns):
    """Return a schema with the numeric features a and b, for a training file of `columns`."""
    return Schema((Feature("a"), Feature("b")), columns, {"target": "y"})


def test_one_column_fewer_means_that_the_target_is_absent(data_files, capsys):
    assert data_files.read_for_model(make_numeric_schema("id", "a", "b", "y"), "1.5,2,7\n2.5,3,8\n") == {
        "a": [2, 3],
        "b": [7, 8],
    }
    assert ("table's without 'y'. data.columns" in capsys.readouterr().err) == data_files.comm.is_master
    assert data_files.read_for_model(make_numeric_schema("a", "b", "y"), "1,2.5,7\n2,3.5,8\n") == {
        "a": [1, 2],
        "b": [2.5, 3.5],
    }
    assert not capsys.readouterr().err


def test_names_in_another_case(data_files):
    columns = data_files.read_for_model(SCHEMA, "Kind,SIZE\nc,1.50\n", keep=["SIZE"])
    assert columns == {"size": [1.5], "kind": [2], "kept SIZE": ["1.50"]}
    assert data_files.read_for_model(SCHEMA, "kind,SIZE,size\nc,1,2\n")["size"] == [2]
    assert data_files.read_for_model(make_categorical_schema("a", "b"), "X\nb\n")["x"] == [1]
    with raises_input_error("no column 'size'"):
        data_files.read_for_model(SCHEMA, "kind,SIZE,Size\nc,1,2\n")
    with raises_input_error("no column 'a'"):
        data_files.read_for_model(make_numeric_schema("a", "A", "b", "y"), "A,b\n1,2\n")


def test_only_new_numbered_categories_do_not_indicate_shifted_columns(data_files):
    store = Feature("store", "categorical", ("1", "2", "3"))
    schema = Schema((store, Feature("price")), ("id", "store", "price", "y"), {"target": "y"})
    assert data_files.read_for_model(schema, "1,51,9.5\n2,51,8.0\n", header=False)["price"] == [9.5, 8]


def test_a_category_in_another_case(data_files):
    schema = make_categorical_schema("AB", "ab", "low", "none")
    assert data_files.read_for_model(schema, "x\nLow\nAb\nab\nNone\nNONE\n")["x"] == [2, None, 1, None, 3]
