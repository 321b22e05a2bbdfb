"""Estimation of the peak memory of EM training."""

import numpy as np

from topicmill.kernels.float_rows import SPARSE_COST, compute_row_size
from topicmill.models.em.link_regularizers import LinkRegularizer
from topicmill.models.em.regularizers import SmoothPhi
from topicmill.workers.base import MemoryEstimate, WorkPartition
from topicmill.workers.em.config import EmConfig
from topicmill.workers.em.pairs import CHUNK_TOKENS, MAX_BLOCK_PAIRS
from topicmill.workers.em.phi_table import MAX_EXPORTED_PARTS
from topicmill.workers.em.plan import PART_CELLS, WorkPlan, plan_work
from topicmill.workers.em.tiles import EDGE_TOKENS_PER_LOAD, GROUP_LOAD, TILE_TOKENS

# An entry is a document's distinct word, a pair, or an edge token with twice the size.
ENTRY_BYTES, TILE_ENTRY_BYTES = 20, 8  # in a batch, and in the tiles from which it is built


class MemoryEstimator:
    """The constructor does the layout-independent work, so that each estimate is cheap."""

    def __init__(self, config: EmConfig) -> None:
        self._config, m_step, initial_model = config, config.m_step, config.task.initial_model
        self._word_counts = np.concatenate([*config.corpus.modalities.values()])
        classes = [type(bound.regularizer) for bound in m_step.regularizers]
        self._link_term_count = sum(issubclass(cls, LinkRegularizer) for cls in classes)
        # Rows grow from their initial size only if smoothed, which is assumed to make them dense.
        zero_fraction = 0 if SmoothPhi in classes else m_step.init_zeros
        nonzeros = np.array([m_step.topic_count * (1 - zero_fraction)], np.int64)
        self._row_bytes = 4 * int(compute_row_size(nonzeros + 1, m_step.width)[0])
        # Each rank loads the initial model and the parent level.
        self._model_bytes = initial_model.path.stat().st_size if initial_model else 0
        if config.has_parent:
            parent_nonzeros = np.minimum(2 * self._word_counts, config.settings.levels[-2])
            self._model_bytes += 8 * parent_nonzeros.sum()
        corpus = config.corpus
        self._max_length = corpus.length_histogram.lengths[-1]
        mean_length = self._word_counts.sum() / corpus.n_documents
        self._entries_per_token = self._count_distinct_words(mean_length) / mean_length
        if config.has_edges:
            self._entries_per_token = 2
        # One document's buffers, which have a copy of its sparse rows and a row for each edge.
        word_bytes = 60 + 8 * m_step.width // SPARSE_COST * (not config.is_variational)
        max_words = corpus.n_words if config.max_pair_count else 0
        self._scratch_bytes = word_bytes * max(
            self._count_distinct_words(self._max_length), max_words
        )
        self._scratch_bytes += (60 + 4 * m_step.width) * self._max_length * config.has_edges

    def _count_distinct_words(self, token_count: float) -> float:
        """Return the expectation for independent tokens. Real documents have fewer."""
        counts = self._word_counts
        return -np.expm1(-counts * (token_count / counts.sum())).sum()

    def _estimate_build_bytes(self, plan: WorkPlan, batch_tokens: float, entries: float) -> float:
        """Return a worker's temporary memory while it builds the batches and counts pairs."""
        config, thread_count = self._config, plan.partition.thread_count
        block_tokens = batch_tokens * plan.batches_per_block
        tile_tokens = min(block_tokens, thread_count * TILE_TOKENS)
        size = (8 if config.is_plain_text else 24) * block_tokens
        size += (16 if config.is_plain_text else 100) * tile_tokens
        wave_size = min(plan.batches_per_block, thread_count)
        size += (ENTRY_BYTES + TILE_ENTRY_BYTES) * entries * (wave_size - 1)
        if config.max_pair_count or self._link_term_count:
            token_count = config.corpus.n_tokens
            size += 30 * min(token_count, thread_count * CHUNK_TOKENS)
            size += 40 * min(10 * token_count, thread_count * MAX_BLOCK_PAIRS)
        return size

    def _estimate_posterior_bytes(self, plan: WorkPlan, batch_tokens: float) -> float:
        """Return the size of the θ, and of the edges' posteriors, of one group of tiles."""
        config, width = self._config, self._config.m_step.width
        document_count = config.corpus.n_documents + config.corpus.n_words * bool(
            config.max_pair_count
        )
        group_cells = GROUP_LOAD * plan.partition.thread_count
        cell_count = min(group_cells, width * document_count / plan.batch_count)
        if config.has_edges:
            edge_cells = EDGE_TOKENS_PER_LOAD * group_cells + width * self._max_length
            cell_count += min(edge_cells, width * batch_tokens)
        return 4 * cell_count

    def estimate_memory(self, partition: WorkPartition) -> MemoryEstimate:
        config, row_bytes, thread_count = self._config, self._row_bytes, partition.thread_count
        plan, word_count = plan_work(config, partition), config.word_count
        batch_count = partition.worker_count * plan.batch_count
        batch_tokens = self._word_counts.sum() / batch_count + self._max_length
        entries = batch_tokens * self._entries_per_token + config.max_pair_count / batch_count
        # A batch of pairs contains nearly every word.
        key_count = (
            word_count if config.max_pair_count else self._count_distinct_words(batch_tokens)
        )
        batch_row_bytes, part_rows = row_bytes * key_count, max(len(p.keys) for p in plan.parts)
        part_bytes, active_parts = row_bytes * part_rows, min(thread_count, len(plan.parts))
        request_bytes = 2 * active_parts * part_bytes  # an M-step may copy its part twice
        # Beside φ and the counts, a worker holds one of these at a time.
        temporary_sizes = [
            batch_row_bytes if partition.is_distributed else request_bytes,
            3 * part_bytes * min(thread_count, MAX_EXPORTED_PARTS),
        ]
        if self._link_term_count:
            wave_cells = active_parts * part_rows * config.m_step.width
            target_cells = min(PART_CELLS, word_count * config.m_step.width)
            temporary_sizes.append(4 * (4 * wave_cells + 2 * target_cells))
        training_bytes = 2 * batch_row_bytes + max(temporary_sizes)
        training_bytes += self._estimate_posterior_bytes(plan, batch_tokens)
        # A stream has the next batch as well, and the allocator keeps the memory of the tiles.
        batch_bytes = entries * (ENTRY_BYTES * (1 + plan.is_streaming) + TILE_ENTRY_BYTES)
        build_bytes = self._estimate_build_bytes(plan, batch_tokens, entries)
        copy_count = 2 * partition.resident_fraction + self._link_term_count
        table_bytes = row_bytes * word_count * copy_count
        table_bytes += request_bytes * partition.is_distributed
        return MemoryEstimate(
            rank_bytes=120 * word_count + 6 * self._model_bytes,
            thread_bytes=self._scratch_bytes + 16 * word_count,
            worker_bytes=batch_bytes + max(training_bytes, build_bytes) + 30 * word_count,
            table_bytes=table_bytes + 2 * self._model_bytes,
            in_flight_bytes=2 * batch_row_bytes,  # a reply and a push
            is_streaming=plan.is_streaming,
            can_spill=True,
        )
