"""Copies columns of typed files in their stored Arrow types, for Parquet output."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from mpigbdt.errors import InputError
from mpigbdt.io.formats.arrow import combine_chunks
from mpigbdt.io.sources.files import FileSource


class TypedColumn:
    """A cursor over this rank's rows of one column, which are cast to `data_type`."""

    def __init__(self, source: FileSource, name: str, data_type: pa.DataType) -> None:
        self.data_type = data_type
        self._location = f"{source.name}: column {name!r}"
        self._arrays: Iterator[pa.Array] = source.read_arrow_column(name)
        self._remainder = pa.nulls(0, data_type)

    def read_rows(self, row_count: int) -> pa.Array:
        """Return the next `row_count` rows, which must be at least one."""
        parts = []
        while row_count:
            if not len(self._remainder):
                self._remainder = self._cast_array(next(self._arrays))
            parts.append(self._remainder[:row_count])
            self._remainder = self._remainder[len(parts[-1]) :]
            row_count -= len(parts[-1])
        return pa.concat_arrays(parts)

    def _cast_array(self, array: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Return `array` as one array of `data_type`, or raise `InputError` if a value would change."""
        try:
            return combine_chunks(array if array.type == self.data_type else array.cast(self.data_type))
        except pa.ArrowException as error:
            raise InputError(
                f"{self._location} has a value that does not fit {self.data_type}, the common type of its "
                f"files ({error}); give them one type, or write CSV"
            ) from None


def open_typed_columns(source: FileSource, names: Sequence[str]) -> dict[str, TypedColumn]:
    """Return a cursor for each of the columns `names` whose files store a common type. This is collective."""
    columns = {}
    for name in names:
        if (data_type := _unify_types(source.read_arrow_types(name))) is not None:
            columns[name] = TypedColumn(source, name, data_type)
    return columns


def _unify_types(data_types: list[pa.DataType | None]) -> pa.DataType | None:
    """Return a type that holds all `data_types` and that Parquet can store, or None if there is none."""
    import pyarrow.parquet  # It is slow to import, and CSV does not need it.

    if any(data_type is None for data_type in data_types):
        return None
    try:
        schemas = [pa.schema({"column": data_type}) for data_type in data_types]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        pyarrow.parquet.write_metadata(schema, pa.MockOutputStream())
    except pa.ArrowException:
        return None
    data_type = schema.field(0).type
    if pa.types.is_dictionary(data_type):  # The union of several dictionaries could overflow a small index.
        return pa.dictionary(pa.int32(), data_type.value_type, data_type.ordered)
    return data_type
