"""NumPy's .npy and .npz files. A rank reads only its local rows of each array."""

import io
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.errors import InputError
from mpigbdt.io.formats.arrays import ArrayFile

_MAX_HEADER_BYTES = 2**20
_HEADER_LENGTH_BYTES = 4  # The size of the header's length field, from version 2 of the format on.
_SCIPY_SPARSE_MEMBERS = {"format", "shape", "data"}


class NumpyFile(ArrayFile):
    """An .npy file, or the arrays of an .npz file."""

    format_description = "NumPy"

    @contextmanager
    def _open_arrays(self, row_range: range) -> Iterator[Mapping[str, Any]]:
        """Open the array that data.table names, or all but the scalars, to read rows in `row_range`."""
        with ExitStack() as stack:
            file = stack.enter_context(open(self.path, "rb"))
            if not file.peek().startswith(b"PK"):
                yield {"": _NpyArray(file, os.path.getsize(self.path), row_range, self.path)}
                return
            archive = stack.enter_context(zipfile.ZipFile(file))
            arrays = {}
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                member_file = stack.enter_context(archive.open(member))
                location = f"{self.path}: column {name!r}"
                arrays[name] = _NpyArray(member_file, member.file_size, row_range, location)
            if arrays.keys() >= _SCIPY_SPARSE_MEMBERS and not arrays["format"].shape:
                raise InputError(
                    f"{self.path} is a SciPy sparse matrix; save it as LibSVM, or pass it to the Python API"
                )
            arrays = {name: array for name, array in arrays.items() if array.shape}
            if self._table_name:
                arrays = {self._table_name: arrays[self._select_table(arrays)]}
            yield arrays


class _NpyArray:
    """An array in an open .npy file, read by slices of rows. NumPy reads an .npz member only entirely."""

    def __init__(self, file: IO[bytes], file_size: int, row_range: range, location: str) -> None:
        """Read the header of `file`, which has `file_size` bytes. `location` names the array in errors.

        No rows outside `row_range` may be read.
        """
        self.shape, self._is_fortran_order, self.dtype = _read_npy_header(file)
        self._file = file
        self._data_offset = file.tell()
        self._row_range = row_range
        self._location = location
        self._cached_columns: Array | None = None  # Shape (columns, len(row_range)), in Fortran order only.
        expected_size = self._data_offset + math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and file_size < expected_size:
            raise ValueError(f"an array has {file_size:,} bytes, but its header declares {expected_size:,}")

    def __getitem__(self, rows: slice) -> Array:
        """Return the slice `rows` of the first axis, which needs an explicit start and stop."""
        if self.dtype.hasobject:
            raise InputError(
                f"{self._location} holds pickled Python objects, which are unsafe to load; "
                "save numbers with a numeric dtype, and text with .astype(str)"
            )
        row_shape = self.shape[1:]
        column_count = math.prod(row_shape)
        if not self._is_fortran_order:
            row_count = rows.stop - rows.start
            elements = self._read_elements(rows.start * column_count, row_count * column_count)
            return elements.reshape(row_count, *row_shape)
        first_row = self._row_range.start
        if self._cached_columns is None:
            # All rows are read at once, because seeking back in a compressed file restarts decompression.
            self._cached_columns = np.empty((column_count, len(self._row_range)), self.dtype)
            for column_index, column in enumerate(self._cached_columns):
                column[:] = self._read_elements(column_index * self.shape[0] + first_row, len(column))
        values = self._cached_columns[:, rows.start - first_row : rows.stop - first_row].T
        return values.reshape(-1, *row_shape, order="F")

    def _read_elements(self, start: int, count: int) -> Array:
        """Return `count` consecutive elements from the flat index `start`, in storage order."""
        self._file.seek(self._data_offset + start * self.dtype.itemsize)
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the dtype of an open .npy file."""
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(file, _MAX_HEADER_BYTES)
    if version == (3, 0):  # It is version 2 in UTF-8 instead of Latin-1, and NumPy has no public reader.
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        ascii_header = file.read(header_length).decode().encode("ascii", "backslashreplace")
        file = io.BytesIO(len(ascii_header).to_bytes(_HEADER_LENGTH_BYTES, "little") + ascii_header)
    elif version != (2, 0):
        raise NotImplementedError(f"version {version[0]}.{version[1]} of the .npy format is not supported")
    return np.lib.format.read_array_header_2_0(file, _MAX_HEADER_BYTES)
