"""The M-step protocol between workers and servers: configuration, requests and results."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from topicmill.corpus.modalities import Modality
from topicmill.kernels.simd import round_up_to_lanes
from topicmill.models.em.regularizer_binding import BoundRegularizer


@dataclass
class PhiRequest:
    """A request to one part of the Φ table. Every field is an array or a number."""

    def encode(self) -> tuple[int, list[np.ndarray]]:
        """Return the opcode and the arrays that `Table.call` transmits."""
        arrays = [np.atleast_1d(getattr(self, field.name)) for field in fields(self)]
        return _REQUEST_TYPES.index(type(self)), arrays

    @staticmethod
    def decode(opcode: int, arrays: list[np.ndarray]) -> "PhiRequest":
        """Invert `encode`. Numbers become 64-bit NumPy scalars."""
        request_type = _REQUEST_TYPES[opcode]
        pairs = zip(fields(request_type), arrays, strict=True)
        return request_type(*(a if field.type is np.ndarray else a[0] for field, a in pairs))


@dataclass
class SetInitialCounts(PhiRequest):
    """Store the part's rows of the initial model, given as the arrays of `FloatRows`."""

    starts: np.ndarray
    cells: np.ndarray


class InitializeRows(PhiRequest):
    """Initialize the rows at random or from the initial counts. Returns an `MStepResult` vector."""


@dataclass
class RestoreRows(PhiRequest):
    """Set the rows to those of a snapshot, given as the arrays of `FloatRows`."""

    starts: np.ndarray
    cells: np.ndarray


@dataclass
class SetParentCounts(PhiRequest):
    """Store the parent level's words x topics counts, given as the arrays of `SparseRows`."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray


@dataclass
class RunParentEStep(PhiRequest):
    """Run the E-step on the parent topics as pseudo-documents. Returns parents x children."""

    totals: np.ndarray  # the modality's column totals
    psi: np.ndarray  # p(child | parent)
    scale: float  # of the counts that are added to n_wt


@dataclass
class SetLinkTerm(PhiRequest):
    """Store the term of a link regularizer for the next M-step."""

    regularizer_index: int
    term: np.ndarray


@dataclass
class SumTerms(PhiRequest):
    """Return the column totals of the new counts, followed by each regularizer's Σ |term|."""

    totals: np.ndarray  # the modality's column totals before this M-step
    factors: np.ndarray  # the multiplier of each regularizer's term; 0 if it is inactive
    cutoffs: np.ndarray  # a row for each regularizer with a nonzero `rank()`


@dataclass
class UpdateRows(PhiRequest):
    """Run the M-step. Returns an `MStepResult` vector. The arrays are as in `SumTerms`."""

    totals: np.ndarray
    factors: np.ndarray
    cutoffs: np.ndarray
    rho: float  # the weight of the new counts
    beta: float  # the current β if it is being fitted, otherwise 0


@dataclass
class ComputeTopicStatistics(PhiRequest):
    """Return the part's `TopicStatistics`, with its sums and top entries in one row per topic."""

    top_count: int
    uses_new_counts: int  # 1 for the counts pushed since the last M-step, 0 for the rows


_REQUEST_TYPES = PhiRequest.__subclasses__()  # in definition order, so the same on every rank


class MStepResult(NamedTuple):
    """The statistics of an M-step, as views of one vector that can be summed over parts."""

    totals: np.ndarray  # of each column
    nonzeros: np.ndarray  # of each column
    effects: np.ndarray  # Σ |r_wt| of each regularizer
    digamma_sample: np.ndarray  # Σ ψ(count + β) over a sample of cells, and the sample size

    @classmethod
    def from_vector(cls, vector: np.ndarray, width: int) -> "MStepResult":
        totals, nonzeros = vector[..., :width], vector[..., width : 2 * width]
        return cls(totals, nonzeros, vector[..., 2 * width : -2], vector[..., -2:])


@dataclass(frozen=True)
class MStepConfig:
    """The parameters of the M-step that are constant during a run."""

    topic_count: int
    is_variational: bool
    regularizers: list[BoundRegularizer]
    seed: np.uint64
    init_zeros: float
    get_words: Callable[[str], list[str]]  # returns a modality's vocabulary
    inherited_topics: np.ndarray  # the new index of each topic of the initial model
    retention_weight: float  # of the initial model's counts in every M-step
    noise_weight: float  # of the random initialization that is added to those counts

    @cached_property
    def width(self) -> int:
        """The length of a dense row, with SIMD padding."""
        return round_up_to_lanes(self.topic_count)

    @cached_property
    def result_size(self) -> int:
        """The length of an `MStepResult` vector."""
        return 2 * self.width + len(self.regularizers) + 2

    def needs_whole_modality(self, modality: Modality) -> bool:
        """Return whether a regularizer needs all rows of `modality` in one array."""
        candidates = (bound for bound in self.regularizers if bound.regularizer.whole_modality)
        return any(modality.name in bound.modalities for bound in candidates)
