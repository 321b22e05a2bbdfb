"""Topic models on an MPI parameter server."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from topicmill.common.errors import TopicmillError

if TYPE_CHECKING:
    from topicmill._search import index, report
    from topicmill._topic_estimators import ARTM, LDA
    from topicmill._vector_estimators import FastText, FastTextClassifier
    from topicmill.launch.storage.status import RunStatus
    from topicmill.models.base import TopicModel
    from topicmill.models.em.regularizers import PhiRows, Regularizer, ThetaTerm
    from topicmill.models.fasttext.model import VectorModel

__all__ = [
    "ARTM", "LDA", "FastText", "FastTextClassifier", "PhiRows", "Regularizer", "ThetaTerm",
    "TopicmillError", "get_status", "index", "load", "report",
]  # fmt: skip
_EXPORTS_BY_MODULE = {
    "_topic_estimators": ["LDA", "ARTM"],
    "_vector_estimators": ["FastText", "FastTextClassifier"],
    "_search": ["index", "report"],
    "models.em.regularizers": ["PhiRows", "Regularizer", "ThetaTerm"],
}


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection: imports allocate many objects but create no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# The API is imported on first use, because it is slow to import and the CLI imports this module.
def __getattr__(name: str) -> Any:
    for module in (module for module, names in _EXPORTS_BY_MODULE.items() if name in names):
        with _disable_gc():
            return getattr(import_module(f"topicmill.{module}"), name)
    raise AttributeError(f"module 'topicmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def get_status(run: str | PathLike[str]) -> "RunStatus":
    """Return the status of a run, which a job on any host may be training.

    Parameters
    ----------
    run : path-like
        A run directory.

    Returns
    -------
    RunStatus
        The state, pass, throughput, time left, last snapshot and slowest rank. `str` gives the
        text of `topicmill status`.

    Raises
    ------
    TopicmillError
        If `run` is not a run directory.
    """
    from topicmill.launch.storage.status import read_status

    return read_status(Path(run))


def load(run: str | PathLike[str], *, snapshot: bool = False) -> "TopicModel | VectorModel":
    """Load a trained model.

    Parameters
    ----------
    run : path-like
        A run directory, a model file, a MALLET state file, or a fastText model or vector file.
    snapshot : bool, default=False
        If training has not finished, load the model of the run's latest snapshot. Its pass is
        `training["passes"]`.

    Returns
    -------
    TopicModel or VectorModel
        The model, of the same class as the `model_` of a fitted estimator.

    Raises
    ------
    TopicmillError
        If the file is missing, corrupt or not a model.
    """
    with _disable_gc():
        from topicmill.models.loading import load_model

        path = Path(run).absolute()  # the working directory may change later
        try:
            if snapshot:
                from topicmill.launch.storage.previews import load_latest_model

                return load_latest_model(path, prefers_snapshot=True)
            return load_model(path)
        except TopicmillError as error:
            from topicmill._errors import translate_flags  # slow to import

            error.args = (translate_flags(str(error), [run]),)
            raise
