"""Parsing and formatting of numbers and missing values. A token is the text of one cell."""

import itertools
import math
import re
from collections.abc import Collection, Sequence

import numpy as np

DEFAULT_MISSING_TOKENS = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "NAN", "NaT", "null", "NULL", "None", "\\N"]
)
NUMERIC_MISSING_TOKENS = DEFAULT_MISSING_TOKENS | {"."}  # SAS and Stata write a missing number as a period.
CURRENCY_SYMBOLS = "$€£¥₹"
AMBIGUOUS_DECIMAL_MARK = ",."  # The decimal mark of a file in which even `1.250` is ambiguous.
BOOLEAN_VALUES = {"false": 0, "true": 1}

_MAX_VOTES_PER_MARK = 500
_MAX_QUOTED_LENGTH = 60
_MAX_INTEGER_WITHOUT_EXPONENT = 1e16
_FLOAT_LITERAL = re.compile(
    r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan)", re.ASCII | re.IGNORECASE
)
_INTEGER = re.compile(r"\+?(-?[1-9]\d*)(?:\.0*)?", re.ASCII)
_FORMATTED_NUMBER = re.compile(
    rf"([-+(]?) ?[{CURRENCY_SYMBOLS}]? ?(-?)([\d.,][\d.,' ]*?)"
    r"(?:(?:[eE]|[dD](?=[-+]))([-+]?\d+))?"  # Fortran writes an exponent as D+01.
    rf" ?([{CURRENCY_SYMBOLS}%]?)([-)]?)",
    re.ASCII,
)
_TWO_DECIMALS = re.compile(r"[.,]\d\d")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,' ])\d{3}(?:\1\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3}", re.ASCII)
_TYPOGRAPHIC_TO_ASCII = str.maketrans("\u2212\u2019\u00a0\u202f\u2009", "-'   ")


class MissingValues:
    """The cell values that count as missing.

    `text_tokens` apply to categorical columns, and `numeric_tokens` to numeric and date columns.
    `sentinel_values` are the numbers among the configured tokens, such as -999.
    """

    def __init__(self, configured_tokens: Collection[str] | None) -> None:
        """`configured_tokens` is the value of `data.missing`. None selects the default tokens."""
        if configured_tokens is None:
            self.text_tokens = DEFAULT_MISSING_TOKENS
        else:
            self.text_tokens = frozenset(["", *(token.strip() for token in configured_tokens)])
        self.numeric_tokens = self.text_tokens | NUMERIC_MISSING_TOKENS
        custom_tokens = self.text_tokens - DEFAULT_MISSING_TOKENS
        self.sentinel_values = [float(token) for token in custom_tokens if _FLOAT_LITERAL.fullmatch(token)]
        self.text_tokens |= {
            token for value in self.sentinel_values for token in (repr(value), format_number_token(value))
        }


def parse_number(token: str, decimal_mark: str | None) -> float | None:
    """Return the number in `token`, or None if it is not a number or is ambiguous.

    Spreadsheet formats are accepted: currency symbols, percentages, digit grouping and parentheses.
    A token such as `1,234` is ambiguous if `decimal_mark` is None.
    """
    if _FLOAT_LITERAL.fullmatch(token) and (decimal_mark in (None, ".") or "." not in token):
        return float(token)
    match = _FORMATTED_NUMBER.fullmatch(token if token.isascii() else token.translate(_TYPOGRAPHIC_TO_ASCII))
    if not match:
        return None
    leading_sign, inner_minus, digits, exponent, unit, trailing_sign = match.groups("")
    sign = leading_sign + inner_minus + trailing_sign
    magnitudes = {_normalize_digits(digits, mark) for mark in decimal_mark or AMBIGUOUS_DECIMAL_MARK} - {None}
    if sign not in ("", "+", "-", "()") or len(magnitudes) != 1 or (exponent and unit == "%"):
        return None
    # Accounting software writes -12.50 as `12.50-`, but `2-` is a grade.
    if trailing_sign == "-" and not _TWO_DECIMALS.search(digits):
        return None
    minus = "-" if sign in ("-", "()") else ""
    if unit == "%":
        exponent = "-2"
    return float(f"{minus}{magnitudes.pop()}e{exponent or 0}")


def is_number(token: str) -> bool:
    """Return whether `token` is a number with either a period or a comma as the decimal mark."""
    return parse_number(token, ".") is not None or parse_number(token, ",") is not None


def _normalize_digits(digits: str, decimal_mark: str) -> str | None:
    """Return `digits` with a decimal point and no grouping, or None if invalid with `decimal_mark`."""
    integer_part, _, fractional_part = digits.partition(decimal_mark)
    if _GROUPED_DIGITS.fullmatch(integer_part):
        integer_part = re.sub(r"\D", "", integer_part)
    return f"{integer_part}.{fractional_part}" if (integer_part + fractional_part).isdigit() else None


def detect_decimal_mark(tokens: Sequence[str]) -> str | None:
    """Return the decimal mark by majority vote of the `tokens` that parse with only one mark.

    The result is None if there is no such token.
    """
    votes = {}
    for mark, other_mark in (".,", ",."):
        candidates = (token for token in tokens if mark in token or token.count(other_mark) > 1)
        votes[mark] = sum(
            parse_number(token, mark) is not None and parse_number(token, other_mark) is None
            for token in itertools.islice(candidates, _MAX_VOTES_PER_MARK)
        )
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def format_number_token(number: float | np.floating) -> str:
    """Return the shortest text that represents `number`, without a trailing `.0`. NaN gives ""."""
    if math.isnan(number):
        return ""
    if float(number).is_integer() and abs(float(number)) < _MAX_INTEGER_WITHOUT_EXPONENT:
        return str(int(number))
    return repr(float(str(number)))


def normalize_number_token(token: str) -> str | None:
    """Return the canonical form of a number that serves as a category or id, or None for other tokens.

    `1.0` and `+1` become `1`, but `007` keeps its leading zeros.
    """
    if integer_match := _INTEGER.fullmatch(token):
        return integer_match[1]
    if not _GROUPED_DIGITS.fullmatch(token):
        token = token.replace(",", ".")
    if not _FLOAT_LITERAL.fullmatch(token):
        return None
    if token.isdigit():
        return token
    number = float(token)
    return format_number_token(number) if math.isfinite(number) else None  # `12e999` is an id.


def quote_token(token: str) -> str:
    """Return `token` in quotes for a message, truncated if it is long."""
    return repr(token[:_MAX_QUOTED_LENGTH])
