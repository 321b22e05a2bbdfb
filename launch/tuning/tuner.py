"""Hyperparameter search, scored on held-out documents. All ranks train each trial together."""

import contextlib
import logging
import shutil
import signal
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from topicmill.analysis.evaluation.objectives import (
    SEARCH_OBJECTIVES,
    compute_objectives,
    compute_search_objectives,
)
from topicmill.common.errors import CollectiveError, ReadError, TopicmillError
from topicmill.common.settings import Options
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.packed.subset import write_subset
from topicmill.corpus.packed.summary import format_summary
from topicmill.corpus.readers.file_settings import detect_formats
from topicmill.corpus.readers.reader import describe_inputs, get_input_paths
from topicmill.corpus.readers.text_batches import get_input_settings
from topicmill.corpus.settings import LABEL_FIELD
from topicmill.launch.cluster.packing_resources import plan_packing
from topicmill.launch.console import SILENT_LOGGER
from topicmill.launch.job import open_packed_input
from topicmill.launch.request import TrainRequest
from topicmill.launch.settings import (
    CORPUS_SETTINGS,
    WEIGHT_SETTINGS,
    TrainSettings,
    TuneSettings,
    resolve_model_name,
)
from topicmill.launch.storage.lock import RunDirectoryLock
from topicmill.launch.storage.run_directory import INCOMING_CORPUS_NAME, RunDirectory
from topicmill.launch.train import run_training
from topicmill.launch.tuning.study import BEST_CONFIG_NAME, JOURNAL_NAME, TRIALS_TABLE_NAME, Study
from topicmill.launch.tuning.task import TASK_NAME, TuneTask
from topicmill.models.base import TopicModel
from topicmill.models.loading import load_model
from topicmill.ps.transport.base import Transport
from topicmill.ps.transport.watchdog import JobTimeoutError
from topicmill.workers.registry import add_inferred_model, get_family

TRAINING_NAME, HELD_OUT_NAME, TRIAL_NAME = "train.h5", "held-out.h5", "trial"
HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT, MIN_DOCUMENT_COUNT = 0.2, 20_000, 20
MAX_TRIAL_FRACTION = 0.2  # of the budget, unless the default settings are nearly as slow
MAX_DUPLICATE_TRIALS = 200  # in a row, after which the search space counts as exhausted


def _resolve_objective(options: Options, tune_settings: TuneSettings) -> tuple[Options, str]:
    """Return the objective, and `options` with those that measuring it requires."""
    options = add_inferred_model(options)
    objective: str | None = tune_settings.objective
    if tune_settings.judgements and not (tune_settings.held_out and objective in SEARCH_OBJECTIVES):
        raise TopicmillError(
            "--judgements needs --held-out, and precision, recall or f1 as --objective"
        )
    if objective in SEARCH_OBJECTIVES and not tune_settings.judgements:
        options = {"label_field": LABEL_FIELD} | options
    options = add_inferred_model(options | {"objective": objective})
    del options["objective"]
    settings = TrainSettings.from_options(options)
    family = get_family(model_name := settings.run.model)
    objectives = family.list_objectives(model_name)
    objective = objective or next(iter(objectives), "perplexity")
    if objective not in objectives:
        raise TopicmillError(f"--objective {objective} does not apply to --model {model_name}")
    return options | family.get_objective_options(objective, settings.input), objective


def _check_directory(directory: Path, request: TrainRequest) -> bool:
    """Raise if tuning would overwrite files, and return whether there are trials to resume."""
    report_names = JOURNAL_NAME, BEST_CONFIG_NAME, TRIALS_TABLE_NAME
    if not (directory / TASK_NAME).exists():
        for name in *report_names, TRAINING_NAME, HELD_OUT_NAME, TRIAL_NAME:
            if (directory / name).exists():
                raise TopicmillError(
                    f"{directory / name}: `tune` reserves this name; move that entry or choose"
                    " another output directory"
                )
    elif request.resume:
        return (directory / JOURNAL_NAME).exists()
    elif not request.overwrite and (directory / JOURNAL_NAME).exists():
        raise TopicmillError(f"{directory}: already holds trials; give --resume or --overwrite")
    return False


def _resolve_task(request: TrainRequest, settings: TuneSettings) -> tuple[TuneTask, bool]:
    """Return the task, with what it inherits on --resume, and whether it has trials already."""
    directory, options = request.run_directory.path, request.options
    has_trials, has_task = _check_directory(directory, request), (directory / TASK_NAME).exists()
    if stored := TuneTask.read(directory) if request.resume and has_task else None:
        options, settings = stored.options | options, stored.merge_settings(settings)
        family = get_family(resolve_model_name(add_inferred_model(options)))
        family.check_stored_options(options, request.options)
    options, objective = _resolve_objective(options, settings)
    task = TuneTask.create(options, settings.model_copy(update={"objective": objective}))
    if stored and has_trials:
        stored.check_same(task, directory)
        return replace(stored, options=options, settings=task.settings, digests=task.digests), True
    if not has_task:  # the file marks the directory as a tuning directory
        task.write(directory)
    return task, False


def _pack_input(transport: Transport, request: TrainRequest) -> PackedCorpus:
    """Return the input as a packed corpus, which is temporary if it had to be packed."""
    corpus, options = transport.run_on_root(lambda: open_packed_input(request, request.options))
    settings = transport.run_on_root(lambda: TrainSettings.from_options(options))
    path = request.run_directory.path / INCOMING_CORPUS_NAME
    resources = plan_packing(transport, settings.job)
    return corpus or pack_corpus(
        request.inputs,
        path,
        settings.input,
        settings.text,
        {},
        transport,
        *resources,
        request.resume,
    )


def _split_corpus(corpus: PackedCorpus, directory: Path, task: TuneTask) -> None:
    """Write the training corpus, and the held-out corpus unless --held-out names one."""
    document_count, needs_held_out = corpus.n_documents, not task.settings.held_out
    if needs_held_out and document_count < MIN_DOCUMENT_COUNT:
        raise TopicmillError(f"{document_count} documents are too few to hold any out")
    (directory / JOURNAL_NAME).unlink(missing_ok=True)  # only once the input has proved valid
    count = min(round(HELD_OUT_FRACTION * document_count), MAX_HELD_OUT_COUNT) * needs_held_out
    generator = np.random.default_rng(task.options.get("seed", 0))
    is_held_out = np.zeros(document_count, bool)
    is_held_out[generator.choice(document_count, count, replace=False)] = True
    write_subset(corpus, ~is_held_out, directory / TRAINING_NAME)
    if needs_held_out:
        write_subset(corpus, is_held_out, directory / HELD_OUT_NAME)


def _prepare_task(
    transport: Transport, request: TrainRequest, settings: TuneSettings, logger: logging.Logger
) -> TuneTask:
    """Pack and split the input, or check that the existing trials used the same input."""
    task, has_trials = transport.run_on_root(lambda: _resolve_task(request, settings))
    directory, paths = request.run_directory.path, get_input_paths(request.inputs)
    if has_trials and transport.run_on_root(lambda: task.has_same_inputs(paths)):
        return task

    def add_corpus(corpus: PackedCorpus) -> TuneTask:
        if not has_trials:
            logger.info(format_summary(corpus))
            _split_corpus(corpus, directory, task)
        elif corpus.fingerprint != task.corpus:
            raise TopicmillError(
                f"{directory}: cannot resume: the trials are of a different corpus than"
                f" {describe_inputs(paths)}; give --overwrite to start again"
            )
        formats = detect_formats(paths, task.options)
        return replace(
            task, corpus=corpus.fingerprint, sources=corpus.sources, detected_formats=formats
        )

    try:
        corpus = _pack_input(transport, replace(request, options=task.options))
        return transport.run_on_root(lambda: add_corpus(corpus))
    finally:
        if transport.rank == 0:
            (directory / INCOMING_CORPUS_NAME).unlink(missing_ok=True)


@dataclass
class _Tuner:
    transport: Transport
    directory: Path
    task: TuneTask
    logger: logging.Logger
    study: Study | None = None  # on rank 0

    def open_study(self) -> None:
        corpus = PackedCorpus(self.directory / TRAINING_NAME)
        objective = self.task.settings.objective
        options = add_inferred_model(self.task.options, corpus)
        default_task = TrainSettings.from_options(options).create_task(corpus, TRAINING_NAME)
        space = get_family(default_task.model_name).get_search_space(options, default_task)
        if not (names := ", ".join(space.parameter_distributions)):
            raise TopicmillError("there is nothing to tune: every tunable setting is given")
        self.study = Study(self.directory, objective or "", space, options.get("seed", 0))
        self.logger.info(f"Choosing {names} for the best {objective}.")

    def _start_trial(self) -> tuple[Options, float] | None:
        """Return the next trial's options and time limit, or None when the search is over."""
        assert self.study
        study, budget = self.study, self.task.settings.seconds
        completed, time_limit = study.completed_trials, np.inf
        if completed:
            time_limit = max(MAX_TRIAL_FRACTION * budget, 3 * completed[0].user_attrs["spent"])
            time_limit = min(time_limit, budget - study.elapsed_seconds)
        for _ in range(MAX_DUPLICATE_TRIALS if time_limit > 0 else 0):
            self._trial = study.create_trial()
            if not study.discard_if_duplicate(self._trial):
                return study.space.build_trial_options(self._trial.params), time_limit
        return None

    def _compute_scores(self, thread_count: int | None) -> dict[str, float]:
        model, settings = load_model(self.directory / TRIAL_NAME), self.task.settings
        self.task.check_digests()
        paths = [Path(settings.held_out or self.directory / HELD_OUT_NAME)]
        training = model.training | {"detected_formats": self.task.detected_formats}
        input_settings = get_input_settings(training, paths)
        scores = compute_objectives(model, paths, input_settings, thread_count)
        if settings.objective in SEARCH_OBJECTIVES and isinstance(model, TopicModel):
            judgements = Path(settings.judgements) if settings.judgements else None
            scores |= compute_search_objectives(model, paths, input_settings, judgements)
        return scores

    def _finish_trial(self, options: Options, status: int, start_time: float) -> None:
        assert self.study
        study, duration = self.study, {"seconds": time.monotonic() - start_time}
        scores = {} if status else self._compute_scores(options.get("threads")) | duration
        if not study.completed_trials and study.objective not in scores:
            raise TopicmillError(f"there is too little held-out text to measure {study.objective}")
        self.logger.info(study.record_scores(self._trial, scores, time.monotonic() - start_time))

    def run_trials(self) -> int:
        """Return the exit status. Collective."""
        transport = self.transport
        packing_names = CORPUS_SETTINGS - {*WEIGHT_SETTINGS, "label_field"}
        inputs, run = [self.directory / TRAINING_NAME], RunDirectory(self.directory / TRIAL_NAME)
        while trial := transport.run_on_root(self._start_trial):
            (options, time_limit), start_time = trial, time.monotonic()
            options = {name: options[name] for name in options if name not in packing_names}
            request = TrainRequest(inputs, run, options, overwrite=True, time_limit=time_limit)
            try:
                status = run_training(transport, request, SILENT_LOGGER)
            except (JobTimeoutError, ReadError):
                raise
            except TopicmillError as error:
                is_local = transport.size > 1 and not isinstance(error, CollectiveError)
                if time_limit == np.inf or is_local:
                    raise
                status = 1
                self.logger.info(str(error))
            if status not in (0, 1, 128 + signal.SIGALRM):
                return status
            transport.run_on_root(partial(self._finish_trial, options, status, start_time))
        return 0


def run_tuning(
    transport: Transport, request: TrainRequest, settings: TuneSettings, logger: logging.Logger
) -> tuple[int, str]:
    """Return the exit status, and on rank 0 a table of the Pareto-optimal trials. Collective."""
    logger = logger if transport.rank == 0 else SILENT_LOGGER
    directory, lock = request.run_directory.path, RunDirectoryLock(request.run_directory.path)
    with contextlib.ExitStack() as stack:
        transport.run_on_root(lambda: stack.enter_context(lock.acquire(is_run=False)))
        task = _prepare_task(transport, request, settings, logger)
        transport.run_on_root(lambda: task.write(directory))
        tuner = _Tuner(transport, directory, task, logger)
        transport.run_on_root(tuner.open_study)
        status = tuner.run_trials()
        if not tuner.study or not tuner.study.completed_trials:
            return status, ""
        shutil.rmtree(directory / TRIAL_NAME, ignore_errors=True)
        config_path, table_path = directory / BEST_CONFIG_NAME, directory / TRIALS_TABLE_NAME
        logger.info(f"Train with --config {config_path}. Every trial is in {table_path}.")
        return status, tuner.study.format_pareto_front()
