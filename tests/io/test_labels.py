"""Targets, classes and the other columns with a role."""

import math

import numpy as np
import pyarrow as pa
import pytest

from mpigbdt.parallel import memory
from tests.support.data_files import format_csv, raises_input_error

pytestmark = pytest.mark.multi_rank


def format_labeled_csv(*labels):
    """Return a table with the target `labels`, and a feature that holds the row index."""
    return format_csv([("x", "y"), *enumerate(labels)])


@pytest.mark.parametrize(
    ("classes", "objective"),
    [
        (("1", "2", "10"), "softmax"),
        (("-1", "1"), "logistic"),
        (("cat", "dog"), "softmax"),
        (("no", "Yes"), "logistic"),
        (("False", "True"), "logistic"),
        (("false", "true"), "auto"),
        (("01", "02"), "auto"),
        (("High", "Low", "None"), "auto"),
    ],
)
def test_labels_keep_their_text_and_are_sorted(data_files, classes, objective):
    table = data_files.load(
        format_labeled_csv(*(label for label in reversed(classes) for _ in range(4))), objective=objective
    )
    assert table.schema.classes == classes
    assert table.target == [index for index in reversed(range(len(classes))) for _ in range(4)]


@pytest.mark.parametrize(
    ("labels", "objective"),
    [((3, 5, 3), "logistic"), ("aba", "logistic"), ("abc", "softmax"), ((1, 2, 3), "squared_error"),
     ((4, 4), "squared_error"), ((1, "1.0", 0, "+1"), "logistic")],
)  # fmt: skip
def test_auto_objective_is_chosen_from_the_labels(data_files, labels, objective):
    assert data_files.load(format_labeled_csv(*labels)).objective == objective


def test_a_label_is_the_same_in_any_format(data_files):
    arrow_table = pa.table({"x": [0, 1, 2], "y": [1.0, 0.0, 1.0]})
    assert data_files.load(format_labeled_csv(1, 0, 1)).identity == data_files.load(arrow_table).identity
    assert (
        data_files.load(format_labeled_csv("1.0", "0.0", "+1"), objective="logistic").identity
        == data_files.load(arrow_table).identity
    )


def test_data_positive_selects_the_positive_class(data_files):
    assert data_files.load(format_labeled_csv("no", "yes")).schema.positive == 1
    assert data_files.load(format_labeled_csv("no", "yes"), positive="no").schema.positive == 0
    assert data_files.load(format_labeled_csv("0.0", "1.0"), positive=0).schema.positive == 0
    with raises_input_error("data.positive is 'maybe'", "'no', 'yes'"):
        data_files.load(format_labeled_csv("no", "yes"), positive="maybe")


def test_rows_without_a_target_are_dropped_but_consume_a_row_id(data_files, capsys):
    table = data_files.load(format_labeled_csv(1.5, "", "NA", 2.5, "None", 3.5))
    assert (table.target, table.row_ids, table.columns["x"]) == ([1.5, 2.5, 3.5], [0, 3, 5], [0, 3, 5])
    assert ("left out 3 rows with a missing target" in capsys.readouterr().err) == data_files.comm.is_master
    assert data_files.load(format_labeled_csv("yes", "?", "no", "NA")).row_ids == [0, 2]


def test_dropped_rows_add_no_level_and_no_error(data_files):
    text = "x,c,w,y\n1,a,1,1\n2,b,0,2\nTotal,c,,\n4,d,2,4\n5,a,2,5\n"
    table = data_files.load(text, weight="w")
    assert (table.columns, table.weight) == ({"x": [1, 4, 5], "c": [0, 1, 0]}, [1, 2, 2])


def test_validation_labels_are_the_training_classes(data_files):
    assert data_files.load(format_labeled_csv(5, 7, 5), valid=format_labeled_csv(7, "7.0")).valid.target == [
        1,
        1,
    ]
    with raises_input_error("file3, line 3", "'9' is not a known label; training had '5', '7'"):
        data_files.load(format_labeled_csv(5, 7, 5), valid=format_labeled_csv(7, 9))


@pytest.mark.parametrize(
    ("last_target", "objective", "phrase"),
    [
        (-1, "poisson", "0 or more, but it is -1"),
        (-1, "tweedie", "0 or more"),
        (0, "gamma", "above 0"),
        ("inf", "auto", "but it is inf"),
        (1e101, "huber", "within ±1e+100"),
        ("abc", "auto", "'abc' is not a number"),
        ("abc", "squared_error", "'abc' is not a number"),
    ],
)
def test_invalid_target_in_the_last_row_is_rejected(data_files, last_target, objective, phrase):
    with raises_input_error("line 101, column 'y'", phrase):
        data_files.load(format_labeled_csv(*range(1, 100), last_target), objective=objective)


@pytest.mark.parametrize(
    ("labels", "objective", "phrase"),
    [((1, 2, 3), "logistic", "needs two labels"), ("aa", "auto", "only the label 'a'"),
     (range(1001), "softmax", "more than 1,000 labels")],
)  # fmt: skip
def test_invalid_class_count_is_rejected(data_files, labels, objective, phrase):
    with raises_input_error(phrase):
        data_files.load(format_labeled_csv(*labels), objective=objective)


@pytest.mark.parametrize(
    ("role", "cell"),
    [("weight", "inf"), ("weight", ""), ("exposure", 0), ("offset", "inf"), ("group", ""), ("time", "NA")],
)
def test_invalid_value_in_a_role_column_is_rejected(data_files, role, cell):
    with raises_input_error("line 3, column 'r'"):
        data_files.load(f"x,r,y\n1,1,1\n2,{cell},2\n", **{role: "r"})


def test_role_columns_are_read(data_files):
    rows = [
        ("x", "o", "e", "q", "s", "t", "y"),
        *(
            (index, index, 2, f"q{index % 2}", index // 2, f"1970-01-0{index + 1}", index)
            for index in range(4)
        ),
    ]
    table = data_files.load(format_csv(rows), offset="o", exposure=2, group="q", split_by="s", time="t")
    assert list(table.columns) == ["x", "t"]
    assert table.schema.roles == {"target": "y", "offset": "o", "exposure": "e", "group": "q"}
    assert table.offset == pytest.approx([index + math.log(2) for index in range(4)])
    assert table.time == [86_400 * index for index in range(4)]
    assert table.group[0] == table.group[2] != table.group[1] == table.group[3]
    assert table.split_by[0] == table.split_by[1] != table.split_by[2] == table.split_by[3]


def test_large_integer_ids_remain_distinct(data_files):
    arrow_table = pa.table({"x": [1, 2, 3], "q": [2**60, 2**60 + 1, 2**60], "y": [0, 1, 2]})
    text = format_csv([arrow_table.column_names, *(row.values() for row in arrow_table.to_pylist())])
    assert len(set(data_files.load(arrow_table, group="q").group)) == 2
    assert data_files.load(text, group="q").identity == data_files.load(arrow_table, group="q").identity


def test_column_index_is_distinct_from_a_numeric_name(data_files):
    text = "a,0,b\n1,2,3\n4,5,7\n7,9,8\n"
    assert data_files.load(text, target=0, header=True).target == [1, 4, 7]
    assert data_files.load(text, target="0").target == [2, 5, 9]
    with raises_input_error("data.ignore", "no column at position 3"):
        data_files.load(text, target="b", ignore=3)
    with raises_input_error("data.weight and data.target are the same column"):
        data_files.load(text, target="b", weight=-1)


def test_table_over_the_memory_limit_is_rejected(data_files, monkeypatch):
    monkeypatch.setattr(memory, "get_host_memory_limit", lambda: 1000)
    monkeypatch.setattr(memory, "_MIN_CHECKED_BYTES", 0)
    with raises_input_error("100 rows and 1 features", "needs at least 2.0 kB", "has 1.0 kB"):
        data_files.load(format_labeled_csv(*range(100)))


@pytest.mark.parametrize("caption", ["Total", "Gesamt", ""])
def test_trailing_total_row_is_rejected(data_files, caption):
    rows = [("x", "y"), *(("ab"[index % 2], index + 100.25) for index in range(30))]
    csv_with_total = format_csv([*rows, (caption, 3442), ("", "")])
    with raises_input_error("line 32, column 'y'", "row of totals"):
        data_files.load(csv_with_total)
    with raises_input_error("line 32, column 'y'", "row of totals"):
        data_files.load(format_csv(rows), valid=csv_with_total)
    assert data_files.load(format_csv([*rows, (caption, 3000)])).target[-1] == 3000


def test_last_target_that_is_a_sum_by_chance_is_kept(data_files):
    for targets in ([1, -1] * 20 + [1, 1], [0] * 20 + [1, 1, 1, 3], [2**index for index in range(40)]):
        assert (
            data_files.load(format_csv([("x", "y"), *enumerate(targets)]), objective="huber").target
            == targets
        )


def make_sales_rows(row_count, start=0):
    """Return (category, amount) rows, beginning at index `start` of a fixed sequence."""
    return [("ab"[index % 2], 100.25 + index * 37 % 50) for index in range(start, start + row_count)]


def make_total_row(rows):
    """Return the row that sums the amounts of `rows`."""
    return "Total", sum(amount for _, amount in rows)


def make_subtotaled_rows(*sizes):
    """Return groups of `sizes` rows, each followed by its subtotal."""
    groups = [make_sales_rows(size, start) for start, size in enumerate(sizes)]
    return [row for rows in groups for row in [*rows, make_total_row(rows)]]


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ([make_total_row(make_sales_rows(30)), *make_sales_rows(30)], 2),
        ([*make_sales_rows(30), make_total_row(make_sales_rows(30)), ("Mean", 124), ("Count", 30)], 32),
        (make_subtotaled_rows(12, 40), 14),
        (make_subtotaled_rows(*[3] * 12), 5),
        (
            [
                *[make_total_row(make_sales_rows(9)), *make_sales_rows(9)] * 4,
                make_total_row(make_sales_rows(9) * 4),
            ],
            42,
        ),
    ],
    ids=["on top", "above a footer", "subtotals", "small groups", "pivot table"],
)
def test_leading_totals_and_subtotals_are_rejected(data_files, rows, line):
    with raises_input_error(f"line {line}, column 'y'", "row of totals"):
        data_files.load(format_csv([("x", "y"), *rows]))


def test_total_row_in_each_shard_is_rejected(data_files):
    shards = [format_csv([("x", "y"), *make_subtotaled_rows(size)]) for size in (20, 25, 22)]
    with raises_input_error("file0, line 22", "row of totals"):
        data_files.load(shards)


@pytest.mark.parametrize("period", [(0, 1, 2, 3), (1, 1, 2), (*[1] * 10, 10)])
def test_periodic_targets_are_not_totals(data_files, period):
    assert data_files.load(format_labeled_csv(*period * 30), objective="huber").target == [*period * 30]


def test_counts_and_heavy_tails_are_not_totals(data_files):
    rng = np.random.default_rng(0)
    for _ in range(10):
        for targets in (rng.poisson(1.5, 200), rng.pareto(1.1, 200).round(2)):
            assert data_files.load(format_labeled_csv(*targets), objective="huber").target == targets.tolist()


def format_exposure_csv(*targets):
    """Return a table with `targets`, and a constant exposure in column `e`."""
    return format_csv([("x", "e", "y"), *((index, 0.5, target) for index, target in enumerate(targets))])


@pytest.mark.parametrize(
    ("targets", "objective"),
    [((0, 1, 0), "poisson"), ((0, 1, 7), "poisson"), ((*range(2000), 0.5), "tweedie")],
)
def test_auto_objective_with_an_exposure(data_files, targets, objective):
    assert data_files.load(format_exposure_csv(*targets), exposure="e").objective == objective


@pytest.mark.parametrize(
    ("targets", "objective", "phrase"),
    [((1, 2), "huber", "log link"), ((0, 1), "logistic", "poisson"), ((1, -1), "auto", "0 or more"),
     ("ab", "auto", "labels")],
)  # fmt: skip
def test_an_exposure_needs_a_log_link(data_files, targets, objective, phrase):
    with raises_input_error("data.exposure", phrase):
        data_files.load(format_exposure_csv(*targets), exposure="e", objective=objective)


def test_nearly_unique_text_target_is_rejected(data_files):
    with raises_input_error("column 'y'", "differs in nearly every row", "data.target"):
        data_files.load(format_labeled_csv(*(f"row{index}" for index in range(397)), "row0", "row1", "row2"))
    assert (
        len(data_files.load(format_labeled_csv(*[f"class{index}" for index in range(35)] * 2)).schema.classes)
        == 35
    )


def test_na_is_a_class_only_in_a_target_with_blanks(data_files):
    table = data_files.load(format_labeled_csv(*["NA"] * 3000, "EU", "", "AS"))
    assert (table.schema.classes, len(table.target)) == (("AS", "EU", "NA"), 3002)
    assert (
        "left out 3,000 rows with a missing target, such as 'NA'"
        in data_files.load(format_labeled_csv(*["NA"] * 3000, "EU", "AS")).summary_lines
    )


@pytest.mark.parametrize("is_typed", [False, True])
def test_targets_that_collide_as_float64(data_files, is_typed):
    def make_table(targets):
        return (
            pa.table({"x": range(len(targets)), "y": targets}) if is_typed else format_labeled_csv(*targets)
        )

    targets = [*[0] * 3000, 2**60, 2**60 + 1]
    table = data_files.load(make_table(targets), objective="softmax", valid=make_table(targets[-2:]))
    assert table.schema.classes == ("0", str(2**60), str(2**60 + 1))
    assert table.target[-2:] == table.valid.target == [1, 2]
    for objective in ("auto", "huber"):
        with raises_input_error("column 'y'", "3 values would become 2"):
            data_files.load(make_table(targets), objective=objective)
