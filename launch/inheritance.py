"""The settings that incremental training (`--from`) inherits from the initial model."""

from pathlib import Path

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.readers.file_settings import FILE_SETTINGS, select_file_settings
from topicmill.corpus.settings import InferenceInputSettings, InputSettings
from topicmill.launch.settings import CORPUS_SETTINGS, list_unsupported_settings, resolve_model_name
from topicmill.models.initial_model import InitialModel
from topicmill.workers.registry import get_family

# Column settings, and the fields of `InferenceInputSettings` that make a column optional.
_OPTIONAL_COLUMNS = {"text_field": "trained_text", "id_field": "trained_id"}


def inherit_options(initial_model: InitialModel, options: Options, inputs: list[Path]) -> Options:
    """Return `options`, with the initial model's value for each inheritable setting they omit."""
    training = initial_model.loaded.training
    if not (stored := training.get("settings")):
        raise TopicmillError(
            f"{initial_model.path}: another tool made it; give it as --pretrained-vectors"
        )
    model_name = resolve_model_name({"model": stored["model"]} | options)
    options = get_family(model_name).inherit_options(initial_model, options)
    names = CORPUS_SETTINGS - {*FILE_SETTINGS} - list_unsupported_settings(model_name)
    inherited = {name: stored[name] for name in names & stored.keys()}
    return inherited | select_file_settings(training, inputs) | options


def make_columns_optional(settings: InputSettings, options: Options) -> InputSettings:
    """Return `settings` such that a file without an inherited column is read by the defaults."""
    inherited = _OPTIONAL_COLUMNS.keys() - options.keys()
    values = {_OPTIONAL_COLUMNS[name] if name in inherited else name: v for name, v in settings}
    return InferenceInputSettings.from_values(values)


def get_corpus_settings(corpus: PackedCorpus) -> Options:
    """Return the settings that `corpus` was packed with, undoing `make_columns_optional`."""
    settings = {name: value for name, value in corpus.settings.items() if name in CORPUS_SETTINGS}
    for name, optional_name in _OPTIONAL_COLUMNS.items():
        if settings[name] == InputSettings.model_fields[name].default:
            settings[name] = corpus.settings.get(optional_name, settings[name])
    return settings


def check_same_tokenizer(initial_model: InitialModel, corpus: PackedCorpus) -> None:
    """Raise if `corpus` was tokenized differently from the initial model's corpus, if known."""
    model = initial_model.loaded
    if corpus.tokenizer != model.tokenizer and model.training["corpus"]:
        raise TopicmillError(
            f"{initial_model.path}: its text was tokenized another way (--pretokenized, --reduce,"
            " --phrases, or the release that packed it); give the raw files without those settings"
        )
