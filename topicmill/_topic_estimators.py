"""Topic models as scikit-learn estimators. See docs/reference/python.md."""

import math
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from topicmill._constructors import ARTMConstructor, LDAConstructor
from topicmill._errors import translate_errors
from topicmill._estimator import Estimator
from topicmill.analysis.evaluation.topic_scores import compute_topic_scores
from topicmill.analysis.operations import create_predictor
from topicmill.corpus.readers.reader import Inputs
from topicmill.launch.embedded import wait_at_barrier
from topicmill.models.loading import open_training_corpus
from topicmill.models.source import EncodedDocumentSource


class TopicEstimator(TransformerMixin, Estimator):
    """The methods that LDA and ARTM share."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _create_source(self, inputs: Inputs) -> EncodedDocumentSource:
        model, settings = self.model_, self._resolve_input_settings(inputs)
        return EncodedDocumentSource(model, inputs, settings, self.threads, set(model.encoders))

    def _open_documents(self, documents: Any) -> EncodedDocumentSource:
        check_is_fitted(self)
        return self._create_source(self._convert_inputs(documents, False))

    def _infer_proportions(self, source: EncodedDocumentSource) -> np.ndarray:
        batches = source.iterate_encoded_batches()
        results = (self.model_.infer_topics(batch, None, self.threads) for _, batch in batches)
        return np.concatenate([result.proportions for result in results])

    @translate_errors
    def transform(self, X: Any) -> np.ndarray:
        """Infer the topic proportions of documents.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`.

        Returns
        -------
        ndarray of shape (n_documents, n_topics)
            The topic proportions θ, as float32. Each row sums to 1.
        """
        return self._infer_proportions(self._open_documents(X))

    @translate_errors
    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Train a new model, and infer the topic proportions of the training documents.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`. It is read once, so it may be a generator.
        y : ignored

        Returns
        -------
        ndarray of shape (n_documents, n_topics)
            The topic proportions θ, as float32.
        """
        corpus_path = open_training_corpus(self.fit(X).model_).path
        proportions = self._infer_proportions(self._create_source([corpus_path]))
        wait_at_barrier()
        return proportions

    @translate_errors
    def predict(self, X: Any, modality: str | None = None) -> np.ndarray:
        """Predict each document's most probable topic, or its most probable token of a modality.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`.
        modality : str, optional
            The modality to predict from the other modalities.

        Returns
        -------
        ndarray of shape (n_documents,)
            Topic indices, or tokens if `modality` is not None.
        """
        if modality is None:
            batches = self._open_documents(X).iterate_encoded_batches()
            results = (self.model_.infer_topics(batch, 1, self.threads) for _, batch in batches)
            return np.concatenate([result.topics[:, 0] for result in results])
        check_is_fitted(self)
        inputs, target = self._convert_inputs(X, False), self.model_.resolve_modality(modality)
        settings = self._resolve_input_settings(inputs)
        predictor, source = create_predictor(self.model_, inputs, settings, target, self.threads)
        label_ids = [
            predictor.rank_labels(batch, 1)[0][:, 0]
            for batch in source.iterate_batches(predictor.cells_per_document)
        ]
        return np.array(predictor.labels, object)[np.concatenate(label_ids)]

    @translate_errors
    def perplexity(self, X: Any) -> float:
        """Compute the document-completion perplexity.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`.

        Returns
        -------
        float
            The perplexity of half of each document's in-vocabulary tokens, conditioned on the other
            half. Lower is better.
        """
        return compute_topic_scores(self._open_documents(X), self.threads)["perplexity"] or math.nan

    @translate_errors
    def score(self, X: Any, y: Any = None) -> float:
        """Compute the mean log-likelihood of a held-out token.

        Out-of-vocabulary words are included, so models with different vocabularies are comparable.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`.
        y : ignored

        Returns
        -------
        float
            The negative logarithm of the open-vocabulary perplexity. Higher is better.
        """
        scores = compute_topic_scores(self._open_documents(X), self.threads)
        return -math.log(scores["open_perplexity"] or math.nan)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the column names of the output of `transform`.

        Parameters
        ----------
        input_features : ignored

        Returns
        -------
        ndarray of shape (n_topics,)
            "topic_0", "topic_1", and so on.
        """
        check_is_fitted(self)
        return np.array([f"topic_{t}" for t in range(self.model_.n_topics)], object)

    @property
    def vocabulary_(self) -> list[str]:
        """The column labels of `components_`.

        They are the training matrix's columns, word ids in ascending order, or words in descending
        order of frequency.
        """
        if hasattr(self, "n_features_in_"):
            return self._column_names
        words = self.model_.vocabulary
        return sorted(words, key=int) if self.model_.has_word_ids else words

    @property
    def components_(self) -> np.ndarray:
        """The topic-word counts, of shape (n_topics, n_words), in tokens."""
        counts = self.model_.word_topic_counts()
        counts.resize(counts.shape[0] + 1, counts.shape[1])  # a zero row for unseen words
        return counts[self.model_.encoders["text"].get_word_ids(self.vocabulary_)].T.toarray()


class LDA(TopicEstimator, LDAConstructor):
    """Latent Dirichlet allocation, trained by collapsed Gibbs sampling.

    The parameters, documented in `__init__`, are the settings of `topicmill train`.

    Attributes
    ----------
    model_ : TopicModel
        The fitted model.
    components_ : ndarray of shape (n_topics, n_words)
        The topic-word counts, in tokens.
    vocabulary_ : list of str
        The column labels of `components_`.

    Examples
    --------
    >>> lda = LDA(n_topics=2).fit(["oil prices rise", "the team wins"])
    >>> lda.transform(["oil prices"]).shape
    (1, 2)
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True  # the closest tag to "counts must be integers"
        return tags


class ARTM(TopicEstimator, ARTMConstructor):
    """Additively regularized topic model, or another `model` that is trained by EM.

    The parameters, documented in `__init__`, are the settings of `topicmill train`.

    Attributes
    ----------
    model_ : TopicModel
        The fitted model.
    components_ : ndarray of shape (n_topics, n_words)
        The topic-word counts, in tokens.
    vocabulary_ : list of str
        The column labels of `components_`.
    """
