"""NetCDF variables are decoded by the CF conventions."""

import netCDF4
import numpy as np
import pytest

from tests.support.data_files import raises_input_error

pytestmark = pytest.mark.multi_rank

ROW_COUNT = 60
X = np.arange(ROW_COUNT) / 4
Y = np.arange(ROW_COUNT) + 0.5
NETCDF_FORMATS = ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"]
JANUARY_2024 = 1_704_067_200


@pytest.fixture
def create_netcdf(create_file):
    """Return a function that writes the target `y` along `row`, and calls `add_content` on the dataset."""

    def write(path, add_content, file_format="NETCDF4", size=ROW_COUNT):
        with netCDF4.Dataset(path, "w", format=file_format) as dataset:
            dataset.createDimension("row", size)
            dataset.createVariable("y", "f8", "row")[:] = Y
            add_content(dataset)

    return lambda *arguments: create_file(write, *arguments)


def add_variable(dataset, name, dtype, values, dimensions="row", fill_value=None, **attributes):
    """Create the variable `name` with `attributes` in `dataset`, and write `values` to its first rows."""
    variable = dataset.createVariable(name, dtype, dimensions, fill_value=fill_value)
    variable.setncatts(attributes)
    variable[: len(values)] = values


@pytest.mark.parametrize("file_format", NETCDF_FORMATS)
@pytest.mark.parametrize("size", [ROW_COUNT, None])
def test_netcdf_values_are_masked_and_scaled(data_files, create_netcdf, file_format, size):
    def add_content(dataset):
        add_variable(dataset, "default_fill", "f4", X[:50])
        add_variable(dataset, "custom_fill", "i4", np.arange(50), fill_value=-999)
        add_variable(dataset, "packed", "i2", X[:50], scale_factor=0.25, add_offset=100.0)
        add_variable(dataset, "bounded", "f8", X, valid_max=X[49])

    expected = [*X[:50], *[None] * 10]
    assert data_files.load(create_netcdf(add_content, file_format, size)).columns == {
        "default_fill": expected,
        "custom_fill": [*range(50), *[None] * 10],
        "packed": expected,
        "bounded": expected,
    }


def test_netcdf_rows_with_a_filled_target_are_excluded(data_files, create_netcdf):
    path = create_netcdf(lambda dataset: add_variable(dataset, "x", "f4", X[:50]))
    assert data_files.load(path, "x").target == X[:50].tolist()


def test_netcdf_text_enums_and_booleans_are_categories(data_files, create_netcdf):
    def add_content(dataset):
        tokens = np.array(["ash", "élm", ""] * 20)
        dataset.createDimension("length", 4)
        characters = np.strings.encode(tokens).view("S1").reshape(-1, 4)
        add_variable(dataset, "characters", "S1", characters, ("row", "length"))
        add_variable(dataset, "title", "S1", characters[0], "length")
        add_variable(dataset, "strings", str, tokens.astype(object))
        species = dataset.createEnumType("u1", "species", {"élm": 1, "ash": 2, "unknown": 255})
        add_variable(dataset, "enum", species, np.array([2, 1, 255] * 20, "u1"), fill_value=255)
        add_variable(dataset, "flag", "i1", [0, 1] * 30)
        dataset["flag"].setncattr("dtype", "bool")

    table = data_files.load(create_netcdf(add_content))
    for name in ("characters", "strings", "enum"):
        assert table.features[name].levels == ("ash", "élm")
        assert table.columns[name] == [0, 1, None] * 20
    assert table.features["flag"].levels == ("False", "True")


@pytest.mark.parametrize(
    ("units", "dtype", "step"),
    [("hours", "i4", 1), ("days", "f8", 1 / 24), ("nanoseconds", "i8", 3600 * 10**9)],
)
def test_netcdf_times_are_dates(data_files, create_netcdf, units, dtype, step):
    def add_content(dataset):
        add_variable(dataset, "time", dtype, np.arange(59) * step, units=f"{units} since 2024-01-01")

    table = data_files.load(create_netcdf(add_content))
    assert table.features["time"].kind == "datetime"
    assert table.columns["time"] == [*(JANUARY_2024 + 3600 * np.arange(59)), None]


def test_netcdf_dimensions_select_the_rows(data_files, create_netcdf):
    def add_content(dataset):
        dataset.createDimension("band", 2)
        add_variable(dataset, "row", "i4", np.arange(ROW_COUNT))
        add_variable(dataset, "band", "f8", [400, 700], "band")
        add_variable(dataset, "flux", "f8", np.stack([X, -X]), ("band", "row"))
        add_variable(dataset, "image", "f8", np.zeros((ROW_COUNT, 2, 2)), ("row", "band", "band"))

    table = data_files.load(create_netcdf(add_content))
    assert table.columns == {"flux_0": X.tolist(), "flux_1": (-X).tolist()}
    assert "'row': a stored row index" in table.summary_lines


def test_data_table_selects_a_netcdf_dimension_or_group(data_files, create_netcdf):
    def add_content(dataset):
        add_variable(dataset, "x", "f8", X)
        dataset.createDimension("station", 2)
        add_variable(dataset, "height", "f8", [1, 2], "station")
        group = dataset.createGroup("test")
        add_variable(group, "x", "f8", -X)
        add_variable(group, "y", "f8", Y)

    path = create_netcdf(add_content)
    with raises_input_error("several tables", "'/row', '/station', '/test'"):
        data_files.load(path)
    assert data_files.load(path, table="row").columns == {"x": X.tolist()}
    assert data_files.load(path, table="/test").columns == {"x": (-X).tolist()}


@pytest.mark.parametrize("file_format", NETCDF_FORMATS)
@pytest.mark.parametrize("lost_byte_count", [8, 800])
def test_truncated_netcdf_file_is_rejected(data_files, create_netcdf, file_format, lost_byte_count):
    content = create_netcdf(lambda dataset: add_variable(dataset, "x", "f8", X), file_format).read_bytes()
    with raises_input_error("damaged or truncated"):
        data_files.load(content[:-lost_byte_count])


def test_netcdf_shards_are_read_while_the_caller_has_one_open(data_files, create_netcdf):
    def add_content(dataset):
        add_variable(dataset, "x", str, np.array(["a", "b"] * 30, object))

    paths = [create_netcdf(add_content) for _ in range(6)]
    with netCDF4.Dataset(paths[0]) as dataset:
        assert data_files.load(paths).columns == {"x": [0, 1] * 180}
        assert dataset["x"][1] == "b"


def test_unwritten_netcdf_variable_without_a_fill_value_is_rejected(data_files, create_netcdf):
    def add_content(dataset):
        add_variable(dataset, "x", "f8", X, fill_value=False)
        dataset.createVariable("z", "f8", "row", fill_value=False)

    path = create_netcdf(add_content)
    with raises_input_error("variable '/z' has elements that were never written"):
        data_files.load(path)
    assert data_files.load(path, ignore="z").columns == {"x": X.tolist()}


def test_netcdf_durations_of_xarray_are_seconds(data_files, create_netcdf):
    def add_content(dataset):
        add_variable(dataset, "x", "i8", [np.iinfo(np.int64).min, *range(59)], units="hours")
        dataset["x"].setncattr("dtype", "timedelta64[s]")

    assert data_files.load(create_netcdf(add_content)).columns == {"x": [None, *range(0, 59 * 3600, 3600)]}
