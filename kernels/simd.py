"""Vectors of eight float32 lanes in LLVM IR, which LLVM lowers to AVX2, SSE or NEON.

Memory is addressed by pointer (see `jit.as_pointer`) and index, with no bounds checks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from topicmill.kernels.jit import emit_unroll_barrier, primitive

LANES = 8
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_ZERO = ir.Constant(_VECTOR, None)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="f32x8")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


f32x8 = _VectorType()


def round_up_to_lanes(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple


def allocate_aligned_zeros(size: int, dtype: Any) -> np.ndarray:
    """Return `size` zeros aligned to a cache line, so that no vector crosses a line boundary."""
    memory = np.zeros(size * np.dtype(dtype).itemsize + 64, np.uint8)
    padding = -memory.ctypes.data % 64
    return memory[padding : padding - 64].view(dtype)


def _get_vector_pointer(builder: Any, pointer: Any, index: Any, size: int = LANES) -> Any:
    vector = ir.VectorType(pointer.type.pointee, size)
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


def _shuffle(builder: Any, a: Any, b: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(order)), list(order)))


def _splat(builder: Any, x: Any, count: int = LANES) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(x.type, count), None), x, _I32(0))
    return _shuffle(builder, first, first, [0] * count)


def _convert_to_float(builder: Any, vector: Any) -> Any:
    element = vector.type.element
    if not isinstance(element, ir.IntType):
        return builder.fptrunc(vector, _VECTOR)
    if element.width < 32:
        vector = builder.zext(vector, ir.VectorType(_I32, LANES))
    return builder.sitofp(vector, _VECTOR)  # the unsigned conversion is much slower


def _pack_mask(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), _I64)


def _load_pair_field(builder: Any, pairs: Any, slot: Any, field: int, count: int = LANES) -> Any:
    address = _get_vector_pointer(builder, pairs, builder.add(slot, slot), 2 * count)
    elements = builder.load(address, align=1)
    return _shuffle(builder, elements, elements, range(field, 2 * count, 2))


@primitive
def splat(_: Any, x: Any) -> Any:
    """Broadcast `x` to all lanes."""
    return f32x8(types.float32), lambda c, builder, s, args: _splat(builder, args[0])


@primitive
def load(_: Any, pointer: Any, index: Any) -> Any:
    """Load `pointer[index : index + 8]` as float32. 32-bit integers must be below 2^31."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_vector_pointer(builder, *args)
        return _convert_to_float(builder, builder.load(address, align=1))

    return f32x8(pointer, types.int64), codegen


@primitive
def store(_: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    """Write `lanes` to `pointer[index : index + 8]`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_vector_pointer(builder, args[0], args[1]), align=1)

    return types.void(pointer, types.int64, f32x8), codegen


def _define_binary_operation(instruction: str) -> Any:
    def operation(_: Any, a: Any, b: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args)

        return f32x8(f32x8, f32x8), codegen

    return primitive(operation)


add, subtract, multiply, divide = map(_define_binary_operation, ["fadd", "fsub", "fmul", "fdiv"])


@primitive
def zero_below_limit(_: Any, lanes: Any, limit: Any) -> Any:
    """Return `lanes` with every value <= `limit` replaced by 0. NaN is preserved."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.fcmp_unordered(">", args[0], _splat(builder, args[1]))
        return builder.select(mask, args[0], _ZERO)

    return f32x8(f32x8, types.float32), codegen


@primitive
def is_positive(_: Any, lanes: Any) -> Any:
    """Return 1 in each lane that is positive, and 0 in the others."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.uitofp(builder.fcmp_ordered(">", args[0], _ZERO), _VECTOR)

    return f32x8(f32x8), codegen


@primitive
def compute_prefix_sums(_: Any, lanes: Any) -> Any:
    """Return the inclusive prefix sums of the lanes."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        for order in [8, 0, 1, 2, 8, 4, 5, 6], [8, 8, 0, 1, 8, 8, 4, 5], [8, 8, 8, 8, 3, 3, 3, 3]:
            x = builder.fadd(x, _shuffle(builder, x, _ZERO, order))
        return x

    return f32x8(f32x8), codegen


@primitive
def sum_lanes(_: Any, lanes: Any) -> Any:
    """Return the horizontal sum of the lanes."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        for half in 4, 2, 1:
            low, high = (_shuffle(builder, x, x, range(start, start + half)) for start in (0, half))
            x = builder.fadd(low, high)
        return builder.extract_element(x, _I32(0))

    return types.float32(f32x8), codegen


@primitive
def extract_lane(_: Any, lanes: Any, index: Any) -> Any:
    """Return `lanes[index]`."""
    return types.float32(f32x8, types.int64), lambda c, b, s, args: b.extract_element(*args)


@primitive
def count_at_most(_: Any, lanes: Any, limit: Any) -> Any:
    """Return the number of lanes that are <= `limit`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.fcmp_ordered("<=", args[0], _splat(builder, args[1]))
        return builder.ctpop(_pack_mask(builder, mask))

    return types.int64(f32x8, types.float32), codegen


@primitive
def count_in_lane(
    _: Any, pointer: Any, start: Any, stop: Any, step: Any, limits: Any, index: Any
) -> Any:
    """Count the vectors at `range(start, stop, step)` whose lane `index` is <= `limits[index]`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count_type = ir.VectorType(_I32, LANES)
        counts = cgutils.alloca_once_value(builder, ir.Constant(count_type, None))
        with cgutils.for_range_slice(builder, *args[1:4]) as (offset, _):
            emit_unroll_barrier(builder)
            vector = builder.load(_get_vector_pointer(builder, args[0], offset), align=1)
            matches = builder.zext(builder.fcmp_ordered("<=", vector, args[4]), count_type)
            builder.store(builder.add(builder.load(counts), matches), counts)
        return builder.zext(builder.extract_element(builder.load(counts), args[5]), _I64)

    return types.int64(pointer, *[types.int64] * 3, f32x8, types.int64), codegen


@primitive
def load_pair_values(_: Any, pairs: Any, slot: Any) -> Any:
    """Load the values of the eight (key, value) pairs that start at pair index `slot`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _convert_to_float(builder, _load_pair_field(builder, args[0], args[1], 1))

    return f32x8(pairs, types.int64), codegen


def _gather(builder: Any, table: Any, keys: Any, stride: int) -> Any:
    """Emit a gather as scalar loads, which are faster than the gather instruction on Zen 3."""
    key_bits, words, out = keys.type.pointee.width, builder.bitcast(keys, _I64.as_pointer()), _ZERO
    for i in range(LANES):
        word_index, shift = divmod(stride * i * key_bits, 64)
        if shift == 0:  # one load reads several keys; the empty asm stops LLVM from splitting it
            word = builder.load(builder.gep(words, [_I64(word_index)]), align=1)
            word = builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", [word], False)
        key = builder.and_(builder.lshr(word, _I64(shift)), _I64((1 << key_bits) - 1))
        out = builder.insert_element(out, builder.load(builder.gep(table, [key])), _I32(i))
    return out


@primitive
def gather(_: Any, table: Any, keys: Any, index: Any) -> Any:
    """Return `table[keys[index : index + 8]]`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _gather(builder, args[0], builder.gep(args[1], [args[2]]), 1)

    return f32x8(table, keys, types.int64), codegen


@primitive
def gather_by_key(_: Any, table: Any, pairs: Any, slot: Any) -> Any:
    """Return `table[key]` for the eight pairs that start at pair index `slot`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _gather(builder, args[0], builder.gep(args[1], [builder.add(args[2], args[2])]), 2)

    return f32x8(table, pairs, types.int64), codegen


@primitive
def find_key(_: Any, pairs: Any, slot: Any, key: Any) -> Any:
    """Return the first index of `key` among the 16 pairs from `slot`, or >= 16 if it is absent."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        keys = _load_pair_field(builder, args[0], args[1], 0, 2 * LANES)
        target = _splat(builder, builder.trunc(args[2], _I32), 2 * LANES)
        mask = builder.icmp_unsigned("==", builder.zext(keys, target.type), target)
        return builder.cttz(_pack_mask(builder, mask), ir.IntType(1)(0))

    return types.int64(pairs, types.int64, types.int64), codegen


@primitive
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Prefetch the cache line of `pointer[index]` for reading."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])

    return types.void(pointer, types.int64), codegen
