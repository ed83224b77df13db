"""Keeps the pilot fits' results and the derived columns, which a job's fits on the same rows share."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

from mpigbdt.dataset.binned import BinnedDataset

# A cached dataset copies the dense columns. These bound the values and the number of all copies together.
_MAX_CACHED_VALUES = 10_000_000
_MAX_CACHED_DATASETS = 12
_ESTIMATED_DERIVED_COLUMNS = 32
_MAX_CACHED_PILOT_FITS = 100


class LruCache:
    """A thread-safe cache that drops its least recently used entry. It computes each value only once."""

    def __init__(self, max_entry_count: int) -> None:
        """Keep at most `max_entry_count` values, including one that is being computed."""
        self._max_entry_count = max_entry_count
        self._lock = Lock()
        self._entries: dict[Hashable, tuple[Lock, list[Any]]] = {}  # The list holds the value, once computed.

    def get_or_compute[Value](self, key: Hashable, compute_value: Callable[[], Value]) -> Value:
        """Return the value of `key`, from `compute_value` unless it is cached.

        Ranks that pass the same sequence of keys miss together, so `compute_value` may be collective.
        """
        with self._lock:
            entry_lock, values = self._entries[key] = self._entries.pop(key, (Lock(), []))
            if len(self._entries) > self._max_entry_count:
                del self._entries[next(iter(self._entries))]
        with entry_lock:
            if not values:
                values.append(compute_value())
            value: Value = values[0]
            return value


class DerivationCache:
    """The caches of `derive_features` for one dataset.

    Attributes:
        pilot_gains: The features' gains in each pilot fit.
        datasets: The derived features, with the dataset that they extend.
    """

    def __init__(self, dataset: BinnedDataset) -> None:
        """Size the caches for `dataset`, so that a large one has a single copy. This is collective."""
        row_count = dataset.layout.comm.allreduce_sum(sum(map(len, dataset.tables)))
        value_count = row_count * (len(dataset.schema.features) + _ESTIMATED_DERIVED_COLUMNS)
        self.pilot_gains = LruCache(_MAX_CACHED_PILOT_FITS)
        self.datasets = LruCache(min(max(_MAX_CACHED_VALUES // value_count, 1), _MAX_CACHED_DATASETS))
