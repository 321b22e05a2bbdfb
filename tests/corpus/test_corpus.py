"""Packing and tokenizing a corpus, and the errors for invalid input."""

import gzip
import json
import re
import unicodedata
from itertools import pairwise

import h5py
import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.conftest import write_lines
from topicmill import TopicmillError
from topicmill.corpus.packed import tokenization, word_shuffle
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.packed.summary import format_summary
from topicmill.corpus.readers import lines
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.corpus.text.tokenizer import Tokenizer
from topicmill.kernels.text.strings import Strings

TEXTS = ["The cat sat; the CAT ran.", "", "Dogs bark at the café", "cat"]
TOKENS = [["cat", "sat", "cat", "ran"], [], ["dogs", "bark", "café"], ["cat"]]
RECORDS = [json.dumps({"id": f"00{i}", "text": text}) for i, text in enumerate(TEXTS)]


def pack_files(*inputs, input_settings=None, **text):
    output = inputs[0].parent / "out.h5"
    return pack_corpus(
        list(inputs), output, InputSettings(**input_settings or {}), TextSettings(**text)
    )


def read_tokens(corpus):
    starts, words, *_ = corpus.read_documents(corpus.split_into_ranges(3))
    return [[corpus.read_words()[w] for w in doc] for doc in np.split(words, starts[1:-1])]


def read_ids(corpus):
    return [
        name
        for block in corpus.split_into_ranges(3)
        for name in corpus.read_ids(block).decode_all()
    ]


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", "\n".join(TEXTS).encode(), "utf-8"),
        ("a.txt", "\r\n".join([*TEXTS, ""]).encode("utf-8-sig"), "UTF8"),
        ("a.txt", "\r".join(TEXTS).encode("cp1252"), "cp1252"),
        ("a.txt", "\n".join(TEXTS).encode("utf-16"), "utf-8"),
        ("a.txt", unicodedata.normalize("NFD", "\n".join(TEXTS)).encode(), "utf-8"),
        ("a.TXT.GZ", gzip.compress("\n".join(TEXTS).encode()), "utf-8"),
        ("a.jsonl", "\n\n".join(RECORDS).encode(), "utf-8"),
        ("a.jsonl", "\n".join(RECORDS).replace('"text"', '"Text "').encode(), "utf-8"),
        ("a.jsonl.gz", gzip.compress("\n".join(RECORDS).encode()), "utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_encodings_and_line_endings_produce_the_same_corpus(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    corpus = pack_files(tmp_path / name, input_settings={"encoding": encoding})
    assert read_tokens(corpus) == TOKENS
    assert read_ids(corpus) == (["000", "001", "002", "003"] if "json" in name else list("1234"))
    assert corpus.read_words()[:2] == ["cat", "bark"]
    assert corpus.word_counts.tolist() == [3, 1, 1, 1, 1, 1]


def test_directory_yields_one_document_per_text_file(tmp_path):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    write_lines(tmp_path / "in" / "b.txt", ["first line", "second line"])
    write_lines(
        tmp_path / "in" / "sub" / "c.jsonl", ['{"text": ["listed", "words"]}', '{"text": null}']
    )
    (tmp_path / "in" / "a.gz").write_bytes(gzip.compress(b"zipped"))
    (tmp_path / "in" / ".DS_Store").write_bytes(b"\0")
    corpus = pack_files(tmp_path / "in")
    assert read_ids(corpus) == ["a.gz", "b.txt", "sub/c.jsonl:1", "sub/c.jsonl:2"]
    assert read_tokens(corpus) == [
        ["zipped"],
        ["first", "line", "second", "line"],
        ["listed", "words"],
        [],
    ]
    assert "1 hidden files" in format_summary(corpus)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Привет, МИР! Größe ﬁn", "привет мир größe fin"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
        ("covid19 3rd 2024 x snake_case don't", "covid19 snake case don"),
        ("主题模型abc", "主 题 模 型 abc"),
        ("half \ud83d emoji", "half emoji"),
        ("soft\xadhyphen non\xa0breaking—dash ＷＩＤＥ", "softhyphen non breaking dash wide"),
        ("", ""),
    ],
)
def test_tokenizer(text, expected):
    distinct, documents = Tokenizer(pretokenized=False).tokenize(Strings.from_iterable([text]))
    assert " ".join(distinct.decode_all()[w] for w in documents.words) == expected


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.text("aZя1٣\u0301中〇々\xa0 \n-—_¨½ﬁ", max_size=12), max_size=4))
def test_tokens_match_the_reference_regex(texts):
    words, (starts, numbers, *_) = Tokenizer(pretokenized=False).tokenize(
        Strings.from_iterable(texts)
    )
    pattern = r"[[\p{L}\p{Nd}]--\p{Han}][[\p{L}\p{M}\p{Nd}]--\p{Han}]+|\p{Han}"
    normalized = pl.Series(texts, dtype=pl.String).str.normalize("NFKC").str.to_lowercase()
    actual = [[words.get_string(w) for w in numbers[a:b]] for a, b in pairwise(starts)]
    runs = normalized.str.extract_all(pattern).to_list()
    assert actual == [[run for run in text_runs if not run[0].isdecimal()] for text_runs in runs]


@settings(derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.lists(st.text(st.characters(categories="LNPSM"), min_size=1), max_size=9), max_size=9
    )
)
def test_pretokenized_text_round_trips_across_batches(tmp_path, monkeypatch, docs):
    monkeypatch.setattr(lines, "BATCH_BYTES", 70)
    docs = [["The", "a"], *docs]
    corpus = pack_files(write_lines(tmp_path / "a.txt", map(" \t".join, docs)), pretokenized=True)
    assert read_tokens(corpus) == docs
    assert not corpus.dropped


def test_filters_count_dropped_tokens(tmp_path):
    source = write_lines(
        tmp_path / "a.txt", [f"the common group{i % 4} rare{i}" for i in range(100)]
    )
    corpus = pack_files(source)
    assert corpus.read_words() == ["group0", "group1", "group2", "group3"]
    assert list(corpus.dropped.values()) == [100, 100, 100]
    stop_file = write_lines(tmp_path / "stop.txt", ["Common, GROUP0"])
    custom = pack_files(
        source, stop_words=str(stop_file), builtin_stop_words=False, max_df=1, min_df=1, max_words=3
    )
    assert custom.read_words() == ["the", "group1", "group2"]
    assert custom.n_tokens + sum(custom.dropped.values()) == 400


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt: empty"),
        ("a.txt", b"fine\n\x89PNG\0\0", "a.txt, line 2: binary"),
        ("a.txt", b"fine\n" * 9000 + b"caf\xe9", "a.txt, line 9001: not utf-8 text"),
        (
            "a.txt",
            b"the and of",
            "nothing to train on: filtering dropped every token: 3 stop words",
        ),
        ("a.txt", b"12 34\n\n", "nothing to train on: filtering dropped every token: 2 numbers"),
        ("a.txt", b"?!\n\n", "nothing to train on: no words"),
        ("a.txt", b"x" * 2000, "a.txt, line 1: over the limit"),
        ("a.txt.gz", gzip.compress(b"words\n" * 99)[:-9], "damaged compressed"),
        ("a.txt.gz", b"normalized words", "damaged compressed"),
        ("a.jsonl", b'{"text": "ok"}\n{"text": "cut', "a.jsonl, line 2: broken JSON"),
        ("a.jsonl", b'{"a": "x", "b": 1}', "line 1: no field 'text' among ['a', 'b']"),
        ("a.jsonl", b'{"text": {}}', "holds dict, not text"),
        ("a.jsonl", b"[1]", "not a JSON object"),
        ("a.jsonl", b'{"text": "ok"}\n{"txt": "x"}', "line 2: no field 'text' among ['txt']"),
        ("a.txt", b"ok\nok " + b"x" * 600, "document 2: over the limit of 500 bytes for a token"),
        ("a.txt", b" ".join(b"w%d" % i for i in range(60)), "over the limit of 50 words"),
        (
            "a.json",
            b'[{"text": "ok"}, {"text": "ok"}',
            "record 3: broken JSON: the array is truncated",
        ),
        ("a.json", b'[{"text": "ok"}, {"text" "x"}]', "record 2: broken JSON"),
        ("a.csv", b"id,text", "a.csv: empty"),
        ("a.csv", b"id,title,notes\n1,a,b", "no field 'text' among ['id', 'title', 'notes']"),
        ("a.csv", b"id,text\n1,fine\n2,not, quoted", "line 3: 3 cells, and the header has 2"),
        ("a.csv", b'id,text\n1,fine\n2,"open\n3,x', "line 3: a quoted cell does not end"),
        ("a.csv", b"text,Text \na,b", "line 1: several columns are named"),
        ("a.xlsx", b"text", "damaged, or not a spreadsheet"),
        ("a.parquet", b"text", "damaged, or not Parquet"),
        ("a.mm", b"1 1 1\n1 1 1", "specify the vocabulary file with --vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_reports_its_cause_and_leaves_no_output(
    tmp_path, monkeypatch, name, content, message
):
    monkeypatch.setattr(lines, "MAX_DOCUMENT_BYTES", 1000)
    monkeypatch.setattr(tokenization, "MAX_TOKEN_BYTES", 500)
    monkeypatch.setattr(word_shuffle, "MAX_WORDS", 50)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TopicmillError, match=re.escape(message)):
        pack_files(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_damaged_and_newer_files_are_rejected(tmp_path):
    path = pack_files(write_lines(tmp_path / "a.txt", TEXTS)).path
    with h5py.File(path) as file:
        offset = file["modalities/text/words"].id.get_chunk_info(0).byte_offset
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    with pytest.raises(TopicmillError, match="damaged"):
        read_tokens(PackedCorpus(path))
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(TopicmillError, match="newer topicmill"):
        PackedCorpus(path)
