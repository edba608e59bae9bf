"""Fitting Bradley-Terry heads to votes. Members are draws from the posterior, so they differ where votes are few."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS = 5
PRIORS = 10 ** torch.arange(2.5, -1.6, -0.5)  # precisions, for features of unit length


@dataclass(frozen=True)
class Comparisons:
    """Votes as tensors, one row each."""

    a: Tensor  # [votes, features]
    b: Tensor  # [votes, features]
    context: Tensor  # [votes, features], of the prompt with an empty reply
    target: Tensor  # [votes], 1 where a won, 0 where b won, 0.5 for a tie
    weight: Tensor  # [votes]
    cluster: Tensor  # [votes], numbered from 0; a cluster stays within one fold


@dataclass(frozen=True)
class Heads:
    weight: Tensor  # [features, members]
    offset: Tensor  # [features, members], predicts from the context what a member gives a typical reply
    bias: Tensor  # [members]

    def __call__(self, features: Tensor, context: Tensor) -> Tensor:
        """Each member's reward, centred for its prompt: [texts, members]."""
        return features @ self.weight - context @ self.offset - self.bias


def preference_loss(margin: Tensor, target: Tensor) -> Tensor:
    """Bradley-Terry loss of each model on each vote. margin: [votes, models], reward of a minus reward of b."""
    return F.binary_cross_entropy_with_logits(margin, target[:, None].expand_as(margin), reduction="none")


def principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal axes of the rows' span, [features, rank], and the sum of squares along each."""
    wide = len(rows) < rows.shape[1]
    energy, vectors = torch.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    kept = energy > 1e-6 * energy[-1].clamp(min=1e-6)
    energy, vectors = energy[kept], vectors[:, kept]
    return (rows.T @ vectors / energy.sqrt() if wide else vectors), energy


def solve(inputs: Tensor, target: Tensor, weight: Tensor, prior: Tensor, steps: int) -> Tensor:
    """Many ridge logistic regressions at once: [rank, problems].

    inputs: [votes, rank], with orthogonal columns. weight: [votes, problems]. prior: [problems].
    The loss curves by at most 1/4, which gives a safe step along each axis; momentum does the rest.
    """
    bound = (inputs**2).sum(0)[:, None] * weight.amax(0) / 4 + prior
    current = previous = torch.zeros_like(bound)
    for step in range(steps):
        ahead = current + step / (step + 3) * (current - previous)
        error = (torch.sigmoid(inputs @ ahead) - target[:, None]) * weight
        previous, current = current, ahead - (inputs.T @ error + prior * ahead) / bound
    return current


def choose_prior(inputs: Tensor, votes: Comparisons) -> tuple[float, float]:
    """The prior that best predicts unseen clusters, and the factor that then calibrates the margins."""
    grouped = votes.cluster if votes.cluster.max() >= 1 else torch.arange(len(inputs))
    fold = grouped % FOLDS
    training = (fold[:, None] != torch.arange(FOLDS)) * votes.weight[:, None]
    fits = solve(inputs, votes.target, training.repeat(1, len(PRIORS)), PRIORS.repeat_interleave(FOLDS), 50)
    unseen = (inputs @ fits).unflatten(1, (-1, FOLDS))[torch.arange(len(inputs)), :, fold]
    factors = 2 ** torch.linspace(-1.5, 1.5, 25)
    losses = torch.stack(
        [votes.weight @ preference_loss(unseen * factor, votes.target) for factor in factors]
    )
    # With few votes the losses say little, and these terms keep both choices moderate.
    losses += 4 * factors.log()[:, None] ** 2 + 0.1 * PRIORS.log() ** 2
    factor, prior = divmod(int(losses.argmin()), len(PRIORS))
    return float(PRIORS[prior]), float(factors[factor])


def draw_deviations(inputs: Tensor, axes: Tensor, curvature: Tensor, prior: float, noise: Tensor) -> Tensor:
    """Turns standard normal `noise`, [features, members], into draws from the Laplace posterior about zero."""
    precision = (inputs.T * curvature) @ inputs + prior * torch.eye(axes.shape[1])
    along = axes.T @ noise
    inside = torch.linalg.solve_triangular(torch.linalg.cholesky(precision).T, along, upper=True)
    return axes @ inside + (noise - axes @ along) / prior**0.5


def fit_offsets(context: Tensor, level: Tensor, cluster: Tensor) -> tuple[Tensor, Tensor]:
    """Votes leave each prompt's offset free. Ridge regression predicts it, so that it can be taken out.

    level: [votes, members], each member's mean reward for a vote's two replies.
    """
    _, prompt = torch.unique(torch.stack([cluster.float(), context.sum(1)], 1), dim=0, return_inverse=True)
    votes = torch.bincount(prompt)[:, None]
    context, level = (
        rows.new_zeros(len(votes), rows.shape[1]).index_add_(0, prompt, rows) / votes
        for rows in (context, level)
    )
    scale = context.std(0, correction=0).clamp(min=1e-3 * float(context.abs().mean()) + 1e-12)
    inputs, wanted = (context - context.mean(0)) / scale, level - level.mean(0)
    axes, energy = principal_axes(inputs)
    basis = inputs @ axes / energy.sqrt()
    along = basis.T @ wanted

    def left_out_error(ridge: float) -> float:
        kept = energy / (energy + ridge)
        leverage = basis**2 @ kept + 1 / len(inputs)
        return float(
            (
                ((wanted - basis @ (kept[:, None] * along)) / (1 - leverage[:, None]).clamp(min=1e-6)) ** 2
            ).sum()
        )

    ridge = min((inputs.shape[1] * 4.0**power for power in range(5, -3, -1)), key=left_out_error)
    offset = axes @ ((energy.sqrt() / (energy + ridge))[:, None] * along) / scale[:, None]
    return offset, level.mean(0) - context.mean(0) @ offset


def fit_heads(votes: Comparisons, members: int, seed: int) -> Heads:
    difference = votes.a - votes.b
    spread = difference.pow(2).mean(0).sqrt()
    scale = (spread + 0.1 * spread.median()).clamp(min=1e-6) * len(spread) ** 0.5
    axes, _ = principal_axes(difference / scale)
    inputs = difference / scale @ axes
    prior, factor = choose_prior(inputs, votes)
    mode = solve(inputs, votes.target, votes.weight[:, None], torch.tensor([prior]), 200)

    chance = torch.sigmoid(inputs @ mode)[:, 0]
    noise = torch.randn(len(scale), members, generator=torch.Generator().manual_seed(seed))
    noise -= noise.mean(1, keepdim=True)  # so that the members' mean is the mode itself
    deviations = draw_deviations(inputs, axes, votes.weight * chance * (1 - chance), prior, noise)
    weight = factor * (axes @ mode + deviations) / scale[:, None]
    return Heads(weight, *fit_offsets(votes.context, (votes.a + votes.b) @ weight / 2, votes.cluster))
