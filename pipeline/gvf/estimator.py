"""The values of many policies from one sample of their mixture. Pure numpy.

A reply is one action. For a cumulant c, policy i's value has the doubly robust estimate: the mean of

    b + w · [g − b + (labelled ÷ q) · (c − g)]

where w = πᵢ ÷ μ is its weight, g a prediction of c, q the propensity of a label, and b a baseline.
g and b only remove noise: the mean is right whatever they are, so long as b does not see the reply,
and g does not see its label.

Shapes: N replies, K policies, P quantities. `clusters` [N] numbers the replies' prompts.
"""

import numpy as np
from numpy.typing import NDArray

from ...reward_model.metrics.statistics import TINY, cluster_sums

Array = NDArray[np.float64]
Indices = NDArray[np.intp]


def mixture_weights(log_probs: Array, shares: Array) -> Array:
    """The balance heuristic of multiple importance sampling: πᵢ ÷ μ, at most 1 ÷ shareᵢ: [N, K].

    log_probs: [N, K], of each whole reply under each policy; -inf where a policy cannot give it.
    shares: [K] or [N, K], each policy's part in the mixture that the reply was drawn from.
    """
    odds = np.exp(log_probs - log_probs.max(1, keepdims=True))
    return odds / (odds * shares).sum(1, keepdims=True)


def corrected(predictions: Array, labels: Array, propensities: Array) -> Array:
    """Augmented inverse propensity weighting: g + (labelled ÷ q) · (c − g), with NaN for no label."""
    return predictions + np.nan_to_num(labels - predictions) / propensities


def contributions(weights: Array, values: Array, clusters: Indices, guide: Array | None = None) -> Array:
    """Each reply's term in each policy's value: [N, K]. Two columns subtract to a paired difference.

    values: [N], or [N, K] for a cumulant that differs between policies.
    guide: [N], the values or a prediction of them, from which to learn how much is owed to the prompt.
    """
    values = values.reshape(len(weights), -1)
    baseline = elsewhere(weights * values, clusters) / (elsewhere(weights, clusters) + TINY)
    if guide is not None:
        baseline = baseline + _prompt_effect(guide, clusters)[:, None]
    return baseline + weights * (values - baseline)


def effective_size(weights: Array, propensities: Array | float = 1.0) -> Array:
    """Kish's: the labels on a policy's own replies that the sample is worth, with no prediction: [K]."""
    return weights.sum(0) ** 2 / (((weights**2).T / propensities).sum(1) + TINY)


def differences(pairs: list[tuple[int, int]], policies: int) -> Array:
    """The contrasts "first less second": [K, pairs]."""
    each = np.eye(policies)
    return each[:, [first for first, _ in pairs]] - each[:, [second for _, second in pairs]]


def elsewhere(values: Array, clusters: Indices) -> Array:
    """For each reply, the sum of `values` [N, ...] over the other clusters."""
    sums, rows = cluster_sums(values, clusters)
    return (sums.sum(0) - sums)[rows]


def _prompt_effect(values: Array, clusters: Indices) -> Array:
    """What the other replies to its prompt foretell of a reply, by a line fitted on the other prompts."""
    sums, rows = cluster_sums(np.column_stack([values, np.ones_like(values)]), clusters)
    siblings = sums[rows, 1] - 1
    has = siblings > 0
    seen = (sums[rows, 0] - values) / np.maximum(siblings, 1)
    moments = np.column_stack([has, seen, values, seen * seen, seen * values]) * has[:, None]
    count, *totals = elsewhere(moments, clusters).T
    x, y, xx, xy = totals / np.maximum(count, 1)
    return has * (seen - x) * np.clip((xy - x * y) / (np.abs(xx - x * x) + TINY), 0, 1)
