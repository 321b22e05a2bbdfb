"""The `Regularizer` base class, and the built-in regularizers that need no links between words."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from topicmill.common.settings import Settings
from topicmill.models.settings import MAX_PASSES, MAX_TOPICS


@dataclass(frozen=True)
class PhiRows:
    """A chunk of one modality's words, restricted to the topics of a regularizer.

    `Regularizer.phi` receives an instance, and must not modify its arrays.

    Attributes
    ----------
    phi : ndarray of shape (n_words, n_topics)
        p(w | t) before this update.
    counts : ndarray of shape (n_words, n_topics)
        n_wt from the documents of this update, scaled to the size of the corpus.
    frequencies : ndarray of shape (n_words, 1)
        Each word's token count divided by the mean token count of the modality's words.
    cutoffs : ndarray of shape (n_topics,)
        Each topic's n-th largest count in the modality, where n is `Regularizer.rank()`. It is
        empty if n is 0.
    words : list of str
        The word of each row.
    """

    phi: np.ndarray
    counts: np.ndarray
    frequencies: np.ndarray
    cutoffs: np.ndarray
    _get_words: Callable[[], list[str]]

    @property
    def words(self) -> list[str]:
        return self._get_words()


class ThetaTerm(NamedTuple):
    """The term that a regularizer adds to n_td: θ_td ∂R/∂θ_td = constant_t + per_count_t n_td.

    Parameters
    ----------
    constant : float or ndarray of shape (n_topics,), default=0.0
        The part that is independent of n_td. `n_topics` counts the regularizer's topics.
    per_count : float or ndarray of shape (n_topics,), default=0.0
        The coefficient of n_td.
    """

    constant: np.ndarray | float = 0.0
    per_count: np.ndarray | float = 0.0


class Regularizer(Settings):
    """The base class of ARTM regularizers, each of which adds a term to n_wt, n_td or both.

    A subclass overrides `phi`, `theta` or both, and declares its options as pydantic fields. Select
    it with ``--regularizer 'file.py:Class STRENGTH option=value'`` or ``module:Class``. Every rank
    must be able to load the code.

    Parameters
    ----------
    strength : float
        The sum of the term's absolute values, as a fraction of the tokens in its topics and
        modality, or of the document's tokens for Θ.
    absolute : bool, default=False
        If true, `strength` is a plain multiplier of the term, like τ in BigARTM.
    topics : str, default="all"
        Comma-separated topic indices from 0, ranges such as ``0-9``, ``subject`` or ``background``.
    modalities : str, default="text"
        Comma-separated modality names, or ``all``. It applies only to `phi`.
    start : int, default=1
        The first pass in which the regularizer is active, counted from 1.
    stop : int or None, default=None
        The last pass in which it is active. None means the last pass of the run.
    ramp : int, default=1
        The number of passes over which the strength increases linearly to `strength`.

    Attributes
    ----------
    in_tokens : bool
        A class attribute. If true, the term is measured in tokens already, so `strength` is a
        plain multiplier.
    whole_modality : bool
        A class attribute. If true, `phi` receives all words of a modality in one call.

    Examples
    --------
    >>> class Avoid(Regularizer):
    ...     suffix: str = "ing"
    ...
    ...     def phi(self, rows):
    ...         return -rows.counts * [[word.endswith(self.suffix)] for word in rows.words]
    """

    strength: float = Field(ge=0, le=1e30)
    absolute: bool = False
    topics: str = "all"
    modalities: str = "text"
    start: int = Field(1, ge=1, le=MAX_PASSES)
    stop: int | None = Field(None, ge=1, le=MAX_PASSES)
    ramp: int = Field(1, ge=1, le=MAX_PASSES)

    in_tokens: ClassVar[bool] = False
    whole_modality: ClassVar[bool] = False

    def phi(self, rows: PhiRows) -> np.ndarray | float:
        """Return the term φ_wt ∂R/∂φ_wt at strength 1. The servers call this in every M-step.

        Parameters
        ----------
        rows : PhiRows
            A chunk of one modality's words.

        Returns
        -------
        ndarray or float
            The term, in any shape that broadcasts to that of `rows.phi`.
        """
        raise NotImplementedError

    def theta(self, topic_sizes: np.ndarray) -> ThetaTerm:
        """Return the term θ_td ∂R/∂θ_td at strength 1. The workers call this before the E-step.

        Parameters
        ----------
        topic_sizes : ndarray of shape (n_topics,)
            The token count of each of the regularizer's topics.

        Returns
        -------
        ThetaTerm
            The coefficients of the term, which are the same for all documents.
        """
        raise NotImplementedError

    def rank(self) -> int:
        """Return n if `phi` needs each topic's n-th largest count in `rows.cutoffs`, else 0."""
        return 0

    def check(self, words: Callable[[], list[str]], n_topics: int) -> None:
        """Validate the options before training, for each modality that `phi` applies to.

        Parameters
        ----------
        words : callable
            Returns the modality's vocabulary.
        n_topics : int
            The number of topics that the regularizer applies to.

        Raises
        ------
        ValueError
            If the regularizer cannot be applied. The message is shown to the user.
        """

    def strength_in(self, number: int) -> float:
        """Return the strength in a pass, according to `start`, `stop` and `ramp`.

        Parameters
        ----------
        number : int
            The pass number, counted from 1.

        Returns
        -------
        float
            The strength, or 0 if the regularizer is inactive in that pass.
        """
        is_active = self.start <= number <= (self.stop or number)
        return self.strength * min((number - self.start + 1) / self.ramp, 1) if is_active else 0.0


class SmoothPhi(Regularizer):
    def phi(self, rows: PhiRows) -> np.ndarray | float:
        return 1.0 if self.absolute else rows.frequencies


class SparsePhi(SmoothPhi):
    def phi(self, rows: PhiRows) -> np.ndarray | float:
        return -super().phi(rows)


class SmoothTheta(Regularizer):
    def theta(self, topic_sizes: np.ndarray) -> ThetaTerm:
        return ThetaTerm(constant=1.0)


class SparseTheta(Regularizer):
    def theta(self, topic_sizes: np.ndarray) -> ThetaTerm:
        return ThetaTerm(constant=-1.0)


class SelectTopics(Regularizer):
    def theta(self, topic_sizes: np.ndarray) -> ThetaTerm:
        sizes = np.maximum(topic_sizes, 1e-6 * topic_sizes.mean() + 1e-30)
        return ThetaTerm(per_count=-topic_sizes.mean() / sizes)


class SeedWords(Regularizer):
    words: str

    def phi(self, rows: PhiRows) -> np.ndarray:
        seeds = set(self.words.split(","))
        return np.array([word in seeds for word in rows.words], np.float32)[:, np.newaxis]

    def check(self, words: Callable[[], list[str]], n_topics: int) -> None:
        if missing := sorted(set(self.words.split(",")) - set(words())):
            missing_list = ", ".join(map(repr, missing))
            raise ValueError(f"not in the vocabulary, as tokenized: {missing_list}")


class Decorrelate(Regularizer):
    def phi(self, rows: PhiRows) -> np.ndarray:
        return rows.phi * (rows.phi - rows.phi.sum(axis=1, keepdims=True))

    def check(self, words: Callable[[], list[str]], n_topics: int) -> None:
        if n_topics < 2:
            raise ValueError("needs at least 2 topics")


class Labels(Regularizer):
    def phi(self, rows: PhiRows) -> np.ndarray:
        return rows.counts / np.maximum(rows.counts.sum(axis=1, keepdims=True), 1e-30)


class TopWords(Regularizer):
    in_tokens: ClassVar[bool] = True
    keep: int = Field(20, ge=1, le=10_000)

    def rank(self) -> int:
        return self.keep

    def phi(self, rows: PhiRows) -> np.ndarray:
        return -rows.counts * (rows.counts < rows.cutoffs)


class TopTopics(Regularizer):
    in_tokens: ClassVar[bool] = True
    keep: int = Field(3, ge=1, le=MAX_TOPICS)

    def phi(self, rows: PhiRows) -> np.ndarray:
        cutoffs = np.partition(rows.counts, -self.keep)[:, [-self.keep]]
        return -rows.counts * (rows.counts < cutoffs)

    def check(self, words: Callable[[], list[str]], n_topics: int) -> None:
        if self.keep >= n_topics:
            raise ValueError(f"keep={self.keep} would keep all of its {n_topics} topics")


def _parse_date_key(word: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", word)]


class SmoothTime(Regularizer):
    whole_modality: ClassVar[bool] = True

    def phi(self, rows: PhiRows) -> np.ndarray:
        dates = list(map(_parse_date_key, rows.words))
        order = sorted(range(len(dates)), key=dates.__getitem__)
        phi, term = rows.phi[order], np.zeros_like(rows.phi)
        signs = sum(np.where(other > phi[1:-1], 1, -1) for other in (phi[:-2], phi[2:]))
        term[order[1:-1]] = phi[1:-1] * signs
        return term

    def check(self, words: Callable[[], list[str]], n_topics: int) -> None:
        if len(words()) < 3:
            raise ValueError("needs at least 3 dates")
        for word in words():
            if not re.fullmatch(r"\D*\d+\D*|\d{4}(\D+\d+)+\D*", word):
                raise ValueError(f"{word!r} is not a number, or a date with the year first")


LOCAL_REGULARIZERS: dict[str, type[Regularizer]] = {
    "smooth-phi": SmoothPhi,
    "sparse-phi": SparsePhi,
    "smooth-theta": SmoothTheta,
    "sparse-theta": SparseTheta,
    "seed-words": SeedWords,
    "decorrelate": Decorrelate,
    "select-topics": SelectTopics,
    "labels": Labels,
    "top-words": TopWords,
    "top-topics": TopTopics,
    "smooth-time": SmoothTime,
}
