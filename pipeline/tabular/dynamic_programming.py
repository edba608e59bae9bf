"""Exact answers from a known model: policy evaluation, policy iteration and value iteration.

The KL-regularised form of value iteration gives the policy that RLHF's objective asks for.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .mdp import MDP, Floats, action_values, optimal_backup, policy_backup

TOLERANCE = 1e-12
MAX_SWEEPS = 100_000


class Solution(NamedTuple):
    policy: Floats  # [states, actions]
    values: Floats  # [states]


def discounted_sum(mdp: MDP, weights: Floats, per_step: Floats) -> Floats:
    """Solve x(s) = sum_a weights(s, a) * (per_step(s, a) + gamma * E[x(s')]) as a linear system."""
    n = mdp.n_states
    flow = np.zeros((n, n + 1))  # END indexes the spare last column
    np.add.at(flow, (np.arange(n)[:, None, None], mdp.next_states), weights[..., None] * mdp.probs)
    system = np.eye(n) - mdp.gamma * flow[:, :n]
    # The discounted length of an episode is positive and finite exactly when such sums converge.
    right_sides = np.stack([(weights * per_step).sum(axis=1), np.ones(n)])
    try:
        total, length = np.linalg.solve(system, right_sides.T).T
    except np.linalg.LinAlgError:
        total = length = np.full(n, np.inf)
    if not ((length > 0) & (length < 1 / TOLERANCE)).all():
        raise ValueError("the sum diverges: from some state, episodes do not end soon enough for this gamma")
    return total


def evaluate_policy(mdp: MDP, policy: Floats) -> Floats:
    """The policy's values, by a linear solve. With gamma = 1 its episodes must end from every state."""
    mdp.check_policy(policy)
    return discounted_sum(mdp, policy, mdp.expectation(mdp.rewards))


def iterative_policy_evaluation(mdp: MDP, policy: Floats) -> Floats:
    """The same values, by repeating the Bellman backup."""
    mdp.check_policy(policy)
    return _fixed_point(lambda values: policy_backup(mdp, policy, values), mdp.n_states)


def greedy_policy(q: Floats) -> Floats:
    """The best actions of each state, sharing ties equally."""
    best = np.isclose(q, q.max(axis=1, keepdims=True), rtol=1e-10, atol=TOLERANCE)
    return best / best.sum(axis=1, keepdims=True)


def policy_iteration(mdp: MDP) -> Solution:
    """Evaluate and act greedily in turn, from the uniform policy, until nothing improves."""
    values = evaluate_policy(mdp, mdp.uniform_policy())
    while True:
        policy = greedy_policy(action_values(mdp, values))
        values, previous = evaluate_policy(mdp, policy), values
        if values.sum() <= previous.sum():
            return Solution(policy, values)


def value_iteration(mdp: MDP) -> Solution:
    values = _fixed_point(lambda values: optimal_backup(mdp, values), mdp.n_states)
    return Solution(greedy_policy(action_values(mdp, values)), values)


def kl_value_iteration(mdp: MDP, reference: Floats, beta: float) -> Solution:
    """Maximise the return of r - beta * log(policy / reference). The values include that penalty.

    On a tree with gamma = 1, the result gives each path a probability proportional to
    reference(path) * exp(reward(path) / beta).
    """
    mdp.check_policy(reference)
    if not beta > 0:
        raise ValueError(f"beta must be positive, not {beta}")

    def soft_greedy(values: Floats) -> Solution:
        q = np.where(reference > 0, action_values(mdp, values), -np.inf)
        best = q.max(axis=1, keepdims=True)
        weights = reference * np.exp((q - best) / beta)
        total = weights.sum(axis=1, keepdims=True)
        return Solution(weights / total, (best + beta * np.log(total))[:, 0])

    return soft_greedy(_fixed_point(lambda values: soft_greedy(values).values, mdp.n_states))


def with_kl_penalty(mdp: MDP, policy: Floats, reference: Floats, beta: float) -> MDP:
    """The MDP that PPO's critic sees: each reward less beta * log(policy / reference)."""
    return replace(mdp, rewards=mdp.rewards - beta * _log_ratio(mdp, policy, reference)[..., None])


def episode_kl(mdp: MDP, policy: Floats, reference: Floats) -> float:
    """KL(policy || reference) between whole episodes, in nats, with steps discounted by gamma."""
    return float(mdp.start @ discounted_sum(mdp, policy, _log_ratio(mdp, policy, reference)))


def _log_ratio(mdp: MDP, policy: Floats, reference: Floats) -> Floats:
    """log(policy / reference), and 0 for the actions that the policy never takes."""
    mdp.check_policy(policy)
    mdp.check_policy(reference)
    taken = policy > 0
    if (reference[taken] == 0).any():
        raise ValueError("the KL is infinite: the policy takes an action that the reference never does")
    return np.log(np.divide(policy, reference, out=np.ones(policy.shape), where=taken))


def _fixed_point(backup: Callable[[Floats], Floats], n_states: int) -> Floats:
    values = np.zeros(n_states)
    for _ in range(MAX_SWEEPS):
        values, previous = backup(values), values
        if np.abs(values - previous).max() <= TOLERANCE * np.abs(values).max():
            return values
    raise ValueError(f"the values did not settle in {MAX_SWEEPS} sweeps; lower gamma or let episodes end")
