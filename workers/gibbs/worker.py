"""The collapsed Gibbs sampling worker. All counts are derived from the topic assignments."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.gibbs.word_weights import TREE_FANOUT
from topicmill.kernels.simd import allocate_aligned_zeros, round_up_to_lanes
from topicmill.models.gibbs.priors import Priors
from topicmill.models.gibbs.schedule import compute_annealed_priors, subsample_lengths
from topicmill.models.gibbs.serialization import write_lda_model
from topicmill.ps.client import Client
from topicmill.workers.base import KeyedRaggedArray, SnapshotReader, SnapshotState, StepReport
from topicmill.workers.gibbs.averaging import CountAverager
from topicmill.workers.gibbs.likelihood import LikelihoodAccumulator
from topicmill.workers.gibbs.thread_state import Sweep, ThreadState
from topicmill.workers.gibbs.word_table import WordTable
from topicmill.workers.spill_store import SpillStore

if TYPE_CHECKING:
    from topicmill.workers.gibbs.plan import GibbsPlan


class GibbsWorker:
    def __init__(
        self, plan: "GibbsPlan", client: Client, pool: ThreadPool, spill_store: SpillStore
    ) -> None:
        self._plan, self._client, self._pool, snapshot = plan, client, pool, plan.snapshot
        self._schedule, self._priors = copy.deepcopy(plan.schedule), plan.priors
        self._table, self._n_topics = WordTable(plan, client, pool), plan.settings.n_topics
        self._owned_slices = range(client.worker_index, len(plan.slices), client.worker_count)
        self._owned_chunks = list(map(self._table.split_into_chunks, self._owned_slices))
        chunks = chain.from_iterable(self._owned_chunks)
        self._averager = CountAverager(plan.slices.words, chunks, self._n_topics, spill_store)
        if snapshot and "sums" in snapshot.state_names and self._schedule.is_averaging:
            self._averager.restore(snapshot)
        self.score = snapshot.metadata["log_likelihood"] if snapshot else -math.inf
        self._accumulators: deque[LikelihoodAccumulator] = deque()
        self._threads = pool.run(partial(ThreadState, plan, client.worker_index))
        self._block_keys = [spill_store.create_slot() for _ in range(plan.partition.block_count)]
        stride = self._schedule.get_max_stride(self.passes)
        self._sort_blocks(
            stride, lambda state, _, is_used: state.load_next_block(stride, is_used, spill_store)
        )
        if plan.initial_counts is not None:
            self._reweight_initial_counts(0, plan.retention_weight if snapshot else 1)
        if snapshot or plan.init != "sequential":
            self._sweep_blocks(counts_only=True)
            client.wait_at_barrier()

    @property
    def passes(self) -> int:
        return self._schedule.done

    @property
    def is_finished(self) -> bool:
        return self._schedule.is_finished

    def _sort_blocks(
        self, max_stride: int, sort: Callable[[ThreadState, int, np.ndarray], None]
    ) -> None:
        """Call `sort(state, block_index, is_used)` on every thread, and store each block's keys."""
        corpus, is_used = self._plan.corpus, np.empty(self._plan.corpus.n_words, bool)
        self._max_stride, self._last_sort_pass = max_stride, self.passes
        self._lengths = subsample_lengths(corpus.length_histogram, max_stride)
        self._pass_token_count = int(self._lengths.lengths @ self._lengths.document_counts)

        def sort_block(block_index: int, thread: int) -> None:
            sort(self._threads[thread], block_index, is_used)

        for block_index, slot in enumerate(self._block_keys):
            is_used[:] = False
            self._pool.run(partial(sort_block, block_index))
            slot.put(self._table.split_keys(is_used))

    def _reweight_initial_counts(self, old_weight: float, new_weight: float) -> None:
        """Change the weight of the initial model's counts in the tables. All workers call this."""
        plan, client = self._plan, self._client
        client.wait_at_barrier()
        for index in self._owned_slices:
            counts = plan.initial_counts[plan.slices.get_words(index)]
            differences = np.rint(new_weight * counts.data) - np.rint(old_weight * counts.data)
            deltas = differences.astype(np.int64)
            structure = counts.indptr.astype(np.int64), counts.indices.astype(np.uint32)
            rows = SparseRows(*structure, deltas.astype(plan.shape.count_dtype))
            client.get_table("n_wt", index).push(plan.slices.get_keys(index), rows)
            row_count = plan.totals_row_count
            size = round_up_to_lanes(self._n_topics, row_count)
            totals = np.bincount(counts.indices, deltas, size).astype(np.int64)
            client.get_table("n_t").push(np.arange(row_count), totals.reshape(row_count, -1))
        self._table.apply_pending_pushes()
        client.wait_at_barrier()

    def _compute_pass_priors(self) -> tuple[np.ndarray, np.float32, np.float32, bool]:
        """Return α, β and Wβ in the kernels' dtypes, and whether this is an annealing pass."""
        plan, schedule, n_topics = self._plan, self._schedule, self._n_topics
        alpha = allocate_aligned_zeros(round_up_to_lanes(n_topics, TREE_FANOUT), np.float32)
        is_annealing = schedule.done < schedule.annealing
        if is_annealing:
            document_count = plan.corpus.n_documents - plan.corpus.n_empty_documents
            sizes = self._pass_token_count, document_count, plan.corpus.n_words, n_topics
            annealed = compute_annealed_priors(schedule.done / schedule.annealing, *sizes)
            alpha[:n_topics], beta, beta_sum = annealed.alpha, annealed.beta, annealed.beta_sum
        else:
            alpha[:n_topics], beta = self._priors.alpha, self._priors.beta
            beta_sum = beta * plan.corpus.n_words
        return alpha, np.float32(beta), np.float32(beta_sum), is_annealing

    def _sweep_blocks(
        self, accumulator: LikelihoodAccumulator | None = None, counts_only: bool = False
    ) -> None:
        priors, threads = (self._n_topics, *self._compute_pass_priors()), self._threads

        def process_slice(sweep: Sweep, index: int, shared_fields: Any, thread: int) -> None:
            threads[thread].process_slice(sweep, index, shared_fields)

        for block_index, keys in enumerate(self._block_keys):
            spawn_key = 1, self._client.worker_index, block_index, self.passes
            seeds = self._plan.derive_seeds(len(threads), *spawn_key)
            sweep = Sweep(block_index, priors, seeds, counts_only, accumulator)
            self._table.process_slices(keys.get(), partial(process_slice, sweep))

    def run_step(self) -> StepReport:
        plan, schedule, accumulator = self._plan, self._schedule, None
        if (stride := schedule.get_max_stride(schedule.done)) != self._max_stride:
            self._sort_blocks(
                stride, lambda state, i, is_used: state.sort_block(i, stride, is_used)
            )
        pass_number = schedule.done + 1
        learns_priors = None in (plan.settings.alpha, plan.settings.beta)
        should_fit = learns_priors and schedule.should_fit_priors(pass_number)
        if should_fit or schedule.should_measure(pass_number):
            accumulator = LikelihoodAccumulator(
                pass_number, self._priors, self._lengths, should_fit, len(self._threads)
            )
        self._sweep_blocks(accumulator)
        schedule.done = pass_number
        # The first pass assigns topics with the initial counts at full weight.
        if plan.initial_counts is not None and pass_number == 1:
            self._reweight_initial_counts(1, plan.retention_weight)
        if accumulator or schedule.is_averaging:
            self._read_owned_slices(accumulator)
        staleness = 0 if self.is_finished else plan.consistency.staleness
        metrics = self._apply_statistics(pass_number - staleness)
        return StepReport(self._pass_token_count, schedule.fraction_done, metrics)

    def _read_owned_slices(self, accumulator: LikelihoodAccumulator | None) -> None:
        plan, is_averaging = self._plan, self._schedule.is_averaging
        # Stale rows must still contain the tokens that slow workers added after the last sort.
        staleness = min(plan.consistency.staleness, self.passes - self._last_sort_pass - 1)

        def read_chunks(
            read: Callable[[range], SparseRows], chunks: list[range], thread: int
        ) -> None:
            for chunk in chunks[thread :: len(self._threads)]:
                if chunk:
                    n_wt = read(chunk)
                    if accumulator:
                        accumulator.add_words(thread, n_wt)
                    if is_averaging:
                        self._averager.add(chunk, n_wt)

        readers = self._table.iterate_readers(self._owned_slices, staleness)
        for read, chunks in zip(readers, self._owned_chunks, strict=True):
            self._pool.run(partial(read_chunks, read, chunks))
        self._averager.pass_count += is_averaging
        if accumulator:
            accumulator.start_reduction(self._client)
            self._accumulators.append(accumulator)

    def _apply_statistics(self, max_pass_number: int) -> dict[str, float]:
        settings, metrics = self._plan.settings, {}
        while self._accumulators and self._accumulators[0].pass_number <= max_pass_number:
            accumulator = self._accumulators.popleft()
            statistics = accumulator.wait_for_statistics(self._plan.corpus.n_words)
            priors = accumulator.priors
            self.score = statistics.compute_log_likelihood(priors)
            self._schedule.record_likelihood(self.score, accumulator.pass_number, settings)
            if accumulator.should_fit_priors:
                alpha = priors.alpha if settings.alpha else statistics.fit_alpha(priors.alpha)
                self._priors = Priors(alpha, settings.beta or statistics.fit_beta(priors.beta))
            alpha_sum = priors.alpha.sum()
            metrics = {"log_likelihood": self.score, "alpha_sum": alpha_sum, "beta": priors.beta}
        return metrics

    def _iterate_thread_results(
        self, task: Callable[[ThreadState, int], Iterable[KeyedRaggedArray]]
    ) -> Iterator[KeyedRaggedArray]:
        """Yield the items of `task(state, block_index)`, which all threads compute for a block."""

        def collect_items(block_index: int, thread: int) -> list[KeyedRaggedArray]:
            return list(task(self._threads[thread], block_index))

        for block_index in range(len(self._block_keys)):
            yield from chain.from_iterable(self._pool.run(partial(collect_items, block_index)))

    def _iterate_counts(self) -> Iterator[tuple[np.ndarray, SparseRows]]:
        """Yield all of n_wt, in chunks of word ids and their rows."""
        slices, thread_count = self._plan.slices, len(self._threads)
        for index, read in enumerate(self._table.iterate_readers(range(len(slices)))):
            chunks = self._table.split_into_chunks(index)
            for start in range(0, len(chunks), thread_count):
                group = chunks[start : start + thread_count]
                for keys, rows in zip(group, self._pool.map(read, group), strict=True):
                    yield slices.words[keys.start : keys.stop], rows

    def get_snapshot_state(self) -> SnapshotState:
        self._apply_statistics(self.passes)
        worker_state: dict[str, Iterable[KeyedRaggedArray]] = {}
        worker_state["topics"] = self._iterate_thread_results(ThreadState.iterate_assignments)
        if self._plan.sampler == "sparse":
            worker_state["order"] = self._iterate_thread_results(ThreadState.iterate_topic_order)
        if self._averager.pass_count:
            worker_state["sums"] = self._averager.iterate_chunks()
        metadata = {
            "seed": self._plan.seed,
            "sampler": self._plan.sampler,
            "schedule": asdict(self._schedule),
            "beta": self._priors.beta,
            "summed": self._averager.pass_count,
            "log_likelihood": self.score,
        }
        return SnapshotState(metadata, {"alpha": self._priors.alpha}, worker_state)

    def write_model(self, path: Path, snapshot: SnapshotReader, training: dict[str, Any]) -> None:
        corpus, counts = self._plan.corpus, self._iterate_counts()
        pass_count = self._averager.pass_count
        chunks = snapshot.iterate_chunks("sums") if pass_count > 1 else ()
        sums = ((chunk.keys, chunk.rows) for chunk in chunks)
        write_lda_model(path, corpus, training, self._priors, counts, sums, pass_count)
