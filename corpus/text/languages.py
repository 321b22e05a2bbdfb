"""Language-specific resources: stop words, stemmers, lemmatizers and Chinese segmentation."""

import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from topicmill.common.errors import TopicmillError, import_optional_dependency

# Third-party lists also drop topical words, such as "computer", "война" and "trabajo". These
# model-written lists contain only function words, in the tokenizer's normal form.
STOP_LIST_DIRECTORY = Path(__file__).with_name("stop_lists")
CODES_BY_NAME = {
    "english": "en", "russian": "ru", "german": "de", "chinese": "zh", "french": "fr",
    "spanish": "es", "italian": "it", "portuguese": "pt", "dutch": "nl", "polish": "pl",
    "turkish": "tr", "azerbaijani": "az", "greek": "el", "japanese": "ja", "thai": "th",
}  # fmt: skip
TURKIC_CODES = ("tr", "az")  # I is the capital of ı, and İ that of i


@cache
def get_builtin_codes() -> list[str]:
    """Return the languages that have a list of function words."""
    return sorted(path.stem for path in STOP_LIST_DIRECTORY.glob("*.txt"))


@cache
def list_language_codes() -> list[str]:
    import stopwordsiso

    return sorted({*stopwordsiso.langs(), *get_builtin_codes()})


def parse_language_codes(names: str) -> list[str]:
    """Return the codes for comma-separated language `names`, or [] if any name is unknown."""
    items = str(names).lower().replace(" ", "").split(",")
    codes = [CODES_BY_NAME.get(item, item) for item in items]
    is_valid = all(code in get_builtin_codes() or code in list_language_codes() for code in codes)
    return codes if is_valid else []


@cache
def load_stop_words(code: str) -> frozenset[str]:
    """Return the built-in list or, for a language without one, that of Stopwords ISO."""
    if code in get_builtin_codes():
        return frozenset((STOP_LIST_DIRECTORY / f"{code}.txt").read_text(encoding="utf-8").split())
    import stopwordsiso

    words = (word for word in stopwordsiso.stopwords(code) if " " not in word)
    return frozenset(unicodedata.normalize("NFKC", word).lower() for word in words)


def is_latin_script(code: str) -> bool:
    return any(map(str.isascii, load_stop_words(code)))


def get_chinese_segmenter() -> Callable[[str], list[str]]:
    return import_optional_dependency("rjieba", "chinese", "Chinese word segmentation").cut


def segment_chinese(words: list[str]) -> list[str]:
    """Split runs of Han characters into space-separated words of at least two characters."""
    segment = get_chinese_segmenter()
    return [
        " ".join(part for part in segment(word) if len(part) > 1) if word[0] >= "\u2e80" else word
        for word in words
    ]


def create_word_reducer(kind: str, language: str) -> Callable[[list[str]], list[str]]:
    """Return a function that maps words to their stems or lemmas. It is not thread-safe."""
    try:
        if kind == "stems":
            module = import_optional_dependency("Stemmer", "stems", "--reduce stems")
            return module.Stemmer(language, 0).stemWords
        lemmatize = _load_lemmatizer().lemmatize
        lemmatize("a", language)  # raises ValueError if the language is unsupported
    except (KeyError, ValueError):
        raise TopicmillError(f"--reduce {kind}: unsupported language {language!r}") from None
    return lambda words: [lemmatize(word, language).lower() for word in words]


@cache
def _load_lemmatizer() -> Any:
    module = import_optional_dependency("simplemma", "lemmas", "--reduce lemmas")
    return module.Lemmatizer(cache_max_size=1 << 20)
