"""Ranges of work that the threads of a pool claim inside one kernel call each."""

from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from topicmill.kernels.jit import inline, primitive


class TaskQueue(NamedTuple):
    """A task's result must not depend on the thread that runs it."""

    bounds: np.ndarray  # int64 (n_tasks, 2): each task's first item and end
    cursor: np.ndarray  # int64 (1,): the next unclaimed task


def make_task_queue(bounds: np.ndarray) -> TaskQueue:
    return TaskQueue(bounds, np.zeros(1, np.int64))


@primitive
def _fetch_and_increment(_: Any, counter: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", address, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), codegen


@inline
def claim_task(queue: Any) -> Any:
    """Return the index of the next task, which is at least `len(queue.bounds)` if none is left."""
    return _fetch_and_increment(queue.cursor)
