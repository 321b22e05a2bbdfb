"""Run the manual's shell and Python examples on generated input files, and check its links."""

import contextlib
import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import topicmill
from tests.conftest import BIN_DIRECTORY, write_lines
from topicmill.cli.main import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE_PATTERN = re.compile(
    r"^```python\n((?:.*\n)*?)```|^    ((?:topicmill|mpiexec|zcat) (?:.*\\\n)*.*)", re.MULTILINE
)
EXAMPLE_PAGES = [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text())]
WORDS_BY_LABEL = {
    "energy": "oil prices supply barrel pipeline refinery crude",
    "space": "orbit launch rocket planet comet satellite moon",
    "music": "guitar piano concert album singer melody drum",
    "people": "king woman man queen install package quickly",
}
# Commands that create the files that a page's examples assume to exist.
SETUP_COMMANDS = {
    "running.md": ["topicmill pack news.jsonl -o corpus.h5"],
    "incremental-training.md": ["topicmill train news.jsonl -o run --model artm --topics 100"],
    "scores.md": ["topicmill train news.jsonl -o run"],
    "files.md": ["topicmill train news.jsonl -o run"],
}


def format_page_id(page):
    return str(page.relative_to(ROOT))


def generate_records():
    rng, records = np.random.default_rng(0), []
    to_cyrillic = str.maketrans("abcdefghiklmnoprstu", "абцдефгхиклмнопрсту")
    for d in range(120):
        label = list(WORDS_BY_LABEL)[d % 4]
        words = WORDS_BY_LABEL[label].split()
        text = ". ".join(" ".join(["the", *rng.choice(words, 6), "of it"]) for _ in range(4))
        records.append(
            {
                "id": str(d),
                "title": label,
                "text": text,
                "label": label,
                "date": f"2020-{d % 12 + 1}-01",
                "tags": label,
                "year": d % 5,
                "authors": [label, f"a{d % 7}"],
                "text_ru": "и не на что как это по но " + text.translate(to_cyrillic),
            }
        )
    return records


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory, records = tmp_path_factory.mktemp("examples"), generate_records()
    for name in "news.jsonl", "new.jsonl", "manual.jsonl":
        write_lines(directory / name, map(json.dumps, records))
    compressed = gzip.compress((directory / "news.jsonl").read_bytes())
    (directory / "news.jsonl.gz").write_bytes(compressed)
    table = pl.DataFrame(records).drop("authors")
    table.write_csv(directory / "news.csv")
    table.select(respondent="id", answer="text").write_excel(directory / "survey.xlsx")
    table.select(buyer="year", product="label", seller="date").write_csv(directory / "sales.csv")
    papers = (f"PT J\nTI {r['title']}\nAB {r['text']}\nPY 2020\nER\n" for r in records[:8])
    lines_by_file = {
        "news.vw": (f"{r['id']} {r['text']} |tags {r['label']}" for r in records),
        "draft.txt": [records[0]["text"]],
        "wordsim353.tsv": ["oil\tcrude\t9", "oil\tmoon\t1", "king\tqueen\t8"],
        "questions-words.txt": ["man king woman queen"],
        "savedrecs.txt": ["FN Clarivate Analytics Web of Science", *papers, "EF"],
        **{f"articles/{r['id']}.txt": [r["text"]] for r in records[:8]},
    }
    (directory / "articles").mkdir()
    for name, lines in lines_by_file.items():
        write_lines(directory / name, lines)
    return directory


def run_example_command(command):
    command = command.replace("\\\n", "").partition("  # ")[0].replace("| sbatch", "")
    arguments = shlex.split(command)
    if arguments[1] == "serve":  # It never exits, so only its arguments are parsed.
        cli.commands["serve"].make_context("serve", arguments[2:])
    elif arguments[0] == "topicmill" and ">" not in arguments:
        result = CliRunner().invoke(cli, arguments[1:], catch_exceptions=False)
        assert result.exit_code == 0, f"{command}: {result.output}"
    else:
        environment = os.environ | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            env=environment,
            check=True,
            timeout=120,
            stdin=subprocess.DEVNULL,
        )


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=format_page_id)
def test_examples_run(page, input_directory, tmp_path):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    namespace = {}
    with contextlib.chdir(tmp_path):
        for command in SETUP_COMMANDS.get(page.name, []):
            run_example_command(command)
        for code, command in EXAMPLE_PATTERN.findall(page.read_text()):
            if command:
                run_example_command(command)
                continue
            exec(code, namespace)
            # Later commands on the page may run the first script, or load the regularizer.
            if code.startswith("# mine.py"):
                Path("mine.py").write_text(code)
            elif not Path("script.py").exists():
                Path("script.py").write_text(code)
    if page.name == "files.md":
        expected = topicmill.load(tmp_path / "run").word_topic_counts()
        assert np.allclose(namespace["n_wt"].toarray(), expected.toarray())


@pytest.mark.parametrize("page", PAGES, ids=format_page_id)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors
