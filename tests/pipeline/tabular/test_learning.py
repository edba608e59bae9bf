from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from prefloop.pipeline.tabular.dynamic_programming import evaluate_policy, greedy_policy, value_iteration
from prefloop.pipeline.tabular.examples import jump_gridworld, random_walk
from prefloop.pipeline.tabular.learning import (
    expected_sarsa,
    monte_carlo_control,
    monte_carlo_prediction,
    q_learning,
    td_prediction,
)
from prefloop.pipeline.tabular.mdp import END, MDP, action_values

CLIFF = MDP.from_gymnasium(gymnasium.make("CliffWalking-v1"), gamma=1.0)


def best_soft_action_values(mdp, epsilon):
    """Solve the MDP in which the environment itself swaps in a random action with probability epsilon."""
    n = mdp.n_actions
    taken = (1 - epsilon) * np.eye(n) + epsilon / n

    def outcomes(s, a):
        listed = [
            zip(taken[a, b] * mdp.probs[s, b], mdp.next_states[s, b], mdp.rewards[s, b]) for b in range(n)
        ]
        return [outcome for some in listed for outcome in some]

    return action_values(mdp, value_iteration(MDP.from_outcomes(outcomes, n, mdp.start, mdp.gamma)).values)


def test_prediction_finds_the_random_walks_sixths():
    mdp, sixths = random_walk(), np.arange(1, 6) / 6
    policy = mdp.uniform_policy()
    np.testing.assert_allclose(monte_carlo_prediction(mdp, policy, 40_000), sixths, atol=0.01)
    np.testing.assert_allclose(td_prediction(mdp, policy, 40_000, alpha=0.001), sixths, atol=0.03)


def test_prediction_follows_the_policy_and_the_slippery_ice():
    mdp = replace(MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), gamma=0.95), start=np.full(16, 1 / 16))
    policy, values = value_iteration(mdp)
    np.testing.assert_allclose(monte_carlo_prediction(mdp, policy, 30_000), values, atol=0.02)
    np.testing.assert_allclose(td_prediction(mdp, policy, 30_000, alpha=0.002), values, atol=0.04)


def test_monte_carlo_counts_only_the_first_visit():
    loop = MDP.deterministic([[0]], [[1]], gamma=0.5)
    assert monte_carlo_prediction(loop, loop.uniform_policy(), 2, max_steps=3).tolist() == [1.75]
    assert monte_carlo_control(loop, 2, max_steps=3).tolist() == [[1.75]]


def test_td_bootstraps_at_the_cap_but_not_at_the_end():
    loop, once = MDP.deterministic([[0]], [[1]], gamma=0.5), MDP.deterministic([[END]], [[1]], gamma=0.5)
    for mdp, value in [(loop, 1.75), (once, 1.0)]:
        assert td_prediction(mdp, mdp.uniform_policy(), 3, alpha=1.0, max_steps=1).tolist() == [value]


def test_monte_carlo_control_finds_the_best_soft_policy():
    mdp = replace(random_walk(), gamma=0.9, start=np.full(5, 0.2))
    q = monte_carlo_control(mdp, 50_000, epsilon=0.4)
    np.testing.assert_allclose(q, best_soft_action_values(mdp, 0.4), atol=0.02)


def test_q_learning_walks_the_cliff_edge_and_expected_sarsa_keeps_away():
    edge = q_learning(CLIFF, 2_000, alpha=1.0)
    assert CLIFF.start @ edge.max(axis=1) == -13
    safe = expected_sarsa(CLIFF, 5_000, alpha=1.0)
    assert CLIFF.start @ safe.max(axis=1) == pytest.approx(
        CLIFF.start @ best_soft_action_values(CLIFF, 0.1).max(axis=1), abs=0.01
    )

    def return_while_exploring(q):
        return CLIFF.start @ evaluate_policy(CLIFF, 0.9 * greedy_policy(q) + 0.1 * CLIFF.uniform_policy())

    assert return_while_exploring(safe) > return_while_exploring(edge) + 10


def test_q_learning_solves_a_continuing_task_from_random_actions():
    mdp = jump_gridworld()
    q = q_learning(mdp, 100, alpha=1.0, epsilon=1.0)
    np.testing.assert_allclose(q, action_values(mdp, value_iteration(mdp).values), atol=1e-6)


@pytest.mark.parametrize("bad", [{"alpha": 2.0}, {"epsilon": -0.1}, {"max_steps": 0}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        q_learning(CLIFF, 1, **bad)
