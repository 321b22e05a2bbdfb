"""Writing the packed corpus on all ranks. See docs/reference/files.md.

Each rank writes its part of every array to the workspace. The root rank then lays out the HDF5
file without the arrays' chunks, and the ranks fill disjoint regions of it.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from topicmill.common.checksums import append_trailer, compute_checksums
from topicmill.common.files import write_atomically
from topicmill.common.hdf5 import CHUNK_LENGTH, AppendableDataset, write_array
from topicmill.common.hdf5_chunks import ChunkLayout
from topicmill.corpus.packed.array_parts import ArrayPart, JoinedArray, PartWriter
from topicmill.corpus.packed.corpus import CORPUS_FORMAT, write_vocabulary
from topicmill.corpus.packed.workspace import Record, Workspace, append_record
from topicmill.corpus.settings import TEXT
from topicmill.corpus.string_dataset import BYTE_CHUNK_LENGTH, OFFSET_CHUNK_LENGTH
from topicmill.corpus.text.tokenizer import WHITESPACE_TOKENIZER, Tokenizer
from topicmill.corpus.tokens import Documents
from topicmill.corpus.vocabulary import VocabularySelection
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings

MAX_COMPARED_IDS = 1_000_000  # bounds the memory for counting repeated ids
SEGMENT_BYTES = 1 << 28  # of an array, hashed by one thread; fingerprints depend on this value
# A multiple of any page size, because two NFS clients that write to one page can lose data.
REGION_BYTES = 1 << 23
# By array name. `weights` and `marks` are omitted if every value is the default.
_DEFAULTS: dict[str, np.generic] = {
    "starts": np.int64(0),
    "utf8": np.uint8(0),
    "words": np.uint32(0),
    "weights": np.float32(1),
    "marks": np.uint32(0),
}
_IDS_GROUP = "ids"
_Arrays = dict[tuple[str, str], JoinedArray]  # by the path of the group, and the array's name


def _write_parts(
    workspace: Workspace,
    groups: dict[str, str],
    batches: Iterable[tuple[Strings, dict[str, Documents]]],
) -> dict[tuple[str, str], ArrayPart]:
    """Write this rank's `batches`. Its `starts` omit the leading 0, and count from its own part."""
    keys = [(_IDS_GROUP, name) for name in Strings._fields]
    keys += [(group, name) for group in groups.values() for name in Documents._fields]
    writers = {(group, name): PartWriter(workspace, _DEFAULTS[name]) for group, name in keys}

    def append_ragged(group: str, ragged: Strings | Documents) -> None:
        _, *names = ragged._fields
        ends = ragged.starts[1:] + writers[group, names[0]].part.length
        writers[group, "starts"].append(ends, ragged.size)
        for name in names:
            writers[group, name].append(getattr(ragged, name), len(ragged[1]))

    for ids, documents in batches:
        append_ragged(_IDS_GROUP, ids)
        for modality, group in groups.items():
            append_ragged(group, documents[modality])
    return {key: writer.part for key, writer in writers.items()}


def _join_parts(rank_parts: list[dict[tuple[str, str], ArrayPart]]) -> _Arrays:
    arrays: _Arrays = {}
    for group, name in reversed(rank_parts[0]):  # a group's `starts` need its other arrays
        parts, shifts = [parts[group, name] for parts in rank_parts], None
        if name == "starts":
            values = arrays[group, "utf8" if group == _IDS_GROUP else "words"]
            parts, shifts = [ArrayPart(1), *parts], np.append(0, values.offsets)
        array = JoinedArray(_DEFAULTS[name], parts, shifts)
        if not (name in ("weights", "marks") and array.is_default):
            arrays[group, name] = array
    return dict(reversed(arrays.items()))


def _hash_arrays(workspace: Workspace, arrays: _Arrays) -> dict[tuple[str, str], bytes]:
    """Return the SHA-256 of each modality's arrays, or of the digests of their segments."""
    segments = [
        (key, range(array.length)[start : start + step])
        for key, array in arrays.items()
        if key[0] != _IDS_GROUP and (step := SEGMENT_BYTES // array.dtype.itemsize)
        for start in range(0, max(array.length, 1), step)
    ]

    def hash_segment(segment: tuple[tuple[str, str], range]) -> bytes:
        (key, span), digest = segment, hashlib.sha256()
        for start in span[::CHUNK_LENGTH]:
            digest.update(arrays[key].read_slice(start, min(start + CHUNK_LENGTH, span.stop)).data)
        return digest.digest()

    share = workspace.get_share(segments, [len(span) for _, span in segments])
    results = workspace.run_on_all(lambda: list(workspace.map_in_order(hash_segment, share)))
    digests: dict[tuple[str, str], list[bytes]] = {}
    for (key, _), digest in zip(segments, chain(*results), strict=True):
        digests.setdefault(key, []).append(digest)
    return {
        key: hashlib.sha256(b"".join(items)).digest() if len(items) > 1 else items[0]
        for key, items in digests.items()
    }


def _compute_fingerprint(
    name: str, words: Strings, group: str, digests: dict[tuple[str, str], bytes]
) -> str:
    parts = [name.encode(errors="replace"), hashlib.sha256(words.join_terminated(b"\n")).digest()]
    parts += [digests.get((group, key), hashlib.sha256().digest()) for key in Documents._fields]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _count_repeated_ids(arrays: _Arrays) -> int:
    offsets, distinct_ids = arrays[_IDS_GROUP, "starts"], StringSet()
    count = min(offsets.length - 1, MAX_COMPARED_IDS)
    for first in range(0, count, 1 << 16):
        starts = offsets.read_slice(first, min(first + (1 << 16), count) + 1)
        utf8 = arrays[_IDS_GROUP, "utf8"].read_slice(starts[0], starts[-1])
        distinct_ids.add(Strings(starts - starts[0], utf8))
    return count - distinct_ids.size


def _choose_chunk_length(group: str, name: str, array: JoinedArray) -> int:
    if group == _IDS_GROUP:
        return OFFSET_CHUNK_LENGTH if name == "starts" else BYTE_CHUNK_LENGTH
    return 1 << 14 if name == "starts" else array.length


def _fill_regions(
    workspace: Workspace,
    path: Path,
    file_size: int,
    contents: list[tuple[ChunkLayout, JoinedArray]],
) -> list[Record]:
    """Write this rank's regions of `path`, and return the location of their page checksums."""

    def fill_region(offset: int) -> bytes:
        region = np.zeros(min(REGION_BYTES, file_size - offset), np.uint8)
        with path.open("r+b") as file:
            file.seek(offset)
            if file.readinto(region.data) != len(region):  # it has the root rank's metadata
                raise OSError(f"{path} is truncated")
            for layout, array in contents:
                layout.fill_region(region, offset, array.read_slice)
            file.seek(offset)
            file.write(region.data)
        return compute_checksums(region.data, offset)

    offsets = range(0, file_size, REGION_BYTES)
    if not (share := workspace.get_share(offsets, [1] * len(offsets))):
        return []
    with workspace.create_file("checksums") as file:
        record = append_record(file, b"".join(workspace.map_in_order(fill_region, share)))
    with path.open("r+b") as output:
        os.fsync(output.fileno())  # the root rank's sync covers only its own host
    return [record]


def write_corpus(
    workspace: Workspace,
    tokenizers: dict[str, Tokenizer],
    selections: dict[str, VocabularySelection],
    batches: Iterable[tuple[Strings, dict[str, Documents]]],
    metadata: dict[str, Any],
) -> None:
    """Write the workspace's output, with the ranks' `batches` in rank order. Collective.

    A batch has document ids and encoded modalities. The first item of `selections` must be the
    text. `metadata` is stored as JSON attributes.
    """
    groups = {name: f"modalities/{index or TEXT}" for index, name in enumerate(selections)}
    arrays = _join_parts(workspace.run_on_all(lambda: _write_parts(workspace, groups, batches)))
    digests = _hash_arrays(workspace, arrays)

    def lay_out_file() -> tuple[Path, int, list[ChunkLayout]]:
        path = stack.enter_context(write_atomically(workspace.output, workspace.directory))
        with CORPUS_FORMAT.create_without_trailer(path) as file:
            layouts = []
            for (group, name), array in arrays.items():
                chunk_length = _choose_chunk_length(group, name, array)
                dataset = AppendableDataset(
                    file.require_group(group), name, array.dtype, chunk_length
                )
                layouts.append(dataset.allocate_chunks(array.length))
            fingerprints = []
            for name, (words, counts, _) in selections.items():
                parent = file if name == TEXT else file[groups[name]]
                write_array(parent, "word_counts", counts)
                if name != TEXT:
                    parent.attrs["name"] = name
                write_vocabulary(parent, words, tokenizers.get(name, WHITESPACE_TOKENIZER))
                fingerprints.append(_compute_fingerprint(name, words, groups[name], digests))
            totals = {
                "repeated_ids": _count_repeated_ids(arrays),
                "dropped": selections[TEXT].dropped,
            }
            for name, value in (metadata | totals).items():
                file.attrs[name] = json.dumps(value)
            file.attrs["fingerprint"] = " ".join(fingerprints)
        return path, path.stat().st_size, layouts

    def commit_file() -> None:
        append_trailer(path, b"".join(map(Record.load, chain(*records))))
        stack.close()

    with ExitStack() as stack:
        path, file_size, layouts = workspace.run_on_root(lay_out_file)
        contents = list(zip(layouts, arrays.values(), strict=True))
        records = workspace.run_on_all(lambda: _fill_regions(workspace, path, file_size, contents))
        workspace.run_on_root(commit_file)
