"""A float64 NumPy reference of regularized EM, on a dense documents x words matrix."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import digamma


def normalize(x, axis):
    sums = x.sum(axis=axis, keepdims=True)
    return np.divide(x, sums, out=np.zeros_like(x), where=sums > 0)


@dataclass
class Reference:
    n_dw: np.ndarray  # with the modalities' weights applied
    modalities: list[slice] = field(default_factory=lambda: [slice(None)])
    phi_term: object = lambda phi, n_wt, pass_number: 0
    theta_term: object = lambda n_td, topic_sizes, pass_number: 0
    beta: float = 0  # nonzero selects variational LDA
    steps: int = 10

    def compute_phi(self, counts):
        if self.beta:
            counts = counts + self.beta
            return np.exp(digamma(counts) - digamma(counts.sum(axis=0)))
        return np.vstack([normalize(counts[rows], 0) for rows in self.modalities])

    def run_e_step(self, counts, pass_number, documents=slice(None)):
        """Return n_wt and θ."""
        n_dw, phi = self.n_dw[documents], self.compute_phi(counts)
        theta = weights = np.full((len(n_dw), phi.shape[1]), 1 / phi.shape[1])

        def compute_ratios():
            p = weights @ phi.T
            return np.divide(n_dw, p, out=np.zeros_like(p), where=p > 0)

        for _ in range(self.steps):
            n_td = weights * (compute_ratios() @ phi)
            regularized = np.maximum(
                n_td + self.theta_term(n_td, counts.sum(axis=0), pass_number), 0
            )
            regularized = np.where(regularized.any(axis=1, keepdims=True), regularized, n_td)
            theta = normalize(regularized, 1)
            weights = np.exp(digamma(regularized)) if self.beta else theta
        return phi * (compute_ratios().T @ weights), theta

    def run_m_step(self, counts, n_wt, pass_number, rho=1):
        n_wt = n_wt + self.phi_term(self.compute_phi(counts), n_wt, pass_number)
        return np.maximum((1 - rho) * counts + rho * n_wt, 0)

    def train_offline(self, counts, passes):
        for pass_number in range(1, passes + 1):
            counts = self.run_m_step(counts, self.run_e_step(counts, pass_number)[0], pass_number)
        return counts

    def train_online(self, counts, passes, round_count, tau0, kappa, is_delayed):
        """Assign documents to rounds round-robin. No update is delayed past the end of a pass."""
        update_count, pending = 0, []
        for pass_number in range(1, passes + 1):
            for round_index in range(round_count):
                documents = slice(round_index, None, round_count)
                scale = self.n_dw.sum() / self.n_dw[documents].sum()
                pending.append(scale * self.run_e_step(counts, pass_number, documents)[0])
                while len(pending) > (is_delayed and round_index + 1 < round_count):
                    update_count += 1
                    counts = self.run_m_step(
                        counts, pending.pop(0), pass_number, (tau0 + update_count) ** -kappa
                    )
        return counts
