"""Choosing which pairs to ask about."""

import torch
from torch import Tensor

from .base import disagreement


def choose(rule: str, margins: Tensor, count: int, generator: torch.Generator) -> list[int]:
    """Indices of up to `count` pairs. margins: [pairs, members], each member's reward of a minus b."""
    count = min(count, len(margins))
    if rule == "random":
        return torch.randperm(len(margins), generator=generator)[:count].tolist()
    if rule == "variance":
        return disagreement(margins).topk(count).indices.tolist()
    return _spread_out(margins, count)


def _spread_out(margins: Tensor, count: int) -> list[int]:
    """Greedily, the pair whose answer would most reduce the members' disagreement over the whole pool.

    After each pick the members are moved as that answer would narrow them, so its look-alikes lose their appeal.
    """
    deviation = (margins - margins.mean(1, keepdim=True)) / margins.shape[1] ** 0.5
    chance = torch.sigmoid(margins)
    information = (chance * (1 - chance)).mean(1)
    picks: list[int] = []
    for _ in range(count):
        variance = (deviation**2).sum(1)
        explained = (deviation @ (deviation.T @ deviation) * deviation).sum(1)
        gain = information * explained / (1 + information * variance)
        gain[picks] = -1
        picks.append(pick := int(gain.argmax()))
        direction = torch.nn.functional.normalize(deviation[pick], dim=0)
        shrink = 1 - (1 + information[pick] * variance[pick]) ** -0.5
        deviation = deviation - shrink * torch.outer(deviation @ direction, direction)
    return picks
