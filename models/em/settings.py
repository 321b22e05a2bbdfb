"""Settings of the models trained by EM."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from topicmill.common.settings import SettingRule
from topicmill.models.settings import MAX_COUNT, MAX_PASSES, MAX_TOPICS, TopicSettings

DEFAULT_PASSES = {"offline": 30, "online": 10, "delayed": 10}


class StructureSettings(TopicSettings):
    """Structure (`plsa`, `artm`)"""

    parent_weight: float = Field(
        1,
        gt=0,
        le=1e6,
        description="In a hierarchy, the weight of the parent level relative to the documents.",
    )
    link_sparsity: float = Field(
        0.05, ge=0, le=1e6, description="Strength of the sparsing of each topic's parent links."
    )
    pairs: float = Field(
        0,
        ge=0,
        le=1,
        description="Fraction of the training weight given to word pairs; 1 uses only pairs.",
    )
    pair_window: int = Field(5, ge=1, le=2**31, description="Maximum token distance in a pair.")
    pair_subsample: float = Field(
        0,
        ge=0,
        le=1,
        description="In pairs, downweight words above this relative frequency; 0 disables it.",
    )
    smooth_order: float = Field(
        0, ge=0, le=1, description="Weight of neighboring tokens, versus θ, in a token's topic."
    )
    order_window: float = Field(
        30, gt=0, le=1e6, description="Token distance at which a neighbor's weight decays to 1/e."
    )


class EmSettings(StructureSettings):
    """EM (`plsa`, `lda-map`, `lda-vb`, `artm`)"""

    update: Literal["offline", "online", "delayed"] = Field(
        "offline", description="Update the model after each pass, or after each round of documents."
    )
    steps: int = Field(10, ge=1, le=10_000, description="E-step iterations per document.")
    round_size: int | None = Field(
        None,
        ge=1,
        le=MAX_COUNT,
        description="Documents per round. By default, enough for 8 tokens per vocabulary word and"
        " 2,000 tokens per topic.",
    )
    tau0: float | None = Field(
        None,
        ge=1,
        le=MAX_COUNT,
        description="Learning rate offset: round i has weight (tau0 + i) ^ -kappa. By default 1.",
    )
    kappa: float | None = Field(
        None, gt=0, le=1, description="Learning rate decay; see --tau0. By default 0.5."
    )
    init_zeros: float = Field(
        0, ge=0, lt=1, description="Fraction of Φ initialized to 0. It remains 0 unless smoothed."
    )
    regularizer: list[str] | None = Field(
        None,
        description="An `artm` regularizer, such as 'sparse-phi 0.2 topics=subject'. May be"
        " repeated, and replaces the default regularizers.",
    )
    background: int | None = Field(
        None,
        ge=0,
        le=MAX_TOPICS,
        description="The number of background topics of `artm`. By default one topic in 20.",
    )
    score_every: Annotated[int, SettingRule.RESUMABLE] = Field(
        10,
        ge=1,
        le=MAX_PASSES,
        description="Interval, in passes, between the scores that use each topic's top words.",
    )

    @model_validator(mode="after")
    def _check_online_settings(self) -> Self:
        if self.update == "offline" and (self.round_size or self.tau0 or self.kappa):
            raise ValueError("--round-size, --tau0 and --kappa need --update online or delayed")
        return self

    @property
    def pass_count(self) -> int:
        return self.passes or DEFAULT_PASSES[self.update]
