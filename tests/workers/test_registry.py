"""A model family can be added without a change to topicmill."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import BIN_DIRECTORY, find_rank_process, read_metrics, wait_until
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.workers.gibbs.family import GibbsFamily
from topicmill.workers.registry import register_family

SCRIPT_PATH = Path(__file__).with_name("toy_family.py")
PASS_COUNT = 200


def test_an_external_family_trains_is_killed_and_resumes_on_three_ranks(planted, tmp_path):
    run = RunDirectory(tmp_path / "run")
    command = [BIN_DIRECTORY / "mpiexec", "-n", "3", sys.executable, SCRIPT_PATH, "train", planted]
    command += ["-o", run.path]
    flags = f"--model counter --increment 3 --passes {PASS_COUNT} --snapshot-every 0.05".split()
    with subprocess.Popen([*command, *flags], stdin=subprocess.DEVNULL) as job:
        try:
            wait_until(lambda: job.poll() or any(run.snapshots.glob("*/manifest.h5")))
            find_rank_process(job, 1).send_signal(signal.SIGKILL)
            assert job.wait(60) != 0
        finally:
            job.terminate()
    assert not run.model.exists()

    result = subprocess.run(
        [*command, "--resume"], stdin=subprocess.DEVNULL, capture_output=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    assert b"Resuming after pass" in result.stderr
    assert [record["pass"] for record in read_metrics(run.path)] == [*range(1, PASS_COUNT + 1)]
    expected = 3 * PASS_COUNT * PackedCorpus(planted).word_counts
    assert np.array_equal(np.load(run.model), expected)


def test_a_model_name_cannot_be_registered_twice():
    with pytest.raises(ValueError, match=r"\['lda'\] are already registered"):
        register_family(GibbsFamily())
