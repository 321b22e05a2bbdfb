"""The family of topic models trained by regularized EM."""

from typing import TYPE_CHECKING

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options
from topicmill.corpus.settings import LABEL_FIELD, InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.models.em.settings import EmSettings, StructureSettings
from topicmill.workers.topic_family import TopicFamily

if TYPE_CHECKING:
    from topicmill.corpus.packed.corpus import PackedCorpus
    from topicmill.workers.base import PreparedJob, TrainingTask
    from topicmill.workers.search_space import SearchSpace

_MODALITY_KEYS = {"modality", "text_modality"}
_TRANSACTION_KEYS = {"transaction", "type_field", "weight_field", "type_weight", "sentences"}
_STRUCTURE_KEYS = {*StructureSettings.__annotations__, *_TRANSACTION_KEYS}
_REGULARIZER_KEYS = {"regularizer", "background"}
_PRIOR_KEYS = {"alpha", "beta"}
_UNSUPPORTED_SETTINGS = {
    "plsa": {*_REGULARIZER_KEYS, *_PRIOR_KEYS, "anneal"},
    "lda-map": {*_REGULARIZER_KEYS, *_STRUCTURE_KEYS, "anneal"},
    "lda-vb": {*_REGULARIZER_KEYS, *_STRUCTURE_KEYS},
    "artm": {*_PRIOR_KEYS, "anneal"},
}


class EmFamily(TopicFamily):
    model_names = tuple(_UNSUPPORTED_SETTINGS)
    settings_class = EmSettings
    description = "`plsa`, `lda-map`, `lda-vb` and `artm` are trained by EM."
    hierarchical_models = "plsa", "artm"
    inherited_settings = _PRIOR_KEYS | _REGULARIZER_KEYS | {
        "pairs", "pair_window", "pair_subsample", "smooth_order", "order_window",
    }  # fmt: skip

    def prepare_job(self, task: "TrainingTask") -> "PreparedJob":
        from topicmill.workers.em.job import EmJob

        return EmJob(task)

    def list_supported_settings(self, model_name: str) -> set[str]:
        names = {*EmSettings.model_fields, *_MODALITY_KEYS, *_STRUCTURE_KEYS}
        return names - _UNSUPPORTED_SETTINGS[model_name]

    def infer_model_name(self, options: Options, corpus: "PackedCorpus | None") -> str | None:
        """Return `artm` for a hierarchy, or for any other feature that only EM supports."""
        fields = EmSettings.model_fields | InputSettings.model_fields | TextSettings.model_fields
        names = options.keys() & {*_MODALITY_KEYS, *_STRUCTURE_KEYS, *_REGULARIZER_KEYS}
        is_requested = any(options[name] != fields[name].default for name in names)
        needs_em = corpus and (corpus.has_transactions or corpus.settings["text_modality"])
        return "artm" if is_requested or needs_em or "," in str(options.get("topics")) else None

    def check_stored_options(self, options: Options, explicit_options: Options) -> None:
        """Reject a stored custom regularizer: a run or model file must never execute code."""
        from topicmill.models.em.regularizer_specs import parse_regularizers

        for spec in parse_regularizers(options.get("regularizer")):
            if spec.is_custom and "regularizer" not in explicit_options:
                raise TopicmillError(
                    "the run uses a custom regularizer, whose code is not loaded from stored"
                    f" settings; pass --regularizer {spec.format_text()!r} again"
                )

    def list_objectives(self, model_name: str) -> tuple[str, ...]:
        return *super().list_objectives(model_name), "accuracy"

    def get_objective_options(self, objective: str, input_settings: InputSettings) -> Options:
        """Accuracy is measured by predicting the labels, so they must be a modality."""
        if objective != "accuracy":
            return {}
        names = list(input_settings.modality_weights)
        field = input_settings.label_field or (names[0] if len(names) == 1 else LABEL_FIELD)
        modalities = input_settings.modality + [field] * (field not in names)
        return {"label_field": field, "modality": modalities}

    def get_search_space(self, options: Options, task: "TrainingTask") -> "SearchSpace":
        from topicmill.workers.em.search_space import EmSearchSpace

        return EmSearchSpace(options, task)
