"""NetCDF files. The netCDF4 library applies fill values, valid ranges, scale factors and offsets."""

import os
import posixpath
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.extras import require_library
from mpigbdt.io.formats.arrays import ArrayFile
from mpigbdt.io.formats.hdf5_storage import make_unwritten_error

_LIBRARY_LOCK = threading.Lock()  # netCDF-C is not thread-safe, and shards are opened on several threads.
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_NOT_A_TIME = np.iinfo(np.int64).min  # xarray stores NaT as this.
_NANOSECONDS_PER_MICROSECOND = 1000
_MICROSECONDS_PER_SECOND = 1e6


class NetcdfFile(ArrayFile):
    """The variables of a group along one dimension, or one variable."""

    format_description = "NetCDF"

    def __init__(
        self, path: str, table_name: str | None = None, unwritten_names: Collection[str] = ()
    ) -> None:
        """Read the metadata of `path`. `table_name` is data.table.

        `unwritten_names` are the full names of the variables that lack both data and a fill value.
        """
        self._unwritten_names = unwritten_names
        super().__init__(path, table_name)

    def _read_metadata(self) -> tuple[list[str], int]:
        """Return the column names and the row count, and mark the rows' coordinate variable as an index."""
        names, row_count = super()._read_metadata()
        if self._row_dimension in names:  # xarray stores a frame's index as a coordinate variable.
            self.index_names = [*dict.fromkeys([*self.index_names, self._row_dimension])]
        return names, row_count

    @contextmanager
    def _open_arrays(self, row_range: range) -> Iterator[Mapping[str, Any]]:
        """Open the table's variables, holding the library lock only while opening and closing the file."""
        with _LIBRARY_LOCK:
            dataset = _open_dataset(self.path)
        try:
            with _LIBRARY_LOCK:
                arrays = self._select_arrays(dataset)
            yield arrays
        finally:
            with _LIBRARY_LOCK:
                dataset.close()

    def _select_arrays(self, dataset: Any) -> dict[str, _NetcdfArray]:
        """Return the arrays of the table that data.table selects, or of the only table."""
        tables: dict[str, tuple[Any, str]] = {}
        variables: dict[str, Any] = {}
        for group in _walk_groups(dataset):
            tables |= _list_tables(group)
            variables |= {
                posixpath.join(group.path, name): variable for name, variable in group.variables.items()
            }
        full_name = "/" + (self._table_name or "").strip("/")
        if full_name not in tables and full_name in variables and variables[full_name].dimensions:
            self._row_dimension = ""
            return {"": _NetcdfArray(variables[full_name], 0, self.path, self._unwritten_names)}
        if not self._table_name or full_name not in tables:
            full_name = self._select_table(tables)
        group, self._row_dimension = tables[full_name]
        arrays = {}
        for name, variable in group.variables.items():
            dimensions = _get_dimensions(variable)
            if self._row_dimension in dimensions:
                row_axis = dimensions.index(self._row_dimension)
                arrays[name] = _NetcdfArray(variable, row_axis, self.path, self._unwritten_names)
        return arrays


class _NetcdfArray:
    """A variable's decoded values, with the dimension at `row_axis` first."""

    def __init__(self, variable: Any, row_axis: int, path: str, unwritten_names: Collection[str]) -> None:
        """Wrap `variable` of the file at `path`. Reading fails if its full name is in `unwritten_names`."""
        import netCDF4

        variable.set_auto_chartostring(False)  # That conversion would need an _Encoding attribute.
        self._variable = variable
        self._row_axis = row_axis
        full_name = posixpath.join(variable.group().path, variable.name)
        self._location = f"{path}: variable {full_name!r}"
        self._is_unwritten = full_name in unwritten_names
        sizes = list(variable.shape[: len(_get_dimensions(variable))])
        self.shape = (sizes.pop(row_axis), *sizes)
        self.dtype = np.dtype(variable.dtype)
        if isinstance(variable.datatype, netCDF4.VLType) and variable.dtype is not str:
            self.dtype = np.dtype(object, metadata={"vlen": self.dtype})  # h5py declares such a type so.

    def __getitem__(self, rows: slice) -> Array:
        """Read and decode the slice `rows` of the row dimension."""
        if self._is_unwritten:
            raise make_unwritten_error(self._location)
        with _LIBRARY_LOCK:
            values = self._variable[(slice(None),) * self._row_axis + (rows,)]
            return np.moveaxis(_decode_values(values, self._variable), self._row_axis, 0)


def _open_dataset(path: str) -> Any:
    """Open a `netCDF4.Dataset` on a memory map, which needs no file lock and detects a truncated file."""
    require_library("netCDF4", "netcdf", reason=path)
    import netCDF4

    try:
        return netCDF4.Dataset("memory", memory=np.memmap(path, mode="r"))
    except PermissionError:  # A classic header is read in blocks, which may pass the end of a small map.
        dataset = netCDF4.Dataset(os.path.abspath(path))
    declared_size = sum(variable.size * variable.dtype.itemsize for variable in dataset.variables.values())
    file_size = os.path.getsize(path)
    if declared_size > file_size:
        dataset.close()
        raise ValueError(f"it has {file_size:,} bytes, but its variables need {declared_size:,}")
    return dataset


def _walk_groups(group: Any) -> Iterator[Any]:
    """Yield `group` and all groups below it."""
    yield group
    for child in group.groups.values():
        yield from _walk_groups(child)


def _get_dimensions(variable: Any) -> tuple[str, ...]:
    """Return the dimension names of `variable`, without the string length of a character array."""
    dimensions: tuple[str, ...] = variable.dimensions
    return dimensions[:-1] if variable.dtype == "S1" and len(dimensions) > 1 else dimensions


def _list_tables(group: Any) -> dict[str, tuple[Any, str]]:
    """Return `group` and the row dimension of each of its tables, by the table's name."""
    data_dimensions = [
        dimensions
        for name, variable in group.variables.items()
        if (dimensions := _get_dimensions(variable)) not in ((), (name,))
        and not (variable.dtype == "S1" and variable.ndim == 1)  # That is a single string.
    ]
    vector_dimensions = [dimensions[0] for dimensions in data_dimensions if len(dimensions) == 1]
    matrix_dimensions = [dimensions[0] for dimensions in data_dimensions if len(dimensions) == 2]
    row_dimensions = dict.fromkeys(vector_dimensions or matrix_dimensions)
    return {
        posixpath.join(group.path, dimension) if len(row_dimensions) > 1 else group.path: (group, dimension)
        for dimension in row_dimensions
    }


def _decode_values(values: Array, variable: Any) -> Array:
    """Convert the masked and scaled `values` of `variable` to text, labels, booleans, dates or durations."""
    import netCDF4

    attributes = vars(variable)
    if variable.dtype == "S1":
        characters = np.ma.filled(values, b"")
        characters = characters if variable.ndim > 1 else characters[:, None]
        strings = np.ascontiguousarray(characters).view(f"S{characters.shape[-1]}")[..., 0]
        return np.strings.decode(strings, attributes.get("_Encoding", "utf-8"))
    if variable.dtype is str:
        markers = [attributes[name] for name in ("_FillValue", "missing_value") if name in attributes]
        return np.where(np.isin(values, markers), "", values)
    if isinstance(variable.datatype, netCDF4.EnumType):
        labels = {code: label for label, code in variable.datatype.enum_dict.items()}
        return np.asarray(np.frompyfunc(labels.get, 1, 1)(np.ma.filled(values.astype(object), "")))
    if attributes.get("dtype") == "bool":  # xarray marks booleans with this attribute.
        return values.astype(bool)
    units = str(attributes.get("units", ""))
    if str(attributes.get("dtype")).startswith("timedelta64"):  # xarray marks durations with this attribute.
        units += " since 1970-01-01"
        return _decode_times(values, units, "standard").view("timedelta64[us]")
    if " since " in units:
        return _decode_times(values, units, str(attributes.get("calendar", "standard")).lower())
    return values


def _decode_times(values: Array, units: str, calendar: str) -> Array:
    """Convert offsets in CF `units` to dates, or for a model calendar to its seconds since 1970."""
    import cftime

    is_nanoseconds = units.startswith("nanoseconds")  # xarray writes this unit, and cftime lacks it.
    try:
        origin, next_tick = cftime.num2date([0, 1], units.replace("nanoseconds", "microseconds"), calendar)
    except ValueError:  # Months and years have no fixed length.
        return values
    tick_microseconds = (next_tick - origin) // datetime.resolution
    origin_microseconds = (origin - cftime.datetime(1970, 1, 1, calendar=calendar)) // datetime.resolution
    ticks = np.ma.getdata(values)
    is_missing = np.ma.getmaskarray(values) | ~np.isfinite(ticks) | (ticks == _NOT_A_TIME)
    ticks = np.where(is_missing, 0, ticks).astype(np.float64 if ticks.dtype.kind == "f" else np.int64)
    offsets = ticks // _NANOSECONDS_PER_MICROSECOND if is_nanoseconds else np.round(ticks * tick_microseconds)
    microseconds = offsets.astype(np.int64) + origin_microseconds
    times = (
        microseconds.astype("datetime64[us]")
        if calendar in _REAL_CALENDARS
        else microseconds / _MICROSECONDS_PER_SECOND
    )
    return np.ma.masked_array(times, is_missing)
