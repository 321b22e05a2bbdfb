"""The parent level of a hierarchy. Each parent topic is a pseudo-document whose θ is its links.

That θ persists between updates. A word's part of the E-step then needs only that word's row of Φ,
so it runs on the servers.
"""

from typing import Any

import numpy as np

from topicmill.corpus.modalities import Modality
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.float_rows import MIN_NONZERO_VALUE
from topicmill.models.em.hierarchy import MIN_PARENT_COUNT, initialize_links, sparsify_links
from topicmill.models.em.m_step_protocol import SetParentCounts
from topicmill.models.initial_model import InitialModel
from topicmill.models.matrices import normalize_sums
from topicmill.workers.em.config import EmConfig
from topicmill.workers.em.phi_table import PhiTable


def _create_parent_request(modality: Modality, counts: Any) -> SetParentCounts:
    counts.data[counts.data < MIN_PARENT_COUNT] = 0
    counts.eliminate_zeros()
    counts.data *= modality.weight
    return SetParentCounts(*SparseRows.from_csr(counts))


class ParentLevel:
    """The parents x children `links` between `parent` and the level in training."""

    def __init__(self, config: EmConfig, parent: InitialModel, phi: PhiTable) -> None:
        self._config, self._phi, self.model_path = config, phi, parent.path
        phi.send_aligned_counts(parent, _create_parent_request)
        task, topic_count = config.task, config.settings.n_topics
        if task.snapshot:
            self.links = task.snapshot.arrays["links"].reshape(-1, topic_count)
        elif task.initial_model:  # the children are trained, so uniform links converge quickly
            self.links = np.ones((parent.topic_model.n_topics, topic_count))
        else:
            self.links = initialize_links(parent.topic_model, topic_count, config.background_count)

    def update_links(self, pass_number: int) -> None:
        """Run the parents' E-step and re-estimate `links`, before an M-step. Collective."""
        config, topic_count = self._config, self._config.settings.n_topics
        psi = np.zeros((len(self.links), config.m_step.width), np.float32)
        psi[:, :topic_count] = normalize_sums(self.links, 1)
        psi[psi < MIN_NONZERO_VALUE] = 0
        links = self._phi.run_parent_e_step(psi, config.parent_fraction)[:, :topic_count]
        # Sparsing starts halfway through the run, when the child topics are distinct.
        strength = config.settings.link_sparsity * (2 * pass_number > config.horizon)
        self.links = sparsify_links(links, strength)

    def count_parents_per_topic(self) -> float:
        return np.count_nonzero(self.links) / self.links.shape[1]
