"""Lines of items such as `cat:2`, common to several formats. Each distinct item is parsed once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.lines import LineBlock
from topicmill.corpus.tokens import Documents, Tokens
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings

MAX_WEIGHT, MAX_BATCH_WEIGHT = 10_000_000, 1 << 29  # maximum total per document, and per batch
ErrorFactory = Callable[[int, str], TopicmillError]  # takes a document index and the cause


def _parse_float(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_numbers(strings: Strings) -> np.ndarray:
    """Return `strings` as float64 values, with NaN for those that are not numbers."""
    distinct = StringSet()
    indices = distinct.add(strings)
    return np.array(list(map(_parse_float, distinct.strings.to_bytes_list())), np.float64)[indices]


def expand_weighted_items(
    documents: Documents, words: np.ndarray, weights: np.ndarray, create_error: ErrorFactory
) -> Documents:
    """Expand documents of item indices to tokens. Item i is `words[i]` with `weights[i]`.

    A word of weight w is repeated ⌈w⌉ times, so that integer weights need no weight array.
    """
    is_used = (occurrences := documents.count_words(len(words))[:, 0]) > 0
    weights = np.where(is_used, np.minimum(weights, MAX_WEIGHT + 1), 0)
    repeats = np.ceil(weights).astype(np.int64)
    if (total := occurrences @ repeats) > MAX_WEIGHT:
        lengths = np.diff(compute_offsets(repeats[documents.words])[documents.starts])
        if lengths.max() > MAX_WEIGHT:
            cause = f"its weights sum to more than the limit of {MAX_WEIGHT:,}"
            raise create_error(int(lengths.argmax()), cause)
        if total > MAX_BATCH_WEIGHT:
            cause = f"the weights of a 4 MB batch sum to over the limit of {MAX_BATCH_WEIGHT:,}"
            raise create_error(int(lengths.argmax()), cause)
    item_tokens = Documents(compute_offsets(repeats), np.repeat(words, repeats))
    expanded = documents.expand_words(item_tokens)
    if (repeats == weights).all():
        return expanded
    token_weights = (weights / np.maximum(repeats, 1)).astype(np.float32)
    token_weights = np.repeat(token_weights[documents.words], repeats[documents.words])
    return expanded._replace(weights=token_weights)


class ItemLines(NamedTuple):
    """The non-blank lines of a block, split at whitespace."""

    block: LineBlock
    lines: np.ndarray  # zero-based line indices within the block
    words: Strings
    documents: Documents
    skipped: dict[str, int]

    @classmethod
    def from_block(cls, block: LineBlock) -> "ItemLines":
        words, all_lines = Tokens.from_texts(Strings.from_lines(block.validate_utf8()))
        lines = np.flatnonzero(all_lines.lengths)
        starts = np.append(all_lines.starts[lines], len(all_lines.words))
        skipped = {"blank lines": len(all_lines.lengths) - len(lines)}
        return cls(block, lines, words, Documents(starts, all_lines.words), skipped)

    def create_error(self, document: int, cause: str) -> TopicmillError:
        return self.block.create_error(int(self.lines[document]), cause)

    def check_items(self, is_invalid: np.ndarray, documents: Documents, cause: str) -> None:
        """Raise for the first item in `documents` that the mask `is_invalid` selects."""
        if is_invalid.any() and (invalid_tokens := is_invalid[documents.words]).any():
            position = int(invalid_tokens.argmax())
            item = self.words.get_string(int(documents.words[position]))
            raise self.create_error(documents.find_document(position), f"{item[:60]!r} {cause}")

    def split_leading_items(self, is_leading: np.ndarray) -> tuple[np.ndarray, Documents]:
        """Return each line's first item (-1 unless `is_leading` selects it), and the remainder."""
        starts, words, *_ = self.documents
        has_leading = is_leading[first_items := words[starts[:-1]].astype(np.int64)]
        remaining_words = np.delete(words, starts[:-1][has_leading])
        remaining = Documents(starts - compute_offsets(has_leading), remaining_words)
        return np.where(has_leading, first_items, -1), remaining

    def get_ids(self, leading: np.ndarray) -> Strings:
        """Return each line's id: its `leading` item, or its line number where that is -1."""
        line_numbers = self.lines[leading < 0] + self.block.first_line
        default_ids = self.block.file.make_ids(line_numbers.tolist())
        indices = np.where(leading < 0, self.words.size + np.cumsum(leading < 0) - 1, leading)
        return Strings.concatenate([self.words, default_ids]).take(indices)

    def split_weights(self) -> tuple[Strings, np.ndarray]:
        """Split each item at its first colon into a name and a weight, which defaults to 1."""
        words, colons = self.words, self.words.find_character(":")
        weights, has_weight = np.ones(words.size), colons < words.starts[1:]
        weight_texts = words.take_spans(colons[has_weight] + 1, words.starts[1:][has_weight])
        weights[has_weight] = parse_numbers(weight_texts)
        return words.take_spans(words.starts[:-1], colons), weights
