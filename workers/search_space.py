"""The settings that `tune` may vary. Importing this module requires Optuna."""

from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from topicmill.common.settings import Options
from topicmill.workers.base import TrainingTask

MIN_TOPICS, MAX_TOPICS, MIN_DOCUMENTS_PER_TOPIC = 5, 2000, 5
PRIOR_CHOICES = [0.01, 0.05, 0.25]


class SearchSpace:
    """Parameters with their distributions and defaults. A setting in `options` stays fixed."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.parameter_distributions: dict[str, BaseDistribution] = {}
        self.defaults: dict[str, Any] = {}

    def add_parameter(self, name: str, distribution: BaseDistribution, default: Any) -> None:
        if name not in self.options:
            self.parameter_distributions[name], self.defaults[name] = distribution, default

    def add_choices(self, **choices: list[Any]) -> None:
        """Add categorical settings. Their first choice, None, leaves them at their defaults."""
        for name, values in choices.items():
            self.add_parameter(name, CategoricalDistribution([None, *values]), None)

    def add_topic_count(self, task: TrainingTask) -> None:
        default = task.settings.n_topics
        limit = min(max(task.corpus.n_documents // MIN_DOCUMENTS_PER_TOPIC, default), MAX_TOPICS)
        self.add_parameter("topics", IntDistribution(MIN_TOPICS, limit, log=True), default)

    def build_trial_options(self, parameters: dict[str, Any]) -> Options:
        """Return the options of a trial, with floats rounded to three significant digits."""
        return self.options | {
            name: float(f"{value:.3g}") if isinstance(value, float) else value
            for name, value in parameters.items()
            if value is not None
        }
