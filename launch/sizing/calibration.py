"""Measures the cost of a job by training briefly on growing samples of its corpus."""

import copy
import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.common.thread_pool import ThreadPool
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.packed.subset import write_subset
from topicmill.launch.cluster.costs import Workload
from topicmill.launch.cluster.layout import estimate_workload, format_size
from topicmill.launch.job import ResolvedJob
from topicmill.launch.storage.snapshots import find_latest_snapshot, save_snapshot
from topicmill.ps.client import Client
from topicmill.ps.transport.base import Layout
from topicmill.ps.transport.local import LocalTransport
from topicmill.workers.base import PreparedJob, Stage, StepReport, TrainingPlan, WorkPartition
from topicmill.workers.registry import get_family
from topicmill.workers.spill_store import open_spill_store

GROWTH_FACTOR = 4
SAMPLE_TOKEN_COUNTS = [2200 * GROWTH_FACTOR**power for power in range(6)]
MAX_SAMPLE_RANGES = 32
STEP_COUNT = 4  # on each sample
MAX_SAMPLE_SECONDS = 8  # of CPU time, as predicted from the previous sample
MAX_SAMPLE_BYTES = 512 << 20


@dataclass
class JobCost:
    """The costs of one restart, summed over its stages. Times are CPU times."""

    pass_count: float = 0  # the whole run's work, in passes over all tokens
    training_seconds: float = 0
    setup_seconds: float = 0  # loading the documents, and saving the results
    document_state_bytes: float = 0  # of a snapshot
    row_state_bytes: float = 0  # of a snapshot
    model_bytes: float = 0


class _Measurement(NamedTuple):
    workload: Workload
    cost: JobCost


def _write_sample(corpus: PackedCorpus, token_count: int, path: Path) -> PackedCorpus:
    """Write evenly spaced ranges of documents with about `token_count` tokens, and open them."""
    if token_count >= corpus.n_tokens:
        return corpus
    document_count = token_count * corpus.n_documents // corpus.n_tokens
    range_count = min(max(document_count, 1), MAX_SAMPLE_RANGES)
    split_count = range_count * corpus.n_tokens // token_count
    selection = slice(None, None, round(split_count / range_count))
    ranges = corpus.split_into_ranges(split_count, selection)
    starts = {min(span.start, corpus.n_documents - 1): span.stop for span in ranges}
    view = copy.copy(corpus)
    vars(view)["split_into_batch_ranges"] = lambda: [
        range(start, max(stop, start + 1)) for start, stop in starts.items()
    ]
    write_subset(view, np.broadcast_to(True, corpus.n_documents), path)
    return PackedCorpus(path)


def _run_stage(
    job: ResolvedJob, plan: TrainingPlan, corpus: PackedCorpus, directory: Path, cost: JobCost
) -> None:
    """Run the first steps of `plan`, write its model to `directory`, and add to `cost`."""

    def run_worker(client: Client) -> None:
        start_time = time.process_time()
        scratch_directory = directory if plan.is_streaming else None
        with open_spill_store(scratch_directory, client.meter) as store, ThreadPool(1) as pool:
            worker = plan.create_worker(client, pool, store)
            times, reports = list[float](), list[StepReport]()
            while len(reports) < STEP_COUNT and not worker.is_finished:
                step_start_time = time.process_time()
                reports.append(worker.run_step())
                times.append(time.process_time() - step_start_time)
            save_snapshot(directory, worker, client, pool, job.metadata)
            snapshot = find_latest_snapshot(directory)
            assert snapshot
            results = {"passes": worker.passes, "log_likelihood": 0.0}
            worker.write_model(directory / "model.h5", snapshot, job.metadata | results)
        cost.setup_seconds += time.process_time() - start_time - sum(times)
        token_counts = np.array([report.tokens for report in reports])
        pass_count = token_counts.sum() / corpus.n_tokens / reports[-1].fraction_done
        pass_count = min(pass_count, job.settings.model.passes or pass_count)
        cost.pass_count += pass_count
        # The median ignores the compilation of a kernel that only one step uses.
        cost.training_seconds += pass_count * corpus.n_tokens * np.median(times / token_counts)
        cost.model_bytes += (directory / "model.h5").stat().st_size
        for name in snapshot.state_names:
            sizes = [
                (len(chunk.keys), chunk.starts.nbytes + sum(field.nbytes for field in chunk.fields))
                for chunk in snapshot.iterate_chunks(name)
            ]
            key_count, byte_count = np.reshape(sizes, (-1, 2)).sum(axis=0)
            if key_count == corpus.n_documents:
                cost.document_state_bytes += byte_count
            else:
                cost.row_state_bytes += byte_count

    directory.mkdir()
    LocalTransport().run_workers(plan.get_table_specs(), Layout((0,), 1, (0,)), run_worker)


def _does_fit(prepared_job: PreparedJob, partition: WorkPartition) -> bool:
    estimate = prepared_job.estimate_memory(partition)
    return estimate.table_bytes + estimate.worker_bytes + estimate.thread_bytes <= MAX_SAMPLE_BYTES


def _measure_sample(job: ResolvedJob, sample: PackedCorpus, directory: Path) -> _Measurement | None:
    """Train on `sample`, unless that needs too much memory. An initial model is left out."""
    family = get_family(job.task.model_name)
    task = replace(job.task, corpus=sample, initial_model=None)
    task = replace(task, corpus=family.create_corpus_view(task).corpus)
    prepared_job, partition = family.prepare_job(task), WorkPartition(1, 1, 1, 1, directory)
    if not _does_fit(prepared_job, partition):
        return None
    cost, model_path = JobCost(), None
    for number in range(1, prepared_job.stage_count + 1):
        plan = prepared_job.create_plan(partition, Stage(number, model_path), task.seed, None)
        _run_stage(job, plan, sample, directory / str(number), cost)
        model_path = directory / str(number) / "model.h5"
    return _Measurement(estimate_workload(task.corpus, prepared_job.estimate_memory), cost)


def _extrapolate(small: _Measurement, large: _Measurement, workload: Workload) -> JobCost:
    """Scale the costs of `large` to `workload`. A time is linear in the tokens and table bytes."""
    token_scale, small_token_scale = (
        size.token_count / large.workload.token_count for size in (workload, small.workload)
    )
    table_scale, small_table_scale = (
        (size.table_bytes + 1) / (large.workload.table_bytes + 1)
        for size in (workload, small.workload)
    )

    def scale_seconds(small_seconds: float, seconds: float) -> float:
        token_share = 1.0
        if small_table_scale > small_token_scale and seconds > 0:
            token_share = small_table_scale - small_seconds / seconds
            token_share /= small_table_scale - small_token_scale
        token_share = min(max(token_share, 0.2), 1)  # two noisy timings can give any value
        return seconds * (token_share * token_scale + (1 - token_share) * table_scale)

    cost = large.cost
    small_training_seconds = small.cost.training_seconds * cost.pass_count / small.cost.pass_count
    return JobCost(
        cost.pass_count,
        scale_seconds(small_training_seconds, cost.training_seconds),
        scale_seconds(small.cost.setup_seconds, cost.setup_seconds),
        token_scale * cost.document_state_bytes,
        table_scale * cost.row_state_bytes,
        table_scale * cost.model_bytes,
    )


def calibrate_job(job: ResolvedJob, workload: Workload) -> JobCost:
    """Return the cost of `job` on a corpus of the size `workload`, from samples of its own corpus.

    Raises TopicmillError if no sample can be trained on.
    """
    measurements = list[_Measurement]()
    error = TopicmillError(f"the smallest sample needs over {format_size(MAX_SAMPLE_BYTES)}")
    for token_count in SAMPLE_TOKEN_COUNTS:
        with TemporaryDirectory(prefix="topicmill-") as name:
            sample = _write_sample(job.task.corpus, token_count, Path(name, "corpus.h5"))
            try:
                if not (measurement := _measure_sample(job, sample, Path(name))):
                    break
            except TopicmillError as sample_error:  # it may lack a label or a word that is named
                error = sample_error
                continue
        measurements.append(measurement)
        pass_seconds = measurement.cost.training_seconds / measurement.cost.pass_count
        is_too_slow = GROWTH_FACTOR * STEP_COUNT * pass_seconds > MAX_SAMPLE_SECONDS
        if sample is job.task.corpus or (is_too_slow and len(measurements) > 1):
            break
    if not measurements:
        raise error
    return _extrapolate(measurements[-2:][0], measurements[-1], workload)
