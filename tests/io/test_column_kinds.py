"""Numbers, dates, categories and missing values."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from mpigbdt.io.schema import inference, kinds
from tests.support.data_files import format_csv, format_csv_with_target, raises_input_error

pytestmark = pytest.mark.multi_rank


def to_epoch_seconds(*fields):
    """Return seconds since 1970 for the UTC year, month, day and optional time in `fields`."""
    return datetime(*fields, tzinfo=UTC).timestamp()


def test_default_missing_tokens_in_a_numeric_column(data_files):
    tokens = ["", " ", "NA", "N/A", "nan", "NaN", "null", "None", "#N/A", "?", " NA  "]
    assert data_files.load(format_csv_with_target(1, *tokens, 2.5)).columns["x"] == [1, *[None] * 11, 2.5]


def test_default_missing_tokens_in_a_categorical_column(data_files):
    table = data_files.load(format_csv_with_target("a", "NA", "None", "b", "a"))
    assert table.columns["x"] == [0, None, None, 1, 0]
    assert data_files.read_for_model(table.schema, "x\nNone\nNA\nb\n")["x"] == [None, None, 1]


def test_schema_stores_data_missing(data_files):
    rows = [("x", "region", "y"), (-999, "NA", 1), ("NA", "EU", 2), ("-999.0", "gone", 3), (4, "NA", 4)]
    table = data_files.load(format_csv(rows), missing=[-999, "gone"])
    assert table.columns == {"x": [None, None, None, 4], "region": [1, 0, None, 1]}
    assert data_files.read_for_model(table.schema, pa.table({"x": [-999], "region": ["NA"]})) == {
        "x": [None],
        "region": [1],
    }


def test_fraction_in_the_last_chunk_is_parsed(data_files):
    assert data_files.load(format_csv_with_target(*range(50_000), 1.6)).columns["x"][-2:] == [49_999, 1.6]
    assert (
        data_files.load(
            format_csv_with_target(*range(50_000), 1.6).replace(",", ";").replace(".", ",")
        ).columns["x"][-1]
        == 1.6
    )


@pytest.mark.parametrize("numbers", [range(70_000), [0, 1] * 25_000, range(3)], ids=len)
def test_invalid_token_after_numbers_is_rejected(data_files, numbers):
    text = data_files.save(format_csv_with_target(*numbers, "abc"))
    with raises_input_error(
        f"line {len(numbers) + 2}, column 'x': 'abc'", "data.missing", "data.categorical"
    ):
        data_files.load(text)
    assert data_files.load(text, missing="abc").columns["x"][-2:] == [numbers[-1], None]


def test_frequent_error_marker_among_numbers_is_rejected(data_files):
    with raises_input_error("line 3", "'-' is not a number"):
        data_files.load(format_csv_with_target(*(cell for index in range(30) for cell in (index, "-"))))
    with raises_input_error("line 3", "set data.missing to ['#DIV/0!']"):
        data_files.load(
            format_csv_with_target(
                *(cell for index in range(30) for cell in (index, ("#DIV/0!", "#VALUE!", "-")[index % 3]))
            )
        )


def test_column_with_many_text_cells_is_categorical(data_files):
    table = data_files.load(format_csv_with_target(*["007", "1.50"] * 3000, *["PC 17", "A/5"] * 1000))
    assert table.features["x"].levels == ("007", "1.50", "A/5", "PC 17")
    assert table.columns["x"] == [0, 1] * 3000 + [3, 2] * 1000


def test_numbers_are_stored_exactly(data_files):
    numbers = [20180130, 20180131, 1e-7, 1.7e308, float("-inf"), np.nextafter(1, 2).item(), 5e-324]
    assert data_files.load(format_csv_with_target(*numbers)).columns["x"] == numbers


def test_fingerprint_ignores_dtype_and_sign_of_zero(data_files):
    float32_table = pa.table({"x": pa.array([-0.0, 0.5, None], pa.float32()), "y": [-0.0, 1, 2]})
    assert (
        data_files.load(float32_table).identity
        == data_files.load(format_csv_with_target(0, 0.5, "")).identity
    )


def test_fingerprint_depends_on_values_row_order_and_levels(data_files):
    columns = [(1, 2, 3), (1, 3, 2), (1, 2, 3.0000001), (1, 2, ""), ("a", "b", "a"), ("a", "c", "a")]
    assert len({data_files.load(format_csv_with_target(*cells)).identity[1] for cells in columns}) == len(
        columns
    )


def test_spreadsheet_number_formats_are_parsed(data_files):
    cells = ['"$1,234.50"', "(12.5)", "\u22123", "7.00-", "12.5%", "1 234 567", "1'000.25", "+1.00E+05"]
    assert data_files.load(format_csv_with_target(*cells)).columns["x"] == [
        1234.5,
        -12.5,
        -3,
        -7,
        0.125,
        1234567,
        1000.25,
        1e5,
    ]
    assert data_files.load("x;y\n1.234,5;1\n1.000;2\n2,5 €;3\n").columns["x"] == [1234.5, 1000, 2.5]


def test_ambiguous_comma_requires_data_decimal(data_files):
    text = "x;y\n1,234;1\n5,678;2\n9;3\n"
    with raises_input_error("line 2", "'1,234'", "data.decimal"):
        data_files.load(text)
    assert data_files.load(text, decimal=",").columns["x"] == [1.234, 5.678, 9]
    assert data_files.load(text, decimal=".").columns["x"] == [1234, 5678, 9]


def test_ambiguous_period_requires_data_decimal(data_files):
    text = "x;y\n950;1\n1.250;2\n"
    with raises_input_error("'1.250'", "data.decimal"):
        data_files.load(text)
    assert data_files.load(text, decimal=",").columns["x"] == [950, 1250]
    with raises_input_error("'250.000'", "data.decimal"):
        data_files.load("x;y\n1;250.000\n2;199.500\n")


@pytest.mark.parametrize("mark", ".,")
def test_decimal_mark_that_first_occurs_in_the_last_row(data_files, mark):
    rows = [("x", "y"), *((index, index % 7) for index in range(1000))]
    with raises_input_error("line 1002", f"'1{mark}250' needs data.decimal"):
        data_files.load(format_csv([*rows, (f"1{mark}250", 1)], ";"))
    assert data_files.load(format_csv([*rows, (f"1{mark}25", 1)], ";")).columns["x"][-1] == 1.25


def test_measurements_with_a_unit_do_not_become_categories(data_files):
    with raises_input_error("'0.5 kg' is not a number"):
        data_files.load(format_csv_with_target(*(f"{index}.5 kg" for index in range(30))))


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M", "%d/%m/%Y %H:%M",
     "%m/%d/%y %I:%M %p", "%d-%b-%Y %H:%M", '"%B %d, %Y %H:%M"', "%d.%m.%y %H:%M",
     "%d%b%Y:%H:%M:%S", "%d-%b-%y %I.%M.%S.%f %p", "%a %b %e %H:%M:%S %Y"],
)  # fmt: skip
def test_dates_are_parsed_as_epoch_seconds(data_files, date_format):
    timestamps = [
        datetime(2024, 1, 2, tzinfo=UTC) + index * timedelta(hours=13, minutes=7) for index in range(25)
    ]
    table = data_files.load(
        format_csv_with_target(*(timestamp.strftime(date_format) for timestamp in timestamps), "NA")
    )
    assert table.features["x"].kind == "datetime"
    assert table.columns["x"] == [*(timestamp.timestamp() for timestamp in timestamps), None]


@pytest.mark.parametrize("date_format", ["%Y-%m", "%m/%Y", "%b %Y", "%B-%Y"])
def test_month_is_parsed_as_its_first_day(data_files, date_format):
    cells = [date(2024, month, 1).strftime(date_format) for month in (4, 1, 12)]
    assert data_files.load(format_csv_with_target(*cells)).columns["x"] == [
        to_epoch_seconds(2024, month, 1) for month in (4, 1, 12)
    ]


def test_utc_offsets_are_applied(data_files):
    cells = ["2024-03-01T12:00:00+02:00", "2024-03-01 10:00:00.25", "2024-03-01 04:30:00 -0530"]
    assert data_files.load(format_csv_with_target(*cells)).columns["x"] == [
        to_epoch_seconds(2024, 3, 1, 10) + index for index in (0, 0.25, 0)
    ]


def test_ambiguous_date_order_requires_day_first(data_files):
    text = format_csv_with_target("01/01/2024", "01/02/2024", "03/04/2024")
    with raises_input_error("line 3", "'01/02/2024'", "data.day_first"):
        data_files.load(text)
    assert data_files.load(text, day_first=True).columns["x"][1] == to_epoch_seconds(2024, 2, 1)
    with raises_input_error("line 3", "'01/31/2024'", "in the opposite order"):
        data_files.load(format_csv_with_target("31/01/2024", "01/31/2024", "02/03/2024"))


def test_invalid_token_among_dates_is_rejected(data_files):
    with raises_input_error("line 282", "'2024-02-30' is not a date"):
        data_files.load(
            format_csv_with_target(*[f"2024-02-{day:02} 10:00" for day in range(1, 29)] * 10, "2024-02-30")
        )


def test_unique_text_column_is_excluded(data_files, capsys):
    text = format_csv([("id", "x", "y"), *((f"c{index}", index % 2, index) for index in range(12))])
    assert list(data_files.load(text).columns) == ["x"]
    assert ("left out 'id': text that is unique" in capsys.readouterr().err) == data_files.comm.is_master
    assert list(data_files.load(text, categorical="id").columns) == ["id", "x"]


def test_max_category_count_is_enforced(data_files, monkeypatch):
    for module in (inference, kinds):
        monkeypatch.setattr(module, "MAX_CATEGORY_COUNT", 20)
    rows = [("id", "x", "y"), *((f"c{index}", index % 2, index) for index in range(3000))]
    assert list(data_files.load(format_csv(rows)).columns) == ["x"]
    with raises_input_error("'id' has more than 20 categories", "data.ignore"):
        data_files.load(format_csv([*rows, rows[1500]]))


@pytest.mark.parametrize("category_count", [33, 65, 257, 5000])
def test_sorted_categories_get_the_same_codes_on_every_rank(data_files, category_count):
    table = data_files.load(
        format_csv_with_target(*(f"c{index // 2:04}" for index in reversed(range(2 * category_count))))
    )
    assert table.columns["x"] == [index // 2 for index in reversed(range(2 * category_count))]


def test_numeric_categories_are_normalized_and_sorted(data_files):
    table = data_files.load(
        format_csv_with_target(10, "2.0", "007", 2, 12345678901234567891), categorical="x"
    )
    assert table.features["x"].levels == ("2", "007", "10", "12345678901234567891")
    assert data_files.load(format_csv_with_target("3.1", "3.10", "3.9"), categorical="x").columns["x"] == [
        0,
        1,
        2,
    ]


def test_parquet_types_match_their_csv_form(data_files):
    timestamp = datetime(2024, 5, 6, 7, 8, 9, 123456)
    columns = {
        "int8": (pa.array([-1, None, 3], pa.int8()), [-1, "", 3]),
        "uint64": (pa.array([2**63, 0, 1], pa.uint64()), [2**63, 0, 1]),
        "half": (pa.array(np.array([0.5, 1, 2], np.float16)), [0.5, 1, 2]),
        "decimal": (pa.array([Decimal("1.10"), None, Decimal("-1234567.89")]), [1.1, "", -1234567.89]),
        "bool": (pa.array([True, None, False]), ["TRUE", "", "false"]),
        "string": (pa.array([" b", "", "a"]), ["b", "", "a"]),
        "large": (pa.array(["b", None, "a"], pa.large_string()), ["b", "", "a"]),
        "binary": (pa.array([b"b", b"a", b"a"]), ["b", "a", "a"]),
        "dictionary": (pa.DictionaryArray.from_arrays([2, None, 0], ["z", "unused", "k"]), ["k", "", "z"]),
        "digits": (pa.array(["1", "2.5", None]), [1, 2.5, ""]),
        "date": (pa.array([date(1960, 1, 2), None, date(2024, 2, 29)]), ["1960-01-02", "", "2024-02-29"]),
        "stamp": (pa.array([timestamp, None, None], pa.timestamp("ns", "UTC")), [timestamp, "", ""]),
        "time": (pa.array([time(5, 25), None, time(0, 0, 1)]), ["05:25:00", "", "00:00:01"]),
        "duration": (pa.array([timedelta(minutes=2), None, timedelta(0)]), [120, "", 0]),
        "null": (pa.nulls(3), ["", "", ""]),
        "y": (pa.array([1, 2, 3]), [1.0, 2.0, 3.0]),
    }
    arrow_table = pa.table({name: array for name, (array, _) in columns.items()})
    text = format_csv([columns, *zip(*(cells for _, cells in columns.values()), strict=True)])
    assert data_files.load(arrow_table).identity == data_files.load(text).identity


def test_a_parquet_column_of_lists_cannot_be_a_feature(data_files):
    table = data_files.save(pa.table({"tags": [[1], [2, 3], []], "x": [1, 2, 3], "y": [1, 2, 3]}))
    with raises_input_error("column 'tags' has the type list", "data.ignore"):
        data_files.load(table, numeric="tags")
    assert data_files.load(table).columns == {"x": [1, 2, 3]}


def test_truncated_parquet_file_is_rejected(data_files):
    with raises_input_error("it is damaged"):
        data_files.load(data_files.save(pa.table({"x": [1], "y": [1]})).read_bytes()[:-20])


def format_id_csv(name, cells):
    """Return a table with `cells` in the column `name`, a feature `x` and a target `y`."""
    return format_csv([(name, "x", "y"), *((cell, row % 3, row / 4) for row, cell in enumerate(cells))])


@pytest.mark.parametrize("name", ["id", "store_id", "customerID"])
@pytest.mark.parametrize("first_id", [1, 2**60])
def test_integer_id_column_is_excluded_or_categorical(data_files, name, first_id):
    table = data_files.load(format_id_csv(name, range(first_id, first_id + 600)))
    assert list(table.columns) == ["x"]
    assert f"left out {name!r}: integers named like an id" in table.summary_lines
    assert "data.numeric" in table.summary_lines
    text = format_id_csv(name, [first_id + 10, first_id + 9, "", first_id + 10] * 5)
    table = data_files.load(text)
    assert table.identity == data_files.load(text, categorical=name).identity
    assert table.columns[name] == [1, 0, None, 1] * 5
    assert "data.numeric" in table.summary_lines


@pytest.mark.parametrize("settings", [{"numeric": "id"}, {"time": "id"}, {"model": {"monotone": {"id": 1}}}])
def test_setting_keeps_id_column_numeric(data_files, settings):
    assert data_files.load(format_id_csv("id", range(20)), **settings).columns["id"] == list(range(20))


def test_id_name_edge_cases(data_files, monkeypatch):
    assert data_files.load(format_id_csv("id", [*range(20), 0.5])).features["id"].kind == "numeric"
    assert data_files.load(format_id_csv("paid", range(20))).features["paid"].kind == "numeric"
    assert len(data_files.load(format_id_csv("id", range(20)), categorical="id").features["id"].levels) == 20
    with raises_input_error("model.interactions names 'id'", "data.numeric"):
        data_files.load(format_id_csv("id", range(20)), model={"interactions": [["id", "x"]]})
    with raises_input_error("'id' is in both"):
        data_files.load(format_id_csv("id", range(20)), numeric="id", categorical="id")
    with raises_input_error("line 2", "'a' is not a number"):
        data_files.load(format_id_csv("id", "aba"), numeric="id")
    for module in (kinds, inference):
        monkeypatch.setattr(module, "MAX_CATEGORY_COUNT", 20)
    assert list(data_files.load(format_id_csv("id", [*range(21)] * 3)).columns) == ["x"]


def test_columns_without_values_are_excluded(data_files):
    text = "a;y;;gone\n1;2;;NA\n3;4;;\n5;7;;NA\n"
    table = data_files.load(text, categorical="gone")
    assert "left out 'column_2', 'gone': no values" in table.summary_lines
    assert data_files.read_for_model(table.schema, "a\n9\n") == {"a": [9]}
    assert list(data_files.load(text, numeric="gone").columns) == ["a", "gone"]


def test_fortran_exponents_and_sas_missing_values_are_parsed(data_files):
    assert data_files.load(format_csv_with_target("1.100D+01", "-2.5d-01", 3)).columns["x"] == [11, -0.25, 3]
    assert data_files.load(format_csv_with_target(1, ".", 2, ".", 1)).columns["x"] == [1, None, 2, None, 1]
    assert data_files.load(format_csv_with_target("1D2", "3D4", ".", "1D2")).features["x"].levels == (
        ".",
        "1D2",
        "3D4",
    )


@pytest.mark.parametrize("repeat_count", [1, 3000])
def test_default_missing_tokens_are_categories_in_a_column_with_blanks(data_files, repeat_count):
    cells = [cell for cell in ("NA", "", "EU", "None", "EU") for _ in range(repeat_count)]
    table = data_files.load(format_csv_with_target(*cells))
    assert table.features["x"].levels == ("EU", "NA", "None")
    assert table.columns["x"][::repeat_count] == [1, None, 0, 2, 0]
    assert (
        table.identity
        == data_files.load(pa.table({"x": [cell or None for cell in cells], "y": range(len(cells))})).identity
    )
    assert data_files.read_for_model(table.schema, "x,z\nNA,1\n,1\nnull,1\n")["x"] == [1, None, None]
    assert data_files.load(format_csv_with_target(*cells), missing=["NA", "None"]).features["x"].levels == (
        "EU",
    )
    assert data_files.load(format_csv_with_target(1, "", "NA", 2), categorical="x").features["x"].levels == (
        "1",
        "2",
    )


def test_seasons_are_categories_and_months_are_dates(data_files):
    seasons = [f"{year}-{year - 1999:02}" for year in range(2000, 2013)]
    for training_seasons in (seasons[:12], seasons):
        table = data_files.load(format_csv_with_target(*training_seasons * 2))
        assert table.features["x"].levels == tuple(training_seasons)
    assert data_files.read_for_model(table.schema, "x\n2012-13\n2013-14\n")["x"] == [12, None]
    assert (
        data_files.load(format_csv_with_target(*["2011-12"] * 3000, "2012-01")).features["x"].kind
        == "datetime"
    )


def test_a_grade_with_a_minus_is_not_negative(data_files):
    assert data_files.load(format_csv_with_target(*[1, "2-", 2, "1-"] * 3)).features["x"].levels == (
        "1",
        "1-",
        "2",
        "2-",
    )


def test_mixed_currencies_are_rejected(data_files):
    text = format_csv_with_target(*["$5"] * 500, "¥5")
    with raises_input_error("column 'x' mixes the currencies '$', '¥'", "data.categorical"):
        data_files.load(text)
    with raises_input_error("mixes the currencies"):
        data_files.load(format_csv_with_target("$5", "$6", 7), valid=text)
    assert data_files.load(text, categorical="x").features["x"].levels == ("$5", "¥5")


@pytest.mark.parametrize("is_typed", [False, True])
def test_integers_that_collide_as_float64_are_rejected(data_files, is_typed):
    def make_table(numbers):
        return (
            pa.table({"x": numbers, "y": range(len(numbers))})
            if is_typed
            else format_csv_with_target(*numbers)
        )

    colliding_integers = [*range(3000), *(2**60 + index for index in range(50))]
    with raises_input_error(
        "column 'x'", "3,050 values would become 3,001", "data.categorical", "data.numeric"
    ):
        data_files.load(make_table(colliding_integers))
    assert len(data_files.load(make_table(colliding_integers), categorical="x").features["x"].levels) == 3050
    assert data_files.load(make_table(colliding_integers), numeric="x").columns["x"][-1] == 2**60
    distinct_integers = [2**60 + 1001 * index for index in range(50)]
    assert data_files.load(make_table(distinct_integers)).columns["x"] == list(map(float, distinct_integers))


def test_schema_stores_date_order(data_files):
    schema = data_files.load(format_csv_with_target(*["2020-01-01"] * 99, "31/01/2020")).schema
    assert data_files.read_for_model(schema, "x\n01/06/2020\n")["x"] == [to_epoch_seconds(2020, 6, 1)]
    assert data_files.read_for_model(schema, "x\n01/06/2020\n01/31/2020\n")["x"][0] == to_epoch_seconds(
        2020, 1, 6
    )
    assert data_files.read_for_model(schema, "x\n01/06/2020\n", day_first=False)["x"] == [
        to_epoch_seconds(2020, 1, 6)
    ]


def test_fingerprint_matches_released_checkpoints(data_files):
    text = "x,c,d,w,y\n1.5,a,31/01/2024,1,no\n,NA,01/02/2024,2,yes\n3,b,,1,NA\n4,a,,3,no\n"
    table = data_files.load(text, weight="w")
    assert table.identity[1] == "0ad2ad6414cf4af8b89c6789"
    assert table.former_fingerprint() == "47db0159a57bf24ec28ddb487a81b34e"
