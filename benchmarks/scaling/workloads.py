"""The tasks of one pass on any layout, from the product's own training plan."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.scaling.runs import Case
from topicmill.corpus.packed.corpus import LengthHistogram, PackedCorpus
from topicmill.corpus.settings import TEXT
from topicmill.launch.settings import TrainSettings
from topicmill.models.em.m_step_protocol import InitializeRows
from topicmill.models.em.phi_parts import RemoteParts
from topicmill.ps.client import Client
from topicmill.ps.schedules import SliceScheduler
from topicmill.ps.transport.base import Layout
from topicmill.workers.base import PreparedJob, Stage, WorkPartition
from topicmill.workers.em import tiles
from topicmill.workers.gibbs.word_table import compute_epoch_length
from topicmill.workers.registry import get_family

WAKE_SECONDS = 20e-6  # assumed for a thread that has slept on another's counter
ZIPF_OFFSET = 60  # gives the most frequent of a million words 0.17% of the tokens, as in `wiki`


def scale_corpus(corpus: PackedCorpus, token_count: int, word_count: int) -> PackedCorpus:
    """Return a corpus for planning only, with the same document lengths and Zipf's frequencies."""
    scaled, factor = copy.copy(corpus), round(token_count / corpus.n_tokens)
    weights = 1 / (np.arange(word_count) + ZIPF_OFFSET)
    scaled.n_tokens, scaled.n_documents = factor * corpus.n_tokens, factor * corpus.n_documents
    scaled.modalities = {TEXT: np.ceil(scaled.n_tokens * weights / weights.sum()).astype(np.int64)}
    lengths, document_counts = corpus.length_histogram
    scaled.length_histogram = LengthHistogram(lengths, factor * document_counts)
    return scaled


class Burstiness(NamedTuple):
    """How often a document repeats a word."""

    mean: float  # over the pairs of a document and a word that it contains
    dispersion: float  # the variance of a word's count in a set of documents, over its mean


@cache
def measure_burstiness(corpus_path: Path) -> Burstiness:
    corpus = PackedCorpus(corpus_path)
    sample = corpus.read_documents(corpus.split_into_ranges(corpus.n_tokens // 10**6 + 1)[:1])
    documents = np.repeat(np.arange(len(sample.starts) - 1), np.diff(sample.starts))
    _, counts = np.unique(documents * corpus.n_words + sample.words, return_counts=True)
    return Burstiness(counts.mean(), counts @ counts / counts.sum())


def prepare_job(case: Case, corpus: PackedCorpus) -> PreparedJob:
    task = TrainSettings.from_options(case.get_settings(10)).create_task(corpus, "")
    return get_family(case.model).prepare_job(task)


class Workload(ABC):
    """A step is what a worker computes between a pull and a push. Arrays are indexed by table key.

    A cell is an entry of the table that may be non-zero.
    """

    table_name: str
    bytes_per_cell: int  # in a message
    main_tasks: tuple[str, ...]  # parts of the names of the pool's tasks that process tokens
    dispatch_count = 1  # per step, in proportion to the calls of the pool
    step_count: int  # per worker
    word_counts: np.ndarray
    cell_counts: np.ndarray
    visit_sizes: np.ndarray  # the cells that a thread reads when it begins a word

    def __init__(self, case: Case, corpus: PackedCorpus, layout: Layout) -> None:
        self.layout, self.token_count = layout, corpus.n_tokens
        self.partition = WorkPartition(
            layout.worker_count, layout.thread_count, 1, 1, case.directory,
            is_distributed=layout.server_ranks != (0,),
        )  # fmt: skip
        self.plan = prepare_job(case, corpus).create_plan(self.partition, Stage(1, None), 1, None)
        self.specs = self.plan.get_table_specs()
        self._burstiness = measure_burstiness(case.corpus)

    def estimate_presence(self, counts: np.ndarray, block_count: int) -> np.ndarray:
        """Return the probability that a word is in a given one of `block_count` equal blocks."""
        return -np.expm1(-counts / (block_count * self._burstiness.mean))

    @property
    def pulled_cells(self) -> np.ndarray:
        """The expected cells of each key that one worker pulls."""
        return self.cell_counts * self.estimate_presence(self.word_counts, self.layout.worker_count)

    @property
    def visited_cells(self) -> float:
        """The expected cells that all threads read in a pass when they begin their words."""
        thread_count = self.partition.total_thread_count
        presence = self.estimate_presence(self.word_counts, thread_count)
        return thread_count * self.visit_sizes @ presence

    @abstractmethod
    def time_steps(self, token_seconds: float, visit_seconds: float) -> np.ndarray:
        """Return each step's duration in the main kernel, then its CPU time, for each worker."""

    @abstractmethod
    def run_pass(self, client: Client, compute: Callable[[int], None]) -> None:
        """Make one worker's calls to the tables, and call `compute` with each step's index."""


def time_rotation(task_seconds: np.ndarray, epoch_length: int) -> np.ndarray:
    """Return when the last thread ends, with the waits of kernels/gibbs/rotation.py.

    `task_seconds` has the shape (workers, threads, partitions).
    """
    _, thread_count, partition_count = task_seconds.shape
    threads, spacing = np.arange(thread_count), partition_count // thread_count
    end_times = [np.zeros(task_seconds.shape[:2])]  # after 0, 1, ... steps
    for step in range(partition_count):
        ready_times = np.roll(end_times[max(step + 1 - spacing, 0)], -1, axis=1)
        if step % epoch_length == 0 and step >= 2 * epoch_length:
            epoch_end = end_times[step - epoch_length].max(axis=1, keepdims=True)
            ready_times = np.maximum(ready_times, epoch_end)
        starts = np.where(ready_times > end_times[-1], ready_times + WAKE_SECONDS, end_times[-1])
        partitions = (threads * spacing + step) % partition_count
        end_times.append(starts + task_seconds[:, threads, partitions])
    return end_times[-1].max(axis=1)


class GibbsWorkload(Workload):
    table_name, bytes_per_cell, main_tasks = "n_wt", 8, ("_sweep_blocks",)

    def __init__(self, case: Case, corpus: PackedCorpus, layout: Layout) -> None:
        super().__init__(case, corpus, layout)
        slices, self._topic_count = self.plan.slices, case.topics
        self.step_count, self.word_counts = len(slices), corpus.word_counts[slices.words]
        self.cell_counts = np.minimum(self.word_counts, case.topics)
        self.visit_sizes = self.specs[self.table_name].loads

    def time_steps(self, token_seconds: float, visit_seconds: float) -> np.ndarray:
        slices, thread_count = self.plan.slices, self.partition.total_thread_count
        keys, *_, part_counts = slices.units.T
        unit_tokens = self.word_counts[keys] / part_counts
        unit_cells = self.visit_sizes[keys] * self.estimate_presence(unit_tokens, thread_count)
        partitions = np.repeat(np.arange(len(slices.unit_starts) - 1), np.diff(slices.unit_starts))
        tokens, cells = (
            np.bincount(partitions, values, len(slices.unit_starts) - 1).reshape(len(slices), -1)
            for values in (unit_tokens / thread_count, unit_cells)
        )
        epoch_length = compute_epoch_length(slices.partition_count, len(slices), self._topic_count)
        shape = self.layout.worker_count, self.layout.thread_count, slices.partition_count
        generator, dispersion, steps = np.random.default_rng(0), self._burstiness.dispersion, []
        for slice_tokens, slice_cells in zip(tokens, cells, strict=True):
            task_tokens = generator.gamma(slice_tokens / dispersion, dispersion, shape)
            seconds = token_seconds * task_tokens + visit_seconds * slice_cells
            steps.append([time_rotation(seconds, epoch_length), seconds.sum(axis=(1, 2))])
        return np.array(steps)

    def run_pass(self, client: Client, compute: Callable[[int], None]) -> None:
        def compute_deltas(index: int, rows: np.ndarray, totals: np.ndarray) -> np.ndarray:
            compute(index)
            return rows

        plan, keys = self.plan, list(map(self.plan.slices.get_keys, range(self.step_count)))
        scheduler = SliceScheduler(
            client, "n_wt", "n_t", plan.consistency, 1, plan.totals_row_count
        )
        scheduler.process_slices(keys, compute_deltas)


class EmWorkload(Workload):
    """Offline EM, whose pass is one step and the M-step."""

    table_name, bytes_per_cell, main_tasks = "phi", 4, ("_fit_group", "_count_group")
    step_count = 1

    def __init__(self, case: Case, corpus: PackedCorpus, layout: Layout) -> None:
        super().__init__(case, corpus, layout)
        self.word_counts, self.visit_sizes = corpus.word_counts, np.zeros(corpus.n_words)
        self.cell_counts = np.full(corpus.n_words, case.topics)
        lengths = corpus.length_histogram
        load = lengths.sum_over_documents(tiles._compute_loads(lengths.lengths, case.topics, False))
        group_count = np.ceil(load / (tiles.GROUP_LOAD * self.partition.total_thread_count))
        self.dispatch_count = 1 + 2 * group_count

    def time_steps(self, token_seconds: float, visit_seconds: float) -> np.ndarray:
        worker_count, thread_count = self.layout.worker_count, self.layout.thread_count
        cpu_seconds = token_seconds * self.token_count / worker_count
        # Threads claim tasks from a queue, so they end within one task of each other.
        tail = (1 - 1 / thread_count) / tiles.DOCUMENT_TASKS_PER_THREAD
        step = [cpu_seconds / thread_count * (1 + tail), cpu_seconds]
        return np.outer(step, np.ones(worker_count))[np.newaxis]

    def run_pass(self, client: Client, compute: Callable[[int], None]) -> None:
        keys = np.arange(len(self.word_counts))
        bounds = pairwise([0, *self.specs[self.table_name].cuts, len(keys)])
        spans = [(index, start, stop) for index, (start, stop) in enumerate(bounds)]
        parts = RemoteParts([client.get_table(self.table_name, index) for index, *_ in spans])
        parts.read_rows(keys, spans)
        compute(0)
        parts.add_counts(keys, spans, np.zeros((len(keys), 0)))
        owned_parts = range(client.worker_index, len(spans), client.worker_count)
        parts.execute_requests(dict.fromkeys(owned_parts, InitializeRows()))  # as the M-step
        for _ in "column totals", "statistics":
            client.allreduce_sum([0])


WORKLOADS: dict[str, type[Workload]] = {"lda": GibbsWorkload, "plsa": EmWorkload}
