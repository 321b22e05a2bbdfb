"""fastText's file formats against the reference. A benchmark compares with fastText itself."""

import numpy as np
import pytest

import tests.workers.fasttext.reference as reference
import topicmill
from tests.conftest import get_error_line, run_cli, write_lines
from topicmill import TopicmillError

WORDS = {"</s>": 9, "the": 8, "кошка": 5, "猫": 3, "naïve": 3}
LABELS = {f"__label__{name}": count for name, count in zip("abcde", [7, 4, 4, 2, 2], strict=True)}
TEXTS = ["the кошка the", "unseen 猫猫\tnaïve", "", "__label__a the 🙂"]
BUCKETS = 300


def write_reference_model(path, model="sup", loss="softmax", dim=19):
    rng, labels = np.random.default_rng(0), LABELS if model == "sup" else {}
    inputs, outputs = rng.normal(size=(5 + BUCKETS, dim)), rng.normal(size=(5, dim))
    path.write_bytes(
        reference.encode_bin_file(
            model, loss, WORDS, labels, inputs, outputs, 2, 4, 1 + bool(labels)
        )
    )
    return inputs, outputs


def list_word_rows(word):
    word_rows = [list(WORDS).index(word)] if word in WORDS else []
    return word_rows + [
        5 + bucket for bucket in reference.list_subword_buckets(word, 2, 4, BUCKETS)
    ]


def test_word_and_sentence_vectors(tmp_path):
    inputs, _ = write_reference_model(path := tmp_path / "a.bin", "sg", "ns")
    model, words = topicmill.load(path), TEXTS[1].split()
    vectors = np.array([inputs[list_word_rows(word)].mean(axis=0) for word in words])
    assert model.vocabulary == list(WORDS)
    assert model.word_vectors(words) == pytest.approx(vectors, abs=1e-5)
    sentence = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).mean(axis=0)
    assert model.transform(TEXTS[1:3]) == pytest.approx(
        np.stack([sentence, 0 * sentence]), abs=1e-5
    )


@pytest.mark.parametrize("dim", [3, 19])
@pytest.mark.parametrize("loss", ["softmax", "hs", "ova", "ns"])
def test_predictions(tmp_path, loss, dim):
    inputs, outputs = write_reference_model(path := tmp_path / "a.bin", "sup", loss, dim)
    labels, probabilities = topicmill.load(path).predict(TEXTS, top=5)
    for text, names, actual in zip(TEXTS, labels, probabilities, strict=True):
        words = [word for word in [*text.split(), "</s>"] if word not in LABELS]
        rows = [row for word in words for row in list_word_rows(word)]
        rows += [5 + bucket for bucket in reference.list_word_ngram_buckets(words, 2, BUCKETS)]
        scores = outputs @ inputs[rows].mean(axis=0)
        expected = reference.compute_probabilities(loss, scores, list(LABELS.values()))
        assert actual == pytest.approx(sorted(expected, reverse=True), abs=1e-5)
        assert actual == pytest.approx(expected[list(map("abcde".index, names))], abs=1e-5)


@pytest.mark.parametrize("model", ["sup", "cbow"])
def test_a_bin_file_round_trips(tmp_path, model):
    write_reference_model(tmp_path / "a.bin", model, "hs")
    export = "export", tmp_path / "a.bin", "--format", "fasttext-bin", "-o", tmp_path / "b.bin"
    run_cli(*export)
    assert (tmp_path / "b.bin").read_bytes() == (tmp_path / "a.bin").read_bytes()
    assert "--overwrite" in get_error_line(run_cli(*export, ok=False))


@pytest.mark.parametrize("flags", [[], ["--qnorm", "--qout", "--dsub", "4"]])
def test_a_quantized_model_predicts_nearly_the_same(tmp_path, flags):
    write_reference_model(bin_path := tmp_path / "a.bin")
    run_cli(
        "export", bin_path, "--format", "fasttext-ftz", "-o", ftz_path := tmp_path / "a.ftz", *flags
    )
    (labels, probabilities), (quantized_labels, quantized_probabilities) = (
        topicmill.load(p).predict(TEXTS) for p in (bin_path, ftz_path)
    )
    assert (labels == quantized_labels).all()
    assert quantized_probabilities == pytest.approx(probabilities, abs=0.1)


def test_a_cutoff_keeps_the_rows_of_largest_norm(tmp_path):
    inputs, _ = write_reference_model(bin_path := tmp_path / "a.bin")
    ftz_path = tmp_path / "a.ftz"
    run_cli("export", bin_path, "--format", "fasttext-ftz", "-o", ftz_path, "--cutoff", 50)
    norms = np.linalg.norm(inputs, axis=1)
    expected = [norms[0], *np.sort(norms[1:])[-49:]]
    actual = np.linalg.norm(topicmill.load(ftz_path).inputs, axis=1)
    assert sorted(actual) == pytest.approx(sorted(expected), rel=1e-4)


def test_vec_and_glove_files(tmp_path):
    write_reference_model(bin_path := tmp_path / "a.bin", "sg", "ns")
    run_cli("export", bin_path, "--format", "vec", "-o", text := tmp_path / "a.vec")
    expected = topicmill.load(bin_path).word_vectors(WORDS)
    sizes, *lines = text.read_text().splitlines()
    assert sizes == "5 19"
    glove = write_lines(tmp_path / "glove.txt", [f"{line} \r" for line in [*lines, lines[0], ""]])
    for path in text, glove:
        assert np.array_equal(topicmill.load(path).word_vectors(WORDS), expected)
    for corrupt_lines, cause in (lines[:-1], "truncated"), ([*lines[:4], lines[4][:40]], "line 6"):
        with pytest.raises(TopicmillError, match=cause):
            topicmill.load(write_lines(text, [sizes, *corrupt_lines]))


@pytest.mark.parametrize("suffix", ["bin", "ftz"])
def test_a_corrupt_file_raises_a_descriptive_error(tmp_path, suffix):
    write_reference_model(tmp_path / "a.bin", dim=4)
    path, rng = tmp_path / f"b.{suffix}", np.random.default_rng(0)
    run_cli("export", tmp_path / "a.bin", "--format", f"fasttext-{suffix}", "-o", path)
    content = path.read_bytes()
    for size in *range(4, 300, 7), len(content) // 2, len(content) - 1:
        (truncated_path := tmp_path / f"{size}.{suffix}").write_bytes(content[:size])
        with pytest.raises(TopicmillError, match=f"truncated at {size:,} bytes"):
            topicmill.load(truncated_path)
    rejected_count = 0
    for offset in range(4, 100):
        (corrupt_path := tmp_path / f"at{offset}.{suffix}").write_bytes(
            content[:offset] + rng.bytes(1) + content[offset + 1 :]
        )
        try:
            topicmill.load(corrupt_path).transform(TEXTS)
        except TopicmillError:
            rejected_count += 1
    assert rejected_count > 30
    with pytest.raises(TopicmillError, match="not a fastText model"):
        topicmill.load(write_lines(tmp_path / f"c.{suffix}", ["3 100"]))
