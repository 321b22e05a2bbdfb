"""The report and the served page, in Chromium."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_info, threadpool_limits

import topicmill
from tests.analysis.chromium import launch_browser
from tests.conftest import build_command, run_cli, train_model, write_lines
from topicmill.analysis.report.topic_map import compute_topic_coordinates

MARKUP = '</script><img src="x" onerror="document.title=1"><b>bold</b> {{7*7}} <!--'
SUBJECTS = [
    "river boat water fish bridge harbour",
    "река лодка вода рыба мост гавань",
    "经济 市场 银行 贸易 价格 公司",
    "planet orbit rocket comet launch moon",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng, directory, lines = np.random.default_rng(0), tmp_path_factory.mktemp("pages"), []
    for d in range(240):
        words = SUBJECTS[subject := d % 4].split()
        sentences = rng.choice(words, (3, 8), p=[0.3, 0.2, 0.2, 0.1, 0.1, 0.1])
        separator = "" if subject == 2 else " "  # Chinese is written without spaces
        text = " ".join(separator.join(sentence) + "." for sentence in sentences)
        record = {
            "id": f"{d}{MARKUP}",
            "title": f"🙂 {MARKUP}",
            "text": f"🙂 {MARKUP * (subject == 3)} {text}",
        }
        record |= {"tag": f"{subject}{MARKUP}", "date": 2000 + d % (3 + subject)}
        lines.append(json.dumps(record))
    run = directory / "<i>run"
    options = {"modality": ["tag"], "date_field": "date", "language": "zh", "restarts": 3}
    source = write_lines(directory / "docs.jsonl", lines)
    train_model(source, run, model="plsa", topics="4,7", **options)
    return run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


@contextlib.contextmanager
def open_page(browser, page_url, width=1280):
    """Open a page, and assert no errors, no external requests and no elements from MARKUP."""
    page, errors, requests = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(page_url)
    yield page
    assert page.locator("img, i, b b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    base_url = page_url.partition("?")[0]
    assert (errors, [url for url in requests if not url.startswith(base_url)]) == ([], [])
    page.close()


@pytest.mark.parametrize("width", [1280, 360])
def test_report_renders_every_view(run, browser, tmp_path, width):
    run_cli("report", run, "-o", tmp_path / "report.html")
    with open_page(browser, (tmp_path / "report.html").as_uri(), width) as page:
        assert page.title() == "<i>run · topicmill"
        assert page.locator("#map circle").count() == page.locator("#list li").count() == 7
        for word in "лодка", "市场", "rocket":
            page.fill("#filter", word.upper())
            page.locator("#list button").first.click()
            expect(page.locator("#topic .words")).to_contain_text(word)
        for selector in ".excerpt b", ".excerpt p", ".chip":
            expect(page.locator(f"#topic {selector}").first).to_contain_text(MARKUP[:45])
        assert page.locator("#topic blockquote").count() >= 2
        assert page.locator("#topic polyline").count() == 1
        page.fill("#filter", "")
        page.select_option("#order", "flags")
        expect(page.locator("#list li").first).to_contain_text("duplicate")
        for tab, selector, min_count in (
            ("Trends", "polyline", 7),
            ("Training", "svg", 5),
            ("Hierarchy", ".row", 11),
        ):
            page.get_by_role("button", name=tab, exact=True).click()
            expect(page.locator(f"#{tab.lower()} {selector}").nth(min_count - 1)).to_be_attached()
        page.locator("#hierarchy .row").first.click()
        expect(page.locator("#topic")).to_contain_text("Subtopics")
        assert page.locator("#map circle").count() == 4


def test_relevance_slider_reorders_words(browser, tmp_path):
    texts = [f"common common common common {word} {word}" for word in ["alpha", "beta"] * 20]
    model = topicmill.ARTM(2, model="plsa", pretokenized=True).fit(texts)
    lines = ["<meta charset=utf-8>", topicmill.report(model)._repr_html_()]
    notebook = write_lines(tmp_path / "notebook.html", lines)
    with open_page(browser, notebook.as_uri()) as page:
        frame = page.frame_locator("iframe")
        for value, expected_word in ("1", "common"), ("0", re.compile("alpha|beta")):
            frame.locator("#relevance").fill(value)
            expect(frame.locator(".words span").first).to_have_text(expected_word)


@pytest.mark.parametrize("topics", [1, 40])
def test_report_of_a_model_without_a_corpus(planted, browser, tmp_path, topics):
    model = train_model(planted, tmp_path / "run", topics=topics, passes=5)
    shutil.copy(model.path, tmp_path / "copy.h5")
    assert "no documents are shown" in run_cli("report", tmp_path / "copy.h5").stderr
    with open_page(browser, (tmp_path / "report.html").as_uri()) as page:
        assert page.locator("#map circle").count() == topics


def test_notebook_table_escapes_markup():
    markup = topicmill.LDA(1, passes=1).fit([[MARKUP]]).model_._repr_html_()
    assert "&lt;img" in markup
    assert "<img" not in markup


@pytest.fixture(scope="module")
def server_url(run):
    """The printed URL, with its token."""
    command = build_command("serve", run, "--port", 0, "--allow-host", "topics.example")
    environment = os.environ | {"TOPICMILL_TOKEN": ""}
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, stdin=subprocess.DEVNULL, env=environment
    ) as server:
        try:
            yield next(line.split()[2] for line in server.stderr if line.startswith("Serving on"))
        finally:
            server.kill()
        assert "Traceback" not in server.stderr.read()


@pytest.mark.parametrize("width", [1280, 360])
def test_search_and_document_view(browser, server_url, width):
    with open_page(browser, server_url, width) as page:
        page.reload()
        page.get_by_role("button", name="Search", exact=True).click()
        for query, word in ("рыба и мост", "река"), ("银行市场", "经济"), ("rocket", "planet"):
            page.fill("#query", query)
            page.press("#query", "Enter")
            expect(page.locator("#results li").first).to_contain_text(word)
            page.locator("#results .link").first.click()
            expect(page.locator("#document mark", has_text=word).first).to_have_text(word)
        expect(page.locator("#document p")).to_contain_text(f"🙂 {MARKUP} ")
        with page.expect_response("**/api/search"):
            page.get_by_role("button", name="Find similar documents").click()
        expect(page.locator("#results li")).to_have_count(20)
        assert page.context.cookies() == []  # they would be sent to every port of the host


def test_a_browser_without_the_token_gets_no_content(browser, server_url):
    with contextlib.closing(browser.new_page()) as page:
        assert page.goto(server_url).status == 200
        response = page.goto(server_url.partition("?")[0])
        assert (response.status, list(response.json())) == (401, ["error"])


@pytest.mark.parametrize(
    ("request_head", "expected_status"),
    [
        (b"not a request line", 400),
        (b"GET /?\xff=\xfe HTTP/1.1\r\nHost: localhost", 400),
        (b"GET http://[/ HTTP/1.1\r\nHost: localhost", 400),
        (b"GET / HTTP/1.1\r\nHost: [", 400),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nno colon", 400),
        (b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: -1", 400),
        (b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: " + b"9" * 5000, 400),
        (b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2000000", 413),
        (b"POST / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nxyz", 400),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer \xff", 401),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_malformed_http_gets_a_json_error(server_url, request_head, expected_status):
    with socket.create_connection(("127.0.0.1", urlsplit(server_url).port), 30) as connection:
        connection.sendall(request_head + b"\r\n\r\n")
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            assert response.status == expected_status
            assert response.headers["Content-Type"] == "application/json"
            assert list(json.load(response)) == ["error"]


def send_request(server_url, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(server_url).netloc, timeout=30)
    token = server_url.partition("?token=")[2]
    defaults = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
    connection.request("POST" if body else "GET", path, body, defaults | headers)
    with contextlib.closing(connection):
        return (response := connection.getresponse()).status, response.read()


def test_api_responses_and_request_validation(run, server_url):
    assert server_url.startswith("http://127.0.0.1:")
    expected = topicmill.index(run).search("boat", 3, lexical=0.2)
    assert (
        json.loads(send_request(server_url, "/api/search?q=boat&top=3&lexical=0.2")[1]) == expected
    )
    body = json.dumps({"q": "boat", "top": 3, "lexical": 0.2})
    assert json.loads(send_request(server_url, "/api/search", body)[1]) == expected
    assert (
        len(json.loads(send_request(server_url, "/api/topics", Host="Topics.example:80")[1])) == 11
    )
    assert send_request(server_url, "/api/topics", Host="other.example")[0] == 400
    assert send_request(server_url, "/api/search", "{}", **{"Content-Length": str(2**21)})[0] == 413
    for path in "/model.h5", "/static/report.css", "/../settings.toml", "/api/documents/240":
        assert send_request(server_url, path)[0] == 404
    for body in (
        '{"q": "boat", "top": 0}',
        '{"q": {}}',
        "[]",
        "{",
        '{"q": "unheard"}',
        '{"id": "none"}',
        '{"query": "x"}',
    ):
        status, content = send_request(server_url, "/api/search", body)
        assert (status, list(json.loads(content))) == (400, ["error"])
        assert str(run) not in content.decode()


def test_the_topic_map_uses_one_thread(monkeypatch):
    thread_counts = set()

    def record_thread_counts(tsne, distances):
        thread_counts.update(pool["num_threads"] for pool in threadpool_info())
        return tsne.init

    monkeypatch.setattr(TSNE, "fit_transform", record_thread_counts)
    with threadpool_limits(2):
        compute_topic_coordinates(np.eye(40))
    assert thread_counts == {1}
