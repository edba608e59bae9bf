"""The leader against the start on pairs that had no part in picking it, and its figures from all labels."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from ...reward_model.metrics.statistics import TINY, Estimates, share, wilson
from .estimator import Array, Indices
from .readings import Mask, Readings

EVEN = 0.5  # the start's win rate against itself
OWN, STARTS, GAIN = (1, 0), (0, 1), (1, -1)  # sums of the leader's value and the start's


def pairs_for(precision: float, risk: float) -> int:
    """That bring a bound at this risk within `precision` of any win rate, if each has a prompt of its own."""
    z = ndtri(1 - risk)
    return math.ceil((z * EVEN / precision) ** 2 + z**2)  # the second term pays for Student's t


@dataclass(frozen=True)
class FreshVotes:
    answers: Array  # 1, 0.5 or 0 each; NaN is no vote
    clusters: Indices
    free: Mask  # equal replies, which tie without being asked
    scores: Array | None = None  # [pairs, 2], the leader's and the start's, from a judge that scores

    @cached_property
    def kept(self) -> Mask:
        """Free ties are never missed, so they are thinned as the other pairs were."""
        answered = ~np.isnan(self.answers)
        rate = 1.0 if self.free.all() else answered[~self.free].mean()
        return answered & (~self.free | (self.free.cumsum() <= rate * self.free.sum()))

    @property
    def wins(self) -> Array:
        return self.answers[self.kept]

    @property
    def readings(self) -> Array:
        """Of the leader's value and of the start's, in the judge's own terms: [pairs, 2]."""
        if self.scores is None:
            return np.column_stack([self.wins, np.full(len(self.wins), EVEN)])
        return self.scores[self.kept]

    @cached_property
    def interval(self) -> tuple[float, float]:
        """Of the mean of `wins`, at 95%."""
        found = share(self.wins, self.clusters[self.kept])
        if found["low"] is None or found["high"] is None:  # one prompt counts once
            return wilson(float(self.wins.mean()), 1)
        return found["low"], found["high"]

    def at_worst(self) -> "FreshVotes":
        """As if each vote that never came were a loss."""
        return replace(self, answers=np.nan_to_num(self.answers)) if self.scores is None else self


def pooled(judge: Readings, policy: int, fresh: FreshVotes | None, sides: tuple[int, int]) -> Estimates:
    """From the looks and the policy's fresh pairs, a sum of its value and the start's: [1]."""
    contrast = np.eye(judge.terms.shape[1])[:, [policy, 0]] @ np.array(sides)[:, None]
    looks = replace(judge, terms=judge.terms @ contrast, weights=judge.weights @ contrast)
    if fresh is None:
        return looks.values
    noise = judge.unaided * float(np.linalg.norm(sides))
    return _joined(looks, fresh.readings @ np.array(sides), fresh.clusters[fresh.kept], noise).values


def against_start(judge: Readings, policy: int, fresh: FreshVotes | None) -> Estimates:
    """Its win rate, or its gain in score: [1]."""
    return pooled(judge, policy, fresh, OWN if judge.votes else GAIN)


def _joined(looks: Readings, fresh: Array, clusters: Indices, noise: float) -> Readings:
    """Each part counts by the labels that it is worth, which does not depend on what the fresh ones say.

    `noise` is a fresh reading's deviation, as a multiple of the looks' spread.
    """
    terms = looks.terms[:, 0]
    pairs = len(fresh)
    rows = len(terms) + pairs
    variance = looks.unit_variance(np.eye(1)).item()
    say = variance / (variance + noise**2 / pairs + TINY)
    mean = (1 - say) * terms.mean() + say * fresh.mean()
    earlier = (1 - say) * rows / len(terms)
    later = say * rows / pairs
    deviations = np.concatenate([earlier * (terms - terms.mean()), later * (fresh - fresh.mean())])
    labelled = np.ones(len(terms), bool) if looks.labelled is None else looks.labelled
    return replace(
        looks,
        terms=(mean + deviations)[:, None],
        weights=np.concatenate([earlier * looks.weights, np.full((pairs, 1), later * noise)]),
        clusters=np.concatenate([looks.clusters, clusters]),
        propensities=np.concatenate([looks.propensities, np.ones(pairs)]),
        labelled=np.concatenate([labelled, np.ones(pairs, bool)]),
    )
