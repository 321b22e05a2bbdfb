"""Escaping words for file formats whose fields are separated by whitespace."""

import polars as pl

ASCII_SEPARATORS = r"[\x00\t-\r ]"  # fastText's separators; its words may contain U+00A0
UNICODE_SEPARATORS = r"[\x00\s]"


def escape_separators(words: list[str], separators: str) -> pl.Series:
    """Replace each match of the pattern `separators`, and an empty word, with an underscore.

    A changed word that would equal another word gets trailing underscores until it is unique.
    """
    original = pl.Series(words, dtype=pl.String)
    escaped = original.str.replace_all(f"{separators}|^$", "_")
    is_changed = escaped != original
    if not is_changed.any():
        return escaped
    used, replacements = set(words), []
    for word in escaped.filter(is_changed):
        while word in used:
            word += "_"
        used.add(word)
        replacements.append(word)
    return escaped.scatter(is_changed.arg_true(), replacements)
