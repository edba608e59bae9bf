import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from prefloop.pipeline.ppo import maths
from prefloop.pipeline.ppo.rollout import Divergence, Rollout, compute_advantages, reply_rewards
from prefloop.pipeline.ppo.settings import PPOSettings
from prefloop.runtime.sampler import Sample


def rollout(reply, log_ratio, values):
    drawn = Sample([9], reply, tensor(log_ratio) - 1, finished=True)
    return Rollout(
        0,
        drawn,
        tensor([0.0]),
        {},
        tensor([]),
        None,
        tensor(values),
        Divergence(-torch.ones(len(reply)), 0, 0),
    )


def test_the_score_lands_on_each_replys_last_token_whatever_it_is():
    """The end token first, in the last slot, and absent. With β = 0.5 the rewards are
    [1.9], [−0.5, 0, 2], [0, 0, −1], and the errors δ = r + 0.9 v′ − v are [0.9], [−0.6, 0.8, 0], [0, 0, −1].
    """
    rollouts = [
        rollout([0], [0.2], [1.0]),
        rollout([5, 6, 0], [1.0, 0.0, 2.0], [1.0, 1.0, 2.0]),
        rollout([5, 6, 7], [0.0] * 3, [0.0] * 3),
    ]
    settings = PPOSettings(critic="shared", gamma=0.9, gae_lambda=0.5, whiten_advantages=False)
    made = compute_advantages(
        rollouts, reply_rewards(rollouts, tensor([2.0, 3.0, -1.0]), 0.5), [], settings, []
    )
    for episode, wanted in zip(made, ([0.9], [-0.6 + 0.45 * 0.8, 0.8, 0], [-(0.45**2), -0.45, -1])):
        assert_close(episode.advantages, tensor(wanted))
        assert_close(episode.returns, tensor(wanted) + episode.values)


def test_a_group_is_compared_by_its_discounted_returns():
    rollouts = [rollout([0], [0.0], [0.0]), rollout([5, 6, 0], [0.0] * 3, [0.0] * 3)]
    settings = PPOSettings(batch_size=2, gamma=0.5, whiten_advantages=False)
    rewards = reply_rewards(rollouts, tensor([4.0, 4.0]), 0)
    made = compute_advantages(rollouts, rewards, [torch.empty(0)] * 2, settings, [])
    assert [episode.advantages.tolist() for episode in made] == [[3], [-3] * 3]


def test_groups_are_as_near_to_four_as_divides_the_batch():
    assert [PPOSettings(batch_size=size).replies for size in (32, 6, 10, 7, 25, 77)] == [4, 3, 2, 7, 5, 7]


def test_whitening_spans_the_real_tokens_of_the_batch():
    rollouts = [rollout([0], [0.0], [0.0]), rollout([5, 6, 0], [0.0] * 3, [0.0] * 3)]
    rewards = reply_rewards(rollouts, tensor([4.0, 0.0]), 0)
    made = compute_advantages(rollouts, rewards, [], PPOSettings(critic="shared"), [])
    assert_close(
        torch.cat([episode.advantages for episode in made]), tensor([3.0, -1, -1, -1]) / math.sqrt(3)
    )


def test_the_clipped_surrogate():
    ratio, advantage = tensor([1.5, 1.5, 0.5, 0.5, 1.1]), tensor([1.0, -1, 1, -1, 2])
    assert_close(maths.policy_loss(ratio.log(), advantage, 0.2), tensor([-1.2, 1.5, -0.5, 0.8, -2.2]))


def test_the_clipped_value_loss():
    value, old, target = tensor([1.0, 1.0]), tensor([0.0, 0.0]), tensor([2.0, -1.0])
    assert_close(maths.value_loss(value, old, target, None), tensor([0.5, 2.0]))
    assert_close(maths.value_loss(value, old, target, 0.5), tensor([1.125, 2.0]))


def test_beta_moves_towards_the_target_by_bounded_steps():
    moved = [maths.adapt_kl_coef(1.0, kl, 4.0) for kl in (0, 4, 5, 400)]
    assert moved == pytest.approx([math.exp(-0.1), 1, math.exp(0.05), math.exp(0.1)])


def test_schedules():
    assert [maths.rate_scale("linear", step, 4) for step in (1, 4)] == [1, 0.25]
    assert [maths.rate_scale("cosine", step, 4) for step in (1, 3)] == pytest.approx([1, 0.5])


def test_the_cautious_reward_is_the_gradient_of_the_cautious_gain():
    torch.manual_seed(0)
    members, reference = torch.randn(6, 9), torch.randn(9)
    policy = torch.full((6,), 1 / 6, requires_grad=True)
    gains = policy @ members - reference
    (gains.mean() - 0.7 * gains.std(correction=0)).backward()
    torch.testing.assert_close(maths.cautious_reward(members, gains.detach(), 0.7), policy.grad)
    assert maths.cautious_reward(members[:, :1], torch.ones(1), 0.7).tolist() == members[:, 0].tolist()


def test_a_reply_is_held_against_the_rest_of_its_group():
    assert maths.leave_one_out(tensor([1.0, 2, 6, 0, 0, 4]), 3).tolist() == [4, 3.5, 1.5, 2, 2, 0]


def test_a_saturated_reward_is_the_log_of_the_chance_of_winning():
    chances = tensor([0.125, 0.5, 0.999])
    assert_close(maths.saturated(chances.logit()), 2 * (2 * chances).log())
