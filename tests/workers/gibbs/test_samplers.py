"""Each sampler compared with the enumerated posterior of a tiny corpus."""

import itertools

import numpy as np
import pytest
from scipy.special import gammaln

from tests.conftest import pack_texts
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.kernels.count_rows import SparseRows, allocate_count_rows
from topicmill.kernels.counters import create_counters
from topicmill.kernels.gibbs import dense as gibbs_dense
from topicmill.kernels.gibbs.rotation import Rotation
from topicmill.kernels.gibbs.step import SliceStep, allocate_step_scratch, count_tokens
from topicmill.kernels.gibbs.transfer import Transfer
from topicmill.kernels.simd import round_up_to_lanes
from topicmill.ps.stores import CountStore
from topicmill.workers.gibbs.samplers import SAMPLERS, ProblemShape
from topicmill.workers.gibbs.slices import make_slices
from topicmill.workers.gibbs.token_block import TokenBlock
from topicmill.workers.spill_store import SpillStore


class Chain:
    """One worker's Markov chain. `foreign_counts` represents the tokens of other workers."""

    def __init__(
        self,
        directory,
        texts,
        sampler,
        alpha,
        beta,
        foreign_counts=0,
        stream_count=1,
        dtype=np.int32,
    ):
        corpus, self.n_topics = PackedCorpus(pack_texts(directory, texts)), len(alpha)
        slices, ranges = make_slices(corpus.word_counts, 1), corpus.split_into_ranges(1)
        self.tokens = tokens = TokenBlock(corpus, ranges, self.n_topics, SpillStore())
        topics = np.random.default_rng(0).integers(len(alpha), size=tokens.size).astype(np.uint16)
        tokens.sort_by_slice(
            topics, np.ones(corpus.n_documents, np.int64), slices, np.zeros(corpus.n_words, bool)
        )
        shape = ProblemShape(self.n_topics, 1, dtype, np.uint16)
        self.sampler = SAMPLERS[sampler](tokens, topics, shape, None)
        self.sampler._streams = gibbs_dense.make_streams(stream_count, self.n_topics, dtype)
        self.alpha, self.beta = np.asarray(alpha), beta
        self.foreign_counts = np.zeros((corpus.n_words, self.n_topics), np.int64) + foreign_counts
        self.doc_indices = np.repeat(
            np.arange(corpus.n_documents), corpus.read_documents(ranges).lengths
        )
        self.keys = slices.get_keys(0)
        self.word_order = slices.words
        row_totals = (corpus.word_counts + self.foreign_counts.sum(axis=1))[self.word_order]
        self.store = CountStore(row_totals, self.n_topics, dtype)
        for key, row in enumerate(self.foreign_counts[self.word_order]):
            (columns,) = row.nonzero()
            rows = SparseRows(
                np.array([0, len(columns)]), columns.astype(np.uint32), row[columns].astype(dtype)
            )
            self.store.add(np.array([key]), rows)
        self.totals = self.foreign_counts.sum(axis=0)
        self.counters, self.scratch = create_counters(2), allocate_step_scratch(len(alpha), dtype)
        no_keys, no_rows = self.keys[:0], self.store.read(self.keys[:0])
        self.transfer = Transfer(1, no_keys, no_keys, no_rows, no_keys, no_keys, no_rows, no_rows)
        self.replicas = allocate_count_rows(self.keys[:0], len(alpha), dtype)
        self.padded_alpha = np.pad(
            np.float32(alpha), (0, round_up_to_lanes(len(alpha), 32) - len(alpha))
        )
        self.run_sweep(0, sample=count_tokens)

    def run_sweep(self, seed, overrelax=False, sample=None):
        (docs, visits, visit_starts), topics = (
            self.tokens.token_order.get(),
            self.tokens.topics.get(),
        )
        self.counters[:, 0], deltas = 0, np.zeros((1, self.n_topics), np.int64)
        step = SliceStep(
            Rotation(1, 1, 1, self.counters, self.totals, deltas), self.transfer, self.store.rows,
            self.replicas, self.n_topics, self.padded_alpha,
            *np.float32([self.beta, self.beta * len(self.keys)]),
            overrelax, 0, np.uint64(seed), visit_starts, visits, len(topics), docs, topics,
            *self.scratch,
        )  # fmt: skip
        (sample or self.sampler.sample)(step)
        self.totals += deltas[0]
        return self.tokens.get_topics_by_document()

    def count_assignments(self, topics):
        n_wt = self.foreign_counts.copy()
        n_dt = np.zeros((self.doc_indices.max() + 1, self.n_topics), np.int64)
        np.add.at(n_wt, (self.tokens.words.get(), topics), 1)
        np.add.at(n_dt, (self.doc_indices, topics), 1)
        return n_wt, n_dt

    def compute_log_joint(self, topics):
        n_wt, n_dt = self.count_assignments(topics)
        totals = gammaln(n_wt.sum(axis=0) + self.beta * len(n_wt)).sum()
        return gammaln(n_wt + self.beta).sum() - totals + gammaln(n_dt + self.alpha).sum()

    def measure_posterior_distance(self, sweep_count, overrelax=False):
        """Return the total variation distance between the empirical and the exact posterior."""
        shape = (self.n_topics,) * len(self.doc_indices)
        log_joints = np.array(
            [self.compute_log_joint(z) for z in itertools.product(*map(range, shape))]
        )
        exact = np.exp(log_joints - log_joints.max())
        seeds = np.random.default_rng(1).integers(2**63, size=sweep_count)
        states = np.array([self.run_sweep(seed, overrelax).copy() for seed in seeds])
        frequencies = np.bincount(np.ravel_multi_index(states.T, shape), minlength=len(exact))
        return np.abs(frequencies / sweep_count - exact / exact.sum()).sum() / 2


def to_dense(rows, width):
    out = np.zeros((len(rows.starts) - 1, width), np.int64)
    out[np.repeat(np.arange(len(out)), np.diff(rows.starts)), rows.columns] = rows.values
    return out


SAMPLER_CONFIGS = [("dense", 1), ("dense", 3), ("sparse", 1), ("mh", 1)]
TINY_TEXTS = ["a a b", "b c", "c"]


@pytest.mark.parametrize(("sampler", "stream_count"), SAMPLER_CONFIGS)
@pytest.mark.parametrize("foreign_counts", [0, [[2, 0], [1, 3], [0, 0]]])
def test_samples_the_enumerated_posterior(tmp_path, sampler, stream_count, foreign_counts):
    chain = Chain(tmp_path, TINY_TEXTS, sampler, [0.3, 0.7], 0.4, foreign_counts, stream_count)
    assert chain.measure_posterior_distance(60_000) < 0.02


@pytest.mark.parametrize("stream_count", [1, 3])
def test_over_relaxed_dense_sampling_keeps_the_posterior(tmp_path, stream_count):
    chain = Chain(
        tmp_path, ["a a", "b", "c"], "dense", [0.3, 0.7, 0.5], 0.4, stream_count=stream_count
    )
    assert chain.measure_posterior_distance(60_000, overrelax=True) < 0.025


@pytest.mark.parametrize("sampler", ["dense", "sparse", "mh"])
@pytest.mark.parametrize(("overrelax", "count"), [(False, 3), (True, 3), (False, 100)])
def test_a_single_token_follows_its_conditional_in_a_deep_sum_tree(
    tmp_path, sampler, overrelax, count
):
    """The word has a hash row with the small `count`, and a dense row with the large one."""
    rng = np.random.default_rng(2)
    alpha, foreign_counts = np.full(1100, 1e-4), np.zeros((1, 1100), np.int64)
    likely_topics = [0, 7, 8, 31, 32, 500, 1023, 1024, 1099]
    alpha[likely_topics], foreign_counts[0, likely_topics[::2]] = (
        rng.uniform(0.5, 2, len(likely_topics)),
        count,
    )
    chain = Chain(tmp_path, ["a"], sampler, alpha, 0.01, foreign_counts)
    assert chain.measure_posterior_distance(20_000, overrelax) < 0.04


@pytest.mark.parametrize(("sampler", "stream_count"), [("dense", 8), ("sparse", 1), ("mh", 1)])
@pytest.mark.parametrize(
    ("topics", "alpha", "beta", "foreign_counts", "dtype"),
    [
        (1, 0.1, 0.01, 0, np.int32),
        (37, 0.1, 0.01, 0, np.int32),
        (37, 1e-12, 1e-12, 0, np.int32),
        (70, 0.1, 0.01, 0, np.int32),
        (37, 1e6, 1e6, 0, np.int32),
        (3, 0.1, 0.01, 2**32, np.int64),
    ],
)
def test_counts_match_the_assignments(
    tmp_path, sampler, stream_count, topics, alpha, beta, foreign_counts, dtype
):
    rng = np.random.default_rng(3)
    texts = [" ".join(map(str, rng.zipf(1.5, size) % 50)) for size in rng.integers(1, 90, 40)]
    chain = Chain(
        tmp_path, texts, sampler, [alpha] * topics, beta, foreign_counts, stream_count, dtype
    )
    for seed in rng.integers(2**63, size=20):
        assignments = chain.run_sweep(seed, overrelax=bool(seed % 2))
    n_wt, n_dt = chain.count_assignments(assignments)
    assert np.array_equal(to_dense(chain.store.read(chain.keys), topics), n_wt[chain.word_order])
    assert np.array_equal(to_dense(next(chain.sampler.iterate_document_counts())[1], topics), n_dt)
    assert np.array_equal(chain.totals, n_wt.sum(axis=0))
