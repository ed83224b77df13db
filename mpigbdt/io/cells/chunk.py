"""Chunks of cells, as every file format, frame and array delivers them, before columns have a kind."""

import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import SparseRows
from mpigbdt.errors import InputError
from mpigbdt.io.cells.dates import format_date
from mpigbdt.io.cells.tokens import format_number_token, quote_token


@dataclass
class TextCells:
    """A dictionary-encoded text column: row i holds `raw_tokens[codes[i]]`.

    Every raw token occurs in at least one row. A null is the empty string.
    """

    codes: Array
    raw_tokens: list[str]
    decimal_mark: str | None = None  # The file's decimal mark, if it is known.

    @cached_property
    def tokens(self) -> list[str]:
        """The raw tokens without padding, and with normalized line endings and Unicode form (NFC)."""
        tokens = list(map(str.strip, self.raw_tokens))
        all_text = "".join(tokens)
        if all_text.isascii() and "\r" not in all_text and "\0" not in all_text:
            return tokens
        return [unicodedata.normalize("NFC", re.sub("\r\n?", "\n", token.rstrip("\0 "))) for token in tokens]

    def to_text(self) -> TextCells:
        """Return these cells, which are already text."""
        return self

    def match_tokens(self, tokens: Collection[str]) -> Array:
        """Return a boolean mask [rows] of the cells that hold one of `tokens`."""
        return np.array([token in tokens for token in self.tokens], bool)[self.codes]

    def find_first_row(self, token: str) -> int:
        """Return the index of the first row that holds `token`, which must occur."""
        return int(self.match_tokens({token}).argmax())

    def take_rows(self, rows: Array | slice) -> TextCells:
        """Return the cells of `rows` (indices, a mask or a slice), without the tokens that become unused."""
        codes = self.codes[rows]
        is_used = np.bincount(codes, minlength=len(self.raw_tokens)) > 0
        raw_tokens = [self.raw_tokens[code] for code in np.flatnonzero(is_used).tolist()]
        new_codes = np.cumsum(is_used, dtype=np.int32) - 1
        return TextCells(new_codes[codes], raw_tokens, self.decimal_mark)


@dataclass
class NumericCells:
    """A column that the file format already delivers as numbers."""

    values: Array  # [rows] of float32 or float64. A null is NaN.
    is_datetime: bool = False  # Whether the values are seconds since 1970.
    is_yearly_period: bool = False  # Whether the values are the years of pandas' yearly periods.

    def to_text(self) -> TextCells:
        """Return the values formatted as text: ISO dates, or the shortest form of each number."""
        distinct_values, codes = np.unique(self.values, return_inverse=True)
        if self.is_datetime:
            tokens = list(map(format_date, distinct_values.tolist()))
        else:
            tokens = list(map(format_number_token, distinct_values))
        return TextCells(codes, tokens, ".")

    def take_rows(self, rows: Array | slice) -> NumericCells:
        """Return the cells of `rows` (indices, a mask or a slice)."""
        return replace(self, values=self.values[rows])


Cells = NumericCells | TextCells


@dataclass
class Chunk:
    """Consecutive rows of one file, with their cells by column name."""

    row_count: int
    cells: dict[str, Cells]
    # Maps a row index to the row's location in its file, for messages. It may read the file again.
    format_location: Callable[[int], str]
    sparse_rows: SparseRows | None = None  # All indexed columns of a LibSVM file or a sparse matrix.

    def take_rows(self, row_indices: Array) -> Chunk:
        """Return a chunk of the rows at `row_indices`, which keep their locations in the file."""
        format_location = self.format_location  # The closure must not keep this chunk's cells alive.
        sparse_rows = self.sparse_rows and self.sparse_rows.take(row_indices)
        cells = {name: column.take_rows(row_indices) for name, column in self.cells.items()}
        return Chunk(len(row_indices), cells, lambda row: format_location(int(row_indices[row])), sparse_rows)

    def make_cell_error(self, name: str, row: int, problem: str) -> InputError:
        """Return an error that gives the location of `row` and the column `name`, followed by `problem`."""
        return InputError(f"{self.format_location(row)}, column {name!r}: {problem}")

    def make_token_error(self, name: str, token: str, problem: str) -> InputError:
        """Return an error about the first cell of column `name` that holds `token`, which it quotes."""
        row = self.cells[name].to_text().find_first_row(token)
        return self.make_cell_error(name, row, f"{quote_token(token)} {problem}")
