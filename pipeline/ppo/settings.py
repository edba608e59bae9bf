"""The `ppo` section of the config."""

from itertools import chain, count
from typing import Literal, Self

from pydantic import Field, model_validator

from ...data.settings import Located, Neutral, Settings
from ...runtime.settings import LoraSettings

OWN_ENSEMBLE = "ensemble"


class PPOSettings(Settings):
    reward_model: Located[str | list[str] | dict[str, float] | None] = None
    """A saved ensemble, a classifier, `file.py:function` or {NAME: WEIGHT, …}. null: the run's `ensemble`."""
    steps: int = Field(default=100, ge=0)
    """Batches of rollouts in each round."""
    batch_size: int = Field(default=32, ge=2)
    """Episodes in a step, over all processes."""
    group_size: int | None = Field(default=None, ge=1)
    """Replies to each prompt. null is 1 with a critic, and else 4, or as near as divides batch_size."""
    epochs: int = Field(default=1, ge=1)
    """Passes over each batch."""
    minibatches: int = Field(default=2, ge=1)
    """Optimiser steps in each pass."""
    learning_rate: float | None = Field(default=None, gt=0)
    """null is 48 ÷ the square of the model's width, at most 1e-4; with LoRA, 300 ÷ that, at most 1e-3."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The last two bring the learning rate down to zero at the end of each round."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the policy's learning rate rises from zero."""
    lora: LoraSettings | None = None
    """null tunes in full. {} takes the usual adapter, and {rank: 8} changes it."""

    kl_coef: float = Field(default=0.05, ge=0)
    """β, the reward that a nat of divergence from the starting model costs."""
    kl_target: float | None = Field(default=None, gt=0)
    """Nats a reply. If set, β adapts to hold the divergence there."""
    max_kl: float | None = Field(default=None, gt=0)
    """Nats a reply from the starting model. A round ends there, and no saved policy is further."""
    clip: float = Field(default=0.2, gt=0)
    """How far a token's probability ratio may leave 1 and still be rewarded."""
    max_update_kl: float | None = Field(default=0.25, gt=0)
    """A step's remaining updates are dropped once the policy has moved this many nats a token in it."""
    max_grad_norm: float = Field(default=0.1, gt=0)
    """Below most gradients' norm, so that one odd batch moves the policy no further than any other."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount for each token."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """With a critic, GAE's λ between tokens."""
    whiten_advantages: bool = True

    critic: Literal["none", "shared", "separate"] = "none"
    """none holds a reply against the rest of its group (RLOO). Else a value head, on the trunk or a copy."""
    prefix_lambda: float | None = Field(default=0.5, ge=0, le=1)
    """Without a critic, a reward model also scores a reply's beginnings: GAE's λ between them. null: off."""
    word_credit: float = Field(default=0.0, ge=0)
    """With prefix_lambda: 1 also credits single words by their own scores, which may pay on long replies."""
    critic_warmup: int = Field(default=1, ge=0)
    """Steps at the start of each round in which only the critic learns, if there is one."""
    value_coef: float = Field(default=0.1, gt=0)
    """The weight of the value loss in a shared trunk."""
    value_clip: float | None = Field(default=None, gt=0)
    """How far a value may leave its rollout estimate and still be rewarded."""

    saturate: bool = True
    """An ensemble pays the log of a reply's chance to beat the start's, so a sure win earns little more."""
    caution: float = Field(default=1.0, ge=0)
    """An ensemble pays for its members' mean gain over the start, less this many times their spread on it."""
    max_gain_spread: float | None = Field(default=1.0, gt=0)
    """A round ends when that spread reaches this many deviations of the starting model's rewards."""
    normalize_reward: bool = True
    """Rescales the reward to mean 0 and deviation 1 on the starting model's replies."""
    reward_clip: float | None = Field(default=10.0, gt=0)
    """The limit of a normalised reward, either side of zero."""
    unfinished_penalty: float = 0.0
    """Taken from the reward of a reply that reaches policy.max_new_tokens. Below 0, it favours going on."""

    checkpoints: Neutral[int] = Field(default=4, ge=1)
    """Policies kept from each round, as candidates for `evaluate`. In full tuning, past rounds keep one."""
    save_every: Neutral[int] = Field(default=10, ge=1)
    """Steps between the points that an interrupted round resumes from."""
    activation_checkpointing: Neutral[bool] = False

    @property
    def rewards(self) -> dict[str, float]:
        """Each one's weight, by name."""
        named = self.reward_model or OWN_ENSEMBLE
        return (
            named
            if isinstance(named, dict)
            else dict.fromkeys([named] if isinstance(named, str) else named, 1.0)
        )

    @property
    def given_rewards(self) -> list[str]:
        return [name for name in self.rewards if name != OWN_ENSEMBLE]

    @property
    def uses_own_ensemble(self) -> bool:
        return OWN_ENSEMBLE in self.rewards

    @property
    def replies(self) -> int:
        """The group size in effect."""
        dividing = (size for size in chain((4, 3, 2), count(5)) if self.batch_size % size == 0)
        return self.group_size or (next(dividing) if self.critic == "none" else 1)

    @property
    def idle_steps(self) -> int:
        """Those at the start of a round in which the policy does not learn."""
        return 0 if self.critic == "none" else self.critic_warmup

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.minibatches > self.batch_size:
            raise ValueError(
                f"minibatches ({self.minibatches}) may not exceed batch_size ({self.batch_size})"
            )
        if self.batch_size % self.replies:
            raise ValueError(f"group_size ({self.replies}) must divide batch_size ({self.batch_size})")
        if self.critic == "none" and self.replies == 1:
            raise ValueError(
                "group_size=1 leaves a reply nothing to be held against: raise it, or set critic"
            )
        if self.kl_target is not None and self.kl_coef == 0:
            raise ValueError("kl_target needs a kl_coef above 0 to adapt from")
        return self
