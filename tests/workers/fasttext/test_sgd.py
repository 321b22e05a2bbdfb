"""fastText's kernels compared with reference implementations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tests.workers.fasttext.reference as reference
from topicmill.corpus.tokens import Tokens
from topicmill.kernels.fasttext import classify, sgd
from topicmill.kernels.fasttext.huffman import build_huffman_tree
from topicmill.kernels.fasttext.layers import Layer
from topicmill.kernels.fasttext.losses import make_output_layer
from topicmill.kernels.fasttext.ngrams import NgramHashing, RowLists
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings
from topicmill.models.fasttext.lexicon import Lexicon
from topicmill.models.fasttext.quantizer import quantize_matrix

deterministic = settings(derandomize=True, deadline=None, max_examples=40)
WORDS = st.lists(st.text(st.characters(categories="LNPSM"), min_size=1, max_size=9), max_size=9)
WIDTH, SIZE, NEGATIVES = 24, 40, 4
NO_COPIES = classify.ThreadLocalRows(
    1000, np.zeros(0, int), np.zeros((0, 8), "f4"), np.zeros(0, "i4"), 1
)
COUNTS = 1000 // np.arange(1, SIZE + 1)


@deterministic
@given(st.lists(st.lists(st.text(max_size=3), max_size=30), min_size=1, max_size=5))
def test_a_string_set_assigns_ids_in_insertion_order(batches):
    string_set, expected = StringSet(), {}
    for batch in batches:
        assert string_set.find(Strings.from_iterable(batch)).tolist() == [
            expected.get(s, -1) for s in batch
        ]
        word_ids = [expected.setdefault(string, len(expected)) for string in batch]
        assert string_set.add(Strings.from_iterable(batch)).tolist() == word_ids
    assert string_set.strings.decode_all() == list(expected)


@deterministic
@given(st.lists(st.text("ab\0é", max_size=12), max_size=30))
def test_strings_sort_by_their_bytes(texts):
    assert [texts[i] for i in Strings.from_iterable(texts).argsort()] == sorted(texts)


@deterministic
@given(st.lists(st.text("ab \t\n\v\f\r\0\x1cé", max_size=9).map(lambda text: text * 7), max_size=5))
def test_splitting_at_whitespace(texts):
    texts = [*texts, "x" * 16, "x" * 40 + " " * 40 + "x" * 41, " ".join(map(str, range(500)))]
    words, (starts, word_ids, *_) = Tokens.from_texts(Strings.from_iterable(texts))
    actual = [
        [words.get_string(w).encode() for w in doc] for doc in np.split(word_ids, starts[1:-1])
    ]
    assert actual == [text.replace("\0", " ").encode().split() for text in texts]
    assert len(set(words.to_bytes_list())) == words.size


@deterministic
@given(WORDS, st.integers(0, 3), st.integers(0, 4), st.integers(1, 3))
def test_document_rows_match_the_reference(words, minn, maxn, word_ngrams):
    vocabulary = ["</s>", *sorted(set(words[::2]) - {"</s>"})]
    buckets = np.arange(len(vocabulary), len(vocabulary) + 997, dtype=np.int32)
    lexicon = Lexicon(
        Strings.from_iterable(vocabulary), NgramHashing(minn, maxn, word_ngrams, buckets)
    )
    distinct, documents = Tokens.from_texts(Strings.from_iterable([" ".join(words)]))
    actual = lexicon.list_document_rows(
        lexicon.compute_word_features(distinct), documents, np.arange(1)
    ).rows
    words = [*words, "</s>"]
    bucket_ids = reference.list_word_ngram_buckets(words, word_ngrams, 997)
    bucket_ids += [
        b for word in words for b in reference.list_subword_buckets(word, minn, maxn, 997)
    ]
    word_rows = [vocabulary.index(word) for word in words if word in vocabulary]
    assert sorted(actual) == sorted([*word_rows, *buckets[bucket_ids]])


def create_row_lists(lists):
    return RowLists(
        compute_offsets(np.array(list(map(len, lists)))), np.concatenate(lists).astype(np.int32)
    )


def create_batch(rows, labels):
    slots = np.zeros(sum(map(len, rows)), np.int32)
    lists = create_row_lists(rows), create_row_lists(labels)
    return classify.LabelledBatch(*lists, np.arange(len(rows)), np.uint64(1), slots)


def create_text_batch(starts, words, keep_probabilities, radius):
    windows = sgd.Windows(*np.zeros((3, len(words) + 1), np.int32))
    documents = np.array(starts), words.astype(np.uint32), np.arange(len(starts) - 1)
    return sgd.TextBatch(*documents, np.float32(keep_probabilities), radius, np.uint64(1), windows)


class Layers:
    """Weights for a kernel, and a float64 copy for the reference, with the same negatives."""

    def __init__(self, loss):
        rng, self.loss = np.random.default_rng(0), loss
        self.weights = rng.normal(0, 0.3, (100 + SIZE, WIDTH)).astype(np.float32)
        self.initial_weights = self.weights.copy()
        self.reference_weights = self.weights.astype(np.float64)
        negatives = np.tile(np.arange(20, SIZE, dtype=np.int32), 200)
        parents, self.negatives = build_huffman_tree(COUNTS).parents, iter(negatives[1:])
        self.marks = np.zeros(len(self.weights), np.uint8)
        self.inputs = Layer(self.weights, WIDTH, None, self.marks)
        outputs = Layer(self.weights[100:], WIDTH, None, self.marks[100:])
        self.outputs = make_output_layer(loss, outputs, NEGATIVES, negatives, parents)

    def apply_reference_step(self, hidden, targets, rate):
        layer = self.reference_weights[100:]
        if self.loss in ("softmax", "ova"):
            expected, is_softmax = np.isin(np.arange(SIZE), targets), self.loss == "softmax"
            expected = expected / (len(targets) if is_softmax else 1)
            return reference.apply_sgd_step(
                layer, hidden, np.arange(SIZE), expected, rate, is_softmax
            )
        grad = 0
        for target in targets:
            if self.loss == "hs":
                rows, expected = map(
                    np.array, zip(*reference.compute_huffman_paths(COUNTS)[target], strict=True)
                )
            else:
                rows = [target, *(next(self.negatives) for _ in range(NEGATIVES))]
                expected = np.arange(NEGATIVES + 1) == 0
            grad += reference.apply_sgd_step(layer, hidden, rows, expected, rate / len(targets))
        return grad

    def assert_matches_reference(self):
        """The tolerance allows for the kernel's sigmoid lookup table."""
        for part in slice(100), slice(100, None):
            error, change = (
                self.reference_weights[part] - weights[part]
                for weights in (self.weights, self.initial_weights)
            )
            assert np.abs(error).sum() < 0.02 * np.abs(change).sum()
        is_changed = (self.reference_weights != self.initial_weights).any(axis=1)
        assert self.marks.tolist() == is_changed.tolist()


@pytest.mark.parametrize("loss", ["ns", "hs"])
@pytest.mark.parametrize("model", ["skipgram", "cbow"])
def test_embedding_steps(model, loss):
    layers, rng = Layers(loss), np.random.default_rng(1)
    rows = [5 * word + np.arange(1 + word % 5) for word in range(20)]
    text = np.tile(rng.permutation(20), 3)  # no word repeats within a window
    batch = create_text_batch([0, 1, 25, 60], text, np.ones(20), 3)
    arguments = layers.inputs, create_row_lists(rows), layers.outputs, batch
    getattr(sgd, f"train_{model}")(*arguments, (0.2, 0.1), np.zeros((7, 2 * WIDTH), np.float32))
    windows = sgd.Windows(*(field[:60] for field in batch.windows))
    assert windows.words.tolist() == text.tolist()
    assert windows.n_left[[0, 1, 25]].tolist() == windows.n_right[[0, 24, 59]].tolist() == [0] * 3
    assert set(windows.n_right[1:20]) == {1, 2, 3}
    for i, (word, before, after) in enumerate(zip(*windows, strict=True)):
        context = [text[j] for j in range(i - before, i + after + 1) if j != i]
        steps = [(rows[word], neighbour) for neighbour in context]
        if model == "cbow" and context:
            steps = [(np.concatenate([rows[neighbour] for neighbour in context]), word)]
        for input_rows, target in steps:
            layers.reference_weights[input_rows] += layers.apply_reference_step(
                layers.reference_weights[input_rows].mean(axis=0), [target], 0.2 - i / 600
            )
    layers.assert_matches_reference()


def test_frequent_words_are_subsampled():
    layers, batch = (
        Layers("hs"),
        create_text_batch([0, 40_000], np.arange(40_000) % 3, [0.25, 1, 0], 5),
    )
    row_lists = create_row_lists([[7], [8], [9]])
    size = sgd.mark_embedding_rows(layers.inputs, row_lists, layers.outputs, batch, False)
    assert np.bincount(batch.windows.words[:size]) / 13_333 == pytest.approx([0.25, 1], abs=0.015)
    assert np.flatnonzero(layers.marks[:100]).tolist() == [7, 8]


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize("loss", ["ns", "hs", "softmax", "ova"])
def test_classifier_steps(loss, is_normalized):
    layers, rng = Layers(loss), np.random.default_rng(1)
    rows = [rng.integers(100, size=rng.integers(1, 40)) for _ in range(30)]
    labels = [rng.choice(20, rng.integers(1, 4), replace=False) for _ in rows]
    scales = rng.uniform(1, 9, 100 * is_normalized).astype(np.float32)
    scaling, batch = (
        classify.StepScaling(scales, np.zeros_like(scales), 0.1),
        create_batch(rows, labels),
    )
    classify.train_classifier(layers.inputs, layers.outputs, batch, (0.3, 0.3), scaling, NO_COPIES)
    for input_rows, targets in zip(rows, labels, strict=True):
        hidden = layers.reference_weights[input_rows].mean(axis=0)
        repeats = np.bincount(input_rows, minlength=100)
        output_scale = 0.1 / (1 + hidden @ hidden) if is_normalized else 1
        grad = layers.apply_reference_step(hidden, targets, 0.3 * output_scale) / output_scale
        row_weights = repeats * (
            scales * len(input_rows) / (scales @ repeats**2)
            if is_normalized
            else 1 / len(input_rows)
        )
        layers.reference_weights[:100] += np.outer(row_weights, grad)
    layers.assert_matches_reference()


def test_flushing_thread_local_rows_matches_direct_updates():
    direct, rng = Layers("softmax"), np.random.default_rng(1)
    rows = list(rng.integers(9, size=(30, 7)))
    labels = rng.integers(9, size=(30, 1))
    scaling, offset = classify.StepScaling(*np.zeros((2, 0), np.float32), 0.0), len(direct.weights)
    weights = np.vstack([direct.weights, direct.weights[:4]])
    outputs = direct.outputs._replace(weights=weights[100:offset])
    copies = classify.ThreadLocalRows(
        offset, np.arange(4), weights[offset:].copy(), np.zeros(4, np.int32), 5
    )
    local_rows = [np.where(doc_rows < 4, doc_rows + offset, doc_rows) for doc_rows in rows]
    arguments = (0.3, 0.3), scaling
    direct_batch, local_batch = create_batch(rows, labels), create_batch(local_rows, labels)
    classify.train_classifier(direct.inputs, direct.outputs, direct_batch, *arguments, NO_COPIES)
    classify.train_classifier(Layer(weights, WIDTH), outputs, local_batch, *arguments, copies)
    assert copies.steps.max() < 5
    classify.flush_thread_local_rows(weights, copies)
    assert weights[:offset] == pytest.approx(direct.weights, abs=1e-5)


def repeat_tiny_step(loss, weights):
    """Train 20,000 documents that have the input row 0 and the label 0."""
    outputs = make_output_layer(loss, Layer(weights[1:], 8), 1, *np.zeros((2, 0), np.int32))
    batch = create_batch([[0]] * 20_000, [[0]] * 20_000)
    scaling = classify.StepScaling(*np.zeros((2, 0), np.float32), 0.0)
    classify.train_classifier(Layer(weights, 8), outputs, batch, (1e-7, 1e-7), scaling, NO_COPIES)


def test_randomly_skipped_small_steps_are_unbiased():
    weights = np.zeros((3, 8), np.float32)
    weights[0, 0], weights[1, :2] = 3, (1, 1)  # the scores are 3 and 0
    repeat_tiny_step("softmax", weights)
    assert weights[0, 1] == pytest.approx(20_000 * 1e-7 * reference.sigmoid(-3), rel=0.04)


@pytest.mark.parametrize(("loss", "error"), [("softmax", 1 / 300), ("ova", reference.sigmoid(-6))])
def test_each_of_many_labels_learns_its_small_error_on_average(loss, error):
    weights = np.zeros((301, 8), np.float32)
    weights[0, :2], weights[1:, 0] = 1, -6
    repeat_tiny_step(loss, weights)
    assert weights[2:, 1] == pytest.approx(-20_000 * 1e-7 * error, rel=0.1)


def test_quantization_uses_the_nearest_centroids_and_has_low_error():
    matrix = np.random.default_rng(0).normal(size=(3000, 5)).astype(np.float32)
    quantized = quantize_matrix(matrix, 2)
    errors = np.square(matrix - quantized.decode())
    distances = np.square(matrix[:, np.newaxis, :2] - quantized.centroids[0]).sum(axis=2)
    assert errors[:, :2].sum(axis=1) == pytest.approx(distances.min(axis=1), rel=1e-3, abs=1e-9)
    assert errors.mean() < 0.008  # the optimum for infinitely many points is about 0.006
