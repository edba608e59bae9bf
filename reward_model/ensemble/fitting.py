"""Bayesian Bradley-Terry regression. Members are posterior draws, so they differ where votes are few."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.records import Vote
from ..base import numbered
from .evidence import Evidence
from .features import Block, Features
from .prior import usual_prior
from .regression import (
    Design,
    laplace_draws,
    logistic_modes,
    principal_axes,
    slope_and_curvature,
    with_lapses,
)

FOLDS = 5
EVIDENCE_VOTES = 1000  # the most that the prior's variances are set from
SCALE_VOTES = 3000  # and its scale and axes, which cost less
EVIDENCE_STEPS = 14
PRECISIONS = 4 ** torch.arange(2.0, -2.1, -1)  # of that prior as a whole
LAPSES = torch.tensor([0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 0.95])  # shares of votes cast carelessly
USUAL_LAPSE = 0.04
CHOSEN_WORTH = 300  # in calibration, all the votes that a rule chose count as at most this many random ones
# The priors that left-out votes are weighed against: each is a penalty on the log-posterior.
LAPSE_PENALTY = 4  # times the lapse
PRECISION_FIRMNESS = 0.3  # times the square of the log of the precision
FACTOR_FIRMNESS = 4  # likewise, for the factor on the margins
TUNED_FACTOR_FIRMNESS = 0.25  # a tuned backbone inflates the margins


@dataclass(frozen=True)
class Comparisons:
    """Votes as tensors, one row each."""

    blocks: tuple[Block, ...]
    difference: Tensor  # [votes, features], reply a's minus reply b's
    target: Tensor  # [votes], see `Vote.target`
    weight: Tensor  # [votes], the strength
    cluster: Tensor  # [votes], a number; a cluster stays within one fold
    annotator: Tensor  # [votes], numbered from 0
    actively_selected: Tensor  # [votes], true where a rule picked the pair, and not chance
    unseen_by_backbone: Tensor  # [votes], false where the backbone was tuned on the vote

    @classmethod
    def of(
        cls, votes: Sequence[Vote], differences: Features, tuned_on: Set[str] = frozenset()
    ) -> "Comparisons":
        """`tuned_on` holds the clusters that the backbone has seen."""
        return cls(
            differences.blocks,
            differences.values,
            target=torch.tensor([vote.target for vote in votes]),
            weight=torch.tensor([float(vote.strength) for vote in votes]),
            cluster=torch.from_numpy(numbered(vote.pair.prompt.cluster for vote in votes)),
            annotator=torch.from_numpy(numbered(vote.annotator for vote in votes)),
            actively_selected=torch.tensor([vote.pair.chosen_by not in ("file", "random") for vote in votes]),
            unseen_by_backbone=torch.tensor([vote.pair.prompt.cluster not in tuned_on for vote in votes]),
        )

    @property
    def is_decided(self) -> Tensor:
        return self.target != 0.5

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: Tensor | slice | list[int]) -> "Comparisons":
        return replace(self, **{name: each[rows] for name, each in vars(self).items() if name != "blocks"})


def fit_posterior(votes: Comparisons, members: int, seed: int) -> Tensor:
    """The members' weights, [features, members]. Their mean is the mode.

    Each annotator's carelessness and the calibration come from left-out clusters.
    """
    generator = torch.Generator().manual_seed(seed)
    fold = _folds(votes)
    training = votes.weight.where(torch.arange(FOLDS + 1)[:, None] != fold, 0)  # the last leaves none out
    lapse = torch.full_like(votes.target, USUAL_LAPSE)

    are_few = len(votes) <= EVIDENCE_VOTES
    order = torch.arange(len(votes)) if are_few else torch.randperm(len(votes), generator=generator)
    prior = usual_prior(votes.difference[order[:SCALE_VOTES]], votes.blocks)
    some = votes[order[:EVIDENCE_VOTES]]
    evidence = Evidence(some.difference, prior, some.target, training if are_few else some.weight[None])
    evidence.refine(lapse[: len(some)], EVIDENCE_STEPS)
    prior = prior.widened(evidence.factors[-1])
    axes, energy = principal_axes(votes.difference, prior.inputs)
    design = Design(votes.difference, prior.weights(axes), energy)

    def modes(weight: Tensor, precisions: Tensor, lapse: Tensor, steps: int) -> Tensor:
        each = precisions.repeat_interleave(len(weight))
        return logistic_modes(design, votes.target, lapse, weight.repeat(len(precisions), 1), each, steps)

    def left_out(precisions: Tensor, lapse: Tensor, steps: int) -> Tensor:
        """Each vote's margin by the folds that it is not in: [votes, precisions]."""
        if are_few:  # where the variances would flatter their own votes, each fold has its own
            margins = torch.cat([evidence.margins_under(float(each), lapse) for each in precisions])
        else:
            margins = design.margins(modes(training, precisions, lapse, steps))
        return margins.unflatten(0, (-1, FOLDS + 1))[:, fold, torch.arange(len(fold))].T

    precision, margin = _weigh_fits(left_out(PRECISIONS, lapse, steps=25), votes)
    lapse = _lapses(margin, votes)
    chosen = torch.tensor([precision])
    unseen = left_out(chosen, lapse, steps=50)
    mode = modes(training[-1:], chosen, lapse, steps=60)[0]

    noise = torch.randn(len(axes), members, generator=generator)
    noise -= noise.mean(1, keepdim=True)
    along = axes.T @ noise
    _, curvature = slope_and_curvature(design.margins(mode), votes.target, lapse)
    inside = axes @ (mode[:, None] + laplace_draws(design, votes.weight * curvature, precision, along))
    outside = (noise - axes @ along) / precision**0.5  # where no vote has looked, the prior stands
    return _calibration(unseen, votes) * prior.weights(inside + outside)


def _folds(votes: Comparisons) -> Tensor:
    """With too few clusters the pairs are dealt out instead, each with all its votes."""
    cluster = votes.cluster
    if len(cluster.unique()) < FOLDS:
        cluster = votes.difference.norm(dim=1)
    return cluster.unique(return_inverse=True)[1] % FOLDS


def _log_posterior(unseen: Tensor, votes: Comparisons, weight: Tensor, factors: Tensor) -> Tensor:
    """Of each factor on each column of margins: [columns, factors].

    Ties are left out, since a margin is the log-odds that a wins, given that one side does.
    """
    margins = (unseen[:, :, None] * factors).flatten(1)
    likelihood = weight.where(votes.is_decided, 0) @ (
        F.logsigmoid(-margins) + votes.target[:, None] * margins
    )
    firmness = FACTOR_FIRMNESS if votes.unseen_by_backbone.all() else TUNED_FACTOR_FIRMNESS
    return likelihood.view(-1, len(factors)) - firmness * factors.log().square()


def _weigh_fits(unseen: Tensor, votes: Comparisons) -> tuple[float, Tensor]:
    """The precision and the calibrated margins, as posterior means: the best fit may be mere luck."""
    factors = 2 ** torch.linspace(-2, 2, 25)
    support = _log_posterior(unseen, votes, votes.unseen_by_backbone.float(), factors)
    belief = (
        (support - PRECISION_FIRMNESS * PRECISIONS.log()[:, None] ** 2).flatten().softmax(0).view_as(support)
    )
    return float((belief.sum(1) @ PRECISIONS.log()).exp()), unseen @ (belief @ factors)


def _lapses(unseen: Tensor, votes: Comparisons) -> Tensor:
    """For each vote, the share of its annotator's votes that look like tosses of a coin."""
    prob = with_lapses(unseen.sigmoid()[:, None], LAPSES)
    target = votes.target[:, None]
    likelihood = target * prob.log() + (1 - target) * (-prob).log1p()
    support = (-LAPSE_PENALTY * LAPSES).repeat(int(votes.annotator.max()) + 1, 1)
    support.index_add_(0, votes.annotator, likelihood.where(votes.is_decided[:, None], 0))
    return (support.softmax(1) @ LAPSES)[votes.annotator]


def _calibration(unseen: Tensor, votes: Comparisons) -> Tensor:
    """The factor on the margins. Pairs that a rule chose are not typical, so random ones take over."""
    factors = 2 ** torch.linspace(-4, 4, 257)
    share = (CHOSEN_WORTH / (votes.actively_selected & votes.unseen_by_backbone).sum()).clamp(max=1)
    weight = torch.where(votes.actively_selected, share, 1.0).where(votes.unseen_by_backbone, 0)
    return _log_posterior(unseen, votes, weight, factors)[0].softmax(0) @ factors
