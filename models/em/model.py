"""A model trained by EM: PLSA, MAP or variational LDA, or ARTM."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topicmill.corpus.settings import TEXT
from topicmill.kernels.em import e_step
from topicmill.kernels.float_rows import FloatRows
from topicmill.models.base import ThetaFitter, TopicModel
from topicmill.models.em.fitting import EStepFitter
from topicmill.ps.blocks import concatenate_blocks

UNIGRAM_WEIGHT = 0.01  # in a held-out word's probability, which zeros in Φ and θ could make 0


@dataclass(frozen=True, repr=False, eq=False)
class EmModel(TopicModel):
    """A topic model trained by regularized EM: `plsa`, `lda-map`, `lda-vb` or `artm`.

    `topicmill.load` returns instances. The methods are those of `TopicModel`. Inference runs the
    training E-step with the stored θ terms of the last pass, so it needs no regularizer code.

    Attributes
    ----------
    levels : list of TopicModel
        The levels of the hierarchy from the top down, ending with this model.
    links : ndarray of shape (n_parent_topics, n_topics)
        The token count that each topic of the parent level assigns to each topic of this level.
        It has no rows if the model has no parent level.
    n_background : int
        The number of background topics, which have the highest indices.
    prior : ndarray of shape (n_topics,)
        The positive part of `alpha`, smoothed and normalized to sum to 1.

    Examples
    --------
    >>> model = topicmill.load("run")  # doctest: +SKIP
    >>> proportions = model.transform(["The probe reached orbit."])  # doctest: +SKIP
    """

    _theta_update: e_step.ThetaUpdate
    _background_count: int
    _parent: TopicModel | None
    _links: np.ndarray

    @property
    def levels(self) -> list[TopicModel]:
        return [*self._parent.levels, self] if self._parent else [self]

    @property
    def links(self) -> np.ndarray:
        return self._links

    @property
    def n_background(self) -> int:
        return self._background_count

    @cached_property
    def prior(self) -> np.ndarray:
        weights = np.maximum(self.alpha, 0) + 1e-6
        return weights / weights.sum()

    @cached_property
    def _fit(self) -> ThetaFitter:
        phi = concatenate_blocks([self.get_phi_rows(slice(None), name) for name in self.encoders])
        assert isinstance(phi, FloatRows)
        counts = self._counts[TEXT].sum(axis=1, dtype=np.float64) + 1
        probability_floors = UNIGRAM_WEIGHT * counts / counts.sum()
        return EStepFitter(phi, self._theta_update, self.modalities, probability_floors)
