"""Text to tokens. A model stores its tokenizer, so inference tokenizes exactly as training did."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from topicmill.corpus.settings import PHRASES, TEXT
from topicmill.corpus.text import languages
from topicmill.corpus.text.language_detection import LanguageStatistics, count_cjk
from topicmill.corpus.text.phrases import PhraseJoiner
from topicmill.corpus.text.sentences import split_sentences
from topicmill.corpus.text.word_rules import ScanResult, extract_version_1_words, scan_words
from topicmill.corpus.tokens import Texts, Tokens

CURRENT_VERSION = 2
STOP_WORD_PREFIX = "\x1f"  # keeps the pronoun "mine" distinct from the stem of "mining"


@dataclass(frozen=True)
class Tokenizer:
    """Tokenization options. A field that a stored tokenizer lacks takes its default."""

    pretokenized: bool
    segments: bool = False  # whether Chinese is split into words, rather than into characters
    reduce: str | None = None  # "stems" or "lemmas"
    language: str | None = None  # for `reduce` and for Turkic lower-casing
    phrases_as: str | None = None
    phrases: list[str] = field(default_factory=list)
    sentences: bool = False  # whether each sentence is a transaction
    version: int = 1  # of the rules in word_rules.py; pretokenized text has none, and stays at 1
    presegmented: bool = False  # whether Chinese or Japanese has spaces between its words
    unreduced_words: list[str] = field(default_factory=list)  # stop words, which `reduce` skips
    # The entries of the user's stop-word files by path, for --from after a file has moved.
    stop_files: dict[str, list[str]] = field(default_factory=dict, compare=False)

    def tokenize_without_phrases(self, texts: Texts) -> Tokens:
        """Return the tokens before phrases are joined."""
        return self.scan(texts).tokens

    def scan(self, texts: Texts, detects_language: bool = False) -> ScanResult:
        """Tokenize without phrases. The statistics may be empty unless `detects_language`."""
        if not self.sentences or isinstance(texts, Tokens):
            return self._scan_plain(texts, detects_language)
        sentences, offsets = split_sentences(texts)
        words, by_sentence = (scan := self._scan_plain(sentences, detects_language)).tokens
        sentence_marks = np.arange(sentences.size) + 1 - np.repeat(offsets[:-1], np.diff(offsets))
        marks = np.repeat(sentence_marks.astype(np.uint32), by_sentence.lengths)
        documents = by_sentence._replace(marks=marks).merge_documents(offsets)
        return scan._replace(tokens=Tokens(words, documents))

    def split_words(self, texts: Texts) -> Tokens:
        return self._scan_plain(texts, False).tokens

    def _scan_plain(self, texts: Texts, detects_language: bool) -> ScanResult:
        dropped, statistics = Counter[str](), LanguageStatistics()
        if self.pretokenized:
            tokens = Tokens.from_texts(texts)
        elif self.version == 1:
            tokens = extract_version_1_words(texts, r"\p{Han}" + "+" * self.segments)
            tokens = tokens.map_words(languages.segment_chinese) if self.segments else tokens
        else:
            is_turkic = self.language in languages.TURKIC_CODES
            tokens, dropped, statistics = scan_words(
                texts, is_turkic, self.segments, self.presegmented
            )
        if detects_language and self.version == 1:
            words, documents = tokens
            counts = documents.count_words(words.size)[:, 0]
            cjk_counts = count_cjk(words, counts)
            statistics = LanguageStatistics.from_counts(words, counts, counts.sum(), cjk_counts)
        if self.reduce:
            tokens = tokens.map_words(self._reduce_words)
        return ScanResult(tokens, dropped, statistics)

    def _reduce_words(self, words: list[str]) -> list[str]:
        reduced = languages.create_word_reducer(self.reduce or "", self.language or "")(words)
        return list(map(self._prefixed_stop_words.get, words, reduced))

    @cached_property
    def _prefixed_stop_words(self) -> dict[str, str]:
        return {word: STOP_WORD_PREFIX + word for word in self.unreduced_words}

    @cached_property
    def _phrase_joiner(self) -> PhraseJoiner:
        return PhraseJoiner(self.phrases)

    def apply_phrases(self, tokens: Tokens) -> dict[str, Tokens]:
        """Return the text modality and, if phrases are a separate modality, that one too."""
        if not self.phrases:
            return {TEXT: tokens}
        joined, is_phrase = self._phrase_joiner.join_phrases(tokens)
        if self.phrases_as == "tokens":
            return {TEXT: joined}
        phrases = Tokens(joined.words, joined.documents.filter_tokens(is_phrase))
        return {TEXT: tokens, PHRASES: phrases}

    def tokenize(self, texts: Texts) -> Tokens:
        return self.apply_phrases(self.tokenize_without_phrases(texts))[TEXT]


WHITESPACE_TOKENIZER = Tokenizer(pretokenized=True)
