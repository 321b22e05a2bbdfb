"""Decorators that compile kernels, and pointer intrinsics."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable

from topicmill.kernels.cache import CACHE_DIRECTORIES, enable_caching

F = TypeVar("F", bound=Callable[..., Any])

# Callers allocate all memory, so kernels need no reference counts (_nrt) in their loops.
# The fastmath flags preserve NaN checks and the order of summation.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "nsz"}, "_nrt": False}
CACHE_DIRECTORY = str(CACHE_DIRECTORIES[0])


def kernel(function: F) -> F:
    """Compile an entry point that releases the GIL."""
    compiled = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    enable_caching(compiled)
    return cast(F, compiled)


def inline(function: F) -> F:
    """Register a helper function that is inlined into the kernels that call it."""
    return cast(F, register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def primitive(definition: Callable[..., Any]) -> Any:
    """Define an intrinsic: an operation that is implemented in LLVM IR."""
    return intrinsic(definition)


def _get_pointer_type(numba_type: Any) -> Any:
    if isinstance(numba_type, types.Array):
        return types.CPointer(numba_type.dtype)
    if isinstance(numba_type, types.BaseNamedTuple):
        field_types = [_get_pointer_type(field) for field in numba_type]
        return types.BaseTuple.from_types(field_types, numba_type.instance_class)
    return numba_type


@primitive
def as_pointer(_: Any, value: Any) -> Any:
    """Convert an array, or every array in a named tuple, to a raw pointer.

    Indexing a pointer skips numba's negative-index check, which is expensive in a token loop.
    """

    def convert(context: Any, builder: Any, numba_type: Any, item: Any) -> Any:
        if isinstance(numba_type, types.Array):
            return context.make_array(numba_type)(context, builder, item).data
        if isinstance(numba_type, types.BaseNamedTuple):
            fields = zip(numba_type, cgutils.unpack_tuple(builder, item), strict=True)
            converted = [convert(context, builder, *field) for field in fields]
            return context.make_tuple(builder, _get_pointer_type(numba_type), converted)
        return item

    return _get_pointer_type(value)(value), lambda c, b, _, args: convert(c, b, value, args[0])


@primitive
def offset_pointer(_: Any, pointer: Any, offset: Any) -> Any:
    """Return the address of `pointer[offset]`."""
    return pointer(pointer, types.int64), lambda c, b, _, args: b.gep(args[0], [args[1]])


@primitive
def as_uint32_pointer(_: Any, pointer: Any) -> Any:
    """Reinterpret `pointer` as a pointer to uint32."""
    result = types.CPointer(types.uint32)
    return result(pointer), lambda c, b, _, args: b.bitcast(args[0], c.get_value_type(result))


def emit_unroll_barrier(builder: Any) -> None:
    """Emit an empty inline assembly statement, which stops LLVM from unrolling the loop."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


@primitive
def prevent_unrolling(_: Any) -> Any:
    """Disable unrolling of a short loop, for which the setup would cost more than it saves."""
    return types.void(), lambda c, builder, s, a: emit_unroll_barrier(builder)
