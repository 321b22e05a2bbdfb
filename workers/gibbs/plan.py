"""The plan of one Gibbs training run, which is identical on every rank."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.kernels.count_rows import compute_row_cell_counts
from topicmill.models.gibbs.priors import Priors
from topicmill.models.gibbs.schedule import LdaSchedule
from topicmill.models.gibbs.settings import LdaSettings
from topicmill.ps.client import Client
from topicmill.ps.schedules import Schedule
from topicmill.ps.stores import CountStore, DenseStore
from topicmill.ps.tables import TableSpec
from topicmill.workers.base import SnapshotReader, WorkPartition
from topicmill.workers.gibbs.samplers import ProblemShape
from topicmill.workers.gibbs.slices import Slices, has_local_table
from topicmill.workers.gibbs.worker import GibbsWorker
from topicmill.workers.spill_store import SpillStore

# With more topics, random initialization makes each document's topic list as long as the document.
MAX_RANDOM_INIT_TOPICS = 4096
MAX_TOTALS_PER_ROW = 4096  # more topics take several rows of n_t, which the servers share


@dataclass(eq=False)
class GibbsPlan:
    corpus: PackedCorpus
    settings: LdaSettings
    shape: ProblemShape
    row_totals: np.ndarray  # the maximum sum of each word's row of n_wt
    initial_counts: Any  # the initial model's n_wt as an int64 CSR array, or None
    retention_weight: float  # of `initial_counts`, after the first pass
    consistency: Schedule  # of the parameter server's tables
    partition: WorkPartition
    is_streaming: bool
    slices: Slices
    sampler: str  # a key of SAMPLERS
    schedule: LdaSchedule  # at the start; each worker advances a copy
    priors: Priors  # at the start
    seed: int
    snapshot: SnapshotReader | None

    @property
    def init(self) -> str:
        """The method that initializes the topic assignments."""
        is_standard_lda = not self.schedule.annealing and self.initial_counts is None
        is_random = is_standard_lda and self.settings.n_topics <= MAX_RANDOM_INIT_TOPICS
        default = "random" if is_random else "sequential"
        return self.settings.init or ("sparse" if self.sampler == "mh" else default)

    @property
    def totals_row_count(self) -> int:
        return -(-self.settings.n_topics // MAX_TOTALS_PER_ROW)

    @cached_property
    def candidate_counts(self) -> np.ndarray:
        """For each word, the number of topics from which its tokens are initialized."""
        if self.init == "random":  # large enough to make the tokens' topics independent
            return np.full(self.corpus.n_words, 2.0**52)
        return np.ceil(np.sqrt(self.corpus.word_counts))

    def derive_seeds(self, count: int, *spawn_key: int) -> np.ndarray:
        return np.random.SeedSequence(self.seed, spawn_key=spawn_key).generate_state(
            count, np.uint64
        )

    def describe(self) -> str:
        last_pass = self.schedule.last_pass
        duration = f"{last_pass:,} passes" if last_pass else "until convergence"
        method = f"{self.sampler} sampler, {self.consistency.name} schedule"
        note = ", on the text modality only" * (len(self.corpus.modalities) > 1)
        if self.partition.worker_count == 1 and self.consistency.name != "rotate":
            note += "; the schedule has no effect with one worker rank"
        return f"LDA with {self.settings.n_topics:,} topics, {method}, {duration}{note}"

    def get_table_specs(self) -> dict[str, TableSpec]:
        totals, width = self.row_totals[self.slices.words], self.settings.n_topics
        loads, cuts = compute_row_cell_counts(totals, width), self.slices.starts[1:-1].tolist()

        def create_count_store(keys: range) -> CountStore:
            return CountStore(totals[keys.start : keys.stop], width, self.shape.count_dtype)

        def create_total_store(keys: range) -> DenseStore:
            return DenseStore(len(keys), -(-width // self.totals_row_count), np.int64)

        schedule, is_local = self.consistency, has_local_table(self.partition)
        n_wt = TableSpec(
            loads, create_count_store, schedule.orders_rows, cuts, round_robin=is_local
        )
        n_t = TableSpec(
            np.ones(self.totals_row_count, int), create_total_store, schedule.orders_totals
        )
        return {"n_wt": n_wt, "n_t": n_t}

    def create_worker(
        self, client: Client, pool: ThreadPool, spill_store: SpillStore
    ) -> GibbsWorker:
        return GibbsWorker(self, client, pool, spill_store)
