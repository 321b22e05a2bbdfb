"""Signals on any thread, blocked worker threads, and how the command's process ends."""

import os
import resource
import signal
import subprocess
import threading
import time

import pytest

from tests.conftest import build_command, wait_until
from topicmill.cli.exits import describe_failure
from topicmill.common.threads import map_in_order
from topicmill.launch.interrupts import Terminated, handle_interrupts
from topicmill.ps.transport import local, watchdog
from topicmill.ps.transport.base import Layout
from topicmill.ps.transport.local import LocalTransport
from topicmill.ps.transport.watchdog import JobTimeoutError, Ticker, extend_timeout


def run_workers(work, timeout=float("inf")):
    transport = LocalTransport()
    transport.set_timeout(timeout)
    transport.run_workers({}, Layout((0, 0), 1, (0,)), work)


@pytest.fixture
def release(monkeypatch):
    """An event that blocked threads wait for, under short ticks."""
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.1)
    monkeypatch.setattr(local, "CANCEL_SECONDS", 0.1)
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize(
    "wait_for_threads", [run_workers, lambda task: list(map_in_order(task, range(2), 2))]
)
def test_a_signal_to_another_thread_interrupts_the_main_thread(release, wait_for_threads):
    is_first, returned = threading.Lock(), []

    def signal_self(_):
        if is_first.acquire(blocking=False):
            time.sleep(0.2)  # until the main thread waits
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        returned.append(release.wait(20))

    with pytest.raises(KeyboardInterrupt):
        wait_for_threads(signal_self)
    assert not returned


def test_a_blocked_worker_thread_times_out(release):
    def work(client):
        if client.worker_index == 1:
            release.wait(20)
        client.allreduce_sum([1])

    with pytest.raises(JobTimeoutError, match=r"a worker thread .* 0\.3 s") as caught:
        run_workers(work, timeout=0.3)
    assert describe_failure(caught.value)[1] == os.EX_TEMPFAIL


def test_a_long_computation_or_write_does_not_time_out(release):
    sums = []

    def work(client):
        deadline = time.monotonic() + 0.8
        while client.worker_index == 1 and time.monotonic() < deadline:
            pass
        client.allreduce_sum([1])
        with extend_timeout():
            time.sleep(0.8)
        sums.append(client.allreduce_sum([1])[0])

    run_workers(work, timeout=0.3)
    assert sums == [2, 2]


def test_a_suspension_counts_as_one_tick(monkeypatch):
    ticker, wake_time = Ticker(), time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: wake_time)
    assert [ticker.advance(), ticker.advance()] == [True, False]


def test_a_failed_run_raises_after_its_other_workers_have_ended():
    ended = []

    def work(client):
        if client.worker_index == 1:
            raise OSError("disk full")
        try:
            time.sleep(0.2)
            client.allreduce_sum([1])
        finally:
            ended.append(client.worker_index)

    with pytest.raises(OSError, match="disk full"):
        run_workers(work)
    assert ended == [0]


def test_a_signal_to_another_thread_interrupts_a_read():
    reader, writer = os.pipe()
    threading.Timer(0.2, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGINT)).start()
    (unblock := threading.Timer(20, os.write, [writer, b"x"])).start()
    with pytest.raises(KeyboardInterrupt), handle_interrupts():
        os.read(reader, 1)
    assert not unblock.finished.is_set()
    unblock.cancel()
    os.close(reader)
    os.close(writer)


def test_sigterm_is_reported_though_a_library_catches_it():
    def serve():
        with pytest.raises(SystemExit):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)  # a repeat must not interrupt the cleanup

    with pytest.raises(Terminated), handle_interrupts():
        serve()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_sigterm_removes_temporary_files(tmp_path):
    words = build_command("pack", "-", "-o", tmp_path / "corpus.h5", "--pretokenized")
    with subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as job:

        def feed_input():
            job.stdin.write(b"some words of a document\n" * 20_000)
            return any(tmp_path.iterdir())

        wait_until(feed_input)
        job.terminate()
        assert job.wait(30) == 143
        assert job.stderr.read().endswith(b"topicmill: terminated\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_short_write_to_standard_output_is_an_error(tmp_path, unbuffered):
    with (tmp_path / "help.txt").open("w") as output:
        result = subprocess.run(
            build_command("train", "--help"),
            stdout=output,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
            timeout=60,
        )
    assert (result.returncode, result.stderr) == (
        1,
        b"topicmill: standard output: File too large\n",
    )
