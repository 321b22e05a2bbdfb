"""Word vectors and classifiers as scikit-learn estimators. See docs/reference/python.md."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d

from topicmill._constructors import FastTextClassifierConstructor, FastTextConstructor
from topicmill._errors import translate_errors
from topicmill._estimator import Estimator
from topicmill.analysis.evaluation.word_scores import score_word_similarity
from topicmill.corpus.tokens import Texts
from topicmill.models.source import DocumentSource


class VectorEstimator(TransformerMixin, Estimator):
    """The methods that FastText and FastTextClassifier share."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        tags.transformer_tags.preserves_dtype, tags.non_deterministic = [], True
        return tags

    def _iterate_texts(self, documents: Any) -> Iterator[Texts]:
        check_is_fitted(self)
        inputs = self._convert_inputs(documents, False)
        source = DocumentSource(inputs, self._resolve_input_settings(inputs), self.threads)
        return (batch.texts for batch in source.iterate_batches(0))

    @translate_errors
    def transform(self, X: Any) -> np.ndarray:
        """Compute fastText's sentence vectors of documents.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`.

        Returns
        -------
        ndarray of shape (n_documents, dim)
            One vector per document.
        """
        return np.concatenate(
            [self.model_.transform(texts, self.threads) for texts in self._iterate_texts(X)]
        )

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Train a new model, and compute the vectors of the training documents.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`. A generator is stored in memory, because rare words that
            training drops have vectors too.
        y : array-like, optional
            The labels, for a classifier.

        Returns
        -------
        ndarray of shape (n_documents, dim)
            One vector per document.
        """
        documents = list(X) if isinstance(X, Iterator) else X
        return self.fit(documents, y).transform(documents)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the column names of the output of `transform`.

        Parameters
        ----------
        input_features : ignored

        Returns
        -------
        ndarray of shape (dim,)
            "dim_0", "dim_1", and so on.
        """
        check_is_fitted(self)
        return np.array([f"dim_{k}" for k in range(self.model_.dim)], object)


class FastText(VectorEstimator, FastTextConstructor):
    """Word vectors with subword information, trained by skip-gram or CBOW.

    The parameters, documented in `__init__`, are the settings of `topicmill train`.

    Attributes
    ----------
    model_ : VectorModel
        The fitted model.
    """

    def score(self, X: Any, y: Any) -> float:
        """Evaluate the word vectors against similarity ratings.

        Parameters
        ----------
        X : array-like of shape (n_pairs, 2)
            Pairs of words.
        y : array-like of shape (n_pairs,)
            Their similarity ratings.

        Returns
        -------
        float
            Spearman's correlation of the cosine similarities with `y`, or NaN if it is undefined.
        """
        check_is_fitted(self)
        rows = [
            [first, second, str(rating)]
            for (first, second), rating in zip(np.asarray(X), y, strict=True)
        ]
        correlation = score_word_similarity(self.model_, rows)["score"]
        return np.nan if correlation is None else correlation


class FastTextClassifier(ClassifierMixin, VectorEstimator, FastTextClassifierConstructor):
    """A linear text classifier over averaged word and n-gram vectors.

    The parameters, documented in `__init__`, are the settings of `topicmill train`.

    Attributes
    ----------
    model_ : Classifier
        The fitted model.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    """

    classes_: np.ndarray

    def _fit(self, documents: Any, y: Any, is_incremental: bool, classes: Any = ()) -> Self:
        known_classes = list(self.classes_) if is_incremental and hasattr(self, "classes_") else []
        known_classes, labels, defaults = [*known_classes, *classes], None, dict[str, Any]()
        is_multilabel = y is not None and type_of_target(y) == "multilabel-indicator"
        if is_multilabel:
            indicators = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
            known_classes, defaults["loss"] = list(range(indicators.shape[1])), "ova"
            labels = [list(map(str, np.flatnonzero(row))) for row in indicators]
        elif y is not None:
            check_classification_targets(y := column_or_1d(y, warn=True))
            known_classes = [*known_classes, *np.unique(y)]
            labels = [[str(label)] for label in y]
        self._train(documents, is_incremental, labels, **defaults)
        classes_by_name = {name: name for name in self.model_.labels} | {
            str(label): label for label in known_classes
        }
        self.classes_ = np.unique(list(classes_by_name.values()))
        self._gives_matrix = is_multilabel  # pickles store it under this name
        return self

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new classifier.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents: strings, token lists, records, a data frame, a document-term count
            matrix, or paths of input files.
        y : array-like of shape (n_documents,) or (n_documents, n_classes), optional
            A label per document, or a multilabel indicator matrix. If None, X has the labels.

        Returns
        -------
        self
        """
        return self._fit(X, y, False)

    def partial_fit(self, X: Any, y: Any = None, classes: Any = ()) -> Self:
        """Continue training on more documents, which may contain new words and labels.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`.
        y : array-like, optional
            The labels, as in `fit`.
        classes : array-like, default=()
            Labels to include in `classes_` even if `y` lacks them.

        Returns
        -------
        self
        """
        return self._fit(X, y, True, classes)

    def _get_label_columns(self) -> np.ndarray:
        columns = {str(label): k for k, label in enumerate(self.classes_)}
        return np.array([columns[name] for name in self.model_.labels])

    @translate_errors
    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`.

        Returns
        -------
        ndarray of shape (n_documents, n_classes)
            Probabilities in the order of `classes_`. Rows sum to 1 unless `y` was multilabel.
        """
        parts = []
        for texts in self._iterate_texts(X):
            label_ids, probabilities = self.model_.rank_labels(
                texts, len(self.classes_), self.threads
            )
            parts.append(np.zeros((len(label_ids), len(self.classes_))))
            np.put_along_axis(
                parts[-1], self._get_label_columns()[label_ids], probabilities + 1e-30, axis=1
            )
        scores = np.concatenate(parts)
        return scores if self._gives_matrix else scores / scores.sum(axis=1, keepdims=True)

    @translate_errors
    def predict(self, X: Any) -> np.ndarray:
        """Predict the labels of documents.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`.

        Returns
        -------
        ndarray of shape (n_documents,) or (n_documents, n_classes)
            The most probable labels. If `y` was multilabel, an indicator matrix of the
            probabilities above 0.5.
        """
        check_is_fitted(self)
        if self._gives_matrix:
            return (self.predict_proba(X) > 0.5).astype(int)
        label_ids = [
            self.model_.rank_labels(texts, 1, self.threads)[0][:, 0]
            for texts in self._iterate_texts(X)
        ]
        return self.classes_[self._get_label_columns()[np.concatenate(label_ids)]]
