"""The learned GVF: a Bayesian linear regression of a reply's label on its cheap signals and likely author.

Averaged over all of a policy's replies, labelled or not, it gives that policy's estimate, and so the pick.
Fitted without a reply's own prompt, it is the g of the doubly robust intervals, which hold whatever it says.
"""

from dataclasses import dataclass, replace

import numpy as np

from ...reward_model.metrics.statistics import TINY, cluster_sums
from . import prior
from .belief import Belief
from .estimator import Array, Indices

FURTHEST = 5  # deviations, at which a signal is cut off
OVERLAP_RIDGE = 0.25  # without it, twins could not be told from their mixture

# What no regression explains of a label: its variance in the prior's unit, and the share owed to the prompt.
SCORE_NOISE = (0.5, 0.2)
VOTE_NOISE = (3.0, 0.1)
LEAST_NOISE = 1e-4  # keeps the systems well conditioned
FEWEST_DOF = 8  # fewer residuals may all be small by luck


@dataclass(frozen=True)
class Regression:
    """Its D features are the signals, the K authors and an intercept."""

    replies: Array  # [N, D]
    policies: Array  # [K, D], the mean of each one's replies
    clusters: Indices  # [N]
    prior: Belief  # of the coefficients
    votes: bool = False

    @classmethod
    def build(
        cls, log_probs: Array, weights: Array, clusters: Indices, signals: dict[str, Array], ordered: bool
    ) -> "Regression":
        """For scores. `ordered` says that the policies are the steps of one training."""
        averages = (weights / (weights.sum(0) + TINY)).T
        authors = weights / weights.sum(1, keepdims=True)
        # An author's coefficient is then its own gain, however much its replies are like the others'.
        overlap = (1 - OVERLAP_RIDGE) * averages @ authors + OVERLAP_RIDGE * np.eye(len(averages))
        authors = authors @ np.linalg.inv(overlap)
        columns = [_standard(values, values) for values in signals.values()]
        replies = np.column_stack([*columns, authors, np.ones(len(authors))])
        policies = averages @ replies
        reward_gains = None
        if "reward" in signals:
            # A policy's mean reward is noisy too, so it is itself estimated, from the authors alone.
            column = list(signals).index("reward")
            plain = cls.build(log_probs, weights, clusters, {}, ordered)
            policies[:, column] = plain.values(replies[:, column]).mean
            reward_gains = policies[:, column] - policies[0, column]
        gains = prior.of_gains(prior.distances(log_probs, averages), overlap, reward_gains, ordered)
        is_reward = [name == "reward" for name in signals]
        return cls(replies, policies, clusters, prior.of_coefficients(is_reward, gains))

    def against_start(self, signals: dict[str, Array], opposing: dict[str, Array]) -> "Regression":
        """For votes: each reply less its opponent, and each policy less the start."""
        theirs = np.tile(self.policies[0], (len(self.replies), 1))
        for column, (name, own) in enumerate(signals.items()):
            if name in opposing:
                theirs[:, column] = _standard(opposing[name], own)
        gains = self.policies - self.policies[0]
        return replace(self, replies=self.replies - theirs, policies=gains, votes=True)

    def scale(self, labels: Array) -> tuple[float, float]:
        """The prior's zero and unit, in the labels' terms. NaN is no label."""
        return (0.5, 0.25) if self.votes else (float(np.nanmean(labels)), float(np.nanstd(labels)) + TINY)

    def values(self, labels: Array) -> Belief:
        """The posterior of each policy's value."""
        zero, unit = self.scale(labels)
        return self.prior.given(*self._whitened((labels - zero) / unit)).of(unit * self.policies, zero)

    def predictions(self, labels: Array) -> Array:
        """Each reply's label, by a ridge regression that is cross-fitted on the other prompts."""
        zero = 0.5 * self.votes
        x, y = self._whitened(labels - zero)
        labelled = self.clusters[~np.isnan(labels)]
        grams, _ = cluster_sums(x[:, :, None] * x[:, None], labelled)
        moments, _ = cluster_sums(x * y[:, None], labelled)
        # A fit without each labelled prompt, and last a fit with all, for the prompts that have no label.
        grams, moments = (
            np.concatenate([part.sum(0) - part, part.sum(0)[None]]) for part in (grams, moments)
        )
        room = self.prior.second_moment
        fits = np.linalg.solve(np.eye(len(room)) + room @ grams, room @ moments[:, :, None])[:, :, 0]
        rows = np.where(np.isin(self.clusters, labelled), np.unique(labelled).searchsorted(self.clusters), -1)
        found = zero + (self.replies * fits[rows]).sum(1)
        return found.clip(0, 1) if self.votes else found

    def _whitened(self, labels: Array) -> tuple[Array, Array]:
        """The labelled rows, with independent errors of deviation 1: least squares with random effects."""
        variance, shared = VOTE_NOISE if self.votes else SCORE_NOISE
        known = ~np.isnan(labels)
        table = np.column_stack([self.replies, labels])[known]
        if not self.votes:
            # One candidate that scores far off stretches the unit, which would drown the others' differences.
            variance = min(variance, max(_unexplained(table[:, :-1], table[:, -1]), LEAST_NOISE))
        sums, rows = cluster_sums(table, self.clusters[known])
        sizes = np.bincount(rows)[:, None]
        common = sums / sizes * (1 - (1 + sizes * shared / (1 - shared)) ** -0.5)
        table = (table - common[rows]) / np.sqrt(variance * (1 - shared))
        return table[:, :-1], table[:, -1]


def _unexplained(features: Array, labels: Array) -> float:
    """The share of the labels' variance that least squares leaves, or 1 if they are too few to say."""
    centred = labels - labels.mean()
    fit, _, rank, _ = np.linalg.lstsq(features, centred)
    dof = len(labels) - int(rank)
    if dof < FEWEST_DOF or not np.ptp(labels):
        return 1.0
    return float(((centred - features @ fit) ** 2).sum() / dof / centred.var())


def _standard(values: Array, like: Array) -> Array:
    if not np.ptp(like):
        return np.zeros(len(values))
    return ((values - like.mean()) / like.std()).clip(-FURTHEST, FURTHEST)
