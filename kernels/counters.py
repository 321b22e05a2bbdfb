"""Counters that threads wait on inside a kernel. A waiting thread sleeps.

They use a POSIX mutex and condition variable, because macOS has no unnamed semaphores.
"""

from typing import Any

import numpy as np
from numba import types

from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer, primitive
from topicmill.kernels.simd import allocate_aligned_zeros

# A counter's int64 cells: its value, then space for the opaque mutex and condition variable.
_MUTEX, _CONDITION, _COUNTER_CELLS = 2, 16, 32
_ABORTED = 1 << 62
_POINTER = types.CPointer(types.int64)


def _declare_function(name: str, *argument_types: Any) -> Any:
    return types.ExternalFunction(f"pthread_{name}", types.int32(*argument_types))


_init_mutex = _declare_function("mutex_init", _POINTER, types.intp)
_init_condition = _declare_function("cond_init", _POINTER, types.intp)
_lock = _declare_function("mutex_lock", _POINTER)
_unlock = _declare_function("mutex_unlock", _POINTER)
_wait = _declare_function("cond_wait", _POINTER, _POINTER)
_broadcast = _declare_function("cond_broadcast", _POINTER)


@primitive
def add_atomically(_: Any, pointer: Any, value: Any) -> Any:
    """Add the integer `value` to `pointer[0]`. This orders no other memory access."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", *args, "monotonic")

    return types.void(pointer, pointer.dtype), codegen


@inline
def advance_counter(counters: Any, index: Any, amount: Any) -> None:
    """Add `amount` to a counter. A thread that waits for it sees this thread's earlier writes."""
    counter = offset_pointer(counters, index * _COUNTER_CELLS)
    _lock(offset_pointer(counter, _MUTEX))
    counter[0] = min(counter[0], _ABORTED - amount) + amount
    _unlock(offset_pointer(counter, _MUTEX))
    _broadcast(offset_pointer(counter, _CONDITION))


@inline
def wait_for_counter(counters: Any, index: Any, value: Any) -> Any:
    """Sleep until a counter has reached `value`. Return False if the counters were aborted."""
    counter = offset_pointer(counters, index * _COUNTER_CELLS)
    _lock(offset_pointer(counter, _MUTEX))
    while counter[0] < value:
        _wait(offset_pointer(counter, _CONDITION), offset_pointer(counter, _MUTEX))
    is_aborted = counter[0] == _ABORTED
    _unlock(offset_pointer(counter, _MUTEX))
    return not is_aborted


@kernel
def _initialize_counters(counters: np.ndarray) -> None:
    """counters: int64 (n_counters, _COUNTER_CELLS), zeros on entry. Mutated."""
    for index in range(len(counters)):
        counter = offset_pointer(as_pointer(counters), index * _COUNTER_CELLS)
        _init_mutex(offset_pointer(counter, _MUTEX), 0)
        _init_condition(offset_pointer(counter, _CONDITION), 0)


def create_counters(count: int) -> np.ndarray:
    """Return `count` counters. Column 0 has their values, which may be reset while none waits."""
    counters = allocate_aligned_zeros(count * _COUNTER_CELLS, np.int64).reshape(count, -1)
    _initialize_counters(counters)
    return counters


@kernel
def abort_counters(counters: np.ndarray) -> None:
    """Make every current and future wait return False. Mutates `counters`."""
    for index in range(len(counters)):
        advance_counter(as_pointer(counters), index, _ABORTED)
