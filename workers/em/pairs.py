"""Counting word pairs within a window, in memory that is independent of the corpus size.

For `--pairs`, the neighbors of each center word form a pseudo-document, whose θ is initialized to
p(t | w) of that word.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.corpus.settings import TEXT
from topicmill.corpus.tokens import Documents
from topicmill.kernels.count_rows import SparseRows, allocate_sparse_rows, sum_rows, trim_rows
from topicmill.kernels.em.e_step import Bags
from topicmill.kernels.ragged import compute_offsets, split_by_size
from topicmill.kernels.text.cooccurrence import count_window_cooccurrences
from topicmill.kernels.text.tokens import sort_by_word
from topicmill.ps.blocks import slice_block
from topicmill.ps.client import Client
from topicmill.workers.em.config import EmConfig, compute_max_pair_counts
from topicmill.workers.em.plan import WorkPlan, split_into_waves
from topicmill.workers.em.tiles import Tile, split_into_tiles
from topicmill.workers.spill_store import Slot, open_spill_store

T = TypeVar("T")
PAIR_ITERATIONS = 3  # of the E-step; after the warm start, more do not improve the model
LARGE_CORPUS_TOKENS = 5_000_000  # from this size on, most pairs occur once and are dropped as noise
CHUNK_TOKENS, MIN_CHUNK_TOKENS = 1 << 22, 1 << 18  # that a thread sorts at a time
MAX_BLOCK_PAIRS = 1 << 21  # that a thread counts at a time


def _count_chunk(
    documents: Documents, word_count: int, window: int, blocks: list[np.ndarray]
) -> Iterator[SparseRows]:
    """Yield the co-occurrence counts in `documents` for each block of word ids."""
    starts, words, *_ = documents
    counts = documents.count_words(word_count)[:, 0]
    doc_ids, token_indices = np.empty((2, len(words)), np.uint32)
    offsets, zeros = compute_offsets(counts), np.zeros(word_count, np.int64)
    strides = np.ones(documents.size, np.int64)
    sort_by_word(starts, words, strides, offsets.copy(), doc_ids, token_indices)
    window = min(window, int(documents.lengths.max(initial=0)))
    token_lists = offsets, doc_ids, token_indices
    max_counts = compute_max_pair_counts(counts, window)
    for word_ids in blocks:
        out = allocate_sparse_rows(len(word_ids), max_counts[word_ids].sum(), np.float32)
        count_window_cooccurrences((starts, words), token_lists, word_ids, window, zeros, out)
        yield SparseRows(*(array.copy() for array in trim_rows(out)))


def _sum_slots(slots: list[Slot[SparseRows]], zeros: np.ndarray) -> SparseRows:
    """Return the sum of the slots' rows, added pairwise, and clear the slots."""
    if len(slots) == 1:
        rows = slots[0].get()
        slots[0].clear()
        return rows
    middle = len(slots) // 2
    first, second = _sum_slots(slots[:middle], zeros), _sum_slots(slots[middle:], zeros)
    capacity = len(first.values) + len(second.values)
    out = allocate_sparse_rows(len(first.starts) - 1, capacity, np.float32)
    sum_rows(first, second, zeros, out)
    return trim_rows(out)


class PairCounter:
    """Each worker reads the entire corpus, of which each of its threads counts different chunks."""

    def __init__(self, config: EmConfig, plan: WorkPlan, client: Client, pool: ThreadPool) -> None:
        self._config, self._plan, self._client, self._pool = config, plan, client, pool

    def count_neighbors(
        self,
        modality: str,
        window: int,
        center_sets: list[np.ndarray],
        convert_block: Callable[[np.ndarray, SparseRows], T],
    ) -> Iterator[list[T]]:
        """Yield a list for each array of word ids: `convert_block(ids, counts)` of its blocks.

        Advancing the iterator uses the pool, on which `convert_block` runs.
        """
        corpus, pool = self._config.corpus, self._pool
        word_count = len(corpus.modalities[modality])
        sizes = compute_max_pair_counts(corpus.modalities[modality], window)
        set_blocks = [
            [
                ids[span.start : span.stop]
                for span in split_by_size(sizes[ids], MAX_BLOCK_PAIRS)
                if span
            ]
            for ids in center_sets
        ]
        blocks = [block for one_set in set_blocks for block in one_set]
        chunk_count = (
            corpus.n_tokens // (CHUNK_TOKENS * pool.thread_count) + 1
        ) * pool.thread_count
        chunks = corpus.split_into_ranges(min(chunk_count, corpus.n_tokens // MIN_CHUNK_TOKENS + 1))
        spills = self._plan.is_streaming or corpus.n_tokens > CHUNK_TOKENS
        directory = self._plan.partition.scratch_directory if spills else None
        with open_spill_store(directory, self._client.meter) as store:
            slots = [[store.create_slot() for _ in chunks] for _ in blocks]

            def count_chunk(index: int) -> None:
                documents = corpus.read_documents([chunks[index]], modality)
                for block, rows in enumerate(_count_chunk(documents, word_count, window, blocks)):
                    slots[block][index].put(rows)

            def sum_block(index: int) -> T:
                counts = _sum_slots(slots[index], np.zeros(word_count, np.float32))
                return convert_block(blocks[index], counts)

            pool.map(count_chunk, range(len(chunks)))
            waves = split_into_waves(range(len(blocks)), 2 * pool.thread_count)
            results = (result for wave in waves for result in pool.map(sum_block, wave))
            for one_set in set_blocks:
                yield list(islice(results, len(one_set)))

    def iterate_batch_tiles(self) -> Iterator[list[Tile]]:
        """Yield the pairs of each batch if `--pairs` is set. Centers are assigned round-robin."""
        config, client, batch_count = self._config, self._client, self._plan.batch_count
        settings, counts = config.settings, config.corpus.word_counts
        if not settings.pairs:
            return
        worker_words = np.arange(client.worker_index, len(counts), client.worker_count)
        center_sets = [worker_words[index::batch_count].copy() for index in range(batch_count)]
        limit = settings.pair_subsample * counts.sum()
        min_pair_count = 1 + (counts.sum() >= LARGE_CORPUS_TOKENS)
        rates = np.minimum(limit / np.maximum(counts, 1), 1) if limit else np.ones(len(counts))
        scales = np.sqrt(rates)

        def create_tiles(centers: np.ndarray, pairs: SparseRows) -> list[Tile]:
            is_frequent = pairs.values >= min_pair_count
            starts, words = compute_offsets(is_frequent)[pairs.starts], pairs.columns[is_frequent]
            center_scales = np.repeat(scales[centers], np.diff(starts))
            weights = pairs.values[is_frequent] * scales[words] * center_scales
            rows, tiles = SparseRows(starts, words, weights.astype(np.float32)), []
            for span in split_into_tiles(np.diff(starts), config.m_step.width, False):
                block = slice_block(rows, span.start, span.stop)
                assert isinstance(block, SparseRows)
                tiles.append(Tile(Bags(*block, 0), None, centers[span.start : span.stop]))
            return tiles

        for blocks in self.count_neighbors(TEXT, settings.pair_window, center_sets, create_tiles):
            yield [tile for tiles in blocks for tile in tiles]
