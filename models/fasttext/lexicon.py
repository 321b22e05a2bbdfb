"""The mapping from words and documents to input rows: word rows and hashed n-gram rows."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from topicmill.corpus.tokens import Documents
from topicmill.corpus.vocabulary import StringIndex
from topicmill.kernels.fasttext import ngrams
from topicmill.kernels.fasttext.ngrams import NgramHashing, RowLists
from topicmill.kernels.text.strings import Strings

END_OF_SENTENCE = Strings.from_iterable([ngrams.END_OF_SENTENCE])
EMPTY_ROW_LISTS = RowLists(np.zeros(1, np.int64), np.zeros(0, np.int32))


class WordFeatures(NamedTuple):
    """The input rows and the hash of each distinct word, followed by those of END_OF_SENTENCE."""

    row_lists: RowLists
    hashes: np.ndarray


@dataclass(frozen=True, eq=False)
class Lexicon:
    words: Strings  # word i has row i
    hashing: NgramHashing

    @cached_property
    def _word_index(self) -> StringIndex:
        return StringIndex(self.words)  # a file may contain duplicate words

    def get_word_ids(self, words: Strings) -> np.ndarray:
        """Return the row of each word, or -1 for an out-of-vocabulary word."""
        return self._word_index.find(words)

    def list_word_rows(self, words: Strings) -> RowLists:
        hashing = self.hashing
        ngram_length_count = min(max(hashing.maxn - hashing.minn + 1, 0), 8) * bool(hashing.maxn)
        fill = partial(ngrams.list_word_rows, words, self.get_word_ids(words), hashing)
        capacity = words.size + ngram_length_count * (len(words.utf8) + words.size)
        return ngrams.collect_row_lists(fill, words.size, capacity)

    def compute_word_features(self, words: Strings) -> WordFeatures:
        words = Strings.concatenate([words, END_OF_SENTENCE])
        hashes = np.zeros(words.size, np.uint64)
        if self.hashing.word_ngrams > 1:
            ngrams.hash_words(words, hashes)
        return WordFeatures(self.list_word_rows(words), hashes)

    def list_document_rows(
        self, features: WordFeatures, documents: Documents, doc_indices: np.ndarray
    ) -> RowLists:
        starts, row_lists = documents.starts, features.row_lists
        token_count = int((starts[doc_indices + 1] - starts[doc_indices]).sum()) + len(doc_indices)
        rows_per_token = self.hashing.word_ngrams + len(row_lists.rows) // len(features.hashes)
        fill = partial(
            ngrams.list_document_rows, starts, documents.words, doc_indices, *features, self.hashing
        )
        return ngrams.collect_row_lists(fill, len(doc_indices), token_count * rows_per_token)

    def list_used_buckets(self) -> np.ndarray:
        """Return the buckets that have a row, in row order."""
        buckets = np.flatnonzero(self.hashing.bucket_rows >= 0)
        return buckets[self.hashing.bucket_rows[buckets].argsort(kind="stable")]


def assign_bucket_rows(
    bucket_count: int, buckets: np.ndarray, first_row: int, fill_value: int
) -> np.ndarray:
    """Map `buckets` to consecutive rows, and all others to the sentinel `fill_value`."""
    rows = np.full(bucket_count, fill_value, np.int32)
    rows[buckets] = np.arange(first_row, first_row + len(buckets), dtype=np.int32)
    return rows
