"""What the Gibbs and EM families share: both train topic models from word-topic counts."""

from itertools import chain
from typing import TYPE_CHECKING, ClassVar

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options
from topicmill.corpus.settings import TEXT
from topicmill.models.settings import TopicSettings
from topicmill.workers.family import CorpusView, ModelFamily

if TYPE_CHECKING:
    from topicmill.corpus.packed.corpus import PackedCorpus
    from topicmill.models.initial_model import InitialModel
    from topicmill.workers.base import TrainingTask


def _align_with_initial_model(
    corpus: "PackedCorpus", initial_model: "InitialModel", settings: TopicSettings
) -> "PackedCorpus":
    """Check that `settings` can continue `initial_model`, and add its words to the corpus."""
    model = initial_model.topic_model
    levels = model.levels if len(settings.levels) > 1 else [model]
    for topic_count, level in zip(settings.levels, levels, strict=False):
        if topic_count < level.n_topics:
            raise TopicmillError(
                f"--topics {settings.topics}: {initial_model.path} has {level.n_topics}"
            )
    if model.has_word_ids:
        model.reject_text(corpus.read_word_strings(), corpus.word_counts)
    for name, encoder in model.encoders.items():
        corpus = corpus.extend_vocabulary(name, encoder.words)
    return corpus


class TopicFamily(ModelFamily):
    hierarchical_models: ClassVar[tuple[str, ...]] = ()  # those that take several `--topics`
    inherited_settings: ClassVar[set[str]] = {"alpha", "beta"}  # if the model name is unchanged

    def check_options(self, model_name: str, options: Options) -> None:
        if "," in str(options.get("topics")) and model_name not in self.hierarchical_models:
            raise TopicmillError(
                f"--model {model_name} has no hierarchy; give --model artm or plsa"
            )

    def inherit_options(self, initial_model: "InitialModel", options: Options) -> Options:
        from topicmill.models.base import TopicModel  # slow to import

        stored = initial_model.loaded.training["settings"]
        model_name = options.get("model", stored["model"])
        if not isinstance(model := initial_model.loaded, TopicModel):
            raise TopicmillError(
                f"{initial_model.path}: --model {model_name} cannot continue {stored['model']}"
            )
        names = self.inherited_settings if model_name == stored["model"] else set()
        names = names & stored.keys() & self.list_supported_settings(model_name)
        levels = model.levels if model_name in self.hierarchical_models else [model]
        topics = ",".join(str(level.n_topics) for level in levels)
        inherited = {name: stored[name] for name in names}
        return inherited | {"model": model_name, "topics": topics} | options

    def create_corpus_view(self, task: "TrainingTask") -> CorpusView:
        corpus, initial_model, input_settings = task.corpus, task.initial_model, task.input_settings
        # Labels and dates are metadata, and affect the topics only if --modality names them.
        metadata_fields = {corpus.settings["label_field"], corpus.settings["date_field"]}
        columns = chain.from_iterable(input_settings.transaction_columns.values())
        excluded = metadata_fields - {TEXT, *input_settings.modality_weights, *columns}
        if not initial_model:
            return CorpusView(corpus.exclude_modalities(excluded))
        corpus = _align_with_initial_model(corpus, initial_model, task.settings)
        is_retained = bool(initial_model.get_retention_weight(corpus, task.settings.remember))
        is_repeated = is_retained and corpus.fingerprint in initial_model.get_batches(corpus)
        note = "repeated: the initial model has this batch already, and gets it once more"
        return CorpusView(corpus.exclude_modalities(excluded), (note,) * is_repeated, is_retained)

    def list_objectives(self, model_name: str) -> tuple[str, ...]:
        return "perplexity", "coherence", "precision", "recall", "f1"
