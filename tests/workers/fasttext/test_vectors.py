"""Training and inference of word embeddings and classifiers."""

import csv
import io
import json
import signal

import numpy as np
import pytest

import topicmill
from tests.conftest import (
    generate_planted_texts,
    get_error_line,
    pack_texts,
    read_metrics,
    run_cli,
    start_training_job,
    train_model,
    write_lines,
)
from topicmill import TopicmillError
from topicmill.workers.fasttext.trainers import EmbeddingTrainer

SMALL_SETTINGS = {"dim": 20, "bucket": 5000, "t": 0, "maxn": 0}


def measure_purity(model):
    """Return the fraction of words whose nearest neighbour has the same planted topic."""
    return np.mean([model.similar(word, top=1)[0][0][:2] == word[:2] for word in model.vocabulary])


def generate_labelled_lines(document_count, seed, min_proportion=0.0):
    """Label each text with its largest topic, or with all topics of at least `min_proportion`."""
    lines = []
    for text in generate_planted_texts(document_count, 30, seed):
        proportions = np.bincount([int(word[1]) for word in text.split()]) / len(text.split())
        topics = (
            np.flatnonzero(proportions >= min_proportion)
            if min_proportion
            else [proportions.argmax()]
        )
        lines.append(" ".join([*(f"__label__{topic}" for topic in topics), text]))
    return lines


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labelled")
    return [
        write_lines(directory / f"{n}.txt", generate_labelled_lines(size, n))
        for n, size in enumerate([3000, 500])
    ]


@pytest.fixture(scope="module")
def classifier(files, tmp_path_factory):
    train_model(files[0], run := tmp_path_factory.mktemp("classifier"), model="classifier")
    return run


@pytest.fixture(scope="module")
def embeddings(planted, tmp_path_factory):
    train_model(
        planted, run := tmp_path_factory.mktemp("embeddings"), model="skipgram", dim=20, t=0
    )
    return run


def measure_accuracy(model, path):
    lines = path.read_text().splitlines()
    return np.mean(model.predict(lines)[0][:, 0] == [line[9] for line in lines])


@pytest.mark.parametrize("loss", ["ns", "hs"])
@pytest.mark.parametrize("model_name", ["skipgram", "cbow"])
def test_embeddings_recover_planted_topics(planted, tmp_path, model_name, loss):
    model = train_model(planted, tmp_path, model=model_name, loss=loss, threads=2, **SMALL_SETTINGS)
    assert measure_purity(model) > 0.95
    assert not model.word_vectors(["t3w99"]).any()
    with pytest.raises(TopicmillError, match="has no vector for 't3w99'"):
        model.similar("t3w99")


def test_subwords_give_unseen_words_vectors_and_unused_buckets_no_rows(embeddings):
    model = topicmill.load(embeddings)
    assert {word[:2] for word, _ in model.similar("t3w99")} == {"t3"}
    assert len(model.inputs) < 5000 < model.recipe.bucket


@pytest.mark.parametrize(
    "settings",
    [{}, {"loss": "hs"}, {"loss": "ova"}, {"loss": "ns"}, {"dim": 5}, {"lr": 0.5, "threads": 2}],
    ids=str,
)
def test_classifiers_learn(files, tmp_path, settings):
    assert (
        measure_accuracy(train_model(files[0], tmp_path, model="classifier", **settings), files[1])
        > 0.85
    )


def test_word_ngrams_distinguish_word_order(tmp_path):
    source = write_lines(tmp_path / "a.txt", ["__label__x a b", "__label__y b a"] * 20)
    model = train_model(source, tmp_path / "run", model="classifier")
    labels, probabilities = model.predict(["a b", "b a"])
    assert labels.tolist() == [["x"], ["y"]]
    assert probabilities.min() > 0.9


def test_multilabel_classification(tmp_path):
    source, test = (
        write_lines(tmp_path / f"{n}", generate_labelled_lines(2000, n, 0.2)) for n in range(2)
    )
    assert train_model(source, tmp_path / "run", model="classifier").recipe.loss == "ova"
    result = run_cli("evaluate", tmp_path / "run", test, "--threshold", 0.5, "--json")
    assert json.loads(result.stdout)["f1"] > 0.85


def test_pretrained_vectors_generalize_to_unseen_words(embeddings, tmp_path):
    source = write_lines(tmp_path / "a.txt", [f"__label__{t} t{t}w0 t{t}w1" for t in range(10)] * 5)
    model = train_model(
        source, tmp_path / "run", model="classifier", pretrained_vectors=str(embeddings)
    )
    assert model.predict([f"t{t}w7" for t in range(10)])[0][:, 0].tolist() == list("0123456789")
    with pytest.raises(TopicmillError, match="has 20"):
        train_model(
            source, tmp_path / "b", model="classifier", pretrained_vectors=str(embeddings), dim=9
        )


@pytest.mark.parametrize(
    "change",
    [
        {"ws": 2},
        {"neg": 2},
        {"t": 1e-3},
        {"lr": 0.01},
        {"min_count": 40},
        {"minn": 4},
        {"maxn": 4},
        {"bucket": 50},
        {"seed": 1},
    ],
    ids=str,
)
def test_each_setting_has_an_effect(planted, embeddings, tmp_path, change):
    model = train_model(planted, tmp_path, **{"model": "skipgram", "dim": 20, "t": 0} | change)
    baseline = topicmill.load(embeddings)
    assert not np.allclose(model.word_vectors(["t0w0"]), baseline.word_vectors(["t0w0"]), atol=1e-3)


@pytest.mark.slow
def test_four_workers_and_two_servers_match_one_process(planted, files, classifier, tmp_path):
    flags = "--servers", 2, "--overwrite", "-o", tmp_path
    run_cli("train", files[0], "--model", "classifier", *flags, ranks=6)
    single_process_accuracy = measure_accuracy(topicmill.load(classifier), files[1])
    assert measure_accuracy(topicmill.load(tmp_path), files[1]) > single_process_accuracy - 0.02
    model_flags = "-dim", 20, "-t", 0, "-maxn", 0, "-minCount", 1, "-epoch", 5, "-thread", 2
    run_cli("train", planted, "--model", "cbow", *model_flags, *flags, ranks=4)
    assert measure_purity(topicmill.load(tmp_path)) > 0.95


@pytest.mark.parametrize(("ranks", "stop_signal"), [(1, signal.SIGTERM), (3, signal.SIGKILL)])
@pytest.mark.slow
def test_a_stopped_run_resumes_on_other_ranks(tmp_path, ranks, stop_signal):
    corpus, run = pack_texts(tmp_path, generate_planted_texts(200, 100, 0)), tmp_path / "run"
    flags = "--model", "skipgram", "--dim", 16, "--t", 0, "--passes", 120, "--snapshot-every", 0
    with start_training_job(corpus, run, *flags, ranks=ranks) as job:
        if stop_signal == signal.SIGTERM:
            job.send_signal(stop_signal)
            job.wait(60)
    result = run_cli("train", corpus, "-o", run, "--resume", ranks=4 - ranks)
    assert "Resuming after pass" in result.stderr
    assert [line["pass"] for line in read_metrics(run)] == list(range(1, 121))
    assert [line["lr"] for line in read_metrics(run)] == pytest.approx(
        np.linspace(0.05, 0, 121)[1:]
    )
    assert max(line["loss"] for line in read_metrics(run)[1:]) < read_metrics(run)[0]["loss"]
    assert measure_purity(topicmill.load(run)) > 0.95


def test_divergence_keeps_the_last_valid_snapshot(tmp_path, monkeypatch):
    corpus, run = pack_texts(tmp_path, generate_planted_texts(200, 100, 0)), tmp_path / "run"
    settings = SMALL_SETTINGS | {
        "model": "skipgram",
        "passes": 10,
        "snapshot_every": 0,
        "threads": 1,
    }
    train_batch = EmbeddingTrainer.train_batch

    def diverge_from_pass_4(trainer, layer, batch, rates):
        return train_batch(trainer, layer, batch, (1e3, 1e3) if 0 < rates[0] <= 0.036 else rates)

    with monkeypatch.context() as patch:
        patch.setattr(EmbeddingTrainer, "train_batch", diverge_from_pass_4)
        with pytest.raises(TopicmillError, match="diverged by pass 4"):
            train_model(corpus, run, **settings)
    resumed = train_model(corpus, run, resume=True, threads=1)
    uninterrupted = train_model(corpus, tmp_path, **settings)
    assert np.array_equal(resumed.inputs, uninterrupted.inputs)


@pytest.mark.parametrize(
    ("lines", "settings", "message"),
    [
        (["a b", "c d"], {}, "no document has a label"),
        (["__label__x a", "__label__x b"], {}, "there is only 'x'"),
        (["__label__x a", "__label__y b"], {"min_count_label": 2}, "leaves 0"),
        (["__label__x a", "__label__y b"], {"neg": 3}, "--neg needs --loss ns"),
        (["__label__x a", "__label__y b"], {"ws": 3}, "--ws does not apply"),
        (generate_labelled_lines(500, 0), {"lr": 1e4}, "diverged"),
        (
            generate_labelled_lines(500, 0),
            {"model": "skipgram", "lr": 50, "t": 0},
            "a lower --lr than 50",
        ),
        (["a b c"], {"model": "cbow"}, "lower --min-count"),
        (["a b c"], {"model": "cbow", "loss": "ova"}, "is for classifiers"),
    ],
)
def test_invalid_training_input_is_rejected(tmp_path, lines, settings, message):
    source, defaults = write_lines(tmp_path / "a.txt", lines), {"model": "classifier"}
    with pytest.raises(TopicmillError, match=message):
        train_model(source, tmp_path / "run", pretokenized=True, **defaults | settings)
    assert not (tmp_path / "run" / "model.h5").exists()


def test_labels_from_a_column_and_per_label_scores(tmp_path):
    rows = ["1,cat,=pet", "2,dog,=pet", "3,oak,tall tree", "4,what,"]
    source = write_lines(tmp_path / "a.csv", ["id,text,kind", *rows])
    result = run_cli(
        "train",
        source,
        "-o",
        run := tmp_path / "run",
        "--model",
        "classifier",
        "--label-field",
        "kind",
    )
    assert "excluded: 1 with no label; the first has the id or line number 4" in result.stderr
    records = list(csv.DictReader(io.StringIO(run_cli("predict", run, source, "-k", 2).stdout)))
    assert [row["label_1"] for row in records[:3]] == ["'=pet", "'=pet", "tall tree"]
    assert float(records[0]["probability_1"]) + float(records[0]["probability_2"]) == pytest.approx(
        1
    )
    write_lines(source, ["id,text,kind", *rows, "5,cat,tall tree", "6,oak,new"])
    scores = json.loads(run_cli("evaluate", run, source, "--json").stdout)
    assert (scores["precision"], scores["recall"], scores["documents"]) == (0.6, 0.6, 5)
    assert scores["labels"] == {
        "=pet": {"precision": 2 / 3, "recall": 1, "f1": 0.8, "documents": 2},
        "tall tree": {"precision": 0.5, "recall": 0.5, "f1": 0.5, "documents": 2},
        "new": {"precision": None, "recall": 0, "f1": 0, "documents": 1},
    }


def test_an_exported_classifier_predicts_the_same(classifier, files, tmp_path):
    run_cli("export", classifier, "--format", "fasttext-bin", "-o", path := tmp_path / "a.bin")
    texts = [*files[1].read_text().splitlines(), "unseen wörds t1w1"]
    (labels, probabilities), (exported_labels, exported_probabilities) = (
        topicmill.load(p).predict(texts) for p in (classifier, path)
    )
    assert (labels == exported_labels).all()
    assert exported_probabilities == pytest.approx(probabilities, abs=1e-6)


def test_neighbours_analogies_and_their_scores(tmp_path):
    vectors = ["man 1 0 0", "woman 1 1 0", "king 1 0 1", "queen 1 1 1", "stone -1 0 0.1"]
    model = write_lines(tmp_path / "a.vec", ["5 3", *vectors])
    records = json.loads(
        run_cli("similar", model, "King", "woman", "--minus", "man", "--json").stdout
    )
    assert [neighbour["word"] for neighbour in records] == ["queen", "stone"]
    pairs = ["Word 1;Word 2;Rating", "king;queen;9,5", "man;woman;8", "man;stone;1", "man;x;3"]
    analogies = [": royal", "Man Woman King Queen", "man woman king stone", "a b c d"]
    test_sets = write_lines(tmp_path / "p.csv", pairs), write_lines(tmp_path / "q.txt", analogies)
    assert list(json.loads(run_cli("evaluate", model, *test_sets, "--json").stdout).values()) == [
        {"measure": "spearman", "score": pytest.approx(1), "used": 3, "of": 4},
        {"measure": "accuracy", "score": 0.5, "used": 2, "of": 3},
    ]
    result = run_cli("infer", model, write_lines(tmp_path / "t.txt", ["man unknown"]))
    assert result.stdout == "id,dim_0,dim_1,dim_2\n1,1.0,0.0,0.0\n"
    assert "has no topics" in get_error_line(run_cli("topics", model, ok=False))
    assert "not a classifier" in get_error_line(run_cli("predict", model, test_sets[0], ok=False))
