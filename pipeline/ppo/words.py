"""Credit for single tokens, from what the reward makes of a word alone.

A stretch's advantage reaches each of its tokens with the luck of all the others. But much of it is explained
by two features of its words, and along those the policy gradient can be had almost without noise. This
lengthens the step there: it adds the natural gradient within those features (Kakade 2001). The
changes are TD errors, so the optimum stays where it is only as far as the values are right.
"""

import unicodedata
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

FEWEST_REPLIES = 4  # that must reach a stretch, for its deviation to be known


def word_features(
    replies: Sequence[Sequence[str]], prompts: Sequence[Sequence[str]], score: Callable[[list[str]], Tensor]
) -> list[Tensor]:
    """For each reply, [tokens, features]: the token's score as a whole reply, and whether the prompt has it.

    Texts are given token by token. A token that repeats another, or is no word, has NaN and 0.
    """
    news = [_first_uses(reply) for reply in replies]
    distinct = list(dict.fromkeys(reply[at] for reply, new in zip(replies, news) for at in new.values()))
    scores = dict(zip(distinct, score(distinct).tolist())) if distinct else {}
    found = []
    for reply, new, prompt in zip(replies, news, prompts):
        asked, rows = _first_uses(prompt), [[torch.nan, 0.0]] * len(reply)
        for word, at in new.items():
            rows[at] = [scores[reply[at]], float(word in asked)]
        found.append(torch.tensor(rows))
    return found


def _first_uses(tokens: Sequence[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for at, token in enumerate(tokens):
        word = token.strip().casefold()
        if word and all(unicodedata.category(each)[0] in "LMN" for each in word):  # letters, marks, numbers
            places.setdefault(word, at)
    return places


def word_advantages(features: Sequence[Tensor], stretches: Sequence[Tensor], changes: Tensor) -> list[Tensor]:
    """What each token's features foretell of its stretch's change, as if they held for the whole stretch.

    stretches: for each reply, the stretch of each token. changes: [episodes, stretches], the TD errors.
    """
    lengths = [len(at) for at in stretches]
    tokens = torch.cat(list(features))
    tokens = (tokens - tokens.nanmean(0)).nan_to_num(0)
    tokens /= tokens.square().mean(0).sqrt().clamp(min=1e-12)
    stretch = torch.cat(list(stretches))
    place = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)) * changes.shape[1] + stretch
    sizes = place.bincount(minlength=changes.numel()).view_as(changes)
    # Not `index_put_`, whose threads add in any order, so that a resumed run would differ.
    sums = tokens.new_zeros(changes.numel(), tokens.shape[1]).index_add_(0, place, tokens)
    sums = sums.unflatten(0, changes.shape)

    # Stretches at one place in the replies are put on one scale, so that all share a regression.
    reached = (sizes > 0) & ((sizes > 0).sum(0) >= FEWEST_REPLIES)
    count = reached.sum(0).clamp(min=1)
    columns = torch.cat([sums, changes[:, :, None]], 2) * reached[:, :, None]
    centred = (columns - columns.sum(0) / count[:, None]) * reached[:, :, None]
    deviation = (centred[:, :, -1].square().sum(0) / count).sqrt()
    inputs = centred[:, :, :-1] / (sizes.sum(0) / count).sqrt()[:, None]
    wanted = centred[:, :, -1] / deviation.clamp(min=1e-12)
    slopes = _shrunk_slopes(inputs[reached], wanted[reached])
    return list((deviation[stretch] * (tokens @ slopes)).split(lengths))


def _shrunk_slopes(inputs: Tensor, wanted: Tensor) -> Tensor:
    """Least squares for `wanted` of unit variance. A slope within a standard error of zero becomes zero."""
    covariance = torch.linalg.inv(inputs.T @ inputs + torch.eye(inputs.shape[1]))
    slopes = covariance @ inputs.T @ wanted
    return slopes * (1 - covariance.diagonal() / slopes.square()).clamp(min=0)
