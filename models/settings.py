"""Settings of the models. Each field yields a flag, a TOML key and a docs entry."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from topicmill.common.settings import SettingRule, Settings

MAX_TOPICS = 10_000_000
MAX_PASSES, MAX_LEVELS = 2**31 - 1, 1000
MAX_COUNT = 10**12  # of documents, tokens or rows
PRIOR_RANGE = 1e-12, 1e6  # a product of two of these is well within the range of float32


class ModelSettings(Settings):
    """All models"""

    passes: Annotated[int | None, SettingRule.RESUMABLE] = Field(
        None,
        ge=1,
        le=MAX_PASSES,
        description="Passes over the corpus. By default `lda` runs until the likelihood converges,"
        " EM 30 passes or 10 if online, embeddings 5, and a classifier more for fewer documents.",
    )


class TopicSettings(ModelSettings):
    """Topic models"""

    topics: int | str = Field(
        20, description="The number of topics, or those of a hierarchy's levels, as 20,200,1000."
    )
    alpha: float | None = Field(
        None,
        ge=PRIOR_RANGE[0],
        le=PRIOR_RANGE[1],
        description="The document-topic prior. By default `lda` and `lda-vb` learn one for"
        " each topic, and `lda-map` takes 1.1.",
    )
    beta: float | None = Field(
        None,
        ge=PRIOR_RANGE[0],
        le=PRIOR_RANGE[1],
        description="The topic-word prior. By default `lda` and `lda-vb` learn it, and"
        " `lda-map` takes 1.01.",
    )
    anneal: bool = Field(
        True,
        description="Anneal the first passes of `lda` and `lda-vb`, which speeds up convergence.",
    )
    remember: Annotated[float | None, SettingRule.NEEDS_INITIAL_MODEL] = Field(
        None,
        ge=0,
        le=1,
        description="With --from, the fraction of the old counts to retain. By default all,"
        " or none if the model was trained only on this corpus.",
    )

    @field_validator("topics", mode="before")
    @classmethod
    def _parse_levels(cls, value: object) -> int | str:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        if not items or not all(re.fullmatch(r"\s*-?\d+\s*", str(item)) for item in items):
            raise ValueError("should be a whole number, or several with commas between")
        levels = list(map(int, items))
        if min(levels) < 1 or max(levels) > MAX_TOPICS:
            raise ValueError(f"should be greater than 0, and at most {MAX_TOPICS:,}")
        if levels != sorted(set(levels)):
            raise ValueError("each level needs more topics than the last; write a thousand as 1000")
        return levels[0] if len(levels) == 1 else ",".join(map(str, levels))

    @property
    def levels(self) -> list[int]:
        return list(map(int, str(self.topics).split(",")))

    @property
    def n_topics(self) -> int:
        """The number of topics at the lowest level."""
        return self.levels[-1]


class SearchSettings(Settings):
    """`search`, and `evaluate --search`"""

    measure: Literal["hellinger", "cosine", "euclidean", "manhattan", "kl"] = Field(
        "hellinger", description="The distance between topic proportions."
    )
    lexical: float = Field(
        0.7, ge=0, le=1, description="The weight of lexical similarity; 0 uses topics only."
    )
    feedback: float = Field(
        0.7, ge=0, lt=1, description="The weight of pseudo-relevance feedback from the top results."
    )
    narrow: bool = Field(
        False,
        description="In a hierarchy, keep only documents that share a topic at each higher level.",
    )
    level: int | None = Field(
        None, ge=1, le=MAX_LEVELS, description="The level of a hierarchy. By default the lowest."
    )


class SegmentSettings(Settings):
    """`segment`"""

    smooth_order: float = Field(
        1, ge=0, le=1, description="The strength of topic smoothing along the text; 0 is off."
    )
    order_window: float = Field(30, gt=0, le=1e6, description="The smoothing window, in tokens.")
    penalty: float = Field(
        5,
        ge=0,
        le=MAX_COUNT,
        description="The cost of a segment, in tokens. A higher value gives fewer segments.",
    )
