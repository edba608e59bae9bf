"""Draw episodes from an MDP, in loops that numba compiles on first use."""

from typing import NamedTuple, Self

import numpy as np
from numba import njit
from numpy.random import Generator

from .mdp import END, MDP, Floats, Ints


class Simulator(NamedTuple):
    """An MDP in the form that compiled code can take, with a cap on the length of an episode."""

    probs: Floats
    next_states: Ints
    rewards: Floats
    start: Floats
    gamma: float
    max_steps: int

    @classmethod
    def of(cls, mdp: MDP, max_steps: int) -> Self:
        if max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, not {max_steps}")
        return cls(mdp.probs, mdp.next_states, mdp.rewards, mdp.start, float(mdp.gamma), max_steps)


class Episode(NamedTuple):
    """One entry a step. The last next state is END unless the cap cut the episode short."""

    states: Ints
    actions: Ints
    outcomes: Ints
    rewards: Floats
    next_states: Ints


@njit(inline="always")
def draw(probs: Floats, rng: Generator) -> int:
    """An index with the given probabilities."""
    remaining = rng.random() * probs.sum()
    index = 0
    for i in range(len(probs) - 1):  # counting, unlike stopping early, leaves no branch to mispredict
        remaining -= probs[i]
        index += int(remaining >= 0)
    return index


@njit
def sample_episode(sim: Simulator, policy: Floats, rng: Generator) -> Episode:
    path = np.empty((4, sim.max_steps), dtype=np.int64)
    rewards = np.empty(sim.max_steps)
    state, t = draw(sim.start, rng), 0
    while state != END and t < sim.max_steps:
        action = draw(policy[state], rng)
        outcome = draw(sim.probs[state, action], rng)
        path[0, t], path[1, t], path[2, t] = state, action, outcome
        rewards[t] = sim.rewards[state, action, outcome]
        path[3, t] = state = sim.next_states[state, action, outcome]
        t += 1
    return Episode(path[0, :t], path[1, :t], path[2, :t], rewards[:t], path[3, :t])


@njit(inline="always")
def policy_mean(table: Floats, policy: Floats, state: int) -> float:
    """The mean of table[state] under the policy, and 0 at END."""
    total = 0.0
    if state != END:
        for action in range(table.shape[1]):
            total += policy[state, action] * table[state, action]
    return total
