"""Maximum-likelihood estimation of the Dirichlet priors of variational LDA."""

import numpy as np
from scipy.special import digamma, polygamma

from topicmill.models.gibbs.priors import LEARNED_PRIOR_RANGE


def fit_dirichlet(prior: np.ndarray, mean_logs: np.ndarray, repeats: int = 1) -> np.ndarray:
    """Return the maximum-likelihood prior, given E[ln p] of each component in `mean_logs`.

    Each element of `prior` represents `repeats` identical components. This is Newton's method with
    a diagonal-plus-constant Hessian; a step changes an element by at most a factor of 2.
    """
    if len(prior) * repeats == 1:
        return prior
    for _ in range(20):
        prior_sum = repeats * prior.sum()
        gradient = digamma(prior_sum) - digamma(prior) + mean_logs
        curvature = polygamma(1, prior)
        coupling = 1 / polygamma(1, prior_sum) - repeats * (1 / curvature).sum()
        offset = repeats * (gradient / curvature).sum() / coupling
        updated = prior + (gradient + offset) / curvature
        prior = np.clip(updated, prior / 2, prior * 2).clip(*LEARNED_PRIOR_RANGE)
    return prior


def sum_expected_log_proportions(parameters: np.ndarray) -> np.ndarray:
    """Return E[ln p] of each component, summed over the Dirichlets in the rows of `parameters`."""
    row_sums = parameters.sum(axis=1, dtype=float)
    return digamma(parameters).sum(axis=0, dtype=float) - digamma(row_sums).sum()


def fit_beta(beta: float, mean_digamma: float, totals: np.ndarray, word_count: int) -> float:
    """Return the updated symmetric β, given the mean of ψ(n_wt + β) and the topic `totals` n_t."""
    mean_log = mean_digamma - digamma(totals + beta * word_count).mean()
    return float(fit_dirichlet(np.array([beta]), np.array([mean_log]), word_count)[0])
