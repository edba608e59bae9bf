"""Intervals and verdicts when pairs go unanswered, in simulations whose truth is exact."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from prefloop.pipeline.gvf.decision import decide
from prefloop.pipeline.gvf.steering import take_turns
from prefloop.pipeline.gvf.study import EvalBatch, Study, plan_looks, prompt_slots

FEATURE = np.random.default_rng(1).normal(size=100)  # of each possible reply


class World:
    """Policies that move along one feature. A vote is a Bradley-Terry coin; equal replies tie."""

    def __init__(self, step, slope, replies=100, count=3, shared=True):
        self.count = count
        self.shared = shared
        self.feature = FEATURE[:replies]
        self.policies = softmax(self.feature[:, None] * np.arange(count) * step, axis=0)
        self.wins = expit(slope * (self.feature[:, None] - self.feature))
        self.truth = self.policies.T @ self.wins @ self.policies[:, 0]

    def draw(self, authors, rng):
        return (self.policies.cumsum(0)[:-1, authors] < rng.random(len(authors))).sum(0)

    def study(self, answered, rng):
        """The default budget's two looks. `answered(votes, look)` is each one's probability."""
        plan = plan_looks(256, 96)
        study = Study([], votes=True, planned=len(plan))
        for number, (size, labels) in enumerate(plan):
            if number and study.settled:
                break
            shares = np.full(self.count, 1 / self.count)
            slots = prompt_slots(size)
            authors = take_turns(self.count, size, rng)
            ours = self.draw(authors, rng)
            log_probs = np.where(
                self.shared | np.eye(self.count, dtype=bool)[authors], np.log(self.policies[ours]), -np.inf
            )
            theirs = self.draw(np.zeros(slots[-1] + 1, int), rng)[slots]
            margins = self.feature[ours] - self.feature[theirs] + rng.normal(size=size)
            look = EvalBatch(log_probs, shares, slots + 1000 * number, {"reward": margins}, {})
            votes = (rng.random(size) < self.wins[ours, theirs]).astype(float)
            votes[rng.random(size) >= answered(votes, number)] = np.nan
            votes[ours == theirs] = 0.5
            propensities, picked = study.including(look).choose(labels, rng)
            study = study.including(look.labelled(propensities, picked, votes[picked], ours == theirs))
        return study


def coverage(world, rates, repeats=1000):
    """Of two values, as shown, and of their difference, where there is an interval. And the mean width."""
    rng = np.random.default_rng(0)
    first, last = world.truth[[1, -1]]
    truth = np.array([first, last, last - first])
    studies = [world.study(lambda _, look: rates[look], rng) for _ in range(repeats)]
    bounds = [
        np.column_stack([np.array(judge.values.bounds())[:, [1, -1]], judge.gaps([(-1, 1)]).bounds()])
        for study in studies
        if (judge := study.judge)
    ]
    assert len(bounds) > 0.9 * repeats
    low, high = np.array(bounds).transpose(1, 0, 2)
    return ((low <= truth) & (truth <= high)).mean(0), (high - low)[:, 1].mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "world",
    [World(step=0.5, slope=0), World(step=0.4, slope=1, count=9, shared=False)],
    ids=["three close policies and coin tosses", "nine that share nothing"],
)
def test_intervals_cover_and_widen_as_fewer_pairs_are_answered(world):
    covered, widths = zip(*(coverage(world, (rate, rate)) for rate in (0.05, 0.25, 1)))
    assert np.min(covered) >= 0.93
    assert widths[0] > widths[1] > widths[2] and widths[2] < 0.25 * world.count**0.5


@pytest.mark.slow
@pytest.mark.parametrize("rates", [(1, 0.05), (0.05, 1), (0.25, 0.25)])
def test_neither_uneven_looks_nor_free_ties_mislead(rates):
    covered, _ = coverage(World(step=1, slope=3, replies=4), rates, repeats=400)
    assert covered.min() >= 0.93


@pytest.mark.slow
def test_skipping_the_lost_pairs_verifies_nothing():
    rng = np.random.default_rng(0)
    world = World(step=0.5, slope=0)
    studies = [world.study(lambda votes, _: np.where(votes, 1, 0.1), rng) for _ in range(200)]
    decisions = [decide(study, "sab") for study in studies]
    assert np.mean([decision.winner != 0 for decision in decisions]) > 0.9  # the votes themselves do mislead
    assert np.mean([decision.verified for decision in decisions]) <= 0.05


def test_a_few_skips_do_not_stop_a_clear_winner_being_verified():
    rng = np.random.default_rng(0)
    study = World(step=1.5, slope=3).study(lambda *_: 0.93, rng)
    decision = decide(study, "sab")
    assert study.unanswered and decision.winner and decision.verified
