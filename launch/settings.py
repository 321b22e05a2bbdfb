"""The settings of a run: the groups that all models share, and their validation."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic.fields import FieldInfo

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import (
    DynamicChoices,
    Options,
    SettingRule,
    Settings,
    build_settings,
    format_flag,
)
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.models.settings import ModelSettings
from topicmill.workers.registry import (
    DEFAULT_MODEL_NAME,
    add_inferred_model,
    get_family,
    list_families,
    list_model_names,
)

if TYPE_CHECKING:
    from topicmill.corpus.packed.corpus import PackedCorpus
    from topicmill.models.initial_model import InitialModel
    from topicmill.workers.base import SnapshotReader, TrainingTask

MAX_SECONDS, MAX_MEMORY_BYTES, MAX_RESTARTS = 10**9, 1024**5, 10_000


def _describe_models() -> str:
    return " ".join(family.description for family in list_families())


class RunSettings(Settings):
    """The run"""

    model: Annotated[str, DynamicChoices(list_model_names, _describe_models)] = DEFAULT_MODEL_NAME
    seed: int = Field(
        0, ge=0, le=2**128 - 1, description="The same seed and layout give the same model."
    )
    restarts: int = Field(
        1,
        ge=1,
        le=MAX_RESTARTS,
        description="Train from this many seeds and keep the model with the highest likelihood.",
    )
    schedule: Annotated[
        Literal["rotate", "async", "sync"], SettingRule.OPT_IN, SettingRule.RESUMABLE
    ] = Field(
        "rotate",
        description="How workers share the model: by rotation, with no barrier, or with one"
        " merge at the end of each pass.",
    )
    staleness: Annotated[int | None, SettingRule.OPT_IN, SettingRule.RESUMABLE] = Field(
        None,
        ge=0,
        le=100,
        description="Passes by which a worker may lead the slowest, under `async`. By default 1.",
    )

    @field_validator("model")
    @classmethod
    def _check_model_name(cls, name: str) -> str:
        if name not in list_model_names():
            raise ValueError(f"should be one of {', '.join(list_model_names())}")
        return name

    @model_validator(mode="after")
    def _check_staleness(self) -> Self:
        if self.staleness is not None and self.schedule != "async":
            raise ValueError("--staleness needs --schedule async")
        return self


class JobSettings(Settings):
    """Resources (may change on --resume)"""

    threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Threads of each worker rank. By default the workers divide the CPUs.",
    )
    servers: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="Server ranks. By default as many as keep the workers busy, or more if memory"
        " requires it.",
    )
    memory: str | None = Field(
        None,
        description="The memory limit of each rank, such as 2G or 500M; what does not fit is"
        " streamed from disk. By default the limit of the host.",
    )
    scratch: str | None = Field(
        None,
        description="A directory for streamed data, ideally on a local disk. By default the run"
        " directory.",
    )
    snapshot_every: float = Field(
        300, ge=0, le=MAX_SECONDS, description="Seconds between snapshots."
    )
    timeout: float = Field(
        60,
        ge=2,
        le=MAX_SECONDS,
        description="End the job if a rank does not answer, or all worker threads are blocked, for"
        " this many seconds.",
    )
    trace: bool = Field(False, description="Write trace.json, a timeline that Perfetto opens.")

    @field_validator("memory")
    @classmethod
    def _check_size(cls, text: str | None) -> str | None:
        if text is not None:
            parse_bytes(text)
        return text

    @property
    def memory_bytes(self) -> int | None:
        return parse_bytes(self.memory) if self.memory else None


def parse_bytes(size: str) -> int:
    """Units are powers of 1,024, as in Slurm."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmgt])i?b?", size.strip().lower())
    if not match:
        raise ValueError("should be a size with a unit, such as 2G or 500M")
    if (byte_count := float(match[1]) * 1024 ** " kmgt".index(match[2])) > MAX_MEMORY_BYTES:
        raise ValueError(f"should be at most {MAX_MEMORY_BYTES >> 40}T")
    return int(byte_count)


def _parse_seconds(duration: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(s|sec|m|min|h)", duration.lower())):
        raise ValueError("should be a time with a unit, such as 90s, 5m or 2h")
    if (seconds := float(match[1]) * 60 ** "smh".index(match[2][0])) > MAX_SECONDS:
        raise ValueError(f"should be at most {MAX_SECONDS:,} seconds")
    return seconds


class TuneSettings(Settings):
    """`tune`"""

    objective: (
        Literal["perplexity", "coherence", "accuracy", "precision", "recall", "f1"] | None
    ) = Field(
        None,
        description="The metric to optimize. By default perplexity, or accuracy for labels.",
    )
    budget: str = Field(
        "5m",
        description="The time limit of all trials, including those before a --resume, such as 90s"
        " or 2h.",
    )
    held_out: str | None = Field(
        None, description="The documents to evaluate on. By default a random fifth of the input."
    )

    judgements: str | None = Field(
        None,
        description="Relevance judgements for the held-out documents as queries. By default,"
        " documents with a common label are relevant.",
    )

    @field_validator("budget")
    @classmethod
    def _check_duration(cls, text: str) -> str:
        _parse_seconds(text)
        return text

    @property
    def seconds(self) -> float:
        return _parse_seconds(self.budget)


CORPUS_SETTINGS = {*InputSettings.model_fields, *TextSettings.model_fields}
PATH_SETTINGS = "stop_words", "vocabulary"  # corpus settings that may name a file
WEIGHT_SETTINGS = {"modality", "type_weight"}  # corpus settings that do not affect packing
DEFAULT_STALENESS = 1


def list_setting_groups() -> tuple[type[Settings], ...]:
    """Return the classes that declare training settings, with those of every family."""
    lineages = (reversed(family.settings_class.__mro__) for family in list_families())
    classes = dict.fromkeys(group for lineage in lineages for group in lineage)
    family_groups = (group for group in classes if issubclass(group, ModelSettings))
    return RunSettings, *family_groups, InputSettings, TextSettings, JobSettings


def get_setting_fields() -> dict[str, FieldInfo]:
    groups = list_setting_groups()
    return {name: field for group in groups for name, field in group.model_fields.items()}


def find_settings(rule: SettingRule) -> set[str]:
    """Return the names of the settings that are declared with `rule`."""
    return {name for name, field in get_setting_fields().items() if rule in field.metadata}


def list_unsupported_settings(model_name: str) -> set[str]:
    names = find_settings(SettingRule.OPT_IN)
    for family in list_families():
        names |= family.settings_class.model_fields.keys()
    return names - get_family(model_name).list_supported_settings(model_name)


def resolve_model_name(options: Options) -> str:
    """Return the validated `model` of `options`, or the default."""
    return build_settings(RunSettings, {"model": options.get("model", DEFAULT_MODEL_NAME)}).model


def add_input_defaults(options: Options) -> Options:
    """Return `options` with their model's defaults for the input and text settings."""
    model_name = resolve_model_name(options)
    defaults = get_family(model_name).get_input_defaults(model_name)
    return options | {name: value for name, value in defaults.items() if options.get(name) is None}


@dataclass(frozen=True)
class TrainSettings:
    """All the validated settings of a run."""

    run: RunSettings
    model: ModelSettings
    input: InputSettings
    text: TextSettings
    job: JobSettings

    @classmethod
    def from_options(cls, options: Options) -> Self:
        options = add_input_defaults(add_inferred_model(options))
        run = build_settings(RunSettings, options)
        family, fields = get_family(run.model), get_setting_fields()
        unsupported = list_unsupported_settings(run.model)
        for name in sorted(unsupported & options.keys()):
            if options[name] != fields[name].default:
                raise TopicmillError(f"{format_flag(name)} does not apply to --model {run.model}")
        if options.get("phrases") == "modality" and "modality" in unsupported:
            raise TopicmillError(f"--model {run.model} has no modalities; give --phrases tokens")
        family.check_options(run.model, options)
        return cls(
            run,
            build_settings(family.settings_class, options),
            build_settings(InputSettings, options),
            build_settings(TextSettings, options),
            build_settings(JobSettings, options),
        )

    def get_persistent_settings(self) -> Options:
        """Return the settings that determine the model, which a resumed run inherits."""
        groups = self.run, self.model, self.input, self.text
        return {name: value for group in groups for name, value in group}

    def create_task(
        self,
        corpus: "PackedCorpus",
        input_name: str,
        initial_model: "InitialModel | None" = None,
        snapshot: "SnapshotReader | None" = None,
    ) -> "TrainingTask":
        """Return the task that the model's family gets for these settings."""
        from topicmill.ps.schedules import Schedule  # slow to import
        from topicmill.workers.base import TrainingTask

        run = self.run
        default_staleness = DEFAULT_STALENESS if run.schedule == "async" else 0
        staleness = default_staleness if run.staleness is None else run.staleness
        return TrainingTask(
            run.model, self.model, corpus, input_name, self.input, run.seed,
            Schedule(run.schedule, staleness), initial_model, snapshot,
        )  # fmt: skip
