"""Mixes several models into one, with weights that are chosen on held-out rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.model.model import Model
from mpigbdt.selection.tree_scaling import scale_tree

_SELECTION_STEP_COUNT = 12


def choose_mix_weights(
    model_scores: Sequence[Array],
    costs: Sequence[float],
    max_cost: float,
    compute_loss: Callable[[Array], float],
) -> dict[int, float]:
    """Return weights that sum to 1, by model index, from greedy ensemble selection (Caruana et al., 2004).

    Each step adds the model, with replacement, that minimizes `compute_loss` of the mean of the selected
    `model_scores` [outputs, rows]. The `costs` of the distinct selected models sum to at most `max_cost`,
    which at least one model must satisfy.
    """
    selection_counts = Counter[int]()
    score_sum = np.zeros_like(model_scores[0])
    best_loss = np.inf
    best_counts = Counter[int]()
    for step in range(1, _SELECTION_STEP_COUNT + 1):
        remaining_cost = max_cost - sum(costs[index] for index in selection_counts)
        loss, selected_index = min(
            (compute_loss((score_sum + scores) / step), index)
            for index, scores in enumerate(model_scores)
            if index in selection_counts or costs[index] <= remaining_cost
        )
        selection_counts[selected_index] += 1
        score_sum += model_scores[selected_index]
        if loss < best_loss or step == 1:
            best_loss = loss
            best_counts = selection_counts.copy()
    return {index: count / best_counts.total() for index, count in best_counts.items()}


def mix_models(models: Sequence[Model], weights: Sequence[float]) -> Model:
    """Return a model whose raw scores are the weighted sum of those of `models`.

    The rounds are interleaved, so that any prefix of the result has the same fraction of each model.
    All other fields are those of the first model.
    """
    derived = list({feature.identity: feature for model in models for feature in model.derived}.values())
    trees_per_round = models[0].objective.trees_per_round
    positioned_rounds = []
    for model, weight in zip(models, weights, strict=True):
        scaled_trees = [scale_tree(tree, weight) for tree in model.with_derived_features(derived).trees]
        positioned_rounds += [
            (start / len(scaled_trees), scaled_trees[start : start + trees_per_round])
            for start in range(0, len(scaled_trees), trees_per_round)
        ]
    positioned_rounds.sort(key=lambda item: item[0])
    base_score = sum(
        np.multiply(model.base_score, weight) for model, weight in zip(models, weights, strict=True)
    )
    return replace(
        models[0],
        base_score=tuple(np.asarray(base_score).tolist()),
        trees=[tree for _, round_trees in positioned_rounds for tree in round_trees],
        derived=tuple(derived),
    )
