"""Sizing on the login node: node sizes, samples of raw input, the calibration and refusals."""

import gzip
import json
import logging
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tests.conftest import (
    generate_planted_texts,
    get_error_line,
    pack_texts,
    run_cli,
    train_model,
    write_lines,
)
from topicmill import TopicmillError
from topicmill.common.settings import build_settings
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.readers import lines
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.launch.cluster.costs import Workload
from topicmill.launch.cluster.layout import InsufficientMemoryError
from topicmill.launch.cluster.slurm import SlurmSettings
from topicmill.launch.request import TrainRequest
from topicmill.launch.settings import JobSettings, TrainSettings, get_setting_fields
from topicmill.launch.sizing import calibration, projection, raw_sample
from topicmill.launch.sizing.allocation import Allocator, Planner
from topicmill.launch.sizing.job import allocate_job, describe_job
from topicmill.launch.sizing.nodes import NodeType, find_node_type
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.workers.base import MemoryEstimate, WorkPartition

MIB, GIB = 2**20, 2**30
LOGGER = logging.getLogger(__name__)
SINFO_OUTPUT = "batch* 100 64 16000\nbatch* 4 128 64000\nsmall 2 4 1"


@pytest.fixture(autouse=True)
def sinfo(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    mock = write_lines(tmp_path / "bin" / "sinfo", ["#!/bin/sh", f"echo '{SINFO_OUTPUT}'"])
    mock.chmod(0o755)
    monkeypatch.setenv("PATH", f"{mock.parent}:{os.environ['PATH']}")
    return mock


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(lines, "BATCH_BYTES", 1 << 16)
    monkeypatch.setattr(raw_sample, "SAMPLE_BYTES", 1 << 19)


def make_arguments(source, run, **options):
    """Return the arguments of `describe_job` and `allocate_job`."""
    train_options = {name: value for name, value in options.items() if name in get_setting_fields()}
    request = TrainRequest([source], RunDirectory(run), train_options)
    return request, build_settings(SlurmSettings, options), build_settings(JobSettings, options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (64, 16000 * MIB, 104)),
        ({"mem": "32G"}, (128, 64000 * MIB, 4)),
        ({"ntasks_per_node": 10, "cpus_per_task": 10}, (128, 64000 * MIB, 4)),
        ({"partition": "small", "mem": "1G"}, (4, 0, 2)),
        ({"partition": "unlisted"}, None),
    ],
)
def test_the_most_common_sufficient_node_is_used(options, expected):
    assert find_node_type(build_settings(SlurmSettings, options)) == expected


@pytest.mark.parametrize("options", [{"mem": "32G", "nodes": 5}, {"cpus_per_node": 129}])
def test_a_request_that_the_partition_cannot_meet_is_refused(options, sinfo):
    slurm = build_settings(SlurmSettings, options)
    with pytest.raises(TopicmillError, match=r"has 100 nodes of 64 CPUs and 15.6G.*--partition"):
        find_node_type(slurm)
    write_lines(sinfo, ["#!/bin/sh", "exit 1"])
    assert find_node_type(slurm) is None


def test_the_fewest_nodes_are_the_first_on_which_a_plan_exists():
    def estimate_memory(partition):
        thread_bytes = 500 * GIB / partition.total_thread_count / partition.block_count
        return MemoryEstimate(0, thread_bytes, table_bytes=100 * GIB, in_flight_bytes=0)

    slurm, job = build_settings(SlurmSettings, {}), JobSettings()
    workload = Workload.from_sizes(10**11, 10**6, 100 * GIB)
    planner = Planner(Allocator(slurm, job, NodeType(64, 16 * GIB, 100), workload), estimate_memory)
    streaming_count, resident_count = map(planner.find_fewest_nodes, (True, False))
    assert planner.plan_job(streaming_count).partition.block_count > 1
    with pytest.raises(InsufficientMemoryError):
        planner.plan_job(streaming_count - 1)
    assert planner.plan_job(resident_count).partition.block_count == 1
    assert planner.plan_job(resident_count - 1).partition.block_count > 1


@pytest.fixture(scope="module")
def zipf_texts():
    word_ids = np.random.default_rng(0).zipf(1.6, (4000, 150)).tolist()
    return [" ".join(f"word{word_id}" for word_id in row) for row in word_ids]


def create_task(corpus, **options):
    return TrainSettings.from_options(options).create_task(corpus, "input")


def write_input(texts, path):
    content = "".join(f"{text}\n" for text in texts)
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(content.encode(), 1))
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("texts.txt", content)
    elif path.suffix == ".parquet":
        pl.DataFrame({"text": texts}).write_parquet(path)
    elif path.suffix == ".json":
        path.write_text(json.dumps([{"text": text} for text in texts]))
    elif path.suffix:
        path.write_text("text\n" * (path.suffix == ".csv") + content)
    else:
        path.mkdir()
        for index, text in enumerate(texts):
            (path / f"{index}.txt").write_text(text)


@pytest.mark.parametrize(
    "name", ["a.txt", "a.txt.gz", "a.zip", "a.csv", "a.json", "a.parquet", "a"]
)
def test_a_sample_predicts_the_size_of_raw_input(zipf_texts, tmp_path, small_samples, name):
    write_input(zipf_texts, tmp_path / name)
    settings = InputSettings(), TextSettings(pretokenized=True)
    sample = raw_sample.sample_inputs([tmp_path / name], settings[0])
    packed = pack_corpus(sample, tmp_path / "sample.h5", *settings)
    size = projection.project_job(create_task(packed), sample.scale, max_words=None)
    assert packed.n_documents < len(zipf_texts) / 4
    assert size.document_count == pytest.approx(len(zipf_texts), rel=0.2)
    assert size.workload.token_count == pytest.approx(150 * len(zipf_texts), rel=0.2)
    assert size.word_count == pytest.approx(len(set(" ".join(zipf_texts).split())), rel=0.35)


@pytest.mark.parametrize("model", ["lda", "plsa"])
def test_memory_is_extrapolated_from_a_bounded_vocabulary(zipf_texts, tmp_path, monkeypatch, model):
    task = create_task(
        PackedCorpus(pack_texts(tmp_path, zipf_texts[:500])), model=model, topics=200
    )
    # The vocabulary's bound is scaled down below, so the table's parts must be too.
    monkeypatch.setattr("topicmill.workers.em.plan.PART_CELLS", 1 << 13)
    partition = WorkPartition(4, 8, 1, 1, tmp_path, is_distributed=True)
    expected = projection.project_job(task, 1000, None).estimate_memory(partition)
    monkeypatch.setattr(projection, "MAX_ADDED_WORDS", 4000)
    size = projection.project_job(task, 1000, None)
    assert size.word_count > 30_000
    for name in "rank_bytes", "table_bytes", "worker_bytes":
        actual_bytes = getattr(size.estimate_memory(partition), name)
        assert actual_bytes == pytest.approx(getattr(expected, name), rel=0.25)
    assert projection.project_job(task, 1000, max_words=5000).word_count == 5000


@pytest.mark.parametrize(("table_bytes", "task_count"), [(GIB / 10, 3), (4 * GIB, 2)])
def test_a_node_has_one_worker_if_the_network_is_the_bottleneck(table_bytes, task_count):
    workload = Workload.from_sizes(2 * 10**9, 10**7, table_bytes)
    allocator = Allocator(
        build_settings(SlurmSettings, {}), JobSettings(), NodeType(64, 0, 16), workload
    )
    assert allocator.allocate(16).task_count == task_count


def test_a_closed_vocabulary_does_not_grow(tmp_path, small_samples):
    source = write_lines(tmp_path / "a.txt", 10 * generate_planted_texts(200, 200, seed=0))
    report = describe_job(*make_arguments(source, tmp_path / "run", passes=5, pretokenized=True))
    assert re.search(r" 400 words, estimated from \d+% of the input", report[0])


@pytest.mark.parametrize(
    ("options", "expected_passes"),
    [
        ({"model": "lda", "passes": 7, "anneal": False}, 7),
        ({"model": "plsa", "restarts": 2}, 60),
        ({"topics": "2,4", "passes": 9}, 18),
        ({"model": "skipgram", "dim": 8, "bucket": 1000}, 5),
        ({"model": "classifier", "label_field": "tags", "passes": 3, "bucket": 1000}, 3),
    ],
    ids=str,
)
def test_the_calibration_counts_the_passes_of_each_family(
    records, tmp_path, options, expected_passes
):
    report = describe_job(*make_arguments(records, tmp_path / "run", **options))
    assert f" for {expected_passes} full passes" in report[-1]
    assert not (tmp_path / "run").exists()


def test_the_calibration_scales_a_sample_to_the_corpus(planted, tmp_path, monkeypatch):
    costs, extrapolate = [], calibration._extrapolate

    def record_cost(small, large, workload):
        assert large.workload.token_count < workload.token_count / 3
        costs.append(extrapolate(small, large, workload))
        return costs[-1]

    monkeypatch.setattr(calibration, "SAMPLE_TOKEN_COUNTS", [3000, 12000])
    monkeypatch.setattr(calibration, "_extrapolate", record_cost)
    report = describe_job(*make_arguments(planted, tmp_path / "run"))
    assert "stops at convergence" in report[-1]
    token_count = int(re.search(r"([\d,]+) tokens", report[0])[1].replace(",", ""))
    assert costs[0].document_state_bytes == pytest.approx(2 * token_count, rel=0.1)


def set_table_size(monkeypatch, table_bytes):
    estimate = MemoryEstimate(0, 0, table_bytes, in_flight_bytes=0)
    monkeypatch.setattr("topicmill.workers.gibbs.job.GibbsJob.estimate_memory", lambda *_: estimate)


def test_the_request_grows_with_the_job(planted, tmp_path, monkeypatch):
    allocation = allocate_job(*make_arguments(planted, tmp_path), LOGGER)
    assert (allocation.cpu_count, allocation.mem) == (8, "14400M")
    set_table_size(monkeypatch, 5 * GIB)
    allocation = allocate_job(*make_arguments(planted, tmp_path, cpus_per_node=1), LOGGER)
    assert 6 * GIB < allocation.mem_bytes < 7 * GIB


def test_a_job_is_sized_with_the_settings_of_the_run_that_it_resumes(planted, tmp_path):
    train_model(planted, tmp_path / "run", model="plsa", topics=7, passes=3)
    assert " for 3 full passes" in describe_job(*make_arguments(planted, tmp_path / "run"))[-1]


def test_a_job_that_cannot_be_sized_gets_a_warning(tmp_path, caplog):
    os.mkfifo(tmp_path / "pipe")
    with caplog.at_level(logging.INFO):
        allocation = allocate_job(*make_arguments(tmp_path / "pipe", Path("run")), LOGGER)
    assert allocation.cpu_count == 64
    assert "memory was not checked" in caplog.text


def test_the_command_refuses_a_job_that_cannot_fit_and_its_remedy_works(planted, tmp_path):
    command = "slurm", planted, "-o", tmp_path / "run", "--topics", 100
    result = run_cli(*command, "--mem", "200M", ok=False)
    assert not result.stdout
    assert re.search(r"does not fit in memory on 1 node: .*raise --mem,", get_error_line(result))
    report = run_cli(*command, "--mem", "1G", "--dry-run").stdout
    for label in "Memory per node: ", "Fewest nodes: 1.", "Disk: about ", "Estimated time: ":
        assert label in report
    assert "#SBATCH" not in report


def test_a_refusal_names_the_fewest_nodes(planted, tmp_path, monkeypatch):
    set_table_size(monkeypatch, 40 * GIB)
    with pytest.raises(TopicmillError, match=r"use --nodes (\d+), or choose a --partition") as info:
        allocate_job(*make_arguments(planted, tmp_path), LOGGER)
    node_count = int(re.search(r"use --nodes (\d+)", str(info.value))[1])
    allocation = allocate_job(*make_arguments(planted, tmp_path, nodes=node_count), LOGGER)
    assert allocation.node_count == node_count
    with pytest.raises(TopicmillError, match="does not fit"):
        allocate_job(*make_arguments(planted, tmp_path, nodes=node_count - 1), LOGGER)
