"""Temporary directories for models and indexes that the Python API creates without a path."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not a forked child
        shutil.rmtree(directory, ignore_errors=True)


class TemporaryDirectory:
    """A directory that is deleted when this object is garbage-collected or the process exits."""

    def __init__(self, parent: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=".topicmill-", dir=parent)).resolve()
        weakref.finalize(self, _remove_directory, self.path, os.getpid())
