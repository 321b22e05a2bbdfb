"""Modalities from JSON Lines fields and Vowpal Wabbit namespaces."""

import re
from collections import Counter

import pytest

from tests.conftest import get_weighted_counts, train_model, write_lines
from topicmill import TopicmillError
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.readers import lines
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings

VW = "d1 Cat dog:2.5 |author ann:2 | fish\n\nd2 |@default_class dog\tx:0 |tags a b\nd3\n|author bo"
BAGS = {
    "text": [{"Cat": 1, "dog": 2.5, "fish": 1}, {"dog": 1}, {}, {}],
    "author": [{"ann": 2}, {}, {}, {"bo": 1}],
    "tags": [{}, {"a": 1, "b": 1}, {}, {}],
}


def pack_bags(path, **input_settings):
    corpus = pack_corpus(
        [path], path.with_name("out.h5"), InputSettings(**input_settings), TextSettings()
    )
    bags = {name: [Counter() for _ in range(corpus.n_documents)] for name in corpus.modalities}
    for name, documents in bags.items():
        starts, words, weights, _ = corpus.read_documents(corpus.split_into_ranges(2), name)
        vocabulary = corpus.read_words(name)
        for d, bag in enumerate(documents):
            for i in range(starts[d], starts[d + 1]):
                bag[vocabulary[words[i]]] += 1 if weights is None else float(weights[i])
    rounded = {
        n: [{w: round(x, 4) for w, x in bag.items()} for bag in documents]
        for n, documents in bags.items()
    }
    return corpus, rounded


@pytest.mark.parametrize("batch_bytes", [1, 1000])
@pytest.mark.parametrize(("name", "newline"), [("a.vw", "\n"), ("a.VW.txt", "\r\n")])
def test_vowpal_wabbit(tmp_path, monkeypatch, name, newline, batch_bytes):
    monkeypatch.setattr(lines, "BATCH_BYTES", batch_bytes)
    (tmp_path / name).write_text(VW, newline=newline)
    corpus, bags = pack_bags(tmp_path / name)
    assert bags == BAGS
    assert corpus.read_ids(range(4)).decode_all() == ["d1", "d2", "d3", "5"]
    assert corpus.skipped == {"blank lines": 1, "tokens of weight 0": 1}


def test_text_field_selects_a_namespace(tmp_path):
    _, bags = pack_bags(write_lines(tmp_path / "a.txt", [VW]), format="vw", text_field="author")
    assert (bags["text"], bags["@default_class"]) == (BAGS["author"], BAGS["text"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("d http://x.org", "a token cannot hold a colon"),
        ("d a:-1", "non-negative weight"),
        ("d a:nan", "non-negative weight"),
        ("d a:1,5", "non-negative weight"),
        ("d a:9e6 b:inf", "limit of 10,000,000"),
        ("d :3", "not a token"),
        ("d |a:2 b", "use --modality"),
        ("1 0.5 'tag| a b", "label or tag"),
    ],
)
def test_invalid_line_is_reported_with_its_number(tmp_path, line, cause):
    with pytest.raises(TopicmillError, match=rf"a\.vw, line 2: .*{re.escape(cause)}"):
        pack_bags(write_lines(tmp_path / "a.vw", ["d a", line]))


def test_json_fields_become_modalities(tmp_path):
    records = ['{"text": "cats", "Tags": ["New York", 7.0, null, NaN, ""]}', '{"text": "dogs"}']
    path = write_lines(tmp_path / "a.jsonl", [*records, '{"text": "", "tags": "7"}'])
    assert pack_bags(path, modality=["tags=5"])[1]["tags"] == [
        {"New York": 1, "7": 1},
        {},
        {"7": 1},
    ]
    with pytest.raises(TopicmillError, match="no document has tokens in 'tag'"):
        pack_bags(path, modality=["tag"])
    with pytest.raises(TopicmillError, match="line 1: field 'tags' should hold a value"):
        pack_bags(write_lines(path, ['{"text": "", "tags": {"a": 1}}']), modality=["tags"])


def test_token_and_modality_weights_scale_model_counts(tmp_path):
    path = write_lines(tmp_path / "a.vw", [VW])
    model = train_model(path, tmp_path / "run", model="plsa", topics=1, modality=["author=10"])
    words = [word for encoder in model.encoders.values() for word in encoder.words]
    counts = {"dog": 3.5, "Cat": 1, "fish": 1, "ann": 20, "bo": 10, "a": 1, "b": 1}
    assert dict(zip(words, get_weighted_counts(model)[:, 0], strict=True)) == pytest.approx(counts)
    with pytest.raises(TopicmillError, match="needs integer token weights"):
        train_model(path, tmp_path / "gibbs")
