"""The division of the documents into batches and rounds, and of Φ into parts, for one layout."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from topicmill.workers.base import WorkPartition
from topicmill.workers.em.config import EmConfig

T = TypeVar("T")
# With fewer tokens per vocabulary word in a round, the M-step would cost more than the E-step.
ROUND_TOKENS_PER_WORD = 8
ROUND_TOKENS_PER_TOPIC = 2000  # with fewer, topics overfit single documents
BLOCK_TOKENS = 1 << 21  # per thread
PAIRS_PER_TOKEN = 4  # this many of `max_pair_count` take the memory of one token
PART_CELLS, MIN_PARTS, MAX_PARTS = 1 << 22, 8, 128
# Each part costs Python calls in every round, so it is worth a thread only from this size on.
MIN_PART_CELLS, MIN_REGULARIZED_PART_CELLS = 1 << 19, 1 << 17


class TablePart(NamedTuple):
    """Consecutive word ids of one modality. Ids are in descending order of frequency."""

    modality_index: int
    keys: range


class WorkPlan(NamedTuple):
    """A worker reads its documents in blocks and splits those into batches, which form rounds."""

    partition: WorkPartition
    parts: list[TablePart]
    block_count: int  # per worker
    batches_per_block: int
    batches_per_round: int
    is_streaming: bool  # whether the batches are kept in the scratch directory

    @property
    def batch_count(self) -> int:
        """The number of batches per worker."""
        return self.block_count * self.batches_per_block


def split_into_waves(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Return consecutive slices of `size` items, to bound the memory of a `ThreadPool.map`."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def _split_table(config: EmConfig, partition: WorkPartition) -> list[TablePart]:
    cell_count = config.word_count * config.m_step.width
    is_regularized = any(bound.modalities for bound in config.m_step.regularizers)
    min_cells = MIN_REGULARIZED_PART_CELLS if is_regularized else MIN_PART_CELLS
    thread_parts = min(2 * partition.total_thread_count, cell_count // min_cells)
    part_count = min(max(cell_count // PART_CELLS, thread_parts, MIN_PARTS), MAX_PARTS)
    row_count, parts = -(-config.word_count // max(part_count, 2 * partition.worker_count)), []
    for index, modality in enumerate(config.modalities):
        keys = range(modality.first_word_id, modality.first_word_id + modality.size)
        size = max(len(keys), 1) if config.m_step.needs_whole_modality(modality) else row_count
        parts += [TablePart(index, keys[i : i + size]) for i in range(0, len(keys), size)]
    return parts


def _compute_round_fraction(config: EmConfig) -> float:
    """Return the fraction of the corpus in one round of online EM."""
    corpus, settings = config.corpus, config.settings
    min_tokens = ROUND_TOKENS_PER_WORD * config.word_count
    fraction = max(min_tokens, ROUND_TOKENS_PER_TOPIC * settings.n_topics) / corpus.n_tokens
    if settings.round_size:
        fraction = settings.round_size / corpus.n_documents
    return min(max(fraction, 1 / corpus.n_documents), 1)


def plan_work(config: EmConfig, partition: WorkPartition) -> WorkPlan:
    """Return the plan for `partition`, without reading the corpus."""
    size = config.corpus.n_tokens + config.max_pair_count // PAIRS_PER_TOKEN
    block_count = -(-size // (partition.total_thread_count * BLOCK_TOKENS))
    min_batch_count, round_fraction = partition.block_count, 1.0
    if config.settings.update != "offline":
        round_fraction = _compute_round_fraction(config)
        min_batch_count = max(min_batch_count, block_count, round(1 / round_fraction))
    block_count = min(block_count, min_batch_count)
    batches_per_block = -(-min_batch_count // block_count)
    batches_per_round = max(round(round_fraction * block_count * batches_per_block), 1)
    parts, is_streaming = _split_table(config, partition), min_batch_count > 1
    return WorkPlan(
        partition, parts, block_count, batches_per_block, batches_per_round, is_streaming
    )
