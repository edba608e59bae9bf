"""Advantages without a critic: from a reply's group, and from what the reward makes of its beginnings.

A reply is cut into stretches at fixed token counts. The value at each cut is a regression of the return on
the score of the reply so far, so a stretch is credited with what it changed, and not with the others' luck.
Without cuts this is RLOO (Ahmadian et al. 2024).
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from . import maths
from .words import word_advantages

MEMORY = 0.8  # the share of the regression's sums that a step keeps
RIDGE = 0.03  # times each regressor's sum of squares
Moments = list[list[list[float]]]
"""For each stretch, the sums of products of: one, the prefix's score, the group's baseline, the return."""
ONE, REGRESSORS, RETURN = 0, slice(3), 3  # their places there


def cuts_before(length: int) -> list[int]:
    """4, 8, 12, 16, 24, 32, 48 and so on. All of a reply's prefixes are about three times its length."""
    cuts = sorted({4, *(size << power for size in (8, 12) for power in range(length.bit_length()))})
    return [cut for cut in cuts if cut < length]


def group_advantages(
    rewards: Sequence[Tensor],
    prefixes: Sequence[Tensor],
    group_size: int,
    gae_lambda: float,
    moments: Moments,
    words: Sequence[Tensor] = (),
    word_credit: float = 0,
) -> list[Tensor]:
    """Each token's advantage, from each token's reward. `moments` is brought up to date.

    prefixes: for each reply, its scores at `cuts_before` its length; or none for any reply.
    words: for each reply, its `word_features`; or none.
    """
    stretches = [
        torch.bucketize(
            torch.arange(len(tokens)), torch.tensor(cuts_before(len(tokens))[: len(scores)]), right=True
        )
        for tokens, scores in zip(rewards, prefixes)
    ]
    summed = pad_sequence([at.bincount(tokens).float() for at, tokens in zip(stretches, rewards)], True)
    returns = summed.flip(1).cumsum(1).flip(1)
    baseline = maths.leave_one_out(returns[:, 0], group_size)
    if summed.shape[1] == 1:
        values = baseline[:, None]
    else:
        # In a lone group, a baseline's distance from the mean would give its own reply's return away.
        prompt_worth = baseline if len(baseline) > group_size else baseline.mean().expand_as(baseline)
        values = _values(returns, prefixes, prompt_worth, moments)
    advantages = maths.advantages(summed, values, gamma=1, gae_lambda=gae_lambda)
    by_token = [row[at] for row, at in zip(advantages, stretches)]
    if not words:
        return by_token
    changes = maths.advantages(summed, values, gamma=1, gae_lambda=0)
    return [
        own + word_credit * more for own, more in zip(by_token, word_advantages(words, stretches, changes))
    ]


def _values(returns: Tensor, prefixes: Sequence[Tensor], baseline: Tensor, moments: Moments) -> Tensor:
    """At the start of each stretch, and zero once a reply has ended: [episodes, stretches]."""
    level = baseline.mean()  # taken out, so that a rising reward does not outdate the sums
    scores = pad_sequence([torch.cat([level[None], each]) for each in prefixes], True, torch.nan)
    going = scores.isfinite()
    columns = torch.broadcast_tensors(
        torch.ones(()), scores - level, baseline[:, None] - level, returns - level
    )
    rows = torch.stack(columns, 2).where(going[:, :, None], 0).double()
    sums = torch.einsum("esi,esj->sij", rows, rows)
    for stretch, earlier in enumerate(moments[: len(sums)]):
        sums[stretch] += MEMORY * sums.new_tensor(earlier)
    moments[: len(sums)] = sums.tolist()

    gram, with_return = sums[:, REGRESSORS, REGRESSORS], sums[:, REGRESSORS, RETURN]
    spread = gram.diagonal(dim1=1, dim2=2) - gram[:, ONE] ** 2 / gram[:, ONE, ONE, None]
    weights = torch.linalg.solve(gram + torch.diag_embed(RIDGE * spread + 1e-6), with_return)
    return ((rows[:, :, REGRESSORS] * weights).sum(2).float() + level).where(going, 0)
