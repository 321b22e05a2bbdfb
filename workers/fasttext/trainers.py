"""One thread's training on a block of documents, for embeddings and for classifiers."""

from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from topicmill.corpus.tokens import Documents
from topicmill.kernels.fasttext import classify, sgd
from topicmill.kernels.fasttext.layers import Layer
from topicmill.kernels.fasttext.losses import OutputLayer, make_output_layer
from topicmill.kernels.fasttext.ngrams import RowLists
from topicmill.kernels.ragged import compute_balanced_cuts, compute_offsets
from topicmill.kernels.simd import allocate_aligned_zeros
from topicmill.models.fasttext.lexicon import WordFeatures
from topicmill.workers.fasttext.merge_schedule import RANK_THRESHOLD
from topicmill.workers.fasttext.rows import ModelRows

MAX_SEGMENT_LENGTH = 1024  # longer documents are split, as in fastText; no window spans segments
# The limit above RANK_THRESHOLD, where short rounds must have equal lengths and mix documents.
MAX_DISTRIBUTED_SEGMENT_LENGTH = 256
MAX_UNFLUSHED_STEPS = 64  # on the thread-local copies of one row, summed over the threads
# The output rows' fraction of a normalized step. Zero-initialized inputs can fit any output rows.
OUTPUT_STEP_FRACTION = 0.01


class Batch(NamedTuple):
    doc_indices: np.ndarray  # int64, in the trainer's block
    seed: np.uint64


class BlockTrainer(ABC):
    """Create it on the thread that uses it, so that its buffers are on that thread's NUMA node."""

    _lengths: np.ndarray  # of the block's documents

    def __init__(self, rows: ModelRows, layer: Layer, negatives: np.ndarray) -> None:
        self._rows, params = rows, rows.hyperparameters
        outputs = self._get_output_rows(layer)
        self._outputs = make_output_layer(
            params.loss, outputs, params.neg, negatives, rows.tree_parents
        )
        self._buffer = np.zeros(0, np.int32)

    def _get_output_rows(self, layer: Layer) -> Layer:
        weights, width, slots, marks = layer
        outputs = slice(self._rows.input_count, self._rows.size)
        if slots is None:
            return Layer(weights[outputs], width, None, marks[outputs])
        return Layer(weights, width, slots[outputs], marks[outputs])

    def _prepare_outputs(self, layer: Layer, seed: np.uint64) -> OutputLayer:
        self._outputs.cursor[0] = int(seed) % max(int(self._outputs.cursor[1]), 1)
        return self._outputs._replace(**self._get_output_rows(layer)._asdict())

    def _get_buffer(self, size: int) -> np.ndarray:
        """Return `size` int32 cells, which the next call reuses."""
        if len(self._buffer) < size:
            self._buffer = np.empty(size + size // 4, np.int32)
        return self._buffer[:size]

    @abstractmethod
    def load_block(self, ranges: list[range], rank_count: int) -> None:
        """Load the documents in `ranges`, for a pass that was started on `rank_count` ranks."""

    @abstractmethod
    def mark_rows(self, layer: Layer, batch: Batch) -> None:
        """Mark the rows of `layer` that `train_batch` will read."""

    @abstractmethod
    def train_batch(
        self, layer: Layer, batch: Batch, rates: sgd.LearningRateRange
    ) -> tuple[float, int]:
        """Train `layer` in one kernel call, and return the sum and the count of the losses."""

    def flush_local_rows(self, layer: Layer) -> None:  # noqa: B027 (embeddings have none)
        """Add the changes of this thread's private copies to the rank's shared rows."""

    def _list_trainable_documents(self) -> np.ndarray:
        return np.arange(len(self._lengths))

    def split_into_rounds(self, rng: np.random.Generator, round_count: int) -> list[np.ndarray]:
        """Shuffle the block's documents, and split them into rounds of similar token counts."""
        doc_indices = rng.permutation(self._list_trainable_documents())
        cuts = compute_balanced_cuts(compute_offsets(self._lengths[doc_indices] + 1), round_count)
        return [doc_indices[start:stop] for start, stop in pairwise(cuts)]

    def sample_documents(self, token_count: int) -> np.ndarray:
        """Return the indices of a fixed random sample of the block with about `token_count`."""
        doc_indices = np.random.default_rng(0).permutation(self._list_trainable_documents())
        offsets = compute_offsets(self._lengths[doc_indices] + 1)
        return doc_indices[: offsets.searchsorted(token_count)]


class EmbeddingTrainer(BlockTrainer):
    def __init__(self, rows: ModelRows, layer: Layer, negatives: np.ndarray) -> None:
        super().__init__(rows, layer, negatives)
        cells = allocate_aligned_zeros(
            (2 * rows.hyperparameters.ws + 1) * 2 * rows.width, np.float32
        )
        self._scratch = cells.reshape(-1, 2 * rows.width)
        self._is_cbow = rows.hyperparameters.model == "cbow"

    def load_block(self, ranges: list[range], rank_count: int) -> None:
        block = self._rows.corpus.read_documents(ranges)
        is_large_job = rank_count > RANK_THRESHOLD
        max_length = MAX_DISTRIBUTED_SEGMENT_LENGTH if is_large_job else MAX_SEGMENT_LENGTH
        cuts = np.arange(0, len(block.words), max_length)
        is_too_long = block.lengths[block.starts.searchsorted(cuts, "right") - 1] > max_length
        self._documents = Documents(np.union1d(block.starts, cuts[is_too_long]), block.words)
        self._lengths = self._documents.lengths

    def _prepare_arguments(
        self, layer: Layer, batch: Batch
    ) -> tuple[Layer, RowLists, OutputLayer, sgd.TextBatch]:
        rows, (starts, words, *_), (doc_indices, seed) = self._rows, self._documents, batch
        capacity = self._lengths[doc_indices].sum() + 1
        windows = sgd.Windows(*self._get_buffer(3 * capacity).reshape(3, -1))
        parameters = rows.keep_probabilities, rows.hyperparameters.ws, seed
        text = sgd.TextBatch(starts, words, doc_indices, *parameters, windows)
        return layer, rows.word_row_lists, self._prepare_outputs(layer, seed), text

    def mark_rows(self, layer: Layer, batch: Batch) -> None:
        sgd.mark_embedding_rows(*self._prepare_arguments(layer, batch), self._is_cbow)

    def train_batch(
        self, layer: Layer, batch: Batch, rates: sgd.LearningRateRange
    ) -> tuple[float, int]:
        kernel = sgd.train_cbow if self._is_cbow else sgd.train_skipgram
        return kernel(*self._prepare_arguments(layer, batch), rates, self._scratch)


class ClassifierTrainer(BlockTrainer):
    def __init__(
        self,
        rows: ModelRows,
        layer: Layer,
        negatives: np.ndarray,
        row_scales: np.ndarray,
        local_rows: np.ndarray,
        thread_index: int,
        thread_count: int,
    ) -> None:
        """This thread trains private copies of the input rows with the indices `local_rows`."""
        super().__init__(rows, layer, negatives)
        offset = rows.size + thread_index * len(local_rows)
        layer.weights[offset:][: len(local_rows)] = bases = layer.weights[local_rows]
        steps, max_steps = np.zeros(len(local_rows), np.int32), MAX_UNFLUSHED_STEPS // thread_count
        self._copies = classify.ThreadLocalRows(offset, local_rows, bases, steps, max_steps)
        output_fraction = 1.0 if rows.pretrained else OUTPUT_STEP_FRACTION
        occurrences = np.zeros(len(row_scales), np.float32)
        self._scaling = classify.StepScaling(row_scales, occurrences, output_fraction)

    def _redirect_to_copies(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows`, with this thread's copies in place of their originals."""
        first_row, originals, *_ = self._copies
        if not len(originals):
            return rows
        row_map = np.arange(self._rows.input_count, dtype=np.int32)
        row_map[originals] = first_row + np.arange(len(originals))
        return row_map[rows]

    def load_block(self, ranges: list[range], rank_count: int) -> None:
        """Hash the n-grams once per block, because hashing takes as long as a training pass."""
        rows, params = self._rows, self._rows.hyperparameters
        documents, buckets = rows.corpus.read_documents(ranges), rows.lexicon.hashing.bucket_rows
        if params.word_ngrams > 1:
            buckets = self._redirect_to_copies(buckets)
        starts, word_rows = rows.word_row_lists
        features = WordFeatures(RowLists(starts, self._redirect_to_copies(word_rows)), rows.hashes)
        lexicon = replace(rows.lexicon, hashing=params.make_hashing(buckets))
        doc_indices = np.arange(len(documents.lengths))
        self._row_lists = lexicon.list_document_rows(features, documents, doc_indices)
        self._row_counts = np.diff(self._row_lists.starts)
        self._lengths, self._labels = documents.lengths, rows.read_labels(ranges)

    def _list_trainable_documents(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self._labels.starts))

    def _prepare_arguments(
        self, layer: Layer, batch: Batch
    ) -> tuple[Layer, OutputLayer, classify.LabelledBatch]:
        slots = self._get_buffer(self._row_counts[batch.doc_indices].sum())
        documents = classify.LabelledBatch(self._row_lists, self._labels, *batch, slots)
        return layer, self._prepare_outputs(layer, batch.seed), documents

    def mark_rows(self, layer: Layer, batch: Batch) -> None:
        classify.mark_classifier_rows(*self._prepare_arguments(layer, batch))

    def train_batch(
        self, layer: Layer, batch: Batch, rates: sgd.LearningRateRange
    ) -> tuple[float, int]:
        arguments = self._prepare_arguments(layer, batch)
        return classify.train_classifier(*arguments, rates, self._scaling, self._copies)

    def flush_local_rows(self, layer: Layer) -> None:
        if len(self._copies.originals):
            classify.flush_thread_local_rows(layer.weights, self._copies)
