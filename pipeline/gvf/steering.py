"""Who writes each reply, and which replies go to the judge: those on which the estimates are noisiest."""

import numpy as np

from ...reward_model.metrics.statistics import TINY
from .estimator import Array, Indices


def take_turns(policies: int, replies: int, rng: np.random.Generator) -> Indices:
    """Each reply's author. All write once before any writes again, so a prompt seldom has one twice."""
    turns = np.tile(np.arange(policies), (-(-replies // policies), 1))
    return rng.permuted(turns, axis=1).ravel()[:replies]


def label_propensities(need: Array, labels: int) -> Array:
    """GVFExplorer's rule, q ∝ √need, and at most 1. They sum to `labels`."""
    wish = np.sqrt(need) + TINY
    propensities = np.ones(len(wish))
    sure = np.zeros(len(wish), bool)
    while labels < len(wish):
        propensities[~sure] = wish[~sure] * (labels - sure.sum()) / wish[~sure].sum()
        if propensities.max() <= 1:
            break
        sure |= propensities >= 1
        propensities[sure] = 1
    return propensities


def allot(propensities: Array, strata: Indices, rng: np.random.Generator) -> Indices:
    """Systematic sampling: each row by its propensity, and each stratum within one of its due. Shuffled."""
    order = np.argsort(strata + rng.random(len(strata)))
    points = rng.random() + np.arange(round(propensities.sum()))
    places = np.searchsorted(propensities[order].cumsum(), points, side="right")
    return rng.permutation(order[places.clip(max=len(order) - 1)])
