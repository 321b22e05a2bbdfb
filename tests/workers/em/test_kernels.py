"""The kernels that count words and blend rows, against dense NumPy references."""

import numpy as np
import pytest

from topicmill.kernels.em import e_step
from topicmill.kernels.em.m_step import MIN_RELATIVE_COUNT, blend_rows
from topicmill.kernels.em.task_queue import make_task_queue
from topicmill.kernels.em.word_counts import CountOutput, Postings, count_words, invert_tile
from topicmill.kernels.float_rows import FloatRows, compute_row_size, from_dense, to_dense
from topicmill.kernels.ragged import compute_offsets

WIDTH, ROW_COUNT = 104, 70


def pack_rows(dense):
    return from_dense(dense.copy(), compute_row_size(np.count_nonzero(dense, axis=1), WIDTH))


@pytest.fixture
def dense_rows():
    """Empty, sparse and dense rows."""
    rng = np.random.default_rng(0)
    densities = rng.choice([0, 0.05, 0.12, 0.3, 1], (ROW_COUNT, 1))
    values = rng.random((ROW_COUNT, WIDTH), np.float32)
    return values * (rng.random(values.shape) < densities)


def test_word_counts_match_the_reference(dense_rows):
    rng, tile_sources = np.random.default_rng(1), np.array([0, 11, 12, 30])
    n_dw = rng.poisson(0.7, (30, ROW_COUNT)).astype(np.float32)
    documents, words = np.nonzero(n_dw)
    starts, size = compute_offsets(np.count_nonzero(n_dw, axis=1)), len(words)
    bags = e_step.Bags(starts, words.astype(np.uint32), n_dw[documents, words], 0)
    fields = (np.empty(size, dtype) for dtype in (np.uint32, np.uint32, np.float32))
    postings = Postings(starts[tile_sources], tile_sources, *fields)
    for tile in range(3):
        tile_bags = bags._replace(starts=starts[tile_sources[tile] : tile_sources[tile + 1] + 1])
        invert_tile(tile_bags, tile, np.zeros(ROW_COUNT + 1, np.int64), postings)
    thetas, phi = rng.random((30, WIDTH), np.float32), pack_rows(dense_rows)
    output = CountOutput(np.zeros_like(phi.cells), WIDTH, 2.0)
    queue = make_task_queue(np.array([[40, ROW_COUNT], [0, 1], [1, 40]]))
    statistics, fitted = np.zeros((3, e_step.STAT_COUNT)), e_step.Posteriors(0, thetas.ravel())
    count_words(postings, phi, fitted, output, queue, 50, statistics)

    p = thetas.astype(float) @ dense_rows.T
    expected = 2 * dense_rows * (np.divide(n_dw, p, np.zeros_like(p), where=p > 0).T @ thetas)
    assert np.allclose(to_dense(phi, output.cells, 0, ROW_COUNT, WIDTH), expected, rtol=1e-5)
    text_counts, text_p, totals = n_dw[:, :50], p[:, :50], statistics.sum(axis=0)
    log_likelihood = text_counts[text_p > 0] @ np.log(text_p[text_p > 0])
    assert totals[e_step.STAT_LOG_LIKELIHOOD] == pytest.approx(log_likelihood, rel=1e-5)
    assert totals[e_step.STAT_UNEXPLAINED_TOKENS] == text_counts[text_p == 0].sum() > 0


def test_blending_repacks_rows_in_place(dense_rows):
    rows, result = pack_rows(dense_rows), np.zeros(2 * WIDTH)
    old_sizes, rng = np.diff(rows.starts), np.random.default_rng(1)
    new_counts = rng.normal(-1, 0.8, len(rows.cells)).astype(np.float32)
    for start, size in zip(rows.starts, old_sizes, strict=False):
        if size < WIDTH:  # a sparse row has no counts for its padding
            values = slice(start, start + size // 2)
            new_counts[values] *= rows.cells[values] > 0
    expected = (dense_rows + to_dense(rows, new_counts, 0, ROW_COUNT, WIDTH)) / 2
    expected[expected <= MIN_RELATIVE_COUNT * expected.clip(0).sum(axis=1, keepdims=True)] = 0
    scratch = np.zeros((4, WIDTH), np.float32)
    blend_rows(rows, new_counts, 0.5, np.zeros(0, np.float32), False, scratch, result)

    assert np.array_equal(rows.starts, pack_rows(expected).starts)
    has_shrunk = np.diff(rows.starts) < old_sizes
    assert set(old_sizes[has_shrunk] == WIDTH) == {False, True}
    packed = FloatRows(rows.starts, rows.cells[: rows.starts[-1]])
    assert np.allclose(to_dense(packed, packed.cells, 0, ROW_COUNT, WIDTH), expected)
    assert np.allclose(result, np.r_[expected.sum(axis=0), np.count_nonzero(expected, axis=0)])
    assert not to_dense(pack_rows(dense_rows), new_counts, 0, ROW_COUNT, WIDTH).any()
