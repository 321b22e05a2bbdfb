"""A trained fastText classifier."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from topicmill.corpus.readers.labels import split_labels
from topicmill.corpus.readers.text_batches import map_text_batches
from topicmill.corpus.tokens import Texts
from topicmill.kernels.fasttext.huffman import (
    HuffmanTree,
    build_huffman_tree,
    find_most_probable_leaves,
)
from topicmill.kernels.fasttext.losses import SIGMOID_RANGE, SIGMOID_STEPS
from topicmill.kernels.simd import round_up_to_lanes
from topicmill.models.fasttext.lexicon import EMPTY_ROW_LISTS
from topicmill.models.fasttext.model import VectorModel
from topicmill.models.matrices import find_top_columns, sum_row_lists


def _pad_columns(matrix: np.ndarray) -> np.ndarray:
    return np.pad(matrix, ((0, 0), (0, round_up_to_lanes(matrix.shape[1]) - matrix.shape[1])))


def _compute_table_sigmoid(scores: np.ndarray) -> np.ndarray:
    """Reproduce fastText's sigmoid lookup table, whose steps far exceed rounding errors."""
    clipped = np.clip(scores, -SIGMOID_RANGE, SIGMOID_RANGE) + SIGMOID_RANGE
    values = 1 / (1 + np.exp(SIGMOID_RANGE - np.floor(clipped * SIGMOID_STEPS) / SIGMOID_STEPS))
    return np.where(np.abs(scores) > SIGMOID_RANGE, scores > 0, values)


@dataclass(frozen=True, repr=False, eq=False)
class Classifier(VectorModel):
    """A fastText text classifier. `VectorModel` documents the inherited members.

    Attributes
    ----------
    labels : list of str
        The labels without their prefix, sorted by descending frequency.
    label_counts : ndarray of shape (n_labels,)
        The number of occurrences of each label in the training corpus.
    """

    labels: list[str]
    label_counts: np.ndarray

    def _average_rows(self, matrix: np.ndarray, texts: Texts) -> np.ndarray:
        """Average the rows of each text's words and n-grams. Subwords are summed once per word."""
        if prefix := self.recipe.label:
            texts = split_labels(texts, prefix)[0]
        words, documents = self.tokenizer.tokenize(texts)
        features = self.lexicon.compute_word_features(words)
        doc_indices = np.arange(texts.size)
        sums, counts = np.zeros(1, np.float32), np.zeros(1)
        if self.recipe.maxn:
            word_sums = sum_row_lists(matrix, *features.row_lists)
            sizes = np.diff(features.row_lists.starts).astype(np.float32)[:, np.newaxis]
            sums, counts = (
                sum_row_lists(array, *documents[:2]) + array[-1] for array in (word_sums, sizes)
            )
            features = features._replace(row_lists=EMPTY_ROW_LISTS)
        row_lists = self.lexicon.list_document_rows(features, documents, doc_indices)
        means = sum_row_lists(matrix, *row_lists)
        means += sums
        means /= np.maximum(counts + np.diff(row_lists.starts)[:, np.newaxis], 1, dtype=np.float32)
        return means

    def _compute_text_vectors(self, texts: Texts) -> np.ndarray:
        return self._average_rows(self.inputs, texts)

    @cached_property
    def _row_scores(self) -> np.ndarray | None:
        """Each input row's score for each label, or None unless that halves the row width."""
        if self.recipe.loss == "hs" or round_up_to_lanes(len(self.labels)) > self.dim / 2:
            return None
        weights = _pad_columns(self.outputs.T)
        starts = range(0, len(self.inputs), step := 1 << 14)
        return np.concatenate([self.inputs[start : start + step] @ weights for start in starts])

    @cached_property
    def _tree(self) -> tuple[HuffmanTree, np.ndarray]:
        return build_huffman_tree(self.label_counts), _pad_columns(self.outputs)

    def _search_tree(self, top: int, texts: Texts) -> tuple[np.ndarray, np.ndarray]:
        tree, outputs = self._tree
        hidden = _pad_columns(self._compute_text_vectors(texts))
        heap = np.empty(len(self.labels) + 1, np.int32), np.empty(len(self.labels) + 1, np.float32)
        label_ids = np.empty((texts.size, top), np.int64)
        probabilities = np.empty((texts.size, top), np.float32)
        find_most_probable_leaves(tree.children, outputs, hidden, heap, label_ids, probabilities)
        return label_ids, probabilities

    def _score_labels(self, top: int, texts: Texts) -> tuple[np.ndarray, np.ndarray]:
        if self._row_scores is None:
            scores = self._compute_text_vectors(texts) @ self.outputs.T
        else:
            scores = self._average_rows(self._row_scores, texts)[:, : len(self.labels)]
        label_indices = find_top_columns(scores, top)
        top_scores = np.take_along_axis(scores, label_indices, axis=1)
        if self.recipe.loss != "softmax":
            return label_indices, _compute_table_sigmoid(top_scores)
        totals = np.exp(scores - top_scores[:, :1]).sum(axis=1, keepdims=True)
        return label_indices, np.exp(top_scores - top_scores[:, :1]) / totals

    def predict(
        self, texts: Iterable[str], top: int = 1, threads: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict the most probable labels of each text.

        Parameters
        ----------
        texts : iterable of str
            The documents to classify.
        top : int, default=1
            The number of labels per text, which is capped at the number of labels.
        threads : int, optional
            The number of threads. By default it depends on the available CPUs.

        Returns
        -------
        labels : ndarray of shape (n_texts, top), dtype object
            The labels, sorted by descending probability.
        probabilities : ndarray of shape (n_texts, top)
            Their probabilities. With the losses `ova` and `ns`, each is an independent sigmoid.
        """
        label_indices, probabilities = self.rank_labels(texts, top, threads)
        return self._label_array[label_indices], probabilities

    def rank_labels(
        self, texts: Iterable[str] | Texts, top: int, threads: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `predict`, with indices into `labels` instead of strings."""
        if top < 1:
            raise ValueError(f"top must be at least 1, got {top}")
        self._row_scores  # noqa: B018 (fill the cache before the threads read it)
        top = min(top, len(self.labels))
        is_hierarchical = self.recipe.loss == "hs"
        rank_batch = partial(self._search_tree if is_hierarchical else self._score_labels, top)
        cost = ((top if is_hierarchical else len(self.labels)) + self.dim) // 4
        batches = map_text_batches(rank_batch, texts, cost, threads, self.training)
        label_indices, probabilities = map(np.concatenate, zip(*batches, strict=True))
        return label_indices, probabilities

    @cached_property
    def _label_array(self) -> np.ndarray:
        return np.array(self.labels, object)
