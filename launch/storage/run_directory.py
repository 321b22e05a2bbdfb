"""The files of a run directory. `status` imports this module, so it must not import numba."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from topicmill.analysis.report.run_history import METRICS_NAME, TIMINGS_NAME
from topicmill.analysis.run_files import (
    INDEX_NAME,
    INITIAL_MODEL_NAME,
    LEVELS_NAME,
    PREVIEW_NAME,
    PREVIEW_REPORT_NAME,
    REPLACEMENT_NAME,
    REPORT_NAME,
    RESTARTS_NAME,
    SNAPSHOTS_NAME,
    is_report,
)
from topicmill.common.errors import CorruptFileError
from topicmill.common.files import (
    remove_stale_temporaries,
    translate_write_errors,
    write_atomically,
)
from topicmill.launch.storage import snapshots
from topicmill.launch.storage.snapshots import Snapshot
from topicmill.models.model_file import CORPUS_NAME, MODEL_NAME, SETTINGS_NAME

if TYPE_CHECKING:
    from topicmill.corpus.packed.corpus import PackedCorpus

SETTINGS_HEADER = (
    "# The settings of this topicmill run. `topicmill train --config` takes this file.\n"
)
PACKED_CORPUS_PREFIX = "# The corpus.h5 that this run packed: "
INCOMING_CORPUS_NAME = ".incoming.h5"


@dataclass(frozen=True)
class RunDirectory:
    """The paths of a run's files, which need not exist, and the operations on them."""

    path: Path

    @property
    def model(self) -> Path:
        return self.path / MODEL_NAME

    @property
    def snapshots(self) -> Path:
        return self.path / SNAPSHOTS_NAME

    @property
    def preview(self) -> Path:
        """The model as of a recent snapshot, until training has finished."""
        return self.snapshots / PREVIEW_NAME

    @property
    def metrics(self) -> Path:
        return self.path / METRICS_NAME

    @property
    def restarts(self) -> Path:
        return self.path / RESTARTS_NAME

    @property
    def corpus(self) -> Path:
        return self.path / CORPUS_NAME

    @property
    def settings(self) -> Path:
        return self.path / SETTINGS_NAME

    @property
    def timings(self) -> Path:
        return self.path / TIMINGS_NAME

    @property
    def trace(self) -> Path:
        return self.path / "trace.json"

    @property
    def initial_model(self) -> Path:
        """The run's copy of the --from model."""
        return self.path / INITIAL_MODEL_NAME

    @property
    def replacement(self) -> "RunDirectory":
        """The directory in which `--overwrite` trains until the new run is finished."""
        return RunDirectory(self.path / REPLACEMENT_NAME)

    def get_restart_directory(self, number: int) -> "RunDirectory":
        return RunDirectory(self.restarts / str(number))

    @property
    def levels(self) -> Path:
        return self.path / LEVELS_NAME

    def get_level_directory(self, number: int) -> "RunDirectory":
        """Return the directory of a stage other than the last, numbered from 1."""
        return RunDirectory(self.levels / str(number))

    def get_latest_run(self) -> "RunDirectory":
        """Return the replacement of an unfinished `--overwrite`, or else this directory."""
        return self.replacement if self.replacement.path.is_dir() else self

    def list_stages(self) -> list["RunDirectory"]:
        """Return the directories of the levels and restarts, and this one, in training order."""
        stages = []
        for parent in self.levels, self.restarts:
            paths = [path for path in parent.glob("[0-9]*/") if path.name.isdecimal()]
            for path in sorted(paths, key=lambda path: int(path.name)):
                stages += RunDirectory(path).list_stages()
        return [*stages, self]

    def list_snapshot_directories(self) -> list[Path]:
        """Return the `snapshots` directories of the run, its restarts and its levels."""
        return [self.snapshots, *sorted(stage.snapshots for stage in self.list_stages()[:-1])]

    def has_snapshot(self) -> bool:
        return any(
            snapshots.is_complete(directory)
            for parent in self.list_snapshot_directories()
            for directory in snapshots.list_snapshots(parent)
        )

    def list_reserved_files(self) -> list[Path]:
        return [
            self.model,
            self.corpus,
            self.metrics,
            self.trace,
            self.initial_model,
            self.settings,
        ]

    def list_reserved_directories(self) -> list[Path]:
        return [self.snapshots, self.restarts, self.levels, self.timings]

    def read_header(self) -> list[str]:
        """Return the first two lines of settings.toml, or [] if no run wrote it."""
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            if (text := self.settings.read_text("utf-8", "replace")).startswith(SETTINGS_HEADER):
                return text.splitlines()[:2]
        return []

    def owns_corpus(self) -> bool:
        """Return whether the run packed its corpus.h5, as opposed to a user supplying it."""
        from topicmill.corpus.packed.corpus import PackedCorpus

        if self.corpus.is_symlink() or not self.corpus.exists():
            return False
        header = self.read_header()
        if not header or not header[-1].startswith(PACKED_CORPUS_PREFIX):
            return bool(header) or self.has_snapshot()  # format version 1 has no such line
        with contextlib.suppress(CorruptFileError):
            return header[-1] == PACKED_CORPUS_PREFIX + hash_fingerprint(PackedCorpus(self.corpus))
        return header[-1] != PACKED_CORPUS_PREFIX + "none"

    def remove_files(self, keep: Collection[Path] = ()) -> None:
        """Remove what training wrote and what was derived from its model, and nothing else."""
        from topicmill.analysis.search.indexing import read_index_metadata

        for path in (self.path / name for name in (INDEX_NAME, REPORT_NAME, PREVIEW_REPORT_NAME)):
            if path.is_file() and (is_report(path) or read_index_metadata(path)):
                path.unlink()
        self.remove_preview()
        snapshots.remove_old_snapshots(self.snapshots)
        for damaged in self.snapshots.glob("damaged-pass-*"):
            shutil.rmtree(damaged)
        for nested in *self.restarts.glob("[0-9]*/"), *self.levels.glob("[0-9]*/"):
            RunDirectory(nested).remove_files()
        for path in *self.timings.glob("rank-*.jsonl"), *self.list_reserved_files():
            remove_stale_temporaries(path, is_locked=True)
            if path not in keep:
                path.unlink(missing_ok=True)
        for directory in *self.list_reserved_directories(), self.path:
            with contextlib.suppress(OSError):  # it contains the user's files
                directory.rmdir()

    def remove_preview(self) -> None:
        with translate_write_errors(self.preview):
            remove_stale_temporaries(self.preview, is_locked=True)
            self.preview.unlink(missing_ok=True)

    def find_any_snapshot(self) -> Snapshot | None:
        latest = map(snapshots.find_latest_snapshot, self.list_snapshot_directories())
        return next(filter(None, latest), None)

    def find_latest_snapshot(self) -> Snapshot | None:
        return snapshots.find_latest_snapshot(self.snapshots)

    def truncate_metrics(self, passes: float) -> None:
        """Remove the metrics after pass `passes` and any partial line, as a killed run leaves."""
        with translate_write_errors(self.metrics):
            self.path.mkdir(parents=True, exist_ok=True)
            self.metrics.touch()
            lines = self.metrics.read_text().splitlines(keepends=True)
        with write_atomically(self.metrics) as temporary_path:
            complete = (line for line in lines if line.endswith("}\n"))
            retained = (line for line in complete if json.loads(line)["pass"] <= passes)
            temporary_path.write_text("".join(retained))

    def adopt_restart(self, best: "RunDirectory") -> None:
        """Make `best` this run's result. Once its snapshots have moved, --resume can finish."""
        with translate_write_errors(self.path):
            shutil.copyfile(best.metrics, self.metrics)
            best.snapshots.replace(self.snapshots)
            best.model.replace(self.model)
            for restart in self.restarts.glob("[0-9]*/"):
                RunDirectory(restart).remove_files()
            with contextlib.suppress(OSError):  # it contains the user's files
                self.restarts.rmdir()


def hash_fingerprint(corpus: "PackedCorpus") -> str:
    return hashlib.sha256(corpus.fingerprint.encode()).hexdigest()[:16]
