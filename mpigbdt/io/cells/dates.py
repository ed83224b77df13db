"""Parsing and formatting of dates, timestamps and times of day, as seconds since 1970 in UTC."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

EPOCH_YEAR = 1970

_EPOCH = datetime(EPOCH_YEAR, 1, 1, tzinfo=UTC)
_SECOND = timedelta(seconds=1)
_TWO_DIGIT_YEAR_PIVOT = 69  # As in POSIX, 69 means 1969 and 68 means 2068.
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, None)
}

# The groups are named like strftime's directives. `zH` and `zM` are the hours and minutes of the UTC offset.
_FLAGS = re.ASCII | re.IGNORECASE
_CLOCK = r"(?P<H>\d\d?)[:.](?P<M>\d\d)(?:[:.](?P<S>\d\d)(?:[.,](?P<f>\d+))?)? ?(?P<p>[ap]m)?"
_ZONE = r" ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zH>\d\d):?(?P<zM>\d\d)?)?"
_TIME = rf"(?:(?:[T:]|,? +){_CLOCK}{_ZONE})?"
_ISO_PREFIX = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d|$)", re.ASCII)
_AMBIGUOUS_FORMAT = re.compile(rf"(?P<m>\d\d?)([-/])(?P<d>\d\d?)\2(?P<y>\d{{4}}|\d\d){_TIME}", _FLAGS)
_UNAMBIGUOUS_FORMATS = [
    re.compile(pattern, _FLAGS)
    for pattern in (
        rf"(?P<y>\d{{4}})([-/.])(?P<m>\d\d?)\2(?P<d>\d\d?){_TIME}",
        r"(?P<y>(?:19|20)\d\d)-(?P<m>\d\d)",
        rf"(?P<d>\d\d?)\.(?P<m>\d\d?)\.(?P<y>\d{{4}}){_TIME}",
        rf"(?P<d>\d\d)\.(?P<m>\d\d)\.(?P<y>\d\d){_TIME}",
        rf"(?:[a-z]+, )?(?P<d>\d\d?)\.?[- /]?(?P<m>[a-z]{{3,9}})\.?[- /]?(?P<y>\d{{4}}|\d\d){_TIME}",
        rf"(?:[a-z]+, )?(?P<m>[a-z]{{3,9}})\.? (?P<d>\d\d?),? (?P<y>\d{{4}}){_TIME}",
        rf"[a-z]{{3}} (?P<m>[a-z]{{3}}) +(?P<d>\d\d?) {_CLOCK}{_ZONE} (?P<y>\d{{4}})",
        r"(?P<m>\d\d(?=/)|[a-z]{3,9})[- /](?P<y>(?:19|20)\d\d)",
        rf"(?=\d\d?:){_CLOCK}{_ZONE}",  # A time without a date needs a colon, because 5.25 is a number.
    )
]


def parse_date(token: str, day_first: bool) -> float | None:
    """Return the date or time in `token` as seconds since 1970, or None if it is neither.

    `day_first` decides the meaning of a token such as 01/02/2024. The default time zone is UTC.
    """
    try:
        if _ISO_PREFIX.match(token) and token[-1].isdigit():
            timestamp = datetime.fromisoformat(token)
            if not timestamp.tzinfo:
                timestamp = timestamp.replace(tzinfo=UTC)
            return (timestamp - _EPOCH) / _SECOND
    except ValueError:
        pass  # The patterns below accept more than `fromisoformat` does.
    if match := _AMBIGUOUS_FORMAT.fullmatch(token):
        fields = match.groupdict("")
        if day_first:
            fields |= {"d": match["m"], "m": match["d"]}
        return _convert_fields_to_seconds(fields)
    for pattern in _UNAMBIGUOUS_FORMATS:
        if match := pattern.fullmatch(token):
            return _convert_fields_to_seconds(match.groupdict(""))
    return None


def is_date(token: str) -> bool:
    """Return whether `token` is a date or time with either the day or the month first."""
    return parse_date(token, False) is not None or parse_date(token, True) is not None


def is_season(token: str) -> bool:
    """Return whether `token` may denote two consecutive years, as 2011-12 does."""
    match = re.fullmatch(r"\d\d(\d\d)-(\d\d)", token, re.ASCII)
    return match is not None and (int(match[1]) + 1) % 100 == int(match[2])


def is_order_dependent(token: str) -> bool:
    """Return whether the date in `token` depends on whether the day or the month comes first."""
    return bool(_AMBIGUOUS_FORMAT.fullmatch(token)) and parse_date(token, False) != parse_date(token, True)


def detect_day_first(tokens: Iterable[str]) -> bool | None:
    """Return whether the day precedes the month in the first of `tokens` that is valid in only one order.

    31/01/2024 is such a token. The result is None if there is none.
    """
    for token in filter(_AMBIGUOUS_FORMAT.fullmatch, tokens):
        valid_orders = [day_first for day_first in (False, True) if parse_date(token, day_first) is not None]
        if len(valid_orders) == 1:
            return valid_orders[0]
    return None


def format_date(seconds: float) -> str:
    """Format `seconds` since 1970 as an ISO date, with the time unless it is midnight.

    The result is empty for NaN and for a value outside the years 1 to 9999.
    """
    try:
        return (_EPOCH + seconds * _SECOND).replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")
    except OverflowError, ValueError:
        return ""


def _convert_fields_to_seconds(fields: dict[str, str]) -> float | None:
    """Return seconds since 1970 for the named groups of a date pattern, or None for an invalid date."""

    def get_integer(name: str, default: int = 0) -> int:
        return int(fields.get(name) or default)

    year = get_integer("y", EPOCH_YEAR)
    if len(fields.get("y", "")) == 2:
        year += 2000 if year < _TWO_DIGIT_YEAR_PIVOT else 1900
    hour = get_integer("H")
    meridiem = fields.get("p", "").lower()
    if meridiem and hour <= 12:
        hour = hour % 12 + (12 if meridiem == "pm" else 0)
    microsecond = int(fields.get("f", "")[:6].ljust(6, "0"))
    utc_offset = timedelta(hours=get_integer("zH"), minutes=get_integer("zM"))
    if fields.get("sign") == "-":
        utc_offset = -utc_offset
    try:
        month = _MONTH_NUMBERS.get(fields.get("m", "").lower()) or get_integer("m", 1)
        day = get_integer("d", 1)
        timestamp = datetime(year, month, day, hour, get_integer("M"), get_integer("S"), microsecond, UTC)
    except ValueError:
        return None
    return (timestamp - _EPOCH - utc_offset) / _SECOND
