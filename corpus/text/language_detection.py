"""Language detection from counts that are additive over batches, so batch order has no effect."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from topicmill.corpus.text.languages import get_builtin_codes, load_stop_words
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings

# A language is present if its function words make up MIN_FRACTION of the tokens. The most frequent
# few are ignored, as they may be another language's content words: "AI" and "care" are Romanian.
MIN_FRACTION, IGNORED_WORD_COUNT = 0.02, 3
MIN_CJK_FRACTION = 0.1
MAX_SEGMENTED_RUN_LENGTH = 3  # mean characters; words have about 2, and clauses about 8


@cache
def _index_function_words() -> tuple[Strings, dict[str, np.ndarray]]:
    """Return all built-in stop words, and the indices of each language's words among them."""
    words = StringSet()
    lists = {code: sorted(load_stop_words(code)) for code in get_builtin_codes()}
    indices = {code: words.add(Strings.from_iterable(lists[code])) for code in lists}
    return words.strings, indices


@cache
def _get_function_word_set() -> StringSet:
    return StringSet(_index_function_words()[0])


def count_cjk(strings: Strings, counts: np.ndarray) -> np.ndarray:
    """Return the numbers of Han characters, of kana and of their runs. `counts` weights strings."""
    positions = np.flatnonzero(strings.utf8 - np.uint8(0xE3) <= 0xE9 - 0xE3)
    second_bytes = strings.utf8.take(positions + 1, mode="clip")
    is_han = (strings.utf8[positions] > 0xE3) | (second_bytes >= 0x90)
    is_kana = ~is_han & (second_bytes > 0x80) & (second_bytes < 0x84)
    string_indices = strings.starts.searchsorted(positions, "right") - 1
    begins_run = (np.diff(positions, prepend=-4) != 3) | (
        strings.starts[string_indices] == positions
    )
    return np.array([counts[string_indices[mask]].sum() for mask in (is_han, is_kana, begins_run)])


@dataclass(frozen=True)
class LanguageStatistics:
    """The counts from which languages are detected. Instances can be added."""

    function_word_counts: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    token_count: int = 0  # before Han runs are split
    cjk_counts: np.ndarray = field(default_factory=lambda: np.zeros(3, np.int64))

    @classmethod
    def from_counts(
        cls, words: Strings, counts: np.ndarray, token_count: int, cjk_counts: np.ndarray
    ) -> "LanguageStatistics":
        """Build the statistics of a batch in which `words` occur `counts` times."""
        function_words = _get_function_word_set()
        function_word_counts = np.zeros(function_words.size + 1, np.int64)
        function_word_counts[function_words.find(words)] = counts  # other words go to index -1
        return cls(function_word_counts[:-1], token_count, cjk_counts)

    def __add__(self, other: "LanguageStatistics") -> "LanguageStatistics":
        return LanguageStatistics(
            self.function_word_counts + other.function_word_counts,
            self.token_count + other.token_count,
            self.cjk_counts + other.cjk_counts,
        )

    def detect_cjk_language(self) -> str | None:
        """Return "zh" or "ja" if Han characters and kana exceed MIN_CJK_FRACTION of the text."""
        han_count, kana_count, run_count = self.cjk_counts.tolist()
        character_count = han_count + kana_count
        other_count = max(self.token_count - run_count, 0)
        if character_count <= MIN_CJK_FRACTION * (character_count + other_count):
            return None
        return "zh" if kana_count < 0.05 * han_count else "ja"

    def is_presegmented(self) -> bool:
        """Return whether Chinese or Japanese text has spaces between its words."""
        han_count, kana_count, run_count = self.cjk_counts.tolist()
        is_short = han_count + kana_count < MAX_SEGMENTED_RUN_LENGTH * run_count
        return is_short and self.detect_cjk_language() is not None

    def detect_languages(self) -> list[str]:
        """Return the codes of the languages present: the main one first, "zh" or "ja" last."""
        frequencies = self.function_word_counts / max(self.token_count, 1)
        indices, codes = _index_function_words()[1], list[str]()

        def is_present(code: str) -> bool:
            ignored_count = IGNORED_WORD_COUNT - (code == "en")  # English is the default anyway
            return np.sort(frequencies[indices[code]])[:-ignored_count].sum() >= MIN_FRACTION

        candidates = sorted(indices.keys() - {"zh", "ja"}) if frequencies.any() else []
        while candidates := list(filter(is_present, candidates)):
            codes.append(max(candidates, key=lambda code: frequencies[indices[code]].sum()))
            frequencies[indices[codes[-1]]] = 0  # a shared word is evidence for one language only
        return codes + list(filter(None, [self.detect_cjk_language()]))
