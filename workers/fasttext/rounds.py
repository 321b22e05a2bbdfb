"""Training a rank's rounds on its threads, with the exchanges of rows between them."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.fasttext.layers import CLEAN
from topicmill.kernels.fasttext.sgd import LearningRateRange
from topicmill.workers.fasttext.batches import BatchId, BatchLoader
from topicmill.workers.fasttext.pass_remainder import PassRemainder
from topicmill.workers.fasttext.trainers import (
    Batch,
    BlockTrainer,
    ClassifierTrainer,
    EmbeddingTrainer,
)
from topicmill.workers.fasttext.weights import RankWeights

if TYPE_CHECKING:
    from topicmill.workers.fasttext.plan import SgdPlan

LOSS_SAMPLE_TOKENS = 1 << 15  # on which each thread measures the loss before a snapshot


class Step(NamedTuple):
    """Consecutive rounds of a pass, and what remains of the pass before the first of them."""

    pass_index: int
    rounds: range
    remainder: PassRemainder


def _create_trainers(plan: "SgdPlan", pool: ThreadPool, weights: RankWeights) -> list[BlockTrainer]:
    rows, local_rows, thread_count = plan.rows, plan.thread_local_rows, pool.thread_count
    shared = rows, weights.layer, rows.sample_negatives(np.random.default_rng(plan.seed), pool)
    if not plan.hyperparameters.is_classifier:
        return pool.run(lambda _: EmbeddingTrainer(*shared))
    scales = np.zeros(0, np.float32)
    if not plan.hyperparameters.lr:
        scales = np.pad(rows.compute_learning_rate_scales(), (0, len(rows.labels)))
        scales = np.append(scales, np.tile(scales[local_rows], thread_count))
    return pool.run(
        lambda index: ClassifierTrainer(*shared, scales, local_rows, index, thread_count)
    )


class RoundRunner:
    """The methods that train return the sum and the count of this rank's losses."""

    def __init__(
        self, plan: "SgdPlan", worker_index: int, pool: ThreadPool, weights: RankWeights
    ) -> None:
        self._plan, self._pool, self._weights = plan, pool, weights
        self._first_thread_index = worker_index * pool.thread_count
        trainers = _create_trainers(plan, pool, weights)
        self._loaders = [BatchLoader(trainer, plan.task.corpus, plan.seed) for trainer in trainers]

    def train_step(self, step: Step) -> np.ndarray:
        """Collective. It returns early, on this rank alone, if the sum is not finite."""
        plan, loss_totals = self._plan, np.zeros(2)
        # Threads wait for each other only where the rank exchanges rows.
        stride = 1 if plan.is_replicated or plan.is_paged else len(step.rounds)
        for round_index in step.rounds[::stride]:
            if plan.is_paged:
                loss_totals += self._train_paged_round(step, round_index)
            else:
                rounds = range(round_index, round_index + stride)
                loss_totals += sum(
                    self._pool.run(partial(self._train_resident_rounds, step, rounds))
                )
            if not math.isfinite(loss_totals[0]):
                break
            self._weights.merge_due_rows(step.pass_index * plan.rounds_per_pass + round_index)
        return loss_totals

    def measure_loss(self) -> np.ndarray:
        """Evaluate a sample of the blocks, without learning. The replicas must be synchronized."""
        size = LOSS_SAMPLE_TOKENS
        if self._plan.is_paged:
            size = min(size, self._plan.round_tokens)
        totals = self._train_batches(
            lambda index: self._loaders[index].sample_batch(size), (0.0, 0.0)
        )
        self._weights.layer.marks[:] = CLEAN  # no row has changed
        return totals

    def _list_batch_ids(self, step: Step, round_index: int, thread_index: int) -> list[BatchId]:
        """Return a thread's batches: one, unless another layout started the pass."""
        index = round_index - step.rounds.start
        pairs = step.remainder.get_rounds(
            self._first_thread_index + thread_index,
            self._plan.partition.total_thread_count,
            range(index, index + 1),
            self._plan.rounds_per_pass - step.rounds.start,
        )
        return [BatchId(source, step.pass_index, source_round) for source, source_round in pairs]

    def _train_resident_rounds(self, step: Step, rounds: range, thread_index: int) -> np.ndarray:
        loader, layer, loss_totals = self._loaders[thread_index], self._weights.layer, np.zeros(2)
        for round_index in rounds:
            rates = self._plan.compute_learning_rates(step.pass_index, round_index)
            for batch_id in self._list_batch_ids(step, round_index, thread_index):
                batch = loader.load_batch(step.remainder, batch_id)
                loss_totals += loader.trainer.train_batch(layer, batch, rates)
            if not math.isfinite(loss_totals[0]):
                break
        loader.trainer.flush_local_rows(layer)
        return loss_totals

    def _train_paged_round(self, step: Step, round_index: int) -> np.ndarray:
        """Train a round in as many clocks as keep its paged rows within the planned memory.

        That is one clock, unless a layout with more threads or longer rounds started the pass.
        """
        plan, remainder = self._plan, step.remainder
        thread_count, rounds_left = (
            plan.partition.total_thread_count,
            plan.rounds_per_pass - step.rounds.start,
        )
        source_round_count = len(remainder.next_rounds) * remainder.blocks * remainder.block_rounds
        piece_count = math.ceil(thread_count * plan.rounds_per_pass / source_round_count)

        def load_piece(clock: int, thread_index: int) -> Batch | None:
            batch_ids = self._list_batch_ids(step, round_index, thread_index)
            index, piece = divmod(clock, piece_count)
            if index >= len(batch_ids):
                return None
            batch_id = batch_ids[index]._replace(piece=piece, piece_count=piece_count)
            return self._loaders[thread_index].load_batch(remainder, batch_id)

        rates, loss_totals = plan.compute_learning_rates(step.pass_index, round_index), np.zeros(2)
        for clock in range(remainder.count_max_rounds(thread_count, rounds_left) * piece_count):
            loss_totals += self._train_batches(partial(load_piece, clock), rates)
            self._weights.push_paged_rows()
        return loss_totals

    def _train_batches(
        self, get_batch: Callable[[int], Batch | None], rates: LearningRateRange
    ) -> np.ndarray:
        """Get a batch on each thread, fetch the batches' paged rows, and train."""

        def prepare_batch(thread_index: int) -> Batch | None:
            if (batch := get_batch(thread_index)) and self._plan.is_paged:
                self._loaders[thread_index].trainer.mark_rows(self._weights.layer, batch)
            return batch

        def train_batch(thread_index: int) -> tuple[float, int]:
            batch, trainer = batches[thread_index], self._loaders[thread_index].trainer
            return trainer.train_batch(self._weights.layer, batch, rates) if batch else (0, 0)

        batches = self._pool.run(prepare_batch)
        if self._plan.is_paged:
            self._weights.pull_marked_rows()
        return np.sum(self._pool.run(train_batch), axis=0)
