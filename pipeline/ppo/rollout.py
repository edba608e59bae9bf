"""Playing a batch of episodes, and turning their scores into advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...data.packing import Ids
from ...runtime.compute import Compute
from ...runtime.vocabulary import Vocabulary
from ..policy import reply_states
from ..sampler import Sample, Sampling, Seed, sample
from . import maths
from .agent import Episode
from .networks import Networks
from .settings import PPOSettings


@dataclass(frozen=True)
class Task:
    """What PPO is asked to do. Prompts are known by their number."""

    prompts: int
    encode: Callable[[Sequence[int]], list[Ids]]
    score: Callable[[Sequence[int], Sequence[Sample]], Tensor]  # [samples, members]
    sampling: Sampling


@dataclass(frozen=True)
class Rollout:
    sample: Sample
    members: Tensor  # [members], each one's reward
    reference: Tensor  # [reply], the reference's log-probabilities
    values: Tensor  # [reply]
    kl: float  # the sum over the reply's states of the exact divergence from the reference
    entropy: float  # likewise a sum


@torch.no_grad()
def play(
    networks: Networks, task: Task, requests: Sequence[tuple[int, Seed]], compute: Compute
) -> list[Rollout]:
    """The sampler's own log-probabilities and states are kept, so the policy runs only once."""
    numbers, seeds = [number for number, _ in requests], [seed for _, seed in requests]
    states: list[Tensor] = []
    samples = sample(networks.policy, list(zip(task.encode(numbers), seeds)), task.sampling, compute, states)
    members = task.score(numbers, samples).float()

    critic = networks.critic
    assert critic.value_head is not None
    judged = states if critic is networks.actor else reply_states(critic.model, samples, compute)
    values = critic.value_head(torch.cat(judged))

    ours, our_states = Vocabulary(networks.policy, task.sampling.temperature, compute), torch.cat(states)
    tokens = compute.tensor([token for drawn in samples for token in drawn.reply])
    with networks.reference() as reference:
        theirs, their_states = (
            Vocabulary(reference, task.sampling.temperature, compute),
            torch.cat(reply_states(reference, samples, compute)),
        )
    parts = [
        _compare(ours.distribution(our_states[part]), theirs.distribution(their_states[part]), tokens[part])
        for part in ours.chunks(len(tokens))
    ]
    table = (
        torch.cat([torch.cat(parts), values[:, None]], 1).cpu().split([len(drawn.reply) for drawn in samples])
    )
    return [
        Rollout(
            drawn,
            scores.clone(),
            rows[:, 0].clone(),
            rows[:, 3].clone(),
            float(rows[:, 1].sum()),
            float(rows[:, 2].sum()),
        )
        for drawn, scores, rows in zip(samples, members, table)
    ]


def _compare(policy: Tensor, reference: Tensor, tokens: Tensor) -> Tensor:
    """Each token's reference log-probability, and its state's exact KL and entropy: [tokens, 3].

    Both distributions, [tokens, vocabulary], are overwritten.
    """
    picked = reference.gather(1, tokens[:, None])[:, 0]
    probabilities = policy.exp()
    kl = -reference.sub_(policy).mul_(probabilities).sum(1)
    return torch.stack([picked, kl, -policy.mul_(probabilities).sum(1)], 1)


def episodes(
    rollouts: Sequence[Rollout], scores: Tensor, kl_coef: float, settings: PPOSettings
) -> list[Episode]:
    """Every rank holds the whole batch here, so whitening spans all ranks."""
    lengths = [len(rollout.sample.reply) for rollout in rollouts]
    log_ratio = pad_sequence([rollout.sample.log_probs - rollout.reference for rollout in rollouts], True)
    values = pad_sequence([rollout.values for rollout in rollouts], True)
    rewards = maths.token_rewards(scores, log_ratio, torch.tensor(lengths), kl_coef)
    real = torch.arange(values.shape[1]) < torch.tensor(lengths)[:, None]
    advantages = maths.advantages(rewards, values, settings.gamma, settings.gae_lambda)[real]
    returns = advantages + values[real]
    if settings.whiten_advantages:
        advantages = maths.whiten(advantages)
    return [
        Episode(rollout.sample, rollout.values, *parts)
        for rollout, *parts in zip(rollouts, advantages.split(lengths), returns.split(lengths))
    ]
