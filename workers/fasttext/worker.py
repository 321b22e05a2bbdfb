"""The SGD worker. A rank's threads share its copy of the rows, and servers merge the copies."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.common.thread_pool import ThreadPool
from topicmill.models.fasttext.classifier import Classifier
from topicmill.models.fasttext.model import VectorModel
from topicmill.models.fasttext.serialization import write_vector_model
from topicmill.ps.client import Client
from topicmill.workers.base import (
    KeyedRaggedArray,
    SnapshotReader,
    SnapshotState,
    StepReport,
    compute_pass_position,
    get_next_round_range,
)
from topicmill.workers.fasttext.pass_remainder import PassRemainder
from topicmill.workers.fasttext.rounds import RoundRunner, Step
from topicmill.workers.fasttext.weights import RankWeights

if TYPE_CHECKING:
    from topicmill.workers.fasttext.plan import SgdPlan

# Limits on the loss, as multiples of an untrained model's. A classifier or an inherited model can
# be confidently wrong on unseen documents, and the learning rate adds noise until it has decayed.
MAX_LOSS_RATIO, MAX_MISPREDICTION_LOSS_RATIO, MAX_FINAL_LOSS_RATIO = 1.5, 50, 1.05


class SgdWorker:
    def __init__(self, plan: "SgdPlan", client: Client, pool: ThreadPool) -> None:
        self._plan, self._client = plan, client
        self.passes: float = plan.task.metadata.get("passes", 0)
        self.score: float = plan.task.metadata.get("score", -math.inf)
        self._untrained_loss = plan.rows.compute_untrained_loss()
        self._remainder = self._create_remainder()
        if stored := plan.task.metadata.get("remainder"):
            self._remainder = PassRemainder(**stored)
        self._weights = RankWeights(plan, client, pool)
        self._runner = RoundRunner(plan, client.worker_index, pool, self._weights)

    @property
    def is_finished(self) -> bool:
        return self.passes == self._plan.hyperparameters.passes

    def _create_remainder(self) -> PassRemainder:
        """Return the remaining rounds of the pass, as if the current layout had started it."""
        plan = self._plan
        next_round = get_next_round_range(self.passes, plan.rounds_per_pass, 1).start
        layout = plan.partition.worker_count, plan.partition.block_count, plan.rounds_per_block
        return PassRemainder(*layout, [next_round] * plan.partition.total_thread_count)

    def run_step(self) -> StepReport:
        plan, params, pass_index = self._plan, self._plan.hyperparameters, int(self.passes)
        rounds = get_next_round_range(self.passes, plan.rounds_per_pass, plan.rounds_per_step)
        loss_totals = self._runner.train_step(Step(pass_index, rounds, self._remainder))
        if not math.isfinite(loss_totals[0]):
            raise self._create_divergence_error(pass_index + 1)
        may_mispredict = params.is_classifier or plan.task.initial_model
        max_ratio = MAX_MISPREDICTION_LOSS_RATIO if may_mispredict else MAX_LOSS_RATIO
        loss = self._check_loss(loss_totals, max_ratio, pass_index + 1)
        self.passes = compute_pass_position(self.passes, rounds, plan.rounds_per_pass)
        if self.passes % 1:
            thread_count = plan.partition.total_thread_count
            round_count = plan.rounds_per_pass - rounds.start
            self._remainder = self._remainder.advance(thread_count, len(rounds), round_count)
        else:
            self._remainder = self._create_remainder()
        _, learning_rate = plan.compute_learning_rates(pass_index, rounds[-1])
        self.score, metrics = -loss, {"loss": loss, "lr": learning_rate}
        token_count = plan.task.corpus.n_tokens * len(rounds) // plan.rounds_per_pass
        return StepReport(token_count, self.passes / params.passes, metrics)

    def _check_loss(self, loss_totals: np.ndarray, max_ratio: float, pass_number: int) -> float:
        """Return all workers' mean loss from each one's (sum, count), or raise if it diverged."""
        loss_sum, count = self._client.allreduce_sum(loss_totals)
        loss = float(loss_sum / max(count, 1))
        sampling_error = 2 / math.sqrt(max(count, 1))
        if not loss <= (max_ratio + sampling_error) * self._untrained_loss:  # also true for NaN
            symptom = f"the loss is {loss:.3g}, and {self._untrained_loss:.3g} without training"
            raise self._create_divergence_error(pass_number, symptom)
        return loss

    def _create_divergence_error(
        self, pass_number: int, symptom: str = "the weights are not finite"
    ) -> TopicmillError:
        lr = self._plan.hyperparameters.lr
        remedy = f"a lower --lr than {lr:g}" if lr else "a low --lr, such as 0.1"
        return TopicmillError(
            f"training diverged by pass {pass_number}: {symptom}."
            f" Restart with --overwrite and {remedy}"
        )

    def _convert_to_snapshot_chunk(self, rows: range, values: np.ndarray) -> KeyedRaggedArray:
        if not np.isfinite(values).all():
            raise self._create_divergence_error(math.ceil(self.passes))
        offsets = np.arange(len(rows) + 1) * values.shape[1]
        return KeyedRaggedArray(np.arange(rows.start, rows.stop), offsets, (values.ravel(),))

    def _iterate_owned_rows(self) -> Iterator[KeyedRaggedArray]:
        size, client = self._plan.rows.size, self._client
        index, count = client.worker_index, client.worker_count
        share = range(size * index // count, size * (index + 1) // count)
        return self._weights.map_chunks(self._convert_to_snapshot_chunk, share)

    def get_snapshot_state(self) -> SnapshotState:
        self._weights.synchronize_replicas()
        # A pass's mean loss does not show a divergence in its last steps or in the last merge.
        is_converged = self.is_finished and not self._plan.task.initial_model
        max_ratio = MAX_FINAL_LOSS_RATIO if is_converged else MAX_LOSS_RATIO
        self._check_loss(self._runner.measure_loss(), max_ratio, math.ceil(self.passes))
        metadata = {"seed": self._plan.seed, "passes": self.passes, "score": self.score}
        if self.passes % 1:
            metadata["remainder"] = asdict(self._remainder)
        metadata["rows"] = self._plan.rows.size
        return SnapshotState(metadata, {}, {"rows": self._iterate_owned_rows()})

    def write_model(self, path: Path, snapshot: SnapshotReader, training: dict[str, Any]) -> None:
        rows, params = self._plan.rows, self._plan.hyperparameters
        spans = range(rows.input_count), range(rows.input_count, rows.size)
        # The model's matrices are placeholders that take no memory; their rows are streamed.
        matrices = (np.broadcast_to(np.float32(0), (len(span), params.dim)) for span in spans)
        vocabulary_fields = rows.corpus.tokenizer, rows.lexicon, rows.word_counts
        model = VectorModel(path, training, params, *vocabulary_fields, *matrices)
        if params.is_classifier:
            model = Classifier(**vars(model), labels=rows.labels, label_counts=rows.label_counts)
        inputs, outputs = (self._weights.map_chunks(lambda _, values: values, s) for s in spans)
        write_vector_model(model, inputs, outputs)
