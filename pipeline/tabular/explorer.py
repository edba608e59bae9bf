"""GVFExplorer (Jain, Hanna and Precup, 2024): learn many GVFs from one adaptive behaviour policy.

Beside each GVF's action values Q it learns M, the variance of the return, and it acts by

    mu(a|s) proportional to sqrt(sum over GVFs of pi(a|s)^2 * M(s, a)).

The baselines change only how actions are chosen: all of them update every GVF from every step.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numba import njit
from numpy.random import Generator, default_rng

from .episodes import Episode, Simulator, draw, policy_mean, sample_episode
from .gvf import GVF, check_coverage, exact_values
from .learning import check_fractions
from .mdp import END, MDP, Floats, Ints

Behaviour = Literal["explorer", "round_robin", "mean", "uniform"]

START_Q, START_M = 1.0, 5.0
MIN_M, MIN_PROBABILITY = 1e-4, 1e-3
MAX_M = 1e100  # the variance of an importance-sampled return can be infinite


class Rule(NamedTuple):
    """How Q and M are updated. Both step sizes fall linearly from 1 to these values over `decay_steps`."""

    alpha_q: float = 0.1
    alpha_m: float = 0.8
    decay_steps: int = 500_000
    importance_sampling: bool = False  # Expected Sarsa otherwise


class _Tables(NamedTuple):
    """One row a GVF."""

    policies: Floats  # [gvfs, states, actions], as are q and m
    q: Floats
    m: Floats
    where: Floats  # [gvfs, states, actions, outcomes]
    means: Floats  # [gvfs], as are sds and drifts
    sds: Floats
    drifts: Floats


class Run(NamedTuple):
    steps: Ints  # [checkpoints], each at the end of an episode
    errors: Floats  # [checkpoints], mean squared error of the values over states and GVFs
    values: Floats  # [gvfs, states]
    variances: Floats  # [gvfs, states, actions], M
    behaviour: Floats  # [states, actions], the last one, or round robin's mean
    means: Floats  # [gvfs], each cumulant's mean after its drift


class Learner:
    """A set of GVFs on one MDP. It solves them exactly once, to score any number of runs."""

    def __init__(self, mdp: MDP, gvfs: Sequence[GVF], max_steps: int = 500) -> None:
        if not gvfs:
            raise ValueError("give at least one GVF")
        self.mdp, self.gvfs, self._sim = mdp, gvfs, Simulator.of(mdp, max_steps)
        # Values are linear in a cumulant's mean, so one solve serves wherever it drifts.
        units = [replace(gvf, cumulant=replace(gvf.cumulant, mean=1.0)) for gvf in gvfs]
        self._unit_values = np.stack([exact_values(mdp, gvf) for gvf in units])

    def run(
        self, behaviour: Behaviour, steps: int, rule: Rule, *, checkpoints: int = 1, seed: int = 0
    ) -> Run:
        """Learn from scratch. It releases the GIL, so threads can run several seeds at once."""
        check_fractions(alpha_q=rule.alpha_q, alpha_m=rule.alpha_m)
        if not 1 <= checkpoints <= steps:
            raise ValueError(f"checkpoints must be between 1 and steps, not {checkpoints} for {steps} steps")
        tables, rng, adapt = self._fresh_tables(), default_rng(seed), behaviour == "explorer"
        turns = self._behaviours(behaviour, tables)
        if rule.importance_sampling:
            for turn in turns:
                check_coverage(self.mdp, tables.policies.mean(axis=0), turn)

        step = episodes = 0
        reached, errors = np.zeros(checkpoints, dtype=np.int64), np.zeros(checkpoints)
        for i in range(checkpoints):
            until = steps * (i + 1) // checkpoints
            step, episodes = _learn(self._sim, tables, turns, adapt, rule, step, episodes, until, rng)
            truth = tables.means[:, None] * self._unit_values
            reached[i], errors[i] = step, np.mean((_values(tables) - truth) ** 2)
        return Run(reached, errors, _values(tables), tables.m, turns.mean(axis=0), tables.means)

    def _fresh_tables(self) -> _Tables:
        policies = np.array([gvf.policy for gvf in self.gvfs], dtype=np.float64)
        cumulants = [gvf.cumulant for gvf in self.gvfs]
        return _Tables(
            policies,
            q=np.full(policies.shape, START_Q),
            m=np.full(policies.shape, START_M),
            where=np.array([c.where for c in cumulants], dtype=np.float64),
            means=np.array([c.mean for c in cumulants], dtype=np.float64),
            sds=np.array([c.sd for c in cumulants], dtype=np.float64),
            drifts=np.array([c.drift for c in cumulants], dtype=np.float64),
        )

    def _behaviours(self, behaviour: Behaviour, tables: _Tables) -> Floats:
        """[turns, states, actions]: the policies to follow, one episode each in turn."""
        match behaviour:
            case "explorer":
                mu = self.mdp.uniform_policy()
                _follow_variance(mu, tables.policies, tables.m, np.arange(self.mdp.n_states))
                return mu[None]
            case "round_robin":
                return tables.policies
            case "mean":
                return tables.policies.mean(axis=0, keepdims=True)
            case "uniform":
                return self.mdp.uniform_policy()[None]
        raise ValueError(f"unknown behaviour {behaviour!r}: use explorer, round_robin, mean or uniform")


def _values(tables: _Tables) -> Floats:
    return (tables.policies * tables.q).sum(axis=2)


@njit(nogil=True)
def _learn(
    sim: Simulator,
    tables: _Tables,
    turns: Floats,
    adapt: bool,
    rule: Rule,
    step: int,
    episodes: int,
    until: int,
    rng: Generator,
) -> tuple[int, int]:
    """Run whole episodes until the step count reaches `until`; return the new counts."""
    while step < until:
        mu = turns[episodes % len(turns)]
        episode = sample_episode(sim, mu, rng)
        left = 1 - step / rule.decay_steps if step < rule.decay_steps else 0.0
        alpha_q, alpha_m = rule.alpha_q + left * (1 - rule.alpha_q), rule.alpha_m + left * (1 - rule.alpha_m)
        for i in range(len(tables.q)):
            _update(tables, i, episode, mu, sim.gamma, alpha_q, alpha_m, rule.importance_sampling, rng)
            tables.means[i] += tables.drifts[i] * np.sqrt(len(episode.states)) * rng.standard_normal()
        if adapt:
            _follow_variance(mu, tables.policies, tables.m, episode.states)
        step, episodes = step + len(episode.states), episodes + 1
    return step, episodes


@njit(error_model="numpy")
def _update(
    tables: _Tables,
    i: int,
    episode: Episode,
    mu: Floats,
    gamma: float,
    alpha_q: float,
    alpha_m: float,
    importance_sampling: bool,
    rng: Generator,
) -> None:
    """Update Q and M of GVF `i` from each step of an episode that followed `mu`."""
    pi, q, m, where = tables.policies[i], tables.q[i], tables.m[i], tables.where[i]
    states, actions, outcomes, _, next_states = episode
    for t in range(len(states)):
        s, a, s2 = states[t], actions[t], next_states[t]
        cumulant = where[s, a, outcomes[t]]
        if cumulant != 0:
            cumulant *= tables.means[i] + tables.sds[i] * rng.standard_normal()
        if importance_sampling and s2 != END:
            a2 = actions[t + 1] if t + 1 < len(actions) else draw(mu[s2], rng)
            rho = pi[s2, a2] / mu[s2, a2]
            next_q, next_m = rho * q[s2, a2], rho**2 * m[s2, a2]
        else:
            next_q, next_m = policy_mean(q, pi, s2), policy_mean(m, pi, s2)
        delta = cumulant + gamma * next_q - q[s, a]
        q[s, a] += alpha_q * delta
        m[s, a] += alpha_m * (delta**2 + gamma**2 * next_m - m[s, a])
        m[s, a] = max(MIN_M, min(MAX_M, m[s, a]))


@njit(error_model="numpy")
def _follow_variance(mu: Floats, policies: Floats, m: Floats, states: Ints) -> None:
    """Rewrite the given rows of `mu` by GVFExplorer's rule."""
    for s in states:
        for a in range(mu.shape[1]):
            variance = 0.0
            for i in range(len(m)):
                variance += policies[i, s, a] ** 2 * m[i, s, a]
            mu[s, a] = np.sqrt(variance)
        floor, total = MIN_PROBABILITY * mu[s].sum(), 0.0
        for a in range(mu.shape[1]):
            mu[s, a] = max(mu[s, a], floor)
            total += mu[s, a]
        for a in range(mu.shape[1]):
            mu[s, a] /= total
