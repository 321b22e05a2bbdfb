"""Reading fastText's .bin and .ftz files. docs/reference/files.md has the layout."""

import mmap
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from topicmill.common.errors import CorruptFileError
from topicmill.corpus.settings import LABEL_PREFIX
from topicmill.corpus.text.tokenizer import Tokenizer
from topicmill.kernels.fasttext.centroids import CENTROID_COUNT
from topicmill.kernels.fasttext.losses import LOSSES
from topicmill.kernels.fasttext.ngrams import PRUNED_BUCKET
from topicmill.kernels.text.strings import Strings
from topicmill.models.fasttext.classifier import Classifier
from topicmill.models.fasttext.hyperparameters import FastTextHyperparameters
from topicmill.models.fasttext.lexicon import Lexicon, assign_bucket_rows
from topicmill.models.fasttext.model import VectorModel
from topicmill.models.fasttext.quantizer import QuantizedMatrix
from topicmill.models.model_file import FASTTEXT_MAGIC

FORMAT_VERSION = 12
MODEL_NAMES = "cbow", "skipgram", "classifier"  # numbered from 1, as LOSSES are
ARGUMENT_NAMES = (
    "dim", "ws", "passes", "min_count", "neg", "word_ngrams", "loss", "model", "bucket", "minn",
    "maxn",
)  # fmt: skip
# Struct formats of the header (version, arguments, lrUpdateRate, t), the dictionary sizes, and the
# count and type that follow each word.
HEADER_LAYOUT, SIZES_LAYOUT, ENTRY_LAYOUT = "<13id", "<3i2q", "<qb"


class _BinaryReader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._offset = path, data, len(FASTTEXT_MAGIC)
        self.section = "header"

    def require(self, condition: object, cause: str) -> None:
        if not condition:
            location = f"in its {self.section}, at byte {self._offset:,}"
            raise CorruptFileError(f"{self._path}: damaged fastText model: {cause}, {location}")

    def _skip(self, size: int) -> int:
        self.require(size >= 0, "a negative size")
        cause = f"the file is truncated at {len(self._data):,} bytes"
        self.require(self._offset + size <= len(self._data), cause)
        self._offset += size
        return self._offset - size

    def read_struct(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self._data, self._skip(struct.calcsize(layout)))

    def read_array(self, dtype: str, *shape: int) -> np.ndarray:
        """Return a view of the memory-mapped file, so only accessed rows are read."""
        start = self._skip(shape[0] * shape[1] * np.dtype(dtype).itemsize)
        return np.ndarray(shape, dtype, self._data, start)

    def read_hyperparameters(self) -> FastTextHyperparameters:
        version, *arguments, _, t = self.read_struct(HEADER_LAYOUT)
        is_supported = version in (11, FORMAT_VERSION)
        self.require(is_supported, f"version {version} is not 11 or {FORMAT_VERSION}")
        values = dict(zip(ARGUMENT_NAMES, arguments, strict=True))
        for name, choices in ("model", MODEL_NAMES), ("loss", LOSSES):
            self.require(1 <= values[name] <= len(choices), f"an unknown {name}")
            values[name] = choices[values[name] - 1]
        is_within_limits = values["word_ngrams"] <= 1000 and values["bucket"] <= 2**29
        is_valid = values["dim"] > 0 and is_within_limits
        self.require(is_valid and min(arguments) >= 0, "invalid hyperparameters")
        is_classifier = values["model"] == "classifier"
        if not values["bucket"] or (is_classifier and version == 11):
            values["maxn"] = 0
        if not values["bucket"] or not is_classifier:
            values["word_ngrams"] = 1
        return FastTextHyperparameters(**values, t=t, lr=None)

    def read_entries(self, count: int) -> tuple[list[bytes], np.ndarray]:
        data, offset, size = self._data, self._offset, struct.calcsize(ENTRY_LAYOUT)
        words, counts = [], []
        for _ in range(count):
            if not 0 <= (end := data.find(b"\0", offset)) < len(data) - size:
                self._skip(len(data))
            words.append(data[offset:end])
            counts.append(data[end + 1 : end + size])
            offset = end + 1 + size
        self._offset = offset
        return words, np.frombuffer(b"".join(counts), "<i8")

    def _read_quantized(self, codes: np.ndarray, dim: int) -> np.ndarray:
        column_count, subspace_count, width, last_width = self.read_struct("<4i")
        total_width = (subspace_count - 1) * width + last_width
        is_consistent = column_count == dim == total_width and 0 < last_width <= width
        self.require(is_consistent and subspace_count == codes.shape[1], "mismatched quantizer")
        widths = [width] * (subspace_count - 1) + [last_width]
        centroids = [self.read_array("<f4", CENTROID_COUNT, size) for size in widths]
        return QuantizedMatrix(codes, centroids).decode()

    def read_matrix(self, is_quantized: bool, expected_rows: int | None, dim: int) -> np.ndarray:
        has_norms = is_quantized and self.read_struct("?")[0]
        row_count, column_count = self.read_struct("<2q")
        has_expected_shape = column_count == dim and expected_rows in (None, row_count)
        self.require(has_expected_shape, f"unexpected shape {row_count:,} by {column_count:,}")
        if not is_quantized:
            return self.read_array("<f4", row_count, dim)
        self.require(row_count > 0, "it has no rows")
        (code_count,) = self.read_struct("<i")
        codes = self.read_array("u1", row_count, code_count // row_count)
        matrix = self._read_quantized(codes, dim)
        if has_norms:
            matrix *= self._read_quantized(self.read_array("u1", row_count, 1), 1)
        return matrix


def read_fasttext(path: Path, content_path: Path) -> VectorModel:
    """Memory-map `content_path`: `path` or its decompressed copy, which may then be deleted."""
    with content_path.open("rb") as file:
        reader = _BinaryReader(path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    params, reader.section = reader.read_hyperparameters(), "dictionary"
    size, n_words, n_labels, _, kept_count = reader.read_struct(SIZES_LAYOUT)
    reader.require(size == n_words + n_labels and n_words > 0 <= n_labels, "invalid sizes")
    reader.require(n_labels or not params.is_classifier, "a classifier with no labels")
    entries, counts = reader.read_entries(size)
    pairs = reader.read_array("<i4", max(kept_count, 0), 2)
    reader.require(((pairs >= 0) & (pairs < [params.bucket, kept_count])).all(), "invalid buckets")
    reader.section, (is_quantized,) = "input matrix", reader.read_struct("?")
    input_count = n_words + (params.bucket if kept_count < 0 else kept_count)
    inputs = reader.read_matrix(is_quantized, input_count, params.dim)
    reader.section, (is_output_quantized,) = "output matrix", reader.read_struct("?")
    output_count = n_labels if params.is_classifier else None
    outputs = reader.read_matrix(is_quantized and is_output_quantized, output_count, params.dim)

    buckets = np.arange(params.bucket) if kept_count < 0 else pairs[pairs[:, 1].argsort(), 0]
    bucket_rows = assign_bucket_rows(params.bucket, buckets, n_words, PRUNED_BUCKET)
    lexicon = Lexicon(Strings.from_bytes(entries[:n_words]), params.make_hashing(bucket_rows))
    fields = Tokenizer(pretokenized=True), lexicon, counts[:n_words], inputs
    if not params.is_classifier:
        return VectorModel(path, {}, params, *fields, outputs)
    labels = Strings.from_bytes(entries[n_words:]).decode_all()
    if all(label.startswith(LABEL_PREFIX) for label in labels):  # files do not record the prefix
        params = replace(params, label=LABEL_PREFIX)
    labels = [label.removeprefix(params.label) for label in labels]
    return Classifier(path, {}, params, *fields, outputs.copy(), labels, counts[n_words:])
