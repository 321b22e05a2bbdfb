"""Selecting the documents that one thread trains in one kernel call."""

from typing import NamedTuple

import numpy as np

from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.workers.fasttext.pass_remainder import PassRemainder
from topicmill.workers.fasttext.trainers import Batch, BlockTrainer


class BatchId(NamedTuple):
    """A round of a thread of the layout that started the pass, or a piece of that round."""

    source: int
    pass_index: int
    round_index: int
    piece: int = 0
    piece_count: int = 1


class BatchLoader:
    """Keeps the block of the last batch loaded in one thread's `trainer`."""

    def __init__(self, trainer: BlockTrainer, corpus: PackedCorpus, seed: int) -> None:
        self.trainer, self._corpus, self._seed = trainer, corpus, seed
        self._block_key: tuple[int, ...] = ()
        self._rounds_key: tuple[int, ...] = ()
        self._rounds = list[np.ndarray]()

    def _derive_seed(self, source: int, *position: int) -> np.uint64:
        return np.random.SeedSequence((self._seed, source, *position)).generate_state(1, np.uint64)[
            0
        ]

    def load_batch(self, remainder: PassRemainder, batch_id: BatchId) -> Batch:
        source, pass_index, round_index, piece, piece_count = batch_id
        block_index, block_round = divmod(round_index, remainder.block_rounds)
        layout = source, len(remainder.next_rounds), remainder.blocks
        if (*layout, block_index, remainder.ranks) != self._block_key:
            self._block_key = *layout, block_index, remainder.ranks
            ranges = self._corpus.get_worker_blocks(*layout)[block_index]
            self.trainer.load_block(ranges, remainder.ranks)
        if (source, pass_index, block_index) != self._rounds_key:
            self._rounds_key = source, pass_index, block_index
            rng = np.random.default_rng(self._derive_seed(source, 0, pass_index, block_index))
            self._rounds = self.trainer.split_into_rounds(rng, remainder.block_rounds)
        seed = self._derive_seed(source, 1, pass_index, round_index * piece_count + piece)
        return Batch(np.ascontiguousarray(self._rounds[block_round][piece::piece_count]), seed)

    def sample_batch(self, token_count: int) -> Batch | None:
        """Return a fixed sample of the loaded block, or None if the thread has been idle so far."""
        if not self._block_key:
            return None
        return Batch(self.trainer.sample_documents(token_count), np.uint64(0))
