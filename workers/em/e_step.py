"""The E-step on all threads of a worker, which share one φ and one matrix of counts.

The threads first claim documents and fit their θ, and then claim words and sum their counts.
"""

from typing import NamedTuple

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.em import e_step
from topicmill.kernels.em.edges import Edges, EdgeWorkspace, make_edge_workspace
from topicmill.kernels.em.task_queue import make_task_queue
from topicmill.kernels.em.word_counts import CountOutput, count_edge_tokens, count_words
from topicmill.kernels.float_rows import FloatRows
from topicmill.kernels.simd import allocate_aligned_zeros
from topicmill.workers.em.config import EmConfig
from topicmill.workers.em.tiles import TiledDocuments, TileGroup


class EStepInput(NamedTuple):
    """The model that the documents are fitted to, and the destination of their counts."""

    phi: FloatRows
    totals: np.ndarray  # float32: the column totals of the text modality
    theta_update: e_step.ThetaUpdate
    counts: np.ndarray  # in the layout of `phi`; incremented
    scale: float  # of the counts
    splits_edges: bool  # whether each token of an edge is treated as an edge of its own


class EStepRunner:
    """Owns the buffers of the E-step. They only grow, because a new page costs a page fault."""

    def __init__(self, config: EmConfig, pool: ThreadPool) -> None:
        self._pool, self._width, self._word_order = pool, config.m_step.width, config.word_order
        self._max_word_count = self._max_edge_count = -1
        self._thread_buffers: dict[int, tuple[e_step.Scratch, EdgeWorkspace | None]] = {}
        self._posteriors = e_step.Posteriors()

    def _get_thread_buffers(
        self, thread_index: int, edges: Edges | None
    ) -> tuple[e_step.Scratch, EdgeWorkspace | None]:
        """Call this on the thread itself, so that the memory is local to it."""
        width, max_edge_count = self._width, self._max_edge_count
        scratch, workspace = self._thread_buffers.get(thread_index, (None, None))
        scratch = scratch or e_step.make_scratch(width, self._max_word_count, max_edge_count)
        if edges and not workspace:
            workspace = make_edge_workspace(edges, self._word_order, width, max_edge_count)
        self._thread_buffers[thread_index] = scratch, workspace
        return scratch, workspace._replace(edges=edges) if workspace and edges else None

    def _reserve_posteriors(self, documents: TiledDocuments, group: TileGroup) -> e_step.Posteriors:
        _, thetas, edge_posteriors, token_offsets = self._posteriors
        bounds = [group.tiles.start, group.tiles.stop]
        first, stop = documents.words.postings.tile_sources[bounds].tolist()
        if len(thetas) < (size := (stop - first) * self._width):
            thetas = allocate_aligned_zeros(size + size // 8, np.float32)
        if documents.edge_tokens:
            (token_count,) = np.diff(documents.edge_tokens.postings.tile_sources[bounds])
            if len(token_offsets) < token_count:
                token_offsets = np.zeros(token_count + token_count // 8, np.int64)
                edge_posteriors = allocate_aligned_zeros(
                    len(token_offsets) * self._width, np.float32
                )
        self._posteriors = e_step.Posteriors(first, thetas, edge_posteriors, token_offsets)
        return self._posteriors

    def _fit_group(
        self, documents: TiledDocuments, group: TileGroup, model: EStepInput, samples: np.ndarray
    ) -> e_step.EStepOutput:
        bags, phi, theta_update = documents.bags, model.phi, model.theta_update
        edges = documents.token_edges if model.splits_edges else documents.edges
        warm_start = e_step.WarmStart(documents.centers, model.totals)
        queue = make_task_queue(group.document_tasks)
        statistics = np.zeros((len(queue.bounds), e_step.STAT_COUNT))
        output = e_step.EStepOutput(statistics, samples, self._reserve_posteriors(documents, group))

        def fit_thetas(thread_index: int) -> None:
            if queue.cursor[0] < len(queue.bounds):
                scratch, workspace = self._get_thread_buffers(thread_index, edges)
                e_step.fit_thetas(
                    bags, workspace, phi, theta_update, warm_start, scratch, output, queue
                )

        self._pool.run(fit_thetas)
        return output

    def _count_group(
        self,
        documents: TiledDocuments,
        group: TileGroup,
        model: EStepInput,
        fitted: e_step.Posteriors,
    ) -> np.ndarray:
        phi, output = model.phi, CountOutput(model.counts, self._width, float(model.scale))
        postings = documents.words.postings.select_tiles(group.tiles)
        queue, text_rows = make_task_queue(documents.words.row_tasks), documents.bags.text_row_count
        statistics = np.zeros((len(queue.bounds), e_step.STAT_COUNT))
        if postings.tile_starts[0] < postings.tile_starts[-1]:
            self._pool.run(
                lambda _: count_words(postings, phi, fitted, output, queue, text_rows, statistics)
            )
        if documents.edge_tokens:
            tokens = documents.edge_tokens.postings.select_tiles(group.tiles)
            token_queue = make_task_queue(documents.edge_tokens.row_tasks)
            self._pool.run(lambda _: count_edge_tokens(tokens, phi, fitted, output, token_queue))
        return statistics

    def run(self, documents: TiledDocuments, model: EStepInput, samples: np.ndarray) -> np.ndarray:
        """Add the documents' counts to `model.counts`, and return their statistics.

        `samples` is overwritten as in `EStepOutput`. The counts do not depend on the thread count.
        """
        word_count = max(documents.max_word_count, self._max_word_count)
        edge_count = max(documents.max_edge_count, self._max_edge_count)
        if (word_count, edge_count) != (self._max_word_count, self._max_edge_count):
            self._max_word_count, self._max_edge_count = word_count, edge_count
            self._thread_buffers.clear()
        statistics = np.zeros(e_step.STAT_COUNT)
        for group in documents.groups:
            output = self._fit_group(documents, group, model, samples)
            statistics += output.statistics.sum(axis=0)
            statistics += self._count_group(documents, group, model, output.posteriors).sum(axis=0)
        return statistics
