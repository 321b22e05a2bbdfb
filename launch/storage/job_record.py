"""The file in which a running job describes itself, for `topicmill status` on any host."""

import contextlib
import json
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from topicmill.common.errors import reporting_read_errors
from topicmill.common.files import reserve_temporary_path, translate_write_errors

HEARTBEAT_INTERVAL, HEARTBEAT_TIMEOUT = 5.0, 60.0  # seconds
MIN_WRITE_INTERVAL = 1.0
# Each job has its own file, so a job that is rejected leaves the record of another one intact.
_NAME_PATTERN = ".job-{}.json"


@dataclass
class JobRecord:
    """Rank 0's identity, and the progress that no other file has. Times are Unix timestamps."""

    host: str = ""
    process_id: int = 0
    pid_namespace: str = ""
    snapshot_command: str | None = None
    is_training: bool = False
    restart_count: int = 1
    fraction_done: float | None = None  # of the current restart or level
    total_seconds: float | None = None  # the estimated duration of that restart or level
    end_time: float | None = None  # and its estimated end
    next_snapshot_time: float | None = None


def _identify_pid_namespace() -> str:
    """A container can have the name of its host, but process ids of its own."""
    with contextlib.suppress(OSError):  # macOS has no namespaces
        return str(Path("/proc/self/ns/pid").readlink())
    return ""


def _get_snapshot_command() -> str | None:
    """Return the shell command that makes this process save a snapshot, if it handles SIGUSR1."""
    if not callable(signal.getsignal(signal.SIGUSR1)):
        return None
    # scancel signals a step's tasks. SIGUSR1 would end a task that is a shell, not this process.
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()) and "SLURM_STEP_ID" in os.environ:
        return "scancel --signal=USR1 {SLURM_JOB_ID}.{SLURM_STEP_ID}".format_map(os.environ)
    return f"kill -USR1 {os.getpid()}"


class JobRecordWriter:
    """Publishes `record`, which one thread at a time modifies."""

    def __init__(self, directory: Path) -> None:
        self.record = JobRecord(socket.gethostname(), os.getpid(), _identify_pid_namespace())
        self._path = directory / _NAME_PATTERN.format(secrets.token_hex(4))
        self._write_time = -MIN_WRITE_INTERVAL

    @contextlib.contextmanager
    def publish(self) -> Iterator[None]:
        """Keep the file and its modification time current, and remove it on exit."""
        self.record.snapshot_command, finished = _get_snapshot_command(), threading.Event()

        def send_heartbeats() -> None:
            # Any more work than this would count as CPU use, and hide a hung job from the timeout.
            while not finished.wait(HEARTBEAT_INTERVAL):
                with contextlib.suppress(OSError):
                    os.utime(self._path)

        try:
            self.write()
            threading.Thread(target=send_heartbeats, name="heartbeat", daemon=True).start()
            yield
        finally:
            finished.set()
            with contextlib.suppress(OSError):
                self._path.unlink()

    def write(self) -> None:
        """Replace the file. It has no value after a crash of the host, so it is not synced."""
        with translate_write_errors(self._path), reserve_temporary_path(self._path) as temporary:
            temporary.write_text(json.dumps(asdict(self.record)))
            temporary.replace(self._path)
        self._write_time = time.monotonic()

    def write_if_due(self) -> None:
        if time.monotonic() - self._write_time >= MIN_WRITE_INTERVAL:
            self.write()

    def remove_other_records(self) -> None:
        """Remove the records that killed jobs left, and their temporary files."""
        directory, pattern = self._path.parent, _NAME_PATTERN.format("[0-9a-f]" * 8)
        with translate_write_errors(directory):
            for path in {*directory.glob(pattern), *directory.glob(f".{pattern}.*.tmp")}:
                if path != self._path:
                    path.unlink(missing_ok=True)


class ObservedJob(NamedTuple):
    record: JobRecord
    heartbeat_age: float  # seconds
    is_alive: bool


def _has_exited(record: JobRecord) -> bool:
    """Return whether the process is known to be gone, which only its own host can determine."""
    if (record.host, record.pid_namespace) == (socket.gethostname(), _identify_pid_namespace()):
        try:
            os.kill(record.process_id, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _observe_job(path: Path) -> ObservedJob | None:
    # NFS revalidates a file's cached modification time when the file is opened.
    with reporting_read_errors(path), contextlib.suppress(FileNotFoundError), path.open() as file:
        heartbeat_age = max(time.time() - os.fstat(file.fileno()).st_mtime, 0)
        try:
            record = JobRecord(**json.load(file))
        except (TypeError, ValueError):  # a crash of the host can leave the file empty
            return ObservedJob(JobRecord(), heartbeat_age, False)
        is_alive = heartbeat_age < HEARTBEAT_TIMEOUT and not _has_exited(record)
        return ObservedJob(record, heartbeat_age, is_alive)
    return None


def find_job(directory: Path) -> ObservedJob | None:
    """Return the job that runs in `directory`, or else the last that was killed. Takes no lock."""
    jobs = filter(None, map(_observe_job, directory.glob(_NAME_PATTERN.format("*"))))
    return max(
        jobs,
        key=lambda job: (job.is_alive, job.record.is_training, -job.heartbeat_age),
        default=None,
    )
