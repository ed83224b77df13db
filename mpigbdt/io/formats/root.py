"""ROOT files: a TTree or an RNTuple. A rank reads only the baskets that hold its rows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from mpigbdt.errors import InputError
from mpigbdt.extras import require_library
from mpigbdt.io.formats.columns import ColumnFile, RowReader

_TABLE_CLASSES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")


class RootFile(ColumnFile):
    """A TTree or an RNTuple, whose leaf branches or fields are the columns."""

    format_description = "ROOT"
    is_columnar = True

    @contextmanager
    def _open_tree(self) -> Iterator[Any]:
        """Open the tree that data.table names, or the only one."""
        require_library("uproot", "root", reason=self.path)
        import uproot

        # uproot splits a `str` at a colon, but not a `Path`.
        with uproot.open(Path(self.path), array_cache=None, use_threads=False) as file:
            class_names = file.classnames(cycle=False)
            table_names = [name for name, class_name in class_names.items() if class_name in _TABLE_CLASSES]
            yield file[self._select_table(table_names)]

    def _read_metadata(self) -> tuple[list[str], int]:
        """Return the column names and the row count. A leaf whose name is not unique is named by its path."""
        with self._open_tree() as tree:
            leaves = _list_leaves(tree)
            name_counts = Counter(name for name, _, _ in leaves)
            names = [name if name_counts[name] == 1 else full_name for name, full_name, _ in leaves]
            self.nested_names = [
                name.strip() for name, (_, _, leaf) in zip(names, leaves, strict=True) if _is_nested(leaf)
            ]
            return names, tree.num_entries

    @contextmanager
    def _open_reader(self, column_indices: list[int], row_range: range) -> Iterator[RowReader]:
        """Open a reader of the columns at `column_indices`, for any slice of rows."""
        with self._open_tree() as tree:
            leaves = [leaf for _, _, leaf in _list_leaves(tree)]
            yield lambda rows: [
                self._read_column(self.names[index], leaves[index], rows) for index in column_indices
            ]

    def _read_column(self, name: str, branch: Any, rows: slice) -> pa.Array:
        """Return `rows` of `branch`, which is the column `name`. A nested branch raises an InputError."""
        import awkward

        if name in self.nested_names:
            raise InputError(
                f"{self.path}: column {name!r} is a jagged or nested branch ({branch.typename}), "
                "with several values in a row; store one value in a row"
            )
        return awkward.to_arrow(_read_entries(branch, rows), extensionarray=False)


def _list_leaves(tree: Any) -> list[tuple[str, str, Any]]:
    """Return the name, the path and the object of each branch or field that has no children.

    They are never looked up by name, because uproot takes the slash in `dE/dx` for a path separator.
    """
    leaves = [(path, node) for path, node in tree.iteritems() if not node.keys()]
    return [(path if _is_field(node) else node.name, path, node) for path, node in leaves]


def _is_field(node: Any) -> bool:
    """Return whether `node` is a field of an RNTuple, and not a branch of a TTree."""
    return hasattr(node, "field_id")


def _read_entries(leaf: Any, rows: slice) -> Any:
    """Return the Awkward array of `rows` of a branch or field."""
    if _is_field(leaf) and "/" in leaf.name:  # `leaf.array` would look it up by name.
        records = leaf.parent.arrays(
            filter_field=lambda field: field.field_id == leaf.field_id,
            entry_start=rows.start,
            entry_stop=rows.stop,
        )
        return records[leaf.name]
    return leaf.array(entry_start=rows.start, entry_stop=rows.stop)


def _is_nested(leaf: Any) -> bool:
    """Return whether an entry of a branch or field is anything but one number or string."""
    from uproot import DeserializationError
    from uproot.interpretation.identify import UnknownInterpretation
    from uproot.interpretation.objects import CannotBeAwkward

    try:
        values = _read_entries(leaf, slice(0, 0))
    except UnknownInterpretation, CannotBeAwkward, DeserializationError, NotImplementedError:
        return True  # It holds a C++ object.
    return bool(values.ndim > 1 or values.fields)
