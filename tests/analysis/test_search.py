"""Search, compared with reference formulas and run through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import TfidfVectorizer

import topicmill
from tests.conftest import generate_planted_texts, get_error_line, run_cli, train_model, write_lines
from topicmill import TopicmillError
from topicmill.analysis.search import ranking

TEXTS = generate_planted_texts(400, 40, seed=4)
QUERY, NO_FEEDBACK = "t1w0 t1w3 t1w3 t2w1 t2w7 t5w2", {"feedback": 0}


def get_label(text):
    return max(sorted(set(names := [word[:2] for word in text.split()])), key=names.count)


def format_records(texts, first=0):
    return [
        json.dumps(
            {
                "id": f"d{d}",
                "title": f"Title {d}",
                "text": text,
                "label": get_label(text),
                "date": f"2020-{d % 12 + 1}-15",
            }
        )
        for d, text in enumerate(texts, first)
    ]


@pytest.fixture(scope="module", params=["lda", "artm"])
def run(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    source = write_lines(
        directory / "docs.jsonl",
        [*format_records(TEXTS), '{"id": "rare", "text": "First. A zebra!"}'],
    )
    train_model(
        source,
        directory / "run",
        model=request.param,
        topics=12 if request.param == "lda" else "3,12",
        date_field="date",
    )
    return directory / "run"


def get_scores(results):
    return {result["id"]: result["score"] for result in results}


@pytest.mark.parametrize("measure", ["hellinger", "cosine", "euclidean", "manhattan", "kl"])
def test_each_measure_and_the_lexical_weight(run, measure):
    model = topicmill.load(run)
    query, thetas = model.transform([QUERY]), model.transform(TEXTS)
    topic_scores = {
        "hellinger": 1 - cdist(np.sqrt(query), np.sqrt(thetas))[0] ** 2 / 2,
        "cosine": 1 - cdist(query, thetas, "cosine")[0],
        "euclidean": 1 - cdist(query, thetas)[0] / np.sqrt(2),
        "manhattan": 1 - cdist(query, thetas, "cityblock")[0] / 2,
        "kl": np.exp(-(query * np.log((query + 1e-4) / (thetas + 1e-4))).sum(axis=1)),
    }[measure]
    words = TfidfVectorizer(sublinear_tf=True).fit([*TEXTS, "First. A zebra!"])
    lexical = (words.transform(TEXTS) @ words.transform([QUERY]).T).toarray()[:, 0]
    for weight in 0, 0.4:
        expected = (1 - weight) * topic_scores + weight * lexical
        results = topicmill.index(run).search(
            QUERY, 5, measure=measure, lexical=weight, **NO_FEEDBACK
        )
        assert [result["score"] for result in results] == pytest.approx(
            np.sort(expected)[::-1][:5], abs=3e-3
        )
        assert [result["score"] for result in results] == pytest.approx(
            [expected[result["number"]] for result in results], abs=3e-3
        )


@pytest.mark.parametrize("measure", ["hellinger", "cosine", "euclidean", "manhattan", "kl"])
def test_approximate_scores_have_high_recall(run, measure, monkeypatch):
    searcher = topicmill.index(run)
    exact = [get_scores(searcher.search(text, measure=measure)) for text in TEXTS[:20]]
    monkeypatch.setattr(ranking, "MAX_CANDIDATES", 60)
    results = [get_scores(searcher.search(text, measure=measure)) for text in TEXTS[:20]]
    assert np.mean([len(a.keys() & b.keys()) for a, b in zip(exact, results, strict=True)]) > 9.4


def test_results_include_snippets_topics_and_words(run):
    (best, *_) = results = json.loads(
        run_cli("search", run, *TEXTS[7].split(), "--top", 3, "--json").stdout
    )
    assert (len(results), best["id"], best["title"]) == (3, "d7", "Title 7")
    assert TEXTS[7].startswith(best["snippet"].rstrip("…"))
    assert best["topics"][0]["name"].startswith(get_label(TEXTS[7]))
    assert set(best["words"]) <= set(TEXTS[7].split())
    assert run_cli("search", run, "ZEBRA", "-k", 1).stdout.split()[1:] == [
        "rare",
        "…A",
        "zebra!",
        "words:",
        "zebra",
    ]
    assert "no word of the query" in get_error_line(run_cli("search", run, "unheard", ok=False))


def test_files_and_documents_as_the_query(run, tmp_path):
    searcher, path = topicmill.index(run), write_lines(tmp_path / "query.txt", TEXTS[3].split())
    by_text = get_scores(searcher.search([TEXTS[3], TEXTS[4]], 12, **NO_FEEDBACK))
    by_id = get_scores(searcher.search(ids=["d3", "d4"], **NO_FEEDBACK))
    assert by_id == pytest.approx(
        {name: x for name, x in by_text.items() if name not in ("d3", "d4")}, abs=3e-3
    )
    assert json.loads(run_cli("search", run, "--file", path, "--json").stdout) == searcher.search(
        TEXTS[3]
    )


def test_filters(run):
    flags = (
        "--where",
        "label=T1",
        "--where",
        "label=t2",
        "--since",
        "1 March 2020",
        "--until",
        "2020-04",
    )
    results = json.loads(run_cli("search", run, QUERY, "--top", 999, "--json", *flags).stdout)
    expected = {
        d for d, text in enumerate(TEXTS) if get_label(text) in ("t1", "t2") and d % 12 in (2, 3)
    }
    assert {result["number"] for result in results} == expected
    searcher, model = topicmill.index(run), topicmill.load(run)
    topic = int(model.transform(["t1w0 " * 50]).argmax())
    matches = {result["number"] for result in searcher.search(QUERY, 999, topics=[topic])}
    assert matches == set(np.flatnonzero(model.transform(TEXTS)[:, topic] >= 0.1))
    if len(model.levels) > 1:
        is_main_topic = model.levels[0].transform(["t1w0 t1w1"])[0] >= 0.1
        candidates = np.flatnonzero(
            (model.levels[0].transform(TEXTS)[:, is_main_topic] >= 0.1).any(axis=1)
        )
        assert (
            {result["number"] for result in searcher.search("t1w0 t1w1", 999, narrow=True)}
            <= set(candidates)
            != set(range(400))
        )
    for arguments, cause in [
        ({"where": {"label": "t99"}}, "no document has label = 't99'"),
        ({"where": {"colour": "red"}}, "field 'colour'; pass it to `index` with fields"),
        ({"since": "1/2/2020"}, "day or the month first"),
        ({"topics": ["12"]}, "has no topic '12'"),
        ({"ids": ["x"]}, "no document has the id 'x'"),
        ({"measure": "jaccard"}, "should be 'hellinger'"),
    ]:
        with pytest.raises(TopicmillError, match=cause):
            searcher.search(QUERY, **arguments)


def test_precision_and_recall_from_labels_and_judgements(run, tmp_path):
    texts, searcher = generate_planted_texts(20, 40, seed=5), topicmill.index(run)
    queries = write_lines(tmp_path / "queries.jsonl", format_records(texts))
    labels = np.array(list(map(get_label, TEXTS)))
    hits = np.array(
        [
            sum(labels[result["number"]] == get_label(text) for result in searcher.search(text, 5))
            for text in texts
        ]
    )
    precision = hits.mean() / 5
    recall = np.mean(hits / [np.sum(labels == get_label(text)) for text in texts])
    expected = {
        "precision": precision,
        "recall": recall,
        "f1": 2 / (1 / precision + 1 / recall),
        "k": 5,
        "queries": 20,
    }
    assert precision > 0.7
    lines = [
        f"d{q} 0 d{d} {int(document_label == get_label(text))}"
        for q, text in enumerate(texts)
        for d, document_label in enumerate(labels)
    ]
    for flags in (
        ["--search"],
        ["--judgements", write_lines(tmp_path / "qrels.txt", ["Judged in May", *lines])],
    ):
        assert json.loads(
            run_cli("evaluate", run, queries, "-k", 5, "--json", *flags).stdout
        ) == pytest.approx(expected)


def test_indexing_another_corpus_and_rebuilding_a_stale_index(tmp_path):
    source = write_lines(tmp_path / "a.jsonl", format_records(TEXTS))
    run = tmp_path / "run"
    other = tmp_path / "other.h5"
    train_model(source, run, topics=5, passes=5)
    run_cli(
        "index", run, write_lines(tmp_path / "b.jsonl", format_records([QUERY], 900)), "-o", other
    )
    assert topicmill.index(run, path=other).search("t1w0")[0]["id"] == "d900"
    assert topicmill.index(run).search(TEXTS[0])[0]["title"] == "Title 0"
    train_model(source, run, topics=6, passes=5, overwrite=True)
    source.unlink()
    assert "index of another model" in get_error_line(
        run_cli("search", run, "t1w0", "--index", other, ok=False)
    )
    process = run_cli("search", run, TEXTS[0], "--json")
    assert (
        json.loads(process.stdout)[0]["snippet"][:20],
        "files are missing" in process.stderr,
    ) == (
        TEXTS[0][:20],
        True,
    )
    shutil.copy(run / "model.h5", tmp_path)
    assert "name the documents" in run_cli("search", tmp_path / "model.h5", "t1w0", ok=False).stderr


def test_search_across_languages():
    rows = [{"text": text, "ru": text.replace("t", "т").replace("w", "с")} for text in TEXTS]
    model = topicmill.ARTM(10, model="plsa", text_modality="ru").fit(rows[20:])
    searcher = topicmill.index(model, rows[:20], only=["ru"])
    results = [searcher.search(text, 2) for text in TEXTS[:20]]
    assert (
        np.mean([d in [result["number"] for result in hits] for d, hits in enumerate(results)])
        > 0.9
    )
    assert results[0][0]["snippet"].startswith("т")


def test_lexical_search_uses_the_text_when_topics_use_another_modality():
    rows = [{"text": text, "tag": get_label(text)} for text in TEXTS]
    searcher = topicmill.index(topicmill.ARTM(5, modality="tag").fit(rows), rows, only=["tag"])
    assert searcher.search(TEXTS[7], lexical=1, feedback=0)[0]["number"] == 7


def test_tuning_for_precision(tmp_path):
    source = write_lines(tmp_path / "a.jsonl", format_records(TEXTS))
    process = run_cli(
        "tune",
        source,
        "-o",
        tmp_path / "t",
        "--objective",
        "precision",
        "--budget",
        "1s",
        "--model",
        "plsa",
    )
    header, best = (line.split() for line in process.stdout.splitlines()[:2])
    assert float(best[header.index("precision")]) > 0.6


def test_training_corpus_ids_are_independent_of_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("more").mkdir()
    write_lines(Path("more/b.txt"), TEXTS[:1])
    Path("a.csv").symlink_to(write_lines(Path("stored"), ["text,year", f"{TEXTS[1]},2020"]))
    run_cli("train", "a.csv", "more", "-o", "run", "--topics", 2, "--passes", 5)
    monkeypatch.chdir("more")
    results = topicmill.index("../run").search(TEXTS[:2])
    assert {result["id"] for result in results} == {"a.csv:1", "more/b.txt"}
    assert str(tmp_path) not in topicmill.report("../run").html
