"""The input rows of a word or a document, with n-grams hashed exactly as in fastText."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import int8, int32, int64, uint32, uint64

from topicmill.kernels.jit import as_pointer, inline, kernel
from topicmill.kernels.text.strings import Strings

END_OF_SENTENCE = "</s>"  # terminates every document of a classifier; it has no subwords
UNUSED_BUCKET = -1  # absent from the training data: a row of zeros that counts towards a mean
PRUNED_BUCKET = -2  # removed by quantization: it does not count towards a mean
FNV_OFFSET_BASIS = 2166136261


class NgramHashing(NamedTuple):
    """fastText's n-gram lengths, and the mapping from hash buckets to input rows."""

    minn: int
    maxn: int
    word_ngrams: int
    bucket_rows: np.ndarray  # int32 (n_buckets,): a row index, UNUSED_BUCKET or PRUNED_BUCKET


class RowLists(NamedTuple):
    """List i is `rows[starts[i] : starts[i + 1]]`."""

    starts: np.ndarray  # int64 (n_lists + 1,)
    rows: np.ndarray  # int32 (starts[-1],)


def collect_row_lists(fill: Callable[[RowLists], None], n_lists: int, capacity: int) -> RowLists:
    """Call `fill` with `capacity` rows allocated, and again with the exact size on overflow."""
    out = RowLists(np.zeros(n_lists + 1, np.int64), np.empty(capacity + 1, np.int32))
    fill(out)
    size = int(out.starts[-1])
    if size > capacity:
        return collect_row_lists(fill, n_lists, size)
    return RowLists(out.starts, out.rows[:size])


@inline
def hash_byte(state: Any, byte: Any) -> Any:
    """Apply one step of fastText's variant of FNV-1a, which sign-extends each byte."""
    return uint32((state ^ uint32(int8(byte))) * uint32(16777619))


@inline
def _append_row(out: RowLists, size: int, row: Any) -> Any:
    """Append `row` unless it is PRUNED_BUCKET. Return the new size, which may exceed capacity."""
    as_pointer(out.rows)[min(size, len(out.rows) - 1)] = row
    return size + (row != PRUNED_BUCKET)


@inline
def _get_padded_byte(utf8: Any, start: int, end: int, i: int) -> Any:
    """Return byte `i` of the word `utf8[start:end]`, with "<" before it and ">" after it."""
    return 60 if i < start else 62 if i >= end else int64(utf8[i])


@inline
def _is_end_of_sentence(utf8: Any, i: int, end: int) -> bool:
    """Return whether `utf8[i:end]` is END_OF_SENTENCE."""
    if end - i != 4:
        return False
    return utf8[i] == 60 and utf8[i + 1] == 47 and utf8[i + 2] == 115 and utf8[i + 3] == 62


@kernel
def list_word_rows(
    words: Strings, word_rows: np.ndarray, hashing: NgramHashing, out: RowLists
) -> None:
    """Write each word's row and the rows of its character n-grams to `out`.

    word_rows: integer (n_words,), negative for a word that has no row.
    out: n_words lists. Overwritten; `starts` is correct even if `rows` is too short.
    """
    utf8, bucket_rows, size = as_pointer(words.utf8), as_pointer(hashing.bucket_rows), 0
    for w in range(len(word_rows)):
        start, end = words.starts[w], words.starts[w + 1]
        if word_rows[w] >= 0:
            size = _append_row(out, size, word_rows[w])
        if hashing.maxn and not _is_end_of_sentence(utf8, start, end):
            for ngram_start in range(start - 1, end + 1):
                if _get_padded_byte(utf8, start, end, ngram_start) & 0xC0 == 0x80:
                    continue
                hash_value, length = uint32(FNV_OFFSET_BASIS), 0
                for i in range(ngram_start, end + 1):
                    hash_value = hash_byte(hash_value, _get_padded_byte(utf8, start, end, i))
                    if _get_padded_byte(utf8, start, end, i + 1) & 0xC0 == 0x80:
                        continue
                    length += 1
                    is_boundary = length == 1 and (ngram_start < start or i == end)
                    if length >= hashing.minn and not is_boundary:
                        bucket = hash_value % uint32(len(hashing.bucket_rows))
                        size = _append_row(out, size, bucket_rows[bucket])
                    if length == hashing.maxn:
                        break
        out.starts[w + 1] = size


@kernel
def hash_words(words: Strings, hashes: np.ndarray) -> None:
    """Compute fastText's 32-bit hash of each word.

    hashes: uint64 (n_words,). Overwritten with the sign-extended hashes.
    """
    for w in range(len(hashes)):
        hash_value = uint32(FNV_OFFSET_BASIS)
        for i in range(words.starts[w], words.starts[w + 1]):
            hash_value = hash_byte(hash_value, words.utf8[i])
        hashes[w] = int32(hash_value)


@kernel
def list_document_rows(
    starts: np.ndarray,
    words: np.ndarray,
    docs: np.ndarray,
    word_rows: RowLists,
    hashes: np.ndarray,
    hashing: NgramHashing,
    out: RowLists,
) -> None:
    """Write the rows of each document's words and word n-grams to `out`.

    starts: int64 (n_documents + 1,), token offsets.
    words: uint32 (n_tokens,).
    docs: int64 (n_selected,).
    word_rows: n_words + 1 lists, or no rows to list only the word n-grams.
    hashes: uint64 (n_words + 1,). The last word is END_OF_SENTENCE, which follows each document.
    out: n_selected lists. Overwritten; `starts` is correct even if `rows` is too short.
    """
    tokens = as_pointer(words)
    word_hashes = as_pointer(hashes)
    lists = as_pointer(word_rows)
    bucket_rows = as_pointer(hashing.bucket_rows)
    eos, size = len(hashes) - 1, 0
    for d in range(len(docs)):
        start, end = starts[docs[d]], starts[docs[d] + 1]
        for i in range(start, end + 1):
            w = int64(tokens[i]) if i < end else eos
            if len(word_rows.rows):
                for k in range(lists.starts[w], lists.starts[w + 1]):
                    size = _append_row(out, size, lists.rows[k])
            hash_value = word_hashes[w]
            for j in range(i + 1, min(i + hashing.word_ngrams, end + 1)):
                next_hash = word_hashes[int64(tokens[j]) if j < end else eos]
                hash_value = hash_value * uint64(116049371) + next_hash
                bucket = hash_value % uint64(len(hashing.bucket_rows))
                size = _append_row(out, size, bucket_rows[bucket])
        out.starts[d + 1] = size
