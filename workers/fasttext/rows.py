"""The row layout of a fastText model, and the expected number of SGD steps on each row.

One matrix holds the rows of the words, then those of the used buckets, then the output layer.
"""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.common.thread_pool import ThreadPool
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.settings import InputSettings
from topicmill.kernels.fasttext.huffman import build_huffman_tree
from topicmill.kernels.fasttext.ngrams import UNUSED_BUCKET, RowLists
from topicmill.kernels.simd import round_up_to_lanes
from topicmill.kernels.text.strings import Strings
from topicmill.models.fasttext.hyperparameters import (
    CorpusStatistics,
    choose_classifier_defaults,
    resolve_hyperparameters,
)
from topicmill.models.fasttext.lexicon import (
    EMPTY_ROW_LISTS,
    END_OF_SENTENCE,
    Lexicon,
    WordFeatures,
    assign_bucket_rows,
)
from topicmill.models.fasttext.model import VectorModel
from topicmill.models.fasttext.settings import VectorSettings
from topicmill.models.initial_model import InitialModel
from topicmill.models.loading import load_vector_model

_MAX_SAMPLE_TOKENS = 1 << 25  # a larger corpus is sampled, and is assumed to use every bucket
_RANGE_TOKENS = 1 << 20
_MIN_NEGATIVE_TABLE_SIZE = 1 << 20
_NEGATIVE_TABLE_SEGMENTS = 16  # each is a stratified sample, which one thread shuffles


class ModelRows:
    """The hyperparameters, lexicon and labels of a job, with the statistics of its rows.

    `input_steps` is the expected number of updates of each input row in a pass. `word_row_lists`
    lists the input rows of each corpus word, and `size` is the total number of rows.
    """

    def __init__(
        self,
        corpus: PackedCorpus,
        model_name: str,
        settings: VectorSettings,
        input_settings: InputSettings,
        initial_model: InitialModel | None,
    ) -> None:
        self.initial_model = initial_model.vector_model if initial_model else None
        self.corpus = corpus
        self._label_field = input_settings.label_field or ""
        self._corpus_words = corpus.read_word_strings()
        is_classifier, defaults = model_name == "classifier", {}
        if is_classifier:
            defaults = self._select_labels(settings) | {"label": input_settings.label}
        self.pretrained: VectorModel | None = None
        if settings.pretrained_vectors:
            self.pretrained = load_vector_model(Path(settings.pretrained_vectors))
            defaults["dim"] = dim = self.pretrained.dim
            if settings.dim not in (None, dim):
                raise TopicmillError(f"--dim {settings.dim}: {self.pretrained.path} has {dim}")
        self.hyperparameters = resolve_hyperparameters(model_name, settings, defaults)
        self.width = round_up_to_lanes(self.hyperparameters.dim)  # of a row, with SIMD padding
        self._select_words()
        self._select_buckets()
        self.output_counts = self.label_counts if is_classifier else self.word_counts
        self.input_count = len(self.input_steps)
        self.size = self.input_count + len(self.output_counts)

    def _select_labels(self, settings: VectorSettings) -> dict[str, Any]:
        """Select the labels that get an output row, and return the classifier's defaults."""
        counts = self.corpus.modalities[self._label_field]
        names = self.corpus.read_words(self._label_field)
        order = np.argsort(-counts, kind="stable")
        order = order[counts[order] >= settings.min_count_label]
        if len(order) < 2:
            cause = f"--min-count-label leaves {len(order)}"
            if len(counts) <= 1:
                cause = f"there is only {names[0]!r}"
            raise TopicmillError(f"a classifier needs at least two labels, but {cause}")
        self.labels, self.label_counts = [names[index] for index in order], counts[order]
        self._label_indices = np.full(len(counts), -1)
        self._label_indices[order] = np.arange(len(order))
        ranges = self.corpus.split_into_ranges(self.corpus.n_tokens // _MAX_SAMPLE_TOKENS + 1)
        sizes = (np.minimum(np.diff(self.read_labels([span]).starts), 2) for span in ranges)
        histogram = np.sum([np.bincount(part, minlength=3) for part in sizes], axis=0)
        multilabel_fraction = histogram[2] / histogram[1:].sum()
        token_count = self.corpus.word_counts.sum()
        token_bytes = np.average(self._corpus_words.sizes, weights=self.corpus.word_counts)
        statistics = CorpusStatistics(len(order), multilabel_fraction, token_count, token_bytes)
        return choose_classifier_defaults(statistics, settings)

    def read_labels(self, ranges: list[range]) -> RowLists:
        labels = self.corpus.read_documents(ranges, self._label_field)
        labels = labels.remap_words(self._label_indices)
        return RowLists(labels.starts, labels.words.view(np.int32))

    def compute_learning_rate_scales(self) -> np.ndarray:
        """Return each input row's relative step size, the square of its IDF."""
        idf = np.log1p(self.corpus.n_documents / (1 + self.input_steps))
        return (idf**2).astype(np.float32)

    def _select_words(self) -> None:
        """Build the lexicon. The corpus's words are sorted by count, so a prefix is selected."""
        params, counts = self.hyperparameters, self.corpus.word_counts
        self.frequent_word_count = int(np.count_nonzero(counts >= params.min_count))
        if self.frequent_word_count < 2 - params.is_classifier:
            raise TopicmillError(
                f"too few words occur {params.min_count} times or more; lower --min-count"
            )
        words = self._corpus_words.take(np.arange(self.frequent_word_count))
        self.lexicon = Lexicon(words, params.make_hashing(np.zeros(0, np.int32)))
        models = self.pretrained, self.initial_model
        inherited = [model.lexicon.words for model in models if model]
        for extra_words in [END_OF_SENTENCE] * params.is_classifier + inherited:
            new_words = extra_words.take(np.flatnonzero(self.lexicon.get_word_ids(extra_words) < 0))
            words = Strings.concatenate([words, new_words])
            self.lexicon = replace(self.lexicon, words=words)
        padding = words.size - self.frequent_word_count
        self.word_counts = np.pad(counts[: self.frequent_word_count], (0, padding))
        if params.is_classifier:
            self.word_counts[self.lexicon.get_word_ids(END_OF_SENTENCE)] += self.corpus.n_documents

    @cached_property
    def keep_probabilities(self) -> np.ndarray:
        """The probability that subsampling keeps a token of each word, for embeddings."""
        params, counts = self.hyperparameters, self.corpus.word_counts
        ratio = params.t * counts.sum() / counts
        probabilities = np.minimum(np.sqrt(ratio) + ratio, 1) if params.t else np.ones(len(counts))
        return (probabilities * (counts >= params.min_count)).astype(np.float32)

    def _select_buckets(self) -> None:
        """Count the steps per pass on each word and bucket, then drop the unused buckets."""
        params, corpus, n_words = self.hyperparameters, self.corpus, self.lexicon.words.size
        all_buckets = np.arange(n_words, n_words + params.bucket, dtype=np.int32)
        full_lexicon = replace(self.lexicon, hashing=params.make_hashing(all_buckets))
        if params.is_classifier:
            features = full_lexicon.compute_word_features(self._corpus_words)
            row_lists = features.row_lists
            token_counts = np.append(corpus.word_counts, corpus.n_documents)
        else:
            word_ids = np.arange(self.frequent_word_count)
            row_lists = full_lexicon.list_word_rows(self._corpus_words.take(word_ids))
            token_counts = (self.keep_probabilities * corpus.word_counts)[word_ids]
        row_steps = np.repeat(token_counts, np.diff(row_lists.starts))
        steps = np.bincount(row_lists.rows, row_steps, n_words + params.bucket)
        del row_steps
        if params.word_ngrams > 1:
            steps += self._count_word_ngram_steps(full_lexicon, features.hashes)
        buckets = np.flatnonzero(steps[n_words:])
        if self.initial_model:
            buckets = np.union1d(buckets, self.initial_model.lexicon.list_used_buckets())
        self.input_steps = np.concatenate([steps[:n_words], steps[n_words + buckets]])
        rows = assign_bucket_rows(params.bucket, buckets, n_words, UNUSED_BUCKET)
        self.lexicon = replace(self.lexicon, hashing=params.make_hashing(rows))
        row_map = np.concatenate([np.arange(n_words, dtype=np.int32), rows])
        self.word_row_lists = RowLists(row_lists.starts, row_map[row_lists.rows])
        self.hashes = features.hashes if params.is_classifier else np.zeros(0, np.uint64)

    def _count_word_ngram_steps(self, full_lexicon: Lexicon, hashes: np.ndarray) -> np.ndarray:
        corpus, stride = self.corpus, -(-self.corpus.n_tokens // _MAX_SAMPLE_TOKENS)
        steps = np.zeros(full_lexicon.words.size + self.hyperparameters.bucket)
        steps[full_lexicon.words.size :] = stride > 1
        range_count = corpus.n_tokens // _RANGE_TOKENS + 1
        features = WordFeatures(EMPTY_ROW_LISTS, hashes)
        for span in corpus.split_into_ranges(range_count, slice(None, None, stride)):
            documents = corpus.read_documents([span])
            row_lists = full_lexicon.list_document_rows(features, documents, np.arange(len(span)))
            np.add.at(steps, row_lists.rows, float(stride))
        return steps

    @cached_property
    def tree_parents(self) -> np.ndarray:
        counts = self.output_counts if self.hyperparameters.loss == "hs" else np.ones(1)
        return build_huffman_tree(counts).parents

    @property
    def _negative_distribution(self) -> np.ndarray:
        roots = np.sqrt(self.output_counts)
        return roots / roots.sum()

    @cached_property
    def negative_table_size(self) -> int:
        size = max(_MIN_NEGATIVE_TABLE_SIZE, 16 * int(np.count_nonzero(self.output_counts)))
        return size * (self.hyperparameters.loss == "ns")

    def sample_negatives(self, rng: np.random.Generator, pool: ThreadPool) -> np.ndarray:
        """Return a shuffled table in which each output's frequency is its sampling probability."""
        segment_count, size = _NEGATIVE_TABLE_SEGMENTS, self.negative_table_size
        if not size:
            return np.zeros(0, np.int32)
        ends = np.rint(size * self._negative_distribution.cumsum()).astype(np.int64)
        table, rngs = (
            np.empty((segment_count, size // segment_count), np.int32),
            rng.spawn(segment_count),
        )

        def fill_segment(index: int) -> None:
            counts = np.diff((ends + index) // segment_count, prepend=0)
            table[index] = np.repeat(np.arange(len(ends), dtype=np.int32), counts)
            rngs[index].shuffle(table[index])

        pool.map(fill_segment, range(segment_count))
        return table.ravel()

    def _count_targets(self) -> np.ndarray:
        """Return the expected number of predictions of each word or label in a pass."""
        params, targets = self.hyperparameters, self.output_counts.astype(np.float64)
        if not params.is_classifier:
            frequent = slice(self.frequent_word_count)
            targets[frequent] *= self.keep_probabilities[frequent]
            targets *= params.ws + 1 if params.model == "skipgram" else 1
        return targets

    @cached_property
    def _node_steps(self) -> np.ndarray:
        """The number of predictions per pass that visit each inner node of the Huffman tree."""
        size = len(self.output_counts)
        targets, steps = self._count_targets(), np.zeros(size)
        edges = self.tree_parents[:size]
        while len(edges):
            nodes, targets = edges[edges >= 0] >> 1, targets[edges >= 0]
            steps += np.bincount(nodes, targets, size)
            edges = self.tree_parents[size + nodes]
        return steps

    def compute_expected_steps(self) -> np.ndarray:
        """Return the expected number of updates of each row in a pass."""
        params, targets = self.hyperparameters, self._count_targets()
        if params.loss == "ns":
            targets += params.neg * targets.sum() * self._negative_distribution
        elif params.loss == "hs":
            targets = self._node_steps
        else:
            targets[:] = self.corpus.n_documents
        return np.concatenate([self.input_steps, targets])

    @cached_property
    def sorted_steps(self) -> np.ndarray:
        """The values of `compute_expected_steps`, in descending order."""
        return np.sort(self.compute_expected_steps().astype(np.float32))[::-1]

    def compute_untrained_loss(self) -> float:
        """Return the mean loss when all scores are 0."""
        params, size = self.hyperparameters, len(self.output_counts)
        if params.loss == "hs":  # the mean number of binary decisions in a prediction
            return float(self._node_steps.sum() / self._count_targets().sum()) * math.log(2)
        decision_count = {"ns": params.neg + 1, "ova": size}.get(params.loss, math.log2(size))
        return decision_count * math.log(2)
