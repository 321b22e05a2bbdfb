"""Stochastic gradient descent for skip-gram and CBOW.

Threads update shared weights without locks (Hogwild). The learning rate decays linearly from
`rates[0]` to `rates[1]`. Each training kernel returns the sum and the number of its losses. If the
layers have marks, it also marks every row that it may change.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64, uint64

from topicmill.kernels.draws import draw_bits, draw_uniform32
from topicmill.kernels.fasttext.layers import Layer, get_row, mark_row_list
from topicmill.kernels.fasttext.losses import (
    NEGATIVE_SAMPLING,
    NO_SAMPLING,
    OutputLayer,
    mark_non_targets,
    mark_target,
    update_for_target,
)
from topicmill.kernels.fasttext.ngrams import RowLists
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer
from topicmill.kernels.vectors import add_scaled_row, clear_row, combine_rows, prefetch_row

LearningRateRange = tuple[float, float]


class Windows(NamedTuple):
    """Tokens and the sizes of their context windows."""

    words: np.ndarray  # int32 (n_tokens,)
    n_left: np.ndarray  # int32 (n_tokens,): context tokens on the left
    n_right: np.ndarray  # int32 (n_tokens,): context tokens on the right


class TextBatch(NamedTuple):
    """The documents of one kernel call, and the parameters of their random windows."""

    starts: np.ndarray  # int64 (n_documents + 1,): token offsets
    words: np.ndarray  # uint32 (n_tokens,)
    docs: np.ndarray  # int64 (n_selected,)
    keep_probabilities: np.ndarray  # float32 (n_words,)
    radius: int
    seed: np.uint64
    windows: Windows  # scratch, with capacity for all tokens of `docs`, plus one


@inline
def _draw_windows(batch: TextBatch) -> int:
    """Subsample tokens, draw a window size in [1, radius] for each, and return their count."""
    text, windows, size = as_pointer(batch), as_pointer(batch.windows), 0
    for d in batch.docs:
        start = size
        for i in range(text.starts[d], text.starts[d + 1]):
            bits = draw_bits(text.seed, i)
            windows.words[size] = text.words[i]
            windows.n_right[size] = 1 + int64(bits & uint64(0xFFFFFF)) * text.radius // 2**24
            size += draw_uniform32(bits) < text.keep_probabilities[text.words[i]]
        for i in range(start, size):
            windows.n_left[i] = min(int64(windows.n_right[i]), i - start)
            windows.n_right[i] = min(int64(windows.n_right[i]), size - 1 - i)
    return size


@inline
def _prepare_batch(
    inputs: Layer, word_rows: RowLists, outputs: OutputLayer, batch: TextBatch, is_cbow: bool
) -> int:
    """Draw the windows, mark their rows if the layers have marks, and return the token count."""
    size = _draw_windows(batch)
    if len(inputs.marks):
        tokens, out, target_count = as_pointer(batch.windows), as_pointer(outputs), 0
        for i in range(size):
            mark_row_list(as_pointer(inputs.marks), as_pointer(word_rows), tokens.words[i])
            mark_target(out, tokens.words[i])
            context_size = tokens.n_left[i] + tokens.n_right[i]
            target_count += min(context_size, 1) if is_cbow else context_size
        mark_non_targets(out, target_count)
    return size


@kernel
def mark_embedding_rows(
    inputs: Layer, word_rows: RowLists, outputs: OutputLayer, batch: TextBatch, is_cbow: bool
) -> int:
    """Mark the rows that training on `batch` will use, and return the number of its windows.

    Mutates the marks of both layers, and `batch.windows`.
    """
    return _prepare_batch(inputs, word_rows, outputs, batch, is_cbow)


@inline
def interpolate_learning_rate(rates: LearningRateRange, index: int, count: int) -> Any:
    """Return the learning rate for item `index` of `count`."""
    return float32(rates[0] + (rates[1] - rates[0]) * index / count)


@inline
def _sum_word_rows(
    inputs: Any, width: int, lists: Any, word: int, factor: Any, target: Any
) -> None:
    """Set `target` to `factor` times the sum of the input rows of `word`."""
    clear_row(target, width)
    for i in range(lists.starts[word], lists.starts[word + 1]):
        add_scaled_row(target, factor, get_row(inputs, lists.rows[i]), width)


@inline
def _update_word_rows(
    inputs: Any, width: int, lists: Any, word: int, factor: Any, step: Any
) -> None:
    """Add `factor * step` to every input row of `word`."""
    for i in range(lists.starts[word], lists.starts[word + 1]):
        add_scaled_row(get_row(inputs, lists.rows[i]), factor, step, width)


@inline
def _prefetch_word_rows(inputs: Any, width: int, lists: Any, word: int) -> None:
    """Prefetch the input rows of `word`."""
    for i in range(lists.starts[word], lists.starts[word + 1]):
        prefetch_row(get_row(inputs, lists.rows[i]), width)


@inline
def _get_row_count(lists: Any, word: int) -> Any:
    """Return the number of input rows of `word`, as float32."""
    return float32(lists.starts[word + 1] - lists.starts[word])


@inline
def _prefetch_target(out: Any, word: int) -> None:
    """Prefetch the output row of `word` if the loss is negative sampling."""
    if out.loss == NEGATIVE_SAMPLING:
        prefetch_row(get_row(out, word), out.width)


@kernel
def train_skipgram(
    inputs: Layer,
    word_rows: RowLists,
    outputs: OutputLayer,
    batch: TextBatch,
    rates: LearningRateRange,
    scratch: np.ndarray,
) -> tuple[float, int]:
    """Train skip-gram on `batch`. Mutates both layers, `batch.windows` and `scratch`.

    All rows of a word receive the same update, as does their mean, so they are read and written
    once per window.

    word_rows: each word's input rows.
    scratch: float32, at least `width` elements.
    """
    layer = as_pointer(inputs)
    lists = as_pointer(word_rows)
    out = as_pointer(outputs)
    tokens = as_pointer(batch.windows)
    center = as_pointer(scratch)
    size = _prepare_batch(inputs, word_rows, outputs, batch, False)
    width, loss, loss_count = outputs.width, 0.0, 0
    for i in range(size):
        word, rate = tokens.words[i], interpolate_learning_rate(rates, i, size)
        _sum_word_rows(layer, width, lists, word, float32(1) / _get_row_count(lists, word), center)
        _prefetch_word_rows(layer, width, lists, tokens.words[min(i + 1, size - 1)])
        _prefetch_target(out, tokens.words[min(i + 6, size - 1)])
        clear_row(out.grad, width)
        for j in range(i - tokens.n_left[i], i + tokens.n_right[i] + 1):
            if j != i:
                combine_rows(out.hidden, center, 1, out.grad, width)
                loss += update_for_target(out, tokens.words[j], rate, NO_SAMPLING)
                loss_count += 1
        _update_word_rows(layer, width, lists, word, 1, out.grad)
    return loss, loss_count


@kernel
def train_cbow(
    inputs: Layer,
    word_rows: RowLists,
    outputs: OutputLayer,
    batch: TextBatch,
    rates: LearningRateRange,
    scratch: np.ndarray,
) -> tuple[float, int]:
    """Train CBOW on `batch`. Mutates both layers, `batch.windows` and `scratch`.

    A word's rows are read when it enters the sliding window, and written when it leaves.

    word_rows: each word's input rows.
    scratch: float32 (2 * radius + 1, 2 * width), a ring buffer of each word's row sum and pending
        update.
    """
    layer = as_pointer(inputs)
    lists = as_pointer(word_rows)
    out = as_pointer(outputs)
    tokens = as_pointer(batch.windows)
    ring = as_pointer(scratch)
    size = _prepare_batch(inputs, word_rows, outputs, batch, True)
    width, ring_size, loss, loss_count = outputs.width, len(scratch), 0.0, 0
    radius = batch.radius
    for i in range(-radius, size + radius):
        if i + radius < size:
            total = offset_pointer(ring, (i + radius) % ring_size * 2 * width)
            _sum_word_rows(layer, width, lists, tokens.words[i + radius], 1, total)
            clear_row(offset_pointer(total, width), width)
            _prefetch_word_rows(layer, width, lists, tokens.words[min(i + radius + 1, size - 1)])
            _prefetch_target(out, tokens.words[i + radius])
        if 0 <= i < size and tokens.n_left[i] + tokens.n_right[i]:
            start, end, n_rows = i - tokens.n_left[i], i + tokens.n_right[i] + 1, float32(0)
            for j in range(start, end):
                n_rows += _get_row_count(lists, tokens.words[j]) * float32(j != i)
            clear_row(out.hidden, width)
            clear_row(out.grad, width)
            for j in range(start, end):
                if j != i:
                    row_sum = offset_pointer(ring, j % ring_size * 2 * width)
                    add_scaled_row(out.hidden, float32(1) / n_rows, row_sum, width)
            rate = interpolate_learning_rate(rates, i, size)
            loss += update_for_target(out, tokens.words[i], rate, NO_SAMPLING)
            loss_count += 1
            for j in range(start, end):
                if j != i:
                    total = offset_pointer(ring, j % ring_size * 2 * width)
                    add_scaled_row(total, _get_row_count(lists, tokens.words[j]), out.grad, width)
                    add_scaled_row(offset_pointer(total, width), 1, out.grad, width)
        if i >= radius:
            pending = offset_pointer(ring, (i - radius) % ring_size * 2 * width + width)
            _update_word_rows(layer, width, lists, tokens.words[i - radius], 1, pending)
    return loss, loss_count
