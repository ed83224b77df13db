"""Round the numbers of a new tree to short decimals, which make the model file smaller.

A tree is rounded before it is added to any score, so training, the file and a resumed job have the same bits.
"""

from typing import Annotated

import numpy as np

from mpigbdt.compiled.arithmetic import to_bits
from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Array, ArraySpec, Floats
from mpigbdt.model.tree import LEAF, Tree

Int32s = Annotated[Array, ArraySpec([np.int32])]

_STATISTIC_DIGITS = 6  # The significant digits of a gain or a cover.
_RANGE_DIGITS = 6  # The leaf values of a tree resolve their range to this many digits, at any offset.
_MIN_VALUE_DIGITS = 3  # A leaf value keeps this many significant digits, however large the others are.

# These powers are exact as floats, so one operation on them gives the float nearest to a decimal.
_MAX_DECIMALS = 22
_EXACT_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MAX_DECIMALS + 1)])
_MAX_EXPONENT = 309
_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)])
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_LOG10_OF_2 = 0.30102999566398120
_NO_VALUES = np.empty(0)


def round_tree(tree: Tree) -> None:
    """Round the gains, covers and leaf values of `tree` in place. A shared tree keeps its leaf values.

    One non-decreasing function maps all leaf values, so the tree still satisfies monotone constraints.
    """
    _round_nodes(tree.left, tree.value if tree.value.ndim == 1 else _NO_VALUES, tree.gain, tree.cover)


@kernel
def _round_nodes(left: Int32s, values: Floats, gains: Floats, covers: Floats) -> None:
    """Round `values`, which may be empty, `gains` and `covers` [nodes] in place."""
    min_value = np.inf
    max_value = -np.inf
    for node in range(values.size):
        if left[node] == LEAF:
            min_value = min(min_value, values[node])
            max_value = max(max_value, values[node])
    range_decimals = _count_decimals(max_value - min_value, _RANGE_DIGITS)
    for node in range(left.size):
        covers[node] = _round_to_decimals(covers[node], _count_decimals(covers[node], _STATISTIC_DIGITS))
        if left[node] != LEAF:
            gains[node] = _round_to_decimals(gains[node], _count_decimals(gains[node], _STATISTIC_DIGITS))
        elif values.size:
            decimals = max(range_decimals, _count_decimals(values[node], _MIN_VALUE_DIGITS))
            values[node] = _round_to_decimals(values[node], decimals)


@inlined
def _count_decimals(number: float, digit_count: int) -> int:
    """Return the decimal places that give `number` `digit_count` significant digits: over 300 for 0."""
    binary_exponent = (to_bits(abs(number)) >> _MANTISSA_BITS) - _EXPONENT_BIAS
    exponent = int(np.floor(binary_exponent * _LOG10_OF_2))
    exponent += abs(number) >= _POWERS_OF_TEN[_MAX_EXPONENT + exponent + 1]
    return digit_count - 1 - exponent


@inlined
def _round_to_decimals(number: float, decimals: int) -> float:
    """Round `number` to `decimals` decimal places, or return it unchanged if 10**`decimals` is not exact."""
    if abs(decimals) > _MAX_DECIMALS:
        return number
    scale = _EXACT_POWERS_OF_TEN[abs(decimals)]
    return np.rint(number * scale) / scale if decimals >= 0 else np.rint(number / scale) * scale
