"""An EM training job: validation and preparation, memory estimates, and the plan of each run."""

from dataclasses import replace

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import format_flag
from topicmill.common.thread_pool import ThreadPool
from topicmill.corpus.settings import TEXT
from topicmill.models.em.link_regularizers import UNLIMITED_WINDOW
from topicmill.models.em.phi_store import PhiStore
from topicmill.models.em.regularizer_binding import RegularizerBinder
from topicmill.models.em.regularizer_specs import parse_regularizers
from topicmill.models.em.settings import EmSettings
from topicmill.models.em.variants import DISPLAY_NAMES
from topicmill.models.initial_model import InitialModel
from topicmill.models.topic_scores import merge_top_entries
from topicmill.ps.client import Client
from topicmill.ps.tables import TableSpec, make_reduction_spec
from topicmill.workers.base import (
    MemoryEstimate,
    SnapshotReader,
    Stage,
    TrainingTask,
    WorkPartition,
)
from topicmill.workers.em.config import EmConfig
from topicmill.workers.em.memory import MemoryEstimator
from topicmill.workers.em.plan import WorkPlan, plan_work
from topicmill.workers.em.worker import EmWorker
from topicmill.workers.spill_store import SpillStore


def _check_settings(config: EmConfig) -> None:
    """Raise TopicmillError for a setting that would have no effect, or that conflicts."""
    settings = config.settings
    if config.is_variational and settings.init_zeros:
        raise TopicmillError("--init-zeros does not apply to --model lda-vb, whose Φ is dense")
    for name, requirement, is_met in [
        ("parent_weight", "several levels in --topics", config.has_parent),
        ("link_sparsity", "several levels in --topics", config.has_parent),
        ("pair_window", "--pairs", settings.pairs),
        ("pair_subsample", "--pairs", settings.pairs),
        ("order_window", "--smooth-order", settings.smooth_order),
    ]:
        if not is_met and getattr(settings, name) != EmSettings.model_fields[name].default:
            raise TopicmillError(f"{format_flag(name)} needs {requirement}")
    if settings.pairs == 1 and (config.has_edges or len(config.modalities) > 1):
        raise TopicmillError(
            "--pairs 1 trains only on word pairs, so it would ignore modalities, transactions and"
            " word order; use a value below 1"
        )


def _check_word_order(config: EmConfig) -> None:
    """Raise TopicmillError if a setting needs word order and the corpus is a bag of words."""
    corpus, settings = config.corpus, config.settings
    regularizers = (b.regularizer for b in config.m_step.regularizers if TEXT in b.modalities)
    windows = [getattr(regularizer, "window", UNLIMITED_WINDOW) for regularizer in regularizers]
    windows += [settings.pair_window] * (settings.pairs > 0) + [0] * (settings.smooth_order > 0)
    max_length = corpus.length_histogram.lengths[-1]
    if not corpus.has_word_order and min(windows, default=UNLIMITED_WINDOW) < max_length:
        raise TopicmillError(
            f"{corpus.path}: a bag of words has no order, so --smooth-order does not apply, and"
            f" --pair-window or window= must be at least the maximum document length, {max_length}"
        )


class EmTrainingPlan:
    """The `TrainingPlan` of one level and restart. `parent` is the level above, if there is one."""

    def __init__(self, config: EmConfig, plan: WorkPlan, parent: InitialModel | None) -> None:
        self._config, self._plan, self._parent = config, plan, parent
        self.is_streaming = plan.is_streaming

    def describe(self) -> str:
        config, settings = self._config, self._config.settings
        round_count = -(-self._plan.batch_count // self._plan.batches_per_round)
        update = settings.update + f" in {round_count:,} rounds per pass" * (round_count > 1)
        model = f"{DISPLAY_NAMES[config.task.model_name]} with {settings.n_topics:,} topics"
        model += f" ({config.background_count:,} background)" if config.background_count else ""
        model += ", on word pairs" if settings.pairs else ""
        model += ", in word order" if config.word_order.strength else ""
        return f"{model}, {update}, {settings.pass_count:,} passes"

    def _create_store(self, keys: range) -> PhiStore:
        config, partition = self._config, self._plan.partition
        modality = next(m for m in config.modalities if keys.start < m.first_word_id + m.size)
        resident_row_count = partition.resident_fraction * modality.size
        is_resident = keys.stop - modality.first_word_id <= resident_row_count
        spill_directory = None if is_resident else partition.scratch_directory
        word_counts = config.corpus.modalities[modality.name]
        return PhiStore(config.m_step, modality, keys, word_counts, spill_directory)

    def get_table_specs(self) -> dict[str, TableSpec]:
        cuts = [part.keys.start for part in self._plan.parts[1:]]
        loads = np.ones(self._config.word_count, int)
        return {
            "phi": TableSpec(loads, self._create_store, ordered=True, cuts=cuts, round_robin=True),
            "largest": make_reduction_spec(merge_top_entries),
        }

    def create_worker(self, client: Client, pool: ThreadPool, spill_store: SpillStore) -> EmWorker:
        return EmWorker(self._config, self._plan, self._parent, client, pool, spill_store)


class EmJob:
    """The `PreparedJob` of the EM family. Each level of a hierarchy is one stage."""

    def __init__(self, task: TrainingTask) -> None:
        self._task, self.stage_count = task, len(task.settings.levels)
        self._user_specs = parse_regularizers(task.settings.regularizer)
        self._binder = RegularizerBinder(list(task.corpus.modalities), task.corpus.read_words)
        # The last level is the largest. In a hierarchy, the snapshot may belong to another level.
        last_task = task if self.stage_count == 1 else replace(task, snapshot=None)
        config = EmConfig(last_task, self._user_specs, self._binder)
        _check_settings(config)
        _check_word_order(config)
        self._memory_estimator = MemoryEstimator(config)

    def estimate_memory(self, partition: WorkPartition) -> MemoryEstimate:
        return self._memory_estimator.estimate_memory(partition)

    def create_plan(
        self, partition: WorkPartition, stage: Stage, seed: int, snapshot: SnapshotReader | None
    ) -> EmTrainingPlan:
        topics = ",".join(map(str, self._task.settings.levels[: stage.number]))
        settings = self._task.settings.model_copy(update={"topics": topics})
        task = replace(self._task, settings=settings, seed=seed, snapshot=snapshot)
        if task.initial_model and self.stage_count > 1:
            task = replace(task, initial_model=task.initial_model.select_level(stage.number))
        config = EmConfig(task, self._user_specs, self._binder)
        parent = InitialModel(stage.previous_model_path) if stage.previous_model_path else None
        return EmTrainingPlan(config, plan_work(config, partition), parent)
