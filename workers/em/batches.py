"""A worker's documents as batches of E-step inputs, grouped into the rounds of a pass."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from copy import copy
from itertools import pairwise

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.common.thread_pool import ThreadPool
from topicmill.common.threads import run_in_thread
from topicmill.corpus.modalities import join_modalities
from topicmill.corpus.settings import TRANSACTION_TYPE_FIELD
from topicmill.corpus.tokens import Tokens
from topicmill.corpus.transactions import apply_transaction_weights
from topicmill.kernels.em.bags import make_bags
from topicmill.kernels.ragged import compute_balanced_cuts, compute_offsets
from topicmill.models.em.e_step_inputs import make_e_step_inputs
from topicmill.models.matrices import compute_reciprocals
from topicmill.ps.client import Client
from topicmill.workers.base import (
    MAX_TOKENS_PER_STEP,
    KeyedRaggedArray,
    SnapshotReader,
    get_next_round_range,
)
from topicmill.workers.em.config import EmConfig
from topicmill.workers.em.pairs import PairCounter
from topicmill.workers.em.plan import WorkPlan, split_into_waves
from topicmill.workers.em.tiles import (
    NO_CENTERS,
    TILE_TOKENS,
    EmBatch,
    Tile,
    create_batch,
    split_into_tiles,
)
from topicmill.workers.spill_store import Slot, SpillStore

USED_DOCUMENTS, USED_CENTERS = "used_documents", "used_centres"  # group names in a snapshot


class _Block:
    """The documents in `ranges` with all modalities, or none if only pairs are trained."""

    def __init__(self, config: EmConfig, ranges: list[range]) -> None:
        corpus, ranges = config.corpus, ranges if config.settings.pairs < 1 else [range(0)]
        names = [modality.name for modality in config.modalities]
        self._config, self._fields = config, [corpus.read_documents(ranges, name) for name in names]
        self.lengths = np.sum([field.lengths for field in self._fields], axis=0)
        if corpus.n_transactions:
            self._type_names = corpus.read_word_strings(TRANSACTION_TYPE_FIELD)
            self._fields.append(corpus.read_documents(ranges, TRANSACTION_TYPE_FIELD))

    def _create_tile(self, indices: np.ndarray) -> Tile:
        config, span = self._config, range(indices[0], indices[-1] + 1)
        if config.is_plain_text:
            return Tile(make_bags(self._fields[0], indices, config.word_count))
        fields = [field.take_range(span).take(indices - span.start) for field in self._fields]
        documents = join_modalities(config.modalities, fields[: len(config.modalities)])
        if config.corpus.n_transactions:
            types, settings = Tokens(self._type_names, fields[-1]), config.task.input_settings
            documents = apply_transaction_weights(documents, types, settings.type_weights)
        batches, uses_word_order = [np.arange(len(indices))], config.word_order.strength > 0
        (inputs,) = make_e_step_inputs(
            documents, batches, config.modalities, config.has_edges, uses_word_order
        )
        return Tile(*inputs)

    def create_tiles(self, indices: np.ndarray, pool: ThreadPool) -> list[Tile]:
        """Return the tiles of the documents `indices`, which are ascending."""
        config = self._config
        spans = split_into_tiles(self.lengths[indices], config.m_step.width, config.has_edges)
        return pool.map(self._create_tile, [indices[span.start : span.stop] for span in spans])


def _list_document_ids(ranges: list[range]) -> np.ndarray:
    return np.concatenate([np.arange(span.start, span.stop) for span in ranges])


def _select_pairs(tiles: list[Tile], is_selected: np.ndarray) -> list[Tile]:
    """Return the pseudo-documents whose flags are true in `is_selected`, which covers all tiles."""
    selected, start = [], 0
    for bags, _, centers in tiles:
        flags, sizes = is_selected[start : start + len(centers)], np.diff(bags.starts)
        mask, starts = np.repeat(flags, sizes), compute_offsets(sizes[flags])
        bags = bags._replace(starts=starts, rows=bags.rows[mask], weights=bags.weights[mask])
        selected.append(Tile(bags, None, centers[flags]))
        start += len(centers)
    return [tile for tile in selected if len(tile.centers)]


def _read_used_flags(snapshot: SnapshotReader | None, name: str, keys: np.ndarray) -> np.ndarray:
    return snapshot.read_keys(name, keys).fields[0] > 0 if snapshot else np.zeros(len(keys), bool)


def _encode_flags(keys: np.ndarray, flags: np.ndarray) -> KeyedRaggedArray:
    return KeyedRaggedArray(keys, np.arange(len(keys) + 1), (flags.astype(np.uint8),))


class BatchSchedule:
    """The batches of a pass. Round r has batches `_round_starts[r] : _round_starts[r + 1]`."""

    def __init__(
        self,
        config: EmConfig,
        plan: WorkPlan,
        client: Client,
        pool: ThreadPool,
        spill_store: SpillStore,
    ) -> None:
        self._config, self._plan, self._client, self._pool = config, plan, client, pool
        self._spill_store, corpus, worker_count = spill_store, config.corpus, client.worker_count
        self._blocks = corpus.get_worker_blocks(client.worker_index, worker_count, plan.block_count)
        weights = self._store_batches(None)
        self._round_starts = [*range(0, len(weights), plan.batches_per_round), len(weights)]
        self.rounds, self._first_round = len(self._round_starts) - 1, 0
        # These determine each document's round, so that a snapshot can resume at a round index.
        self.layout = [worker_count, plan.block_count]
        self.layout += [plan.batches_per_block, plan.batches_per_round]
        tokens, pairs = self._sum_round_weights(weights)
        if config.settings.pairs and not pairs.any():
            raise TopicmillError(f"{corpus.path}: --pairs found no word pairs within --pair-window")
        self._total_tokens, self._total_pairs = tokens.sum() or corpus.n_tokens, pairs.sum()
        self._set_scales(tokens, pairs)
        step_tokens = plan.partition.total_thread_count * MAX_TOKENS_PER_STEP
        steps_per_pass = max(corpus.n_tokens // step_tokens, 1)
        self._rounds_per_step = -(-self.rounds // steps_per_pass)

    def get_resumed_batches(self, snapshot: SnapshotReader) -> "BatchSchedule":
        """Return the batches that finish the pass of `snapshot`. Collective.

        On another layout the rounds have other documents. The result then has only those that the
        pass has not used, in its last rounds. A version 1 snapshot does not record them.
        """
        if USED_DOCUMENTS not in snapshot.state_names or snapshot.metadata["layout"] == self.layout:
            return self
        remainder = copy(self)
        weights = remainder._store_batches(snapshot)
        batch_weights = self._client.allreduce_sum(weights.sum(axis=1))
        offsets = compute_offsets(np.ceil(batch_weights).astype(np.int64))
        next_round = self.get_next_rounds(snapshot.metadata["passes"]).start
        cuts = compute_balanced_cuts(offsets, self.rounds - next_round)
        starts = [start for start, stop in pairwise(cuts) if offsets[start] < offsets[stop]][1:]
        remainder._first_round = self.rounds - len(starts) - 1
        remainder._round_starts = [0] * (remainder._first_round + 1) + [*starts, len(weights)]
        remainder._set_scales(*remainder._sum_round_weights(weights))
        remainder.layout = []
        return remainder

    def _assign_batches(self, document_count: int) -> np.ndarray:
        """Return each document's batch within its block. Round-robin avoids biased batches."""
        batch_count, client = self._plan.batches_per_block, self._client
        offset = client.worker_index * batch_count // client.worker_count
        return (np.arange(document_count) - offset) % batch_count

    def _store_batches(self, snapshot: SnapshotReader | None) -> np.ndarray:
        """Store the batches without what `snapshot` marks as used.

        Returns a row for each batch: the total weights of its documents' tokens and of its pairs.
        """
        self._slots: list[Slot[EmBatch]] = []
        self._prefetched: tuple[int, Future[EmBatch]] | None = None
        self._skipped_documents: list[np.ndarray] = []  # as packed bits, for each block
        self._skipped_centers: list[tuple[np.ndarray, np.ndarray]] = []  # for each batch
        pair_counter = PairCounter(self._config, self._plan, self._client, self._pool)
        pair_tiles = self._skip_used_centers(pair_counter.iterate_batch_tiles(), snapshot)
        weights = []
        for ranges in self._blocks:
            is_used = _read_used_flags(snapshot, USED_DOCUMENTS, _list_document_ids(ranges))
            self._skipped_documents.append(np.packbits(is_used))
            weights += self._store_block(_Block(self._config, ranges), is_used, pair_tiles)
        return np.array(weights, np.float64)

    def _skip_used_centers(
        self, pair_tiles: Iterator[list[Tile]], snapshot: SnapshotReader | None
    ) -> Iterator[list[Tile]]:
        for tiles in pair_tiles:
            centers = np.concatenate([NO_CENTERS, *(tile.centers for tile in tiles)])
            is_used = _read_used_flags(snapshot, USED_CENTERS, centers)
            self._skipped_centers.append((centers, is_used))
            yield _select_pairs(tiles, ~is_used) if snapshot else tiles

    def _store_block(
        self, block: _Block, is_used: np.ndarray, pair_tiles: Iterator[list[Tile]]
    ) -> list[list[float]]:
        pool, stride, weights = self._pool, self._plan.batches_per_block, []
        # The threads share the tiles of one batch, or build different batches if those are small.
        has_large_batches = block.lengths.sum() >= stride * TILE_TOKENS * min(
            stride, pool.thread_count
        )
        wave_size = 1 if has_large_batches or stride == 1 else pool.thread_count

        def store_batch(task: tuple[int, list[Tile], Slot[EmBatch]]) -> list[float]:
            (first_index, pairs, slot), batch_pool = task, pool if wave_size == 1 else ThreadPool(1)
            indices = np.arange(first_index, len(block.lengths), stride)
            documents = block.create_tiles(indices[~is_used[indices]], batch_pool)
            batch = create_batch(self._config, documents, pairs, batch_pool, pool.thread_count)
            slot.put(batch)
            return [tiled.weight if tiled else 0 for tiled in (batch.documents, batch.pairs)]

        for wave in split_into_waves(np.argsort(self._assign_batches(stride)).tolist(), wave_size):
            tasks = [(i, next(pair_tiles, []), self._spill_store.create_slot()) for i in wave]
            self._slots += [slot for _, _, slot in tasks]
            weights += pool.map(store_batch, tasks)
        return weights

    def _sum_round_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return the token weights and the pair weights of the rounds, summed over all workers."""
        sums = [weights[start:stop].sum(axis=0) for start, stop in pairwise(self._round_starts)]
        return self._client.allreduce_sum(np.array(sums)).T

    def _set_scales(self, tokens: np.ndarray, pairs: np.ndarray) -> None:
        pair_fraction, total = self._config.settings.pairs, self._total_tokens
        # These scale a round's document counts and pair counts to their fractions of the corpus.
        document_scales = (1 - pair_fraction) * compute_reciprocals(tokens)
        pair_scales = pair_fraction * compute_reciprocals(pairs)
        self.scales = total * np.stack([document_scales, pair_scales], axis=1)
        pair_tokens = pair_fraction * total * pairs / (self._total_pairs or 1)
        self.round_weights = (1 - pair_fraction) * tokens + pair_tokens

    def __len__(self) -> int:
        return len(self._slots)

    def get_next_rounds(self, passes: float) -> range:
        """Return the rounds of the step that starts at position `passes`."""
        position = max(passes % 1, self._first_round / self.rounds)
        return get_next_round_range(position, self.rounds, self._rounds_per_step)

    def load_batch(self, index: int) -> EmBatch:
        """Return a batch, and start to read the next one from disk on another thread."""
        if len(self) == 1:
            return self._slots[0].get()
        with self._client.meter.measure_span("disk"):
            prefetched_index, future = self._prefetched or (-1, None)
            batch = (
                future.result()
                if future and prefetched_index == index
                else self._slots[index].get()
            )
        next_index = (index + 1) % len(self)
        self._prefetched = next_index, run_in_thread(self._slots[next_index].get)
        return batch

    def iterate_round(self, round_index: int) -> Iterator[EmBatch]:
        return map(self.load_batch, range(*self._round_starts[round_index : round_index + 2]))

    def get_used_flags(self, passes: float) -> dict[str, Iterable[KeyedRaggedArray]]:
        """Return the snapshot groups that mark what the pass has used, if it is unfinished."""
        if not passes % 1:
            return {}
        used_batch_count = self._round_starts[self.get_next_rounds(passes).start]

        def iterate_document_flags() -> Iterator[KeyedRaggedArray]:
            for block, keys in enumerate(map(_list_document_ids, self._blocks)):
                batches = block * self._plan.batches_per_block + self._assign_batches(len(keys))
                is_skipped = np.unpackbits(self._skipped_documents[block], count=len(keys))
                yield _encode_flags(keys, is_skipped | (batches < used_batch_count))

        center_flags = [
            _encode_flags(keys, is_skipped | (batch < used_batch_count))
            for batch, (keys, is_skipped) in enumerate(self._skipped_centers)
        ]
        groups: dict[str, Iterable[KeyedRaggedArray]] = {USED_DOCUMENTS: iterate_document_flags()}
        return groups | ({USED_CENTERS: center_flags} if center_flags else {})
