"""The table of file signatures, which identifies a format or a compression by a file's first bytes."""

import re
from typing import NamedTuple

from mpigbdt.errors import InputError

SIGNATURE_BYTES = 1024  # This prefix of a file holds the signature of any binary format.


class Signature(NamedTuple):
    """The first bytes of one type of file. A type with no `format` and no `compression` is unsupported."""

    pattern: bytes  # A regular expression that matches at offset 0.
    description: str  # It completes "FILE is ..." in an error message.
    format: str | None = None  # The value of data.format that reads such a file.
    compression: str | None = None  # Arrow's name for the codec of a compressed text file.


# The first match wins, so an .npz file precedes other zip archives.
_SIGNATURES = (
    Signature(rb"PAR1\x15", "a Parquet file", format="parquet"),
    Signature(rb"ARROW1\0|\xff{4}", "an Arrow or Feather file", format="arrow"),
    Signature(rb"\x93NUMPY|PK\x03\x04.{26}[^\0]*\.npy", "a NumPy array", format="numpy"),
    Signature(rb"(?:.{512})?\x89HDF", "an HDF5 file", format="hdf5"),
    Signature(rb"CDF[\x01\x02\x05]", "a NetCDF file", format="netcdf"),
    Signature(rb"root\0", "a ROOT file", format="root"),
    Signature(
        rb"PK\x03\x04|7z\xbc|Rar!\x1a|.{257}ustar(\0|  \0)",
        "a zip archive or the like, or an Excel workbook",
    ),
    Signature(rb"\xd0\xcf\x11\xe0", "an Excel workbook"),
    Signature(rb"\xfd7zXZ|\x04\"M\x18", "compressed with xz or lz4"),
    Signature(rb"FEA1\0", "a Feather file of version 1"),
    Signature(rb"MATLAB 5\.0 MAT-file", "a MATLAB file of a version before 7.3"),
    Signature(rb"SQLite format 3", "an SQLite database"),
    Signature(rb"\x80[\x02-\x05]", "a Python pickle"),
    Signature(rb"[\[\s]*\{\s*\"", "JSON"),
    Signature(
        rb"(?i)(?:\xef\xbb\xbf)?(?:\s|%[^\r\n]*+)*+@relation\s",
        "an ARFF file, which scipy.io.arff reads",
    ),
    Signature(rb"\x1f\x8b", "compressed with gzip", compression="gzip"),
    Signature(rb"\x28\xb5\x2f\xfd", "compressed with zstd", compression="zstd"),
    Signature(rb"BZh[1-9]1AY", "compressed with bzip2", compression="bz2"),
)


def match_signature(prefix: bytes) -> Signature | None:
    """Return the signature that `prefix`, the first bytes of a file, starts with, or None."""
    for signature in _SIGNATURES:
        if re.match(signature.pattern, prefix, re.DOTALL):
            return signature
    return None


def make_format_error(path: str, signature: Signature) -> InputError:
    """Return the error for a file at `path` that should be text, but has `signature`."""
    return InputError(f"{path} is {signature.description}; extract it, or save the table as CSV or Parquet")
