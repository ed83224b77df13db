"""Detects the format of a file from its content, and opens it with that format's reader."""

import os
import re
from collections.abc import Callable

from mpigbdt.config import ReadSettings
from mpigbdt.errors import InputError
from mpigbdt.io.formats.base import DataFile, TextFile
from mpigbdt.io.formats.delimited import DelimitedFile
from mpigbdt.io.formats.dialect import DialectHints, detect_dialect
from mpigbdt.io.formats.hdf5 import open_hdf5_table
from mpigbdt.io.formats.ipc import ArrowFile
from mpigbdt.io.formats.libsvm import LibsvmFile, is_libsvm
from mpigbdt.io.formats.netcdf import NetcdfFile
from mpigbdt.io.formats.npy import NumpyFile
from mpigbdt.io.formats.read_errors import convert_read_error
from mpigbdt.io.formats.root import RootFile
from mpigbdt.io.formats.signatures import SIGNATURE_BYTES, make_format_error, match_signature
from mpigbdt.io.formats.streams import TextStream
from mpigbdt.io.paths import Shard
from mpigbdt.messages import format_name_list

# The keys are values of data.format. Each reader takes the path and data.table.
_BINARY_READERS: dict[str, Callable[[str, str | None], DataFile]] = {
    "arrow": ArrowFile,
    "numpy": NumpyFile,
    "hdf5": open_hdf5_table,
    "netcdf": NetcdfFile,
    "root": RootFile,
}
_LIBSVM_SUFFIX = re.compile(r"\.(lib)?svm(light)?(\.gz|\.zst|\.bz2)?$")


def open_file(shard: Shard, settings: ReadSettings, hints: DialectHints) -> DataFile:
    """Open `shard` with the reader for data.format, or else for the format that its content shows.

    `hints` help to detect the dialect of delimited text. A `TextFile` must be scanned before it is read.
    """
    path = shard.path
    if not os.path.isfile(path):
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice; save it as a file first")
    try:
        with open(path, "rb") as file:
            signature = match_signature(file.read(SIGNATURE_BYTES))
    except OSError as error:
        raise convert_read_error(path, error) from None
    file_format = settings.format or (signature.format if signature else None)
    if file_format == "parquet":
        from mpigbdt.io.formats.parquet import ParquetFile  # It is slow to import.

        return ParquetFile(path, shard.partition_values)
    if shard.partition_values:
        raise InputError(
            f"{path}: partition columns in directory names ({format_name_list([*shard.partition_values])}) "
            "are read only with Parquet; "
            "save the table as Parquet, or select the files with a glob to omit those columns"
        )
    if file_format in _BINARY_READERS:
        binary_file = _BINARY_READERS[file_format](path, settings.table)
        _apply_column_names(binary_file, settings.columns)
        return binary_file
    if signature and not signature.compression:
        raise make_format_error(path, signature)
    stream = TextStream(path, signature.compression if signature else None, settings.encoding)
    return _open_text_file(stream, settings, hints)


def _open_text_file(stream: TextStream, settings: ReadSettings, hints: DialectHints) -> TextFile:
    """Open `stream` as LibSVM or as delimited text, by `settings`, its suffix or its first lines."""
    lines, line_offsets = stream.read_first_lines(settings.skip_rows or 0)
    if settings.format or settings.delimiter:
        is_libsvm_file = settings.format == "libsvm"
    else:
        is_libsvm_file = bool(_LIBSVM_SUFFIX.search(stream.path.lower())) or is_libsvm(lines)
    if is_libsvm_file:
        return LibsvmFile(stream, line_offsets[0])
    dialect = detect_dialect(stream.path, lines, settings, hints)
    return DelimitedFile(stream, line_offsets[dialect.data_line_index], dialect, settings.missing is not None)


def _apply_column_names(file: DataFile, names: list[str]) -> None:
    """Give `names`, the value of data.columns, to a `file` that stores no column names, such as a matrix."""
    if not names or file.has_names:
        return
    if len(names) != len(file.names):
        raise InputError(
            f"data.columns has {len(names)} names, but {file.path} has {len(file.names)} columns"
        )
    file.names = [name.strip() for name in names]
    file.has_names = True
