"""The status of a run, read from its files without a lock. Importing this must not import numba."""

import contextlib
import json
import statistics
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from topicmill.analysis.report.run_history import read_last_json_lines
from topicmill.analysis.run_files import describe_stage, get_stage_numbers
from topicmill.common.errors import TopicmillError, reporting_read_errors
from topicmill.launch.storage import snapshots
from topicmill.launch.storage.job_record import JobRecord, ObservedJob, find_job
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.models.model_file import MODEL_FORMAT

RECENT_STEP_COUNT = 5  # the steps over which throughput and load are averaged
RunState = Literal["packing", "training", "stopped", "killed", "finished"]


@dataclass(frozen=True)
class RankLoad:
    """How much of the recent steps a rank spent working, as opposed to waiting for others."""

    rank: int
    host: str | None
    role: str  # such as "worker 2" or "server 0"
    busy_fraction: float


@dataclass(frozen=True)
class RunStatus:
    """The status of a run. An attribute that is unknown or does not apply is None.

    Attributes
    ----------
    state : {"packing", "training", "stopped", "killed", "finished"}
        "packing" covers all work before training.
    is_replacing : bool
        Whether the status is that of an unfinished `--overwrite`, not of the run that it replaces.
    level, restart : int or None
        The hierarchy level and the restart in progress, counted from 1.
    passes : float
        The completed passes of that level or restart.
    fraction_done : float or None
        The completed fraction of its work.
    tokens_per_second : float or None
        The throughput of all ranks in the last five steps.
    seconds_left : float or None
        The estimated time until the level is complete, including its remaining restarts.
    snapshot_passes, snapshot_age_seconds : float or None
        The pass and the age of the latest snapshot.
    next_snapshot_seconds : float or None
        The time until a snapshot is due. It is written when the step then in progress ends.
    snapshot_command : str or None
        A shell command that requests a snapshot. A `kill` command must run on `host`.
    rank_count : int
        The number of ranks that have reported a step.
    slowest_rank : RankLoad or None
        The `rank`, `host`, `role` and `busy_fraction` of the rank that waits least for the others.
    median_busy_fraction : float or None
        The median of all ranks' busy fractions.
    host, process_id, heartbeat_age_seconds : str, int, float or None
        Rank 0 of the running or killed job, and the time since its last heartbeat.
    """

    state: RunState
    is_replacing: bool
    level: int | None
    restart: int | None
    passes: float
    fraction_done: float | None
    tokens_per_second: float | None
    seconds_left: float | None
    snapshot_passes: float | None
    snapshot_age_seconds: float | None
    next_snapshot_seconds: float | None
    snapshot_command: str | None
    rank_count: int
    slowest_rank: RankLoad | None
    median_busy_fraction: float | None
    host: str | None
    process_id: int | None
    heartbeat_age_seconds: float | None

    def __str__(self) -> str:
        rows = {
            "state": self._describe_state(),
            "pass": self._describe_progress(),
            "throughput": self.tokens_per_second and f"{self.tokens_per_second:,.0f} tokens/s",
            "time left": self._describe_time_left(),
            "last snapshot": self._describe_last_snapshot(),
            "next snapshot": self.describe_next_snapshot(),
            "slowest rank": self._describe_slowest_rank(),
        }
        return "\n".join(f"{name:<15}{text}" for name, text in rows.items() if text)

    def _describe_state(self) -> str:
        text = self.state + ", replacing an earlier run" * self.is_replacing
        if self.state == "killed" and self.heartbeat_age_seconds is not None:
            text += f"; last heartbeat {_format_duration(self.heartbeat_age_seconds)} ago"
        text += f" (process {self.process_id} on {self.host})" * bool(self.host)
        is_resumable = self.state in ("stopped", "killed") and self.snapshot_passes is not None
        return text + "; continue it with --resume" * is_resumable

    def _describe_progress(self) -> str:
        text = describe_stage(self.passes, self.level, self.restart)
        return text if self.fraction_done is None else f"{text} ({self.fraction_done:.0%} done)"

    def _describe_time_left(self) -> str:
        if self.seconds_left is None:
            return "unknown until two steps have ended" * (self.state == "training")
        return _format_duration(self.seconds_left) + " in this level" * bool(self.level)

    def _describe_last_snapshot(self) -> str:
        if self.snapshot_passes is None or self.snapshot_age_seconds is None:
            return "none"
        age = _format_duration(self.snapshot_age_seconds)
        return f"pass {round(self.snapshot_passes, 3)}, {age} ago"

    def describe_next_snapshot(self) -> str:
        """Return when a snapshot is due and how to request one, or "" unless the job trains."""
        if self.state != "training":
            return ""
        seconds, command = self.next_snapshot_seconds, self.snapshot_command
        text = "due after the workers have started" if seconds is None else "due after this step"
        text = f"due in {_format_duration(seconds)}" if seconds else text
        if not command:
            return text
        return f"{text}; request one with `{command}`" + f" on {self.host}" * ("kill" in command)

    def _describe_slowest_rank(self) -> str:
        if not (load := self.slowest_rank) or self.rank_count == 1:
            return ""
        return (
            f"{load.rank} on {load.host or 'an unknown host'} ({load.role}),"
            f" busy {load.busy_fraction:.0%} of the time;"
            f" the median of {self.rank_count:,} ranks is {self.median_busy_fraction:.0%}"
        )


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _read_rank_load(path: Path) -> RankLoad | None:
    steps: list[dict[str, Any]] = []
    for record in read_last_json_lines(path, RECENT_STEP_COUNT):
        steps = [*steps, record] if record["pass"] else []  # pass 0 begins a job or a restart
    if not steps:
        return None
    seconds = sum(step["seconds"] - step.get("snapshot", 0) for step in steps)
    busy_fraction = max(1 - sum(step["wait"] for step in steps) / max(seconds, 1e-6), 0)
    rank = int(path.stem.removeprefix("rank-"))
    return RankLoad(rank, steps[-1].get("host"), steps[-1]["who"], busy_fraction)


def _read_rank_loads(run: RunDirectory) -> list[RankLoad]:
    """Each job rewrites settings.toml, so older timings belong to ranks of an earlier layout."""
    with contextlib.suppress(FileNotFoundError):
        start_time = run.settings.stat().st_mtime
        paths = [p for p in run.timings.glob("rank-*.jsonl") if p.stat().st_mtime >= start_time]
        return list(filter(None, map(_read_rank_load, paths)))
    return []


def _find_latest_snapshot(stage: RunDirectory) -> tuple[float, float] | tuple[None, None]:
    """Return the pass and the age of the latest snapshot, without opening any of its files."""
    for directory in snapshots.list_snapshots(stage.snapshots):
        with contextlib.suppress(FileNotFoundError):  # incomplete, or just deleted
            age = time.time() - (directory / snapshots.MANIFEST_NAME).stat().st_mtime
            return snapshots.parse_passes(directory), max(age, 0)
    return None, None


def _read_model_passes(run: RunDirectory) -> float | None:
    if not run.model.exists():
        return None
    with MODEL_FORMAT.open(run.model) as file:
        return json.loads(file.attrs["training"])["passes"]


def _estimate_seconds_left(record: JobRecord, restart: int | None) -> float | None:
    if record.end_time is None or record.total_seconds is None:
        return None
    later_restart_count = record.restart_count - restart if restart else 0
    return max(record.end_time - time.time(), 0) + later_restart_count * record.total_seconds


def _get_job_state(job: ObservedJob) -> RunState:
    if not job.is_alive:
        return "killed"
    return "training" if job.record.is_training else "packing"


def _read_status(output: RunDirectory) -> RunStatus:
    job, run = find_job(output.path), output.get_latest_run()
    if not (job or output.read_header() or output.model.exists() or run.has_snapshot()):
        cause = "is not a run directory" if output.path.exists() else "no such directory"
        raise TopicmillError(f"{output.path}: {cause}")
    stage = next((stage for stage in run.list_stages()[::-1] if stage.metrics.exists()), run)
    level, restart = get_stage_numbers(run.path, stage.path)
    steps = read_last_json_lines(stage.metrics, RECENT_STEP_COUNT)
    passes, seconds = steps[-1]["pass"] if steps else 0, sum(step["seconds"] for step in steps)
    snapshot_passes, snapshot_age = _find_latest_snapshot(stage)
    state: RunState = _get_job_state(job) if job else "stopped"
    # A run that was extended with --resume and then stopped has the model of an earlier pass.
    model_passes = _read_model_passes(run) if not job and run == output else None
    if model_passes is not None and model_passes >= (snapshot_passes or 0):
        state, passes, level = "finished", model_passes, None
    record, loads = job.record if job and job.is_alive else JobRecord(), _read_rank_loads(run)
    due_time = record.next_snapshot_time
    return RunStatus(
        state=state,
        is_replacing=run != output,
        level=level,
        restart=restart,
        passes=passes,
        fraction_done=record.fraction_done,
        tokens_per_second=sum(step["tokens"] for step in steps) / seconds if seconds else None,
        seconds_left=_estimate_seconds_left(record, restart),
        snapshot_passes=snapshot_passes,
        snapshot_age_seconds=snapshot_age,
        next_snapshot_seconds=due_time and max(due_time - time.time(), 0),
        snapshot_command=record.snapshot_command,
        rank_count=len(loads),
        slowest_rank=max(loads, key=lambda load: load.busy_fraction, default=None),
        median_busy_fraction=statistics.median(x.busy_fraction for x in loads) if loads else None,
        host=job.record.host or None if job else None,
        process_id=job.record.process_id or None if job else None,
        heartbeat_age_seconds=job.heartbeat_age if job else None,
    )


def read_status(path: Path) -> RunStatus:
    """Return the status of the run directory `path`. Only the last lines of each log are read."""
    with reporting_read_errors(path):
        return _read_status(RunDirectory(path))
