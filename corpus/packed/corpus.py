"""The packed corpus: documents as word ids in one HDF5 file. See docs/reference/files.md."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import h5py
import numpy as np

from topicmill.common.checksums import PinnedFile
from topicmill.common.errors import CorruptFileError, TopicmillError, reporting_read_errors
from topicmill.common.hdf5 import CHUNK_LENGTH, FileFormat
from topicmill.common.hdf5_chunks import ChunkLayout
from topicmill.corpus.settings import TEXT, TRANSACTION_TYPE_FIELD
from topicmill.corpus.string_dataset import StringDataset, read_strings
from topicmill.corpus.text.tokenizer import Tokenizer
from topicmill.corpus.tokens import Batch, Documents, Tokens
from topicmill.corpus.vocabulary import Vocabulary
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.strings import Strings

CORPUS_FORMAT = FileFormat("topicmill corpus", 2)
# Ranges are assigned round-robin, since the parts of a corpus can differ in cost and content.
RANGES_PER_BLOCK = 32
SAMPLE_STRIDE = 1 << 10  # documents between the token offsets that are kept in memory
TEXT_GROUP = f"modalities/{TEXT}"


def write_vocabulary(file: h5py.Group, words: Strings, tokenizer: Tokenizer) -> None:
    StringDataset(file, "vocabulary").append(words)
    file.attrs["tokenizer"] = json.dumps(asdict(tokenizer))


def read_tokenizer(file: h5py.Group) -> Tokenizer:
    return Tokenizer(**json.loads(file.attrs["tokenizer"]))


def read_vocabulary(file: h5py.Group) -> Vocabulary:
    return Vocabulary(read_strings(file["vocabulary"]).decode_all(), read_tokenizer(file))


class LengthHistogram(NamedTuple):
    """Document lengths as a histogram, which stays small however many documents there are."""

    lengths: np.ndarray
    document_counts: np.ndarray  # of each length

    def sum_over_documents(self, values: Any) -> float:
        """Return the sum over all documents of `values`, which has one entry per length."""
        return float((self.document_counts * np.asarray(values, np.float64)).sum())


class PackedCorpus:
    """A reader that loads ranges of documents on demand, and keeps no per-document data.

    Every read is from the file that it first opened, even if `path` is replaced or deleted.
    """

    def __init__(self, path: Path) -> None:
        self._file = PinnedFile(path)
        with CORPUS_FORMAT.open(self._file) as file:
            self.fingerprint: str = file.attrs["fingerprint"]
            self.tokenizer = read_tokenizer(file)
            self.settings: dict[str, Any] = json.loads(file.attrs["settings"])
            self.skipped: dict[str, int] = json.loads(file.attrs["skipped"])
            self.dropped: dict[str, int] = json.loads(file.attrs["dropped"])
            self.languages: list[str] = json.loads(file.attrs["languages"])
            self.has_word_order: bool = json.loads(file.attrs["in_order"])  # not bags of words
            self.sources: dict[str, list[Any]] = json.loads(file.attrs["sources"])
            groups = {group.attrs.get("name", TEXT): group for group in file["modalities"].values()}
            self._groups = {name: group.name for name, group in groups.items()}
            self._layouts = {
                name: {
                    key: ChunkLayout.from_dataset(group[key]) if self._file.has_checksums else None
                    for key in group.keys() & Documents._fields
                }
                for name, group in groups.items()
            }
            self.has_transactions = any("marks" in group for group in groups.values())
            self.is_weighted = "weights" in groups.pop(TEXT)
            self.tokenizers = {name: read_tokenizer(group) for name, group in groups.items()}
            self.tokenizers[TEXT] = self.tokenizer
            # Each modality's word counts, the text's first.
            self.modalities: dict[str, np.ndarray] = {TEXT: file["word_counts"][:]}
            self.modalities |= {name: groups[name]["word_counts"][:] for name in sorted(groups)}
            self._sizes = {name: len(counts) for name, counts in self.modalities.items()}
            types = self.modalities.pop(TRANSACTION_TYPE_FIELD, None)
            self.n_transactions = 0 if types is None else int(types.sum())
            starts = file[TEXT_GROUP]["starts"]
            offset_samples = []
            histogram = Counter[int]()
            for first in range(0, len(starts) - 1, CHUNK_LENGTH):
                chunk = starts[first : first + CHUNK_LENGTH + 1]
                offset_samples.append(chunk[:-1:SAMPLE_STRIDE].copy())
                lengths, documents = np.unique(np.diff(chunk), return_counts=True)
                histogram.update(dict(zip(lengths.tolist(), documents.tolist(), strict=True)))
            self.n_documents, self.n_tokens = len(starts) - 1, int(starts[-1])
        self._offset_samples = np.concatenate(offset_samples)
        self._added_words = dict[str, list[str]]()
        self.length_histogram = LengthHistogram(*np.array(sorted(histogram.items())).T.copy())
        self.n_empty_documents = histogram[0]

    @property
    def path(self) -> Path:
        return self._file.path

    @property
    def fields(self) -> list[str]:
        """The names of all stored fields, the text first."""
        return list(self._sizes)

    @property
    def word_counts(self) -> np.ndarray:
        return self.modalities[TEXT]

    @property
    def n_words(self) -> int:
        return len(self.word_counts)

    def read_word_strings(self, modality: str = TEXT) -> Strings:
        added = Strings.from_iterable(self._added_words.get(modality, []))
        if modality not in self._groups:
            return added
        with CORPUS_FORMAT.open(self._file) as file:
            group = file if modality == TEXT else file[self._groups[modality]]
            return Strings.concatenate([read_strings(group["vocabulary"]), added])

    def read_words(self, modality: str = TEXT) -> list[str]:
        return self.read_word_strings(modality).decode_all()

    def extend_vocabulary(self, modality: str, words: list[str], min_count: int = 0) -> Self:
        """Return a view in which `modality` has all of `words`, with counts >= `min_count`."""
        view, existing = copy.copy(self), self.read_words(modality)
        known = set(existing)
        added = [word for word in words if word not in known]
        counts = np.pad(self.modalities.get(modality, np.zeros(0, np.int64)), (0, len(added)))
        if min_count:
            counts = np.maximum(counts, min_count * np.isin(existing + added, words))
        all_added = self._added_words.get(modality, []) + added
        view._added_words = self._added_words | {modality: all_added}
        view.modalities = self.modalities | {modality: counts}
        return view

    def exclude_modalities(self, names: Collection[str]) -> Self:
        """Return a view whose `modalities` omit `names`."""
        view = copy.copy(self)
        view.modalities = {n: counts for n, counts in self.modalities.items() if n not in names}
        return view

    @contextmanager
    def _open_arrays(self, modality: str) -> Iterator[Callable[[str, int, int], np.ndarray]]:
        """Yield a function that reads a slice of an array of `modality`, by name and bounds.

        It bypasses h5py, whose lock would serialize the threads, unless the file has no trailer
        and only HDF5 can verify its chunks.
        """
        if not self._file.has_checksums:
            with CORPUS_FORMAT.open(self._file) as file:
                datasets = dict(file[self._groups[modality]])
                yield lambda name, start, stop: datasets[name][start:stop]
            return
        layouts: dict[str, Any] = self._layouts[modality]
        with self._file.open_stream() as stream:
            yield lambda name, start, stop: layouts[name].read_slice(stream, int(start), int(stop))

    def split_into_ranges(self, count: int, selection: slice = slice(None)) -> list[range]:
        """Split the documents into `count` ranges with about equal token counts.

        Only the ranges in the slice `selection` are computed and returned.
        """
        cut_indices = np.add.outer(np.array(range(count)[selection]), [0, 1])
        tokens = cut_indices * (self.n_tokens / count)
        samples = np.maximum(self._offset_samples.searchsorted(tokens) - 1, 0)
        bounds = np.empty_like(cut_indices)
        with self._open_arrays(TEXT) as read_slice:
            for sample in np.unique(samples):
                first, is_selected = sample * SAMPLE_STRIDE, samples == sample
                starts = read_slice("starts", first, first + SAMPLE_STRIDE + 1)
                bounds[is_selected] = first + starts.searchsorted(tokens[is_selected])
        bounds[cut_indices == count] = self.n_documents
        return [range(*ends) for ends in bounds.tolist()]

    def get_worker_blocks(
        self, worker: int, worker_count: int, block_count: int
    ) -> list[list[range]]:
        """Return the document ranges of each of the `block_count` blocks of `worker`."""
        range_count = RANGES_PER_BLOCK * worker_count * block_count
        ranges = self.split_into_ranges(range_count, slice(worker, None, worker_count))
        return [ranges[block::block_count] for block in range(block_count)]

    def read_documents(self, ranges: list[range], modality: str = TEXT) -> Documents:
        if modality not in self._groups:
            return Documents(np.zeros(sum(map(len, ranges)) + 1, np.int64), np.zeros(0, np.uint32))
        with self._open_arrays(modality) as read_slice:
            starts = [read_slice("starts", span.start, span.stop + 1) for span in ranges]
            fields = {
                name: np.concatenate([read_slice(name, ends[0], ends[-1]) for ends in starts])
                for name in self._layouts[modality].keys() - {"starts"}
            }
        documents = Documents(compute_offsets(np.concatenate(list(map(np.diff, starts)))), **fields)
        if documents.words.max(initial=0) >= self._sizes[modality]:
            raise CorruptFileError(f"{self.path}: damaged: a word id exceeds the vocabulary size")
        return documents

    def read_ids(self, document_range: range) -> Strings:
        with CORPUS_FORMAT.open(self._file) as file:
            return read_strings(file["ids"], document_range.start, document_range.stop)

    def split_into_batch_ranges(self) -> list[range]:
        """Return document ranges with about as many tokens as a reader's batches."""
        return self.split_into_ranges(self.n_tokens // (4 * CHUNK_LENGTH) + 1)

    def iterate_batches(self) -> Iterator[Batch]:
        """Yield the documents as batches, like `CorpusReader`."""
        words = {name: self.read_word_strings(name) for name in self.fields}
        for document_range in self.split_into_batch_ranges():
            fields = {}
            for name, strings in words.items():
                documents = self.read_documents([document_range], name)
                fields[name] = Tokens(strings, documents).drop_unused_words()
            yield Batch(self.read_ids(document_range), fields.pop(TEXT), fields)


def open_if_packed(inputs: list[Path]) -> PackedCorpus | None:
    """Open the packed corpus that `inputs` name, or return None if all are raw files."""
    for path in inputs:
        with reporting_read_errors(path):
            is_packed = path.suffix.lower() in (".h5", ".hdf5") or h5py.is_hdf5(path)
        if is_packed:
            if len(inputs) > 1:
                raise TopicmillError(f"{path}: a packed corpus must be the only input")
            return PackedCorpus(path)
    return None


def format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
