"""From a pool of pairs to those worth asking about: the step between texts and the rules of `queries`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..data.records import Content, Pair
from .base import disagreement
from .ensemble.featurizer import SLICE, Featurizer
from .ensemble.prior import usual_prior
from .queries import choose


def askable(pairs: Sequence[Pair], known: set[str]) -> list[Pair]:
    """Each new question once, and none whose replies read the same. `known` holds pairs' keys."""

    def shown(reply: Content) -> Content:
        return reply.strip() if isinstance(reply, str) else reply

    different = {pair.key: pair for pair in pairs if shown(pair.response_a) != shown(pair.response_b)}
    return [pair for key, pair in different.items() if key not in known]


def margins(featurizer: Featurizer, weight: Tensor | None, pairs: Sequence[Pair], seed: int) -> Tensor:
    """Each member's reward of reply a less reply b: [pairs, members].

    Before there are votes there is no `weight`, and the members are draws from the prior.
    """
    parts = []
    for start in range(0, len(pairs), SLICE):
        rows = featurizer.differences(pairs[start : start + SLICE], qualities=weight is None)
        if weight is None:
            members = featurizer.backbone.settings.members
            weight = usual_prior(rows.values, rows.blocks).draws(members, seed)
        parts.append(rows.values @ weight)
    return torch.cat(parts)


def pick(rule: str, pool: Sequence[Pair], rows: Tensor, is_fitted: bool, count: int, seed: int) -> list[Pair]:
    """Each with why it was chosen. rows: the margins of the pool, then those of pairs that wait for a fit."""

    def noted(row: int, why: str) -> Pair:
        pair = replace(pool[row], chosen_by=why, disagreement=None, p_a=None)
        if not is_fitted:
            return pair
        return replace(
            pair, disagreement=float(disagreement(rows[row])), p_a=float(rows[row].mean().sigmoid())
        )

    picks = choose(rule, rows[: len(pool)], rows[len(pool) :], count, seed)
    return [noted(row, why) for row, why in picks.items()]
