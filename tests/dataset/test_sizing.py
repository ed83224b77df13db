"""Tests the choice between dividing a table by rows and by features."""

import pytest

from mpigbdt.config import ModelSettings, ResolvedSettings
from mpigbdt.dataset.schema import Feature, Schema
from mpigbdt.dataset.sizing import choose_layout


@pytest.mark.parametrize(
    ("overrides", "row_count", "level_count", "team_count", "expected"),
    [
        ({}, 100_000, 2, 4, "features"),
        ({}, 110_000, 2, 4, "rows"),
        ({}, 110_000, 4000, 4, "features"),
        ({}, 1000, 2, 11, "rows"),
        ({"max_depth": 3}, 10_000, 2, 4, "rows"),
        ({"max_depth": 14}, 500_000, 2, 4, "features"),
        ({"max_depth": 0}, 10**6, 2, 4, "rows"),
        ({"max_depth": 0, "max_leaves": 31}, 30_000, 2, 4, "rows"),
        ({"method": "exact"}, 300_000, 2, 4, "features"),
        ({"method": "exact"}, 10**6, 2, 4, "rows"),
        ({}, 10**6, 2, 1, "features"),
    ],
)
def test_the_layout_for_ten_features(overrides, row_count, level_count, team_count, expected):
    category = Feature("c", "categorical", tuple(map(str, range(level_count))))
    features = (category, *(Feature(f"x{index}") for index in range(9)))
    schema = Schema(features, (*(feature.name for feature in features), "y"), {"target": "y"}, ())
    placeholders = {key: 1 for key, value in ModelSettings() if value == "auto"}  # The layout ignores them.
    settings = ResolvedSettings.from_settings(
        ModelSettings(), **placeholders | {"method": "hist", "max_depth": 8} | overrides
    )
    assert choose_layout(None, settings, row_count, schema, team_count) == expected
