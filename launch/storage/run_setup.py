"""Validates and initializes a run directory. Only rank 0 calls these functions."""

import contextlib
import shutil
from pathlib import Path

from topicmill.common.errors import CorruptFileError, TopicmillError
from topicmill.common.files import (
    copy_permissions,
    remove_stale_temporaries,
    translate_write_errors,
    write_atomically,
)
from topicmill.corpus.packed.workspace import remove_workspace
from topicmill.corpus.readers.reader import expand_patterns, get_input_paths
from topicmill.launch.config import format_toml
from topicmill.launch.request import TrainRequest
from topicmill.launch.settings import TrainSettings
from topicmill.launch.storage.run_directory import (
    INCOMING_CORPUS_NAME,
    PACKED_CORPUS_PREFIX,
    SETTINGS_HEADER,
    RunDirectory,
    hash_fingerprint,
)
from topicmill.launch.storage.snapshots import Snapshot
from topicmill.models.model_file import MODEL_FORMAT
from topicmill.workers.base import TrainingTask

_DIRECTORY_ADVICE = "choose another output directory"


def _is_model(path: Path) -> bool:
    with contextlib.suppress(CorruptFileError), MODEL_FORMAT.open(path):
        return True
    return False


def check_reserved_names(request: TrainRequest) -> None:
    """Raise if training would replace an input, or a file that no run wrote."""
    run = request.run_directory
    inputs = {path.resolve(): path for path in expand_patterns(get_input_paths(request.inputs))}
    directories = run.list_reserved_directories()
    for resolved, path in inputs.items():
        if run.path.resolve().is_relative_to(resolved):
            raise TopicmillError(f"{run.path}: lies inside the input {path}; {_DIRECTORY_ADVICE}")
        for reserved in {*run.list_reserved_files(), *directories} - {run.corpus}:
            if resolved.is_relative_to(reserved.resolve()):
                raise TopicmillError(f"{path}: is an input, but the run would replace {reserved}")
    is_run = bool(run.read_header()) or any(run.snapshots.glob("pass-*"))
    outputs = [run.settings, run.metrics, run.trace, run.initial_model, *directories]
    conflicts = [] if is_run else outputs
    if not is_run and not _is_model(run.model):
        conflicts.append(run.model)
    is_corpus_replaceable = run.owns_corpus() or (is_run and run.corpus.is_symlink())
    is_resumed = request.resume and run.has_snapshot()  # resuming never replaces the corpus
    if not is_corpus_replaceable and not is_resumed and run.corpus.resolve() not in inputs:
        conflicts.append(run.corpus)
    for path in filter(Path.exists, conflicts):
        raise TopicmillError(
            f"{path}: has a reserved name, but no topicmill run wrote it."
            f" Move it, or {_DIRECTORY_ADVICE}"
        )


def check_existing_run(request: TrainRequest, snapshot: Snapshot | None) -> None:
    """Raise if the directory has a run that the request neither resumes nor overwrites."""
    run = request.run_directory
    if snapshot and not request.resume:
        raise TopicmillError(
            f"{run.path}: already holds a run; give --resume to continue or --overwrite to replace"
        )
    if run.model.exists() and not snapshot and not request.overwrite:
        raise TopicmillError(
            f"{run.path}: holds a model but no snapshot to resume from; replace it with --overwrite"
        )


def initialize_run_directory(
    request: TrainRequest, settings: TrainSettings, task: TrainingTask, output: RunDirectory
) -> None:
    """Write the run's settings, initial model and corpus. Call this after all validation.

    `output` is the directory that the user named. `request.run_directory` is either the same, or
    its replacement subdirectory.
    """
    corpus, initial_model = task.corpus, task.initial_model
    options = settings.get_persistent_settings() | dict(settings.job)
    run = request.run_directory
    is_newly_packed = corpus.path == run.path / INCOMING_CORPUS_NAME
    has_corpus = request.resume and run.has_snapshot() and run.corpus.is_file()
    has_corpus = has_corpus and not run.corpus.is_symlink()
    is_input_owned = corpus.path.resolve() == output.corpus.resolve() and output.owns_corpus()
    owns_corpus = run.owns_corpus() if has_corpus else is_newly_packed or is_input_owned
    corpus_hash = hash_fingerprint(corpus) if owns_corpus else "none"
    header = f"{SETTINGS_HEADER}{PACKED_CORPUS_PREFIX}{corpus_hash}\n"
    with translate_write_errors(run.path):
        for directory in output, output.replacement:  # of jobs that were killed while packing
            remove_workspace(directory.path / INCOMING_CORPUS_NAME)
        if run == output:
            output.replacement.remove_files()
        if request.overwrite and run.read_header():  # an interrupted run's files
            run.remove_files(keep={run.initial_model, run.corpus, run.settings})
        for path in *run.list_reserved_files(), run.path / INCOMING_CORPUS_NAME:
            remove_stale_temporaries(path, is_locked=True)
        with write_atomically(run.settings) as temporary_path:
            temporary_path.write_text(header + format_toml(options), encoding="utf-8")
        if initial_model is None:
            run.initial_model.unlink(missing_ok=True)
        elif initial_model.path != run.initial_model:
            with write_atomically(run.initial_model) as temporary_path:
                shutil.copyfile(initial_model.path, temporary_path)
                initial_model.verify_copy(temporary_path)
        run.timings.mkdir(exist_ok=True)
        if is_newly_packed and owns_corpus:
            copy_permissions(run.corpus, corpus.path)
            corpus.path.replace(run.corpus)
        elif not has_corpus and (target := corpus.path.resolve()) != run.corpus.resolve():
            run.corpus.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # some file systems have no symlinks
                run.corpus.symlink_to(target)
