"""The `pack` command. Slow imports are deferred until it runs."""

from pathlib import Path
from typing import Any

import click

from topicmill.cli.arguments import (
    PATH,
    announce_compiling,
    inputs_argument,
    merge_explicit_options,
    overwrite_option,
    print_message,
    threads_option,
)
from topicmill.cli.options import add_settings_options
from topicmill.cli.training_commands import config_option, get_transport, timeout_option
from topicmill.common.settings import build_settings
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.launch.settings import JobSettings, add_input_defaults
from topicmill.workers.registry import list_model_names


@click.command()
@inputs_argument
@click.option("-o", "--output", metavar="FILE", type=PATH, required=True, help="The HDF5 file.")
@config_option
@overwrite_option
@click.option("--resume", is_flag=True, help="Reuse the work of a killed `pack`, if there is any.")
@click.option("--model", type=click.Choice(list_model_names()), help="Use this model's defaults.")
@threads_option
@click.option(
    "--memory",
    help="The memory limit of each rank, such as 2G. By default the limit of the host.",
)
@timeout_option
@add_settings_options(InputSettings, TextSettings)
def pack(
    inputs: tuple[Path, ...],
    output: Path,
    config: str | None,
    overwrite: bool,
    resume: bool,
    **flags: Any,
) -> None:
    """Tokenize a corpus once, for many runs of `train`."""
    from topicmill.analysis.run_files import list_setting_files
    from topicmill.corpus.outputs import check_output_path, choose_output_format
    from topicmill.corpus.packed import packing
    from topicmill.corpus.packed.summary import format_summary
    from topicmill.launch.cluster.packing_resources import check_packing_memory, plan_packing

    def validate_settings() -> tuple[JobSettings, InputSettings, TextSettings]:
        announce_compiling()
        options = add_input_defaults(merge_explicit_options(flags, config))
        check_packing_memory(job := build_settings(JobSettings, options))
        choose_output_format(output, ["h5"])
        setting_files = list_setting_files(options | {"config": config})
        check_output_path(output, [*inputs, *setting_files], overwrite)
        return job, build_settings(InputSettings, options), build_settings(TextSettings, options)

    transport = get_transport()
    job, input_settings, text_settings = transport.run_on_root(validate_settings)
    transport.set_timeout(job.timeout)
    corpus = packing.pack_corpus(
        list(inputs), output, input_settings, text_settings, {}, transport,
        *plan_packing(transport, job), resume, print_message,
    )  # fmt: skip
    if transport.rank == 0:
        print_message(format_summary(corpus))
