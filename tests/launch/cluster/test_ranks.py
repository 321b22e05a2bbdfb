"""Ranks that have different inputs, exit, are suspended or use MPI themselves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import BIN_DIRECTORY, get_error_line

PRELUDE = """
import os, signal, sys, time
rank = int(os.environ["PMI_RANK"])
"""
CONNECT_SCRIPT = """
from topicmill.launch.embedded import _get_transport, wait_at_barrier
_get_transport().set_timeout(2)
wait_at_barrier()
"""


def run_mpiexec(directory, *arguments):
    return subprocess.run(
        [BIN_DIRECTORY / "mpiexec", *map(str, arguments)],
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=120,
        stdin=subprocess.DEVNULL,
    )


def run_script(directory, text):
    (directory / "script.py").write_text(PRELUDE + text)
    return run_mpiexec(directory, "-n", 2, sys.executable, "script.py")


def test_a_command_that_runs_only_on_rank_0_compares_its_arguments(tmp_path):
    first, second = (["-n", 1, BIN_DIRECTORY / "topicmill", "topics", run] for run in "ab")
    result = run_mpiexec(tmp_path, *first, ":", *second)
    assert result.returncode == 1
    assert 'argument 2 is "a" on rank 0 but "b" on rank 1' in get_error_line(result)


def test_a_second_command_in_one_rank_is_rejected(tmp_path):
    command = '"$0" --version && "$0" --version'
    result = run_mpiexec(tmp_path, "-n", 2, "sh", "-c", command, BIN_DIRECTORY / "topicmill")
    assert (result.returncode, result.stdout.count("version")) == (1, 1)
    assert "each rank can run only one topicmill command" in get_error_line(result)


def test_files_with_equal_name_and_size_are_compared_by_content(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "texts.txt").write_text(f"word {name}\n")
    arguments = BIN_DIRECTORY / "topicmill", "pack", "texts.txt", "-o", "corpus.h5"
    first, second = (["-n", 1, "-wdir", tmp_path / name, *arguments] for name in "ab")
    result = run_mpiexec(tmp_path, "-pmi-port", *first, ":", *second)  # sets no size variable
    assert "input texts.txt is 7 bytes with checksum" in get_error_line(result)
    assert not list(tmp_path.glob("*/*.h5"))


FIT_SCRIPT = """
import json, numpy, topicmill
from mpi4py import MPI
from pathlib import Path

texts = [" ".join(f"word{(i + j) % 40}" for j in range(20)) for i in range(120)]
labels, results, comm = [i % 2 for i in range(120)], {}, MPI.COMM_WORLD
if rank:
    comm.send("before", 0)

def fit(name, X, y=None, estimator=topicmill.LDA, passes=2):
    try:
        results[name] = len(estimator(passes=passes, threads=1).fit(X, y).model_.vocabulary)
    except topicmill.TopicmillError as error:
        results[name] = str(error)

fit("settings", texts, passes=2 + rank)
fit("last document", iter(texts + [f"rank{rank}"]))
fit("labels", texts, labels[rank:] + labels[:rank], topicmill.FastTextClassifier)
fit("matrix", numpy.ones((5, 5)) + rank)
fit("generators", iter(texts))
fit("rank 0 only", [] if rank else texts)
os.chdir(str(rank))
fit("equal copies", "texts.txt", passes=-1)
if not rank:
    assert comm.recv() == "before"
MPI.Finalize()
fit("finalized", texts)
Path("results.json").write_text(json.dumps(results))
"""


def test_fits_compare_their_inputs_and_do_not_consume_the_scripts_messages(tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
        (tmp_path / rank / "texts.txt").write_text("the same words\n")
    result = run_script(tmp_path, FIT_SCRIPT)
    assert (result.returncode, result.stderr) == (0, "")
    results, other_results = (
        json.loads(path.read_text()) for path in tmp_path.glob("*/results.json")
    )
    assert results == other_results
    assert "passes is 2 on rank 0 but 3 on rank 1" in results["settings"]
    assert "X is 121 documents with checksum" in results["last document"]
    assert "y is 120 labels with checksum" in results["labels"]
    assert "X is a matrix of shape (5, 5)" in results["matrix"]
    assert results["generators"] == results["rank 0 only"] == 40
    assert results["equal copies"].startswith("passes=-1")  # validation follows the comparison
    assert "after MPI.Finalize()" in results["finalized"]


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("if rank: raise SystemExit\nwait_at_barrier()", 1, "rank 1 exited while other ranks wait"),
        ("if rank: sys.exit(3)\ntime.sleep(600)", 3, "rank 1 exited with status 3"),
        ("if not rank: os.kill(os.getpid(), signal.SIGSTOP)", 75, "rank 0 on "),
    ],
)
def test_a_rank_that_exits_or_stops_between_fits_ends_the_job(tmp_path, text, status, message):
    result = run_script(tmp_path, CONNECT_SCRIPT + text)
    assert result.returncode == status
    assert result.stderr.count(f"topicmill: {message}") == 1


def test_a_rank_may_be_slow_and_catch_its_own_exit_between_fits(tmp_path):
    text = "try: sys.exit(3)\nexcept SystemExit as error: time.sleep(error.code * rank)\n"
    result = run_script(tmp_path, CONNECT_SCRIPT + text + "wait_at_barrier()")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_rank_that_never_starts_ends_the_job(tmp_path):
    text = """
import mpi4py
mpi4py.rc.initialize = False
from topicmill.ps.transport import mpi
mpi.MIN_STARTUP_TIMEOUT = 1
time.sleep(600 * rank)
mpi.MpiTransport(timeout=1)
"""
    result = run_script(tmp_path, text)
    assert result.returncode != 0
    assert "has not answered for 1 s during MPI start-up" in result.stderr


def test_a_rank_that_exits_before_the_first_fit_ends_the_job(tmp_path):
    result = run_script(tmp_path, "if rank: sys.exit(3)\n" + CONNECT_SCRIPT)
    assert result.returncode != 0
    assert "a rank exited before it joined the job" in result.stderr


@pytest.mark.parametrize(
    ("case", "status"), [("blocked-worker", os.EX_TEMPFAIL), ("slow-server", 0)]
)
def test_only_a_job_that_uses_no_cpu_times_out(tmp_path, case, status):
    job = Path(__file__).parents[2] / "ps" / "job.py"
    result = run_mpiexec(tmp_path, "-n", 2, sys.executable, job, 2, 1, case)
    assert result.returncode == status, result.stderr
    assert result.stderr.count("a worker thread has not answered") == bool(status)
