"""A model family that is defined outside topicmill. Run this file in place of `topicmill`.

In each pass, every worker adds its documents' word counts, times `--increment`, to one table.
"""

import time
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from topicmill.models.settings import ModelSettings
from topicmill.ps.stores import DenseStore
from topicmill.ps.tables import TableSpec
from topicmill.workers.base import MemoryEstimate, SnapshotState, StepReport
from topicmill.workers.family import ModelFamily
from topicmill.workers.registry import register_family


class CounterSettings(ModelSettings):
    """The word counter"""

    increment: int = Field(1, ge=1, description="The amount that each token adds.")


class CounterWorker:
    score = 0.0

    def __init__(self, task, client, snapshot):
        self._task, self._table = task, client.get_table("counts")
        self._keys = np.arange(len(task.corpus.word_counts))
        bounds = np.linspace(0, task.corpus.n_documents, client.worker_count + 1).astype(int)
        documents = range(*bounds[client.worker_index : client.worker_index + 2])
        words = task.corpus.read_documents([documents]).words
        self._deltas = task.settings.increment * np.bincount(words, minlength=len(self._keys))
        self.passes = snapshot.metadata["passes"] if snapshot else 0
        if snapshot and client.is_root:
            self._table.push(self._keys, snapshot.arrays["counts"][:, np.newaxis])

    @property
    def is_finished(self):
        return self.passes >= self._task.settings.passes

    def run_step(self):
        self._table.push(self._keys, self._deltas[:, np.newaxis])
        self._table.clock()
        self._counts = self._table.pull(self._keys).wait()[:, 0]
        self.passes += 1
        time.sleep(0.01)  # so that a test can kill the job before it finishes
        return StepReport(self._task.corpus.n_tokens, self.passes / self._task.settings.passes, {})

    def get_snapshot_state(self):
        return SnapshotState({"passes": self.passes}, {"counts": self._counts}, {})

    def write_model(self, path, snapshot, training):
        with path.open("wb") as file:
            np.save(file, snapshot.arrays["counts"])


@dataclass
class CounterPlan:
    task: object
    snapshot: object
    is_streaming = False

    def describe(self):
        return "a word counter"

    def get_table_specs(self):
        loads = np.ones(len(self.task.corpus.word_counts), int)
        return {"counts": TableSpec(loads, lambda keys: DenseStore(len(keys), 1, np.int64), True)}

    def create_worker(self, client, pool, spill_store):
        return CounterWorker(self.task, client, self.snapshot)


@dataclass
class CounterJob:
    task: object
    stage_count = 1

    def estimate_memory(self, partition):
        return MemoryEstimate(0, 8 * self.task.corpus.n_tokens, 0, 0)

    def create_plan(self, partition, stage, seed, snapshot):
        return CounterPlan(self.task, snapshot)


class CounterFamily(ModelFamily):
    model_names = ("counter",)
    settings_class = CounterSettings
    description = "`counter` counts words."

    def prepare_job(self, task):
        return CounterJob(task)


if __name__ == "__main__":
    register_family(CounterFamily())
    from topicmill.cli.main import main  # it builds the flags when it is imported

    main()
