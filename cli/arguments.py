"""The arguments, options and output handling that several commands share."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import click

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options, format_flag

if TYPE_CHECKING:
    from topicmill.analysis.export.tables import TableBatches

TABLE_FORMATS = "csv", "tsv", "jsonl", "json", "parquet", "xlsx", "npz"
PATH = click.Path(path_type=Path, readable=False)
inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH)
optional_inputs_argument = click.argument("inputs", metavar="[INPUT...]", nargs=-1, type=PATH)
run_argument = click.argument("run", type=PATH)
index_option = click.option(
    "--index",
    "index_path",
    metavar="FILE",
    type=PATH,
    help="The search index. By default the run's.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
snapshot_option = click.option(
    "--snapshot",
    "prefers_snapshot",
    is_flag=True,
    help="Show the latest snapshot even if the run has an earlier, finished model.",
)
threads_option = click.option(
    "--threads", type=click.IntRange(1), help="Threads. By default one per CPU."
)


def merge_explicit_options(flags: Options, config: str | None = None) -> Options:
    """Return the settings in `config`, overridden by the `flags` that are not None."""
    options = {name: value for name, value in flags.items() if value is not None}
    if config is None:
        return options
    from topicmill.launch.config import read_config  # imports every model family

    return read_config(config) | options


def print_message(message: str) -> None:
    click.echo(message, err=True)


def reject_options(scope: str, **flags: Any) -> None:
    """Raise if any of `flags` is not None, stating that it applies only to `scope`."""
    for name in merge_explicit_options(flags):
        raise TopicmillError(f"{format_flag(name)} applies only to {scope}")


class Output(NamedTuple):
    """An open output stream, and its format by suffix."""

    stream: BinaryIO
    format: str


@contextmanager
def open_command_output(
    model_path: Path, formats: Collection[str], is_regenerated: bool = True
) -> Iterator[Output]:
    """Check and open the current command's `--output`, by default standard output.

    If `is_regenerated`, a file that the same command wrote is replaced without `--overwrite`.
    """
    from topicmill.corpus.outputs import check_output_path, choose_output_format, open_output

    context = click.get_current_context()
    if (output := context.params["output"]) is None:
        yield Output(sys.stdout.buffer, next(iter(formats)))
        return
    output_format = choose_output_format(output, formats)
    writer = context.command.name if is_regenerated else None
    check_output_path(output, _list_command_inputs(model_path), context.params["overwrite"], writer)
    with open_output(output, output_format, writer) as stream:
        yield Output(stream, output_format)


def _list_command_inputs(model_path: Path) -> Iterator[Path]:
    """Yield every path that the current command reads, and the files that its model depends on."""
    from topicmill.analysis.run_files import list_model_inputs, list_setting_files

    parameters = click.get_current_context().params
    yield from parameters["inputs"]
    yield from list_setting_files(parameters)
    yield from list_model_inputs(model_path)


def write_tables(tables: "TableBatches", output: Output) -> None:
    """Write the tables in the output's format, and report how many cells were altered."""
    from topicmill.analysis.export.tables import TABLE_WRITERS
    from topicmill.corpus.packed.corpus import format_counts

    if changes := TABLE_WRITERS[output.format](tables, output.stream):
        print_message(format_counts(changes))


def announce_compiling() -> None:
    from topicmill.launch import progress  # slow to import

    progress.announce_compiling()
