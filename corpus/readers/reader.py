"""Resolving input paths, and reading their documents in batches."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from topicmill.common.errors import TopicmillError
from topicmill.common.threads import map_in_order
from topicmill.corpus.formats.registry import (
    BAG_FORMATS,
    BAG_OF_WORDS_FORMATS,
    INPUT_FORMATS,
    detect_format,
)
from topicmill.corpus.formats.word_lists import find_word_list
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.archives import get_skip_reason
from topicmill.corpus.readers.field_names import normalize_name
from topicmill.corpus.readers.in_memory import IN_MEMORY_INPUT, InMemoryDocuments
from topicmill.corpus.readers.labels import extract_labels
from topicmill.corpus.readers.lines import STDIN, InputFile, PendingBatch
from topicmill.corpus.readers.parts import (
    BatchGroup,
    PartSummary,
    SourceFile,
    create_empty_input_error,
    divide_into_parts,
    group_batches,
    read_files,
    require_documents,
)
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.tokens import Batch, Tokens
from topicmill.corpus.transactions import group_transaction_rows
from topicmill.kernels.ragged import split_by_size
from topicmill.kernels.text.strings import Strings

R = TypeVar("R")
# A dict maps each path to the name from which its document ids are generated.
Inputs = list[Path] | dict[Path, Path] | InMemoryDocuments


# The formats to which each format-specific setting applies.
_SETTING_FORMATS = {
    "vocabulary": BAG_OF_WORDS_FORMATS,
    "sheet": {"xlsx"},
    "transaction": set(INPUT_FORMATS) - {"text", *BAG_FORMATS},
}


def expand_patterns(inputs: Iterable[Path]) -> list[Path]:
    """Return `inputs` with each glob pattern replaced by its sorted matches."""
    paths = []
    for path in inputs:
        exists = path == STDIN or path.exists()
        matches = [path] if exists else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise TopicmillError(f"{path}: no such file or directory")
        matched = set(matches)  # ** matches both a directory and its contents
        paths += [p for p in matches if p.parent == p or p.parent not in matched]
    return paths


def describe_inputs(inputs: Inputs) -> str:
    if isinstance(inputs, InMemoryDocuments):
        return str(IN_MEMORY_INPUT)
    return ", ".join(str(InputFile(path)) for path in [*inputs][:3]) + ", …" * (len(inputs) > 3)


def get_input_paths(inputs: Inputs) -> list[Path]:
    return [] if isinstance(inputs, InMemoryDocuments) else list(inputs)


def get_size_and_mtime(path: Path) -> list[int]:
    """Return the total bytes and the latest modification time (ns) of a file or directory."""
    entries = path.rglob("*") if path.is_dir() else [path]
    stats = [entry.stat() for entry in entries if entry.is_file()]
    latest_mtime = max((stat.st_mtime_ns for stat in stats), default=0)
    return [sum(stat.st_size for stat in stats), latest_mtime]


class CorpusReader:
    """A reader of `inputs`, which consist of parts. `skipped` counts skipped items by category.

    An unpickled copy can parse any batch, and can read any part unless `needs_single_reader`.
    """

    def __init__(self, inputs: Inputs, settings: InputSettings, needs_fields: bool = True) -> None:
        self._settings = settings
        self._needs_fields = needs_fields
        self.skipped = Counter[str]()
        self.name, self.sources = describe_inputs(inputs), dict[str, Any]()
        self._documents: InMemoryDocuments | None = None
        self._started_part: tuple[Iterator[BatchGroup], PartSummary] | None = None
        files, self._directories = list[SourceFile](), list[Path]()
        if isinstance(inputs, InMemoryDocuments):
            self._has_tokens, self.has_word_order = inputs.has_tokens, inputs.columns is None
            self._documents, self.is_stream = inputs, True
        else:
            paths = expand_patterns(inputs)
            self.is_stream = any(p == STDIN or not (p.is_file() or p.is_dir()) for p in paths)
            self._directories = list(filter(Path.is_dir, paths))
            files = self._find_files(paths, inputs if isinstance(inputs, dict) else {})
            if not self.is_stream:  # record the paths from which the documents can be reread
                self.sources = {str(p.absolute()): [*get_size_and_mtime(p), str(p)] for p in paths}
        self.needs_single_reader = self.is_stream or bool(settings.transaction)
        self.parts = [files] if self.needs_single_reader else divide_into_parts(files)

    def __getstate__(self) -> dict[str, Any]:
        local_names = "_documents", "_started_part", "_all_rows", "first_batch"
        return vars(self) | dict.fromkeys(local_names)

    def _find_files(self, paths: list[Path], names: dict[Path, Path]) -> list[SourceFile]:
        id_names = [names.get(path, path) for path in paths] if len(paths) > 1 else [None]
        files = [
            SourceFile.inspect(file, format_name, None if file.path == path else path)
            for path, id_name in zip(paths, id_names, strict=True)
            for file, format_name in self._list_files(path, id_name)
        ]
        formats = {file.format_name for file in files}
        self._has_tokens = bool(formats & BAG_FORMATS)
        self.has_word_order = not formats & BAG_OF_WORDS_FORMATS
        for name, supported in _SETTING_FORMATS.items():
            if getattr(self._settings, name) and not formats & supported:
                cause = f"--{name} applies only to the formats {', '.join(sorted(supported))}"
                raise TopicmillError(f"{self.name}: {cause}; specify the format with --format")
        self._check_directories({file.directory for file in files})
        return files

    @property
    def is_pretokenized(self) -> bool:
        """Whether the input format provides tokens, which need no tokenization."""
        if self._settings.transaction:
            return isinstance(self._all_rows.texts, Tokens)
        return self._has_tokens

    @cached_property
    def _all_rows(self) -> Batch:
        """Every transaction row in one batch, since a document's rows need not be adjacent."""
        batches = list(map(self.parse_group, self._read_groups(0, summary := PartSummary())))
        self._check_contents([summary])
        rows = Batch.concatenate(batches)
        for name, field in rows.fields.items():
            if self._needs_fields and not len(field.documents.words):
                raise TopicmillError(f"{self.name}: no row has a value in {name!r}")
        return rows

    def _batch_transactions(self, summary: PartSummary) -> Iterator[BatchGroup]:
        batch = group_transaction_rows(self._all_rows, self._settings)
        summary.skipped += Counter(batch.skipped)
        for document_range in split_by_size(batch.texts.sizes + 64, lines.BATCH_BYTES):
            yield [PendingBatch.from_batch(lines.BATCH_BYTES, batch.take_range(document_range))]

    def _list_files(self, path: Path, name: Path | None) -> list[tuple[InputFile, str]]:
        """Return each file in `path` with its format. `name`, if any, prefixes document ids."""
        encoding = self._settings.encoding
        if not path.is_dir():
            file = InputFile(path, encoding, f"{name}:" * bool(name))
            return [(file, detect_format(path, self._settings))]
        files = []
        for entry in sorted(path.rglob("*"), key=attrgetter("parts")):  # Paths compare slowly
            relative_path = entry.relative_to(path)
            if entry.is_dir():
                if entry.is_symlink():
                    self.skipped["links to directories"] += 1
                elif not os.access(entry, os.R_OK | os.X_OK):  # rglob would silently skip it
                    raise TopicmillError(f"{entry}: Permission denied")
            elif reason := get_skip_reason(relative_path):
                self.skipped[reason] += 1
            else:
                prefix = f"{(name / relative_path if name else relative_path).as_posix()}:"
                file = InputFile(entry, encoding, prefix)
                files.append((file, detect_format(entry, self._settings)))
        bag_files = (file for file, format_name in files if format_name in BAG_OF_WORDS_FORMATS)
        word_lists = {find_word_list(file.path) for file in bag_files}
        return [(file, format_name) for file, format_name in files if file.path not in word_lists]

    def _read_groups(self, part_index: int, summary: PartSummary) -> Iterator[BatchGroup]:
        if self._documents:
            batches = self._documents.split_into_batches(self._settings)
            return group_batches((("", p) for p in require_documents(batches, self.name)), summary)
        files = self.parts[part_index]
        return group_batches(read_files(files, self._settings, summary), summary, len(files) > 1)

    def open_part(self, part_index: int) -> tuple[Iterator[BatchGroup], PartSummary]:
        """Return an iterator over a part's unparsed batches, and the summary that it fills in."""
        if part_index == 0 and (started_part := self._started_part):
            self._started_part = None
            return started_part
        summary = PartSummary()

        def iterate_groups() -> Iterator[BatchGroup]:
            for group in (
                self._batch_transactions(summary)
                if self._settings.transaction
                else self._read_groups(part_index, summary)
            ):
                summary.batch_count += 1
                yield group

        return iterate_groups(), summary

    def finish_reading(self, summaries: list[PartSummary]) -> None:
        """Add the counts of all parts' `summaries` to `skipped`, and check the input as a whole."""
        for summary in summaries:
            self.skipped += summary.skipped
        if not self._settings.transaction:  # whose rows were checked before they were grouped
            self._check_contents(summaries)

    def _check_directories(self, nonempty: Container[Path | None]) -> None:
        for directory in self._directories:
            if directory not in nonempty:
                raise create_empty_input_error(directory)

    def _check_contents(self, summaries: list[PartSummary]) -> None:
        self._check_directories({path for s in summaries for path in s.nonempty_directories})
        headers = [header for summary in summaries for header in summary.headers]
        if self._needs_fields and all(headers):
            self._check_date_column(list(dict.fromkeys(chain.from_iterable(headers))))

    def _check_date_column(self, column_names: list[str]) -> None:
        """Raise if no table has --date-field. A modality may be absent when a model is updated."""
        name = self._settings.date_field
        if not name or name in self._settings.modality_weights:
            return
        if normalize_name(name) not in map(normalize_name, column_names):
            cause = f"no column {name!r} among {column_names[:100]}; correct --date-field"
            raise TopicmillError(f"{self.name}: {cause}")

    def parse_group(self, group: BatchGroup) -> Batch:
        batch, settings = Batch.concatenate([pending.parse() for pending in group]), self._settings
        if settings.label_field and not settings.transaction:
            return extract_labels(batch, settings.label_field, settings.label)
        return batch

    @cached_property
    def first_batch(self) -> Batch:
        """The first part's first batch, which is not consumed: `open_part` still yields it."""
        groups, summary = self.open_part(0)
        first_groups = list(islice(groups, 1))
        self._started_part = chain(first_groups, groups), summary
        if not first_groups:
            return Batch(Strings.from_iterable([]), Strings.from_iterable([]))
        return self.parse_group(first_groups[0])

    def map_batches(self, task: Callable[[Batch], R], threads: int | None) -> Iterator[R]:
        """Yield `task(batch)` for every batch, in order."""

        def iterate_groups() -> Iterator[BatchGroup]:
            summaries = []
            for groups, summary in map(self.open_part, range(len(self.parts))):
                yield from groups
                summaries.append(summary)
            self.finish_reading(summaries)

        def process_group(group: BatchGroup) -> tuple[R, Batch]:
            batch = self.parse_group(group)
            return task(batch), batch

        for result, batch in map_in_order(process_group, iterate_groups(), threads):
            self.skipped += Counter(batch.skipped)
            yield result
