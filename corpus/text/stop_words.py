"""Resolving the stop words of a corpus from settings, files and detected languages."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.lines import read_numbered_lines
from topicmill.corpus.text import languages
from topicmill.corpus.text.settings import TextSettings
from topicmill.corpus.text.tokenizer import STOP_WORD_PREFIX, WHITESPACE_TOKENIZER, Tokenizer
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings

_COMMENT = re.compile(r"(?:^|\s)[#|].*")  # Snowball's lists use |


def _read_stop_file(path: str, stored_files: Mapping[str, list[str]]) -> list[str]:
    """Return the entries of the file or, if it is missing, those that an earlier model stored."""
    if Path(path).exists():
        lines = read_numbered_lines(Path(path), "utf-8")
        return list(filter(None, (_COMMENT.sub("", line).strip() for _, line in lines)))
    if path not in stored_files:
        raise TopicmillError(f"{path}: no such file, and not a language (--stop-words)")
    return stored_files[path]


def _tokenize_entries(entries: Iterable[str], tokenizer: Tokenizer) -> Strings:
    """Chinese entries are not segmented, since a segment may not be a stop word."""
    strings = Strings.from_iterable(entries)
    if not tokenizer.segments:
        return tokenizer.tokenize_without_phrases(strings).words
    unsegmented = replace(tokenizer, segments=False, presegmented=True)
    tokenizers = unsegmented, WHITESPACE_TOKENIZER
    return Strings.concatenate([t.tokenize_without_phrases(strings).words for t in tokenizers])


class StopWords(NamedTuple):
    codes: list[str]  # of the languages whose lists apply
    uses_detection: bool  # whether the lists of the detected languages apply too
    entries: list[str]  # the user's stop words
    files: dict[str, list[str]]  # the entries of each of the user's files

    @classmethod
    def from_settings(
        cls, settings: TextSettings, stored_files: Mapping[str, list[str]]
    ) -> "StopWords":
        """Parse `text.stop_words`, and read the files that it names."""
        value = settings.stop_words or ""
        entries, items = ([], [value]) if isinstance(value, str) else (list(value), [])
        if items and items[0] not in stored_files and not Path(items[0]).is_file():
            items = [item.strip() for item in items[0].split(",") if item.strip()]
        keywords, codes, files = set(), [], {}
        for item in items:
            if item.lower() in ("auto", "none"):
                keywords.add(item.lower())
            elif item_codes := languages.parse_language_codes(item):
                codes += item_codes
            else:
                files[item] = _read_stop_file(item, stored_files)
                entries += files[item]
        if (codes or "auto" in keywords) and not settings.builtin_stop_words:
            raise TopicmillError(f"--stop-words {value} conflicts with --no-builtin-stop-words")
        is_default = settings.builtin_stop_words and not (
            codes or keywords or settings.pretokenized
        )
        is_auto = is_default or "auto" in keywords
        if is_auto and settings.language in languages.get_builtin_codes():
            codes.append(settings.language)
        return cls(codes, is_auto and not settings.language, entries, files)

    def resolve_languages(self, detected: list[str]) -> "StopWords":
        """Return a copy whose `codes` include the `detected` languages, if `uses_detection`."""
        if not self.uses_detection:
            return self
        # English function words are content words elsewhere: French "but", German "Not".
        english = [] if any(map(languages.is_latin_script, detected)) else ["en"]
        return self._replace(codes=list(dict.fromkeys(detected + english + self.codes)))

    def get_function_words(self, tokenizer: Tokenizer) -> list[str]:
        """Return the stop words that match only verbatim, before stemming or lemmatization.

        These are the built-in words, and those of the user's that the language's list has too.
        """
        plain = replace(tokenizer, reduce=None, segments=False, presegmented=True)
        words = {word for code in self.codes for word in languages.load_stop_words(code)}
        if tokenizer.language in languages.get_builtin_codes():
            entries = Strings.from_iterable(self.entries)
            user_words = plain.tokenize_without_phrases(entries).words.decode_all()
            words |= languages.load_stop_words(tokenizer.language) & set(user_words)
        return sorted(words)

    def build_token_set(self, tokenizer: Tokenizer) -> StringSet:
        """Return the stop words in the form that `tokenizer` produces."""
        function_words = self.get_function_words(tokenizer)
        token_set = StringSet(_tokenize_entries(self.entries, tokenizer))
        if tokenizer.unreduced_words:
            prefixed = (STOP_WORD_PREFIX + word for word in tokenizer.unreduced_words)
            token_set.add(Strings.from_iterable(prefixed))
            function_words = sorted(set(function_words) - set(tokenizer.unreduced_words))
        if tokenizer.version == 1 or tokenizer.reduce:  # as in an earlier model, with --from
            token_set.add(_tokenize_entries(function_words, tokenizer))
        else:  # the lists are in normal form already
            token_set.add(Strings.from_iterable(function_words))
        return token_set
