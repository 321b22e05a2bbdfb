"""Preparation, memory estimation and planning of a Gibbs training job."""

from typing import Any

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.settings import TEXT
from topicmill.kernels.count_rows import compute_row_cell_counts, select_count_dtype
from topicmill.models.gibbs.priors import Priors
from topicmill.models.gibbs.schedule import LdaSchedule, compute_annealed_priors
from topicmill.workers.base import (
    MemoryEstimate,
    SnapshotReader,
    Stage,
    TrainingTask,
    WorkPartition,
)
from topicmill.workers.gibbs.plan import GibbsPlan
from topicmill.workers.gibbs.samplers import (
    MAX_CHUNK_ENTRIES,
    SAMPLERS,
    ProblemShape,
    choose_sampler,
)
from topicmill.workers.gibbs.slices import count_slices, has_local_table, make_slices
from topicmill.workers.gibbs.word_table import EPOCHS_PER_SWEEP, MAX_EPOCH_CELLS


def _round_counts(counts: Any) -> Any:
    """Round a CSR array to int64. Rounding its cumulative sum preserves the total count."""
    counts = counts.astype(np.float64)
    counts.data = np.diff(np.rint(counts.data.cumsum()), prepend=0)
    counts.eliminate_zeros()
    return counts.astype(np.int64)


class GibbsJob:
    """A validated task, with the statistics that are independent of the work partition."""

    stage_count = 1

    def __init__(self, task: TrainingTask) -> None:
        self._task, corpus, settings = task, task.corpus, task.settings
        if corpus.is_weighted:
            raise TopicmillError(
                "--model lda needs integer token weights, but the corpus has fractional weights;"
                " use --model lda-vb"
            )
        self._initial_counts, self._retention_weight = None, 0.0
        self._row_totals = corpus.word_counts
        if task.initial_model:
            counts = _round_counts(task.initial_model.get_aligned_counts(corpus, TEXT))
            self._initial_counts, self._row_totals = counts, corpus.word_counts + counts.sum(axis=1)
            weight = task.initial_model.get_retention_weight(corpus, settings.remember)
            self._retention_weight = weight
        n_topics, count_dtype = settings.n_topics, select_count_dtype(self._row_totals.max())
        fits_16_bits = max(n_topics, corpus.length_histogram.lengths[-1]) < 2**16
        topic_dtype = np.uint16 if fits_16_bits else np.uint32
        self._shape = ProblemShape(n_topics, corpus.n_tokens, count_dtype, topic_dtype)
        self._document_count = corpus.n_documents - corpus.n_empty_documents
        self._max_nonzero_count = int(np.minimum(self._row_totals, n_topics).sum())  # of n_wt
        self._table_cell_count = compute_row_cell_counts(self._row_totals, n_topics).sum()
        # This also validates --passes. Subsampling has no effect on averaging.
        self._may_average = self._create_schedule(task.snapshot, False).may_average(settings)

    def _create_schedule(self, snapshot: SnapshotReader | None, can_subsample: bool) -> LdaSchedule:
        task, settings = self._task, self._task.settings
        if snapshot:
            schedule = LdaSchedule(**snapshot.metadata["schedule"])
        else:
            if task.initial_model:  # annealing would erase the initial model's topics
                settings = settings.model_copy(update={"anneal": False})
            mean_length = task.corpus.n_tokens / self._document_count
            schedule = LdaSchedule.from_settings(settings, mean_length, can_subsample)
        schedule.set_final_pass(settings)
        return schedule

    def _create_priors(self, snapshot: SnapshotReader | None) -> Priors:
        if snapshot:
            return Priors(snapshot.arrays["alpha"], snapshot.metadata["beta"])
        corpus, settings = self._task.corpus, self._task.settings
        # Learned priors start from their values at the end of annealing.
        sizes = corpus.n_tokens, self._document_count, corpus.n_words, settings.n_topics
        annealed = compute_annealed_priors(1, *sizes)
        alpha = np.full(settings.n_topics, settings.alpha or annealed.alpha)
        return Priors(alpha, settings.beta or min(annealed.beta, 0.01))

    def _select_sampler(self, snapshot: SnapshotReader | None, partition: WorkPartition) -> str:
        task, settings, corpus = self._task, self._task.settings, self._task.corpus
        if name := snapshot.metadata["sampler"] if snapshot else settings.sampler:
            return str(name)
        allow_mh = settings.init != "sequential" and not task.initial_model
        slice_tokens = corpus.n_tokens / count_slices(self._max_nonzero_count, partition)
        is_split = partition.thread_count > 1
        max_unit_fraction = 0 if is_split else corpus.word_counts[0] / slice_tokens
        return choose_sampler(corpus, settings.n_topics, max_unit_fraction, allow_mh)

    def _estimate_thread_bytes(self, partition: WorkPartition) -> float:
        corpus, n_topics = self._task.corpus, self._shape.n_topics
        histogram, topic_bytes = corpus.length_histogram, np.dtype(self._shape.topic_dtype).itemsize
        sampler_class = SAMPLERS[self._select_sampler(self._task.snapshot, partition)]
        block_count = partition.total_thread_count * partition.block_count
        block_tokens = corpus.n_tokens / block_count + histogram.lengths[-1]
        cell_counts = sampler_class.compute_cell_counts(histogram.lengths, n_topics)
        n_dt_bytes = topic_bytes * histogram.sum_over_documents(cell_counts)
        size = (4 + topic_bytes + n_dt_bytes / corpus.n_tokens) * block_tokens
        if partition.block_count > 1:  # a block is either sampled or sorted
            size = max(size, (12 + 2 * topic_bytes) * block_tokens)
        else:
            size += (8 + topic_bytes) * block_tokens
        size += 24 * min(corpus.n_words, block_tokens) + 60 * corpus.n_documents / block_count
        # Between passes, a thread holds one chunk of n_wt with its old and new sums.
        chunk_entries = min(
            self._max_nonzero_count / partition.total_thread_count, MAX_CHUNK_ENTRIES
        )
        return size + 32 * chunk_entries + 32 * corpus.n_words + 200 * n_topics

    def estimate_memory(self, partition: WorkPartition) -> MemoryEstimate:
        corpus, n_topics = self._task.corpus, self._shape.n_topics
        slice_count = count_slices(self._max_nonzero_count, partition)
        count_bytes, is_streaming = (
            np.dtype(self._shape.count_dtype).itemsize,
            partition.block_count > 1,
        )
        table_bytes = count_bytes * self._table_cell_count + 16 * corpus.n_words
        # A slice's deltas have up to two entries per token, and up to twice the size of its rows.
        slice_bytes = (4 + count_bytes) * self._max_nonzero_count / slice_count
        slice_tokens = corpus.n_tokens / (
            partition.worker_count * partition.block_count * slice_count
        )
        delta_bytes = 2 * min((4 + count_bytes) * slice_tokens, slice_bytes)
        worker_bytes = 12.0 * self._max_nonzero_count / partition.worker_count
        worker_bytes *= self._may_average and not is_streaming
        worker_bytes += 8 * min(EPOCHS_PER_SWEEP * n_topics, MAX_EPOCH_CELLS + n_topics)
        if not has_local_table(partition):
            worker_bytes += table_bytes / slice_count + 3 * slice_bytes + 3 * delta_bytes
            is_ordered = self._task.schedule.orders_rows
            table_bytes += partition.worker_count * slice_count * delta_bytes * is_ordered
        initial_entry_count = 0 if self._initial_counts is None else self._initial_counts.nnz
        return MemoryEstimate(
            rank_bytes=250 * corpus.n_words + 50 * n_topics + 60 * initial_entry_count,
            thread_bytes=self._estimate_thread_bytes(partition),
            table_bytes=table_bytes,
            in_flight_bytes=2 * slice_bytes + delta_bytes + 32 * n_topics,
            worker_bytes=worker_bytes,
            is_streaming=is_streaming,
        )

    def create_plan(
        self, partition: WorkPartition, stage: Stage, seed: int, snapshot: SnapshotReader | None
    ) -> GibbsPlan:
        corpus, sampler = self._task.corpus, self._select_sampler(snapshot, partition)
        n_topics = self._shape.n_topics
        slices = make_slices(
            corpus.word_counts,
            count_slices(self._max_nonzero_count, partition),
            partition.thread_count,
            SAMPLERS[sampler].min_units,
            is_dense=compute_row_cell_counts(self._row_totals, n_topics) == n_topics,
        )
        return GibbsPlan(
            corpus=corpus,
            settings=self._task.settings,
            shape=self._shape,
            row_totals=self._row_totals,
            initial_counts=self._initial_counts,
            retention_weight=self._retention_weight,
            consistency=self._task.schedule,
            partition=partition,
            is_streaming=partition.block_count > 1,
            slices=slices,
            sampler=sampler,
            schedule=self._create_schedule(snapshot, can_subsample=sampler != "mh"),
            priors=self._create_priors(snapshot),
            seed=snapshot.metadata["seed"] if snapshot else seed,
            snapshot=snapshot,
        )
