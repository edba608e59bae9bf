"""A belief about some quantities: a mixture of Gaussians, which the labels update and choose among."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from ...reward_model.metrics.statistics import TINY
from .estimator import Array


@dataclass(frozen=True)
class Belief:
    """Over D quantities, with one Gaussian for each of H ways that things may be."""

    means: Array  # [H, D]
    covariances: Array  # [H, D, D]
    chances: Array  # [H]

    @property
    def mean(self) -> Array:
        return self.chances @ self.means

    @property
    def second_moment(self) -> Array:
        """About zero: [D, D]."""
        return np.tensordot(self.chances, self.covariances + self.means[:, :, None] * self.means[:, None], 1)

    def of(self, rows: Array, offset: float = 0.0) -> "Belief":
        """About these sums of the quantities, each plus the offset. rows: [P, D]."""
        return Belief(self.means @ rows.T + offset, rows @ self.covariances @ rows.T, self.chances)

    def given(self, rows: Array, readings: Array) -> "Belief":
        """Bayes's rule, after reading these sums with independent errors of deviation 1."""
        surprises = readings - self.means @ rows.T
        pulls = surprises @ rows
        growth = np.eye(rows.shape[1]) + self.covariances @ (rows.T @ rows)
        covariances = np.linalg.solve(growth, self.covariances).astype(float)
        moves = (covariances @ pulls[:, :, None])[:, :, 0]
        misfits = (surprises**2).sum(1) - (pulls * moves).sum(1) + np.linalg.slogdet(growth)[1]
        return Belief(self.means + moves, covariances, softmax(np.log(self.chances + TINY) - misfits / 2))

    def best(self, among: list[int]) -> int:
        """The highest mean, which has the least expected regret. A tie goes to the first."""
        gains = self.mean - self.mean[among[0]]
        return max(among, key=(gains / (np.abs(gains).max() + TINY)).round(6).__getitem__)
