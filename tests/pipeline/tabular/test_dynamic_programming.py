"""Published values are from Sutton and Barto, Reinforcement Learning, second edition."""

import gymnasium
import numpy as np
import pytest

from prefloop.pipeline.tabular.dynamic_programming import (
    evaluate_policy,
    iterative_policy_evaluation,
    policy_iteration,
    value_iteration,
)
from prefloop.pipeline.tabular.examples import corner_gridworld, jump_gridworld, random_walk
from prefloop.pipeline.tabular.mdp import END, MDP, bellman_error

EXAMPLE_3_5 = [
    [3.3, 8.8, 4.4, 5.3, 1.5],
    [1.5, 3.0, 2.3, 1.9, 0.5],
    [0.1, 0.7, 0.7, 0.4, -0.4],
    [-1.0, -0.4, -0.4, -0.6, -1.2],
    [-1.9, -1.3, -1.2, -1.4, -2.0],
]
EXAMPLE_3_8 = [
    [22.0, 24.4, 22.0, 19.4, 17.5],
    [19.8, 22.0, 19.8, 17.8, 16.0],
    [17.8, 19.8, 17.8, 16.0, 14.4],
    [16.0, 17.8, 16.0, 14.4, 13.0],
    [14.4, 16.0, 14.4, 13.0, 11.7],
]
EXAMPLE_4_1 = [[0, -14, -20, -22], [-14, -18, -20, -20], [-20, -20, -18, -14], [-22, -20, -14, 0]]

evaluators = pytest.mark.parametrize("evaluate", [evaluate_policy, iterative_policy_evaluation])
solvers = pytest.mark.parametrize("solve", [policy_iteration, value_iteration])


@evaluators
@pytest.mark.parametrize(
    ("mdp", "published", "rounding"),
    [
        (jump_gridworld(), EXAMPLE_3_5, 0.05),
        (corner_gridworld(), EXAMPLE_4_1, 1e-8),
        (random_walk(), np.arange(1, 6) / 6, 1e-8),
    ],
)
def test_published_values_of_the_uniform_policy(evaluate, mdp, published, rounding):
    np.testing.assert_allclose(evaluate(mdp, mdp.uniform_policy()), np.ravel(published), atol=rounding)


@solvers
def test_published_optimal_values(solve):
    policy, values = solve(jump_gridworld())
    np.testing.assert_allclose(values, np.ravel(EXAMPLE_3_8), atol=0.05)
    assert policy[5].tolist() == [0, 0.5, 0.5, 0]  # below the top left corner, right and up tie


@solvers
def test_cliff_walking_costs_13(solve):
    mdp = MDP.from_gymnasium(gymnasium.make("CliffWalking-v1"), gamma=1.0)
    assert mdp.start @ solve(mdp).values == pytest.approx(-13)


@solvers
def test_frozen_lake_is_crossed_14_times_in_17(solve):
    mdp = MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), gamma=1.0)
    assert mdp.start @ evaluate_policy(mdp, solve(mdp).policy) == pytest.approx(14 / 17)


def test_taxi_values_are_what_gymnasium_pays():
    env = gymnasium.make(max(name for name in gymnasium.registry if name.startswith("Taxi-")))
    policy, values = value_iteration(MDP.from_gymnasium(env, gamma=1.0))
    for seed in range(10):
        start, _ = env.reset(seed=seed)
        state, total, done, cut = start, 0, False, False
        while not (done or cut):
            state, reward, done, cut, _ = env.step(policy[state].argmax())
            total += reward
        assert total == values[start]


@pytest.mark.parametrize("seed", range(5))
def test_no_policy_beats_the_optimum_of_a_random_mdp(seed):
    rng = np.random.default_rng(seed)
    shape = (12, 3, 4)
    probs = rng.dirichlet(np.ones(4), size=shape[:2])
    mdp = MDP(probs, rng.integers(END, 12, shape), rng.normal(size=shape), np.full(12, 1 / 12), 0.95)
    best = policy_iteration(mdp).values
    assert bellman_error(mdp, best) < 1e-10
    np.testing.assert_allclose(value_iteration(mdp).values, best, atol=1e-8)
    for policy in rng.dirichlet(np.full(3, 0.3), size=(10, 12)):
        assert (evaluate_policy(mdp, policy) <= best + 1e-10).all()


def test_an_endless_episode_is_refused_without_discounting():
    mdp = corner_gridworld()
    left_and_right = np.tile([0.3, 0.7, 0, 0], (16, 1))
    with pytest.raises(ValueError, match="diverges"):
        evaluate_policy(mdp, left_and_right)


@evaluators
def test_a_policy_must_be_a_distribution(evaluate):
    with pytest.raises(ValueError, match="sum to 1"):
        evaluate(random_walk(), np.ones((5, 2)))
