"""python -m topicmill.cli.demo OUT.jsonl: write an English corpus that needs no download.

Its documents are the docstrings of the standard library and of topicmill's dependencies. Their
source files are parsed, not imported or executed.
"""

import ast
import json
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

PACKAGES = "click", "h5py", "numpy", "pydantic", "rich", "scipy"
SKIPPED_DIRECTORIES = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}
MIN_WORDS = 20
_DOCUMENTED_NODE_TYPES = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
# Examples, section headings, markup, and code between backticks.
_NOT_PROSE = re.compile(r"^\s*(?:>>>|\.\. )(?:.+\n?)*|^.+\n\s*-{3,}$|:\w+:|`+[^`]*`+", re.MULTILINE)


def _iterate_source_files() -> Iterator[tuple[str, Path]]:
    specs = map(find_spec, PACKAGES)
    packages = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    for root in Path(sysconfig.get_path("stdlib")), *packages:
        for path in sorted(root.rglob("*.py")):
            if SKIPPED_DIRECTORIES.isdisjoint(path.relative_to(root).parts):
                yield path.relative_to(root.parent).as_posix(), path


def iterate_docstrings() -> Iterator[dict[str, str]]:
    seen = set()
    for name, path in _iterate_source_files():
        with warnings.catch_warnings(action="ignore"):
            pending: list[ast.AST] = [ast.parse(path.read_bytes())]
        while pending:
            if isinstance(node := pending.pop(), _DOCUMENTED_NODE_TYPES):
                pending += node.body
                text = _NOT_PROSE.sub(" ", ast.get_docstring(node) or "")
                if len(text.split()) >= MIN_WORDS and text not in seen:
                    seen.add(text)
                    yield {"id": f"{name}:{getattr(node, 'lineno', 1)}", "text": text}


if __name__ == "__main__":
    lines = [json.dumps(record) + "\n" for record in iterate_docstrings()]
    Path(sys.argv[1]).write_text("".join(lines), encoding="utf-8")
