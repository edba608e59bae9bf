import subprocess
import sys
from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from prefloop.pipeline.tabular.examples import goal_grid, random_walk
from prefloop.pipeline.tabular.mdp import END, MDP, action_values, bellman_error, discounted_returns


def test_returns_of_exercise_3_8():
    assert discounted_returns(np.array([-1.0, 2, 6, 3, 2]), 0.5).tolist() == [2, 6, 8, 4, 2]


def test_bellman_error_by_hand():
    mdp = MDP.deterministic([[1, END], [END, END]], [[1, 3], [2, 10]], gamma=0.5)
    values = np.array([3.5, 6.0])
    assert action_values(mdp, values).tolist() == [[4, 3], [2, 10]]
    assert bellman_error(mdp, values, mdp.uniform_policy()) == 0
    assert bellman_error(mdp, values) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probs": np.full((5, 2, 1), 0.9)}, "sum to 1"),
        ({"rewards": np.zeros((5, 2))}, "states, actions, outcomes"),
        ({"rewards": np.full((5, 2, 1), np.nan)}, "finite"),
        ({"next_states": np.full((5, 2, 1), 5)}, "next state"),
        ({"start": np.ones(1)}, "shape"),
        ({"gamma": 1.1}, "gamma"),
    ],
)
def test_a_malformed_mdp_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(random_walk(), **change)


def test_an_environment_without_a_model_is_refused():
    with pytest.raises(ValueError, match="no transition table"):
        MDP.from_gymnasium(gymnasium.make("Blackjack-v1"), gamma=1.0)


def test_goal_grid_slips_and_ends_at_its_goal():
    mdp, (goal,) = goal_grid(2, [0], slip=0.2)
    # From the top right, left reaches the goal: 0.8 when chosen, and a quarter of the slips.
    np.testing.assert_allclose(mdp.expectation(goal.where)[0], [0.85, 0.05, 0.05, 0.05])
    np.testing.assert_array_equal(goal.where == 1, mdp.next_states == END)
    with pytest.raises(ValueError, match="distinct"):
        goal_grid(2, [4])


def test_the_exact_solvers_load_nothing_heavy_and_none_of_the_product():
    code = "import sys, prefloop.pipeline.tabular.dynamic_programming; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "torch", "scipy", "prefloop.data", "prefloop.runtime"} & set(loaded)
