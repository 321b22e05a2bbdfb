"""The layout-independent configuration of one EM run: one level of a hierarchy, and one restart."""

import numpy as np

from topicmill.corpus.modalities import assign_modality_ranges
from topicmill.kernels.em.edges import WordOrder
from topicmill.models.em.m_step_protocol import MStepConfig
from topicmill.models.em.regularizer_binding import RegularizerBinder
from topicmill.models.em.regularizer_specs import RegularizerSpec
from topicmill.models.em.settings import EmSettings
from topicmill.models.em.variants import PriorSchedule, count_background_topics, select_regularizers
from topicmill.workers.base import TrainingTask

# EM keeps zeros at zero, but new documents or a Gibbs-sampled initial model need them to change.
NOISE_WEIGHT = 0.1


def compute_max_pair_counts(counts: np.ndarray, window: int) -> np.ndarray:
    """Return an upper bound on each word's distinct neighbors, given the word `counts`."""
    return np.minimum(2 * window * counts, len(counts)).astype(np.int64)


class EmConfig:
    """The values derived from `task`, whose last level is the one to train. Same on every rank."""

    def __init__(
        self, task: TrainingTask, user_specs: list[RegularizerSpec], binder: RegularizerBinder
    ) -> None:
        settings: EmSettings = task.settings
        corpus, model_name = task.corpus, task.model_name
        self.task, self.settings, self.corpus = task, settings, corpus
        task.check_passes(settings.pass_count)
        # Schedules are scaled to the original pass count, so extending a run does not change them.
        self.horizon = task.metadata.get("horizon", settings.pass_count)
        self.seed = task.metadata.get("seed", task.seed)
        sizes = {name: len(counts) for name, counts in corpus.modalities.items()}
        self.modalities = assign_modality_ranges(sizes, task.input_settings.modality_weights)
        self.word_count = sum(sizes.values())
        self.background_count = count_background_topics(model_name, settings, user_specs)
        self.specs = select_regularizers(model_name, settings, user_specs, self.horizon)
        self.is_variational = model_name == "lda-vb"
        anneals = self.is_variational and settings.anneal and not task.initial_model
        learns_priors = self.is_variational and None in (settings.alpha, settings.beta)
        self.prior_schedule = PriorSchedule(settings.n_topics, self.horizon, anneals, learns_priors)
        self.has_parent = len(settings.levels) > 1
        parent_weight = settings.parent_weight
        self.parent_fraction = self.has_parent * parent_weight / (1 + parent_weight)
        self.word_order = WordOrder.from_window(settings.smooth_order, settings.order_window)
        self.has_edges = corpus.has_transactions or settings.smooth_order > 0
        is_unweighted = [modality.weight for modality in self.modalities] == [1]
        self.is_plain_text = is_unweighted and not (self.has_edges or corpus.n_transactions)
        # After a random initialization, a sentence would never leave its first topic, so its
        # tokens are treated as independent in the first passes.
        splits_sentences = corpus.tokenizer.sentences and not task.initial_model
        self.unconstrained_pass_count = self.horizon // 2 * splits_sentences
        self.max_pair_count = 0
        if settings.pairs:
            pair_counts = compute_max_pair_counts(corpus.word_counts, settings.pair_window)
            self.max_pair_count = int(pair_counts.sum())
        self.m_step = self._create_m_step_config(binder)

    def _create_m_step_config(self, binder: RegularizerBinder) -> MStepConfig:
        corpus, settings, topic_count = self.corpus, self.settings, self.settings.n_topics
        inherited_topics, retention_weight, noise_weight = np.arange(0), 0.0, NOISE_WEIGHT
        if initial_model := self.task.initial_model:
            retention_weight = initial_model.get_retention_weight(corpus, settings.remember)
            model = initial_model.topic_model
            inherited_topics = np.arange(model.n_topics)
            if self.background_count:  # background topics keep the highest indices
                subject_count = model.n_topics - model.n_background
                inherited_topics[subject_count:] += topic_count - model.n_topics
            if initial_model.is_trained_on(corpus) and model.training["settings"]["model"] != "lda":
                noise_weight = 0
        return MStepConfig(
            topic_count,
            self.is_variational,
            binder.bind_specs(self.specs, topic_count, self.background_count, settings.pass_count),
            seed=np.random.SeedSequence(self.seed).generate_state(1, np.uint64)[0],
            init_zeros=settings.init_zeros,
            get_words=binder.get_words,
            inherited_topics=inherited_topics,
            retention_weight=(1 - self.parent_fraction) * retention_weight,
            noise_weight=noise_weight,
        )
