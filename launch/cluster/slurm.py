"""`topicmill slurm`: a batch script that saves before the time limit, requeues and resumes."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from topicmill.common.settings import Options, Settings, format_flag
from topicmill.launch.settings import get_setting_fields, parse_bytes

EXAMPLE_SCRIPT_PATH = Path(__file__).with_name("example.sbatch")
_TEMPLATE_MARKER = "# The remainder of this script is the same for every job."
_NAME_PATTERN = r"^[\w.,:+@-]+$"
DEFAULT_CPUS_PER_NODE = 8  # if the size of a node is unknown
MEGABYTES_PER_CPU = 1800  # allocatable on nodes with 2 GiB per core
MAX_TIME_DAYS = 365


class SlurmSettings(Settings):
    """Slurm (`topicmill slurm` only)"""

    nodes: int = Field(1, ge=1, le=65535, description="Number of nodes to request.")
    cpus_per_node: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="CPUs to request per node, which a few ranks share. By default all that sinfo"
        f" reports, or fewer for a small corpus, or {DEFAULT_CPUS_PER_NODE} without sinfo.",
    )
    ntasks_per_node: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="Ranks per node, each with CPUs of its own, instead of --cpus-per-node. By"
        f" default up to {DEFAULT_CPUS_PER_NODE} if --cpus-per-task is given.",
    )
    cpus_per_task: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="CPUs and threads per rank. By default 1 if --ntasks-per-node is given.",
    )
    mem: str | None = Field(
        None,
        description="Memory to request per node, such as 64G; 0 for all of it, or `site` for"
        f" the site's default. By default enough for --memory, or {MEGABYTES_PER_CPU}M per CPU"
        " and more if the job needs it.",
    )
    time: str = Field(
        "4:00:00", description="The time limit of each allocation, in Slurm's notation."
    )
    grace: int = Field(
        300, ge=10, le=65535, description="Seconds before the limit at which to save and stop."
    )
    max_requeues: int = Field(
        10, ge=0, le=1000, description="Maximum requeues after node failures and preemption."
    )
    partition: str | None = Field(
        None, pattern=_NAME_PATTERN, description="The partition to run in."
    )
    account: str | None = Field(None, pattern=_NAME_PATTERN, description="The account to charge.")
    mpi: Literal["pmi2", "pmix", "cray_shasta"] | None = Field(
        None, description="srun's plugin. By default pmix for Open MPI, and otherwise pmi2."
    )

    @field_validator("time")
    @classmethod
    def _validate_time(cls, text: str) -> str:
        if _parse_time_limit(text) > MAX_TIME_DAYS * 86400:
            raise ValueError(f"should be at most {MAX_TIME_DAYS} days")
        return text

    @field_validator("mem")
    @classmethod
    def _validate_mem(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"[0-9]{1,7}[KMGTkmgt]|0|site", text):
            raise ValueError("should be at most 7 digits and a unit, such as 64G, or 0, or site")
        _parse_mem(text)
        return text

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.cpus_per_node and (self.ntasks_per_node or self.cpus_per_task):
            raise ValueError("--cpus-per-node excludes --ntasks-per-node and --cpus-per-task")
        if self.training_seconds < 120:
            raise ValueError(
                f"--time {self.time} leaves no time to train before --grace {self.grace}"
            )
        return self

    @property
    def mem_bytes(self) -> int:
        return _parse_mem(self.mem)

    @property
    def training_seconds(self) -> int:
        """The time in one allocation before the ranks are asked to stop."""
        return _parse_time_limit(self.time) - self.grace


@dataclass(frozen=True)
class Allocation:
    """What a script requests. All counts but the first are per node."""

    node_count: int
    task_count: int
    cpu_count: int
    cpus_per_task: int | None  # None if the tasks share all the CPUs
    mem: str | None = None  # the value of sbatch's --mem; None for the site's default

    @property
    def mem_bytes(self) -> int:
        return _parse_mem(self.mem)


def _parse_mem(text: str | None) -> int:
    """Return the bytes of a value of --mem, or 0 if it does not state a size."""
    return 0 if text in (None, "0", "site") else parse_bytes(str(text))


def _parse_time_limit(limit: str) -> int:
    """Convert a time limit in Slurm's notation to seconds."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit, re.ASCII):
        raise ValueError("should be minutes, hours:minutes:seconds or days-hours")
    days, _, time_of_day = limit.rpartition("-")
    numbers = [int(number) for number in time_of_day.split(":")]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(numbers, units, strict=False))


def _format_flags(values: Options) -> list[str]:
    flags = []
    for name, value in values.items():
        if not isinstance(value, bool):
            items = value if isinstance(value, list) else [value]
            flags += [f"{format_flag(name)}={item}" for item in items]
        elif value != get_setting_fields()[name].default:
            flags.append(format_flag(name if value else f"no_{name}"))
    return flags


def _quote_argument(argument: str | Path) -> str:
    """Quote `argument` for bash on one line: sbatch reads #PBS directives even inside quotes."""
    if str(argument).isprintable():
        return shlex.quote(str(argument))
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(argument)) + "'"


def generate_batch_script(
    inputs: list[Path],
    run_path: Path,
    train_options: Options,
    slurm: SlurmSettings,
    allocation: Allocation,
    mpi_library: str,
) -> str:
    """Return an sbatch script for `train`. `mpi_library` is the MPI library's version string."""
    is_shared = allocation.cpus_per_task is None
    cpu_option = "--cpu-bind=none" if is_shared else '--cpus-per-task="$SLURM_CPUS_PER_TASK"'
    directives = {
        "job-name": "topicmill",
        "nodes": allocation.node_count,
        "ntasks-per-node": allocation.task_count,
        "cpus-per-task": allocation.cpus_per_task,
        "mincpus": is_shared and allocation.cpu_count,
        "mem": allocation.mem,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "signal": f"B:USR1@{slurm.grace}",
        "open-mode": "append",
    }
    command = [sys.executable, "-P", "-m", "topicmill", "train", "--resume"]
    command += _format_flags(train_options)
    arguments = [*map(_quote_argument, command), '--output="$run"', "--"]
    arguments += map(_quote_argument, inputs)
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{name}={value}" for name, value in directives.items() if value),
        "#SBATCH --requeue",
        "",
        f"cd {_quote_argument(Path.cwd())} || exit",
        f"run={_quote_argument(run_path)}",
        f"grace={slurm.grace}",
        f"max_requeues={slurm.max_requeues}",
        f"mpi={slurm.mpi or ('pmix' if 'Open MPI' in mpi_library else 'pmi2')}",
        f"cpu_option={cpu_option}",
        *["unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK # inherited from another job"] * is_shared,
        f"train=({' '.join(arguments)})",
        "",
    ]
    example = EXAMPLE_SCRIPT_PATH.read_text()
    return "\n".join([*lines, example[example.index(_TEMPLATE_MARKER) :]])
