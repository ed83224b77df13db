"""Minima and counts by key over all ranks. A sample sort gives each rank one range of the keys."""

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.parallel.communicator import Communicator

_SAMPLES_PER_RANK = 128  # The pivots are chosen among these keys.


def exclusive_prefix_sum(value: int, comm: Communicator) -> int:
    """Return the sum of `value` over the ranks below this one. This is collective."""
    return int(comm.allgather_stacked(np.array([value], np.int64))[: comm.rank].sum())


def choose_pivots(sorted_keys: Array, comm: Communicator) -> Array:
    """Return pivots [ranks - 1] that divide the `sorted_keys` of all ranks into ranges of about equal size.

    The result is empty if no rank has a key. This is collective.
    """
    key_count = len(sorted_keys)
    sample_indices = np.arange(_SAMPLES_PER_RANK) * key_count // _SAMPLES_PER_RANK
    local_sample = sorted_keys[sample_indices] if key_count else sorted_keys
    samples, key_counts = zip(*comm.allgather((local_sample, key_count)), strict=True)
    sampled_keys = np.concatenate(samples)
    if not len(sampled_keys):
        return sampled_keys
    order = np.argsort(sampled_keys)
    sample_weights = np.repeat(key_counts, [len(sample) for sample in samples])
    cumulative_weights = np.cumsum(sample_weights[order])
    pivot_weights = cumulative_weights[-1] * np.arange(1, comm.size) // comm.size
    return sampled_keys[order][np.searchsorted(cumulative_weights, pivot_weights)]


def count_keys_per_rank(sorted_keys: Array, pivots: Array, comm: Communicator) -> Array:
    """Return how many of this rank's `sorted_keys` fall into each rank's range between `pivots`."""
    range_stops = np.full(comm.size, len(sorted_keys))
    range_stops[: len(pivots)] = np.searchsorted(sorted_keys, pivots)
    return np.diff(range_stops, prepend=0)


def find_run_starts(keys: Array) -> Array:
    """Return the index at which each run of consecutive equal `keys` starts."""
    is_run_start = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_run_start[1:])
    return np.flatnonzero(is_run_start)


class _LocalGroupBy:
    """Groups the items of one rank by key. `unique_keys` is sorted."""

    def __init__(self, keys: Array) -> None:
        self._order = np.argsort(keys)
        sorted_keys = keys[self._order]
        self._run_starts = find_run_starts(sorted_keys)
        self.unique_keys = sorted_keys[self._run_starts]

    def reduce_by_key(self, operation: np.ufunc, item_values: Array) -> Array:
        """Reduce `item_values` [items] with `operation` to one value for each unique key."""
        return operation.reduceat(item_values[self._order], self._run_starts)

    def expand_to_items(self, key_values: Array) -> Array:
        """Return for each item the element of `key_values` [unique keys] that belongs to its key."""
        item_values = np.empty(len(self._order), key_values.dtype)
        item_values[self._order] = np.repeat(key_values, np.diff(self._run_starts, append=len(item_values)))
        return item_values


class GroupBy:
    """Groups the items of all ranks by key. The constructor and all methods are collective.

    `keys`, and the values and the result of each public method, have shape [local items]. One rank owns each
    distinct key, and lower ranks own lower keys.
    """

    def __init__(self, keys: Array, comm: Communicator) -> None:
        self._comm = comm
        self._item_count = len(keys)
        self._local_groups = _LocalGroupBy(keys)
        if comm.size > 1:
            unique_keys = self._local_groups.unique_keys
            self._send_counts = count_keys_per_rank(unique_keys, choose_pivots(unique_keys, comm), comm)
            received_keys, self._receive_counts = comm.alltoallv(unique_keys, self._send_counts)
            self._owned_groups = _LocalGroupBy(received_keys)

    def compute_minimum(self, values: Array) -> Array:
        """Return for each item the minimum of `values` over all items with the same key."""
        return self._expand_from_owners(self._reduce_to_owners(np.minimum, values))

    def count_below(self, distinct: bool = False) -> Array:
        """Return for each item the number of items with a lower key or, with `distinct`, of lower keys."""
        operation = np.minimum if distinct else np.add
        counts = self._reduce_to_owners(operation, np.ones(self._item_count, np.int64))
        lower_rank_count = exclusive_prefix_sum(counts.sum(), self._comm)
        return self._expand_from_owners(np.cumsum(counts) - counts + lower_rank_count)

    def _reduce_to_owners(self, operation: np.ufunc, item_values: Array) -> Array:
        """Reduce all ranks' `item_values` by key, and return one value for each key that this rank owns."""
        key_values = self._local_groups.reduce_by_key(operation, item_values)
        if self._comm.size == 1:
            return key_values
        received_values, _ = self._comm.alltoallv(key_values, self._send_counts)
        return self._owned_groups.reduce_by_key(operation, received_values)

    def _expand_from_owners(self, key_values: Array) -> Array:
        """Return for each local item its key's value, given `key_values` of the keys that this rank owns."""
        if self._comm.size > 1:
            replies = self._owned_groups.expand_to_items(key_values)
            key_values, _ = self._comm.alltoallv(replies, self._receive_counts)
        return self._local_groups.expand_to_items(key_values)
