"""The categorical types that pandas, Polars and Arrow declare for columns, in memory and in files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import pyarrow as pa

from mpigbdt.errors import InputError
from mpigbdt.io.formats.arrow import to_cells
from mpigbdt.io.formats.base import DataFile
from mpigbdt.messages import format_name_list

type Levels = tuple[str, ...]


class TypedTable(ABC):
    """A table whose format can declare that a column is categorical."""

    categorical_types: dict[str, bool]  # By column name: whether the type is ordered.

    @abstractmethod
    def read_level_orders(self, name: str) -> list[Levels]:
        """Return each distinct list of levels that the table stores for the ordered column `name`."""


def find_categorical_types(fields: Iterable[tuple[str, pa.DataType]]) -> dict[str, bool]:
    """Return the names of the dictionary-typed `fields`, each with whether its type is ordered."""
    return {
        name.strip(): bool(data_type.ordered)
        for name, data_type in fields
        if pa.types.is_dictionary(data_type)
    }


def merge_categorical_types(parts: Iterable[dict[str, bool]]) -> dict[str, bool]:
    """Combine the types of a table's parts. A column is ordered only if no part declares it unordered."""
    merged: dict[str, bool] = {}
    for part in parts:
        merged |= {name: is_ordered and merged.get(name, True) for name, is_ordered in part.items()}
    return merged


def extract_level_orders(columns: Iterable[pa.Array | pa.ChunkedArray], location: str) -> list[Levels]:
    """Return the distinct dictionaries of the chunks of `columns`, as the tokens of their cells.

    `location` names the column in errors.
    """
    orders: dict[Levels, None] = {}
    for column in columns:
        for chunk in getattr(column, "chunks", [column]):
            if pa.types.is_dictionary(chunk.type):
                cells = to_cells(chunk.dictionary, location, as_text=True).to_text()
                orders[tuple(dict.fromkeys(cells.tokens[code] for code in cells.codes))] = None
    return list(orders)


def read_ordered_levels(files: Sequence[DataFile], name: str) -> Levels:
    """Return the levels of the ordered column `name`, or an empty tuple if none of `files` stores them.

    Parts of a table may lack levels, if one part has them all and the others agree with its order.
    """
    tables = [file for file in files if isinstance(file, TypedTable) and name in file.categorical_types]
    orders = [order for table in tables for order in table.read_level_orders(name)]
    levels = max(orders, key=len, default=())
    for order in orders:
        remaining_levels = iter(levels)
        if not all(level in remaining_levels for level in order):
            raise InputError(
                f"model.monotone: column {name!r} has the levels {format_name_list(levels)} "
                f"in one part of the table and {format_name_list(order)} in another; "
                "give all parts the same ordered categorical type"
            )
    return levels
