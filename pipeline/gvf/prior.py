"""What the regression expects before any label. A few clear labels overrule it, and no interval rests on it.

The unit is one deviation of the judge's scores, or 25 points of win rate.
"""

import numpy as np

from .belief import Belief
from .estimator import Array

# The signals' coefficients, each for one deviation of its signal.
SLOPE = 0.45  # the reward's mean
SLOPE_DEVIATION = 0.4
MINOR = 0.1  # the deviation for any other signal
LEVEL = 1e3  # the deviation of the intercept: flat

# What a policy gains beyond its signals.
USUAL_KL = 10
FAR = 200  # nats, which also stands for another tokenizer
ROUGHNESS = {0.05: 0.45, 0.15: 0.35, 0.5: 0.15, 1.5: 0.05}  # a deviation over USUAL_KL nats: its chance
ALIGNED = 0.25  # the deviation of a further gain, in proportion to the policy's gain in reward
TREND = 0.15  # the mean and the deviation of a steady gain from the start of a training to its end
UNAIDED = 3  # without a reward, those three are so many times as large
GONE_WRONG = 0.2  # the chance that one policy has fallen off, and in a training all later ones with it
FALL = 1.25  # the mean and the deviation of that fall


def distances(log_probs: Array, averages: Array) -> Array:
    """The root of the mean KL between two policies, both ways, as a share of the usual: [K, K].

    averages: [K, N], which take each policy's mean over the replies.
    """
    expected = averages @ (log_probs - log_probs.max(1, keepdims=True)).clip(min=-FAR)
    kl = (expected.diagonal()[:, None] - expected).clip(min=0)
    return np.sqrt((kl + kl.T) / 2 / USUAL_KL)


def of_gains(apart: Array, overlap: Array, reward_gains: Array | None, ordered: bool) -> Belief:
    """Of the K authors' coefficients. In its first Gaussian, nothing has gone wrong.

    apart: [K, K], the distances. overlap: [K, K], how much of each one's replies are like each other's.
    """
    count = len(apart)
    lead, room = (apart[0], UNAIDED) if reward_gains is None else (reward_gains, 1)
    sizes, axes = np.linalg.eigh((apart[0] + apart[:, :1] - apart) / 2)
    motion = axes * sizes.clip(min=0) @ axes.T  # Lévy's Brownian motion, pinned at the start
    trend = room * TREND * np.linspace(0, ordered, count)
    steady = np.outer(trend, trend) + (room * ALIGNED) ** 2 * np.outer(lead, lead)
    smooth = np.array([steady + (room * roughness) ** 2 * motion for roughness in ROUGHNESS])

    # Row k is a fall at policy k, and row 0 is none. Whoever writes such replies falls too.
    falls = FALL * (np.triu(np.ones((count, count))) if ordered else np.eye(count)) @ overlap.T
    falls[0] = 0
    means = np.array([trend, *-falls[1:]])
    chances = [1 - GONE_WRONG] + [GONE_WRONG / (count - 1)] * (count - 1)
    return Belief(
        means.repeat(len(smooth), axis=0),
        np.concatenate([smooth + np.outer(fall, fall) for fall in falls]),
        np.outer(chances, list(ROUGHNESS.values())).ravel(),
    )


def of_coefficients(is_reward: list[bool], gains: Belief) -> Belief:
    """The signals', the authors' and the intercept."""
    ends = (len(is_reward), 1)
    means = np.pad(gains.means, ((0, 0), ends))
    means[:, : len(is_reward)] = np.where(is_reward, SLOPE, 0)
    deviations = np.r_[np.where(is_reward, SLOPE_DEVIATION, MINOR), np.zeros(len(gains.mean)), LEVEL]
    return Belief(
        means, np.pad(gains.covariances, ((0, 0), ends, ends)) + np.diag(deviations**2), gains.chances
    )
