"""A bounded sample of raw input files, with the fraction of the input that it covers."""

import io
import random
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from topicmill.common.errors import TopicmillError
from topicmill.corpus.formats.registry import (
    BAG_FORMATS,
    BAG_OF_WORDS_FORMATS,
    read_batches,
)
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.in_memory import InMemoryDocuments
from topicmill.corpus.readers.lines import InputFile, PendingBatch
from topicmill.corpus.readers.parts import SourceFile
from topicmill.corpus.readers.reader import CorpusReader
from topicmill.corpus.settings import InputSettings

SAMPLE_BYTES = 32 << 20  # of uncompressed input
MAX_SAMPLE_FILES = 5000
COMPRESSED_PREFIX_BYTES = 2 << 20
MAX_PARTIAL_FRACTION = 0.99  # of a file that has unread batches


class RawSample(InMemoryDocuments):
    """Batches from the input files, in the form of an input for packing."""

    def __init__(self, batches: list[PendingBatch], formats: set[str], scale: float) -> None:
        self.items, self._formats = batches, formats
        self.columns = () if formats & BAG_OF_WORDS_FORMATS else None  # no word order
        self.scale = scale  # the size of the input relative to the sample

    @property
    def has_tokens(self) -> bool:
        return bool(self._formats & BAG_FORMATS)

    def split_into_batches(self, settings: InputSettings) -> Iterator[PendingBatch]:
        return iter(self.items)


def _measure_compression_ratio(path: Path) -> float:
    """Decompress a prefix of the file. A stream's position would include its read-ahead."""
    with path.open("rb") as file:
        prefix = file.read(COMPRESSED_PREFIX_BYTES)
    byte_count, truncated_file = 0, InputFile(path, stream=io.BufferedReader(io.BytesIO(prefix)))
    with suppress(TopicmillError), truncated_file.open_binary() as stream:
        while chunk := stream.read(1 << 16):
            byte_count += len(chunk)
    return max(byte_count / len(prefix), 1)


def _estimate_fraction_read(source: SourceFile, batches: list[PendingBatch]) -> float:
    """Return the part of the file that its first `batches` make up."""
    if source.format_name == "parquet":
        import polars as pl  # slow to import

        row_count = pl.scan_parquet(source.file.path, glob=False).select(pl.len()).collect().item()
        return float(sum(batch.parse().ids.size for batch in batches) / row_count)
    read_bytes = sum(batch.size for batch in batches)
    if zipfile.is_zipfile(source.file.path):
        with zipfile.ZipFile(source.file.path) as archive:
            return read_bytes / sum(info.file_size for info in archive.infolist())
    return read_bytes / (source.size * _measure_compression_ratio(source.file.path))


def _read_head(
    source: SourceFile, settings: InputSettings, max_bytes: float
) -> tuple[list[PendingBatch], float]:
    """Return the first batches of a file, and the fraction of the file that they cover."""
    batches, byte_count = list[PendingBatch](), 0
    for batch in read_batches(source.file, source.format_name, settings, bool(source.directory)):
        if byte_count >= max_bytes:
            return batches, min(_estimate_fraction_read(source, batches), MAX_PARTIAL_FRACTION)
        batches.append(batch)
        # A spreadsheet is in memory as a whole, and its size on disk says little about its text.
        byte_count += batch.size * (source.format_name != "xlsx")
    return batches, 1


def sample_inputs(inputs: list[Path], settings: InputSettings) -> RawSample | None:
    """Return the first batches of randomly chosen files, or None if those are the whole input."""
    reader = CorpusReader(inputs, settings)
    if reader.is_stream:
        raise TopicmillError(f"{reader.name}: includes a stream, which only the job may read")
    sources = [source for part in reader.parts for source in part]
    chosen = random.Random(0).sample(sources, min(len(sources), MAX_SAMPLE_FILES))
    heads, fractions, remaining_bytes = dict[str, list[PendingBatch]](), [], SAMPLE_BYTES
    is_small = sum(source.size for source in sources) < SAMPLE_BYTES
    for source in chosen:
        max_bytes = remaining_bytes if is_small else SAMPLE_BYTES / len(chosen)
        batches, fraction = _read_head(source, settings, max_bytes)
        heads.setdefault(source.format_name, []).extend(batches)
        fractions.append(fraction)
        if (remaining_bytes := remaining_bytes - sum(batch.size for batch in batches)) <= 0:
            break
    if sum(fractions) == len(sources):
        return None
    batches = []
    for head in filter(None, heads.values()):  # a full batch is not merged with another format's
        batches += [head[0]._replace(size=lines.BATCH_BYTES), *head[1:]]
    read_bytes = sum(f * source.size for f, source in zip(fractions, chosen, strict=False))
    scale = sum(source.size for source in sources) / max(read_bytes, 1)
    return RawSample(batches, set(heads), scale)
