"""Inference of θ for new documents, with the same E-step as in training."""

from dataclasses import dataclass

import numpy as np

from topicmill.corpus.modalities import Modality
from topicmill.corpus.tokens import Documents
from topicmill.kernels.em import e_step
from topicmill.kernels.em.bags import make_bags
from topicmill.kernels.em.edges import WordOrder, get_max_row_size, make_edge_workspace
from topicmill.kernels.em.task_queue import make_task_queue
from topicmill.kernels.float_rows import MIN_NONZERO_VALUE, FloatRows
from topicmill.kernels.simd import round_up_to_lanes
from topicmill.models.base import InferenceResult
from topicmill.models.em.e_step_inputs import make_e_step_inputs
from topicmill.models.matrices import find_top_columns

_MAX_THETA_CELLS = 1 << 21  # that one thread holds at a time


@dataclass(frozen=True)
class EStepFitter:
    """A `ThetaFitter` that runs the E-step with a fixed Φ."""

    phi: FloatRows
    theta_update: e_step.ThetaUpdate
    modalities: list[Modality]
    probability_floors: np.ndarray  # the topic-independent part of each word's held-out probability

    def __call__(
        self, documents: Documents, held_out: Documents, ranks_topics: bool, out: InferenceResult
    ) -> None:
        topic_count = self.theta_update.n_topics
        width, has_edges = round_up_to_lanes(topic_count), documents.marks is not None
        batch_count = documents.size * width // _MAX_THETA_CELLS + 1
        batches = np.array_split(np.arange(documents.size), batch_count)
        inputs = make_e_step_inputs(documents, batches, self.modalities, has_edges, False)
        for indices, (bags, edges) in zip(batches, inputs, strict=True):
            theta = np.empty((len(indices), topic_count), np.float32)
            max_edge_count = get_max_row_size(edges.starts) if edges else 0
            scratch = e_step.make_scratch(width, get_max_row_size(bags.starts), max_edge_count)
            output = e_step.EStepOutput(np.zeros((1, e_step.STAT_COUNT)), theta)
            workspace = make_edge_workspace(edges, WordOrder(), width) if edges else None
            queue, warm_start = make_task_queue(np.array([[0, len(indices)]])), e_step.WarmStart()
            e_step.fit_thetas(
                bags, workspace, self.phi, self.theta_update, warm_start, scratch, output, queue
            )
            theta /= theta.sum(axis=1, keepdims=True)
            theta[theta < MIN_NONZERO_VALUE] = 0
            out.zero_counts[indices] = (theta == 0).sum(axis=1)
            if held_out.starts[-1]:
                held_out_bags = make_bags(held_out, indices, len(self.probability_floors))
                out.log_likelihoods[indices] = self._compute_log_likelihoods(held_out_bags, theta)
            if ranks_topics:
                out.topics[indices] = find_top_columns(theta, out.topics.shape[1])
                theta = np.take_along_axis(theta, out.topics[indices], axis=1)
            out.proportions[indices] = theta

    def _compute_log_likelihoods(self, bags: e_step.Bags, theta: np.ndarray) -> np.ndarray:
        probabilities, floors = np.empty(len(bags.rows)), self.probability_floors
        width = round_up_to_lanes(self.theta_update.n_topics)
        scratch = e_step.make_scratch(width, get_max_row_size(bags.starts))
        e_step.compute_word_probabilities(bags, self.phi, scratch, theta, probabilities)
        log_probabilities = np.log((1 - floors.sum()) * probabilities + floors[bags.rows])
        document_indices = np.repeat(np.arange(len(theta)), np.diff(bags.starts))
        return np.bincount(document_indices, log_probabilities * bags.weights, len(theta))
