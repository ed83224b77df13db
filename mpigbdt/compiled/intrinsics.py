"""Machine operations that Numba does not expose, and aligned buffers. LLVM lowers each for any processor.

The first parameter of an intrinsic is Numba's typing context, which callers omit. Intrinsics treat arrays as
flat, and check no bounds.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from mpigbdt.compiled.processor import CPU_FEATURES
from mpigbdt.compiled.types import Array

_CACHE_LINE_BYTES = 64
_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
# These are the arguments of llvm.prefetch.
_PREFETCH_FOR_READ = _INT32(0)
_PREFETCH_MAX_LOCALITY = _INT32(3)
_PREFETCH_DATA_CACHE = _INT32(1)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an uninitialized array that starts on a cache line, so that no small row of it spans two."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + byte_count].view(dtype).reshape(shape)


class ScratchBuffer:
    """Reusable memory, since the page faults of a new array cost more than most of the work on it."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._memory = np.empty(0, dtype)

    def get_view(self, length: int) -> Array:
        """Return an uninitialized array of `length` elements, which is valid until the next call."""
        if length > len(self._memory):
            self._memory = allocate_aligned((length + length // 4,), self._memory.dtype)
        return self._memory[:length]


def emit_element_address(
    context: Any, builder: Any, signature: Any, arguments: Any, array_position: int = 0
) -> Any:
    """Emit the address of `array[index]`, which are the two `arguments` from `array_position` on."""
    array = context.make_array(signature.args[array_position])(context, builder, arguments[array_position])
    return builder.gep(array.data, [arguments[array_position + 1]])


def emit_call(builder: Any, function_name: str, result_type: Any, arguments: list[Any]) -> Any:
    """Declare the LLVM intrinsic or C function `function_name`, and emit a call to it with `arguments`."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, function_name)
    return builder.call(function, arguments)


def emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Emit a vector with `scalar` in each of its `lane_count` lanes."""
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, lane_count)(None))


def _emit_vector_and_address(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any]:
    """For the `arguments` (array, index, tuple of int64), emit the tuple as a vector and its address."""
    vector = ir.VectorType(_INT64, signature.args[2].count)(ir.Undefined)
    for lane in range(vector.type.count):
        vector = builder.insert_element(vector, builder.extract_value(arguments[2], lane), _INT32(lane))
    address = emit_element_address(context, builder, signature, arguments)
    return vector, builder.bitcast(address, vector.type.as_pointer())


@intrinsic
def store_lanes(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Write the tuple of int64 `lanes` to the elements from `array[index]` on, as one vector."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(*_emit_vector_and_address(context, builder, signature, arguments), align=8)

    return types.void(array, index, lanes), codegen


@intrinsic
def add_lanes(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Add the tuple of int64 `lanes` to the elements from `array[index]` on, as one vector."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, address = _emit_vector_and_address(context, builder, signature, arguments)
        builder.store(builder.add(builder.load(address, align=8), vector), address, align=8)

    return types.void(array, index, lanes), codegen


@intrinsic
def copy_elements(_: Any, target: Any, target_start: Any, source: Any, source_start: Any, count: Any) -> Any:
    """Copy `count` elements from `source[source_start:]` to `target[target_start:]`.

    A small constant `count` compiles to one move.
    """

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_address = emit_element_address(context, builder, signature, arguments, 0)
        source_address = emit_element_address(context, builder, signature, arguments, 2)
        cgutils.raw_memcpy(builder, target_address, source_address, arguments[4], target.dtype.bitwidth // 8)

    return types.void(target, target_start, source, source_start, types.int64), codegen


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to load `array[index]` into the processor's cache."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        element_address = emit_element_address(context, builder, signature, arguments)
        byte_address = builder.bitcast(element_address, _INT8.as_pointer())
        options = [_PREFETCH_FOR_READ, _PREFETCH_MAX_LOCALITY, _PREFETCH_DATA_CACHE]
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [byte_address, *options])

    return types.void(array, index), codegen


@intrinsic
def atomic_fetch_add(_: Any, counters: Any, index: Any, increment: Any) -> Any:
    """Atomically add `increment` to the int64 `counters[index]`, and return its previous value."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = emit_element_address(context, builder, signature, arguments)
        return builder.atomic_rmw("add", address, arguments[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), codegen


@intrinsic
def atomic_max(_: Any, counters: Any, index: Any, value: Any) -> Any:
    """Atomically set the int64 `counters[index]` to the maximum of itself and `value`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = emit_element_address(context, builder, signature, arguments)
        builder.atomic_rmw("max", address, arguments[2], "monotonic")

    return types.void(counters, types.int64, types.int64), codegen


@intrinsic
def atomic_load(_: Any, counters: Any, index: Any) -> Any:
    """Return the int64 `counters[index]` with acquire ordering.

    Whatever a thread wrote before its `atomic_fetch_add` on that counter is visible afterwards.
    """

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(emit_element_address(context, builder, signature, arguments), "acquire", 8)

    return types.int64(counters, types.int64), codegen


@intrinsic
def call_function_pointer(_: Any, address: Any) -> Any:
    """Call the C function at the integer `address`, which has no arguments and no result."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(builder.inttoptr(arguments[0], ir.FunctionType(ir.VoidType(), []).as_pointer()), [])

    return types.void(types.int64), codegen


@intrinsic
def clock_gettime_ns(_: Any, clock_id: Any) -> Any:
    """Return the time of the POSIX clock `clock_id` in nanoseconds, as `time.clock_gettime_ns` does."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        timespec = cgutils.alloca_once(builder, _INT64, 2)
        emit_call(builder, "clock_gettime", _INT32, [arguments[0], timespec])
        seconds = builder.load(timespec)
        nanoseconds = builder.load(builder.gep(timespec, [_INT64(1)]))
        return builder.add(builder.mul(seconds, _INT64(10**9)), nanoseconds)

    return types.int64(types.int32), codegen


@intrinsic
def count_set_bits(_: Any, word: Any) -> Any:
    """Return the number of bits that are set in the int64 `word`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), codegen


@intrinsic
def pop_lowest_bit(_: Any, word: Any) -> Any:
    """Return the position of the lowest set bit of the nonzero int64 `word`, and `word` without that bit.

    This is an intrinsic because Numba's signed arithmetic must not overflow at bit 63.
    """
    result_type = types.UniTuple(types.int64, 2)

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [bits] = arguments
        remaining_bits = builder.and_(bits, builder.sub(bits, bits.type(1)))
        position = builder.cttz(bits, ir.IntType(1)(1))
        return context.make_tuple(builder, result_type, [position, remaining_bits])

    return result_type(types.int64), codegen


# Other processors would emulate `compress_store`, more slowly than a scalar loop.
HAS_COMPRESS_STORE = "+avx2" in CPU_FEATURES
# AVX2 has no compress instruction, so it permutes. For each mask, the table lists the set bits first.
_USES_PERMUTATION_TABLE = HAS_COMPRESS_STORE and "+avx512vl" not in CPU_FEATURES
_PERMUTATION_TABLE = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype(np.uint8)


@intrinsic
def compress_store(_: Any, target: Any, target_start: Any, source: Any, source_start: Any, mask: Any) -> Any:
    """Of eight uint32 at `source[source_start:]`, write those whose bit in `mask` is set to `target`.

    They are written in order from `target_start` on. All eight elements there are overwritten.
    """

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector_type = ir.VectorType(_INT32, 8)
        target_address = emit_element_address(context, builder, signature, arguments, 0)
        source_address = emit_element_address(context, builder, signature, arguments, 2)
        values = builder.load(builder.bitcast(source_address, vector_type.as_pointer()), align=4)
        mask_byte = builder.trunc(arguments[4], _INT8)
        if _USES_PERMUTATION_TABLE:
            table = context.insert_const_bytes(builder.module, _PERMUTATION_TABLE.tobytes(), "permutations")
            table = builder.bitcast(table, ir.VectorType(_INT8, 8).as_pointer())
            permutation = builder.load(builder.gep(table, [builder.zext(mask_byte, _INT32)]), align=1)
            operands = [values, builder.zext(permutation, vector_type)]
            compressed = emit_call(builder, "llvm.x86.avx2.permd", vector_type, operands)
        else:
            lane_mask = builder.bitcast(mask_byte, ir.VectorType(ir.IntType(1), 8))
            operands = [values, lane_mask, vector_type(ir.Undefined)]
            compressed = emit_call(builder, "llvm.experimental.vector.compress.v8i32", vector_type, operands)
        builder.store(compressed, builder.bitcast(target_address, vector_type.as_pointer()), align=4)

    return types.void(target, target_start, source, source_start, types.int64), codegen
