"""The word rules, language detection, stop words and the default --max-df."""

import json
import random
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import topicmill
from tests.conftest import train_model, write_lines
from topicmill import TopicmillError
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.in_memory import InMemoryDocuments
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text import languages
from topicmill.corpus.text.settings import TextSettings
from topicmill.corpus.text.spans import find_token_spans
from topicmill.corpus.text.tokenizer import CURRENT_VERSION, Tokenizer
from topicmill.corpus.vocabulary import Vocabulary
from topicmill.kernels.text.strings import Strings

CHINESE = "政府发表经济政策和金融市场报告以及分析"
TURKISH = "ILIK bir IŞIK ve bu İstanbul'da çok daha güzel ama onun için değil"


def build_tokenizer(**fields):
    return Tokenizer(False, version=CURRENT_VERSION, **fields)


def join_tokens(tokens):
    return " ".join(tokens.words.get_string(index) for index in tokens.documents.words)


def pack_texts(directory, texts, encoders=None, **text):
    source = write_lines(directory / "input.txt", texts)
    return pack_corpus(
        [source], directory / "corpus.h5", InputSettings(), TextSettings(**text), encoders or {}
    )


def get_words(directory, *texts, **text):
    return " ".join(sorted(pack_texts(directory, texts, **text).read_words()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("won't WON’T shouldn't've Ann's we'll 'quoted'", "won't won't shouldn't ann we quoted"),
        ("l'homme qu’il dell'arte O'Brien м'яч", "homme il arte o'brien м'яч"),
        ("col·lecció uno·dos", "col·lecció uno dos"),
        ("caf&eacute; don&#39;t &amp;amp; &lt;3 one&nbsp;two AT&T", "café don't one two at"),
        ('one<br />two &lt;b&gt;bold <A HREF="x.html">link</a>', "one two bold link"),
        ("see https://a.example/x?y=z, WWW.example.de t.co/xyz cs.example.edu", "see"),
        ("mailto:ann.lee@mail.example.org @handle Shop.com node.js", "handle shop node js"),
        ("看http://example.cn/x文", "看 文"),
        ("Widget™ Brand℠ №5 km² study¹ CO₂ wait…what", "widget brand km study co2 wait what"),
        ("5G 3D 401k 2.4GHz 1,000 3rd 2024 ٢٠٢٤ १२", "5g 3d 401k 2.4ghz"),
        ("ΟΔΟΣ ΣΟΦΟΣ—ΚΑΙ İzmir INDIA", "οδος σοφος και izmir india"),
        ("ఫుట్\u200cబాల్ co\xadop ab\u2060cd \u200fשלום ❤️love", "ఫుట్బాల్ coop abcd שלום love"),
        ("น้ำ\u200bทำงาน", "น้ำ ทำงาน"),
    ],
)
def test_word_rules(text, expected):
    for padding in (
        "",
        " ".join(map(str, range(100))),
    ):  # with padding, the rare substrings are rewritten in place
        assert (
            join_tokens(
                build_tokenizer().tokenize_without_phrases(Strings.from_iterable([text, padding]))
            )
            == expected
        )


def test_a_stored_tokenizer_without_a_version_keeps_its_rules():
    stored = Tokenizer(**json.loads('{"pretokenized": false, "segments": false, "reduce": null}'))
    tokens = stored.tokenize_without_phrases(
        Strings.from_iterable(["won't 5G Widget™ &amp; http://t.co/ab 東京"])
    )
    assert join_tokens(tokens) == "won widgettm amp http co ab 東 京"


def test_spans_are_offsets_in_the_text_before_decoding():
    text = "é &amp; caf&eacute; http://example.org/path 'won’t' 2.4GHz Ann's Widget™"
    tokenizer, texts = build_tokenizer(), Strings.from_iterable(["&lt;x", text])
    spans = find_token_spans(
        Vocabulary(tokenizer.tokenize_without_phrases(texts).words.decode_all(), tokenizer), texts
    )
    actual = [text[begin:end] for begin, end in zip(spans.begins, spans.ends, strict=True)]
    assert actual == ["caf&eacute;", "won’t", "2.4GHz", "Ann", "Widget"]


FRAGMENTS = [*"aI1é'’.,@ <中™·\u200d\u0301\n", "www", "&amp;", "&#39;", "://", ".com", "br>", "l"]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join), max_size=3))
def test_tokens_do_not_depend_on_adjacent_texts_and_match_spans(texts):
    tokenizer = build_tokenizer()
    tokens = tokenizer.tokenize_without_phrases(Strings.from_iterable(texts))
    separate = [
        join_tokens(tokenizer.tokenize_without_phrases(Strings.from_iterable([text])))
        for text in texts
    ]
    assert [join_tokens(tokens.take_range(range(i, i + 1))) for i in range(len(texts))] == separate
    spans = find_token_spans(
        Vocabulary(tokens.words.decode_all(), tokenizer), Strings.from_iterable(texts)
    )
    assert spans.documents.words.tolist() == tokens.documents.words.tolist()


def test_every_dropped_token_is_counted_under_its_reason(tmp_path):
    corpus = pack_texts(tmp_path, ["the 5G x 2024 3rd <br> http://example.org ann@example.org"])
    assert corpus.read_words() == ["5g"]
    assert corpus.dropped == {
        "HTML tags": 1,
        "e-mail addresses": 1,
        "links": 1,
        "numbers": 2,
        "single characters": 1,
        "stop words": 1,
    }


def test_builtin_stop_words_are_in_normalized_form():
    for code in languages.get_builtin_codes():
        words = {word for word in languages.load_stop_words(code) if len(word) > 1}
        tokens = build_tokenizer(presegmented=True, language=code).tokenize_without_phrases(
            Strings.from_iterable(words)
        )
        assert set(tokens.words.decode_all()) == words, code


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("el trabajo y el poder del estado en la nación de los", {}, "estado nación poder trabajo"),
        ("le but de la loi est dans un texte", {}, "but loi texte"),
        ("AI care in the era of AI and AI for AI", {}, "ai care era"),
        ("the app won't open in a tax haven that we won", {}, "app haven open tax won"),
        (
            "the war of die Häuser und das ist nicht",
            {"language": "en"},
            "das die häuser ist nicht und war",
        ),
        ("die Not und the", {"language": "de"}, "not the"),
        (TURKISH, {}, "güzel istanbul ılık ışık"),
        ("IŞIQ", {"language": "az"}, "ışıq"),
        ("東京 大学 で 経済 を 研究 する 猫 が 食べる", {}, "大学 東京 猫 研究 経済 食べる"),
        ("我们 的 自然语言 模型 是 新 方法", {}, "新 方法 模型 自然语言"),
        ("ฉัน จะ ไป ทำงาน ที่ ตลาด และ", {}, "ตลาด ทำงาน"),
        ("тем тема уроков", {"language": "ru", "reduce": "stems"}, "тем урок"),
        ("willing to own owning", {"language": "en", "reduce": "stems"}, "own will"),
        (
            "the reports on oil",
            {"stop_words": ["Report"], "reduce": "stems", "language": "en"},
            "oil",
        ),
    ],
)
def test_words_kept_by_language(tmp_path, text, options, expected):
    assert get_words(tmp_path, text, **options) == expected


def test_a_stop_word_does_not_become_a_known_stem_in_inference(tmp_path):
    corpus = pack_texts(tmp_path, ["тема урока"], language="ru", reduce="stems")
    vocabulary = Vocabulary(corpus.read_words(), corpus.tokenizer)
    known = vocabulary.encode_tokens(
        corpus.tokenizer.tokenize(Strings.from_iterable(["тем", "темы"]))
    )
    assert known.lengths.tolist() == [0, 1]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("text", "word"), [(CHINESE, "经济"), (TURKISH, "ışık")])
def test_document_order_does_not_change_the_words(tmp_path, monkeypatch, is_stream, text, word):
    monkeypatch.setattr(lines, "BATCH_BYTES", 200)
    texts, results = ["the price of oil and gas is rising"] * 12 + [text] * 30, []
    for ordered in texts, texts[::-1]:
        inputs = (
            InMemoryDocuments(iter(ordered))
            if is_stream
            else [write_lines(tmp_path / "a.txt", ordered)]
        )
        corpus = pack_corpus(inputs, tmp_path / "a.h5", InputSettings(), TextSettings())
        results.append(
            (
                corpus.read_words(),
                corpus.word_counts.tolist(),
                corpus.dropped,
                asdict(corpus.tokenizer),
            )
        )
    assert results[0] == results[1]
    assert word in results[0][0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop_words": "custom.txt"}, "der oil"),
        ({"stop_words": "de, custom.txt"}, "oil the"),
        ({"stop_words": "custom.txt", "builtin_stop_words": False}, "der oil the"),
        ({"stop_words": ["Newswire", "it"]}, "der oil"),
        ({"stop_words": frozenset({"newswire"}), "builtin_stop_words": False}, "der oil the"),
    ],
)
def test_user_stop_words_add_to_the_builtin_list(tmp_path, monkeypatch, options, expected):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "custom.txt", ["# not oil", "Newswire  # oil", " | oil"])
    assert get_words(tmp_path, "the newswire der oil", **options) == expected


@pytest.mark.parametrize(
    ("stop_words", "expected"),
    [(["de"], ["der", "oil"]), ("de,en", ["de", "oil"]), ("none", ["de", "der", "oil", "the"])],
)
def test_estimator_takes_names_as_a_string_and_words_as_a_list(stop_words, expected):
    estimator = topicmill.LDA(n_topics=2, passes=1, threads=1, stop_words=stop_words)
    assert sorted(estimator.fit(["the der de oil"]).model_.vocabulary) == expected


def test_model_stores_the_words_of_a_deleted_stop_file(tmp_path):
    stop_file = write_lines(tmp_path / "custom.txt", ["newswire"])
    source = write_lines(tmp_path / "a.txt", ["newswire oil"])
    model = train_model(source, tmp_path / "run", topics=2, passes=1, stop_words=str(stop_file))
    stop_file.unlink()
    assert (
        get_words(tmp_path, "newswire gas", encoders=model.encoders, stop_words=str(stop_file))
        == "gas"
    )
    with pytest.raises(TopicmillError, match="no such file, and not a language"):
        get_words(tmp_path, "newswire gas", stop_words=str(stop_file))


@pytest.mark.parametrize("length", [200, 1500])
def test_default_max_df_keeps_a_subject_that_most_documents_mention(tmp_path, length):
    generator = random.Random(0)
    texts = [
        "war " * (length // 5 if index < 20 else 1)
        + "report " * 5
        + " ".join(f"w{generator.randrange(5000)}" for _ in range(length))
        for index in range(100)
    ]
    assert {"war", "report"} & set(pack_texts(tmp_path, texts).read_words()) == {"war"}
    assert "war" not in pack_texts(tmp_path, texts, max_df=0.7).read_words()


@pytest.mark.parametrize("name", ["min_df", "max_df", "max_words"])
def test_numeric_settings_have_upper_bounds(name):
    with pytest.raises(TopicmillError, match="less than or equal"):
        TextSettings.from_values({name: 10**30})
