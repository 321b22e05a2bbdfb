"""The search space of `tune` for EM models: priors, topics, modality weights and regularizers."""

from typing import Any

from optuna.distributions import FloatDistribution

from topicmill.common.settings import Options, build_settings
from topicmill.corpus.settings import TEXT
from topicmill.models.em.regularizer_specs import RegularizerSpec, parse_regularizers
from topicmill.models.em.settings import EmSettings
from topicmill.models.em.variants import select_regularizers
from topicmill.workers.base import TrainingTask
from topicmill.workers.search_space import PRIOR_CHOICES, SearchSpace

STRENGTH_DISTRIBUTION = FloatDistribution(1e-3, 0.5, log=True)
WEIGHT_DISTRIBUTION = FloatDistribution(0.3, 300, log=True)
DEFAULT_STRENGTH = 0.05
WEIGHT_PREFIX = "weight "  # followed by a modality's name, it names that modality's parameter


class EmSearchSpace(SearchSpace):
    """Each parameter is a setting, a modality's weight or a regularizer's strength."""

    def __init__(self, options: Options, task: TrainingTask) -> None:
        super().__init__(options)
        settings, input_settings = task.settings, task.input_settings
        self._model_name = task.model_name
        self._user_specs = parse_regularizers(options.get("regularizer"))
        if task.model_name == "lda-vb":
            self.add_choices(alpha=PRIOR_CHOICES, beta=PRIOR_CHOICES)
        elif task.model_name == "lda-map":
            self.add_choices(alpha=[0.9, 1.01, 1.5], beta=[0.99, 1.001, 1.1])
        self.add_topic_count(task)
        if len(settings.levels) > 1:
            distribution = FloatDistribution(0.05, 5, log=True)
            self.add_parameter("parent_weight", distribution, settings.parent_weight)
        items = options.get("modality", [])
        weighted = {item.partition("=")[0].strip() for item in items if "=" in item}
        metadata_fields = {input_settings.label_field, input_settings.date_field}
        fixed = {TEXT, *weighted, *(metadata_fields - input_settings.modality_weights.keys())}
        for name in task.corpus.modalities:
            if name not in fixed:
                self.add_parameter(WEIGHT_PREFIX + name, WEIGHT_DISTRIBUTION, 1.0)
        for name, spec in self._get_specs(options).items():
            strength = spec.options.get("strength")
            if not (strength and "regularizer" in options):
                self.add_parameter(name, STRENGTH_DISTRIBUTION, float(strength or DEFAULT_STRENGTH))

    def _get_specs(self, options: Options) -> dict[str, RegularizerSpec]:
        """Return the regularizers of a trial with `options`, by the name of their parameter."""
        if self._model_name != "artm":
            return {}
        settings = build_settings(EmSettings, options)
        specs = select_regularizers("artm", settings, self._user_specs, settings.pass_count)
        names = [spec.name for spec in specs]
        return {
            f"{spec.name}-{number}" if names.count(spec.name) > 1 else spec.name: spec
            for number, spec in enumerate(specs, 1)
        }

    def build_trial_options(self, parameters: dict[str, Any]) -> Options:
        options = super().build_trial_options(parameters)
        values = {key: options.pop(key) for key in parameters if key not in EmSettings.model_fields}
        weights = {
            name.removeprefix(WEIGHT_PREFIX): weight
            for name, weight in values.items()
            if name.startswith(WEIGHT_PREFIX)
        }
        if weights:
            fixed = [item for item in options.get("modality", []) if item.strip() not in weights]
            options["modality"] = fixed + [f"{name}={weight:g}" for name, weight in weights.items()]
        if specs := self._get_specs(options):
            options["regularizer"] = [
                (spec.replace_strength(values[name]) if name in values else spec).format_text()
                for name, spec in specs.items()
            ]
        return options
