"""Stochastic gradient descent for the classifier. The conventions of sgd.py apply."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from topicmill.kernels.draws import draw_bits, draw_uniform32
from topicmill.kernels.fasttext.layers import Layer, get_slot, mark_row_list
from topicmill.kernels.fasttext.losses import (
    OutputLayer,
    mark_non_targets,
    mark_target,
    update_for_labels,
)
from topicmill.kernels.fasttext.ngrams import RowLists
from topicmill.kernels.fasttext.sgd import LearningRateRange, interpolate_learning_rate
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer, prevent_unrolling
from topicmill.kernels.simd import LANES, add, load, store, subtract
from topicmill.kernels.vectors import add_rows, add_scaled_row, clear_row, dot


class StepScaling(NamedTuple):
    """Per-row and per-document scaling of updates. Empty arrays select fastText's plain SGD."""

    row_scales: np.ndarray  # float32 (n_rows,): each input row's relative learning rate
    occurrences: np.ndarray  # float32 (n_slots,): scratch, all zeros between documents
    output_scale: float  # factor on the learning rate of the output layer


class LabelledBatch(NamedTuple):
    """The documents of one kernel call."""

    doc_rows: RowLists  # each document's input rows
    labels: RowLists  # each document's labels; those of `docs` have at least one
    docs: np.ndarray  # int64 (n_selected,)
    seed: np.uint64
    slots: np.ndarray  # int32: scratch, with capacity for all input rows of `docs`


@inline
def _compute_step_gain(scaling: Any, rows: Any, slots: Any, count: int) -> Any:
    """Return the change of the rows' sum per unit step: Σ row_scale · r² for r occurrences."""
    gain = float32(0)
    for i in range(count):
        square_increment = float32(2) * scaling.occurrences[slots[i]] + float32(1)
        gain += scaling.row_scales[rows[i]] * square_increment
        scaling.occurrences[slots[i]] += float32(1)
    for i in range(count):
        scaling.occurrences[slots[i]] = 0
    return gain


class ThreadLocalRows(NamedTuple):
    """One thread's copies of frequent input rows, which avoid cache-line contention."""

    first_row: int  # copy i is input row first_row + i
    originals: np.ndarray  # integer (n_copies,): the shared row of each copy
    bases: np.ndarray  # float32 (n_copies, width): each copy's value at its last merge
    steps: np.ndarray  # int32 (n_copies,): each copy's updates since its last merge
    merge_interval: int  # in updates of a copy


@inline
def _merge_local_row(inputs: Any, width: int, copies: Any, i: int) -> None:
    """Add the change of copy `i` to its shared row, and reset the copy and its base to the sum."""
    copy = offset_pointer(inputs, (copies.first_row + i) * width)
    base = offset_pointer(copies.bases, i * width)
    original, copies.steps[i] = offset_pointer(inputs, copies.originals[i] * width), 0
    for k in range(0, width, LANES):
        prevent_unrolling()
        merged = add(load(original, k), subtract(load(copy, k), load(base, k)))
        store(original, k, merged)
        store(copy, k, merged)
        store(base, k, merged)


@kernel
def flush_thread_local_rows(inputs: np.ndarray, copies: ThreadLocalRows) -> None:
    """Merge every copy into its shared row. Mutates `inputs`, `copies.bases` and `copies.steps`.

    inputs: float32 (n_rows, width).
    """
    for i in range(len(copies.steps)):
        _merge_local_row(as_pointer(inputs), inputs.shape[1], as_pointer(copies), i)


@inline
def _mark_output_rows(outputs: OutputLayer, batch: LabelledBatch) -> None:
    """Mark the output rows that training on `batch` will use."""
    out, labels, target_count = as_pointer(outputs), as_pointer(batch.labels), 0
    for d in batch.docs:
        for i in range(labels.starts[d], labels.starts[d + 1]):
            mark_target(out, labels.rows[i])
            target_count += 1
    mark_non_targets(out, target_count)


@kernel
def mark_classifier_rows(inputs: Layer, outputs: OutputLayer, batch: LabelledBatch) -> None:
    """Mark the rows that training on `batch` will use. Mutates the marks of both layers."""
    _mark_output_rows(outputs, batch)
    for d in batch.docs:
        mark_row_list(as_pointer(inputs.marks), as_pointer(batch.doc_rows), d)


@inline
def _list_slots(layer: Any, batch: LabelledBatch) -> int:
    """List the input rows' slots in training order, for prefetching, and return their count."""
    lists, size = as_pointer(batch.doc_rows), 0
    for d in batch.docs:
        rows, count = (
            offset_pointer(lists.rows, lists.starts[d]),
            lists.starts[d + 1] - lists.starts[d],
        )
        slots = offset_pointer(as_pointer(batch.slots), size)
        for i in range(count):
            slots[i] = get_slot(layer.slots, rows[i])
        size += count
    return size


@kernel
def train_classifier(
    inputs: Layer,
    outputs: OutputLayer,
    batch: LabelledBatch,
    rates: LearningRateRange,
    scaling: StepScaling,
    copies: ThreadLocalRows,
) -> tuple[float, int]:
    """Take one SGD step per document. Return the sum of the losses and the document count.

    fastText's step changes the scores of a longer document less. A scaled step changes them by the
    learning rate times the error for every document.

    Mutates both layers, `batch.slots`, `scaling.occurrences`, `copies.bases` and `copies.steps`.
    """
    layer, out, scales = as_pointer(inputs), as_pointer(outputs), as_pointer(scaling)
    lists, labels, docs = as_pointer(batch.doc_rows), as_pointer(batch.labels), batch.docs
    cells, width, loss = layer.weights, outputs.width, 0.0
    is_scaled, has_marks = len(scaling.row_scales) > 0, len(inputs.marks) > 0
    if has_marks:
        _mark_output_rows(outputs, batch)
    end, limit = 0, _list_slots(layer, batch) - 1
    for d in range(len(docs)):
        count = lists.starts[docs[d] + 1] - lists.starts[docs[d]]
        start, end = end, end + count
        weight = float32(1) / float32(count)
        rate = interpolate_learning_rate(rates, d, len(docs))
        clear_row(out.hidden, width)
        clear_row(out.grad, width)
        add_rows(out.hidden, weight, cells, width, as_pointer(batch.slots), start, end, limit)
        damping = float32(
            scales.output_scale / (1 + dot(out.hidden, out.hidden, width)) if is_scaled else 1
        )
        label_start, label_end = labels.starts[docs[d]], labels.starts[docs[d] + 1]
        doc_labels = offset_pointer(labels.rows, label_start)
        u = draw_uniform32(draw_bits(batch.seed, d))
        loss += update_for_labels(out, doc_labels, label_end - label_start, rate * damping, u)
        if dot(out.grad, out.grad, width) == 0:
            continue
        if has_marks:
            mark_row_list(layer.marks, lists, docs[d])
        rows = offset_pointer(lists.rows, lists.starts[docs[d]])
        slots = offset_pointer(as_pointer(batch.slots), start)
        if is_scaled:
            gain = _compute_step_gain(scales, rows, slots, count)
            weight = float32(1) / (damping * weight * gain)
        for i in range(count):
            factor = weight * scales.row_scales[rows[i]] if is_scaled else weight
            add_scaled_row(offset_pointer(cells, slots[i] * width), factor, out.grad, width)
            copy_index = slots[i] - copies.first_row
            if copy_index >= 0:
                copies.steps[copy_index] += 1
                if copies.steps[copy_index] == copies.merge_interval:
                    _merge_local_row(cells, width, as_pointer(copies), copy_index)
    return loss, len(docs)
