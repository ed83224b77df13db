"""Counter-based random numbers: each is a hash of a key and an item, so no rank or restart changes it."""

import numpy as np

from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Floats, Ints, uint64


@inlined
def hash_item(key: int, item: int) -> int:
    """Return a uniformly distributed int64 hash of `item` under `key`, by SplitMix64's output function."""
    bits = uint64(key) + (uint64(item) + uint64(1)) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> uint64(31)))  # type: ignore[return-value]


@inlined
def draw_uniform(key: int, item: int) -> float:
    """Return a pseudorandom number in [0, 1) that depends only on `key` and `item`."""
    return (hash_item(key, item) & (2**53 - 1)) * 2.0**-53


@kernel
def derive_key(key: int, item: int) -> int:
    """Return an independent key for the use of `key` that the integer `item` identifies."""
    return hash_item(key, item)


@kernel
def draw_uniforms(key: int, items: Ints) -> Floats:
    """Return for each of `items` a pseudorandom number in [0, 1) that depends only on it and on `key`."""
    draws = np.empty(items.size)
    for i in range(items.size):
        draws[i] = draw_uniform(key, items[i])
    return draws
