"""`data.features`, and wildcards in it and in `data.ignore`."""

import fnmatch
import random

import pyarrow as pa
import pytest

from mpigbdt.io.formats.parquet import ParquetFile
from mpigbdt.io.schema.wildcards import WildcardMatcher
from tests.support.data_files import format_csv, raises_input_error

pytestmark = pytest.mark.multi_rank

NAMES = ["Jet_pt", "Jet_eta", "Mu_pt", "m[GeV]", "mG", "w", "Jet_y"]
CSV = format_csv([NAMES, *([row + index + 1.5 for index in range(len(NAMES))] for row in range(6))])


@pytest.mark.parametrize(
    ("settings", "expected_names"),
    [
        ({"features": "Jet_*"}, ["Jet_pt", "Jet_eta"]),
        ({"features": ["w", "*_pt", 1]}, ["Jet_pt", "Jet_eta", "Mu_pt", "w"]),
        ({"features": "m[GeV]"}, ["m[GeV]"]),
        ({"features": ["m[GH]", "?u_pt"]}, ["Mu_pt", "mG"]),
        ({"features": ["*_*"], "ignore": "*eta"}, ["Jet_pt", "Mu_pt"]),
        ({"features": ["mG"], "weight": "w", "time": "Mu_pt"}, ["mG"]),
        ({"features": ["mG", "w", "Jet_y", "Mu_pt"], "weight": "w", "time": "Mu_pt"}, ["Mu_pt", "mG"]),
        ({"ignore": ["Jet_*", "m[GeV]"]}, ["Mu_pt", "mG", "w"]),
    ],
)
def test_selected_features(data_files, settings, expected_names):
    table = data_files.load(CSV, "Jet_y", **settings)
    assert list(table.features) == expected_names
    assert (table.weight is not None) == ("weight" in settings)


@pytest.mark.parametrize("key", ["features", "ignore"])
def test_wildcard_without_a_match_is_rejected(data_files, key):
    with raises_input_error(f"data.{key}", "no column that matches 'jet_*'", "'Jet_pt'"):
        data_files.load(CSV, "Jet_y", **{key: ["Mu_*", "jet_*"]})


def test_selection_without_features_is_rejected(data_files):
    with raises_input_error("no column to use as a feature", "not in data.features"):
        data_files.load(CSV, "Jet_y", features="*_y")
    with raises_input_error("data.features", "at least 1"):
        data_files.load(CSV, "Jet_y", features=[])


def test_unlisted_parquet_columns_are_not_read(data_files, monkeypatch):
    requested_names = set()
    get_field_names = ParquetFile._get_field_names

    def record_field_names(file, names, request):
        requested_names.update(request.column_indices)
        return get_field_names(file, names, request)

    monkeypatch.setattr(ParquetFile, "_get_field_names", record_field_names)
    columns = {name: [float(row) for row in range(12)] for name in ("a", "b", "y")}
    data_files.load(pa.table(columns), features="a")
    assert requested_names == {"a", "y"}


def test_libsvm_features(data_files):
    table = data_files.load("1 1:2 12:3\n2 2:1 11:4\n3 1:5\n", 0, features="column_1?")
    assert table.columns == {"column_10": [0, 0, 0], "column_11": [0, 4, 0], "column_12": [3, 0, 0]}
    with raises_input_error("100,000 columns, the limit for data.features"):
        data_files.load("1 1:2\n2 200000:1\n", 0, features="column_1")


def test_matcher_agrees_with_fnmatch():
    rng = random.Random(0)
    names = sorted({"".join(rng.choices("ab[]", k=rng.randint(1, 6))) for _ in range(400)})
    matcher = WildcardMatcher(names)
    for _ in range(500):
        pattern = "".join(rng.choices("aaabbb**?[]!", k=rng.randint(1, 7)))
        assert matcher.find_matches(pattern) == fnmatch.filter(names, pattern), pattern
