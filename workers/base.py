"""The interfaces and data that the training loop exchanges with a model family."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.common.thread_pool import ThreadPool
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.settings import InputSettings
from topicmill.kernels.count_rows import SparseRows
from topicmill.models.initial_model import InitialModel
from topicmill.ps.client import Client
from topicmill.ps.schedules import Schedule
from topicmill.ps.tables import TableSpec
from topicmill.workers.spill_store import SpillStore

# Per thread. A longer pass is split into steps, after each of which progress can be saved.
MAX_TOKENS_PER_STEP = 1 << 24


def get_next_round_range(passes: float, round_count: int, max_length: int) -> range:
    """Return the rounds that follow the position `passes`, within the same pass."""
    first = min(math.ceil(passes % 1 * round_count - 1e-6), round_count - 1)
    return range(first, min(first + max_length, round_count))


def compute_pass_position(passes: float, rounds: range, round_count: int) -> float:
    """Return the fractional number of passes after `rounds`, which began at `passes`."""
    return int(passes) + (1 if rounds.stop == round_count else rounds.stop / round_count)


@dataclass(frozen=True)
class WorkPartition:
    """How a run's work is divided."""

    worker_count: int  # worker ranks
    thread_count: int  # per worker
    block_count: int  # document blocks per thread; if there are several, they are streamed
    resident_fraction: float  # of the rows that stay in memory, if the family can spill rows
    scratch_directory: Path
    is_distributed: bool = False  # whether the tables are on other ranks

    @property
    def total_thread_count(self) -> int:
        return self.worker_count * self.thread_count


@dataclass(frozen=True)
class MemoryEstimate:
    """Estimates of peak memory, in bytes."""

    rank_bytes: float  # on every rank
    thread_bytes: float  # for each thread of a worker
    table_bytes: float  # on all servers together
    in_flight_bytes: float  # on a server, for each worker that it serves
    worker_bytes: float = 0  # shared by the threads of a worker
    is_streaming: bool = False  # whether workers write their blocks to the scratch directory
    can_spill: bool = False  # whether rows of the tables can stay on disk
    advice: str = "use fewer topics or words"  # for the error if the job does not fit


@dataclass(frozen=True)
class KeyedRaggedArray:
    """Variable-length rows, each keyed by a document id or a word id."""

    keys: np.ndarray
    starts: np.ndarray
    fields: tuple[np.ndarray, ...]  # each has key i's values at starts[i] : starts[i + 1]

    @property
    def rows(self) -> SparseRows:
        return SparseRows(self.starts, *self.fields)


@dataclass(frozen=True)
class SnapshotState:
    """A worker's part of a snapshot. Nothing in it depends on the ranks that wrote it."""

    metadata: dict[str, Any]  # JSON, the same in every worker
    arrays: dict[str, np.ndarray]  # the same in every worker
    # In chunks, to bound memory. Several are written at once, so they must not share a buffer.
    worker_state: dict[str, Iterable[KeyedRaggedArray]]


class SnapshotReader(Protocol):
    """A complete snapshot."""

    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]
    state_names: list[str]  # the keys of `SnapshotState.worker_state`

    def read_keys(self, name: str, keys: np.ndarray) -> KeyedRaggedArray: ...
    def iterate_chunks(self, name: str) -> Iterator[KeyedRaggedArray]: ...


@dataclass(frozen=True)
class TrainingTask:
    """The input of `ModelFamily.prepare_job`. It is the same on every rank."""

    model_name: str
    settings: Any  # an instance of the family's `settings_class`
    corpus: PackedCorpus
    input_name: str  # for error messages
    input_settings: InputSettings
    seed: int
    schedule: Schedule
    initial_model: InitialModel | None
    snapshot: SnapshotReader | None  # when resuming, one of the run's, of any stage or restart

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata of the snapshot, or an empty dictionary."""
        return self.snapshot.metadata if self.snapshot else {}

    def check_passes(self, passes: int) -> None:
        if passes < (completed := math.ceil(self.metadata.get("passes", 0))):
            raise TopicmillError(f"--passes {passes}: this run needs at least {completed}")


@dataclass(frozen=True)
class StepReport:
    tokens: int  # processed by all workers together
    fraction_done: float  # of the whole run's work
    metrics: dict[str, float]
    warnings: tuple[str, ...] = ()  # logged if this is the last step


class Worker(Protocol):
    """A worker rank's training state. It runs its computations on the threads of its pool.

    All workers make the same calls in the same order, but only the root writes the model.
    """

    @property
    def passes(self) -> float:
        """The passes completed, which is fractional between the steps of a long pass."""

    @property
    def is_finished(self) -> bool: ...
    @property
    def score(self) -> float:
        """The quality of a finished run. The restart with the highest score is kept."""

    def run_step(self) -> StepReport: ...
    def get_snapshot_state(self) -> SnapshotState: ...
    def write_model(self, path: Path, snapshot: SnapshotReader, training: dict[str, Any]) -> None:
        """Write the model as of `snapshot`, which was just saved, with the metadata `training`.

        Training may continue afterwards, so this must not change the worker or the tables.
        """


class TrainingPlan(Protocol):
    """The tables and workers of one run. Every rank computes the same plan."""

    is_streaming: bool  # whether workers keep their documents on disk

    def describe(self) -> str: ...
    def get_table_specs(self) -> dict[str, TableSpec]: ...
    def create_worker(
        self, client: Client, pool: ThreadPool, spill_store: SpillStore
    ) -> Worker: ...


class Stage(NamedTuple):
    """One of the models that a job trains in sequence, such as a level of a hierarchy."""

    number: int  # counted from 1
    previous_model_path: Path | None  # the result of the stage before


class PreparedJob(Protocol):
    """A validated task, with all the work that is independent of the layout done."""

    @property
    def stage_count(self) -> int: ...

    def estimate_memory(self, partition: WorkPartition) -> MemoryEstimate:
        """Return the peak memory of the largest stage. It is called for many partitions."""

    def create_plan(
        self, partition: WorkPartition, stage: Stage, seed: int, snapshot: SnapshotReader | None
    ) -> TrainingPlan:
        """Return the plan of one stage and restart, which resumes from `snapshot` if given."""
