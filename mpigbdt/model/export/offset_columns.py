"""Read the offset and exposure columns of an export's input matrix."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import OFFSET_ROLES, Feature, Schema
from mpigbdt.io.memory_reader import MemoryReader
from mpigbdt.model.matrices import to_matrix


def append_offset_columns(
    matrix: Array, schema: Schema, table: Any, arguments: Mapping[str, ArrayLike | None]
) -> Array:
    """Return `matrix` [rows, features] with a further column for each offset role of `schema`.

    The values are those in `arguments`, by role, or else the column of `table`. They are already validated.
    """
    columns = []
    for role in filter(schema.roles.__contains__, OFFSET_ROLES):
        values = arguments[role]
        if values is None:
            column_schema = replace(schema.drop_offset_roles(), features=(Feature(schema.roles[role]),))
            features, _ = MemoryReader(column_schema, lambda name: False).read(table, None, None, False)
            values = to_matrix(features)[:, 0]
        columns.append(np.broadcast_to(np.asarray(values, np.float64), len(matrix)))
    return np.column_stack([matrix, *columns])
