"""The differences between the EM models: their regularizers, and variational LDA's schedule."""

import math
from dataclasses import dataclass

from topicmill.common.errors import TopicmillError
from topicmill.models.em.regularizer_specs import RegularizerSpec
from topicmill.models.em.settings import EmSettings

DISPLAY_NAMES = {"plsa": "PLSA", "lda-map": "MAP LDA", "lda-vb": "variational LDA", "artm": "ARTM"}
TOPICS_PER_BACKGROUND_TOPIC = 20
MAP_ALPHA, MAP_BETA = 1.1, 1.01
INITIAL_ALPHA, INITIAL_BETA = 0.1, 0.01  # of variational LDA, if they are learned
ANNEALING_FRACTION = 0.8  # of the passes
MAX_ALPHA_OFFSET, MAX_ALPHA_OFFSET_SUM, MAX_BETA_OFFSET = 0.2, 20, 0.5  # at the start of annealing


def count_background_topics(
    model_name: str, settings: EmSettings, user_specs: list[RegularizerSpec]
) -> int:
    """Return `--background`. Its default is 0 unless a regularizer selects a topic group."""
    topic_count, count = settings.n_topics, settings.background
    if count is None:
        uses_groups = not user_specs or any(spec.uses_topic_groups for spec in user_specs)
        has_background = model_name == "artm" and topic_count > 2 and uses_groups
        count = math.ceil(topic_count / TOPICS_PER_BACKGROUND_TOPIC) if has_background else 0
    if count >= topic_count:
        raise TopicmillError(f"--background {count} leaves no subject topic")
    return count


def _create_prior_spec(matrix: str, prior: float, **options: str) -> RegularizerSpec:
    """Return the regularizer that adds `prior` - 1 to every count of `matrix`."""
    name = f"{'smooth' if prior > 1 else 'sparse'}-{matrix}"
    return RegularizerSpec.create(name, abs(prior - 1), absolute="true", **options)


def select_regularizers(
    model_name: str, settings: EmSettings, user_specs: list[RegularizerSpec], pass_count: int
) -> list[RegularizerSpec]:
    """Return `user_specs`, or the model's default regularizers for a run of `pass_count` passes."""
    if model_name == "lda-map":
        return [
            _create_prior_spec("theta", settings.alpha or MAP_ALPHA),
            _create_prior_spec("phi", settings.beta or MAP_BETA, modalities="all"),
        ]
    if model_name != "artm" or user_specs or settings.n_topics == 1:
        return user_specs
    background_count = count_background_topics(model_name, settings, user_specs)
    create = RegularizerSpec.create
    sparsing = {"topics": "subject", "start": pass_count // 2 + 1, "ramp": pass_count // 3 + 1}
    specs = [create("sparse-phi", 0.03, **sparsing), create("sparse-theta", 0.05, **sparsing)]
    if settings.n_topics - background_count > 1:
        specs.append(create("decorrelate", 0.01, topics="subject"))
    if background_count:
        specs.append(create("smooth-phi", 0.05, topics="background"))
        specs.append(create("smooth-theta", 0.07, topics="background"))
    return specs


@dataclass(frozen=True)
class PriorSchedule:
    """When variational LDA anneals its priors, and when it starts to learn them."""

    topic_count: int
    horizon: int  # the pass count that the schedule is scaled to
    anneals: bool
    learns_priors: bool

    def get_annealing_offsets(self, passes: float) -> tuple[float, float]:
        """Return the offsets that annealing adds to α and β after `passes` passes.

        With small priors, exp ψ would keep the model close to its random initialization.
        """
        remaining = max(1 - passes / (ANNEALING_FRACTION * self.horizon), 0) * self.anneals
        max_alpha_offset = min(MAX_ALPHA_OFFSET, MAX_ALPHA_OFFSET_SUM / self.topic_count)
        return remaining * max_alpha_offset, remaining * MAX_BETA_OFFSET

    def should_fit_priors(self, passes: float) -> bool:
        """In early passes every θ is nearly uniform, and a fitted α would grow and keep it so."""
        start_fraction = ANNEALING_FRACTION if self.anneals else 1 / 3
        return self.learns_priors and passes >= self.horizon * start_fraction
