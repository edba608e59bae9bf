"""Small worlds with known answers: Sutton and Barto's examples, and grids for GVFExplorer.

A grid numbers its cells row by row from the top left. Its actions are left, right, up and down.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .gvf import GVF, Cumulant
from .mdp import END, MDP, Outcome, one_hot

MOVES = ((0, -1), (0, 1), (-1, 0), (1, 0))


def move(cell: int, action: int, size: int) -> int:
    """The neighbouring cell of a square grid, or the same one at a wall."""
    row, column = cell // size + MOVES[action][0], cell % size + MOVES[action][1]
    return row * size + column if 0 <= row < size and 0 <= column < size else cell


def jump_gridworld() -> MDP:
    """Examples 3.5 and 3.8: 5 × 5, two cells that pay and teleport, and -1 for walking into a wall."""
    jumps = {1: (21, 10.0), 3: (13, 5.0)}

    def outcomes(cell: int, action: int) -> list[Outcome]:
        to = move(cell, action, 5)
        to, reward = jumps.get(cell, (to, -1.0 if to == cell else 0.0))
        return [(1.0, to, reward)]

    return MDP.from_outcomes(outcomes, len(MOVES), np.full(25, 1 / 25), gamma=0.9)


def corner_gridworld() -> MDP:
    """Example 4.1: 4 × 4, with -1 a step until the top left or bottom right corner."""

    def outcomes(cell: int, action: int) -> list[Outcome]:
        return [(1.0, END, 0.0) if cell in (0, 15) else (1.0, move(cell, action, 4), -1.0)]

    return MDP.from_outcomes(outcomes, len(MOVES), np.full(16, 1 / 16), gamma=1.0)


def random_walk(length: int = 5) -> MDP:
    """Example 6.2, under the uniform policy: step left or right from the middle; the right end pays 1."""

    def outcomes(state: int, action: int) -> list[Outcome]:
        to = state + MOVES[action][1]
        return [(1.0, to if 0 <= to < length else END, float(to == length))]

    return MDP.from_outcomes(outcomes, 2, one_hot(length // 2, length), gamma=1.0)


def goal_grid(
    size: int, goals: Sequence[int], slip: float = 0.1, gamma: float = 0.99
) -> tuple[MDP, list[Cumulant]]:
    """A grid whose goals end the episode, and for each goal a cumulant that pays 1 on reaching it.

    With probability `slip` a move is replaced by a random one. Episodes start anywhere but on a goal.
    The states are the other cells, in order.
    """
    cells = [cell for cell in range(size * size) if cell not in goals]
    if len(cells) + len(goals) != size * size:
        raise ValueError(f"goals must be distinct cells between 0 and {size * size - 1}")
    state_of = np.full(size * size, END)
    state_of[cells] = np.arange(len(cells))
    n = len(MOVES)
    reached = np.array([[[move(cell, made, size) for made in range(n)]] * n for cell in cells])
    probs = np.tile((1 - slip) * np.eye(n) + slip / n, (len(cells), 1, 1))
    mdp = MDP(probs, state_of[reached], np.zeros(probs.shape), np.full(len(cells), 1 / len(cells)), gamma)
    return mdp, [Cumulant((reached == goal).astype(np.float64)) for goal in goals]


def gvf_setting(name: str) -> tuple[MDP, list[GVF]]:
    """Setting A, B, C, D or drift, on a 20 × 20 grid."""
    size = 20
    alike = [(0.175, 0.175, 0.25, 0.4), (0.25, 0.15, 0.25, 0.35)]
    opposed = [(0.4, 0.1, 0.4, 0.1), (0.1, 0.4, 0.4, 0.1)]
    match name:
        case "A":  # two policies, one noisy goal
            mdp, (left,) = goal_grid(size, [0])
            pairs = [(target, replace(left, mean=100, sd=5)) for target in alike]
        case "B" | "C" | "drift":  # a goal each
            mdp, (left, right) = goal_grid(size, [0, size - 1])
            right = replace(right, mean=50, drift=0.01) if name == "drift" else replace(right, mean=50, sd=5)
            pairs = zip(opposed if name == "C" else alike, [replace(left, mean=100, sd=5), right])
        case "D":  # four policies × ten constant goals, placed once at random
            rng = np.random.default_rng(0)
            mdp, goals = goal_grid(size, rng.choice(size * size, 10, replace=False).tolist())
            goals = [replace(goal, mean=rng.uniform(50, 100)) for goal in goals]
            pairs = [(target, goal) for goal in goals for target in 0.1 + 0.6 * np.eye(len(MOVES))]
        case _:
            raise ValueError(f"unknown setting {name!r}: use A, B, C, D or drift")
    return mdp, [GVF(np.tile(target, (mdp.n_states, 1)), cumulant) for target, cumulant in pairs]
