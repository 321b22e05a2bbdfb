"""The family of fastText's models: word embeddings and the text classifier."""

from typing import TYPE_CHECKING

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options, format_flag
from topicmill.corpus.settings import LABEL_FIELD
from topicmill.models.fasttext.settings import VECTOR_MODELS, VectorSettings
from topicmill.workers.family import CorpusView, ModelFamily

if TYPE_CHECKING:
    from topicmill.corpus.packed.corpus import PackedCorpus
    from topicmill.models.initial_model import InitialModel
    from topicmill.workers.base import PreparedJob, TrainingTask
    from topicmill.workers.search_space import SearchSpace

_SHAPE_SETTINGS = {"dim", "loss", "minn", "maxn", "word_ngrams", "bucket"}


def _omit_applied_vectors(initial_model: "InitialModel", options: Options) -> Options:
    """Omit `pretrained_vectors` if already applied; they would overwrite the trained rows."""
    path = options.get("pretrained_vectors")
    is_applied = path == initial_model.loaded.training["settings"].get("pretrained_vectors")
    return options | {"pretrained_vectors": None} if path and is_applied else options


class FastTextFamily(ModelFamily):
    model_names = VECTOR_MODELS
    settings_class = VectorSettings
    description = "`skipgram`, `cbow` and `classifier` are trained as in fastText."

    def prepare_job(self, task: "TrainingTask") -> "PreparedJob":
        from topicmill.workers.fasttext.job import FastTextJob

        return FastTextJob(task)

    def list_supported_settings(self, model_name: str) -> set[str]:
        is_classifier = model_name == "classifier"
        unsupported = {"ws", "t"} if is_classifier else {"min_count_label", "word_ngrams"}
        return VectorSettings.model_fields.keys() - unsupported

    def infer_model_name(self, options: Options, corpus: "PackedCorpus | None") -> str | None:
        return "classifier" if options.get("objective") == "accuracy" else None

    def get_input_defaults(self, model_name: str) -> Options:
        """Disable the word filters: these models need all tokens, and apply --min-count later."""
        defaults: Options = {"stop_words": "none", "min_df": 1, "max_df": 1.0}
        if model_name == "classifier":
            defaults |= {"label_field": LABEL_FIELD, "pretokenized": True}
        return defaults

    def inherit_options(self, initial_model: "InitialModel", options: Options) -> Options:
        stored, path = initial_model.loaded.training["settings"], initial_model.path
        if options.get("model", model_name := stored["model"]) != model_name:
            raise TopicmillError(f"{path}: --model {options['model']} cannot continue {model_name}")
        hyperparameters = initial_model.vector_model.recipe
        if hyperparameters.loss == "hs":
            raise TopicmillError(
                f"{path}: --from does not support --loss hs, because new documents"
                " would change its Huffman tree"
            )
        supported = self.list_supported_settings(model_name)
        shape = {name: getattr(hyperparameters, name) for name in _SHAPE_SETTINGS & supported}
        for name, value in shape.items():
            if options.get(name, value) != value:
                raise TopicmillError(f"{format_flag(name)} {options[name]}: {path} has {value}")
        names = (supported & stored.keys()) - {"passes", "pretrained_vectors"}
        inherited = {name: stored[name] for name in names} | shape | {"model": model_name}
        return inherited | _omit_applied_vectors(initial_model, options)

    def filter_resumed_options(
        self, initial_model: "InitialModel", stored: Options, options: Options
    ) -> Options:
        has_vectors = stored.get("pretrained_vectors")
        return options if has_vectors else _omit_applied_vectors(initial_model, options)

    def create_corpus_view(self, task: "TrainingTask") -> CorpusView:
        from topicmill.workers.fasttext.corpus_view import create_corpus_view

        return create_corpus_view(task)

    def list_objectives(self, model_name: str) -> tuple[str, ...]:
        return ("accuracy",) if model_name == "classifier" else ()

    def get_search_space(self, options: Options, task: "TrainingTask") -> "SearchSpace":
        from topicmill.workers.search_space import SearchSpace

        space = SearchSpace(options)
        space.add_choices(
            passes=[5, 10, 25, 50],
            dim=[16, 48, 100],
            word_ngrams=[1, 2, 3],
            maxn=[0, 4, 5, 6],
            min_count=[2, 5],
            loss=["softmax", "ova"],
        )
        return space
