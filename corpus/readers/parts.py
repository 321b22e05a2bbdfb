"""The parts of an input: runs of files that one rank can read without reading any other part."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from topicmill.common.errors import TopicmillError
from topicmill.corpus.formats.registry import read_batches
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.lines import BlockTask, InputFile, PendingBatch
from topicmill.corpus.settings import InputSettings

BatchGroup = list[PendingBatch]  # consecutive, and parsed into one batch
_COMPRESSION_RATIO, _FILE_OVERHEAD_BYTES = 3, 256


class SourceFile(NamedTuple):
    file: InputFile
    format_name: str
    directory: Path | None  # the input that contains it, if it is not an input itself
    size: int  # 0 for a stream
    version: tuple[int, ...]  # the times at which its content and its inode last changed

    @classmethod
    def inspect(cls, file: InputFile, format_name: str, directory: Path | None) -> "SourceFile":
        if file.path == lines.STDIN:
            return cls(file, format_name, directory, 0, ())
        with file.translate_errors():
            status = file.path.stat()
        version = status.st_mtime_ns, status.st_ctime_ns
        return cls(file, format_name, directory, status.st_size, version)

    @property
    def estimated_size(self) -> int:
        """The approximate bytes to parse."""
        suffixes = *lines.COMPRESSION_SUFFIXES, ".zip", ".parquet", ".xlsx"
        ratio = _COMPRESSION_RATIO if self.file.path.suffix.lower() in suffixes else 1
        return _FILE_OVERHEAD_BYTES + ratio * self.size


@dataclass
class PartSummary:
    """What reading a part has found. It is complete once the part has been read to its end."""

    batch_count: int = 0
    nonempty_directories: set[Path] = field(default_factory=set)
    headers: dict[tuple[str, ...], None] = field(default_factory=dict)  # an ordered set
    skipped: Counter[str] = field(default_factory=Counter)  # besides the batches' own counts


def divide_into_parts(files: list[SourceFile]) -> list[list[SourceFile]]:
    """Combine consecutive files up to the size of a batch. A larger file is a part of its own."""
    parts, size = [list[SourceFile]()], 0
    for file in files:
        if (size := size + (file_size := file.estimated_size)) > lines.BATCH_BYTES and parts[-1]:
            parts.append([])
            size = file_size
        parts[-1].append(file)
    return parts


def create_empty_input_error(name: object) -> TopicmillError:
    return TopicmillError(f"{name}: empty: the input contains no documents")


def require_documents(batches: Iterable[PendingBatch], name: object) -> Iterator[PendingBatch]:
    """Yield `batches`, and then raise if the input `name` has no documents."""
    size = 0
    for pending in batches:
        size += pending.size
        yield pending
    if not size:
        raise create_empty_input_error(name)


def read_files(
    files: list[SourceFile], settings: InputSettings, summary: PartSummary
) -> Iterator[tuple[str, PendingBatch]]:
    """Yield each batch with the name of its format."""
    for file, format_name, directory, *_ in files:
        batches = read_batches(file, format_name, settings, is_member=directory is not None)
        for pending in batches if directory else require_documents(batches, file):
            if directory and pending.size:
                summary.nonempty_directories.add(directory)
            yield format_name, pending


def group_batches(
    batches: Iterable[tuple[str, PendingBatch]], summary: PartSummary, groups_blocks: bool = True
) -> Iterator[BatchGroup]:
    """Group small batches of the same format, since each batch has a fixed overhead.

    Unless `groups_blocks`, each block of lines is a group, as it is in a file that ranks divide.
    """
    group, size, previous_format = list[PendingBatch](), 0, ""
    for format_name, pending in batches:
        is_full = size + pending.size > lines.BATCH_BYTES
        is_separate = isinstance(pending.parse, BlockTask) and not groups_blocks
        if group and (is_full or is_separate or format_name != previous_format):
            yield group
            group, size = [], 0
        group.append(pending)
        size, previous_format = size + pending.size, format_name
        if pending.size:
            summary.headers[tuple(pending.column_names)] = None
    if group:
        yield group
