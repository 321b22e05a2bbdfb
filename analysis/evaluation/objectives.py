"""The scores that `tune` compares models by."""

from pathlib import Path

from topicmill.analysis import predictors
from topicmill.analysis.evaluation.label_scores import compute_label_scores
from topicmill.analysis.evaluation.search_scores import compute_search_scores
from topicmill.analysis.evaluation.topic_scores import compute_topic_scores
from topicmill.analysis.search.indexing import open_index
from topicmill.corpus.settings import InputSettings
from topicmill.models.base import TopicModel
from topicmill.models.fasttext.classifier import Classifier
from topicmill.models.fasttext.model import VectorModel
from topicmill.models.settings import SearchSettings
from topicmill.models.source import DocumentSource, EncodedDocumentSource

LOWER_IS_BETTER = {"perplexity", "seconds"}
SEARCH_OBJECTIVES, RESULT_COUNT, MAX_QUERY_COUNT = ("precision", "recall", "f1"), 10, 1000


def _open_source(
    model: TopicModel, inputs: list[Path], settings: InputSettings, threads: int | None
) -> EncodedDocumentSource:
    """The labels are the targets, so inference must not see them."""
    modalities = model.encoders.keys() - {settings.label_field or ""}
    return EncodedDocumentSource(model, inputs, settings, threads, modalities)


def compute_search_objectives(
    model: TopicModel, inputs: list[Path], settings: InputSettings, judgements: Path | None
) -> dict[str, float]:
    """Score a search of the training corpus, with the documents of `inputs` as queries."""
    source, defaults = _open_source(model, inputs, settings, None), SearchSettings.from_values({})
    scores = compute_search_scores(
        open_index(model), source, defaults, RESULT_COUNT, judgements, MAX_QUERY_COUNT
    )
    return {name: scores[name] for name in SEARCH_OBJECTIVES}


def compute_objectives(
    model: TopicModel | VectorModel,
    inputs: list[Path],
    settings: InputSettings,
    threads: int | None,
) -> dict[str, float]:
    """Return the objectives that apply to `model`, on the held-out documents of `inputs`."""
    scores, field = dict[str, float | None](), settings.label_field or ""
    if isinstance(model, Classifier):
        predictor = predictors.create_classifier_predictor(model, field, threads)
        source = DocumentSource(inputs, settings, threads)
        scores["accuracy"] = compute_label_scores(predictor, source, 1, 0)["precision"]
    elif isinstance(model, TopicModel):
        topic_scores = compute_topic_scores(_open_source(model, inputs, settings, threads), threads)
        keys = {"perplexity": "perplexity", "coherence": "coherence_npmi", "diversity": "diversity"}
        scores = {name: topic_scores[key] for name, key in keys.items()}
        if field in model.encoders:
            source = _open_source(model, inputs, settings, threads)
            predictor = predictors.create_modality_predictor(source, field, threads)
            scores["accuracy"] = compute_label_scores(predictor, source, 1, 0)["precision"]
    return {name: float(value) for name, value in scores.items() if value is not None}
