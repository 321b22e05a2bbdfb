"""`serve`: the report's page with search, and a small JSON API. See docs/how-to/report.md."""

import hmac
import ipaddress
from collections.abc import Collection
from typing import Annotated, Any
from urllib.parse import urlsplit

import flask
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import HTTPException, Unauthorized

from topicmill.analysis.report.rendering import build_report
from topicmill.analysis.search.searcher import Searcher
from topicmill.analysis.segments import segment_texts
from topicmill.analysis.topics import describe_topics
from topicmill.common.errors import TopicmillError
from topicmill.corpus.settings import TEXT
from topicmill.kernels.text.strings import Strings
from topicmill.models.settings import SearchSettings, SegmentSettings

MAX_REQUEST_BYTES, MAX_RESULTS = 1 << 20, 1000
MAX_DOCUMENT_BYTES, MAX_DOCUMENT_CELLS = 200_000, 1 << 27  # cells are bytes times topics
MAX_FILTER_FIELDS = 100
MAX_ERROR_LENGTH = 400  # characters
RESPONSE_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",  # the page's URL contains the token
    "Cache-Control": "no-store",
}
_StringList = Annotated[tuple[str, ...], Field(max_length=MAX_RESULTS)]
_JSON_OBJECT = TypeAdapter(dict[str, Any])  # its parser limits nesting depth and number length


class _SearchRequest(SearchSettings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    q: str | _StringList = ()
    id: str | _StringList = ()
    top: int = Field(10, ge=1, le=MAX_RESULTS)
    modality: str = TEXT
    where: dict[str, str | _StringList] | None = Field(None, max_length=MAX_FILTER_FIELDS)
    since: str | None = None
    until: str | None = None
    topic: str | _StringList = ()


def _is_ip_address(host: str) -> bool:
    """Return whether `host` is an IP address, which DNS rebinding cannot impersonate."""
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def format_error(message: str) -> dict[str, str]:
    """Return an error response's body. Elide a long message's middle, which quotes the input."""
    if len(message) > MAX_ERROR_LENGTH:
        message = f"{message[: MAX_ERROR_LENGTH // 2]}…{message[-MAX_ERROR_LENGTH // 2 :]}"
    return {"error": message}


def _check_token(request: flask.Request, token: str) -> None:
    """Require `token` in the Authorization header or in the query string.

    No cookie is used: browsers send a host's cookies to all of its ports, and on a shared node
    other users listen on some of them.
    """
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    is_in_header = scheme.lower() in ("bearer", "token")
    received = credentials.strip() if is_in_header else request.args.get("token", "")
    if not hmac.compare_digest(received.encode(), token.encode()):
        raise Unauthorized(
            "missing or invalid token: open the URL that `topicmill serve` printed, including"
            " ?token=, or send the header `Authorization: Bearer TOKEN`",
            www_authenticate=WWWAuthenticate("bearer"),
        )


def _read_parameters(request: flask.Request) -> dict[str, Any]:
    """Return a POST request's JSON object, or another request's query string without the token."""
    if request.method != "POST":
        return {k: v if len(v) > 1 else v[0] for k, v in request.args.lists() if k != "token"}
    try:
        return _JSON_OBJECT.validate_json(request.get_data())
    except ValidationError as error:
        flask.abort(400, f"expected a JSON object as the body: {error.errors()[0]['msg']}")


def _segment_document(searcher: Searcher, doc_index: int) -> dict[str, Any]:
    """Return a document's text as [fragment, topic] pairs; the topic is None between tokens."""
    index, model = searcher.index, searcher.model
    max_bytes = min(MAX_DOCUMENT_BYTES, MAX_DOCUMENT_CELLS // model.n_topics)
    text = index.read_texts([doc_index], max_bytes + 4)[0]
    is_truncated, texts = len(text.encode()) > max_bytes, Strings.from_iterable([text])
    settings = SegmentSettings.from_values({"smooth_order": 0.5})
    segmentation = segment_texts(model, texts, model.encode_texts(texts), settings)
    fragments, offset = list[list[Any]](), 0
    for _, start, end, topic in segmentation.tokens.tolist():
        if start >= offset:
            fragments += [[text[offset:start], None], [text[start:end], topic]]
            offset = end
    fragments.append([text[offset:], None])
    return {
        "id": index.ids.get_string(doc_index),
        "title": index.titles.get_string(doc_index),
        "pieces": fragments,
        "cut": is_truncated,
    }


def create_app(
    searcher: Searcher, allowed_hosts: Collection[str] = (), *, token: str | None
) -> flask.Flask:
    """Create the application. Every request needs `token`, unless that is None.

    The Host header must be an IP address, localhost, or one of `allowed_hosts`.
    """
    app = flask.Flask(__name__, static_folder=None)
    report = build_report(searcher.model, searcher.index, True)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    trusted_hosts = {"localhost", *map(str.lower, allowed_hosts)}
    topics = describe_topics(searcher.model, 10)

    @app.before_request
    def check_host() -> None:
        host = urlsplit(f"//{flask.request.host}").hostname or ""
        if host not in trusted_hosts and not _is_ip_address(host):
            flask.abort(400, "this host name is not served; allow it with --allow-host")

    @app.before_request
    def authenticate_request() -> None:
        if token is not None:
            _check_token(flask.request, token)

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        response.headers.update(RESPONSE_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def handle_http_error(
        error: HTTPException,
    ) -> tuple[dict[str, Any], int, list[tuple[str, str]]]:
        headers = [header for header in error.get_headers() if header[0] != "Content-Type"]
        return format_error(error.description or error.name), error.code or 500, headers

    @app.errorhandler(TopicmillError)
    def handle_input_error(error: TopicmillError) -> tuple[dict[str, Any], int]:
        message = str(error)
        for path in searcher.index.path, searcher.model.path:
            message = message.removeprefix(f"{path}: ")
        return format_error(message), 400

    @app.get("/")
    def get_page() -> str:
        return report.html

    @app.get("/api/topics")
    def get_topics() -> list[dict[str, Any]]:
        return topics

    @app.route("/api/search", methods=["GET", "POST"])
    def search_documents() -> list[dict[str, Any]]:
        options = dict(_SearchRequest.from_values(_read_parameters(flask.request), "request"))
        queries, ids, topic_names = (options.pop(name) for name in ("q", "id", "topic"))
        return searcher.search(queries, ids=ids, topics=topic_names, **options)

    @app.get("/api/documents/<int:doc_index>")
    def get_document(doc_index: int) -> dict[str, Any]:
        if doc_index >= searcher.index.size:
            flask.abort(404, f"there are {searcher.index.size} documents, numbered from 0")
        return _segment_document(searcher, doc_index)

    return app
