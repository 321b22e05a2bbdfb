"""Tokens as integer ids. Text is split once, and later steps process only its distinct words."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from topicmill.corpus.settings import TEXT
from topicmill.kernels.ragged import compute_offsets, concatenate_ranges
from topicmill.kernels.text.string_set import IDENTITY_BYTE_MAP, StringSet, split_words
from topicmill.kernels.text.strings import Strings
from topicmill.kernels.text.tokens import count_word_frequencies, expand_words


class Documents(NamedTuple):
    """Documents as word ids: document d is words[starts[d] : starts[d + 1]]."""

    starts: np.ndarray
    words: np.ndarray
    weights: np.ndarray | None = None  # float32, for each token; by default 1
    marks: np.ndarray | None = None  # uint32, such as each token's transaction; by default 0

    @classmethod
    def concatenate(cls, parts: Sequence["Documents"]) -> "Documents":
        has_weights, has_marks = (any(part[i] is not None for part in parts) for i in (2, 3))
        return cls(
            compute_offsets(np.concatenate([part.lengths for part in parts])),
            np.concatenate([part.words for part in parts]),
            np.concatenate([part.token_weights for part in parts]) if has_weights else None,
            np.concatenate([part.token_marks for part in parts]) if has_marks else None,
        )

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    @property
    def token_weights(self) -> np.ndarray:
        return np.ones(len(self.words), np.float32) if self.weights is None else self.weights

    @property
    def token_marks(self) -> np.ndarray:
        return np.zeros(len(self.words), np.uint32) if self.marks is None else self.marks

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def document_indices(self) -> np.ndarray:
        """The index of each token's document."""
        return np.repeat(np.arange(self.size), self.lengths)

    def find_document(self, token_index: int) -> int:
        return int(self.starts.searchsorted(token_index, "right")) - 1

    def _select_tokens(self, starts: np.ndarray, tokens: slice | np.ndarray) -> "Documents":
        weights, marks = (None if array is None else array[tokens] for array in self[2:])
        return Documents(starts, self.words[tokens], weights, marks)

    def take_range(self, span: range) -> "Documents":
        starts = self.starts[span.start : span.stop + 1]
        return self._select_tokens(starts - starts[0], slice(starts[0], starts[-1]))

    def take(self, indices: np.ndarray) -> "Documents":
        lengths = self.lengths[indices]
        token_indices = concatenate_ranges(self.starts[indices], lengths)
        return self._select_tokens(compute_offsets(lengths), token_indices)

    def filter_tokens(self, mask: np.ndarray) -> "Documents":
        """Return the same documents with only the tokens for which `mask` is true."""
        return self._select_tokens(compute_offsets(mask)[self.starts], mask)

    def merge_documents(self, offsets: np.ndarray) -> "Documents":
        """Concatenate documents `offsets[d]` to `offsets[d + 1]` (exclusive) into document d."""
        return self._replace(starts=self.starts[offsets])

    def count_words(self, word_count: int) -> np.ndarray:
        """Return an array (word_count, 2) of each word's token count and document frequency."""
        counts = np.zeros((word_count, 3), np.int64)
        count_word_frequencies(self.starts, self.words, counts)
        return counts[:, :2]

    def expand_words(self, parts: "Documents", token_count: int | None = None) -> "Documents":
        """Replace each token of word w with the tokens of document w of `parts`.

        `token_count` is the total length of the result, if the caller knows it.
        """
        sizes = parts.lengths
        if token_count is None:
            token_count = len(self.words)
            if sizes.max(initial=0) > 1:
                token_count = int(self.count_words(len(sizes))[:, 0] @ sizes)
        starts = np.zeros_like(self.starts)
        words = np.empty(token_count + 1, np.uint32)
        padded_words = np.concatenate([parts.words, [0]], dtype=np.uint32, casting="unsafe")
        expand_words(self.starts, self.words, parts.starts, padded_words, starts, words)
        weights, marks = (
            None if array is None else np.repeat(array, sizes[self.words]) for array in self[2:]
        )
        return Documents(starts, words[: starts[-1]], weights, marks)

    def remap_words(self, new_ids: np.ndarray) -> "Documents":
        """Replace each word w with `new_ids[w]`, and drop the tokens whose new id is negative."""
        return self.expand_words(Documents(compute_offsets(new_ids >= 0), new_ids[new_ids >= 0]))


class Tokens(NamedTuple):
    """Documents with a local vocabulary, which may include words that do not occur."""

    words: Strings  # distinct
    documents: Documents

    @classmethod
    def from_texts(cls, texts: "Texts", byte_map: bytes = IDENTITY_BYTE_MAP) -> "Tokens":
        """Translate each byte b to `byte_map[b]`, and split at white space."""
        if isinstance(texts, Tokens):
            return texts
        words, *documents = split_words(texts, byte_map)
        return cls(words, Documents(*documents))

    @classmethod
    def from_words(cls, words: Strings, documents: Documents) -> "Tokens":
        """Build tokens from `words` that may contain duplicates, which are merged."""
        distinct = StringSet()
        new_ids = distinct.add(words)
        return cls(distinct.strings, documents.remap_words(new_ids))

    @classmethod
    def create_empty(cls, count: int) -> "Tokens":
        documents = Documents(np.zeros(count + 1, np.int64), np.zeros(0, np.uint32))
        return cls(Strings.from_iterable([]), documents)

    @classmethod
    def concatenate(cls, parts: Sequence["Tokens"]) -> "Tokens":
        offsets = compute_offsets(np.array([part.words.size for part in parts])).tolist()
        shifted = [
            documents._replace(words=documents.words + offset)
            for (_, documents), offset in zip(parts, offsets, strict=False)
        ]
        words = Strings.concatenate([part.words for part in parts])
        return cls.from_words(words, Documents.concatenate(shifted))

    @property
    def size(self) -> int:
        return self.documents.size

    @property
    def sizes(self) -> np.ndarray:
        """An estimate of each document's size as text, in bytes."""
        return 6 * self.documents.lengths

    def take_range(self, span: range) -> "Tokens":
        if len(span) == self.size:
            return self
        return Tokens(self.words, self.documents.take_range(span)).drop_unused_words()

    def keep_words(self, word_ids: np.ndarray) -> "Tokens":
        """Keep only the words with `word_ids`, renumbered in that order."""
        new_ids = np.full(self.words.size, -1)
        new_ids[word_ids] = np.arange(len(word_ids))
        return Tokens(self.words.take(word_ids), self.documents.remap_words(new_ids))

    def drop_unused_words(self) -> "Tokens":
        return self.keep_words(np.flatnonzero(self.documents.count_words(self.words.size)[:, 0]))

    def replace_words(self, replacements: Strings) -> "Tokens":
        """Replace word w with the zero or more tokens of `replacements[w]`."""
        words, parts = Tokens.from_texts(replacements)
        return Tokens(words, self.documents.expand_words(parts))

    def map_words(self, rewrite: Callable[[list[str]], list[str]]) -> "Tokens":
        return self.replace_words(Strings.from_iterable(rewrite(self.words.decode_all())))


Texts = Strings | Tokens  # some formats are pretokenized


def to_strings(texts: Texts) -> Strings:
    """Return the texts as strings, joining tokens with spaces."""
    if isinstance(texts, Strings):
        return texts
    words, documents = texts
    utf8 = np.frombuffer(bytearray(words.join_terminated(b" ")), np.uint8)
    spaced = Strings(compute_offsets(words.sizes + 1), utf8)
    tokens = spaced.take(documents.words.astype(np.int64))
    starts = tokens.starts[documents.starts]
    return tokens.take_spans(starts[:-1], np.maximum(starts[1:] - 1, starts[:-1]))


class Batch(NamedTuple):
    """Consecutive documents, as a reader returns them."""

    ids: Strings
    texts: Texts
    fields: Mapping[str, Tokens] = {}  # the other modalities
    skipped: Mapping[str, int] = {}

    @classmethod
    def concatenate(cls, parts: Sequence["Batch"]) -> "Batch":
        """Concatenate batches whose `texts` have the same type."""
        if len(parts) == 1:
            return parts[0]
        texts = type(parts[0].texts).concatenate([part.texts for part in parts])  # type: ignore[misc]
        names = dict.fromkeys(name for part in parts for name in part.fields)
        fields = {
            name: Tokens.concatenate([part.get_field(name) for part in parts]) for name in names
        }
        skipped = sum((Counter(part.skipped) for part in parts), Counter[str]())
        return cls(Strings.concatenate([part.ids for part in parts]), texts, fields, skipped)

    def get_field(self, name: str) -> Tokens:
        return self.fields.get(name) or Tokens.create_empty(self.ids.size)

    def get_modality(self, name: str) -> Texts:
        return self.texts if name == TEXT else self.get_field(name)

    def take_range(self, span: range) -> "Batch":
        fields = {name: tokens.take_range(span) for name, tokens in self.fields.items()}
        return Batch(self.ids.take_range(span), self.texts.take_range(span), fields)
