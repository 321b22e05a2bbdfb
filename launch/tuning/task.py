"""The settings and inputs of a tuning directory's trials, which `--resume` must preserve."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from topicmill.common.errors import CorruptFileError, TopicmillError
from topicmill.common.files import write_atomically
from topicmill.common.settings import Options, format_flag
from topicmill.launch.input_identity import are_sources_unchanged, compute_digest
from topicmill.launch.settings import JobSettings, TuneSettings, get_setting_fields

TASK_NAME = ".tuning.json"
_EVALUATION_FILES = "held_out", "judgements"


def _compute_digests(settings: TuneSettings) -> dict[str, str]:
    paths = {name: getattr(settings, name) for name in _EVALUATION_FILES}
    return {name: compute_digest(Path(path)) for name, path in paths.items() if path}


@dataclass(frozen=True)
class TuneTask:
    options: Options  # the training settings that are fixed
    settings: TuneSettings
    digests: dict[str, str]  # of the held-out documents and the judgements
    corpus: str | None = None  # the fingerprint of the input
    sources: dict[str, list[Any]] = field(default_factory=dict)  # as in `PackedCorpus`
    detected_formats: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)  # as typed; only in files without `corpus`

    @classmethod
    def create(cls, options: Options, settings: TuneSettings) -> Self:
        paths = {name: getattr(settings, name) for name in _EVALUATION_FILES}
        absolute = {name: str(Path(path).absolute()) for name, path in paths.items() if path}
        return cls(options, settings.model_copy(update=absolute), _compute_digests(settings))

    @classmethod
    def read(cls, directory: Path) -> Self:
        try:
            stored = json.loads((directory / TASK_NAME).read_text())
            files = dict(zip(_EVALUATION_FILES, stored["held_out"], strict=True))
            fields = get_setting_fields()
            scalars = {name: stored[name] for name in ("objective", "budget") if name in stored}
            options = {name: value for name, value in stored.items() if name in fields}
            identity = stored.get("identity") or {"digests": {}, "inputs": stored["inputs"]}
            return cls(options, TuneSettings.from_values(scalars | files), **identity)
        except OSError as error:
            raise TopicmillError(f"{directory / TASK_NAME}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptFileError(f"{directory / TASK_NAME}: damaged: {error}") from error

    def write(self, directory: Path) -> None:
        settings = self.settings
        identity = {k: v for k, v in vars(self).items() if k not in ("options", "settings")}
        stored = self._get_persistent_options() | {
            "budget": settings.budget,
            "held_out": [getattr(settings, name) for name in _EVALUATION_FILES],
            "identity": identity,
        }
        with write_atomically(directory / TASK_NAME) as temporary:
            temporary.write_text(json.dumps(stored))

    def _get_persistent_options(self) -> Options:
        options = {k: v for k, v in self.options.items() if k not in JobSettings.model_fields}
        return options | {"objective": self.settings.objective}

    def merge_settings(self, given: TuneSettings) -> TuneSettings:
        """Return the stored settings, overridden by those that the user set in `given`."""
        return self.settings.model_copy(update=given.model_dump(exclude_unset=True))

    def check_same(self, other: "TuneTask", directory: Path) -> None:
        """Raise unless trials of `other` are comparable with these. Resources may differ."""
        stored = self._get_persistent_options()
        for name, value in other._get_persistent_options().items():
            if value != stored.get(name):
                raise TopicmillError(
                    f"{directory}: cannot resume with other settings: {format_flag(name)}"
                    f" {value} was {stored.get(name, 'not given')}"
                )
        for name in _EVALUATION_FILES:
            digest = other.digests.get(name)
            if digest and (
                not getattr(self.settings, name) or digest != self.digests.get(name, digest)
            ):
                raise TopicmillError(
                    f"{directory}: cannot resume with {format_flag(name)}"
                    f" {getattr(other.settings, name)}: the trials were scored on other data;"
                    " give --overwrite to start again"
                )

    def check_digests(self) -> None:
        """Raise if the held-out documents or the judgements have changed since the first trial."""
        for name, digest in _compute_digests(self.settings).items():
            if digest != self.digests[name]:
                raise TopicmillError(f"{getattr(self.settings, name)}: changed during tuning")

    def has_same_inputs(self, paths: list[Path]) -> bool:
        """Return whether `paths` are its inputs, judging by file metadata only."""
        if self.corpus is None:
            return self.inputs == list(map(str, paths))
        return are_sources_unchanged(self.sources, paths)
