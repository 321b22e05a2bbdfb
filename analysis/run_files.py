"""The files that belong to a model: those that it depends on, and those derived from it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from topicmill.analysis.report.run_history import METRICS_NAME, TIMINGS_NAME
from topicmill.common.errors import TopicmillError
from topicmill.models.model_file import CORPUS_NAME, MODEL_NAME, SETTINGS_NAME

INDEX_NAME, REPORT_NAME = "index.h5", "report.html"
PREVIEW_NAME, PREVIEW_REPORT_NAME = "preview.h5", "preview.html"  # of an unfinished run
RESTARTS_NAME, REPLACEMENT_NAME = "restarts", ".replacement"
SNAPSHOTS_NAME, LEVELS_NAME, INITIAL_MODEL_NAME = "snapshots", "levels", "from.h5"
_RUN_ENTRY_NAMES = (
    CORPUS_NAME, SETTINGS_NAME, METRICS_NAME, TIMINGS_NAME, SNAPSHOTS_NAME, LEVELS_NAME,
    INITIAL_MODEL_NAME,
)  # fmt: skip


class ModelLocation(NamedTuple):
    """The directories that a model file belongs to. For a finished run, they are all the same."""

    output: Path  # as the user named it
    run: Path  # has the settings and timings; under --overwrite, a subdirectory of `output`
    stage: Path  # has the metrics; the directory of a level or restart, or else `run`
    is_final: bool  # whether the file is a result, as opposed to an intermediate model

    @classmethod
    def from_path(cls, model_path: Path) -> "ModelLocation":
        is_preview = model_path.parts[-2:] == (SNAPSHOTS_NAME, PREVIEW_NAME)
        run = stage = model_path.parent.parent if is_preview else model_path.parent
        while _is_stage(run):
            run = run.parent.parent
        output = run.parent if run.name == REPLACEMENT_NAME else run
        is_finished = run == output and (stage == run or (run / MODEL_NAME).exists())
        return cls(output, run, stage, is_finished and not is_preview)

    def describe_progress(self, passes: float) -> str:
        return f"pass {describe_stage(passes, *get_stage_numbers(self.run, self.stage))}"


def _is_stage(directory: Path) -> bool:
    """A user's directory may also have a path such as restarts/1, but is not inside a run."""
    parent = directory.parent.parent
    is_nested = directory.parent.name in (RESTARTS_NAME, LEVELS_NAME) and directory.name.isdecimal()
    return is_nested and ((parent / SETTINGS_NAME).exists() or _is_stage(parent))


def get_stage_numbers(run: Path, stage: Path) -> tuple[int | None, int | None]:
    """Return the level and the restart that are trained in the directory `stage` of `run`."""
    parts = stage.relative_to(run).parts
    numbers = dict(zip(parts[::2], map(int, parts[1::2]), strict=True))
    upper_level_count = len(list(run.glob(f"{LEVELS_NAME}/[0-9]*/")))
    last_level = upper_level_count + 1 if upper_level_count else None
    return numbers.get(LEVELS_NAME, last_level), numbers.get(RESTARTS_NAME)


def describe_stage(passes: float, level: int | None, restart: int | None) -> str:
    """Return a text such as "12 of start 2 of level 1"."""
    start_text, level_text = (
        f" of start {restart}" * bool(restart),
        f" of level {level}" * bool(level),
    )
    return f"{round(passes, 3)}{start_text}{level_text}"


def list_setting_files(values: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the paths among the values of the settings that name an input file."""
    for name in "config", "vocabulary", "stop_words":
        items = value if isinstance(value := values.get(name), list) else [value]
        for item in filter(None, items):
            yield from map(Path, filter(None, {item, *item.split(",")}))


def list_model_inputs(model_path: Path) -> Iterator[Path]:
    """Yield the model file, the other entries of its run directory, and its training inputs."""
    from topicmill.corpus.packed.corpus import PackedCorpus  # imports numba, unlike `status`

    yield model_path
    if model_path.name == MODEL_NAME:
        yield from map(model_path.with_name, _RUN_ENTRY_NAMES)
    with suppress(TopicmillError):
        corpus = PackedCorpus(model_path.with_name(CORPUS_NAME))
        yield from map(Path, corpus.sources)
        yield from list_setting_files(corpus.settings)


def is_report(path: Path) -> bool:
    """Return whether `path` is a page that `report` wrote."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(4096)
        return head.startswith(b"<!doctype html>") and " · topicmill</title>".encode() in head
    return False
