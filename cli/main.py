"""The `topicmill` command. Subcommands are imported on first use, to keep start-up fast."""

import contextlib
import gc
import os
import sys
import time
from collections import UserDict
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from topicmill.cli.exits import buffer_standard_output, describe_failure, exit_process
from topicmill.common.errors import CollectiveError, TopicmillError
from topicmill.launch.cluster.launcher import SeparateJobsError, detect_launcher
from topicmill.launch.interrupts import handle_interrupts

if TYPE_CHECKING:
    from topicmill.ps.transport.base import Transport

MULTI_RANK_COMMANDS = "train", "tune", "pack", "doctor"  # the others run on rank 0 only
_COMMAND_MODULES = {
    **dict.fromkeys(["train", "tune", "doctor", "slurm"], "training_commands"),
    "pack": "pack_command",
    **dict.fromkeys(["topics", "similar", "export"], "model_commands"),
    **dict.fromkeys(["infer", "predict", "segment", "trends"], "document_commands"),
    **dict.fromkeys(["index", "search", "report"], "search_commands"),
    "evaluate": "evaluate_command",
    "serve": "serve_command",
    "status": "status_command",
}


class _LazyCommands(UserDict[str, Any]):
    """Commands by name. A value may be the name of the command's module, which lookup imports."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(command := self.data[name], str):
            return getattr(import_module(f"topicmill.cli.{command}"), name)
        return command


@click.group(
    commands=_LazyCommands(_COMMAND_MODULES),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="topicmill")
def cli() -> None:
    """Train topic models, word vectors and classifiers on a laptop or a cluster, and use them."""


def _run_command(arguments: list[str], transport: "Transport | None" = None) -> int:
    status = cli.main(arguments, "topicmill", standalone_mode=False, obj=transport) or 0
    if sys.stdout:
        sys.stdout.flush()
    return int(status)


def _parse_leniently(arguments: list[str]) -> dict[str, Any]:
    """Return the subcommand's parameters. Errors are reported once the ranks have joined."""
    if arguments and (command := cli.commands.get(arguments[0])):
        with contextlib.suppress(click.ClickException):
            return command.make_context(arguments[0], arguments[1:], resilient_parsing=True).params
    return {}


def _run_under_launcher(arguments: list[str]) -> int:
    """Run a command on an MPI rank. A non-collective error aborts the job to avoid a deadlock."""
    from topicmill.cli.arguments import merge_explicit_options
    from topicmill.launch.cluster.ranks import create_transport, get_timeout, wait_for_cleanup

    parameters = values = _parse_leniently(arguments)
    with contextlib.suppress(TopicmillError, OSError):  # only rank 0 needs the config file
        config = parameters.get("config")
        if config and (Path(config).is_file() or not Path(config).exists()):  # a pipe is read once
            values = merge_explicit_options(parameters, config)
    transport = create_transport(get_timeout(values))
    try:
        transport.set_timeout(get_timeout(values))
        from topicmill.launch.cluster.comparison import compare_invocations, describe_command

        compare_invocations(transport, describe_command(arguments, values))
        is_multi_rank = bool(arguments) and arguments[0] in MULTI_RANK_COMMANDS
        is_multi_rank &= not {"-h", "--help"} & set(arguments)
        status = _run_command(arguments, transport) if is_multi_rank else 0
    except (CollectiveError, click.ClickException):
        transport.close()
        raise
    except BaseException as error:
        wait_for_cleanup(error)
        transport.abort(*describe_failure(error))
    transport.close()
    return status if is_multi_rank or transport.rank else _run_command(arguments)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads busy-wait on our CPUs
    gc.set_threshold(200_000)  # imports allocate many objects but create no garbage
    buffer_standard_output()
    rank, size, _ = detect_launcher()
    try:
        with handle_interrupts():
            status = (_run_command if size == 1 else _run_under_launcher)(sys.argv[1:])
    except BaseException as error:
        message, status = describe_failure(error)
        # Rank 0 cannot detect separate jobs if the launcher exports no job size.
        is_reporter = rank == 0 or (size is None and isinstance(error, SeparateJobsError))
        if is_reporter and message:
            with contextlib.suppress(OSError):
                print(message, file=sys.stderr, flush=True)
        elif rank and not isinstance(error, CollectiveError):
            time.sleep(2)  # or the launcher might kill rank 0 before it prints the error
    gc.freeze()  # skips the garbage collection at interpreter shutdown
    exit_process(status)
