"""Detecting collocations such as new_york, and joining their words into one token."""

from functools import cached_property

import numpy as np

from topicmill.corpus.tokens import Documents, Tokens
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings

SAMPLE_TOKENS = 1 << 23
ROUND_COUNT = 2  # a second round joins phrases, for up to four words
MIN_NPMI, MIN_OCCURRENCES, MAX_PHRASES = 0.5, 5, 50_000


def _find_pairs(
    documents: Documents, is_left: np.ndarray, is_right: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find adjacent tokens whose words are in the masks `is_left` and `is_right`.

    Return the index of each pair's first token, and the key `left_id * word_count + right_id`.
    """
    words = documents.words
    is_pair = np.append(is_left[words[:-1]] & is_right[words[1:]], False)
    is_pair[documents.starts[1:] - 1] = False
    indices = np.flatnonzero(is_pair)
    return indices, words[indices].astype(np.int64) * len(is_left) + words[indices + 1]


class PhraseJoiner:
    def __init__(self, pairs: list[str]) -> None:
        """Each of `pairs` is two words separated by a space. Earlier pairs have priority."""
        self._pairs = pairs

    @cached_property
    def _pair_strings(self) -> list[Strings]:
        """The left words, the right words and the joined phrases of all pairs."""
        sides = [Strings.from_iterable(pair.split(" ")[i] for pair in self._pairs) for i in (0, 1)]
        return [*sides, Strings.from_iterable(pair.replace(" ", "_") for pair in self._pairs)]

    def _join_once(
        self, word_set: StringSet, documents: Documents, is_phrase: np.ndarray
    ) -> tuple[Documents, np.ndarray]:
        left, right = (word_set.find(side) for side in self._pair_strings[:2])
        usable = np.flatnonzero((left >= 0) & (right >= 0))
        if not len(usable):
            return documents, is_phrase
        keys = left[usable] * word_set.size + right[usable]
        masks = (np.bincount(side[usable], minlength=word_set.size) > 0 for side in (left, right))
        (indices, token_keys), order = _find_pairs(documents, *masks), keys.argsort()
        ranks = order[np.minimum(keys[order].searchsorted(token_keys), len(keys) - 1)]
        is_match = keys[ranks] == token_keys
        indices, ranks = indices[is_match], ranks[is_match]
        # Of two overlapping pairs, the one with the lower rank is joined.
        overlaps, is_joined = np.diff(indices) == 1, np.ones(len(indices), bool)
        is_joined[1:] &= ~overlaps | (ranks[1:] < ranks[:-1])
        is_joined[:-1] &= ~overlaps | (ranks[:-1] <= ranks[1:])
        indices, words, is_phrase = indices[is_joined], documents.words.copy(), is_phrase.copy()
        words[indices] = word_set.add(self._pair_strings[2].take(usable))[ranks[is_joined]]
        is_phrase[indices] = True
        is_kept = np.ones(len(words), bool)
        is_kept[indices + 1] = False
        return documents._replace(words=words).filter_tokens(is_kept), is_phrase[is_kept]

    def join_phrases(
        self, tokens: Tokens, round_count: int = ROUND_COUNT
    ) -> tuple[Tokens, np.ndarray]:
        """Return the tokens with each phrase joined into one, and a mask of the phrase tokens."""
        word_set, documents = StringSet(), tokens.documents
        word_set.add(tokens.words)
        is_phrase = np.zeros(len(documents.words), bool)
        for _ in range(round_count):
            documents, is_phrase = self._join_once(word_set, documents, is_phrase)
        return Tokens(word_set.strings, documents), is_phrase


def _score_pairs(sample: Tokens, stop_words: StringSet) -> dict[str, float]:
    """Return the pairs that pass the thresholds, with their NPMI. Stop words are excluded.

    NPMI is normalised pointwise mutual information.
    """
    (words, documents), word_count = sample, sample.words.size
    counts, df = documents.count_words(word_count).T
    min_df = min(MIN_OCCURRENCES, sample.size)
    is_usable = (stop_words.find(words) < 0) & (df >= min_df) & (counts >= MIN_OCCURRENCES)
    indices, token_keys = _find_pairs(documents, is_usable, is_usable)
    keys, pair_ids, pair_counts = np.unique(token_keys, return_inverse=True, return_counts=True)
    left, right = np.divmod(keys, word_count)
    total = len(documents.words)
    joint = pair_counts / total
    npmi = np.log(joint * total / counts[left] * total / counts[right]) / -np.log(joint)
    pairs = Documents(indices.searchsorted(documents.starts), pair_ids.astype(np.uint32))
    is_frequent = (pairs.count_words(len(keys))[:, 1] >= min_df) & (pair_counts >= MIN_OCCURRENCES)
    is_selected = is_frequent & (npmi >= MIN_NPMI) & (left != right)
    left_words, right_words = (words.take(side[is_selected]).decode_all() for side in (left, right))
    word_pairs = zip(left_words, right_words, strict=True)
    return dict(zip(map(" ".join, word_pairs), npmi[is_selected].tolist(), strict=True))


def find_phrases(sample: Tokens, stop_words: StringSet) -> list[str]:
    """Return the word pairs for a `PhraseJoiner`, by round and then by decreasing NPMI."""
    pairs: list[str] = []
    for _ in range(ROUND_COUNT):
        scores = _score_pairs(PhraseJoiner(pairs).join_phrases(sample, 1)[0], stop_words)
        ranked = sorted(scores.keys() - set(pairs), key=lambda pair: (-scores[pair], pair))
        pairs += ranked[: MAX_PHRASES // ROUND_COUNT]
    return pairs
