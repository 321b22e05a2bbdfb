"""The Optuna study of a tuning directory, and its reports. Only rank 0 uses this module."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, Trial, TrialState
from tabulate import tabulate

from topicmill.analysis.evaluation.objectives import LOWER_IS_BETTER
from topicmill.common.files import write_atomically
from topicmill.launch.config import format_toml
from topicmill.launch.settings import JobSettings
from topicmill.workers.search_space import SearchSpace

JOURNAL_NAME, BEST_CONFIG_NAME, TRIALS_TABLE_NAME = "trials.log", "best.toml", "trials.csv"
RANDOM_TRIAL_COUNT, MAX_TABLE_ROWS = 6, 12


def _get_gains(trial: FrozenTrial) -> dict[str, float]:
    """Return the scores, with signs such that higher is better."""
    scores = trial.user_attrs["scores"].items()
    return {name: -value if name in LOWER_IS_BETTER else value for name, value in scores}


def _format_value(value: Any) -> str:
    if value is None:
        return "default"
    return f"{value:.4g}" if isinstance(value, float) and value < 1e4 else str(value)


@dataclass
class Study:
    directory: Path
    objective: str
    space: SearchSpace
    seed: int

    def __post_init__(self) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        path = self.directory / JOURNAL_NAME
        # A lock file is stale, because this job holds the lock of the directory.
        path.with_name(f"{JOURNAL_NAME}.lock").unlink(missing_ok=True)
        storage = JournalStorage(JournalFileBackend(str(path), JournalFileOpenLock(str(path))))
        direction: Any = "minimize" if self.objective in LOWER_IS_BETTER else "maximize"
        self._study = optuna.create_study(
            storage=storage, study_name="topicmill", direction=direction, load_if_exists=True
        )
        # With the same seed, a resumed study would draw its first trials again.
        seed = (self.seed + len(self._study.trials)) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIAL_COUNT, seed=seed
        )

    @property
    def completed_trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(False, [TrialState.COMPLETE])

    @property
    def elapsed_seconds(self) -> float:
        return sum(trial.user_attrs.get("spent", 0) for trial in self._study.get_trials(False))

    def create_trial(self) -> Trial:
        """Return the next trial. The first one has the default settings."""
        if not self.completed_trials:
            self._study.enqueue_trial(self.space.defaults)
        return self._study.ask(self.space.parameter_distributions)

    def discard_if_duplicate(self, trial: Trial) -> bool:
        """Return whether an earlier trial had the same parameters, and if so fail `trial`."""
        finished = self._study.get_trials(False, [TrialState.COMPLETE, TrialState.PRUNED])
        if is_duplicate := any(other.params == trial.params for other in finished):
            self._study.tell(trial, state=TrialState.FAIL)
        return is_duplicate

    def record_scores(self, trial: Trial, scores: dict[str, float], seconds: float) -> str:
        """Finish `trial` and return a log line. `scores` is empty if it failed or timed out."""
        trial.set_user_attr("spent", seconds)
        trial.set_user_attr("scores", scores)
        choices = ", ".join(f"{name} {_format_value(trial.params[name])}" for name in trial.params)
        if self.objective not in scores:
            self._study.tell(trial, state=TrialState.PRUNED)
            return f"Trial {trial.number}: no score; {choices}"
        self._study.tell(trial, scores[self.objective])
        self._write_reports()
        best = " (best)" * (self._study.best_trial.number == trial.number)
        score = f"{self.objective} {_format_value(scores[self.objective])}{best}"
        return f"Trial {trial.number}: {score}; {choices}"

    def _build_rows(self, trials: list[FrozenTrial]) -> list[list[str]]:
        scores = list(trials[0].user_attrs["scores"])
        parameters = list(self.space.parameter_distributions)
        rows = [["trial", *scores, *parameters]]
        for trial in trials:
            values = (
                *map(trial.user_attrs["scores"].get, scores),
                *map(trial.params.get, parameters),
            )
            rows.append([str(trial.number), *map(_format_value, values)])
        return rows

    def _write_reports(self) -> None:
        best, table = self._study.best_trial, io.StringIO()
        values = self.space.build_trial_options(best.params)
        options = {name: values[name] for name in values if name not in JobSettings.model_fields}
        trial_count = len(self.completed_trials)
        score = _format_value(best.value)
        title = f"# The best {self.objective} of {trial_count} trials: {score}.\n"
        csv.writer(table).writerows(self._build_rows(self.completed_trials))
        for name, text in (
            (BEST_CONFIG_NAME, title + format_toml(options)),
            (TRIALS_TABLE_NAME, table.getvalue()),
        ):
            with write_atomically(self.directory / name) as temporary:
                temporary.write_text(text, encoding="utf-8")

    def format_pareto_front(self) -> str:
        """Tabulate the first trial, and those not dominated on the objective and another score."""
        trials = sorted(self.completed_trials, key=lambda other: -_get_gains(other)[self.objective])
        numbers = {trials[0].number, self.completed_trials[0].number}
        for other in _get_gains(trials[0]).keys() - {self.objective}:
            best = -float("inf")
            for trial in trials:
                if (gain := _get_gains(trial).get(other, best)) > best:
                    numbers.add(trial.number)
                    best = gain
        selected = [trial for trial in trials if trial.number in numbers]
        step = -(-len(selected) // MAX_TABLE_ROWS)
        first = self.completed_trials[0].number
        rows = self._build_rows(
            [t for i, t in enumerate(selected) if i % step == 0 or t.number == first]
        )
        return tabulate(rows[1:], rows[0], "plain", stralign="right", disable_numparse=True)
