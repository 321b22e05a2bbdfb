"""The kernel that decodes the texts of JSON Lines, compared with Python's parser."""

import json
import random
from pathlib import Path

from topicmill import TopicmillError
from topicmill.corpus.formats import json_files
from topicmill.corpus.readers.lines import InputFile, LineBlock
from topicmill.corpus.readers.records import RecordParser
from topicmill.corpus.settings import InputSettings
from topicmill.kernels.text.json_lines import extract_json_strings

FILE = InputFile(Path("a.jsonl"))
PARSER = RecordParser(FILE, InputSettings(), ["text"], "line")
VALID_PIECES = [
    *(piece.encode() for piece in "a \t:,{}[]'\x7f\x80я\u07ff\u0800中\uffff😀\U0010ffff"),
    *rb"\" \\ \/ \b \f \n \r \t \u0000 \u005b \u00E9 \u4e2d \ud83d\ude00 \ud83d \ude00".split(),
    b"['a', 'b']",
]
INVALID_PIECES = [
    *rb'" \ \x \u12 \u12g4'.split(),
    *b"\0 \x80 \xc0\x80 \xd1 \xe0\x80\x80 \xed\xa0\x80 \xf4\x90\x80\x80 \xf8\x88\x80\x80".split(),
]
TEMPLATES = [
    *[b'{"id": "@", "text": "@"}'] * 4,
    b' { "text" :\t"@" , "other": {"text": "@", "list": ["text", "@"]}}',
    b'{"other": {"text": "@"}, "Text": "@"}',
    b'{"text": "@", "text": "@"}',
    b'{"text": "@", "text": null}',
    b'{"text": "@", "te\\u0078t": ""}',
    b'{"text": ["@", "@"], "id": 7}',
    b'{"text": 5, "texts": "@"}',
    b'"@"',
    b" ",
]


def parse_block(content):
    try:
        batch = json_files._parse_block(PARSER, LineBlock(FILE, 5, content))
    except TopicmillError as error:
        return str(error)
    return batch.ids.to_bytes_list(), batch.texts.to_bytes_list(), batch.skipped


def test_the_kernel_moves_the_texts_out_of_the_lines():
    texts = ["plain", "", 'я "中"\n😀\\']
    for escapes in False, True:
        lines = (json.dumps({"a": [1], "text": text}, ensure_ascii=escapes) for text in texts)
        values, remainder = extract_json_strings("\n".join([*lines, ""]).encode(), 3, "text")
        assert values.decode_all() == texts
        assert remainder == b'{"a": [1], "text": ""}\n' * 3


def test_documents_and_errors_match_those_of_pythons_parser(monkeypatch):
    generator = random.Random(0)

    def generate_line():
        pieces = VALID_PIECES + INVALID_PIECES * (generator.random() < 0.2)
        first, *others = generator.choice(TEMPLATES).split(b"@")
        for other in others:
            first += b"".join(generator.choices(pieces, k=generator.randrange(4))) + other
        return (first[: generator.randrange(30)] if generator.random() < 0.05 else first) + b"\n"

    blocks = [b"".join(generate_line() for _ in range(3)) for _ in range(2000)]
    expected = list(map(parse_block, blocks))
    assert 200 < sum(isinstance(result, str) for result in expected) < 1000
    monkeypatch.setattr(json_files, "MIN_KERNEL_BYTES", 0)
    assert list(map(parse_block, blocks)) == expected
