"""Reads a text file of any compression and encoding as UTF-8 bytes, in blocks of complete lines."""

import codecs
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import numpy as np
import pyarrow as pa

from mpigbdt.compiled.types import Array, ArraySpec
from mpigbdt.errors import InputError
from mpigbdt.io.formats.read_errors import convert_read_error
from mpigbdt.io.formats.signatures import make_format_error, match_signature

TextBytes = Annotated[Array, ArraySpec([np.uint8], readonly=True)]  # Kernels take `bytes` as this type.

MAX_LINE_BYTES = 2**26
_MEBIBYTE = 2**20
_READ_BYTES = 2**20  # The size of one read, where the caller gives none.
_SAMPLE_BLOCK_BYTES = 2**16
_SAMPLE_LINE_COUNT = 30
_MIN_SAMPLE_LINE_COUNT = 3  # This many lines suffice if they exceed `_MAX_SAMPLE_LENGTH` characters.
_MAX_SAMPLE_LENGTH = 2**20


class TextStream:
    """A reader of one text file. Its offsets count the bytes after decompression and conversion to UTF-8."""

    def __init__(self, path: str, compression: str | None, encoding: str) -> None:
        """Check that `path` holds text, and detect its line terminator.

        `compression` is Arrow's name for the codec, and `encoding` is data.encoding.
        """
        self.path = path
        self._compression = compression
        self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        self.is_seekable = not compression and self._encoding == "utf-8"
        with self._open_at(0) as stream:
            prefix = stream.read(_READ_BYTES)
        signature = match_signature(prefix)
        if signature and not signature.compression:
            raise make_format_error(path, signature)
        self._text_offset = len(codecs.BOM_UTF8) if prefix.startswith(codecs.BOM_UTF8) else 0
        self._line_terminator = b"\r" if b"\r" in prefix[:-1] and b"\n" not in prefix else b"\n"

    def read_first_lines(self, skipped_line_count: int) -> tuple[list[str], list[int]]:
        """Return a sample of the lines that follow the first `skipped_line_count` ones, and their offsets.

        The offsets have one more element, which is the end of the last line. A NUL character in the sample
        raises an InputError, because it is valid UTF-8 but not text.
        """
        lines: list[str] = []
        offsets = [self._text_offset]
        for _, block in self.read_blocks(self._text_offset, None, _SAMPLE_BLOCK_BYTES):
            for line in block.splitlines(keepends=True):
                if len(offsets) > skipped_line_count:
                    if b"\0" in line:
                        raise self._make_encoding_error(self.format_location(offsets[-1]))
                    lines.append(self.decode_block(line, offsets[-1]))
                offsets.append(offsets[-1] + len(line))
            if len(lines) >= _SAMPLE_LINE_COUNT:
                break
            if len(lines) >= _MIN_SAMPLE_LINE_COUNT and sum(map(len, lines)) > _MAX_SAMPLE_LENGTH:
                break
        return lines, offsets[-len(lines) - 1 :]

    def read_blocks(
        self, start: int, stop: int | None, block_size: int, may_start_in_line: bool = False
    ) -> Iterator[tuple[int, bytes]]:
        """Yield the lines that start in bytes `start` to `stop`, as blocks of about `block_size` bytes.

        Each block comes after its offset. A `stop` of None is the end of the file. With `may_start_in_line`,
        the rest of a line that starts before `start` is skipped.
        """
        offset = start - 1 if may_start_in_line else start
        with self._open_at(offset) as stream:
            if may_start_in_line:
                offset += len(self._read_to_line_end(stream))
            while stop is None or offset < stop:
                block = stream.read(block_size if stop is None else min(block_size, stop - offset))
                if not block:
                    return
                if not block.endswith(self._line_terminator):
                    block += self._read_to_line_end(stream)
                yield offset, block
                offset += len(block)

    def read_spans(self, offsets: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """Yield each of the ascending `offsets` but the last, with the bytes up to the next one."""
        with self._open_at(offsets[0]) as stream:
            for start, stop in itertools.pairwise(offsets):
                block = stream.read(stop - start)
                if len(block) < stop - start:
                    raise InputError(f"{self.path} changed while it was being read")
                yield start, block

    def describe_format(self, *dialect_terms: str) -> str:
        """Join the compression, any encoding other than UTF-8, and `dialect_terms`, for messages."""
        encoding = None if self._encoding == "utf-8" else self._encoding
        return ", ".join(filter(None, [self._compression, encoding, *dialect_terms]))

    def count_lines(self, block: bytes) -> int:
        """Return the number of lines in `block`, including a last one without a terminator."""
        terminator_count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == self._line_terminator[0]))
        return terminator_count if block.endswith(self._line_terminator) else terminator_count + 1

    def format_location(self, offset: int, line_delta: int = 0) -> str:
        """Return "PATH, line N" for the line that is `line_delta` lines after the one at byte `offset`.

        It reads the file again up to `offset`.
        """
        line_index = line_delta
        for block_offset, block in self.read_blocks(0, offset, _READ_BYTES):
            # With the sentinel byte, there is always one more line than terminators of any kind.
            line_index += len((block[: offset - block_offset] + b".").splitlines()) - 1
        return f"{self.path}, line {line_index + 1}"

    def decode_block(self, block: bytes, offset: int) -> str:
        """Decode `block`, which starts at byte `offset`. Invalid UTF-8 raises an InputError with its line."""
        try:
            return block.decode()
        except UnicodeDecodeError as error:
            raise self._make_encoding_error(self.format_location(offset + error.start)) from None

    def _make_encoding_error(self, location: str) -> InputError:
        """Return the error for bytes at `location` that are invalid in data.encoding."""
        return InputError(
            f"{location} is not {self._encoding} text; "
            "set data.encoding to the file's encoding, such as cp1252 or utf-16, "
            "or if it is a binary file, save the table as CSV or Parquet"
        )

    @contextmanager
    def _open_at(self, offset: int) -> Iterator[io.BufferedReader]:
        """Open the file as a stream of UTF-8 bytes at `offset`, and convert read errors in the block."""
        try:
            with open(self.path, "rb") as file:
                if self.is_seekable:
                    file.seek(offset)
                    yield file
                    return
                decompressed = pa.input_stream(file, compression=self._compression)
                transcoded = pa.transcoding_input_stream(decompressed, self._encoding, "utf-8")
                with io.BufferedReader(transcoded) as stream:
                    remaining_count = offset
                    while remaining_count and (skipped := stream.read(min(remaining_count, _READ_BYTES))):
                        remaining_count -= len(skipped)
                    yield stream
        except UnicodeError:
            raise self._make_encoding_error(self.path) from None
        except OSError as error:
            raise convert_read_error(self.path, error) from None

    def _read_to_line_end(self, stream: io.BufferedReader) -> bytearray:
        """Read `stream` up to and including the next line terminator, or to its end."""
        remainder = bytearray()
        while not remainder.endswith(self._line_terminator) and (buffered := stream.peek()):
            terminator_index = buffered.find(self._line_terminator)
            remainder += stream.read(terminator_index + 1 if terminator_index >= 0 else len(buffered))
            if len(remainder) > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.path} has a line longer than the limit of {MAX_LINE_BYTES // _MEBIBYTE} MiB"
                )
        return remainder
