"""Building a search index, and locating and opening a model's default index."""

import json
import logging
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from topicmill.analysis.run_files import INDEX_NAME, list_model_inputs, list_setting_files
from topicmill.analysis.search.index import SearchIndex
from topicmill.analysis.search.index_file import INDEX_FORMAT, hash_model, write_index
from topicmill.common.errors import CorruptFileError
from topicmill.corpus.outputs import check_output_path, choose_output_format
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.readers.reader import Inputs, get_input_paths, get_size_and_mtime
from topicmill.corpus.settings import TITLE_FIELD, InferenceInputSettings
from topicmill.models.base import TopicModel
from topicmill.models.loading import open_training_corpus
from topicmill.models.model_file import MODEL_NAME
from topicmill.models.source import EncodedDocumentSource

LOGGER = logging.getLogger(__name__)
_SNIPPET_NOTE = ". The training files are missing or modified, so snippets contain only tokens"


def _find_training_files(corpus: PackedCorpus) -> dict[Path, Path]:
    """Map each training file to its path as the user typed it, or return {} if any changed."""
    files = {Path(path): record for path, record in corpus.sources.items()}
    if all(
        path.exists() and get_size_and_mtime(path) == record[:-1] for path, record in files.items()
    ):
        return {path: Path(record[-1]) for path, record in files.items()}
    return {}


def build_index(
    model: TopicModel,
    path: Path,
    inputs: Inputs,
    input_options: Mapping[str, Any] = {},
    fields: Collection[str] = (),
    only: Collection[str] = (),
    threads: int | None = None,
    overwrite: bool = False,
) -> str:
    """Write an index to `path` and return a summary. `input_options` overrides input settings.

    If `inputs` is empty, the training corpus is indexed. Its original files are read if they are
    unchanged, because the packed corpus lacks the titles and the raw text.
    """
    choose_output_format(path, ["h5"])
    sources = chain(
        get_input_paths(inputs), list_setting_files(input_options), list_model_inputs(model.path)
    )
    check_output_path(path, sources, overwrite)
    trained = InferenceInputSettings.extract_values(model.training["settings"])
    rebuild_options = None
    note = ""
    if not inputs:
        corpus = open_training_corpus(model)
        rebuild_options = {"reading": input_options, "fields": list(fields), "only": list(only)}
        if inputs := _find_training_files(corpus):
            names = InferenceInputSettings.model_fields
            trained = {name: value for name, value in corpus.settings.items() if name in names}
        else:
            inputs = [corpus.path]
            note = _SNIPPET_NOTE if corpus.sources else ""
    settings = InferenceInputSettings.from_values({**trained, **input_options})
    modalities = list(map(model.resolve_modality, only))
    source = EncodedDocumentSource(
        model, inputs, settings, threads, modalities, [*fields, TITLE_FIELD]
    )
    write_index(source, path, rebuild_options)
    return source.format_summary() + note


def read_index_metadata(path: Path) -> dict[str, Any]:
    try:
        with INDEX_FORMAT.open(path) as file:
            return json.loads(file.attrs["about"])
    except CorruptFileError:
        return {}


def get_default_index_path(model: TopicModel) -> Path:
    """Return index.h5 beside a run's model, and NAME.index.h5 beside a model file NAME.h5.

    In the latter case, an existing index.h5 is returned if it was built with this model.
    """
    run_index_path = model.path.with_name(INDEX_NAME)
    is_run = model.path.name == MODEL_NAME
    if is_run or read_index_metadata(run_index_path).get("model") == hash_model(model):
        return run_index_path
    return model.path.with_suffix(f".{INDEX_NAME}")


def open_index(
    model: TopicModel,
    path: Path | None = None,
    fields: Collection[str] = (),
    on_message: Callable[[str], None] = LOGGER.info,
) -> SearchIndex:
    """Open the index at `path`, or the model's default index if `path` is None.

    The default index is built if it is missing, and rebuilt if it indexes the training corpus but
    has another model or lacks any of `fields`. `on_message` receives progress messages.
    """
    if path is None:
        metadata = read_index_metadata(path := get_default_index_path(model))
        is_current = metadata.get("model") == hash_model(model)
        is_current = is_current and set(fields) <= set(metadata["fields"])
        if not path.exists() or (metadata.get("own") is not None and not is_current):
            on_message("Indexing the training corpus.")
            stored = metadata.get("own") or {}
            options, only = stored.get("reading", {}), stored.get("only", ())
            fields = sorted({*stored.get("fields", ()), *fields})
            on_message(build_index(model, path, [], options, fields, only, overwrite=True))
    return SearchIndex(path, model)
