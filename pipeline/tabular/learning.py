"""Learn values and policies from sampled episodes: Monte Carlo and temporal-difference methods.

Each public function checks its arguments and calls a compiled loop. The control methods return action
values [states, actions], for `greedy_policy`. They act by the epsilon-greedy policy of their values as
those stood when the episode began. An episode stops after `max_steps`: TD methods then bootstrap, while
Monte Carlo returns lose their tail.
"""

import numpy as np
from numba import njit
from numpy.random import Generator, default_rng

from .episodes import Simulator, policy_mean, sample_episode
from .mdp import END, MDP, Floats, discounted_returns

MAX_STEPS = 1_000

_discounted_returns = njit(discounted_returns)


def monte_carlo_prediction(
    mdp: MDP, policy: Floats, episodes: int, *, max_steps: int = MAX_STEPS, seed: int = 0
) -> Floats:
    """The mean return after the first visit to each state, and 0 for a state never visited."""
    mdp.check_policy(policy)
    return _monte_carlo_prediction(Simulator.of(mdp, max_steps), policy, episodes, default_rng(seed))


def monte_carlo_control(
    mdp: MDP, episodes: int, *, epsilon: float = 0.1, max_steps: int = MAX_STEPS, seed: int = 0
) -> Floats:
    """First-visit, on-policy control. It approaches the action values of the best epsilon-soft policy."""
    check_fractions(epsilon=epsilon)
    return _monte_carlo_control(Simulator.of(mdp, max_steps), episodes, epsilon, default_rng(seed))


def td_prediction(
    mdp: MDP, policy: Floats, episodes: int, *, alpha: float = 0.1, max_steps: int = MAX_STEPS, seed: int = 0
) -> Floats:
    """TD(0): move each state's value towards the reward plus the next state's value."""
    mdp.check_policy(policy)
    check_fractions(alpha=alpha)
    return _td_prediction(Simulator.of(mdp, max_steps), policy, episodes, alpha, default_rng(seed))


def expected_sarsa(
    mdp: MDP,
    episodes: int,
    *,
    alpha: float = 0.1,
    epsilon: float = 0.1,
    target_epsilon: float | None = None,
    max_steps: int = MAX_STEPS,
    seed: int = 0,
) -> Floats:
    """TD control. It learns the policy it follows, unless `target_epsilon` names a different one."""
    target = epsilon if target_epsilon is None else target_epsilon
    check_fractions(alpha=alpha, epsilon=epsilon, target_epsilon=target)
    return _td_control(Simulator.of(mdp, max_steps), episodes, alpha, epsilon, target, default_rng(seed))


def q_learning(
    mdp: MDP,
    episodes: int,
    *,
    alpha: float = 0.1,
    epsilon: float = 0.1,
    max_steps: int = MAX_STEPS,
    seed: int = 0,
) -> Floats:
    """Expected Sarsa with a greedy target: it approaches the optimal action values while exploring."""
    return expected_sarsa(
        mdp, episodes, alpha=alpha, epsilon=epsilon, target_epsilon=0.0, max_steps=max_steps, seed=seed
    )


def check_fractions(**fractions: float) -> None:
    for name, value in fractions.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be between 0 and 1, not {value}")


@njit
def _make_epsilon_greedy(policy: Floats, q: Floats, state: int, epsilon: float) -> None:
    """Rewrite policy[state], sharing ties equally so that untried actions all get their turn."""
    best = q[state] == q[state].max()
    share = (1 - epsilon) / best.sum()
    for action in range(len(best)):
        policy[state, action] = epsilon / len(best) + share * best[action]


@njit
def _monte_carlo_prediction(sim: Simulator, policy: Floats, episodes: int, rng: Generator) -> Floats:
    values, visits = np.zeros(len(policy)), np.zeros(len(policy))
    last_seen = np.full(len(policy), -1)
    for number in range(episodes):
        episode = sample_episode(sim, policy, rng)
        for s, sampled_return in zip(episode.states, _discounted_returns(episode.rewards, sim.gamma)):
            if last_seen[s] < number:
                last_seen[s] = number
                visits[s] += 1
                values[s] += (sampled_return - values[s]) / visits[s]
    return values


@njit
def _monte_carlo_control(sim: Simulator, episodes: int, epsilon: float, rng: Generator) -> Floats:
    shape = sim.probs.shape[:2]
    q, visits, last_seen = np.zeros(shape), np.zeros(shape), np.full(shape, -1)
    policy = np.full(shape, 1 / shape[1])
    for number in range(episodes):
        episode = sample_episode(sim, policy, rng)
        returns = _discounted_returns(episode.rewards, sim.gamma)
        for s, a, sampled_return in zip(episode.states, episode.actions, returns):
            if last_seen[s, a] < number:
                last_seen[s, a] = number
                visits[s, a] += 1
                q[s, a] += (sampled_return - q[s, a]) / visits[s, a]
                _make_epsilon_greedy(policy, q, s, epsilon)
    return q


@njit
def _td_prediction(sim: Simulator, policy: Floats, episodes: int, alpha: float, rng: Generator) -> Floats:
    values = np.zeros(len(policy))
    for _ in range(episodes):
        episode = sample_episode(sim, policy, rng)
        for s, reward, following in zip(episode.states, episode.rewards, episode.next_states):
            future = 0.0 if following == END else values[following]
            values[s] += alpha * (reward + sim.gamma * future - values[s])
    return values


@njit
def _td_control(
    sim: Simulator, episodes: int, alpha: float, epsilon: float, target_epsilon: float, rng: Generator
) -> Floats:
    shape = sim.probs.shape[:2]
    q = np.zeros(shape)
    behaviour, target = np.full(shape, 1 / shape[1]), np.full(shape, 1 / shape[1])
    for _ in range(episodes):
        episode = sample_episode(sim, behaviour, rng)
        for s, a, reward, following in zip(
            episode.states, episode.actions, episode.rewards, episode.next_states
        ):
            q[s, a] += alpha * (reward + sim.gamma * policy_mean(q, target, following) - q[s, a])
            _make_epsilon_greedy(behaviour, q, s, epsilon)
            _make_epsilon_greedy(target, q, s, target_epsilon)
    return q
