"""Resolving a request into a job, using the run directory, the initial model and the corpus."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from topicmill.common.errors import CorruptFileError, TopicmillError
from topicmill.common.settings import Options, SettingRule, format_flag
from topicmill.corpus.packed.corpus import PackedCorpus, open_if_packed
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.packed.summary import format_summary
from topicmill.corpus.readers.file_settings import detect_formats
from topicmill.corpus.readers.labels import NO_LABELS_MESSAGE
from topicmill.corpus.readers.reader import describe_inputs, get_input_paths
from topicmill.corpus.settings import TRANSACTION_TYPE_FIELD
from topicmill.launch.cluster.packing_resources import plan_packing
from topicmill.launch.inheritance import (
    check_same_tokenizer,
    get_corpus_settings,
    inherit_options,
    make_columns_optional,
)
from topicmill.launch.input_identity import (
    are_setting_files_unchanged,
    are_sources_unchanged,
    make_paths_absolute,
)
from topicmill.launch.request import TrainRequest
from topicmill.launch.resuming import (
    merge_resumed_options,
    open_resumed_initial_model,
    read_unsnapshotted_options,
)
from topicmill.launch.settings import (
    CORPUS_SETTINGS,
    WEIGHT_SETTINGS,
    TrainSettings,
    find_settings,
    get_setting_fields,
    list_unsupported_settings,
    resolve_model_name,
)
from topicmill.launch.storage.run_directory import INCOMING_CORPUS_NAME
from topicmill.launch.storage.run_setup import check_existing_run
from topicmill.launch.storage.snapshots import Snapshot
from topicmill.models.initial_model import InitialModel
from topicmill.ps.transport.base import Transport
from topicmill.workers.base import TrainingTask
from topicmill.workers.registry import add_inferred_model, get_family


@dataclass(frozen=True)
class ResolvedJob:
    """What is to be trained. It is the same on every rank, and independent of the layout."""

    settings: TrainSettings
    task: TrainingTask
    summary: str  # of the corpus
    metadata: dict[str, Any]  # stored with the snapshots and the model


class _PendingJob(NamedTuple):
    """A job before its corpus is packed."""

    options: Options  # the request's, with those that it inherits
    settings: TrainSettings
    corpus: PackedCorpus | None  # if it needs no packing
    initial_model: InitialModel | None
    snapshot: Snapshot | None


def _list_differences(options: Options, corpus: PackedCorpus) -> list[str]:
    """Return the names of the input and text settings that `corpus` was not packed with."""
    fields, absolute = get_setting_fields(), make_paths_absolute(options)
    stored = get_corpus_settings(corpus)
    return [
        name
        for name in sorted(CORPUS_SETTINGS & options.keys())
        if stored.get(name, fields[name].default) not in (options[name], absolute[name])
    ]


def open_packed_input(
    request: TrainRequest, options: Options
) -> tuple[PackedCorpus | None, Options]:
    """Return the input if it is a packed corpus, and `options` with that corpus's settings."""
    if (corpus := open_if_packed(get_input_paths(request.inputs))) is None:
        return None, make_paths_absolute(options)
    selectable = {*WEIGHT_SETTINGS, "label_field"}  # among the modalities that the corpus has
    for name in _list_differences(request.options, corpus):
        if name not in selectable:
            raise TopicmillError(
                f"{corpus.path}: is already packed; give {format_flag(name)} to `pack`"
            )
    options = add_inferred_model(options, corpus)
    ignored = list_unsupported_settings(resolve_model_name(options)) | (selectable & options.keys())
    stored = get_corpus_settings(corpus)
    return corpus, options | {name: stored[name] for name in stored.keys() - ignored}


def _open_run_corpus(
    request: TrainRequest, snapshot: Snapshot | None, options: Options
) -> PackedCorpus | None:
    """Return the resumed run's packed corpus, if its raw inputs and `options` are unchanged."""
    run = request.run_directory
    try:
        corpus = PackedCorpus(run.corpus)
    except CorruptFileError:  # or absent; packing replaces it
        return None
    is_current = (
        (corpus.fingerprint == snapshot.corpus_fingerprint if snapshot else run.owns_corpus())
        and are_sources_unchanged(corpus.sources, get_input_paths(request.inputs))
        and not _list_differences(options, corpus)
        and are_setting_files_unchanged(corpus)
    )
    return corpus if is_current else None


def _merge_options(
    request: TrainRequest, snapshot: Snapshot | None
) -> tuple[Options, InitialModel | None]:
    """Return the options with those of the resumed run or the initial model, and that model."""
    if snapshot:
        initial_model = open_resumed_initial_model(request)
        return merge_resumed_options(request, snapshot.settings, initial_model), initial_model
    if options := read_unsnapshotted_options(request):
        return options, open_resumed_initial_model(request)
    if request.initial_model_path:
        initial_model = InitialModel.load(request.initial_model_path)
        paths = get_input_paths(request.inputs)
        return inherit_options(initial_model, request.options, paths), initial_model
    for name in find_settings(SettingRule.NEEDS_INITIAL_MODEL):
        if request.options.get(name) is not None:
            raise TopicmillError(f"{format_flag(name)} needs --from")
    return request.options, None


def _resolve_before_packing(request: TrainRequest) -> _PendingJob:
    snapshot = None if request.overwrite else request.run_directory.find_any_snapshot()
    check_existing_run(request, snapshot)
    options, initial_model = _merge_options(request, snapshot)
    corpus, options = open_packed_input(request, add_inferred_model(options))
    if snapshot and not corpus:
        corpus = _open_run_corpus(request, snapshot, request.options)
    elif not corpus and read_unsnapshotted_options(request):  # killed after it had packed
        corpus = _open_run_corpus(request, None, options)
    settings = TrainSettings.from_options(options)
    get_family(settings.run.model).check_stored_options(options, request.options)
    return _PendingJob(options, settings, corpus, initial_model, snapshot)


def _check_corpus_fields(task: TrainingTask) -> None:
    """Raise unless the corpus has the modalities, labels and transactions that are named."""
    corpus, settings, input_name = task.corpus, task.input_settings, task.input_name
    for name in settings.modality_weights.keys() - corpus.modalities:
        raise TopicmillError(f"{corpus.path}: has no modality {name!r}; give it to `pack`")
    if corpus.has_transactions and "transaction" in list_unsupported_settings(task.model_name):
        raise TopicmillError(
            f"{input_name}: has transactions, which --model {task.model_name} does not support;"
            " omit --model to select one that does"
        )
    types = corpus.read_words(TRANSACTION_TYPE_FIELD)
    for name in sorted(settings.type_weights.keys() - set(types)):
        raise TopicmillError(
            f"{input_name}: no transaction has the type {name!r}; there are {types[:20]}"
        )


def _resolve_after_packing(
    request: TrainRequest, pending: _PendingJob, corpus: PackedCorpus
) -> ResolvedJob:
    options, settings, _, initial_model, snapshot = pending
    if not pending.corpus:  # packing has determined the date order, and may imply another model
        options = add_inferred_model(options, corpus) | get_corpus_settings(corpus)
        settings = TrainSettings.from_options(options)
    if snapshot and snapshot.corpus_fingerprint != corpus.fingerprint:
        run = request.run_directory
        raise TopicmillError(
            f"{run.path}: cannot resume: the run was trained on a different corpus, or on one that"
            f" was tokenized or filtered differently; to continue on the run's own, give"
            f" {run.corpus} as the input"
        )
    task = settings.create_task(corpus, describe_inputs(request.inputs), initial_model, snapshot)
    if initial_model:
        check_same_tokenizer(initial_model, corpus)
    elif (field := settings.input.label_field) and field not in corpus.modalities:
        cause = NO_LABELS_MESSAGE.format(prefix=settings.input.label, field=field)
        raise TopicmillError(f"{task.input_name}: {cause}")
    view = get_family(task.model_name).create_corpus_view(task)
    task = replace(task, corpus=view.corpus)
    _check_corpus_fields(task)
    batches: list[str | None] = [corpus.fingerprint]
    if initial_model and view.retains_initial_model:
        batches = initial_model.get_batches(view.corpus) + batches
    metadata = {
        "corpus": corpus.fingerprint,
        "settings": settings.get_persistent_settings(),
        "batches": batches,
        "detected_formats": detect_formats(map(Path, corpus.sources), dict(settings.input)),
    }
    summary = "\n  ".join([format_summary(corpus), *view.notes])
    return ResolvedJob(settings, task, summary, metadata)


@contextlib.contextmanager
def resolve_job(transport: Transport, request: TrainRequest) -> Iterator[ResolvedJob]:
    """Yield the job, after packing its input if needed. Collective.

    No file of the run is replaced: a new corpus has a temporary name until the context ends.
    """
    pending = transport.run_on_root(lambda: _resolve_before_packing(request))
    _, settings, corpus, initial_model, _ = pending
    incoming_path, notes = request.run_directory.path / INCOMING_CORPUS_NAME, list[str]()
    try:
        if corpus is None:
            input_settings, vocabularies = settings.input, {}
            if initial_model:
                input_settings = make_columns_optional(input_settings, request.options)
                vocabularies = dict(initial_model.get_vocabularies()) if transport.rank == 0 else {}
            corpus = pack_corpus(
                request.inputs, incoming_path, input_settings, settings.text, vocabularies,
                transport, *plan_packing(transport, settings.job), request.resume, notes.append,
            )  # fmt: skip
        job = transport.run_on_root(lambda: _resolve_after_packing(request, pending, corpus))
        yield replace(job, summary="\n".join([*notes, job.summary]))
    finally:
        if transport.rank == 0:
            with contextlib.suppress(OSError):
                incoming_path.unlink()
