"""The documents of one thread of a Gibbs worker. All methods run on that thread."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from topicmill.kernels.gibbs.step import SliceStep, allocate_step_scratch, count_tokens
from topicmill.kernels.text.tokens import assign_random_topics
from topicmill.models.gibbs.schedule import compute_strides
from topicmill.workers.base import KeyedRaggedArray
from topicmill.workers.gibbs.likelihood import LikelihoodAccumulator
from topicmill.workers.gibbs.samplers import SAMPLERS, Sampler
from topicmill.workers.gibbs.token_block import TokenBlock
from topicmill.workers.spill_store import Slot, SpillStore

if TYPE_CHECKING:
    from topicmill.workers.gibbs.plan import GibbsPlan


class Sweep(NamedTuple):
    """The parameters of processing all slices of one block, which are the same for all threads."""

    block_index: int
    priors: tuple[Any, ...]  # the fields of `SliceStep` from `n_topics` to `overrelax`
    seeds: np.ndarray  # one for each thread
    counts_only: bool  # whether to add the existing assignments to the table, without sampling
    accumulator: LikelihoodAccumulator | None


class _Block(NamedTuple):
    tokens: TokenBlock
    sampler: Slot[Sampler]


class ThreadState:
    def __init__(self, plan: "GibbsPlan", worker_index: int, thread: int) -> None:
        self._plan, self._thread, partition = plan, thread, plan.partition
        self._global_index = worker_index * partition.thread_count + thread
        self._ranges = plan.corpus.get_worker_blocks(
            self._global_index, partition.total_thread_count, partition.block_count
        )
        self._blocks: list[_Block] = []
        self._scratch = allocate_step_scratch(plan.settings.n_topics, plan.shape.count_dtype)
        self._remaining_slices = 0  # of the current sweep

    def load_next_block(self, max_stride: int, is_used: np.ndarray, store: SpillStore) -> None:
        """Read a block, restore or initialize its topics, and sort it as `sort_block` does."""
        plan, snapshot, topic_order = self._plan, self._plan.snapshot, None
        ranges = self._ranges[len(self._blocks)]
        tokens = TokenBlock(plan.corpus, ranges, plan.settings.n_topics, store)
        strides = compute_strides(np.diff(tokens.doc_starts.get()), max_stride)
        if snapshot:
            (topics,) = snapshot.read_keys("topics", tokens.get_document_ids()).fields
        else:
            topics = tokens.create_unassigned_topics(plan.shape.topic_dtype)
            if plan.init != "sequential":
                self._initialize_topics(tokens, strides, topics)
        tokens.sort_by_slice(topics, strides, plan.slices, is_used)
        if snapshot and "order" in snapshot.state_names:
            topic_order = snapshot.read_keys("order", tokens.get_document_ids())
        self._blocks.append(block := _Block(tokens, store.create_slot()))
        block.sampler.put(SAMPLERS[plan.sampler](tokens, topics, plan.shape, topic_order))

    def _initialize_topics(self, tokens: TokenBlock, strides: np.ndarray, out: np.ndarray) -> None:
        plan, documents = self._plan, (tokens.doc_starts.get(), tokens.words.get(), strides)
        spawn_keys = (0,), (0, self._global_index, len(self._blocks))
        seeds = np.concatenate([plan.derive_seeds(1, *spawn_key) for spawn_key in spawn_keys])
        assign_random_topics(*documents, plan.candidate_counts, plan.settings.n_topics, seeds, out)

    def sort_block(self, block_index: int, max_stride: int, is_used: np.ndarray) -> None:
        """Select the tokens that are sampled at `max_stride`, and flag their keys in `is_used`."""
        tokens = self._blocks[block_index].tokens
        strides = compute_strides(np.diff(tokens.doc_starts.get()), max_stride)
        tokens.sort_by_slice(tokens.get_topics_by_document(), strides, self._plan.slices, is_used)

    def process_slice(self, sweep: Sweep, index: int, shared_fields: tuple[Any, ...]) -> None:
        """Make the one kernel call of a slice. A block is resident for the length of a sweep."""
        (tokens, sampler_slot), slices = self._blocks[sweep.block_index], self._plan.slices
        if not self._remaining_slices:
            self._remaining_slices = len(slices.replica_sources)
            self._resident = tokens.token_order.get(), tokens.topics.get(), sampler_slot.get()
            if self._plan.is_streaming:
                next_tokens, next_sampler = self._blocks[
                    (sweep.block_index + 1) % len(self._blocks)
                ]
                for slot in next_tokens.token_order, next_tokens.topics, next_sampler:
                    slot.prefetch()
        (docs, visits, visit_starts), topics, sampler = self._resident
        first, thread = index * slices.partition_count, self._thread
        step = SliceStep(  # type: ignore[call-arg]
            *shared_fields, *sweep.priors, thread, sweep.seeds[thread], visit_starts[first:],
            visits, len(topics), docs, topics, *self._scratch,
        )  # fmt: skip
        (count_tokens if sweep.counts_only else sampler.sample)(step)
        self._remaining_slices -= 1
        if not self._remaining_slices:
            del self._resident
            tokens.topics.put(topics)
            sampler_slot.put(sampler)
            if sweep.accumulator:
                for _, n_dt in sampler.iterate_document_counts():
                    sweep.accumulator.add_documents(thread, n_dt)

    def iterate_assignments(self, block_index: int) -> Iterator[KeyedRaggedArray]:
        tokens = self._blocks[block_index].tokens
        topics = tokens.get_topics_by_document()
        yield KeyedRaggedArray(tokens.get_document_ids(), tokens.doc_starts.get(), (topics,))

    def iterate_topic_order(self, block_index: int) -> Iterator[KeyedRaggedArray]:
        tokens, sampler = self._blocks[block_index]
        return sampler.get().iterate_topic_order(tokens.get_document_ids())
