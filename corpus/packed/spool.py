"""The tokenized batches. They are kept in journals, so that a killed job's work can be reused."""

import pickle
import struct
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from topicmill.corpus.packed.workspace import Record, Workspace
from topicmill.corpus.readers.parts import PartSummary
from topicmill.corpus.text.language_detection import LanguageStatistics
from topicmill.corpus.tokens import Batch

R = TypeVar("R")
BatchKey = tuple[int, int]  # the index of a part of the input, and of a batch within that part
JOURNAL_VERSION = 1  # raise it when the classes in a journal, or the batches of an input, change
_HEADER = struct.Struct("<QQI")  # the sizes of an entry's two pickles, and their CRC-32


class BatchTotals(NamedTuple):
    """What is counted when a batch is tokenized."""

    key: BatchKey
    skipped: Counter[str]
    dropped: dict[str, Counter[str]]  # for each free-text modality
    statistics: dict[str, LanguageStatistics]  # for each free-text modality
    counter_bytes: int  # the memory for counting the batch's words


class PartEnd(NamedTuple):
    """States that a part has been read. Some of its batches may not be in a journal yet."""

    part_index: int
    summary: PartSummary


class JournalEntry(NamedTuple):
    description: BatchTotals | PartEnd
    pieces: list[bytes]  # the header, the pickled description and the pickled batch

    @classmethod
    def encode(cls, description: BatchTotals | PartEnd, batch: Batch | None) -> "JournalEntry":
        first, second = (pickle.dumps(x, pickle.HIGHEST_PROTOCOL) for x in (description, batch))
        header = _HEADER.pack(len(first), len(second), zlib.crc32(second, zlib.crc32(first)))
        return cls(description, [header, first, second])


class JournalIndex:
    """The location of each batch of one or more journals, and the sums of their counts."""

    def __init__(self) -> None:
        self.records: dict[BatchKey, Record] = {}
        self.summaries: dict[int, PartSummary] = {}  # by part index
        self.skipped = Counter[str]()
        self.dropped = defaultdict[str, Counter[str]](Counter)
        self.statistics = defaultdict[str, LanguageStatistics](LanguageStatistics)
        self.counter_bytes = 0

    @classmethod
    def read(cls, path: Path) -> "JournalIndex":
        """Index the entries of a journal up to the first that is truncated or corrupt."""
        index, file_size = cls(), path.stat().st_size
        with path.open("rb") as file:
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                first_size, second_size, checksum = _HEADER.unpack(header)
                if not 0 < first_size + second_size <= file_size - file.tell():
                    break
                first, second = file.read(first_size), file.read(second_size)
                if zlib.crc32(second, zlib.crc32(first)) != checksum:
                    break
                index._add_entry(pickle.loads(first), file, second_size)
        return index

    def append(self, journal: BinaryIO, entry: JournalEntry) -> None:
        """Write `entry` to `journal`, and index it."""
        journal.writelines(entry.pieces)
        journal.flush()
        self._add_entry(entry.description, journal, len(entry.pieces[-1]))

    def _add_entry(self, description: BatchTotals | PartEnd, file: BinaryIO, size: int) -> None:
        """Index the entry that ends at the position of `file`, and whose batch has `size` bytes."""
        if isinstance(description, PartEnd):
            self.summaries[description.part_index] = description.summary
        else:
            self.records[description.key] = Record(file.name, file.tell() - size, size)
            self._add_totals(description)

    def _add_totals(self, other: "BatchTotals | JournalIndex") -> None:
        self.skipped += other.skipped
        self.counter_bytes += other.counter_bytes
        for name in other.dropped:
            self.dropped[name] += other.dropped[name]
            self.statistics[name] += other.statistics[name]

    def merge(self, other: "JournalIndex") -> None:
        """Add `other`, unless it repeats a batch, as data that a failed host wrote late can."""
        if self.records.keys().isdisjoint(other.records.keys()):
            self.records |= other.records
            self.summaries |= other.summaries
            self._add_totals(other)

    def is_part_complete(self, part_index: int) -> bool:
        if (summary := self.summaries.get(part_index)) is None:
            return False
        return all((part_index, index) in self.records for index in range(summary.batch_count))


class Spool:
    """All tokenized batches, in input order. Each rank processes a consecutive share."""

    def __init__(self, workspace: Workspace, index: JournalIndex) -> None:
        self.workspace, self.index = workspace, index
        self._records = [index.records[key] for key in sorted(index.records)]

    @cached_property
    def _share(self) -> list[Record]:
        return self.workspace.get_share(self._records, [record.size for record in self._records])

    def map_share(self, task: Callable[[Batch], R]) -> Iterator[R]:
        """Yield the result of `task` for each of this rank's batches."""
        return self.workspace.map_in_order(lambda record: task(record.load()), self._share)

    def map_sample(self, task: Callable[[Batch], R], stride: int) -> Iterator[R]:
        """Yield the result of `task` for every `stride`-th batch of the whole corpus."""
        records = self._records[::stride]
        return self.workspace.map_in_order(lambda record: task(record.load()), records)
