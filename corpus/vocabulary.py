"""Counting words, selecting the vocabulary, and assigning word ids."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from topicmill.corpus.text.settings import TextSettings
from topicmill.corpus.text.tokenizer import Tokenizer
from topicmill.corpus.tokens import Documents, Tokens
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings
from topicmill.kernels.text.tokens import add_row_counts

# Under the default --max-df, a document counts for a word only if the word's relative frequency in
# it is at least MIN_FREQUENCY, and at least MIN_FREQUENCY_RATIO times its frequency in the corpus.
MIN_FREQUENCY, MIN_FREQUENCY_RATIO = 1 / 500, 1 / 4
BYTES_PER_WORD = 160  # of a word's hash slots and counts, with spare capacity and copies


@dataclass(frozen=True)
class Vocabulary:
    """The selected words, most frequent first, and the tokenizer that produced them."""

    words: list[str]
    tokenizer: Tokenizer

    @cached_property
    def word_set(self) -> StringSet:
        return StringSet(Strings.from_iterable(self.words))

    def get_word_ids(self, words: Sequence[str]) -> np.ndarray:
        """Return the id of each word, or -1 for an unknown word."""
        return self.word_set.find(Strings.from_iterable(words))

    def encode_tokens(self, tokens: Tokens) -> Documents:
        return tokens.documents.remap_words(self.word_set.find(tokens.words))


class StringIndex:
    """Maps a string to the index of its first occurrence in a list that may have duplicates."""

    def __init__(self, strings: Strings) -> None:
        self._distinct = StringSet()
        max_ids = np.maximum.accumulate(self._distinct.add(strings))
        self._first_indices = np.append(np.flatnonzero(np.diff(max_ids, prepend=-1)), -1)

    def find(self, queries: Strings) -> np.ndarray:
        """Return the index of each of `queries`, or -1 if it is absent."""
        return self._first_indices[self._distinct.find(queries)]


def estimate_counter_bytes(words: Strings) -> int:
    """Return the peak memory for counting, merging or sorting `words`."""
    return BYTES_PER_WORD * words.size + 4 * len(words.utf8)


class WordCounts(NamedTuple):
    words: Strings
    counts: np.ndarray  # int64 (words, 2): token count and document frequency

    @classmethod
    def from_tokens(cls, tokens: Tokens) -> "WordCounts":
        return cls(tokens.words, tokens.documents.count_words(tokens.words.size))

    @classmethod
    def concatenate(cls, parts: Sequence["WordCounts"]) -> "WordCounts":
        words = Strings.concatenate([part.words for part in parts])
        return cls(words, np.concatenate([part.counts for part in parts]))

    def take(self, indices: np.ndarray) -> "WordCounts":
        return WordCounts(self.words.take(indices), self.counts[indices])


def count_frequent_documents(tokens: Tokens, words: Strings, thresholds: np.ndarray) -> np.ndarray:
    """Count the documents in which `words[i]` has at least the frequency `thresholds[i]`."""
    lengths = tokens.documents.lengths
    matches = tokens.documents.remap_words(StringSet(words).find(tokens.words))
    token_keys = matches.document_indices * words.size + matches.words
    keys, counts = np.unique(token_keys, return_counts=True)
    doc_ids, indices = np.divmod(keys, words.size)
    is_frequent = counts >= thresholds[indices] * lengths[doc_ids]
    return np.bincount(indices[is_frequent], minlength=words.size)


class VocabularySelection(NamedTuple):
    words: Strings
    counts: np.ndarray
    dropped: dict[str, int]  # token counts by reason


class WordCounter:
    """Accumulates token counts and document frequencies."""

    def __init__(self) -> None:
        self._word_set = StringSet()
        self._counts = np.zeros((0, 2), np.int64)

    @property
    def totals(self) -> WordCounts:
        return WordCounts(self._word_set.strings, self._counts[: self._word_set.size])

    def add_counts(self, addend: WordCounts) -> None:
        word_ids = self._word_set.add(addend.words)
        if self._word_set.size > len(self._counts):
            self._counts = np.pad(self._counts, ((0, self._word_set.size), (0, 0)))
        add_row_counts(word_ids, addend.counts, self._counts)

    def split_by_hash(self, partition_count: int) -> Iterator[tuple[int, WordCounts]]:
        """Yield the index and the totals of each nonempty hash partition."""
        # The high bits select the partition, since the low bits select a slot in its hash table.
        indices = self._word_set.get_hashes().astype(np.int64) * partition_count >> 32
        order = indices.astype(np.min_scalar_type(partition_count)).argsort(kind="stable")
        sizes, totals = np.bincount(indices), self.totals.take(order)
        offsets = compute_offsets(sizes)
        for index in np.flatnonzero(sizes).tolist():
            start, stop = offsets[index : index + 2]
            words = totals.words.take_range(range(start, stop))
            yield index, WordCounts(words, totals.counts[start:stop])


class Candidates(NamedTuple):
    """The words that remain after the filters that can be applied to each hash partition alone."""

    regular: WordCounts
    common: WordCounts  # whose document frequency exceeds --max-df
    dropped: Counter[str]  # token counts by reason
    distinct_count: int  # before filtering

    @classmethod
    def concatenate(cls, parts: Sequence["Candidates"]) -> "Candidates":
        return cls(
            WordCounts.concatenate([part.regular for part in parts]),
            WordCounts.concatenate([part.common for part in parts]),
            sum((part.dropped for part in parts), Counter[str]()),
            sum(part.distinct_count for part in parts),
        )

    @property
    def token_count(self) -> int:
        """The number of tokens before filtering."""
        kept_count = self.regular.counts[:, 0].sum() + self.common.counts[:, 0].sum()
        return int(kept_count) + self.dropped.total()


class VocabularyFilter:
    """The stop word, document frequency and size filters of one modality.

    `protected_words` are exempt from all but the last. `document_count` omits empty documents.
    """

    def __init__(
        self,
        settings: TextSettings,
        stop_words: StringSet,
        protected_words: StringSet,
        document_count: int,
    ) -> None:
        self._settings, self._stop_words = settings, stop_words
        self._protected_words = protected_words
        min_df, max_df = 1, 1.0
        if not settings.pretokenized and document_count >= 100:
            min_df, max_df = (5 if document_count >= 5000 else 2), 0.7
        self._min_df, max_df = settings.min_df or min_df, settings.max_df or max_df
        self._max_count = max_df * document_count
        self._reasons = (
            "stop words",
            f"in under {self._min_df} documents (--min-df)",
            f"in over {max_df:.0%} of documents (--max-df)",
            "past --max-words",
        )

    def find_candidates(self, totals: WordCounts) -> Candidates:
        """Filter one hash partition, whose `totals` are those of the whole corpus."""
        words, (counts, df) = totals.words, totals.counts.T
        stop_reason, rare_reason, _, size_reason = self._reasons
        is_kept, dropped = counts > 0, Counter[str]()

        def drop_words(reason: str, mask: np.ndarray) -> None:
            dropped[reason] = int(counts[is_kept & mask].sum())
            is_kept[mask] = False

        is_unprotected = self._protected_words.find(words) < 0
        drop_words(stop_reason, is_unprotected & (self._stop_words.find(words) >= 0))
        drop_words(rare_reason, is_unprotected & (df < self._min_df))
        is_common = is_kept & is_unprotected & (df > self._max_count)
        is_kept &= ~is_common
        if (limit := self._settings.max_words) and np.count_nonzero(is_kept) > limit:
            drop_words(size_reason, counts < np.partition(counts[is_kept], -limit)[-limit])
        regular, common = (totals.take(np.flatnonzero(mask)) for mask in (is_kept, is_common))
        return Candidates(regular, common, dropped, words.size)

    def resolve_common_words(
        self, candidates: Candidates, count_documents: Callable[[Strings, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return a mask of the common candidates to keep.

        `count_documents` is `count_frequent_documents` over the whole corpus.
        """
        words, counts = candidates.common
        if self._settings.max_df or not words.size:
            return np.zeros(words.size, bool)
        frequencies = MIN_FREQUENCY_RATIO * counts[:, 0] / candidates.token_count
        return count_documents(words, frequencies.clip(MIN_FREQUENCY)) <= self._max_count

    def select_vocabulary(self, candidates: Candidates, is_kept: np.ndarray) -> VocabularySelection:
        """Rank the words. `is_kept` is the result of `resolve_common_words`."""
        regular, common, dropped, _ = candidates
        *_, common_reason, size_reason = self._reasons
        words, totals = WordCounts.concatenate([regular, common.take(np.flatnonzero(is_kept))])
        # Ties are broken alphabetically, so that the result is independent of the input order.
        counts, alphabetical = totals[:, 0], words.argsort()
        ranked = alphabetical[np.argsort(-counts[alphabetical], kind="stable")]
        order = ranked[: self._settings.max_words]
        dropped = dropped.copy()
        dropped[common_reason] += int(common.counts[~is_kept, 0].sum())
        dropped[size_reason] += int(counts[ranked[len(order) :]].sum())
        ordered = {reason: dropped[reason] for reason in self._reasons if dropped[reason]}
        return VocabularySelection(words.take(order), counts[order], ordered)
