"""The operations on a trained model that the command line and the Python API both call.

Search, the report and the fastText family are slow to import, so each function imports its own.
"""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options, build_settings
from topicmill.corpus.readers.reader import Inputs
from topicmill.corpus.settings import LABEL_FIELD, TEXT, InferenceInputSettings, InputSettings
from topicmill.models.base import TopicModel
from topicmill.models.source import DocumentSource, EncodedDocumentSource

if TYPE_CHECKING:
    from topicmill.analysis.predictors import Predictor
    from topicmill.analysis.report.rendering import Report
    from topicmill.models.fasttext.model import VectorModel

LOGGER = logging.getLogger(__name__)


def resolve_input_settings(model: "TopicModel | VectorModel", options: Options) -> InputSettings:
    """Return the model's training input settings, overridden by the `options` that are not None."""
    from topicmill.models.fasttext.classifier import Classifier

    defaults = {"label_field": LABEL_FIELD} if isinstance(model, Classifier) else {}
    trained = InferenceInputSettings.extract_values(model.training.get("settings", {}))
    overrides = {name: value for name, value in options.items() if value is not None}
    return build_settings(InferenceInputSettings, defaults | trained | overrides)


def create_predictor(
    model: "TopicModel | VectorModel",
    inputs: Inputs,
    settings: InputSettings,
    modality: str | None,
    threads: int | None,
) -> tuple["Predictor", DocumentSource]:
    """Return a predictor of a classifier's labels or of a topic model's `modality`, and its input.

    `modality` may be None if the topic model has exactly one besides the text.
    """
    from topicmill.analysis.predictors import create_classifier_predictor, create_modality_predictor
    from topicmill.models.fasttext.classifier import Classifier

    if isinstance(model, Classifier):
        predictor = create_classifier_predictor(model, settings.label_field or "", threads)
        return predictor, DocumentSource(inputs, settings, threads)
    if not isinstance(model, TopicModel) or len(model.encoders) == 1:
        raise TopicmillError(
            f"{model.path}: is not a classifier and has no modality to predict; train with"
            " --model classifier, or with --modality"
        )
    candidates = [name for name in model.encoders if name != TEXT]
    if not modality and len(candidates) > 1:
        raise TopicmillError(f"{model.path}: name one of {candidates} with --modality")
    target = model.resolve_modality(modality or candidates[0])
    observed = model.encoders.keys() - {target}
    source = EncodedDocumentSource(model, inputs, settings, threads, observed)
    return create_modality_predictor(source, target, threads), source


def index_documents(
    model: TopicModel,
    path: Path | None,
    inputs: Inputs,
    input_options: Options,
    fields: Collection[str],
    only: Collection[str],
    threads: int | None,
    overwrite: bool,
) -> str:
    """Write a search index, and return a summary of the documents.

    If `path` is None, the model's default index is replaced. Any other file needs `overwrite`.
    """
    from topicmill.analysis.search import indexing

    if path is None:
        path = indexing.get_default_index_path(model)
        overwrite = overwrite or bool(indexing.read_index_metadata(path))
    return indexing.build_index(
        model, path, inputs, input_options, fields, only, threads, overwrite
    )


def create_report(
    model: TopicModel,
    index_path: Path | None = None,
    on_message: Callable[[str], None] = LOGGER.info,
) -> "Report":
    """Return the model's report, with the documents of its search index if it can have one."""
    from topicmill.analysis.report.rendering import build_report, open_optional_index

    return build_report(model, open_optional_index(model, index_path, on_message))
