"""A pool of real replies as a world whose truth is exact, and the simple ways of evaluating in it.

For each prompt, a policy chooses among that prompt's pooled replies in proportion to its importance weights.
Votes are the noisy ones of `teams.py`, and scores are the team's own.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.special import expit, stdtrit
from teams import CARELESS, SURENESS, usual_gap

from prefloop.pipeline.gvf.estimator import Array, Indices, mixture_weights
from prefloop.reward_model.metrics.statistics import wilson

BASELINE_REPEATS = 4000


@dataclass(frozen=True)
class World:
    policies: Array  # [prompts, replies, K]
    worth: Array  # [prompts, replies], in usual gaps
    signals: dict[str, Array]  # likewise
    votes: bool = True
    answered: float = 1.0  # the share of pairs
    shared: bool = True  # whether a reply is scored under the policies that did not write it

    @classmethod
    def load(cls, path: Path) -> "World":
        signals = dict(np.load(path))
        log_probs = signals.pop("log_probs")
        worth = signals.pop("worth")
        count = log_probs.shape[2]
        weights = mixture_weights(log_probs.reshape(-1, count), np.full(count, 1 / count))
        weights = weights.reshape(log_probs.shape) + 1e-300
        policies = weights / weights.sum(1, keepdims=True)
        return cls(policies, worth / usual_gap(worth[:, ::count]), signals)

    @property
    def count(self) -> int:
        return self.policies.shape[2]

    @cached_property
    def wins(self) -> Array:
        return CARELESS / 2 + (1 - CARELESS) * expit(
            SURENESS * (self.worth[:, :, None] - self.worth[:, None])
        )

    def means(self, values: Array) -> Array:
        return np.einsum("prk,pr->k", self.policies, values) / len(values)

    @cached_property
    def truth(self) -> Array:
        if not self.votes:
            return self.means(self.worth)
        return self.means(np.einsum("pro,po->pr", self.wins, self.policies[:, :, 0]))

    @cached_property
    def _ladder(self) -> Array:
        """Every prompt's and policy's cumulative probabilities, end to end, so that one search draws all."""
        cumulative = self.policies.cumsum(1).clip(max=1).transpose(0, 2, 1).reshape(-1, self.worth.shape[1])
        return (cumulative + np.arange(len(cumulative))[:, None]).ravel()

    def draw(self, prompts: Indices, authors: Indices | int, rng: Generator) -> Indices:
        rows = prompts * self.count + authors
        return self._ladder.searchsorted(rows + rng.random(rows.shape)) % self.worth.shape[1]

    def log_probs(self, prompts: Indices, replies: Indices, authors: Indices) -> Array:
        scored = np.eye(self.count, dtype=bool)[authors] | self.shared
        return np.where(scored, np.log(self.policies[prompts, replies]), -np.inf)

    def label(self, prompts: Indices, ours: Indices, theirs: Indices, rng: Generator) -> Array:
        if not self.votes:
            return self.worth[prompts, ours]
        votes = (rng.random(ours.shape) < self.wins[prompts, ours, theirs]).astype(float)
        return np.where(rng.random(ours.shape) < self.answered, votes, np.nan)

    def only(self, kept: list[int]) -> "World":
        return replace(self, policies=self.policies[:, :, kept])

    def gamed(self) -> "World":
        """The judge takes three usual gaps off what the last checkpoint favours. The reward stays."""
        return replace(self, worth=self.worth - 3 * (self.policies.argmax(2) == self.count - 1))

    def levelled(self) -> "World":
        """The reward is as it was, but to the judge every checkpoint is exactly as good as the start."""
        changes = (self.policies - self.policies[:, :, :1]).reshape(-1, self.count)
        gained = changes @ np.linalg.lstsq(changes, self.worth.ravel())[0]
        return replace(self, worth=(self.worth - gained.reshape(self.worth.shape)) * (not self.votes))


def shared_labels(world: World, arms: Indices, each: int, rng: Generator) -> Array:
    """On prompts and opponents that all share: [repeats, arms, each]. arms: [repeats, arms]."""
    prompts = rng.integers(len(world.worth), size=(len(arms), 1, each))
    replies = world.draw(prompts, arms[:, :, None], rng)
    return world.label(prompts, replies, world.draw(prompts, 0, rng), rng)


def baseline(world: World, budget: int, rng: Generator, halving: bool) -> Indices:
    """The picks of round robin, or of successive halving, which keeps the labels of its earlier rounds.

    Ties go to the later checkpoint. Votes are not spent on the start, whose win rate is known.
    """
    arms = np.tile(np.arange(world.votes, world.count), (BASELINE_REPEATS, 1))
    rounds = int(np.ceil(np.log2(arms.shape[1]))) if halving else 1
    totals = 1e-9 * arms
    seen = 0
    for left in range(rounds, 0, -1):
        each = max(budget // left // arms.shape[1], 1)
        budget -= each * arms.shape[1]
        seen += each
        totals = totals + shared_labels(world, arms, each, rng).sum(2)
        kept = np.argsort(-totals)[:, : -(-arms.shape[1] // 2) if left > 1 else 1]
        arms, totals = (np.take_along_axis(part, kept, 1) for part in (arms, totals))
    return np.where(world.votes & (totals[:, 0] / seen < 0.5), 0, arms[:, 0])


def baseline_regret(world: World, budget: int) -> float:
    """Of the better of the two."""
    picks = (baseline(world, budget, np.random.default_rng(0), halving) for halving in (False, True))
    return min(float(world.truth.max() - world.truth[each].mean()) for each in picks)


def round_robin_error(world: World, labels: float) -> float:
    """The mean squared error of the values that are not known beforehand. Exact."""
    squares = world.truth if world.votes else world.means(world.worth**2)
    return float((squares - world.truth**2)[world.votes :].sum() / labels)


def round_robin_intervals(world: World, labels: float) -> tuple[Array, Array]:
    """Each value's mean width at 95%, Wilson's for votes and Student's for scores, and its coverage."""
    arms = np.tile(np.arange(world.votes, world.count), (BASELINE_REPEATS // 4, 1))
    each = labels / arms.shape[1]
    count = round(each)
    read = shared_labels(replace(world, answered=1), arms, count, np.random.default_rng(0))
    if world.votes:
        bounds = np.array([wilson(wins / count, count) for wins in range(count + 1)])
        low, high = bounds[read.sum(2).astype(int)].transpose(2, 0, 1)
    else:
        reach = stdtrit(count - 1, 0.975) * read.std(2, ddof=1) / np.sqrt(count)
        low, high = read.mean(2) - reach, read.mean(2) + reach
    truth = world.truth[world.votes :]
    return (high - low).mean(0) * np.sqrt(count / each), ((low <= truth) & (truth <= high)).mean(0)
