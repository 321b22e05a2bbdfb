"""Settings for tokenization and vocabulary filtering."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from topicmill.common.settings import SettingRule, Settings

MAX_WORDS, MAX_MIN_DF = 100_000_000, 10**12


class TextSettings(Settings):
    """Tokens and vocabulary"""

    pretokenized: bool = Field(
        False, description="Split on white space and keep every token, with no filtering."
    )
    language: str | None = Field(
        None,
        description="The language of stop words, stems and lower-casing, such as `ru` or `zh`. By"
        " default it is detected.",
    )
    # A string names lists, and a sequence holds the words themselves.
    stop_words: str | Sequence[str] | None = Field(
        None,
        description="Words to drop, as a comma-separated list: `auto` (the default) for the"
        " detected languages, `none`, languages such as `de,en`, or files of additional words."
        " May be repeated. In Python or TOML, also a list of additional words.",
    )
    builtin_stop_words: bool = Field(
        True, description="Whether the built-in stop words are dropped as well as custom ones."
    )
    reduce: Literal["stems", "lemmas"] | None = Field(
        None, description="Stem or lemmatize words. Each needs the extra of the same name."
    )
    phrases: Literal["tokens", "modality"] | None = Field(
        None,
        description="Detect collocations. They replace their words (`tokens`), or form the modality"
        " `phrases` (`modality`).",
    )
    sentences: Annotated[bool, SettingRule.OPT_IN] = Field(
        False, description="Assign all words of a sentence to the same topic."
    )
    min_df: int | None = Field(
        None,
        ge=1,
        le=MAX_MIN_DF,
        description="Drop words that occur in fewer documents. By default 1, or 2 for at least 100"
        " documents, or 5 for at least 5,000.",
    )
    max_df: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Drop words that occur in a larger fraction of the documents. By default 0.7,"
        " ignoring documents in which the word is rare, or 1 below 100 documents.",
    )
    max_words: int | None = Field(
        None,
        ge=1,
        le=MAX_WORDS,
        description="Keep at most this many words, the most frequent ones.",
    )

    @field_validator("stop_words", mode="before")
    @classmethod
    def _convert_stop_words(cls, value: Any) -> Any:
        """Accept a path and any collection, in a form that JSON stores unchanged."""
        if isinstance(value, PurePath):
            return str(value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=str)
        return list(value) if isinstance(value, tuple) else value

    @field_validator("language")
    @classmethod
    def _normalize_language(cls, name: str | None) -> str | None:
        if name is None:
            return None
        from topicmill.corpus.text.languages import (  # slow to import
            list_language_codes,
            parse_language_codes,
        )

        if len(codes := parse_language_codes(name)) == 1:
            return codes[0]
        raise ValueError(f"should be one of {', '.join(list_language_codes())}")
