"""The base class of trained topic models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import sparse

from topicmill.common.errors import TopicmillError
from topicmill.common.threads import get_usable_cpus
from topicmill.corpus.modalities import Modality, assign_modality_ranges, join_modalities
from topicmill.corpus.readers.field_names import normalize_name
from topicmill.corpus.readers.python_inputs import TEXT_INPUT_MESSAGE, are_word_ids
from topicmill.corpus.readers.reader import Inputs
from topicmill.corpus.readers.text_batches import (
    are_strings,
    get_input_settings,
    map_text_batches,
    resolve_documents,
)
from topicmill.corpus.settings import TEXT
from topicmill.corpus.text.tokenizer import WHITESPACE_TOKENIZER, Tokenizer
from topicmill.corpus.tokens import Documents, Texts, Tokens
from topicmill.corpus.vocabulary import Vocabulary
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.float_rows import FloatRows
from topicmill.kernels.ragged import compute_balanced_cuts
from topicmill.kernels.simd import round_up_to_lanes
from topicmill.kernels.text.strings import Strings
from topicmill.models.display import MAX_DISPLAYED_ROWS, format_html_table
from topicmill.models.em.phi_store import from_csr
from topicmill.models.fasttext.model import VectorModel, create_word_only_model
from topicmill.models.matrices import compute_reciprocals, find_top_columns, normalize_sums
from topicmill.models.source import EncodedDocumentSource
from topicmill.models.topic_scores import TopicStatistics

MAX_DENSE_CELLS = 1 << 29  # of a dense words x topics array


class InferenceResult(NamedTuple):
    topics: np.ndarray  # documents x top; no columns if `proportions` has every topic
    proportions: np.ndarray
    log_likelihoods: np.ndarray
    zero_counts: np.ndarray  # for each document, the number of topics with a proportion of 0


# Arguments: the documents, their held-out words, whether to rank topics, and a zeroed output.
ThetaFitter = Callable[[Documents, Documents, bool, InferenceResult], None]


@dataclass(frozen=True, repr=False, eq=False)
class TopicModel(ABC):
    """A trained topic model, as `topicmill.load` returns it.

    Attributes
    ----------
    vocabulary : list of str
        The words of the text, in the order of their ids.
    n_topics : int
        The number of topics, at the lowest level of a hierarchy.
    alpha : ndarray of shape (n_topics,)
        The pseudo-count of each topic in a document.
    beta : float
        The pseudo-count of each word in a topic.
    training : dict
        The settings, the corpus fingerprint, the passes and the final log-likelihood.
    """

    path: Path
    training: dict[str, Any]
    encoders: dict[str, Vocabulary]  # of each modality, the text's first
    weights: dict[str, float]  # of the modalities
    _counts: dict[str, sparse.csr_array]
    beta: float
    alpha: np.ndarray

    def __repr__(self) -> str:
        model_name = self.training["settings"]["model"]
        return f"<{model_name} model: {self.n_topics:,} topics, {len(self.vocabulary):,} words>"

    def _repr_html_(self) -> str:
        sizes = self.topic_sizes / self.topic_sizes.sum()
        top = self.top_words()
        rows = (
            (t, f"{sizes[t]:.1%}", " ".join(self.vocabulary[w] for w in top[t] if w >= 0))
            for t in np.argsort(-sizes, stable=True)[:MAX_DISPLAYED_ROWS]
        )
        return format_html_table(repr(self), ["topic", "share", "words"], rows)

    @property
    def vocabulary(self) -> list[str]:
        return self.encoders[TEXT].words

    @cached_property
    def has_word_ids(self) -> bool:
        """Whether its words are numbers, as for a matrix without column names."""
        return are_word_ids(self.vocabulary)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.encoders[TEXT].tokenizer

    @property
    def levels(self) -> list["TopicModel"]:
        """The levels of its hierarchy, from the top level down to this model."""
        return [self]

    def level(self, number: int) -> "TopicModel":
        """Return the level `number` of the hierarchy, counted from 1 at the top."""
        if not 1 <= number <= len(self.levels):
            raise TopicmillError(
                f"{self.path}: has no level {number}; its lowest is {len(self.levels)}"
            )
        return self.levels[number - 1]

    @property
    def links(self) -> np.ndarray:
        """Token counts of the shape (topics of the parent level, n_topics)."""
        return np.zeros((0, self.n_topics))

    @property
    def n_topics(self) -> int:
        return self._counts[TEXT].shape[1]

    @property
    def n_background(self) -> int:
        """The number of background topics, which are the last ones."""
        return 0

    @property
    @abstractmethod
    def prior(self) -> np.ndarray:
        """The topic proportions of an empty document. All are positive."""

    @cached_property
    def modalities(self) -> list[Modality]:
        sizes = {name: len(encoder.words) for name, encoder in self.encoders.items()}
        return assign_modality_ranges(sizes, self.weights)

    def word_topic_counts(self, *, modality: str = TEXT) -> sparse.csr_array:
        """Return the token count of each word in each topic.

        Parameters
        ----------
        modality : str, default "text"
            The modality whose words are the rows.

        Returns
        -------
        scipy.sparse.csr_array of shape (n_words, n_topics)
        """
        return self._counts[modality].sorted_indices()

    @cached_property
    def topic_sizes(self) -> np.ndarray:
        """The token count of each topic."""
        return np.asarray(self._counts[TEXT].sum(axis=0, dtype=np.float64))

    def compute_topic_statistics(self, ranks: int, modality: str = TEXT) -> TopicStatistics:
        counts = self._counts[modality]
        statistics = TopicStatistics.create_empty(self.n_topics, min(ranks, counts.shape[0]))
        statistics.add_rows(SparseRows.from_csr(counts), 0)
        return statistics

    def top_words(self, count: int = 10, modality: str = TEXT) -> np.ndarray:
        """Return the most probable words of each topic.

        Parameters
        ----------
        count : int, default 10
            The number of words per topic.
        modality : str, default "text"
            The modality to take the words from.

        Returns
        -------
        ndarray of shape (n_topics, count)
            Word ids by decreasing probability, padded with -1 if a topic has too few words.
        """
        return self.compute_topic_statistics(count, modality).top_words

    def resolve_modality(self, name: str) -> str:
        """Return the model's spelling of the modality `name`."""
        for model_spelling in self.encoders:
            if normalize_name(model_spelling) == normalize_name(name):
                return model_spelling
        raise TopicmillError(f"{self.path}: has no modality {name!r}, only {list(self.encoders)}")

    def get_phi_rows(self, words: np.ndarray | slice, modality: str = TEXT) -> FloatRows:
        """Return the rows of φ for `words`, in the layout of the E-step."""
        width, inverse = round_up_to_lanes(self.n_topics), self.inverse_totals[modality]
        return from_csr(self._counts[modality][words], width, self.beta, inverse)

    @cached_property
    def inverse_totals(self) -> dict[str, np.ndarray]:
        return {
            name: compute_reciprocals(
                counts.sum(axis=0, dtype=np.float64) + self.beta * counts.shape[0]
            )
            for name, counts in self._counts.items()
        }

    @cached_property
    def embeddings(self) -> VectorModel:
        """A word's vector is max(0, ln(p(t | w) / p(t))), which is sparse."""
        if len(self.vocabulary) * self.n_topics > MAX_DENSE_CELLS:
            raise TopicmillError(
                f"{self.path}: words x topics is over the limit of {MAX_DENSE_CELLS:,} for vectors"
            )
        vectors = normalize_sums(self._counts[TEXT].astype(np.float32).toarray(), 1)
        vectors *= compute_reciprocals(self.topic_sizes / self.topic_sizes.sum())
        np.log(np.maximum(vectors, 1, out=vectors), out=vectors)
        return create_word_only_model(
            self.path, self.tokenizer, self.encoders[TEXT].word_set.strings, vectors
        )

    def similar(
        self, words: str | Sequence[str], minus: str | Sequence[str] = (), top: int = 10
    ) -> list[tuple[str, float]]:
        """Find the words with the most similar topic distributions.

        Parameters
        ----------
        words, minus : str or sequence of str
            The words whose vectors are added, and those whose vectors are subtracted.
        top : int, default 10
            The number of results.

        Returns
        -------
        list of (str, float)
            Words and their cosine similarities, in decreasing order.
        """
        return self.embeddings.similar(words, minus, top)

    def transform(self, texts: Any, threads: int | None = None, modality: str = TEXT) -> np.ndarray:
        """Infer the topic proportions of documents.

        Parameters
        ----------
        texts : object
            Any input that the estimators accept as `X`.
        threads : int, optional
            The number of threads. By default all usable CPUs.
        modality : str, default "text"
            The modality that the texts belong to.

        Returns
        -------
        ndarray of shape (n_documents, n_topics)
            Rows sum to 1. A document with no known word gets the prior's proportions.
        """
        return self._infer_texts(texts, None, threads, self.resolve_modality(modality)).proportions

    def top_topics(
        self, texts: Any, count: int = 10, threads: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Infer the largest topics of documents, without holding all their proportions.

        Parameters
        ----------
        texts : object
            Any input that the estimators accept as `X`.
        count : int, default 10
            The number of topics per document.
        threads : int, optional
            The number of threads. By default all usable CPUs.

        Returns
        -------
        topics, proportions : ndarray of shape (n_documents, count)
            Topic indices and their proportions, in decreasing order of proportion.
        """
        return self._infer_texts(texts, count, threads, TEXT)[:2]

    def rank_tokens(
        self, thetas: np.ndarray, modality: str, top: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the most probable token ids and their p(token | d), both (documents, top)."""
        scaled_thetas = thetas * self.inverse_totals[modality]
        probabilities = normalize_sums((self._counts[modality] @ scaled_thetas.T).T, 1)
        token_ids = find_top_columns(probabilities, min(top, probabilities.shape[1]))
        return token_ids, np.take_along_axis(probabilities, token_ids, axis=1).astype(np.float32)

    def _infer_texts(
        self, texts: Any, top: int | None, threads: int | None, modality: str
    ) -> InferenceResult:
        def infer_batch(batch_texts: Texts) -> InferenceResult:
            return self.infer_topics(self.encode_texts(batch_texts, modality), top, 1)

        if are_strings(resolved := resolve_documents(texts, self.has_word_ids)):
            parts = map_text_batches(infer_batch, resolved, 32 + min(self.n_topics, 1000), threads)
        else:
            inputs = cast("Inputs", resolved)
            settings = get_input_settings(self.training, inputs)
            source = EncodedDocumentSource(self, inputs, settings, threads, {modality} - {TEXT})
            parts = []
            for batch in source.iterate_batches(0):
                if modality == TEXT or modality in batch.fields:
                    documents = source.encode_batch(batch)
                else:
                    documents = self.encode_texts(batch.texts, modality)
                parts.append(self.infer_topics(documents, top, threads))
        return InferenceResult(*map(np.concatenate, zip(*parts, strict=True)))

    def tokenize_modalities(
        self, texts: Mapping[str, Texts], is_packed: bool = False
    ) -> dict[str, Tokens]:
        """Tokenize `texts` by modality as in training, but without joining phrases.

        If `is_packed`, the texts come from a packed corpus and are only split at whitespace.
        """
        tokenizers = {
            name: WHITESPACE_TOKENIZER if is_packed else encoder.tokenizer
            for name, encoder in self.encoders.items()
            if name in texts
        }
        return {name: tokenizers[name].tokenize_without_phrases(texts[name]) for name in tokenizers}

    def encode_tokens(
        self, words: dict[str, Tokens], is_packed: bool = False
    ) -> tuple[Documents, int]:
        """Return the known tokens with ids across all modalities, and the unknown token count."""
        if TEXT in words and self.has_word_ids:
            spellings, documents = words[TEXT]
            self.reject_text(spellings, np.bincount(documents.words, minlength=spellings.size))
        if TEXT in words and not is_packed:
            words = words | self.tokenizer.apply_phrases(words[TEXT])
        empty = Tokens.create_empty(next(iter(words.values())).size)
        encoders = self.encoders.items()
        parts = [encoder.encode_tokens(words.get(name, empty)) for name, encoder in encoders]
        documents = join_modalities(self.modalities, parts)
        token_count = sum(len(part.documents.words) for part in words.values())
        return documents, token_count - len(documents.words)

    def reject_text(self, words: Strings, counts: np.ndarray) -> None:
        """Raise if most tokens are not word ids. `counts` has the token count of each word."""
        is_id = np.fromiter(map(str.isdecimal, words.decode_all()), bool, words.size)
        if 2 * counts[is_id].sum() < counts.sum():
            raise TopicmillError(f"{self.path}: {TEXT_INPUT_MESSAGE}")

    def encode_texts(self, texts: Texts, modality: str = TEXT) -> Documents:
        return self.encode_tokens(self.tokenize_modalities({modality: texts}))[0]

    def infer_topics(
        self,
        documents: Documents,
        top: int | None,
        threads: int | None,
        held_out: Documents | None = None,
    ) -> InferenceResult:
        """Fit θ for encoded `documents`, and score the `held_out` words of each."""
        count = len(documents.starts) - 1
        threads = threads or len(get_usable_cpus())
        width = min(self.n_topics if top is None else top, self.n_topics)
        scored = held_out or Documents(np.zeros(count + 1, np.int64), documents.words)
        topics = np.zeros((count, 0 if top is None else width), np.int64)
        result = InferenceResult(
            topics, np.zeros((count, width), np.float32), *np.zeros((2, count))
        )
        fit = self._fit

        def fit_span(span: tuple[int, int]) -> None:
            first, last = span
            inputs = (part.take_range(range(first, last)) for part in (documents, scored))
            output = InferenceResult(*(array[first:last] for array in result))
            fit(next(inputs), next(inputs), top is not None, output)

        if threads == 1 or count == 1:
            fit_span((0, count))
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(
                    pool.map(
                        fit_span, pairwise(compute_balanced_cuts(documents.starts, 8 * threads))
                    )
                )
        return result

    @cached_property
    @abstractmethod
    def _fit(self) -> ThetaFitter: ...
