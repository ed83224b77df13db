"""Detects columns of amounts that have a unit or a magnitude suffix, such as `1.5 kg` and `$56.7M`."""

import re
from collections.abc import Iterable

from mpigbdt.io.cells.tokens import CURRENCY_SYMBOLS

_MIN_DISTINCT_AMOUNTS = 10
_CURRENCY_CODES = "USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|BRL|MXN|ZAR|KRW|RUB|HKD|SGD"
_CURRENCY = rf"[A-Z]{{0,2}}[{CURRENCY_SYMBOLS}₩₽₺₪₱₫₦฿]|{_CURRENCY_CODES}|Rs\.?"
_AMOUNT = re.compile(
    rf"(?P<bound>[<>~]?)[-+(\u2212]?\s?(?P<currency>{_CURRENCY})?\s?-?(?P<number>[\d.,]+)"
    rf"(?P<unit>(?:[^\W\d]|[°/]){{0,8}}|\s[^\d\s]{{1,12}})\s?(?P<trailing_currency>{_CURRENCY})?\)?"
)
# A column may mix these units. Other mixed suffixes are parts of codes, as in `12A` and `2.0 TDI`.
_KNOWN_UNIT = re.compile(
    r"[kmbt]|mm|mn|bn|tn|mio|mrd|thousand|[mb]illion|trillion|lakh|lac|crore|cr"
    r"|[mk]?g|lb|oz|[ck]m|ft|mi|[mc]?l|[kmgt]i?b|[kmg]?(?:hz|wh?)|m?s|sec|min|h|hr|hour|day|week|month|year",
    re.IGNORECASE,
)


def find_amounts(tokens: Iterable[str]) -> list[str]:
    """Return the amounts among a column's distinct `tokens`, or [] if they may be category codes."""
    matches = [match for match in map(_AMOUNT.fullmatch, tokens) if match]
    if len(matches) < _MIN_DISTINCT_AMOUNTS:
        return []
    units = {match["bound"] + match["unit"].strip(" .") for match in matches} - {""}
    has_currency = any(match["currency"] or match["trailing_currency"] for match in matches)
    has_known_units = bool(units) and all(
        _KNOWN_UNIT.fullmatch(unit) or _KNOWN_UNIT.fullmatch(unit.removesuffix("s")) for unit in units
    )
    has_one_unit = len(units) == 1 and any(" " in match[0] or "." in match[0] for match in matches)
    return [match[0] for match in matches] if has_currency or has_known_units or has_one_unit else []
