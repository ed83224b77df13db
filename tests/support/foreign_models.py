"""Trains small LightGBM and XGBoost models on made-up data."""

import lightgbm
import numpy as np
import xgboost

import mpigbdt

ROW_COUNT = 300
QUERY_SIZES = [10] * (ROW_COUNT // 10)


def make_matrix(rng):
    """Return four columns: continuous, with missing values, with zeros too, and category codes."""
    matrix = rng.normal(size=(ROW_COUNT, 4))
    matrix[:, 2] = rng.integers(-2, 3, ROW_COUNT)
    matrix[:, 3] = rng.choice([0, 1, 2, 5, 33, 70], ROW_COUNT)
    matrix[:, 1:][rng.random((ROW_COUNT, 3)) < 0.15] = np.nan
    return matrix


def make_target(rng, matrix, objective):
    """Return a target that is valid for the peer's `objective`, and depends on every column of `matrix`."""
    values = np.nan_to_num(matrix, nan=rng.choice([-2, 2]))
    score = values[:, 0] + values[:, 1] + 2 * (values[:, 2] == 0) + values[:, 2] + 2 * (values[:, 3] % 2)
    score += rng.normal(size=ROW_COUNT)
    if any(word in objective for word in ("binary", "logistic", "entropy")):
        return 1.0 * (score > 1)
    if "multi" in objective or "rank" in objective:
        return np.digitize(score, [0, 2])
    return np.exp(score / 4)


def train_lightgbm(parameters, table, target, categorical_features="auto"):
    """Return a LightGBM booster of five rounds."""
    defaults = {"verbose": -1, "num_threads": 1, "num_leaves": 12, "learning_rate": 0.3, "alpha": 0.3}
    defaults |= {"min_data_in_leaf": 5, "min_data_per_group": 5, "cat_smooth": 1, "force_row_wise": True}
    if "multi" in str(parameters.get("objective")):
        defaults["num_class"] = 3
    data = lightgbm.Dataset(table, target, group=QUERY_SIZES, categorical_feature=categorical_features)
    return lightgbm.train(defaults | parameters, data, 5)


def train_xgboost(parameters, table, target, feature_types=None, rounds=5):
    """Return an XGBoost booster."""
    objective = parameters.get("objective", "")
    defaults = {"nthread": 1, "max_depth": 4, "verbosity": 0, "quantile_alpha": 0.3, "expectile_alpha": 0.3}
    if "multi" in objective:
        defaults["num_class"] = 3
    data = xgboost.DMatrix(table, target, feature_types=feature_types, enable_categorical=True, nthread=1)
    if "rank" in objective:
        data.set_group(QUERY_SIZES)
    if "aft" in objective:
        data.set_info(label_lower_bound=target, label_upper_bound=target)
    return xgboost.train(defaults | parameters, data, rounds)


def save_booster(booster, directory):
    """Save a model of either library in `directory`, and return its path."""
    path = directory / ("lightgbm.txt" if isinstance(booster, lightgbm.Booster) else "xgboost.json")
    booster.save_model(path)
    return path


def load_booster(booster, directory):
    """Return the import of a model of either library."""
    return mpigbdt.load(save_booster(booster, directory))
