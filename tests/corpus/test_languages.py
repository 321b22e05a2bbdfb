"""Stop words, stemming, Chinese segmentation and phrases, in packing and in inference."""

import sys

import numpy as np
import pytest

from tests.conftest import generate_planted_texts, train_model, write_lines
from topicmill import TopicmillError
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.phrases import PhraseJoiner
from topicmill.corpus.text.settings import TextSettings
from topicmill.corpus.tokens import Tokens
from topicmill.kernels.text.strings import Strings

RUSSIAN = "Это была война, но мы уже не читали о ней в книгах, потому что книги были у них."
GERMAN = "Die Häuser und das Haus sind nicht von uns, aber wir haben ein Recht auf sie."
FRENCH = "Les chats et les chiens sont dans le jardin avec nous pour une heure."
CHINESE = "我们的主题模型可以发现文档中的主题，而且它不需要标注。"


def pack_words(tmp_path, *texts, **text):
    source = write_lines(tmp_path / "a.txt", texts)
    return set(
        pack_corpus([source], tmp_path / "a.h5", InputSettings(), TextSettings(**text)).read_words()
    )


def decode_documents(tokens):
    words, (starts, word_ids, *_) = tokens.words.decode_all(), tokens.documents
    return [" ".join(words[w] for w in doc) for doc in np.split(word_ids, starts[1:-1])]


@pytest.mark.parametrize(
    ("texts", "settings", "expected"),
    [
        ([RUSSIAN], {}, "война читали книгах книги"),
        ([GERMAN], {}, "häuser haus recht"),
        ([FRENCH], {}, "chats chiens jardin heure"),
        ([RUSSIAN, GERMAN], {}, "война читали книгах книги häuser haus recht"),
        ([CHINESE], {}, "主题 模型 发现 文档 需要 标注"),
        (["The war was over, and men die"], {}, "war men die"),
        (["der Hund"], {"language": "German"}, "hund"),
        (["der Hund, the dog"], {"stop_words": "de"}, "hund the dog"),
        ([RUSSIAN], {"reduce": "stems"}, "войн чита книг"),
        (["The mice and a mouse were running"], {"reduce": "lemmas"}, "mouse run"),
    ],
)
def test_vocabulary_after_language_processing(tmp_path, texts, settings, expected):
    assert pack_words(tmp_path, *texts, **settings) == set(expected.split())


def test_errors_name_the_missing_package_or_language(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rjieba", None)
    with pytest.raises(TopicmillError, match=r"topicmill\[chinese\]"):
        pack_words(tmp_path, CHINESE)
    assert "模" in pack_words(tmp_path, CHINESE, language="en")
    with pytest.raises(TopicmillError, match="give --language"):
        pack_words(tmp_path, "cats dogs", reduce="stems")
    with pytest.raises(TopicmillError, match="unsupported language 'ko'"):
        pack_words(tmp_path, "cats dogs", reduce="stems", language="ko")


def test_inference_tokenizes_like_training(tmp_path):
    source = write_lines(tmp_path / "a.txt", [RUSSIAN, "книга", "война", CHINESE * 2])
    model = train_model(source, tmp_path / "run", topics=2, passes=3, reduce="stems")
    known, unknown = model.encode_tokens(
        model.tokenize_modalities({"text": Strings.from_iterable(["КНИГАМИ 主题模型"])})
    )
    assert ([model.vocabulary[w] for w in known.words], unknown) == (["книг", "主题", "模型"], 0)


def test_phrases_are_joined_by_priority_within_documents():
    phrases = PhraseJoiner(["b c", "a b", "c d", "b_c d", "x y"])
    joined, is_phrase = phrases.join_phrases(
        Tokens.from_texts(Strings.from_iterable(["a b c d", "", "a b x", "y c d a"]))
    )
    assert decode_documents(joined) == ["a b_c_d", "", "a_b x", "y c_d a"]
    assert is_phrase.tolist() == [False, True, True, False, False, True, False]


@pytest.mark.parametrize("phrase_mode", ["tokens", "modality"])
def test_planted_phrases_are_detected_and_used_in_inference(tmp_path, phrase_mode):
    suffixes = [" New York", " of the machine learning", " Los Angeles Times", ""]
    texts = [
        text + suffixes[n % 4] for n, text in enumerate(generate_planted_texts(200, 40, 0, alpha=5))
    ]
    source = write_lines(tmp_path / "a.txt", texts)
    model = train_model(source, tmp_path / "run", model="plsa", passes=2, phrases=phrase_mode)
    words = [word for encoder in model.encoders.values() for word in encoder.words]
    assert {w for w in words if "_" in w} == {"new_york", "machine_learning", "los_angeles_times"}
    actual = [words[w] for w in model.encode_texts(Strings.from_iterable(["In NEW YORK"])).words]
    assert actual == ["new", "york"] * (phrase_mode == "modality") + ["new_york"]
    new_source = write_lines(tmp_path / "b.txt", ["new york"])
    updated = train_model(new_source, tmp_path / "next", origin=tmp_path / "run", passes=1)
    assert updated.encoders["text"].tokenizer == model.encoders["text"].tokenizer
