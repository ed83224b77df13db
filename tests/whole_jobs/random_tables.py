"""Random feature columns and targets for whole jobs."""

import numpy as np
import pandas as pd

MAX_FLOAT = np.finfo(np.float64).max
EDGE_VALUES = [-np.inf, -MAX_FLOAT, -1e300, -1.0, -0.0, 0.0, 1.0, np.nextafter(1.0, 2.0), MAX_FLOAT, np.inf]
TINY_VALUES = [-1e-40, -5e-324, -0.0, 0.0, 5e-324, 1e-40, 1.0]
NUMERIC_KINDS = [
    *("normal", "normal", "normal", "float32", "heavy_tailed", "integer", "sorted", "binary"),
    *("signed_zero", "infinite", "edge", "tiny", "mostly_zero", "constant"),
]
OTHER_KINDS = ["category", "category", "many_categories", "rare_category", "declared", "boolean", "date"]
# The LightGBM export must keep these as text, although Python parses the second set as integers.
LEVEL_FORMATS = ["level {}", "2023_{:02}", "é,{}"]


def choose_item(rng, items):
    """Return one of `items` without converting it to a NumPy type."""
    return items[rng.integers(len(items))]


def draw_numeric_column(rng, kind, row_count):
    """Draw `row_count` numbers of one of NUMERIC_KINDS."""
    normal = rng.normal(size=row_count)
    match kind:
        case "normal":
            return normal * choose_item(rng, [1, 1, 1e-6, 1e9])
        case "float32":
            return normal.astype(np.float32)
        case "heavy_tailed":
            return rng.standard_cauchy(row_count)
        case "integer":
            return rng.integers(-3, choose_item(rng, [4, 400]), row_count).astype(float)
        case "sorted":
            return np.sort(normal)
        case "binary":
            return (normal > 0.5).astype(float)
        case "signed_zero":
            return normal.round()
        case "infinite":
            return np.where(abs(normal) > 1.5, np.copysign(np.inf, normal), normal)
        case "edge":
            return rng.choice(EDGE_VALUES, row_count)
        case "tiny":
            return rng.choice(TINY_VALUES, row_count)
        case "mostly_zero":
            return np.where(rng.random(row_count) < 0.12, normal.round(2), 0.0)
        case "constant":
            return np.full(row_count, 2.5)


def draw_column(rng, kind, row_count):
    """Draw a Series of one of NUMERIC_KINDS or OTHER_KINDS, with or without missing values."""
    level_format = choose_item(rng, LEVEL_FORMATS).format
    match kind:
        case "category":
            column = pd.Series(rng.integers(0, rng.integers(2, 12), row_count)).map(level_format)
        case "many_categories":
            column = pd.Series(rng.integers(0, choose_item(rng, [40, 300]), row_count)).map(level_format)
        case "rare_category":
            column = pd.Series(np.where(rng.random(row_count) < 0.03, "rare", "common"))
        case "declared":
            column = pd.Series(rng.integers(0, 6, row_count)).map(level_format).astype("category")
        case "boolean":
            column = pd.Series(rng.random(row_count) < 0.4, dtype="boolean")
        case "date":
            column = pd.Series(pd.to_datetime(rng.integers(-(10**8), 2 * 10**9, row_count), unit="s"))
        case _:
            column = pd.Series(draw_numeric_column(rng, kind, row_count))
    is_missing = rng.random(row_count) < choose_item(rng, [0, 0, 0.1, 0.6])
    is_missing[0] = False  # An empty column has no kind.
    return column.mask(is_missing)


def draw_latent_score(rng, features):
    """Draw a standardised score for each row, which depends on the ranks of a few `features`."""
    score = rng.normal(size=len(features)) / 2
    for name in rng.choice(features.columns, 3):
        codes, _ = pd.factorize(features[name], sort=True)
        score += np.sin(rng.uniform(2, 6) * codes / max(codes.max(), 1))
    return (score - score.mean()) / score.std()


def draw_target(rng, objective, score, class_count):
    """Draw a target that `objective` accepts. The first `class_count` rows have one class each."""
    match objective:
        case "logistic" | "exponential" | "softmax":
            class_indices = score.argsort().argsort() * class_count // len(score)
            class_indices[:class_count] = np.arange(class_count)
            return class_indices
        case "lambdarank":
            return np.clip(score + 1.5, 0, 4).astype(int)
        case "poisson":
            return rng.poisson(np.exp(score / 2))
        case "tweedie":
            return rng.poisson(np.exp(score / 2)) * rng.gamma(2, size=len(score))
        case "gamma":
            return np.exp(score / 2)
        case "cox" | "aft":
            return np.ceil(np.exp(score) * choose_item(rng, [3, 1000]))
        case _:
            return choose_item(rng, [score, score, score.round(), 1e6 * score + 1e7, 1e-6 * score])
