"""SIMD vectors of eight numbers inside kernels, for loops that LLVM does not vectorize well by itself.

They support Python's operators, with vectors of the same type or with scalars. LLVM lowers them to the
registers that the processor has.
"""

import operator
from collections.abc import Callable
from functools import partial
from itertools import batched
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from mpigbdt.compiled.intrinsics import emit_broadcast, emit_call, emit_element_address

VECTOR_WIDTH = 8
_INT64 = ir.IntType(64)
_INT32_VECTOR = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)
# Each of these shuffles of two int32 vectors is one AVX2 instruction.
_EVEN_ELEMENTS = [0, 2, 8, 10, 4, 6, 12, 14]
_ODD_ELEMENTS = [1, 3, 9, 11, 5, 7, 13, 15]
_RECORD_LOAD_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Those shuffles turn this into the natural order.


class Vector(types.Type):
    """The Numba type of a vector of VECTOR_WIDTH numbers of `element_type`."""

    def __init__(self, element_type: Any) -> None:
        self.element_type = element_type
        super().__init__(f"Vector({element_type})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Represents a `Vector` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.element_type).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, VECTOR_WIDTH))


@intrinsic
def load_word_halves(_: Any, array: Any, index: Any, stride: Any) -> Any:
    """Load eight pairs of int64, `stride` elements apart from `array[index]` on, as four int32 vectors.

    The vectors hold the lower and the upper half of each pair's first word, and then those of its second.
    """
    result_type = types.UniTuple(Vector(types.int32), 4)

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def shuffle_pairs(mask: list[int], vectors: list[Any]) -> list[Any]:
            """Emit one shuffle by `mask` for each consecutive pair of `vectors`."""
            pairs = batched(vectors, 2, strict=True)
            return [builder.shuffle_vector(*pair, _INT32_VECTOR(mask)) for pair in pairs]

        first_address = emit_element_address(context, builder, signature, arguments)
        records = []
        for record_index in _RECORD_LOAD_ORDER:
            address = builder.gep(first_address, [builder.mul(arguments[2], _INT64(record_index))])
            records.append(builder.load(address, align=8, typ=ir.VectorType(ir.IntType(32), 4)))
        joined_records = shuffle_pairs(list(range(VECTOR_WIDTH)), records)
        halves = [shuffle_pairs(mask, joined_records) for mask in (_EVEN_ELEMENTS, _ODD_ELEMENTS)]
        vectors = [
            shuffle_pairs(mask, half)[0] for mask in (_EVEN_ELEMENTS, _ODD_ELEMENTS) for half in halves
        ]
        return context.make_tuple(builder, result_type, vectors)

    return result_type(array, types.int64, types.int64), codegen


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Return the eight elements from `array[index]` on."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = emit_element_address(context, builder, signature, arguments)
        return builder.load(address, align=1, typ=context.get_value_type(signature.return_type))

    return Vector(array.dtype)(array, types.int64), codegen


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the eight elements from `array[index]` on."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = emit_element_address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=1)

    return types.void(array, types.int64, Vector(array.dtype)), codegen


@intrinsic
def gather_vector(_: Any, array: Any, indices: Any, offset: Any) -> Any:
    """Return the elements of `array` at the eight unsigned indexes from `indices[offset]` on, as int32.

    The elements are uint8 or uint16. It uses scalar loads, since gather instructions are often slower.
    """

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(array.dtype.bitwidth), VECTOR_WIDTH)(ir.Undefined)
        index_address = emit_element_address(context, builder, signature, arguments, 1)
        for lane in range(VECTOR_WIDTH):
            index = builder.zext(builder.load(builder.gep(index_address, [_INT64(lane)])), _INT64)
            address = emit_element_address(context, builder, signature, (arguments[0], index))
            vector = builder.insert_element(vector, builder.load(address), _INT64(lane))
        return builder.zext(vector, _INT32_VECTOR)

    return Vector(types.int32)(array, indices, types.int64), codegen


@intrinsic
def keep_elements(_: Any, vector: Any, booleans: Any) -> Any:
    """Return `vector` with zeros where the vector `booleans` is false."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(arguments[1], arguments[0], arguments[0].type(None))

    return vector(vector, booleans), codegen


@intrinsic
def find_max_element(_: Any, vector: Any) -> Any:
    """Return the greatest element of the float32 `vector`, whose elements must not be negative."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], _INT32_VECTOR)  # Such floats have the order of their bits.
        max_bits = emit_call(builder, "llvm.vector.reduce.smax.v8i32", _INT32_VECTOR.element, [bits])
        return builder.bitcast(max_bits, ir.FloatType())

    return types.float32(vector), codegen


@intrinsic
def accumulate_records(_: Any, array: Any, record_count: Any, lanes: Any) -> Any:
    """Replace each field of the first `record_count` int64 records in `array` by its cumulative sum.

    Only the length of the tuple `lanes` matters, which is the number of fields.
    """

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        zeros = ir.VectorType(_INT64, len(lanes))(None)
        base_address = emit_element_address(context, builder, signature, (arguments[0], _INT64(0)))
        sums_address = cgutils.alloca_once_value(builder, zeros)
        with cgutils.for_range(builder, arguments[1]) as loop:
            address = builder.gep(builder.bitcast(base_address, zeros.type.as_pointer()), [loop.index])
            sums = builder.add(builder.load(sums_address), builder.load(address, align=8))
            builder.store(sums, address, align=8)
            builder.store(sums, sums_address)

    return types.void(array, types.int64, lanes), codegen


@intrinsic
def to_float32(_: Any, integers: Any) -> Any:
    """Convert the int32 vector `integers` to a float32 vector."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(arguments[0], ir.VectorType(ir.FloatType(), VECTOR_WIDTH))

    return Vector(types.float32)(integers), codegen


@intrinsic
def to_bitmask(_: Any, booleans: Any) -> Any:
    """Return an int64 whose bit i is element i of the vector `booleans`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(VECTOR_WIDTH)), _INT64)

    return types.int64(booleans), codegen


def _emit_cast_to_vector(context: Any, builder: Any, value: Any, value_type: Any, element_type: Any) -> Any:
    """Emit `value`, of the Numba type `value_type`, as a vector. A scalar is cast to `element_type`."""
    if isinstance(value_type, Vector):
        return value
    return emit_broadcast(builder, context.cast(builder, value, value_type, element_type), VECTOR_WIDTH)


def _overload_binary(
    function: Callable[..., Any], emit_operation: Callable[..., Any], returns_booleans: bool = False
) -> None:
    """Overload the binary `function` for vectors, with `emit_operation(builder, is_float, left, right)`."""

    @intrinsic
    def apply_operation(_: Any, left: Any, right: Any) -> Any:
        """Apply `function` element by element. A scalar operand is cast to the vector's element type."""
        element_type = (left if isinstance(left, Vector) else right).element_type

        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = [
                _emit_cast_to_vector(context, builder, value, value_type, element_type)
                for value, value_type in zip(arguments, signature.args, strict=True)
            ]
            return emit_operation(builder, isinstance(element_type, types.Float), *operands)

        return Vector(types.boolean if returns_booleans else element_type)(left, right), codegen

    # Numba requires the same signature as the lambda's, so this cannot have annotations.
    @overload(function, jit_options={"forceinline": True})
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        """Return the implementation if either operand is a vector, or else None."""
        if Vector in (type(left), type(right)):
            return lambda left, right: apply_operation(left, right)
        return None


def _emit_arithmetic(instruction: str, builder: Any, is_float: bool, left: Any, right: Any) -> Any:
    """Emit the integer `instruction`, such as "add", or its floating-point counterpart if `is_float`."""
    return getattr(builder, f"f{instruction}" if is_float else instruction)(left, right)


def _emit_comparison(comparison: str, builder: Any, is_float: bool, left: Any, right: Any) -> Any:
    """Emit the vector of booleans `left <comparison> right`, where `comparison` is such as ">="."""
    compare = builder.fcmp_ordered if is_float else builder.icmp_signed
    return compare(comparison, left, right)


def _emit_selection(comparison: str, builder: Any, is_float: bool, left: Any, right: Any) -> Any:
    """Emit the vector that takes `left` where `left <comparison> right` holds, and `right` elsewhere."""
    return builder.select(_emit_comparison(comparison, builder, is_float, left, right), left, right)


for _instruction in ("add", "sub", "mul", "and_", "or_"):
    _overload_binary(getattr(operator, _instruction), partial(_emit_arithmetic, _instruction))
_overload_binary(operator.truediv, partial(_emit_arithmetic, "div"))
for _name, _comparison in {"eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}.items():
    _overload_binary(getattr(operator, _name), partial(_emit_comparison, _comparison), returns_booleans=True)
_overload_binary(max, partial(_emit_selection, ">"))
_overload_binary(min, partial(_emit_selection, "<"))
