"""Reading transactions, splitting sentences, and locating tokens in the original text."""

import re

import numpy as np
import pytest

from tests.conftest import get_weighted_counts, train_model, write_lines
from tests.workers.em.structure_reference import Edge, StructureReference
from topicmill import TopicmillError
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.readers import lines as line_reader
from topicmill.corpus.settings import TRANSACTION_TYPE_FIELD, InputSettings
from topicmill.corpus.text.sentences import split_sentences
from topicmill.corpus.text.settings import TextSettings
from topicmill.corpus.text.spans import find_token_spans
from topicmill.corpus.text.tokenizer import Tokenizer
from topicmill.corpus.vocabulary import Vocabulary
from topicmill.kernels.text.strings import Strings

VW_LINES = [
    "d1 ||buy |user u1:2.5 |item i7:9 || |user u2 |item i9 || ||view x y",
    "d2 plain:2",
    "d3 a b || c |item i7 ||buy || ||",
]
DEFAULT_TYPE = "@default_transaction"
EXPECTED_TRANSACTIONS = [
    [
        ("buy", 2.5, "item:i7 user:u1"),
        ("buy", 1, "item:i9 user:u2"),
        ("view", 1, "text:x"),
        ("view", 1, "text:y"),
    ],
    [(None, 1, "text:plain text:plain")],
    [(None, 1, "item:i7 text:c"), (DEFAULT_TYPE, 1, "text:a text:b")],
]


def read_transactions(path, **input_settings):
    """Return the corpus and each document's (type, weight, tokens), with unlinked tokens first."""
    corpus = pack_corpus(
        [path], path.with_name("out.h5"), InputSettings(**input_settings), TextSettings()
    )
    actual = []
    for d in range(corpus.n_documents):
        types, members = corpus.read_documents([range(d, d + 1)], TRANSACTION_TYPE_FIELD), {}
        for name in sorted(corpus.modalities):
            document = corpus.read_documents([range(d, d + 1)], name)
            for word, mark in zip(document.words, document.token_marks.tolist(), strict=True):
                members.setdefault(mark, []).append(f"{name}:{corpus.read_words(name)[word]}")
        names = [None, *(corpus.read_words(TRANSACTION_TYPE_FIELD)[t] for t in types.words)]
        weights = [1, *types.token_weights]
        actual.append([(names[m], weights[m], " ".join(members[m])) for m in sorted(members)])
    return corpus, actual


@pytest.mark.parametrize("batch_bytes", [1, 1000])
def test_bigartm_transaction_syntax(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(line_reader, "BATCH_BYTES", batch_bytes)
    assert read_transactions(write_lines(tmp_path / "a.vw", VW_LINES))[1] == EXPECTED_TRANSACTIONS


@pytest.mark.parametrize("batch_bytes", [1, 1000])
def test_log_rows_are_grouped_by_id(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(line_reader, "BATCH_BYTES", batch_bytes)
    log = [
        "Who;Product;Seller;Did;Amount;Town",
        "ann;Whole milk;s1;buy;2,5;Oslo",
        "bo;tea;s2;;;",
        "ann;tea;;view;3;Bergen",
    ]
    settings = {
        "id_field": "who",
        "type_field": "did",
        "weight_field": "amount",
        "modality": ["town"],
    }
    corpus, actual = read_transactions(
        write_lines(tmp_path / "a.csv", log), transaction=["product,seller"], **settings
    )
    assert corpus.read_ids(range(2)).decode_all() == ["ann", "bo"]
    assert actual == [
        [
            (None, 1, "town:Oslo town:Bergen"),
            ("buy", 2.5, "seller:s1 text:Whole milk"),
            ("view", 3, "text:tea"),
        ],
        [("product,seller", 1, "seller:s2 text:tea")],
    ]


def test_a_text_column_is_tokenized_in_a_transaction(tmp_path):
    log = write_lines(tmp_path / "a.csv", ["text,ad,user", '"The red, RED shoes",a1,u1'])
    assert read_transactions(log, transaction=["text,ad", "ad,user"])[1] == [
        [("text,ad", 1, "ad:a1 text:red text:red text:shoes"), ("ad,user", 1, "ad:a1 user:u1")]
    ]


@pytest.mark.parametrize(
    ("amount", "columns", "message"),
    [
        ("-1", "a,b", "line 2: field 'n' holds '-1'"),
        ("1,500", "a,b", "not a weight"),
        ("1", "a,c", "no row has a value in 'c'"),
    ],
)
def test_an_invalid_log_is_rejected(tmp_path, amount, columns, message):
    with pytest.raises(TopicmillError, match=re.escape(message)):
        read_transactions(
            write_lines(tmp_path / "a.csv", ["a;b;n", f"x;y;{amount}"]),
            transaction=[columns],
            weight_field="n",
        )


def test_type_modality_and_transaction_weights(tmp_path):
    source = write_lines(tmp_path / "a.vw", VW_LINES)
    settings = {
        "model": "plsa",
        "topics": 3,
        "type_weight": ["buy=4"],
        "modality": ["user=3"],
        "steps": 10,
    }
    initial_model = train_model(source, tmp_path / "run", passes=1, **settings)
    row_ids = {
        f"{m.name}:{w}": m.first_word_id + i
        for m in initial_model.modalities
        for i, w in enumerate(initial_model.encoders[m.name].words)
    }

    def create_edges(type_name, weight, tokens):
        rows = [row_ids[token] for token in tokens.split()]
        if not type_name:
            return [Edge([row]) for row in rows]
        return [Edge(rows, weight * (4 * 2 if type_name == "buy" else 1))]

    documents = [
        [edge for item in items for edge in create_edges(*item)] for items in EXPECTED_TRANSACTIONS
    ]
    reference = StructureReference(
        documents,
        [slice(m.first_word_id, m.first_word_id + m.size) for m in initial_model.modalities],
    )
    expected = reference.train(get_weighted_counts(initial_model), None, 1)[0]
    assert np.allclose(
        get_weighted_counts(train_model(source, tmp_path / "run", resume=True, passes=2)),
        expected,
        atol=1e-3,
    )
    with pytest.raises(
        TopicmillError, match="has transactions, which --model lda does not support"
    ):
        train_model(source, tmp_path / "gibbs", model="lda")


def test_a_very_long_sentence_does_not_underflow(tmp_path):
    source = write_lines(
        tmp_path / "a.txt", [" ".join(f"t{t}w{w}" for w in range(3000)) for t in range(2)]
    )
    counts = get_weighted_counts(
        train_model(source, tmp_path / "run", model="plsa", topics=2, sentences=True)
    )
    assert counts.sum(axis=0) == pytest.approx([3000, 3000])


def test_sentence_splitting():
    texts = [
        'Dr. Who met J. Doe, e.g. at\n5.30. "Why?" Да! Title\n\nEnd',
        "",
        "А.С. Пушкин.\xa0你好。再见",
    ]
    sentences, offsets = split_sentences(Strings.from_iterable(texts))
    assert sentences.decode_all() == [
        "Dr. Who met J. Doe, e.g. at\n5.30. ",
        '"Why?" ',
        "Да! ",
        "Title\n\n",
        "End",
        "А.С. Пушкин.\xa0",
        "你好。",
        "再见",
    ]
    assert offsets.tolist() == [0, 5, 5, 8]


@pytest.mark.parametrize(
    ("tokenizer", "text", "expected"),
    [
        (
            Tokenizer(False),
            "İx «Café» ﬁne co\xadop 9lives a—dog",
            ["İx", "Café", "ﬁne", "co\xadop", "dog"],
        ),
        (Tokenizer(True), " «a»\tb, ", ["«a»", "b,"]),
        (Tokenizer(False, reduce="stems", language="en"), "Running dogs", ["Running", "dogs"]),
        (
            Tokenizer(False, phrases_as="tokens", phrases=["new york"]),
            "in New  York, ok",
            ["in", "New  York", "ok"],
        ),
        (
            Tokenizer(False, segments=True),
            "我们在北京大学学习GPU，很好",
            ["我们", "北京大学", "学习", "GPU"],
        ),
    ],
)
def test_token_spans_refer_to_the_original_text(tokenizer, text, expected):
    texts = Strings.from_iterable(["é", text, ""])
    words, documents = tokenizer.tokenize(Strings.from_iterable([text]))
    spans = find_token_spans(Vocabulary(words.decode_all(), tokenizer), texts)
    assert spans.documents.words.tolist() == documents.words.tolist()
    assert [text[a:b] for a, b in zip(spans.begins, spans.ends, strict=True)] == expected
