"""The `index`, `search` and `report` commands. Slow imports are deferred until they run."""

import json
from pathlib import Path
from typing import Any

import click

from topicmill.cli.arguments import (
    PATH,
    announce_compiling,
    index_option,
    json_option,
    merge_explicit_options,
    optional_inputs_argument,
    overwrite_option,
    print_message,
    run_argument,
    snapshot_option,
    threads_option,
)
from topicmill.cli.document_commands import input_options, only_option
from topicmill.cli.options import add_settings_options
from topicmill.common.errors import TopicmillError
from topicmill.corpus.settings import TEXT, InputSettings
from topicmill.models.settings import SearchSettings


@click.command()
@run_argument
@optional_inputs_argument
@click.option("-o", "--output", metavar="FILE", type=PATH, help="By default the run's index.")
@overwrite_option
@click.option("--field", multiple=True, help="Also store this field for --where. May be repeated.")
@only_option
@threads_option
@input_options
def index(
    run: Path,
    inputs: tuple[Path, ...],
    output: Path | None,
    overwrite: bool,
    field: tuple[str, ...],
    only: tuple[str, ...],
    threads: int | None,
    **flags: Any,
) -> None:
    """Index documents for `search`, `report` and `serve`; by default the training corpus."""
    from topicmill.analysis.operations import index_documents
    from topicmill.models.loading import load_topic_model

    announce_compiling()
    model, options = load_topic_model(run), merge_explicit_options(flags)
    summary = index_documents(model, output, list(inputs), options, field, only, threads, overwrite)
    print_message(summary)


def _parse_conditions(items: tuple[str, ...]) -> dict[str, list[str]]:
    where: dict[str, list[str]] = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not equals:
            raise TopicmillError(f"--where {item!r}: should be FIELD=VALUE")
        where.setdefault(name.strip(), []).append(value)
    return where


@click.command()
@run_argument
@click.argument("words", metavar="[TEXT...]", nargs=-1)
@click.option("--file", "files", type=PATH, multiple=True, help="Add a file's text to the query.")
@click.option("--id", "ids", multiple=True, help="Add an indexed document to the query.")
@click.option(
    "--top", "-k", type=click.IntRange(1), default=10, show_default=True, help="The result count."
)
@click.option("--where", metavar="FIELD=VALUE", multiple=True, help="Filter by a field's value.")
@click.option("--since", metavar="DATE", help="Exclude documents before this date.")
@click.option("--until", metavar="DATE", help="Exclude documents after the end of this date.")
@click.option("--topic", "topics", multiple=True, help="Filter by topic, such as 7 or 1.3.")
@click.option("--modality", default=TEXT, help="The query's modality, in a multilingual model.")
@index_option
@json_option
@add_settings_options(SearchSettings)
@add_settings_options(InputSettings, only=["format", "encoding", "text_field"])
def search(
    run: Path,
    words: tuple[str, ...],
    files: tuple[Path, ...],
    where: tuple[str, ...],
    index_path: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find the documents that are most similar to a text, files or indexed documents."""
    from topicmill.analysis.operations import resolve_input_settings
    from topicmill.analysis.search.indexing import open_index
    from topicmill.analysis.search.searcher import Searcher, format_results
    from topicmill.corpus.tokens import to_strings
    from topicmill.models.loading import load_topic_model
    from topicmill.models.source import DocumentSource

    if not (words or files or flags["ids"]):
        raise click.UsageError("the query is empty; pass TEXT, --file or --id")
    announce_compiling()
    model = load_topic_model(run)
    conditions = _parse_conditions(where)
    texts = [" ".join(words)] * bool(words)
    input_settings = resolve_input_settings(
        model, {name: flags.pop(name) for name in ("format", "encoding", "text_field")}
    )
    for path in files:
        batches = DocumentSource([path], input_settings, None).map_batches(
            lambda batch: to_strings(batch.texts).decode_all()
        )
        texts.append("\n".join(text for batch in batches for text in batch))
    searcher = Searcher(open_index(model, index_path, conditions, print_message))
    results = searcher.search(texts, where=conditions, **merge_explicit_options(flags))
    click.echo(json.dumps(results, ensure_ascii=False) if as_json else format_results(results))


@click.command()
@run_argument
@click.option("-o", "--output", metavar="FILE", type=PATH, help="By default the run's report.html.")
@overwrite_option
@index_option
@snapshot_option
def report(
    run: Path, output: Path | None, overwrite: bool, index_path: Path | None, prefers_snapshot: bool
) -> None:
    """Write a topic model's report as one self-contained HTML file.

    If training has not finished, the latest snapshot is shown, by default in preview.html.
    """
    from topicmill.analysis.operations import create_report
    from topicmill.analysis.report.rendering import check_report_path, get_default_report_path
    from topicmill.launch.storage.previews import load_latest_topic_model

    announce_compiling()
    model = load_latest_topic_model(run, prefers_snapshot, print_message)
    output = output or get_default_report_path(model.path)
    check_report_path(output, model.path, overwrite)  # fail before building the report
    create_report(model, index_path, print_message).save(output, overwrite)
    print_message(f"Wrote {output}.")
