"""Sums over counts for the Dirichlet-multinomial likelihood, and for fitting its prior."""

import math
from typing import Any

import numpy as np
from numpy import int64

from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.jit import as_pointer, inline, kernel

_EXACT_TERMS = 6  # beyond these, the asymptotic series are accurate to 1e-7


@inline
def _compute_rising_factorial(n: Any, a: Any) -> Any:
    """Return (f, g, ψ(n + a) - ψ(a)), where Γ(n + a) / Γ(a) = f exp(g)."""
    rising, slope, k = a, 1.0, 1  # a (a + 1) ... and its derivative
    while k < min(n, _EXACT_TERMS):
        rising, slope, k = rising * (a + k), slope * (a + k) + rising, k + 1
    tail, digammas = 0.0, slope / rising
    if n > _EXACT_TERMS:
        x, y = a + n, a + _EXACT_TERMS
        log_x, log_y, u, v = math.log(x), math.log(y), 1 / x, 1 / y
        tail = (x - 0.5) * log_x - (y - 0.5) * log_y - (x - y) + (u - v) / 12 - (u**3 - v**3) / 360
        digammas += log_x - log_y - (u - v) / 2 - (u * u - v * v) / 12 + (u**4 - v**4) / 120
    return rising, tail, digammas


@kernel
def sum_count_terms(rows: SparseRows, priors: np.ndarray, column_sums: np.ndarray) -> float:
    """Return Σ ln(Γ(n + a) / Γ(a)) over the counts n of `rows`, where a = priors[column].

    priors: float64 (n_topics,).
    column_sums: float64 (n_topics, 2). Incremented by n in [column, 0], and in [column, 1] by a
        (ψ(n + a) - ψ(a)), the expected table count of the Chinese restaurant process.
    """
    entries, sums, log_sum, product = as_pointer(rows), as_pointer(column_sums), 0.0, 1.0
    for j in range(rows.starts[0], rows.starts[-1]):
        n, column = entries.values[j], int64(entries.columns[j])
        factor, log_factor, digammas = _compute_rising_factorial(n, priors[column])
        sums[2 * column] += n
        sums[2 * column + 1] += priors[column] * digammas
        log_sum, product = log_sum + log_factor, product * factor  # one logarithm for many counts
        if not 1e-200 < product < 1e200:
            log_sum, product = log_sum + math.log(product), 1.0
    return log_sum + math.log(product)


@kernel
def sum_total_terms(totals: np.ndarray, frequencies: np.ndarray, a: float) -> tuple[float, float]:
    """Return Σ ln(Γ(n + a) / Γ(a)) and Σ a (ψ(n + a) - ψ(a)) over a histogram. Mutates nothing.

    totals: int64 or float64 (n_bins,), the values n.
    frequencies: int64 or float64 (n_bins,), the number of occurrences of each.
    """
    log_sum = tables = 0.0
    for i in range(len(totals)):
        if totals[i] > 0:
            factor, log_factor, digammas = _compute_rising_factorial(totals[i], a)
            log_sum += frequencies[i] * (math.log(factor) + log_factor)
            tables += frequencies[i] * a * digammas
    return log_sum, tables
