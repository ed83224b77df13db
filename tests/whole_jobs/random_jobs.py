"""Draw a whole job from a seed: a small table, a config, and how to divide and interrupt the work."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tests.whole_jobs.random_tables import (
    NUMERIC_KINDS,
    OTHER_KINDS,
    choose_item,
    draw_column,
    draw_latent_score,
    draw_target,
)

THREAD_COUNTS = [3, 4, 7, 16, 64]
REGRESSION_OBJECTIVES = ["squared_error", "absolute_error", "huber", "quantile", "normal"]
LOG_LINK_OBJECTIVES = ["poisson", "gamma", "tweedie"]
BINARY_OBJECTIVES = ["logistic", "exponential"]
SURVIVAL_OBJECTIVES = ["cox", "aft"]
MULTI_TARGET_OBJECTIVES = [*REGRESSION_OBJECTIVES, *LOG_LINK_OBJECTIVES, *BINARY_OBJECTIVES]
CLASSIFICATION_OBJECTIVES = [*BINARY_OBJECTIVES, "softmax"]
OBJECTIVES = [
    *MULTI_TARGET_OBJECTIVES,
    *SURVIVAL_OBJECTIVES,
    *("lambdarank", "softmax", "softmax", "quantile", "squared_error"),
]
TREE_SETTINGS = {
    "method": ["exact", "hist", "hist"],
    "max_depth": [0, 1, 2, 3, 5, 8],
    "learning_rate": [0.05, 0.3, 0.5],
    "l2": [0, 1, 30],
    "l1": [0.01, 2],
    "min_gain": [0.001, 1],
    "min_child_weight": [0, 0.5, 8],
    "min_samples_leaf": [1, 3, 20],
    "row_sample": [0.3, 0.8, 1],
    "sampling_method": ["gradient"],
    "feature_sample": [0.1, 0.6, 1],
    "feature_sample_per_tree": [0.1, 0.6],
    "random_thresholds": [True, False],
}
SETTINGS_WITHOUT_SPLITS = [{"min_gain": 1e30}, {"min_samples_leaf": 10**6}, {"l1": 1e30}]
MIN_ROWS_FOR_HOLDOUT = 60
EXTRA_ROW_COUNT = 50  # For validation, and as many again for prediction.
WIDE_COLUMN_COUNT = 150_000


@dataclass
class Job:
    """A job's inputs. `table` has the training rows, then the validation rows, then unseen rows."""

    table: pd.DataFrame = field(repr=False)
    feature_names: list[str] = field(repr=False)
    train_row_count: int
    data_format: str  # memory, parquet, csv or libsvm
    libsvm_indices: list[int] = field(repr=False)  # The index of each feature, from 1.
    has_valid_table: bool
    data_settings: dict
    model_settings: dict
    init_model_rounds: int  # 0 for a job without model.init_model.
    expected_error: str | None  # A regular expression for the InputError of an invalid job.
    thread_count: int
    min_operations_per_worker: int | None  # None keeps the product's thresholds.
    layout_settings: dict  # Run settings for several ranks.
    stop_fraction: float  # The fraction of all boosting rounds that precede the stop signal.


def draw_job(seed):
    """Draw the job of `seed`. It is valid unless it has an `expected_error`."""
    rng = np.random.default_rng(seed)
    objective = choose_item(rng, OBJECTIVES)
    train_row_count = int(choose_item(rng, [3, 9, 30, 60, 120, 200, 300, 300, 500, 700, 1300, 2500]))
    row_count = train_row_count + 2 * EXTRA_ROW_COUNT
    data_format = choose_item(rng, ["memory", "memory", "parquet", "parquet", "csv", "libsvm"])
    if data_format == "libsvm" and objective in SURVIVAL_OBJECTIVES:
        data_format = "parquet"
    is_libsvm = data_format == "libsvm"
    kinds = draw_column_kinds(rng, is_libsvm)
    table = pd.DataFrame({name: draw_column(rng, kind, row_count) for name, kind in kinds.items()})

    data_settings = {}
    model_settings = {"objective": objective, "seed": int(rng.integers(2**32))}
    add_targets(rng, table, train_row_count, data_settings, model_settings, is_libsvm)
    if not is_libsvm:
        add_role_columns(rng, table, train_row_count, data_settings, objective)
    index_step = WIDE_COLUMN_COUNT // len(kinds) if rng.random() < 0.4 else 1
    libsvm_indices = [1 + index_step * index for index in range(len(kinds))]
    config_names = [f"column_{index}" for index in libsvm_indices] if is_libsvm else list(kinds)
    model_settings |= draw_tree_settings(rng)
    if objective == "quantile" and train_row_count < MIN_ROWS_FOR_HOLDOUT:
        model_settings["row_sample"] = 1  # An extreme quantile of three sampled rows can double the loss.
    constrainable_kinds = {
        name: kind
        for name, kind in zip(config_names, kinds.values(), strict=True)
        if kind != "many_categories" or train_row_count > 60  # Text that is unique in every row is left out.
    }
    model_settings |= draw_constraints(rng, constrainable_kinds)
    if objective == "normal":
        model_settings.pop("monotone", None)
    has_valid_table = add_stopping_settings(rng, train_row_count, data_settings, model_settings)

    expected_error = None
    if "monotone" in model_settings and model_settings.get("multi_output") == "shared":
        expected_error = "model.monotone needs a tree for each output"
    has_auto_rounds = model_settings["rounds"] == "auto"
    return Job(
        table=table,
        feature_names=list(kinds),
        train_row_count=train_row_count,
        data_format=data_format,
        libsvm_indices=libsvm_indices,
        has_valid_table=has_valid_table,
        data_settings=data_settings,
        model_settings=model_settings,
        init_model_rounds=int(rng.integers(1, 4)) if rng.random() < 0.15 else 0,
        expected_error=expected_error,
        # Hundreds of rounds on 64 threads would take most of the time of all jobs.
        thread_count=choose_item(rng, THREAD_COUNTS[:3] if has_auto_rounds else THREAD_COUNTS),
        min_operations_per_worker=choose_item(
            rng, [500, 2000] if has_auto_rounds else [10, 10, 100, 500, None]
        ),
        layout_settings=draw_layout_settings(rng),
        stop_fraction=rng.random(),
    )


def draw_column_kinds(rng, is_libsvm):
    """Draw the kind of each feature, by name."""
    kinds = [choose_item(rng, NUMERIC_KINDS) for _ in range(choose_item(rng, [1, 2, 3, 5, 8]))]
    if rng.random() < (0.8 if is_libsvm else 0.15):
        kinds += ["mostly_zero"] * choose_item(rng, [12, 30])
    elif rng.random() < 0.04:
        kinds += ["normal"] * 66  # More than one block of dense columns.
    if not is_libsvm:
        kinds += [choose_item(rng, OTHER_KINDS) for _ in range(rng.integers(4))]
    return {f"x{index}": kinds[index] for index in rng.permutation(len(kinds))}


def add_targets(rng, table, train_row_count, data_settings, model_settings, is_libsvm):
    """Add the target columns to `table`, and the parameters of the loss to the settings."""
    objective = model_settings["objective"]
    features = table.copy()
    has_several_targets = objective in MULTI_TARGET_OBJECTIVES and not is_libsvm and rng.random() < 0.25
    target_names = ["y", "y2", "y3"][: rng.integers(2, 4) if has_several_targets else 1]
    class_count = min(choose_item(rng, [3, 4, 11]), train_row_count) if objective == "softmax" else 2
    for name in target_names:
        table[name] = draw_target(rng, objective, draw_latent_score(rng, features), class_count)
    if objective in REGRESSION_OBJECTIVES and rng.random() < 0.05:
        table["y"] = 3.0
    if not is_libsvm and rng.random() < 0.2:
        if objective in CLASSIFICATION_OBJECTIVES:
            table[target_names] = table[target_names].map("class {}".format)
        is_missing = (rng.random(len(table)) < 0.1) & (table.index >= max(class_count, 3))
        table[target_names[-1]] = table[target_names[-1]].mask(is_missing)
    data_settings["target"] = target_names if has_several_targets else "y"

    has_several_quantiles = objective == "quantile" and rng.random() < 0.6
    if has_several_quantiles:
        model_settings["alpha"] = choose_item(rng, [[0.1, 0.5, 0.9], [0.05, 0.95]])
    elif objective in ("quantile", "huber"):
        model_settings["alpha"] = choose_item(rng, [0.1, 0.5, 0.9])
    elif objective == "tweedie":
        model_settings["tweedie_power"] = choose_item(rng, [1.1, 1.5, 1.9])
    elif objective == "lambdarank":
        table["query"] = np.arange(len(table)) // choose_item(rng, [2, 7, 10])
        data_settings["group"] = "query"
    elif objective in SURVIVAL_OBJECTIVES:
        table["event"] = ((rng.random(len(table)) < 0.7) | (table.index < 2)).astype(int)
        data_settings["event"] = "event"
    if has_several_targets or has_several_quantiles or objective in ("softmax", "normal"):
        model_settings["multi_output"] = choose_item(rng, ["auto", "shared", "separate"])
    if objective in CLASSIFICATION_OBJECTIVES and not has_several_targets and rng.random() < 0.2:
        model_settings["class_weight"] = "balanced"


def add_role_columns(rng, table, train_row_count, data_settings, objective):
    """Add some of the weight, offset, exposure, split_by and time columns to `table` and `data_settings`."""
    row_count = len(table)
    columns = {}
    if rng.random() < 0.35:
        weights = rng.uniform(0.2, 3, row_count) * choose_item(rng, [1, 1, 1e-4, 1e5])
        # These are few and small enough to keep the total of any holdout or class positive.
        allows_negative_weights = objective in MULTI_TARGET_OBJECTIVES and objective != "normal"
        factor = choose_item(rng, [1, 0, -0.1 if allows_negative_weights else 0])
        weights[20::20] *= factor
        columns["weight"] = weights
    if rng.random() < 0.2 and objective != "normal":
        columns["offset"] = rng.normal(size=row_count) / 4
    if objective in LOG_LINK_OBJECTIVES and rng.random() < 0.4:
        columns["exposure"] = rng.uniform(0.3, 2, row_count)
    if train_row_count >= 200 and rng.random() < 0.15:
        columns["split_by"] = np.arange(row_count) // 5
    if train_row_count >= 200 and rng.random() < 0.15:
        columns["time"] = np.arange(row_count) // 3
    for role, values in columns.items():
        table[role] = values
        data_settings[role] = role


def draw_tree_settings(rng):
    """Draw the settings that shape a tree. The others keep their defaults."""
    settings = {key: choose_item(rng, values) for key, values in TREE_SETTINGS.items() if rng.random() < 0.35}
    if rng.random() < 0.3:
        settings["method"] = "hist"
        settings["max_bins"] = choose_item(rng, [2, 16, 255, 1000])
    if rng.random() < 0.35:
        settings["growth"] = choose_item(rng, ["leafwise", "leafwise", "depthwise"])
        settings["max_leaves"] = choose_item(rng, [2, 5, 31])
    if rng.random() < 0.2:
        settings["derive"] = choose_item(rng, [["pairs"], ["pairs", "calendar", "categories"]])
    if rng.random() < 0.08:
        settings |= choose_item(rng, SETTINGS_WITHOUT_SPLITS)
    return settings


def draw_constraints(rng, kinds):
    """Draw monotone and interaction constraints on the features in `kinds`."""
    settings = {}
    numeric_names = [name for name, kind in kinds.items() if kind in NUMERIC_KINDS]
    if rng.random() < 0.2:
        settings["monotone"] = {choose_item(rng, numeric_names): choose_item(rng, [1, -1]) for _ in range(2)}
    if rng.random() < 0.15:
        settings["interactions"] = [rng.permutation(list(kinds))[:3].tolist() for _ in range(2)]
    return settings


def add_stopping_settings(rng, train_row_count, data_settings, model_settings):
    """Set the rounds, metrics and stopping rules. Return whether the job has a validation table."""
    model_settings["rounds"] = int(rng.integers(1, 8))
    if train_row_count < MIN_ROWS_FOR_HOLDOUT:
        return False
    validation = choose_item(rng, [None, None, "table", "fraction"])
    if validation == "fraction":
        data_settings["valid_fraction"] = 0.3
    if validation and rng.random() < 0.6:
        model_settings["early_stopping_rounds"] = int(rng.integers(1, 3))
    if rng.random() < 0.08:
        model_settings |= {"rounds": "auto", "early_stopping_rounds": 2, "learning_rate": 0.5}
    elif rng.random() < 0.05:
        model_settings["target_loss"] = 0.5
    objective = model_settings["objective"]
    if rng.random() < 0.3:
        if objective in CLASSIFICATION_OBJECTIVES:
            model_settings["metrics"] = ["accuracy", "auc", "f1", "average_precision"]
        elif objective in SURVIVAL_OBJECTIVES:
            model_settings["metrics"] = ["nll", "concordance"]
        elif objective == "lambdarank":
            model_settings["metrics"] = ["map@3", "ndcg@5"]
        else:
            model_settings["metrics"] = ["pinball"] if "alpha" in model_settings else ["mae", "r2", "rmse"]
    return validation == "table"


def draw_layout_settings(rng):
    """Draw how ranks divide the table. Teams smaller than the job act as separate hosts."""
    layout = choose_item(rng, ["auto", "features", "rows"])
    return {"parallel": layout} | ({} if rng.random() < 0.35 else {"team_size": int(rng.integers(1, 4))})
