"""Exact TreeSHAP values, with a split's children weighted by their training row counts.

For a row and a leaf, let a feature's `on` be 1 if the row follows all of that feature's splits on the
leaf's path and 0 otherwise. Let its `coverage` be the fraction of training rows that pass those splits.
The Shapley weights are Beta integrals, so the leaf contributes to feature i

    value * integral over t in [0, 1] of (on_i - coverage_i) * product over j != i of factor_j(t),
    where factor_j(t) = coverage_j + (on_j - coverage_j) * t.

The integrand is a polynomial, which Gauss-Legendre quadrature integrates exactly from a few points. At
each point, a pass down the tree multiplies the factors and a pass up sums the leaves. Where a path splits
on a feature again, the new edge divides out the previous edge's factor and subtracts its coefficient.
"""

from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.kernel import helper, inlined, kernel
from mpigbdt.compiled.types import Array, Bytes2D, Floats, Floats2D, Ints, uint64
from mpigbdt.model.forest import Forest, get_level_code, is_left_category
from mpigbdt.model.tree import LEAF

_BLOCK_ROWS = 64
# A row's state at an edge says whether it left the path at a split on the edge's feature, and where.
_OFF_PATH_EARLIER = 0
_OFF_PATH_HERE = 1
_ON_PATH = 2


class _Edges(NamedTuple):
    """Arrays [nodes] that describe the edge into each node. At a root, `on` and `coverage` are 1."""

    parent: Ints
    previous_edge: Ints  # The nearest ancestor edge on the same feature, or else the root.
    feature_count: Ints  # The number of distinct features on the path.
    row_fraction: Floats  # The node's fraction of its parent's training rows.
    coverage: Floats  # The product of `row_fraction` over this edge and all its previous edges.


class _TreeBlock(NamedTuple):
    """The working state for one tree and one block of rows."""

    root: int
    stop_node: int  # The tree is the nodes from `root` to `stop_node` - 1.
    row_count: int
    states: Bytes2D  # [node - root, row]: _ON_PATH, _OFF_PATH_HERE or _OFF_PATH_EARLIER.
    sums: Floats2D  # [node - root, row]


class Explainer:
    """Computes the SHAP values of a forest. `expected_values` [outputs] is its mean over training rows."""

    def __init__(self, forest: Forest, output_count: int) -> None:
        node_count = len(forest.left)
        parent, previous_edge, feature_count = np.zeros((3, node_count), np.int64)
        row_fraction, coverage = np.ones((2, node_count))
        self._forest = forest
        self._edges = _Edges(parent, previous_edge, feature_count, row_fraction, coverage)
        self.expected_values = _fill_edges(forest, self._edges).reshape(-1, output_count).sum(axis=0)
        points, weights = np.polynomial.legendre.leggauss((feature_count.max(initial=1) + 1) // 2)
        self._quadrature = np.stack([(points + 1) / 2, weights / 2], axis=1)

    def add_contributions(self, rows: Array, results: Array, first_row: int) -> None:
        """Add the SHAP values of `rows` [rows, features] to `results`, from row `first_row`.

        `results` has the shape [outputs, features + 1, all rows]. Its bias entries are left unchanged.
        """
        columns = np.array(rows.T, np.float64, order="C")
        flat_results = results.reshape(-1, results.shape[2])
        _add_contributions(self._forest, self._edges, self._quadrature, columns, flat_results, first_row)


@kernel
def _fill_edges(forest: Forest, edges: _Edges) -> Floats:
    """Fill in `edges`, and return each tree's mean value over its training rows [trees * leaf_width]."""
    tree_count = forest.tree_offsets.size - 1
    width = forest.leaf_width
    means = np.zeros(tree_count * width)
    probabilities = np.empty(forest.left.size)
    for tree in range(tree_count):
        root = forest.tree_offsets[tree]
        probabilities[root] = 1.0
        for node in range(root, forest.tree_offsets[tree + 1]):
            left = forest.left[node]
            if left == LEAF:
                for output in range(width):
                    means[tree * width + output] += probabilities[node] * forest.value[node * width + output]
                continue
            previous = node
            while previous != root and forest.feature[edges.parent[previous]] != forest.feature[node]:
                previous = edges.parent[previous]
            row_count = float(forest.row_counts[left]) + forest.row_counts[left + 1]
            for child in range(left, left + 2):
                edges.parent[child] = node
                edges.previous_edge[child] = previous
                edges.feature_count[child] = edges.feature_count[node] + (previous == root)
                edges.row_fraction[child] = forest.row_counts[child] / row_count if row_count else 0.5
                edges.coverage[child] = edges.coverage[previous] * edges.row_fraction[child]
                probabilities[child] = probabilities[node] * edges.row_fraction[child]
    return means


@kernel
def _add_contributions(
    forest: Forest, edges: _Edges, quadrature: Floats2D, columns: Floats2D, results: Floats2D, first_row: int
) -> None:
    """Add the SHAP values of `columns` [features, rows] to `results`, from row `first_row`.

    `results` is [outputs * (features + 1), all rows]. Each row of `quadrature` is a point and its weight.
    """
    max_node_count = 0
    for tree in range(forest.tree_offsets.size - 1):
        max_node_count = max(max_node_count, forest.tree_offsets[tree + 1] - forest.tree_offsets[tree])
    states = np.empty((max_node_count, _BLOCK_ROWS), np.uint8)
    sums = np.empty((max_node_count, _BLOCK_ROWS))
    output_stride = len(columns) + 1
    for start in range(0, columns.shape[1], _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, columns.shape[1] - start)
        for tree in range(forest.tree_offsets.size - 1):
            block = _TreeBlock(
                forest.tree_offsets[tree], forest.tree_offsets[tree + 1], row_count, states, sums
            )
            _compute_states(forest, edges, block, columns, start)
            for output in range(forest.leaf_width):
                output_results = results[(tree * forest.leaf_width + output) * output_stride % len(results) :]
                for point in range(len(quadrature)):
                    _multiply_factors(forest, edges, block, quadrature[point, 0], output)
                    _accumulate_integrand(
                        forest, edges, block, quadrature[point], output_results, first_row + start
                    )


@helper
def _compute_states(forest: Forest, edges: _Edges, block: _TreeBlock, columns: Floats2D, start: int) -> None:
    """Fill in `block.states` for the rows of `columns` [features, rows] from `start`."""
    root, stop_node, row_count, states, _ = block
    for row in range(uint64(row_count)):
        states[0, row] = _ON_PATH
    for node in range(root, stop_node):
        left = forest.left[node]
        feature = forest.feature[node]
        if left == LEAF:
            continue
        values = columns[feature, start:]
        previous_states = states[edges.previous_edge[left] - root]
        left_states = states[left - root]
        right_states = states[left + 1 - root]
        # `left_states` first holds whether each row goes left.
        if forest.bitset_offsets[node]:
            for row in range(uint64(row_count)):
                left_states[row] = is_left_category(
                    forest, node, get_level_code(forest, feature, values[row])
                )
        else:
            threshold = forest.threshold[node]
            missing_left = forest.missing_left[node]
            for row in range(uint64(row_count)):
                left_states[row] = (values[row] <= threshold) | (missing_left & np.isnan(values[row]))
        for row in range(uint64(row_count)):
            was_on_path = previous_states[row] == _ON_PATH
            goes_left = left_states[row]
            left_states[row] = was_on_path * (_OFF_PATH_HERE + goes_left)
            right_states[row] = was_on_path * (_ON_PATH - goes_left)


@helper
def _multiply_factors(forest: Forest, edges: _Edges, block: _TreeBlock, t: float, output: int) -> None:
    """Set `block.sums` at each leaf to its value for `output` times the factors at `t` on its path."""
    root, stop_node, row_count, states, sums = block
    for row in range(uint64(row_count)):
        sums[0, row] = 1.0
    for node in range(root + 1, stop_node):
        coverage = edges.coverage[node]
        scale = forest.value[node * forest.leaf_width + output] if forest.left[node] == LEAF else 1.0
        relative_scale = scale / _compute_factor(edges.coverage[edges.previous_edge[node]], t)
        factors = (
            scale * edges.row_fraction[node],
            relative_scale * coverage * (1 - t),
            relative_scale * _compute_factor(coverage, t),
        )
        node_states = states[node - root]
        parent_sums = sums[edges.parent[node] - root]
        node_sums = sums[node - root]
        for row in range(uint64(row_count)):
            node_sums[row] = parent_sums[row] * _select_by_state(factors, node_states[row])


@helper
def _accumulate_integrand(
    forest: Forest, edges: _Edges, block: _TreeBlock, point: Floats, results: Floats2D, first_row: int
) -> None:
    """Sum the leaves under each edge, and add the edge's term of the integral to `results` [features, rows].

    `point` is a quadrature point and its weight. `_multiply_factors` must have run for that point.
    """
    root, stop_node, row_count, states, sums = block
    t = point[0]
    weight = point[1]
    for node in range(stop_node - 1, root - 1, -1):
        left = forest.left[node]
        if left == LEAF:
            continue
        previous_coefficient = _compute_coefficient(edges.coverage[edges.previous_edge[left]], t)
        off_path = weight * (-1 / (1 - t) - previous_coefficient)
        left_on_path = weight * (_compute_coefficient(edges.coverage[left], t) - previous_coefficient)
        right_on_path = weight * (_compute_coefficient(edges.coverage[left + 1], t) - previous_coefficient)
        left_coefficients = (0.0, off_path, left_on_path)
        right_coefficients = (0.0, off_path, right_on_path)
        node_sums = sums[node - root]
        feature_results = results[forest.feature[node], first_row:]
        left_index = uint64(left - root)
        right_index = left_index + uint64(1)
        for row in range(uint64(row_count)):
            left_sum = sums[left_index, row]
            right_sum = sums[right_index, row]
            left_term = left_sum * _select_by_state(left_coefficients, states[left_index, row])
            right_term = right_sum * _select_by_state(right_coefficients, states[right_index, row])
            feature_results[row] += left_term + right_term
            node_sums[row] = left_sum + right_sum


@inlined
def _compute_factor(coverage: float, t: float) -> float:
    """Return factor(t) of the module's formula, for on = 1."""
    return coverage + (1 - coverage) * t


@inlined
def _compute_coefficient(coverage: float, t: float) -> float:
    """Return (on - coverage) / factor(t) of the module's formula, for on = 1."""
    return (1 - coverage) / _compute_factor(coverage, t)


@inlined
def _select_by_state(values: tuple[float, float, float], state: int) -> float:
    """Return `values[state]`, with selects that vectorize."""
    on_path = values[_ON_PATH]
    off_path_here = values[_OFF_PATH_HERE]
    off_path_earlier = values[_OFF_PATH_EARLIER]
    return on_path if state == _ON_PATH else off_path_here if state == _OFF_PATH_HERE else off_path_earlier
