"""The judge's figures: each is the belief's estimate, kept within an interval from the labels alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...reward_model.metrics.statistics import Estimates
from .decision import Decision
from .estimator import Array
from .fresh import EVEN, OWN, STARTS, against_start, pooled
from .readings import Readings
from .study import Study


def table(found: Estimates, believed: Array | None = None) -> Array:
    """Estimate, low and high: [P, 3]."""
    low, high = found.bounds()
    return np.column_stack([(found.mean if believed is None else believed).clip(low, high), low, high])


@dataclass(frozen=True)
class JudgeFigures:
    """Wherever the challenger meets the start, they give the one result."""

    study: Study
    judge: Readings
    decision: Decision

    @cached_property
    def against_start(self) -> Array:
        """The challenger's win rate or gain in score, from all the labels that bear on it: [3].

        Picking the best flatters it, so the lower bound is that of the test that verifies it.
        """
        challenger = self.decision.challenger
        found = against_start(self.judge, challenger, self.decision.fresh)
        low = found.bounds(self.study.risk)[0].item()
        high = found.bounds()[1].item()
        believed = (
            self._believed[challenger] if self.judge.votes else self.values[challenger, 0] - self.values[0, 0]
        )
        return np.array([np.clip(believed, low, high), low, high])

    @cached_property
    def values(self) -> Array:
        """[K, 3]."""
        challenger = self.decision.challenger
        rows = table(self.judge.values, self._believed)
        if self.judge.votes:
            rows[challenger] = self.against_start
        else:
            for k, sides in ((challenger, OWN), (0, STARTS)):
                rows[k] = table(
                    pooled(self.judge, challenger, self.decision.fresh, sides), self._believed[[k]]
                )
        return rows

    @cached_property
    def unbiased(self) -> Array:
        """The values by the labels alone, with no pull from the reward or from other candidates: [K]."""
        challenger = self.decision.challenger
        means = self.judge.values.mean.copy()
        for k, sides in ((challenger, OWN), (0, STARTS)):
            means[k] = pooled(self.judge, challenger, self.decision.fresh, sides).mean.item()
        return means.clip(self.values[:, 1], self.values[:, 2])

    def gaps(self, pairs: list[tuple[int, int]]) -> Array:
        """[pairs, 3]."""
        estimates = self.values[:, 0]
        rows = table(self.judge.gaps(pairs), np.array([estimates[a] - estimates[b] for a, b in pairs]))
        for row, (first, second) in enumerate(pairs):
            if second == 0 and self.judge.votes:
                rows[row] = self.values[first] - EVEN
            elif second == 0 and first == self.decision.challenger:
                rows[row] = self.against_start
        return rows

    @cached_property
    def _believed(self) -> Array:
        return (self.decision.belief or self.study.belief).mean
