"""The commands that print or convert a trained model. Slow imports are deferred until they run."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from topicmill.cli.arguments import (
    PATH,
    TABLE_FORMATS,
    Output,
    announce_compiling,
    json_option,
    merge_explicit_options,
    open_command_output,
    optional_inputs_argument,
    overwrite_option,
    print_message,
    reject_options,
    run_argument,
    snapshot_option,
    threads_option,
    write_tables,
)
from topicmill.cli.document_commands import MODEL_OWNED_SETTINGS, level_option, open_documents
from topicmill.cli.options import add_settings_options
from topicmill.common.settings import Options, build_settings
from topicmill.corpus.settings import TEXT, InputSettings
from topicmill.models.fasttext.settings import QuantizeSettings

if TYPE_CHECKING:
    from topicmill.models.base import TopicModel

VECTOR_FORMATS = "vec", "fasttext-bin", "fasttext-ftz"
_SUFFIXES = {"pyldavis": "npz", "mallet-state": "gz", "fasttext-bin": "bin", "fasttext-ftz": "ftz"}


@click.command()
@run_argument
@click.option(
    "--top", type=click.IntRange(1), default=10, show_default=True, help="Words per topic."
)
@snapshot_option
@json_option
def topics(run: Path, top: int, prefers_snapshot: bool, as_json: bool) -> None:
    """Print each topic's corpus proportion and most probable words; a hierarchy as a tree.

    If training has not finished, the latest snapshot is shown.
    """
    from topicmill.analysis.topics import describe_topics, format_topics
    from topicmill.launch.storage.previews import load_latest_topic_model

    model = load_latest_topic_model(run, prefers_snapshot, print_message)
    descriptions = describe_topics(model, top)
    click.echo(
        json.dumps(descriptions, ensure_ascii=False) if as_json else format_topics(descriptions)
    )


@click.command()
@run_argument
@click.argument("words", metavar="WORD...", nargs=-1, required=True)
@click.option("--minus", metavar="WORD", multiple=True, help="Subtract this word's vector.")
@click.option(
    "--top", "-k", type=click.IntRange(1), default=10, show_default=True, help="The word count."
)
@json_option
def similar(
    run: Path, words: tuple[str, ...], minus: tuple[str, ...], top: int, as_json: bool
) -> None:
    """Print the most similar words. `king woman --minus man` is an analogy."""
    from topicmill.models.loading import load_vector_model

    announce_compiling()
    neighbors = load_vector_model(run).similar(words, minus, top)
    if as_json:
        records = [{"word": word, "similarity": cosine} for word, cosine in neighbors]
        click.echo(json.dumps(records, ensure_ascii=False))
    else:
        click.echo("\n".join(f"{cosine:7.4f}  {word}" for word, cosine in neighbors))


def _export_vectors(
    run: Path, format_name: str, file: BinaryIO, settings: QuantizeSettings
) -> None:
    from topicmill.analysis.export import fasttext as export
    from topicmill.models.loading import load_vector_model

    model = load_vector_model(run)
    if format_name == "fasttext-ftz":
        export.write_ftz(model, file, settings)
    else:
        (export.write_vec if format_name == "vec" else export.write_bin)(model, file)
    if format_name != "vec" and not model.tokenizer.pretokenized:
        print_message(export.TOKENIZATION_WARNING)


def _export_mallet_state(model: "TopicModel", file: BinaryIO, threads: int | None) -> None:
    """Write the last snapshot's sampled topics if it has them, or else the most probable ones."""
    import numpy as np

    from topicmill.analysis.export.topics import create_topic_assigner, write_mallet_state
    from topicmill.launch.storage.run_directory import RunDirectory
    from topicmill.models.loading import open_training_corpus

    corpus = open_training_corpus(model)
    snapshot = RunDirectory(model.path.parent).find_latest_snapshot()
    if (
        snapshot
        and "topics" in snapshot.state_names
        and snapshot.score == model.training["log_likelihood"]
    ):

        def read_topics(document_range: range, _: Any, /) -> np.ndarray:
            return snapshot.read_keys("topics", np.array(document_range, int)).fields[0]

        write_mallet_state(model, corpus, read_topics, file)
    else:
        write_mallet_state(model, corpus, create_topic_assigner(model, threads), file)


def _export_topics(
    model: "TopicModel", inputs: tuple[Path, ...], format_name: str, output: Output, flags: Options
) -> None:
    from topicmill.analysis.export.topics import generate_phi_tables, generate_pyldavis_tables
    from topicmill.analysis.infer import generate_proportion_tables
    from topicmill.models.loading import open_training_corpus

    threads = flags["threads"]
    if format_name in TABLE_FORMATS and flags["matrix"] != "theta":
        modality = model.resolve_modality(flags["target"] or TEXT)
        write_tables(generate_phi_tables(model, modality), output)
        return
    source = open_documents(model, inputs or [open_training_corpus(model).path], flags)
    if format_name == "pyldavis":
        tables = generate_pyldavis_tables(source, threads)
    else:
        tables = generate_proportion_tables(source, flags["top"], len(model.levels), threads)
    write_tables(tables, output)
    print_message(source.format_summary())


@click.command()
@run_argument
@optional_inputs_argument
@click.option(
    "--format",
    "format_name",
    type=click.Choice([*TABLE_FORMATS, "pyldavis", "mallet-state", *VECTOR_FORMATS]),
    required=True,
)
@click.option("-o", "--output", metavar="FILE", type=PATH, required=True)
@overwrite_option
@click.option(
    "--matrix",
    type=click.Choice(["phi", "theta"]),
    help="The matrix to write as a table. By default phi.",
)
@click.option("--modality", "target", metavar="NAME", help="The modality of Φ. By default text.")
@click.option("--top", type=click.IntRange(1), help="Topics per document of θ, as in `infer`.")
@level_option
@threads_option
@add_settings_options(QuantizeSettings)
@add_settings_options(InputSettings, exclude=["format", *MODEL_OWNED_SETTINGS])
def export(run: Path, inputs: tuple[Path, ...], format_name: str, **flags: Any) -> None:
    """Write Φ or θ as a table, or a model in another tool's format."""
    from topicmill.models.loading import load_topic_model
    from topicmill.models.model_file import MODEL_NAME

    announce_compiling()
    is_theta = format_name in TABLE_FORMATS and flags["matrix"] == "theta"
    for applies, scope, names in [
        (format_name == "fasttext-ftz", "--format fasttext-ftz", QuantizeSettings.model_fields),
        (format_name in TABLE_FORMATS, "tables", ["matrix"]),
        (format_name not in VECTOR_FORMATS, "topics", ["level"]),
        (is_theta, "--matrix theta", ["top"]),
        (bool(inputs), "documents", InputSettings.model_fields),
    ]:
        if not applies:
            reject_options(scope, **{name: flags.get(name) for name in names})
    if format_name not in TABLE_FORMATS or is_theta:
        reject_options("--matrix phi", modality=flags["target"])
    if inputs and not (is_theta or format_name == "pyldavis"):
        raise click.UsageError("documents apply only to --matrix theta and --format pyldavis")
    model_path = run / MODEL_NAME if run.is_dir() else run
    formats = [_SUFFIXES.get(format_name, format_name)]
    with open_command_output(model_path, formats, is_regenerated=False) as output:
        if format_name in VECTOR_FORMATS:
            settings = build_settings(QuantizeSettings, merge_explicit_options(flags))
            _export_vectors(run, format_name, output.stream, settings)
        elif format_name == "mallet-state":
            _export_mallet_state(
                load_topic_model(run, flags["level"]), output.stream, flags["threads"]
            )
        else:
            _export_topics(
                load_topic_model(run, flags["level"]), inputs, format_name, output, flags
            )
