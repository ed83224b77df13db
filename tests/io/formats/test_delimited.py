"""Delimited text files in every dialect, compression and encoding."""

import bz2
import gzip

import pyarrow as pa
import pytest

from tests.support.data_files import format_csv, format_csv_with_target, raises_input_error

pytestmark = pytest.mark.multi_rank

ROWS = [
    ("size", "town", "rooms", "y"),
    *((index + 0.25, ("ash", "elm", "oak")[index % 3], index % 4, 1000.5 - index) for index in range(24)),
]
REFERENCE_CSV = format_csv(ROWS)
HEADERLESS_CSV = format_csv(ROWS[1:])
VARIANTS = {
    "semicolon": format_csv(ROWS, ";"),
    "tab": format_csv(ROWS, "\t"),
    "pipe": format_csv(ROWS, "|"),
    "space": format_csv(ROWS, " "),
    "aligned with spaces": format_csv([[f"{cell:>8}" for cell in row] for row in ROWS], " ", " \n"),
    "NumPy's header": "# " + format_csv(ROWS, " "),
    "CRLF": format_csv(ROWS, end="\r\n"),
    "CR": format_csv(ROWS, end="\r"),
    "mixed line terminators": format_csv(ROWS[:5])
    + format_csv(ROWS[5:20], end="\r")
    + format_csv(ROWS[20:], end="\r\n"),
    "no final line terminator": REFERENCE_CSV.rstrip(),
    "BOM": "\ufeff" + REFERENCE_CSV,
    "blank lines": "\n" + format_csv(ROWS, end="\n\n") + " \n",
    "empty spreadsheet rows": format_csv(ROWS[:9]) + ",,,\n" + format_csv(ROWS[9:]) + ",,,\n",
    "title": "Houses sold in 2024\n\n" + REFERENCE_CSV,
    "titles with delimiters": "Report, final,,\nTarget,y\n# from a, b; c\n" + REFERENCE_CSV,
    "Excel's sep line": "sep=;\n" + format_csv(ROWS, ";"),
    "padding": format_csv(ROWS, " , ", " \n"),
    "quotes": format_csv([[f'"{cell}"' for cell in row] for row in ROWS]),
    "padded quotes": format_csv([[f'"{cell}"' for cell in row] for row in ROWS], ",  "),
    "decimal commas": format_csv(ROWS, ";").replace(".", ","),
    "quoted decimal commas": format_csv([[f'"{cell}"'.replace(".", ",") for cell in row] for row in ROWS]),
    "thousands": format_csv(ROWS, ";").replace("1000.5", "1,000.5"),
    "a delimiter after every line": format_csv(ROWS, end=",\n"),
    "a delimiter after every row": format_csv(ROWS[:1]) + format_csv(ROWS[1:], end=",\n"),
    "a delimiter after the header": format_csv(ROWS[:1], end=",\n") + HEADERLESS_CSV,
    "gzip": gzip.compress(REFERENCE_CSV.encode()),
    "gzip in two members": gzip.compress(format_csv(ROWS[:7]).encode())
    + gzip.compress(format_csv(ROWS[7:]).encode()),
    "bzip2 at its fastest": bz2.compress(REFERENCE_CSV.encode(), 1),
    "zstd": pa.compress(REFERENCE_CSV.encode(), "zstd", asbytes=True),
    "shards": [format_csv(ROWS[:4]), format_csv(ROWS[:1]), "", format_csv([ROWS[0], *ROWS[4:]], ";")],
    "shards in another column order": [
        format_csv(ROWS[:9]),
        format_csv(row[::-1] for row in [ROWS[0], *ROWS[9:]]),
    ],
    "shards of which one has the header": [format_csv(ROWS[:9]), format_csv(ROWS[9:])],
}


def test_reference_csv_is_parsed(data_files):
    table = data_files.load(REFERENCE_CSV)
    assert table.columns["size"] == [row[0] for row in ROWS[1:]]
    assert table.features["town"].levels == ("ash", "elm", "oak")
    assert table.columns["town"] == [index % 3 for index in range(24)]
    assert (table.target, table.row_ids) == ([row[3] for row in ROWS[1:]], list(range(24)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_loads_as_the_reference_table(data_files, variant):
    assert data_files.load(VARIANTS[variant]).identity == data_files.load(REFERENCE_CSV).identity


@pytest.mark.parametrize("title", ["", "|a title\n"])
def test_columns_without_a_header_are_numbered(data_files, title):
    table = data_files.load(title + format_csv(ROWS[1:], ", "), target=-1)
    assert table.schema.columns == ("column_0", "column_1", "column_2", "column_3")
    assert len(table.target) == 24


@pytest.mark.parametrize(
    ("row", "width"), [("{0},a;b,{0}.5", 3), ("{0},5;2,5", 2), ("{0},5 2,5", 2), ("{0}, New York, 1", 3)]
)
def test_delimiter_is_detected_when_another_occurs_in_every_row(data_files, row, width):
    assert (
        len(data_files.load("\n".join(row.format(index * 7) for index in range(9)), target=0).schema.columns)
        == width
    )


def test_numeric_header_is_detected(data_files):
    letters_csv = format_csv(
        [("Letter", 1, 2, 3, 4, 5), *(("TI"[index % 2], 9, index, 7, 1, 0) for index in range(9))]
    )
    assert data_files.load(letters_csv, target=0).schema.columns == ("Letter", "1", "2", "3", "4", "5")
    pandas_csv = format_csv([(0, 1, 2), (0.5, 1, 3), (1.5, 2, 4), (2.5, 3, 6)])
    assert data_files.load(pandas_csv, target="2").target == [3, 4, 6]


def test_header_of_dates_is_detected(data_files):
    months_csv = format_csv([("Jan 2024", "Feb 2024", "2024-03-01"), (1, 2, 3), (4, 5, 7), (2, 2, 9)])
    assert data_files.load(months_csv, target="2024-03-01").columns == {
        "Jan 2024": [1, 4, 2],
        "Feb 2024": [2, 5, 2],
    }


def test_ambiguous_header_requires_data_header(data_files):
    text = format_csv([("abc", 2.5, 7), (1, 2, 3), (4, 5, 6)])
    with raises_input_error("set data.header"):
        data_files.load(text, target=2)
    assert data_files.load(text, target=2, header=True).schema.classes == ("3", "6")


def test_settings_override_detection(data_files):
    text = "1:2\n3:4\nx:y\n5:6\n7:9\n"
    assert data_files.load(text, delimiter=":", skip_rows=2).columns == {"x": [5, 7]}


def test_quoted_delimiters_and_line_breaks_stay_in_their_cell(data_files):
    levels = ["a, b", "one\ntwo,3\n\nfour", 'say "hi"\n"']
    cells = ['"' + levels[index % 3].replace('"', '""') + '"' for index in range(60)]
    table = data_files.load(format_csv_with_target(*cells))
    assert table.features["x"].levels == tuple(levels)
    assert table.columns["x"] == [index % 3 for index in range(60)]
    assert data_files.load(format_csv_with_target(*cells).replace("\n", "\r\n")).identity == table.identity


def test_space_before_a_quoted_line_break_is_preserved(data_files):
    assert data_files.load('x y\n"a \nb" 1 \n"" 2\nc 3\n').features["x"].levels == ("a \nb", "c")


def test_quote_inside_an_unquoted_field_is_literal(data_files):
    assert data_files.load(format_csv_with_target(*['5" disk', "tape", "tape"] * 9)).features["x"].levels == (
        '5" disk',
        "tape",
    )


@pytest.mark.parametrize("later_cell", ["b", '"b'])
def test_unterminated_quote_is_rejected(data_files, later_cell):
    with raises_input_error("line 4", "unterminated quoted field"):
        data_files.load(format_csv_with_target("a", "a", '"a', "b", later_cell, "b"))


def test_times_of_day_are_not_detected_as_libsvm(data_files):
    table = data_files.load("1 05:25:00 3\n0 06:00:30 4\n1 23:59:59 5\n", target=0)
    assert table.columns == {"column_1": [19500, 21630, 86399], "column_2": [3, 4, 5]}


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("row", [0, 12, 23])
@pytest.mark.parametrize("cells", [(1, "ash", 2), (1, "ash", 2, 3, 4), (1, "ash", 2, 3, ""), (1,)])
def test_row_with_a_wrong_field_count_is_rejected(data_files, has_header, row, cells):
    header = ROWS[:1] if has_header else []
    rows = [*header, *ROWS[1 : row + 1], cells, *ROWS[row + 2 :]]
    with raises_input_error(f"line {len(header) + row + 1}: {len(cells)} field"):
        data_files.load(format_csv(rows), target=-1)


def test_column_names_are_preserved(data_files):
    names = ("distance, km", "a[0]", 'x"; --', "价格", "Y", "y")
    header = ['"' + name.replace('"', '""') + '"' for name in names]
    assert data_files.load(format_csv([header, range(6), range(1, 7), range(2, 8)])).schema.columns == names


@pytest.mark.parametrize(
    "text",
    [
        ",x,y\n0,5,1\n1,6,2\n2,7,4\n",
        ",Unnamed: 0,x,y\n0,0,5,1\n1,1,6,2\n2,2,7,4\n",
        "...1,x,y\n1,5,1\n2,6,2\n3,7,4\n",
        ",,x,y\n0,0,5,1\n0,1,6,2\n1,0,7,4\n",
        "__null_dask_index__,x,y\n0,5,1\n1,6,2\n2,7,4\n",
        '"x" "y"\n"1" 5 1\n"2" 6 2\n"3" 7 4\n',
    ],
    ids=["pandas", "pandas twice", "readr", "two levels", "Dask", "write.table"],
)
def test_unnamed_row_index_is_not_a_feature(data_files, text):
    table = data_files.load(text)
    assert (table.columns, table.target) == ({"x": [5, 6, 7]}, [1, 2, 4])


def test_header_with_too_few_names_is_rejected(data_files):
    with raises_input_error("line 2: 3 fields, where the header has 2"):
        data_files.load("x,y\n1,5,1\n2,6,2\n3,7,4\n")


def test_duplicate_column_name_is_rejected(data_files):
    with raises_input_error("two columns named 'x'"):
        data_files.load("x, x,y\n1,2,3\n")


def test_shards_with_different_columns_are_rejected(data_files):
    with raises_input_error("file1 and", "file0 have different columns", "'x', 'z'"):
        data_files.load(["x,y\n1,2\n", "z,y\n1,2\n"])


@pytest.mark.parametrize("preceding_row_count", [0, 20_000])
def test_invalid_utf8_is_reported_with_its_line(data_files, preceding_row_count):
    text = format_csv_with_target(*["Bern"] * preceding_row_count, "Zürich", "Zürich", "Bern")
    with raises_input_error(f"line {preceding_row_count + 2}", "data.encoding"):
        data_files.load(text.encode("cp1252"))
    assert data_files.load(text.encode("cp1252"), encoding="cp1252").features["x"].levels == (
        "Bern",
        "Zürich",
    )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_requires_data_encoding(data_files, encoding):
    with raises_input_error("data.encoding"):
        data_files.load(REFERENCE_CSV.encode(encoding), target=-1)
    assert (
        data_files.load(REFERENCE_CSV.encode(encoding), encoding=encoding).identity
        == data_files.load(REFERENCE_CSV).identity
    )


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("", "is empty"),
        ("x,y\n", "has no rows"),
        ("x,y\n1,\n", "no rows with a value in 'y'"),
        ("y\n1\n2\n", "no column to use as a feature"),
        ("x,yy\n1,2\n", "no column 'y'; did you mean 'yy'?"),
        (gzip.compress(REFERENCE_CSV.encode())[:-30], "damaged or truncated"),
        (b"PK\x03\x04....", "zip archive"),
        (b"\x89HDF\r\n\x1a\n\0\0\0", "is damaged or truncated"),
        (gzip.compress(b"\x93NUMPY\x01\0"), "is a NumPy array"),
        (bytes(range(256)), "if it is a binary file"),
        (b"\0\0\0\0\0\0\xf0?" * 9, "if it is a binary file"),
        ("% iris\n\n@RELATION iris\n@attribute y real\n@data\n1\n", "is an ARFF file"),
        ('{"x": 1, "y": 2}\n', "is JSON"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "bytes",
)
def test_file_without_a_table_is_rejected(data_files, content, phrase):
    with raises_input_error(phrase):
        data_files.load(content)


def test_globs_are_sorted_and_lists_are_not(data_files):
    second_path = data_files.save("x,y\n2,2\n3,3\n", "b.csv")
    first_path = data_files.save("x,y\n1,1\n", "a[1].csv")
    assert data_files.load(data_files.directory / "*.csv").target == [1, 2, 3]
    assert data_files.load([second_path, first_path]).target == [2, 3, 1]
    for pattern, phrase in [("*.tsv", "no file matches"), ("c.csv", "no such file"), ("", "with a glob")]:
        with raises_input_error(phrase):
            data_files.load(data_files.directory / pattern)


@pytest.mark.parametrize("target", ["y", 1])
@pytest.mark.parametrize("line_suffixes", [(";;", ";;"), (";;;;;", ";;;;;"), (";;", "")])
def test_trailing_unnamed_empty_columns_are_ignored(data_files, line_suffixes, target):
    table = data_files.load(
        f"a;y{line_suffixes[0]}\n" + format_csv([(1, 5), (2, 6), (3, 8)], ";", f"{line_suffixes[1]}\n"),
        target=target,
    )
    assert (table.columns, table.target) == ({"a": [1, 2, 3]}, [5, 6, 8])


@pytest.mark.parametrize("first_row", [0, 1], ids=["header", "no header"])
@pytest.mark.parametrize("line_template", ["{} {} {}\t{}\n", "{}  {} \t{} \t {}\t\n", '{} "{}"\t"{}" {}\n'])
def test_mixed_spaces_and_tabs_are_delimiters(data_files, line_template, first_row):
    text = "".join(line_template.format(*row) for row in ROWS[first_row:])
    assert (
        data_files.load(text, target=-1).identity
        == data_files.load(format_csv(ROWS[first_row:]), target=-1).identity
    )


def test_spaces_in_tab_separated_cells_are_preserved(data_files):
    rows = [("at", "x", "y"), *((f"{index % 2} 5", index, index) for index in range(9))]
    assert data_files.load(format_csv(rows, "\t"), target=-1).features["at"].levels == ("0 5", "1 5")


def test_data_columns_names_a_file_without_a_header(data_files):
    expected = data_files.load(REFERENCE_CSV, valid=REFERENCE_CSV)
    names = list(ROWS[0])
    for train, valid in [
        (HEADERLESS_CSV, HEADERLESS_CSV),
        (REFERENCE_CSV, HEADERLESS_CSV),
        ([format_csv(ROWS[1:9]), format_csv(ROWS[9:])], REFERENCE_CSV),
    ]:
        assert data_files.load(train, valid=valid, columns=names).identity == expected.identity
    reordered_csv = format_csv(row[::-1] for row in ROWS[1:])
    assert data_files.read_for_model(expected.schema, reordered_csv, columns=names[::-1]) == expected.columns
    for invalid_names in (names[1:], [*names, "z"]):
        with raises_input_error(f"data.columns has {len(invalid_names)} names", "has 4 columns"):
            data_files.load(HEADERLESS_CSV, columns=invalid_names)


def test_first_row_of_text_is_data_if_data_columns_is_set(data_files):
    assert data_files.load("c,y\n" + "a,n\nb,m\n" * 5, columns=["x", "y"]).target[:2] == [2, 1]


def test_data_totals_keeps_a_row_that_looks_like_a_total(data_files):
    columns = {"x": list(range(13)), "y": [*range(20, 32), sum(range(20, 32))]}
    text = format_csv([columns, *zip(*columns.values(), strict=True)])
    with raises_input_error("line 14", "sum of the rows above", "data.totals"):
        data_files.load(text)
    assert data_files.load(text, valid=text, totals="keep").target == columns["y"]
    assert data_files.load(pa.table(columns), valid=pa.table(columns)).target == columns["y"]
