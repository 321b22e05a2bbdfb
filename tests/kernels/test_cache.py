"""A corrupt, unwritable or concurrently written kernel cache costs only a recompile."""

import threading

import numba
import numpy as np
import pytest

from topicmill.kernels import cache
from topicmill.kernels.jit import kernel


def double_first(values):
    return 2 * values[0]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_DIRECTORIES", [tmp_path / "cache"])
    return tmp_path / "cache"


def count_cache_hits(dtype=np.int64):
    """Call a new dispatcher, as a new process would, and check its result."""
    dispatcher = kernel(double_first)
    assert dispatcher(np.array([21], dtype)) == 42
    return sum(dispatcher.stats.cache_hits.values())


def test_the_installed_numba_has_the_expected_api():
    assert cache._has_expected_api()


def test_a_corrupt_entry_is_recompiled_and_replaced(cache_directory):
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (entry,) = cache_directory.iterdir()
    valid = entry.read_bytes()
    corrupt = bytearray(valid)
    corrupt[valid.index(b"\x7fELF") + 100] ^= 4
    for content in b"", valid[:-1], corrupt:
        entry.write_bytes(content)
        assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_an_entry_of_another_signature_is_never_loaded(cache_directory):
    assert [count_cache_hits(np.int64), count_cache_hits(np.float64)] == [0, 0]
    first, second = cache_directory.iterdir()
    second.write_bytes(first.read_bytes())
    assert count_cache_hits(np.int64) + count_cache_hits(np.float64) == 1


def test_a_process_waits_for_the_one_that_compiles_but_not_forever(cache_directory, monkeypatch):
    compiled, signature = kernel(double_first), (numba.int64[::1],)
    compiled.compile(signature)
    (entry,) = cache_directory.iterdir()
    entry.unlink()
    first, second, third = (cache.KernelCache(double_first) for _ in range(3))
    assert first.load_overload(signature, compiled.targetctx) is None
    with monkeypatch.context() as patch:
        patch.setattr(cache, "MAX_WAIT_SECONDS", 0.05)
        assert second.load_overload(signature, compiled.targetctx) is None
    threading.Timer(0.1, first.save_overload, [signature, compiled.overloads[signature]]).start()
    assert third.load_overload(signature, compiled.targetctx) is not None
    assert list(cache_directory.iterdir()) == [entry]


def test_an_unwritable_directory_is_skipped(cache_directory, tmp_path):
    cache_directory.touch()
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]
    cache.CACHE_DIRECTORIES.append(tmp_path / "second")
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


@pytest.mark.parametrize("change", ["removed", "other parameters"])
def test_the_standard_cache_is_used_if_the_api_differs(cache_directory, monkeypatch, change):
    if change == "removed":
        monkeypatch.delattr(numba.core.caching, "NullCache")
    else:
        monkeypatch.setattr(numba.core.caching.NullCache, "save_overload", lambda self, entry: None)
    monkeypatch.setattr(cache, "_HAS_EXPECTED_API", cache._has_expected_api())
    user_directory = numba.config.CACHE_DIR
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    assert list(cache_directory.rglob("*.nbi"))
    assert user_directory == numba.config.CACHE_DIR


def test_the_digest_covers_subpackages(tmp_path):
    source = tmp_path / "subpackage" / "helper.py"
    source.parent.mkdir()
    source.write_text("SCALE = 1")
    original_digest = cache.compute_source_digest(tmp_path)
    source.write_text("SCALE = 2")
    assert cache.compute_source_digest(tmp_path) != original_digest
