"""Evidence of a feature column's kind, which each rank collects as it reads its rows."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Flag, auto

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import FeatureKind
from mpigbdt.io.cells.chunk import Chunk, TextCells
from mpigbdt.io.cells.dates import is_date, is_season
from mpigbdt.io.cells.parser import CellParser
from mpigbdt.io.cells.tokens import NUMERIC_MISSING_TOKENS, is_number
from mpigbdt.io.hashes import hash_tokens
from mpigbdt.io.schema.amounts import find_amounts

MAX_CATEGORY_COUNT = 65_000

_MAX_EXACT_INTEGER = 2.0**53  # Above it, float64 cannot represent every integer.
_RECODE_BLOCK_ROWS = 2**16
# A column is of a kind despite invalid tokens if they are rare, or if few of them are distinct.
_MIN_VALID_CELLS_PER_INVALID = 20
_MIN_VALID_TOKENS_PER_INVALID = 10
_MIN_VALID_TOKEN_COUNT = 20


class ContentFlags(Flag):
    """The kinds of content that the chunks of a column had."""

    NONE = 0
    BLANKS = auto()  # A chunk had only empty cells.
    MISSING = auto()  # A chunk had only missing values, which may look like categories, as `NA` does.
    NUMBERS = auto()
    FRACTIONS = auto()
    NEGATIVES = auto()
    LARGE_NUMBERS = auto()  # At their magnitude, float64 cannot represent every integer.
    DATES = auto()
    SEASONS = auto()  # A chunk had only tokens such as 2011-12, which are months if other chunks have dates.
    TEXT = auto()


def classify_numbers(values: Array, is_detailed: bool) -> ContentFlags:
    """Return the flags for `values` [rows]. FRACTIONS and NEGATIVES are set only if `is_detailed`."""
    magnitudes = np.abs(values)
    max_magnitude = np.fmax.reduce(magnitudes)
    if np.isnan(max_magnitude):
        return ContentFlags.MISSING
    flags = ContentFlags.NUMBERS
    if (
        max_magnitude >= _MAX_EXACT_INTEGER
        and ((magnitudes >= _MAX_EXACT_INTEGER) & (magnitudes < np.inf)).any()
    ):
        flags |= ContentFlags.LARGE_NUMBERS
    if is_detailed and (max_magnitude == np.inf or (np.floor(values) < values).any()):
        flags |= ContentFlags.FRACTIONS
    if is_detailed and (values < 0).any():
        flags |= ContentFlags.NEGATIVES
    return flags


class ColumnStats:
    """Parses this rank's chunks of a column as numbers or dates while it can, and then counts its tokens."""

    def __init__(self, name: str, parser: CellParser, is_text: bool, may_be_id: bool) -> None:
        """With `is_text`, tokens are counted from the start. With `may_be_id`, distinct numbers are kept."""
        self.name = name
        self.flags = ContentFlags.TEXT if is_text else ContentFlags.NONE
        self.provisional_codes: dict[str, int] = {}  # It numbers every token in order of first occurrence.
        # The counts omit missing tokens. They and `distinct_ids` stop growing beyond MAX_CATEGORY_COUNT.
        self.token_counts: Counter[str] = Counter()
        self.distinct_ids = np.empty(0)
        self.id_row_count = 0  # The number of rows that contributed to `distinct_ids`.
        self.has_duplicates_in_chunk = False  # Whether any single chunk had a token twice.
        self._parser = parser
        self._may_be_id = may_be_id
        self._overflow_hashes: list[Array] = []  # The hashes of the tokens that `token_counts` lacks.

    def parse_chunk(self, chunk: Chunk) -> Array:
        """Update the statistics, and return the chunk's numbers, dates or provisional codes [rows]."""
        cells = chunk.cells[self.name]
        if ContentFlags.TEXT in self.flags:
            return self._encode_tokens(cells.to_text())
        numbers = self._parser.try_parse_numbers(chunk, self.name)
        if not isinstance(numbers, str):
            is_blank = isinstance(cells, TextCells) and not any(cells.tokens)
            self.flags |= ContentFlags.BLANKS if is_blank else classify_numbers(numbers, self._may_be_id)
            if self._may_be_id and len(self.distinct_ids) <= MAX_CATEGORY_COUNT:
                ids = numbers[~np.isnan(numbers)]
                self.distinct_ids = np.union1d(self.distinct_ids, ids)
                self.id_row_count += len(ids)
            return numbers
        dates = self._parser.try_parse_dates(chunk, self.name)
        if not isinstance(dates, str):
            missing_tokens = self._parser.missing_values.numeric_tokens
            has_only_seasons = isinstance(cells, TextCells) and all(
                is_season(token) or token in missing_tokens for token in cells.tokens
            )
            self.flags |= ContentFlags.SEASONS if has_only_seasons else ContentFlags.DATES
            return dates
        self.flags |= ContentFlags.TEXT
        return self._encode_tokens(cells.to_text())

    def _encode_tokens(self, cells: TextCells) -> Array:
        """Count the tokens of `cells`, and return their provisional codes [rows] as float32.

        The result is empty once the column has too many categories to become a feature.
        """
        missing_tokens = self._parser.missing_values.text_tokens
        counts = np.bincount(cells.codes, minlength=len(cells.tokens)).tolist()
        token_counts = [
            pair for pair in zip(cells.tokens, counts, strict=True) if pair[0] not in missing_tokens
        ]
        if not self.has_duplicates_in_chunk:
            self.has_duplicates_in_chunk = any(count > 1 for _, count in token_counts)
        if len(self.token_counts) > MAX_CATEGORY_COUNT:
            if not self.has_duplicates_in_chunk:
                self._overflow_hashes.append(hash_tokens([token for token, _ in token_counts]))
            return np.empty(0, np.float32)
        for token, count in token_counts:
            self.token_counts[token] += count
        codes = [
            self.provisional_codes.setdefault(token, len(self.provisional_codes)) for token in cells.tokens
        ]
        return np.array(codes, np.float32)[cells.codes]

    def compute_token_hashes(self) -> Array:
        """Return a hash of each token on this rank. It is complete unless `has_duplicates_in_chunk`."""
        return np.concatenate([hash_tokens(list(self.token_counts)), *self._overflow_hashes])

    def recode_in_place(self, codes: Array, final_codes: Mapping[str, int]) -> None:
        """Replace the provisional `codes` [rows] by their tokens' `final_codes`, or by NaN if absent."""
        token_codes = [final_codes.get(token, np.nan) for token in self.provisional_codes]
        lookup_table = np.array([*token_codes, np.nan], np.float32)
        for start in range(0, len(codes), _RECODE_BLOCK_ROWS):
            block = codes[start : start + _RECODE_BLOCK_ROWS]
            block[:] = lookup_table[np.fmin(block, len(token_codes)).astype(np.intp)]  # NaN maps to the last.


def needs_text_pass(flags: ContentFlags) -> bool:
    """Return whether a column whose chunks had these `flags` must be read again with every cell as text."""
    if ContentFlags.TEXT in flags:
        return bool(flags & ~(ContentFlags.TEXT | ContentFlags.BLANKS))
    if ContentFlags.DATES in flags:
        return ContentFlags.NUMBERS in flags
    return ContentFlags.SEASONS in flags


def merge_token_counts(rank_counts: Iterable[Mapping[str, int]], max_token_count: int) -> Counter[str]:
    """Return the sum of the ranks' token counts.

    With more than `max_token_count` tokens, the result has only the first `max_token_count + 1`, each once.
    """
    merged_counts: Counter[str] = Counter()
    for counts in rank_counts:
        merged_counts.update(counts)
        if len(merged_counts) > max_token_count:
            return Counter(itertools.islice(merged_counts, max_token_count + 1))
    return merged_counts


def infer_intended_kind(token_counts: Mapping[str, int]) -> FeatureKind:
    """Return the kind that a text column was meant to have, given the count of each of its tokens.

    Numbers or dates with a few invalid tokens among them are not categories.
    """
    counts = {token: count for token, count in token_counts.items() if token not in NUMERIC_MISSING_TOKENS}
    digit_tokens = [token for token in counts if re.search(r"\d", token)]
    if _is_mostly_valid([token for token in digit_tokens if is_number(token)], counts):
        return "numeric"
    date_tokens = [token for token in digit_tokens if is_date(token)]
    if not all(map(is_season, date_tokens)) and _is_mostly_valid(date_tokens, counts):
        return "datetime"
    return "numeric" if _is_mostly_valid(find_amounts(digit_tokens), counts) else "categorical"


def _is_mostly_valid(valid_tokens: list[str], token_counts: Mapping[str, int]) -> bool:
    """Return whether the tokens other than `valid_tokens` are rare, or a few markers such as `#DIV/0!`."""
    valid_cell_count = sum(token_counts[token] for token in valid_tokens)
    invalid_cell_count = sum(token_counts.values()) - valid_cell_count
    has_rare_errors = _MIN_VALID_CELLS_PER_INVALID * invalid_cell_count <= valid_cell_count
    has_single_error = invalid_cell_count == 1 and valid_cell_count > 1
    invalid_token_count = len(token_counts) - len(valid_tokens)
    min_valid_token_count = max(_MIN_VALID_TOKENS_PER_INVALID * invalid_token_count, _MIN_VALID_TOKEN_COUNT)
    has_few_markers = len(valid_tokens) >= min_valid_token_count
    return bool(valid_tokens) and (has_rare_errors or has_single_error or has_few_markers)
