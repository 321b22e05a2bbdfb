"""A request to train, as the command line or an estimator makes it."""

import math
from dataclasses import dataclass
from pathlib import Path

from topicmill.common.errors import CollectiveError
from topicmill.common.settings import Options
from topicmill.corpus.readers.reader import Inputs
from topicmill.launch.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class TrainRequest:
    """The user's arguments, not yet validated. Every rank has the same request."""

    inputs: Inputs
    run_directory: RunDirectory
    options: Options  # only those that were given
    resume: bool = False
    overwrite: bool = False
    dry_run: bool = False
    initial_model_path: Path | None = None
    time_limit: float = math.inf  # seconds, after which training stops as if by SIGALRM
    saves_on_stop: bool = True  # whether a stop signal waits for a snapshot

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise CollectiveError("--resume and --overwrite exclude each other")
