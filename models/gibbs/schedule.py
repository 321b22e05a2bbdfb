"""The schedule of Gibbs training passes. docs/reference/lda.md gives the rationale.

Each run anneals the priors, samples from the exact posterior, and averages its final passes.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.packed.corpus import LengthHistogram
from topicmill.models.gibbs.settings import LdaSettings

DEFAULT_ANNEALING_PASSES = 80
MAX_PASSES = 1000  # unless --passes is set
CONVERGENCE_WINDOW = 20  # passes
CONVERGENCE_TOLERANCE = 0.005  # on the change of the log-likelihood per token within the window
LIKELIHOOD_INTERVAL = 5  # passes between measurements
MAX_AVERAGED_PASSES, MAX_AVERAGED_TOPICS = 10, 10_000
MIN_SUBSAMPLE_LENGTH = 32  # subsampling leaves a document at least this many tokens
INITIAL_SUBSAMPLE_LENGTH = 64  # tokens that a document of mean length keeps in the first pass
SUBSAMPLED_FRACTION = 0.85  # of the annealing passes


def compute_strides(doc_lengths: np.ndarray, max_stride: int) -> np.ndarray:
    """Return each document's subsampling stride. Powers of two keep the subsamples nested."""
    _, exponents = np.frexp(np.maximum(doc_lengths // MIN_SUBSAMPLE_LENGTH, 1))
    return np.minimum(1 << (exponents.astype(np.int64) - 1), max_stride)


def subsample_lengths(histogram: LengthHistogram, max_stride: int) -> LengthHistogram:
    strides = compute_strides(histogram.lengths, max_stride)
    return histogram._replace(lengths=-(-histogram.lengths // strides))


@dataclass(frozen=True)
class AnnealedPriors:
    """The priors of an annealing pass."""

    alpha: float
    beta: float
    beta_sum: float


def compute_annealed_priors(
    progress: float, n_tokens: int, n_documents: int, n_words: int, n_topics: int
) -> AnnealedPriors:
    """Return priors that grow with the square root of the mean count, up to 1.5 times that count.

    `progress` runs from 0 to 1 during annealing, and α decreases from twice to half its base value.
    """
    per_doc, per_word = n_tokens / n_documents / n_topics, n_tokens / n_words / n_topics
    alpha = min(0.18 * math.sqrt(per_doc), 1.5 * per_doc, 100 / n_topics)
    alpha *= 2 ** (1 - 2 * progress)
    beta = min(0.22 * math.sqrt(per_word), 1.5 * per_word)
    # With the exact Wβ, a β this high would favour large topics over small ones.
    return AnnealedPriors(alpha, beta, 0.05 * beta * n_words)


@dataclass
class LdaSchedule:
    """The pass counts of a run. Snapshots store these fields under their names.

    The annealing fields are fixed when the run starts; the final pass may be set later.
    """

    annealing: int  # the number of annealing passes
    halvings: int  # the first pass samples about one token in 2 ** halvings
    last_pass: int | None = None  # None until the likelihood has converged
    averaged: int = 1  # the number of final passes that are averaged
    done: int = 0  # the number of completed passes
    likelihoods: list[float] = field(default_factory=list)  # the convergence window

    @classmethod
    def from_settings(
        cls, settings: LdaSettings, mean_length: float, can_subsample: bool
    ) -> "LdaSchedule":
        if not settings.anneal:
            annealing = 0
        elif settings.passes is None:
            annealing = DEFAULT_ANNEALING_PASSES
        else:  # learned priors need more passes after annealing
            fraction = 0.6 if None in (settings.alpha, settings.beta) else 0.8
            max_annealing = settings.passes - (settings.average or 1)
            annealing = min(int(fraction * settings.passes), max_annealing)
        max_stride = max(mean_length / INITIAL_SUBSAMPLE_LENGTH, 1) if can_subsample else 1
        halvings = int(math.log2(max_stride))
        return cls(max(annealing, 0), min(halvings, max(annealing, 0) // 4))

    def set_final_pass(self, settings: LdaSettings) -> None:
        """Set `last_pass` and `averaged` from --passes, in a new or resumed run."""
        if settings.passes is None or settings.passes == self.last_pass:
            return
        if settings.passes < (minimum := max(self.done, self.annealing + 1)):
            raise TopicmillError(f"--passes {settings.passes}: this run needs at least {minimum}")
        self.last_pass = settings.passes
        exact_passes = settings.passes - self.annealing
        default = min(math.ceil(0.7 * exact_passes), self._get_max_averaged(settings))
        self.averaged = min(settings.average or default, exact_passes)

    def record_likelihood(self, value: float, pass_number: int, settings: LdaSettings) -> None:
        """Record the log-likelihood `value`, and set `last_pass` if it has converged."""
        if pass_number % LIKELIHOOD_INTERVAL or pass_number <= self.annealing:
            return
        window_size = CONVERGENCE_WINDOW // LIKELIHOOD_INTERVAL
        self.likelihoods = [*self.likelihoods[-window_size:], value]
        change = abs(value - self.likelihoods[0])
        is_converged = len(self.likelihoods) > window_size and change < CONVERGENCE_TOLERANCE
        if self.last_pass is None and (is_converged or self.done >= MAX_PASSES):
            self.averaged = settings.average or self._get_max_averaged(settings)
            self.last_pass = self.done + self.averaged

    def _get_max_averaged(self, settings: LdaSettings) -> int:
        # With very many topics, each pass would add nearly as many nonzeros as the model has.
        should_average = self.annealing and settings.n_topics <= MAX_AVERAGED_TOPICS
        return MAX_AVERAGED_PASSES if should_average else 1

    def get_max_stride(self, pass_index: int) -> int:
        """Return the maximum subsampling stride of the pass `pass_index`, counted from 0."""
        if pass_index >= SUBSAMPLED_FRACTION * self.annealing:
            return 1
        completed = int(self.halvings * pass_index / (SUBSAMPLED_FRACTION * self.annealing))
        return 1 << (self.halvings - completed)

    @property
    def is_finished(self) -> bool:
        return self.done == self.last_pass

    def should_fit_priors(self, pass_number: int) -> bool:
        """Return True for the first 10 passes after annealing, and then at regular intervals."""
        exact_passes = pass_number - self.annealing
        return exact_passes > 0 and (exact_passes <= 10 or pass_number % LIKELIHOOD_INTERVAL == 0)

    def should_measure(self, pass_number: int) -> bool:
        return pass_number % LIKELIHOOD_INTERVAL == 0 or pass_number in (1, self.last_pass)

    def may_average(self, settings: LdaSettings) -> bool:
        return (settings.average or self._get_max_averaged(settings)) > 1

    @property
    def is_averaging(self) -> bool:
        """Whether the last completed pass is included in the average."""
        remaining = math.inf if self.last_pass is None else self.last_pass - self.done
        return self.averaged > 1 and remaining < self.averaged

    @property
    def fraction_done(self) -> float:
        """The completed fraction of the work, which is estimated while `last_pass` is None."""
        last_pass = self.last_pass or max(self.annealing + 200, self.done + 50)
        costs = [1 / self.get_max_stride(pass_index) for pass_index in range(self.annealing)]
        done = sum(costs[: self.done]) + max(self.done - self.annealing, 0)
        return done / (sum(costs) + last_pass - self.annealing)
