"""The `serve` command. Slow imports are deferred until it runs."""

import os
import re
import secrets
import socket
from pathlib import Path

import click

from topicmill.cli.arguments import (
    announce_compiling,
    index_option,
    print_message,
    run_argument,
)
from topicmill.common.errors import TopicmillError, import_optional_dependency

TOKEN_VARIABLE = "TOPICMILL_TOKEN"  # not an option, because `ps` shows arguments to every user


def _read_fixed_token() -> str | None:
    """Return the token from the environment, or None if the variable is unset or empty."""
    token = os.environ.get(TOKEN_VARIABLE)
    if token and not re.fullmatch(r"[A-Za-z0-9._~-]{16,1024}", token):
        raise TopicmillError(
            f"{TOKEN_VARIABLE} must have 16 to 1,024 characters from A-Z, a-z, 0-9 and . _ ~ -"
        )
    return token or None


@click.command()
@run_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on; 0 selects a free one.",
)
@click.option("--allow-host", metavar="NAME", multiple=True, help="Also accept this Host header.")
@click.option("--no-token", is_flag=True, help="Disable authentication for all clients.")
@index_option
def serve(
    run: Path,
    host: str,
    port: int,
    allow_host: tuple[str, ...],
    no_token: bool,
    index_path: Path | None,
) -> None:
    """Serve the report with search, a view of each document, and a JSON API.

    Requests need the token in the printed URL. It is random unless TOPICMILL_TOKEN is set.
    """
    fixed_token = None if no_token else _read_fixed_token()
    token = None if no_token else fixed_token or secrets.token_hex(24)
    for module in "waitress", "flask":
        import_optional_dependency(module, "serve", "`serve`")
    from topicmill.analysis.report.server import create_app
    from topicmill.analysis.report.wsgi_server import run_server
    from topicmill.analysis.search.indexing import open_index
    from topicmill.analysis.search.searcher import Searcher
    from topicmill.models.loading import load_topic_model

    announce_compiling()
    searcher = Searcher(open_index(load_topic_model(run), index_path, (), print_message))
    app = create_app(searcher, [host, *allow_host], token=token)
    try:
        server_socket = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise TopicmillError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    url_host = f"[{host}]" if ":" in host else host
    # A fixed token outlives this process, so it is kept out of logs.
    query = f"?token=${TOKEN_VARIABLE}" if fixed_token else f"?token={token}" if token else ""
    print_message(
        f"Serving on http://{url_host}:{server_socket.getsockname()[1]}/{query} until Ctrl-C."
    )
    run_server(app, server_socket)
