"""M-step terms that couple a row of Φ to the rows of linked words or of parent topics."""

from typing import Any

import numpy as np
from numpy import float32

from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer
from topicmill.kernels.vectors import add_scaled_row, dot


@inline
def _get_row(matrix: Any, index: Any) -> Any:
    """Return a pointer to `matrix[index]`."""
    return offset_pointer(as_pointer(matrix), np.int64(index) * matrix.shape[1])


@kernel
def add_linked_rows(links: SparseRows, linked: np.ndarray, sums: np.ndarray) -> None:
    """Compute `sums += links @ linked`.

    links: n_rows rows of float32, with columns below n_linked.
    linked: float32 (n_linked, width).
    sums: float32 (n_rows, width). Mutated.
    """
    for i in range(len(sums)):
        for j in range(links.starts[i], links.starts[i + 1]):
            linked_row = _get_row(linked, links.columns[j])
            add_scaled_row(_get_row(sums, i), links.values[j], linked_row, sums.shape[1])


@kernel
def accumulate_joint_e_step(
    links: SparseRows,
    rows: np.ndarray,
    linked: np.ndarray,
    sums: np.ndarray,
    linked_sums: np.ndarray,
) -> None:
    """Run an E-step on pairs of rows, with the ratios r = links / (rows @ linked.T).

    links: n_rows rows of float32, with columns below n_linked.
    rows: float32 (n_rows, width).
    linked: float32 (n_linked, width).
    sums: float32 (n_rows, width). Incremented by r @ linked.
    linked_sums: float32 (n_linked, width), or empty. Incremented by r.T @ rows.
    """
    width = rows.shape[1]
    for i in range(len(rows)):
        for j in range(links.starts[i], links.starts[i + 1]):
            linked_row = _get_row(linked, links.columns[j])
            p = dot(_get_row(rows, i), linked_row, width)
            if p > float32(1e-24):
                add_scaled_row(_get_row(sums, i), links.values[j] / p, linked_row, width)
                if len(linked_sums):
                    target = _get_row(linked_sums, links.columns[j])
                    add_scaled_row(target, links.values[j] / p, _get_row(rows, i), width)
