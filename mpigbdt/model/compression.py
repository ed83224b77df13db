"""Read and write the bytes of a model file, which is compressed if its name ends in .gz or .zst."""

import gzip
import zlib
from codecs import BOM_UTF8
from compression import zstd
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, Any, Literal

from mpigbdt.errors import InputError
from mpigbdt.model.foreign.signatures import describe_unsupported_format

# A compressed file may expand to the larger of these limits. Models expand to about four times their size.
_MAX_EXPANSION_RATIO = 100
_MIN_EXPANSION_LIMIT = 2**28
_GZIP_LEVEL = 6
_ZSTD_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


def wrap_codec(file: IO[bytes], path: Path, mode: Literal["rb", "wb"]) -> AbstractContextManager[Any]:
    """Wrap `file` in the codec that the suffix of `path` names, if any. No name or time is stored."""
    if path.suffix == ".gz":
        return gzip.GzipFile("", mode, _GZIP_LEVEL, file, mtime=0)
    if path.suffix == ".zst":
        return zstd.ZstdFile(file, mode, options=_ZSTD_OPTIONS if mode == "wb" else None)
    return nullcontext(file)


def read_model_bytes(path: Path) -> bytes:
    """Return the decompressed text of the model at `path`, or raise `InputError`."""
    try:
        with path.open("rb") as file, wrap_codec(file, path, "rb") as stream:
            if stream.peek(1).startswith(BOM_UTF8):
                stream.read(len(BOM_UTF8))
            # Checking the first bytes avoids reading a large data file that was passed as the model.
            if problem := describe_unsupported_format(stream.peek(1)):
                raise InputError(f"{path} {problem}")
            if stream is file:
                return file.read()
            max_bytes = max(_MIN_EXPANSION_LIMIT, _MAX_EXPANSION_RATIO * path.stat().st_size)
            text: bytes = stream.read(max_bytes + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise InputError(
            f"the model {path} is damaged or truncated, or not compressed as {path.suffix}: {error}"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from None
    if len(text) > max_bytes:
        raise InputError(
            f"the model {path} expands to more than {max_bytes:,} bytes, the limit for a compressed file of "
            "its size: if you trust it, decompress it first"
        )
    return text
