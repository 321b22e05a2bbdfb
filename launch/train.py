"""A training job from its request to its saved model. Every rank runs this."""

import contextlib
import logging
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from topicmill.common.errors import TopicmillError
from topicmill.common.files import translate_write_errors
from topicmill.common.settings import build_settings
from topicmill.launch import timings
from topicmill.launch.cluster.binding import list_binding_warnings
from topicmill.launch.cluster.layout import ResourcePlan, estimate_workload, plan_resources
from topicmill.launch.cluster.resources import detect_resources
from topicmill.launch.cluster.roles import check_server_count
from topicmill.launch.console import SILENT_LOGGER
from topicmill.launch.job import ResolvedJob, resolve_job
from topicmill.launch.loop import TrainingLoop
from topicmill.launch.request import TrainRequest
from topicmill.launch.settings import JobSettings
from topicmill.launch.signals import SignalMonitor
from topicmill.launch.storage.lock import RunDirectoryLock
from topicmill.launch.storage.recovery import recover_snapshots
from topicmill.launch.storage.replacement import commit_replacement, select_training_directory
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.launch.storage.run_setup import initialize_run_directory
from topicmill.ps.transport.base import Transport
from topicmill.workers.base import PreparedJob, Stage
from topicmill.workers.registry import get_family

LOGGER = logging.getLogger(__name__)


@dataclass(frozen=True)
class _JobRunner:
    """Trains a job's stages and restarts. Each method returns the stop signal's number, or 0."""

    transport: Transport
    job: ResolvedJob
    prepared_job: PreparedJob
    resource_plan: ResourcePlan
    lock: RunDirectoryLock
    signal_monitor: SignalMonitor
    logger: logging.Logger

    def run_stages(self, run: RunDirectory) -> int:
        """Each stage but the last is a run of its own, in a subdirectory."""
        previous_model_path, stage_count = None, self.prepared_job.stage_count
        for index in range(stage_count):
            is_last = index == stage_count - 1
            directory = run if is_last else run.get_level_directory(index + 1)
            if is_last or not self.transport.run_on_root(directory.model.exists):
                if stage_count > 1:
                    self.logger.info(f"Level {index + 1} of {stage_count}.")
                if stop_signal := self._run_restarts(
                    directory, Stage(index + 1, previous_model_path)
                ):
                    return stop_signal
            previous_model_path = directory.model
        return 0

    def _run_restarts(self, run: RunDirectory, stage: Stage) -> int:
        """Each restart is a run of its own, in a subdirectory, until the best one is adopted."""
        settings = self.job.settings.run
        if settings.restarts == 1 or self.transport.run_on_root(run.find_latest_snapshot):
            return self._run_plan(run, stage, settings.seed)
        directories = [run.get_restart_directory(index + 1) for index in range(settings.restarts)]
        for index, directory in enumerate(directories):
            self.logger.info(f"Start {index + 1} of {settings.restarts}.")
            if stop_signal := self._run_plan(directory, stage, settings.seed + index):
                return stop_signal

        def adopt_best() -> None:
            snapshots = (directory.find_latest_snapshot() for directory in directories)
            scores = [snapshot.score for snapshot in snapshots if snapshot]
            best_index = scores.index(max(scores))
            score_list = ", ".join(f"{score:.4f}" for score in scores)
            self.logger.info(f"Keeping start {best_index + 1}. Scores: {score_list}")
            run.adopt_restart(directories[best_index])

        self.transport.run_on_root(adopt_best)
        return 0

    def _run_plan(self, run: RunDirectory, stage: Stage, seed: int) -> int:
        transport, layout = self.transport, self.resource_plan.layout
        snapshot = transport.run_on_root(run.find_latest_snapshot)
        partition = self.resource_plan.partition
        plan = self.prepared_job.create_plan(partition, stage, seed, snapshot)
        self.logger.info(f"Training {plan.describe()}.")
        if snapshot:
            self.logger.info(f"Resuming after pass {round(snapshot.passes, 3)}.")
        loop = TrainingLoop(
            plan,
            layout.thread_count,
            run,
            self.lock,
            metadata=self.job.metadata,
            snapshot_every=self.job.settings.job.snapshot_every,
            staleness=self.job.task.schedule.staleness,
            scratch_directory=partition.scratch_directory if plan.is_streaming else None,
            signal_monitor=self.signal_monitor,
            record_server_timings=partial(transport.record_server_timings, layout),
            logger=self.logger,
        )
        transport.run_workers(plan.get_table_specs(), layout, loop)
        return transport.run_on_root(lambda: loop.stop_signal)


def _check_visible(path: Path) -> None:
    """Prevent a rank from writing its part of a snapshot to a disk that no other can read."""
    if not path.exists():
        host = detect_resources().host
        raise TopicmillError(f"{path}: {host} cannot see it; all ranks need one file system")


def _prepare_job(transport: Transport, job: ResolvedJob) -> PreparedJob:
    """Prepare the job on every rank. The result stays local, as it need not be picklable."""
    results = []

    def prepare_locally() -> None:
        _check_visible(job.task.corpus.path)
        if scratch := job.settings.job.scratch:
            with translate_write_errors(Path(scratch)):
                tempfile.TemporaryFile(dir=scratch).close()
        if job.task.initial_model:
            job.task.initial_model.loaded  # noqa: B018 (before its file can be replaced)
        results.append(get_family(job.task.model_name).prepare_job(job.task))

    transport.run_on_all(prepare_locally)
    return results[0]


def run_training(
    transport: Transport, request: TrainRequest, logger: logging.Logger = LOGGER
) -> int:
    """Train and save the requested model, and return the exit status. Collective.

    Rank 0 reports progress to `logger`, at the level INFO.
    """
    logger = logger if transport.rank == 0 else SILENT_LOGGER
    output_directory, lock = request.run_directory, RunDirectoryLock(request.run_directory.path)
    settings = transport.run_on_root(lambda: build_settings(JobSettings, request.options))
    transport.set_timeout(settings.timeout)
    with contextlib.ExitStack() as stack:
        signal_monitor = stack.enter_context(SignalMonitor(transport, request.time_limit))

        def open_run_directory() -> RunDirectory:
            check_server_count(transport.size, settings)  # before packing
            stack.enter_context(lock.acquire())
            return stack.enter_context(select_training_directory(request, lock))

        run = transport.run_on_root(open_run_directory)
        transport.run_on_all(partial(_check_visible, lock.path))
        request = replace(request, run_directory=run)
        if request.resume and not request.dry_run:
            for directory in transport.run_on_root(run.list_snapshot_directories):
                recover_snapshots(transport, directory, logger)
        job = stack.enter_context(resolve_job(transport, request))

        start_time, scratch_directory = time.monotonic(), Path(settings.scratch or run.path)
        prepared_job = _prepare_job(transport, job)
        ranks = transport.run_on_all(partial(detect_resources, scratch_directory))

        def plan_job() -> ResourcePlan:
            estimate_memory = prepared_job.estimate_memory
            workload = estimate_workload(job.task.corpus, estimate_memory)
            plan = plan_resources(ranks, settings, workload, estimate_memory, scratch_directory)
            warnings = list_binding_warnings(ranks, plan.layout, settings.threads)
            logger.info("\n".join([job.summary, plan.describe(), *warnings]))
            return plan

        resource_plan = transport.run_on_root(plan_job)
        if request.dry_run:
            return 0

        def begin_run() -> None:
            lock.take_ownership()
            initialize_run_directory(request, job.settings, job.task, output_directory)

        transport.run_on_root(begin_run)
        if request.saves_on_stop or transport.size > 1:
            signal_monitor.defer_stop_signals()
        runner = _JobRunner(
            transport, job, prepared_job, resource_plan, lock, signal_monitor, logger
        )
        recording = timings.record_timings(run.timings, transport.rank, settings.trace)
        with recording as transport.recorder:
            stop_signal = runner.run_stages(run)
        transport.gather_results(lambda: None)  # other hosts' timings are visible once closed
        if settings.trace:
            transport.run_on_root(lambda: timings.write_trace(run.timings, run.trace))
        if stop_signal:
            return 128 + stop_signal
        if run != output_directory:
            transport.run_on_root(lambda: commit_replacement(output_directory))
    logger.info(f"Saved {output_directory.model} after {time.monotonic() - start_time:.2f} s.")
    return 0
