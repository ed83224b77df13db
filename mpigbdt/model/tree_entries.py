"""Convert trees to and from the entries of the model file's key `trees`."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import orjson
import simdjson
from numpy.typing import DTypeLike

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import compute_offsets
from mpigbdt.errors import MpigbdtError
from mpigbdt.model.document import NODE_KEY_PATTERN
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.model.validation import CorruptModelError

_NODE_ARRAY_DTYPES: dict[str, DTypeLike] = {
    "feature": np.int32,
    "left": np.int32,
    "threshold": np.float64,
    "missing_left": np.bool_,
    "value": np.float64,
    "gain": np.float64,
    "cover": np.float64,
    "count": np.int64,
}
# The inclusive bounds that `TreeEntry` declares, where the type of a parsed number does not imply them.
_MAX_INDEX = 2**31 - 1
_BOUNDS = {
    "feature": (LEAF, _MAX_INDEX),
    "left": (LEAF, _MAX_INDEX),
    "missing_left": (0, 1),
    "cover": (0, np.inf),
    "count": (0, np.inf),
    "presence": (0, _MAX_INDEX),
    "categories": (0, _MAX_INDEX),
}


def serialize_tree(tree: Tree) -> bytes:
    """Return `tree` as the line of a model file, in which integral floats have no decimal point."""
    return to_tree_json(tree).replace(b".0,", b",").replace(b"-0,", b"-0.0,")  # -0 would lose its sign.


def to_tree_json(tree: Tree) -> bytes:
    """Return `tree` as JSON. Raise `MpigbdtError` if it contains NaN or an infinite value.

    Checkpoints identify their `init_model` by a digest of these bytes, which must therefore never change.
    """
    is_presence_split = tree.threshold == np.inf
    entry: dict[str, Any] = {
        name: np.ascontiguousarray(getattr(tree, name), dtype) for name, dtype in _NODE_ARRAY_DTYPES.items()
    }
    entry["threshold"] = np.where(is_presence_split, 0.0, tree.threshold)
    entry["missing_left"] = entry["missing_left"].view("u1")
    for name in ("threshold", "value", "gain", "cover"):
        if not (is_finite := np.isfinite(entry[name])).all():
            value = entry[name][~is_finite][0]
            raise MpigbdtError(f"training diverged: a tree has a {name} that is not finite ({value})")
    if tree.value.ndim > 1:
        entry["value"] = [
            values if tree.left[node] == LEAF else () for node, values in enumerate(entry["value"])
        ]
    entry["presence"] = np.flatnonzero(is_presence_split)
    entry["categories"] = {
        str(node): np.ascontiguousarray(tree.categories[node]) for node in sorted(tree.categories)
    }
    return orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY)


def parse_trees(tree_entries: simdjson.Array) -> list[Tree]:
    """Convert `tree_entries` to trees, without a Python object for each number.

    Raise `CorruptModelError` if an entry is not a valid `TreeEntry`, or if its list sizes disagree.
    """
    try:
        return _parse_entries(list(tree_entries))
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise CorruptModelError(f"trees: {error}") from None


def _parse_entries(entries: list[Any]) -> list[Tree]:
    """Return the tree of each of `entries`. Its arrays are slices of one array for each field."""
    node_counts = [len(entry["feature"]) for entry in entries]
    if not all(node_counts):
        raise ValueError("a tree has no nodes")
    tree_offsets = compute_offsets(np.array(node_counts, np.int64)).tolist()
    node_slices = [slice(*bounds) for bounds in pairwise(tree_offsets)]
    arrays_by_name: dict[str, list[Array]] = {}
    for name, dtype in _NODE_ARRAY_DTYPES.items():
        node_lists = [entry[name] for entry in entries]
        _validate_lengths(name, node_lists, node_counts)
        if name == "value" and any(isinstance(values[0], simdjson.Array) for values in node_lists):
            arrays_by_name[name] = list(_parse_shared_values(node_lists, arrays_by_name["left"]))
        else:
            numbers = _concatenate_lists(name, node_lists, dtype)
            arrays_by_name[name] = [numbers[node_slice] for node_slice in node_slices]

    trees = []
    for tree_index, (entry, categories) in enumerate(zip(entries, _parse_categories(entries), strict=True)):
        arrays = {name: arrays[tree_index] for name, arrays in arrays_by_name.items()}
        max_node = max(categories, default=0)
        presence_list = entry["presence"]
        if presence_list.as_list():
            presence = _concatenate_lists("presence", [presence_list], np.int64)
            max_node = max(max_node, presence.max())
            arrays["threshold"].put(presence, np.inf, mode="clip")
        if max_node >= node_counts[tree_index]:
            raise CorruptModelError(
                f"tree {tree_index}: presence or categories names node {max_node}, "
                f"but it has {node_counts[tree_index]} nodes"
            )
        trees.append(Tree(**arrays, categories=categories))
    return trees


def _validate_lengths(name: str, node_lists: list[simdjson.Array], node_counts: list[int]) -> None:
    """Check that each tree's list `name`, in `node_lists` [trees], has the length in `node_counts`."""
    for tree_index, (length, node_count) in enumerate(zip(map(len, node_lists), node_counts, strict=True)):
        if length != node_count:
            raise CorruptModelError(
                f"tree {tree_index}: {name} has {length} entries, but feature has {node_count}"
            )


def _concatenate_lists(name: str, lists: Sequence[simdjson.Array], dtype: DTypeLike) -> Array:
    """Return the numbers in `lists`, which belong to the key `name`, as one array of `dtype`."""
    is_float = dtype == np.float64
    buffers = [entries.as_buffer(of_type="d" if is_float else "i") for entries in lists]
    numbers = np.frombuffer(bytearray().join(buffers), np.float64 if is_float else np.int64)
    if len(numbers) != sum(map(len, lists)):  # `as_buffer` flattens nested lists.
        raise TypeError(f"{name} has a nested list")
    return _validate_bounds(name, numbers).astype(dtype, copy=False)


def _validate_bounds(name: str, numbers: Array) -> Array:
    """Return `numbers`, after checking them against any bounds for the key `name`."""
    if name in _BOUNDS and numbers.size:
        minimum, maximum = _BOUNDS[name]
        if numbers.min() < minimum or numbers.max() > maximum:
            raise ValueError(f"{name} has a number that is not from {minimum} to {maximum}")
    return numbers


def _parse_shared_values(value_lists: list[Any], left_arrays: list[Array]) -> Iterator[Array]:
    """Yield the values [nodes, outputs] of each shared tree. They are 0 at splits."""
    for tree_index, (value_list, left) in enumerate(zip(value_lists, left_arrays, strict=True)):
        is_leaf = left == LEAF
        widths = np.array(list(map(len, value_list)))
        leaf_width = widths.max()
        if (widths != leaf_width * is_leaf).any():
            raise CorruptModelError(
                f"tree {tree_index}: its leaves must have equally many values ({leaf_width}), "
                "and its splits none"
            )
        values = np.zeros((len(left), leaf_width))
        values[is_leaf] = np.frombuffer(value_list.as_buffer(of_type="d")).reshape(-1, leaf_width)
        yield values


def _parse_categories(entries: list[Any]) -> Iterator[dict[int, Array]]:
    """Yield `Tree.categories` for each of `entries`."""
    mappings = [entry["categories"].as_dict() for entry in entries]
    nodes_by_key = {key: int(key) for key in set().union(*mappings) if re.fullmatch(NODE_KEY_PATTERN, key)}
    level_lists = list(chain.from_iterable(mapping.values() for mapping in mappings))
    flat_levels = list(chain.from_iterable(level_lists))
    if {*map(type, level_lists)} - {list} or {*map(type, flat_levels)} - {int}:
        raise TypeError("categories has an entry that is not a list of integers")
    levels = _validate_bounds("categories", np.array(flat_levels, np.int64)).astype(np.int32)
    offsets = compute_offsets(np.array(list(map(len, level_lists)), np.int64)).tolist()
    level_arrays = (levels[start:stop] for start, stop in pairwise(offsets))
    for mapping in mappings:
        nodes = map(nodes_by_key.__getitem__, mapping)
        yield dict(zip(nodes, islice(level_arrays, len(mapping)), strict=True))
