"""Preparation, memory estimation and planning of a fastText training job."""

from dataclasses import replace

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.workers.base import (
    MemoryEstimate,
    SnapshotReader,
    Stage,
    TrainingTask,
    WorkPartition,
)
from topicmill.workers.fasttext.plan import MAX_THREAD_LOCAL_CELLS, SgdPlan
from topicmill.workers.fasttext.rows import ModelRows
from topicmill.workers.fasttext.weights import CHUNK_CELLS

PAGED_ROW_MARGIN = 1.25  # the largest round's paged rows, relative to their expected number


class FastTextJob:
    """A validated task, with the model's rows, which are independent of the work partition."""

    stage_count = 1

    def __init__(self, task: TrainingTask) -> None:
        self._task = task
        self._rows = rows = ModelRows(
            task.corpus, task.model_name, task.settings, task.input_settings, task.initial_model
        )
        self._check_snapshot(task)
        self._rows_per_token = 0.0  # input rows, for a classifier
        if rows.hyperparameters.is_classifier:
            row_counts = np.diff(rows.word_row_lists.starts)[:-1]
            rows_per_word = np.average(row_counts, weights=task.corpus.word_counts)
            self._rows_per_token = rows.hyperparameters.word_ngrams + rows_per_word

    def _check_snapshot(self, task: TrainingTask) -> None:
        task.check_passes(self._rows.hyperparameters.passes)
        if task.metadata.get("rows", self._rows.size) != self._rows.size:
            path = task.settings.pretrained_vectors
            raise TopicmillError(f"{path}: has changed since the run began")

    def _estimate_thread_bytes(self, plan: SgdPlan, slot_count: float) -> float:
        corpus, rows, partition = self._task.corpus, self._rows, plan.partition
        block_count = partition.total_thread_count * partition.block_count
        block_tokens = corpus.n_tokens / block_count + corpus.length_histogram.lengths[-1]
        round_tokens = min(plan.round_tokens, block_tokens)
        size = 12 * block_tokens + 80 * corpus.n_documents / block_count + 12 * round_tokens
        if rows.hyperparameters.is_classifier:
            size += 4 * self._rows_per_token * (block_tokens + round_tokens) + 4 * slot_count
        if plan.has_thread_local_rows:  # the copies, their bases, and the redirected row indices
            index_count = rows.size + rows.hyperparameters.bucket + len(rows.word_row_lists.rows)
            size += 8 * MAX_THREAD_LOCAL_CELLS + 4 * index_count
        return size + 16 * min(CHUNK_CELLS, rows.size * rows.width)  # a chunk and its copies

    def estimate_memory(self, partition: WorkPartition) -> MemoryEstimate:
        rows, plan = self._rows, SgdPlan(self._task, self._rows, partition)
        models = filter(None, [rows.pretrained, rows.initial_model])
        rank_bytes = sum(model.inputs.nbytes + model.outputs.nbytes for model in models)
        rank_bytes += 8 * rows.hyperparameters.bucket + 4 * len(rows.word_row_lists.rows)
        rank_bytes += 100 * rows.corpus.n_words + 24 * rows.size
        paged_count = PAGED_ROW_MARGIN * plan.estimate_paged_rows(plan.round_tokens)
        slot_count = min(plan.resident_count + paged_count, rows.size)
        clock_bytes = min(plan.clock_bytes, plan.resident_count * plan.record_bytes)
        message_bytes = clock_bytes * plan.is_replicated + paged_count * plan.record_bytes
        if plan.is_paged:  # loading and saving move one chunk per thread at a time
            message_bytes += 4 * CHUNK_CELLS * partition.thread_count
        stored_count = rows.size - plan.resident_count * (not plan.is_replicated)
        # A message exists as a push, as a response, and as the copy that joins responses.
        worker_bytes = 4 * rows.width * slot_count + 3 * message_bytes
        worker_bytes += 4 * rows.negative_table_size + (40 if stored_count else 8) * rows.size
        return MemoryEstimate(
            rank_bytes=rank_bytes,
            thread_bytes=self._estimate_thread_bytes(plan, slot_count),
            table_bytes=(4 * rows.width + 1) * stored_count,
            in_flight_bytes=3 * message_bytes,
            worker_bytes=worker_bytes,
            can_spill=partition.is_distributed,
            advice="lower --dim or --bucket",
        )

    def create_plan(
        self, partition: WorkPartition, stage: Stage, seed: int, snapshot: SnapshotReader | None
    ) -> SgdPlan:
        task = replace(self._task, seed=seed, snapshot=snapshot)
        self._check_snapshot(task)
        return SgdPlan(task, self._rows, partition)
