"""Settings of fastText's models and of their quantization."""

from typing import Literal, Self

from pydantic import Field, model_validator

from topicmill.common.settings import Settings
from topicmill.models.settings import MAX_COUNT, ModelSettings

VECTOR_MODELS = "skipgram", "cbow", "classifier"
MAX_DIM = 10_000


class VectorSettings(ModelSettings):
    """fastText (`skipgram`, `cbow`, `classifier`)"""

    dim: int | None = Field(
        None,
        ge=1,
        le=MAX_DIM,
        description="The vector dimension. By default 100, or for a classifier approximately the"
        " number of labels.",
    )
    lr: float | None = Field(
        None,
        gt=0,
        le=1e6,
        description="The initial learning rate, which decays linearly to 0. By default 0.05; a"
        " classifier uses normalized steps.",
    )
    loss: Literal["ns", "hs", "softmax", "ova"] | None = Field(
        None,
        description="The loss: negative sampling, hierarchical softmax, or for a classifier softmax"
        " or one-versus-all. By default `ns`; a classifier's default depends on its labels.",
    )
    neg: int | None = Field(
        None,
        ge=1,
        le=1000,
        description="Negative samples per target with `--loss ns`. By default 5.",
    )
    ws: int = Field(5, ge=1, le=1000, description="The maximum context window on each side.")
    t: float = Field(
        1e-4,
        ge=0,
        le=1,
        description="Subsample words above this relative frequency; 0 disables it.",
    )
    min_count: int | None = Field(
        None,
        ge=1,
        lt=2**31,
        description="The minimum count of a word with a vector. By default 5; for a classifier 1.",
    )
    min_count_label: int = Field(0, ge=0, le=MAX_COUNT, description="The minimum count of a label.")
    minn: int | None = Field(
        None,
        ge=0,
        le=100,
        description="The minimum character n-gram length. For embeddings, by default 3.",
    )
    maxn: int | None = Field(
        None,
        ge=0,
        le=100,
        description="The maximum character n-gram length, or 0 for none. Embeddings default to 6.",
    )
    word_ngrams: int | None = Field(
        None, ge=1, le=100, description="The maximum word n-gram length of a classifier."
    )
    bucket: int | None = Field(
        None,
        ge=0,
        le=10**8,
        description="Hash buckets for n-grams. Only used ones take memory. By default 2,000,000.",
    )
    pretrained_vectors: str | None = Field(
        None, description="Initialize word vectors from a .vec file, .bin file or run directory."
    )

    @model_validator(mode="after")
    def _validate_ngram_range(self) -> Self:
        if self.maxn and (self.minn or 0) > self.maxn:
            raise ValueError(f"--minn {self.minn} is above --maxn {self.maxn}")
        return self


class QuantizeSettings(Settings):
    """`export --format fasttext-ftz`"""

    dsub: int = Field(2, ge=1, le=MAX_DIM, description="Dimensions per one-byte code.")
    cutoff: int = Field(
        0, ge=0, le=MAX_COUNT, description="Keep only this many words and buckets; 0 keeps all."
    )
    qnorm: bool = Field(False, description="Quantize the vector norms separately.")
    qout: bool = Field(False, description="Quantize the output layer too.")
