"""Amounts with units are never categories, and a spreadsheet's final empty rows are not data."""

import gzip
import logging

import pytest

from tests.support.data_files import format_csv, format_csv_with_target, raises_input_error

pytestmark = pytest.mark.multi_rank

TABLE = [("id", "a", "b", "y"), *((f"r{row}", row, row % 7, row + 0.5) for row in range(40))]


@pytest.mark.parametrize(
    "templates",
    [
        ["${}.7M"],
        ["${}K", "${}.2M", "${}B"],
        ["{}.5K", "{}M"],
        ["{}.5 kg", "{}00 g"],
        ["{}kg"],
        ["USD {}.50"],
        ["R$ {}"],
        ["€{} million"],
        ["{}.5M €"],
        ["${}/hr"],
        ["{}.5°C"],
    ],
)
@pytest.mark.parametrize("target", ["x", "y"])
def test_amounts_with_a_suffix_are_rejected(data_files, templates, target):
    cells = [template.format(number) for number in range(1, 16) for template in templates]
    with raises_input_error(f"{cells[0]!r} is not a number", "data.categorical"):
        data_files.load(format_csv_with_target(*cells * 3), target)


@pytest.mark.parametrize("templates", [["{}A", "{}B"], ["E{}.9"], ["{}.0 TDI", "{}.6 HDi"], ["${0}-{0}9K"]])
def test_codes_with_digits_are_categories(data_files, templates):
    cells = [template.format(number) for number in range(1, 16) for template in templates]
    assert set(data_files.load(format_csv_with_target(*cells * 3)).features["x"].levels) == set(cells)


@pytest.mark.parametrize(
    ("delimiter", "line_ending"), [(",", "\n"), (";", "\r\n"), ("\t", "\n"), (",", "\r")]
)
@pytest.mark.parametrize("empty_row_count", [3, 500])
def test_trailing_empty_rows_are_skipped_and_counted(
    data_files, caplog, delimiter, line_ending, empty_row_count
):
    schema = data_files.load(format_csv(TABLE)).schema
    empty_rows = [('""', " ", "", ""), *[("",) * 4] * (empty_row_count - 1)]
    text = format_csv(TABLE + empty_rows, delimiter, line_ending) + line_ending
    for content in (text, gzip.compress(text.encode())):
        caplog.clear()
        with caplog.at_level(logging.INFO, "mpigbdt"):
            assert data_files.read_for_model(schema, content)["a"] == list(range(40))
        assert caplog.text.count(f"Skipped {empty_row_count} empty rows") == data_files.comm.is_master


@pytest.mark.parametrize("last_lines", ["r40,,,\n", "NA,NA,NA,NA\n", '"r\n,,,\n",,,\n'])
def test_other_rows_without_features_are_kept(data_files, last_lines):
    schema = data_files.load(format_csv(TABLE)).schema
    text = format_csv(TABLE[:3]) + ",,,\n" + format_csv(TABLE[3:]) + last_lines + ",,,"
    assert data_files.read_for_model(schema, text)["a"] == [0, 1, None, *range(2, 40), None]
