"""Waitress, with JSON bodies for the errors that it reports before the application runs."""

import json
import socket
from typing import Any, NamedTuple

import flask
import waitress  # type: ignore[import-untyped]
from waitress.channel import HTTPChannel  # type: ignore[import-untyped]
from waitress.parser import HTTPRequestParser, ParsingError  # type: ignore[import-untyped]
from waitress.task import ErrorTask  # type: ignore[import-untyped]

from topicmill.analysis.report.server import MAX_REQUEST_BYTES, RESPONSE_HEADERS, format_error


class _JsonError(NamedTuple):
    error: Any  # a waitress.utilities.Error

    def to_response(self, ident: str | None = None) -> tuple[str, list[tuple[str, str]], bytes]:
        body = json.dumps(format_error(f"{self.error.reason}: {self.error.body}")).encode()
        headers = [("Content-Type", "application/json"), *RESPONSE_HEADERS.items()]
        return f"{self.error.code} {self.error.reason}", headers, body


class _JsonErrorTask(ErrorTask):
    def execute(self) -> None:
        self.request.error = _JsonError(self.request.error)
        super().execute()


class _RequestParser(HTTPRequestParser):
    def parse_header(self, header_plus: bytes) -> None:
        try:
            super().parse_header(header_plus)
        except ValueError as error:  # waitress would log a traceback and close the connection
            raise ParsingError("invalid request target or header value") from error


class _Channel(HTTPChannel):
    error_task_class = _JsonErrorTask
    parser_class = _RequestParser


def run_server(app: flask.Flask, listener: socket.socket) -> None:
    """Serve `app` on the bound socket `listener` until interrupted."""
    server = waitress.create_server(
        app, sockets=[listener], max_request_body_size=MAX_REQUEST_BYTES, ident="topicmill"
    )
    server.channel_class = _Channel
    server.run()
