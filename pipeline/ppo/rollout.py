"""Collecting a batch of rollouts, and turning their scores into advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ...data.packing import Ids
from ...runtime.compute import Compute
from ...runtime.lm_head import ChunkedLMHead
from ...runtime.policy import reply_states
from ...runtime.sampler import Sample, Sampling, Seed, sample
from . import maths
from .agent import Episode
from .credit import Moments, cuts_before, group_advantages
from .networks import Networks
from .settings import PPOSettings


@dataclass(frozen=True)
class Rewards:
    members: Tensor  # [samples, members]
    parts: dict[str, list[float]] = field(default_factory=dict)  # for the metrics, one value a sample


@dataclass(frozen=True)
class Task:
    """What PPO is asked to do. Prompts are known by their number."""

    prompts: int
    encode: Callable[[Sequence[int]], list[Ids]]
    score: Callable[[Sequence[int], Sequence[Sample], int], Rewards]  # the last is the steps done
    sampling: Sampling
    score_prefixes: Callable[[Sequence[int], Sequence[Ids]], Tensor] | None = None  # [prefixes]
    word_features: Callable[[Sequence[int], Sequence[Ids]], list[Tensor]] | None = None  # see `words`
    in_log_odds: bool = False  # whether a difference of rewards is the log-odds of a vote


@dataclass(frozen=True)
class Divergence:
    """How one reply stands to the reference."""

    reference_log_probs: Tensor  # [reply]
    kl: float  # the sum over the reply's states of the exact divergence from the reference
    entropy: float  # likewise a sum


@dataclass(frozen=True)
class Rollout:
    prompt: int
    sample: Sample
    members: Tensor  # [members], each one's reward
    parts: dict[str, float]
    prefix_scores: Tensor  # [cuts], if the task gives any
    words: Tensor | None  # [reply, features], likewise
    values: Tensor  # [reply], zero without a critic
    divergence: Divergence


Request = tuple[int, Seed]
"""A prompt's number, and the seed of its reply."""


def draw_replies(
    model: PreTrainedModel,
    task: Task,
    requests: Sequence[Request],
    compute: Compute,
    states: list[Tensor] | None = None,
) -> list[Sample]:
    prompts = task.encode([number for number, _ in requests])
    seeds = [seed for _, seed in requests]
    return sample(model, list(zip(prompts, seeds)), task.sampling, compute, states)


@torch.no_grad()
def collect_rollouts(
    networks: Networks, task: Task, requests: Sequence[Request], step: int, compute: Compute
) -> list[Rollout]:
    """The sampler's own log-probabilities and states are kept, so the policy runs only once."""
    states: list[Tensor] = []
    samples = draw_replies(networks.policy, task, requests, compute, states)
    numbers = [number for number, _ in requests]
    rewards = task.score(numbers, samples, step)
    prefix_scores = _prefix_scores(task, numbers, samples)
    words = task.word_features(numbers, [drawn.reply for drawn in samples]) if task.word_features else None
    divergences = measure_divergence(networks, samples, states, task.sampling.temperature, compute)

    critic = networks.critic
    lengths = [len(drawn.reply) for drawn in samples]
    if critic is None or critic.value_head is None:
        values = torch.zeros(sum(lengths)).split(lengths)
    else:
        states = states if critic is networks.actor else reply_states(critic.model, samples, compute)
        values = critic.value_head(torch.cat(states)).cpu().split(lengths)
    return [
        Rollout(
            prompt=numbers[row],
            sample=samples[row],
            members=rewards.members[row].float().clone(),
            parts={name: part[row] for name, part in rewards.parts.items()},
            prefix_scores=prefix_scores[row].clone(),
            words=words[row] if words else None,
            values=values[row].clone(),
            divergence=divergences[row],
        )
        for row in range(len(samples))
    ]


def _prefix_scores(task: Task, numbers: Sequence[int], samples: Sequence[Sample]) -> Sequence[Tensor]:
    cuts = [cuts_before(len(drawn.reply)) for drawn in samples]
    if task.score_prefixes is None or not any(cuts):
        return [torch.empty(0)] * len(samples)
    prompts = [number for number, its_cuts in zip(numbers, cuts) for _ in its_cuts]
    prefixes = [drawn.reply[:cut] for drawn, its_cuts in zip(samples, cuts) for cut in its_cuts]
    return task.score_prefixes(prompts, prefixes).float().split([len(each) for each in cuts])


@torch.no_grad()
def measure_divergence(
    networks: Networks, samples: Sequence[Sample], states: list[Tensor], temperature: float, compute: Compute
) -> list[Divergence]:
    """`states` are those that the policy drew each sample from."""
    policy_head = ChunkedLMHead(networks.policy, temperature, compute)
    policy_states = torch.cat(states)
    with networks.reference() as reference:
        reference_head = ChunkedLMHead(reference, temperature, compute)
        reference_states = torch.cat(reply_states(reference, samples, compute))
    tokens = compute.tensor([token for drawn in samples for token in drawn.reply])
    pieces = zip(policy_head.distributions(policy_states), reference_head.distributions(reference_states))
    chunks = [
        maths.compare_distributions(policy=policy, reference=reference, tokens=tokens[part])
        for (part, policy), (_, reference) in pieces
    ]
    lengths = [len(drawn.reply) for drawn in samples]
    log_probs, kls, entropies = (torch.cat(column).cpu().split(lengths) for column in zip(*chunks))
    return [
        Divergence(its_log_probs.clone(), float(kl.sum()), float(entropy.sum()))
        for its_log_probs, kl, entropy in zip(log_probs, kls, entropies)
    ]


def reply_rewards(rollouts: Sequence[Rollout], scores: Tensor, kl_coef: float) -> Tensor:
    """Each token's: [episodes, tokens]."""
    log_ratio = pad_sequence(
        [rollout.sample.log_probs - rollout.divergence.reference_log_probs for rollout in rollouts], True
    )
    lengths = torch.tensor([len(rollout.sample.reply) for rollout in rollouts])
    return maths.token_rewards(scores, log_ratio, lengths, kl_coef)


def compute_advantages(
    rollouts: Sequence[Rollout],
    rewards: Tensor,
    prefixes: Sequence[Tensor],
    settings: PPOSettings,
    moments: Moments,
) -> list[Episode]:
    """Every rank holds the whole batch here, so whitening spans all ranks."""
    lengths = [len(rollout.sample.reply) for rollout in rollouts]
    values = pad_sequence([rollout.values for rollout in rollouts], True)
    real = torch.arange(values.shape[1]) < torch.tensor(lengths)[:, None]
    if settings.critic == "none":
        discounted = rewards * settings.gamma ** torch.arange(rewards.shape[1])
        by_reply = discounted[real].split(lengths)
        decay = settings.prefix_lambda or 0
        words = [rollout.words for rollout in rollouts if rollout.words is not None]
        advantages = torch.cat(
            group_advantages(
                by_reply, prefixes, settings.replies, decay, moments, words, settings.word_credit
            )
        )
    else:
        advantages = maths.advantages(rewards, values, settings.gamma, settings.gae_lambda)[real]
    returns = advantages + values[real]
    if settings.whiten_advantages:
        # A group's are centred already. Centring them by token would make length a cause of reward.
        advantages = maths.whiten(advantages, centre=settings.critic != "none")
    return [
        Episode(rollout.sample, rollout.values, *parts)
        for rollout, *parts in zip(rollouts, advantages.split(lengths), returns.split(lengths))
    ]
