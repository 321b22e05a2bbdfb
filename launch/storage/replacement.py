"""Atomic `--overwrite`: the new run trains in a subdirectory, and then replaces the old one.

The rename of `model.h5` is the commit point. Before it, the old run is unmodified. After it,
`finish_replacement` can be repeated after a failure until every file has been moved.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from topicmill.common.files import copy_permissions, sync_directory, translate_write_errors
from topicmill.launch.request import TrainRequest
from topicmill.launch.storage.lock import RunDirectoryLock
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.launch.storage.run_setup import check_reserved_names
from topicmill.launch.storage.snapshots import MANIFEST_NAME
from topicmill.models.model_file import FINISHED_REPLACEMENT_NAME


@contextlib.contextmanager
def select_training_directory(
    request: TrainRequest, lock: RunDirectoryLock
) -> Iterator[RunDirectory]:
    """Yield the directory to train in: the run directory, or its replacement subdirectory.

    The caller must hold `lock`.
    """
    run, replacement = request.run_directory, request.run_directory.replacement
    finish_replacement(run)
    check_reserved_names(request)
    is_replacing = request.overwrite and (run.model.exists() or run.has_snapshot())
    if not is_replacing and not replacement.has_snapshot():
        yield run
        return
    with translate_write_errors(replacement.path):
        replacement.path.mkdir(exist_ok=True)
    try:
        yield replacement
    finally:
        with contextlib.suppress(OSError):
            if not replacement.has_snapshot() and not lock.is_taken():  # nothing to resume
                replacement.remove_files()
            replacement.path.rmdir()


def commit_replacement(run: RunDirectory) -> None:
    """Replace the run with the finished one in its replacement directory."""
    with translate_write_errors(run.path):
        run.replacement.path.rename(run.path / FINISHED_REPLACEMENT_NAME)
    finish_replacement(run)


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def finish_replacement(run: RunDirectory) -> None:
    """Complete the commit of a finished replacement, if there is one."""
    new_run = RunDirectory(run.path / FINISHED_REPLACEMENT_NAME)
    if not new_run.path.is_dir():
        return
    with translate_write_errors(run.path):
        if new_run.model.exists():
            for name in run.model.name, run.corpus.name, run.settings.name, run.metrics.name:
                if (new_run.path / name).exists() and not (new_run.path / name).is_symlink():
                    copy_permissions(run.path / name, new_run.path / name)
            _move_file(new_run.model, run.model)
            sync_directory(run.path)
        if new_run.settings.exists():  # it moves first, so the run's other files are still old
            # Without symlink support, the old run's corpus may be the new run's input.
            corpus = new_run.corpus
            keeps_corpus = corpus.resolve() == run.corpus.resolve() or not corpus.exists()
            run.remove_files(keep={run.model, run.settings, *[run.corpus] * keeps_corpus})
            _move_file(new_run.settings, run.settings)
        if new_run.corpus.is_symlink() and new_run.corpus.resolve() == run.corpus.resolve():
            new_run.corpus.unlink()
        files = [path for path in new_run.path.rglob("*") if path.is_symlink() or path.is_file()]
        for path in sorted(files, key=lambda path: path.name == MANIFEST_NAME):
            _move_file(path, run.path / path.relative_to(new_run.path))
        sync_directory(run.path)
        for directory in *sorted(new_run.path.rglob("*"), reverse=True), new_run.path:
            directory.rmdir()
