"""General value functions, and their exact values and variances.

A GVF asks: following this policy, what is the discounted sum of this signal, the cumulant? The MDP
supplies the dynamics and gamma; its own rewards play no part.
"""

from dataclasses import dataclass, replace

import numpy as np

from .dynamic_programming import discounted_sum, evaluate_policy
from .mdp import MDP, Floats, action_values


@dataclass(frozen=True, eq=False)
class Cumulant:
    """Pays `where` times a draw from N(mean, sd). With drift, the mean is a random walk."""

    where: Floats  # [states, actions, outcomes], usually 1 on reaching a goal and 0 elsewhere
    mean: float = 1.0
    sd: float = 0.0
    drift: float = 0.0  # standard deviation of the mean's movement in one step


@dataclass(frozen=True, eq=False)
class GVF:
    policy: Floats  # [states, actions]
    cumulant: Cumulant


def exact_values(mdp: MDP, gvf: GVF) -> Floats:
    """[states], at the cumulant's starting mean."""
    return evaluate_policy(_paying(mdp, gvf.cumulant), gvf.policy)


def exact_variance(mdp: MDP, gvf: GVF, behaviour: Floats | None = None) -> Floats:
    """[states, actions]: the fixed point of the TD variance estimator, M.

    Given a behaviour policy, it is the variance of the importance-sampled return under that policy, and
    a ValueError where that is infinite. Given none, it is Expected Sarsa's M, which leaves out the
    variance that comes from choosing actions.
    """
    policy, cumulant = gvf.policy, gvf.cumulant
    mdp = _paying(mdp, cumulant)
    values = evaluate_policy(mdp, policy)
    q = action_values(mdp, values)
    delta = mdp.rewards + mdp.gamma * mdp.at_next_state(values) - q[..., None]
    squared = delta**2 + (cumulant.sd * cumulant.where) ** 2
    weights = policy
    if behaviour is not None:
        check_coverage(mdp, policy, behaviour)
        weights = np.divide(policy**2, behaviour, out=np.zeros(policy.shape), where=policy > 0)
        from_actions = (weights * q**2).sum(axis=1) - values**2  # the variance of rho * Q in each state
        squared += mdp.gamma**2 * mdp.at_next_state(from_actions)

    # M is itself a value function, with the squared TD error as reward and gamma squared as discount.
    errors = replace(mdp, rewards=squared, gamma=mdp.gamma**2)
    return action_values(errors, discounted_sum(errors, weights, errors.expectation(squared)))


def check_coverage(mdp: MDP, policy: Floats, behaviour: Floats) -> None:
    mdp.check_policy(behaviour)
    if (behaviour[policy > 0] == 0).any():
        raise ValueError("importance sampling needs the behaviour to take every action that a target takes")


def _paying(mdp: MDP, cumulant: Cumulant) -> MDP:
    return replace(mdp, rewards=cumulant.mean * cumulant.where)
