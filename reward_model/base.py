"""What every kind of reward model offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..data.records import Content, Prompt


class RewardModel(ABC):
    @abstractmethod
    def members(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> Tensor:
        """Each member's reward for each reply: [replies, members]. A single model has one member."""

    def paid(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> Tensor:
        """What a policy in training earns from each member. Unlike `members`, it need not predict votes."""
        return self.members(prompts, replies)

    def truncated(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> list[bool]:
        """For each reply, whether the model reads only a part of it or of its prompt."""
        return [False] * len(replies)

    def score(self, prompts: Sequence[Prompt | Content], replies: Sequence[Content]) -> list[float]:
        """The reward for each reply. Prompts and replies are texts or lists of messages."""
        if len(prompts) != len(replies):
            raise ValueError(f"got {len(prompts)} prompts and {len(replies)} replies")
        records = [prompt if isinstance(prompt, Prompt) else Prompt(prompt) for prompt in prompts]
        return self.members(records, replies).mean(1).tolist() if records else []

    def __call__(self, prompts: Sequence[Content], completions: Sequence[Content], **_: Any) -> list[float]:
        """The signature of a reward function in trl."""
        return self.score(prompts, completions)


def disagreement(members: Tensor) -> Tensor:
    """The members' standard deviation, of rewards or of margins."""
    return members.std(-1, correction=0)
