"""The on-disk cache of compiled kernels, which replaces numba's.

numba's cache has no checksums, and updates an index and its data files separately, so concurrent
writers can map a signature to another's machine code. Here an entry is one checksummed file named
by its key. An entry that is missing, unreadable or corrupt is compiled again.
"""

import contextlib
import fcntl
import hashlib
import inspect
import os
import pickle
import sys
import time
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

import llvmlite
import numba
import platformdirs
from llvmlite import binding
from numba.core import types

_SOURCE_DIRECTORY = Path(__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The private numba methods that KernelCache implements or calls, with their parameters.
WAIT_EVENT = "topicmill:wait"  # a numba event, while another process compiles a kernel
MAX_WAIT_SECONDS, _POLL_SECONDS = 30, 0.005
_EXPECTED_API = {
    "caching.NullCache.load_overload": "self sig target_context",
    "caching.NullCache.save_overload": "self sig cres",
    "codegen.CPUCodegen.magic_tuple": "self",
    "compiler.CompileResult._reduce": "self",
    "compiler.CompileResult._rebuild": "target_context libdata fndesc env signature"
    " objectmode lifted typeann reload_init referenced_envs",
    "serialize.dumps": "obj",
}


def compute_source_digest(source_directory: Path) -> str:
    """Hash the CPU's name and every source file, as numba misses edits to inlined helpers."""
    digest = hashlib.sha256(binding.get_host_cpu_name().encode())
    for source in sorted(source_directory.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _list_cache_directories() -> list[Path]:
    """Return the directories in order of preference. Entries go to the first writable one."""
    roots: list[str | Path]
    roots = [platformdirs.user_cache_dir("topicmill"), _SOURCE_DIRECTORY / "__pycache__"]
    if configured_root := os.environ.get("NUMBA_CACHE_DIR"):
        roots = [configured_root]
    digest = compute_source_digest(_SOURCE_DIRECTORY)
    return [Path(root, digest) for root in roots]


def _has_expected_api() -> bool:
    try:
        return all(
            list(inspect.signature(attrgetter(name)(numba.core)).parameters) == parameters.split()
            for name, parameters in _EXPECTED_API.items()
        )
    except AttributeError:
        return False


CACHE_DIRECTORIES = _list_cache_directories()
_HAS_EXPECTED_API = _has_expected_api()


def _describe_type(numba_type: Any) -> Any:
    """Return a value whose repr identifies the type. numba's repr omits a tuple's field names."""
    if isinstance(numba_type, tuple | types.BaseTuple):
        fields = getattr(numba_type, "instance_class", None), getattr(numba_type, "fields", None)
        return fields, [_describe_type(item) for item in numba_type]
    return str(numba_type)


class KernelCache:
    """One kernel's cache, with the interface that numba's dispatcher calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.cache_path = function, str(CACHE_DIRECTORIES[0])
        self._lock_file: IO[bytes] | None = None

    def _get_entry_name(self, signature: Any, codegen: Any) -> str:
        function, source = self._function, Path(self._function.__code__.co_filename)
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        identity = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        key = versions, identity, codegen.magic_tuple(), _describe_type(signature)
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        content = repr(key).encode() + numba.core.serialize.dumps(closure) + source.read_bytes()
        return f"{source.stem}.{function.__name__}-{hashlib.sha256(content).hexdigest()[:32]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the compiled function for `signature`, or None if this process must compile it.

        Only one of several ranks compiles a kernel. The others wait for its entry.
        """
        if result := self._read_entry(signature, context):
            return result
        with contextlib.suppress(OSError):  # without the lock, every process compiles
            self._acquire_lock(self._get_entry_name(signature, context.codegen()))
        if result := self._read_entry(signature, context):
            self._release_lock()
        return result

    def _acquire_lock(self, name: str) -> None:
        """Wait for the lock, but not for long, because its holder may be suspended."""
        CACHE_DIRECTORIES[0].mkdir(parents=True, exist_ok=True)
        self._lock_file = file = (CACHE_DIRECTORIES[0] / name).with_suffix(".lock").open("ab")
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with numba.core.event.trigger_event(WAIT_EVENT):
                time.sleep(_POLL_SECONDS)
        return None

    def _release_lock(self) -> None:
        if file := self._lock_file:
            self._lock_file = None
            with contextlib.suppress(OSError), file:
                Path(file.name).unlink()

    def _read_entry(self, signature: Any, context: Any) -> Any:
        # numba would first call context.refresh(), which loads its whole compiler and SciPy's BLAS
        # in a third of a second. Kernels allocate nothing, so their cached code needs neither.
        for directory in CACHE_DIRECTORIES:
            with contextlib.suppress(Exception):  # every failure is a cache miss
                name = self._get_entry_name(signature, context.codegen())
                entry = (directory / name).read_bytes()
                checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
                if checksum == _compute_checksum(name, payload):
                    fields = pickle.loads(payload)
                    return numba.core.compiler.CompileResult._rebuild(context, *fields)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Store `result` if a cache directory is writable."""
        for directory in CACHE_DIRECTORIES:
            with contextlib.suppress(Exception):  # a failure costs only a later recompile
                if not result.library.has_dynamic_globals:  # addresses within this process
                    name = self._get_entry_name(signature, result.codegen)
                    _write_entry(directory / name, numba.core.serialize.dumps(result._reduce()))
                break
        self._release_lock()

    def flush(self) -> None:
        """Do nothing: an entry's name covers its source, so no entry is outdated."""


def _compute_checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _write_entry(path: Path, payload: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_bytes(_compute_checksum(path.name, payload) + payload)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def enable_caching(dispatcher: Any) -> None:
    """Give `dispatcher` a KernelCache, or numba's standard cache if its private API differs."""
    if _HAS_EXPECTED_API and hasattr(dispatcher, "_cache"):
        dispatcher._cache = KernelCache(dispatcher.py_func)
        return
    # numba reads CACHE_DIR once, here, so the user's own numba code keeps its setting.
    config: Any = numba.config
    user_directory, config.CACHE_DIR = config.CACHE_DIR, str(CACHE_DIRECTORIES[0])
    # No directory is writable, or NUMBA_DISABLE_JIT has left a plain function.
    with contextlib.suppress(RuntimeError, AttributeError):
        dispatcher.enable_caching()
    config.CACHE_DIR = user_directory
