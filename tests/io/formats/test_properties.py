"""Property tests of the readers, with random tables, dialects and corruption."""

import contextlib
import csv
import gzip
import io
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

from mpigbdt.errors import InputError
from mpigbdt.io.formats.numeric_parser import parse_numeric_block
from mpigbdt.parallel.communicator import Communicator
from tests.support.corruption import corrupt_bytes
from tests.support.data_files import DataFileFixture

deterministic = settings(max_examples=150, derandomize=True, deadline=None, database=None)

NUMBERS = st.one_of(st.none(), st.integers(-9999, 9999), st.floats(allow_nan=False, allow_infinity=False))
TOKENS = st.text("ab é价,;|\t\"'\n#:", max_size=5).map(lambda middle: f"w{middle}z")


@pytest.fixture(scope="module")
def data_files(tmp_path_factory):
    return DataFileFixture(Communicator(), tmp_path_factory.mktemp("tables"))


@st.composite
def draw_table(draw):
    """Draw a dict of numeric and text columns, whose last column is the target `y`."""
    row_count = draw(st.integers(3, 30))
    names = draw(st.lists(TOKENS, min_size=1, max_size=5, unique=True))
    cell_strategies = [
        draw(st.sampled_from([NUMBERS, st.sampled_from(draw(st.lists(TOKENS, min_size=1, max_size=4)))]))
        for _ in names
    ]
    columns = {
        name: draw(st.lists(strategy, min_size=row_count, max_size=row_count))
        for name, strategy in zip(names, cell_strategies, strict=True)
    }
    return columns | {"y": [row + 0.5 for row in range(row_count)]}


@st.composite
def draw_serializer(draw):
    """Draw a function that converts a dict of columns to the bytes of a file in a random dialect."""
    delimiter = draw(st.sampled_from(",;\t| "))
    terminator = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    decimal_mark = draw(st.sampled_from(".,"))
    missing_token = draw(st.sampled_from(["", "NA", "?", "null"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    prefix = draw(st.sampled_from(["", "\ufeff", "A title" + terminator, terminator]))
    compress = draw(st.sampled_from([bytes, gzip.compress]))
    if delimiter == " " and not missing_token:
        missing_token = "NA"

    def format_cell(cell):
        if cell is None:
            return missing_token
        return cell if isinstance(cell, str) else repr(cell).replace(".", decimal_mark)

    def format_line(cells):
        fields = list(map(format_cell, cells))
        # Where spaces are delimiters, unquoted tabs are too.
        has_tab = delimiter == " " and any("\t" in field for field in fields)
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL if has_tab else quoting).writerow(fields)
        return text.getvalue().removesuffix("\r\n") + terminator

    def serialize_table(table):
        rows = [table.keys(), *zip(*table.values(), strict=True)]
        return compress((prefix + "".join(map(format_line, rows))).encode())

    return serialize_table


@deterministic
@given(draw_table(), draw_serializer())
def test_table_round_trips_in_any_dialect(data_files, table, serialize_table):
    first_column = next(iter(table.values()))
    assume(any(cell is not None for cell in first_column))  # Otherwise no feature may remain.
    loaded_table = data_files.load(serialize_table(table))
    assert loaded_table.target == table["y"]
    assert loaded_table.schema.columns == tuple(table)
    for name, values in loaded_table.columns.items():
        levels = loaded_table.features[name].levels
        assert ([levels[int(code)] for code in values] if levels else values) == table[name]
    assert loaded_table.identity == data_files.load(pa.table(table)).identity


@deterministic
@given(st.integers(0, 2**32), st.booleans())
def test_libsvm_from_scikit_learn_round_trips(data_files, seed, zero_based):
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.integers(3, 20, 2)
    shape = (row_count, column_count)
    features = rng.integers(-999, 999, shape) / 8 * (rng.random(shape) < 0.3)
    features[0, 0] = 1e-300
    features[-1, -1] = 1e-300
    target = np.arange(row_count) / 4
    file = io.BytesIO()
    dump_svmlight_file(features, target, file, zero_based=zero_based, comment="made up")
    loaded_table = data_files.load(file.getvalue(), target=0)
    assert (list(loaded_table.columns.values()), loaded_table.target) == (
        features.T.tolist(),
        target.tolist(),
    )


@settings(deterministic, max_examples=1000)
@given(
    st.from_regex(r"[-+]?[0-9]{0,10}\.?[0-9]{0,10}([eE][-+]?[0-3]?[0-9]?)?", fullmatch=True),
    st.sampled_from(["", "\n", "\r\n"]),
)
def test_numeric_parser_rounds_as_python_does_or_returns_none(cell, terminator):
    columns = parse_numeric_block(f"1,skipped,{cell}{terminator}".encode(), 1, 3, [0, 2], ",", ".")
    if columns is not None:
        np.testing.assert_array_equal(columns, [[1], [float(cell or "nan")]])
    else:
        assert not re.fullmatch(r"-?\d{1,7}(\.\d{1,8})?([eE][-+]?\d)?", cell)


@pytest.mark.parametrize("suffix", ["", "e2", "/", ":", "é"])
def test_numeric_parser_reads_fractions_of_every_length(suffix):
    for length in range(15):
        cell = f"-9.{'90817263544536'[:length]}{suffix}"
        columns = parse_numeric_block(f"{cell},12345678\n".encode(), 1, 2, [0, 1], ",", ".")
        if suffix in ("", "e2"):
            assert columns.tolist() == [[float(cell)], [12345678]]
        else:
            assert columns is None


def make_parquet_bytes(data_files):
    """Return the content of a small, valid Parquet file."""
    return data_files.save(pa.table({"x": [1.5, None, 3], "c": ["a", "b", "a"], "y": [1, 2, 3]})).read_bytes()


CONTENT_FACTORIES = {
    "libsvm": lambda _: b"1 qid:1 1:0.5 3:2 # a\n0 qid:1 2:-1e3\n2 qid:2 1:nan 12:7\n",
    "csv": lambda _: b'y,x,c,d\n1,0.5,"a,b",2024-01-31\n2,,b,2024-02-01\n3,7,b,2024-03-01\n',
    "numbers": lambda _: b"1,2.5,-3\n4,,6e-2\r\n7,8,9",
    "gzip": lambda _: gzip.compress(b"1;2\n3;4\n5;6\n", mtime=0),
    "parquet": make_parquet_bytes,
}


@pytest.mark.parametrize("file_format", CONTENT_FACTORIES)
@deterministic
@given(data=st.data())
def test_corrupt_file_is_read_or_raises_input_error(data_files, file_format, data):
    valid_content = CONTENT_FACTORIES[file_format](data_files)
    file = data_files.save(data.draw(corrupt_bytes(valid_content)))
    with contextlib.suppress(InputError):
        loaded_table = data_files.load(file, target=0)
        assert all(len(column) == len(loaded_table.target) > 0 for column in loaded_table.columns.values())
        assert np.isfinite(loaded_table.target).all()
    with contextlib.suppress(InputError):
        schema = data_files.load(valid_content, target=0).schema
        columns = data_files.read_for_model(schema, file)
        assert len({len(column) for column in columns.values()}) <= 1
