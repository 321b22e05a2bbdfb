"""The Python API of search and the report."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any

from topicmill._errors import translate_errors
from topicmill.analysis.operations import LOGGER, create_report, index_documents
from topicmill.analysis.report import rendering
from topicmill.analysis.run_files import INDEX_NAME
from topicmill.analysis.search import searcher
from topicmill.analysis.search.indexing import open_index
from topicmill.corpus.readers.in_memory import InMemoryDocuments, to_paths
from topicmill.corpus.readers.reader import Inputs
from topicmill.launch.storage.previews import load_latest_topic_model
from topicmill.launch.storage.temporary import TemporaryDirectory
from topicmill.models.base import TopicModel
from topicmill.models.loading import load_topic_model


class Searcher(searcher.Searcher):
    """A search index whose errors name Python arguments."""

    search = translate_errors(searcher.Searcher.search)


class Report(rendering.Report):
    """An HTML report whose errors name Python arguments."""

    save = translate_errors(rendering.Report.save)


def _resolve_topic_model(model: Any) -> TopicModel:
    if isinstance(model, str | PathLike):
        return load_topic_model(Path(model))
    if not isinstance(topic_model := getattr(model, "model_", model), TopicModel):
        raise TypeError(f"expected a fitted topic model or its path, not {type(model).__name__}")
    return topic_model


@translate_errors
def index(
    model: Any,
    documents: Any = None,
    *,
    path: str | PathLike[str] | None = None,
    fields: Collection[str] = (),
    only: Collection[str] = (),
    overwrite: bool = False,
    **input_settings: Any,
) -> Searcher:
    """Build or open a search index.

    Parameters
    ----------
    model : LDA, ARTM, TopicModel or path-like
        A fitted topic model, or its run directory or file.
    documents : iterable, data frame or path-like, optional
        The documents to index. If None, the index at `path` is opened, or else the model's
        default index, which is built from the training corpus if necessary.
    path : path-like, optional
        The index file. By default `documents` are indexed in a temporary file.
    fields : collection of str, default=()
        Additional fields to store, for the `where` filter of `search`.
    only : collection of str, default=()
        The modalities to infer topic proportions from. By default all.
    overwrite : bool, default=False
        Replace the file at `path` if it exists.
    **input_settings
        Settings for reading `documents`, such as `text_field`.

    Returns
    -------
    Searcher
        The index, with a `search` method.
    """
    topic_model, directory = _resolve_topic_model(model), None
    index_path = Path(path) if path else None
    if documents is not None:
        index_path = index_path or (directory := TemporaryDirectory()).path / INDEX_NAME
        inputs: Inputs = to_paths(documents) or InMemoryDocuments(documents)
        index_documents(
            topic_model, index_path, inputs, input_settings, fields, only, None, overwrite
        )
    elif input_settings or only:
        raise TypeError("`only` and the input settings require `documents`")
    directories = directory, getattr(model, "_directory", None)
    return Searcher(open_index(topic_model, index_path, fields), directories)


@translate_errors
def report(model: Any) -> Report:
    """Build the HTML report of a topic model.

    Parameters
    ----------
    model : LDA, ARTM, TopicModel, path-like or Searcher
        A fitted topic model, its run directory or file, or an `index` whose documents to show.
        For an unfinished run, the report shows the latest snapshot.

    Returns
    -------
    Report
        The page, which has a `save` method and is displayed in a notebook.
    """
    if isinstance(model, searcher.Searcher):
        return Report(**vars(rendering.build_report(model.model, model.index)))
    if isinstance(model, str | PathLike):
        model = load_latest_topic_model(Path(model), False, LOGGER.info)
    return Report(**vars(create_report(_resolve_topic_model(model))))
