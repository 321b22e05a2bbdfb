"""Exporting topic models to other tools' formats."""

import csv
import gzip
import json

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import topicmill
from tests.conftest import generate_planted_texts, get_error_line, run_cli, train_model, write_lines
from topicmill import TopicmillError
from topicmill.analysis.export import topics as topic_export
from topicmill.cli.main import cli
from topicmill.models import source as sources

TEXTS = [*generate_planted_texts(50, 30, seed=0), "=1+1 @cmd -2 =1+1", ""]


@pytest.fixture(scope="module", params=["lda", "plsa"])
def run(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    records = (json.dumps({"id": f"=A{d} x", "text": text}) for d, text in enumerate(TEXTS))
    train_model(
        write_lines(directory / "a.jsonl", records),
        directory / "run",
        model=request.param,
        topics=4,
        pretokenized=True,
    )
    return directory / "run"


def export_model(run, file_format, path, *flags):
    result = CliRunner().invoke(
        cli,
        ["export", str(run), "--format", file_format, "-o", str(path), *flags],
        catch_exceptions=False,
    )
    assert result.exit_code == 0, result.output
    return path


def read_matrix(path, file_format):
    """Return the row names and the matrix of an exported table."""
    if file_format == "npz":
        return [np.load(path)[name] for name in np.load(path)]
    table = (
        pl.read_csv(path, infer_schema_length=None)
        if file_format == "csv"
        else pl.read_parquet(path)
    )
    return table[:, 0], table[:, 1:].to_numpy()


@pytest.mark.parametrize("file_format", ["csv", "parquet", "npz"])
def test_phi_and_theta_in_batches(run, tmp_path, file_format, monkeypatch):
    monkeypatch.setattr(topic_export, "_MAX_BATCH_CELLS", 100)
    monkeypatch.setattr(sources, "_MAX_RESULT_CELLS", 50)
    model, prefix = topicmill.load(run), "'" * (file_format == "csv")
    counts = model.word_topic_counts().toarray() + model.beta
    words, phi = read_matrix(export_model(run, file_format, tmp_path / "phi"), file_format)
    assert list(words) == [prefix * (word[0] in "=@") + word for word in model.vocabulary]
    assert np.allclose(phi, counts / counts.sum(axis=0), atol=1e-7)
    ids, theta = read_matrix(
        export_model(run, file_format, tmp_path / "theta", "--matrix", "theta"), file_format
    )
    assert list(ids) == [f"{prefix}=A{d} x" for d in range(len(TEXTS))]
    assert np.allclose(theta, model.transform(TEXTS), atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["phi", "theta"]


def test_phi_of_many_topics_has_one_row_per_nonzero_count(planted, tmp_path):
    counts = train_model(planted, tmp_path / "run", topics=1500, passes=3).word_topic_counts()
    rows = list(
        csv.DictReader(
            export_model(tmp_path / "run", "csv", tmp_path / "a.csv").read_text().splitlines()
        )
    )
    assert [int(row["topic"]) for row in rows] == counts.indices.tolist()


def test_pyldavis_data(run, tmp_path):
    data = np.load(export_model(run, "pyldavis", tmp_path / "a.npz"))
    words = len(topicmill.load(run).vocabulary)
    shapes = {
        "vocab": (words,),
        "term_frequency": (words,),
        "topic_term_dists": (4, words),
        "doc_topic_dists": (51, 4),
        "doc_lengths": (51,),
        "sort_topics": (),
        "start_index": (),
    }
    assert (data["sort_topics"].item(), data["start_index"].item()) == (False, 0)
    assert {name: data[name].shape for name in data} == shapes
    assert np.allclose(
        [*data["topic_term_dists"].sum(axis=1), *data["doc_topic_dists"].sum(axis=1)], 1
    )
    assert data["doc_lengths"].tolist() == [len(text.split()) for text in TEXTS[:-1]]


def test_mallet_state_round_trips(run, tmp_path):
    state, model = export_model(run, "mallet-state", tmp_path / "state.gz"), topicmill.load(run)
    header, alpha, beta, *tokens = (
        line.split() for line in gzip.decompress(state.read_bytes()).decode().splitlines()
    )
    assert (" ".join(header), alpha[:2], len(alpha), beta[:2]) == (
        "#doc source pos typeindex type topic",
        ["#alpha", ":"],
        6,
        ["#beta", ":"],
    )
    type_indices = {word: n for n, word in enumerate(dict.fromkeys(" ".join(TEXTS).split()))}
    expected = [
        [str(d), f"=A{d}_x", str(i), str(type_indices[w]), w]
        for d, text in enumerate(TEXTS)
        for i, w in enumerate(text.split())
    ]
    assert [fields[:5] for fields in tokens] == expected
    imported = topicmill.load(state)
    counts = imported.word_topic_counts()[
        imported.encoders["text"].get_word_ids(model.vocabulary)
    ].toarray()
    if model.training["settings"]["model"] == "lda":
        assert np.array_equal(counts, model.word_topic_counts(averaged=False).toarray())
        assert (imported.alpha.tolist(), imported.beta) == (model.alpha.tolist(), model.beta)
    source = run.with_name("a.jsonl")
    run_cli(
        "train",
        source,
        "-o",
        tmp_path / "continued",
        "--from",
        state,
        "--pretokenized",
        "--passes",
        3,
        ranks=3,
    )
    continued_counts = topicmill.load(tmp_path / "continued").word_topic_counts().toarray()
    assert continued_counts.sum() == pytest.approx(counts.sum())
    assert (
        np.corrcoef(continued_counts.ravel(), model.word_topic_counts().toarray().ravel())[0, 1]
        > 0.8
    )


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["#alpha : 0.1 x", "#beta : 0.01"], "line 2: not MALLET's `#alpha :`"),
        (["#alpha : 0.1 0.1"], "line 3: not MALLET's `#beta :`"),
        (["#alpha : 0.1 0.1", "#beta : 0.01"], "has no tokens"),
        (
            ["#alpha : 0.1 0.1", "#beta : 0.01", "0 my file 0 0 cat 1", "0 NA 1 1 dog 2"],
            "line 5: the topic is not an integer from 0 to 1",
        ),
        (
            ["#alpha : 0.1 0.1", "#beta : 0.01", "0 NA 0 0"],
            "line 4: expected the fields of a token",
        ),
    ],
)
def test_a_corrupt_state_file_is_rejected(tmp_path, lines, cause):
    with pytest.raises(TopicmillError, match=cause):
        topicmill.load(
            write_lines(tmp_path / "state", ["#doc source pos typeindex type topic", *lines])
        )


def test_inapplicable_flags_are_rejected(run, tmp_path):
    for flags, cause in (
        (["--top", 2], "--matrix theta"),
        ([run], "documents apply only"),
        (["--qout"], "fasttext-ftz"),
    ):
        assert cause in get_error_line(
            run_cli("export", run, "--format", "csv", "-o", tmp_path / "a", *flags, ok=False)
        )
