"""Run a command, recording a timestamp for each output line and the peak memory."""

import contextlib
import itertools
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class ProcessResult:
    lines: list[tuple[float, str]]
    seconds: float
    peaks_mb: list[float]  # of each process

    @property
    def peak_mb(self) -> float:
        return sum(self.peaks_mb)

    def get_line_time(self, prefix: str) -> float:
        """Return the seconds from the start to the last output line that begins with `prefix`."""
        return max(timestamp for timestamp, line in self.lines if line.startswith(prefix))

    def get_interval(self, start_prefix: str, end_prefix: str) -> float:
        """Return the seconds between two output lines."""
        return self.get_line_time(end_prefix) - self.get_line_time(start_prefix)


def _watch_memory(pid: int, peaks: dict[int, int], is_finished: threading.Event) -> None:
    """Poll peak memory. Child processes are listed rarely, since that competes for the CPU."""
    pids, poll_counter = [pid], itertools.count()
    while not is_finished.wait(0.1):
        with contextlib.suppress(psutil.Error):
            if next(poll_counter) % 10 == 5:
                pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
        for process_id in pids:
            with contextlib.suppress(OSError, IndexError):  # the process may have exited
                status = Path(f"/proc/{process_id}/status").read_text()
                peaks[process_id] = int(status.split("VmHWM:")[1].split()[0])


def run(*command: object, env: dict[str, str] | None = None) -> ProcessResult:
    arguments = [str(argument) for argument in command]
    peaks: dict[int, int] = {}
    is_finished = threading.Event()
    start_time = time.perf_counter()
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    ) as child:
        threading.Thread(
            target=_watch_memory, args=(child.pid, peaks, is_finished), daemon=True
        ).start()
        lines = [(time.perf_counter() - start_time, line) for line in child.stdout or ()]
    is_finished.set()
    if child.returncode:
        tail = "".join(line for _, line in lines[-20:])
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{tail}")
    return ProcessResult(
        lines, time.perf_counter() - start_time, [kb / 1024 for kb in peaks.values()]
    )
