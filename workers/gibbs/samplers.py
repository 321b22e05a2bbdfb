"""The three Gibbs samplers, each with its representation of n_dt, and the default selection."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.kernels import count_rows
from topicmill.kernels.count_rows import CountRows, SparseRows
from topicmill.kernels.gibbs import dense as gibbs_dense
from topicmill.kernels.gibbs import metropolis as gibbs_mh
from topicmill.kernels.gibbs import sparse as gibbs_sparse
from topicmill.kernels.gibbs import topic_lists
from topicmill.kernels.gibbs.step import SliceStep
from topicmill.kernels.gibbs.word_weights import make_word_weights
from topicmill.kernels.ragged import split_by_size
from topicmill.kernels.simd import allocate_aligned_zeros, round_up_to_lanes
from topicmill.workers.base import KeyedRaggedArray
from topicmill.workers.gibbs.token_block import TokenBlock

MAX_CHUNK_ENTRIES = 1 << 19
TopicOrder = KeyedRaggedArray | None


@dataclass(frozen=True)
class ProblemShape:
    """The sizes and dtypes of the complete job."""

    n_topics: int
    n_tokens: int
    count_dtype: type
    topic_dtype: type  # also the dtype of n_dt, whose counts are interleaved with topic ids


class Sampler(ABC):
    """The document-topic counts and the scratch buffers of one block."""

    min_units = 2  # per partition, so that the threads' steps take about equally long

    def __init__(
        self, tokens: TokenBlock, topics: np.ndarray, shape: ProblemShape, order: TopicOrder
    ) -> None:
        """`topics` is in document order. `order` is the saved output of `iterate_topic_order`."""
        starts = tokens.doc_starts.get()
        sizes, self._shape = np.minimum(np.diff(starts), shape.n_topics), shape
        # Ranges of documents, each with an upper bound on its entries of n_dt.
        self._chunks = [
            (chunk, sizes[chunk.start : chunk.stop].sum())
            for chunk in split_by_size(sizes, MAX_CHUNK_ENTRIES)
        ]

    @staticmethod
    @abstractmethod
    def compute_cell_counts(lengths: np.ndarray, n_topics: int) -> np.ndarray:
        """Return the size of n_dt for a document of each length, in cells of `topic_dtype`."""

    @abstractmethod
    def sample(self, step: SliceStep) -> None: ...

    @abstractmethod
    def _read_counts(self, doc_indices: np.ndarray, out: SparseRows) -> None: ...

    def iterate_document_counts(self) -> Iterator[tuple[np.ndarray, SparseRows]]:
        """Yield chunks of block-local document indices with their rows of n_dt."""
        for chunk, capacity in self._chunks:
            doc_indices = np.arange(chunk.start, chunk.stop)
            out = count_rows.allocate_sparse_rows(len(doc_indices), capacity, np.int32)
            self._read_counts(doc_indices, out)
            yield doc_indices, count_rows.trim_rows(out)

    def iterate_topic_order(self, document_ids: np.ndarray) -> Iterator[KeyedRaggedArray]:
        """Yield the state that affects sampling and cannot be rebuilt from the assignments."""
        return iter(())


class DenseSampler(Sampler):
    min_units = gibbs_dense.STREAM_COUNT

    def __init__(
        self, tokens: TokenBlock, topics: np.ndarray, shape: ProblemShape, order: TopicOrder
    ) -> None:
        super().__init__(tokens, topics, shape, order)
        width, doc_count = round_up_to_lanes(shape.n_topics), self._chunks[-1][0].stop
        cells = allocate_aligned_zeros((doc_count + 1) * width, shape.topic_dtype)
        self._n_dt = CountRows(np.arange(doc_count + 1) * width, cells, width)
        count_rows.count_columns(self._n_dt, tokens.doc_starts.get(), topics, shape.n_topics)
        # A joint proposal for s tokens is rejected with probability about s² / (2 n_tokens).
        stream_count = min(1 + math.isqrt(shape.n_tokens) // 16, gibbs_dense.STREAM_COUNT)
        self._streams = gibbs_dense.make_streams(stream_count, shape.n_topics, shape.count_dtype)

    @staticmethod
    def compute_cell_counts(lengths: np.ndarray, n_topics: int) -> np.ndarray:
        return np.full_like(lengths, round_up_to_lanes(n_topics))

    def sample(self, step: SliceStep) -> None:
        gibbs_dense.sample_dense(step, self._streams, self._n_dt.cells)

    def _read_counts(self, doc_indices: np.ndarray, out: SparseRows) -> None:
        count_rows.read_rows(self._n_dt, doc_indices, out)


class SparseSampler(Sampler):
    def __init__(
        self, tokens: TokenBlock, topics: np.ndarray, shape: ProblemShape, order: TopicOrder
    ) -> None:
        super().__init__(tokens, topics, shape, order)
        starts, n_topics = tokens.doc_starts.get(), shape.n_topics
        self._lists = topic_lists.allocate_topic_lists(np.diff(starts), n_topics, shape.topic_dtype)
        if order:
            topic_lists.count_into_lists(self._lists, order.starts, order.fields[0], 0)
        topic_lists.count_into_lists(self._lists, starts, topics, 1)
        self._word_weights = make_word_weights(n_topics, shape.count_dtype, tokens.size)

    @staticmethod
    def compute_cell_counts(lengths: np.ndarray, n_topics: int) -> np.ndarray:
        return topic_lists.compute_list_cell_counts(lengths, n_topics) + lengths

    def sample(self, step: SliceStep) -> None:
        gibbs_sparse.sample_sparse(step, self._word_weights, self._lists)

    def _read_counts(self, doc_indices: np.ndarray, out: SparseRows) -> None:
        topic_lists.read_lists(self._lists, doc_indices, out)

    def iterate_topic_order(self, document_ids: np.ndarray) -> Iterator[KeyedRaggedArray]:
        for doc_indices, lists in self.iterate_document_counts():
            topics: np.ndarray = lists.columns.astype(self._shape.topic_dtype)
            yield KeyedRaggedArray(document_ids[doc_indices], lists.starts, (topics,))


class MhSampler(Sampler):
    """Metropolis-Hastings. It retains `token_indices`, so the block must not be sorted again."""

    def __init__(
        self, tokens: TokenBlock, topics: np.ndarray, shape: ProblemShape, order: TopicOrder
    ) -> None:
        super().__init__(tokens, topics, shape, order)
        starts, n_topics = tokens.doc_starts.get(), shape.n_topics
        n_dt = count_rows.allocate_count_rows(np.diff(starts), n_topics, shape.topic_dtype)
        count_rows.count_columns(n_dt, starts, topics, n_topics)
        self._proposals = gibbs_mh.Proposals(
            starts,
            topics,
            tokens.token_indices.get(),
            n_dt,
            counts=np.zeros(n_topics, shape.count_dtype),
            remote=gibbs_mh.allocate_alias_table(n_topics),
            prior=gibbs_mh.allocate_alias_table(n_topics),
            stack=np.zeros(n_topics, np.uint32),
        )

    @staticmethod
    def compute_cell_counts(lengths: np.ndarray, n_topics: int) -> np.ndarray:
        return count_rows.compute_row_cell_counts(lengths, n_topics) + 3 * lengths

    def sample(self, step: SliceStep) -> None:
        gibbs_mh.sample_mh(step, self._proposals)

    def _read_counts(self, doc_indices: np.ndarray, out: SparseRows) -> None:
        count_rows.read_rows(self._proposals.n_dt, doc_indices, out)


SAMPLERS: dict[str, type[DenseSampler | SparseSampler | MhSampler]] = {
    "dense": DenseSampler,
    "sparse": SparseSampler,
    "mh": MhSampler,
}


def choose_sampler(
    corpus: PackedCorpus, n_topics: int, max_unit_fraction: float, allow_mh: bool
) -> str:
    """Return the sampler with the lowest cost, in nanoseconds per token as measured on AVX2.

    `max_unit_fraction` is the largest unit of work's fraction of its partition's tokens.
    """
    # The other dense streams are idle while one samples a word with more tokens than they have.
    imbalance = max(1, gibbs_dense.STREAM_COUNT * max_unit_fraction)
    cell_count = corpus.n_documents * round_up_to_lanes(n_topics)
    is_dense_feasible = cell_count <= max(16 * corpus.n_tokens, 1 << 26)
    list_length = topic_lists.estimate_list_length(*corpus.length_histogram, n_topics)
    costs = {
        "dense": 30 + 0.17 * n_topics * imbalance if is_dense_feasible else math.inf,
        "sparse": 75 + 0.35 * list_length,
        "mh": 4 * 200 if allow_mh else math.inf,  # it needs about four times the passes
    }
    return min(costs, key=costs.__getitem__)
