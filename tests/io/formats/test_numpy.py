"""NumPy field names, time units and complex numbers."""

import numpy as np
import pytest

from tests.support.array_files import to_record_array, write_npy, write_npz

pytestmark = [pytest.mark.multi_rank, pytest.mark.filterwarnings("ignore:Stored array in format 3.0")]

ROW_COUNT = 60
X = np.arange(ROW_COUNT) / 4
Y = np.arange(ROW_COUNT) + 0.5


def test_npy_field_names_may_be_unicode(data_files, create_file):
    array = to_record_array({"Δt": X, "größe": -X, "y": Y})
    for path in (create_file(write_npy, array), create_file(write_npz, {"rows": array})):
        assert data_files.load(path).columns == {"Δt": X.tolist(), "größe": (-X).tolist()}


@pytest.mark.parametrize("unit", ["Y", "M", "W", "D", "h", "15m", "s", "10ms", "ps"])
def test_numpy_dates_and_durations_have_any_unit(data_files, create_file, unit):
    ticks = np.arange(ROW_COUNT) * (10**12 if unit == "ps" else 100)
    columns = {"date": ticks.astype(f"M8[{unit}]"), "duration": ticks.astype(f"m8[{unit}]")}
    for values in columns.values():
        values[0] = "NaT"
    table = data_files.load(create_file(write_npz, columns | {"y": Y}))
    assert [feature.kind for feature in table.features.values()] == ["datetime", "numeric"]
    for name, values in columns.items():
        expected = values[1:].astype(f"{values.dtype.kind}8[ms]").astype(np.int64) / 1000
        assert table.columns[name] == [None, *expected]


def test_complex_numbers_are_not_categories(data_files, create_file):
    table = data_files.load(create_file(write_npz, {"x": X, "z": np.array([1j, 2j] * 30), "y": Y}))
    assert list(table.features) == ["x"]
    assert "left out 'z'" in table.summary_lines
