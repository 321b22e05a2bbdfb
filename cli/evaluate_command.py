"""The `evaluate` command, with a function per kind of score. Slow imports are deferred."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from topicmill.cli.arguments import (
    PATH,
    announce_compiling,
    index_option,
    inputs_argument,
    json_option,
    merge_explicit_options,
    print_message,
    reject_options,
    run_argument,
    threads_option,
)
from topicmill.cli.document_commands import (
    input_options,
    only_option,
    open_documents,
    open_predictor,
    resolve_label_limits,
    target_option,
    threshold_option,
)
from topicmill.cli.options import add_settings_options
from topicmill.common.settings import Options, build_settings
from topicmill.corpus.settings import LABEL_FIELD, InputSettings
from topicmill.models.settings import SearchSettings

if TYPE_CHECKING:
    from topicmill.models.base import TopicModel
    from topicmill.models.fasttext.model import VectorModel

Evaluation = tuple[Options, str]  # the scores for --json, and as a text table


def _evaluate_search(model: "TopicModel", inputs: tuple[Path, ...], flags: Options) -> Evaluation:
    from topicmill.analysis.evaluation.search_scores import compute_search_scores
    from topicmill.analysis.evaluation.topic_scores import format_scores
    from topicmill.analysis.operations import resolve_input_settings
    from topicmill.analysis.search.indexing import open_index
    from topicmill.models.source import EncodedDocumentSource

    reject_options("classifiers, and with --modality", threshold=flags["threshold"])
    if (top := 10 if flags["top"] is None else flags["top"]) < 1:
        raise click.UsageError(f"--top {top}: should be at least 1 for search results")
    judgements, input_settings = flags["judgements"], resolve_input_settings(model, flags)
    label_fields = [] if judgements else [input_settings.label_field or LABEL_FIELD]
    input_settings = input_settings.model_copy(
        update={"label_field": "".join(label_fields) or None}
    )
    index = open_index(model, flags["index_path"], label_fields, print_message)
    modalities = list(map(model.resolve_modality, flags["only"])) or model.encoders.keys() - set(
        label_fields
    )
    source = EncodedDocumentSource(
        model, list(inputs), input_settings, flags["threads"], modalities
    )
    settings = build_settings(SearchSettings, merge_explicit_options(flags))
    scores = compute_search_scores(index, source, settings, top, judgements)
    print_message(source.format_summary())
    return scores, format_scores(scores)


def _evaluate_labels(
    model: "TopicModel | VectorModel", inputs: tuple[Path, ...], flags: Options
) -> Evaluation:
    from topicmill.analysis.evaluation.label_scores import compute_label_scores, format_label_scores

    predictor, source = open_predictor(model, inputs, flags)
    limits = resolve_label_limits(flags["top"], flags["threshold"])
    scores = compute_label_scores(predictor, source, *limits)
    print_message(source.format_summary())
    return scores, format_label_scores(scores)


def _evaluate_word_vectors(
    model: "VectorModel", inputs: tuple[Path, ...], flags: Options
) -> Evaluation:
    from topicmill.analysis.evaluation.word_scores import compute_word_scores, format_word_scores
    from topicmill.analysis.operations import resolve_input_settings

    names = (name for name in InputSettings.model_fields if name != "encoding")
    reject_options("documents", **{name: flags.get(name) for name in names})
    encoding = resolve_input_settings(model, flags).encoding
    scores = compute_word_scores(model, list(inputs), encoding, flags["threads"])
    return scores, format_word_scores(scores)


def _evaluate_topics(model: "TopicModel", inputs: tuple[Path, ...], flags: Options) -> Evaluation:
    from topicmill.analysis.evaluation.topic_scores import compute_topic_scores, format_scores

    source = open_documents(model, inputs, flags)
    scores = compute_topic_scores(source, flags["threads"])
    print_message(source.format_summary())
    return scores, format_scores(scores)


def _evaluate_model(run: Path, inputs: tuple[Path, ...], flags: Options) -> Evaluation:
    from topicmill.models.base import TopicModel
    from topicmill.models.fasttext.classifier import Classifier
    from topicmill.models.loading import load_model

    model = load_model(run)
    search_flags = {name: flags[name] for name in SearchSettings.model_fields if name != "level"}
    reject_options(
        "--search", index=flags["index_path"], only=flags["only"] or None, **search_flags
    )
    if isinstance(model, TopicModel):
        model = model.level(flags["level"] or len(model.levels))
        model = model.embeddings if flags["words"] else model
    else:
        reject_options("topic models", level=flags["level"])
    if flags["target"] or isinstance(model, Classifier):
        return _evaluate_labels(model, inputs, flags)
    reject_options(
        "classifiers, and with --modality", top=flags["top"], threshold=flags["threshold"]
    )
    if isinstance(model, TopicModel):
        return _evaluate_topics(model, inputs, flags)
    return _evaluate_word_vectors(model, inputs, flags)


@click.command()
@run_argument
@inputs_argument
@target_option
@click.option(
    "--top",
    "-k",
    type=click.IntRange(-1),
    help="The label count, as in `predict`; or the search result count, by default 10.",
)
@threshold_option
@click.option("--words", is_flag=True, help="Score a topic model's word vectors.")
@click.option("--search", is_flag=True, help="Score search, with the documents as queries.")
@click.option(
    "--judgements", metavar="FILE", type=PATH, help="Relevance judgements, instead of labels."
)
@index_option
@only_option
@json_option
@threads_option
@add_settings_options(SearchSettings)
@input_options
def evaluate(run: Path, inputs: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Score a topic model, its labels or its search; a classifier; or word vectors."""
    from topicmill.models.loading import load_topic_model

    announce_compiling()
    is_search = flags["search"] or flags["judgements"]
    if sum(map(bool, (flags["target"], flags["words"], is_search))) > 1:
        raise click.UsageError("--modality, --words and --search exclude each other")
    if is_search:
        scores, table = _evaluate_search(load_topic_model(run), inputs, flags)
    else:
        scores, table = _evaluate_model(run, inputs, flags)
    click.echo(json.dumps(scores) if as_json else table)
