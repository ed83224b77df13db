"""Random models and rows, and a reference predictor in plain Python."""

import dataclasses

import numpy as np

from mpigbdt.config import ModelSettings
from mpigbdt.dataset.derived import ARITHMETIC_FORMULAS, CALENDAR_FORMULAS, KEY_BASE, DerivedFeature
from mpigbdt.dataset.schema import Feature, Schema
from mpigbdt.model.model import Model
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.objectives import registry

FEATURES = (
    Feature("a"),
    Feature("b"),
    Feature("colour", "categorical", ("blue", "green", "red")),
    Feature("c"),
    Feature("town", "categorical", tuple(f"t{index:03}" for index in range(150))),
)
OBJECTIVES = list(registry.OBJECTIVES)
CLASSES = {"logistic": ("no", "yes"), "exponential": ("no", "yes"), "softmax": ("cat", "dog", "eel")}
# Rows take these values and their neighbours, so that they test the comparison at a threshold.
BOUNDARY_VALUES = np.array(
    [0.0, -0.0, 0.1, 1.0, -2.5, 20180130.5, 1e-46, -1e-46, 1e-36, 1e39, -1e39, 1.7e308]
)


def make_random_tree(
    rng, leaves, features=FEATURES, boundary_values=BOUNDARY_VALUES, is_chain=False, is_balanced=False
):
    """Return a tree of `leaves` leaves, with some thresholds drawn from `boundary_values`.

    Each split is of a random leaf, of the newest leaf with `is_chain`, or of the oldest with `is_balanced`.
    """
    node_count = 2 * leaves - 1
    feature, left = np.full((2, node_count), LEAF, np.int32)
    threshold = np.zeros(node_count)
    missing_left = np.zeros(node_count, bool)
    categories = {}
    open_nodes = [0]
    for child in range(1, node_count, 2):
        if is_chain:
            node = open_nodes.pop()
        elif is_balanced:
            node = open_nodes.pop(0)
        else:
            node = open_nodes.pop(rng.integers(len(open_nodes)))
        open_nodes += [child, child + 1]
        left[node] = child
        feature[node] = rng.integers(len(features))
        if levels := features[feature[node]].levels:
            categories[node] = np.flatnonzero(rng.random(len(levels)) < rng.random()).astype(np.int32)
        elif rng.random() < 0.1:
            threshold[node] = np.inf
        else:
            threshold[node] = rng.choice(boundary_values) if rng.random() < 0.3 else rng.normal()
            missing_left[node] = rng.random() < 0.5
    count = rng.integers(1, 50, node_count)
    for node in np.flatnonzero(left != LEAF)[::-1]:
        count[node] = count[left[node]] + count[left[node] + 1]
    value = np.where(left == LEAF, rng.normal(size=node_count) / 4, 0.0)
    gain = np.where(left == LEAF, 0.0, rng.random(node_count))
    return Tree(feature, threshold, missing_left, left, value, gain, count / 4, count, categories)


def make_random_model(seed=0, objective="squared_error", rounds=5, leaves=12, features=FEATURES, **options):
    """Return a model whose trees have up to `leaves` leaves. `options` are for `make_random_tree`."""
    rng = np.random.default_rng(seed)
    classes = CLASSES.get(objective, ())
    output_count = {"softmax": len(classes), "normal": 2}.get(objective, 1)
    trees = [
        make_random_tree(rng, rng.integers(1, leaves + 1), features, **options)
        for _ in range(rounds * output_count)
    ]
    schema = Schema(features, (*(feature.name for feature in features), "y"), {"target": "y"}, classes)
    settings = ModelSettings(objective=objective, rounds=max(rounds, 1))
    history = {"train": {"loss": [1 / (1 + index) for index in range(rounds)]}}
    return Model(
        schema, settings, tuple(rng.normal(size=output_count).tolist()), trees, history, "0f", {"rounds": 5}
    )


def with_roles(model, **roles):
    """Return `model` with further role columns, such as offset="o"."""
    schema = dataclasses.replace(model.schema, roles=model.schema.roles | roles)
    return dataclasses.replace(model, schema=schema)


def with_derived_features(model, seed=0):
    """Return `model` with 30 new trees, on every kind of feature and every derived operation."""
    rng = np.random.default_rng(seed)
    features = (*FEATURES, Feature("when", "datetime"), Feature("size", "ordinal", ("S", "M", "L")))
    pair_keys = np.unique(rng.integers(4, size=300) * KEY_BASE + rng.integers(151, size=300))
    derived = (
        *(DerivedFeature(operation, (0, 1)) for operation in ARITHMETIC_FORMULAS),
        *(DerivedFeature(operation, (5,)) for operation in CALENDAR_FORMULAS),
        DerivedFeature("count", (2,), 0, np.array([0, 1, 3]), rng.normal(size=3)),
        DerivedFeature("effect", (2, 4), 0, pair_keys, rng.normal(size=len(pair_keys))),
    )
    numeric_size = Feature("size")  # Trees split an ordinal feature as a numeric one.
    split_features = (*features[:-1], numeric_size, *[Feature("derived")] * len(derived))
    thresholds = np.array([0, 1, 2, 3, 5, 10, 15, 28, 229, 301, 630, 1130, 43_200.0])
    trees = [make_random_tree(rng, 60, split_features, thresholds) for _ in range(30)]
    columns = (*(feature.name for feature in features), "y")
    schema = dataclasses.replace(model.schema, features=features, columns=columns)
    return dataclasses.replace(model, schema=schema, trees=trees, derived=derived)


def make_random_rows(row_count, seed=0, features=FEATURES, boundary_values=BOUNDARY_VALUES):
    """Return a matrix [rows, features] with missing values, infinities, and categories as level indexes."""
    rng = np.random.default_rng(seed)
    special_values = np.concatenate(
        [
            boundary_values,
            np.nextafter(boundary_values, np.inf),
            np.nextafter(boundary_values, -np.inf),
            [np.inf, -np.inf],
        ]
    )
    rows = rng.normal(size=(row_count, len(features)))
    rows = np.where(rng.random(rows.shape) < 0.3, rng.choice(special_values, rows.shape), rows)
    for column, feature in enumerate(features):
        if feature.levels:
            rows[:, column] = rng.integers(len(feature.levels), size=row_count)
    rows[rng.random(rows.shape) < 0.15] = np.nan
    return rows


def is_routed_left(tree, node, value):
    """Return whether the split `node` of `tree` sends the feature value `value` left."""
    if node in tree.categories:
        return value in tree.categories[node]
    return tree.missing_left[node] if np.isnan(value) else float(value) <= tree.threshold[node]


def compute_reference_scores(model, rows):
    """Return the raw scores [rows, outputs], by traversing each tree for each row."""
    scores = np.tile(model.base_score, (len(rows), 1))
    for row, score in zip(rows, scores, strict=True):
        for tree_index, tree in enumerate(model.trees):
            node = 0
            while tree.left[node] != LEAF:
                node = tree.left[node] + (not is_routed_left(tree, node, row[tree.feature[node]]))
            score[tree_index % model.output_count] += tree.value[node]
    return scores
