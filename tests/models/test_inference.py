import csv
import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest

import topicmill
from tests.conftest import PLANTED_TOPICS, generate_planted_texts, run_cli, train_model, write_lines
from topicmill.analysis.evaluation.coherence import CoherenceCounter
from topicmill.analysis.evaluation.topic_scores import compute_topic_scores
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.tokens import Documents
from topicmill.kernels.text.strings import Strings
from topicmill.models.source import EncodedDocumentSource

TEXTS = [*generate_planted_texts(40, 30, seed=5), "", "unknown words", "t3w1"]


@pytest.fixture(scope="module")
def model(planted_run):
    return topicmill.load(planted_run)


@pytest.fixture(scope="module")
def wide_model(planted, tmp_path_factory):
    """With many more topics than any text touches."""
    return train_model(planted, tmp_path_factory.mktemp("wide"), topics=2000, passes=30, beta=0.01)


def compute_phi(model):
    phi = model.word_topic_counts().toarray() + model.beta
    return phi / phi.sum(axis=0)


def compute_reference_theta(model, words):
    rows, theta = compute_phi(model)[words], np.ones(model.n_topics)
    for _ in range(100):
        theta = model.alpha + theta * ((1 / (rows @ theta)) @ rows)
    return theta / theta.sum()


def compute_scores(model, directory, texts):
    return compute_topic_scores(
        EncodedDocumentSource(
            model, [write_lines(directory / "held.txt", texts)], InputSettings(), 1
        ),
        None,
    )


@pytest.mark.parametrize(("fixture_name", "tolerance"), [("model", 0.01), ("wide_model", 0.1)])
def test_transform_matches_plain_em(request, fixture_name, tolerance):
    model = request.getfixturevalue(fixture_name)
    starts, words, *_ = model.encode_texts(Strings.from_iterable(TEXTS))
    expected = [compute_reference_theta(model, doc) for doc in np.split(words, starts[1:-1])]
    theta = model.transform(TEXTS)
    assert np.abs(theta - expected).sum(axis=1).mean() < tolerance
    assert np.allclose(theta.sum(axis=1), 1, atol=1e-4)


def test_held_out_likelihood_matches_the_dense_formula(wide_model):
    documents = wide_model.encode_texts(Strings.from_iterable(TEXTS))
    held_out = np.arange(len(documents.words)) % 3 == 0
    scored = documents.filter_tokens(held_out)
    _, theta, logs, _ = wide_model.infer_topics(
        documents.filter_tokens(~held_out), None, 2, held_out=scored
    )
    docs, phi = np.split(scored.words, scored.starts[1:-1]), compute_phi(wide_model)
    expected = [np.log(phi[doc] @ row).sum() for doc, row in zip(docs, theta, strict=True)]
    assert logs == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("fixture_name", ["model", "wide_model"])
def test_two_half_weight_tokens_equal_one_token(request, fixture_name):
    model = request.getfixturevalue(fixture_name)
    starts, words, *_ = unsplit = model.encode_texts(Strings.from_iterable(TEXTS))
    halves = Documents(2 * starts, words.repeat(2), np.full(2 * len(words), 0.5, np.float32))
    actual, expected = (model.infer_topics(item, None, 1, item) for item in (halves, unsplit))
    assert np.allclose(actual.proportions, expected.proportions)
    assert np.allclose(actual.log_likelihoods, expected.log_likelihoods)


def test_a_row_depends_on_its_text_alone(model):
    together = model.transform(iter(TEXTS), threads=3)
    assert np.array_equal(together, np.vstack([model.transform([text], 1) for text in TEXTS]))
    assert model.transform([]).shape == (0, PLANTED_TOPICS)
    with pytest.raises(TypeError, match="list of texts"):
        model.transform("one text")


def test_top_topics_have_the_largest_proportions(wide_model):
    theta, (topics, proportions) = wide_model.transform(TEXTS), wide_model.top_topics(TEXTS, 7)
    assert np.array_equal(proportions, -np.sort(-theta)[:, :7])
    assert np.array_equal(np.take_along_axis(theta, topics, 1), proportions)
    assert all(len(set(row)) == 7 for row in topics)


def test_perplexity_is_best_near_the_planted_number_of_topics(planted, model, tmp_path):
    held_out = generate_planted_texts(200, 40, seed=6)
    others = [
        train_model(planted, tmp_path / str(k), topics=k, passes=50, alpha=0.1) for k in (2, 5, 100)
    ]
    best, *rest = (
        compute_scores(item, tmp_path, held_out)["perplexity"] for item in (model, *others)
    )
    assert best < min(rest) <= max(rest) < len(model.vocabulary)


def test_a_uniform_model_scores_the_size_of_the_vocabulary(model, tmp_path):
    uniform = replace(model, beta=1e9)
    assert compute_scores(uniform, tmp_path, TEXTS)["perplexity"] == pytest.approx(400, rel=1e-4)


def test_coherence_matches_its_definition_and_reports_coverage(model):
    documents, top = model.encode_texts(Strings.from_iterable(TEXTS[20:])), model.top_words(6)
    top[0, 3:] = -1
    coherence = CoherenceCounter(top, len(model.vocabulary))
    coherence.add_documents(documents)
    docs = [set(doc) for doc in np.split(documents.words, documents.starts[1:-1]) if len(doc)]

    def count_documents(*words):
        return sum(doc.issuperset(words) for doc in docs)

    def compute_pair_scores(u, v):
        pmi = (
            math.log(count_documents(u, v) * len(docs) / count_documents(u) / count_documents(v))
            if count_documents(u, v)
            else -math.inf
        )
        npmi = pmi / math.log(len(docs) / count_documents(u, v)) if count_documents(u, v) else -1
        return npmi, max(pmi, 0), math.log((count_documents(u, v) + 1) / count_documents(u))

    pairs = [list(itertools.combinations([w for w in row if count_documents(w)], 2)) for row in top]
    by_topic = [
        np.mean([compute_pair_scores(*pair) for pair in row], axis=0) for row in pairs if row
    ]
    coverage = np.mean([count_documents(w) > 0 for w in top[top >= 0]])
    assert coverage < 1
    assert list(coherence.compute_mean_scores().values()) == pytest.approx(
        [*np.mean(by_topic, 0), coverage]
    )


def test_infer_writes_a_row_for_each_document_and_keeps_ids_as_text(model, planted_run, tmp_path):
    ids = ["007", "=1+1", 'a,"b"\nc', "-5", "@x"]
    records = [json.dumps({"id": i, "text": t}) for i, t in zip(ids, TEXTS[-5:], strict=True)]
    source = write_lines(tmp_path / "new.jsonl", records)
    result = run_cli("infer", planted_run, source, "-o", tmp_path / "out.csv")
    assert "2 documents with no known word" in result.stderr
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", *(f"topic_{t}" for t in range(PLANTED_TOPICS))]
    assert [row[0] for row in rows] == ["007", "'=1+1", 'a,"b"\nc', "-5", "'@x"]
    assert np.array_equal(np.float32([row[1:] for row in rows]), model.transform(TEXTS[-5:]))


def test_a_packed_corpus_is_inferred_and_scored_like_its_text(planted, planted_run, wide_model):
    for words in ["infer", wide_model.path], ["evaluate", planted_run, "--json"]:
        outputs = [
            run_cli(*words, path).stdout for path in (planted, planted.with_name("texts.txt"))
        ]
        assert outputs[0] == outputs[1]
        assert outputs[0].startswith(("id,topic_1,share_1,", '{"perplexity"'))


def test_topics_prints_the_planted_words(planted_run):
    topics = json.loads(run_cli("topics", planted_run, "--top", 3, "--json").stdout)
    assert sorted(topic["words"][0] for topic in topics) == [f"t{t}w0" for t in range(10)]
    assert sum(topic["share"] for topic in topics) == pytest.approx(1)
    assert " ".join(topics[4]["words"]) in run_cli("topics", planted_run).stdout.splitlines()[5]
