"""Matching the names of fields, which may be paths into nested records: `tweet.full_text`."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

MISSING = object()
MAX_DEPTH = 8


@lru_cache(maxsize=1 << 12)
def normalize_name(name: str) -> str:
    """Return a comparison key that ignores case, separators and Unicode normalization form."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def iterate_leaves(record: Mapping[str, Any], depth: int = 1) -> Iterator[tuple[str, Any]]:
    """Yield each field's path and value. A list of objects is represented by its first item."""
    for key, value in record.items():
        child = value[0] if isinstance(value, list) and value else value
        if isinstance(child, dict) and child and depth < MAX_DEPTH:
            yield from ((f"{key}.{path}", leaf) for path, leaf in iterate_leaves(child, depth + 1))
        else:
            yield str(key), value


def find_nested_name(names: Iterable[str], suffixes: Iterable[str]) -> str | None:
    """Return the least nested of `names` that ends with one of `suffixes`, if it is unique."""
    endings = tuple(f".{normalize_name(suffix)}" for suffix in suffixes)
    matches = [name for name in names if normalize_name(name).endswith(endings)]
    depth = min((name.count(".") for name in matches), default=0)
    matches = [name for name in matches if name.count(".") == depth]
    return matches[0] if len(matches) == 1 else None


def get_nested_value(value: Any, path: str) -> Any:
    """Return the value at `path`, or MISSING. A list of objects gives a list of their values."""
    if isinstance(value, list):
        values = (get_nested_value(item, path) for item in value if isinstance(item, dict))
        lists = (child if isinstance(child, list) else [child] for child in values)
        return [item for child in lists for item in child if item not in (MISSING, None)]
    if not isinstance(value, dict | Mapping):
        return None if value is None else MISSING
    if path in value:
        return value[path]
    first, _, subpath = path.partition(".")
    if first in value:
        return get_nested_value(value[first], subpath)
    for key in value:  # another spelling, or a key that contains dots
        normalized_path, normalized_key = normalize_name(path), normalize_name(str(key))
        if normalized_path == normalized_key:
            return value[key]
        if normalized_path.startswith(f"{normalized_key}."):
            return get_nested_value(value[key], path.split(".", normalized_key.count(".") + 1)[-1])
    return MISSING


def list_candidate_paths(name: str, text_field: str) -> list[str]:
    """Return the paths to try for `name`: the top level, then each ancestor of `text_field`."""
    parents = text_field.split(".")[:-1]
    return [name, *(".".join([*parents[:depth], name]) for depth in range(len(parents), 0, -1))]
