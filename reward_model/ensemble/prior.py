"""The Gaussian prior on the weights, whose variances the votes' evidence then sets.

A view's states have one variance, and their widest axes another. Every scalar, common word and quality has
its own, so that what the votes ignore fades out: automatic relevance determination (MacKay 1992).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .features import Block, Kind
from .regression import principal_axes

# The variance that each is expected to add to a margin: all views' states together, the ramps together, and
# one of the others. The votes can overrule it.
USUAL_VARIANCE: dict[Kind, float] = {
    "states": 1.0,
    "ramps": 0.1,
    "scalars": 0.002,
    "scores": 0.5,
    "words": 1e-4,
}
QUALITY_VARIANCE = 0.005
OFTEN_MATTER = {"tokens": 10, "characters": 10, "likeness to the prompt": 10}  # times a scalar's variance
# How firm that expectation is: the degrees of freedom of a scaled inverse chi-squared hyperprior.
FIRMNESS = 1.0
STATES_FIRMNESS = 3.0  # a few hundred votes say little about the variance of so many weights
COMMON_WORDS = 100  # the others get no weight
LEAST_SPREAD = 0.1  # of a plain feature, so that a rare one gets no huge weight
PSEUDO_PAIRS = 3  # of the typical spread, which steady each state's own when pairs are few
SPREAD_FLOOR = 0.1  # the share of the states' median spread that is added to each


@dataclass(frozen=True)
class Prior:
    """A linear map from features to inputs whose weights are standard normal."""

    columns: Tensor  # [direct], the feature that each of the first inputs comes from
    directions: Tensor  # [features, derived], the weighted sums of features that are the other inputs
    scale: Tensor  # [inputs]
    group: Tensor  # [inputs], numbered from 0; a group's inputs share a variance
    firmness: Tensor  # [groups]

    def inputs(self, rows: Tensor) -> Tensor:
        """[pairs, features] to [pairs, inputs]."""
        return torch.cat([rows[:, self.columns], rows @ self.directions], 1).mul_(self.scale)

    def weights(self, standard: Tensor) -> Tensor:
        """Weights on the inputs, [inputs, n], as weights on the features."""
        direct, derived = (standard * self.scale[:, None]).tensor_split([len(self.columns)])
        return (self.directions @ derived).index_add_(0, self.columns, direct)

    def draws(self, count: int, seed: int) -> Tensor:
        """Weights on the features, [features, count], whose mean is zero."""
        noise = torch.randn(len(self.scale), count, generator=torch.Generator().manual_seed(seed))
        return self.weights(noise - noise.mean(1, keepdim=True))

    def widened(self, factors: Tensor) -> "Prior":
        """With each group's variance multiplied."""
        return replace(self, scale=self.scale * factors.sqrt()[self.group])


class _Inputs(NamedTuple):
    """Some of a prior's inputs."""

    scale: Tensor
    is_shared: bool = False  # whether they have one variance between them
    firmness: float = FIRMNESS


def usual_prior(rows: Tensor, blocks: Sequence[Block]) -> Prior:
    """The prior before any vote, scaled to these pairs' differences."""
    columns, directions, direct, derived = [], [], [], []
    state_blocks = sum(block.kind == "states" for block in blocks)
    for block in blocks:
        part = rows[:, block.columns]
        variance = USUAL_VARIANCE[block.kind]
        kept, scale = _standardised(part, block.kind)
        columns.append(block.start + kept)
        if block.kind == "states":
            axes = scale[:, None] * _widest_axes(part * scale)
            directions.append(F.pad(axes, (0, 0, block.start, rows.shape[1] - block.stop)))
            half = variance / state_blocks / 2
            direct.append(_shared(part, scale, half, STATES_FIRMNESS))
            derived.append(_shared(part @ axes, torch.ones(axes.shape[1]), half, STATES_FIRMNESS))
        elif block.kind == "ramps":
            direct.append(_shared(part, scale, variance, FIRMNESS))
        else:
            factors = torch.tensor([OFTEN_MATTER.get(name, 1) for name in block.names] or 1)
            direct.append(_Inputs(scale * (variance * factors).sqrt()))
    qualities = _qualities(rows, blocks)
    derived.append(_Inputs(torch.full(qualities.shape[1:], QUALITY_VARIANCE**0.5)))

    groups, firmness = [], []
    for inputs in (*direct, *derived):
        count = len(inputs.scale)
        group = torch.zeros(count, dtype=torch.long) if inputs.is_shared else torch.arange(count)
        groups.append(len(firmness) + group)
        firmness += [inputs.firmness] * len(group.unique())
    return Prior(
        columns=torch.cat(columns),
        directions=torch.cat([*directions, qualities], 1),
        scale=torch.cat([inputs.scale for inputs in (*direct, *derived)]),
        group=torch.cat(groups),
        firmness=torch.tensor(firmness),
    )


def _shared(part: Tensor, scale: Tensor, variance: float, firmness: float) -> _Inputs:
    """Inputs that between them add this variance to a usual margin, or less where they hardly differ."""
    power = (part * scale).square().sum(1).mean()
    return _Inputs(scale * (variance / power.clamp(min=1)).sqrt(), is_shared=True, firmness=firmness)


def _qualities(rows: Tensor, blocks: Sequence[Block]) -> Tensor:
    """Weights that measure each quality, [features, qualities], in which every view has the same say."""

    def of_unit_spread(part: Tensor, weights: Tensor) -> Tensor:
        power = (part @ weights).square().mean(0)
        return weights * torch.where(power > 0, power.rsqrt(), 0)

    known = {block: block.qualities for block in blocks if block.qualities is not None}
    weights = rows.new_zeros(rows.shape[1], max(map(len, known.values()), default=0))
    for block, directions in known.items():
        part = rows[:, block.columns]
        _, scale = _standardised(part, block.kind)
        weights[block.columns] = of_unit_spread(part, (directions * scale**2).T)
    return of_unit_spread(rows, weights)


def _standardised(part: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    """Which of a block's columns get weights, and the factors that give each about the same say."""
    power = part.square().mean(0)
    every = torch.arange(part.shape[1])
    if kind == "states":
        typical = float(power.mean()) or 1.0
        spread = ((len(part) * power + PSEUDO_PAIRS * typical) / (len(part) + PSEUDO_PAIRS)).sqrt()
        return every, 1 / ((spread + SPREAD_FLOOR * spread.median()) * len(spread) ** 0.5)
    if kind == "ramps":
        return every, torch.ones_like(power)
    if kind == "scores":  # one that no pair differs in has no known scale, so even a small weight may be huge
        return every, torch.where(power > 0, power.rsqrt(), 0)
    kept = power.argsort(descending=True, stable=True)[:COMMON_WORDS] if kind == "words" else every
    return kept, (power[kept] + LEAST_SPREAD**2).rsqrt()


def _widest_axes(part: Tensor) -> Tensor:
    """Preferences lie mostly along the few axes on which replies differ most. The wider, the longer."""
    axes, energy = principal_axes(part)
    ratio = energy / energy.mean()
    return axes[:, ratio > 1] * (ratio[ratio > 1] ** (2 / 3) - 1).sqrt()
