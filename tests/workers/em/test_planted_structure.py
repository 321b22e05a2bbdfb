"""Each structural feature recovers a planted structure, and the commands report it."""

import csv
import io
import json
from collections import Counter

import numpy as np
import pytest

import topicmill
from tests.conftest import (
    generate_planted_texts,
    get_error_line,
    get_weighted_counts,
    mark_slow,
    run_cli,
    train_model,
    write_lines,
)
from topicmill.launch.storage import snapshots

RANK_COUNTS = pytest.mark.parametrize("ranks", [1, *mark_slow([3])])


def sample_words(rng, topic, count, prefix="t"):
    return [f"{prefix}{topic}w{w}" for w in rng.integers(0, 30, count)]


def match_planted_topics(model, modality="text"):
    """Return the index of each topic's planted topic, or None if it mixes several."""
    vocabulary, indices = model.encoders[modality].words, []
    for row in model.top_words(8, modality):
        names = {vocabulary[w].split("w")[0] for w in row if w >= 0}
        indices.append(int(names.pop()[1:]) if len(names) == 1 else None)
    return indices


def train_with_cli(source, run, ranks, *flags):
    run_cli("train", source, "-o", run, "--model", "plsa", "--restarts", 3, *flags, ranks=ranks)
    return topicmill.load(run)


def read_csv_output(*args):
    return list(csv.DictReader(io.StringIO(run_cli(*args).stdout)))


def write_records(path, records):
    return write_lines(path, map(json.dumps, records))


@RANK_COUNTS
def test_a_hierarchy_recovers_a_child_with_two_parents(tmp_path, ranks):
    rng, children = np.random.default_rng(0), [[0, 1, 4], [2, 3, 4]]
    texts = []
    for d in range(401):
        topic_counts = zip(
            children[d % 2], rng.multinomial(90, rng.dirichlet([1.5] * 3)), strict=True
        )
        texts.append(" ".join(w for t, n in topic_counts for w in sample_words(rng, t, n)))
    source, run = write_lines(tmp_path / "texts.txt", texts), tmp_path / "run"
    model = train_with_cli(source, run, ranks, "--topics", "2,5", "--pretokenized", "--passes", 60)
    planted = np.array(match_planted_topics(model))
    assert (
        sorted(sorted(planted[row > 0.1 * model.links.sum(axis=0)]) for row in model.links)
        == children
    )
    assert np.count_nonzero(model.links) == 6
    assert model.word_topic_counts().sum() == pytest.approx(401 * 90, rel=0.01)

    tree = run_cli("topics", run).stdout.splitlines()[1:]
    assert Counter(line.split(".")[0] for line in tree) == {"1": 2, "    2": 5}
    assert ["t4w" in line for line in tree if "also under" in line] == [True]
    rows = read_csv_output("infer", run, write_lines(tmp_path / "new.txt", texts[:41]))
    assert (len(rows), len(rows[0])) == (41, 1 + 2 + 5)
    for number, level in enumerate(model.levels, 1):
        proportions = [
            [float(row[f"level_{number}_topic_{t}"]) for t in range(level.n_topics)] for row in rows
        ]
        assert np.allclose(proportions, level.transform(texts[:41]), atol=1e-6)
    assert list(read_csv_output("infer", run, source, "--level", 1)[0]) == [
        "id",
        "topic_0",
        "topic_1",
    ]
    assert "has no level 3" in get_error_line(run_cli("infer", run, source, "--level", 3, ok=False))


def test_a_hierarchy_resumes_in_any_level(planted, tmp_path):
    settings = {"topics": "3,6,12", "passes": 4, "threads": 2, "snapshot_every": 0}
    expected = get_weighted_counts(train_model(planted, tmp_path, **settings))
    (tmp_path / "model.h5").unlink()
    snapshots.remove_old_snapshots(tmp_path / "snapshots")
    (tmp_path / "levels/2/model.h5").unlink()
    (
        snapshots.list_snapshots(tmp_path / "levels/2/snapshots")[0] / snapshots.MANIFEST_NAME
    ).unlink()
    assert np.array_equal(
        expected, get_weighted_counts(train_model(planted, tmp_path, resume=True, threads=2))
    )
    assert len(train_model(planted, tmp_path, overwrite=True, topics="2,4", passes=2).levels) == 2


@RANK_COUNTS
def test_word_pairs_recover_topics_that_occur_in_every_document(tmp_path, ranks):
    rng = np.random.default_rng(0)
    texts = [
        " ".join(w for t in rng.permutation(4) for w in sample_words(rng, t, 40)) for _ in range(60)
    ]
    source, run = write_lines(tmp_path / "texts.txt", texts), tmp_path / "run"
    model = train_with_cli(source, run, ranks, "--topics", 4, "--pairs", 1, "--pretokenized")
    assert set(match_planted_topics(model)) == {0, 1, 2, 3}
    neighbors = json.loads(run_cli("similar", run, "t2w0", "--json").stdout)
    assert {item["word"][:2] for item in neighbors} == {"t2"}
    ratings = write_lines(
        tmp_path / "rated.txt", ["t0w0 t0w1 9", "t0w0 t1w1 1", "t1w0 t1w1 8", "t3w0 t2w1 1"]
    )
    assert (
        json.loads(run_cli("evaluate", run, ratings, "--words", "--json").stdout)[str(ratings)][
            "score"
        ]
        > 0.75
    )


def generate_passages(rng, topics):
    """A third of the tokens are common to all topics; only their neighbors identify their topic."""
    sentences = [
        [rng.permutation(sample_words(rng, t, 6) + sample_words(rng, 9, 3)) for _ in range(6)]
        for t in topics
    ]
    return ["".join(f"«{' '.join(tokens)}». " for tokens in passage) for passage in sentences]


@RANK_COUNTS
@pytest.mark.parametrize("flags", [("--smooth-order", 0.8, "--order-window", 10), ("--sentences",)])
def test_segments_and_their_offsets(tmp_path, ranks, flags):
    rng = np.random.default_rng(0)
    texts = ["".join(generate_passages(rng, rng.permutation(4)[:2])) for _ in range(100)]
    source, run = write_lines(tmp_path / "texts.txt", texts), tmp_path / "run"
    planted = np.array(
        match_planted_topics(
            train_with_cli(source, run, ranks, "--topics", 4, "--max-df", 1, *flags)
        )
    )
    parts = generate_passages(rng, [2, 0, 3])
    text = "🙂 Ünknown, " + "".join(parts).upper()
    new_path = write_records(
        tmp_path / "new.jsonl", [{"text": ""}, {"id": "x", "text": text}, {"text": "nothing"}]
    )
    empty, actual, unknown = map(json.loads, run_cli("segment", run, new_path).stdout.splitlines())
    assert empty["segments"] == unknown["segments"] == unknown["tokens"] == []
    cuts = (11 + np.cumsum(list(map(len, parts)))).tolist()
    spans = [(s["start"], s["end"], planted[s["topic"]]) for s in actual["segments"]]
    assert spans == list(zip([0, *cuts], cuts, [2, 0, 3], strict=False))
    tokens = [text[start:end].lower() for start, end, _ in actual["tokens"]]
    assert tokens == "".join(parts).translate(str.maketrans("«».", "   ")).split()
    assert np.mean(planted[[t for *_, t in actual["tokens"]]] == np.repeat([2, 0, 3], 54)) > 0.93


@RANK_COUNTS
def test_transactions_link_sellers_to_products(tmp_path, ranks):
    """Every buyer buys from all categories, so only transactions link sellers to products."""
    rng, lines = np.random.default_rng(0), ["buyer,product,seller"]
    for category in rng.integers(0, 3, 6000):
        buyer = rng.integers(20)
        (product,), (seller,) = sample_words(rng, category, 1), sample_words(rng, category, 1, "s")
        lines.append(f"b{buyer},{product},{seller}")
    flags = "--topics", 3, "--transaction", "product,seller", "--id-field", "buyer", "--passes", 80
    model = train_with_cli(
        log := write_lines(tmp_path / "log.csv", lines), tmp_path / "run", ranks, *flags
    )
    assert match_planted_topics(model) == match_planted_topics(model, "seller")
    assert set(match_planted_topics(model)) == {0, 1, 2}
    assert len(read_csv_output("infer", tmp_path / "run", log)) == 20


def test_predict_infers_a_modality_from_the_others(records, tmp_path):
    train_model(
        records, tmp_path, model="plsa", topics=12, modality=["tags=10", "year"], restarts=2
    )
    mislabeled = write_records(
        tmp_path / "new.jsonl", [{"text": "t3w0 t3w1 t3w2", "tags": ["t5"] * 9}]
    )
    (row,) = read_csv_output("predict", tmp_path, mislabeled, "--modality", "Tags", "-k", 99)
    assert row["label_1"] == "t3"
    assert sum(float(row[f"probability_{k + 1}"]) for k in range(10)) == pytest.approx(1, abs=1e-4)
    assert read_csv_output("predict", tmp_path, mislabeled, "--modality", "text")[0][
        "label_1"
    ].startswith("t5w")
    scores = json.loads(
        run_cli("evaluate", tmp_path, records, "--modality", "tags", "--json").stdout
    )
    assert scores["precision"] > 0.9
    assert "name one of ['tags', 'year']" in get_error_line(
        run_cli("predict", tmp_path, mislabeled, ok=False)
    )
    assert "no modality 'tag'" in get_error_line(
        run_cli("predict", tmp_path, mislabeled, "--modality", "tag", ok=False)
    )


@RANK_COUNTS
def test_a_multilingual_model_matches_translations(tmp_path, ranks):
    texts = generate_planted_texts(230, 80, seed=3, alpha=0.3)
    russian = [
        "И " + text.replace("t", "Тема").replace("w", "слово") + " и не на это." * 9
        for text in texts
    ]
    rows = [{"text": a, "ru": b} for a, b in zip(texts, russian, strict=True)]
    source = write_records(
        tmp_path / "both.jsonl", [*rows[:200], {"text": texts[0]}, {"ru": russian[0]}]
    )
    model = train_with_cli(source, tmp_path / "run", ranks, "--topics", 10, "--text-modality", "ru")
    assert all(word.startswith("тема") for word in model.encoders["ru"].words)
    english_proportions = model.transform(texts[200:])
    russian_proportions = model.transform(russian[200:], modality="ru")
    assert (
        np.mean(
            (np.sqrt(english_proportions) @ np.sqrt(russian_proportions).T).argmax(axis=1)
            == np.arange(30)
        )
        > 0.9
    )
    for records, flags in (
        (rows[200:], ["--only", "ru"]),
        ([{"ru": text} for text in russian[200:]], []),
    ):
        actual = read_csv_output(
            "infer", tmp_path / "run", write_records(tmp_path / "new.jsonl", records), *flags
        )
        assert np.allclose(
            [list(map(float, list(row.values())[1:])) for row in actual],
            russian_proportions,
            atol=1e-6,
        )


@pytest.mark.parametrize("model_name", ["lda", "plsa"])
def test_trends_report_topic_proportions_by_period(tmp_path, model_name):
    rng, records = np.random.default_rng(0), [{"text": "t0w0"}]
    for month in range(1, 10):
        for day in range(10, 30):
            topic = int(day - 10 < 2 * month)
            records.append(
                {"text": " ".join(sample_words(rng, topic, 30)), "when": f"{day}/{month}/2020"}
            )
    source, run = write_records(tmp_path / "news.jsonl", records), tmp_path / "run"
    increasing_topic = match_planted_topics(
        train_model(source, run, model=model_name, topics=2, date_field="when", max_df=1)
    ).index(1)
    rows = read_csv_output("trends", run)
    assert [(row["period"], row["documents"]) for row in rows] == [
        (f"2020-0{m}", "20") for m in range(1, 10)
    ]
    assert np.allclose(
        [float(row[f"topic_{increasing_topic}"]) for row in rows], np.arange(1, 10) / 10, atol=0.02
    )
    assert read_csv_output("trends", run, source) == rows
    assert len(read_csv_output("trends", run, "--by", "day")) == 180
