"""Finds the newest intact snapshot before a run resumes."""

import logging
import shutil
from functools import partial
from pathlib import Path

from topicmill.common.errors import CollectiveError, CorruptFileError
from topicmill.common.files import translate_write_errors
from topicmill.launch.storage import snapshots
from topicmill.ps.transport.base import Transport


def _find_corruption(directory: Path, transport: Transport) -> str:
    """Verify this rank's subset of a snapshot's files. Return the error message, or "".

    A ReadError propagates, because it does not show that the snapshot is corrupt.
    """
    try:
        snapshot = snapshots.Snapshot(directory)
        for worker in range(transport.rank, snapshot.worker_count, transport.size):
            snapshot.verify_part(worker)
    except CorruptFileError as error:
        return str(error)
    return ""


def _discard_snapshots(
    errors: dict[Path, str], incomplete: list[Path], logger: logging.Logger
) -> None:
    """Delete the `incomplete` snapshots, and rename the corrupt ones, the keys of `errors`."""
    for directory in incomplete:
        logger.info(f"Removing the incomplete snapshot {directory}.")
        with translate_write_errors(directory):
            shutil.rmtree(directory)
    for directory, error in errors.items():
        target = directory.with_name(f"damaged-{directory.name}")
        logger.info(f"{error}\nGoing back to an earlier snapshot; moving this one to {target}.")
        with translate_write_errors(target):
            shutil.rmtree(target, ignore_errors=True)
            directory.rename(target)


def recover_snapshots(transport: Transport, parent: Path, logger: logging.Logger) -> None:
    """Discard snapshots in `parent` until the newest is intact. Collective: all ranks verify."""
    is_complete = transport.run_on_root(
        lambda: {path: snapshots.is_complete(path) for path in snapshots.list_snapshots(parent)}
    )
    errors: dict[Path, str] = {}
    for directory in filter(is_complete.__getitem__, is_complete):
        error = max(transport.run_on_all(partial(_find_corruption, directory, transport)))
        if not error:
            break
        errors[directory] = error
    else:
        if errors:
            raise CollectiveError(
                f"{next(iter(errors.values()))}; there is no intact snapshot to resume from."
                " Restore one, or start again with --overwrite"
            )
    incomplete = [path for path in is_complete if not is_complete[path]]
    transport.run_on_root(lambda: _discard_snapshots(errors, incomplete, logger))
