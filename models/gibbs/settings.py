"""Settings of LDA trained by Gibbs sampling."""

from typing import Literal, Self

from pydantic import Field, model_validator

from topicmill.models.settings import MAX_PASSES, TopicSettings


class LdaSettings(TopicSettings):
    """Gibbs sampling (`lda`)"""

    average: int | None = Field(
        None,
        ge=1,
        le=MAX_PASSES,
        description="Average the counts of this many final passes. By default up to 10 after"
        " annealing with at most 10,000 topics, and otherwise 1.",
    )
    sampler: Literal["dense", "sparse", "mh"] | None = Field(
        None, description="The sampler. By default the fastest for the corpus and topic count."
    )
    init: Literal["sequential", "random", "sparse"] | None = Field(
        None, description="How token topics are initialized. The default depends on the sampler."
    )

    @model_validator(mode="after")
    def _validate_init(self) -> Self:
        if self.sampler == "mh" and self.init == "sequential":
            raise ValueError("--sampler mh needs --init random or --init sparse")
        return self
