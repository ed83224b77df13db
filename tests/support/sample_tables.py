"""The small synthetic tables that the examples in the docs and the tests of the commands use."""

import numpy as np
import pandas as pd


def make_houses_frame(row_count=300, seed=0):
    """Return a regression table with mixed columns, missing values, and the target `price`."""
    rng = np.random.default_rng(seed)
    area = rng.uniform(30, 200, row_count).round(1)
    age = rng.integers(0, 90, row_count)
    district = rng.choice(["harbour", "hills", "old town", "suburb"], row_count)
    days = rng.integers(0, 1000, row_count)
    price = (
        2000 * area
        - 500 * age
        + 60_000 * (district == "harbour")
        + 40 * days
        + rng.normal(0, 9000, row_count)
    )
    return pd.DataFrame(
        {
            "id": np.arange(row_count),
            "area": area,
            "rooms": (area // 30).astype(int),
            "age": np.where(rng.random(row_count) < 0.1, np.nan, age),
            "district": district,
            "sold": (np.datetime64("2022-01-01") + days).astype(str),
            "price": (price + 50_000).round(),
        }
    )


def make_churn_frame(row_count=300, seed=0):
    """Return a binary classification table with the target `churn`."""
    rng = np.random.default_rng(seed)
    months = rng.integers(1, 72, row_count)
    charge = rng.uniform(20, 120, row_count).round(2)
    plan = rng.choice(["monthly", "one year", "two years"], row_count)
    has_churned = rng.logistic(size=row_count) < charge / 40 - months / 15 + 1.5 * (plan == "monthly") - 1
    columns = {"months": months, "charge": charge, "plan": plan, "churn": np.where(has_churned, "yes", "no")}
    return pd.DataFrame({"id": np.arange(row_count), **columns})


HOUSES_CONFIG = """\
data: {train: houses.csv, target: price, ignore: [id]}
model: {rounds: 20}
output: houses.json
"""


def write_samples(directory):
    """Write the data files and the config of the docs' examples to `directory`."""
    make_houses_frame().to_csv(directory / "houses.csv", index=False)
    make_houses_frame().to_parquet(directory / "houses.parquet")
    make_houses_frame(20, seed=1).drop(columns="price").to_csv(directory / "new.csv", index=False)
    make_churn_frame().to_csv(directory / "churn.csv", index=False)
    (directory / "houses.yaml").write_text(HOUSES_CONFIG)
