"""An evaluation as arrays: what its looks have found so far, and which replies should be labelled next.

A look is a batch of replies and the labels bought on it. Policy 0 is the starting model. No model runs
here, so the benchmark puts this very code through its thousands of repeats.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ...reward_model.metrics.statistics import TINY
from . import steering
from .belief import Belief
from .estimator import Array, Indices, contributions, corrected, mixture_weights
from .readings import Mask, Readings, claim_risk
from .regression import Regression

MOST_LOOKS = 3
LABELS_A_LOOK = 40
REPLIES_A_PROMPT = 4
FEWEST_LABELS = 8  # fewer cannot tell anything apart: such a budget is left unspent
SHARE_SPREAD = 0.5  # the largest deviation of a reading from 0 to 1


def plan_looks(replies: int, labels: int) -> list[tuple[int, int]]:
    """The replies and labels of each look. Every look loads the models again, so a small budget gets one."""
    looks = min(max(labels // LABELS_A_LOOK, 1), MOST_LOOKS)
    replies = max(replies, labels)
    return [((replies + look) // looks, (labels + look) // looks) for look in range(looks)]


def prompt_slots(replies: int) -> Indices:
    """Numbers the prompts of a look's replies. Those of one prompt share its tokens, and an opponent."""
    return np.arange(replies) // min(max(replies // 16, 1), REPLIES_A_PROMPT)


@dataclass(frozen=True)
class EvalBatch:
    log_probs: Array  # [N, K]
    shares: Array  # [K], of the mixture that was sampled
    clusters: Indices  # [N]
    signals: dict[str, Array]  # [N] each: the cheap cumulants
    opposing: dict[str, Array]  # the same of each reply's opponent, where the judge votes
    # These are [N], or empty if no reply went to the judge.
    propensities: Array = field(default_factory=lambda: np.zeros(0))  # of going to the judge
    labels: Array = field(default_factory=lambda: np.zeros(0))  # NaN where there is none
    asked: Mask = field(default_factory=lambda: np.zeros(0, bool))  # whether the judge was shown it
    free: Mask = field(default_factory=lambda: np.zeros(0, bool))  # whether its label needs no judge

    def labelled(
        self, propensities: Array, picked: Indices, answers: Array, free: Mask | None = None
    ) -> "EvalBatch":
        """With the `answers` on the `picked` replies, of which NaN is one that never came."""
        labels = np.full(len(propensities), np.nan)
        labels[picked] = answers
        free = np.zeros(len(labels), bool) if free is None else free
        asked = np.isin(np.arange(len(labels)), picked) & ~free
        return replace(self, propensities=propensities, labels=labels, asked=asked, free=free)

    @property
    def unanswered(self) -> Mask:
        return self.asked & np.isnan(self.labels)

    @property
    def response_rate(self) -> float:
        if not self.asked.any():
            return float(len(self.labels) > 0)
        return float(1 - self.unanswered.sum() / self.asked.sum())


@dataclass(frozen=True)
class Study:
    looks: list[EvalBatch]
    votes: bool  # whether a label is a win over the starting model's reply, and not a score
    planned: int = 1  # looks in all
    max_kl: float | None = None
    ordered: bool = False  # whether the policies are the steps of one training, in order

    def including(self, look: EvalBatch) -> "Study":
        return replace(self, looks=[*self.looks, look])

    @property
    def policies(self) -> int:
        return len(self.looks[0].shares)

    @cached_property
    def log_probs(self) -> Array:
        return np.concatenate([look.log_probs for look in self.looks])

    @cached_property
    def weights(self) -> Array:
        return np.concatenate([mixture_weights(look.log_probs, look.shares) for look in self.looks])

    @cached_property
    def signals(self) -> dict[str, Array]:
        return _joined([look.signals for look in self.looks])

    @cached_property
    def clusters(self) -> Indices:
        return np.concatenate([look.clusters for look in self.looks])

    @cached_property
    def comparable(self) -> list[bool]:
        """Whether a policy's replies have a probability under the starting model, and so a KL."""
        return (np.isfinite(self.log_probs) == np.isfinite(self.log_probs[:, :1])).all(0).tolist()

    @cached_property
    def kl(self) -> Readings:
        finite = np.nan_to_num(self.log_probs, neginf=0)
        terms = contributions(self.weights, finite - finite[:, :1], self.clusters)
        return Readings(terms, self.weights, self.clusters, np.ones(len(terms)), 0.0)

    def signal(self, name: str) -> Readings:
        values = self.signals[name]
        terms = contributions(self.weights, values, self.clusters, values)
        found = Readings(terms, self.weights, self.clusters, np.ones(len(terms)), SHARE_SPREAD)
        return found if name == "finished" else found.with_pooled_spread()

    def within(self, max_kl: float | None) -> list[int]:
        """The starting model, and the policies that are no further from it than this."""
        if max_kl is None:
            return list(range(self.policies))
        return [k for k, kl in enumerate(self.kl.values.mean) if self.comparable[k] and kl <= max_kl]

    @cached_property
    def judge(self) -> Readings | None:
        """From the looks that the judge answered. None until it has answered on two prompts.

        Within a look, a label that never came is taken to be missing at random: the propensities are scaled
        by the look's response rate, and the look counts in proportion to it.
        """
        rates = np.concatenate([np.full(len(look.clusters), look.response_rate) for look in self.looks])
        heard = rates > 0
        labels = self._labels[heard]
        clusters = self.clusters[heard]
        if len(np.unique(clusters[~np.isnan(labels)])) < 2:
            return None
        propensities = np.concatenate(
            [
                look.propensities * np.where(look.free, 1, look.response_rate)
                for look in self.looks
                if look.response_rate
            ]
        )
        predictions = self._regression.predictions(self._labels)[heard]
        values = corrected(predictions, labels, propensities)
        terms = contributions(self.weights[heard], values, clusters, predictions)

        say = (rates[heard] / rates[heard].mean())[:, None]
        centre = (say * terms).mean(0)
        terms = centre + say * (terms - centre)
        weights = say * self.weights[heard]
        if self.votes:  # against itself, the starting model wins exactly half
            terms[:, 0] = 0.5
            weights[:, 0] = 0.0
        found = Readings(terms, weights, clusters, propensities, SHARE_SPREAD, ~np.isnan(labels), self.votes)
        if self.votes:
            return found
        found = found.with_pooled_spread()
        scatter = np.nanstd(labels - centre[weights.argmax(1)])
        return replace(found, unaided=max(float(scatter) / (found.spread + TINY), 1))

    @property
    def answered(self) -> int:
        """The replies on which the judge gave a label."""
        return sum(int(look.asked.sum()) for look in self.looks) - self.unanswered

    @property
    def unanswered(self) -> int:
        return sum(int(look.unanswered.sum()) for look in self.looks)

    @property
    def is_flat(self) -> bool:
        """Whether every label is a tie, or the same score. It needs a judge."""
        given = self._labels[~np.isnan(self._labels)]
        return bool((given == (0.5 if self.votes else given[0])).all())

    def imputing(self, label: float) -> "Study":
        """As if each label that never came were this one. With 0 and 1, Manski's bounds on a win rate."""
        if not self.unanswered:
            return self
        looks = [replace(look, labels=np.where(look.unanswered, label, look.labels)) for look in self.looks]
        return replace(self, looks=looks)

    @property
    def has_reward(self) -> bool:
        return "reward" in self.signals

    @property
    def unit(self) -> float:
        """The prior's, in the judge's terms."""
        return self._regression.scale(self._labels)[1]

    @cached_property
    def prior(self) -> Belief:
        """Of each policy's value, from all but the labels, if no training went wrong. It has no scale."""
        found = self._regression.prior.of(self._regression.policies)
        return Belief(found.means[:1], found.covariances[:1], np.ones(1))

    @cached_property
    def belief(self) -> Belief:
        """Of each policy's value. It needs a judge."""
        return self._regression.values(self._labels)

    @property
    def settled(self) -> bool:
        """Whether one policy is clearly ahead of all others that may be recommended."""
        if self.judge is None or self.answered < FEWEST_LABELS:
            return False
        return len(self.judge.contenders(self.within(self.max_kl), self.planned)) == 1

    @property
    def risk(self) -> float:
        """Of the test that verifies the leader. Scores are often skewed, which flatters a t test."""
        return claim_risk(self.policies, self.planned) / (1 if self.votes else 2)

    def forecast(self) -> float:
        """The labels that round robin would need for each of ours, by sharing alone. It needs no label."""
        weights = self.weights[:, self.votes :]
        weights = weights / (weights.mean(0) + TINY)
        return float(weights.shape[1] * np.mean(np.sqrt(np.mean(weights**2, axis=1))) ** -2)

    def choose(self, labels: int, rng: np.random.Generator) -> tuple[Array, Indices]:
        """In the last look, each reply's propensity, and those that go to the judge. The need is Σ w²."""
        weights = self.weights[-len(self.looks[-1].clusters) :]
        propensities = steering.label_propensities((weights[:, self.votes :] ** 2).sum(1), labels)
        return propensities, steering.allot(propensities, weights.argmax(1), rng)

    @cached_property
    def _labels(self) -> Array:
        return np.concatenate(
            [look.labels if len(look.labels) else np.full(len(look.clusters), np.nan) for look in self.looks]
        )

    @cached_property
    def _regression(self) -> Regression:
        found = Regression.build(self.log_probs, self.weights, self.clusters, self.signals, self.ordered)
        if not self.votes:
            return found
        return found.against_start(self.signals, _joined([look.opposing for look in self.looks]))


def _joined(parts: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
