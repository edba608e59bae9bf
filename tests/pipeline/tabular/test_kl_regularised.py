"""KL-regularised control on a token tree, against sums over every whole reply."""

from itertools import product

import numpy as np
import pytest

from prefloop.pipeline.tabular.dynamic_programming import (
    episode_kl,
    evaluate_policy,
    kl_value_iteration,
    value_iteration,
    with_kl_penalty,
)
from prefloop.pipeline.tabular.mdp import END, MDP

TOKENS, HORIZON = 4, 6  # token 0 ends a reply
PREFIXES = [prefix for n in range(HORIZON) for prefix in product(range(1, TOKENS), repeat=n)]
STATE = {prefix: state for state, prefix in enumerate(PREFIXES)}
REPLIES = [
    (*prefix, token) for prefix in PREFIXES for token in range(TOKENS) if (*prefix, token) not in STATE
]


@pytest.fixture
def tree():
    rng = np.random.default_rng(0)
    next_states = np.array([[STATE.get((*p, token), END) for token in range(TOKENS)] for p in PREFIXES])
    mdp = MDP.deterministic(next_states, rng.normal(size=next_states.shape) * (next_states == END))
    return mdp, rng.dirichlet(np.ones(TOKENS), size=len(PREFIXES))


def reply_probs(policy):
    return np.array([np.prod([policy[STATE[r[:t]], r[t]] for t in range(len(r))]) for r in REPLIES])


def reply_rewards(mdp):
    return np.array([mdp.rewards[STATE[r[:-1]], r[-1], 0] for r in REPLIES])


@pytest.mark.parametrize("beta", [0.1, 1.0])
def test_the_optimum_is_the_reference_tilted_by_reward(tree, beta):
    mdp, reference = tree
    tilted = reply_probs(reference) * np.exp(reply_rewards(mdp) / beta)
    policy, values = kl_value_iteration(mdp, reference, beta)
    np.testing.assert_allclose(reply_probs(policy), tilted / tilted.sum())
    assert values[0] == pytest.approx(beta * np.log(tilted.sum()))
    np.testing.assert_allclose(evaluate_policy(with_kl_penalty(mdp, policy, reference, beta), policy), values)


def test_value_and_kl_equal_sums_over_replies(tree):
    mdp, reference = tree
    policy = mdp.uniform_policy()
    p, q = reply_probs(policy), reply_probs(reference)
    assert evaluate_policy(mdp, policy)[0] == pytest.approx(p @ reply_rewards(mdp))
    assert episode_kl(mdp, policy, reference) == pytest.approx(p @ np.log(p / q))


def test_beta_runs_from_the_greedy_policy_to_the_reference(tree):
    mdp, reference = tree
    greedy, timid = kl_value_iteration(mdp, reference, 1e-8), kl_value_iteration(mdp, reference, 1e6)
    np.testing.assert_allclose(greedy.values, value_iteration(mdp).values, atol=1e-6)
    np.testing.assert_allclose(timid.policy, reference, atol=1e-5)


def test_an_action_outside_the_reference_is_never_taken():
    mdp, reference = MDP.deterministic([[END, END]], [[0, 1e6]]), np.array([[1.0, 0.0]])
    policy, values = kl_value_iteration(mdp, reference, 0.1)
    assert policy.tolist() == [[1, 0]] and values.tolist() == [0]
    assert episode_kl(mdp, reference, mdp.uniform_policy()) == pytest.approx(np.log(2))
    with pytest.raises(ValueError, match="infinite"):
        episode_kl(mdp, mdp.uniform_policy(), reference)
    with pytest.raises(ValueError, match="beta"):
        kl_value_iteration(mdp, reference, 0.0)
