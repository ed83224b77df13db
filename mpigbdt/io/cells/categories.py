"""Sorting of categories and classes, and lookup of the category that a token denotes."""

import re
from collections.abc import Collection, Hashable, Sequence
from decimal import ROUND_DOWN, Decimal
from functools import cached_property

import numpy as np

from mpigbdt.dataset.schema import OTHER_CODES_LEVEL, Schema
from mpigbdt.io.cells.dates import is_order_dependent, parse_date
from mpigbdt.io.cells.tokens import BOOLEAN_VALUES, format_number_token, normalize_number_token

_DURATION = re.compile(r"(-?\d{1,9}) days(?: \+?(\d\d):(\d\d):(\d\d)(?:\.(\d{6})\d*)?)?", re.ASCII)
_MAX_FLOAT32_FRACTION = 2**23  # Every float32 of a greater magnitude is an integer.
_INTERVAL = re.compile(r"[(\[].+, .+[)\]]")


def sort_categories(tokens: Collection[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the sorted categories that the distinct `tokens` denote, and the category code of each token.

    If all tokens are numbers, they are sorted by value and normalized, as a typed file would hold them.
    Booleans that differ only in case are one category.
    """
    category_by_token = {}
    for token in tokens:
        if not (number := normalize_number_token(token)):
            break
        category_by_token[token] = number
    decimals = [category for category in category_by_token.values() if "." in category]
    has_version_numbers = len(set(decimals)) < len(decimals)  # An example is 3.1 together with 3.10.
    if len(category_by_token) == len(tokens) and not has_version_numbers:
        categories = sorted(set(category_by_token.values()), key=lambda name: (Decimal(name), name))
    else:
        first_by_lowercase = {token.lower(): token for token in reversed(list(tokens))}
        is_boolean = first_by_lowercase.keys() <= BOOLEAN_VALUES.keys()
        category_by_token = {
            token: first_by_lowercase[token.lower()] if is_boolean else token for token in tokens
        }
        categories = sorted(set(category_by_token.values()), key=lambda name: (name.casefold(), name))
    codes = {category: code for code, category in enumerate(categories)}
    return tuple(categories), {token: codes[category] for token, category in category_by_token.items()}


class CategoryIndex:
    """Maps tokens to codes, which are indices into `categories`. It is thread-safe."""

    def __init__(self, categories: Sequence[str], is_integer_coded: bool = False) -> None:
        """With `is_integer_coded`, numbers match as `Feature.is_integer_coded` describes."""
        self.categories = categories
        self.is_integer_coded = is_integer_coded
        self.codes_by_token = {category: code for code, category in enumerate(categories)}

    def find_codes(self, token: str) -> list[int]:
        """Return the codes of the categories that match `token`: exactly, or else by value or ignoring case.

        A number may have several matches, as `7` has among `07` and `007`. Other tokens have at most one.
        """
        if token in self.codes_by_token:
            return [self.codes_by_token[token]]
        key = _make_match_key(token)
        if self.is_integer_coded and isinstance(key, Decimal):
            # Only XGBoost's models have the other level, and XGBoost does not truncate -0.5 to 0.
            other_codes = self._codes_by_key.get(OTHER_CODES_LEVEL, [])
            if other_codes and key < 0:
                return other_codes
            return self._codes_by_key.get(key.to_integral_value(ROUND_DOWN), other_codes)
        codes = self._codes_by_key.get(key, [])
        return codes if len(codes) == 1 or isinstance(key, Decimal) else []

    @cached_property
    def has_numbers(self) -> bool:
        """Whether a number can match any category."""
        return self.is_integer_coded or any(isinstance(key, Decimal) for key in self._codes_by_key)

    @cached_property
    def _codes_by_key(self) -> dict[Hashable, list[int]]:
        """The codes for each match key. It is cached only when complete, so no thread sees a partial map."""
        codes_by_key: dict[Hashable, list[int]] = {}
        for code, category in enumerate(self.categories):
            codes_by_key.setdefault(_make_match_key(category), []).append(code)
        # LightGBM stores the float32 category 0.1 as 0.10000000149011612, but its token is 0.1.
        for key, codes in list(codes_by_key.items()):
            if isinstance(key, Decimal) and abs(key) < _MAX_FLOAT32_FRACTION:
                number = np.float32(key)
                if float(number) == float(key):
                    codes_by_key.setdefault(Decimal(format_number_token(number)), codes)
        return codes_by_key


def build_category_indexes(schema: Schema) -> dict[str, CategoryIndex]:
    """Return an index of the levels of each categorical or ordinal feature, by feature name."""
    features = schema.non_numeric_features.values()
    return {
        feature.name: CategoryIndex(feature.levels, feature.is_integer_coded)
        for feature in features
        if feature.has_levels
    }


def build_class_indexes(schema: Schema) -> dict[str, CategoryIndex]:
    """Return an index of the classes of each target, by target name. A numeric target's index is empty."""
    classes = schema.target_classes or [schema.classes] * len(schema.targets)
    return dict(zip(schema.targets, map(CategoryIndex, classes), strict=True))


def _make_match_key(token: str) -> Hashable:
    """Return a key that is equal for a typed cell and for the text that pandas or Polars writes for it."""
    number = BOOLEAN_VALUES.get(token.lower(), normalize_number_token(token))
    if number is not None:
        return Decimal(number)
    if match := _DURATION.fullmatch(token):
        days, hours, minutes, seconds, microseconds = map(int, match.groups("0"))
        microseconds += (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * 10**6
        return Decimal(format_number_token(microseconds / 1e6))
    if _INTERVAL.fullmatch(token):  # pandas writes (0, 1] as (0.0, 1.0] if the column has a missing value.
        return re.sub(r"\.0\b", "", token).casefold()
    if token[:1].isdigit() and not is_order_dependent(token):
        timestamp = parse_date(token, False)
        if timestamp is not None:
            return "date", timestamp
    return token.casefold()
