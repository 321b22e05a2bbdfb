"""Detecting whether the inputs of a resumed job are those that it started with."""

import filecmp
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from topicmill.analysis.run_files import list_setting_files
from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.readers.file_settings import list_files
from topicmill.corpus.readers.reader import expand_patterns, get_size_and_mtime
from topicmill.corpus.text.languages import parse_language_codes
from topicmill.launch.settings import PATH_SETTINGS


def _find_setting_files(options: Mapping[str, Any]) -> dict[str, Path]:
    """Return the existing files that `options` names, such as a list of stop words, by setting."""
    values = {name: value for name in PATH_SETTINGS if isinstance(value := options.get(name), str)}
    files = {name: Path(value) for name, value in values.items() if os.path.isfile(value)}  # noqa: PTH113 (the value may be too long for a name)
    stop_words = values["stop_words"] if "stop_words" in files else ""
    if stop_words and (stop_words.lower() in ("auto", "none") or parse_language_codes(stop_words)):
        del files["stop_words"]
    return files


def make_paths_absolute(options: Options) -> Options:
    """A model stores its settings, and they may be inherited in another working directory."""
    return options | {name: str(p.absolute()) for name, p in _find_setting_files(options).items()}


def are_sources_unchanged(sources: Mapping[str, list[Any]], paths: Iterable[Path]) -> bool:
    """Return whether `paths` are a packed corpus's `sources`, with the same sizes and times."""
    current = [(str(path.absolute()), get_size_and_mtime(path)) for path in expand_patterns(paths)]
    return bool(sources) and current == [(path, stamp[:-1]) for path, stamp in sources.items()]


def are_setting_files_unchanged(corpus: PackedCorpus) -> bool:
    """Return whether no file that its settings name was modified after `corpus` was packed."""
    packed_at = corpus.path.stat().st_mtime_ns
    files = filter(os.path.isfile, list_setting_files(corpus.settings))
    return all(path.stat().st_mtime_ns <= packed_at for path in files)


def has_same_content(first: Path, second: Path) -> bool:
    """Return whether both files exist and have the same bytes."""
    filecmp.clear_cache()  # it trusts sizes and times
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def compute_digest(path: Path) -> str:
    """Return the SHA-256 of the contents of a file, of a directory or of a pattern's matches."""
    digest = hashlib.sha256()
    for file_path in list_files([path]):
        try:
            with file_path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise TopicmillError(f"{file_path}: {error.strerror}") from error
    return digest.hexdigest()
