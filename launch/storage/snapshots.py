"""Snapshots: one part per worker, committed by a manifest. See docs/reference/files.md.

`status` imports this module, so it must not import numba at the top level.
"""

import json
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from topicmill.common.checksums import is_regular_file
from topicmill.common.errors import reporting_read_errors
from topicmill.common.files import translate_write_errors
from topicmill.common.hdf5 import FileFormat, write_array
from topicmill.common.thread_pool import ThreadPool
from topicmill.common.threads import map_in_order
from topicmill.kernels.ragged import compute_offsets, concatenate_ranges
from topicmill.launch.storage.snapshot_parts import (
    PartId,
    Rows,
    StoredState,
    read_part_index,
    write_part,
)

if TYPE_CHECKING:
    from topicmill.ps.client import Client
    from topicmill.workers.base import KeyedRaggedArray, Worker

MANIFEST_FORMAT, MANIFEST_NAME = FileFormat("topicmill snapshot", 2), "manifest.h5"
RETAINED_SNAPSHOT_COUNT = 2
SCAN_THREAD_COUNT = 8  # enough to checksum a part faster than a file system delivers it
MIN_SLICE_LENGTH = 256  # the mean run length at which slices are cheaper than an index array
_INDEX_LOCK = threading.Lock()


def _take_rows(rows: Rows, indices: np.ndarray) -> Rows:
    """Return the rows at the nonempty `indices`. A run of consecutive rows is copied at once."""
    run_starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    if len(run_starts) == 1 and len(indices) == len(rows.starts) - 1:
        return rows
    run_ends = np.append(run_starts[1:], len(indices))
    begins, ends = rows.starts[indices[run_starts]], rows.starts[indices[run_ends - 1] + 1]
    starts = compute_offsets(rows.starts[indices + 1] - rows.starts[indices])
    if starts[-1] < MIN_SLICE_LENGTH * len(begins):
        elements = concatenate_ranges(begins, ends - begins)
        return Rows(starts, tuple(field[elements] for field in rows.fields))
    slices = list(map(slice, begins.tolist(), ends.tolist()))
    return Rows(starts, tuple(np.concatenate([f[s] for s in slices]) for f in rows.fields))


def _concatenate_rows(pieces: list[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    starts = compute_offsets(np.concatenate([np.diff(piece.starts) for piece in pieces]))
    fields = zip(*(piece.fields for piece in pieces), strict=True)
    return Rows(starts, tuple(map(np.concatenate, fields)))


def _add_keys(keys: np.ndarray, rows: Rows) -> "KeyedRaggedArray":
    from topicmill.workers.base import KeyedRaggedArray

    return KeyedRaggedArray(keys, *rows)


class _Segment(NamedTuple):
    state: StoredState
    number: int

    def read_rows(self) -> Rows:
        return self.state.read_segment(self.number)


def _list_segments(states: list[StoredState]) -> list[_Segment]:
    return [_Segment(s, number) for s in states for number in range(len(s.segment_starts) - 1)]


class _StateIndex:
    """Locates the keys of one state. Its rows are numbered through all parts, in worker order."""

    def __init__(self, states: list[StoredState]) -> None:
        self.states, self.segments = states, _list_segments(states)
        row_counts = np.concatenate([np.diff(state.segment_starts) for state in states])
        self.segment_starts = compute_offsets(row_counts)
        first_keys = np.concatenate([state.first_keys for state in states])
        first_rows = compute_offsets(np.concatenate([state.run_lengths for state in states]))
        order = first_keys.argsort()
        self._first_keys, self._first_rows = first_keys[order], first_rows[order]

    def find_rows(self, keys: np.ndarray) -> np.ndarray:
        runs = self._first_keys.searchsorted(keys, "right") - 1
        return self._first_rows[runs] + (keys - self._first_keys[runs])

    def create_empty_rows(self) -> Rows:
        dtypes = max((state.dtypes for state in self.states), key=len)
        return Rows(np.zeros(1, np.int64), tuple(np.zeros(0, dtype) for dtype in dtypes))


class Snapshot:
    """Reads a complete snapshot: the manifest on construction, and parts on demand. Thread-safe."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with MANIFEST_FORMAT.open(directory / MANIFEST_NAME) as file:
            manifest = json.loads(file.attrs["about"])
            self.arrays: dict[str, np.ndarray] = {name: file[name][:] for name in file}
            self.passes: float = manifest["passes"]
            self.score: float = manifest["score"]
            self.worker_count: int = manifest["workers"]
            self.corpus_fingerprint: str = manifest["corpus"]
            self.settings: dict[str, Any] = manifest["settings"]
            self.metadata: dict[str, Any] = manifest["facts"]
            self.state_names: list[str] = manifest["names"]
        self._indexes: dict[str, _StateIndex] = {}

    def _read_part_index(self, worker: int) -> dict[str, StoredState]:
        return read_part_index(self.directory, PartId(self.passes, worker, self.worker_count))

    def _load_index(self, name: str) -> _StateIndex:
        with _INDEX_LOCK:
            if not self._indexes:
                parts = list(map(self._read_part_index, range(self.worker_count)))
                for state_name in self.state_names:
                    self._indexes[state_name] = _StateIndex([part[state_name] for part in parts])
            return self._indexes[name]

    def verify_part(self, worker: int) -> None:
        """Read a worker's entire part to verify its checksums."""
        segments = _list_segments(list(self._read_part_index(worker).values()))
        for _ in map_in_order(_Segment.read_rows, segments, SCAN_THREAD_COUNT):
            pass

    def iterate_chunks(self, name: str) -> Iterator["KeyedRaggedArray"]:
        """Yield all of the state `name` in chunks of bounded size, in worker order."""
        for state in self._load_index(name).states:
            keys = concatenate_ranges(state.first_keys, state.run_lengths)
            numbers = range(len(state.segment_starts) - 1)
            segments = map_in_order(state.read_segment, numbers, SCAN_THREAD_COUNT)
            for first_row, rows in zip(state.segment_starts, segments, strict=False):
                yield _add_keys(keys[first_row : first_row + len(rows.starts) - 1], rows)

    def read_keys(self, name: str, keys: np.ndarray) -> "KeyedRaggedArray":
        """Return the state of `keys` from any parts, reading each segment that has one of them.

        It runs on the calling thread and mostly without the GIL, so threads can share the keys.
        """
        index = self._load_index(name)
        if not len(keys):
            return _add_keys(keys, index.create_empty_rows())
        rows = index.find_rows(keys)
        numbers = index.segment_starts.searchsorted(rows, "right") - 1
        order, pieces = numbers.argsort(kind="stable"), []
        for selected in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            number = numbers[selected[0]]
            indices = rows[selected] - index.segment_starts[number]
            pieces.append(_take_rows(index.segments[number].read_rows(), indices))
        result, pieces = _concatenate_rows(pieces), []
        return _add_keys(keys, _take_rows(result, order.argsort(kind="stable")))


def list_snapshots(parent: Path) -> list[Path]:
    """Return the snapshot directories in `parent`, complete or not, newest first."""
    with reporting_read_errors(parent):
        try:  # glob would report an unreadable directory as an empty one
            paths = [path for path in parent.iterdir() if path.name.startswith("pass-")]
        except (FileNotFoundError, NotADirectoryError):
            return []
    return sorted(paths, key=lambda path: (len(path.stem), path.name), reverse=True)


def parse_passes(directory: Path) -> float:
    """Return the pass in the name of a snapshot's directory."""
    text = directory.name.removeprefix("pass-")
    return float(text) if "." in text else int(text)


def is_complete(directory: Path) -> bool:
    with reporting_read_errors(directory / MANIFEST_NAME):
        return is_regular_file(directory / MANIFEST_NAME)


def find_latest_snapshot(parent: Path) -> Snapshot | None:
    return next(map(Snapshot, filter(is_complete, list_snapshots(parent))), None)


def remove_old_snapshots(parent: Path, keep: int = 0) -> None:
    """Remove the snapshots that are older than the newest `keep` complete ones.

    Newer incomplete ones remain, as workers may be writing them. Manifests are deleted first, so
    an interruption never leaves a manifest whose part files are missing.
    """
    obsolete, kept_count = [], 0
    for directory in list_snapshots(parent):
        if kept_count < keep:
            kept_count += is_complete(directory)
        else:
            obsolete.append(directory)
    for directory in reversed(obsolete):
        (directory / MANIFEST_NAME).unlink(missing_ok=True)
    for directory in obsolete:
        shutil.rmtree(directory)


def save_snapshot(
    parent: Path, worker: "Worker", client: "Client", pool: ThreadPool, metadata: dict[str, Any]
) -> None:
    """Write a snapshot. Collective. `metadata` has the corpus's fingerprint and the settings."""
    name = f"pass-{worker.passes:016.9f}".rstrip("0").rstrip(".")
    directory, state = parent / name, worker.get_snapshot_state()
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    part_id = PartId(worker.passes, client.worker_index, client.worker_count)
    write_part(directory, part_id, state.worker_state, pool)
    client.wait_at_barrier()
    if client.is_root:
        with MANIFEST_FORMAT.create(directory / MANIFEST_NAME) as file:
            progress = {"passes": worker.passes, "score": worker.score}
            progress["workers"] = client.worker_count
            contents = {"facts": state.metadata, "names": list(state.worker_state)}
            file.attrs["about"] = json.dumps(metadata | progress | contents)
            for name, array in state.arrays.items():
                write_array(file, name, array)
        with translate_write_errors(parent):
            remove_old_snapshots(parent, RETAINED_SNAPSHOT_COUNT)
