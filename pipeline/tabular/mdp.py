"""A finite Markov decision process, and the Bellman equations on it.

Taking an action in a state has a short list of outcomes, each with a probability, a next state and a
reward. An outcome whose next state is END finishes the episode. A policy is an array [states, actions]
of probabilities, and values are an array [states].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Outcome = tuple[float, int, float]  # probability, next state, reward

END = -1


@dataclass(frozen=True, eq=False)
class MDP:
    probs: Floats  # [states, actions, outcomes]
    next_states: Ints  # [states, actions, outcomes]
    rewards: Floats  # [states, actions, outcomes]
    start: Floats  # [states], where episodes begin
    gamma: float

    def __post_init__(self) -> None:
        if self.probs.ndim != 3 or not self.probs.shape == self.next_states.shape == self.rewards.shape:
            raise ValueError("probs, next_states and rewards must all be [states, actions, outcomes]")
        check_distribution("probs", self.probs, self.rewards.shape)
        check_distribution("start", self.start, (self.n_states,))
        if self.next_states.min() < END or self.next_states.max() >= self.n_states:
            raise ValueError(f"a next state must be END or between 0 and {self.n_states - 1}")
        if not np.isfinite(self.rewards).all():
            raise ValueError("rewards must be finite")
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, not {self.gamma}")

    @classmethod
    def deterministic(cls, next_states: ArrayLike, rewards: ArrayLike, gamma: float = 1.0) -> Self:
        """One outcome an action, starting in state 0, as in a tree of tokens. Both are [states, actions]."""
        following = np.array(next_states, dtype=np.int64)[..., None]
        paid = np.array(rewards, dtype=np.float64)[..., None]
        return cls(np.ones(following.shape), following, paid, one_hot(0, len(following)), gamma)

    @classmethod
    def from_outcomes(
        cls, outcomes: Callable[[int, int], Sequence[Outcome]], n_actions: int, start: Floats, gamma: float
    ) -> Self:
        """Tabulate `outcomes(state, action)`. Short lists are padded with outcomes of probability 0."""
        lists = {(s, a): outcomes(s, a) for s in range(len(start)) for a in range(n_actions)}
        table = np.zeros((3, len(start), n_actions, max(map(len, lists.values()))))
        for (s, a), listed in lists.items():
            table[:, s, a, : len(listed)] = np.transpose(listed)
        return cls(table[0], table[1].astype(np.int64), table[2], start, gamma)

    @classmethod
    def from_gymnasium(cls, env: Any, gamma: float) -> Self:
        """The model inside a toy-text environment such as FrozenLake or Taxi, without its time limit."""
        inner = env.unwrapped
        if not hasattr(inner, "P"):
            raise ValueError(f"{type(inner).__name__} has no transition table P")

        def outcomes(state: int, action: int) -> list[Outcome]:
            return [(p, END if done else to, reward) for p, to, reward, done in inner.P[state][action]]

        return cls.from_outcomes(outcomes, inner.action_space.n, inner.initial_state_distrib, gamma)

    @property
    def n_states(self) -> int:
        return self.probs.shape[0]

    @property
    def n_actions(self) -> int:
        return self.probs.shape[1]

    def uniform_policy(self) -> Floats:
        return np.full((self.n_states, self.n_actions), 1 / self.n_actions)

    def check_policy(self, policy: Floats) -> None:
        check_distribution("a policy", policy, (self.n_states, self.n_actions))

    def at_next_state(self, values: Floats) -> Floats:
        """[states, actions, outcomes]: the value of the state that each outcome leads to, 0 at END."""
        return np.append(values, 0.0)[self.next_states]

    def expectation(self, per_outcome: Floats) -> Floats:
        """Average [states, actions, outcomes] over the outcomes."""
        return (self.probs * per_outcome).sum(axis=-1)


def check_distribution(name: str, probs: Floats, shape: tuple[int, ...]) -> None:
    """The tolerance admits a softmax that was taken in float32."""
    if probs.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {probs.shape}")
    if (probs < 0).any() or not np.allclose(probs.sum(axis=-1), 1.0, atol=1e-5):
        raise ValueError(f"{name} must be non-negative and sum to 1 along the last axis")


def one_hot(index: int, size: int) -> Floats:
    return (np.arange(size) == index).astype(np.float64)


def discounted_returns(rewards: Floats, gamma: float) -> Floats:
    """The return from each step of one episode: G[t] = rewards[t] + gamma * G[t + 1]."""
    returns = np.empty(len(rewards))
    following = 0.0
    for t in range(len(rewards) - 1, -1, -1):
        following = rewards[t] + gamma * following
        returns[t] = following
    return returns


def action_values(mdp: MDP, values: Floats) -> Floats:
    """Look one step ahead: Q(s, a) = E[r + gamma V(s')]."""
    return mdp.expectation(mdp.rewards + mdp.gamma * mdp.at_next_state(values))


def policy_backup(mdp: MDP, policy: Floats, values: Floats) -> Floats:
    """The right-hand side of the Bellman equation for a policy."""
    return (policy * action_values(mdp, values)).sum(axis=1)


def optimal_backup(mdp: MDP, values: Floats) -> Floats:
    """The right-hand side of the Bellman optimality equation."""
    return action_values(mdp, values).max(axis=1)


def bellman_error(mdp: MDP, values: Floats, policy: Floats | None = None) -> float:
    """The largest gap in the policy's Bellman equation or, given no policy, in the optimality equation."""
    backed_up = optimal_backup(mdp, values) if policy is None else policy_backup(mdp, policy, values)
    return float(np.abs(backed_up - values).max())
