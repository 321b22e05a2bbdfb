"""Dividing the input's batches among the ranks.

A batch is the same on every layout. A rank reads whole parts, unless one is too large for an even
division. Such a part is first indexed, so that any rank can load any of its batches.
"""

import codecs
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from topicmill.corpus.packed.spool import BatchKey, JournalIndex, PartEnd
from topicmill.corpus.packed.workspace import Record, Workspace, append_record, assign_ranks
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.lines import BlockTask, InputFile, LineBlock, PendingBatch
from topicmill.corpus.readers.parts import BatchGroup, PartSummary
from topicmill.corpus.readers.reader import CorpusReader
from topicmill.corpus.tokens import Batch
from topicmill.kernels.ragged import compute_offsets

MAX_IMBALANCE = 0.2  # the fraction by which a rank's input may exceed the mean
GroupLoader = Callable[[], BatchGroup]


class _StagedPart(NamedTuple):
    """A part that can only be read in order. One rank has copied its unparsed batches."""

    summary: PartSummary
    records: list[Record]

    @property
    def sizes(self) -> list[int]:
        return [record.size for record in self.records]

    def load_group(self, index: int) -> BatchGroup:
        return self.records[index].load()


class _LineFile(NamedTuple):
    """An uncompressed file of lines, whose batches are byte ranges."""

    summary: PartSummary
    file: InputFile
    parse_block: Callable[[LineBlock], Batch]
    offsets: np.ndarray = np.zeros(1, np.int64)  # of each block, and of the end of the file
    first_lines: np.ndarray = np.zeros(0, np.int64)  # the line number of each block

    @property
    def sizes(self) -> list[int]:
        return np.diff(self.offsets).tolist()

    def load_group(self, index: int) -> BatchGroup:
        content = self.file.read_range(*self.offsets[index : index + 2].tolist())
        content = content if index else content.removeprefix(codecs.BOM_UTF8)
        block = LineBlock.from_bytes(self.file, int(self.first_lines[index]), content)
        return [PendingBatch(block.size, BlockTask(self.parse_block, block))]

    def locate_blocks(self, chunks: np.ndarray, file_size: int) -> "_LineFile":
        """Return a copy with the blocks of `read_blocks`. `chunks` has rows of `_scan_chunk`."""
        line_counts, first_ends, last_ends = chunks[chunks[:, 0] > 0].T
        offsets, first_lines = np.append(0, last_ends), 1 + compute_offsets(line_counts)
        first_line_sizes = np.append(first_ends, file_size) - offsets
        for index in np.flatnonzero(first_line_sizes > lines.MAX_DOCUMENT_BYTES):
            cause = lines.format_size_limit_message()
            raise self.file.create_error(f"line {first_lines[index]}", cause)
        if offsets[-1] < file_size:  # the last line has no newline
            offsets = np.append(offsets, file_size)
        self.summary.batch_count = len(offsets) - 1
        return self._replace(offsets=offsets, first_lines=first_lines)


def _scan_chunk(file: InputFile, start: int, stop: int) -> tuple[int, int, int]:
    """Return the number of newlines in a byte range, and the offsets after the first and last."""
    chunk = file.read_range(start, stop)
    return (
        lines.count_newlines(chunk),
        start + chunk.find(b"\n") + 1,
        start + chunk.rfind(b"\n") + 1,
    )


class InputDivision:
    """Gives each rank consecutive batches. If `is_reread`, a stream is kept for a second pass."""

    def __init__(self, workspace: Workspace, reader: CorpusReader, is_reread: bool) -> None:
        self._workspace, self._reader = workspace, reader
        self._keeps_stream = is_reread and reader.is_stream
        self._part_sizes = [sum(file.estimated_size for file in part) for part in reader.parts]
        self._indexed_parts: dict[int, _StagedPart | _LineFile] = {}

    def _select_large_parts(self, part_indices: list[int]) -> list[int]:
        """Return those of `part_indices` that this rank indexes."""
        workspace, rank_count = self._workspace, self._workspace.communicator.size
        if self._reader.needs_single_reader:
            return part_indices if rank_count > 1 and workspace.communicator.rank == 0 else []
        sizes = [self._part_sizes[index] for index in part_indices]
        loads = np.bincount(assign_ranks(sizes, rank_count), sizes, rank_count)
        if loads.max() <= (1 + MAX_IMBALANCE) * loads.mean():
            return []
        limit = max(MAX_IMBALANCE * loads.mean(), lines.BATCH_BYTES)
        large = [index for index in part_indices if self._part_sizes[index] > limit]
        return workspace.get_share(large, [self._part_sizes[index] for index in large])

    def _stage_groups(
        self, groups: Iterable[BatchGroup], records: list[Record]
    ) -> Iterator[BatchGroup]:
        """Yield each group after writing it to a file. Its location is appended to `records`."""
        with self._workspace.create_file("staged") as file:
            for group in groups:
                records.append(append_record(file, group))
                yield group

    def _index_part(self, part_index: int) -> _StagedPart | _LineFile:
        groups, summary = self._reader.open_part(part_index)
        first_groups, records = list(islice(groups, 1)), list[Record]()
        for (size, task, _), *_ in first_groups:
            is_divisible = size and not self._reader.needs_single_reader
            if is_divisible and isinstance(task, BlockTask):
                file = self._reader.parts[part_index][0].file  # a large file is alone in its part
                if file.has_addressable_lines():
                    return _LineFile(summary, file, task.parse_block)
        for _ in self._stage_groups(chain(first_groups, groups), records):
            self._workspace.check_other_ranks()
        return _StagedPart(summary, records)

    def _locate_blocks(self, files: dict[int, _LineFile]) -> dict[int, _LineFile]:
        """Count the lines of `files` on all ranks, since ids and errors need line numbers."""
        workspace, step = self._workspace, lines.BATCH_BYTES
        sizes = {index: self._reader.parts[index][0].size for index in files}
        chunks = [
            (files[index].file, start, min(start + step, size))
            for index, size in sizes.items()
            for start in range(0, size, step)
        ]

        def scan_share() -> np.ndarray:
            share = workspace.get_share(chunks, [stop - start for _, start, stop in chunks])
            rows = list(workspace.map_in_order(lambda chunk: _scan_chunk(*chunk), share))
            return np.array(rows, np.int64).reshape(-1, 3)

        ends = np.cumsum([-(-size // step) for size in sizes.values()])
        scans = np.split(np.concatenate(workspace.run_on_all(scan_share)), ends[:-1])
        return workspace.run_on_root(
            lambda: {
                index: files[index].locate_blocks(rows, sizes[index])
                for index, rows in zip(files, scans, strict=True)
            }
        )

    def assign_batches(self, finished: JournalIndex) -> list[tuple[int, int | None]]:
        """Return this rank's unfinished work as part and batch indices. Collective.

        A batch index of None stands for the whole part.
        """
        indexed = self._indexed_parts
        part_indices = [i for i in range(len(self._part_sizes)) if not finished.is_part_complete(i)]

        def index_parts() -> dict[int, _StagedPart | _LineFile]:
            selected = self._select_large_parts(part_indices)
            return {index: self._index_part(index) for index in selected if index not in indexed}

        results = self._workspace.run_on_all(index_parts)
        new_parts = {index: part for result in results for index, part in result.items()}
        indexed |= new_parts
        if files := {i: part for i, part in new_parts.items() if isinstance(part, _LineFile)}:
            indexed |= self._locate_blocks(files)
        sizes = dict[tuple[int, int | None], int]()
        for part_index in part_indices:
            if part_index not in indexed:
                sizes[part_index, None] = self._part_sizes[part_index]
                continue
            for batch_index, size in enumerate(indexed[part_index].sizes):
                if (part_index, batch_index) not in finished.records:
                    sizes[part_index, batch_index] = size
        return self._workspace.get_share(list(sizes), list(sizes.values()))

    def iterate_batches(
        self, share: list[tuple[int, int | None]], finished: JournalIndex
    ) -> Iterator[tuple[BatchKey, GroupLoader] | PartEnd]:
        """Yield the batches of `share` that are not `finished`, and the summaries of the parts."""
        if self._workspace.communicator.rank == 0:
            yield from (PartEnd(index, part.summary) for index, part in self._indexed_parts.items())
        for part_index, batch_index in share:
            if batch_index is None:
                yield from self._read_part(part_index, finished)
            else:
                part = self._indexed_parts[part_index]
                yield (part_index, batch_index), partial(part.load_group, batch_index)

    def _read_part(
        self, part_index: int, finished: JournalIndex
    ) -> Iterator[tuple[BatchKey, GroupLoader] | PartEnd]:
        groups, summary = self._reader.open_part(part_index)
        if self._keeps_stream:
            staged = self._indexed_parts[part_index] = _StagedPart(summary, [])
            groups = self._stage_groups(groups, staged.records)
        for batch_index, group in enumerate(groups):
            if (part_index, batch_index) not in finished.records:
                yield (part_index, batch_index), group.copy
        yield PartEnd(part_index, summary)
