"""Sorting inside kernels."""

from mpigbdt.compiled.kernel import helper
from mpigbdt.compiled.types import Array, uint64

_INITIAL_RUN_LENGTH = 64


@helper
def argsort_stable(keys: Array, order: Array, scratch: Array, key_count: int) -> None:
    """Fill `order[:key_count]` with the indices that sort `keys[:key_count]`, by a stable merge sort.

    `scratch` is an integer array of at least `key_count` elements.
    """
    for start in range(0, key_count, _INITIAL_RUN_LENGTH):
        # Counting each key's predecessors vectorizes, and is faster than merging on short runs.
        run_keys = keys[start : min(start + _INITIAL_RUN_LENGTH, key_count)]
        for i in range(run_keys.size):
            order[start + i] = start + i  # This keeps every index valid if a key is NaN.
        for i in range(run_keys.size):
            predecessor_count = 0
            for j in range(run_keys.size):
                predecessor_count += (run_keys[j] < run_keys[i]) | ((run_keys[j] == run_keys[i]) & (j < i))
            order[uint64(start + predecessor_count)] = start + i
    run_length = _INITIAL_RUN_LENGTH
    while run_length < key_count:
        for i in range(key_count):
            scratch[i] = order[i]
        for start in range(0, key_count - run_length, 2 * run_length):
            stop = min(start + 2 * run_length, key_count)
            _merge_runs(keys, scratch, order, start, start + run_length, stop)
        run_length *= 2


@helper
def _merge_runs(keys: Array, source: Array, target: Array, start: int, middle: int, stop: int) -> None:
    """Merge the index runs `source[start:middle]` and `source[middle:stop]`, sorted by `keys`, to `target`.

    `target` must start as a copy of `source`.
    """
    left = start
    right = middle
    output = start
    while left < middle and right < stop:
        left_index = source[uint64(left)]
        right_index = source[uint64(right)]
        takes_right = keys[uint64(right_index)] < keys[uint64(left_index)]
        target[uint64(output)] = right_index if takes_right else left_index
        # This arithmetic replaces a branch, which would often be mispredicted.
        left += 1 - takes_right
        right += takes_right
        output += 1
    # The remainder of the right run is already in position.
    for i in range(middle - left):
        target[output + i] = source[left + i]
