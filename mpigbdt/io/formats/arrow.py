"""Converts Arrow arrays to cells.

Values are taken from the arrays' buffers, because pyarrow's conversions to NumPy import pandas.
"""

import numpy as np
import pyarrow as pa
from pyarrow import types

from mpigbdt.compiled.types import Array
from mpigbdt.errors import InputError
from mpigbdt.io.cells.chunk import Cells, NumericCells, TextCells
from mpigbdt.io.formats.base import is_index_name

_MICROSECONDS_PER_UNIT = {"s": 1e6, "ms": 1e3, "us": 1.0}
_MICROSECONDS_PER_DAY = 86_400e6
_NANOSECONDS_PER_MICROSECOND = 1000
_EPOCH_YEAR = 1970


def to_cells(array: pa.Array | pa.ChunkedArray, location: str, as_text: bool = False) -> Cells:
    """Convert a column to cells, or raise an InputError that names `location` if its type is unsupported.

    With `as_text`, integers and decimals become text, so that they keep all their digits.
    """
    try:
        return _convert_array(combine_chunks(_decode_dictionaries(array)), as_text)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError, pa.ArrowIndexError, UnicodeError:
        raise InputError(
            f"{location} has the type {array.type}, which holds neither numbers, dates nor UTF-8 text; "
            "list it in data.ignore"
        ) from None


def find_data_fields(schema: pa.Schema) -> tuple[list[int], list[str]]:
    """Return the indices of the fields of `schema` that are columns, and the names of the row index columns.

    A field that a library adds for its internal use is not a column, because only some shards may have it.
    """
    names = schema.names
    pandas_index_names = (schema.pandas_metadata or {}).get("index_columns", [])
    field_indices = []
    index_names = []
    for field_index, name in enumerate(names):
        if name.startswith("__") and is_index_name(name):
            continue
        field_indices.append(field_index)
        if name in pandas_index_names or is_index_name(name):
            index_names.append(name.strip())
    return field_indices, index_names


def find_nested_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the list, struct and map columns."""
    return [field.name.strip() for field in schema if types.is_nested(field.type)]


def find_yearly_period_columns(schema: pa.Schema) -> set[str]:
    """Return the names of the fields that the pandas metadata of `schema` declares as yearly periods.

    Arrow knows that type only after pandas has registered it. Older pandas wrote the frequency A for Y.
    """
    columns = (schema.pandas_metadata or {}).get("columns", [])
    return {
        column.get("field_name")
        for column in columns
        if str(column.get("numpy_type")).startswith(("period[Y", "period[A"))
    }


def combine_chunks(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `array` as one contiguous array, without copying a single chunk."""
    if isinstance(array, pa.Array):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def to_float_array(array: pa.Array) -> Array:
    """Return the values of a floating-point `array` as a NumPy array, with NaN for the nulls."""
    return _fill_nulls(array, _view_values(array, f"f{array.type.byte_width}"), np.nan)


def to_text_cells(array: pa.DictionaryArray, decimal_mark: str | None = None) -> TextCells:
    """Convert a dictionary array of strings with int32 indices. Every dictionary value must be in use."""
    raw_tokens = array.dictionary.to_pylist()
    codes = _fill_nulls(array, _view_values(array.indices, "i4"), len(raw_tokens))
    return TextCells(codes, [*raw_tokens, ""] if array.null_count else raw_tokens, decimal_mark)


def to_year_cells(periods: pa.Array) -> NumericCells:
    """Convert yearly `periods`, which pandas counts from 1970, to the calendar years that `to_csv` writes."""
    years = to_float_array(periods.cast(pa.float64(), safe=False)) + _EPOCH_YEAR
    return NumericCells(years, is_yearly_period=True)


def _decode_dictionaries(array: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Replace indices by their values, chunk by chunk: merged dictionaries could overflow the index type."""
    if not types.is_dictionary(array.type):
        return array
    value_type = pa.large_string() if types.is_string_view(array.type.value_type) else array.type.value_type
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([*map(_decode_dictionaries, array.chunks)], value_type)
    values = array.dictionary
    if values.type != value_type:
        values = values.cast(value_type)
    return values.take(array.indices)


def _convert_array(array: pa.Array, as_text: bool) -> Cells:
    """Convert a contiguous `array` to cells by its type. With `as_text`, integers and decimals are text."""
    data_type = array.type
    if isinstance(data_type, pa.BaseExtensionType):
        if data_type.extension_name == "pandas.period" and data_type.freq.startswith("Y"):
            return to_year_cells(array.storage)
        if data_type.extension_name == "arrow.uuid":
            return TextCells(np.arange(len(array)), [str(uuid or "") for uuid in array.to_pylist()])
        return _convert_array(array.storage, as_text)
    if types.is_dictionary(data_type):  # It is the storage of an extension type.
        return _convert_array(_decode_dictionaries(array), as_text)
    if types.is_null(data_type):
        return NumericCells(np.full(len(array), np.nan, np.float32))
    if types.is_floating(data_type):
        return NumericCells(
            to_float_array(array.cast(pa.float32()) if types.is_float16(data_type) else array)
        )
    if types.is_integer(data_type) and not as_text:
        dtype_kind = "i" if types.is_signed_integer(data_type) else "u"
        integers = _view_values(array, f"{dtype_kind}{data_type.byte_width}")
        return NumericCells(_fill_nulls(array, integers.astype(np.float64), np.nan))
    if types.is_decimal(data_type) and not as_text:
        # The cast through text rounds as parsing the value from a CSV file does.
        return NumericCells(to_float_array(array.cast(pa.string()).cast(pa.float64())))
    if types.is_temporal(data_type) and not types.is_interval(data_type):
        seconds = _to_microseconds(array) / _MICROSECONDS_PER_UNIT["s"]
        return NumericCells(_fill_nulls(array, seconds, np.nan), is_datetime=not types.is_duration(data_type))
    cells = to_text_cells(array.cast(pa.large_string()).dictionary_encode())
    if types.is_boolean(data_type):
        return TextCells(cells.codes, [token.title() for token in cells.raw_tokens])
    return cells


def _to_microseconds(array: pa.Array) -> Array:
    """Return a date, time, timestamp or duration `array` in microseconds. Nulls get arbitrary values."""
    ticks = _view_values(array, f"i{array.type.byte_width}")
    if types.is_date32(array.type):
        return ticks * _MICROSECONDS_PER_DAY
    if types.is_date64(array.type):
        return ticks * _MICROSECONDS_PER_UNIT["ms"]
    if array.type.unit == "ns":
        return ticks // _NANOSECONDS_PER_MICROSECOND
    return ticks * _MICROSECONDS_PER_UNIT[array.type.unit]


def _view_values(array: pa.Array, dtype: str) -> Array:
    """Return a NumPy view, as `dtype`, of the value buffer of a fixed-width `array`, ignoring nulls."""
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * array.type.byte_width)


def _fill_nulls(array: pa.Array, values: Array, fill_value: float) -> Array:
    """Return `values`, which has the length of `array`, with `fill_value` wherever `array` is null."""
    if not array.null_count:
        return values
    byte_offset, bit_offset = divmod(array.offset, 8)
    validity_bytes = np.frombuffer(array.buffers()[0], np.uint8)[byte_offset:]
    validity_bits = np.unpackbits(validity_bytes, count=bit_offset + len(array), bitorder="little")
    return np.where(validity_bits[bit_offset:].view(bool), values, fill_value)
