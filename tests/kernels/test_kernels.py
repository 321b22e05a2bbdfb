"""Tests of the small kernels against NumPy and SciPy reference implementations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import njit
from scipy import sparse
from scipy.special import digamma, gammaln

from topicmill.kernels.count_rows import (
    SparseRows,
    allocate_sparse_rows,
    compute_row_cell_counts,
    sum_rows,
    trim_rows,
)
from topicmill.kernels.draws import pick_item
from topicmill.kernels.gibbs.likelihood import sum_count_terms, sum_total_terms
from topicmill.kernels.jit import as_pointer
from topicmill.kernels.simd import load
from topicmill.kernels.text.tokens import assign_random_topics
from topicmill.ps.stores import CountStore

KEYS = np.zeros(1, np.int64)


def to_sparse_rows(matrix, dtype=np.int32):
    csr = sparse.csr_array(np.atleast_2d(matrix))
    return SparseRows(
        csr.indptr.astype(np.int64), csr.indices.astype(np.uint32), csr.data.astype(dtype)
    )


def to_dense(rows, width):
    shape = len(rows.starts) - 1, width
    return sparse.csr_array((rows.values, rows.columns, rows.starts), shape=shape).toarray()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(1, 40), st.sampled_from([3, 200, 70_000]), st.integers(0, 2**32))
def test_row_layout_is_independent_of_update_order(total, width, seed):
    rng = np.random.default_rng(seed)
    updated, counts = CountStore(np.array([total]), width, np.int32), np.zeros(width, int)
    columns = rng.integers(width, size=2 * total)
    for _ in range(8):
        new_counts = np.bincount(rng.choice(columns, total), minlength=width)
        updated.add(KEYS, to_sparse_rows(new_counts - counts))
        counts = new_counts
    rebuilt = CountStore(np.array([total]), width, np.int32)
    rebuilt.add(KEYS, to_sparse_rows(counts))
    assert np.array_equal(to_dense(updated.read(KEYS), width)[0], counts)
    assert np.array_equal(updated.read(KEYS).columns, rebuilt.read(KEYS).columns)


def test_rare_words_use_hash_rows_and_frequent_words_use_dense_rows():
    assert compute_row_cell_counts(np.array([0, 1, 10, 10**7]), 10**6).tolist() == [2, 4, 32, 10**6]


def test_sum_rows():
    a, b = np.random.default_rng(0).poisson(0.3, (2, 20, 30))
    out = allocate_sparse_rows(20, 600, np.int64)
    sum_rows(to_sparse_rows(a, np.int64), to_sparse_rows(b), np.zeros(30, np.int64), out)
    assert np.array_equal(to_dense(trim_rows(out), 30), a + b)
    assert out.starts[-1] == np.count_nonzero(a + b)


@pytest.mark.parametrize("scale", [1e-12, 0.01, 1, 1e6])
def test_likelihood_terms_match_scipy(scale):
    rng = np.random.default_rng(0)
    counts = rng.zipf(1.4, (300, 7)) % 10**6 - 1
    priors = scale * rng.uniform(1, 2, 7)
    column_sums = np.zeros((7, 2))
    counts = np.maximum(counts, 0)
    log_sum = sum_count_terms(to_sparse_rows(counts), priors, column_sums)
    assert log_sum == pytest.approx((gammaln(counts + priors) - gammaln(priors)).sum(), rel=1e-7)
    expected = priors * (digamma(counts + priors) - digamma(priors)).sum(axis=0)
    assert column_sums[:, 1] == pytest.approx(expected, rel=1e-6)
    assert np.array_equal(column_sums[:, 0], counts.sum(axis=0))
    totals, frequencies, a = *np.unique(counts, return_counts=True), priors[0]
    expected = gammaln(counts + a) - gammaln(a), a * (digamma(counts + a) - digamma(a))
    assert sum_total_terms(totals, frequencies, a) == pytest.approx(
        list(map(np.sum, expected)), rel=1e-6
    )


@njit
def _pick_item(cumulative, size, target):
    lane_totals = load(as_pointer(cumulative), len(cumulative) - 8)
    return pick_item(as_pointer(cumulative), 0, 8, size, lane_totals, target)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 100])
def test_pick_item_matches_weights_and_clamps_out_of_range_targets(size):
    weights = np.zeros(-(-size // 8) * 8, np.float32)
    weights[:size] = np.random.default_rng(size).integers(1, 5, size)
    cumulative, total = weights.reshape(-1, 8).cumsum(axis=0).ravel(), weights.sum()
    items = [_pick_item(cumulative, size, np.float32(x)) for x in range(int(total))]
    assert np.array_equal(np.bincount(items), weights[:size])
    for target in -1e-9, np.nextafter(total, 0), total, 2 * total, np.nan:
        assert 0 <= _pick_item(cumulative, size, np.float32(target)) < size


def test_sparse_initialization_uses_the_same_candidate_topics_in_every_worker():
    words = np.repeat(np.arange(2, dtype=np.uint32), 500)
    candidate_counts = np.array([3.0, 2.0**52])
    topics = np.zeros((2, 1000), np.uint32)
    for worker in range(2):
        seeds = np.array([5, worker], np.uint64)
        starts, strides = np.array([0, 1000]), np.array([1])
        assign_random_topics(starts, words, strides, candidate_counts, 10**6, seeds, topics[worker])
    assert len(np.unique(topics[:, :500])) == 3
    assert len(np.unique(topics[:, 500:])) > 990
