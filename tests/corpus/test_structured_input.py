"""Content-based format detection, structured inputs, and the locations in their errors."""

import gzip
import io
import json
import os
import re
import sqlite3
import threading
import zipfile

import numpy as np
import pandas as pd
import pytest

from tests.corpus.test_formats import pack_file, read_documents, read_ids, to_parquet, to_xlsx
from topicmill import TopicmillError
from topicmill.corpus.packed.summary import format_summary
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.cells import parse_list_cell
from topicmill.corpus.readers.dates import normalize_date
from topicmill.corpus.readers.reader import CorpusReader
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.tokens import Batch, Tokens

TEXTS = ["bees pollinate clover", "owls hunt voles"]
ROWS = [{"id": "a1", "text": TEXTS[0], "kind": "x"}, {"id": "b2", "text": TEXTS[1], "kind": "y"}]
FRAME = pd.DataFrame(ROWS)
POSTS = [{"post": {"id": row["id"], "full_text": row["text"], "kind": row["kind"]}} for row in ROWS]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def create_zip(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def read_columns(path, **settings):
    """Return the ids, the texts, document field's tokens by document, and the skipped counts."""
    reader = CorpusReader([path], InputSettings(**settings))
    batch = Batch.concatenate(list(reader.map_batches(lambda batch: batch, 1)))
    columns = {"id": batch.ids.decode_all(), "skipped": dict(reader.skipped)}
    for name in "text", *batch.fields:
        words, (starts, word_ids, *_) = Tokens.from_texts(batch.get_modality(name))
        vocabulary = words.decode_all()
        columns[name] = [
            [vocabulary[n] for n in document] for document in np.split(word_ids, starts[1:-1])
        ]
    return columns | {"text": list(map(" ".join, columns["text"]))}


def expect_error(path, message, **settings):
    with pytest.raises(TopicmillError, match=re.escape(message)) as raised:
        read_columns(path, **settings)
    assert str(raised.value).startswith(str(path))


LAYOUTS = {
    "json lines": FRAME.to_json(orient="records", lines=True),
    "indented array": json.dumps(ROWS, indent=2),
    **{o: FRAME.to_json(orient=o) for o in ("columns", "index", "split", "table", "records")},
    "ids as the index": FRAME.set_index("id").to_json(),
    "ids as keys": FRAME.set_index("id").to_json(orient="index"),
    "lists as columns": json.dumps(FRAME.to_dict("list")),
    "response": json.dumps({"meta": {"count": 2}, "data": ROWS, "includes": {"posts": ROWS[:1]}}),
    "pages": "".join(json.dumps({"data": page}) + "\n" for page in (ROWS[:1], [], ROWS[1:])),
    "deep response": json.dumps({"hits": {"hits": [{"_source": row} for row in ROWS]}}),
    "nested lines": "\n".join(map(json.dumps, POSTS)),
    "javascript": f"window.YTD.posts.part0 = {json.dumps(POSTS, indent=1)};\n",
    "tabs": FRAME.to_csv(sep="\t", index=False),
    "tabs under a title": "My export\n\n" + FRAME.to_csv(sep="\t", index=False),
    "fenced": f"```\n{FRAME.to_csv(index=False)}```\n",
    "unordered columns": json.dumps(FRAME.to_dict() | {"kind": {"1": "y", "0": "x"}}),
    "commas": FRAME.to_csv(index=False),
    "utf-16": json.dumps(ROWS).encode("utf-16"),
    "workbook": to_xlsx([list(ROWS[0]), *(row.values() for row in ROWS)]),
    "parquet structs": to_parquet(POSTS),
    "zip": create_zip({"rows.csv": FRAME.to_csv(index=False), "__MACOSX/._rows.csv": "\0"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_format_is_detected_from_content_of_files_members_and_pipes(tmp_path, monkeypatch, layout):
    path = write_file(tmp_path / "in" / "export", LAYOUTS[layout])
    compressed = write_file(tmp_path / "export.gz", gzip.compress(path.read_bytes()))
    read_end, write_end = os.pipe()
    os.write(write_end, path.read_bytes())
    os.close(write_end)
    with os.fdopen(read_end) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        for source in path, path.parent, compressed, lines.STDIN:
            actual = read_columns(source, modality=["kind"])
            assert (actual["id"], actual["text"]) == (["a1", "b2"], TEXTS)
            assert actual["kind"] == [["x"], ["y"]]


@pytest.mark.parametrize("indent", [None, 1])
def test_pipe_longer_than_detection_prefix_is_read_completely(tmp_path, indent):
    rows = [{"text": f"word{n} " * 20} for n in range(1000)]
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_text, args=[json.dumps(rows, indent=indent)])
    writer.start()
    assert read_columns(path)["text"] == [row["text"].strip() for row in rows]
    writer.join()


def test_paths_select_nested_fields(tmp_path):
    rows = [
        {"post": {"say": "one", "user": {"name": "ann"}, "tags": [{"tag": "p"}, {"tag": "q"}]}},
        {"post": {"say": "two", "user": None, "tags": []}},
    ]
    path = write_file(tmp_path / "a.json", json.dumps(rows))
    actual = read_columns(path, text_field="Post.Say", modality=["user.name", "post.tags.tag"])
    assert (actual["text"], actual["user.name"]) == (["one", "two"], [["ann"], []])
    assert actual["post.tags.tag"] == [["p", "q"], []]
    expect_error(path, "among ['post.say', 'post.user.name', 'post.tags.tag']")
    write_file(path, json.dumps({"train": ROWS[:1], "test": ROWS[1:]}))
    expect_error(path, "['train.text', 'test.text']")
    assert read_columns(path, text_field="test.text")["id"] == ["b2"]
    write_file(path, FRAME.to_json(orient="values"))
    assert read_columns(path, text_field="2", id_field="1")["id"] == ["a1", "b2"]


def test_a_record_with_lists_or_objects_is_one_document(tmp_path):
    chat = {"messages": [{"content": "hello"}, {"content": "goodbye"}]}
    path = write_file(tmp_path / "a.jsonl", f"{json.dumps(chat)}\n" * 2)
    assert read_columns(path)["text"] == ["hello goodbye"] * 2
    article = {"id": 1, "text": ["one", "two"], "comments": [{"text": "x"}, {"text": "y"}]}
    assert read_columns(write_file(tmp_path / "a.json", json.dumps(article)))["text"] == ["one two"]
    story = {"story": "a long account of the whole affair", "image": {"text": "logo"}}
    expect_error(write_file(path, json.dumps(story)), "among ['story', 'image.text']")


EXPORTS = {
    "ris": "Provider: a library\n\nTY  - JOUR\nID  - 11\nAU  - Ash, A.\nAU  - Birch, B.\nTI  - Bees"
    "\nAB  - pollinate\nred\nAB  - clover\nKW  - wild bees\nKW  - crops\nPY  - 2019///\n"
    "DA  - 2019/03/05/\nER  - \n\nTY  - BOOK\nID  - 12\nT1  - Owls\nPY  - 2021\nER  -\n",
    "medline": "\nPMID- 11\nDP  - 2019 Mar 5\nTI  - Bees\nAB  - pollinate red\n      clover\n"
    "FAU - Ash, A.\nFAU - Birch, B.\nOT  - wild bees\nOT  - crops\n\n"
    "PMID- 12\nDP  - 2021 Winter\nTI  - Owls\n",
    "wos": "\ufeffFN Web of Science\nVR 1.0\nPT J\nAU Ash, A.\n   Birch, B.\nTI Bees\nDE wild\n"
    "   bees; crops\nID HONEY\nAB pollinate red\n   clover\nPD MAR 5\nPY 2019\nUT 11\nER\n\nEF\n"
    "\ufeffFN Web of Science\nVR 1.0\nPT J\nTI Owls\nPY 2021\nUT 12\nER\n\nEF",
    "wos tabs": "PT\tAU\tTI\tDE\tID\tAB\tPD\tPY\tUT\nJ\tAsh, A.; Birch, B.\tBees\twild bees; crops"
    '\t"HONEY\tpollinate red clover\tMAR 5\t2019\t11\t\nJ\t\tOwls\t\t\t\t\t2021\t12\t\n',
    "bibtex": '% saved today\n@string{b = "Bees"}\n@Article{11,\n Author = {Ash, A. and Birch, B.},'
    '\n title = b,\n abstract = "pollinate \\emph{red}\n {c}lover",\n date = {2019-03-05},\n'
    " keywords = {wild bees, crops}}\n@book{12, title = {{O}wls}, year = 2021}\n",
}


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_bibliographic_exports_have_the_same_fields(tmp_path, name, newline):
    path = write_file(tmp_path / "in" / "saved.txt", EXPORTS[name].replace("\n", newline))
    for source in path, path.parent:
        actual = read_columns(source, modality=["authors", "keywords"], date_field="date")
        assert actual["id"] == ["11", "12"]
        assert actual["text"] == ["Bees pollinate red clover", "Owls"]
        assert actual["authors"] == [["Ash, A.", "Birch, B."], []]
        assert actual["keywords"] == [["wild bees", "crops"], []]
        assert actual["date"] == [["2019-03-05"], ["2021"]]
    assert read_columns(path, text_field="abstract")["text"] == ["pollinate red clover", ""]


def test_bibtex_keeps_repeated_keys_accents_and_percent_signs(tmp_path):
    entries = '@misc{k, title = {5% of Z{\\"u}rich}}\n@misc{k, title = "R\\&D"}\n'
    actual = read_columns(write_file(tmp_path / "a.bib", entries))
    assert (actual["id"], actual["text"]) == (["k", "k"], ["5% of Zürich", "R&D"])


def test_html_yields_visible_text(tmp_path):
    page = (
        "<!doctype html><html><head><meta charset=windows-1252><title>Menu</title>"
        "<style>p{}</style>"
        "<body><h1>Café</h1><p>te<b>a</b> &amp; cake<br>jam<script>var x</script><!-- note -->"
        "<table><tr><td>one<td>two</table>"
    )
    write_file(tmp_path / "in" / "a.htm", page.encode("cp1252"))
    write_file(tmp_path / "in" / "b", page)
    actual = read_columns(tmp_path / "in", modality=["title"])
    assert (actual["id"], actual["title"]) == (["a.htm", "b"], [["Menu"]] * 2)
    assert actual["text"] == ["Café tea & cake jam one two"] * 2


def test_a_zip_archive_reads_as_its_directory(tmp_path):
    members = {
        "b/one.txt": "first\nsecond\n",
        "a.jsonl.gz": gzip.compress(b'{"text": "third"}\n'),
        "b/empty.txt": "",
        "_SUCCESS": "",
        ".hidden": "x",
    }
    for name, content in members.items():
        write_file(tmp_path / "in" / name, content)
    actual = read_columns(write_file(tmp_path / "in.zip", create_zip(members)))
    assert actual == read_columns(tmp_path / "in")
    assert actual["id"] == ["a.jsonl.gz:1", "b/empty.txt", "b/one.txt"]
    assert actual["skipped"] == {"hidden files": 1, "metadata files": 1}
    single = write_file(tmp_path / "one.zip", create_zip({"lines.txt": "first\nsecond\n"}))
    assert read_columns(single)["id"] == ["1", "2"]


def test_transactions_are_read_from_a_zip_archive(tmp_path):
    content = create_zip({"log.csv": "id,user,item\n1,ann,tea\n1,bo,jam\n", ".hidden": ""})
    corpus = pack_file(write_file(tmp_path / "a.zip", content), transaction=["user,item"])
    assert (read_documents(corpus), corpus.skipped) == ([["ann", "bo"]], {"hidden files": 1})


def create_database():
    (database := sqlite3.connect(":memory:")).execute("create table posts (body)")
    content = database.serialize()
    database.close()
    return content


STRAY_QUOTES = 'id,text\n1,"one\n2,two\n3,three"\n4,four\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"%PDF-1.7\n\xe2\xe3\n", "(PDF)"),
        ("a.csv", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "Portable Network Graphics"),
        ("a", create_database(), "SQLite"),
        ("a", create_zip({"word/document.xml": "<w/>"}), "(DOCX)"),
        ("a.txt", "{\\rtf1 words}", "(RTF)"),
        ("a.txt", "<?xml version='1.0'?>\n<posts/>", "(XML)"),
        ("a.txt", "<DOC>\n<TEXT>\nwords\n</TEXT>\n</DOC>\n", "(XML)"),
        ("a.txt", "1\n00:00:01,000 --> 00:00:02,000\nHello\n", "SRT"),
        ("a.txt", "{'text': 'one'}\n{'text': 'two'}\n", "Python literals"),
        ("a.txt", "2 0:1 5:2\n1 3:1\n", "--format ldac"),
        ("a.txt", "d1 |text cat dog\nd2 |text owl |author ann\n", "--format vw"),
        ("a.txt", "ham\tsee you\nspam\twin now\nham\tcall me\n", "its column number"),
        ("a.txt", "who,said,when\nann,hi,1\nbo,ho,2\n", "among ['who', 'said', 'when']"),
        ("a", '{"text": "a"}\n{"text": "b"}\nbroken\n{"text": "c"}\n', "line 3: broken JSON"),
        ("a.zip", create_zip({"a.txt": "words"})[:-30], "damaged, or not a ZIP archive"),
        ("a.zip", create_zip({"b.zip": create_zip({"c": "d"})}), "b.zip: is a ZIP archive"),
        ("a.zip", create_zip({"b.vw": "d cat"}), "b.vw: the format vw is not read from ZIP"),
        ("a.ris", "TY  - JOUR\nTI  - a\nER  -\nTY  - JOUR\nTI  - b\n", "line 4: the record does"),
        ("a.ris", "only prose\n", "has no bibliographic records"),
        ("a.bib", "@misc{a, title={b}}\n@misc{c, title={d\n", "line 2: broken BibTeX"),
        ("a.csv", STRAY_QUOTES, "line 2: a quote opens a cell that includes the rows up to line 4"),
        ("a.tsv", 'id\ttext\na\t"one\nb\t17"\n', "line 2: a quote opens a cell"),
        ("a.vw", "d |text a\n1 0.5 |text b\n", "line 2: '1 0.5 |' is a label"),
        ("a.vw", "d |text a\n-1 |text b\n", "line 2: '-1 |' is a label"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_error_names_the_format_or_the_line(tmp_path, name, content, message):
    expect_error(write_file(tmp_path / name, content), message)


PROSE = [
    ["BMW sales rose", "MZ rides again", "GIF or JIF"],
    ["[Music] welcome back", "[1] Smith, 2020", "{laughs} no"],
    ['["Quoted," he said]', "and left"],
    ['{"a": 1} is an object', "and this is not"],
    ['"Yes", "no" and "maybe"', "are answers"],
    ["<html> is the root element", "<body> comes later"],
    ["<p>One post</p>", "<p>Another <b>post</b></p>"],
    ["<unk> <unk> rose", "<s> it fell </s>"],
    ["<b><i>Breaking</i></b> news today", "more follows"],
    ["Body, mind and soul", "Hello, world", "Yes, sir"],
    ["It cost 1,000 or 2,000 euros"] * 4,
    ["\tAn indented paragraph.", "\tAnother one.", "\tA third."],
    ["Abstract\tWe study bees.", "They fly.", "They sting."],
    ["__label__a\tone", "__label__b\ttwo", "__label__a\tthree"],
    ["@ann{hi} there", "@bo thanks, x = 1"],
    ["Please cite:", "@misc{key,", "title = {Bees},", "year = 2020}"],
    ["PT Barnum ran a circus", "TY - thank you", "ER is a series"],
    ["window.size = [large] they said", "From here on Mon 2020"],
    ["12:30 lunch", "3 2:1 wins"],
    ["Home | News | Sport", "a | b", "plain"],
]


@pytest.mark.parametrize("texts", PROSE, ids=lambda texts: texts[0])
def test_prose_is_not_detected_as_a_structured_format(tmp_path, texts):
    path = write_file(tmp_path / "in" / "a.txt", "\n".join(texts) + "\n")
    expected = [" ".join(text.split()) for text in texts]
    assert read_columns(path)["text"] == expected
    assert read_columns(path.parent)["text"] == [" ".join(expected)]


def test_a_message_that_quotes_a_table_or_references_is_one_document(tmp_path):
    introduction = "Here is what you asked me for last week, with my best regards.\n"
    write_file(tmp_path / "in" / "a", introduction + "1\t2\tten\n" * 30)
    write_file(tmp_path / "in" / "b", introduction + "@misc{k,\n year = 2020}\n" * 30)
    assert read_columns(tmp_path / "in")["id"] == ["a", "b"]


def test_an_explicit_format_overrides_the_content(tmp_path):
    path = write_file(tmp_path / "a.txt", '{"text": "a"}\n')
    assert read_columns(path, format="text")["text"] == ['{"text": "a"}']
    assert read_columns(write_file(path, STRAY_QUOTES), format="csv")["id"] == ["1", "4"]


def test_multi_line_cells_with_commas_are_not_stray_quotes(tmp_path):
    table = 'id,text\n1,"Dear Ann\nwell, no\nyes, do\nBo, Leeds"\n2,"costs\n1,000 euros"\n'
    assert read_columns(write_file(tmp_path / "a.csv", table))["id"] == ["1", "2"]


def test_fasttext_lines_may_be_named_csv(tmp_path):
    path = write_file(tmp_path / "a.csv", "__label__x one, two\n__label__y three\n")
    assert read_columns(path, label_field="label")["text"] == ["one, two", "three"]


@pytest.mark.parametrize("batch_bytes", [16, 1 << 22])
@pytest.mark.parametrize(
    "content",
    ["a b\nc\rd\ne f\n" * 9, "a b\r\nc\rd\r\ne f\r\n" * 9, "a b\rc d\re f\r" * 9,
     "a b\r\r\nc d\r\r\ne f\r\r\n" * 9],
)  # fmt: skip
def test_bare_cr_ends_lines_only_if_it_is_predominant(tmp_path, monkeypatch, content, batch_bytes):
    monkeypatch.setattr(lines, "BATCH_BYTES", batch_bytes)
    assert (
        read_columns(write_file(tmp_path / "a.txt", content))["text"] == ["a b", "c d", "e f"] * 9
    )


def test_extra_cells_in_headerless_table_report_the_line(tmp_path):
    path = write_file(tmp_path / "a.csv", "1,one\n2,two, and more\n3,three\n")
    expect_error(path, "line 2: 3 cells, and most rows have 2", text_field="2")


def test_survey_header_rows_are_skipped(tmp_path):
    table = 'ResponseId,Q\nResponse ID,Why?\n"{""ImportId"":""r""}","{""ImportId"":""q""}"\nR1,so\n'
    actual = read_columns(write_file(tmp_path / "a.csv", table), text_field="Q")
    assert (actual["text"], actual["skipped"]) == (["so"], {"survey header rows": 2})


def test_missing_markers_and_integral_floats(tmp_path):
    table = "id,text,grade,area,day\nNA,one,1.0,EU,2020.0\n1.0,NaN,NA,NA,NaT\n007 ,two,2.50,\\N,-\n"
    path = write_file(tmp_path / "a.csv", table)
    actual = read_columns(path, modality=["grade", "area"], date_field="day")
    assert (actual["id"], actual["text"]) == (["NA", "1.0", "007 "], ["one", "", "two"])
    assert (actual["grade"], actual["area"]) == ([["1"], [], ["2.50"]], [["EU"], ["NA"], []])
    assert (actual["day"], actual["skipped"]) == ([["2020"], [], []], {"missing-value markers": 4})
    expect_error(path, "no column 'year' among ['id', 'text', 'grade',", date_field="year")


@pytest.mark.parametrize("convert", [str, json.dumps, lambda x: str(tuple(x))])
@pytest.mark.parametrize("items", [["a b", "it's", 'a "c"', "é\\"], ["x"], ["long item"] * 30])
def test_printed_lists_are_parsed_into_items(convert, items):
    array = np.array(items)
    for cell in convert(items), str(array), repr(array), str(list(array)):
        assert parse_list_cell(cell) == items


def test_bracketed_cell_edge_cases():
    assert parse_list_cell(str(np.array([1.0, np.nan, 25.0]))) == ["1", "25"]
    assert parse_list_cell("['a', nan, None]") == ["a"]
    assert parse_list_cell("[red fox, owl]") == ["red fox", "owl"]
    assert [parse_list_cell(cell) for cell in ("[deleted]", "(0, 10)", "(none)")] == [None] * 3
    with pytest.raises(ValueError, match="abbreviated"):
        parse_list_cell(str(np.arange(2000)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((f"1709251199{'0' * zeros}", "2024-02-29") for zeros in (0, 3, 6, 9)),
        ("1709251199.75", "2024-02-29"),
        ("946684800000", "2000-01-01"),
        ("-315619200", "1960-01-01"),
        ("202402291230", "2024-02-29"),
        ("20240229123059", "2024-02-29"),
    ],
)
def test_numeric_times_are_dates(text, expected):
    assert normalize_date(text) == expected


def test_an_overlong_date_is_rejected():
    with pytest.raises(ValueError, match="not a date"):
        normalize_date("1 Feb 2024" + " " * 100)


def test_repeated_ids_are_kept_and_counted(tmp_path):
    corpus = pack_file(write_file(tmp_path / "a.csv", "id,text\n7,a\n8,b\n7,c\n"))
    assert read_ids(corpus) == ["7", "8", "7"]
    assert "documents that repeat an earlier id: 1" in format_summary(corpus)


def test_libsvm_first_word_number_is_inferred(tmp_path):
    write_file(tmp_path / "vocab.txt", "ant\nbee\ncow\n")
    path = tmp_path / "a.svmlight"
    assert read_columns(write_file(path, "0 1:1\n0 3:1\n"))["text"] == ["ant", "cow"]
    assert read_columns(write_file(path, "0 1:1\n0 0:1\n"))["text"] == ["bee", "ant"]
    expect_error(write_file(path, "0 1:1\n0 2:1\n"), "may be numbered from 0 or from 1")
    write_file(tmp_path / "vocab.txt", "1\tant\n2\tbee\n3\tcow\n")
    assert read_columns(path)["text"] == ["ant", "bee"]


def test_vocabulary_may_declare_modalities(tmp_path):
    write_file(tmp_path / "a.blei.vocab", "ant @default_class\nann authors\nbee\n")
    corpus = pack_file(write_file(tmp_path / "a.blei", "2 0:1 1:1\n1 2:2\n"))
    assert read_documents(corpus) == [["ant"], ["bee", "bee"]]
    assert read_documents(corpus, "authors") == [["ann"], []]
