"""Selecting the file-level input settings of a model that also apply to new input files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from topicmill.common.errors import TopicmillError
from topicmill.corpus.formats.registry import BAG_OF_WORDS_FORMATS, detect_format
from topicmill.corpus.formats.word_lists import find_word_list
from topicmill.corpus.readers.reader import expand_patterns
from topicmill.corpus.settings import InputSettings

# These describe files; all other input settings describe documents.
FILE_SETTINGS = "format", "encoding", "sheet", "vocabulary"


def _get_explicit_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    fields = InputSettings.model_fields
    return {
        name: settings[name]
        for name in FILE_SETTINGS
        if settings.get(name) not in (None, fields[name].default)
    }


def list_files(paths: Iterable[Path]) -> list[Path]:
    """Return the regular files in `paths` and their directories. Streams are omitted."""
    roots = expand_patterns(paths)
    entries = (entry for root in roots for entry in (root, *sorted(root.rglob("[!.]*"))))
    return [entry for entry in entries if entry.is_file()]


def _detect_format(path: Path, settings: Mapping[str, Any]) -> str:
    try:
        return detect_format(path, InputSettings.from_values(settings))
    except TopicmillError:  # `format` may make it readable; otherwise the reader reports this
        return "text"


def detect_formats(paths: Iterable[Path], settings: Mapping[str, Any]) -> list[str]:
    """Return the formats that are detected for the files in `paths` when `format` is unset.

    The list is empty if `settings` has no file-level setting, since nothing then depends on it.
    """
    if not _get_explicit_values(settings):
        return []
    return sorted({_detect_format(path, {}) for path in list_files(filter(Path.exists, paths))})


def select_file_settings(training: Mapping[str, Any], paths: Iterable[Path]) -> dict[str, Any]:
    """Return the non-default `FILE_SETTINGS` in a model's `training` metadata that suit `paths`.

    `format` and `encoding` apply unless a file is recognizably of another type than the training
    files. `sheet` and `vocabulary` apply only to the formats that use them.
    """
    if not (selected := _get_explicit_values(training.get("settings", {}))):
        return {}
    files = list_files(paths)
    trained_formats = {*training.get("detected_formats", ()), selected.get("format")} - {None}
    if trained_formats and {_detect_format(f, {}) for f in files} - {"text", *trained_formats}:
        selected.pop("format", None)
        selected.pop("encoding", None)
    formats = {path: _detect_format(path, selected) for path in files}
    if "xlsx" not in formats.values():
        selected.pop("sheet", None)
    if all(find_word_list(path) for path in files if formats[path] in BAG_OF_WORDS_FORMATS):
        selected.pop("vocabulary", None)
    return selected
