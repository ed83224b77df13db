"""LibSVM files and their side files."""

import gzip

import pytest

from tests.support.data_files import format_csv, raises_input_error

pytestmark = pytest.mark.multi_rank

ONE_BASED_TEXT = "# a comment\n1 1:0.5 3:nan  # 4:9\n\n0 2:-1e2\r\n+1\n0 3:7\t1:2\n"
ZERO_BASED_TEXT = "1 0:0.5 2:nan\n0 1:-1e2\n1\n0 0:2 2:7\n"
EXPECTED_COLUMNS = [[0.5, 0, 0, 2], [0, -100, 0, 0], [None, 0, 0, 7]]


def test_one_based_file_equals_a_csv_without_a_header(data_files):
    table = data_files.load(ONE_BASED_TEXT, target=0)
    assert (list(table.columns.values()), table.target) == (EXPECTED_COLUMNS, [1, 0, 1, 0])
    dense_csv = format_csv(zip(table.target, *EXPECTED_COLUMNS, strict=True))
    assert table.identity == data_files.load(dense_csv, target=0).identity
    assert table.identity == data_files.load(gzip.compress(ONE_BASED_TEXT.encode()), target="label").identity


def test_zero_based_file_starts_at_column_0(data_files):
    table = data_files.load(ZERO_BASED_TEXT, target=0)
    assert table.columns == dict(zip(["column_0", "column_1", "column_2"], EXPECTED_COLUMNS, strict=True))
    dense_csv = format_csv([table.schema.columns, *zip(table.target, *EXPECTED_COLUMNS, strict=True)])
    assert table.identity == data_files.load(dense_csv, target=0).identity


def test_prediction_input_may_have_absent_or_extra_indices(data_files):
    zero_based_schema = data_files.load(ZERO_BASED_TEXT, target=0).schema
    one_based_schema = data_files.load(ONE_BASED_TEXT, target=0).schema
    assert list(data_files.read_for_model(zero_based_schema, "0 1:5\n").values()) == [[0], [5], [0]]
    assert list(data_files.read_for_model(one_based_schema, "0 1:5\n").values()) == [[5], [0], [0]]
    assert list(data_files.read_for_model(one_based_schema, "2:5 9:1\n").values()) == [[0], [5], [0]]


def test_ambiguous_indices_require_data_first_index(data_files):
    schema = data_files.load("a,b,c,y\n1,2,3,4\n").schema
    assert data_files.read_for_model(schema, "0 1:5 3:6\n") == {"a": [5], "b": [0], "c": [6]}
    with raises_input_error("data.first_index"):
        data_files.read_for_model(schema, "0 1:5\n")
    assert data_files.read_for_model(schema, "0 1:5\n", first_index=0) == {"a": [0], "b": [5], "c": [0]}


def test_queries_come_from_qid_or_a_side_file(data_files):
    qid_table = data_files.load("2 qid:7 1:1\n0 qid:8 1:2\n1 qid:7 1:3\n", target=0, objective="lambdarank")
    assert qid_table.group[0] == qid_table.group[2] != qid_table.group[1]
    for name in "ab":
        data_files.save("2 1:1\n# no row\n0 1:2\n1 1:3\n", f"rank.{name}")
        data_files.save("2\n1\n", f"rank.{name}.query")
    groups = data_files.load(data_files.directory / "rank.*", target=0, objective="lambdarank").group
    assert [groups.index(group) for group in groups] == [0, 0, 2, 3, 3, 5]
    data_files.save("2\n2\n", "rank.b.query")
    with raises_input_error("rank.b.query accounts for 4 rows", "has 3"):
        data_files.load(data_files.directory / "rank.b", target=0)


def test_ranking_requires_queries_and_valid_grades(data_files):
    with raises_input_error("lambdarank needs data.group"):
        data_files.load(ONE_BASED_TEXT, target=0, objective="lambdarank")
    with raises_input_error("line 1", "a grade from 0 to 31"):
        data_files.load("32 qid:1 1:1\n", target=0, objective="lambdarank")


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("1 5000000000:1", "the limit is 16,777,216 columns"),
        ("1 2:", "'2:' is not a LibSVM index:value pair"),
        ("1 -2:1", "'-2:1' is not"),
        ("1 2 3", "'2' is not"),
        ("1 2:abc", "index 2: 'abc' is not a number"),
        ("1 2:1 2:3", "index 2 occurs twice"),
    ],
)
def test_malformed_last_line_is_reported(data_files, line, phrase):
    with raises_input_error("line 21", phrase):
        data_files.load("1 1:1 2:2\n0 1:3\n" * 10 + line, target=0)


def test_target_must_be_the_label(data_files):
    with raises_input_error("data.target", "its label"):
        data_files.load(ONE_BASED_TEXT, target=-1)


def test_weights_and_initial_scores_come_from_side_files(data_files):
    for name in "ab":
        data_files.save("2 1:1\n# no row\n0 1:2 2:5\n1 1:3\n", f"set.{name}")
        data_files.save("0.5\n1e1\n2\n", f"set.{name}.weight")
    table = data_files.load(data_files.directory / "set.*", target=0, valid=data_files.directory / "set.a")
    assert (table.weight, table.valid.weight) == ([0.5, 10, 2] * 2, [0.5, 10, 2])
    assert data_files.read_for_model(table.schema, "0 2:7\n") == {"column_1": [0], "column_2": [7]}
    data_files.save("-1\n0\n1\n", "set.a.init")
    assert data_files.load(data_files.directory / "set.a", target=0).offset == [-1, 0, 1]
    assert list(data_files.load(data_files.directory / "set.a", target=0, weight=1).columns) == ["column_2"]
    for weights, phrase in [("1\n2\n", "accounts for 2 rows"), ("1\nx\n2\n", "line 2: 'x' is not a number")]:
        data_files.save(weights, "set.b.weight")
        with raises_input_error("set.b.weight", phrase):
            data_files.load(data_files.directory / "set.b", target=0)
