"""One round of PPO, a step at a time.

Every random choice comes from a seed of (run, round, step), so resuming needs no generator state, and
any number of processes plays the same episodes and takes the same updates.
"""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ...reward_model.base import disagreement
from ...runtime.compute import Compute
from ...runtime.forward import batches
from ...runtime.learner import Learner, trunk_group
from ...runtime.lm_head import ChunkedLMHead
from ...runtime.ranks import Ranks
from ...runtime.sampler import Sample, Seed
from . import maths
from .agent import Agent, Episode
from .credit import Moments
from .kl_limit import FEWEST_REPLIES, SURELY_WITHIN, held_within
from .networks import Networks
from .rollout import (
    Request,
    Rollout,
    Task,
    collect_rollouts,
    compute_advantages,
    draw_replies,
    measure_divergence,
    reply_rewards,
)
from .settings import PPOSettings

PROMPTS, REPLIES, MINIBATCHES, BASELINE, LIMIT = range(5)  # the uses of chance, each with its own seeds
BASELINE_SAMPLES = 64
WATCHED_STEPS = 3
GAIN_MEMORY = 0.7  # the share of the members' gains that a step keeps


@dataclass
class Progress:
    """With the learners' state, all that a round needs to go on."""

    kl_coef: float
    step: int = 0
    reward_mean: float = 0.0  # this and the next three are measured on the reference's replies
    reward_scale: float = 1.0
    reference_deviation: float = 1.0
    reference_members: list[float] = field(default_factory=list)  # each one's mean reward
    gains: list[float] = field(default_factory=list)  # by each member, over that; a moving average
    kls: list[float] = field(default_factory=list)  # of the last steps
    moments: Moments = field(default_factory=list)
    stopped: str | None = None  # why the round ended early


class Trainer:
    def __init__(
        self,
        networks: Networks,
        task: Task,
        settings: PPOSettings,
        seed: Seed,
        compute: Compute,
        ranks: Ranks,
    ) -> None:
        self.networks = networks
        self.task = task
        self.settings = settings
        self.seed = seed
        self.compute = compute
        self.ranks = ranks
        self.progress = Progress(settings.kl_coef)
        self.rollouts: list[Rollout] = []  # of the last step
        agents = dict.fromkeys(filter(None, [networks.actor, networks.critic]))
        self.learners = {agent: self._learner(agent) for agent in agents}

    def _learner(self, agent: Agent) -> Learner:
        settings = self.settings
        groups = [trunk_group(agent.model, settings.learning_rate, settings.lora is not None)]
        if agent.value_head is not None:
            groups.append((list(agent.value_head.parameters()), 1 / agent.value_head.in_features))
        # Momentum would give a short round's first batches many times the say of its last.
        momentum = 0.0 if settings.critic == "none" else 0.9
        return Learner(agent, groups, settings.max_grad_norm, self.ranks, self.compute.dtype, momentum)

    def reference_replies(self) -> list[tuple[int, Sample]]:
        """With their prompts' numbers. They are the same in every round of a run."""

        def draw(requests: Sequence[Request]) -> list[tuple[int, Sample]]:
            with self.networks.reference() as reference:
                samples = draw_replies(reference, self.task, requests, self.compute)
            return [(number, drawn) for (number, _), drawn in zip(requests, samples)]

        return self.ranks.map(draw, self._random_requests(BASELINE_SAMPLES, (self.seed[0], 0, BASELINE)))

    def measure_baseline(self, replies: Sequence[tuple[int, Sample]]) -> Tensor:
        """Finds the reward's scale on `reference_replies`, and returns their rewards."""

        def score(part: Sequence[tuple[int, Sample]]) -> list[Tensor]:
            numbers, samples = zip(*part)
            return [row.float().clone() for row in self.task.score(numbers, samples, 0).members]

        progress = self.progress
        members = torch.stack(self.ranks.map(score, replies))
        progress.reference_members = members.mean(0).tolist()
        reward = members.mean(1)
        progress.reference_deviation = float(reward.std()) or 1.0
        if self.settings.normalize_reward:
            progress.reward_mean, progress.reward_scale = float(reward.mean()), progress.reference_deviation
        return reward

    def within_kl_limit(self, for_good: bool = False) -> AbstractContextManager[None]:
        """For saving the policy. A batch's KL is noisy and an update old, so near the limit we measure."""
        limit, progress = self.settings.max_kl, self.progress
        if limit is None:
            return nullcontext()
        kls = progress.kls
        if len(kls) == WATCHED_STEPS and 2 * max(kls) - min(kls) < SURELY_WITHIN * limit:
            return nullcontext()

        def kl_of(requests: Sequence[Request]) -> list[float]:
            states: list[Tensor] = []
            samples = draw_replies(self.networks.policy, self.task, requests, self.compute, states)
            temperature = self.task.sampling.temperature
            found = measure_divergence(self.networks, samples, states, temperature, self.compute)
            return [divergence.kl for divergence in found]

        def measure(call: int) -> list[float]:
            seed = (*self.seed, LIMIT, progress.step, call)
            return self.ranks.map(kl_of, self._random_requests(FEWEST_REPLIES, seed))

        return held_within(self.networks, limit, measure, for_good)

    def _random_requests(self, count: int, seed: Seed) -> list[Request]:
        numbers = np.random.default_rng(seed).integers(self.task.prompts, size=count)
        return [(int(number), (*seed, 1, row)) for row, number in enumerate(numbers)]

    def step(self) -> dict[str, float]:
        """Plays a batch and learns from it. Returns the step's metrics."""
        began = time.perf_counter()
        settings, progress = self.settings, self.progress
        progress.step += 1
        rollouts = self.rollouts = self.ranks.map(
            lambda part: collect_rollouts(self.networks, self.task, part, progress.step - 1, self.compute),
            self._requests(),
        )
        played = time.perf_counter()

        members = torch.stack([rollout.members for rollout in rollouts])
        finished = torch.tensor([rollout.sample.finished for rollout in rollouts])
        gains = self._update_gains(members)
        reward = maths.cautious_reward(members, gains, settings.caution)
        scores = self._normalised(reward) - torch.where(finished, 0, settings.unfinished_penalty)
        rewards = reply_rewards(rollouts, scores, progress.kl_coef)
        prefixes = [self._normalised(rollout.prefix_scores) for rollout in rollouts]
        learned = self.learn(compute_advantages(rollouts, rewards, prefixes, settings, progress.moments))

        tokens = sum(len(rollout.sample.reply) for rollout in rollouts)
        metrics = {
            "step": progress.step,
            "seconds": time.perf_counter() - began,
            "rollout_seconds": played - began,
            "reward": float(members.mean()),
            "score": float(scores.mean()),
            "disagreement": float(disagreement(members).mean()),
            "gain": float(gains.mean()),
            "gain_spread": self._gain_spread(members, gains),
            "kl": fmean(rollout.divergence.kl for rollout in rollouts),
            "kl_coef": progress.kl_coef,
            "entropy": sum(rollout.divergence.entropy for rollout in rollouts) / tokens,
            "response_tokens": tokens,
            "length": tokens / len(rollouts),
            "finished": float(finished.float().mean()),
            **_part_means(rollouts),
            **learned,
        }
        if settings.kl_target is not None:
            progress.kl_coef = maths.adapt_kl_coef(progress.kl_coef, metrics["kl"], settings.kl_target)
        self._watch(metrics["kl"], metrics["gain_spread"])
        return metrics

    def _normalised(self, reward: Tensor) -> Tensor:
        settings = self.settings
        lead = reward - self.progress.reward_mean
        if settings.saturate and self.task.in_log_odds:
            lead = maths.saturated(lead)
        scores = lead / self.progress.reward_scale
        clip = settings.reward_clip
        return scores.clamp(-clip, clip) if settings.normalize_reward and clip else scores

    def _update_gains(self, members: Tensor) -> Tensor:
        progress = self.progress
        gains = members.mean(0) - torch.tensor(progress.reference_members or 0.0)
        if progress.gains:
            gains = gains.lerp(torch.tensor(progress.gains), min(GAIN_MEMORY, 1 - 1 / progress.step))
        progress.gains = gains.tolist()
        return gains

    def _gain_spread(self, members: Tensor, gains: Tensor) -> float:
        """Less what the luck of the replies adds, which is there even if the policy has not moved."""
        averaged = len(members) * min(self.progress.step, WATCHED_STEPS)
        luck = (members - members.mean(1, keepdim=True)).var(0).mean() * (1 / averaged + 1 / BASELINE_SAMPLES)
        return float((disagreement(gains) ** 2 - luck).relu().sqrt())

    def _requests(self) -> list[Request]:
        """A group for each of the next prompts of an endless series of shuffled passes."""
        step = self.progress.step
        prompts = self.task.prompts
        each = self.settings.replies
        size = self.settings.batch_size // each
        places = [divmod(place, prompts) for place in range((step - 1) * size, step * size)]
        orders = {
            lap: np.random.default_rng((*self.seed, PROMPTS, lap)).permutation(prompts)
            for lap in dict(places)
        }
        numbers = [int(orders[lap][at]) for lap, at in places for _ in range(each)]
        return [(number, (*self.seed, REPLIES, step, row)) for row, number in enumerate(numbers)]

    def learn(self, batch: Sequence[Episode]) -> dict[str, float]:
        settings, step = self.settings, self.progress.step
        acting = step > settings.idle_steps
        scale = maths.rate_scale(settings.schedule, step, max(step, settings.steps))
        if acting and settings.warmup_steps:
            scale *= min(1, (step - settings.idle_steps) / settings.warmup_steps)
        shuffle = np.random.default_rng((*self.seed, MINIBATCHES, step))
        groups = np.arange(len(batch)).reshape(-1, settings.replies)  # together, they share their prompt
        orders = [shuffle.permutation(groups).ravel() for _ in range(settings.epochs)]
        seen: list[dict[str, float]] = []
        updates = 0
        for rows in (rows for order in orders for rows in np.array_split(order, settings.minibatches)):
            minibatch = [batch[row] for row in rows]
            found: dict[str, float] = {}
            seen.append(found)
            for agent, learner in self.learners.items():
                if agent.value_head is None and not acting:
                    continue
                found |= self.backward(agent, minibatch, acting)
                if updates and settings.max_update_kl and found.get("update_kl", 0) > settings.max_update_kl:
                    learner.optimizer.zero_grad()
                    return _summary(seen, updates)
                grad_norm = learner.step(scale)
                found = {"grad_norm": grad_norm} | found  # the actor's, which comes first
            seen[-1] = found
            updates += 1
        return _summary(seen, updates)

    def backward(self, agent: Agent, minibatch: Sequence[Episode], acting: bool) -> dict[str, float]:
        """The gradient of the mean loss over all the minibatch's tokens, however they are split up."""
        acts = acting and agent.is_actor
        return self.learners[agent].backward(
            minibatch,
            lambda episodes: batches(agent.model, [each.sample.span.ids for each in episodes], self.compute),
            weight=1 / sum(len(episode.sample.reply) for episode in minibatch),
            lm_head=ChunkedLMHead(agent.model, self.task.sampling.temperature, self.compute)
            if acts
            else None,
        )

    def _watch(self, kl: float, gain_spread: float) -> None:
        """One batch is too noisy to end a round on, so the limits apply to the mean of a few."""
        progress, settings = self.progress, self.settings
        progress.kls = [*progress.kls, kl][-WATCHED_STEPS:]
        if len(progress.kls) < WATCHED_STEPS:
            return
        spread = gain_spread / progress.reference_deviation
        if settings.max_gain_spread and spread > settings.max_gain_spread:
            progress.stopped = (
                f"the ensemble's members differ by {spread:.2f} deviations on what the policy has gained "
                "(ppo.max_gain_spread), so it has left what the labels cover"
            )
        elif settings.max_kl and (kl := fmean(progress.kls)) > settings.max_kl:
            progress.stopped = (
                f"the policy reached {kl:.1f} nats from the starting model, and is saved within the limit "
                "(ppo.max_kl)"
            )


def _part_means(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Over the replies that each applies to."""
    found: dict[str, list[float]] = {}
    for rollout in rollouts:
        for name, value in rollout.parts.items():
            if math.isfinite(value):
                found.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in found.items()}


def _summary(seen: list[dict[str, float]], updates: int) -> dict[str, float]:
    """Means over the minibatches. The first log-ratio shows how far sampler and trainer are apart."""
    names = [name for name in seen[0] if name != "log_ratio"]
    means = {name: fmean(found[name] for found in seen if name in found) for name in names}
    first = {"first_log_ratio": seen[0]["log_ratio"]} if "log_ratio" in seen[0] else {}
    return means | first | {"updates": updates}
