"""Checks that a Slurm job fits in its allocation, and reports what it needs."""

import contextlib
import logging
import math
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.reader import get_input_paths
from topicmill.launch.cluster.costs import estimate_pass_cost
from topicmill.launch.cluster.layout import (
    InsufficientMemoryError,
    ResourcePlan,
    format_count,
    format_size,
)
from topicmill.launch.cluster.slurm import DEFAULT_CPUS_PER_NODE, Allocation, SlurmSettings
from topicmill.launch.job import ResolvedJob, open_packed_input, resolve_job
from topicmill.launch.request import TrainRequest
from topicmill.launch.resuming import merge_resumed_options
from topicmill.launch.settings import JobSettings, TrainSettings
from topicmill.launch.sizing.allocation import Allocator, Planner
from topicmill.launch.sizing.calibration import JobCost, calibrate_job
from topicmill.launch.sizing.nodes import find_node_type
from topicmill.launch.sizing.projection import JobSize, project_job
from topicmill.launch.sizing.raw_sample import sample_inputs
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.launch.storage.snapshots import RETAINED_SNAPSHOT_COUNT
from topicmill.ps.transport.local import LocalTransport

PACKING_THREADS, PACKING_MEMORY = 2, "1G"  # a login node is shared
STARTUP_SECONDS = 1  # of the interpreter and the compiled kernels
SPOOL_FACTOR = 2.5  # packing's temporary files, which include stop words, relative to the corpus


@dataclass(frozen=True)
class _SizedJob:
    job: ResolvedJob  # on the input, or on a sample of it
    size: JobSize  # on the whole input
    planner: Planner
    scale: float  # the size of the input relative to the corpus of `job`
    packing_seconds: float  # of CPU time for the whole input; 0 if it is packed already


def _inherit_run_options(request: TrainRequest) -> TrainRequest:
    """Return `request` with the settings of the run that the job would resume, if there is one."""
    if not (snapshot := request.run_directory.find_any_snapshot()):
        return request
    options = merge_resumed_options(request, snapshot.settings, None)
    defaults = TrainSettings.from_options({"model": options["model"]}).get_persistent_settings()
    options = {name: value for name, value in options.items() if value != defaults.get(name)}
    initial_model_path = request.run_directory.initial_model
    return replace(
        request,
        options=options | {"model": defaults["model"]},
        initial_model_path=initial_model_path if initial_model_path.exists() else None,
    )


@contextlib.contextmanager
def _open_job(request: TrainRequest, allocator: Allocator) -> Iterator[_SizedJob]:
    """Resolve the job in a temporary run directory, on a sample if the input is raw and large."""
    request = _inherit_run_options(request)
    is_raw, sample = open_packed_input(request, request.options)[0] is None, None
    if is_raw:
        input_settings = TrainSettings.from_options(request.options).input
        sample = sample_inputs(get_input_paths(request.inputs), input_settings)
    with TemporaryDirectory(prefix="topicmill-") as name:
        request = replace(
            request,
            inputs=sample or request.inputs,
            run_directory=RunDirectory(Path(name)),
            options=request.options | {"threads": PACKING_THREADS, "memory": PACKING_MEMORY},
        )
        start_time = time.process_time()
        with resolve_job(LocalTransport(), request) as job:
            scale = sample.scale if sample else 1
            packing_seconds = is_raw * scale * (time.process_time() - start_time)
            size = project_job(job.task, scale, job.settings.text.max_words)
            planner = Planner(replace(allocator, workload=size.workload), size.estimate_memory)
            yield _SizedJob(job, size, planner, scale, packing_seconds)


def _plan_job(sized: _SizedJob) -> tuple[Allocation, ResourcePlan]:
    """Return the allocation and the plan, or raise TopicmillError with the remedies."""
    planner, allocator = sized.planner, sized.planner.allocator
    try:
        plan = planner.plan_job(allocator.slurm.nodes)
    except InsufficientMemoryError as error:
        remedies = ["raise --memory" if error.is_rank_limit else "raise --mem", error.advice]
        if not error.is_rank_limit and allocator.node and not allocator.slurm.mem_bytes:
            remedies[0] = "choose a --partition with more memory"
        if node_count := planner.find_fewest_nodes(allows_streaming=True):
            remedies.insert(0, f"use --nodes {node_count}")
        if sized.scale > 1:
            remedies.append("pack the input to replace this estimate from a sample")
        cause = f"on {format_count(allocator.slurm.nodes, 'node')}: {error.violation}"
        raise TopicmillError(
            f"the job does not fit in memory {cause}; {', or '.join(remedies)}"
        ) from error
    return allocator.allocate(allocator.slurm.nodes, max(plan.host_bytes.values())), plan


def allocate_job(
    request: TrainRequest, slurm: SlurmSettings, settings: JobSettings, logger: logging.Logger
) -> Allocation:
    """Return what to request from Slurm. Raises TopicmillError if the job cannot fit in it."""
    allocator = Allocator(slurm, settings, find_node_type(slurm))
    with contextlib.ExitStack() as stack:
        try:
            sized = stack.enter_context(_open_job(request, allocator))
        except (
            TopicmillError
        ) as error:  # a sample may lack a label, or another job may write --from
            logger.info(f"Warning: the job's memory was not checked: {error}")
            allocation = allocator.allocate(slurm.nodes)
        else:
            allocation = _plan_job(sized)[0]
    logger.info(_describe_allocation(allocator, allocation))
    return allocation


def _describe_allocation(allocator: Allocator, allocation: Allocation) -> str:
    cpus, ranks = format_count(allocation.cpu_count, "CPU"), allocation.task_count
    text = f"Allocation: {format_count(allocation.node_count, 'node')} of {cpus}, each with"
    text += f" {format_count(ranks, 'rank')} and --mem {allocation.mem or 'site'}."
    if not (allocator.node or allocator.slurm.cpus_per_node or allocation.cpus_per_task):
        text += f" sinfo gave no node size, so give --cpus-per-node if {DEFAULT_CPUS_PER_NODE}"
        text += " is wrong."
    return text


def _describe_corpus(sized: _SizedJob) -> str:
    size = sized.size
    text = f"Corpus: {size.document_count:,} documents, {size.workload.token_count:,} tokens and"
    text += f" {size.word_count:,} words"
    return (
        text + f", estimated from {100 / sized.scale:.2g}% of the input" * (sized.scale > 1) + "."
    )


def _describe_fewest_nodes(planner: Planner) -> str:
    node_count = planner.allocator.slurm.nodes  # on which the job is known to fit
    fewest_count = min(planner.find_fewest_nodes(allows_streaming=True) or node_count, node_count)
    resident_count = planner.find_fewest_nodes(allows_streaming=False)
    if resident_count == fewest_count:
        return f"Fewest nodes: {fewest_count}."
    count = resident_count or f"over {planner.max_node_count:,}"
    return f"Fewest nodes: {fewest_count}, or {count} to keep all data in memory."


def _describe_disk_space(sized: _SizedJob, plan: ResourcePlan, cost: JobCost, run: Path) -> str:
    """A snapshot is complete before the oldest one is removed, and each restart has its own."""
    # The calibration ends before the last snapshots, which may hold what the model averages.
    snapshot_bytes = cost.document_state_bytes + max(cost.row_state_bytes, cost.model_bytes)
    settings = sized.job.settings
    corpus_bytes = (
        bool(sized.packing_seconds) * sized.scale * sized.job.task.corpus.path.stat().st_size
    )
    sizes = {
        "corpus": corpus_bytes,
        "snapshots": (RETAINED_SNAPSHOT_COUNT * settings.run.restarts + 1) * snapshot_bytes,
        "model": (settings.run.restarts + 1) * cost.model_bytes,  # with the preview
        "scratch": plan.block_file_bytes + plan.row_file_bytes,
    }
    total = sum(sizes.values()) - sizes["scratch"] * bool(settings.job.scratch)
    total = max(total, (1 + SPOOL_FACTOR) * corpus_bytes)
    existing = next(path for path in (run.absolute(), *run.absolute().parents) if path.exists())
    free_bytes = shutil.disk_usage(existing).free
    items = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())
    text = (
        f"Disk: about {format_size(total)} in {run} ({items}); {format_size(free_bytes)} is free."
    )
    return f"{text} Warning: that is not enough." if total > free_bytes else text


def _format_duration(seconds: float) -> str:
    for unit, size in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2g} s"


def _describe_time(sized: _SizedJob, plan: ResourcePlan, cost: JobCost) -> str:
    settings, slurm = sized.job.settings, sized.planner.allocator.slurm
    compute_seconds = cost.training_seconds / cost.pass_count
    workload = replace(sized.size.workload, compute_seconds=compute_seconds)
    pass_cost = estimate_pass_cost(plan.ranks, plan.layout, workload, plan.partition.block_count)
    cpu_count = compute_seconds / pass_cost.workers
    seconds = cost.pass_count * pass_cost.seconds + cost.setup_seconds / cpu_count
    seconds = settings.run.restarts * seconds + sized.packing_seconds / cpu_count + STARTUP_SECONDS
    text = f"Estimated time: {_format_duration(seconds)}, for"
    text += f" {settings.run.restarts * cost.pass_count:,.0f} full passes"
    text += f" of {_format_duration(pass_cost.seconds)}"
    if (allocation_count := math.ceil(seconds / slurm.training_seconds)) > 1:
        text += f", in {allocation_count:,} allocations of --time {slurm.time}"
    text += ". It extrapolates a short run on this machine, and assumes linear scaling on a node."
    if settings.model.passes is None:
        text += " A run that stops at convergence may need fewer or more passes."
    if pass_cost.seconds > slurm.training_seconds:
        text += " Warning: a pass is longer than --time allows."
    return text


def describe_job(request: TrainRequest, slurm: SlurmSettings, settings: JobSettings) -> list[str]:
    """Return the lines of the --dry-run report. Raises TopicmillError if the job cannot fit."""
    with _open_job(request, Allocator(slurm, settings, find_node_type(slurm))) as sized:
        allocation, plan = _plan_job(sized)
        report = [
            _describe_corpus(sized),
            _describe_allocation(sized.planner.allocator, allocation),
            plan.describe(),
            f"Memory per node: up to {format_size(max(plan.host_bytes.values()))}.",
            _describe_fewest_nodes(sized.planner),
        ]
        try:
            cost = calibrate_job(sized.job, sized.size.workload)
        except TopicmillError as error:
            return [*report, f"Disk space and time: unknown, as the calibration failed: {error}"]
        disk_space = _describe_disk_space(sized, plan, cost, request.run_directory.path)
        return [*report, disk_space, _describe_time(sized, plan, cost)]
