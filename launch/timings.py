"""Each rank's timing records, and the trace that is built from them."""

import contextlib
import json
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from topicmill.analysis.report.run_history import read_json_lines
from topicmill.common.files import translate_write_errors, write_atomically
from topicmill.ps.meter import PassTimings, Recorder


@contextlib.contextmanager
def record_timings(directory: Path, rank: int, has_spans: bool) -> Iterator[Recorder]:
    path, host = directory / f"rank-{rank}.jsonl", socket.gethostname()

    def write_record(record: PassTimings) -> None:
        line = json.dumps(record | {"host": host})
        with translate_write_errors(path):
            file.write(line.encode() + b"\n")  # one call, so lines never interleave

    with translate_write_errors(path):
        file = path.open("ab", buffering=0)
    with file:
        yield Recorder(write_record, has_spans)


def _iterate_events(path: Path) -> Iterator[dict[str, Any]]:
    """Yield Trace Event Format events, with a process per rank and a thread per role."""
    rank = int(path.stem.removeprefix("rank-"))
    yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    thread_ids: dict[str, int] = {}
    for record in read_json_lines(path):
        role, spans = record.pop("who"), record.pop("spans", [])
        is_new = role not in thread_ids
        ids = {"pid": rank, "tid": thread_ids.setdefault(role, len(thread_ids) + 1)}
        if is_new:
            yield ids | {"ph": "M", "name": "thread_name", "args": {"name": role}}
        pass_start, pass_duration = round(record["began"] * 1e6), int(record["seconds"] * 1e6)
        name = f"pass {record['pass']}" if record["pass"] else "start"
        yield ids | {
            "ph": "X",
            "name": name,
            "ts": pass_start,
            "dur": pass_duration,
            "args": record,
        }
        for name, offset, seconds in spans:
            start = int(offset * 1e6)
            duration = min(int(seconds * 1e6), pass_duration - start)
            yield ids | {"ph": "X", "name": name, "ts": pass_start + start, "dur": duration}


def write_trace(directory: Path, output_path: Path) -> None:
    with write_atomically(output_path) as temporary, temporary.open("w") as file:
        separator = "["
        for path in sorted(directory.glob("rank-*.jsonl")):
            for event in _iterate_events(path):
                file.write(f"{separator}\n{json.dumps(event)}")
                separator = ","
        file.write("]\n")
