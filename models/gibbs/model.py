"""An LDA model trained by collapsed Gibbs sampling."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from topicmill.corpus.settings import TEXT
from topicmill.corpus.tokens import Documents
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.em.bags import make_bags
from topicmill.kernels.em.e_step import make_theta_update
from topicmill.kernels.gibbs.fold_in import (
    MAX_STEPS,
    TOLERANCE,
    FoldInOutput,
    SparsePhi,
    fold_in,
    make_scratch,
)
from topicmill.models.base import InferenceResult, ThetaFitter, TopicModel
from topicmill.models.em.fitting import EStepFitter

MAX_DENSE_TOPICS, MAX_DENSE_CELLS = 500, 1 << 26


@dataclass(frozen=True, repr=False, eq=False)
class LdaModel(TopicModel):
    """Latent Dirichlet allocation, trained by collapsed Gibbs sampling.

    `topicmill.load` returns it for a run of `--model lda` and for MALLET's state file. Inference
    is deterministic. `TopicModel` documents the inherited methods.

    Attributes
    ----------
    alpha : ndarray of shape (n_topics,)
        The Dirichlet prior of the document-topic distributions.
    beta : float
        The symmetric Dirichlet prior of the topic-word distributions.
    """

    _last_pass: sparse.csr_array

    def word_topic_counts(self, averaged: bool = True, *, modality: str = TEXT) -> sparse.csr_array:
        """Return the number of tokens of each word that are assigned to each topic.

        Parameters
        ----------
        averaged : bool, default=True
            Whether to return the mean over the final passes, or the last pass's integer counts.
        modality : str, default="text"
            The modality of the words. This model has only the text modality.

        Returns
        -------
        counts : scipy.sparse.csr_array of shape (n_words, n_topics)
            The counts n_wt, without the prior. Row w belongs to `vocabulary[w]`.
        """
        return (self._counts[modality] if averaged else self._last_pass).sorted_indices()

    @cached_property
    def prior(self) -> np.ndarray:
        return self.alpha / self.alpha.sum()

    @cached_property
    def _fit(self) -> ThetaFitter:
        """The θ fitter. With few topics, dense φ rows are several times faster than sparse."""
        alpha, n_words = self.alpha, len(self.vocabulary)
        if self.n_topics <= MAX_DENSE_TOPICS and n_words * self.n_topics <= MAX_DENSE_CELLS:
            terms = np.stack([np.ones_like(alpha), alpha, np.zeros_like(alpha)])
            update = make_theta_update(MAX_STEPS, False, terms)._replace(tolerance=TOLERANCE)
            dense_phi = self.get_phi_rows(slice(None))
            return EStepFitter(dense_phi, update, self.modalities, np.full(n_words, 1e-30))
        inverse_totals = 1 / (self.topic_sizes + self.beta * n_words)
        topic_order = np.argsort(-alpha, kind="stable").astype(np.uint32)
        sums = alpha.sum(), (alpha * inverse_totals).sum()
        rows = SparseRows.from_csr(self._counts[TEXT])
        phi = SparsePhi(self.n_topics, rows, inverse_totals, self.beta, alpha, *sums, topic_order)
        return partial(self._fold_in, phi)

    def _fold_in(
        self,
        phi: SparsePhi,
        documents: Documents,
        held_out: Documents,
        is_ranked: bool,
        out: InferenceResult,
    ) -> None:
        doc_indices, n_words = np.arange(documents.size), len(self.vocabulary)
        bags, held_out_bags = (
            make_bags(part, doc_indices, n_words) for part in (documents, held_out)
        )
        output = FoldInOutput(out.proportions.shape[1], is_ranked, *out[:3])
        fold_in(phi, make_scratch(self.n_topics), bags, held_out_bags, output)
