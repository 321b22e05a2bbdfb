"""The commands that prepare and run training jobs. Slow imports are deferred until they run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from topicmill.cli.arguments import (
    PATH,
    announce_compiling,
    inputs_argument,
    merge_explicit_options,
)
from topicmill.cli.options import add_settings_options
from topicmill.common.errors import TopicmillError, import_optional_dependency
from topicmill.common.settings import Options, build_settings, format_flag
from topicmill.launch.cluster.slurm import SlurmSettings, generate_batch_script
from topicmill.launch.config import normalize_setting_name
from topicmill.launch.console import CONSOLE_LOGGER
from topicmill.launch.settings import (
    JobSettings,
    TrainSettings,
    TuneSettings,
    get_setting_fields,
    list_setting_groups,
)

if TYPE_CHECKING:
    from topicmill.ps.transport.base import Transport

run_option = click.option(
    "-o", "--output", metavar="RUN", type=PATH, required=True, help="The run directory."
)
from_option = click.option(
    "--from",
    "initial_model_path",
    metavar="RUN",
    type=PATH,
    help="Continue training from this model.",
)
config_option = click.option(
    "--config", metavar="FILE|PRESET", help="A TOML file of settings, or a preset."
)
timeout_option = add_settings_options(JobSettings, only={"timeout"})


class TrainingCommand(click.Command):
    """A command that also accepts fastText's flags, such as -minCount, --minCount and -epoch."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        fields = get_setting_fields()

        def normalize_argument(argument: str) -> str:
            flag, equals, value = argument.partition("=")
            name = normalize_setting_name(flag.lstrip("-"))
            is_setting = argument.startswith("-") and name in fields
            return format_flag(name) + equals + value if is_setting else argument

        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, [*map(normalize_argument, args[:end]), *args[end:]])


def get_transport() -> "Transport":
    from topicmill.ps.transport.local import LocalTransport

    return click.get_current_context().obj or LocalTransport()


def apply_timeout(transport: "Transport", flags: Options, config: str | None = None) -> None:
    job = transport.run_on_root(
        lambda: build_settings(JobSettings, merge_explicit_options(flags, config))
    )
    transport.set_timeout(job.timeout)


@click.command(cls=TrainingCommand)
@inputs_argument
@run_option
@config_option
@from_option
@click.option("--resume", is_flag=True, help="Continue from the last snapshot, if there is one.")
@click.option("--overwrite", is_flag=True, help="Replace the existing run in the directory.")
@click.option("--dry-run", is_flag=True, help="Print the layout and memory estimate, and exit.")
@add_settings_options(*list_setting_groups())
def train(
    inputs: tuple[Path, ...],
    output: Path,
    config: str | None,
    initial_model_path: Path | None,
    resume: bool,
    overwrite: bool,
    dry_run: bool,
    **flags: Any,
) -> int:
    """Train a model on files, directories, glob patterns, stdin (-) or a packed corpus."""
    from topicmill.launch.request import TrainRequest
    from topicmill.launch.storage.run_directory import RunDirectory
    from topicmill.launch.train import run_training

    transport = get_transport()
    if transport.rank == 0:
        announce_compiling()
    options = transport.run_on_root(lambda: merge_explicit_options(flags, config))
    request = TrainRequest(
        list(inputs), RunDirectory(output), options, resume, overwrite, dry_run, initial_model_path
    )
    return run_training(transport, request, CONSOLE_LOGGER)


@click.command(cls=TrainingCommand)
@inputs_argument
@click.option(
    "-o", "--output", metavar="DIRECTORY", type=PATH, required=True, help="The study directory."
)
@config_option
@click.option("--resume", is_flag=True, help="Continue the study in the directory.")
@click.option("--overwrite", is_flag=True, help="Replace the existing study in the directory.")
@add_settings_options(TuneSettings, *list_setting_groups())
def tune(
    inputs: tuple[Path, ...],
    output: Path,
    config: str | None,
    resume: bool,
    overwrite: bool,
    **flags: Any,
) -> int:
    """Optimize the unspecified settings on held-out documents, and write a config file."""
    transport = get_transport()
    transport.run_on_all(lambda: bool(import_optional_dependency("optuna", "tune", "`tune`")))
    from topicmill.launch.request import TrainRequest
    from topicmill.launch.storage.run_directory import RunDirectory
    from topicmill.launch.tuning.tuner import run_tuning

    settings = transport.run_on_root(
        lambda: build_settings(TuneSettings, merge_explicit_options(flags))
    )
    options = transport.run_on_root(
        lambda: merge_explicit_options({name: flags[name] for name in get_setting_fields()}, config)
    )
    request = TrainRequest(list(inputs), RunDirectory(output), options, resume, overwrite)
    status, trade_offs = run_tuning(transport, request, settings, CONSOLE_LOGGER)
    click.echo(trade_offs, nl=bool(trade_offs))
    return status


@click.command(cls=TrainingCommand)
@inputs_argument
@run_option
@config_option
@from_option
@click.option(
    "--dry-run", is_flag=True, help="Print the memory, nodes, disk space and time that it needs."
)
@add_settings_options(SlurmSettings, *list_setting_groups())
def slurm(
    inputs: tuple[Path, ...],
    output: Path,
    config: str | None,
    initial_model_path: Path | None,
    dry_run: bool,
    **flags: Any,
) -> None:
    """Print a Slurm batch script that requeues itself until training is complete."""
    from topicmill.corpus.readers.lines import STDIN
    from topicmill.corpus.readers.reader import expand_patterns
    from topicmill.launch.cluster.ranks import get_mpi_library_version
    from topicmill.launch.request import TrainRequest
    from topicmill.launch.sizing.job import allocate_job, describe_job
    from topicmill.launch.storage.run_directory import RunDirectory

    options = merge_explicit_options(flags, config)
    job = TrainSettings.from_options(options).job
    slurm_settings = build_settings(SlurmSettings, options)
    if STDIN in expand_patterns(inputs):
        raise TopicmillError("a batch job cannot read standard input; pass files as INPUT")
    train_options = {name: value for name, value in options.items() if name in get_setting_fields()}
    request = TrainRequest(
        list(inputs), RunDirectory(output), train_options, initial_model_path=initial_model_path
    )
    announce_compiling()
    if dry_run:
        click.echo("\n".join(describe_job(request, slurm_settings, job)))
        return
    allocation = allocate_job(request, slurm_settings, job, CONSOLE_LOGGER)
    train_options |= {"from": initial_model_path} if initial_model_path else {}
    mpi_version = get_mpi_library_version()
    script = generate_batch_script(
        list(inputs), output, train_options, slurm_settings, allocation, mpi_version
    )
    click.echo(script, nl=False)


@click.command()
@timeout_option
def doctor(**flags: Any) -> None:
    """Show the job's ranks and resources, and test a round trip. Launch it like `train`."""
    from topicmill.launch.cluster import doctor

    transport = get_transport()
    apply_timeout(transport, flags)
    report = doctor.run_diagnostics(transport)
    if transport.rank == 0:
        click.echo("\n".join(report))
