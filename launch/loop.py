"""The training loop of every model family: steps, metrics, snapshots and the final model."""

import contextlib
import json
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from topicmill.common.files import translate_write_errors
from topicmill.common.thread_pool import ThreadPool
from topicmill.launch.progress import DurationEstimator, ProgressDisplay
from topicmill.launch.signals import SignalMonitor
from topicmill.launch.storage import snapshots
from topicmill.launch.storage.lock import RunDirectoryLock
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.ps.client import Client
from topicmill.ps.transport.watchdog import extend_timeout
from topicmill.workers.base import StepReport, TrainingPlan, Worker
from topicmill.workers.spill_store import open_spill_store

# The root writes a preview while all other workers wait, so a periodic snapshot omits its preview
# if previews would take more than this fraction of the time.
MAX_PREVIEW_TIME_FRACTION = 0.01


class _Decision(NamedTuple):
    """What all workers do after a step."""

    saves_snapshot: int = 0
    writes_preview: int = 0
    stop_signal: int = 0


@dataclass
class TrainingLoop:
    """Runs on every worker. The root worker reports, and decides when to save and to stop."""

    plan: TrainingPlan
    thread_count: int
    run: RunDirectory
    lock: RunDirectoryLock
    metadata: dict[str, Any]  # the corpus's fingerprint and the settings
    snapshot_every: float
    staleness: int  # the root's decisions apply this many steps later, so that no worker waits
    scratch_directory: Path | None  # for streamed blocks
    signal_monitor: SignalMonitor
    record_server_timings: Callable[[int], None]
    logger: logging.Logger
    stop_signal: int = 0  # the number of the signal that stopped training
    _next_snapshot_time: float = 0
    _next_preview_time: float = 0
    _estimator: DurationEstimator = field(default_factory=DurationEstimator)

    def __call__(self, client: Client) -> None:
        with (
            open_spill_store(self.scratch_directory, client.meter) as spill_store,
            ThreadPool(self.thread_count) as pool,
        ):
            worker = self.plan.create_worker(client, pool, spill_store)
            if client.is_root:
                self.run.truncate_metrics(worker.passes)
                record = self.lock.record_writer.record
                record.restart_count = self.metadata["settings"]["restarts"]
                record.fraction_done = record.end_time = None
                self._schedule_snapshot()
            self._record_timings(client, 0)
            display = ProgressDisplay(self.logger) if client.is_root else contextlib.nullcontext()
            with display as progress:
                self._run_steps(worker, client, pool, progress)
            if client.is_root and self.stop_signal:
                message = "Stopped after pass %s with a snapshot; continue with --resume."
                self.logger.info(message, round(worker.passes, 3))
            elif client.is_root:
                self._write_model(worker, self.run.model)
                self.run.remove_preview()

    def _run_steps(
        self, worker: Worker, client: Client, pool: ThreadPool, progress: ProgressDisplay | None
    ) -> None:
        decisions: deque[Callable[[], np.ndarray]] = deque()
        while not worker.is_finished:
            start_time, report = time.monotonic(), worker.run_step()
            decisions.append(
                client.start_reduction(self._make_decision() if client.is_root else _Decision())
            )
            is_decided = len(decisions) > self.staleness
            decision = _Decision(*map(int, decisions.popleft()() if is_decided else ()))
            if progress:
                self._report_step(worker.passes, report, time.monotonic() - start_time, progress)
                if worker.is_finished and report.warnings:
                    self.logger.info("\n".join(report.warnings))
            if decision.saves_snapshot or worker.is_finished:
                with client.meter.measure_span("snapshot"), extend_timeout():
                    snapshots.save_snapshot(self.run.snapshots, worker, client, pool, self.metadata)
                    if decision.writes_preview and not worker.is_finished:
                        self._write_preview(worker, client)
                if client.is_root:
                    self._schedule_snapshot()
            self._record_timings(client, math.ceil(worker.passes))
            if decision.stop_signal and not worker.is_finished:
                self.stop_signal = decision.stop_signal
                return

    def _make_decision(self) -> _Decision:
        self.lock.check_ownership()
        monitor, now = self.signal_monitor, time.monotonic()
        is_requested = bool(stop_signal := monitor.stop_signal)
        if monitor.is_snapshot_requested:
            is_requested, monitor.is_snapshot_requested = True, False
            self.logger.info("Saving a snapshot on request.")
        if not is_requested and now < self._next_snapshot_time:
            return _Decision()
        self._next_snapshot_time = math.inf
        return _Decision(True, is_requested or now >= self._next_preview_time, stop_signal)

    def _schedule_snapshot(self) -> None:
        self._next_snapshot_time = time.monotonic() + self.snapshot_every
        self.lock.record_writer.record.next_snapshot_time = time.time() + self.snapshot_every
        self.lock.record_writer.write()

    def _write_model(self, worker: Worker, path: Path) -> None:
        if snapshot := self.run.find_latest_snapshot():
            self.lock.check_ownership()
            results = {"passes": worker.passes, "log_likelihood": worker.score}
            with extend_timeout():
                worker.write_model(path, snapshot, self.metadata | results)

    def _write_preview(self, worker: Worker, client: Client) -> None:
        """Write the model as of the snapshot that was just saved. Collective."""
        if client.is_root:
            start_time = time.monotonic()
            self._write_model(worker, self.run.preview)
            seconds = time.monotonic() - start_time
            self._next_preview_time = start_time + seconds / MAX_PREVIEW_TIME_FRACTION
        client.wait_at_barrier()  # the tables must not change while the root reads them

    def _report_step(
        self, passes: float, report: StepReport, seconds: float, progress: ProgressDisplay
    ) -> None:
        self._append_metrics(passes, report, seconds)
        record, seconds_left = self.lock.record_writer.record, None
        record.fraction_done = report.fraction_done
        record.total_seconds = self._estimator.estimate_total_seconds(report.fraction_done)
        if record.total_seconds is not None:
            seconds_left = record.total_seconds * (1 - report.fraction_done)
            record.end_time = time.time() + seconds_left
        self.lock.record_writer.write_if_due()
        progress.show_step(passes, report, seconds, seconds_left)

    def _record_timings(self, client: Client, passes: int) -> None:
        client.meter.finish_pass(passes)
        if client.is_root:
            self.record_server_timings(passes)

    def _append_metrics(self, passes: float, report: StepReport, seconds: float) -> None:
        record = {"pass": passes, "seconds": round(seconds, 6), "tokens": report.tokens}
        with translate_write_errors(self.run.metrics), self.run.metrics.open("a") as file:
            print(json.dumps(record | report.metrics), file=file)
