"""Loading the most recent model of a run that has not finished, while its job may be running."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from topicmill.analysis.run_files import ModelLocation
from topicmill.common.errors import TopicmillError
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.launch.storage.status import read_status
from topicmill.models.loading import TrainedModel, load_model, require_topic_model

if TYPE_CHECKING:
    from topicmill.models.base import TopicModel


def _find_latest_model(output: RunDirectory) -> tuple[Path, int] | None:
    """Return the path and inode of the last preview, or of the last finished restart or level."""
    for stage in reversed(output.get_latest_run().list_stages()):
        for path in stage.preview, stage.model:
            try:
                return path, path.stat().st_ino
            except FileNotFoundError:
                continue
    return None


def _explain_missing_model(path: Path) -> str:
    status = read_status(path)
    if status.state == "training":
        return f"has no snapshot to show yet; the next is {status.describe_next_snapshot()}"
    if status.state == "packing":
        return "has no snapshot to show yet, because training has not started"
    return "training has not finished, and left no model to show; continue it with --resume"


def load_latest_model(path: Path, prefers_snapshot: bool) -> TrainedModel:
    """Load a model file or a run's finished model. An unfinished run gives its latest snapshot's.

    If `prefers_snapshot`, so does a finished run that a job is extending or replacing.
    """
    output = RunDirectory(path)
    if not path.is_dir() or (output.model.exists() and not prefers_snapshot):
        return load_model(path)
    latest = _find_latest_model(output)
    while True:
        try:
            if latest:
                return load_model(latest[0])
            raise TopicmillError(f"{path}: {_explain_missing_model(path)}")
        except TopicmillError:
            # The job may have moved or deleted the file. On NFS, that affects even an open file.
            previous, latest = latest, _find_latest_model(output)
            if latest == previous:
                raise


def load_latest_topic_model(
    path: Path, prefers_snapshot: bool, on_message: Callable[[str], None]
) -> "TopicModel":
    """Like `load_latest_model`. `on_message` is told the pass of a model that is not final."""
    model = require_topic_model(path, load_latest_model(path, prefers_snapshot))
    location, output = ModelLocation.from_path(model.path), RunDirectory(path)
    if not location.is_final:
        progress = location.describe_progress(model.training["passes"])
        on_message(f"Training has not finished; showing {progress}.")
    elif path.is_dir() and (output.preview.exists() or output.get_latest_run() != output):
        on_message("Showing the finished model; --snapshot shows the training that followed it.")
    return model
