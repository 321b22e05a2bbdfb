"""The settings and the initial model of a resumed run."""

import contextlib

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options, SettingRule, format_flag
from topicmill.launch.config import read_config
from topicmill.launch.input_identity import has_same_content
from topicmill.launch.request import TrainRequest
from topicmill.launch.settings import CORPUS_SETTINGS, WEIGHT_SETTINGS, JobSettings, find_settings
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.models.initial_model import InitialModel
from topicmill.workers.registry import get_family


def merge_resumed_options(
    request: TrainRequest, stored: Options, initial_model: InitialModel | None
) -> Options:
    """Return the run's `stored` settings with the request's options, unless they conflict."""
    options = request.options
    if initial_model:
        options = get_family(stored["model"]).filter_resumed_options(initial_model, stored, options)
    # The input may be read in another way, as long as that gives the same corpus.
    changeable = (CORPUS_SETTINGS - WEIGHT_SETTINGS) | find_settings(SettingRule.RESUMABLE)
    for name, value in options.items():
        if name not in changeable and value != stored.get(name, value):
            stored_value = "not set" if stored[name] is None else stored[name]
            raise TopicmillError(
                f"{request.run_directory.path}: cannot resume with {format_flag(name)} {value}:"
                f" in this run it is {stored_value}"
            )
    return stored | ({"staleness": None} if "schedule" in options else {}) | options


def read_unsnapshotted_options(request: TrainRequest) -> Options | None:
    """Return the options for resuming a run that was killed before its first snapshot.

    Such a run has no progress to lose, so None is returned if the request conflicts with it.
    """
    path = request.run_directory.settings
    if not request.resume or request.initial_model_path or not path.is_file():
        return None
    with contextlib.suppress(TopicmillError):
        items = read_config(str(path)).items()
        stored = {name: value for name, value in items if name not in JobSettings.model_fields}
        return merge_resumed_options(request, stored, None)
    return None


def open_resumed_initial_model(request: TrainRequest) -> InitialModel | None:
    """Return the run's copy of its initial model, after comparing it with the request's."""
    run, given_path = request.run_directory, request.initial_model_path
    if not run.initial_model.exists():
        if given_path:
            raise TopicmillError(f"{run.path}: cannot resume with --from: it began without")
        return None
    if given_path:
        path = RunDirectory(given_path).model if given_path.is_dir() else given_path
        # It may have been deleted since, or replaced by this run's own result.
        is_comparable = path.exists() and path.resolve() != run.model.resolve()
        if is_comparable and not has_same_content(path, run.initial_model):
            raise TopicmillError(
                f"{run.path}: cannot resume with --from {given_path}: the run began from another"
                " model; omit --from to continue, or give --overwrite to start again"
            )
    return InitialModel.load(run.initial_model)
