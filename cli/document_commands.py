"""The commands that apply a model to documents. Slow imports are deferred until they run."""

import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from topicmill.cli.arguments import (
    PATH,
    TABLE_FORMATS,
    announce_compiling,
    inputs_argument,
    merge_explicit_options,
    open_command_output,
    optional_inputs_argument,
    overwrite_option,
    print_message,
    reject_options,
    run_argument,
    threads_option,
    write_tables,
)
from topicmill.cli.options import add_settings_options
from topicmill.common.settings import Options, build_settings
from topicmill.corpus.settings import InputSettings
from topicmill.models.settings import SegmentSettings

if TYPE_CHECKING:
    from topicmill.analysis.predictors import Predictor
    from topicmill.models.base import TopicModel
    from topicmill.models.fasttext.model import VectorModel
    from topicmill.models.source import DocumentSource, EncodedDocumentSource

output_option = click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=PATH,
    help="Its suffix selects the format and compression. By default, standard output.",
)
level_option = click.option(
    "--level", type=click.IntRange(1), help="The hierarchy level; 1 is the top."
)
labels_option = click.option(
    "--top",
    "-k",
    type=click.IntRange(-1),
    help="The maximum label count, or -1 for all. By default 1, or all with --threshold.",
)
threshold_option = click.option(
    "--threshold", type=click.FloatRange(0, 1), help="The minimum label probability."
)
target_option = click.option(
    "--modality",
    "target",
    metavar="NAME",
    help="A topic model's modality to predict from the others.",
)
only_option = click.option(
    "--only", metavar="MODALITY", multiple=True, help="Use only this modality. May be repeated."
)
MODEL_OWNED_SETTINGS = "modality", "text_modality", "type_weight"
input_options = add_settings_options(InputSettings, exclude=MODEL_OWNED_SETTINGS)


def resolve_label_limits(top: int | None, threshold: float | None) -> tuple[int, float]:
    """Return the maximum label count and the minimum probability. As in fastText, -1 is all."""
    if top == 0:
        raise click.UsageError("--top 0: should be at least 1, or -1 for all labels")
    is_unlimited = top == -1 or (top is None and threshold is not None)
    return sys.maxsize if is_unlimited else top or 1, threshold or 0


def open_documents(
    model: "TopicModel", inputs: Iterable[Path], flags: Options, modalities: Collection[str] = ()
) -> "EncodedDocumentSource":
    """Open `inputs` with the input settings in `flags`. Empty `modalities` selects all."""
    from topicmill.analysis.operations import resolve_input_settings
    from topicmill.models.source import EncodedDocumentSource

    settings = resolve_input_settings(model, flags)
    return EncodedDocumentSource(model, list(inputs), settings, flags["threads"], modalities)


def open_predictor(
    model: "TopicModel | VectorModel", inputs: tuple[Path, ...], flags: Options
) -> tuple["Predictor", "DocumentSource"]:
    from topicmill.analysis.operations import create_predictor, resolve_input_settings
    from topicmill.models.fasttext.classifier import Classifier

    settings = resolve_input_settings(model, flags)
    if isinstance(model, Classifier):
        reject_options("topic models", modality=flags["target"])
    return create_predictor(model, list(inputs), settings, flags["target"], flags["threads"])


@click.command()
@run_argument
@inputs_argument
@output_option
@overwrite_option
@click.option(
    "--top",
    type=click.IntRange(1),
    help="Write each document's N most probable topics instead of a column per topic."
    " Above 1,000 topics the default is 10.",
)
@level_option
@only_option
@threads_option
@input_options
def infer(
    run: Path,
    inputs: tuple[Path, ...],
    top: int | None,
    level: int | None,
    only: tuple[str, ...],
    **flags: Any,
) -> None:
    """Write the topic proportions or the vectors of documents, one row per document."""
    from topicmill.analysis.infer import generate_proportion_tables, generate_vector_tables
    from topicmill.analysis.operations import resolve_input_settings
    from topicmill.models.fasttext.model import VectorModel
    from topicmill.models.loading import load_model
    from topicmill.models.source import DocumentSource

    announce_compiling()
    threads = flags["threads"]
    if isinstance(model := load_model(run), VectorModel):
        reject_options("topic models", top=top, level=level, only=only or None)
        source = DocumentSource(list(inputs), resolve_input_settings(model, flags), threads)
        tables = generate_vector_tables(model, source, threads)
    else:
        source = open_documents(model, inputs, flags, list(map(model.resolve_modality, only)))
        tables = generate_proportion_tables(source, top, level, threads)
    with open_command_output(model.path, TABLE_FORMATS) as output:
        write_tables(tables, output)
    print_message(source.format_summary())


@click.command()
@run_argument
@inputs_argument
@output_option
@overwrite_option
@target_option
@labels_option
@threshold_option
@threads_option
@input_options
def predict(
    run: Path, inputs: tuple[Path, ...], top: int | None, threshold: float | None, **flags: Any
) -> None:
    """Write the most probable labels, tags or authors of documents, with their probabilities."""
    from topicmill.analysis.infer import generate_prediction_tables
    from topicmill.models.loading import load_model

    announce_compiling()
    predictor, source = open_predictor(model := load_model(run), inputs, flags)
    with open_command_output(model.path, TABLE_FORMATS) as output:
        limits = resolve_label_limits(top, threshold)
        write_tables(generate_prediction_tables(predictor, source, *limits), output)
    print_message(source.format_summary())


@click.command()
@run_argument
@inputs_argument
@output_option
@overwrite_option
@click.option("--tokens/--no-tokens", default=True, help="Whether to list each token's topic.")
@level_option
@threads_option
@add_settings_options(SegmentSettings)
@input_options
def segment(
    run: Path, inputs: tuple[Path, ...], tokens: bool, level: int | None, **flags: Any
) -> None:
    """Write each document's segments and token topics as JSON Lines, with character offsets."""
    from topicmill.analysis.export.tables import write_json_lines
    from topicmill.analysis.segments import generate_segment_lines
    from topicmill.models.loading import load_topic_model

    announce_compiling()
    model = load_topic_model(run, level)
    settings = build_settings(SegmentSettings, merge_explicit_options(flags))
    source = open_documents(model, inputs, flags)
    with open_command_output(model.path, ["jsonl", "json"]) as output:
        lines = generate_segment_lines(source, settings, tokens)
        write_json_lines(lines, output.stream, as_array=output.format == "json")
    print_message(source.format_summary())


@click.command()
@run_argument
@optional_inputs_argument
@output_option
@overwrite_option
@click.option(
    "--by",
    type=click.Choice(["day", "month", "year"]),
    help="The period. By default inferred from the dates.",
)
@level_option
@threads_option
@input_options
def trends(
    run: Path, inputs: tuple[Path, ...], by: str | None, level: int | None, **flags: Any
) -> None:
    """Write the topic proportions of each period, by default for the training corpus."""
    from topicmill.analysis.infer import generate_trend_tables
    from topicmill.models.loading import load_topic_model, open_training_corpus

    announce_compiling()
    model = load_topic_model(run, level)
    inputs = inputs or (open_training_corpus(model).path,)
    source = open_documents(model, inputs, flags)
    with open_command_output(model.path, TABLE_FORMATS) as output:
        write_tables(generate_trend_tables(source, by, flags["threads"]), output)
    print_message(source.format_summary())
