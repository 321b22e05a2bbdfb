"""The family of LDA trained by collapsed Gibbs sampling."""

from typing import TYPE_CHECKING

from topicmill.common.settings import Options
from topicmill.models.gibbs.settings import LdaSettings
from topicmill.workers.topic_family import TopicFamily

if TYPE_CHECKING:
    from topicmill.workers.base import PreparedJob, TrainingTask
    from topicmill.workers.search_space import SearchSpace


class GibbsFamily(TopicFamily):
    model_names = ("lda",)
    settings_class = LdaSettings
    description = "`lda` is trained by Gibbs sampling."

    def prepare_job(self, task: "TrainingTask") -> "PreparedJob":
        from topicmill.workers.gibbs.job import GibbsJob

        return GibbsJob(task)

    def list_supported_settings(self, model_name: str) -> set[str]:
        return {*LdaSettings.model_fields, "schedule", "staleness"}

    def get_search_space(self, options: Options, task: "TrainingTask") -> "SearchSpace":
        from topicmill.workers.search_space import PRIOR_CHOICES, SearchSpace

        space = SearchSpace(options)
        space.add_choices(alpha=PRIOR_CHOICES, beta=PRIOR_CHOICES)
        space.add_topic_count(task)
        return space
