"""HDF5 files, including those of MATLAB 7.3. A rank reads only the chunks that hold its rows."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.errors import InputError
from mpigbdt.io.formats.arrays import ArrayFile
from mpigbdt.io.formats.columns import is_table
from mpigbdt.io.formats.hdf5_storage import (
    check_links,
    check_storage,
    get_fill_marker,
    is_fully_written,
    open_hdf5,
)
from mpigbdt.io.formats.matlab import MATLAB_INTERNAL_GROUPS, list_matlab_arrays
from mpigbdt.io.formats.netcdf import NetcdfFile
from mpigbdt.io.formats.read_errors import wrap_read_errors

_NETCDF_ATTRIBUTES = {"_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates"}
_CF_ATTRIBUTES = {"_FillValue", "missing_value", "scale_factor", "add_offset"}


def open_hdf5_table(path: str, table_name: str | None) -> ArrayFile:
    """Open the HDF5 file `path` with the reader for its conventions. `table_name` is data.table."""
    with wrap_read_errors(path), open_hdf5(path) as file:
        nodes = _list_nodes(file)
        attributes = {name for node in nodes for name in node.attrs}
        is_netcdf = bool(attributes & _NETCDF_ATTRIBUTES)
        if not is_netcdf and not attributes & _CF_ATTRIBUTES:
            return Hdf5File(path, table_name)
        datasets = [node for node in nodes if getattr(node, "shape", None)]
        unwritten_names = {
            dataset.name for dataset in datasets if _has_unmasked_elements(dataset, is_netcdf, path)
        }
    return NetcdfFile(path, table_name, unwritten_names)


def _has_unmasked_elements(dataset: Any, is_netcdf: bool, path: str) -> bool:
    """Return whether `dataset` has unwritten elements that the NetCDF library would return as data."""
    import h5py

    location = f"{path}: dataset {dataset.name!r}"
    if dataset.is_virtual:  # The NetCDF reader cannot access its sources.
        raise InputError(f"{location} is virtual, in a file with CF attributes; save a full copy")
    is_filled = dataset.id.get_create_plist().get_fill_time() != h5py.h5d.FILL_TIME_NEVER
    is_masked = is_filled and (is_netcdf or np.any(dataset.attrs.get("_FillValue") == dataset.fillvalue))
    return not is_masked and not is_fully_written(dataset, location)


class Hdf5File(ArrayFile):
    """A group of datasets, or one dataset."""

    format_description = "HDF5"

    @contextmanager
    def _open_arrays(self, row_range: range) -> Iterator[Mapping[str, Any]]:
        """Open the arrays of the group or dataset that data.table selects, or of the only table."""
        with open_hdf5(self.path) as file:
            if not self._table_name or self._table_name not in file:
                self._table_name = self._find_table(file)
            check_links(file, [self._table_name], self.path)
            if hasattr(node := file[self._table_name], "shape"):
                yield self._list_arrays({"": node})
            else:
                self._reject_pandas_layout([node])
                check_links(node, node, self.path)
                yield _select_columns(self._list_arrays(node))

    def _find_table(self, file: Any) -> str:
        """Return the name of the table that data.table selects, or of the only one."""
        groups = [
            node
            for node in _list_nodes(file)
            if not hasattr(node, "shape") and not node.name.startswith(MATLAB_INTERNAL_GROUPS)
        ]
        self._reject_pandas_layout(groups)
        table_names = []
        for group in groups:
            arrays = self._list_arrays(group)
            columns = _select_columns(arrays)
            if columns:
                table_names.append(group.name)
            table_names += [
                posixpath.join(group.name, name)
                for name, array in arrays.items()
                if name not in columns and is_table(array)
            ]
        if len(table_names) == 1 and not self._table_name:
            # A broken link in the table's group may be its target column.
            node = file[table_names[0]]
            group = node.parent if hasattr(node, "shape") else node
            check_links(group, group, self.path)
        if not table_names:
            for group in groups:
                check_links(group, group, self.path)
        return self._select_table(table_names)

    def _list_arrays(self, nodes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arrays among `nodes` by name, without scalars, groups and broken links."""
        resolved_nodes = {name: node for name, node in nodes.items() if node is not None}
        if any("MATLAB_class" in node.attrs for node in resolved_nodes.values()):
            return list_matlab_arrays(resolved_nodes, self.path)
        return {
            name: _Hdf5Array(node, self.path)
            for name, node in resolved_nodes.items()
            if getattr(node, "shape", None)
        }

    def _reject_pandas_layout(self, groups: list[Any]) -> None:
        """Raise an InputError if `DataFrame.to_hdf` wrote any of `groups`."""
        if any("pandas_type" in group.attrs for group in groups):
            raise InputError(
                f"{self.path} has the HDF5 layout of pandas' to_hdf; save the frame with to_parquet"
            )


class _Hdf5Array:
    """A dataset whose unwritten elements are missing values or an error, and never data."""

    def __init__(self, dataset: Any, path: str) -> None:
        """Wrap the h5py `dataset` of the file at `path`."""
        self.shape = dataset.shape
        self.dtype = dataset.dtype
        self._dataset = dataset
        self._path = path
        self._is_checked = False

    def __getitem__(self, rows: slice) -> Array:
        """Return the slice `rows` with fill values masked. The first call checks the dataset's storage."""
        if not self._is_checked:
            check_storage(self._dataset, f"{self._path}: dataset {self._dataset.name!r}")
            self._is_checked = True
        values = self._dataset[rows]
        marker = get_fill_marker(self._dataset)
        return values if marker is None else np.ma.masked_array(values, values == marker)


def _list_nodes(file: Any) -> list[Any]:
    """Return the root group and all groups and datasets below it, without following links."""
    import h5py

    nodes = [file]
    file.visititems(lambda _, node: None if isinstance(node, h5py.Datatype) else nodes.append(node))
    return nodes


def _select_columns(arrays: dict[str, Any]) -> dict[str, Any]:
    """Return a group's one-dimensional arrays, with any matrices of their length."""
    simple_arrays = {
        name: array for name, array in arrays.items() if not array.dtype.names and len(array.shape) <= 2
    }
    lengths = {array.shape[0] for array in simple_arrays.values() if array.shape[1:] in ((), (1,))}
    return {name: array for name, array in simple_arrays.items() if array.shape[0] in lengths}
