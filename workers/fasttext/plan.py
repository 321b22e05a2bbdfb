"""The plan of one fastText training run: its rounds, and the tables that hold its rows."""

import math
from functools import cached_property, partial

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.fasttext.merging import TRAILER_LENGTH
from topicmill.models.fasttext.merge_store import MergeStore, ReplicaStore
from topicmill.ps.client import Client
from topicmill.ps.tables import TableSpec
from topicmill.workers.base import MAX_TOKENS_PER_STEP, TrainingTask, WorkPartition
from topicmill.workers.fasttext.exchange import PAGED_TABLE, REPLICA_TABLE
from topicmill.workers.fasttext.rows import ModelRows
from topicmill.workers.fasttext.trainers import MAX_UNFLUSHED_STEPS
from topicmill.workers.fasttext.worker import SgdWorker
from topicmill.workers.spill_store import SpillStore

ROUND_TOKENS = 1 << 11, 1 << 17  # the minimum and maximum per thread
ROUNDS_PER_RANK = 64  # the target for a distributed run, subject to ROUND_TOKENS
# The size limit of each classifier thread's copy of the most frequently updated rows.
MAX_THREAD_LOCAL_CELLS = 1 << 19
# The limit on the replicated rows that are due in one clock: at least, and per thread.
MIN_CLOCK_BYTES, CLOCK_BYTES_PER_THREAD = 1 << 23, 1 << 21
PAGED_BYTES_PER_THREAD = 1 << 24  # the target for a round's paged rows, subject to ROUND_TOKENS
# A server's threads work on different parts. Each part costs four messages per rank and round.
MAX_PARTS_PER_SERVER, WORKERS_PER_SERVER = 8, 8
_STEP_SAMPLE_SIZE = 1 << 12


class SgdPlan:
    """It is identical on every rank, and cheap enough to create for a memory estimate.

    A rank keeps the `resident_count` most frequently used rows. The other rows are paged: they stay
    on the servers, and a rank holds them only during a round that uses them.
    """

    is_streaming = False  # blocks are read directly from the corpus

    def __init__(self, task: TrainingTask, rows: ModelRows, partition: WorkPartition) -> None:
        self.task, self.rows, self.partition = task, rows, partition
        self.hyperparameters = params = rows.hyperparameters
        self.seed = task.metadata.get("seed", task.seed)
        self.resident_count = math.ceil(rows.size * partition.resident_fraction)
        self.is_paged, self.is_replicated = (
            self.resident_count < rows.size,
            partition.worker_count > 1,
        )
        self.record_bytes = 4 * (rows.width + TRAILER_LENGTH)
        self.clock_bytes = max(MIN_CLOCK_BYTES, CLOCK_BYTES_PER_THREAD * partition.thread_count)
        thread_tokens = task.corpus.n_tokens / partition.total_thread_count
        self.round_tokens = self._choose_round_tokens(thread_tokens)
        self.rounds_per_block = math.ceil(thread_tokens / partition.block_count / self.round_tokens)
        self.rounds_per_pass = self.rounds_per_block * partition.block_count
        step_count = thread_tokens * (1 if params.is_classifier else 8) // MAX_TOKENS_PER_STEP
        self.rounds_per_step = math.ceil(self.rounds_per_pass / max(step_count, 1))

    def _choose_round_tokens(self, thread_tokens: float) -> int:
        partition, round_tokens = self.partition, ROUND_TOKENS[1]
        if self.is_replicated:
            round_count = ROUNDS_PER_RANK * partition.worker_count / self.hyperparameters.passes
            round_tokens = int(np.clip(thread_tokens / round_count, *ROUND_TOKENS))
        max_row_count = PAGED_BYTES_PER_THREAD * partition.thread_count / self.record_bytes
        max_row_count = min(max_row_count, self.resident_count / 2)
        while (
            round_tokens > ROUND_TOKENS[0]
            and self.estimate_paged_rows(round_tokens) > max_row_count
        ):
            round_tokens = max(round_tokens * 3 // 4, ROUND_TOKENS[0])
        return round_tokens

    def estimate_paged_rows(self, round_tokens: float) -> float:
        """Return the expected number of distinct paged rows that a rank uses in a round."""
        if not self.is_paged:
            return 0
        steps = self.rows.sorted_steps[self.resident_count :]
        sample = steps[:: len(steps) // _STEP_SAMPLE_SIZE + 1]
        pass_fraction = round_tokens * self.partition.thread_count / self.task.corpus.n_tokens
        return len(steps) * float(-np.expm1(-sample * pass_fraction).mean())

    @cached_property
    def learning_rate(self) -> float:
        """The initial learning rate.

        Normalized steps must raise a label's score above the others by the log of the label count.
        With pretrained vectors, it is mainly the output rows that must change.
        """
        rows, divisor = self.rows, 10 if self.rows.pretrained else 1
        return self.hyperparameters.lr or max(math.log(len(rows.labels)), 1) / divisor

    def compute_learning_rates(self, pass_index: int, round_index: int) -> tuple[float, float]:
        """Return the rates at the start and the end of a round. They decay linearly to 0."""
        passes = self.hyperparameters.passes
        decay_per_round = self.learning_rate / (self.rounds_per_pass * passes)
        rounds_left = (passes - pass_index) * self.rounds_per_pass - round_index
        return rounds_left * decay_per_round, (rounds_left - 1) * decay_per_round

    @property
    def has_thread_local_rows(self) -> bool:
        is_multithreaded = 1 < self.partition.thread_count < MAX_UNFLUSHED_STEPS
        has_tables = self.is_replicated or self.is_paged
        return self.hyperparameters.is_classifier and is_multithreaded and not has_tables

    @cached_property
    def thread_local_rows(self) -> np.ndarray:
        """The indices of the input rows of which each thread trains a private copy."""
        if not self.has_thread_local_rows:
            return np.zeros(0, np.int64)
        frequent = np.flatnonzero(self.rows.input_steps > MAX_UNFLUSHED_STEPS)
        ranked = frequent[np.argsort(-self.rows.input_steps[frequent])]
        return ranked[: MAX_THREAD_LOCAL_CELLS // self.rows.width]

    def describe(self) -> str:
        params, rows, n_words = self.hyperparameters, self.rows, self.rows.lexicon.words.size
        name = params.model
        if params.is_classifier:
            name = f"a classifier of {len(rows.labels):,} labels"
        buckets = f" and {rows.input_count - n_words:,} buckets of n-grams" * bool(params.bucket)
        return (
            f"{name} with {n_words:,} words{buckets}, {params.dim:,} dimensions,"
            f" loss {params.loss}, {params.passes:,} passes"
        )

    def list_part_cuts(self, key_count: int) -> list[int]:
        """Return the first key of each part of a table, followed by `key_count`."""
        part_count = min(self.partition.thread_count, MAX_PARTS_PER_SERVER)
        if part_count > 1:
            part_count *= math.ceil(self.partition.worker_count / WORKERS_PER_SERVER)
        return sorted({key_count * index // part_count for index in range(part_count + 1)})

    def get_table_specs(self) -> dict[str, TableSpec]:
        specs = {}
        for name, store_class, key_count in (
            (REPLICA_TABLE, ReplicaStore, self.resident_count * self.is_replicated),
            (PAGED_TABLE, MergeStore, self.rows.size - self.resident_count),
        ):
            if key_count:
                make_store = partial(store_class, width=self.rows.width)
                cuts = self.list_part_cuts(key_count)[1:-1]
                specs[name] = TableSpec(np.ones(key_count, np.int8), make_store, True, cuts)
        return specs

    def create_worker(self, client: Client, pool: ThreadPool, spill_store: SpillStore) -> SgdWorker:
        return SgdWorker(self, client, pool)
