"""Writing a snapshot's parts on several threads, and reading any keys from them."""

import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from topicmill.common.errors import CorruptFileError, ReadError
from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.ragged import compute_offsets
from topicmill.launch.storage import snapshot_parts, snapshots
from topicmill.workers.base import KeyedRaggedArray, SnapshotState

KEY_COUNT, DTYPES = 600, (np.uint16, np.float64)


def create_chunk(rows, keys):
    """The reference implementation of `read_keys`."""
    values = np.concatenate([[], *(rows[key] for key in keys)])
    starts = compute_offsets([len(rows[key]) for key in keys])
    fields = tuple(values.astype(dtype) for dtype in DTYPES)
    return KeyedRaggedArray(np.array(keys, np.int64), starts, fields)


def assert_chunks_equal(actual, expected):
    arrays = ((chunk.keys, chunk.starts, *chunk.fields) for chunk in (actual, expected))
    for actual_array, expected_array in zip(*arrays, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


def save_parts(parent, chunks_by_worker, thread_count):
    with ThreadPool(thread_count) as pool:
        for index, chunks in reversed(list(enumerate(chunks_by_worker))):
            state = SnapshotState({}, {}, {"rows": chunks})
            worker = SimpleNamespace(passes=1, score=0, get_snapshot_state=lambda s=state: s)
            client = SimpleNamespace(
                worker_index=index,
                worker_count=len(chunks_by_worker),
                is_root=index == 0,
                wait_at_barrier=lambda: None,
            )
            snapshots.save_snapshot(parent, worker, client, pool, {"corpus": "", "settings": {}})
    return snapshots.find_latest_snapshot(parent)


@pytest.fixture
def rows(monkeypatch):
    """Some rows are empty, and some are larger than a segment."""
    monkeypatch.setattr(snapshot_parts, "SEGMENT_BYTES", 20_000)
    rng = np.random.default_rng(0)
    sizes = rng.choice([0, 1, 30, 5000], KEY_COUNT, p=[0.2, 0.2, 0.58, 0.02])
    return [rng.integers(60_000, size=size) for size in sizes]


@pytest.mark.parametrize("thread_count", [1, 5])
def test_any_keys_are_read_from_any_parts(rows, tmp_path, thread_count):
    rng = np.random.default_rng(1)
    scattered = rng.permutation(range(300, KEY_COUNT))
    keys_by_worker = [[], [[], range(100, 300), scattered[:99]], [scattered[99:], range(100)]]
    chunks = [[create_chunk(rows, keys) for keys in lists] for lists in keys_by_worker]
    snapshot = save_parts(tmp_path, chunks, thread_count)
    selections = [], [7], range(KEY_COUNT), range(90, 110), rng.integers(KEY_COUNT, size=400)
    for keys in selections:
        expected = create_chunk(rows, keys)
        assert_chunks_equal(snapshot.read_keys("rows", expected.keys), expected)
    stored = list(snapshot.iterate_chunks("rows"))
    written_keys = [key for lists in keys_by_worker for keys in lists for key in keys]
    assert [key for chunk in stored for key in chunk.keys] == written_keys
    for chunk in stored:
        assert_chunks_equal(chunk, create_chunk(rows, chunk.keys))


def test_all_threads_write_even_small_chunks_concurrently(rows, tmp_path, monkeypatch):
    barrier, thread_ids, pwrite = threading.Barrier(4, timeout=30), set(), os.pwrite

    def write_when_all_threads_do(*args):
        if threading.get_ident() not in thread_ids:
            thread_ids.add(threading.get_ident())
            barrier.wait()
        return pwrite(*args)

    monkeypatch.setattr(os, "pwrite", write_when_all_threads_do)
    save_parts(tmp_path, [[create_chunk(rows, [key]) for key in range(KEY_COUNT)]], 4)
    assert len(thread_ids) == 4


def test_only_the_segments_of_the_requested_keys_are_read(rows, tmp_path):
    snapshot = save_parts(tmp_path, [[create_chunk(rows, range(KEY_COUNT))]], 2)
    path = snapshot.directory / "worker-0.bin"
    with path.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"corrupt!")
    expected = create_chunk(rows, range(KEY_COUNT // 2))
    assert_chunks_equal(snapshot.read_keys("rows", expected.keys), expected)
    with pytest.raises(CorruptFileError, match=r"worker-0\.bin: damaged: checksum mismatch"):
        snapshot.read_keys("rows", np.array([KEY_COUNT - 1]))


def test_a_read_error_is_not_corruption(rows, tmp_path):
    snapshot = save_parts(tmp_path, [[create_chunk(rows, range(10))]], 1)
    path = snapshot.directory / "worker-0.bin"
    path.unlink()
    path.symlink_to(path.name)  # ELOOP
    with pytest.raises(ReadError, match=r"worker-0\.bin: cannot read"):
        snapshot.verify_part(0)
