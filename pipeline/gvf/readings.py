"""A cumulant's unbiased estimates, their errors, and what they clearly show."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from ...reward_model.metrics.statistics import TINY, Estimates, clustered_means
from .estimator import Array, Indices, differences

Mask = NDArray[np.bool_]

RISK = 0.05  # that any claim of one kind, "better than the start" or "the best", is false
PRIOR_READINGS = 8  # a few readings may agree by luck, so their variance is pooled with so many usual ones


def claim_risk(policies: int, looks: int) -> float:
    """Of one one-sided test: Bonferroni over policies and looks, and never laxer than a 95% interval."""
    return RISK / max((policies - 1) * looks, 2)


@dataclass(frozen=True)
class WinRates(Estimates):
    """A lucky win rate has a small error too, so its bounds are Wilson's."""

    votes: Array  # the independent ones that each is worth

    def bounds(self, tail: float = 0.025) -> tuple[Array, Array]:
        rate = self.mean.clip(0, 1)
        doubt = stdtrit(self.dof, 1 - tail) ** 2 / self.votes
        centre = (rate + doubt / 2) / (1 + doubt)
        half = np.sqrt(doubt * rate * (1 - rate) + doubt**2 / 4) / (1 + doubt)
        return centre - half, centre + half


@dataclass(frozen=True)
class Readings:
    """A cumulant's terms, from which any policy's value or any paired difference follows.

    A contrast is a column of coefficients over the K policies: one policy's value, or a difference of two.
    """

    terms: Array  # [N, K]
    weights: Array  # [N, K]; zero for a value that is known exactly
    clusters: Indices
    propensities: Array  # of having a reading
    spread: float  # how far off a single reading usually is; 0 where there is no such figure
    labelled: Mask | None = None  # which replies have a reading, if not all do
    votes: bool = False  # whether the values are win rates
    unaided: float = 1.0  # how much further off a reading is with no prediction to help it

    def of(self, contrasts: Array) -> Estimates:
        """Cluster-robust errors, moderated towards the usual spread, and so with more degrees of freedom."""
        found = clustered_means(self.terms @ contrasts, self.clusters, satterthwaite=not self.votes)
        own = self._own_share(contrasts)
        seen = own * found.error**2
        variance = seen + (1 - own) * self.spread**2 * self.unit_variance(contrasts)
        dof = found.dof / np.maximum(seen / (variance + TINY**2), 1e-3) ** 2
        if not self.votes:  # the spread is then itself an estimate
            read = self.clusters if self.labelled is None else self.clusters[self.labelled]
            dof = dof.clip(max=len(np.unique(read)) - 1)
        return Estimates(found.mean, np.sqrt(variance), dof)

    @cached_property
    def values(self) -> Estimates:
        each = np.eye(self.terms.shape[1])
        found = self.of(each)
        if not self.votes:
            return found
        own = self._own_share(each)
        rate = found.mean.clip(0, 1)
        variance = own * rate * (1 - rate) + (1 - own) * self.spread**2  # of one vote, moderated alike
        return WinRates(found.mean, found.error, found.dof, variance / (found.error**2 + TINY**4))

    def with_pooled_spread(self) -> "Readings":
        """For readings that have no natural scale: as far off as the policies' are on average."""
        errors = clustered_means(self.terms, self.clusters).error
        units = self.unit_variance(np.eye(len(errors)))
        return replace(self, spread=float(np.sqrt((errors**2).sum() / (units.sum() + TINY))))

    def gaps(self, pairs: list[tuple[int, int]]) -> Estimates:
        return self.of(differences(pairs, self.terms.shape[1]))

    def ahead(self, pairs: list[tuple[int, int]], looks: int = 1) -> list[bool]:
        """Whether each first is clearly above its second. A win rate meets the start by its own bounds."""
        risk = claim_risk(self.terms.shape[1], looks)
        clear = (self.gaps(pairs).bounds(risk)[0] > 0).tolist()
        if not self.votes:
            return clear
        low, high = self.values.bounds(risk)
        return [gap if a and b else bool(low[a] > high[b]) for (a, b), gap in zip(pairs, clear)]

    def contenders(self, among: list[int], looks: int) -> list[int]:
        """Those that are not clearly behind the highest of them."""
        top = max(among, key=self.values.mean.__getitem__, default=0)
        return [k for k, behind in zip(among, self.ahead([(top, k) for k in among], looks)) if not behind]

    def unit_variance(self, contrasts: Array) -> Array:
        """Of the estimates, if every reading were off by 1 and no prediction helped: [P]."""
        return (1 / self.propensities) @ (self.weights @ contrasts) ** 2 / len(self.weights) ** 2

    def _own_share(self, contrasts: Array) -> Array:
        """The say that an estimate's own readings have in its variance, by how many bear on it."""
        squares = (self.weights @ contrasts / self.propensities[:, None]) ** 2
        count = (self.propensities @ squares) ** 2 / (self.propensities @ squares**2 + TINY**2)
        return count / (count + PRIOR_READINGS) if self.spread else np.ones(len(count))
