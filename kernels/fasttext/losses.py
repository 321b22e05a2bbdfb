"""A gradient step on the output rows, for each of fastText's losses.

Each update function reads `hidden`, adds the step for `hidden` to `grad`, and returns the loss.

A step with a loss below SMALL_LOSS is applied with probability loss / SMALL_LOSS and scaled by the
inverse, which preserves its expectation and avoids most writes. The argument `u`, uniform in
[0, 1), decides. With many labels, most have a negligible error and their steps are sampled in the
same way, so threads rarely write to the same rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64

from topicmill.kernels.fasttext.layers import Layer, get_row, mark_row
from topicmill.kernels.jit import inline, prevent_unrolling
from topicmill.kernels.simd import (
    LANES,
    add,
    allocate_aligned_zeros,
    load,
    multiply,
    splat,
    store,
    sum_lanes,
)
from topicmill.kernels.vectors import approximate_exp_decay, prefetch_row

LOSSES = "hs", "ns", "softmax", "ova"
HS, NEGATIVE_SAMPLING, SOFTMAX, OVA = range(4)
SIGMOID_RANGE, SIGMOID_STEPS = 8, 32  # the table covers [-8, 8], with 32 bins per unit
SMALL_LOSS, NO_SAMPLING = 0.2, float32(-1)  # u = NO_SAMPLING applies every step unscaled
SMALL_ERROR, MAX_UNSAMPLED_LABELS = 0.01, 8
_GROUP_SIZE = 3  # output rows per load of the hidden vector


class OutputLayer(NamedTuple):
    """The shared output weights, and one thread's scratch buffers."""

    weights: np.ndarray  # this and the next three fields are as in Layer
    width: int
    slots: np.ndarray | None
    marks: np.ndarray
    loss: int  # index into LOSSES
    size: int  # the row count
    n_negatives: int
    negative_table: np.ndarray  # int32 (table_size,): negative samples, read sequentially
    parents: np.ndarray  # int32 (2 * size - 1,) for hierarchical softmax: HuffmanTree.parents
    sigmoid_table: np.ndarray  # float32 (n_bins, 2): 1 - σ and -log σ
    cursor: np.ndarray  # int64 (8,): [0] is the next index in `negative_table`, [1] its wrap limit
    hidden: np.ndarray  # float32 (width,)
    grad: np.ndarray  # float32 (width,)
    rows: np.ndarray  # int64 (capacity,): the output rows of the current update
    signs: np.ndarray  # float32 (capacity,): 1 for a positive row, -1 for a negative, 0 to ignore
    steps: np.ndarray  # float32 (capacity,): the rows' scores, then replaced by their step sizes


def make_output_layer(
    loss: str,
    layer: Layer,
    n_negatives: int,
    negative_table: np.ndarray,
    parents: np.ndarray,
) -> OutputLayer:
    size, width = len(layer.weights if layer.slots is None else layer.slots), layer.width
    midpoints = (np.arange(2 * SIGMOID_RANGE * SIGMOID_STEPS + 1) + 0.5) / SIGMOID_STEPS
    odds = np.exp(midpoints - SIGMOID_RANGE)
    sigmoid_table = np.stack([1 / (1 + odds), np.log1p(1 / odds)], axis=1).astype(np.float32)
    sigmoid_table[-1] = 0
    cursor, capacity = allocate_aligned_zeros(8, np.int64), max(size, n_negatives + 1) + 16
    cursor[1] = len(negative_table) - 4 * n_negatives
    vectors = (allocate_aligned_zeros(width, np.float32) for _ in range(2))
    dtypes = np.int64, np.float32, np.float32
    buffers = (allocate_aligned_zeros(capacity, dtype) for dtype in dtypes)
    fields = *layer, LOSSES.index(loss), size, n_negatives, negative_table, parents
    return OutputLayer(*fields, sigmoid_table, cursor, *vectors, *buffers)


@inline
def _get_row_group(out: Any, first: int, count: int) -> Any:
    """Return pointers to rows `out.rows[first : first + 3]`, with indices clamped to `count`."""
    second, third = min(first + 1, count - 1), min(first + 2, count - 1)
    return (
        get_row(out, out.rows[first]),
        get_row(out, out.rows[second]),
        get_row(out, out.rows[third]),
    )


@inline
def _compute_scores(out: Any, count: int) -> None:
    """Write the dot product of `out.hidden` with each of the `count` rows to `out.steps`."""
    for j in range(0, count, _GROUP_SIZE):
        a, b, c = _get_row_group(out, j, count)
        x = y = z = splat(float32(0))
        for k in range(0, out.width, LANES):
            prevent_unrolling()
            hidden = load(out.hidden, k)
            x = add(x, multiply(hidden, load(a, k)))
            y = add(y, multiply(hidden, load(b, k)))
            z = add(z, multiply(hidden, load(c, k)))
        out.steps[j], out.steps[j + 1], out.steps[j + 2] = sum_lanes(x), sum_lanes(y), sum_lanes(z)


@inline
def _sample_small_steps(out: Any, count: int, min_step: Any, u: Any) -> int:
    """Round small negative steps to 0 or `-min_step` (systematic sampling). Return rows kept."""
    n_kept, carry = 0, u * min_step
    for j in range(count):
        prevent_unrolling()
        step = out.steps[j]
        is_small = -min_step < step <= 0
        carry -= step if is_small else float32(0)
        if not is_small or carry >= min_step:
            out.rows[n_kept], out.steps[n_kept] = out.rows[j], -min_step if is_small else step
            n_kept, carry = n_kept + 1, carry - min_step if is_small else carry
    return n_kept


@inline
def _apply_steps(out: Any, count: int, rate: Any, loss: Any, u: Any) -> None:
    """Apply `out.steps` to the output rows and accumulate `out.grad`, sampling small steps."""
    if u != NO_SAMPLING and loss < SMALL_LOSS:
        if u * SMALL_LOSS >= loss:
            return
        for j in range(count):
            prevent_unrolling()
            out.steps[j] *= float32(SMALL_LOSS) / loss
    if out.loss > NEGATIVE_SAMPLING and count > MAX_UNSAMPLED_LABELS:
        second_u = u * float32(4096) - float32(int64(u * float32(4096)))
        count = _sample_small_steps(out, count, rate * float32(SMALL_ERROR), second_u)
    out.steps[count] = out.steps[count + 1] = 0
    for j in range(0, count, _GROUP_SIZE):
        a, b, c = _get_row_group(out, j, count)
        x, y, z = splat(out.steps[j]), splat(out.steps[j + 1]), splat(out.steps[j + 2])
        for k in range(0, out.width, LANES):
            prevent_unrolling()
            hidden, p, q, r = load(out.hidden, k), load(a, k), load(b, k), load(c, k)
            grad = add(add(load(out.grad, k), multiply(x, p)), multiply(y, q))
            store(out.grad, k, add(grad, multiply(z, r)))
            # If a row is repeated, its first occurrence is stored last and takes effect.
            store(c, k, add(r, multiply(z, hidden)))
            store(b, k, add(q, multiply(y, hidden)))
            store(a, k, add(p, multiply(x, hidden)))


@inline
def _update_logistic(out: Any, count: int, rate: Any, u: Any) -> Any:
    """Take a logistic regression step for each row. A NaN score propagates to the returned loss."""
    _compute_scores(out, count)
    loss, limit = float32(0), float32(SIGMOID_RANGE)
    for j in range(count):
        prevent_unrolling()
        margin = out.signs[j] * out.steps[j]
        clipped = margin if margin > -limit else -limit
        index = 2 * int64((min(clipped, limit) + limit) * float32(SIGMOID_STEPS))
        out.steps[j] = out.signs[j] * rate * out.sigmoid_table[index]
        loss += out.sigmoid_table[index + 1] + (clipped - margin)
    _apply_steps(out, count, rate, loss, u)
    return loss


@inline
def _advance_cursor(out: Any, cursor: Any) -> Any:
    """Return the index in `negative_table` of the step that follows the one at `cursor`."""
    return cursor + out.n_negatives if cursor < out.cursor[1] - 1 else 0


@inline
def mark_target(out: Any, target: int) -> None:
    """Mark the row of `target` for negative sampling, or its path for hierarchical softmax."""
    if out.loss == HS:
        parent = out.parents[target]
        while parent >= 0:
            mark_row(out.marks, parent >> 1)
            parent = out.parents[out.size + (parent >> 1)]
    else:
        mark_row(out.marks, target)


@inline
def mark_non_targets(out: Any, target_count: int) -> None:
    """Mark the other rows that the steps for the next `target_count` targets will use."""
    if out.loss == NEGATIVE_SAMPLING:
        cursor = out.cursor[0]
        for _ in range(target_count):
            for j in range(1, out.n_negatives + 1):
                prevent_unrolling()
                mark_row(out.marks, out.negative_table[cursor + j])
            cursor = _advance_cursor(out, cursor)
    elif out.loss != HS and target_count:
        for row in range(out.size):
            mark_row(out.marks, row)


@inline
def update_for_target(out: Any, target: int, rate: Any, u: Any) -> Any:
    """Take a negative sampling or hierarchical softmax step for `target`, and return the loss."""
    count = 0
    if out.loss == NEGATIVE_SAMPLING:
        start, count = out.cursor[0], out.n_negatives + 1
        out.rows[0], out.signs[0] = target, 1
        for j in range(1, count):
            prevent_unrolling()
            out.rows[j] = out.negative_table[start + j]
            out.signs[j] = float32(-1) if out.rows[j] != target else float32(0)
            prefetch_index = out.negative_table[start + j + 2 * out.n_negatives]
            prefetch_row(get_row(out, prefetch_index), out.width)
        out.cursor[0] = _advance_cursor(out, start)
    else:
        parent = out.parents[target]
        while parent >= 0:
            out.rows[count], out.signs[count] = parent >> 1, 2 * (parent & 1) - 1
            parent, count = out.parents[out.size + (parent >> 1)], count + 1
    return _update_logistic(out, count, rate, u)


@inline
def _update_softmax(out: Any, labels: Any, count: int, rate: Any, u: Any) -> Any:
    """Take a softmax step towards the uniform distribution on `labels`, and return the loss."""
    _compute_scores(out, out.size)
    max_score, total, loss = out.steps[0], float32(0), float32(0)
    for j in range(out.size):
        max_score = max(max_score, out.steps[j])
    for i in range(count):
        loss += (max_score - out.steps[labels[i]]) / float32(count)
    for j in range(out.size):
        out.steps[j] = approximate_exp_decay(max_score - out.steps[j])
    for j in range(out.size):
        total += out.steps[j]
    for j in range(out.size):
        out.steps[j] *= -rate / total
    for i in range(count):
        out.steps[labels[i]] += rate / float32(count)
    loss += math.log(total)
    _apply_steps(out, out.size, rate, loss, u)
    return loss


@inline
def update_for_labels(out: Any, labels: Any, count: int, rate: Any, u: Any) -> Any:
    """Take a step for `labels[:count]`. Where fastText samples one label, average their steps."""
    if out.loss <= NEGATIVE_SAMPLING:
        loss = float32(0)
        for i in range(count):
            loss += update_for_target(out, labels[i], rate / float32(count), u)
        return loss / float32(count)
    for j in range(out.size):
        out.rows[j], out.signs[j] = j, -1
    if out.loss == SOFTMAX:
        return _update_softmax(out, labels, count, rate, u)
    for i in range(count):
        out.signs[labels[i]] = 1
    return _update_logistic(out, out.size, rate, u)
