"""Addressing and marking the rows of a layer, of which a rank may hold only a part."""

from typing import Any, NamedTuple

import numpy as np

from topicmill.kernels.jit import inline, offset_pointer

# A row's mark: equal to the server's row, used since its last merge, or holding only a residual.
CLEAN, TOUCHED, RESIDUAL = range(3)
NO_MARKS = np.zeros(0, np.uint8)


class Layer(NamedTuple):
    """Weights that a rank's threads share. `OutputLayer` has these fields too."""

    weights: np.ndarray  # float32 (n_slots, width)
    width: int
    # int32 (n_rows,): each row's index in `weights`. None is the identity, at no run-time cost.
    slots: np.ndarray | None = None
    marks: np.ndarray = NO_MARKS  # uint8 (n_rows,), or empty if the rows in use are not recorded


@inline
def get_slot(slots: Any, row: Any) -> Any:
    """Return the index of `row` in the weights. The branch is resolved at compile time."""
    if slots is None:
        return row
    return slots[row]


@inline
def get_row(layer: Any, row: Any) -> Any:
    """Return a pointer to `row` of `layer`, whose arrays are pointers."""
    return offset_pointer(layer.weights, get_slot(layer.slots, row) * layer.width)


@inline
def mark_row(marks: Any, row: Any) -> None:
    """Mark `row` as TOUCHED. Reading first lets threads keep sharing the cache line."""
    if marks[row] != TOUCHED:
        marks[row] = TOUCHED


@inline
def mark_row_list(marks: Any, lists: Any, index: Any) -> None:
    """Mark the rows of list `index` of `lists`."""
    for i in range(lists.starts[index], lists.starts[index + 1]):
        mark_row(marks, lists.rows[i])
