"""A trained fastText model: word vectors, text vectors and nearest-neighbour search."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.text_batches import map_text_batches, validate_texts
from topicmill.corpus.text.languages import create_word_reducer
from topicmill.corpus.text.tokenizer import Tokenizer
from topicmill.corpus.tokens import Texts
from topicmill.kernels.text.strings import Strings
from topicmill.models.display import format_html_table
from topicmill.models.fasttext.hyperparameters import FastTextHyperparameters
from topicmill.models.fasttext.lexicon import Lexicon
from topicmill.models.matrices import find_top_columns, normalize_lengths, sum_row_lists


@dataclass(frozen=True, repr=False, eq=False)
class VectorModel:
    """Word vectors, optionally composed from character n-grams as in fastText.

    `topicmill.load` returns it for a `skipgram` or `cbow` run and for .bin, .ftz and .vec files.

    Attributes
    ----------
    path : Path
        The file that the model was loaded from.
    training : dict
        The training metadata, which is empty if another tool trained the model.
    recipe : FastTextHyperparameters
        The resolved hyperparameters.
    word_counts : ndarray of shape (n_words,)
        The corpus frequency of each word of `vocabulary`.
    inputs : ndarray of shape (n_words + n_used_buckets, dim)
        The input matrix: the rows of the words, then those of the n-gram buckets.
    outputs : ndarray of shape (n_outputs, dim)
        The output matrix, with one row per word or label. It has no rows for a .vec file.
    """

    path: Path
    training: dict[str, Any]
    recipe: FastTextHyperparameters
    tokenizer: Tokenizer
    lexicon: Lexicon
    word_counts: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray

    def __repr__(self) -> str:
        size = f"{self.dim:,} dimensions, {self.lexicon.words.size:,} words"
        return f"<{self.recipe.model} model: {size}>"

    def _repr_html_(self) -> str:
        return format_html_table(repr(self), ["setting", "value"], vars(self.recipe).items())

    @property
    def dim(self) -> int:
        """The vector dimension."""
        return self.recipe.dim

    @cached_property
    def vocabulary(self) -> list[str]:
        """The words that have a row of `inputs`, in row order."""
        return self.lexicon.words.decode_all()

    def compute_word_vectors(self, words: Strings) -> np.ndarray:
        """Return the result of `word_vectors` for UTF-8 encoded `words`."""
        row_lists = self.lexicon.list_word_rows(words)
        sums = sum_row_lists(self.inputs, *row_lists)
        sums /= np.maximum(np.diff(row_lists.starts), 1).astype(np.float32)[:, np.newaxis]
        return sums

    def word_vectors(self, words: Iterable[str]) -> np.ndarray:
        """Return each word's vector: the mean of its row and its subword rows.

        Parameters
        ----------
        words : iterable of str
            The words, which are looked up without normalization.

        Returns
        -------
        vectors : ndarray of shape (n_words, dim), dtype float32
            An out-of-vocabulary word has the mean of its subword rows, or zeros if it has none.
        """
        return self.compute_word_vectors(Strings.from_iterable(validate_texts(words)))

    def transform(self, texts: Any, threads: int | None = None) -> np.ndarray:
        """Return each text's vector, as fastText's `get_sentence_vector` does.

        Parameters
        ----------
        texts : iterable of str
            The documents, in any form that the estimators accept as `X`.
        threads : int, optional
            The number of threads. By default it depends on the available CPUs.

        Returns
        -------
        vectors : ndarray of shape (n_texts, dim)
            The mean of the normalized word vectors, or for a classifier its hidden layer.
        """
        compute, cost = self._compute_text_vectors, self.dim // 4
        return np.concatenate(map_text_batches(compute, texts, cost, threads, self.training))

    def _compute_text_vectors(self, texts: Texts) -> np.ndarray:
        """Return the mean of each text's nonzero word vectors, normalized to unit length."""
        words, documents = self.tokenizer.tokenize(texts)
        vectors = normalize_lengths(self.compute_word_vectors(words))
        is_nonzero = np.array(vectors.any(axis=1, keepdims=True), np.float32)
        sums, counts = (sum_row_lists(array, *documents[:2]) for array in (vectors, is_nonzero))
        return sums / np.maximum(counts, 1)

    def normalize_words(self, words: Sequence[str]) -> list[str]:
        """Convert query words to the letter case and the stem or lemma of the vocabulary."""
        lowered = [word.lower() for word in words]
        if self.tokenizer.reduce:
            reduce_words = create_word_reducer(self.tokenizer.reduce, self.tokenizer.language or "")
            lowered = reduce_words(lowered)
        is_known = self.lexicon.get_word_ids(Strings.from_iterable(words)) >= 0
        is_lowered_known = self.lexicon.get_word_ids(Strings.from_iterable(lowered)) >= 0
        use_lowered = (~is_known & (is_lowered_known | (not self.tokenizer.pretokenized))).tolist()
        return [pair[index] for *pair, index in zip(words, lowered, use_lowered, strict=True)]

    @cached_property
    def unit_vectors(self) -> np.ndarray:
        """The vectors of `vocabulary`, normalized to unit length, with shape (n_words, dim)."""
        return normalize_lengths(self.compute_word_vectors(self.lexicon.words))

    def similar(
        self, words: str | Sequence[str], minus: str | Sequence[str] = (), top: int = 10
    ) -> list[tuple[str, float]]:
        """Find the words with the highest cosine similarity to a query.

        Parameters
        ----------
        words : str or sequence of str
            The words whose unit vectors are added to the query.
        minus : str or sequence of str, default=()
            The words whose unit vectors are subtracted. `similar(["king", "woman"], "man")` solves
            an analogy.
        top : int, default=10
            The maximum number of results.

        Returns
        -------
        neighbours : list of (str, float)
            Words and their similarities, in descending order, without the query words.

        Raises
        ------
        TopicmillError
            If a query word has no vector and no known subword.
        """
        plus, minus = ([arg] if isinstance(arg, str) else list(arg) for arg in (words, minus))
        query_words = self.normalize_words(plus + minus)
        vectors = normalize_lengths(self.word_vectors(query_words))
        for word, vector in zip(plus + minus, vectors, strict=True):
            if not vector.any():
                raise TopicmillError(f"{self.path}: has no vector for {word!r} or its subwords")
        query = vectors[: len(plus)].sum(axis=0) - vectors[len(plus) :].sum(axis=0)
        cosines = self.unit_vectors @ normalize_lengths(query[np.newaxis])[0]
        query_ids = self.lexicon.get_word_ids(Strings.from_iterable(query_words))
        word_ids = find_top_columns(cosines[np.newaxis], top + len(query_ids))[0]
        word_ids = word_ids[~np.isin(word_ids, query_ids)][:top]
        neighbours = self.lexicon.words.take(word_ids).decode_all()
        return list(zip(neighbours, cosines[word_ids].tolist(), strict=True))


def create_word_only_model(
    path: Path, tokenizer: Tokenizer, words: Strings, vectors: np.ndarray
) -> VectorModel:
    """Create a model with one row of `vectors` per word, and no subwords."""
    params = FastTextHyperparameters("skipgram", dim=vectors.shape[1], minn=0, maxn=0)
    lexicon = Lexicon(words, params.make_hashing(np.zeros(0, np.int32)))
    counts = np.ones(words.size, int)
    return VectorModel(path, {}, params, tokenizer, lexicon, counts, vectors, vectors[:0])
