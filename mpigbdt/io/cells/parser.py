"""Parses a column's cells as numbers, dates, categories or ids. Every table is read through this module."""

from collections.abc import Callable, Collection

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.errors import InputError
from mpigbdt.io.cells.categories import CategoryIndex
from mpigbdt.io.cells.chunk import Chunk, NumericCells, TextCells
from mpigbdt.io.cells.dates import is_date, is_order_dependent, parse_date
from mpigbdt.io.cells.tokens import (
    BOOLEAN_VALUES,
    CURRENCY_SYMBOLS,
    MissingValues,
    is_number,
    normalize_number_token,
    parse_number,
    quote_token,
)
from mpigbdt.io.hashes import hash_tokens
from mpigbdt.messages import format_name_list
from mpigbdt.parallel.communicator import Communicator


class CellParser:
    """Parses the cells of one pass over one table into arrays [rows], with NaN for a missing value."""

    def __init__(
        self,
        missing_values: MissingValues,
        find_day_first: Callable[[str], bool | None],
        accepts_booleans: bool = False,
    ) -> None:
        """`find_day_first` returns the date order of a named column, or None if it is unknown.

        With `accepts_booleans`, `false` and `true` are parsed as the numbers 0 and 1.
        """
        self.missing_values = missing_values
        self.day_first_by_column: dict[str, bool] = {}  # It has only the columns in which the order mattered.
        self._find_day_first = find_day_first
        self._boolean_values = BOOLEAN_VALUES if accepts_booleans else {}
        self._currencies_by_column: dict[str, set[str]] = {}

    def try_parse_numbers(self, chunk: Chunk, name: str) -> Array | str:
        """Return the numbers [rows] in column `name`, or else its first token that is not a number."""
        cells = chunk.cells[name]
        if isinstance(cells, NumericCells) and not cells.is_datetime:
            return self.replace_sentinels(cells.values)
        text_cells = cells.to_text()

        def parse_token(token: str) -> float | None:
            number = parse_number(token, text_cells.decimal_mark)
            return self._boolean_values.get(token.lower()) if number is None else number

        token_values = self._try_parse_tokens(text_cells.tokens, parse_token)
        if isinstance(token_values, str):
            return token_values
        if symbols := set(CURRENCY_SYMBOLS).intersection("".join(text_cells.tokens)):
            self._currencies_by_column.setdefault(name, set()).update(symbols)
        return self.replace_sentinels(token_values[text_cells.codes])

    def replace_sentinels(self, values: Array) -> Array:
        """Return `values` with NaN in place of the numbers in `data.missing`. The input is not modified."""
        if not self.missing_values.sentinel_values:
            return values
        with np.errstate(over="ignore"):
            sentinels = np.array(self.missing_values.sentinel_values, values.dtype)
            return np.where(np.isin(values, sentinels), np.nan, values)

    def try_parse_dates(self, chunk: Chunk, name: str) -> Array | str:
        """Return the dates [rows] in column `name` as seconds since 1970, or else its first invalid token."""
        cells = chunk.cells[name]
        if isinstance(cells, NumericCells) and cells.is_datetime:
            return cells.values
        text_cells = cells.to_text()

        def parse_token(token: str) -> float | None:
            if name not in self.day_first_by_column and is_order_dependent(token):
                day_first = self._find_day_first(name)
                if day_first is None:
                    problem = "may have the day or the month first; set data.day_first to true or false"
                    raise chunk.make_token_error(name, token, problem)
                self.day_first_by_column[name] = day_first
            return parse_date(token, self.day_first_by_column.get(name, False))

        token_values = self._try_parse_tokens(text_cells.tokens, parse_token)
        return token_values if isinstance(token_values, str) else token_values[text_cells.codes]

    def _try_parse_tokens(self, tokens: list[str], parse_token: Callable[[str], float | None]) -> Array | str:
        """Return the value of each of `tokens`, or else the first one for which `parse_token` gives None."""
        missing_tokens = self.missing_values.numeric_tokens
        values = []
        for token in tokens:
            value = np.nan if token in missing_tokens else parse_token(token)
            if value is None:
                return token
            values.append(value)
        return np.array(values, np.float64)

    def parse_numbers(self, chunk: Chunk, name: str, remedy: str = "") -> Array:
        """Return the numbers [rows] in column `name`, or raise an `InputError` that ends with `remedy`."""
        result = self.try_parse_numbers(chunk, name)
        if isinstance(result, str):
            problem = "needs data.decimal to be read as a number" if is_number(result) else "is not a number"
            raise _make_parse_error(chunk, name, result, problem, remedy)
        return result

    def parse_dates(self, chunk: Chunk, name: str, remedy: str = "") -> Array:
        """Return the dates [rows] in column `name`, or raise an `InputError` that ends with `remedy`."""
        result = self.try_parse_dates(chunk, name)
        if isinstance(result, str):
            problem = "has the day and month in the opposite order" if is_date(result) else "is not a date"
            raise _make_parse_error(chunk, name, result, problem, remedy)
        return result

    def parse_categories(self, chunk: Chunk, name: str, index: CategoryIndex) -> tuple[Array, list[str]]:
        """Return the category codes [rows] of column `name` as float32, and the tokens that `index` lacks.

        Missing and unknown tokens get NaN. A token that matches several categories raises `InputError`.
        """
        text_cells = chunk.cells[name].to_text()
        token_codes = np.full(len(text_cells.tokens), np.nan, np.float32)
        unknown_tokens = []
        for token_index, token in enumerate(text_cells.tokens):
            if token in self.missing_values.text_tokens and token not in index.codes_by_token:
                continue
            match index.find_codes(token):
                case [] if index.is_integer_coded and not is_number(token):
                    problem = "is not a number: the imported model has no category names, so pass its codes"
                    raise chunk.make_token_error(name, token, problem)
                case []:
                    unknown_tokens.append(token)
                case [code]:
                    token_codes[token_index] = code
                case matching_codes:
                    candidates = " or ".join(repr(index.categories[code]) for code in matching_codes[:2])
                    problem = f"may mean {candidates}; write it exactly as in the training data"
                    raise chunk.make_token_error(name, token, problem)
        return token_codes[text_cells.codes], unknown_tokens

    def parse_ids(self, chunk: Chunk, name: str) -> Array:
        """Return an int64 hash [rows] of each id in column `name`, which is the same in any file format."""
        text_cells = chunk.cells[name].to_text()
        if "" in text_cells.tokens:
            raise chunk.make_cell_error(name, text_cells.find_first_row(""), "the id is missing")
        return hash_ids(text_cells)

    def check_currencies(
        self, table_name: str, comm: Communicator, label_names: Collection[str] = ()
    ) -> None:
        """Raise `InputError` if a numeric column had several currency symbols. This is collective.

        The columns in `label_names` hold class labels, and are exempt.
        """
        rank_currencies = comm.allgather(self._currencies_by_column)
        for name in sorted(set().union(*rank_currencies).difference(label_names)):
            symbols = set().union(*(currencies.get(name, ()) for currencies in rank_currencies))
            if len(symbols) > 1:
                raise InputError(
                    f"{table_name}: column {name!r} mixes the currencies "
                    f"{format_name_list(sorted(symbols))}; convert them to one, or list the column in "
                    "data.categorical"
                )


def hash_ids(cells: TextCells) -> Array:
    """Return an int64 hash [rows] of each id in `cells`. Equal numbers, such as `7` and `7.0`, hash alike."""
    normalized_ids = [normalize_number_token(token) or token for token in cells.tokens]
    return hash_tokens(normalized_ids)[cells.codes]


def _make_parse_error(chunk: Chunk, name: str, token: str, problem: str, remedy: str) -> InputError:
    """Return the error for an unparsable `token` in column `name`, which suggests `data.missing`."""
    # YAML needs the brackets and quotes around tokens such as - and #DIV/0!.
    advice = f"If it denotes a missing value, set data.missing to [{quote_token(token)}]{remedy}"
    return chunk.make_token_error(name, token, f"{problem}. {advice}")
