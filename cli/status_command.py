"""The `status` command, which starts quickly because it does not import numba."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from topicmill.cli.arguments import json_option, run_argument


@click.command()
@run_argument
@json_option
def status(run: Path, as_json: bool) -> None:
    """Print a run's state, pass, throughput, time left, last snapshot and slowest rank."""
    from topicmill.launch.storage.status import read_status

    run_status = read_status(run)
    click.echo(json.dumps(asdict(run_status)) if as_json else str(run_status))
