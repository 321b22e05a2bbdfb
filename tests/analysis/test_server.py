"""The server's token and request validation, without a socket or a browser."""

import json
import re

import pytest
from click.testing import CliRunner

import topicmill
from tests.conftest import train_model
from topicmill.analysis.report import wsgi_server
from topicmill.analysis.report.server import MAX_ERROR_LENGTH, create_app
from topicmill.cli.serve_command import serve
from topicmill.common.errors import TopicmillError

TOKEN = "0123456789abcdef"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def run(records, tmp_path_factory):
    run = tmp_path_factory.mktemp("server")
    train_model(records, run, topics=4, passes=3, date_field="year", label_field="tags")
    return run


@pytest.fixture(scope="module")
def client(run):
    return create_app(topicmill.index(run), token=TOKEN).test_client()


def test_every_route_requires_the_token(client):
    rules = client.application.url_map.iter_rules()
    for path in (re.sub("<.*>", "0", rule.rule) for rule in rules):
        for method in "GET", "POST", "OPTIONS":
            for headers in (
                {},
                {"Authorization": f"Bearer {TOKEN[:-1]}"},
                {"Authorization": "Bearer "},
                {"Cookie": f"token={TOKEN}"},
            ):
                response = client.open(path, method=method, headers=headers)
                assert (response.status_code, list(response.json)) == (401, ["error"])
                assert response.headers["WWW-Authenticate"].startswith("Bearer")
        assert client.get(f"{path}?token=é").status_code == 401
        for response in (
            client.get(f"{path}?q=t0w0&token={TOKEN}"),
            client.get(f"{path}?q=t0w0", headers=AUTHORIZATION),
            client.get(f"{path}?q=t0w0", headers={"Authorization": f"token {TOKEN}"}),
        ):
            assert response.status_code == 200
            assert "Set-Cookie" not in response.headers
            assert response.headers["Referrer-Policy"] == "no-referrer"
            assert TOKEN not in response.text


def start_server(monkeypatch, run, fixed_token, *flags):
    """Run `serve` up to its request loop, and return the printed URL's query and a client."""
    clients = []

    def capture_app(app, listener):
        listener.close()
        clients.append(app.test_client())

    monkeypatch.setattr(wsgi_server, "run_server", capture_app)
    arguments, environment = [str(run), "--port", "0", *flags], {"TOPICMILL_TOKEN": fixed_token}
    result = CliRunner().invoke(serve, arguments, env=environment, catch_exceptions=False)
    return re.search(r"Serving on http://127.0.0.1:\d+/(\S*)", result.stderr)[1], clients[0]


def test_the_default_token_is_random(monkeypatch, run):
    (query, client), (other_query, _) = (start_server(monkeypatch, run, t) for t in (None, ""))
    assert re.fullmatch(r"(\?token=[0-9a-f]{48}){2}", query + other_query)
    assert [client.get(f"/{q}").status_code for q in (query, other_query, "")] == [200, 401, 401]


def test_a_fixed_token_is_validated_and_not_printed(monkeypatch, run):
    query, client = start_server(monkeypatch, run, TOKEN)
    assert TOKEN not in query
    assert [client.get("/", headers=h).status_code for h in (AUTHORIZATION, {})] == [200, 401]
    for invalid_token in "short", f"{TOKEN}&":
        with pytest.raises(TopicmillError, match="TOPICMILL_TOKEN must have 16"):
            start_server(monkeypatch, run, invalid_token)


def test_the_token_can_be_disabled(monkeypatch, run):
    query, client = start_server(monkeypatch, run, TOKEN, "--no-token")
    assert (query, client.get("/api/topics").status_code) == ("", 200)


INVALID_PARAMETERS = [
    {"since": "1" * 900_000},
    {"until": "a " * 400_000},
    {"since": "1e999"},
    {"topic": "9" * 5000},
    {"topic": "9" * 5000 + ".1"},
    {"topic": ["0"] * 999 + ["x" * 900_000]},
    {"where": {"tags": ["t0"] * 999 + ["x" * 900_000]}},
    {"where": {"tags": ["t0"] * 1001}},
    {"where": {"tags" + " " * count: "t0" for count in range(101)}},
    {"where": {"tags": None}},
    {"top": 1001},
    {"top": "9" * 5000},
    {"level": 10**30},
    {"lexical": float("nan")},
    {"modality": "x" * 900_000},
    {"id": "\ud83d"},
    {"x" * 900_000: 1},
]
INVALID_BODIES = [
    *(json.dumps({"q": "t0w0"} | parameters) for parameters in INVALID_PARAMETERS),
    "[" * 100_000,
    '{"q":' * 100_000,
    '{"q": "t0w0", "top": ' + "9" * 900_000 + "}",
    b'{"q": "\xff"}',
    "",
    "null",
]


@pytest.mark.parametrize("body", INVALID_BODIES, ids=range(len(INVALID_BODIES)))
def test_an_invalid_body_returns_a_short_json_error(client, body):
    response = client.post("/api/search", data=body, headers=AUTHORIZATION)
    assert (response.status_code, list(response.json)) == (400, ["error"])
    assert len(response.json["error"]) <= MAX_ERROR_LENGTH + 1


def test_an_invalid_url_returns_a_json_error(client):
    for url, expected_status in [
        ("/api/documents/" + "9" * 5000, 404),
        ("/api/documents/" + "9" * 30, 404),
        ("/api/documents/-1", 404),
        ("/api/search?q=%ff%00", 400),
        ("/api/search?q=t0w0&since=2005&since=2006", 400),
        ("/api/search?q=t0w0&topic=" + "9" * 5000, 400),
    ]:
        response = client.get(url, headers=AUTHORIZATION)
        assert (response.status_code, list(response.json)) == (expected_status, ["error"])


def test_python_search_has_the_same_bounds(run):
    for arguments in {"top": 10**13}, {"since": "1" * 101}, {"topics": "9" * 5000}:
        with pytest.raises(TopicmillError, match=r"at most|has no topic"):
            topicmill.index(run).search("t0w0", **arguments)
