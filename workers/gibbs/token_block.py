"""A block of a thread's documents, with its tokens sorted in sampling order."""

from typing import NamedTuple

import numpy as np

from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.kernels.gibbs.step import list_visits
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.tokens import count_words, permute_topics, sort_by_word
from topicmill.workers.gibbs.slices import Slices
from topicmill.workers.spill_store import Slot, SpillStore

_PREFETCH_PADDING = 8  # samplers read this many entries of `doc_indices` past the last token


class TokenOrder(NamedTuple):
    """Tokens sorted by table key and document."""

    doc_indices: np.ndarray  # of each token, local to the block
    visits: np.ndarray  # see `SliceStep`
    visit_starts: np.ndarray  # each partition's first visit, slice by slice


class TokenBlock:
    """All large arrays are in spillable slots. A pass needs only `token_order` and `topics`."""

    def __init__(
        self, corpus: PackedCorpus, ranges: list[range], n_topics: int, spill_store: SpillStore
    ):
        self._ranges, self._n_topics = ranges, n_topics
        documents = corpus.read_documents(ranges)
        self.doc_starts: Slot[np.ndarray] = spill_store.create_slot()
        self.words: Slot[np.ndarray] = spill_store.create_slot()
        # The index in document order of each sorted token.
        self.token_indices: Slot[np.ndarray] = spill_store.create_slot()
        self.token_order: Slot[TokenOrder] = spill_store.create_slot()
        self.topics: Slot[np.ndarray] = spill_store.create_slot()  # of the sorted tokens
        self.doc_starts.put(documents.starts)
        self.words.put(documents.words)
        self.size = len(documents.words)

    def get_document_ids(self) -> np.ndarray:
        return np.concatenate([np.arange(span.start, span.stop) for span in self._ranges])

    def create_unassigned_topics(self, dtype: type | np.dtype) -> np.ndarray:
        """Return an array of `n_topics`, the value that marks an unassigned token."""
        return np.full(self.size, self._n_topics, dtype)

    def get_topics_by_document(self) -> np.ndarray:
        """Return the topic of each token, in document order."""
        topics = self.topics.get()
        document_topics = self.create_unassigned_topics(topics.dtype)
        permute_topics(document_topics, self.token_indices.get(), topics, True)
        return document_topics

    def sort_by_slice(
        self, document_topics: np.ndarray, strides: np.ndarray, slices: Slices, is_used: np.ndarray
    ) -> None:
        """Sort every `strides[d]`-th token of document d. All other tokens must be unassigned.

        Sets the flags of `is_used` for the table keys of the sorted tokens.
        """
        for slot in self.token_indices, self.token_order, self.topics:
            slot.clear()
        doc_starts, words = self.doc_starts.get(), self.words.get()
        counts = np.zeros(len(slices.words), np.int64)
        count_words(doc_starts, words, strides, counts)
        starts = compute_offsets(counts[slices.words])
        doc_indices = np.zeros(starts[-1] + _PREFETCH_PADDING, np.uint32)
        token_indices = np.empty(starts[-1], np.uint32 if self.size < 2**32 else np.int64)
        sort_by_word(doc_starts, words, strides, starts[slices.keys], doc_indices, token_indices)
        del words
        topics = np.empty(starts[-1], document_topics.dtype)
        permute_topics(document_topics, token_indices, topics, False)

        visits = np.empty((min(len(slices.units), len(topics)), 3), np.int64)
        visit_starts = np.empty_like(slices.unit_starts)
        list_visits(slices.units, slices.unit_starts, starts, visits, visit_starts, is_used)
        self.token_order.put(TokenOrder(doc_indices, visits[: visit_starts[-1]], visit_starts))
        self.token_indices.put(token_indices)
        self.topics.put(topics)
